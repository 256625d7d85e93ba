"""The tool calls that this connection issued. They arrive whole, and are open until answered or cancelled."""

from dataclasses import dataclass

from turnlog.adapters.gemini import config, wire
from turnlog.adapters.gemini.port import Port
from turnlog.core import jsontext
from turnlog.core.calls import parse_arguments
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json, Problem, ToolOutput, ToolSpec


@dataclass(slots=True)
class Call:
    id: str
    made: wire.FunctionCall
    caller: str  # a response id
    blocking: bool  # the model's turn waits for its result
    held: bool = False  # its result has had to wait


class Calls:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._former_tools: dict[str, ToolSpec] = {}
        self.open: dict[str, Call] = {}
        self.callers: dict[str | None, str | None] = {}  # of all calls so far; none for one that was cancelled
        self.answered: dict[str, list[str]] = {}  # blocking calls whose siblings are still open, by caller

    @property
    def blocked(self) -> bool:
        return any(call.blocking for call in self.open.values())

    def awaited_by(self, caller: str) -> bool:
        return any(call.blocking and call.caller == caller for call in self.open.values())

    def remember_tools(self) -> None:
        """A call can cross the update that takes its tool away."""
        self._former_tools |= {tool.name: tool for tool in self._port.setup.tools}

    def add(self, made: wire.FunctionCall, caller: str) -> None:
        port, profile, setup = self._port, self._port.profile, self._port.setup
        tools = self._former_tools | {tool.name: tool for tool in setup.tools}
        id, tool = made.id or port.new_id("call"), tools.get(made.name or "")
        blocks = config.blocks(profile, setup, tool) if tool else not profile.background_by_default
        self.callers[id] = caller
        # Extended thinking's calls are non-blocking in name, but it holds its turn open for their results.
        self.open[id] = Call(id, made, caller, blocks or config.thinks_at_length(profile, setup))
        arguments = None if jsontext.too_deep(made.args) else parse_arguments(jsontext.encode(made.args or {}).decode())
        if made.name and arguments is not None:
            port.emit(ev.CallAssembled(caller, id, made.name, arguments))
        else:
            problem = Problem("arguments_malformed", "the call has no name, or its arguments are not an object")
            port.emit(ev.CallRejected(caller, problem, id, made.name))

    def cancel(self, id: str) -> list[str]:
        """Returns its siblings that have their results. No answer will be to them alone."""
        if self.callers.get(id):
            self.callers[id] = None
            self._port.emit(ev.CallVoided(id, "interrupted"))
        return self.answered.pop(call.caller, []) if (call := self.open.pop(id, None)) else []

    def answer(self, call: Call, output: ToolOutput) -> Json:
        del self.open[call.id]
        response = {"output": output.output} if output.status == "ok" else output.output
        result = {"name": call.made.name or "", "response": response} | ({"id": call.id} if call.made.id else {})
        if call.blocking:
            self.answered.setdefault(call.caller, []).append(call.id)
        elif scheduling := self._port.profile.scheduling:
            result["scheduling"] = scheduling
        return result
