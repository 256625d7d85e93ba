"""A call in figures, for `turnlog stats`. It has none of what was said, and no tool's arguments or result."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from msgspec import Struct, structs

from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.projections import spans as sp
from turnlog.projections.silences import Silence, Silences
from turnlog.projections.steering import kind_of

_TEXT_OF = {  # which text a piece belongs to
    ev.TextGenerated: attrgetter("event.response_id", "event.part", "event.channel"),
    ev.TranscriptExtended: attrgetter("event.turn_id"),
    ev.TranscriptRevised: attrgetter("event.turn_id"),
}
_text = attrgetter("event.text")


class Turn(Struct, frozen=True, omit_defaults=True, gc=False):
    """Something of the caller's or the app's that wanted a reply."""

    id: str
    kind: str  # speech, say or input
    start: float
    status: str  # that of its reply, or `open`
    silence: float  # the longest that began while it was owed
    latency: float | None = None
    error: str | None = None


class ToolRun(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    name: str
    start: float
    status: str
    seconds: float | None = None  # none if it never ran, or never finished


class Summary(Struct, kw_only=True):
    model: str | None
    metadata: dict[str, object]
    seconds: float
    outcome: str  # the reason why it ended, or `open`
    error: str | None
    drops: int
    outage_seconds: float
    silent_seconds: float
    longest_silence: float
    silence_start: float | None = None
    silence_stage: str | None = None  # the kind of stage that most of it went to
    silence_cause: str | None = None
    silence_ended: str | None = None
    input_tokens: int
    output_tokens: int
    replies: dict[str, int]  # by status
    turns: list[Turn]
    tools: list[ToolRun]
    started_at: float | None = None
    cost: float | None = None  # of all that could be priced
    cost_is_whole: bool = False


def condensed(records: Iterable[Record]) -> list[Record]:
    """Most of a log is runs of pieces of one text. All but the first of a run become one, with the same figures."""
    kept: list[Record] = []
    for kind, alike in groupby(records, attrgetter("event.__class__")):
        if kind not in _TEXT_OF:
            kept += alike
            continue
        for _, (first, *rest) in groupby(alike, _TEXT_OF[kind]):
            kept.append(first)
            if rest:
                last, text = rest[-1], "".join(map(_text, rest[-1:] if kind is ev.TranscriptRevised else rest))
                kept.append(Record(last.seq, last.at, structs.replace(last.event, text=text)))
    return kept


def summarise(call: Silences) -> Summary:
    """`call` has been given every record."""
    silences, spans = call.finish(), call.timeline.done
    facts, usage = call.projections.facts, call.projections.bills.total
    outages = [outage for outage in sp.only(sp.Outage, spans) if not outage.is_planned]
    longest = max(silences, key=lambda silence: silence.seconds, default=None)
    summary = Summary(
        model=facts.setup.model if facts.setup else None,
        metadata=facts.setup.metadata if facts.setup else {},
        seconds=call.timeline.at,
        outcome=facts.ended.reason if facts.ended else "open",
        error=facts.ended.error.code if facts.ended and facts.ended.error else None,
        drops=len(outages),
        outage_seconds=round(sum(outage.seconds for outage in outages), 4),
        silent_seconds=round(sum(silence.seconds for silence in silences), 4),
        longest_silence=longest.seconds if longest else 0.0,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        replies=dict(Counter(reply.status for reply in call.replies)),
        turns=_turns(call, silences),
        tools=[_run(tool) for tool in sp.only(sp.Call, spans)],
    )
    if longest:
        summary.silence_start, summary.silence_ended = longest.start, longest.ended
        if stage := max(longest.stages, key=lambda stage: stage.seconds, default=None):
            summary.silence_stage, summary.silence_cause = stage.kind, stage.waited_on
    return summary


def _turns(call: Silences, silences: list[Silence]) -> list[Turn]:
    spans, obligations = call.timeline.done, call.projections.obligations
    waits = {wait.id: wait.seconds for wait in sp.only(sp.Wait, spans)}
    longest = {id: silence.seconds for silence in sorted(silences, key=lambda s: s.seconds) for id in silence.owed}
    still_owed, turns = obligations.open_ids, {}
    for span in spans:
        if not isinstance(span, sp.Speech | sp.Input) or span.id in turns:
            continue
        if (reply := obligations.settled.get(span.id)) or span.id in still_owed:
            kind = "speech" if isinstance(span, sp.Speech) else "say" if kind_of(span.content) == "say" else "input"
            status, error = (reply.status, reply.error.code if reply.error else None) if reply else ("open", None)
            turns[span.id] = Turn(
                span.id, kind, span.start, status, longest.get(span.id, 0.0), waits.get(span.id), error
            )
    return sorted(turns.values(), key=lambda turn: turn.start)


def _run(call: sp.Call) -> ToolRun:
    return ToolRun(
        call.id, call.name, call.start, call.status, call.runs[-1].seconds if call.result and call.runs else None
    )
