"""For a provider that has stopped making progress on a link that works.

A model may think for long, so its silence alone is ended only by the reply timeout. But it is a *stall* if the caller
has asked something further meanwhile, which would wait behind it.
"""

import math
from collections.abc import Callable

from turnlog.core.engine.absence import Absence
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.core.state.ledger import Ledger

NO_PROGRESS = (
    ev.ProviderComplained,
    ev.InputRejected,
    ev.ResumptionPointSaved,
    ev.UsageReported,
    ev.RequestLapsed,
    ev.RateLimitsReported,
    ev.FramesRead,
    ev.FrameSkipped,
)


class Watchdog:
    __slots__ = ("_ledger", "_timeout", "absence", "deadline", "gone_deadline", "progress_at", "stall_deadline")

    def __init__(self, ledger: Ledger, timeout: float) -> None:
        self._ledger = ledger
        self._timeout = timeout
        self.absence = Absence(ledger)
        self.progress_at = ledger.log.clock.now
        self.deadline = self.stall_deadline = self.gone_deadline = math.inf

    def note(self, event: ev.Event) -> None:
        """Call this before the event is in the log. What a timer of ours decides is no progress."""
        self.absence.note(event)
        match event:
            case ev.TranscriptEnded(status="given_up") | ev.SpeechAbandoned(continued_as=None):
                return
            case ev.ReplyGivenUp(status="refused"):
                return
            case ev.ResponseEnded(id, "interrupted", inferred=True) if id in [*self._ledger.lifecycle.responses][:-1]:
                return  # a later response has shown that it was over
        if not isinstance(event, NO_PROGRESS):
            self.progress_at = self._ledger.log.clock.now

    def stop(self) -> None:
        self._timeout = self.deadline = self.stall_deadline = self.gone_deadline = math.inf
        self.progress_at = self._ledger.log.clock.now

    def is_stalled(self, now: float, seconds: float, heard_until: float) -> bool:
        ledger, owed = self._ledger, self._ledger.conversation.causes()
        self.stall_deadline = max(self.progress_at, heard_until) + seconds if owed else math.inf
        if now < self.stall_deadline:
            return False
        self.stall_deadline, responses, asked = math.inf, ledger.lifecycle.responses, ledger.outbox.asked
        running = ledger.rounds.unfinished.values()
        if any(call.hosted for call in running) or (running and responses.keys() <= ledger.paused_responses()):
            return False  # a new connection would lose the one, and the provider may be waiting for the other
        if ledger.outbox.held - responses.keys() or any(response.given for response in responses.values()):
            return False
        if any(turn.awaits_commit and not (turn.chars or turn.presumed) for turn in ledger.lifecycle.turns.values()):
            return False  # the caller is speaking
        taken = {cause for id, response in responses.items() for cause in (id, *response.answers)}
        taken |= ledger.rounds.calls.keys() if running else set()  # a result waits for the rest of its round
        behind = [at for cause, at in owed.items() if cause not in taken and (responses or cause not in asked)]
        guarded = (id for id, request in ledger.conversation.directions.items() if not request.interruptible)
        behind += [owed[id] for id in guarded if id in owed and id in taken]  # the caller is silenced, and cannot ask
        if behind and (responses or not asked.isdisjoint(owed)):
            self.stall_deadline = min(behind) + seconds / 2
        return now >= self.stall_deadline

    def model_is_gone(self, now: float, seconds: float) -> bool:
        gone_at = self.absence.since + seconds
        self.gone_deadline = gone_at if now < gone_at else math.inf
        return now >= gone_at

    def check(self, now: float, busy_until: Callable[[], float]) -> Problem | None:
        """Give up what has waited too long since the line fell quiet. Returns the reason, if there was any such."""
        ledger = self._ledger
        if now < self.deadline < math.inf or self._timeout == math.inf:
            return None
        causes = ledger.conversation.causes()
        # The reply to one that was interrupted waits for a verdict, which comes only at its end.
        owed = causes or dict.fromkeys(ledger.outbox.held & ledger.lifecycle.responses.keys(), self.progress_at)
        if not owed:
            self.deadline = math.inf
            return None
        if ledger.rounds.unfinished or ledger.outbox.held - ledger.lifecycle.responses.keys():
            self.progress_at = now  # tools and checks have timeouts of their own
        quiet_since = max(self.progress_at, busy_until()) if now >= self.deadline else self.progress_at
        due = {cause: max(since, quiet_since) + self._timeout for cause, since in owed.items()}
        self.deadline = min((at for at in due.values() if at > now), default=math.inf)
        if stalled := tuple(cause for cause, at in due.items() if at <= now):
            error = Problem("reply_timeout", f"the provider made no progress for {self._timeout:g} s")
            self.absence.note(given_up := ev.ReplyGivenUp(stalled, "timed_out", error))
            ledger.record(given_up)
            self.progress_at = self.progress_at if causes else now  # in an outage it stays open
            return error
        return None
