"""All that the page shows, worked out from a log. The page itself only looks things up."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from turnlog._replay import Replay
from turnlog.cli.view_audio import Clip, Soundtrack
from turnlog.cli.view_state import States, clipped
from turnlog.cli.view_timeline import Timeline
from turnlog.core import events as ev
from turnlog.core import g711, jsontext
from turnlog.core.errors import ConfigError
from turnlog.core.log import Record, apply
from turnlog.core.values import Json, Message, Request, Usage
from turnlog.projections import entries as en
from turnlog.projections.latency import Span, Stopwatches
from turnlog.projections.obligations import Obligation, Obligations
from turnlog.projections.state import Projections

if TYPE_CHECKING:
    from turnlog.cost import Cost

_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}=*")
_TROUBLE = (ev.ConnectionDropped, ev.InputDiscarded, ev.AudioDiscarded, ev.ReplyGivenUp, ev.SeedTrimmed)
_PROMPT_CHARS = 200


@dataclass(slots=True)
class _Turn:
    debt: Obligation
    seq: int
    settled_seq: int | None = None
    responses: list[str] = field(default_factory=list)


class _Turns:
    """A turn is an obligation other than a tool's. A response belongs to one turn, so that the bills add up."""

    def __init__(self, obligations: Obligations) -> None:
        self._obligations = obligations
        self.all: dict[str, _Turn] = {}
        self._typed: dict[str, str] = {}
        self._stands_for: dict[str, str] = {}  # the message or spoken turn behind each request or commit
        self._unasked: str | None = None
        self._owners: dict[str, _Turn] = {}  # by response or call
        self._owed: tuple[Obligation, ...] = ()

    def note(self, record: Record) -> None:
        before, self._owed = self._owed, self._obligations.owed
        for debt in self._owed:
            if debt.kind != "tool":
                self.all.setdefault(debt.id, _Turn(debt, record.seq))
        for debt in before:
            if debt.id in self.all and debt.id in self._obligations.settled:
                self.all[debt.id].settled_seq = record.seq
        match record.event:
            case ev.InputQueued(id=id, content=Message(text=text), respond=respond):
                self._typed[id], self._unasked = text, None if respond else id
            case ev.InputQueued(id=id, content=Request()) if self._unasked:
                self._stands_for[id], self._unasked = self._unasked, None
            case ev.InputJoined(id=id, turn_id=str(turn_id)):
                self._stands_for[id] = turn_id
            case ev.ResponseStarted(response_id=id, answers=answers):
                self._assign(id, answers, self._owed)
            case ev.ResponseEnded(response_id=id, answers=answers):
                self._assign(id, answers, before)
                if id in self._owners:
                    self._owners[id].responses.append(id)
            case ev.CallAssembled(response_id=id, call_id=call_id) if id in self._owners:
                self._owners[call_id] = self._owners[id]

    def prompts(self, spoken: dict[str, str]) -> dict[str, str]:
        words = self._typed | spoken
        return {id: words.get(self._stands_for.get(id, id), "") for id in self.all}

    def _assign(self, response_id: str, answers: ev.Causes, owed: tuple[Obligation, ...]) -> None:
        causes = {response_id, *answers}
        turns = [self.all[debt.id] for debt in owed if debt.id in self.all and causes.intersection(debt.waits_on)]
        if turns := turns or [self._owners[cause] for cause in answers if cause in self._owners]:
            self._owners[response_id] = turns[-1]


def gather(call: Replay, name: str, *, audio: bool) -> tuple[Json, list[Clip]]:
    projections, watches, soundtrack = Projections(), Stopwatches(), Soundtrack()
    states, timeline, turns = States(projections), Timeline(projections.obligations), _Turns(projections.obligations)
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
        apply([*projections.folds, watches], record)
        states.note(record.seq)
        timeline.note(record)
        turns.note(record)
    words = _words([*call.history, *call.pending])
    prompts = turns.prompts(words)

    price, clips = _price(call), soundtrack.clips
    waits = {span.id: span for span in watches.finish().replies}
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
        "outages": [span.seconds for span in watches.reconnects],
        "usage": _usage(projections.bills.total),
        "cost": price if isinstance(price, str) else _money([price]),
        "lanes": timeline.data(words),
        "turns": [_turn_row(turn, projections, prompts, waits, price) for turn in turns.all.values()],
        "events": events,
        "state": states.data(),
        "clips": [(round(clip.start, 4), round(clip.end, 4), clip.format.encoding, clip.format.rate) for clip in clips],
        "levels": {code: g711.levels(code) for code in {clip.format.encoding for clip in clips} - {"pcm16"}},
    }
    return data, clips


def _words(entries: list[en.Entry]) -> dict[str, str]:
    said = {entry.id: entry.text for entry in entries if isinstance(entry, en.UserEntry | en.AssistantEntry)}
    return said | {entry.turn_id: entry.text for entry in entries if isinstance(entry, en.TranscriptEntry)}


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


def _turn_row(
    turn: _Turn, projections: Projections, prompts: Mapping[str, str], waits: Mapping[str, Span], price: "Cost | str"
) -> Json:
    id, bills = turn.debt.id, projections.bills.by_response
    reply = projections.obligations.settled.get(id)
    costs = {} if isinstance(price, str) else price.by_response
    return {
        "id": id,
        "kind": turn.debt.kind,
        "at": turn.debt.since,
        "seq": turn.seq,
        "settledSeq": turn.settled_seq,
        "text": prompts.get(id, "")[:_PROMPT_CHARS],
        "status": reply.status if reply else "owed",
        "error": str(reply.error) if reply and reply.error else None,
        "wait": waits.get(id),
        "usage": _usage(sum((bills[id] for id in turn.responses if id in bills), Usage())),
        "cost": _money([costs[id] for id in turn.responses if id in costs]),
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
