"""The log has what the provider reported of the call, and names each error so that an app can tell it from others."""

import re
from typing import Any

import turnlog
from turnlog.simulation.invariants.evidence import Observed, Violation, demand
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.servers.truth import Close

ev = turnlog.events

# Not imported, or the check would follow a defect in the product's. A test holds the manual to this list.
OWN_CODES = (
    *("arguments_malformed", "arguments_too_large", "call_ambiguous", "call_cut_off", "call_unnamed", "calls_missing"),
    *("call_blocked", "guardrail_failed", "guardrail_missing", "too_many_tool_rounds"),
    *("audio_failed", "audio_malformed", "audio_not_in_log", "audio_stalled", "filler_too_late", "no_audio"),
    *("commit_ignored", "commit_unanswered", "input_audio_buffer_commit_empty", "unsupported"),
    *("backend_error", "backend_failed", "response_failed", "response_incomplete", "reply_timeout", "stalled"),
    *("connection_lost", "bad_certificate", "dial_failed", "key_unavailable", "link_frozen", "process_stopped"),
    *("frame_too_large", "malformed_frame", "no_room"),
)
_DROPS = ("closed", "read_failed", "dial_failed", "provider_error", "rollover", "suspended", "crash")
_INTRODUCES: dict[type[ev.Event], str] = {
    **dict.fromkeys((ev.InputQueued, ev.AsideAsked, ev.Compacted), "id"),
    **dict.fromkeys((ev.SpeechStarted, ev.SpeechJoined), "turn_id"),
    **dict.fromkeys((ev.ArgumentsStreamed, ev.CallAssembled, ev.CallRejected), "call_id"),
    ev.ResponseStarted: "response_id",
}
_REFERENCES = ("id", "turn_id", "response_id", "call_id", "cause", "continued_as")
_LISTS = ("causes", "answers", "guessed", "turn_ids", "commit_ids")
_SHORTENED = 200  # characters; the log has only the start of a code that is longer
_DERIVED_CODE = re.compile(r"(close|http)_\d+|[A-Z]\w+Error")


def _frames(call: Observed) -> list[dict[str, Any]]:
    """Those that a session was there to read."""
    end = call.app.records[-1].at
    return [frame.payload for at, frame in call.world.reads if isinstance(frame.payload, dict) and at < end]


def codes(call: Observed) -> None:
    logged = {error.code for record in call.app.records if (error := getattr(record.event, "error", None))}
    logged -= {record.event.guardrail for record in call.app.records if isinstance(record.event, ev.VerdictGiven)}
    if foreign := {code for code in logged if code not in OWN_CODES and not _DERIVED_CODE.fullmatch(code)}:
        sent = str([frame.payload for world in (call.world, *call.world.asides) for _, frame in world.reads])
        unknown = {code for code in foreign if f"'{code}'"[:_SHORTENED] not in sent}
        demand(not unknown, "log.code", f"{unknown} is neither the provider's nor turnlog's")


def reports(call: Observed) -> None:
    frames, events = _frames(call), [record.event for record in call.app.records]
    errors = {frame["error"].get("message") for frame in frames if "error" in frame and "item_id" not in frame}
    logged = {event.error.message for event in events if isinstance(event, ev.ProviderComplained)}
    if call.world.standbys and "send_failed" in call.truth.triggers:  # a standby can break before it is logged at all
        errors -= {frame["error"].get("message") for frame in frames if "session_limit" in str(frame.get("error"))}
    demand(errors <= logged, "log.report", f"the log lacks the errors {errors - logged}")
    limits = {(each["name"], each["limit"], each["remaining"]) for f in frames for each in f.get("rate_limits", ())}
    noted = {(e.name, e.limit, e.remaining) for r in events if isinstance(r, ev.RateLimitsReported) for e in r.limits}
    demand(limits <= noted, "log.report", f"the log lacks the rate limits {limits - noted}")
    skipped = len(call.logged(ev.FrameSkipped))
    is_right = skipped >= call.world.garbled or len(call.world.providers) > 1 or call.ended_in_outage
    demand(is_right, "log.report", f"{call.world.garbled} frames were garbled, and the log has {skipped}")
    may_hold = bool(call.guardrail and call.guardrail.hold_audio)
    demand(may_hold or not any(each.held for each in call.logged(ev.AudioBegan)), "log.report", "no audio was held")
    handles = sum(bool(frame.get("sessionResumptionUpdate", {}).get("newHandle")) for frame in frames)
    points = sum(isinstance(event, ev.ResumptionPointSaved) for event in events)
    demand(points >= handles, "log.report", f"{handles} handles came, and the log has {points}")


def connections(call: Observed) -> None:
    """A drop has the code that its socket closed with, and a connection that has the provider's own past says so."""
    events = [record.event for record in call.app.records]
    closes = {frame.payload.code for _, frame in call.world.reads if isinstance(frame.payload, Close)}
    logged = {event.close_code for event in events if isinstance(event, ev.ConnectionDropped)} - {None, 1006}
    demand(logged <= closes, "log.report", f"sockets closed with {closes}, not {logged}")
    for drop in (event for event in events if isinstance(event, ev.ConnectionDropped)):
        is_right = drop.reason in _DROPS and bool(drop.error) == (drop.reason not in ("rollover", "suspended"))
        if drop.error and drop.error.code.startswith("close_"):
            is_right &= (drop.reason == "read_failed") == (drop.close_code == 1006) and bool(drop.error.message)
        demand(is_right, "log.report", f"{drop} has the wrong reason")
    openings = [event for event in events if isinstance(event, ev.ConnectionOpened)]
    can_resume = call.settings.keys() & {"call_id", "profile"} or ev.ResumptionPointSaved() in events
    if len(openings) == len(call.truth.conversations):
        for number, (opened, facts) in enumerate(zip(openings, call.truth.conversations, strict=True)):
            is_right = not facts or opened.resumed == (facts[0].connection < number)
            resumed_nothing = opened.resumed and number and can_resume
            demand(is_right or resumed_nothing, "log.report", f"connection {number} is logged as {opened}")


def references(call: Observed) -> None:
    """Whatever a record names is in an earlier one, so a reader can look it up."""
    known: set[str | None] = {None}
    for record in call.app.records:
        event = record.event
        known.add(getattr(event, _INTRODUCES.get(type(event), ""), None))
        named = {getattr(event, name, None) for name in _REFERENCES}.union(*(getattr(event, n, ()) for n in _LISTS))
        if not named <= known:
            raise Violation("log.reference", f"{record} names {named - known}")


def refusals(call: Observed) -> None:
    """The app is not told that a provider lacks what it has, unless it has itself changed the profile."""
    for message in call.app.unsupported if "profile" not in call.settings else ():
        model, _, lacked = message.partition(" does not support ")
        provider = PROVIDERS.get(model.partition(":")[0].removeprefix("azure-"))
        demand(not (provider and any(each in lacked for each in provider.takes)), "api.unsupported", message)
