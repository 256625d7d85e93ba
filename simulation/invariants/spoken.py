"""The reply to what the caller said holds its own answer, unless it says that it is a guess."""

import turnlog
from turnlog.simulation.invariants import answers, endings
from turnlog.simulation.invariants.evidence import (
    Observed,
    demand,
    heard_transcript,
    read,
    read_tick,
    received_words,
    words,
)
from turnlog.simulation.invariants.history import user_turns
from turnlog.simulation.servers.truth import Item, Response


def own_replies(call: Observed) -> None:
    """A turn is known by its marks, or by a transcript that can come after its reply. So this is called at the end."""
    settled = call.state._projections.obligations.settled
    commits = {join.turn_id: join.id for join in call.logged(turnlog.events.InputJoined)}
    marked = _marked_on_gemini(call)
    for turn in user_turns(call):
        reply, said = settled.get(commits.get(turn.id, turn.id)), {*words(turn.text)}
        speech = [item for item in call.truth.items if said.intersection(heard_transcript(item))]
        is_whole = speech and all(said.issuperset(heard_transcript(item)) for item in speech)  # a pause can split one
        if turn.id in marked:
            speech = is_whole = marked[turn.id]
        if not (is_whole and reply and any(item.text for item in speech)) or reply.inferred:
            continue
        subjects = [answers.spoken(item, said if turn.id in marked else None) for item in speech]
        shares = [share for subject in subjects for share in answers.true_answer(call, [subject]).items()]
        if any(_leaves_it_owed(call, response, item) for response, _ in shares for item in speech):
            continue
        if turn.id not in commits:  # the wait for a commit is judged as it ends
            is_right = _has_its_status(call, reply, speech, subjects, [response for response, _ in shares])
            demand(is_right, "reply.status", f"nothing accounts for {reply} to {turn.text}")
        got, answer = {*words(reply.text)}, {word for response, _ in shares for word in received_words(response)}
        # It may be answered once more after it was settled, as in a seed. `wait.early` judges when that was.
        last = max((read_tick(r.shown) for r, _ in shares if got.intersection(received_words(r))), default=0)
        certain = (r for r, share in shares if share.certain and read(r.shown, last + 1) and reply.status == "answered")
        whole = (r for r, _ in shares if r.status == "completed" or answers.results_of(call, r))
        first = next(whole, None)  # a server can prompt a second with it
        certain = (r for r in certain if r is first or {*speech}.isdisjoint(r.answers))
        certain = (r for r in certain if not _came_unannounced(call, r, speech, reply))
        wrong = got - answer | {word for response in certain for word in received_words(response)} - got
        demand(not wrong, "reply.text", f"the reply to {turn.text} ({reply.text!r}) differs in {sorted(wrong)}")


def _came_unannounced(call: Observed, response: Response, speech: list[Item], reply: turnlog.Reply) -> bool:
    """It was over before the speech showed, and so seemed to be for a message. A drop then had that answered anew."""
    shown = min(read_tick(item.shown) for item in speech)
    was_over = any(read(bill.frame, shown) for bill in response.bills) and call.is_gone(response)
    return bool(was_over and call.app.inputs and reply.text) and call.excuse("unseen_start")


def _has_its_status(
    call: Observed, reply: turnlog.Reply, speech: list[Item], subjects: list[answers.Subject], work: list[Response]
) -> bool:
    fatal = [end.error for end in call.logged(turnlog.events.SessionEnded) if end.error]
    match reply.status:
        case "answered":
            return any(answers.answered(call, subject) for subject in subjects)
        case "silent" if not reply.text:
            return any(answers.answered(call, subject) for subject in subjects) or any(map(call.may_be_cleared, speech))
        case "lost":
            return any(map(call.is_gone, speech))  # `reply.lost` demands that it has no words
        case "closed" | "timed_out":
            return True  # `wait.hang` and `wait.timeout` judge those
        case "failed" if (call.ended_in_outage and not call.closed_by_app) or reply.error in fatal:
            return True  # `call.ended` judges why
        case "blocked" if call.objections_to(*speech) or endings.seed_had_blocked_speech(call, work):
            return True
        case "blocked" if call.objections_to(*_unanswered_before(call, speech, work)):
            return True  # one response takes up both, and falls with either
        case "refused" if endings.was_turned_down(call, 0, subjects):
            return True
        case "refused" if any(subject(told) for subject in subjects for told in call.truth.refused):
            return True
        case "refused" if reply.error and reply.error.code == "no_room":
            return endings.seed_was_full(call)
    return reply.status in endings.statuses(call, 0, work)


def _unanswered_before(call: Observed, speech: list[Item], work: list[Response]) -> list[Item]:
    """Earlier speech for which the provider began no reply of its own."""
    answered = {item for r in call.truth.responses if r not in work and not r.instructions for item in r.answers}
    seen = (item for response in work for item in response.saw if item.kind == "speech")
    return [item for item in seen if item not in speech and item not in answered]


def _marked_on_gemini(call: Observed) -> dict[str, list[Item]]:
    """The speech of each turn. Transcripts name no turn and can shift, but each commit or marked start is one frame."""
    committed, detected, model, is_gemini = [], [], "", False
    for record in call.app.records:
        match record.event:
            case turnlog.events.SessionConfigured(setup=setup):
                model = setup.model
            case turnlog.events.ConnectionOpened():
                is_gemini = model.startswith(("gemini", "vertex"))
            case turnlog.events.InputJoined(turn_id=str(id)) if is_gemini:
                committed.append(id)
            case turnlog.events.SpeechStarted(turn_id=id, expects_reply=True) if is_gemini:
                detected.append(id)
    speech = [item for item in call.truth.items if item.kind == "speech"]
    starts = [frame for _, frame in call.world.reads if detected and "ACTIVITY_START" in str(frame.payload)]
    if detected and len(starts) == len(detected):  # older models mark none
        pairs = zip(detected, starts, strict=True)
        return {id: [item for item in speech if item.began is start] for id, start in pairs}
    ends = zip(committed, call.world.turn_ends, strict=True)
    return {id: [item for item in speech if item.sent_tick == tick] for id, tick in ends}


def _leaves_it_owed(call: Observed, response: Response, speech: Item) -> bool:
    """It had the speech before it, but was told what to say, had been given up, or on xAI was asked for too early."""
    if not (response.requested and speech in response.answers):
        return False
    starts = (start for start in call.logged(turnlog.events.ResponseStarted) if start.response_id == response.id)
    if call.timeouts and not any(start.answers for start in starts):
        return True
    since = (frame for _, frame in call.world.reads if not read(frame, read_tick(speech.shown)))
    has_ended = any("speech_stopped" in str(frame.payload) for frame in since if read(frame, read_tick(response.shown)))
    return bool(response.instructions) or (call.provider_of(response) == "xai" and not has_ended)
