"""Each of the app's controls does what it says, as the provider and the listener see it."""

import re

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.invariants import endings, exemptions
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    HANG_UP_PATIENCE_SECONDS,
    ROUNDING_SECONDS,
    Observed,
    contents,
    demand,
    is_near,
    read,
    read_tick,
    received_words,
    words,
)
from turnlog.simulation.servers.truth import Item, Response
from turnlog.simulation.world.app import Input, Wait
from turnlog.simulation.world.steering import GIVEN_MS

ev = turnlog.events
_KEY_PAUSE_SECONDS = 2.49
_FILLER_SECONDS = 0.99


def _given_to(response: Response) -> str:
    """Its instructions, wherever the protocol has them."""
    notes = (item.text for item in response.saw if item.kind != "image")
    return " ".join([response.instructions, response.commentary, *notes])


def own_reply(call: Observed, input: Input, wait: Wait, reply: turnlog.Reply) -> None:
    """Called in the step in which the wait for a direction returned."""
    chunks = [(at, c) for at, c in zip(call.app.chunk_times, call.app.chunks, strict=True) if not c.clear]
    own = [(at, chunk) for at, chunk in chunks if chunk.response_id in reply.response_ids[-1:]]
    ms = sum(len(chunk.data) for _, chunk in own) / call.app.session.output_format.bytes_per_ms
    if input.breaks_off and reply.status == "failed":
        may_be_cleared = call.app.played or any(tick > input.tick for tick in (*call.cuts, *call.doubts))
        is_right = (ms == GIVEN_MS / 2 or may_be_cleared) and reply.text != input.direction and reply.error
        demand(is_right or call.app.process, "steer.given", f"{ms:g} ms was played for {reply}")
    elif input.given and reply.status == "answered":
        demand((reply.text, ms) == (input.direction, GIVEN_MS), "steer.given", f"{ms:g} ms was played for {reply}")
    elif input.given and reply.status == "lost":
        demand(call.app.process or call.app.suspended, "steer.given", f"{reply}, though its process goes on")
    elif input.given:
        stops = [*call.cuts, *call.doubts]
        stopped = any(tick > input.tick for tick in stops) or call.app.played or call.provider not in ACKNOWLEDGING
        demand(stopped or call.app.speech_was_blocked or call.app.ended, "steer.given", f"nothing stopped {reply}")
    elif reply.status == "answered" and not reply.inferred:
        directed = [r for r in call.truth.responses if input.direction in _given_to(r)]
        demand(directed, "steer.direction", f"no response had {input.direction}, and its reply is {reply}")
        others = {*words(reply.text)}.difference(*map(received_words, directed))
        demand(not others or reply.tool_calls, "steer.direction", f"{others} were not said for {input.direction}")
    if (input.given or input.guarded) and reply.status == "answered" and own and not call.app.played:
        heard_at = own[0][0] + ms / 1000
        demand(wait.ended_at > heard_at - ROUNDING_SECONDS, "steer.heard", f"{reply} was settled before it was heard")
    if input.guarded and reply.status == "interrupted" and not reply.tool_calls:
        by_app = [*call.app.interruptions, *(tick for tick, _ in call.app.flagged)]
        cut_by_app = any(tick > input.tick for tick in by_app) or call.app.played or call.app.speech_was_blocked
        stayed_silent = reply.inferred and not cut_by_app and exemptions.was_not_repeated(call, wait.at)
        demand(cut_by_app or stayed_silent or call.app.ended, "steer.heard", f"{reply} may not be interrupted")


