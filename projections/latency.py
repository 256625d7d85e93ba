"""Where the time went."""

from collections.abc import Iterable

from msgspec import Struct

from turnlog.core.log.records import Record
from turnlog.projections import spans as sp
from turnlog.projections.timeline import Timeline


class Span(Struct, frozen=True):
    id: str
    start: float
    seconds: float
    inferred: bool = False  # the provider gave no end of speech, so it starts at the last piece of transcript


class Latency(Struct, frozen=True):
    replies: tuple[Span, ...]  # from the end of speech, or from a send, to the first audio (or text) that answers it
    tools: tuple[Span, ...]
    reconnects: tuple[Span, ...]  # from a drop until the next connection was ready; the id is the drop's reason


def latency(records: Iterable[Record]) -> Latency:
    timeline = Timeline()
    for record in records:
        timeline.add(record)
    return latency_of(timeline.finish())


def latency_of(spans: list[sp.Span]) -> Latency:
    runs = [(call.id, run) for call in sp.only(sp.Call, spans) if call.result for run in call.runs[-1:]]
    return Latency(
        tuple(Span(wait.id, wait.start, wait.seconds, wait.inferred) for wait in sp.only(sp.Wait, spans)),
        tuple(Span(id, run.start, run.seconds) for id, run in runs),
        tuple(
            Span(outage.id, outage.start, outage.seconds) for outage in sp.only(sp.Outage, spans) if not outage.status
        ),
    )
