"""The session leaves a connection only for a cause, in good time, and where the caller will not notice."""

import itertools
import math
from collections.abc import Iterable

import turnlog
from turnlog.core.log.values import Update
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, ROUNDING_SECONDS, Observed, demand, given_up

ev = turnlog.events

_STALL_SECONDS = 7
_LAST_SECONDS = 2 + ROUNDING_SECONDS  # of a connection, in which no pause is waited for
_EXPIRY_DOUBT_SECONDS = 2  # it is announced in whole seconds, by a frame that takes up to one more
_HANDOFF_SECONDS = 15 - ROUNDING_SECONDS
_UNPLAYED_SECONDS = 2.1
_GREETINGS = {"session.created", "session.started", "setupComplete"}


def frames_between(call: Observed, since: float, until: float) -> list[object]:
    return [frame.payload for at, frame in call.world.reads if since - 1e-3 <= at <= until + 1e-3]


def silence_until(call: Observed, end: float) -> float:
    """Of the model. Frames that come as a socket closes, or after their response was given up, are too late."""
    given_up_at = given_up(call)
    sent = ((response.id, *each) for response in call.truth.responses for each in (*response.words, *response.audio))
    frames = (frame for id, frame, said in sent if said != "." and frame.read_at < given_up_at.get(id or "", end))
    return end - max((frame.read_at for frame in frames if frame.read_at < end - 0.11), default=0)


def _model_seemed_gone(call: Observed, opened_at: float, left_at: float) -> bool:
    """On this connection it let two prompts pass without a word, or began no response for a while after a timeout."""
    records = [record for record in call.app.records if opened_at <= record.at <= left_at]
    silences = [r.at for r in records if isinstance(r.event, ev.ReplyGivenUp) and r.event.status == "silent"]
    starts = ((r.at, r.event) for r in records if isinstance(r.event, ev.ResponseStarted))
    begun = {start.response_id: at for at, start in starts if not (start.backend or start.given)}
    audible = {record.event.response_id for record in records if isinstance(record.event, ev.AudioBegan)}
    spoke = [at for id, at in begun.items() if id in audible]

    def has_none(times: Iterable[float], start: float, end: float) -> bool:
        return start < end <= left_at and not any(start + 1e-3 < at < end - 1e-3 for at in times)

    timeouts = (record.at for record in call.timeouts if record.at >= opened_at)
    is_stuck = any(has_none(begun.values(), at, at + _STALL_SECONDS / 2 - 0.01) for at in timeouts)
    return is_stuck or any(has_none(spoke, *pair) for pair in itertools.pairwise(silences))


def causes(call: Observed) -> None:
    """Each costs the caller a silence, and the model all that was not words."""
    opened_at, changed = 0.0, False
    for record in call.app.records:
        match record.event:
            case ev.ConnectionOpened():
                opened_at = record.at
            case ev.Compacted() | ev.Blocked():
                changed = True
            case ev.CallVoided(error=error) if error and error.code == "too_many_tool_rounds":
                changed = True
            case ev.SessionConfigured() if record.seq:
                changed |= call.app.steers or not {*call.world.providers} <= {*ACKNOWLEDGING}
            case ev.ConnectionDropped(reason="rollover"):
                is_warned = "'goAway'" in str(frames_between(call, opened_at, record.at))
                is_brief = any("lifetime" in variant for variant in call.world.variants.values())
                is_due = is_warned or record.at - opened_at > (20 if is_brief else 400)
                is_due = is_due or _model_seemed_gone(call, opened_at, record.at)
                demand(changed or is_due, "call.moved", f"a good connection was left at {record.at:g}")
            case ev.ConnectionDropped(reason="read_failed", error=error) if error and error.code == "link_frozen":
                froze = any(at <= record.at for at in call.world.freezes)
                demand(froze, "call.moved", f"a link that worked was taken for frozen at {record.at:g}")
            case ev.ConnectionDropped(reason="read_failed", error=error) if error and "question" in error.message:
                is_stalled = silence_until(call, record.at) > _STALL_SECONDS - 0.01
                demand(is_stalled, "call.moved", f"a model that was speaking was taken for stalled at {record.at:g}")
                demand(not _awaited_a_verdict(call, record.at), "call.moved", f"{record}, though a check held it up")
                hosted = (made.id for made in call.made.values() if made.hosted)
                events = [earlier.event for earlier in call.app.records[: record.seq]]
                begun = {event.call_id for event in events if isinstance(event, ev.CallAssembled)}.intersection(hosted)
                running = begun - {event.call_id for event in events if isinstance(event, ev.ToolFinished)}
                demand(not running, "call.moved", f"the provider was left while it ran {running}")


