"""The timeline, which traces and the viewer show, has each thing where the frames and the app's calls were."""

import math
from itertools import pairwise

import turnlog
from turnlog.projections import spans as sp
from turnlog.projections.timeline import Timeline
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    ROUNDING_SECONDS,
    SPEECH_START_SECONDS,
    Observed,
    Violation,
    demand,
    given_up,
    is_near,
    read,
)
from turnlog.simulation.servers.truth import Frame, Response

LATE_END_SECONDS = 5


def check(call: Observed, records: list[turnlog.Record]) -> None:
    timeline = Timeline()
    for record in records:
        timeline.add(record)
    spans = timeline.finish()
    for span in spans:
        demand(span.end >= span.start and 0 <= span.seq < len(records), "report.span", f"{span} is upside down")
    _connections(call, spans, records[-1].at)
    _calls(call, sp.only(sp.Call, spans))
    _inputs(call, sp.only(sp.Input, spans))
    _speech(call, sp.only(sp.Speech, spans))
    shown, abandoned = {span.id: span for span in sp.only(sp.Response, spans)}, given_up(call)
    guessed = {cause for span in shown.values() for cause in span.started.guessed}
    for response in call.truth.responses:
        if response.id in shown and read(response.ended) and not (response.id in abandoned or call.is_split(response)):
            _response(call, response, shown[response.id], guessed)


def _response(call: Observed, response: Response, span: sp.Response, guessed: set[str]) -> None:
    """A response that is guessed to answer a cause is also taken to be the one that was asked for."""

    def holds(what: str, condition: object) -> None:
        if not condition:
            raise Violation("report.span", f"its {what} is wrong in {span}")

    assert response.shown and response.ended
    said = [frame.read_at for frame, _ in response.words if frame.read]
    made = [each.completed.read_at for each in response.calls if each.completed and each.completed.read]
    holds("start", is_near(span.start, response.shown.read_at))
    holds("end", span.end < _known_to_be_over(call, response, response.ended) + ROUNDING_SECONDS)
    holds("list of calls", len(span.calls) >= len(made))
    if said or made:
        first = span.first_chunk_at
        holds("first output", first is not None and span.start <= first < min(said + made) + ROUNDING_SECONDS)
    if call.provider_of(response) not in ACKNOWLEDGING:
        return
    if said:
        text = span.text
        holds("text", text and is_near(text.start, said[0]) and text.end > said[-1] - ROUNDING_SECONDS)
        holds("output", span.output_at is not None and span.output_at < said[0] + ROUNDING_SECONDS)
    if response.requested and span.started.answers and guessed.isdisjoint(span.started.answers):
        holds("request", any(is_near(span.asked_at, at) for at in call.world.prompts))


def _known_to_be_over(call: Observed, response: Response, ended: Frame) -> float:
    """Where its last sign leaves a doubt, only what follows shows that it is."""
    if not call.may_not_have_cut(ended):
        return ended.read_at + SPEECH_START_SECONDS * (call.provider_of(response) == "xai" and not response.words)
    later = [other.shown for other in call.truth.responses[call.truth.responses.index(response) + 1 :]]
    return min((shown.read_at for shown in later if shown and shown.read), default=math.inf) + LATE_END_SECONDS


def _speech(call: Observed, spans: list[sp.Speech]) -> None:
    """Where voice detection marks each turn, its span runs from the one mark to the other. A commit ends one."""
    commits = ((r.at, r.event.turn_id) for r in call.app.records if isinstance(r.event, turnlog.events.InputJoined))
    for at, turn_id in commits if not call.app.process else ():
        is_late = any(span.id == turn_id and span.end > at + ROUNDING_SECONDS for span in spans)
        demand(not is_late, "report.span", f"{turn_id} was committed at {at:g}, and goes on in {spans}")
    if call.push_to_talk or not {*call.world.providers} <= {"openai", "azure"}:
        return
    frames = [(at, frame.payload) for at, frame in call.world.reads if isinstance(frame.payload, dict)]
    starts = {frame["item_id"]: at for at, frame in frames if frame["type"].endswith(".speech_started")}
    for at, frame in frames:
        if frame["type"].endswith(".speech_stopped") and (start := starts.get(frame["item_id"])) is not None:
            own = (span for span in spans if is_near(span.start, start) and is_near(span.end, at))
            is_shown = any(span.over and span.stopped_at == span.end for span in own)
            demand(is_shown, "report.span", f"the caller spoke from {start:g} to {at:g}, not in {spans}")


def _calls(call: Observed, spans: list[sp.Call]) -> None:
    made, runs = call.made, [job.subject for job in call.app.runs]
    for span in spans:
        steps, status = [step.id for step in span.steps], span.result.status if span.result else None
        is_whole = all(is_near(a.end, b.start) or a.status == "crash" for a, b in pairwise(span.steps))
        is_whole &= bool(steps) and span.steps[-1].end >= span.end and span.status == span.steps[-1].status == status
        demand(is_whole, "report.span", f"the steps of {span} do not lead to its result")
        if (own := made.get(span.id)) and read(own.completed) and not own.hosted and span.status != "not_run":
            is_right = (span.name, span.arguments) == (own.name, own.arguments)
            demand(is_right and steps.count("run") >= runs.count(span.id), "report.span", f"{span} is not {own}")
            demand("approval" in steps or span.id not in call.app.approved, "report.span", f"{span} had an approval")


def _inputs(call: Observed, spans: list[sp.Input]) -> None:
    shown = {span.id: span for span in spans}
    for sent in call.app.inputs:
        span = shown.get(sent.id)
        is_right = span and span.respond == sent.respond and (not sent.wait or is_near(span.start, sent.wait.at))
        demand(is_right, "report.span", f"{sent} is shown as {span}")


def _connections(call: Observed, spans: list[sp.Span], end: float) -> None:
    """They follow each other from the call's start to its end, and an outage is all of the time between two."""
    states = [span for span in sp.only(sp.Connection, spans) if span.status != "failed"]
    edges = [0, *(edge for span in states for edge in (span.start, span.end)), end]
    demand(all(map(is_near, edges[::2], edges[1::2])), "report.span", f"{states} leave a gap")
    working = [span for span in states[1:] if span.works]  # an attached call may speak during the handshake
    is_right = all(bool(span.status) != span.works for span in states[1:]) and len(working) <= len(call.world.providers)
    demand(is_right, "report.span", f"{states} for {call.world.providers}")
    gaps = [(one.end, other.start) for one, other in pairwise(working)]
    outages = [(span.start, span.end) for span in sp.only(sp.Outage, spans) if span.status != "open"]
    demand(outages == gaps, "report.span", f"the outages were {gaps}, not {outages}")
    has_failed = len(states) < len(sp.only(sp.Connection, spans))
    demand(has_failed == bool(call.app.error), "report.span", f"the call ended in {call.app.error}")
