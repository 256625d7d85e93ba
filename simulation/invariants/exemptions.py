"""Where a protocol cannot show that a reply is new, or still to come. Each function counts its exemption."""

import itertools
import math

import turnlog
from turnlog.simulation.invariants.answers import Subject, holding, work_for
from turnlog.simulation.invariants.endings import is_just_ahead_of_speech, statuses
from turnlog.simulation.invariants.evidence import (
    Observed,
    last_frame,
    read,
    read_since,
    read_tick,
    received_words,
    stalls,
    words,
)
from turnlog.simulation.servers.truth import Frame, Item, Json, Response
from turnlog.simulation.world.app import Input

# The shortest silence that ends a wait, less a hair for rounding.
_SILENCE_SECONDS = {"gemini": 2.99, "gpt-live": 1.99, "xai": 4.99}
_STALL_SECONDS = 6.99
_UTTERANCE_GAP_SECONDS = 0.59  # after which GPT-Live's speech is audible again, though it was interrupted


def had_to_guess(call: Observed, input: Input, since: float, reply: turnlog.Reply) -> bool:
    work = None if input.direction else work_for(call, input)
    if "delegate" in call.settings:  # the voice has a prompt at once, and no frame marks it until it is handed on
        handed_on = (r for r in work or () if r.id and read(r.shown) and not call.is_gone(r))
        over_at = _last_word_at(call, reply) + _SILENCE_SECONDS["gpt-live"]  # its wait can go on, for a verdict
        in_time = (r for r in handed_on if r.shown and r.shown.read_at < over_at)
        work = [r for r in in_time if input.text and _is_for(r, input)] or None
    return (
        could_not_tell(call, input.tick, since, work)
        or (input.text is not None and answered_out_of_turn(call, holding(input.text)))
        or (reply.inferred and (_another_reply_came_first(call, input) or _dropped_in_doubt(call, input)))
        or _request_crossed_further_work(call, input, reply.response_ids)
        or _delegations_may_be_swapped(call)
        or _earlier_request_outlived_a_drop(call, input, reply.response_ids)
        or _filler_was_cut(call, input, reply)
        or (_holds_live_speech(call, reply) and _speech_was_unmarked(call, input.tick, since, work))
        or request_crossed_own_reply(call, reply.response_ids)
        or any(speech_followed_an_empty_end(call, r) for r in call.truth.responses if r.id in reply.response_ids)
        or (reply.status == "silent" and _answer_came_as_patience_ran_out(call, since))
    )


def _last_word_at(call: Observed, reply: turnlog.Reply) -> float:
    said = (each for response in call.truth.responses for each in response.words)
    return max((frame.read_at for frame, text in said if {*words(text)} & {*words(reply.text)}), default=math.inf)


def _answer_came_as_patience_ran_out(call: Observed, at: float) -> bool:
    return _outlasts_patience(call, call.provider, _silence_while_owed(call, call.world.loop.time() - 1e-6, at))


def _outlasts_patience(call: Observed, provider: str, seconds: float) -> bool:
    return seconds >= _SILENCE_SECONDS.get(provider, math.inf) and call.excuse("long_silence")


def could_not_tell(call: Observed, tick: int, at: float, work: list[Response] | None) -> bool:
    """`tick` and `at` say when the reply became owed, and `work` which responses may be for it."""
    provider = call.provider
    if may_have_ended_unseen(call, at, work or []):
        return True
    if provider == "gpt-live" and _speech_was_unmarked(call, tick, at, work):
        return True
    former = [name.replace("vertex", "gemini") for name in call.world.providers if name != call.world.providers[-1]]
    patient = _SILENCE_SECONDS.keys() & {*former, *({provider} - {"gpt-live"})}  # its own silences were judged above
    if any(_silence_since(call, at) >= _SILENCE_SECONDS[name] for name in patient):
        return call.excuse("long_silence")
    now = call.world.loop.time()  # a connection that was left after a silence may have sent an end as it closed
    moved = "gpt-live" in former and any(getattr(r.event, "reason", "") == "rollover" for r in call.app.records)
    if moved and _outlasts_patience(call, "gpt-live", _silence_while_owed(call, now, at)):
        return True
    if any(_silence_before(call, record.at, at) >= _STALL_SECONDS for record in stalls(call)):
        return call.excuse("long_silence")
    return _turn_was_ambiguous(call, tick) or prompt_followed_hosted_call(call, tick)


