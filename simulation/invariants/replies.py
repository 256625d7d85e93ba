"""A reply holds its own answer: all of it, in order, and nothing else."""

from collections import Counter

import turnlog
from turnlog.projections.entries import AssistantEntry, UserEntry
from turnlog.simulation.invariants import answers, endings, exemptions
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    Observed,
    demand,
    read,
    read_tick,
    received_words,
    stalls,
    words,
)
from turnlog.simulation.world.app import Input

_ANSWERS = ("answered", "silent")
_BUSY_REFUSALS = 6
_BACKLOG_MS = 10_000


def is_accounted_for(call: Observed, input: Input, reply: turnlog.Reply) -> bool:
    """Whether something befell this very input, or the work for it, that ends a reply with this status."""
    work = answers.true_answer(call, [answers.holding(input.text)]) if input.text else answers.work_for(call, input)
    audio_was_lost = input.text is None and any(at > input.tick for at in call.world.losses)
    if reply.status == "lost":
        return audio_was_lost and not input.direction
    if reply.status == "refused":
        failed_over = len(call.models) > 1 and reply.error is not None and reply.error.code == "unsupported"
        if reply.error and reply.error.code == "no_room":
            return endings.seed_was_full(call, answers.holding(input.text) if input.text else None)
        if reply.error and reply.error.code == "commit_unanswered" and call.world.freezes and call.timeouts:
            return True  # it was given up with an older reply
        has_joined = input.text and any(map(answers.holding(input.text), call.truth.items))  # it may be put off
        prompts = [answers.holding(input.text)] if input.text and has_joined else None
        if endings.was_turned_down(call, input.tick, prompts) or "refused" in endings.statuses(call, input.tick, work):
            return True
        if call.goes_on_without_us and reply.error and reply.error.code.endswith("outputs_required"):
            return any(not read(made.completed) for made in call.made.values())  # we were away
        if sum(refusal.sent_tick > input.tick for refusal in call.truth.refusals) >= _BUSY_REFUSALS:
            return True
        row = call.truth.refusals[-_BUSY_REFUSALS:]  # it may have joined a request that was being refused already
        if len(row) == _BUSY_REFUSALS and len({each.reason for each in row}) == 1 and row[-1].sent_tick > input.tick:
            return True
        calls = {made.id for response in work for made in response.calls}
        signs = [*calls, input.text] if input.text else calls  # a hosted call's result can go as text
        refused = (i for i in call.truth.refused if i.call_id in calls or any(sign in i.text for sign in signs))
        is_empty = input.may_be_empty or _a_request_took_its_speech(call, input) or _was_pushed_out(call, input)
        return is_empty or audio_was_lost or failed_over or any(read(item.refused) for item in refused)
    if reply.status == "interrupted" and input.guarded:
        return True  # `steer.heard` judges that
    if reply.status == "interrupted" and endings.reports_stopped(call):
        return True  # the app's reports stopped, which ends all playback
    if reply.status == "blocked" and (call.objections_to(input.text or "") or _its_speech_was_blocked(call, input)):
        return True
    if reply.status == "blocked" and endings.seed_had_blocked_speech(call, work):
        return True
    return reply.status in endings.statuses(call, input.tick, work)


def _its_speech_was_blocked(call: Observed, commit: Input) -> bool:
    turns = {join.turn_id for join in call.logged(turnlog.events.InputJoined) if join.id == commit.id}
    return call.app.speech_was_blocked and any(each.subject_id in turns for each in call.logged(turnlog.events.Blocked))


def _was_pushed_out(call: Observed, commit: Input) -> bool:
    """An outage's backlog keeps only the newest audio."""
    is_long = len(call.microphone) > _BACKLOG_MS * call.app.session.input_format.bytes_per_ms
    return commit.text is None and is_long and bool(call.world.losses and call.logged(turnlog.events.AudioDiscarded))


def _a_request_took_its_speech(call: Observed, commit: Input) -> bool:
    """On xAI one commits the buffer, or has to follow a clear."""
    later = call.world.written[commit.spoken_after :] if commit.spoken_after is not None else []
    return "xai" in call.world.providers and any(frame.startswith(b'{"type":"response.create"') for frame in later)


def in_order(call: Observed, reply: turnlog.Reply) -> None:
    got = [word for word in words(reply.text) if word[0] != "g"]  # no model said those
    said = [word for response in call.truth.responses for word in received_words(response) if word in got]
    demand(got == said, "reply.text", f"{reply.text!r} was said as {said}")


def says_why(reply: turnlog.Reply) -> None:
    is_mishap = reply.status in ("failed", "refused", "blocked", "lost", "timed_out")
    demand(reply.error or not is_mishap, "reply.status", f"{reply} gives no reason")


