"""A fleet's figures, added up a call at a time. What is held does not grow with the number of calls."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import structs

from turnlog.cli.commands.stats_reading import Log, Reading
from turnlog.core import jsontext
from turnlog.core.log.values import Json
from turnlog.projections.summary import Summary

METADATA_KEYS = 20
METADATA_VALUES = 100  # a key with more, such as a call's own id, groups nothing
UNKNOWN = "unknown"


class Spread:
    """Times in seconds, counted to the hundredth below 10 s, and to three digits above."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def figures(self) -> Json:
        """Percentiles by nearest rank."""
        ranks = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
        figures: Json = dict.fromkeys(ranks)
        seen, total = 0, self.counts.total()
        for seconds, count in sorted(self.counts.items()):
            seen += count
            figures |= {name: seconds for name, p in ranks.items() if figures[name] is None and seen * 100 >= p * total}
        return {"count": total, **figures}


def _rounded(seconds: Iterable[float]) -> list[float]:
    return [round(each, 2) if each < 10 else float(f"{each:.3g}") for each in seconds if math.isfinite(each)]


class Group:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.replies: Counter[str] = Counter()
        self.tools: Counter[str] = Counter()
        self.longest_silence, self.latency = Spread(), Spread()
        self.seconds = 0.0
        self.drops = self.unpriced = 0
        self.cost: float | None = None

    def add(self, call: Summary, silence: list[float], latencies: list[float]) -> None:
        self.outcomes[call.outcome] += 1
        self.replies.update(call.replies)
        self.tools.update([tool.status for tool in call.tools])
        self.longest_silence.counts.update(silence)
        self.latency.counts.update(latencies)
        self.seconds += call.seconds
        self.drops += call.drops
        self.unpriced += not call.cost_is_whole
        self.cost = self.cost if call.cost is None else (self.cost or 0) + call.cost

    def figures(self) -> Json:
        return {
            "calls": self.outcomes.total(),
            "seconds": round(self.seconds, 3),
            "outcomes": dict(self.outcomes.most_common()),
            "replies": dict(self.replies.most_common()),
            "tools": dict(self.tools.most_common()),
            "longest_silence": self.longest_silence.figures(),
            "latency": self.latency.figures(),
            "drops": self.drops,
            "cost": None if self.cost is None else round(self.cost, 6),
            "unpriced": self.unpriced,
        }


class Totals:
    def __init__(self, worst: int) -> None:
        self.all = Group()
        self.warnings: list[str] = []
        self._damaged: list[Json] = []
        self._read = 0
        self._days: dict[str, Group] = defaultdict(Group)
        self._models: dict[str, Group] = defaultdict(Group)
        self._metadata: dict[str, dict[str, Group] | None] = {}
        self._worst: list[tuple[float, int, Log, Summary]] = []
        self._wanted = worst

    def add(self, reading: Reading) -> None:
        if not (call := reading.summary):
            self._damaged.append({"log": reading.log.name, "error": reading.problem})
            self.warnings.append(f"passed over: {reading.problem}")
            return
        self.warnings += [f"warning: {reading.problem}"] if reading.problem else []
        self._read += reading.is_fresh
        silence = _rounded([call.longest_silence])
        latencies = _rounded(turn.latency for turn in call.turns if turn.latency is not None and turn.kind != "say")
        day = self._days[(started(call) or UNKNOWN)[:10]]
        for group in (self.all, day, self._models[call.model or UNKNOWN], *self._labelled(call.metadata)):
            group.add(call, silence, latencies)
        push = heapq.heappush if len(self._worst) < self._wanted else heapq.heappushpop
        push(self._worst, (call.longest_silence, -self.all.outcomes.total(), reading.log, call))

    def _labelled(self, metadata: Json) -> Iterable[Group]:
        for key, value in metadata.items():
            if len(self._metadata) < METADATA_KEYS:
                self._metadata.setdefault(key, defaultdict(Group))
            if (groups := self._metadata.get(key)) is not None:
                yield groups[jsontext.as_text(value)]
                if len(groups) > METADATA_VALUES:
                    self._metadata[key] = None

    @property
    def worst(self) -> list[tuple[Log, Summary]]:
        return [(log, call) for _, _, log, call in sorted(self._worst, reverse=True)]

    def figures(self) -> Json:
        return {
            **self.all.figures(),
            "read": self._read,
            "by_day": {day: group.figures() for day, group in sorted(self._days.items())},
            "by_model": _largest_first(self._models),
            "by_metadata": {key: _largest_first(groups) for key, groups in sorted(self._metadata.items()) if groups},
            "ungrouped": sorted(key for key, groups in self._metadata.items() if groups is None),
            "worst": [
                {k: v for k, v in row(log, call).items() if k not in ("turns", "tools")} for log, call in self.worst
            ],
            "damaged": self._damaged,
        }


def _largest_first(groups: dict[str, Group]) -> Json:
    return {name: groups[name].figures() for name in sorted(groups, key=lambda n: (-groups[n].outcomes.total(), n))}


def started(call: Summary) -> str | None:
    with suppress(OverflowError, ValueError, OSError):
        if call.started_at is not None:
            return (
                datetime.fromtimestamp(call.started_at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            )
    return None


def row(log: Log, call: Summary) -> Json:
    return {"log": log.name, **structs.asdict(call), "started_at": started(call)}