def may_have_ended_unseen(call: Observed, at: float, work: list[Response]) -> bool:
    """Some of it went on while we were away, and nothing has come of it since."""
    return any(map(call.is_split, work)) and _outlasts_patience(call, call.provider, _silence_since(call, at))


def went_unanswered(call: Observed, speech: Item, until: float) -> bool:
    """The silence after it had lasted so long by then that no reply was awaited any more."""
    starts = (r.shown.read_at for r in call.truth.responses if r.shown and r.shown.read_at < until)
    seconds = max(_silence_while_owed(call, end, call.time_of(read_tick(speech.shown))) for end in (*starts, until))
    return _outlasts_patience(call, call.provider_of(speech), seconds)


def was_not_repeated(call: Observed, at: float) -> bool:
    """The provider cut words short, was asked for them again, and has said nothing since."""
    said = (frame.read_at for response in call.truth.responses for frame, _ in response.words if frame.read)
    return _outlasts_patience(call, call.provider, call.world.loop.time() - max([at, *said]))


def _silence_while_owed(call: Observed, end: float, owed_at: float) -> float:
    return min(end - owed_at, _silence_before(call, end, owed_at))


def _silence_before(call: Observed, end: float, owed_at: float) -> float:
    """Of the model, up to a time since the reply became owed."""
    said = (frame.read_at for r in call.truth.responses for frame in (r.shown, *(f for f, _ in r.words)) if frame)
    return end - max((at for at in said if at < end), default=0) if end >= owed_at else 0


def _silence_since(call: Observed, at: float) -> float:
    shown = [response for response in call.truth.responses if read(response.shown)]
    signs = {frame for r in shown for frame in (r.shown, r.ended, *(frame for frame, _ in r.words))}
    return call.world.loop.time() - max([at, *(when for when, frame in call.world.reads if frame in signs)])


def request_crossed_own_reply(call: Observed, taken_for_it: tuple[str, ...]) -> bool:
    """A reply that the provider starts by itself began late, and the request that it beat was not refused in time."""
    own = [r for r in call.truth.responses if r.id in taken_for_it and not r.requested]
    crossed = any(refusal.sent_tick < read_tick(r.shown) for r in own for refusal in call.truth.refusals)
    crossed |= any(response.crossed_by for response in own)
    unnamed = call.truth.turned_down if call.provider == "xai" else ()  # nothing says that the error was the request's
    crossed |= any(read(error, read_tick(response.shown)) for error in unnamed for response in own)
    return crossed and call.provider != "gpt-live" and call.excuse("unnamed_delegation")


def prompt_followed_hosted_call(call: Observed, tick: int) -> bool:
    """xAI answers a hosted call by itself, unless its reply to speech or to a request takes that up too."""
    hosted = {id for id, made in call.made.items() if made.hosted}
    later = [r for r in call.truth.responses if read_since(tick, r.shown) and call.provider_of(r) == "xai"]
    to_speech = (r.saw for r in later if not r.requested and any(item.kind == "speech" for item in r.answers))
    taken_up = itertools.chain(*to_speech, *(r.answers for r in later if r.requested))
    return any(item.call_id in hosted for item in taken_up) and call.excuse("merged_prompts")


def speech_followed_an_empty_end(call: Observed, response: Response) -> bool:
    """xAI ends a response that the caller cut before its first word just as it ends one that had nothing to say."""
    is_empty = call.provider_of(response) == "xai" and response.status == "completed" and not response.words
    return is_empty and is_just_ahead_of_speech(call, response) and call.excuse("unnamed_cut")


# Gemini


def may_seem_a_barge_in(call: Observed, since: int) -> bool:
    """A frame that was read since this tick would be the same if the caller had cut in."""
    return _transcript_trailed(call, since) or _speech_went_on(call, since) or cut_was_unnamed(call, since)


def _speech_went_on(call: Observed, since: int) -> bool:
    """A piece came so long after the one before that it may as well have begun a new turn."""
    for speech in (item for item in call.truth.items if item.kind == "speech" and call.provider_of(item) == "gemini"):
        for (earlier, _), (piece, _) in itertools.pairwise(speech.transcripts):
            if read_since(since, piece) and _outlasts_patience(call, "gemini", piece.read_at - earlier.read_at):
                return True
    return False


def _transcript_trailed(call: Observed, since: int) -> bool:
    """A piece came after the end of the reply to its turn, as the first of a new turn's would."""
    for response in (r for r in call.truth.responses if call.provider_of(r) == "gemini"):
        speech = (item for item in response.saw if item.kind == "speech")
        pieces = (frame for item in speech for frame, _ in item.transcripts if read_since(since, frame))
        if any(read(bill.frame, read_tick(piece)) for piece in pieces for bill in response.bills):
            return call.excuse("unmarked_transcript")
    return False


