"""The projections that a live session and a replay have in common."""

from collections.abc import Iterable

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Message, Seed, Setup
from turnlog.projections.entries import Entry
from turnlog.projections.heard import in_context
from turnlog.projections.history import History
from turnlog.projections.obligations import Obligation, Obligations
from turnlog.projections.usage import Bills, TotalUsage


class Facts(Fold):
    setup: Setup | None = None
    ended: ev.SessionEnded | None = None

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self.setup, self.ended = event.setup, None

    @on(ev.SessionEnded)
    def _ended(self, event: ev.SessionEnded) -> None:
        self.ended = event


class Projections:
    """Also the core's `Conversation`."""

    def __init__(self) -> None:
        self.history = History()
        self.bills = Bills()
        self.obligations = Obligations(self.history, self.bills)
        self.facts = Facts()
        self.directions, self.unheard = self.obligations.directions, self.obligations.unheard
        self.folds: Iterable[Fold] = (self.history, self.bills, self.obligations, self.facts)

    def apply(self, record: Record) -> None:
        apply(self.folds, record)

    def causes(self) -> dict[str, float]:
        return self.obligations.causes()

    def owed_entries(self) -> dict[str, str]:
        turns = self.obligations.committed_turns
        return {cause: turns.get(cause, cause) for cause in self.causes()}

    def seed(self) -> tuple[Seed, list[str]]:
        heard = in_context([*self.history.entries, *self.history.placed], self.history.summary)
        return heard, [id for id, said in heard if isinstance(said, Message) and not said.text and not said.images]

    def transcript(self, turn_id: str) -> str:
        return self.history.transcript(turn_id)

    def text_of(self, response_id: str) -> str:
        return entry.text if (entry := self.history.response(response_id)) else ""

    def latest_texts(self) -> dict[str, str]:
        return self.obligations.latest_texts()

    def has_blocked_content(self) -> bool:
        return self.history.has_blocked


class State:
    """What `Session` and `Replay` both show of a call. Each property gives an immutable snapshot."""

    def __init__(self, projections: Projections) -> None:
        self._projections = projections

    @property
    def history(self) -> tuple[Entry, ...]:
        """The final entries. Each snapshot is a prefix of every later one."""
        return self._projections.history.entries

    @property
    def pending(self) -> tuple[Entry, ...]:
        """Entries that are still open, and those that wait behind them."""
        return self._projections.history.pending

    @property
    def usage(self) -> TotalUsage:
        return self._projections.bills.snapshot

    @property
    def owed(self) -> tuple[Obligation, ...]:
        return self._projections.obligations.owed
