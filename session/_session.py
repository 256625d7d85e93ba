"""The session, as an app sees it."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any

import anyio
from msgspec import structs

from turnlog._config import Image, Reconnect, Target, checked
from turnlog._dialer import Dialer
from turnlog._guardrails import Guardrail
from turnlog._runner import CURRENT, Runner
from turnlog._runtime import Runtime, Waiter
from turnlog._screening import Screening
from turnlog._tools import BoundTool, Tool, bind_tools
from turnlog.core import events as ev
from turnlog.core import limits
from turnlog.core.adapter import Ending, Link
from turnlog.core.errors import LimitError, UnsupportedError, UsageError
from turnlog.core.log import Record
from turnlog.core.store import Store
from turnlog.core.values import AudioChunk, AudioFormat, Clear, Commit, Content, Message, Problem, Request, Update
from turnlog.projections.obligations import Reply
from turnlog.projections.state import State

FLUSH_SECONDS = 5


class Session(State):
    """A call in progress. `turnlog.connect` and `turnlog.resume` make one."""

    def __init__(
        self,
        runtime: Runtime,
        targets: Sequence[Target],
        reconnect: Reconnect,
        link: Link,
        tools: dict[str, BoundTool],
        guardrails: list[Guardrail],
    ) -> None:
        super().__init__(runtime.projections)
        self._runtime, self._engine, self._link = runtime, runtime.engine, link
        self._dialer = Dialer(runtime, targets, reconnect, link)
        self._screening = Screening(runtime, guardrails)
        self._runner = Runner(runtime, self, tools, self._screening.cleared)
        self._returned: Reply | None = None
        self._finished = runtime.new_flag()
        runtime.reactors = [self._dialer.react, self._runner.react] + [self._screening.react] * bool(guardrails)

    def __repr__(self) -> str:
        return f"<Session {self.model}{', closed' if self._runtime.stopping else ''}>"

    @property
    def model(self) -> str:
        """The model in use, which a failover changes."""
        return self._engine.setup.model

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

    async def send(self, content: str | Image | Sequence[str | Image], respond: bool = True) -> str:
        """Queue one user message, and return its id. With `respond=False` it is only added to the conversation."""
        parts = content if isinstance(content, list | tuple) else [content]
        if wrong := [part for part in parts if not isinstance(part, str | Image)]:
            raise UsageError(f"send() takes text or a turnlog.Image, not {type(wrong[0]).__name__}.")
        text = _checked_text("\n".join(part for part in parts if isinstance(part, str)))
        images = [part for part in parts if isinstance(part, Image)]
        if not text.strip() and not images:
            raise UsageError("There is nothing to send. To ask for a reply without a message, use request_reply().")
        if sum(len(image.data) for image in images) > limits.IMAGE_BYTES:
            raise LimitError(f"The images of one message may have {limits.IMAGE_BYTES} bytes in all.")
        self._require("images", "images", wanted=bool(images))
        self._runtime.require_open()
        ledger = self._engine.ledger
        stored = tuple(ledger.store_image(image.data, image.media_type) for image in images)
        id = self._queue(Message("user", text, stored), respond)
        if images:
            ledger.trim_images()
        return id

    async def send_audio(self, audio: bytes | AsyncIterable[bytes]) -> None:
        """Send microphone audio in `input_format`. Waits only if the provider is taking it too slowly."""
        runtime, engine = self._runtime, self._engine
        if type(audio) is not bytes:
            if isinstance(audio, AsyncIterable):
                async for chunk in audio:
                    await self.send_audio(chunk)
                return
            if not isinstance(audio, bytes | bytearray | memoryview):
                raise UsageError(f"send_audio() takes bytes, or an async iterable of them, not {type(audio).__name__}.")
            audio = bytes(audio)
        runtime.require_open()
        if runtime.records_audio:
            for start in range(0, len(audio), limits.MIB):
                runtime.record(ev.AudioRecorded(audio[start : start + limits.MIB]))
        if engine.send_audio(audio):
            runtime.pump()
            if engine.microphone.size > engine.microphone.capacity:
                await runtime.until(lambda: runtime.stopping or not engine.sender_must_wait)
        elif (adapter := engine.adapter) and adapter.frames:
            runtime.write_frames(adapter.frames)

    async def send_video_frame(self, frame: Image) -> None:
        """Show the model a frame of live video. Like audio it is not logged, and is dropped during an outage."""
        self._require("video", "video frames")
        if not isinstance(frame, Image):
            raise UsageError(f"send_video_frame() takes a turnlog.Image, not {type(frame).__name__}.")
        self._runtime.require_open()
        self._engine.send_video(frame.data, frame.media_type)
        self._runtime.pump()

    async def commit_audio(self, respond: bool = True) -> str:
        """End the user's spoken turn. If there was no audio, its reply is `refused`."""
        self._require("push_to_talk", "commit_audio()")
        self._require("silent_commit", "commit_audio(respond=False)", wanted=not respond)
        return self._queue(Commit(), respond)

    async def clear_audio(self) -> None:
        """Drop the audio that has not been committed."""
        self._require("clear", "clear_audio()")
        self._queue(Clear(), False)

    async def request_reply(self) -> str:
        """Ask for a reply without sending a message. Returns an id for `wait_for_reply`."""
        return self._queue(Request(), True)

    async def update(
        self, *, instructions: str | None = None, tools: Iterable[Tool | Callable[..., Any]] | None = None
    ) -> None:
        """Change the instructions or the tools for all later responses. `None` leaves one as it is."""
        setup, runtime = self._engine.setup, self._runtime
        bound = None if tools is None else bind_tools(tools)
        if checked("instructions", instructions, str | None) is not None:
            setup = structs.replace(setup, instructions=_checked_text(instructions or ""))
        if bound is not None:
            setup = structs.replace(setup, tools=tuple(tool.spec for tool in bound.values()))
        for target in self._dialer.targets:
            target.check(setup, self._link)
        runtime.require_open()
        if setup != self._engine.setup:
            self._engine.queue(Update(), False)
            self._engine.setup = setup
            runtime.ledger.record(ev.SessionConfigured(setup))
        if bound is not None and not setup.delegate:
            self._runner.tools = bound
        runtime.pump()

    async def interrupt(self, played_ms: int | None = None) -> None:
        """Stop the reply and drop its unplayed audio. `played_ms` says where in the response playback stopped."""
        if played_ms is not None and not (isinstance(played_ms, int | float) and 0 <= played_ms < math.inf):
            raise UsageError(f"played_ms must be zero or more, not {played_ms!r}.")
        self._require(
            "truncate", "truncating a reply (played_ms=); use played() and interrupt()", played_ms is not None
        )
        self._runtime.require_open()
        self._engine.interrupt(None if played_ms is None else int(played_ms))
        self._runtime.pump()

    async def approve(self, call_id: str) -> None:
        """Let a call that is waiting for approval run."""
        self._decide(ev.ApprovalDecided(call_id, True))

    async def reject(self, call_id: str, reason: str = "it was declined") -> None:
        """Refuse a call that is waiting for approval. The model is told the reason."""
        self._decide(ev.ApprovalDecided(call_id, False, _checked_text(str(reason))))

    # Receiving

    def audio(self) -> AsyncIterator[AudioChunk]:
        """The model's speech from now on, in `output_format`."""
        return self._runtime.audio.subscribe()

    def replies(self) -> AsyncIterator[Reply]:
        """Each reply from now on."""
        return self._runtime.replies.subscribe()

    def events(self) -> AsyncIterator[Record]:
        """Each log record from now on."""
        return self._runtime.events.subscribe()

    def played(self, chunk: AudioChunk) -> None:
        """Report that the listener has heard this chunk. After the first report, the clock no longer estimates."""
        if not chunk.clear:
            self._engine.speaker.playback.report(chunk.response_id, chunk.end_ms)
            self._runtime.notify()

    async def wait_for_reply(self, to: str | None = None) -> Reply:
        """Wait for all that is owed now, tool rounds included, or for the answer to the input with id `to`."""
        runtime, obligations = self._runtime, self._projections.obligations
        if self._in_tool():
            raise UsageError("wait_for_reply() inside a tool would wait for that tool's own result.")
        owed = [id for id in obligations.open_ids if to in (None, id)]
        if owed and not runtime.over:
            reply = await self._await(Waiter(set(owed), runtime.new_flag()))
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
        runtime, speaker = self._runtime, self._engine.speaker
        while not runtime.stopping and runtime.awake() and (end := speaker.finishes_at()) is not None:
            with anyio.move_on_after(end - runtime.clock.now + 0.001):
                await runtime.until(lambda: runtime.stopping or speaker.finishes_at() != end)
        if runtime.error:
            raise runtime.seen_error() or runtime.error

    # Ending

    async def close(self) -> None:
        """End the call. It takes a bounded time and cannot be cancelled. Inside a tool it returns at once."""
        runtime = self._runtime
        if not runtime.stopping and runtime.awake():
            self._engine.microphone.end_batch()
            runtime.pump()
            runtime.stop()
        if not self._in_tool():
            with anyio.CancelScope(shield=True):
                await self._finished.wait()

    async def suspend(self) -> None:
        """Let running tools finish, then leave the call unended, for `turnlog.resume` in another process."""
        runtime, calls = self._runtime, self._engine.ledger.rounds.unfinished
        if self._in_tool():
            raise UsageError("suspend() inside a tool would wait for that tool's own result.")
        runtime.require_open()
        runtime.draining = True
        await runtime.until(lambda: runtime.stopping or not any(call.started for call in calls.values()))
        await self.close()

    async def _run(self) -> None:
        """The session's own task. It is shielded, so that only `close` ends it."""
        runtime = self._runtime
        try:
            async with anyio.create_task_group() as tasks:
                tasks.cancel_scope.shield = True
                runtime.backend.start(tasks, runtime.on_alarm)
                try:
                    self._recover()
                    await self._dialer.run()
                except Exception as error:
                    runtime.crash(error)
                self._end()
                await runtime.journal.make_durable(FLUSH_SECONDS)
                runtime.backend.stop()
                tasks.cancel_scope.cancel()
        finally:
            try:
                runtime.backend.stop()
                if not runtime.over:  # a loop that shuts down cancels every task, shielded or not
                    self._end()
                await runtime.journal.close()
            finally:
                self._finished.set()
                runtime.notify()

    def _recover(self) -> None:
        """If the log has a past, end what its last process left open. Calls first: their results may need a check."""
        runtime, ledger = self._runtime, self._engine.ledger
        self._projections.obligations.settlements = []
        self._returned = self._projections.obligations.latest
        if ledger.log.fresh[0].seq:
            self._screening.recover()
            self._runner.recover()
            ledger.drop(ev.ConnectionDropped("crash", Problem("process_stopped", "the call was resumed from its log")))
            self._link.resumption = self._engine.setup.call_id
        else:
            runtime.journal.add(ledger.log.fresh)  # seeded history is not for guardrails to judge
            ledger.log.fresh = []
        runtime.pump()

    def _end(self) -> None:
        runtime, error = self._runtime, self._runtime.error
        runtime.awake()
        runtime.stopping = runtime.over = True
        if runtime.draining and not error:
            self._engine.disconnect(Ending("suspended", None))
        elif error:
            self._engine.end(ev.SessionEnded("error", Problem(type(error).__name__, str(error))))
        else:
            self._engine.end(ev.SessionEnded("hangup" if self._dialer.hung_up else "closed"))
        runtime.pump()
        for waiter in runtime.waiters:
            if waiter.ids:
                waiter.reply = Reply("closed")
                waiter.flag.set()
        for feed in (runtime.audio, runtime.events, runtime.replies):
            feed.end(runtime.seen_error)

    # Helpers

    def _in_tool(self) -> bool:
        call = CURRENT.get()
        return call is not None and call.session is self and call.id in self._runner.running

    def _require(self, capability: str, what: str, wanted: bool = True) -> None:
        if wanted and not getattr(self._dialer.targets[0].profile, capability):
            raise UnsupportedError(f"{self.model} does not support {what}.")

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

    async def _await(self, waiter: Waiter) -> Reply:
        runtime = self._runtime
        runtime.waiters.append(waiter)
        try:
            await waiter.flag.wait()
        finally:
            runtime.waiters.remove(waiter)
        if waiter.error and (error := runtime.seen_error()):
            raise error
        assert waiter.reply is not None
        return waiter.reply


def _checked_text(text: str) -> str:
    if len(text) > limits.TEXT_CHARS:
        raise LimitError(f"The text has {len(text)} characters; the limit is {limits.TEXT_CHARS}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The text is not valid Unicode: it has a lone surrogate at position {error.start}.") from None
    return text