def is_dropped_filler(call: Observed, input: Input, wait: Wait, reply: turnlog.Reply) -> bool:
    """It may be only if its tool ran on, and has ended or is what the model waits for."""
    if not (reply.error and reply.error.code == "filler_too_late"):
        return False
    run, at = input.during, wait.ended_at
    demand(run and at > wait.at + _FILLER_SECONDS, "steer.filler", f"{input.direction} was left out at {at:g}")
    assert run
    may_be_blocked = not {"gemini", "vertex", "compatible"}.isdisjoint(call.world.providers)
    has_ended = run.process < call.app.process or any(
        isinstance(r.event, ev.ToolFinished) and r.event.call_id == run.subject and is_near(r.at, at)
        for r in call.app.records
    )
    demand(has_ended or may_be_blocked, "steer.filler", f"{input.direction} could still be said")
    demand(input.is_awaited or not input.guarded, "steer.filler", f"{input.direction} had to be heard")
    told = (r for r in call.truth.responses if input.direction in _given_to(r) and r.words and not call.is_gone(r))
    demand(not any(told), "steer.filler", f"{input.direction} was said all the same")
    return True


def directions(call: Observed) -> None:
    """They are for one reply, leave the standing instructions in force, and are never the caller's words."""
    for response in call.truth.responses:
        demand(len({*re.findall(r"d\d+x", response.instructions)}) <= 1, "steer.direction", response.instructions)
        has_standing = not response.instructions or "Be brief" in response.instructions
        demand(has_standing or "instructions" not in call.settings, "steer.direction", f"only {response.instructions}")
    for entry in call.state.history:
        foreign = [word for word in words(getattr(entry, "text", "")) if word[0] in "dcgab"]
        demand(not (foreign and isinstance(entry, en.UserEntry)), "steer.direction", f"the caller never said {foreign}")


def notes(call: Observed) -> None:
    """Context and keys are in history under their own kinds, once each. So are the keys that a provider reported."""
    history = call.state.history
    context = [word for e in history if isinstance(e, en.ContextEntry) for word in words(e.text) if word[0] == "c"]
    told = {word for item in call.truth.items if read(item.shown) for word in contents(item) if word[0] == "c"}
    demand(told <= {*context} and len(context) == len({*context}), "steer.context", f"{told} is there as {context}")
    keys = [entry for entry in history if isinstance(entry, en.KeysEntry)]
    for sent in (sent for sent in call.app.inputs if sent.text and re.fullmatch(r"\*\d+#", sent.text)):
        count = [entry.text for entry in keys].count(sent.text or "")
        is_answered = sent.reply is not None and sent.reply.status == "answered" and not sent.reply.inferred
        demand(is_answered <= count <= 1, "steer.keys", f"{sent.text} is in history {count} times")
    own = {sent.id for sent in call.app.inputs}
    presses = [event for event in call.logged(ev.InputQueued) if event.id not in own and _is_keys(event)]
    is_right = all(event.respond != (call.provider == "xai") for event in presses)  # which tells its model itself
    demand(is_right, "steer.keys", f"the caller's keys got no reply, or two: {presses}")
    logged = "".join(getattr(event.content, "text", "") for event in presses)
    pressed = "".join(key for frame, key in call.truth.keys if frame.read)
    demand(logged == pressed or call.app.process, "steer.keys", f"{pressed} was pressed, and the log has {logged}")
    queued_at = [record.at for record in call.app.records if record.event in presses]
    for at in (frame.read_at for frame, key in call.truth.keys if frame.read and key == "#" and not call.app.process):
        demand(any(is_near(at, other) for other in queued_at), "steer.keys", f"# did not end a number at {at:g}")
    times, count = [frame.read_at for frame, _ in call.truth.keys if frame.read], 0
    for text in [getattr(event.content, "text", "") for event in presses[:-1]] * (len(call.world.providers) == 1):
        count += len(text)
        is_whole = text.endswith("#") or times[count] - times[count - 1] > _KEY_PAUSE_SECONDS
        demand(is_whole and "#" not in text[:-1], "steer.keys", f"{text} does not end where the caller's number did")


def _is_keys(event: ev.InputQueued) -> bool:
    return getattr(event.content, "role", "") == "keys"


