"""The fourth layer of a Realtime server: tool calls, whole and damaged."""

import json
from collections.abc import Sequence

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime_output import Output, Reply
from turnlog.simulation.servers.realtime_responses import ResponseLayer
from turnlog.simulation.servers.truth import Call, Json

Calls = Sequence[tuple[str, Json]]


def may_call(server: "CallLayer") -> bool:
    reply = server._current
    return reply is not None and reply.settings.may_call and not reply.open_calls


def may_call_several(server: "CallLayer") -> bool:
    return may_call(server) and server._allows_parallel_calls


class CallLayer(ResponseLayer):
    @property
    def _allows_parallel_calls(self) -> bool:
        return self._under_way.session.get("parallel_tool_calls") is not False

    @move(may_call, weight=4)
    def call(self, calls: Calls | None = None) -> None:
        reply = self._under_way
        calls = calls or self._make_up(1)
        for name, arguments in calls:
            self._complete(reply, [self._start(reply, name, arguments)])
        if len(calls) > 1:
            self._trigger("F2")

    @move(may_call_several, weight=2)
    def call_several(self) -> None:
        """Make three parallel calls."""
        self.call(self._make_up(3))

    @move(may_call, weight=1, fault=True)
    def start_call(self, call: tuple[str, Json] | None = None) -> None:
        """Open a call and stream half its arguments. `finish` completes it; any other end cuts it off."""
        self._start(self._under_way, *(call or self._make_up(1)[0]))

    @move(may_call, weight=1, fault=True)
    def call_with_broken_arguments(self, call: tuple[str, Json] | None = None) -> None:
        """Complete a call whose arguments are not JSON."""
        reply = self._under_way
        output = self._start(reply, *(call or self._make_up(1)[0]))
        output.unsent, output.damage = output.unsent[:-1], "broken"
        self._trigger("call_broken")
        self._complete(reply, [output])

    @move(may_call_several, weight=1, fault=True)
    def call_without_ids(self, calls: Calls | None = None) -> None:
        """Interleave the deltas of parallel calls. Each lacks one id or both, and keeps its `output_index`."""
        self._trigger("call_without_ids")
        self._interleave(calls, [("call_id", "item_id"), ("call_id",), ("item_id",)])

    @move(may_call_several, weight=1, fault=True)
    def call_ambiguously(self, calls: Calls | None = None) -> None:
        """Interleave deltas that name no call. No closing frame repeats the arguments, so they cannot be known."""
        self._trigger("call_ambiguous")
        self._interleave(calls, [("call_id", "item_id", "output_index")] * 2, ambiguous=True)

    def _make_up(self, count: int) -> Calls:
        if not (tools := self._under_way.settings.tools):
            raise RuntimeError("The response has no tool to call.")
        return [(next(iter(tools)), {"key": self._word("k")}) for _ in range(count)]

    def _interleave(self, calls: Calls | None, omissions: list[tuple[str, ...]], *, ambiguous: bool = False) -> None:
        reply = self._under_way
        outputs = [self._open_call(reply, name, arguments) for name, arguments in calls or self._make_up(2)]
        for turn, omitted in enumerate(omissions):
            # The order changes each turn, so a client that deals deltas out in rotation gets them wrong.
            for output in outputs if turn % 2 else reversed(outputs):
                self._stream(reply, output, len(output.unsent) // (len(omissions) - turn), omitted)
                output.damage = "ambiguous" if ambiguous else None
        self._complete(reply, outputs)

    def _open_call(self, reply: Reply, name: str, arguments: Json) -> Output:
        call = Call(self._id("call"), name, arguments)
        reply.record.calls.append(call)
        self._call_ids.add(call.id)
        output = self._open_output(reply, {"type": "function_call", "name": name, "call_id": call.id, "arguments": ""})
        output.call, output.unsent = call, json.dumps(arguments)
        return output

    def _start(self, reply: Reply, name: str, arguments: Json) -> Output:
        output = self._open_call(reply, name, arguments)
        self._stream(reply, output, len(output.unsent) // 2)
        return output

    def _stream(self, reply: Reply, output: Output, length: int, omitted: tuple[str, ...] = ()) -> None:
        delta, output.unsent = output.unsent[:length], output.unsent[length:]
        if delta:
            output.text += delta
            place = {key: value for key, value in self._place(reply, output).items() if key not in omitted}
            frame = self._emit("response.function_call_arguments.delta", **place, delta=delta)
            reply.first_content = reply.first_content or frame

    def _complete(self, reply: Reply, calls: list[Output]) -> None:
        for output in calls:
            self._stream(reply, output, len(output.unsent))
        # The message before a call is closed only after the call's deltas.
        for output in [reply.message, *calls] if reply.message else calls:
            self._close_output(reply, output, "completed")

    def _close_output(self, reply: Reply, output: Output, status: str) -> None:
        if not (call := output.call):
            super()._close_output(reply, output, status)
            return
        if status == "completed":
            self._stream(reply, output, len(output.unsent))
        arguments = {} if output.damage == "ambiguous" else {"arguments": output.text}
        output.entry.item = {key: value for key, value in output.entry.item.items() if key != "arguments"}
        self._emit("response.function_call_arguments.done", **self._place(reply, output), name=call.name, **arguments)
        closed = self._close_item(reply, output, {"status": status, **arguments})
        if status != "completed":
            call.voided = closed
            self._trigger("call_cut_off")
        elif not output.damage:
            call.completed = closed

    def _begin(self, reply: Reply) -> None:
        before = self._latest
        super()._begin(reply)
        awaits_answer = (before and before.record.calls) or any(item.kind == "tool_result" for item in self._unanswered)
        if reply.request is None and awaits_answer:
            self._trigger("8763c #3")
