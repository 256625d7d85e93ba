"""Which findings came up in a call. The servers note most; the rest show only on the network or in the app."""

import itertools
import math
from collections.abc import Iterator

from turnlog.core.log import events as ev
from turnlog.simulation.servers.realtime.responses import ALREADY_ACTIVE
from turnlog.simulation.servers.truth import Close, Frame, Response
from turnlog.simulation.world.app import Input
from turnlog.simulation.world.call import Call

_ABNORMAL_CLOSES = (1006, 1011)
# A server sees only its own half of these: it started a response unasked, or it closed the socket.
_HALF_SEEN = ("SIM-2b", "SIM-8")


def triggers(call: Call) -> list[str]:
    """Each trigger of a finished call, as often as it came up."""
    noted = [name for name in call.truth.triggers if name not in _HALF_SEEN]
    return [
        *noted,
        *["SIM-2a"] * _texts_behind_an_unseen_reply(call),
        *["SIM-2b"] * _waits_ahead_of_content(call),
        *["SIM-15"] * ("SIM-15" not in noted and _died_with_a_request_waiting(call)),
        *["G3b"] * _sends_during_a_reconnect(call),
        *_at_the_ends_of_connections(call),
    ]


def _read_at(frame: Frame | None) -> float:
    return math.inf if frame is None or frame.read_tick is None else frame.read_tick


def _texts_behind_an_unseen_reply(call: Call) -> int:
    """Where a response has no start event: texts between the arrival of its prompt and its first content."""
    unannounced = (response for response in call.truth.responses if response.id is None)
    return sum(bool(sent.text) for response in unannounced for sent in _queued_behind(call, response, unseen=True))


def _waits_ahead_of_content(call: Call) -> int:
    """Waits that began after the first sign of an unasked reply, and before its first content."""
    ticks = [wait.tick for wait in call.app.waits if wait.to is None]
    count = 0
    for response in call.truth.responses:
        if response.answers and all(item.kind == "speech" for item in response.answers):
            content = [*(frame for frame, _ in response.words), *(made.completed for made in response.calls)]
            # Where a response has no id it has no start event either, and the speech is the only sign.
            sign = response.shown if response.id else response.answers[-1].shown
            until = min(map(_read_at, [response.ended, *content]))
            count += sum(_read_at(sign) < tick < until for tick in ticks)
    return count


def _queued_behind(call: Call, response: Response, *, unseen: bool = False) -> list[Input]:
    """The inputs that asked for a reply while the client knew this response to be under way, or before it did."""
    if response.ended is None and response.status not in ("open", "lost"):
        return []  # it ended in silence, at no known tick
    since, until = _read_at(response.shown), _read_at(response.ended)
    if unseen:
        since, until = max((item.sent_tick for item in response.answers), default=math.inf), since
    return [sent for sent in call.app.inputs if sent.respond and since < sent.tick < until]


def _died_with_a_request_waiting(call: Call) -> bool:
    each_way = itertools.product(call.truth.responses, (False, True))
    waiting = (sent for response, unseen in each_way for sent in _queued_behind(call, response, unseen=unseen))
    return call.app.error is not None and any(sent.wait and sent.wait.error for sent in waiting)


def _sends_during_a_reconnect(call: Call) -> int:
    """Nothing reaches the network then, so this is read from the events that the app was given."""
    count, during = 0, None
    for record in call.app.records:
        match record.event:
            case ev.ConnectionDropped() if during is None:
                during = 0
            case ev.InputQueued() | ev.ToolFinished() if during is not None:
                during += 1
            case ev.ConnectionOpened():
                count, during = count + (during or 0), None
    return count


def _at_the_ends_of_connections(call: Call) -> Iterator[str]:
    world = call.world
    endings = {id(response.ended): response for response in call.truth.responses if response.ended}
    for began, lost in zip([0, *world.losses], world.losses, strict=False):
        reads = [(at, frame) for at, frame in world.reads if began < _read_at(frame) < lost and not _is_chatter(frame)]
        if not reads:
            continue
        at, last = reads[-1]
        if isinstance(last.payload, Close):
            if last.payload.code in _ABNORMAL_CLOSES:
                yield "SIM-8"
            if len(reads) > 1 and reads[-2][0] == at and _kind(reads[-2][1]) == "response.done":
                yield "SIM-22"
            continue
        ended = endings.get(id(last)) if _kind(last) == "response.done" else None
        waiting = _queued_behind(call, ended) if ended else []
        if lost == world.losses[-1] and any(sent.reply and sent.reply.status == "closed" for sent in waiting):
            yield "SIM-23"
        elif (waiting or _is_busy_refusal(last)) and _next_send_failed(call, last, lost):
            yield "SIM-4"


def _next_send_failed(call: Call, after: Frame, lost: int) -> bool:
    """A send that goes through takes a tick. One that fails takes none, and no close frame follows it."""
    return lost == _read_at(after) + 1 and "send_failed" in call.truth.triggers


def _kind(frame: Frame) -> object:
    return None if isinstance(frame.payload, Close) else frame.payload.get("type")


def _is_chatter(frame: Frame) -> bool:
    return _kind(frame) in ("rate_limits.updated", "ping")


def _is_busy_refusal(frame: Frame) -> bool:
    return isinstance(frame.payload, dict) and _kind(frame) == "error" and ALREADY_ACTIVE in str(frame.payload)
