"""Which differences between a capture, the simulator and the declared types count, and which of them are critical."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from turnlog.simulation.drift.shapes import Path, Shapes, is_variant, spelled
from turnlog.simulation.drift.types import Declared, Field

# The adapters read these only in the frames of another client, which `turnlog import` decodes with the same structs.
_SENT_BY_CLIENTS = {("Part", "functionResponse"), ("Item", "output")}


class Difference(NamedTuple):
    kind: str
    subject: str
    detail: str
    critical: bool


@dataclass
class Comparison:
    """One provider's simulator, held against what else is known of that provider."""

    simulated: Shapes
    recorded: Sequence[Shapes]  # every capture of it
    adapter: Declared
    sdk: Declared
    stands_in: bool = False  # the captures are all of another provider's, whose dialect this simulator shares

    def __post_init__(self) -> None:
        self._begins_first = self.simulated.orders(wholly=False)
        self._ends_first = self.simulated.orders(wholly=True)
        self._companions = self.simulated.companions()

    def differences(self, capture: Shapes) -> Iterator[Difference]:
        yield from self._not_simulated(capture)
        yield from self._not_recorded(capture)
        yield from self._out_of_order(capture)
        yield from self._left_out(capture)

    def _not_simulated(self, capture: Shapes) -> Iterator[Difference]:
        known = self.simulated.kinds
        for path, kinds in capture.kinds.items():
            if path not in known and (len(path) == 1 or path[:-1] in known):
                kind, detail = "missing", "recorded, and the simulator never sends it"
            elif path in known and kinds and not kinds & known[path]:
                theirs, ours = " or ".join(sorted(kinds)), " or ".join(sorted(known[path])) or "null"
                kind, detail = "type", f"recorded as {theirs}, and simulated as {ours}"
            else:
                continue
            witnesses = ["the adapter reads it"] * (path in self.adapter) + ["the SDK has it"] * (path in self.sdk)
            yield Difference(kind, spelled(path), "; ".join([detail, *witnesses]), bool(witnesses))

    def _not_recorded(self, capture: Shapes) -> Iterator[Difference]:
        """Where the simulator and the adapter agree on a field that the provider does not send."""
        for path, kinds in self.simulated.kinds.items():
            parent = path[:-1]
            if path in capture.kinds or not capture.objects[parent] or is_variant(path[-1]):
                continue
            if not (self.simulated.always_has(path) and path in self.adapter):
                continue
            strangers = [
                other[-1]
                for other, its_kinds in capture.kinds.items()
                if other[:-1] == parent and its_kinds == kinds and self._is_unknown(other)
            ]
            detail = "the adapter reads it and the simulator always sends it, but it is not recorded"
            if strangers:
                yield Difference("misnamed", spelled(path), f"{detail}; {' or '.join(strangers)} is", True)
            else:
                nowhere = not any(path in other.kinds for other in self.recorded)
                yield Difference("invented", spelled(path), detail, nowhere and not self.stands_in)

    def _is_unknown(self, path: Path) -> bool:
        return not (path in self.simulated.kinds or path in self.adapter or path in self.sdk)

    def _out_of_order(self, capture: Shapes) -> Iterator[Difference]:
        """Which of two streams begins first is an accident, so only an order that never overlaps can be critical."""
        for first, second in sorted(capture.orders(wholly=True)):
            if (second, first) in self._begins_first:
                critical = (second, first) in self._ends_first and all((n,) in self.adapter for n in (first, second))
                yield Difference("order", first, f"recorded before {second}, and always simulated after it", critical)

    def _left_out(self, capture: Shapes) -> Iterator[Difference]:
        """Events that the simulator never goes without, in spans of the capture that would have had them by now."""
        seen = {name for span in capture.spans for name in span.first}
        expected = {
            other: name
            for span in capture.spans
            for name in span.first
            for other, leads in self._companions.get(name, {}).items()
            if other not in seen and (leads or span.over)
        }
        for other, name in expected.items():
            detail = f"the simulator always sends it with {name}, but it is not recorded"
            yield Difference("dropped", other, detail, (other,) in self.adapter)


def untried(adapter: Declared, sdk: Declared, simulated: Sequence[Shapes]) -> Iterator[Difference]:
    """What an adapter reads and no simulator of its protocol sends. Its structs serve many events: any one will do."""
    sent = {field for shapes in simulated for path in shapes.kinds for field in adapter.fields_at(path)}
    places: dict[Field, list[Path]] = {}
    for path in adapter.paths():
        if len(path) == 1 or adapter.fields_at(path[:-1]) & sent:
            for field in adapter.fields_at(path) - sent:
                places.setdefault(field, []).append(path)
    detail = "the adapter reads it, and no simulator sends it"
    for (struct, key), paths in places.items():
        if (struct.__name__, key) in _SENT_BY_CLIENTS:
            continue
        if declared := next((path for path in paths if path in sdk), None):
            yield Difference("missing", spelled(declared), f"{detail}; the SDK has it", True)
        else:
            yield Difference("missing", key if struct is object else f"{struct.__name__}.{key}", detail, False)


def undeclared(sdk: Declared, simulated: Shapes, recorded: Sequence[Shapes]) -> Iterator[Difference]:
    """What only the simulator vouches for."""

    def is_attested(path: Path) -> bool:
        return path in sdk or any(path in capture.kinds for capture in recorded)

    for path in simulated.kinds:
        if not is_attested(path) and (len(path) == 1 or is_attested(path[:-1])):
            yield Difference("unattested", spelled(path), "simulated, and neither recorded nor in the SDK", False)
