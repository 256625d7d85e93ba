"""Where a protocol cannot show that a reply is new, or still to come. Each function counts its exemption."""

import itertools
import math
from typing import TYPE_CHECKING

from turnlog.simulation.app import Input
from turnlog.simulation.invariants.answers import Subject, holding, work_for
from turnlog.simulation.invariants.evidence import (
    excuse,
    is_live_speech,
    provider_of,
    read,
    read_since,
    read_tick,
    time_of,
)
from turnlog.simulation.servers.truth import Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

# The shortest silence that ends a wait, less a hair for rounding.
_SILENCE_SECONDS = {"gemini": 2.99, "gpt-live": 1.99, "xai": 4.99}


def could_not_tell(call: "Call", tick: int, at: float, work: list[Response] | None) -> bool:
    """`tick` and `at` say when the reply became owed, and `work` which responses may be for it."""
    provider = call.world.providers[-1].replace("vertex", "gemini")
    if provider == "gpt-live":
        return _speech_was_unmarked(call, tick, at, work)
    if provider in _SILENCE_SECONDS and _silence_since(call, at) >= _SILENCE_SECONDS[provider]:
        return excuse(call, "long_silence")
    return provider == "gemini" and _turn_was_ambiguous(call, tick)


def _silence_since(call: "Call", at: float) -> float:
    shown = [response for response in call.truth.responses if read(response.shown)]
    signs = {frame for r in shown for frame in (r.shown, r.ended, *(frame for frame, _ in r.words))}
    return call.world.loop.time() - max([at, *(when for when, frame in call.world.reads if frame in signs)])


# Gemini


def _turn_was_ambiguous(call: "Call", tick: int) -> bool:
    shown = [response for response in call.truth.responses if read(response.shown)]
    recent = [response for response in shown if read_since(tick, response.ended)]
    batched = {made.id for response in shown if len(response.calls) > 1 for made in response.calls}
    if any(item.kind == "tool_result" and item.call_id in batched for r in recent for item in r.answers):
        return excuse(call, "second_answer")
    if any(len({"results" if i.call_id else i for i in r.answers if i.kind != "image"}) > 1 for r in recent):
        return excuse(call, "merged_prompts")
    unseen = any(i.kind == "speech" and not read(i.shown, read_tick(r.shown)) for r in recent for i in r.answers)
    return unseen and excuse(call, "unseen_prompt")


def answered_out_of_turn(call: "Call", subject: Subject) -> bool:
    """Gemini's latest reply, or its latest with words, saw the subject but was to a later prompt."""

    def to_later(response: Response) -> bool:
        seen_at = next((index for index, item in enumerate(response.saw) if subject(item)), None)
        return seen_at is not None and not any(item in response.answers for item in response.saw[: seen_at + 1])

    ended = [response for response in call.truth.responses if read(response.ended)]
    latest = [response for response in ended if response.words][-1:] + ended[-1:]
    return any(provider_of(call, r) == "gemini" and to_later(r) for r in latest) and excuse(call, "out_of_turn")


# GPT-Live


def _speech_was_unmarked(call: "Call", tick: int, at: float, work: list[Response] | None) -> bool:
    """Frames mark a backend's work, so nothing is excused until that is done. After it, only a pause is a sign."""
    if work is not None and (work == [] or any(r.id for r in work) or not read(work[0].shown, tick + 1)):
        done = min((_backend_done(call, response) for response in work if response.id), default=math.inf)
        if done == math.inf:
            return False
        tick, at = int(done), time_of(call, int(done))
    spoken = {frame for response in call.truth.responses for frame, _ in response.words if not read(frame, tick)}
    said_at = [when for when, frame in call.world.reads if frame in spoken]
    marks = [at, *said_at, call.world.loop.time()]
    paused = any(later - earlier >= _SILENCE_SECONDS["gpt-live"] for earlier, later in itertools.pairwise(marks))
    user_spoke = any(i.kind == "speech" and read_since(tick, i.shown) for i in call.truth.items)
    if said_at:
        return (paused or user_spoke) and excuse(call, "unmarked_speech")
    return paused and excuse(call, "long_silence")


def _backend_done(call: "Call", response: Response) -> float:
    """The tick at which the client read the end of this work, tool rounds included."""
    if not read(response.ended):
        return math.inf
    if not any(read(made.completed) and not read(made.voided) for made in response.calls):
        return read_tick(response.ended)
    later = call.truth.responses[call.truth.responses.index(response) + 1 :]
    return min((_backend_done(call, other) for other in later if other.id), default=math.inf)


def runs_on_from_interrupted_speech(call: "Call", response: Response) -> bool:
    """This stretch of speech follows one that the app cut off, with no pause that would have ended that."""
    if not is_live_speech(call, response):
        return False
    began = shown = read_tick(response.shown)
    earlier = (read_tick(frame) for other in call.truth.responses for frame, _ in other.words if frame.read)
    for tick in sorted(earlier, reverse=True):
        if tick < began and time_of(call, began) - time_of(call, tick) < _SILENCE_SECONDS["gpt-live"] + 0.01:
            began = tick
    silenced_at = (*call.app.interruptions, *(at for at, _ in call.app.flagged))
    return any(began < at < shown for at in silenced_at) and excuse(call, "short_pause")


def request_crossed_further_work(call: "Call", input: Input, taken_for_it: tuple[str, ...]) -> bool:
    """The backend went on by itself just as it was asked to. No `delegation.created` says whose such work is."""
    for response in call.truth.responses:
        start = response.shown.payload if response.shown else None
        further = isinstance(start, dict) and start.get("type") == "response.event" and not response.requested
        if further and response.id in taken_for_it and read_tick(response.shown) > input.tick:
            return excuse(call, "unnamed_delegation")
    return False


def delegations_are_confused(call: "Call") -> bool:
    """On Azure, one for speech came between a request and its own. From there on they can be off by one."""
    if not getattr(call.world.servers.get("gpt-live"), "azure", False):
        return False
    work = [r for r in call.truth.responses if r.id and provider_of(call, r) == "gpt-live" and read(r.shown)]
    for rival in (r for r in work if r.answers and all(item.kind == "speech" for item in r.answers)):
        began = read_tick(rival.shown)
        for input in (input for input in call.app.inputs if input.respond and input.tick < began):
            if not any(read(r.shown, began) and r in work for r in work_for(call, input) if _is_for(r, input)):
                return excuse(call, "unnamed_delegation")
    return False


def _is_for(response: Response, input: Input) -> bool:
    if input.text is None:
        return not any(item.kind == "speech" for item in response.answers)
    return any(map(holding(input.text), response.answers))
