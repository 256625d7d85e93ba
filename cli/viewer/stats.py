"""A fleet's page. It has no script, and every text in it goes through `_text`."""

import bisect
import html
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnlog.cli.commands import stats_report as report
from turnlog.cli.commands.stats_totals import UNKNOWN, Group
from turnlog.core.log.values import Json
from turnlog.projections.exports import printable

_SILENCE_EDGES = (0, 0.5, 1, 2, 3, 5, 10, 20, 30, 60)
_LATENCY_EDGES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
_LONG_SECONDS = 5
_DAMAGED_SHOWN = 50
_LABEL_CHARS = 35  # that fit under a plot on a phone


class _Bar(NamedTuple):
    label: str
    value: float
    shown: str
    is_bad: bool = False


def body(figures: Json, everything: Group, links: Sequence[str | None]) -> Iterator[str]:
    """`links` has the address of each of the worst calls' pages."""
    yield f"<h1>{_text(report.headline(figures))}</h1><dl>"
    yield from (f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in report.overview(figures))
    yield "</dl>"
    yield _table(report.worst(figures), "worst", links)
    yield '<div class="plots">'
    yield _plot(
        "Calls by longest silence", "at least, seconds", _histogram(everything.longest_silence.counts, _SILENCE_EDGES)
    )
    yield _plot("Replies by latency", "at least, seconds", _histogram(everything.latency.counts, _LATENCY_EDGES))
    if days := [(day[5:], group) for day, group in figures["by_day"].items() if day != UNKNOWN][-report.GROUPS_SHOWN :]:
        yield _plot("Calls by day", "UTC", [_Bar(day, group["calls"], _brief(group["calls"])) for day, group in days])
        silences = [(day, group["longest_silence"]["p95"] or 0) for day, group in days]
        bars = [_Bar(day, p95, f"{p95:.{int(p95 < 10)}f}", p95 >= _LONG_SECONDS) for day, p95 in silences]
        yield _plot("Longest silence by day", "p95, seconds", bars)
    yield "</div>"
    yield from (_table(table, "groups") for table in report.groupings(figures))
    if damaged := figures["damaged"]:
        rows = [["Cause"], *([log["error"]] for log in damaged[:_DAMAGED_SHOWN])]
        more = len(damaged) - _DAMAGED_SHOWN
        yield _table(report.Table("Passed over", rows, f"{more:,} more are in --json." * (more > 0)), "damaged")
    yield f"<p>{_text(report.ungrouped(figures))}</p>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _brief(count: int) -> str:
    return str(count) if count < 1000 else f"{count / 1000:.{int(count < 9950)}f}k"


def _histogram(counts: Counter[float], edges: Sequence[float]) -> list[_Bar]:
    sums = [0] * len(edges)
    for seconds, count in counts.items():
        sums[max(bisect.bisect(edges, seconds) - 1, 0)] += count
    return [_Bar(f"{edge:g}", sum, _brief(sum), edge >= _LONG_SECONDS) for edge, sum in zip(edges, sums, strict=True)]


def _plot(title: str, unit: str, bars: list[_Bar]) -> str:
    """A bar that stands for anything has some height, since the rare calls are the ones that matter."""
    top, marks = max(bar.value for bar in bars), []
    for n, bar in enumerate(bars):
        step, height = 100 / len(bars), max(bar.value / top * 112, 2) if bar.value else 0
        middle, width = (n + 0.5) * step, min(step * 0.76, 16)
        place = f'x="{middle - width / 2:.2f}%" y="{130 - height:.1f}" width="{width:.2f}%" height="{height:.1f}"'
        marks.append(f'<rect class="bad" {place}/>' if bar.is_bad else f"<rect {place}/>")
        marks += [f'<text x="{middle:.2f}%" y="{126 - height:.1f}">{bar.shown}</text>'] * bool(bar.value)
        if sum(len(bar.label) for bar in bars) <= _LABEL_CHARS or (len(bars) - n) % 2:
            marks.append(f'<text class="label" x="{middle:.2f}%" y="146">{_text(bar.label)}</text>')
    told = _text(f"{title}: {', '.join(f'{bar.label}: {bar.shown}' for bar in bars)}")
    plot = f'<svg role="img" aria-label="{told}"><line x2="100%" y1="130.5" y2="130.5"/>{"".join(marks)}</svg>'
    return f"<section><h2>{title} <small>{unit}</small></h2>{plot}</section>"


def _table(table: report.Table, kind: str, links: Sequence[str | None] = ()) -> str:
    headings, *rows = [list(map(_text, row)) for row in table.rows]
    for row, link in zip(rows, links, strict=False):
        row[0] = f'<a href="{_text(link)}">{row[0]}</a>' if link else row[0]
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    cells = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return (
        f'<section class="{kind}"><h2>{_text(table.title)} <small>{table.note}</small></h2>'
        f'<div tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{cells}</tbody></table></div></section>'
    )
