"""Results as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    limit: float
    at_least: bool = False


class Row(NamedTuple):
    measure: str
    floor: str
    turnlog: str
    result: str
    target: str = ""
    met: str = ""


HEADINGS = ("measure", "floor", "turnlog", "result", "target", "met")


def judged(
    measure: str, floor: str, turnlog: str, rounds: Sequence[float], unit: str, target: Target | None = None
) -> Row:
    """The result is the median of the rounds, then their range. `unit` is a format such as `{:.2f}x`."""
    value = statistics.median(rounds)
    result = unit.format(value)
    if len(rounds) > 1:
        result += f" ({unit.format(min(rounds))} to {unit.format(max(rounds))})"
    if target is None:
        return Row(measure, floor, turnlog, result)
    met = value >= target.limit if target.at_least else value <= target.limit
    bound = f"{'at least' if target.at_least else 'at most'} {unit.format(target.limit)}"
    return Row(measure, floor, turnlog, result, bound, "yes" if met else "**no**")


def compared(
    measure: str,
    floor: Sequence[float],
    turnlog: Sequence[float],
    unit: str,
    compare: Callable[[float, float], float],
    result_unit: str,
    target: Target | None = None,
) -> Row:
    """Each sample is compared with the floor's sample of the same round."""
    rounds = [compare(ours, theirs) for ours, theirs in zip(turnlog, floor, strict=True)]
    medians = unit.format(statistics.median(floor)), unit.format(statistics.median(turnlog))
    return judged(measure, *medians, rounds, result_unit, target)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Row by row, since each can take a while."""
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row[: len(headings)])} |", flush=True)
