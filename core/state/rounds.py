"""State per tool call. A *round* is the calls of one response.

A call is assembled once, may wait for approval, starts, and has one result. It can get that result at any point,
without having started. Only an idempotent tool starts twice, after a crash. The provider may *void* a call at any
point: it then wants no result, though the call still gets one in the log.
"""

from dataclasses import dataclass

from turnlog.core import limits
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Json, Problem, Request, Setup, ToolOutput

ENDLESS_ROUNDS = Problem("too_many_tool_rounds", "the model went on calling tools when it had to answer in words")


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: Json
    response_id: str  # the latest that used this call id
    made_in: str  # the first, whose guardrail verdict still counts
    offered: bool = False  # the model had such a tool at the time
    rounds_too_many: int = 0  # how far its round is past the limit
    runnable: bool = True
    hosted: bool = False
    redacted: bool = False
    approval: ev.ApprovalRequested | ev.ApprovalDecided | None = None
    started: bool = False
    voided: ev.CallVoided | None = None
    output: ToolOutput | None = None


class Rounds(Fold):
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.unfinished: dict[str, Call] = {}
        self.blocked: set[str] = set()  # subjects of any kind; a blocked response's calls may not run
        # Since the user last said something, or the model answered in words:
        self.in_a_row: dict[str, None] = {}  # the responses that made calls
        self.broken: dict[str, str] = {}  # those with a broken call, each with the cause to answer for it
        self._filler: set[str] = set()  # what tools had said meanwhile, and given audio: neither is an answer
        self._setup = Setup(model="")
        self._round = ("", self._setup)  # as of a response's first call, which may hand off ahead of the others

    def is_hosted(self, call_id: str) -> bool:
        return call_id in self.calls and self.calls[call_id].hosted

    def must_answer(self) -> bool:
        """Whether the model has had its rounds, and is to answer in words."""
        return len(self.in_a_row) >= limits.TOOL_ROUNDS

    @property
    def _too_many(self) -> int:
        return max(0, len(self.in_a_row) - limits.TOOL_ROUNDS)

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._setup = event.setup

    @on(ev.InputQueued, ev.SpeechJoined)
    def _prompted(self, event: ev.InputQueued | ev.SpeechJoined) -> None:
        match event:
            case ev.InputQueued(id=id, content=Request() as request) if request.during or request.given:
                self._filler.add(id)
            case ev.SpeechJoined() | ev.InputQueued(respond=True):
                self.in_a_row, self.broken = {}, {}

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        id = event.response_id
        if event.error and event.error.code == "calls_missing":
            self.broken.setdefault(id, id)
        elif event.status in ("interrupted", "lost"):
            self.broken.pop(id, None)  # it is not the model that broke the call
        elif event.answers and self._filler.issuperset(event.answers):
            self._filler.difference_update(event.answers)
        elif event.final and event.status != "failed" and id not in self.in_a_row and id not in self.broken:
            self.in_a_row, self.broken = {}, {}

    @on(ev.CallAssembled)
    def _assembled(self, event: ev.CallAssembled) -> None:
        self.in_a_row[event.response_id] = None
        if self._round[0] != event.response_id:
            self._round = (event.response_id, self._setup)
        tools = (*self._setup.tools, *self._round[1].tools)
        self.calls[event.call_id] = self.unfinished[event.call_id] = Call(
            event.call_id,
            event.name,
            event.arguments,
            event.response_id,
            event.response_id,
            offered=self._setup.delegate or any(tool.name == event.name for tool in tools),
            rounds_too_many=self._too_many,
            hosted=event.hosted,
            redacted=event.redacted,
        )

    @on(ev.CallRejected)
    def _rejected(self, event: ev.CallRejected) -> None:
        self.broken.setdefault(event.response_id, event.call_id or event.response_id)
        if event.call_id:
            call = Call(event.call_id, event.name or "", {}, event.response_id, event.response_id, runnable=False)
            self.calls[call.id] = self.unfinished[call.id] = call

    @on(ev.CallRepeated)
    def _repeated(self, event: ev.CallRepeated) -> None:
        self.in_a_row[event.response_id] = None
        if call := self.calls.get(event.call_id):
            call.response_id, call.voided, call.rounds_too_many = event.response_id, None, self._too_many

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
