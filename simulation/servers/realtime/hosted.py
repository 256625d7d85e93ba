"""Calls to an MCP server, which the provider makes itself.

    made ─► awaiting approval ─► approved ─► running ─► over

Every step after the first can follow its response's end. Then OpenAI and Voice Live say nothing until they are asked.
xAI has no approvals, and is taken to go on by itself. This follows the vendors' guides; there is no recording.
"""

import json
from dataclasses import dataclass
from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Entry, Line
from turnlog.simulation.servers.realtime.output import Output, Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.truth import Call, Frame, Item, Json

Phase = Literal["awaiting approval", "approved", "running", "over"]


@dataclass(eq=False)
class _Hosted:
    reply: Reply
    output: Output
    record: Call
    phase: Phase = "approved"
    approval_id: str | None = None


class HostedCalls:
    def __init__(self, line: Line, items: Items, outputs: Outputs, responses: Responses) -> None:
        self._line, self._items, self._outputs, self._responses = line, items, outputs, responses
        self._calls: list[_Hosted] = []
        self._results: list[Item] = []  # that xAI has yet to go on from
        responses.watchers.append(self._go_on)

    def _those(self, phase: Phase) -> list[_Hosted]:
        return [call for call in self._calls if call.phase == phase]

    def proceed(self) -> bool:
        if self._those("approved"):
            self.run_hosted()
        elif self._those("running"):
            self.end_hosted()
        else:
            return False
        return True

    @move(lambda self: (reply := self._responses.current) and reply.settings.mcp and not reply.open_calls, weight=4)
    def call_hosted(self) -> None:
        line, reply = self._line, self._responses.under_way
        server, arguments = reply.settings.mcp[0], {"key": line.word("k")}
        item = {"name": "search", "server_label": server["server_label"], "arguments": json.dumps(arguments)}
        output = self._outputs.open_output(reply, {"type": "mcp_call", **item, "arguments": ""})
        output.entry.item = output.entry.item | item | {"status": None}  # the response's end does not close it
        place = self._outputs.place(reply, output)
        line.emit("response.mcp_call_arguments.delta", **place, delta=item["arguments"])
        whole = line.emit("response.mcp_call_arguments.done", **place, arguments=item["arguments"])
        reply.record.calls.append(record := Call(output.entry.id, "search", arguments, whole, hosted=True))
        self._calls.append(call := _Hosted(reply, output, record))
        if server.get("require_approval") != "never" and not line.SHAPES.ANSWERS_HOSTED_CALLS:
            request = self._outputs.open_output(reply, {"type": "mcp_approval_request", **item})
            self._outputs.close_item(reply, request, {"status": None})
            call.phase, call.approval_id = "awaiting approval", request.entry.id

    @move(lambda self: self._those("approved"), weight=4)
    def run_hosted(self) -> None:
        self._report(self._those("approved")[0], "running", "in_progress")

    @move(lambda self: self._those("running"), weight=4)
    def end_hosted(self, output: str | None = None) -> None:
        self._end("completed", {"output": output or self._line.word("r")})

    @move(lambda self: self._those("running"), weight=1, fault=True)
    def fail_hosted(self) -> None:
        self._end("failed", {"error": {"type": "tool_execution_error", "message": self._line.word("r")}})

    def on_conversation_item_create(self, frame: Json) -> None:
        if (item := frame["item"])["type"] != "mcp_approval_response":
            self._items.on_conversation_item_create(frame)
            return
        waiting = (call for call in self._those("awaiting approval") if call.approval_id == item["approval_request_id"])
        if (call := next(waiting, None)) is None:
            raise Refused("invalid_value", "No call awaits this approval.", "item.approval_request_id")
        call.phase = "approved" if item["approve"] else "over"
        call.record.approved_tick = self._line.sent_tick if item["approve"] else None
        entry = Entry(item)
        shown = self._items.announce(entry, self._items.link(entry), done=self._line.SHAPES.ITEM_DONE)
        if not item["approve"]:
            self._join_result(call, item.get("reason") or "", shown)

    def _report(self, call: _Hosted, phase: Phase, step: str) -> None:
        call.phase = phase
        self._line.emit(f"response.mcp_call.{step}", item_id=call.output.entry.id, output_index=call.output.index)

    def _end(self, step: str, outcome: Json) -> None:
        call, item_first = self._those("running")[0], self._line.variant.closes_in_reverse
        if not item_first:
            self._report(call, "over", step)
        shown = self._outputs.close_item(call.reply, call.output, outcome | {"approval_request_id": call.approval_id})
        if item_first:
            self._report(call, "over", step)
        self._results.append(self._join_result(call, json.dumps(outcome), shown))
        self._go_on()

    def _join_result(self, call: _Hosted, text: str, shown: Frame) -> Item:
        result = self._line.join(self._line.new_item("tool_result", text, call.output.entry.id))
        result.shown = shown
        self._items.joined(result)
        return result

    def _go_on(self) -> None:
        idle = not self._responses.active and len(self._those("over")) == len(self._calls)
        if idle and self._line.SHAPES.ANSWERS_HOSTED_CALLS:
            due, self._results = [item for item in self._results if item in self._items.unanswered], []
            if due:
                self._items.unanswered = [item for item in self._items.unanswered if item not in due]
                self._responses.schedule(None, due)
