"""The bars of the timeline's lanes."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Json, Message
from turnlog.core.state.ledger import CALLERS_ROLES
from turnlog.projections import spans as sp
from turnlog.projections import steering
from turnlog.projections.debts import Debt
from turnlog.projections.silences import Silence

LANES = ("User", "App", "Model", "Playback", "Silence", "Tools", "Obligations", "Connection")
_ROWS = 4  # of one lane; more bars than this at once overlap
_LABEL_CHARS = 120
_DEBTS = {"input": "reply to input", "speech": "reply to speech", "tool": "reply to tool", "response": "unasked reply"}


class Bar(Struct, omit_defaults=True):
    seq: int  # the record that began it
    start: float
    end: float
    label: str
    id: str = ""
    status: str = ""
    row: int = 0
    detail: str = ""  # shown once the bar is chosen


def lanes(spans: list[sp.Span], silences: Sequence[Silence], words: Mapping[str, str]) -> list[Json]:
    """`words` has what was said in each turn and response."""
    played = sp.only(sp.Playback, spans)
    spoken = {span.id for span in played}
    bars: dict[str, list[Bar]] = {lane: [] for lane in LANES}

    def draw(lane: str, span: sp.Span, label: str, id: str | None = None, detail: object = None) -> None:
        id = span.id if id is None else id
        bars[lane].append(
            Bar(span.seq, span.start, span.end, label[:_LABEL_CHARS], id, span.status, detail=str(detail or ""))
        )

    for span in spans:
        said = words.get(span.id)
        match span:
            case sp.Input(content=Message(role=role, text=text)) if role in CALLERS_ROLES:
                draw("User", span, f"keys {text}" if role == "keys" else said or text or "image")
            case steering.Control(kind=kind) if kind != "keys":
                label = ": ".join(filter(None, [kind.replace("_", " "), span.text]))
                draw("App", span, label, detail=" · ".join([*steering.particulars(span), *steering.outcome(span)]))
            case sp.Input(content=Commit()):
                draw("User", span, "commit")
            case sp.Speech():
                draw("User", span, said or "speech")
            case sp.Response(last_tool=tool) if not span.started.given:
                doing = f"calls {tool}" if tool else "backend" if span.started.backend else "generating"
                draw(
                    "Model",
                    span,
                    said if said and span.id not in spoken else doing,
                    detail=span.ended and span.ended.error,
                )
            case sp.Playback() if span.end > span.start or not span.unheard:
                draw("Playback", span, said or "audio")
            case sp.Call():
                for step in span.steps:
                    draw("Tools", step, f"approval of {span.name}" if step.id == "approval" else span.name, span.id)
            case Debt(obligation=owed):
                draw("Obligations", span, _DEBTS.get(owed.kind, owed.kind))
            case sp.Connection():
                draw("Connection", span, _connection_label(span), "", getattr(span.cause, "error", None))
    for silence in silences:
        for stage in silence.stages:
            stretch = sp.Span("", stage.seq, stage.start, round(stage.start + stage.seconds, 4), stage.kind)
            draw("Silence", stretch, stage.waited_on)
    for drawn in bars.values():
        drawn.sort(key=lambda bar: bar.start)
    rows = {lane: _stack(drawn) for lane, drawn in bars.items()}
    heard, bars["Playback"] = bars["Playback"], []
    for unheard in sorted((span.unheard for span in played if span.unheard), key=lambda span: span.seq):
        draw("Playback", unheard, "not heard")
    bars["Playback"] += heard  # last, so that they lie on top
    return [{"name": lane, "rows": rows[lane], "bars": drawn} for lane, drawn in bars.items()]


def _connection_label(span: sp.Connection) -> str:
    match span.cause:
        case ev.ConnectionOpened(resumed=resumed):
            return span.id + (", resumed" if resumed else "")
        case ev.ConnectionDropped(reason=reason, close_code=code):
            return f"{reason} {code or ''}".strip()
    return str(span.cause or "connecting")


def _stack(bars: list[Bar]) -> int:
    """Give each bar the first row that is free, and return the number of rows."""
    ends = [0.0]
    for bar in bars:
        if min(ends) > bar.start and len(ends) < _ROWS:
            ends.append(0.0)
        bar.row = next((row for row, end in enumerate(ends) if end <= bar.start), ends.index(min(ends)))
        ends[bar.row] = max(ends[bar.row], bar.end)
    return len(ends)
