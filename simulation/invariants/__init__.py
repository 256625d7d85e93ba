"""The invariants, and when each is checked. They are judged against the simulated servers' truth."""

from typing import TYPE_CHECKING

import turnlog
from turnlog.projections.entries import Entry
from turnlog.projections.state import State
from turnlog.projections.usage import TotalUsage
from turnlog.simulation.invariants import history, responses, waits, wire
from turnlog.simulation.invariants.evidence import EXEMPTIONS, Violation, demand
from turnlog.stores import Store

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

__all__ = ["CODES", "EXEMPTIONS", "Judge", "Violation"]

CODES = (
    *(f"history.{name}" for name in ("prefix", "order", "turn_missing", "phantom_turn", "transcript_lost")),
    *(f"history.{name}" for name in ("rejected_kept", "tool_pairing", "not_restored")),
    *(f"response.{name}" for name in ("missing", "truncated", "duplicated", "mixed")),
    *(f"usage.{name}" for name in ("total", "attribution", "requests")),
    *(f"wire.{name}" for name in ("order", "duplicate", "lost", "refused")),
    *("lifecycle", "wait.early", "wait.hang", "tool.once", "api.unexpected_error", "replay.differs"),
)


class Judge:
    def __init__(self, call: "Call") -> None:
        self._call = call
        self._snapshot: tuple[Entry, ...] = ()
        self._refusals = self._runs = self._reads = 0
        self.store: Store | None = None  # after a crash
        self.ended_in_outage = False
        self.provider_stalled = False  # a script sets this if it means to run into the reply timeout
        self.cleared_at = 0  # the tick of the latest `clear_audio`

    @property
    def _state(self) -> State:
        """A process that resumed a call and could not connect has no session, only the log."""
        session = self._call.session
        return turnlog.replay(self.store) if self.store and self.store is not session.log else session

    @property
    def history(self) -> tuple[Entry, ...]:
        return self._state.history

    @property
    def pending(self) -> tuple[Entry, ...]:
        return self._state.pending

    @property
    def usage(self) -> TotalUsage:
        return self._state.usage

    def all_sends_arrived(self) -> bool:
        return not wire.undelivered(self._call)

    def each_step(self) -> None:
        call, before = self._call, self._snapshot
        self._snapshot = self.history
        # Not with `demand`: these messages would be built at every step.
        if call.app.unexpected:
            raise Violation("api.unexpected_error", repr(call.app.unexpected))
        if self._snapshot[: len(before)] != before:
            raise Violation("history.prefix", f"{before} became {self._snapshot}")
        wire.refusals(call, self._refusals)
        self._refusals = len(call.truth.refusals)
        if len(call.app.runs) != self._runs:
            self._runs = len(call.app.runs)
            wire.tool_runs(call)
        if len(call.world.reads) != self._reads:
            self._reads = len(call.world.reads)
            self._without_counting_twice()
        for wait in call.app.waits:
            if wait.done and not wait.checked:
                wait.checked = True
                waits.early(call, wait)

    def _without_counting_twice(self) -> None:
        """Check the responses so far. Their exemptions are not kept, because `after_close` counts them again."""
        counted = self._call.exemptions.copy()
        responses.contents(self._call)
        self._call.exemptions = counted

    def at_rest(self) -> None:
        call = self._call
        self.ended_in_outage = call.app.ended
        waits.hangs(call)
        if not call.app.ended:
            demand(not call.session.owed, "wait.hang", f"{call.session.owed} is owed, with nothing to come")
            demand(not self.pending, "history.turn_missing", f"{self.pending} never became final")
            if len(call.truth.conversations) > 1:
                history.restored(call)

    def after_close(self) -> None:
        call = self._call
        responses.lifecycle(call, closed=self._state is call.session)
        responses.contents(call)
        responses.usage(call)
        history.turns(call)
        history.transcripts(call)
        history.rejections(call)
        history.tool_pairing(call)
        history.order(call)
        wire.delivery(call)
        wire.tool_runs(call)
        replayed, live = turnlog.replay(call.session.log), call.session
        for name in ("history", "pending", "usage", "owed"):
            ours, theirs = getattr(live, name), getattr(replayed, name)
            if ours != theirs:
                raise Violation("replay.differs", f"{name} was {ours}, and replays as {theirs}")
