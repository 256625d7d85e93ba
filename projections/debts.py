"""Each obligation as a span, from when it arose until it was settled."""

from dataclasses import dataclass

from turnlog.core.log.records import Record
from turnlog.projections.obligations import Obligation, Obligations, Reply
from turnlog.projections.spans import Span


@dataclass(kw_only=True)
class Debt(Span):
    obligation: Obligation  # as it last stood
    reply: Reply | None = None
    settled_by: Record | None = None


class Debts:
    def __init__(self, obligations: Obligations) -> None:
        self._obligations = obligations
        self.all: list[Debt] = []  # in the order in which they arose
        self.open: dict[str, Debt] = {}

    def add(self, record: Record) -> None:
        """Call this after the obligations have applied the record."""
        before, self.open = self.open, {}
        for owed in self._obligations.owed:
            if not (debt := before.pop(owed.id, None)):
                self.all.append(debt := Debt(owed.id, record.seq, owed.since, record.at, "open", obligation=owed))
            debt.obligation, debt.end, self.open[owed.id] = owed, record.at, debt
        for id, debt in before.items():
            debt.reply, debt.settled_by = self._obligations.settled[id], record
            debt.end, debt.status = record.at, debt.reply.status
