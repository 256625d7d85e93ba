"""One connection's way from its dial to its end.

    HANDSHAKING --accepted--> OPEN --goodbye--> LEAVING
         |                     |                   |
         +-------ended---------+------ended--------+--> OVER

Only an OPEN connection is sent anything but its handshake. A LEAVING one is still read, since a provider may send its
last bill after our goodbye. Once it is OVER the shell closes the socket; frames that come until then are still read.
But a handshake that was ended goes no further either way, since its seed may have what a guardrail has just blocked.

Several things can end it at once: an error frame, the socket's close, a deadline, a rollover. The first is the cause
and the others are its echoes, so the first `Ending` stands.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

from turnlog.core import limits
from turnlog.core.adapter import Adapter, Ending
from turnlog.core.audio.speaker import Converter
from turnlog.core.engine.liveness import ALIVE, Liveness
from turnlog.core.engine.rollover import Rollover
from turnlog.core.log.values import Problem

HANDSHAKE_SECONDS = 10
CONGESTION_SECONDS = 20
GOODBYE_SECONDS = 3


class Phase(Enum):
    HANDSHAKING = auto()
    OPEN = auto()
    LEAVING = auto()
    OVER = auto()


HANDSHAKING, OPEN, LEAVING, OVER = Phase

# What is not listed changes nothing.
TRANSITIONS = {
    (HANDSHAKING, "accepted"): OPEN,
    (HANDSHAKING, "ended"): OVER,
    (OPEN, "goodbye"): LEAVING,
    (OPEN, "ended"): OVER,
    (LEAVING, "ended"): OVER,
}


class Connection:
    def __init__(
        self,
        adapter: Adapter[Any],
        redact: Callable[[str], str],
        to_wire: Converter | None,
        from_wire: Converter | None,
        freeze: float | None = None,
    ) -> None:
        self.adapter, self.redact, self.to_wire, self.from_wire = adapter, redact, to_wire, from_wire
        self.rollover = Rollover(adapter.profile.two_connections)
        self.liveness = Liveness(adapter.clock.now, freeze)
        adapter.was_alive = self.liveness.was_alive
        self.wanted_standby: Literal["socket", "handshake"] | None = None  # how far the shell is to take another
        self.basis: object = None  # what its handshake was made from, until it serves the call
        self.phase = HANDSHAKING
        self.ending: Ending | None = None
        self.congested = False  # the socket's buffer is full
        self.socket_opened_at = math.inf
        self._clock = adapter.clock
        self._overdue_at = math.inf  # for the handshake, a full buffer or the provider's last word, by phase

    @property
    def deadline(self) -> float:
        if self.phase is OPEN:
            return min(
                self._overdue_at, self.adapter.deadline, self.liveness.deadline, self.rollover.deadline(self._clock.now)
            )
        return self._overdue_at if self.phase is OVER else min(self._overdue_at, self.adapter.deadline)

    @property
    def is_read(self) -> bool:
        """An attached call has no seed, and tells of what was said ahead of the handshake's end."""
        return self.adapter.ready or self.phase is HANDSHAKING or bool(self.adapter.setup.call_id)

    def tick(self) -> None:
        if self._clock.now >= self._overdue_at:
            what = "stopped reading" if self.adapter.ready else "did not finish the handshake"
            self.end(Ending("read_failed", Problem("stalled", f"the provider {what}")))
        elif self._clock.now >= self.adapter.deadline and self.phase is not OVER:
            self.adapter.tick()

    def take_frames(self) -> list[bytes]:
        frames, self.adapter.frames = self.adapter.frames, []
        return frames

    def redacted(self, problem: Problem) -> Problem:
        return Problem(self.redact(problem.code), self.redact(problem.message))

    # What the socket did

    def dial_failed(self, error: Problem, status: int | None, retry_after: float) -> None:
        if status is None:
            self.end(Ending("dial_failed", error, "give_up" if error.code == "bad_certificate" else "redial"))
        else:
            self.end(self.adapter.diagnose_status(status, error)._replace(retry_after=retry_after))

    def socket_opened(self) -> None:
        self.socket_opened_at = self._clock.now
        self.liveness.opened(self._clock.now)
        if self.phase is HANDSHAKING:
            self._overdue_at = self._clock.now + HANDSHAKE_SECONDS

    def set_congested(self, congested: bool) -> None:
        if self.congested and not congested:
            self.liveness.heard(self._clock.now)  # the other end is reading, and a ping may be behind the backlog
        self.congested = congested
        if self.phase is OPEN:
            self._overdue_at = self._clock.now + CONGESTION_SECONDS if congested else math.inf

    def socket_closed(self, code: int, reason: str) -> None:
        if code == 1009:
            too_large = Problem("frame_too_large", f"a frame was over the limit (ours is {limits.FRAME_BYTES} bytes)")
            self.end(Ending("read_failed", too_large, "give_up", code))
        else:
            self.end(self.ending or self.adapter.diagnose(code, reason))

    # What the engine decided

    def accept(self) -> None:
        self._move("accepted")
        self.liveness.heard(self._clock.now)
        self.set_congested(self.congested)

    def leave(self, ending: Ending) -> None:
        if self.phase is OPEN:
            self._move("goodbye")
            is_quiet = self.liveness.stage is not ALIVE  # it may be frozen, and a caller may be waiting
            self.ending = ending
            self._overdue_at = (self.liveness.alive_at if is_quiet else self._clock.now) + GOODBYE_SECONDS
            self.adapter.was_alive = lambda since, now: True  # no more pings go out
            if not self.adapter.say_goodbye(ending):
                self.end(ending)
        elif self.phase is HANDSHAKING:
            self.end(ending)

    def end(self, ending: Ending) -> None:
        if self.phase is HANDSHAKING:
            self.adapter.frames.clear()
        self._move("ended")
        self._overdue_at = math.inf
        self.ending = self.ending or ending._replace(error=ending.error and self.redacted(ending.error))

    def _move(self, happened: str) -> None:
        self.phase = TRANSITIONS.get((self.phase, happened), self.phase)
