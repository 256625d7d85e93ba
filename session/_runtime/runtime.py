"""The shell around the engine: it gives the engine the time, and carries out what the engine decided.

A *step* reads the clock (`awake` or `require_open`), calls the engine, and ends in `pump`. It has no await in it, so
no cancellation can split one.

    LIVE <--carry on-- DRAINING --close--> SUSPENDING --socket closed--> ENDED
      | ---suspend-->     | end                | end                       ^
      +---close, end--> CLOSING <--------------+                           |
                          +------------------socket closed-----------------+

While DRAINING no tool starts, and all else goes on. In SUSPENDING and CLOSING the app can send no more, but frames
and the results of tools are still logged. Once ENDED the log is final, and whatever comes late is dropped. `close` is
the app leaving; `end` is an error or a hang-up, after which there is no call to hand on.
"""

import functools
import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto

import anyio

from turnlog._config.settings import Limits
from turnlog._runtime.captions import Captions
from turnlog._runtime.journal import Journal
from turnlog._runtime.line import Line
from turnlog._runtime.streams import Streams
from turnlog._transport.backend import Flag, current_backend
from turnlog._transport.network import NETWORK
from turnlog.core.adapter import Generated
from turnlog.core.engine.engine import Engine
from turnlog.core.errors import LimitError, SessionClosedError, TurnlogError
from turnlog.core.log import events as ev
from turnlog.core.log.store import Store
from turnlog.core.log.values import Problem
from turnlog.projections.state import Projections


class Phase(Enum):
    LIVE = auto()
    DRAINING = auto()
    SUSPENDING = auto()
    CLOSING = auto()
    ENDED = auto()


LIVE, DRAINING, SUSPENDING, CLOSING, ENDED = Phase
_OPEN = (LIVE, DRAINING)

# What is not listed changes nothing.
TRANSITIONS = {
    (LIVE, "suspend"): DRAINING,
    (LIVE, "close"): CLOSING,
    (LIVE, "end"): CLOSING,
    (DRAINING, "carry on"): LIVE,
    (DRAINING, "close"): SUSPENDING,
    (DRAINING, "end"): CLOSING,
    (SUSPENDING, "end"): CLOSING,
    (SUSPENDING, "socket closed"): ENDED,
    (CLOSING, "socket closed"): ENDED,
}