def cut_was_unnamed(call: Observed, since: int) -> bool:
    """A result that interrupts had been sent, and so had something of the caller's."""
    frames = (frame.payload for _, frame in call.world.reads if read_since(since, frame))
    if not (call.world.results and any("'interrupted': True" in str(payload)[:40] for payload in frames)):
        return False
    result_cuts = any(b'"INTERRUPT"' in frame for frame in call.world.results)
    return result_cuts and (call.spoke or len(call.app.inputs) > 1) and call.excuse("unnamed_cut")


def _turn_was_ambiguous(call: Observed, tick: int) -> bool:
    shown = [r for r in call.truth.responses if read(r.shown) and call.provider_of(r) == "gemini"]
    recent = [r for r in shown if read_since(tick, r.shown, last_frame(call, r), r.ended)]
    batched = {made.id for response in shown if len(response.calls) > 1 for made in response.calls}
    if any(item.kind == "tool_result" and item.call_id in batched for r in recent for item in r.answers):
        return call.excuse("second_answer")
    if any(len({"results" if i.call_id else i for i in r.answers if i.kind != "image"}) > 1 for r in recent):
        return call.excuse("merged_prompts")
    unseen = any(i.kind == "speech" and not read(i.shown, read_tick(r.shown)) for r in recent for i in r.answers)
    return (unseen and call.excuse("unseen_prompt")) or _transcript_trailed(call, tick - 1)


def _another_reply_came_first(call: Observed, input: Input) -> bool:
    """It began to show once the input was on its way, so it may have been the answer."""
    sent = next((item for item in call.truth.items if input.text and holding(input.text)(item)), None)
    is_first_try = sent and not any(input.tick < loss < sent.sent_tick for loss in call.world.losses)
    tick = sent.sent_tick if sent and is_first_try else input.tick
    shown = (r for r in call.truth.responses if call.provider_of(r) == "gemini" and read_since(tick, _first_sign(r)))
    ahead = sent.sent_tick if sent else tick
    foreign = any(any(i.sent_tick < ahead or i.kind == "speech" for i in r.answers) or not r.answers for r in shown)
    return foreign and call.excuse("unseen_prompt")


def spoken_over_a_reply(call: Observed, speech: Item) -> bool:
    """With no cut and no mark of its start, it looks like the speech that the reply answers."""
    is_unmarked = bool(speech.transcripts) and speech.shown is speech.transcripts[0][0]
    earlier = (r for r in call.truth.responses if call.provider_of(r) == "gemini" and speech not in r.saw)
    overlaps = any(not read(last_frame(call, response), read_tick(speech.shown)) for response in earlier)
    return call.speech_never_cuts and is_unmarked and overlaps and call.excuse("unmarked_transcript")


def _dropped_in_doubt(call: Observed, input: Input) -> bool:
    """Its reply may have been another prompt's, and the connection ended before a silence could show which."""
    gone = any(call.provider_of(r) == "gemini" and call.is_gone(r) and read(r.shown) for r in work_for(call, input))
    return gone and (call.spoke or len(call.app.inputs) > 1) and call.excuse("merged_prompts")


def _first_sign(response: Response) -> Frame | None:
    return response.shown if response.words or response.calls or not response.bills else response.bills[0].frame


def answered_out_of_turn(call: Observed, subject: Subject) -> bool:
    """Gemini's latest reply, or its latest with words, saw the subject but was to a later prompt."""

    def to_later(response: Response) -> bool:
        seen_at = next((index for index, item in enumerate(response.saw) if subject(item)), None)
        return seen_at is not None and not any(item in response.answers for item in response.saw[: seen_at + 1])

    ended = [response for response in call.truth.responses if read(response.ended)]
    latest = [response for response in ended if response.words][-1:] + ended[-1:]
    latest += [r for r in call.truth.responses[-1:] if read(r.shown) and call.app.interruptions]  # given up early
    return any(call.provider_of(r) == "gemini" and to_later(r) for r in latest) and call.excuse("out_of_turn")


# GPT-Live


