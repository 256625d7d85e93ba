"""The story of a call, in words that mean the same on every protocol."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

import turnlog
from turnlog.core import jsontext
from turnlog.simulation.autopilot import Autopilot, OneAnswer, Script
from turnlog.simulation.scripted.stage import CALL_ENDING, PATIENCE_SECONDS, Function, Stage, plain
from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.truth import Item, Json

WORD_MS = 200
_WINDING_DOWN_SECONDS = 10
_LONGEST_GAP = 1  # seconds between two words; a longer one would end the turn on GPT-Live
_SPEAKERS = {"text": "user", "speech": "user", "tool_call": "call", "tool_result": "result"}
_MUST_SPEAK = "this reply has to be in words, as one for say() or after too many rounds of calls has"


class ScriptedCall(Stage):
    """Runs an app's own handler on virtual time, against a provider that does only what the script says.

    Args:
        provider: A provider such as "gemini", or a model string. It stands in for the model that the handler names.
            By default the handler gets what it asks for.
        variant: Arguments for that provider's simulated server.
    """

    def __init__(self, provider: str | None = None, **variant: Any) -> None:
        super().__init__(provider, **variant)
        self._microphone: asyncio.Queue[bytes | None] | None = None
        self._final_checks: list[Callable[[], object]] = []
        self._voice_arrived = False
        self._script: Script | None = None
        self._pilots: dict[Server, Autopilot] = {}

    # The user

    def microphone(self) -> AsyncIterator[bytes]:
        """The user's audio, until `user_hangs_up`. If nobody takes this, the audio goes straight to the session."""
        queue = self._microphone = asyncio.Queue[bytes | None]()

        async def chunks() -> AsyncIterator[bytes]:
            while (chunk := await queue.get()) is not None:
                yield chunk

        return chunks()

    def user_says(self, text: str, *, seconds: float = 0) -> None:
        """A whole spoken turn that takes so long. Without turn detection, it waits for the app to commit it."""
        __tracebackhide__ = True
        step = f"user_says({text!r})"
        if not (words := text.split()):
            raise self.impossible(step, "it has no words")
        self.await_connection(step)
        if not self.detects_turns:
            self.server.next_speech = text  # type: ignore[attr-defined]
            if self._script:
                self._script.speech.append(text)
            self.user_makes_sound()
            self._keep_talking(seconds)
            return
        self._try("user_stops")
        if "give_way" in self.server.MOVES:  # GPT-Live shows only words, so too few of them must not end the turn early
            self.advance(lead := max(0, seconds - len(words) * _LONGEST_GAP))
            seconds -= lead
        self._voice_arrived = False
        self.user_makes_sound()
        if not self._pass_time_until(lambda: self._voice_arrived and self._try("user_starts", text)):
            raise self.impossible(step, "no audio reached the provider")
        now = self.world.loop.time
        end = now() + seconds
        if self._try("give_way"):
            self._await_end_of_reply()
        for left in range(len(words) - 1, 0, -1):  # on some providers, only the transcript shows that speech goes on
            self._keep_talking(min((end - now()) / left, _LONGEST_GAP))
            self._try("transcribe")
        self._keep_talking(end - now())
        while self._try("transcribe"):
            pass
        self._try("user_stops")
        while self._try("transcribe"):
            pass

    def user_makes_sound(self) -> None:
        """Audio reaches the microphone. What the provider makes of it is up to later steps."""
        format = self.session.input_format
        audio = sound.hum(WORD_MS, format.encoding, format.rate)
        if self._microphone:
            self.do(self._microphone.put, audio)
        else:
            self.do(self._send_audio, audio)

    def user_presses(self, keys: str) -> None:
        """On an attached call the provider reports them. Otherwise they go straight to the session's `send_keys`."""
        self.await_connection(f"user_presses({keys!r})")
        if not all(self._try("press_key", key) for key in keys):
            self.do(self.session.send_keys, keys)

    def user_hangs_up(self) -> None:
        """The microphone's stream ends. If nobody took it, the session is closed."""
        if self._microphone:
            self.do(self._microphone.put, None)
        elif self.world.sessions:
            self.do(self.session.close)

    @property
    def detects_turns(self) -> bool:
        return self.session._engine.setup.turn_detection is not None

    def _keep_talking(self, seconds: float) -> None:
        for _ in range(chunks := math.ceil(round(seconds * 1000) / WORD_MS)):
            self.advance(seconds / chunks)
            self.user_makes_sound()

    async def _send_audio(self, audio: bytes) -> None:
        with suppress(*CALL_ENDING):  # a user can talk into a dead line
            await self.session.send_audio(audio)

    # The model

    def model_says(self, text: str, *, seconds: float | None = None) -> None:
        """A whole reply, or the rest of one. Time passes until it has been heard. An open aside is answered first."""
        __tracebackhide__ = True
        if asides := self.world.open_asides:
            asides[0].answer_with(OneAnswer(text))
            self._pass_time_until(lambda: not asides[0].pipe)
            return
        self._say(f"model_says({text!r})", text, seconds)
        self._try("finish")
        self._try("complete_turn")
        self._await_end_of_reply()

    def model_starts_saying(self, text: str, *, seconds: float | None = None) -> None:
        """These words are said and heard, and the reply stays open for whatever cuts into it."""
        __tracebackhide__ = True
        self._say(f"model_starts_saying({text!r})", text, seconds)

    def model_calls(self, tool: str, /, **arguments: Any) -> None:
        __tracebackhide__ = True
        self._call(f"model_calls({tool!r})", [(tool, arguments)])

    def model_calls_together(self, *calls: tuple[str, Json]) -> None:
        """Parallel calls, each as `(tool, arguments)`."""
        __tracebackhide__ = True
        self._call("model_calls_together()", calls)

    def autopilot(self, replies: Mapping[str, str] | None = None) -> None:
        """From now on the model answers by itself as time passes. A key in a message or a result picks that reply."""
        self._script, self._pilots = Script(replies=replies), {}

    def settle(self) -> None:
        self.world.settle()
        if self.connected:
            # Taking the audio also keeps it from the autopilot, which would play the user a second time.
            audio, encoding, _ = self.server.microphone()
            self._voice_arrived = self._voice_arrived or sound.is_loud(audio, encoding)
        for aside in self.world.open_asides if self._script else ():
            aside.answer_with(self._script or Script())
        if self.connected and self._script:
            if self.server not in self._pilots:
                self._pilots[self.server] = Autopilot(self.server, self._script)
            self._pilots[self.server].step()
        super().settle()

    def _say(self, step: str, text: str, seconds: float | None) -> None:
        __tracebackhide__ = True
        if not (words := re.findall(r"\s*\S+", text)):
            raise self.impossible(step, "it has no words")
        self._await_turn(step, "say", lambda: self._try("backend_finish", text))
        reply = self.server.generating
        if reply and reply.words and not words[0][0].isspace():
            words[0] = f" {words[0]}"
        ms = WORD_MS if seconds is None else max(1, round(seconds * 1000 / len(words)))
        for word in words:
            # If the app cuts the reply off, the rest is never said. `talk_on` leaves new input for its own reply.
            if self._try("give_way") or not self.connected or self.server.generating is not reply:
                return
            if self._try("talk_on", word, ms) or self._try("say", word, ms):
                self.advance(ms / 1000)

    def _call(self, step: str, calls: Sequence[tuple[str, Json]]) -> None:
        __tracebackhide__ = True
        self.await_connection(step)
        if not calls:
            raise self.impossible(step, "it has no calls")
        self._await_turn(step, "call", lambda: self._try("delegate"))
        server = self.server
        if unknown := [name for name, _ in calls if name not in server.tools]:
            raise self.impossible(step, f"the app has no tool {unknown[0]!r}, only {', '.join(server.tools)}")
        server.call(calls)
        if not self._try("backend_finish"):
            self._try("finish")
        self.settle()
        self._try("complete_turn")

    def _await_turn(self, step: str, move: str, prepare: Callable[[], bool]) -> None:
        """Have the provider do all that must come before `move`, and let time pass for the app to ask for it."""
        __tracebackhide__ = True

        def possible() -> bool:
            while self.connected and not self.can(move):
                if not prepare() and (self.can("say") or not self.server.proceed()):
                    return False
                self.settle()
            return self.connected

        if self._script:
            raise self.impossible(step, "the autopilot is playing the model")
        self.await_connection(step)
        if self._pass_time_until(lambda: possible() or self.ended) and self.can(move):
            return
        if not self.connected:
            raise self.impossible(step, "the connection is gone")
        if self.can("say"):
            why = _MUST_SPEAK if self.server.tools else "the app has declared no tools"
            raise self.impossible(step, why)
        raise self.impossible(step, f"nothing asked the model for a reply within {PATIENCE_SECONDS} s")

    def await_connection(self, step: str = "await_connection()") -> None:
        """Let time pass until the handler is connected. The steps of the user and the model do this themselves."""
        __tracebackhide__ = True
        self._pass_time_until(lambda: self.connected or self.ended)
        if not self.connected:
            raise self.impossible(step, "there is no connection")

    def _try(self, move: str, *arguments: object) -> bool:
        if possible := self.can(move):
            self._move(move, *arguments)
        return possible

    def _await_end_of_reply(self) -> None:
        """On GPT-Live only silence tells a session that a reply is over."""

        def over() -> bool:
            replies = (entry for entry in self.session.pending if isinstance(entry, turnlog.entries.AssistantEntry))
            return not any(reply.status == "open" and reply.text for reply in replies)

        self._pass_time_until(over, _WINDING_DOWN_SECONDS)

    # What to assert on

    def transcript(self) -> list[str]:
        """The conversation as the app's session has it, open entries included, as `who: what`."""
        if not self.world.sessions:
            return []
        # A text that the provider has yet to acknowledge reads alike on all of them.
        typed = [e for e in self.session.pending if isinstance(e, turnlog.entries.UserEntry) and not e.spoken]
        pending = [msgspec.structs.replace(e, status="complete") if e in typed else e for e in self.session.pending]
        text = turnlog.to_transcript([*self.session.history, *pending])
        # This reads the columns of `to_transcript`, in which an entry's further lines are indented by 21.
        entries = re.findall(r"^ {0,2}\d+:\S+ +(\S+) *(.*(?:\n {21}.*)*)", text, re.MULTILINE)
        # Only GPT-Live has a backend, and nobody hears it.
        return [f"{who}: {what}".replace("\n" + " " * 21, "\n") for who, what in entries if who != "backend"]

    def received(self) -> list[str]:
        """What the provider took in, as `who: what`. A history that is sent again after a drop appears again."""
        return [f"{_SPEAKERS.get(item.kind, item.kind)}: {_content(item)}" for item in self.world.truth.items]

    def sent_frames(self) -> list[Json]:
        """All that the session wrote, in the provider's own protocol."""
        return [msgspec.json.decode(frame) for frame in self.world.written]

    # The end

    def at_end(self, check: Function) -> Function:
        """Register a function of assertions for `finish` to run."""
        self._final_checks.append(plain(check))
        return check

    def finish(self) -> None:
        """Stop all faults, let the provider do what it owes, hang up, wait for the handler and run `at_end` checks.

        The provider may end any call, so the errors that report this are not held against the handler.
        """
        __tracebackhide__ = True
        self._stop_faults()
        self._pass_time_until(self._wind_down)
        self.user_hangs_up()
        # Without the microphone, a handler may have no way to learn that the user has gone.
        if self._microphone or self._pass_time_until(lambda: self.ended, _WINDING_DOWN_SECONDS):
            try:
                self.result()
            except* CALL_ENDING:
                pass
        self.raise_unseen_error()
        for check in self._final_checks:
            check()

    def _wind_down(self) -> bool:
        """One step at a time, so that an app and a model that never stop talking still run out of time."""
        if self.ended:
            return True
        for aside in self.world.open_asides:
            aside.answer_with(Script())
        if self.connected and not self._script and self.server.proceed():
            return False
        return self.connected and not (self.session.owed or self.session.pending)


def _content(item: Item) -> str:
    if item.kind == "tool_result":  # some protocols carry a string as JSON, and some as it is
        with suppress(msgspec.DecodeError):
            return jsontext.as_text(msgspec.json.decode(item.text))
    return item.text
