"""The reply timeout: the last resort for a provider that has stopped making progress."""

import math

from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.core.state.ledger import Ledger

NO_PROGRESS = (
    ev.ProviderComplained,
    ev.ResumptionPointSaved,
    ev.UsageReported,
    ev.RequestLapsed,
    ev.RateLimitsReported,
    ev.FramesRead,
)


class Watchdog:
    __slots__ = ("_ledger", "_timeout", "deadline", "progress_at")

    def __init__(self, ledger: Ledger, timeout: float) -> None:
        self._ledger = ledger
        self._timeout = timeout
        self.progress_at = ledger.log.clock.now
        self.deadline = math.inf

    def check(self, now: float) -> Problem | None:
        """Give up what has waited too long. Returns the reason, or `None` if nothing was given up."""
        ledger = self._ledger
        if now < self.deadline < math.inf or self._timeout == math.inf:
            return None
        if not ledger.conversation.causes():
            self.deadline = math.inf
            return None
        if ledger.rounds.unfinished or ledger.outbox.held - ledger.lifecycle.responses.keys():
            self.progress_at = now  # tools and checks have timeouts of their own
        owed = ledger.conversation.causes().items()
        due = {cause: max(since, self.progress_at) + self._timeout for cause, since in owed}
        self.deadline = min((at for at in due.values() if at > now), default=math.inf)
        if stalled := tuple(cause for cause, at in due.items() if at <= now):
            error = Problem("reply_timeout", f"the provider made no progress for {self._timeout:g} s")
            ledger.record(ev.ReplyGivenUp(stalled, "timed_out", error))
            return error
        return None
