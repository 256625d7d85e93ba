"""The session gives a reply up or ends the call only for a cause, and keeps to its limits."""

import re
from collections import Counter

import turnlog
from turnlog.core.log.values import Clear, Commit
from turnlog.simulation.invariants import exemptions
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    ROUNDING_SECONDS,
    Observed,
    demand,
    last_frame,
    read,
    read_tick,
    words,
)
from turnlog.simulation.invariants.moves import frames_between, silence_until
from turnlog.simulation.servers.truth import Close, Frame

ev = turnlog.events

_LONGEST_TURN_SECONDS = 120
_LONGEST_PRESS_SECONDS = 30
_LAST_FRAMES = 8
_REFUSAL = re.compile(r"'error': \{|'reason': 'content'")
_FOR_GOOD = re.compile("insufficient_quota|exceeded your current quota|'reason': 'content'")
_TURN_MARK = re.compile(r"input_audio_buffer\.(speech_|committed|cleared)")
_NO_NEWS = ("connection.", "provider.", "usage.", "recorded.", "reply.request")


def ending(call: Observed) -> None:
    last, world = call.app.records[-1].event, call.world
    if isinstance(last, ev.SessionEnded) and last.reason == "hangup":
        told = "call_id" in call.settings or "'session.closed'" in str(frames_between(call, 0, world.loop.time()))
        demand(told, "call.ended", "nobody hung up")
    elif isinstance(call.app.error, turnlog.ProviderError):
        ends = [frame.payload for _, frame in world.reads[-_LAST_FRAMES:]]
        refused = any(end.code != 1006 if isinstance(end, Close) else _REFUSAL.search(str(end)) for end in ends)
        demand(refused or world.refused_dials, "call.ended", f"nothing was refused, and it ended in {call.app.error}")
        demand(_is_final(call), "call.ended", f"another connection might have got past {call.app.error}")


def _is_final(call: Observed) -> bool:
    """An attached call has no other session, and Gemini's close may be about settings that have had no reply."""
    world = call.world
    replied = (frame for r in call.truth.responses for frame in (last_frame(call, r), *(each for each, _ in r.words)))
    is_untried = len(call.logged(ev.SessionConfigured)) > 1 or not any(map(read, replied))
    if world.refused_dials or world.unavailable or "call_id" in call.settings:
        return True
    ends = [frame.payload for _, frame in world.reads if _may_end(frame)]
    return bool(_FOR_GOOD.search(str(ends))) or (is_untried and call.provider == "gemini")


def _may_end(frame: Frame) -> bool:
    return isinstance(frame.payload, Close) or frame.payload.get("type") in ("error", "session.closed")


def heeds_endings(call: Observed) -> None:
    """A caller who has hung up is gone, and a provider that has refused the call for good is not dialled again."""
    app, world = call.app, call.world
    for at, frame in world.reads:
        said = frame.payload
        if not _may_end(frame):
            continue
        connection = sum(tick < read_tick(frame) for tick in world.losses)
        if _FOR_GOOD.search(str(said)) and not (app.process or app.steers):
            name = world.providers[connection : connection + 1]
            used = sum(isinstance(record.event, ev.ConnectionOpened) for record in app.records)  # not a standby
            left_standby = bool(world.standbys) and name != world.providers[-1:]  # it was dialled before the refusal
            is_redialled = name and name[0] in world.providers[connection + 1 + left_standby : used]
            demand(not is_redialled, "call.ended", f"{name} was dialled again after {said}")
        has_hung_up = call.settings.get("call_id") and (said == Close(1000) or "'remote_hangup'" in str(said))
        if has_hung_up and not (app.process or app.error or call.closed_by_app or app.hung_up_at is not None):
            last = app.records[-1]
            is_over = last.event == ev.SessionEnded("hangup") or at >= call.left_at
            demand(is_over, "call.ended", f"the caller hung up at {at:g}, and the log ends in {last}")


def limits(call: Observed) -> None:
    """Called at rest."""
    most: turnlog.Limits = call.settings.get("limits") or turnlog.Limits()
    bills = [bill for response in call.truth.responses for bill in response.bills if bill.frame.read]
    tokens = sum(bill.input_tokens + bill.output_tokens for bill in bills)
    demand(call.app.ended or tokens <= (most.tokens or tokens), "call.limit", f"it goes on after {tokens} tokens")
    generated = 0
    for event in (record.event for record in call.app.records if most.responses):
        generated += isinstance(event, ev.ResponseStarted) and not event.given
        is_asked = isinstance(event, ev.ReplyRequested) and {*call.world.providers} <= {"openai", "azure"}
        demand(not is_asked or generated < (most.responses or 0), "call.limit", "one response too many was asked for")