def contents(call: Observed) -> None:
    """A reply has the calls and the tokens of its responses, and says whether it rests on a guess."""
    entries = {entry.id: entry for entry in call.state.history if isinstance(entry, AssistantEntry)}
    bills = call.state.usage.by_response
    is_plain = call.world.providers in (["openai"], ["azure"]) and not (call.spoke or [*stalls(call)])
    is_plain &= all(response.requested for response in call.truth.responses) and "options" not in call.settings
    for reply in [*call.app.replies, *(wait.reply for wait in call.app.waits if wait.reply)]:
        own = [entries[id] for id in reply.response_ids if id in entries]
        is_audible = any(entry.text or entry.audio_ms for entry in own)
        demand(is_audible or reply.status != "answered", "reply.status", f"nothing was said in {reply}")
        made = [each for entry in own for each in entry.tool_calls]
        is_over = reply.status in _ANSWERS and len(own) == len(reply.response_ids)
        demand(not is_over or [*reply.tool_calls] == made, "reply.text", f"{reply} lacks some of {made}")
        billed = sum(bills[id].total_tokens for id in reply.response_ids if id in bills)
        is_right = reply.usage.total_tokens == billed if is_over and is_plain else reply.usage.total_tokens <= billed
        demand(is_right, "usage.attribution", f"{billed} tokens were billed for {reply}")
        was_guessed = is_over and any(entry.inferred and entry.status == "completed" for entry in own)
        demand(reply.inferred or not was_guessed, "reply.inferred", f"{reply} rests on a guess")
        demand(not (is_plain and reply.inferred), "reply.inferred", f"{reply} was no guess")


def own_text(call: Observed, input: Input, since: float, reply: turnlog.Reply) -> None:
    said = (each for response in call.truth.responses for each in response.words)
    older = {word for frame, text in said if read(frame, input.tick) for word in words(text)} & {*words(reply.text)}
    may_have_joined = reply.inferred and not input.text  # a reply to speech can begin ahead of the app's commit
    demand(
        not older or may_have_joined, "reply.text", f"{older} had been said before {input.text or input.id} was sent"
    )
    named = (r for r in call.truth.responses if r.id in reply.response_ids and call.provider_of(r) in ACKNOWLEDGING)
    lacking = {word for r in named for word in received_words(r) if not call.timeouts} - {*words(reply.text)}
    demand(not lacking or reply.status != "answered", "reply.text", f"{reply} lacks {lacking}")
    if input.text and reply.status != "blocked":
        got, (answer, filler) = {*words(reply.text)}, _own_words(call, input.text)
        shares = answers.true_answer(call, [answers.holding(input.text)]) if reply.status in _ANSWERS else {}
        missing = {word for r, share in shares.items() if share.certain for word in received_words(r)} - got
        if wrong := sorted(got - answer - filler | missing):
            _demand_a_guess(call, input, since, reply, "reply.text", f"differs from its answer in {wrong}")


def own_status(call: Observed, input: Input, since: float, reply: turnlog.Reply) -> None:
    if reply.status in _ANSWERS:
        spoken = [response for response in call.truth.responses if {*received_words(response)} & {*words(reply.text)}]
        answer = [*answers.true_answer(call, [answers.holding(input.text)])] if input.text else []
        cut = any(last in answer[-1:] and last.status == "cancelled" and read(last.ended) for last in spoken[-1:])
        right = answers.input_answered(call, input) and not cut and not (reply.text and reply.status == "silent")
    else:
        right = is_accounted_for(call, input, reply)
    if not right:
        _demand_a_guess(call, input, since, reply, "reply.status", "has a status that nothing accounts for")


def _demand_a_guess(call: Observed, input: Input, since: float, reply: turnlog.Reply, code: str, fault: str) -> None:
    detail = f"the reply to {input.text or input.id} ({reply.status}, {reply.text!r}) {fault}"
    demand(exemptions.had_to_guess(call, input, since, reply), code, detail)
    demand(reply.inferred, "reply.inferred", f"{detail}, and does not say that it is inferred")


def accuracy(call: Observed) -> Counter[str]:
    """How the replies to typed inputs compare with their true answers. No exemption applies here."""
    counts: Counter[str] = Counter()
    for input in call.app.inputs:
        if input.text and (reply := input.reply) and reply.status != "closed":
            got, (answer, filler) = {*words(reply.text)}, _own_words(call, input.text)
            counts["replies"] += 1
            counts["inferred"] += reply.inferred
            counts["without_their_answer"] += bool(answer) and not got & answer
            counts["with_others_words"] += bool(got - answer - filler)
    return counts


