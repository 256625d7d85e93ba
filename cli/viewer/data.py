"""All that the page shows, worked out from a log. The page itself only looks things up."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from turnlog._api.replay import Replay
from turnlog.cli.viewer.audio import Clip, Soundtrack
from turnlog.cli.viewer.lanes import lanes
from turnlog.cli.viewer.state import States, clipped
from turnlog.core import jsontext
from turnlog.core.audio import g711
from turnlog.core.errors import ConfigError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record, apply
from turnlog.core.log.values import Json, Message, Request, Usage
from turnlog.projections import timeline as tl
from turnlog.projections.exports import words
from turnlog.projections.latency import Span, latency_of
from turnlog.projections.obligations import Obligations
from turnlog.projections.state import Projections

if TYPE_CHECKING:
    from turnlog.cost import Cost

_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}=*")
_TROUBLE = (ev.ConnectionDropped, ev.InputDiscarded, ev.AudioDiscarded, ev.ReplyGivenUp, ev.SeedTrimmed)
_PROMPT_CHARS = 200


class _Turns:
    """A turn is an obligation other than a tool's. A response belongs to one turn, so that the bills add up."""

    def __init__(self, obligations: Obligations) -> None:
        self.debts = tl.Debts(obligations)
        self.responses: dict[str, list[str]] = defaultdict(list)
        self._typed: dict[str, str] = {}
        self._stands_for: dict[str, str] = {}  # the message or spoken turn behind each request or commit
        self._unasked: str | None = None
        self._owners: dict[str, str] = {}  # by response or call

    def add(self, record: Record) -> None:
        if isinstance(ended := record.event, ev.ResponseEnded):  # by what was owed before it
            self._assign(ended.response_id, ended.answers)
            self.responses[self._owners.get(ended.response_id, "")].append(ended.response_id)
        self.debts.add(record)
        match record.event:
            case ev.InputQueued(id=id, content=Message(text=text), respond=respond):
                self._typed[id], self._unasked = text, None if respond else id
            case ev.InputQueued(id=id, content=Request()) if self._unasked:
                self._stands_for[id], self._unasked = self._unasked, None
            case ev.InputJoined(id=id, turn_id=str(turn_id)):
                self._stands_for[id] = turn_id
            case ev.ResponseStarted(response_id=id, answers=answers):
                self._assign(id, answers)
            case ev.CallAssembled(response_id=id, call_id=call_id) if id in self._owners:
                self._owners[call_id] = self._owners[id]

    def prompt(self, id: str, spoken: Mapping[str, str]) -> str:
        id = self._stands_for.get(id, id)
        return spoken.get(id, self._typed.get(id, ""))

    def _assign(self, response_id: str, answers: ev.Causes) -> None:
        causes, owed = {response_id, *answers}, (debt.obligation for debt in self.debts.open.values())
        turns = [turn.id for turn in owed if turn.kind != "tool" and causes.intersection(turn.waits_on)]
        if turns := turns or [self._owners[cause] for cause in answers if cause in self._owners]:
            self._owners[response_id] = turns[-1]


def gather(call: Replay, name: str, *, audio: bool) -> tuple[Json, list[Clip]]:
    projections, timeline, soundtrack = Projections(), tl.Timeline(), Soundtrack()
    states, turns = States(projections), _Turns(projections.obligations)
    events: list[tuple[int, float, str, str, int]] = []
    seconds = 0.0
    for record in call.records():
        event, seconds = record.event, max(seconds, record.at)
        if audio:
            apply([soundtrack], record)
        if isinstance(event, ev.AudioRecorded):  # fifty a second, and none changes the state
            continue
        events.append((record.seq, record.at, event.type, _fields(event), int(_is_trouble(event))))
        if isinstance(event, ev.FrameRecorded):
            continue
        projections.apply(record)
        states.note(record.seq)
        timeline.add(record)
        turns.add(record)
    said, spans = words([*call.history, *call.pending]), timeline.finish()
    debts = {debt.id: debt for debt in turns.debts.all if debt.obligation.kind != "tool"}.values()

    price, clips, latency = _price(call), soundtrack.clips, latency_of(spans)
    waits = {span.id: span for span in latency.replies}
    bills = {debt.id: _bill(turns.responses[debt.id], call, price) for debt in debts}
    wait_seconds = [span.seconds for span in waits.values()]
    setup, ended = projections.facts.setup, projections.facts.ended
    data = {
        "name": name,
        "model": setup.model if setup else "",
        "startedAt": call.started_at,
        "seconds": seconds,
        "ending": {"reason": ended.reason, "error": ended.error and str(ended.error)} if ended else None,
        "medianWait": statistics.median(wait_seconds) if waits else None,
        "longestWait": max(wait_seconds, default=None),
        "outages": [span.seconds for span in latency.reconnects],
        "usage": _usage(projections.bills.total),
        "cost": price if isinstance(price, str) else _money([price]),
        "lanes": lanes([*spans, *turns.debts.all], said),
        "turns": [_turn_row(debt, turns.prompt(debt.id, said), waits) | bills[debt.id] for debt in debts],
        "events": events,
        "state": states.data(),
        "clips": [(round(clip.start, 4), round(clip.end, 4), clip.format.encoding, clip.format.rate) for clip in clips],
        "levels": {code: g711.levels(code) for code in {clip.format.encoding for clip in clips} - {"pcm16"}},
    }
    return data, clips


def _price(call: Replay) -> "Cost | str":
    """Or why there is none."""
    try:
        from turnlog.cost import cost
    except ConfigError as error:
        return str(error)
    return cost(call)


def _money(costs: "list[Cost]") -> Json | None:
    unknown = dict.fromkeys(reason for cost in costs for reason in cost.unknown)
    return {"known": float(sum(cost.known for cost in costs)), "unknown": list(unknown)} if costs else None


def _usage(usage: Usage) -> Json:
    return {name: count for name in Usage.__struct_fields__ if (count := getattr(usage, name))}


def _turn_row(debt: tl.Debt, prompt: str, waits: Mapping[str, Span]) -> Json:
    return {
        "id": debt.id,
        "kind": debt.obligation.kind,
        "at": debt.start,
        "seq": debt.seq,
        "settledSeq": debt.settled_by.seq if debt.settled_by else None,
        "text": prompt[:_PROMPT_CHARS],
        "status": debt.reply.status if debt.reply else "owed",
        "error": str(debt.reply.error) if debt.reply and debt.reply.error else None,
        "wait": waits.get(debt.id),
    }


def _bill(responses: list[str], call: Replay, price: "Cost | str") -> Json:
    bills, costs = call.usage.by_response, {} if isinstance(price, str) else price.by_response
    return {
        "usage": _usage(sum((bills[id] for id in responses if id in bills), Usage())),
        "cost": _money([costs[id] for id in responses if id in costs]),
    }


def _is_trouble(event: ev.Event) -> bool:
    failed_tool = isinstance(event, ev.ToolFinished) and event.status != "ok"
    return failed_tool or isinstance(event, _TROUBLE) or getattr(event, "error", None) is not None


def _fields(event: ev.Event) -> str:
    fields = msgspec.to_builtins(event)
    del fields["type"]
    if isinstance(event, ev.FrameRecorded):
        fields["frame"] = _BASE64.sub(lambda match: f"({len(match[0])} characters of base64)", event.frame)
    elif isinstance(event, ev.ImageStored):
        fields["data"] = f"({len(event.data)} bytes)"
    return jsontext.encode(_shortened(fields)).decode()


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_shortened(member) for member in value]
    return clipped(value) if isinstance(value, str) else value
