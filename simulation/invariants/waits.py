"""A wait returns when the provider's own record shows why, and no later than when nothing more can come."""

from collections.abc import Iterator

import turnlog
from turnlog.core.log.values import Update
from turnlog.simulation.invariants import answers, endings, exemptions, replies
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    SPEECH_PATIENCE_SECONDS,
    Observed,
    contents,
    demand,
    heard_transcript,
    is_near,
    last_frame,
    read,
    read_tick,
    words,
)
from turnlog.simulation.servers.truth import Item, Response
from turnlog.simulation.world.app import NO_TIMEOUT, Wait

# Seconds: once its answer is over, and if none comes. Only silence ends a reply that the wire does not mark.
_LONGEST_WAITS: dict[str, tuple[float, float]] = {"gemini": (3, 14), "gpt-live": (4, 13)}


def hangs(call: Observed) -> None:
    for wait in call.app.waits:
        demand(wait.done, "wait.hang", f"{_named(wait)} is open, with {call.state.owed} owed")
        timed_out = wait.reply is not None and wait.reply.status == "timed_out"
        demand(
            not timed_out or call.settings["reply_timeout"] < NO_TIMEOUT,
            "wait.hang",
            f"only the timeout ended {_named(wait)}",
        )


def late(call: Observed, idle_seconds: float) -> None:
    """For this long the provider has owed nothing, and no tool or check has been running."""
    after_answer, after_silence = _LONGEST_WAITS.get(call.provider, (0, 5))
    if call.provider == "gemini" and not all(response.final for response in call.truth.responses):
        after_answer = after_silence = 40  # the model has said that it is still thinking
    elif call.provider in ACKNOWLEDGING and _request_may_wait(call):
        after_answer = after_silence
    if any(sent.given or sent.guarded for sent in call.app.inputs) or any(run.is_waiting for run in call.app.runs):
        # These are owed until they are heard, or until an app that has stopped reporting is given up on.
        chunks = sum(max(500, len(c.data) / call.app.session.output_format.bytes_per_ms) for c in call.app.chunks)
        playback = 10 * bool(call.app.played) + 5 * bool(call.app.process) + chunks / 1000
        playback += 10 * sum(sent.breaks_off for sent in call.app.inputs)  # or on a source that hangs
        after_answer, after_silence = after_answer + playback, after_silence + playback
    if any("kills it" in refusal.reason for refusal in call.truth.refusals):
        after_silence = 8  # xAI says nothing of a reply that audio crossed, so that is found as a stall
    if idle_seconds > after_silence and call.provider in ACKNOWLEDGING and _a_move_awaits_a_transcript(call):
        after_silence = max(after_silence, 10)
    for wait in (wait for wait in call.app.waits if not wait.done and idle_seconds > after_answer):
        text = wait.to.text if wait.to and answers.input_answered(call, wait.to) else None
        answer = answers.true_answer(call, [answers.holding(text)]) if text else {}
        # An answer that runs on from other speech cannot be told from none.
        others = (r for r in call.truth.responses if call.is_live_speech(r) and r.words and r not in [*answer][-1:])
        runs_on = any(any(response.words_before.values()) for response in answer)
        runs_on |= any(other.words[-1][0].read_at > wait.at - after_answer for other in others)
        runs_on |= call.provider == "gemini" and call.spoke  # speech may have been answered in the same turn
        runs_on |= call.provider == "gpt-live" and len(call.truth.conversations) > 1  # a seed is no prompt
        spoken = (r for r in answer if r.words and r.status != "lost")
        is_plain = call.provider in ACKNOWLEDGING or any(
            read(last_frame(call, r)) or not call.is_gone(r) for r in spoken
        )
        is_over = answer and all(answers.complete(call, response) for response in answer if response.calls)
        bound = after_answer if is_over and is_plain and not runs_on else after_silence
        bound += 4 * len(call.truth.turned_down)  # an error that names nothing counts only if no response follows it
        bound += after_silence * _commits_of_silence_ahead(call, wait, idle_seconds)
        demand(idle_seconds < bound + 0.1, "wait.late", f"{_named(wait)} is open after {idle_seconds:g} idle seconds")


