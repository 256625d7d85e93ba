"""The steps in which the app steers the call: `call.steer.say()` and the like.

Their words are unique too: `d1x` directs the model, `g2x` has given audio, `c3x` is context, `a4x` asks an aside, and
`b5x` answers one or is a summary.
"""

import asyncio
import operator
from collections.abc import AsyncIterator
from typing import Any, Literal, Protocol

from turnlog.core.log.values import Message
from turnlog.simulation.autopilot import OneAnswer
from turnlog.simulation.servers import sound
from turnlog.simulation.world.app import IN_TOOL, App, Input, Job

GIVEN_MS = 400
IDLE_SECONDS = 0.5

Then = Literal["goes on", "returns", "waits"]
Source = Literal["ends", "raises", "hangs"]


class _Call(Protocol):
    app: App
    models: list[str]

    @property
    def open_runs(self) -> list[Job]: ...

    def do(self, coroutine: Any) -> None: ...

    def settle(self) -> None: ...

    def word(self, prefix: str) -> str: ...

    def queue(self, sending: Any, text: str | None, respond: bool, **notes: Any) -> Input | None: ...


class Steering:
    def __init__(self, call: _Call) -> None:
        self._call, self._app = call, call.app
        self._given_again: set[tuple[int, str]] = set()
        self._in_tool: tuple[Job, Then] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_pending(self) -> bool:
        """Whether a control has yet to take effect, though nothing is owed."""
        connection, world = self._app.session._engine.connection, self._app.world
        moves = connection is not None and connection.rollover.earliest <= connection.adapter.clock.now
        plays = bool(self._app.session._engine.director.given.untold)  # its source failed, so it is not owed
        hangs_up = self._app.hung_up_at is not None
        return self._app.steers and (moves or plays or hangs_up or any(aside.pipe for aside in world.asides))

    def in_tool(self, step: str, then: Then, **settings: Any) -> Any:
        """The oldest running tool takes this step of the app's. One that `waits` for its reply returns after that."""
        self._in_tool = (self._call.open_runs[0], then)
        return operator.attrgetter(step)(self._call)(**settings)

    def start(self, coroutine: Any) -> None:
        in_tool, self._in_tool = self._in_tool, None
        self._tasks.append(
            self._app.start(self._as_tool(coroutine, *in_tool), in_tool[0]) if in_tool else self._app.start(coroutine)
        )

    @property
    def unreturned(self) -> list[asyncio.Task[None]]:
        """The app's calls of the session that have yet to return."""
        self._tasks = [task for task in self._tasks if not task.done()]
        return self._tasks

    def cancel(self) -> None:
        self.unreturned[-1].cancel()
        self._call.settle()

    async def _as_tool(self, coroutine: Any, run: Job, then: Then) -> None:
        try:
            run.is_waiting = then != "goes on"
            IN_TOOL.set({"during": run, "is_awaited": then == "waits"})
            await coroutine
            if then == "waits":
                await self._app.session.wait_for_reply(self._app.inputs[-1].id)
        finally:
            if then != "goes on" and not run.outcome.done():
                run.outcome.set_result(self._call.word("r"))

    def say(self, *, interruptible: bool = True) -> Input | None:
        saying = self._app.session.say(text := self._call.word("d"), interruptible=interruptible)
        return self._noted("say", text, self._call.queue(saying, None, True, direction=text, guarded=not interruptible))

    def play(self, *, interruptible: bool = True, streamed: bool = False, then: Source = "ends") -> Input | None:
        """`say` with audio. `then` is what a stream does after its first half."""
        text = f"{self._call.word('g')} {self._call.word('g')}"
        saying = self._app.session.say(text, self._stream(then) if streamed else self._audio(GIVEN_MS), interruptible)
        notes = {"given": True, "guarded": not interruptible, "breaks_off": then != "ends"}
        return self._call.queue(saying, None, True, direction=text, **notes)

    def play_again(self) -> None:
        for owed in self._app.session.owed:
            if owed.needs_audio and owed.words and (self._app.process, owed.id) not in self._given_again:
                self._given_again.add((self._app.process, owed.id))
                self._call.do(self._app.session.say(owed.words, self._audio(GIVEN_MS), interruptible=False))

    def _audio(self, ms: int) -> bytes:
        format = self._app.session.output_format
        return sound.hum(ms, format.encoding, format.rate)

    async def _stream(self, then: Source) -> AsyncIterator[bytes]:
        process = self._app.process
        self._app.streaming += 1
        try:
            yield self._audio(GIVEN_MS // 2)
            await asyncio.sleep(3600 if then == "hangs" else 0.15)
            if then == "raises":
                raise RuntimeError("the synthesiser is down")
            yield self._audio(GIVEN_MS // 2)
        finally:
            self._app.streaming -= process == self._app.process

    def instruct(self) -> Input | None:
        asking = self._app.session.request_reply(text := self._call.word("d"))
        return self._noted("instructions", text, self._call.queue(asking, None, True, direction=text))

    def send_context(self) -> Input | None:
        text = self._call.word("c")
        return self._noted("system", text, self._call.queue(self._app.session.send(text, role="system"), None, False))

    def _noted(self, kind: str, text: str, sent: Input | None) -> Input | None:
        if sent:
            self._app.note_control(kind, text)
        return sent

    def send_keys(self) -> Input | None:
        keys = f"*{self._call.word('k')[1:-1]}#"
        return self._noted("keys", keys, self._call.queue(self._app.session.send_keys(keys), keys, True))

    def mute(self, on: bool = True) -> None:
        async def muting() -> None:
            self._app.session.mute(on)
            if on and not self._app.muted:
                self._app.note_control("mute")
            self._app.muted = on

        self._call.do(muting())

    def hang_up(self) -> None:
        app = self._app
        if app.hung_up_at is None and app.session.state in ("connected", "reconnecting"):
            app.hung_up_at = app.world.loop.time()
            app.note_control("hang_up")
        self._call.do(app.session.hang_up())

    def change_voice(self) -> None:
        async def changing() -> None:
            voices = ("Puck", "Kore") if "gemini" in self._app.session.model else ("cedar", "marin")
            had = self._app.session._engine.setup.voice  # a failover can bring back an earlier one
            await self._move(voice=(voice := voices[self._app.voice == voices[0]]))
            self._app.voice = voice
            if voice != had:
                self._app.note_control("handoff")

        self._call.do(changing())

    def change_detection(self) -> None:
        silence_ms = 300 + int(self._call.word("i")[1:-1])
        self._call.do(self._app.session.update(turn_detection={"silence_duration_ms": silence_ms}))

    def hand_off(self) -> None:
        """To the call's second model."""

        async def handing_off() -> None:
            await self._move(model=(model := self._call.models[1]))
            self._app.handed_to, self._app.voice = model, None

        self._call.do(handing_off())

    async def _move(self, **changes: Any) -> None:
        """Notes a tool's handoff if nothing else is due that the agent who leaves may answer along with its result."""
        app, engine = self._app, self._app.session._engine
        before = (engine.setup.model, engine.setup.voice)
        await app.session.update(**changes)
        connection = len(app.world.losses)
        if before != (engine.setup.model, engine.setup.voice):
            is_alone = app.session.state == "connected" and connection not in app.handoffs
            is_alone &= all(sent.direction or sent.reply for sent in app.inputs if sent.wait and not sent.text)
            is_alone &= not any(isinstance(sent, Message) for sent in engine.ledger.outbox.waiting.values())
            run = IN_TOOL.get({}).get("during")
            app.handoffs[connection] = run.subject if run and is_alone else None

    def wait_for_idle(self) -> None:
        async def waiting() -> None:
            if await self._app.session.wait_for_idle(IDLE_SECONDS):
                self._app.idles.append(((now := self._app.world.loop.time()) - IDLE_SECONDS, now))

        self._call.do(waiting())

    def aside(self) -> None:
        async def asking() -> None:
            self._app.asides.append(await self._app.session.aside(self._call.word("a")))

        self._call.do(asking())

    def compact(self, keep_last: int = 1, *, given: bool = False) -> None:
        self._call.do(self._app.session.compact(self._call.word("b") if given else None, keep_last))

    def aside_returns(self) -> None:
        self._app.world.open_asides[0].answer_with(OneAnswer(self._call.word("b")))
        self._call.settle()

    def aside_fails(self) -> None:
        aside = self._app.world.open_asides[0]
        aside.failing_dials = 100
        aside.drop()
        self._call.settle()
