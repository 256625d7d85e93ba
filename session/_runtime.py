"""The shell around the engine: it gives the engine the time, and carries out what the engine decided.

Everything that changes state is synchronous, and ends in `pump`. So no cancellation can split a step.
"""

import functools
import math
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from turnlog._backend import Flag, current_backend
from turnlog._config import Limits
from turnlog._feeds import Feed
from turnlog._journal import Journal
from turnlog._network import NETWORK, Socket
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.engine import Engine
from turnlog.core.errors import LimitError, SessionClosedError, TurnlogError
from turnlog.core.limits import MIB
from turnlog.core.log import Record
from turnlog.core.store import Store
from turnlog.core.values import AudioChunk
from turnlog.projections.obligations import Reply
from turnlog.projections.state import Projections

UNREAD_AUDIO_SECONDS = 300
UNREAD_RECORDS = 100_000
UNREAD_RECORD_BYTES = 256 * MIB
UNREAD_REPLIES = 10_000

# Resumption handles, and whatever `options=` gave a hosted tool to log in with.
_CREDENTIAL = re.compile(
    rb'("(?:[\w-]*(?:handle|authorization|api.?key|secret|password|token))"\s*:\s*)"(?:[^"\\]|\\.)+"', re.IGNORECASE
)


def _chunk_weight(chunk: AudioChunk) -> int:
    return max(len(chunk.data), 64)  # it costs memory however little it holds


def _record_weight(record: Record) -> int:
    """A large record counts as several, so that the one bound covers both number and bytes."""
    return 1 + len(jsontext.encode(record)) * UNREAD_RECORDS // UNREAD_RECORD_BYTES


@dataclass(eq=False)
class Waiter:
    ids: set[str]
    flag: Flag
    reply: Reply | None = None
    error: bool = False  # the session died with the reply still owed