class Runtime:
    def __init__(
        self, engine: Engine, projections: Projections, store: Store, limits: Limits, recorded: Collection[str]
    ) -> None:
        self.engine, self.ledger, self.clock = engine, engine.ledger, engine.clock
        self.projections = projections
        self.network, self.backend = NETWORK.get(), current_backend()
        self.journal = Journal(store, self.network, self.spawn, self.fail)
        self.streams = Streams(engine.setup.output_format, self.backend.new_flag)
        self.recorded = recorded
        self.reactors: list[Callable[[ev.Event], None]] = []
        self.on_generated: Callable[[Generated], None] = lambda _: None
        self.line: Line | None = None
        self._captions: Captions | None = None
        self.phase = LIVE
        self.error: TurnlogError | None = None
        self.unseen_error: TurnlogError | None = None  # leaving `connect` or `resume` raises it
        self._limits = limits
        self._origin = self.backend.time() - self.clock.now
        self._news: Flag | None = None
        self._alarm_at = math.inf
        self._until_stopped: set[anyio.CancelScope] = set()
        projections.obligations.settlements = []

    # Phases

    @property
    def stopping(self) -> bool:
        return self.phase not in _OPEN

    @property
    def over(self) -> bool:
        return self.phase is ENDED

    def move(self, happened: str) -> None:
        """It may be called in mid-step, so the engine learns of it in a step of its own."""
        before, self.phase = self.phase, TRANSITIONS.get((self.phase, happened), self.phase)
        if before in _OPEN and self.stopping:
            for scope in self._until_stopped:
                scope.cancel()
            self.pump_soon()
        if self.phase is not before:
            self.notify()

    def fail(self, error: Exception) -> None:
        if not isinstance(error, TurnlogError):
            cause, error = error, TurnlogError(f"turnlog failed; please report this: {error!r}")
            error.__cause__ = cause
        if not self.error:
            self.error = self.unseen_error = error
        self.move("end")

    def seen_error(self) -> TurnlogError | None:
        self.unseen_error = None
        return self.error

    def end(self, reason: str) -> None:
        """The socket is closed: make the log final."""
        if self.awake():
            self.move("close")
            suspends, had_listener = self.phase is SUSPENDING, self.streams.audio.was_read
            self.move("socket closed")
            if suspends:
                self.engine.suspend(had_listener=had_listener)
            else:
                error = Problem(type(self.error).__name__, str(self.error)) if self.error else None
                self.engine.end(ev.SessionEnded("error" if error else reason, error), had_listener=had_listener)
            self.pump()
            self.streams.end(self.seen_error)

    # Tasks and waiting

    def spawn(self, task: Callable[[], Awaitable[None]]) -> None:
        self.backend.spawn(functools.partial(self._guarded, task))

    async def _guarded(self, task: Callable[[], Awaitable[None]]) -> None:
        try:
            await task()
        except Exception as error:
            self.fail(error)

    @contextmanager
    def until_stopped(self) -> Iterator[Callable[[], None]]:
        """Cancels its block when the session begins to stop, unless what it yields has been called."""
        with anyio.CancelScope() as scope:
            self._until_stopped.add(scope)
            try:
                yield (release := functools.partial(self._until_stopped.discard, scope))
            finally:
                release()

    def notify(self) -> None:
        if (news := self._news) is not None:
            self._news = None
            news.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is tested again after each new record, and each `notify`."""
        while not condition():
            if self._news is None:
                self._news = self.backend.new_flag()
            await self._news.wait()

    # Steps

    def awake(self) -> bool:
        """Read the clock. False once the log has ended."""
        self.clock.now = self.backend.time() - self._origin
        return self.phase is not ENDED

    def require_open(self) -> None:
        if self.phase not in _OPEN:
            raise self.seen_error() or SessionClosedError("The session is closed.")
        self.clock.now = self.backend.time() - self._origin

    def record(self, event: ev.Event) -> None:
        if self.awake():
            self.engine.record(event)
            self.pump()

    def on_alarm(self) -> None:
        self._alarm_at = math.inf
        try:
            if self.awake():
                self.pump()
        except Exception as error:  # the event loop would only log it
            self.fail(error)

    def pump(self) -> None:
        """Advance the engine, and carry out what it decided."""
        engine, log, ends_at = self.engine, self.ledger.log, self._limits.seconds or math.inf
        try:
            if log.fresh:
                self._publish_records()  # first, so that a limit or a guardrail can stop what would be sent next
            while engine.generated:
                self.on_generated(engine.generated.pop(0))
            if self.phase not in _OPEN:
                ends_at = math.inf
                engine.stop()
            elif self.clock.now >= ends_at:
                raise LimitError(f"The session reached its limit of {ends_at:g} s.")
            backlog = engine.microphone.size
            engine.advance()
            if engine.hangs_up:
                self.move("end")
            if engine.microphone.size < backlog or engine.setup.call_id:  # the end of its playback is in no record
                self.notify()
        except Exception as error:
            self.fail(error)
        if log.fresh:
            self._publish_records()  # ahead of the frames, so that a send is logged before it leaves
        if self.line:
            self.line.carry_out()
        if engine.speaker.chunks:
            self._publish_audio()
        if log.fresh:
            self._publish_records()
        if self._captions:
            ends_at = min(ends_at, self._captions.advance(ended=self.phase is ENDED))
        if (deadline := min(engine.deadline, ends_at)) < self._alarm_at:
            self._set_alarm(deadline)

    def follow_captions(self) -> None:
        self._captions = self._captions or Captions(self.engine, self.projections.history, self.streams.captions)
        self.pump_soon()

    def played(self, response_id: str, ms: int) -> None:
        self.awake()
        self.engine.played(response_id, ms)
        if self.engine.director.is_active:
            self.pump_soon()
        self.notify()

    def pump_soon(self) -> None:
        self._set_alarm(self.clock.now - 1)

    def _set_alarm(self, at: float) -> None:
        self._alarm_at = at
        self.backend.set_alarm(self._origin + at + 1e-4)  # a hair late, lest rounding wake us early

    def _publish_records(self) -> None:
        while records := self.ledger.log.take_fresh():
            self.journal.add(records)
            self.streams.events.publish(records)
            for record in records:
                if self._captions:
                    self._captions.react(record.event)
                for react in self.reactors if self.phase is not ENDED else ():
                    react(record.event)
        if settlements := self.projections.obligations.settlements:
            for ids, reply, is_announced in settlements:
                self.streams.settle(ids, None if self.over and self.error else reply, is_announced)
            settlements.clear()
        self._check_limits()
        self.notify()

    def _publish_audio(self) -> None:
        for chunk in self.engine.take_audio():
            self.streams.audio.publish((chunk,), replacing=chunk.clear)
        self.notify()

    def _check_limits(self) -> None:
        limits = self._limits
        if limits.tokens and (used := self.projections.bills.total.total_tokens) > limits.tokens:
            self.fail(LimitError(f"The session used {used} tokens, past its limit of {limits.tokens}."))
        if limits.responses and self.ledger.lifecycle.generations > limits.responses:
            self.fail(LimitError(f"The session passed its limit of {limits.responses} responses."))