def _awaited_a_verdict(call: Observed, at: float) -> bool:
    """On a message, which the provider cannot answer until it has it."""
    typed = {str({"role": "user", "content": sent.text}) for sent in call.app.inputs}
    checks = (job for job in call.app.checks if job.subject in typed)
    is_open = any(job.at + ROUNDING_SECONDS < at < job.ended_at - ROUNDING_SECONDS for job in checks)
    return bool(is_open and call.guardrail and call.guardrail.mode == "block" and not call.app.process)


def heeds_warnings(call: Observed) -> None:
    """A connection whose end was announced in good time is left before it."""
    drops = [record for record in call.app.records if isinstance(record.event, ev.ConnectionDropped | ev.SessionEnded)]
    for at, frame in call.world.reads if call.settings.get("reconnect", True) and not call.app.process else ():
        if isinstance(frame.payload, dict) and (warning := frame.payload.get("goAway")):
            left = float(warning["timeLeft"].removesuffix("s"))
            until = next(record.at for record in drops if record.at >= at - 1e-3)
            demand(left < 3 or until < at + left - 0.1, "call.moved", f"the warning at {at:g} was not heeded")


def at_pauses(call: Observed) -> None:
    """Until a handoff or a block calls for haste, or the connection's last seconds do."""
    opened_at = 0.0
    for record in call.app.records:
        match record.event:
            case ev.ConnectionOpened():
                opened_at = record.at
            case ev.Blocked() | ev.SessionConfigured() if record.seq:
                return
            case ev.ConnectionDropped(reason="rollover"):
                if not (_is_about_to_end(call, opened_at, record.at) or _model_seemed_gone(call, opened_at, record.at)):
                    _demand_a_pause(call, opened_at, record)


def handoffs(call: Observed) -> None:
    """One waits for the end of a response, which may have more words or calls behind the one that asked for it."""
    asked_at = opened_at = math.inf
    for record in call.app.records if not (call.timeouts or call.app.flagged) else ():
        match record.event:
            case ev.ConnectionOpened():
                opened_at = record.at
            case ev.InputQueued(content=Update()):
                asked_at = min(asked_at, record.at)
            case ev.ConnectionDropped(reason="rollover") if 0 <= record.at - asked_at < _HANDOFF_SECONDS:
                last = call.app.records[record.seq - 1].event
                cut = (
                    r for r in call.truth.responses if isinstance(last, ev.ResponseEnded) and r.id == last.response_id
                )
                is_cut = any(r.status == "lost" and call.provider_of(r) in ACKNOWLEDGING for r in cut)
                is_urgent = _is_about_to_end(call, opened_at, record.at) or _model_seemed_gone(
                    call, opened_at, record.at
                )
                demand(is_urgent or not is_cut, "call.moved", f"a handoff at {record.at:g} led to {last}")


def _is_about_to_end(call: Observed, opened_at: float, now: float) -> bool:
    frames = [(at, frame.payload) for at, frame in call.world.reads if isinstance(frame.payload, dict)]
    warnings = ((at, frame["goAway"]) for at, frame in frames if "goAway" in frame and opened_at < at + 1e-3)
    ends = [at + float(warning["timeLeft"].removesuffix("s")) for at, warning in warnings]
    greetings = (at for at, frame in frames if at < opened_at + 1e-3 and _GREETINGS & {frame.get("type"), *frame})
    began_at = max(greetings, default=0) - _EXPIRY_DOUBT_SECONDS
    ends += [began_at + variant["lifetime"] for variant in call.world.variants.values() if "lifetime" in variant]
    return any(now >= end - _LAST_SECONDS for end in ends)


def _demand_a_pause(call: Observed, opened_at: float, move: turnlog.Record) -> None:
    """It cuts off neither the model nor the caller, and leaves little to play, of which no cut could be told."""
    handed_to_app = {event.call_id for event in call.logged(ev.CallAssembled)}  # such work outlives its connection
    for response in call.truth.responses if not call.timeouts else ():
        is_current = response.shown and opened_at + ROUNDING_SECONDS < response.shown.read_at < move.at - 1e-3
        is_cut = is_current and response.status == "lost" and not call.is_live_speech(response)
        demand(not is_cut or response.id in handed_to_app, "call.moved", f"a move at {move.at:g} cut off {response}")
    events = [record.event for record in call.app.records]
    for event in itertools.takewhile(lambda event: not isinstance(event, ev.ConnectionOpened), events[move.seq :]):
        demand(not (isinstance(event, ev.SpeechResent) and event.turn_ids), "call.moved", f"{move} led to {event}")
    last = events[move.seq - 1]
    demand(not (isinstance(last, ev.ResponseEnded) and last.status == "lost"), "call.moved", f"{move} led to {last}")
    if call.listener_keeps_pace and not call.app.process:
        ends = [end for _, (_, end) in call.heard(given_before=move.at - ROUNDING_SECONDS)]
        demand(max(ends, default=0) < move.at + _UNPLAYED_SECONDS, "call.moved", f"{move} left audio until {ends}")
