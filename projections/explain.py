"""Why was it silent? What each obligation waited on, for how long, and what settled it.

What is owed and how it is settled come from the folds that a session runs. This only looks at them after each record.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from turnlog.core import jsontext
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record, apply
from turnlog.core.log.values import Message
from turnlog.core.state.outbox import Outbox
from turnlog.core.state.rounds import Rounds
from turnlog.projections import timeline as tl
from turnlog.projections.exports import message_text, words
from turnlog.projections.obligations import Obligation, Reply
from turnlog.projections.state import Projections

Wait = tuple[str, str]  # a stage's kind and description

# An obligation that waits on several things is in the stage of the first of these kinds.
KINDS = ("approval", "tool", "guardrail", "first_output", "generation", "connection", "speech", "outbox", "provider")


class Stage(Struct, frozen=True):
    kind: str  # one of KINDS
    waited_on: str
    seq: int  # the record that began it
    start: float
    seconds: float


class Explanation(Struct, frozen=True):
    id: str
    kind: str  # as in `Obligation`
    subject: str  # what was said or called
    since: float
    seconds: float  # until it was settled, or until the last record
    stages: tuple[Stage, ...]  # those that took any time, and the last one of an obligation that is still owed
    reply: Reply | None = None  # None while it is owed
    settled_by: Record | None = None


class _Scene:
    """Where the call stands, as far as that decides what a cause is waiting for."""

    def __init__(self, projections: Projections) -> None:
        self.rounds = Rounds()
        self.outbox = Outbox(self.rounds, projections.causes)
        self.timeline = tl.Timeline()

    def wait_of(self, obligation: Obligation) -> Wait:
        waits = [self._wait_for(cause) for cause in obligation.waits_on]
        if not waits:
            return "guardrail", "a guardrail's verdict on the reply"
        kind = min((kind for kind, _ in waits), key=KINDS.index)
        return kind, " and ".join(dict.fromkeys(what for its_kind, what in waits if its_kind == kind))

    def _wait_for(self, cause: str) -> Wait:
        if wait := self._wait_in_app(cause):
            return wait
        responses, connection = self.timeline.responses, self.timeline.connection
        for id, response in responses.items():
            if cause == id or cause in response.started.answers:
                name = f"the backend's response {id}" if response.started.backend else id
                if not response.has_output:
                    return "first_output", f"the first output of {name}"
                return "generation", f"the end of {name}"
        if not (connection and connection.works):
            if connection and isinstance(drop := connection.cause, ev.ConnectionDropped):
                return "connection", f"a new connection ({drop.error or drop.reason})"
            return "connection", "the first connection"
        if cause in self.timeline.speaking:
            return "speech", "the user to stop speaking"
        if cause in self.outbox.waiting:
            return "outbox", "its turn to be sent"
        if cause in self.outbox.asked:
            if responses:  # one of them may yet turn out to be the answer
                return "provider", f"the provider, which is busy with {' and '.join(responses)}"
            return "provider", "the provider to start a response"
        if call := self.rounds.calls.get(cause):
            others = [other for other in self.rounds.unfinished.values() if other.response_id == call.response_id]
            if others := [other for other in others if not other.voided]:
                return self._wait_for(others[0].id)
        if responses:
            return "outbox", f"the end of {' and '.join(responses)}, before a reply could be requested"
        return "outbox", "the provider to be ready for a request"

    def _wait_in_app(self, cause: str) -> Wait | None:
        if call := self.rounds.unfinished.get(cause):
            if isinstance(call.approval, ev.ApprovalRequested):
                return "approval", f"approval of {call.name}"
            if not call.started and call.response_id in self.outbox.held:
                return "guardrail", f"a guardrail's verdict on {call.response_id}"
            return "tool", f"the tool {call.name}"
        return ("guardrail", f"a guardrail's verdict on {cause}") if cause in self.outbox.held else None


def explain(records: Iterable[Record]) -> tuple[Explanation, ...]:
    """Every obligation of a call, in the order in which they arose."""
    scene = _Scene(projections := Projections())
    debts, folds = tl.Debts(projections.obligations), (*projections.folds, scene.rounds, scene.outbox)
    changes: dict[tuple[str, int], list[Stage]] = defaultdict(list)
    for record in records:
        apply(folds, record)
        scene.timeline.add(record)
        debts.add(record)
        for debt in debts.open.values():
            _note(changes[debt.id, debt.seq], scene.wait_of(debt.obligation), record)
    subjects = words([*projections.history.entries, *projections.history.pending])
    for span in scene.timeline.finish():
        if isinstance(span, tl.Input) and span.respond:
            said = span.content
            subjects[span.id] = message_text(said) if isinstance(said, Message) else f"({said.__struct_config__.tag})"
        elif isinstance(span, tl.Call) and span.arguments is not None:
            subjects[span.id] = f"{span.name}({jsontext.as_text(span.arguments)})"
    return tuple(_explanation(debt, subjects.get(debt.id, ""), changes[debt.id, debt.seq]) for debt in debts.all)


def _note(stages: list[Stage], wait: Wait, record: Record) -> None:
    if stages and stages[-1].start == record.at and (stages[-1].kind, stages[-1].waited_on) != wait:
        stages.pop()  # it took no time
    if not stages or (stages[-1].kind, stages[-1].waited_on) != wait:
        stages.append(Stage(*wait, record.seq, record.at, 0))


def _explanation(debt: tl.Debt, subject: str, begun: list[Stage]) -> Explanation:
    ends = [*(stage.start for stage in begun[1:]), debt.end]
    stages = tuple(
        structs.replace(stage, seconds=round(end - stage.start, 4))
        for stage, end in zip(begun, ends, strict=True)
        if end > stage.start or not debt.settled_by
    )
    kind = debt.obligation.kind
    return Explanation(debt.id, kind, subject, debt.start, debt.seconds, stages, debt.reply, debt.settled_by)