def hang_up(call: Observed) -> None:
    """Called at rest. It has ended the call, and cut nothing off unless all had been silent for long."""
    app = call.app
    if app.hung_up_at is None:
        return
    demand(app.ended, "steer.hang_up", "the call goes on")
    last = app.records[-1]
    if isinstance(last.event, ev.SessionEnded) and last.event.reason == "closed" and not call.closed_by_app:
        asked = next((record.seq for record in app.records if isinstance(record.event, ev.HangUpRequested)), 0)
        at_end = [record.event for record in app.records[asked:] if record.at == last.at]
        cut_off = [wait for wait in app.waits if wait.to and wait.reply and wait.reply.status == "closed"]
        cut_off = [wait for wait in cut_off if wait.at < app.hung_up_at and wait.ended_at]
        earlier = max(
            (read_tick(frame) for at, frame in call.world.reads if at < last.at - ROUNDING_SECONDS), default=0
        )
        stops = (*call.cuts, *call.doubts, *map(read_tick, call.ignored_barge_ins))
        has_cause = any(tick > earlier for tick in stops) or app.flagged or app.process
        has_cause = has_cause or endings.reports_stopped(call, last.at)
        unheard = [event for event in at_end if isinstance(event, ev.PlaybackCut) and not has_cause]
        if call.provider == "gpt-live":  # it can begin to speak unasked while we wait for its last bill
            since = (record.event for record in app.records[asked:])
            unasked = {e.response_id for e in since if isinstance(e, ev.ResponseStarted) and not e.answers}
            unheard = [cut for cut in unheard if cut.response_id not in unasked or cut.heard_ms]
        waited = call.world.loop.time() - app.hung_up_at >= HANG_UP_PATIENCE_SECONDS
        demand(waited or not (cut_off or unheard), "steer.hang_up", f"it cut off {unheard or cut_off[:1]}")


def handoff(call: Observed) -> None:
    """Called at rest."""
    app = call.app
    retried: list[str | None] = []
    for response in call.truth.responses if not (call.push_to_talk and call.spoke) else ():
        ids, handed_on = [item.call_id for item in response.answers], app.handoffs.get(response.connection)
        ids, retried = ids + retried, [None] * (response.status == "failed" and None in ids + retried)
        is_for_more = None in ids or response.instructions or endings.speech_asked_for(call, response)
        demand(is_for_more or handed_on not in ids, "steer.handoff", f"the agent that was leaving answered {handed_on}")
    if app.handed_to and app.session.model == app.handed_to:
        wanted = app.handed_to.partition(":")[0].replace("azure-gpt-live", "gpt-live")
        demand(call.world.providers[-1] == wanted, "steer.handoff", f"the call is still on {call.provider}")
    if app.voice and not (len(call.models) > 1 and (app.handed_to or len({*call.world.providers}) > 1)):
        latest = next((frame for frame in reversed(call.world.written) if b'"voice' in frame), b"")
        demand(app.voice.encode() in latest, "steer.handoff", f"the provider does not have the voice {app.voice}")


def asides(call: Observed) -> None:
    said = {word for aside in call.world.asides for r in aside.truth.responses for word in contents(r)}
    has_backend = any("gpt-live" in aside.providers for aside in call.world.asides)  # whose text is not in the truth
    for reply in call.app.asides:
        is_own = reply.status != "answered" or (words(reply.text) and {*words(reply.text)} <= said)
        demand(is_own or has_backend, "steer.aside", f"{reply} is not what the model wrote")
    leaked = [word for item in call.truth.items for word in contents(item) if word[0] == "a"]
    entries = (entry for entry in call.state.history if not isinstance(entry, en.SummaryEntry))
    leaked += [word for entry in entries for word in words(getattr(entry, "text", "")) if word[0] in "ab"]
    demand(not leaked, "steer.aside", f"{leaked} joined the conversation")
    asked, ended = call.logged(ev.AsideAsked), call.logged(ev.AsideEnded)
    is_told = all(each.instructions for each in asked) and all(each.summary for each in call.logged(ev.Compacted))
    is_told &= all(each.error for each in ended if each.status == "failed")
    is_told &= sum(reply.status != "closed" for reply in call.app.asides) <= len(ended) + (len(asked) > len(ended))
    demand(is_told, "steer.aside", f"the log lacks something of {asked} or {ended}")
    all_ended = len(asked) == len(ended)  # a bill may follow the call's end
    for aside in call.world.asides if call.app.ended and all_ended and not call.app.process else ():
        bills = [bill for response in aside.truth.responses for bill in response.bills if bill.frame.read]
        counted = [used.input_tokens for id, used in call.state.usage.by_response.items() if id.startswith("aside")]
        tokens = sum(bill.input_tokens for bill in bills)
        demand(not tokens or tokens in counted, "steer.aside", f"{tokens} tokens of an aside were not counted")


