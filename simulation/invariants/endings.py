"""What can end a reply without an answer, and which status each thing accounts for."""

import math
from collections.abc import Iterable, Iterator
from itertools import takewhile

import turnlog
from turnlog.core.limits import TOOL_ROUNDS
from turnlog.simulation.invariants.answers import Subject, round_of
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    SPEECH_START_SECONDS,
    Observed,
    read,
    read_since,
    read_tick,
    words,
)
from turnlog.simulation.servers.truth import Item, Response

_REPORT_SECONDS = 10  # not imported, or the check would follow a defect in the product's
_SEED_ITEMS = 128
_FULL_SEED_CHARS = {"gpt-live": 15_000, "vertex": 39_000, "gemini": 250_000}  # a long entry more would not fit


def statuses(call: Observed, tick: int, work: Iterable[Response]) -> Iterator[str]:
    """Those that are accounted for by what has befallen these responses since `tick`."""
    work = list(work)
    rounds = [response for response in call.truth.responses if response.calls]
    if any(response in work for response in rounds[TOOL_ROUNDS:]):
        yield "failed"
    if "gpt-live" in call.world.providers:
        work += filter(call.is_live_speech, call.truth.responses)  # tied to no input, so any may have been the answer
    for response in work:
        successors = call.truth.responses[call.truth.responses.index(response) + 1 :]
        if read_since(tick, *([response.ended] if response.ended else [later.shown for later in successors])):
            yield from _by_its_end(call, response)
        if _talked_over(call, response, tick):
            yield "interrupted"
        if read_since(tick, *(made.voided for made in response.calls)):
            yield from ("interrupted", "failed")
        refused = (item for item in call.truth.refused if read_since(tick, item.refused))
        if any(made.id == item.call_id or made.id in item.text for item in refused for made in response.calls):
            yield "refused"
        if was_turned_down(call, tick, [*round_of(call, response), response.answers.__contains__]):
            yield "refused"
        speech = [item for item in response.answers if item.kind == "speech"]
        late = (*call.objections_to(response), *call.objections_to(*speech_asked_for(call, response)))
        if any(at > tick for at in late) or call.objections_to(*speech, *_speech_passed_over(call, response)):
            yield "blocked"
        # To block one response is to interrupt whichever is being spoken.
        stops = (*call.cuts, *map(read_tick, call.ignored_barge_ins), *(at for at, _ in call.app.flagged))
        its_end_says = call.provider_of(response) in ACKNOWLEDGING and read(response.ended)
        if not its_end_says and any(at > tick and _under_way(call, response, at) for at in stops):
            yield "interrupted"
        if _crash_may_have_taken_its_end(call, response) and any(at > tick for at in call.app.interruptions):
            yield "interrupted"


def _crash_may_have_taken_its_end(call: Observed, response: Response) -> bool:
    """On xAI the end of an empty response is logged a moment after it was read."""
    return bool(call.app.process) and call.provider_of(response) == "xai" and not (response.words or response.calls)


def was_turned_down(call: Observed, tick: int, subjects: list[Subject] | None) -> bool:
    """A request for a reply to one of them, or with `None` any request."""
    prompts = [items for frame, items in call.truth.turned_down.items() if read_since(tick, frame)]
    return any(subjects is None or any(subject(item) for subject in subjects for item in items) for items in prompts)


def seed_was_full(call: Observed, lacking: Subject | None = None) -> bool:
    """A seed had no room for a further message, and is without that one."""
    for provider, facts in zip(call.world.providers[1:], call.truth.conversations[1:], strict=False):
        seed = [fact for fact in facts if isinstance(fact, Item)]
        is_full = sum(len(item.text) for item in seed) > _FULL_SEED_CHARS.get(provider, math.inf)
        is_full |= provider == "gpt-live" and len(seed) >= _SEED_ITEMS
        if is_full and not (lacking and any(map(lacking, seed))):
            return True
    return False


def reports_stopped(call: Observed, after: float = 0) -> bool:
    """Playback was cut when something that must be heard had waited its time for the app's report."""
    since = [sent.wait.at for sent in call.app.inputs if sent.wait and (sent.given or sent.guarded)]
    cuts = [record.at for record in call.app.records if isinstance(record.event, turnlog.events.PlaybackCut)]
    return bool(call.app.played and since and cuts) and cuts[-1] >= max(after, min(since) + _REPORT_SECONDS)