def _commits_of_silence_ahead(call: Observed, wait: Wait, idle_seconds: float) -> int:
    """xAI does not answer one, so each has to be waited out before the next can go."""
    if not (call.provider == "xai" and call.push_to_talk):
        return 0
    since = max(wait.at, call.world.loop.time() - idle_seconds)
    events = (record.event for record in call.app.records if record.at > since)
    return sum(isinstance(e, turnlog.events.InputRejected) and e.error.code.endswith("commit_empty") for e in events)


def _a_move_awaits_a_transcript(call: Observed) -> bool:
    events, ev = [record.event for record in call.app.records], turnlog.events
    updates = {e.id for e in events if isinstance(e, ev.InputQueued) and isinstance(e.content, Update)}
    is_moving = updates - {event.id for event in events if isinstance(event, ev.InputJoined)}
    speech = (item for item in call.truth.items if item.kind == "speech")  # one that was cleared has only a part
    return bool(is_moving) and any(not item.transcripts or call.may_be_cleared(item) for item in speech)


def _request_may_wait(call: Observed) -> bool:
    """For the reply that speech or a hosted call may yet start, or until a rate limit has passed."""
    spoke = call.spoke or any(item.kind == "speech" for item in call.truth.items)
    failed = any(response.status == "failed" for response in call.truth.responses)
    failed |= bool(call.truth.turned_down)
    return spoke or failed or exemptions.prompt_followed_hosted_call(call, 0)


def early(call: Observed, wait: Wait, reply: turnlog.Reply) -> None:
    """Called in the step in which the wait returned."""
    if input := wait.to:
        justified = replies.is_accounted_for(call, input, reply) or answers.input_answered(call, input)
        justified = justified or exemptions.had_to_guess(call, input, wait.at, reply)
        demand(justified, "wait.early", f"{reply} ended {_named(wait)} before its answer")
        return
    if isinstance(call.app.records[-1].event, turnlog.events.SessionEnded):
        return  # with the last reply that there was
    for input in call.app.inputs:
        still_open = input.tick < wait.tick and input.wait is not None and not input.wait.done
        demand(not still_open, "wait.early", f"a wait returned while {input.text or input.id} was owed")
    for response in _unfinished_responses(call, wait.tick):
        work = [response, *answers.true_answer(call, answers.round_of(call, response))]
        if call.provider_of(response) == "gpt-live" and not response.final:  # it is a part of the backend's chain
            work += [other for other in call.truth.responses if other.id]
        justified = _need_not_be_awaited(call, read_tick(response.shown), work, [response])
        justified = justified or exemptions.runs_on_from_interrupted_speech(call, response)
        justified = justified or (reply.inferred and exemptions.request_crossed_own_reply(call, reply.response_ids))
        justified = justified or exemptions.seemed_filler_of_failed_work(call, response)
        justified = justified or any(exemptions.speech_followed_an_empty_end(call, each) for each in work)
        over_it = (item for item in call.truth.items if item.kind == "speech" and item not in response.saw)
        justified = justified or (reply.inferred and any(exemptions.spoken_over_a_reply(call, i) for i in over_it))
        demand(justified, "wait.early", f"a wait returned before the end of {response.id or [*contents(response)]}")
    for speech, subject in _unanswered_speech(call, wait.tick):
        work = [*answers.true_answer(call, [subject])]
        shown = (speech.shown, *(response.shown for response in work))  # a transcript can trail its reply
        since = min(read_tick(frame) for frame in shown if read(frame))
        # A response for it is its reply too, though an earlier one had it before it.
        returned = (r for r in call.truth.responses if r.id in reply.response_ids)
        work += [r for r in returned if speech in (r.saw if r.requested else r.answers)]
        justified = _need_not_be_awaited(call, since, work, None)
        justified = justified or endings.was_turned_down(call, since, [subject])
        justified = justified or exemptions.runs_on_from_earlier_turn(call, speech)
        justified = justified or exemptions.spoken_over_a_reply(call, speech)
        justified = justified or any(exemptions.speech_followed_an_empty_end(call, each) for each in work)
        justified = justified or _speech_timed_out(call)
        is_past = call.is_gone(speech) or wait.at > call.time_of(since) + SPEECH_PATIENCE_SECONDS
        justified = justified or (is_past and exemptions.went_unanswered(call, speech, wait.at))
        demand(justified, "wait.early", f"a wait returned before the reply to the speech {speech.text}")