def summary(call: Observed) -> None:
    """Called at rest. The provider has the latest summary, nothing that it covers, and no result without its call."""
    history = call.state.history
    if not (latest := next((e for e in reversed(history) if isinstance(e, en.SummaryEntry)), None)):
        return
    marks = [r.event for r in call.app.records if isinstance(r.event, ev.Compacted | ev.ConnectionDropped)]
    if call.provider in call.world.unavailable and isinstance(marks[-1], ev.Compacted):
        return  # the provider has refused every connection since, so the call stays on the one that works
    conversation = call.truth.conversations[-1]
    has = {word for fact in conversation for word in contents(fact)}
    trimmed = {id for r in call.app.records if isinstance(r.event, ev.SeedTrimmed) for id in r.event.ids}
    demand({*words(latest.text)} <= has or latest.id in trimmed, "steer.summary", f"the provider lacks {latest.text}")
    texts = [getattr(entry, "text", "") for entry in history[: latest.covers] if not isinstance(entry, en.SummaryEntry)]
    later = {word for entry in history[latest.covers :] for word in words(getattr(entry, "text", ""))}
    kept = has.intersection(words(" ".join(texts))) - later
    demand(not kept, "steer.summary", f"the provider still has {kept}")
    called = {made.call_id for entry in history[: latest.covers] for made in getattr(entry, "tool_calls", ())}
    results = {entry.call_id for entry in history[: latest.covers] if isinstance(entry, en.ToolResultEntry)}
    demand(called == results, "steer.summary", f"the summary parts {called ^ results} from its result")


def idles(call: Observed) -> None:
    speech = [item.shown for item in call.truth.items if isinstance(item, Item) and item.kind == "speech"]
    signs = [frame.read_at for frame in speech if frame and frame.read]
    said = [(r, frame.read_at) for r in call.truth.responses for frame, text in r.words if text.strip(". ")]
    for start, end in call.app.idles:
        speakers = [r for r, at in said if start + 1e-3 < at < end - 1e-3]
        is_quiet = not any(start + 1e-3 < at < end - 1e-3 for at in signs)
        is_quiet &= all(exemptions.runs_on_from_interrupted_speech(call, r) for r in speakers)  # so it is not played
        demand(is_quiet, "steer.idle", f"somebody spoke between {start} and {end}")


def captions(call: Observed) -> None:
    """The assistant's last caption is what was heard, and comes no sooner than that was."""
    app, history = call.app, call.state.history
    heard = {entry.id: entry.text for entry in history if isinstance(entry, en.AssistantEntry)}
    cuts = {e.response_id: e.heard_text for e in reversed(history) if isinstance(e, en.CutEntry)}
    last = {caption.id: (at, caption) for at, caption in app.captions if caption.speaker == "assistant"}
    for id, (at, caption) in last.items() if not (app.process or app.flagged or app.interruptions) else ():
        demand(caption.final, "steer.caption", f"{caption} never became final")
        demand(caption.text in (heard.get(id, "").strip(), cuts.get(id, "?").strip()), "steer.caption", f"{caption}")
        own = [(when, c) for when, c in zip(app.chunk_times, app.chunks, strict=True) if c.response_id == id]
        if own and id not in cuts and not app.played and not any(chunk.clear for _, chunk in own):
            demand(
                at > own[0][0] + own[-1][1].end_ms / 1000 - ROUNDING_SECONDS, "steer.caption", f"{caption} came early"
            )
