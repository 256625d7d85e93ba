"""The session, as an app sees it."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Literal, NamedTuple

import anyio
from anyio.lowlevel import checkpoint
from msgspec import UNSET, UnsetType, structs

from turnlog._api import arguments, handoff, waiting
from turnlog._api.asides import KEEP_LAST
from turnlog._api.parts import Parts
from turnlog._api.saying import say_with_audio
from turnlog._config.settings import Detection, Image, Model
from turnlog._runtime.captions import Caption
from turnlog._tools.declaring import Tool
from turnlog._tools.runner import CURRENT, Run
from turnlog.core import limits
from turnlog.core.engine.connection import OPEN
from turnlog.core.errors import SessionClosedError, UnsupportedError, UsageError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.store import Store
from turnlog.core.log.values import AudioChunk, AudioFormat, Clear, Commit, Content, Message, Request
from turnlog.projections.obligations import Reply
from turnlog.projections.state import State


class Session(State):
    """A call in progress. `turnlog.connect` and `turnlog.resume` make one.

    Each awaited method lets other tasks run before it acts, so one that is cancelled has done nothing.
    """

    def __init__(self, assemble: Callable[["Session"], Parts]) -> None:
        self._parts = assemble(self)
        self._runtime, self._engine = self._parts.runtime, self._parts.runtime.engine
        super().__init__(self._runtime.projections)
        self._returned = self._projections.obligations.latest

    def __repr__(self) -> str:
        return f"<Session {self.model}{', closed' if self._runtime.stopping else ''}>"

    @property
    def model(self) -> str:
        """The model in use, which a failover changes."""
        return self._engine.setup.model

    @property
    def state(self) -> Literal["connected", "reconnecting", "closing", "closed"]:
        runtime, connection = self._runtime, self._engine.connection
        if runtime.stopping:
            return "closed" if runtime.over else "closing"
        return "connected" if connection and connection.phase is OPEN else "reconnecting"

    @property
    def input_format(self) -> AudioFormat:
        return self._engine.setup.input_format

    @property
    def output_format(self) -> AudioFormat:
        return self._engine.setup.output_format

    @property
    def log(self) -> Store:
        """What to give to `turnlog.replay`."""
        return self._runtime.journal.store

    # Sending

    async def send(
        self,
        content: str | Image | Sequence[str | Image],
        respond: bool = True,
        *,
        role: Literal["user", "system"] = "user",
    ) -> str:
        """Queue one message, and return its id. A system message, or one with `respond=False`, draws no reply."""
        await checkpoint()
        text, images = arguments.message(content, role)
        self._require("images", "images", wanted=bool(images))
        self._runtime.require_open()
        stored = tuple(self._engine.store_image(image.data, image.media_type) for image in images)
        return self._queue(Message("user" if role == "user" else "context", text, stored), respond and role == "user")

    async def send_keys(self, keys: str, respond: bool = True) -> str:
        """Queue what the caller pressed on the keypad, such as `"1234#"`, and return its id."""
        await checkpoint()
        return self._queue(Message("keys", arguments.keys(keys)), respond)

    async def send_audio(self, audio: bytes | AsyncIterable[bytes]) -> None:
        """Send microphone audio in `input_format`. Waits only if the provider is taking it too slowly."""
        runtime, engine = self._runtime, self._engine
        await runtime.backend.checkpoint()
        if type(audio) is not bytes:
            if isinstance(audio, AsyncIterable):
                return await self._stream_audio(audio)
            if not isinstance(audio, bytes | bytearray | memoryview):
                raise UsageError(f"send_audio() takes bytes, or an async iterable of them, not {type(audio).__name__}.")
            audio = bytes(audio)
        runtime.require_open()
        audio = engine.microphone.whole_samples(audio)
        if engine.deaf and not (audio := engine.silenced(audio)):
            return None
        if "audio" in runtime.recorded:
            for start in range(0, len(audio), limits.MIB):
                runtime.record(ev.AudioRecorded(audio[start : start + limits.MIB]))
        if engine.send_audio(audio) or runtime.recorded:
            runtime.pump()
            if engine.sender_must_wait:
                await runtime.until(lambda: runtime.stopping or not engine.sender_must_wait)
        elif runtime.line:
            runtime.line.write_frames()
        return None

    async def _stream_audio(self, audio: AsyncIterable[bytes]) -> None:
        self._runtime.require_open()
        with self._runtime.until_stopped(), suppress(SessionClosedError):
            async for chunk in audio:
                await self.send_audio(chunk)
        self._raise_if_failed()

    async def send_video_frame(self, frame: Image) -> None:
        """Show the model a frame of live video. Like audio it is not logged, and is dropped during an outage."""
        await checkpoint()
        self._require("video", "video frames")
        if not isinstance(frame, Image):
            raise UsageError(f"send_video_frame() takes a turnlog.Image, not {type(frame).__name__}.")
        self._runtime.require_open()
        self._engine.send_video(frame.data, frame.media_type)
        self._runtime.pump()

    async def commit_audio(self, respond: bool = True) -> str:
        """End the user's spoken turn. If there was no audio, its reply is `refused`."""
        await checkpoint()
        self._require("push_to_talk", "commit_audio()")
        self._require("silent_commit", "commit_audio(respond=False)", wanted=not respond)
        return self._queue(Commit(), respond)

    async def clear_audio(self) -> None:
        """Drop the audio that has not been committed."""
        await checkpoint()
        self._require("clear", "clear_audio()")
        self._queue(Clear(), False)

    def mute(self, on: bool = True) -> None:
        """Give the provider silence in place of the microphone. A turn that is under way ends."""
        self._require_own_audio("mute()")
        self._runtime.require_open()
        self._engine.mute(bool(on))
        self._runtime.pump()

    # Steering

    async def request_reply(self, instructions: str | None = None, interruptible: bool = True) -> str:
        """Ask for a reply, with instructions for it alone. Returns an id for `wait_for_reply`."""
        await checkpoint()
        instructions = None if instructions is None else arguments.words("instructions", instructions)
        return self._queue(self._direction(Request(instructions, interruptible=bool(interruptible))), True)

    async def say(
        self, text: str, audio: bytes | AsyncIterable[bytes] | None = None, interruptible: bool = True
    ) -> str:
        """Have the assistant say this. Returns an id for `wait_for_reply`.

        With `audio` in `output_format`, that is played. Without it the model is asked to, and may stray from the text.
        """
        await checkpoint()
        words = arguments.words("The text", text)
        request = self._direction(Request(None, words, audio is not None, bool(interruptible)))
        if audio is None:
            return self._queue(request, True)
        return say_with_audio(self._runtime, self._parts.logger, request, audio)

    async def update(
        self,
        *,
        instructions: str | None = None,
        tools: Iterable[Tool | Callable[..., Any]] | None = None,
        voice: str | None = None,
        turn_detection: Detection | UnsetType = UNSET,
        model: str | Model | Sequence[str | Model] | None = None,
    ) -> None:
        """Change these for all later responses. Where a connection cannot, the call moves to a new one at a pause."""
        await checkpoint()
        handoff.update(self._parts, instructions, tools, voice, turn_detection, model)

    async def aside(self, instructions: str) -> Reply:
        """Ask the model about the conversation. The caller hears nothing, and history gains nothing."""
        await checkpoint()
        self._require("two_connections", "aside()")
        self._runtime.require_open()
        return await self._parts.asides.ask(arguments.words("instructions", instructions), self._projections.seed()[0])

    async def compact(self, summary: str | None = None, keep_last: int = KEEP_LAST) -> Reply:
        """Replace the model's context, but for the last entries, with a summary: by default one that it writes aside.

        The reply has the summary. Unless its status is `answered`, nothing has changed.
        """
        await checkpoint()
        if self._engine.setup.call_id:
            raise UnsupportedError("compact() needs a new connection, and a call that is attached to cannot move.")
        self._require("two_connections", "writing a summary; pass one to compact()", wanted=summary is None)
        summary = None if summary is None else arguments.words("The summary", summary)
        self._runtime.require_open()
        return await self._parts.asides.compact(summary, int(arguments.amount("keep_last", keep_last)))

    async def interrupt(self, played_ms: int | None = None, *, played_chars: int | None = None) -> None:
        """Stop the reply and drop its unplayed audio. `played_ms` says where in the response playback stopped.

        With `output="text"`, `played_chars` says how much of the reply's text your own synthesis has spoken.
        """
        await checkpoint()
        if played_chars is not None and (self._engine.setup.output != "text" or played_ms is not None):
            raise UsageError("played_chars= is for a session with output='text', in place of played_ms=.")
        if len(self._engine.ledger.connections.models) == 1:  # a failover must not break the app's barge-in
            advice = "truncating a reply (played_ms=); use played() and interrupt()"
            self._require("truncate", advice, wanted=played_ms is not None)
        self._runtime.require_open()
        self._engine.interrupt(
            arguments.position("played_ms", played_ms), arguments.position("played_chars", played_chars)
        )
        self._runtime.pump()

    async def approve(self, call_id: str) -> None:
        """Let a call that is waiting for approval run."""
        await checkpoint()
        self._decide(ev.ApprovalDecided(call_id, True))

    async def reject(self, call_id: str, reason: str = "it was declined") -> None:
        """Refuse a call that is waiting for approval. The model is told the reason."""
        await checkpoint()
        self._decide(ev.ApprovalDecided(call_id, False, arguments.text(str(reason))))

    # Receiving

    def audio(self) -> AsyncIterator[AudioChunk]:
        """The model's speech from now on, in `output_format`."""
        return self._runtime.streams.audio.subscribe()

    def replies(self) -> AsyncIterator[Reply]:
        """Each reply from now on."""
        return self._runtime.streams.replies.subscribe()

    def events(self) -> AsyncIterator[Record]:
        """Each log record from now on."""
        return self._runtime.streams.events.subscribe()

    def captions(self) -> AsyncIterator[Caption]:
        """What both sides say from now on. The assistant's words come as they are played."""
        self._runtime.follow_captions()
        return self._runtime.streams.captions.subscribe()

    def played(self, chunk: AudioChunk) -> None:
        """Report that the listener has heard this chunk. After the first report, the clock no longer estimates."""
        if not chunk.clear:
            self._runtime.played(chunk.response_id, chunk.end_ms)

    async def wait_for_reply(self, to: str | None = None) -> Reply:
        """Wait for all that is owed now, tool rounds included, or for the answer to the input with id `to`."""
        runtime, obligations = self._runtime, self._projections.obligations
        owed = [id for id in obligations.open_ids if to in (None, id)]
        waits_for_itself = self._is_tool() and to not in obligations.directions and to not in obligations.settled
        if not owed or runtime.over or waits_for_itself:
            await checkpoint()
        if waits_for_itself:
            raise UsageError("wait_for_reply() inside a tool would wait for that tool's own result.")
        if owed and not runtime.over:
            with waiting.in_tool(runtime, to) if to in obligations.directions and self._tool_run() else nullcontext():
                reply = await runtime.streams.reply_to(owed)
            if reply is None:
                raise runtime.seen_error() or SessionClosedError("The session is closed.")
            self._returned = reply if reply is obligations.latest else self._returned
            reply = obligations.settled.get(to or "", reply)
        elif to is not None and to not in obligations.settled and not self._engine.ledger.is_input(to):
            raise UsageError(f"{to!r} is not the id of an input of this session.")
        elif runtime.error and (to is None or obligations.settled.get(to, Reply("failed")).status == "failed"):
            raise runtime.seen_error() or runtime.error
        elif to is not None:
            reply = Reply("closed") if owed else obligations.settled.get(to, Reply("none"))
        elif obligations.latest and obligations.latest is not self._returned:
            reply = obligations.latest
        else:
            return Reply("closed" if runtime.stopping else "none")
        if reply is obligations.latest:
            self._returned = reply
        return reply

    async def wait_for_playback(self) -> None:
        """Wait until the audio of the responses so far has been played, or cut."""
        await checkpoint()
        await waiting.for_playback(self._runtime)
        self._raise_if_failed()

    async def wait_for_idle(self, seconds: float) -> bool:
        """Wait until for this long nobody has spoken and nothing is owed or playing. False if the call ends first."""
        await checkpoint()
        if self._is_tool():
            raise UsageError("wait_for_idle() inside a tool would wait for that tool's own result.")
        await waiting.for_idle(self._runtime, arguments.amount("seconds", seconds))
        self._raise_if_failed()
        return not self._runtime.stopping

    # Ending

    async def hang_up(self) -> None:
        """End the call once what is being said or owed has been heard. Inside a tool it returns at once."""
        runtime = self._runtime
        await checkpoint()
        if not (runtime.stopping or runtime.ledger.controls.hanging_up):
            runtime.record(ev.HangUpRequested())
        if not self._tool_run():
            await self._parts.finished.wait()

    async def close(self) -> None:
        """End the call. It takes a bounded time and cannot be cancelled. Inside a tool it returns at once."""
        runtime, by_tool = self._runtime, self._tool_run() is not None
        if not runtime.stopping and runtime.awake():
            self._engine.flush_audio()
            runtime.pump()
            runtime.move("end" if by_tool else "close")
            runtime.pump()
        if not by_tool:
            with anyio.CancelScope(shield=True):
                await checkpoint()
                await self._parts.finished.wait()

    async def suspend(self) -> None:
        """Let running tools finish, then leave the call unended, for `turnlog.resume` in another process.

        It raises unless the call was left so. If it is cancelled while tools run, the call goes on.
        """
        runtime, ledger = self._runtime, self._engine.ledger
        await checkpoint()
        if self._is_tool():
            raise UsageError("suspend() inside a tool would wait for that tool's own result.")
        runtime.require_open()

        def is_drained() -> bool:
            runtime.move("suspend")  # each time, since another task's `suspend` may have been cancelled
            return runtime.stopping or not any(call.started for call in ledger.rounds.unfinished.values())

        try:
            await runtime.until(is_drained)
        except BaseException:
            runtime.move("carry on")
            raise
        await self.close()
        self._raise_if_failed()
        if self._projections.facts.ended:
            raise SessionClosedError("The call ended before it could be suspended.")

    # Helpers

    def _tool_run(self) -> Run | None:
        """That of the tool which this code is in, or which spawned its task and is still running."""
        run = CURRENT.get()
        return run if run and run.session is self and not run.outcome else None

    def _is_tool(self) -> bool:
        run = self._tool_run()
        return run is not None and run.task in (None, anyio.get_current_task())

    def _raise_if_failed(self) -> None:
        if error := self._runtime.seen_error():
            raise error

    def _require(self, capability: str, what: str, wanted: bool = True) -> None:
        if wanted and not getattr(self._parts.dialer.targets[0].profile, capability):
            raise UnsupportedError(f"{self.model} does not support {what}.")

    def _require_own_audio(self, what: str) -> None:
        if self._engine.setup.call_id:
            raise UnsupportedError(f"An attached call's audio does not pass through turnlog, so it cannot have {what}.")

    def _direction(self, request: Request) -> Request:
        if request.must_be_heard:
            self._require_own_audio("audio=" if request.given else "interruptible=False")
        run = self._tool_run()
        return structs.replace(request, during=run.call.id) if run and request.is_direction else request

    def _queue(self, content: Content, respond: bool) -> str:
        self._runtime.require_open()
        id = self._engine.queue(content, bool(respond))
        self._runtime.pump()
        return id

    def _decide(self, decision: ev.ApprovalDecided) -> None:
        self._runtime.require_open()
        call = self._engine.ledger.rounds.unfinished.get(decision.call_id)
        if call is None or not isinstance(call.approval, ev.ApprovalRequested):
            raise UsageError(f"No call with the id {decision.call_id!r} is waiting for approval.")
        self._runtime.record(decision)


class CurrentCall(NamedTuple):
    id: str  # the same if an idempotent tool runs again after a crash, so it can serve as an idempotency key
    name: str
    session: Session


def current_call() -> CurrentCall:
    """Inside a tool: the call that it is running for, and its session."""
    if run := CURRENT.get():
        return CurrentCall(run.call.id, run.call.name, run.session)
    raise UsageError("current_call() works only inside a tool.")
