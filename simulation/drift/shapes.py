"""What a set of connections shows of a protocol: its events, their fields and their order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from turnlog.simulation.drift.protocols import Protocol, Span
from turnlog.simulation.servers.truth import Json

# An event's name, then keys. An object that has a `type` adds that as a step, `<function_call>`, so that the fields of
# one kind of item are not taken for another's. An array adds no step.
Path = tuple[str, ...]

_FREE_FORM = {"parameters", "args", "metadata", "headers"}  # their keys are the app's
_DEEPEST = 24  # more steps than any real field has, so that a damaged capture cannot exhaust the stack
_ENOUGH_SPANS = 30  # in fewer, two events can keep company by chance
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def is_variant(step: str) -> bool:
    return step.startswith("<")


def spelled(path: Path) -> str:
    fields = "".join(step if is_variant(step) else f".{step}" for step in path[1:])
    return f"{path[0]} {fields.removeprefix('.')}".strip()


@dataclass
class Sequenced:
    """The events of one span, by the numbers of the first and the last frame that had each."""

    first: dict[str, int]
    last: dict[str, int]
    over: bool = True  # False if the connection may have ended before the span did


class Shapes:
    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self.kinds: dict[Path, set[str]] = defaultdict(set)  # the JSON types, other than null, of each path seen
        self._values: Counter[Path] = Counter()
        self.objects: Counter[Path] = Counter()
        self.spans: list[Sequenced] = []

    def add(self, frames: Sequence[Json], *, settled: bool = False) -> None:
        spans: dict[Span, Sequenced] = {}
        for number, (frame, span) in enumerate(zip(frames, self._protocol.spans(frames), strict=True)):
            for name, body in self._protocol.events(frame):
                self._note((name,), body)
                if span:
                    order = spans.setdefault(span, Sequenced({}, {}))
                    order.first.setdefault(name, number)
                    order.last[name] = number
        for latest in {kind: order for (kind, _), order in spans.items()}.values():
            latest.over = settled
        self.spans += spans.values()

    def always_has(self, path: Path) -> bool:
        return self._values[path] == self.objects[path[:-1]] > 0

    def orders(self, *, wholly: bool) -> set[tuple[str, str]]:
        """The pairs of events of which the first always begins, or is `wholly` over, before the second begins."""
        orders: dict[tuple[str, str], bool] = {}
        for span in self.spans:
            marks = span.last if wholly else span.first
            for pair in permutations(span.first, 2):
                orders[pair] = orders.get(pair, True) and marks[pair[0]] < span.first[pair[1]]
        return {pair for pair, always in orders.items() if always}

    def companions(self) -> dict[str, dict[str, bool]]:
        """For each event, those that are in every span with it, and whether they always come no later than it."""
        companions: dict[str, dict[str, bool]] = {}
        spans = [span for span in self.spans if span.over]
        for span in spans:
            for name, number in span.first.items():
                known = companions.get(name, dict.fromkeys(span.first, True))
                companions[name] = {
                    other: leads and span.first[other] <= number
                    for other, leads in known.items()
                    if other in span.first
                }
        counts = Counter(name for span in spans for name in span.first)
        return {name: others for name, others in companions.items() if counts[name] >= _ENOUGH_SPANS}

    def _note(self, path: Path, value: object) -> None:
        kinds = self.kinds[path]
        if value is not None:
            kinds.add(_KINDS[type(value)])
            self._values[path] += 1
        if path[-1] not in _FREE_FORM and len(path) < _DEEPEST:
            for member in value if isinstance(value, list) else [value]:
                if isinstance(member, dict):
                    self._note_members(path, member)

    def _note_members(self, path: Path, members: Json) -> None:
        # An error's type says what went wrong, and not what shape the error has.
        if len(path) > 1 and path[-1] != "error" and isinstance(variant := members.get("type"), str):
            path = (*path, f"<{variant}>")
            self.kinds[path].add("object")
        self.objects[path] += 1
        for key, member in members.items():
            self._note((*path, key), member)
