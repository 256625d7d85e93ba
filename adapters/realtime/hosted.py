"""Calls that the provider runs itself, on an MCP server named in `options=`.

    assembled ─► awaiting approval ─► running ─► finished

A call is assembled while its response is open, since the reply is owed from there on. All later steps may follow that
response's end. `response.mcp_call.completed` says that the call is over and the closing item says how; they come in
either order, and the item may never come. The provider then stays silent until it is asked for a reply, which the
engine does as it would for any tool's result.

An approval request is an item of its own. Nothing links it to its call but the name and arguments, until the call's
closing item names it. (From OpenAI's and Microsoft's MCP guides and SDK types. There is no recording.)
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from turnlog.adapters.realtime import wire
from turnlog.adapters.realtime.items import Items
from turnlog.adapters.realtime.port import Port
from turnlog.core import wording
from turnlog.core.calls import parse_arguments
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json, Message, ToolOutput

_START_SECONDS = 30  # for any word of a call; once it runs or awaits approval, the session bounds it
_OUTPUT_SECONDS = 0.5  # from the word that a call is over to the item that has its output


@dataclass(slots=True, eq=False)
class _Call:
    id: str
    name: str
    arguments: Json
    response_id: str = ""
    was_cut: bool = False  # that response was interrupted
    approval_id: str | None = None
    denial: Json | None = None  # the item that refuses approval
    given_up: bool = False
    over: bool = False
    finished: bool = False  # its result is in the log


class HostedCalls:
    def __init__(self, port: Port, items: Items, expect_reply: Callable[[list[str]], None]) -> None:
        self._port, self._items, self._expect_reply = port, items, expect_reply
        self._calls: dict[str | None, _Call] = {}  # by the ids of their items, and of their approval requests

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._calls

    @property
    def running(self) -> bool:
        return not all(call.over or call.given_up for call in self._calls.values())

    def item(self, item: wire.Item, response_id: str | None, *, in_output: bool = False) -> None:
        """An item whose arguments are over. `response_id` names its response, if that is still open.

        The SDK gives it no status. So arguments that do not parse were cut off, unless the response completes with it.
        """
        is_request = item.type == "mcp_approval_request"
        parsed = parse_arguments(item.arguments or "")
        name, arguments = item.name or "", parsed or {}
        is_cut_off = item.status == "incomplete" or bool(item.arguments and parsed is None and not in_output)
        call = self._calls.get(item.id) or self._calls.get(item.approval_request_id)
        if is_request and not call:
            unasked = (each for each in self._calls.values() if not (each.approval_id or each.over))
            call = next((each for each in unasked if (each.name, each.arguments) == (name, arguments)), None)
        if not call and response_id and item.id and not is_cut_off:
            call = _Call(item.id, name, arguments, response_id)
            self._port.emit(ev.CallAssembled(response_id, call.id, name, arguments, hosted=True))
            self._port.after(call, _START_SECONDS, partial(self._never_began, call))
        if not call or not item.id:
            return
        self._calls[item.id] = call
        if is_request and not call.approval_id:
            call.approval_id = item.id
            self._port.stop_timer(call)
            self._port.emit(ev.ApprovalRequested(call.id, name, arguments))
        elif item.error or item.status == "incomplete":
            self._finish(call, "error", {"error": item.error.message if item.error else "The call was cut off."})
        elif item.output is not None:
            self._finish(call, "ok", item.output)

    def interrupted(self, response_id: str) -> None:
        for call in self._calls.values():
            call.was_cut |= call.response_id == response_id

    def _never_began(self, call: _Call) -> None:
        """If the caller has moved on since, a reply about that would come out of nowhere."""
        if call.was_cut:
            call.given_up = True
            self._port.emit(ev.CallVoided(call.id, "interrupted"))
        self._port.emit(ev.ToolFinished(call.id, call.name, "unknown", {"error": "The provider never began it."}))

    def progressed(self, frame: wire.Frame) -> None:
        if (call := self._calls.get(frame.item_id)) is None or call.over:
            return
        if frame.type.endswith(".in_progress"):
            self._port.stop_timer(call)
            self._port.emit(ev.ToolStarted(call.id))
        else:
            outcome = ("error", {"error": "The call failed."}) if frame.type.endswith(".failed") else ("ok", None)
            self._note_over(call)
            self._port.after(call, _OUTPUT_SECONDS, lambda: self._finish(call, *outcome))

    def decide(self, call_id: str, approved: bool, reason: str | None) -> None:
        if call := self._calls.get(call_id):
            answer = {"type": "mcp_approval_response", "approval_request_id": call.approval_id, "approve": approved}
            if approved:
                item = {"id": self._port.new_id("mcpr"), **answer}
                self._port.write({"type": "conversation.item.create", "item": item})
            else:
                call.denial = answer | ({"reason": reason} if reason else {})
                self._finish(call, "rejected", {"error": f"The call was not approved, and did not run: {reason}"})

    def deliver(self, result: ToolOutput) -> None:
        """The protocol has no item for a hosted call's result. Mostly the provider has it already."""
        call = self._calls.get(result.call_id) or _Call(result.call_id, result.name, {})  # from before a reattach
        if call.denial:
            self._items.create(call.id, call.denial, ("denial", call.id))
        elif call.over:
            self._port.emit(ev.InputJoined(call.id))
        else:  # the session gave up waiting for it
            call.given_up = True
            self._items.send(call.id, Message("context", wording.tool_note(result)))

    def _note_over(self, call: _Call) -> None:
        if not call.over and self._port.profile.answers_hosted_calls:
            self._expect_reply([call.id])
        call.over = True

    def _finish(self, call: _Call, status: str, output: Any) -> None:
        self._note_over(call)
        if call.given_up and not call.finished:  # a call has one result, so history takes this one as context
            id, note = self._port.new_id("in"), wording.tool_note(ToolOutput(call.id, call.name, status, output))
            self._port.emit(ev.InputQueued(id, Message("context", note)), ev.InputJoined(id))
        elif not call.finished:
            self._port.emit(ev.ToolFinished(call.id, call.name, status, output))
            if not call.denial:  # here, since later frames of this read come after it
                self._port.emit(ev.InputJoined(call.id))
        call.finished = True