def _speech_was_unmarked(call: Observed, tick: int, at: float, work: list[Response] | None) -> bool:
    """Frames mark a backend's work, so nothing is excused until that is done. After it, only a pause is a sign."""
    if work is not None and (work == [] or any(r.id for r in work) or not read(work[0].shown, tick + 1)):
        done = min((_backend_done(call, response) for response in work if response.id), default=math.inf)
        if done == math.inf:
            return False
        tick, at = int(done), call.time_of(int(done))
    spoken = {frame for response in call.truth.responses for frame, _ in response.words if not read(frame, tick)}
    said_at = [when for when, frame in call.world.reads if frame in spoken]
    marks = [at, *said_at, call.world.loop.time()]
    paused = any(later - earlier >= _SILENCE_SECONDS["gpt-live"] for earlier, later in itertools.pairwise(marks))
    user_spoke = any(i.kind == "speech" and read_since(tick, i.shown) for i in call.truth.items)
    if said_at:
        return (paused or user_spoke) and call.excuse("unmarked_speech")
    return paused and call.excuse("long_silence")


def _holds_live_speech(call: Observed, reply: turnlog.Reply) -> bool:
    """What was guessed stays in a reply, though the call has since failed over."""
    speech = filter(call.is_live_speech, call.truth.responses)
    return any({*received_words(response)} & {*words(reply.text)} for response in speech)


def _filler_was_cut(call: Observed, input: Input, reply: turnlog.Reply) -> bool:
    """What was being said while the work was under way may have been about it."""
    speech = (r for r in call.truth.responses if call.is_live_speech(r))
    spoke = any(read_since(input.tick, frame) for response in speech for frame, _ in response.words)
    was_cut = reply.status in ("interrupted", "failed") or (reply.status == "blocked" and call.app.speech_was_blocked)
    return was_cut and spoke and call.excuse("unmarked_speech")


def seemed_filler_of_failed_work(call: Observed, speech: Response) -> bool:
    """It began while the backend was working on something else, and nothing says what it is about."""
    began = read_tick(speech.shown)
    work = [r for r in call.truth.responses if r.id and r.connection == speech.connection and not read(r.ended, began)]
    return call.is_live_speech(speech) and "failed" in statuses(call, began, work) and call.excuse("unmarked_speech")


def _backend_done(call: Observed, response: Response) -> float:
    """The tick at which the client read the end of this work, tool rounds included."""
    if not (read(response.ended) or call.is_gone(response)):
        return math.inf
    if read(response.ended) and not any(read(made.completed) and not read(made.voided) for made in response.calls):
        return read_tick(response.ended)
    later = call.truth.responses[call.truth.responses.index(response) + 1 :]
    return min((_backend_done(call, other) for other in later if other.id), default=math.inf)


def runs_on_from_interrupted_speech(call: Observed, response: Response) -> bool:
    """This stretch of speech follows one that the app cut off, with no pause that would have ended that."""
    if not call.is_live_speech(response):
        return False
    began = shown = read_tick(response.shown)
    earlier = (read_tick(frame) for other in call.truth.responses for frame, _ in (*other.words, *other.audio))
    for tick in sorted(earlier, reverse=True):
        if 0 < tick < began and call.time_of(began) - call.time_of(tick) < _SILENCE_SECONDS["gpt-live"] + 0.01:
            began = tick
    silenced_at = (*call.app.interruptions, *call.falls_with_speech, *(at for at, _ in call.app.flagged))
    return any(began < at < shown for at in silenced_at) and call.excuse("short_pause")


def runs_on_from_earlier_turn(call: Observed, speech: Item) -> bool:
    """Then the reply to that turn seems to be the reply to this one."""
    earlier = call.truth.items[: call.truth.items.index(speech)] if call.provider_of(speech) == "gpt-live" else []
    began = call.time_of(read_tick(speech.shown))
    lasts = (item.repeated if read(item.repeated) else item.transcripts[-1][0] for item in earlier if item.transcripts)
    ends = (frame.read_at for frame in lasts if frame)
    return any(began - end < _SILENCE_SECONDS["gpt-live"] for end in ends) and call.excuse("short_pause")


