"""What was billed: in all, by response and by model."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import structs

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Usage

NOTHING = Usage()


class TotalUsage(Usage, frozen=True, gc=True):
    """A session's `Usage`, with its shares."""

    by_response: Mapping[str, Usage] = MappingProxyType({})
    by_model: Mapping[str, Usage] = MappingProxyType({})

    def __repr__(self) -> str:
        return f"TotalUsage({', '.join(f'{n}={v}' for n in Usage.__struct_fields__ if (v := getattr(self, n)))})"


class Bills(Fold):
    def __init__(self) -> None:
        self.by_response: dict[str, Usage] = {}
        self._by_model: dict[str, Usage] = {}
        self._model = ""
        self._snapshot: TotalUsage | None = None

    @property
    def total(self) -> Usage:
        return sum(self._by_model.values(), NOTHING)

    @property
    def snapshot(self) -> TotalUsage:
        if self._snapshot is None:
            self._snapshot = TotalUsage(
                **structs.asdict(self.total),
                by_response=MappingProxyType(self.by_response.copy()),
                by_model=MappingProxyType(self._by_model.copy()),
            )
        return self._snapshot

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._model = event.setup.model

    @on(ev.UsageReported)
    def _reported(self, event: ev.UsageReported) -> None:
        usage, model = event.usage, event.model or self._model
        self._snapshot = None
        self._by_model[model] = self._by_model.get(model, NOTHING) + usage
        if id := event.response_id:
            self.by_response[id] = self.by_response[id] + usage if id in self.by_response else usage
