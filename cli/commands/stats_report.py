"""A fleet's figures as tables of text, which the terminal and the page both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnlog.cli.commands.report import one_line
from turnlog.cli.commands.stats_cache import HAS_PRICES
from turnlog.cli.commands.stats_totals import METADATA_VALUES
from turnlog.core.log.values import Json

GROUPS_SHOWN = 14
_NAME_CHARS = 40
_ENDINGS = {"hangup": ", until the call ended", "error": ", until the call failed", "open": ", until the log ends"}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first has the headings
    note: str = ""


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s" if value < 10 else f"{value:,.1f} s"


def dollars(group: Json) -> str:
    if group["cost"] is None or (group["unpriced"] and not group["cost"]):
        return "-"
    return f"${group['cost']:,.{2 if group['cost'] >= 0.1 else 4}f}{'+' * bool(group['unpriced'])}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def overview(figures: Json) -> list[list[str]]:
    def counts(key: str) -> str:
        return ", ".join(f"{count:,} {status.replace('_', ' ')}" for status, count in figures[key].items()) or "none"

    def spread(key: str) -> str:
        return ", ".join(f"{name} {seconds(figures[key][name])}" for name in ("p50", "p95", "p99", "max"))

    unpriced = f" ({counted(figures['unpriced'], 'call')} not wholly priced)" if figures["unpriced"] else ""
    return [
        ["Outcomes", counts("outcomes")],
        ["Replies", counts("replies")],
        ["Tools", counts("tools")],
        ["Longest silence", spread("longest_silence")],
        ["Reply latency", spread("latency")],
        ["Drops", f"{figures['drops']:,}"],
        ["Cost", dollars(figures) + unpriced if HAS_PRICES else "needs an extra: pip install 'turnlog[cost]'"],
    ]


def headline(figures: Json) -> str:
    damaged = f"; {counted(len(figures['damaged']), 'log')} passed over" if figures["damaged"] else ""
    return f"{counted(figures['calls'], 'call')}, {figures['seconds'] / 60:,.1f} minutes{damaged}"


def why(call: Json) -> str:
    return f"{call['silence_cause']}{_ENDINGS.get(call['silence_ended'], '')}" if call["silence_cause"] else "-"


def worst(figures: Json) -> Table:
    rows = [
        [c["log"], seconds(c["longest_silence"]), _clock(c["silence_start"]), c["outcome"], why(c)]
        for c in figures["worst"]
    ]
    return Table("Worst calls", [["Log", "Silence", "At", "Outcome", "Waiting for"], *rows])


def _clock(at: float | None) -> str:
    return "-" if at is None else f"{at // 60:.0f}:{at % 60 // 1:02.0f}"


def groupings(figures: Json) -> Iterator[Table]:
    yield _grouping("day", dict(reversed(figures["by_day"].items())))
    yield _grouping("model", figures["by_model"])
    for key, groups in figures["by_metadata"].items():
        yield _grouping(key, groups)


def _grouping(name: str, groups: Json) -> Table:
    rows = [[_short(name), "Calls", "Errors", "Drops", "Silence p50", "p95", "Latency p50", "p95", "Cost"]]
    for value, group in list(groups.items())[:GROUPS_SHOWN]:
        counts = (f"{count:,}" for count in (group["calls"], group["outcomes"].get("error", 0), group["drops"]))
        times = (seconds(group[key][rank]) for key in ("longest_silence", "latency") for rank in ("p50", "p95"))
        rows.append([_short(value), *counts, *times, dollars(group)])
    more = len(groups) - GROUPS_SHOWN
    return Table(f"By {name}", rows, f"{more:,} more are in --json." if more > 0 else "")


def _short(name: str) -> str:
    return name if len(name) <= _NAME_CHARS else name[: _NAME_CHARS - 3] + "..."


def ungrouped(figures: Json) -> str:
    keys = ", ".join(figures["ungrouped"])
    return f"Not grouped, for having over {METADATA_VALUES} values: {keys}. Use --sql." if keys else ""


def describe(figures: Json) -> Iterator[str]:
    yield headline(figures)
    if not figures["calls"]:
        return
    yield from ["", *aligned(overview(figures))]
    for table in groupings(figures):
        yield from ["", *aligned(table.rows, right=range(1, 9)), *filter(None, [table.note])]
    if note := ungrouped(figures):
        yield from ["", one_line(note)]
    yield from ["", "Worst calls", *aligned(worst(figures).rows, right=(1, 2))]


def aligned(rows: Sequence[Sequence[str | None]], right: Sequence[int] = ()) -> Iterator[str]:
    cells = [["NULL" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            (str.rjust if n in right else str.ljust)(cell, widths[n]) for n, cell in enumerate(row)
        ).rstrip()