def asked_first(call: Observed) -> None:
    """A new connection owes nothing until it is prompted, so its silence settles no reply before that."""
    opened_at = None
    for record in call.app.records if "call_id" not in call.settings else ():
        match record.event:
            case ev.ConnectionOpened():
                opened_at = record.at
            case ev.SpeechStarted() | ev.ResponseStarted():
                opened_at = None
            case ev.ReplyGivenUp(status="silent", error=None) if opened_at is not None:
                was_asked = any(opened_at - ROUNDING_SECONDS < at < record.at for at in call.world.prompts)
                demand(was_asked, "reply.lost", f"{record}, though this connection was never asked")


def timeouts(call: Observed) -> None:
    seconds = call.settings["reply_timeout"]
    for record in call.timeouts:
        demand(silence_until(call, record.at) > seconds - 0.01, "wait.timeout", f"{record}, though the model spoke")
        ran = any(job.at < record.at - 0.01 and job.ended_at > record.at - seconds + 0.01 for job in call.app.runs)
        demand(not ran or call.app.process, "wait.timeout", f"{record}, though a tool ran")


def no_wait_outlasts_the_timeout(call: Observed) -> None:
    app, seconds, now = call.app, call.settings["reply_timeout"], call.world.loop.time()
    if not (seconds and any(wait.to and not wait.done and now - wait.at > seconds for wait in app.waits)):
        return
    has_own_bound = call.tool.approval or "options" in call.settings or any(s.given or s.guarded for s in app.inputs)
    if has_own_bound or _is_on_the_line(call) or not all(job.outcome.done() for job in (*app.runs, *app.checks)):
        return
    news = [r.at for r in app.records if r.event.type == "connection.opened" or not r.event.type.startswith(_NO_NEWS)]
    drops = ((r.at, r.event.error) for r in app.records if isinstance(r.event, ev.ConnectionDropped))
    news += [at for at, error in drops if error and "question waited" in error.message]  # a stall starts it afresh
    quiet = min(now - max(*news, *call.sounds), silence_until(call, now + 1) - 1) - app.audio_seconds
    demand(quiet < seconds + 0.6, "wait.timeout", f"a wait is open after {quiet:g} s without progress")


def _is_on_the_line(call: Observed) -> bool:
    """The caller of an attached call has been speaking, for less than the longest turn."""
    since = max(call.world.losses, default=0)
    frames = ((at, str(frame.payload)) for at, frame in call.world.reads if not read(frame, since))
    at, last = next(((at, text) for at, text in reversed([*frames]) if _TURN_MARK.search(text)), (0, ""))
    is_long = call.world.loop.time() > max(at, *(record.at for record in call.app.records)) + _LONGEST_TURN_SECONDS
    return "call_id" in call.settings and "speech_started" in last and not is_long


def still_answers(call: Observed, word: str, chunks_before: int) -> None:
    if call.app.ended:
        return
    demand(any(word in item.text for item in call.truth.items), "call.deaf", f"{word} never reached the model")
    shown_it = (response for response in call.truth.responses if any(word in item.text for item in response.saw))
    is_answered = any(response.words for response in shown_it) or exemptions.awaits_an_unseen_call(call)
    demand(is_answered, "call.deaf", f"{word} got no answer")
    has_listener = call.settings.get("output") != "text" and "call_id" not in call.settings
    was_heard = any(chunk.data for chunk in call.app.chunks[chunks_before:])
    demand(was_heard or not has_listener, "call.deaf", f"the answer to {word} was not played")


def blocked_stays_unanswered(call: Observed) -> None:
    """Only where a result does not prompt the model by itself."""
    blocked: set[str] = set()
    made_in: dict[str, str] = {}
    for record in call.app.records if {*call.world.providers} <= {*ACKNOWLEDGING} else ():
        match record.event:
            case ev.Blocked(subject_id=id) if id not in made_in:  # the model answers that a result was withheld
                blocked.add(id)
            case ev.CallAssembled(response_id, id) | ev.CallRepeated(response_id, id):
                made_in[id] = response_id
            case ev.ReplyRequested(causes):
                subjects = {made_in.get(cause, cause) for cause in causes}
                demand(blocked.isdisjoint(subjects), "reply.blocked", f"{record} is for what was blocked")


