"""Tool calls. They arrive whole; what has to be tracked is which result makes the model speak."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnlog.adapters.gemini import wire
from turnlog.adapters.gemini.exchanges import Prompt
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.calls import parse_arguments
from turnlog.core.values import Json, Problem, ToolOutput

if TYPE_CHECKING:
    from turnlog.adapters.gemini.adapter import GeminiAdapter


@dataclass(slots=True)
class _Call:
    wire_id: str | None
    name: str
    caller: str
    blocking: bool


class Calls:
    def __init__(self, adapter: "GeminiAdapter") -> None:
        self._adapter = adapter
        self.open: dict[str, _Call] = {}
        self.blocking: dict[str, bool] = {}  # by tool name
        self._seen: set[str] = set()
        self._answered: dict[str, list[str]] = {}  # blocking calls whose siblings are still open, by caller

    @property
    def blocked(self) -> bool:
        return any(call.blocking for call in self.open.values())

    def awaited_by(self, caller: str) -> bool:
        return any(call.blocking and call.caller == caller for call in self.open.values())

    def holding(self, due: list[Prompt]) -> bool:
        """Whether the model's silence may be only a wait for a result."""
        callers = {call.caller for call in self.open.values()}
        queued_behind = self.blocked and self._adapter.profile.queues_typed_turns
        return queued_behind or any(prompt.batch in callers or (callers and prompt.seen_by) for prompt in due)

    def made(self, calls: list[wire.FunctionCall]) -> None:
        adapter = self._adapter
        if not calls:
            adapter.exchanges.generation().error = Problem("calls_missing", "the model's tool call held no calls")
        for call in calls:
            if call.id in self._seen:
                continue  # once in a turn's parts, and again as a toolCall
            generation, id = adapter.exchanges.generation(), call.id or adapter.new_id("call")
            self._seen.add(id)
            generation.called = True
            default = not adapter.profile.background_by_default
            self.open[id] = _Call(call.id, call.name or "", generation.id, self.blocking.get(call.name or "", default))
            arguments = (
                None if jsontext.too_deep(call.args) else parse_arguments(jsontext.encode(call.args or {}).decode())
            )
            if call.name and arguments is not None:
                adapter.emit(ev.CallAssembled(generation.id, id, call.name, arguments))
            else:
                problem = Problem("arguments_malformed", "the call has no name, or its arguments are not an object")
                adapter.emit(ev.CallRejected(generation.id, problem, id, call.name))

    def cancelled(self, ids: list[str]) -> None:
        for id in ids:
            if call := self.open.pop(id, None):
                self._adapter.exchanges.carry(self._answered.pop(call.caller, []))
            if id in self._seen:
                self._adapter.emit(ev.CallVoided(id, "interrupted"))

    def id_for(self, result: wire.FunctionResponse) -> str:
        return result.id or next((id for id, call in self.open.items() if call.name == result.name), "")

    def answer(self, output: ToolOutput) -> Json | None:
        """The function response, or `None` if this connection did not issue the call and would ignore it."""
        adapter, id = self._adapter, output.call_id
        if (call := self.open.pop(id, None)) is None:
            return None
        response: Json = {
            "name": call.name,
            "response": {"output": output.output} if output.status == "ok" else output.output,
        }
        if call.wire_id:
            response["id"] = call.wire_id
        adapter.emit(ev.ReplyRequested((id,)))
        if call.blocking:
            self._answered.setdefault(call.caller, []).append(id)
            if not self.awaited_by(call.caller):
                adapter.exchanges.results_complete(call.caller, self._answered.pop(call.caller))
            return response
        scheduling = adapter.profile.scheduling
        adapter.unconfirmed = True
        adapter.exchanges.ask(Prompt("result", [id], call.caller, interrupts=scheduling == "INTERRUPT"))
        return response | ({"scheduling": scheduling} if scheduling else {})
