"""State per tool call. A call id is assembled once and has one result. Only an idempotent tool can start twice."""

from dataclasses import dataclass

from turnlog.core import events as ev
from turnlog.core.log import Fold, on
from turnlog.core.values import Json, ToolOutput


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: Json
    response_id: str
    runnable: bool = True
    approval: ev.ApprovalRequested | ev.ApprovalDecided | None = None
    started: bool = False
    voided: ev.CallVoided | None = None
    output: ToolOutput | None = None


class Rounds(Fold):
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.unfinished: dict[str, Call] = {}
        self.blocked: set[str] = set()  # subjects of any kind; a blocked response's calls may not run

    @on(ev.CallAssembled)
    def _assembled(self, event: ev.CallAssembled) -> None:
        call = Call(event.call_id, event.name, event.arguments, event.response_id)
        self.calls[call.id] = self.unfinished[call.id] = call

    @on(ev.CallRejected)
    def _rejected(self, event: ev.CallRejected) -> None:
        if event.call_id:
            call = Call(event.call_id, event.name or "", {}, event.response_id, runnable=False)
            self.calls[call.id] = self.unfinished[call.id] = call

    @on(ev.CallRepeated)
    def _repeated(self, event: ev.CallRepeated) -> None:
        if call := self.calls.get(event.call_id):
            call.response_id, call.voided = event.response_id, None

    @on(ev.ApprovalRequested, ev.ApprovalDecided)
    def _approval(self, event: ev.ApprovalRequested | ev.ApprovalDecided) -> None:
        if call := self.calls.get(event.call_id):
            call.approval = event

    @on(ev.ToolStarted)
    def _started(self, event: ev.ToolStarted) -> None:
        if call := self.calls.get(event.call_id):
            call.started = True

    @on(ev.CallVoided)
    def _voided(self, event: ev.CallVoided) -> None:
        if call := self.calls.get(event.call_id):
            call.voided = event

    @on(ev.ToolFinished)
    def _finished(self, event: ev.ToolFinished) -> None:
        if call := self.unfinished.pop(event.call_id, None):
            call.output = ToolOutput(event.call_id, event.name, event.status, event.output)

    @on(ev.Blocked)
    def _blocked(self, event: ev.Blocked) -> None:
        self.blocked.add(event.subject_id)
        if (call := self.calls.get(event.subject_id)) and call.output:
            call.output = withheld(call.output)


def withheld(output: ToolOutput) -> ToolOutput:
    """What the model is told in place of a result that a guardrail blocked."""
    return ToolOutput(output.call_id, output.name, "blocked", {"error": "A safety check withheld this tool's result."})
