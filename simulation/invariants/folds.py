"""The live state is a fold of the log: a ledger that is given only the records ends up the same, field for field."""

from collections.abc import Iterable, Sequence
from typing import Any

import turnlog
from turnlog.core.log.records import Fold
from turnlog.core.log.values import Clock
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections
from turnlog.simulation.invariants.evidence import Violation

_NOT_STATE = ("_snapshot", "_causes", "settlements")  # two caches, and news that the shell has yet to take


class Refold:
    """A fresh fold of one session's log. It takes each record once, so a check at every step is cheap."""

    def __init__(self, session: turnlog.Session) -> None:
        self._log = Ledger(Clock(), Projections()).log
        pairs = zip(session._runtime.ledger.log.folds, self._log.folds, strict=True)
        self._folds = [(live, fresh, vars(live).keys() - _fields(live)) for live, fresh in pairs]

    def check(self, records: Sequence[turnlog.Record], code: str) -> None:
        """`records` is the whole log so far. State that strays in a step with no record is seen at the next one."""
        if len(records) == self._log.length:
            return
        for record in records[self._log.length :]:
            self._log.restore(record)
        for live, fresh, not_state in self._folds:
            for name in sorted((vars(live).keys() | vars(fresh).keys()) - not_state):
                if difference := _difference(getattr(live, name, None), getattr(fresh, name, None)):
                    raise Violation(code, f"{type(live).__name__}.{name}{difference}")


def _fields(value: object) -> dict[str, Any]:
    """But for other folds and their methods: those are compared in their own right."""
    names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
    fields = {name: getattr(value, name) for name in sorted(names) if name not in _NOT_STATE}
    return {name: field for name, field in fields.items() if not (isinstance(field, Fold) or callable(field))}


def _difference(live: Any, fresh: Any) -> str:
    """The path to the first, and both values. The order of a dict counts, and the identity of an object does not."""
    parts: Iterable[tuple[object, Any, Any]]
    if live == fresh and not (isinstance(live, dict) and [*live] != [*fresh]):
        return ""
    if isinstance(live, dict) and isinstance(fresh, dict) and [*live] == [*fresh]:
        parts = zip(live, live.values(), fresh.values(), strict=True)
    elif isinstance(live, list | tuple) and type(live) is type(fresh) and len(live) == len(fresh):
        parts = zip(range(len(live)), live, fresh, strict=True)
    elif type(live) is type(fresh) and (fields := _fields(live)):
        return _difference(fields, _fields(fresh))
    else:
        return f" is {live!r}, but the log gives {fresh!r}"
    return next((f".{key}{found}" for key, ours, theirs in parts if (found := _difference(ours, theirs))), "")