def speech_may_have_moved_on(call: Observed, response: Response, cut: int, frame: Frame) -> bool:
    """It paused after a cut, or something became due around then, so what follows may be a new utterance."""
    if not call.is_live_speech(response):
        return False
    # Audio that comes ahead of its first word may be the tail of a stretch that has not yet paused.
    lately = call.time_of(read_tick(response.shown)) - _SILENCE_SECONDS["gpt-live"]
    spoken = (word for speech in filter(call.is_live_speech, call.truth.responses) for word in speech.words)
    before = [said for said, text in spoken if text != "." and read(said, cut) and said.read_at > lately]
    since = max(map(read_tick, before), default=cut)
    signs = [work.ended for work in call.truth.responses if work.id]
    signs += [item.shown for item in call.truth.items if item.kind == "speech"]
    due = any(read(sign, read_tick(frame)) and not read(sign, since) for sign in signs)
    sounds = sorted(f.read_at for f, _ in response.audio if read_since(since, f) and read(f, read_tick(frame) + 1))
    paused = any(b - a >= _UTTERANCE_GAP_SECONDS for a, b in itertools.pairwise([_last_sound(response, cut), *sounds]))
    paused |= _has_timed_pause(response, since, read_tick(frame))
    if due or paused:
        return call.excuse("unmarked_speech" if due else "long_silence")
    return bool(before) and not any(read(said, cut) for said, _ in response.words) and call.excuse("short_pause")


def _has_timed_pause(response: Response, since: int, until: int) -> bool:
    """By the provider's own times, which a delay in transit does not shorten."""
    frames = (frame for frame, _ in response.words if read_since(since, frame) and read(frame, until))
    times = [frame.payload for frame in frames if isinstance(frame.payload, dict)]
    return any(b["start_ms"] - a["end_ms"] >= _UTTERANCE_GAP_SECONDS * 1000 for a, b in itertools.pairwise(times))


def paused_after_objected_words(call: Observed, response: Response, frame: Frame) -> bool:
    """For so long that what follows is a new reply, with checks of its own."""
    said = [(each.read_at, text) for each, text in response.words if read(each, read_tick(frame) + 1)]
    objected = max((at for at, text in said if words(text) and call.objections_to(text)), default=math.inf)
    times = [at for at, _ in said if at >= objected] + [frame.read_at]
    paused = any(b - a >= _SILENCE_SECONDS["gpt-live"] for a, b in itertools.pairwise(times))
    return paused and call.is_live_speech(response) and call.excuse("long_silence")


def _last_sound(response: Response, tick: int) -> float:
    return max(frame.read_at for frame, what in (*response.words, *response.audio) if what != "." and read(frame, tick))


def _first_frame(response: Response) -> Json:
    return response.shown.payload if response.shown and isinstance(response.shown.payload, dict) else {}


def awaits_an_unseen_call(call: Observed) -> bool:
    """The backend of an attached call made it during an absence that outlasted the replay, and takes no other work."""
    unseen = (made for made in call.made.values() if made.completed and not (read(made.completed) or made.voided))
    return call.goes_on_without_us and bool(call.world.losses) and any(unseen) and call.excuse("no_warning")


def _request_crossed_further_work(call: Observed, input: Input, taken_for_it: tuple[str, ...]) -> bool:
    """The backend went on by itself just as it was asked to. No `delegation.created` says whose such work is."""
    for response in call.truth.responses:
        further = _first_frame(response).get("type") == "response.event" and not response.requested
        if further and response.id in taken_for_it and read_tick(response.shown) > input.tick:
            return call.excuse("unnamed_delegation")
    return False


def _delegations_may_be_swapped(call: Observed) -> bool:
    """One for speech came between a request and its own, and none had named a request. They can be off by one."""
    work = [r for r in call.truth.responses if r.id and call.provider_of(r) == "gpt-live" and read(r.shown)]
    unnamed = itertools.takewhile(lambda r: not _first_frame(r).get("client_event_id"), work)
    for for_speech in (r for r in unnamed if r.answers and all(item.kind == "speech" for item in r.answers)):
        began = read_tick(for_speech.shown)
        for input in (input for input in call.app.inputs if input.respond and input.tick < began):
            if not any(read(r.shown, began) and r in work for r in work_for(call, input) if _is_for(r, input)):
                return call.excuse("unnamed_delegation")
    return False


def _earlier_request_outlived_a_drop(call: Observed, input: Input, taken_for_it: tuple[str, ...]) -> bool:
    """Or a timeout. On Azure its work names no request, and is read only after the next has gone."""
    was_given_up = (call.goes_on_without_us and call.world.losses) or (call.provider == "gpt-live" and call.timeouts)
    if not (was_given_up and any(model.startswith("azure-") for model in call.models)):
        return False
    others = (r for r in call.truth.responses if r.requested and r not in work_for(call, input))
    return any(response.id in taken_for_it for response in others) and call.excuse("unnamed_delegation")


def _is_for(response: Response, input: Input) -> bool:
    if input.text is None:
        return not any(item.kind == "speech" for item in response.answers)
    return any(map(holding(input.text), response.answers))