def _speech_timed_out(call: Observed) -> bool:
    """It can before the provider has shown its end, or has had the commit through which it was owed."""
    commits = {event.id for event in call.logged(turnlog.events.InputJoined) if event.turn_id}
    causes = (cause for record in call.timeouts for cause in getattr(record.event, "causes", ()))
    given_up = (event for event in call.logged(turnlog.events.ReplyGivenUp) if commits.intersection(event.causes))
    errors = (event.error.code for event in given_up if event.error and call.timeouts)
    was_shut_out = "conversation_already_has_active_response" in errors  # by the reply that timed out
    return was_shut_out or any(cause.startswith("turn_") or cause in commits for cause in causes)


def _named(wait: Wait) -> str:
    return f"the wait for {wait.to.text or wait.to.id}" if wait.to else "a wait"


def _need_not_be_awaited(call: Observed, since: int, work: list[Response], begun: list[Response] | None) -> bool:
    """A wait for everything returns only its last reply, so any ending of this work will do."""
    ended = any(endings.statuses(call, since, work)) or endings.seed_had_blocked_speech(call, work)
    ended = ended or endings.reports_stopped(call, call.time_of(since))
    ended = ended or (_lacked_room(call, since) and endings.seed_was_full(call))
    ended = ended or any(record.at >= call.time_of(since) for record in call.timeouts)
    ended = ended or exemptions.may_have_ended_unseen(call, call.time_of(since), work)
    return ended or exemptions.could_not_tell(call, since, call.time_of(since), begun)


def _lacked_room(call: Observed, since: int) -> bool:
    at = call.time_of(since) - 0.01
    errors = (getattr(record.event, "error", None) for record in call.app.records if record.at > at)
    return any(error and error.code == "no_room" for error in errors)


def _unfinished_responses(call: Observed, tick: int) -> Iterator[Response]:
    """Among those that the client knew of at `tick`."""
    for response in call.truth.responses:
        lost = (response.status == "lost" or call.is_gone(response)) and not answers.results_of(call, response)
        if read(response.shown, tick) and not lost and not answers.complete(call, response):
            yield response


def _unanswered_speech(call: Observed, tick: int) -> Iterator[tuple[Item, answers.Subject]]:
    """Likewise. Only voice detection makes speech owed, and only its words can outlive a connection."""
    for item in call.truth.items if call.detection_does("create_response") else ():
        heard = heard_transcript(item)
        known = item.kind == "speech" and read(item.shown, tick) and (heard or not call.is_gone(item))
        cleared = call.may_be_cleared(item)
        subject = answers.spoken(item)
        refused = any(subject(seeded) and read(seeded.refused) for seeded in call.truth.refused)
        owed = (
            known and item.text and not (cleared or refused or call.objections_to(item) or _commit_lapsed(call, item))
        )
        if owed and not (answers.answered(call, subject) or exemptions.answered_out_of_turn(call, subject)):
            yield item, subject


def _commit_lapsed(call: Observed, speech: Item) -> bool:
    """It was owed through the app's commit, which went again to a provider that takes none."""
    events, ev = [record.event for record in call.app.records], turnlog.events
    refused = {event.id for event in events if isinstance(event, ev.InputRejected)}
    turns = {id for e in events if isinstance(e, ev.SpeechResent) and refused & {*e.commit_ids} for id in e.turn_ids}
    texts = (getattr(event, "text", None) or "" for event in events if getattr(event, "turn_id", None) in turns)
    return call.is_gone(speech) and not {*words(" ".join(texts))}.isdisjoint(heard_transcript(speech))


def owed(call: Observed) -> None:
    """`session.owed` has each input whose wait is open, since it was sent, and says what each other one is."""
    shown = {each.id: each for each in call.state.owed}
    for wait in call.app.waits if call.app.session.state in ("connected", "reconnecting") else ():
        if wait.to and not wait.done:
            own = shown.get(wait.to.id)
            is_right = own and own.kind == "input" and (call.app.process or is_near(own.since, wait.at))
            demand(is_right, "wait.owed", f"{_named(wait)} began at {wait.at:g}, and is shown as {own}")
    for each in shown.values():
        is_speech = each.id.startswith("turn_")
        is_right = each.kind in ("input", "speech", "tool", "response") and (each.kind == "speech") == is_speech
        demand(is_right, "wait.owed", f"{each} is of the wrong kind")
