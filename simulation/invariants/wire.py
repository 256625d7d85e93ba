"""What the app sent arrives once and in order, nothing is sent that was known to be wrong, and tools run once."""

from collections import Counter
from typing import TYPE_CHECKING

import turnlog
from turnlog.simulation.app import Input
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, demand, excuse, read, words
from turnlog.simulation.servers.truth import Item

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

ev = turnlog.events


def _typed(call: "Call") -> list[Input]:
    return [input for input in call.app.inputs if input.text and words(input.text)]


def undelivered(call: "Call") -> list[Input]:
    arrived = {
        word for item in (*call.truth.items, *call.truth.refused) if item.kind != "image" for word in words(item.text)
    }
    explained = set()
    for record in call.app.records:
        match record.event:
            case ev.InputDiscarded(id=id) | ev.InputRejected(id=id) | ev.InputJoined(id=id, confirmed=False):
                explained.add(id)
            case ev.Blocked(subject_id=id):
                explained.add(id)
    return [input for input in _typed(call) if input.id not in explained and words(input.text or "")[0] not in arrived]


def delivery(call: "Call") -> None:
    rank = {words(input.text or "")[0]: number for number, input in enumerate(_typed(call))}
    for conversation in call.truth.conversations:
        texts = [fact for fact in conversation if isinstance(fact, Item) and fact.kind == "text"]
        arrived = [word for item in texts for word in words(item.text) if word in rank]
        demand(len(arrived) == len({*arrived}), "wire.duplicate", f"the provider got {arrived}")
        demand(arrived == sorted(arrived, key=rank.__getitem__), "wire.order", f"the provider got {arrived}")
    for input in undelivered(call):
        unknowable = call.judge.ended_in_outage and not {*call.world.providers} <= {*ACKNOWLEDGING}
        demand(unknowable and excuse(call, "unacknowledged_send"), "wire.lost", f"{input.text} never arrived")


def refusals(call: "Call", start: int) -> None:
    for refusal in call.truth.refusals[start:]:
        crossed = refusal.warning is not None and not read(refusal.warning, refusal.sent_tick)
        exemption = "crossed_on_the_wire" if crossed else None if refusal.knowable else "no_warning"
        demand(exemption and excuse(call, exemption), "wire.refused", refusal.reason)


def tool_runs(call: "Call") -> None:
    made = {made.id: made for response in call.truth.responses for made in response.calls}
    # An idempotent tool may run again, but only in a later process.
    counts = Counter((job.subject, job.process if call.tool.idempotent else 0) for job in call.app.runs)
    for job in call.app.runs:
        id = job.subject
        demand(counts[id, job.process if call.tool.idempotent else 0] == 1, "tool.once", f"{id} ran twice")
        demand(id in made and read(made[id].completed, job.tick), "tool.once", f"{id} ran though it was not whole")
        demand(made[id].arguments == {"key": job.key}, "tool.once", f"{id} ran with another call's arguments")
        demand(not read(made[id].voided, job.tick), "tool.once", f"{id} started after it was cancelled")
        vetoes = [at for at, what in call.app.flagged if what == id or f"'id': '{id}'" in what]
        demand(all(at > job.tick for at in vetoes), "tool.once", f"{id} ran though it was blocked")
        if call.guardrail and call.guardrail.mode == "block" and "response" in call.guardrail.on:
            judged = any(f"'id': '{id}'" in check.subject and check.outcome.done() for check in call.app.checks)
            demand(judged, "tool.once", f"{id} ran before its verdict")