class Runtime:
    # With this many attributes an instance would get a full dict of its own, of 1.6 KB a call.
    __slots__ = (
        "__weakref__", "_alarm_at", "_ends_at", "_limits", "_loop_time", "_news", "_origin", "_pumping", "_responses",
        "audio", "backend", "clock", "draining", "engine", "error", "error_was_seen", "events", "journal", "ledger",
        "network", "new_flag", "on_connection_news", "over", "projections", "reactors", "records_audio",
        "records_frames", "redact", "replies", "socket", "stopping", "waiters",
    )  # fmt: skip

    def __init__(
        self, engine: Engine, projections: Projections, store: Store, limits: Limits, record: Collection[str]
    ) -> None:
        self.engine, self.ledger, self.clock = engine, engine.ledger, engine.clock
        self.projections = projections
        self.network = NETWORK.get()
        self.journal = Journal(store, self.network, self.spawn, self.stop)
        self.backend = current_backend()
        self.new_flag, self._loop_time = self.backend.new_flag, self.backend.time
        self._origin = self._loop_time() - self.clock.now
        self.records_audio, self.records_frames = "audio" in record, "frames" in record
        audio_bound = int(UNREAD_AUDIO_SECONDS * 1000 * engine.setup.output_format.bytes_per_ms)
        self.audio: Feed[AudioChunk] = Feed("audio", audio_bound, self.new_flag, _chunk_weight)
        self.events: Feed[Record] = Feed("events", UNREAD_RECORDS, self.new_flag, _record_weight)
        self.replies: Feed[Reply] = Feed("replies", UNREAD_REPLIES, self.new_flag, lambda _: 1)
        self.waiters: list[Waiter] = []
        self.reactors: Sequence[Callable[[ev.Event], None]] = []
        self.socket: Socket | None = None
        self.on_connection_news: Callable[[], None] = lambda: None
        self.redact: Callable[[bytes], bytes] = lambda frame: frame
        self.draining = False  # no new tool starts
        self.stopping = False  # the app can send no more, and the socket is being closed
        self.over = False  # the session has ended or been suspended, so late results are dropped
        self.error: TurnlogError | None = None
        self.error_was_seen = False  # if not, leaving `connect` or `resume` raises it
        self._limits = limits
        self._ends_at = limits.seconds or math.inf
        self._responses = self.ledger.lifecycle.response_ids
        self._news: Flag | None = None
        self._alarm_at = math.inf
        self._pumping = False
        engine.may_request = self._check_limits_for_request

    def awake(self) -> bool:
        """Read the clock. False once the log has ended."""
        self.clock.now = self._loop_time() - self._origin
        return not self.over

    def require_open(self) -> None:
        if self.stopping:
            raise self.seen_error() or SessionClosedError("The session is closed.")
        self.clock.now = self._loop_time() - self._origin

    def seen_error(self) -> TurnlogError | None:
        self.error_was_seen = self.error is not None
        return self.error

    def spawn(self, task: Callable[[], Awaitable[None]]) -> None:
        self.backend.spawn(functools.partial(self._guarded, task))

    async def _guarded(self, task: Callable[[], Awaitable[None]]) -> None:
        try:
            await task()
        except Exception as error:
            self.crash(error)

    def record(self, event: ev.Event) -> None:
        if self.awake():
            self.ledger.record(event)
            self.pump()

    def stop(self, error: TurnlogError | None = None) -> None:
        self.error = self.error or error
        self.stopping = True
        self.on_connection_news()
        self.notify()

    def crash(self, error: Exception) -> None:
        if not isinstance(error, TurnlogError):
            cause, error = error, TurnlogError(f"turnlog failed; please report this: {error!r}")
            error.__cause__ = cause
        self.stop(error)

    # Waiting

    def notify(self) -> None:
        if (news := self._news) is not None:
            self._news = None
            news.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is tested again after each new record, and each `notify`."""
        while not condition():
            if self._news is None:
                self._news = self.new_flag()
            await self._news.wait()

    def on_alarm(self) -> None:
        self._alarm_at = math.inf
        try:
            if self.awake():
                self.pump()
        except Exception as error:  # the event loop would only log it
            self.crash(error)

    # Carrying out

    def pump(self) -> None:
        """Advance the engine and carry out what it decided. Read the clock first, with `awake` or `require_open`."""
        if self._pumping:
            return
        engine, self._pumping = self.engine, True
        try:
            if self.ledger.log.fresh:
                self._publish_records()  # first, so that a limit or a guardrail can stop what would be sent next
            if not self.stopping:
                if self.clock.now >= self._ends_at:
                    raise LimitError(f"The session reached its limit of {self._ends_at:g} s.")
                backlog = engine.microphone.size
                engine.advance()
                if engine.microphone.size < backlog:
                    self.notify()
        except Exception as error:
            self.crash(error)
        finally:
            self._pumping = False
        if self.ledger.log.fresh:
            self._publish_records()
        if engine.adapter and engine.adapter.frames:
            self.write_frames(engine.adapter.frames)
        if engine.speaker.chunks:
            self._publish_audio()
        if engine.ending:
            self.on_connection_news()
        if not self.stopping and (deadline := min(engine.deadline, self._ends_at)) < self._alarm_at:
            self._alarm_at = deadline
            self.backend.set_alarm(self._origin + deadline + 1e-4)  # a hair late, lest rounding wake us early

    def write_frames(self, frames: list[bytes]) -> None:
        if socket := self.socket:
            for frame in frames:
                socket.write(frame)
                if self.records_frames:
                    self.record_frame("send", self.redact(frame))
            frames.clear()
            if self.records_frames:
                self._publish_records()

    def record_frame(self, direction: str, frame: bytes) -> None:
        text = _CREDENTIAL.sub(rb'\1"[hidden]"', frame).decode(errors="replace")
        self.ledger.record(ev.FrameRecorded(direction, text))

    def _publish_records(self) -> None:
        log = self.ledger.log
        while records := log.fresh:
            log.fresh = []
            self.journal.add(records)
            self.events.publish(records)
            if not self.over:
                for record in records:
                    for react in self.reactors:
                        react(record.event)
        if settlements := self.projections.obligations.settlements:
            for settlement in settlements:
                self._settle(*settlement)
            settlements.clear()
        self._check_limits()
        self.notify()

    def _publish_audio(self) -> None:
        chunks, self.engine.speaker.chunks = self.engine.speaker.chunks, []
        for chunk in chunks:
            self.audio.publish((chunk,), replacing=chunk.clear)
            if self.records_audio and chunk.data:
                self.ledger.record(ev.AudioRecorded(chunk.data, chunk.response_id))
        if self.ledger.log.fresh:
            self._publish_records()
        self.notify()

    def _settle(self, ids: list[str], reply: Reply, newsworthy: bool) -> None:
        died = self.over and self.error is not None
        if newsworthy and not died:
            self.replies.publish((reply,))
        for waiter in self.waiters:
            if not waiter.ids.isdisjoint(ids):
                waiter.ids.difference_update(ids)
                waiter.error = died
                if newsworthy or waiter.reply is None:
                    waiter.reply = reply
                if not waiter.ids:
                    waiter.flag.set()

    def _check_limits(self) -> None:
        limits = self._limits
        if limits.tokens and (used := self.projections.bills.total.total_tokens) > limits.tokens:
            self.stop(LimitError(f"The session used {used} tokens, past its limit of {limits.tokens}."))
        if limits.responses and len(self._responses) > limits.responses:
            self.stop(LimitError(f"The session passed its limit of {limits.responses} responses."))

    def _check_limits_for_request(self) -> None:
        if self._limits.responses and len(self._responses) >= self._limits.responses:
            raise LimitError(f"The session reached its limit of {self._limits.responses} responses.")