def seed_had_blocked_speech(call: Observed, work: Iterable[Response]) -> bool:
    """A verdict can follow the seed, and then the one reply to all of that is blocked too."""
    later = [response for response in work if response.connection and call.app.speech_was_blocked]
    if "call_id" in call.settings and any(response.requested for response in later):
        seen = {word for response in later for item in response.saw for word in words(item.text)}
        if any(word[0] == "s" and word not in seen for _, what in call.app.flagged for word in words(what)):
            return True  # a drop ended its turn for us, and so it was asked for while the caller still spoke
    told = (item for response in later for item in response.saw if item.kind in ("text", "context", "speech"))
    return any(call.objections_to(*(word for word in words(item.text) if word[0] == "s")) for item in told)


def speech_asked_for(call: Observed, response: Response) -> list[Item]:
    """A request is also for speech to which the provider has given no reply of its own, or one that failed.

    Any response is also for speech whose request was turned down or whose reply was cut before its first word, and on
    Gemini for pushed speech that has shown.
    """
    own = (r for r in call.truth.responses if not r.requested and r.status == "completed")
    answered = {item for reply in own for item in reply.answers}
    turned_down = {item for prompts in call.truth.turned_down.values() for item in prompts}
    earlier = reversed(call.truth.responses[: call.truth.responses.index(response)])
    unsettled = takewhile(lambda r: r.requested or r.status != "completed" or r.calls, earlier)
    turned_down |= {item for cut in filter(is_cut_blank, unsettled) for item in cut.answers}
    is_pushed = call.push_to_talk and call.provider_of(response) == "gemini"
    nearby = [item for item in call.truth.items if is_pushed and item.connection == response.connection]
    shown = [item for item in nearby if read(item.shown, read_tick(response.shown))]
    if any(item.connection == response.connection - 1 for item in call.heard_again):
        shown += [item for item in nearby if item.kind == "speech"][:1]  # it had shown before it was sent again
    speech = (item for item in (*response.saw, *shown) if item.kind == "speech" and item not in answered)
    return [item for item in speech if response.requested or is_pushed or item in turned_down]


def is_cut_blank(response: Response) -> bool:
    return response.status == "cancelled" and not response.words


def _speech_passed_over(call: Observed, response: Response) -> Iterator[Item]:
    """It is asked for, and only replies to tools' results have followed it so far."""
    earlier = call.truth.responses[: call.truth.responses.index(response)]
    for item in speech_asked_for(call, response):
        if all(any(prompt.kind == "tool_result" for prompt in other.answers) for other in earlier if item in other.saw):
            yield item


def _by_its_end(call: Observed, response: Response) -> Iterator[str]:
    is_cut_filler = call.provider_of(response) == "gemini" and not response.final
    if response.status == "cancelled" or is_cut_filler or reported_as_empty(response):
        yield "interrupted"
    if response.status in ("failed", "incomplete") or not all(made.completed for made in response.calls):
        yield "failed"


def _under_way(call: Observed, response: Response, tick: int) -> bool:
    """As far as the client could tell at `tick`. Gemini's turn lasts until its bill."""
    ends = [bill.frame for bill in response.bills] if call.provider_of(response) == "gemini" else [response.ended]
    return read(response.shown, tick) and not any(read(end, tick) for end in ends)


def _talked_over(call: Observed, response: Response, tick: int) -> bool:
    """GPT-Live has no frame for a barge-in. The turn that is waited for was read at `tick`, and is not one."""
    since = max(tick + 1, read_tick(response.shown))
    speech = (item.shown for item in call.truth.items if item.kind == "speech")
    return call.is_live_speech(response) and read(response.shown) and read_since(since, *speech)


def reported_as_empty(response: Response) -> bool:
    """xAI reports a barge-in as a completed response with no output."""
    end = response.ended.payload if response.ended else None
    has_output = bool(response.words) or any(not made.hosted for made in response.calls)
    return isinstance(end, dict) and end.get("response", {}).get("output") == [] and has_output


def is_just_ahead_of_speech(call: Observed, response: Response) -> bool:
    """Its end was read, and then at once the start of a turn."""
    end = response.ended
    starts = (frame for frame in call.truth.barge_ins if read(end) and read_since(read_tick(end), frame))
    return end is not None and any(start.read_at - end.read_at <= SPEECH_START_SECONDS for start in starts)
