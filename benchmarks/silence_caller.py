"""Callers who ask questions and time the answers. Usage: silence_caller.py LIBRARY PORT START PLANS

Every frame of the microphone is numbered, and every frame of speech is one *word* of a question. An answer's audio says
which question it answers and how many words the provider had of it, so all is judged from what the app would play.
"""

import asyncio
import itertools
import json
import logging
import struct
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from silence_apps import APPS, App, Phone, Plan
from workload import BYTES_PER_MS

FRAME_SECONDS = 0.1
FRAME_BYTES = 100 * BYTES_PER_MS
WORDS = 15
FAULTY_QUESTION = 2  # the first shows that the call works
PAUSE_SECONDS = 1.7  # from the start of an answer, which lasts a second, to the next question
NEXT_QUESTION_SECONDS = 3  # after one whose response is stuck
OUTAGE_AFTER_SECONDS = 1.5  # from the start of the first answer, so just before the next question
REPEAT_SECONDS = 10
HANG_UP_SECONDS = 70
BUSY_SECONDS = 4  # for which one call's app blocks the event loop of all

MICROPHONE = struct.Struct("4h")  # the frame's number in two quiet samples, the question or 0, and the word
ANSWER = struct.Struct("4h")  # the response's number, the question, the words that were heard, and the distinct ones
_VOICE = struct.pack("2h", 8000, -8000) * (FRAME_BYTES // 4)


@dataclass
class Outcome:
    waits: list[float] = field(default_factory=list)
    flaws: list[str] = field(default_factory=list)
    end: str = ""  # why the caller did not get through their questions
    drops: list[str] = field(default_factory=list)


class Caller:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._outcome = plan, Outcome()
        self._question = self._awaited = 0
        self._words: list[int] = []
        self._spoken, self._answered = asyncio.Event(), asyncio.Event()
        self._answered_at = 0.0
        self._responses: dict[int, int] = {}  # by question

    async def call(self, app: App, url: str) -> Outcome:
        await asyncio.sleep(self._plan.begins)
        closing = asyncio.timeout(None)  # a peer can wait for ever to close a frozen socket, which no caller hears
        try:
            async with closing, app(self._plan, url, self._hear) as phone, asyncio.TaskGroup() as tasks:
                microphone = tasks.create_task(self._stream(phone))
                if self._plan.fault == "handoff":
                    tasks.create_task(self._hand_off(phone))
                await self._talk(phone)
                microphone.cancel()
                self._outcome.drops = phone.drops()
                closing.reschedule(asyncio.get_running_loop().time() + 3)
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if closing.when() is None:
                self._outcome.end = f"ends with `{type(error).__name__}`"
        return self._outcome

    async def _stream(self, phone: Phone) -> None:
        began = time.monotonic()
        for number in itertools.count():
            await asyncio.sleep(began + number * FRAME_SECONDS - time.monotonic())
            word = self._words.pop(0) if self._words else 0
            label = MICROPHONE.pack(*divmod(number, 100), self._question if word else 0, word)
            await phone.send_audio(label + (_VOICE if word else bytes(FRAME_BYTES))[len(label) :])
            if word == WORDS:
                self._spoken.set()

    async def _hand_off(self, phone: Phone) -> None:
        await asyncio.sleep(5 + 4 * self._plan.phase)
        await phone.hand_off()

    async def _talk(self, phone: Phone) -> None:
        plan = self._plan
        for number in range(1, plan.questions + 1):
            await asyncio.sleep(PAUSE_SECONDS + plan.phase * (number == FAULTY_QUESTION))
            self._awaited = self._question + 1
            self._answered.clear()
            await self._ask(phone, typed=plan.fault == "endless_typed" and number == FAULTY_QUESTION + 1)
            since = time.monotonic()
            if number == FAULTY_QUESTION and plan.fault in ("stall", "endless", "endless_typed"):
                await asyncio.sleep(NEXT_QUESTION_SECONDS - PAUSE_SECONDS)
                continue
            if number == FAULTY_QUESTION and plan.fault == "outage":
                since = self._answered_at + OUTAGE_AFTER_SECONDS + plan.outage_seconds
            if not await self._gets_answer(phone, since):
                self._outcome.end = f"no answer in {HANG_UP_SECONDS} s"
                return
            self._outcome.waits.append(self._answered_at - since)
        await asyncio.sleep(PAUSE_SECONDS)

    async def _ask(self, phone: Phone, *, typed: bool = False) -> None:
        self._question += 1
        if typed:
            await phone.send_text(" ".join(f"{self._question}.{word + 1}" for word in range(WORDS)))
        else:
            self._spoken.clear()
            self._words = list(range(1, WORDS + 1))
            await self._spoken.wait()

    async def _gets_answer(self, phone: Phone, since: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(since + HANG_UP_SECONDS - time.monotonic()):
                await asyncio.sleep(since - time.monotonic())
                while True:
                    with suppress(TimeoutError):
                        return await asyncio.wait_for(self._answered.wait(), REPEAT_SECONDS)
                    if self._plan.repeats_questions:
                        self._outcome.flaws.append("asked again")
                        await self._ask(phone)
        return False

    def _hear(self, audio: bytes) -> None:
        if not audio:
            return
        response, question, heard, distinct = ANSWER.unpack_from(audio)
        flaws = {
            "answered twice": self._responses.setdefault(question, response) != response,
            "words lost": distinct < WORDS,
            "words doubled": heard > distinct,
        }
        self._outcome.flaws += [flaw for flaw, is_so in flaws.items() if is_so]
        if question >= self._awaited and not self._answered.is_set():
            self._answered_at = time.monotonic()
            self._answered.set()


async def main(library: str, port: str, start: str, plans: list[Plan]) -> None:
    app, loop = APPS[library](), asyncio.get_running_loop()
    await asyncio.sleep(float(start) - time.monotonic())
    for plan in plans:
        if plan.fault == "busy_worker":
            loop.call_later(plan.begins + 15, time.sleep, BUSY_SECONDS)
    calls = (Caller(plan).call(app, f"ws://127.0.0.1:{port}/{library}/{n}") for n, plan in enumerate(plans))
    print(json.dumps([asdict(outcome) for outcome in await asyncio.gather(*calls)]), flush=True)


if __name__ == "__main__":
    logging.disable()  # the peers log each fault with its traceback
    asyncio.run(main(*sys.argv[1:4], [Plan(*plan) for plan in json.loads(sys.argv[4])]))