def checked_first(call: Observed) -> None:
    """With a guardrail that blocks, no message or result reaches the provider without its verdict."""
    if not (guardrail := call.guardrail) or guardrail.mode != "block":
        return
    outcomes = (job.outcome for job in call.app.runs if job.outcome.done() and not job.outcome.cancelled())
    guarded = {word for outcome in outcomes for word in words(str(outcome.exception() or outcome.result()))}
    guarded = guarded if "tool_result" in guardrail.on else set()
    guarded.update(word for sent in call.app.inputs if "input" in guardrail.on for word in words(sent.text or ""))
    for item in (item for item in call.truth.items if item.kind != "image"):
        for word in guarded.intersection(words(item.text)):
            checks = (job for job in call.app.checks if word in job.subject and job.outcome.done())
            demand(any(job.tick < item.sent_tick for job in checks), "wire.unchecked", f"{word} had no verdict")


def verdicts(call: Observed) -> None:
    """The log has each check's own verdict, and tells an objection from a check that failed or ran out of time."""
    outcomes = (job.outcome for job in call.app.checks if job.outcome.done())
    given = Counter(
        None if each.cancelled() or each.exception() else (each.result().flagged, each.result().reason)
        for each in outcomes
    )
    own = (each for each in call.logged(ev.VerdictGiven) if each.guardrail == "check")  # a script may add others
    logged = Counter(None if each.error else (each.flagged, each.reason) for each in own)
    demand(logged <= given or not call.guardrail, "log.report", f"the checks gave {given}, and the log has {logged}")


def takes_turns(call: Observed) -> None:
    """No reply is asked for while the caller is speaking, nor of Gemini while it could be taken for another's."""
    speaking: set[str] = set()
    asked_at = None
    marks_speech = {*call.world.providers} <= {"openai", "azure"} and not (call.push_to_talk or call.app.steers)
    only_types = call.world.providers == ["gemini"] and not (call.spoke or call.app.steers or call.made)
    for record in call.app.records:
        match record.event:
            case ev.SpeechStarted(turn_id):
                speaking.add(turn_id)
            case ev.SpeechStopped(turn_id) | ev.SpeechAbandoned(turn_id):
                speaking.discard(turn_id)
            case ev.ConnectionDropped():
                speaking.clear()
            case ev.ResponseStarted() | ev.ResponseEnded() | ev.ReplyGivenUp() | ev.RequestLapsed():
                asked_at = None
            case ev.ReplyRequested():
                is_loud = (
                    marks_speech and speaking and any(ROUNDING_SECONDS < record.at - at < 0.9 for at in call.sounds)
                )
                demand(not is_loud, "wire.turn", f"{record} would talk over the caller")
                is_hasty = only_types and asked_at is not None and record.at < asked_at + 1
                demand(not is_hasty, "wire.turn", f"{record} did not wait for the prompt before it")
                asked_at = record.at


def says_goodbye(call: Observed) -> None:
    """Only then does GPT-Live send its last bill."""
    world, last = call.world, call.app.records[-1].event
    is_plain = world.providers == ["gpt-live"] and not (call.logged(ev.ConnectionDropped) or world.congestions)
    is_plain &= "send_failed" not in call.truth.triggers
    if is_plain and last == ev.SessionEnded("closed") and "call_id" not in call.settings:
        demand(b'{"type":"session.close"}' in world.written, "usage.total", "the last bill was never asked for")


def waits_for_release(call: Observed) -> None:
    """With push-to-talk no tool's answer is asked for while the caller speaks into a press."""
    for length, pressed_at in call.presses if call.push_to_talk and not (call.app.steers or call.app.process) else ():
        for record in call.app.records[length:]:
            event, left = record.event, pressed_at + _LONGEST_PRESS_SECONDS - record.at
            if left < ROUNDING_SECONDS or isinstance(getattr(event, "content", None), Commit | Clear):
                break
            if isinstance(event, ev.ReplyRequested) and {*call.world.providers} <= {*ACKNOWLEDGING}:
                is_loud = any(pressed_at < at and ROUNDING_SECONDS < record.at - at < 1.9 for at in call.sounds)
                is_for_tools = call.made.keys() >= {*event.causes}
                demand(not (is_loud and is_for_tools), "wire.turn", f"{record} would talk over the press")
