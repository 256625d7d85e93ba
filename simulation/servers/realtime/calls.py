"""The model's tool calls, whole and damaged."""

from collections.abc import Sequence

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.line import Line
from turnlog.simulation.servers.realtime.output import Output, Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.truth import Json

Calls = Sequence[tuple[str, Json]]


def may_call(model: "ToolCalls") -> bool:
    reply = model._responses.current
    return reply is not None and reply.settings.may_call and not reply.open_calls


def may_call_several(model: "ToolCalls") -> bool:
    return may_call(model) and model._responses.under_way.settings.parallel_calls


class ToolCalls:
    def __init__(self, line: Line, outputs: Outputs, responses: Responses) -> None:
        self._line, self._outputs, self._responses = line, outputs, responses

    @move(may_call, weight=4)
    def call(self, calls: Calls | None = None) -> None:
        reply = self._responses.under_way
        calls = calls or self._make_up(1)
        for name, arguments in calls:
            self._complete(reply, [self._start(reply, name, arguments)])
        if len(calls) > 1:
            self._line.trigger("F2")

    @move(may_call_several, weight=2)
    def call_several(self) -> None:
        """Make three parallel calls."""
        self.call(self._make_up(3))

    @move(may_call, weight=1, fault=True)
    def start_call(self, call: tuple[str, Json] | None = None) -> None:
        """Open a call and stream half its arguments. `finish` completes it; any other end cuts it off."""
        self._start(self._responses.under_way, *(call or self._make_up(1)[0]))

    @move(may_call, weight=1, fault=True)
    def call_with_broken_arguments(self, call: tuple[str, Json] | None = None) -> None:
        """Complete a call whose arguments are not JSON."""
        reply = self._responses.under_way
        output = self._start(reply, *(call or self._make_up(1)[0]))
        output.unsent, output.damage = output.unsent[:-1], "broken"
        self._line.trigger("call_broken")
        self._complete(reply, [output])

    @move(may_call_several, weight=1, fault=True)
    def call_without_ids(self, calls: Calls | None = None) -> None:
        """Interleave the deltas of parallel calls. Each lacks one id or both, and keeps its `output_index`."""
        self._line.trigger("call_without_ids")
        self._interleave(calls, [("call_id", "item_id"), ("call_id",), ("item_id",)])

    @move(may_call_several, weight=1, fault=True)
    def call_ambiguously(self, calls: Calls | None = None) -> None:
        """Interleave deltas that name no call. No closing frame repeats the arguments, so they cannot be known."""
        self._line.trigger("call_ambiguous")
        self._interleave(calls, [("call_id", "item_id", "output_index")] * 2, ambiguous=True)

    def _make_up(self, count: int) -> Calls:
        if not (tools := self._responses.under_way.settings.tools):
            raise RuntimeError("The response has no tool to call.")
        return [(next(iter(tools)), {"key": self._line.word("k")}) for _ in range(count)]

    def _interleave(self, calls: Calls | None, omissions: list[tuple[str, ...]], *, ambiguous: bool = False) -> None:
        reply = self._responses.under_way
        outputs = [self._outputs.open_call(reply, name, arguments) for name, arguments in calls or self._make_up(2)]
        for turn, omitted in enumerate(omissions):
            # The order changes each turn, so a client that deals deltas out in rotation gets them wrong.
            for output in outputs if turn % 2 else reversed(outputs):
                self._outputs.stream(reply, output, len(output.unsent) // (len(omissions) - turn), omitted)
                output.damage = "ambiguous" if ambiguous else None
        self._complete(reply, outputs)

    def _start(self, reply: Reply, name: str, arguments: Json) -> Output:
        output = self._outputs.open_call(reply, name, arguments)
        self._outputs.stream(reply, output, len(output.unsent) // 2)
        return output

    def _complete(self, reply: Reply, calls: list[Output]) -> None:
        for output in calls:
            self._outputs.stream(reply, output, len(output.unsent))
        # The message before a call is closed only after the call's deltas.
        for output in self._outputs.in_closing_order([reply.message, *calls] if reply.message else calls):
            self._outputs.close_output(reply, output, "completed")
