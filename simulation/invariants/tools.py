"""A tool runs once, only when it may, and history says truly what came of it."""

from collections import Counter

import turnlog
from turnlog.projections.entries import ToolResultEntry
from turnlog.simulation.invariants.evidence import ROUNDING_SECONDS, Observed, demand, given_up, read, stalls
from turnlog.simulation.world.app import Job

ev = turnlog.events
_ROUNDS = 25  # no fewer calls can be too many


def runs(call: Observed) -> None:
    made = call.made
    # An idempotent tool may run again, but only in a later process.
    counts = Counter((job.subject, job.process if call.tool.idempotent else 0) for job in call.app.runs)
    for job in call.app.runs:
        id = job.subject
        demand(counts[id, job.process if call.tool.idempotent else 0] == 1, "tool.once", f"{id} ran twice")
        if "delegate" in call.settings:
            demand(any(r.id == id and read(r.shown) for r in call.truth.responses), "tool.once", f"{id} is no task")
        else:
            demand(id in made and read(made[id].completed, job.tick), "tool.once", f"{id} ran though it was not whole")
            demand(made[id].arguments == {"key": job.key}, "tool.once", f"{id} ran with another call's arguments")
            demand(not read(made[id].voided, job.tick), "tool.once", f"{id} started after it was cancelled")
        approved = not call.tool.approval or call.app.approved.get(id, job.tick) < job.tick
        demand(approved, "tool.approval", f"{id} ran before it was approved")
        vetoes = [at for at, what in call.app.flagged if what == id or f"'id': '{id}'" in what]
        demand(all(at > job.tick for at in vetoes), "tool.once", f"{id} ran though it was blocked")
        if call.guardrail and call.guardrail.mode == "block" and "response" in call.guardrail.on:
            judged = any(f"'id': '{id}'" in check.subject and check.outcome.done() for check in call.app.checks)
            demand(judged, "tool.once", f"{id} ran before its verdict")


def hosted_runs(call: Observed) -> None:
    """Only the app approves the provider's own tool. History does not say that it never ran, if it may have."""
    by_scripts = {decision.call_id: 0 for decision in call.logged(ev.ApprovalDecided) if decision.approved}
    approved = by_scripts | call.app.approved  # a script may call the session itself
    for id, tick in ((id, each.approved_tick) for id, each in call.made.items() if each.approved_tick):
        demand(approved.get(id, tick) < tick, "tool.approval", f"{id} was approved, and not by the app")
    for entry in (entry for entry in call.state.history if isinstance(entry, ToolResultEntry)):
        if (made := call.made.get(entry.call_id)) and made.hosted and entry.status == "not_run":
            demand(call.tool.approval and made.id not in call.app.approved, "tool.once", f"{made.id} may have run")


def outcomes(call: Observed) -> None:
    """The model acts on these: it repeats what is `not_run`, and tells the caller of what is `ok`."""
    latest, calls = {job.subject: job for job in call.app.runs}, call.made
    for at, end in ((r.at, r.event) for r in call.app.records if isinstance(r.event, ev.ToolFinished)):
        made, job = calls.get(end.call_id), latest.get(end.call_id)
        is_ours = made and made.name.startswith("lookup") and call.settings["tools"][:1] == [call.tool]
        if job or (made and is_ours and not made.hosted):  # a script may bring tools of its own
            allowed = _statuses_of(call, job, at) if job else _reasons_not_to_run(call, end.call_id, at)
            demand(end.status in allowed, "tool.status", f"{end} should be one of {allowed}")
        demand(end.status == "ok" or end.output.get("error"), "tool.status", f"{end} does not tell the model why")
        if job and end.status == "ok" and isinstance(job.outcome.result(), str):
            demand(end.output == job.outcome.result(), "tool.status", f"{end} is not what the tool returned")


def _statuses_of(call: Observed, job: Job, logged_at: float) -> set[str]:
    allowed = {"unknown"} if job.process < call.app.process else set[str]()
    if job.outcome.done() and not job.outcome.cancelled():
        is_text = not job.outcome.exception() and isinstance(job.outcome.result(), str)
        allowed |= {"error"} if job.outcome.exception() else {"ok"} if is_text else {"ok", "error"}
        if (
            job.ended_at < logged_at - ROUNDING_SECONDS or not call.app.steers
        ):  # or it was waiting for the session, and ended with that
            return allowed
    if logged_at - job.at > call.tool.timeout - ROUNDING_SECONDS:
        allowed.add("timed_out")
    made = call.made.get(job.subject)
    if logged_at >= call.app.records[-1].at or (made and read(made.voided)):
        allowed.add("cancelled")
    return allowed


def _reasons_not_to_run(call: Observed, id: str, logged_at: float) -> set[str]:
    made, app, stalled = call.made[id], call.app, any(stalls(call))
    was_whole = read(made.completed) and id not in (each.call_id for each in call.logged(ev.CallRejected) if stalled)
    offers = (each.setup.tools for each in call.logged(ev.SessionConfigured))
    is_offered = all(made.name in (tool.name for tool in tools) for tools in offers)
    abandoned = given_up(call)
    reasons = {
        "not_run": not was_whole or logged_at >= app.records[-1].at or len(call.made) > _ROUNDS,
        "rejected": call.tool.approval and id not in app.approved,
        "blocked": call.guardrail and app.flagged,
        "cancelled": read(made.voided) or any(r.id in abandoned for r in call.truth.responses if made in r.calls),
        "error": not is_offered or not str(made.arguments).startswith("{'key': '"),
    }
    return {status for status, holds in reasons.items() if holds}


def delegations(call: Observed) -> None:
    """Each reaches the app, unless the call moves or ends while the caller's last word is awaited."""
    ends = [r.at for r in call.app.records if isinstance(r.event, ev.ConnectionDropped | ev.SessionEnded)]
    handed = {each.call_id for each in call.logged(ev.CallAssembled)}
    for work in call.truth.responses if "delegate" in call.settings else ():
        if work.id and work.shown and work.shown.read and work.id not in handed:
            was_cut = any(-ROUNDING_SECONDS < at - work.shown.read_at < 0.5 for at in ends)
            was_cut |= call.left_at - work.shown.read_at < 0.5
            demand(was_cut or call.app.process, "tool.status", f"{work.id} never reached the app")
