"""All that the page shows, worked out from a log. The page itself only looks things up."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from turnlog._api.replay import Replay
from turnlog.cli.viewer.audio import Clip, Soundtrack
from turnlog.cli.viewer.lanes import lanes
from turnlog.cli.viewer.state import States, clipped
from turnlog.cli.viewer.troubles import troubles
from turnlog.core import jsontext
from turnlog.core.audio import g711
from turnlog.core.errors import ConfigError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record, apply
from turnlog.core.log.values import Json, Message, Request, Usage
from turnlog.projections import spans as sp
from turnlog.projections import steering
from turnlog.projections.debts import Debt, Debts
from turnlog.projections.exports import words
from turnlog.projections.obligations import Obligations
from turnlog.projections.silences import Silence, Silences, ending
from turnlog.projections.steering import Control

if TYPE_CHECKING:
    from turnlog.cost import Cost

_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}=*")
_TROUBLE = (ev.ConnectionDropped, ev.InputDiscarded, ev.AudioDiscarded, ev.ReplyGivenUp, ev.SeedTrimmed)
_PROMPT_CHARS = 200


class _Turns:
    """A turn is an obligation other than a tool's. A response belongs to one turn, so that the bills add up."""

    def __init__(self, obligations: Obligations) -> None:
        self.debts = Debts(obligations)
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
            case ev.InputQueued(id=id, content=Message(role="user" | "context" | "keys", text=text), respond=respond):
                self._typed[id], self._unasked = text, None if respond else id
            case ev.InputQueued(id=id, content=Request(is_direction=False)) if self._unasked:
                self._stands_for[id], self._unasked = self._unasked, None
            case ev.InputJoined(id=id, turn_id=str(turn_id)):
                self._stands_for[id] = turn_id
            case ev.ResponseStarted(response_id=id, answers=answers):
                self._assign(id, answers)
            case ev.CallAssembled(response_id=id, call_id=call_id) if id in self._owners:
                self._owners[call_id] = self._owners[id]

    def prompt(self, id: str, spoken: Mapping[str, str], controls: Mapping[str, Control]) -> Json:
        """`control` says that the words are not the caller's."""
        id = self._stands_for.get(id, id)
        if control := controls.get(id):
            return {"text": control.text[:_PROMPT_CHARS], "control": control.kind}
        return {"text": spoken.get(id, self._typed.get(id, ""))[:_PROMPT_CHARS]}

    def waiting_in(self, silence: Silence) -> list[str]:
        return list(dict.fromkeys(self._owners.get(id, id) for id in silence.owed))

    def _assign(self, response_id: str, answers: ev.Causes) -> None:
        causes, owed = {response_id, *answers}, (debt.obligation for debt in self.debts.open.values())
        turns = [turn.id for turn in owed if turn.kind != "tool" and causes.intersection(turn.waits_on)]
        if turns := turns or [self._owners[cause] for cause in answers if cause in self._owners]:
            self._owners[response_id] = turns[-1]


def gather(call: Replay, name: str, *, audio: bool) -> tuple[Json, list[Clip]]:
    fold, soundtrack = Silences(), Soundtrack()
    projections, timeline = fold.projections, fold.timeline
    states, turns = States(projections), _Turns(projections.obligations)
    steered = steering.Steering(projections.obligations, timeline)
    events: list[tuple[int, float, str, str, int]] = []
    models: dict[str, None] = {}
    seconds, timed = 0.0, call.seq < 1 or any(record.at for record in call.records())
    for record in call.records() if timed else _in_order(call.records()):
        event, seconds = record.event, max(seconds, record.at)
        if audio:
            apply([soundtrack], record)
        fold.add(record)
        if isinstance(event, ev.AudioRecorded):  # fifty a second, and none changes the state
            continue
        events.append((record.seq, record.at, event.type, _fields(event), int(_is_trouble(event))))
        if isinstance(event, ev.FrameRecorded):
            continue
        states.note(record.seq)
        turns.add(record)
        steered.add(record)
        models[timeline.setup.model] = None
    silences, spans, controls = fold.finish(), timeline.done, steered.finish()
    if not timed:
        silences, spans = [], [span for span in spans if not isinstance(span, sp.Playback | sp.Wait)]
    said, by_id = words([*call.history, *call.pending]), {control.id: control for control in controls}
    debts = {debt.id: debt for debt in turns.debts.all if debt.obligation.kind != "tool"}.values()

    price, clips, ended = _price(call), soundtrack.clips, projections.facts.ended
    waits = _waits(turns, sp.only(sp.Wait, spans), silences)
    rows = [
        _turn_row(debt)
        | turns.prompt(debt.id, said, by_id)
        | waits[debt.id]
        | _bill(turns.responses[debt.id], call, price)
        for debt in debts
    ]
    wait_seconds = [row["wait"]["seconds"] for row in rows if "wait" in row]
    longest = max(silences, key=lambda silence: silence.seconds, default=None)
    data = {
        "name": name,
        "models": list(filter(None, models)),
        "metadata": [f"{key}: {clipped(jsontext.as_text(value))}" for key, value in call.metadata.items()],
        "startedAt": call.started_at,
        "timed": timed,
        "seconds": seconds,
        "ending": {"reason": ended.reason, "error": ended.error and str(ended.error)} if ended else None,
        "medianWait": statistics.median(wait_seconds) if wait_seconds else None,
        "longestSilence": longest
        and msgspec.to_builtins(longest) | {"ending": ending(longest), "turns": turns.waiting_in(longest)},
        "outages": [outage.seconds for outage in sp.only(sp.Outage, spans) if outage.id != "rollover"],
        "troubles": troubles([*spans, *debts]),
        "usage": _usage(projections.bills.total),
        "cost": price if isinstance(price, str) else _money([price]),
        "lanes": lanes([*spans, *turns.debts.all, *controls], silences, said),
        "turns": rows,
        "events": events,
        "state": states.data(controls),
        "clips": [(round(clip.start, 4), round(clip.end, 4), clip.format.encoding, clip.format.rate) for clip in clips],
        "levels": {code: g711.levels(code) for code in {clip.format.encoding for clip in clips} - {"pcm16"}},
    }
    return data, clips


def _in_order(records: Iterable[Record]) -> Iterator[Record]:
    """A capture with no times is laid out by its records' numbers."""
    return (Record(record.seq, record.seq, record.event) for record in records)


def _waits(turns: _Turns, waits: list[sp.Wait], silences: list[Silence]) -> dict[str, Json]:
    """For each turn, its wait for the first sound and its longest silence."""
    found: dict[str, Json] = defaultdict(dict)
    for wait in waits:
        found[wait.id]["wait"] = {"seconds": wait.seconds, "inferred": wait.inferred}
    for silence in silences:
        for row in map(found.__getitem__, turns.waiting_in(silence)):
            row["silence"] = max(row.get("silence", 0), silence.seconds)
            if silence.ended not in ("sound", "speech", "interrupted"):
                row.setdefault("wait", {"seconds": silence.seconds, "unended": True})
    return found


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


def _turn_row(debt: Debt) -> Json:
    return {
        "id": debt.id,
        "kind": debt.obligation.kind,
        "at": debt.start,
        "seq": debt.seq,
        "settledSeq": debt.settled_by.seq if debt.settled_by else None,
        "status": debt.reply.status if debt.reply else "owed",
        "error": str(debt.reply.error) if debt.reply and debt.reply.error else None,
        "inferred": bool(debt.reply and debt.reply.inferred),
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
