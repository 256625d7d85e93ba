"""Finds a link that has frozen: it is open, and nothing gets through.

    ALIVE ─ quiet ─► PINGED ─ quiet ─► PROBED ─ quiet ─► SUSPECTED ─ quiet, and a standby is open ─► dead

Anything that is read leads back to ALIVE. A missing pong proves nothing, since Gemini's are reported to take up to
30 s. So the provider is also sent a frame that it answers at once, even while its model thinks. Where the protocol has
none, the link is suspected only if its pongs have been prompt and output is due. A standby that opens meanwhile shows
that the network, the provider and this process all work. Each wait counts from when the step before was taken, so a
process that was busy does not run through them.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

QUIET_SECONDS = 45  # with no sign of life, whatever else is known
ALONE_SECONDS = 6  # in suspicion, if no standby opens
GRACE_SECONDS = 0.5  # for what the link may have had ready when the standby opened
PROMPT_SECONDS = 1


class Stage(Enum):
    ALIVE = auto()
    PINGED = auto()
    PROBED = auto()
    SUSPECTED = auto()


ALIVE, PINGED, PROBED, SUSPECTED = Stage
_SHARES = {ALIVE: 4 / 12, PINGED: 3 / 12, PROBED: 2 / 12, SUSPECTED: 3 / 12}  # of the `freeze` setting


class Liveness:
    __slots__ = (
        *("_freeze", "_pinged_at", "_pongs_are_prompt", "_was_probed"),
        *("alive_at", "deadline", "stage", "stage_at", "standby_at", "wants_ping"),
    )

    def __init__(self, now: float, freeze: float | None) -> None:
        """With no `freeze`, a link is never suspected."""
        self._freeze = freeze
        self.alive_at = self.stage_at = self._pinged_at = now
        self.stage, self.deadline = ALIVE, now
        self.standby_at = math.inf
        self.wants_ping = False
        self._pongs_are_prompt: bool | None = None
        self._was_probed = False

    def opened(self, now: float) -> None:
        """The first ping shows how prompt pongs are."""
        self.wants_ping, self._pinged_at = True, now

    def heard(self, now: float) -> None:
        """The deadline stays put, to spare the alarm."""
        self.alive_at = self.stage_at = now
        self.stage = ALIVE

    def ponged(self, now: float) -> None:
        self._pongs_are_prompt = self._pongs_are_prompt is not False and now - self._pinged_at <= PROMPT_SECONDS
        self._pinged_at = math.inf
        self.heard(now)
        self.deadline = now + self._wait

    def was_alive(self, since: float, now: float) -> bool:
        """If nothing shows that, it asks for a sign."""
        if self.alive_at < since:
            self._ping(now)
        return self.alive_at >= since

    def _ping(self, now: float) -> None:
        if self._pinged_at == math.inf:
            self.wants_ping, self._pinged_at = True, now

    def standby_opened(self, now: float) -> None:
        self.standby_at, self.deadline = now, now

    @property
    def _wait(self) -> float:
        return _SHARES[self.stage] * (self._freeze or 30)

    def is_dead(self, now: float, probe: Callable[[], bool], output_is_due: Callable[[], bool]) -> bool:
        """Call this by `deadline`."""
        due = self.stage_at + self._wait
        if self.stage is SUSPECTED:
            self.deadline = min(max(due, self.standby_at + GRACE_SECONDS), due + ALONE_SECONDS)
            return now >= self.deadline
        if now >= due:
            if self.stage is ALIVE:
                self._ping(now)
            elif self.stage is PINGED:
                self._was_probed = bool(self._freeze) and probe()
            elif self.stage is PROBED and now >= self.alive_at + QUIET_SECONDS:
                return True
            has_grounds = self._freeze and (self._was_probed or (self._pongs_are_prompt and output_is_due()))
            later = SUSPECTED if has_grounds else PROBED
            self.stage, self.stage_at = {ALIVE: PINGED, PINGED: PROBED, PROBED: later}[self.stage], now
        self.deadline = self.stage_at + self._wait
        return False