def _own_words(call: Observed, text: str) -> tuple[set[str], set[str]]:
    """Those of its answer, and GPT-Live's filler: what the voice said, to no prompt, once the work had begun."""
    parts = answers.true_answer(call, [answers.holding(text)]).items()
    answer = {word for r, (start, _) in parts for frame, said in r.words[start:] if frame.read for word in words(said)}
    began = min((read_tick(response.shown) for response, _ in parts if response.id), default=float("inf"))
    filler = {
        word
        for speech in filter(call.is_live_speech, call.truth.responses)
        for frame, said in speech.words[: min(speech.words_before.values(), default=None)]
        if not read(frame, began)
        for word in words(said)
    }
    return answer, filler


def lost(call: Observed) -> None:
    """Whatever has words can be asked for again. History is checked for every transcript that was received."""
    given_up = call.logged(turnlog.events.ReplyGivenUp)
    causes = {cause for event in given_up if event.status == "lost" for cause in event.causes}
    for entry in call.state.history:
        if isinstance(entry, UserEntry) and entry.id in causes:
            demand(not entry.text, "reply.lost", f"the reply to {entry.text!r} was given up as lost")


def guesses(call: Observed) -> None:
    """What befell a prompt before any response is a fact. So is whose work it is, where GPT-Live names the request."""
    has_guessed = any(end.inferred for end in call.logged(turnlog.events.ResponseEnded))  # it may have had no content
    for reply in () if has_guessed else call.app.replies:
        is_fact = not reply.response_ids and reply.status in ("refused", "closed", "timed_out")
        code = reply.error.code if reply.error and reply.status == "refused" else ""
        demand(reply.inferred or code != "commit_unanswered", "reply.inferred", f"{reply} rests on a silence")
        is_fact &= code != "commit_unanswered" and not (code.endswith("commit_empty") and "xai" in call.world.providers)
        demand(not (is_fact and reply.inferred), "reply.inferred", f"{reply} was no guess")
    starts = {response.id: str(response.shown.payload) for response in call.truth.responses if response.shown}
    named = {id for id, frame in starts.items() if id and "'client_event_id': 'ask" in frame}
    for start in call.logged(turnlog.events.ResponseStarted) if not call.goes_on_without_us else ():
        demand(not (start.guessed and start.response_id in named), "reply.inferred", f"{start} was no guess")


def announced(call: Observed) -> None:
    """`replies()` has the reply to each input and to the caller's words, and none for a cough."""
    app, ev = call.app, turnlog.events
    if app.process or app.error:  # either ends that stream early
        return
    streamed = Counter(reply.status for reply in app.replies)
    for reply in (sent.reply for sent in app.inputs if sent.reply):
        whole = (each for each in app.replies if {*reply.response_ids} <= {*each.response_ids})
        alike = (reply.status, "answered") if reply.status == "silent" else (reply.status,)  # it may have joined late
        demand(any(each.status in alike for each in whole), "reply.announced", f"{reply} is not among {streamed}")
    said: set[str] = set()
    ignored: set[str] = set()
    blocked: set[str] = set()
    for event in (record.event for record in app.records):
        match event:
            case ev.TranscriptExtended() | ev.TranscriptRevised() | ev.TranscriptEnded():
                said.update([event.turn_id] if (event.text or "").strip() else [])
            case ev.ReplyGivenUp(causes, "silent", response_id=None):
                ignored |= said.intersection(causes) - blocked
            case ev.Blocked(subject_id):
                blocked.add(subject_id)  # the app has been told that
    is_shown = streamed["silent"] or any(reply.response_ids for reply in app.replies)
    demand(is_shown or not ignored, "reply.announced", f"{ignored} got no answer, and the app was not told")
    with_content = {entry.id for entry in call.state.history if isinstance(entry, AssistantEntry)}
    empty = Counter[str](reply.status for reply in app.replies if with_content.isdisjoint(reply.response_ids))
    inputs = sum(queued.respond for queued in call.logged(ev.InputQueued))
    for status, most in (("silent", inputs + len(said)), ("interrupted", inputs), ("closed", inputs)):
        demand(empty[status] <= most, "reply.announced", f"{empty[status]} empty replies are {status}, to nobody")


def announced_once(call: Observed) -> None:
    """Only what the app must wait to have heard is settled apart from the rest that its response answers."""
    answered = Counter(reply.response_ids[-1:] for reply in call.app.replies if reply.status == "answered")
    is_plain = not (call.app.steers or "gpt-live" in call.world.providers or any(r.inferred for r in call.app.replies))
    demand(not is_plain or max(answered.values(), default=1) == 1, "reply.announced", f"one of {answered} came twice")
