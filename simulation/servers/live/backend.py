"""GPT-Live's backend, which generates the responses that its chain of work calls for.

Its text goes to the voice, not to the caller, so its responses have no `words` and are final only when they fail.
"""

import json
from collections.abc import Sequence
from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live.caller import Caller
from turnlog.simulation.servers.live.chain import Chain, Run, Task
from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.stream import Stream, usage
from turnlog.simulation.servers.live.timeline import Timeline
from turnlog.simulation.servers.live.voice import Voice, is_unasked
from turnlog.simulation.servers.truth import Bill, Call, Frame, Item, Json, Response

_FAILURE = {"code": "server_error", "message": "The backend could not finish the response."}


class Backend:
    def __init__(self, line: Line, timeline: Timeline, caller: Caller, chain: Chain, voice: Voice) -> None:
        self._line, self._timeline, self._caller, self._chain, self._voice = line, timeline, caller, chain, voice
        self._delegated: set[Item] = set()  # spoken turns that were handed on
        self._last_response_id: str | None = None
        self._overloads = 0  # how many more responses fail as they begin

    @property
    def tools(self) -> dict[str, Json]:
        declared = self._timeline.backend_settings.get("tools", ())
        return {tool["name"]: tool.get("parameters") or {} for tool in declared if tool["type"] == "function"}

    # Moves

    @move(lambda self: self._timeline.ticking and not self._voice.turn and self._turns_to_delegate, weight=4)
    def delegate(self) -> None:
        """The voice hands on the spoken turns that it has not answered. A busy backend keeps them waiting."""
        voice, turns = self._voice, self._turns_to_delegate
        voice.due = [item for item in voice.due or () if item not in turns] or None
        self._delegated.update(turns)
        self._caller.catch_up()
        self._line.trigger("SIM-2b")
        if not self._timeline.backend_settings:
            task = Task(turns, asked=False)
            shown = self._announce(task, target="client")
            work = voice.client_tasks[task.id] = self._line.respond(turns, task.id)
            work.shown, work.final = shown, False
            return
        idle = not (self._chain.task or self._chain.queue or self._chain.unanswered)
        self._chain.queue.append(Task(turns, asked=False))
        if idle:
            self.backend_begin()

    @move(lambda self: self._timeline.ticking and self._unannounced, weight=3)
    def announce_queued(self) -> None:
        """Show a delegation that has to wait behind another."""
        if task := self._unannounced:
            task.announced = self._new_response(task)

    @property
    def _unannounced(self) -> Task | None:
        head = self._chain.queue[0] if self._chain.queue and self._chain.task else None
        return head if head and not (head.asked or head.id) else None

    @move(lambda self: self._chain.is_due, weight=8)
    def backend_begin(self) -> None:
        """Begin the continuation that was asked for, or else the next delegation."""
        chain = self._chain
        if chain.task and chain.continuation:
            # Calls that came after an early request have had their outputs by now.
            chain.task.prompt += chain.continuation.prompt + self._chain.take_inbox(only="tool_result")
        task = chain.task or chain.queue.popleft()
        requested = task.asked or chain.continuation is not None
        chain.task, chain.continuation = task, None
        self._start_run(task, requested=requested)
        if self._overloads and chain.run:
            self._overloads -= 1
            self.backend_hit_rate_limit()

    @move(lambda self: self._can_call, weight=6)
    def call(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Make these calls in the backend's response."""
        for name, arguments in calls or [self._default_call()]:
            self._start_call(name, arguments, json.dumps(arguments))
            self._end_call()

    @move(lambda self: self._can_call and self._parallel_calls, weight=2)
    def call_several(self) -> None:
        """Make three parallel calls."""
        self.call([self._default_call() for _ in range(3)])

    @move(lambda self: self._chain.task and self._chain.unanswered and self._can_run_on, weight=1)
    def call_in_further_response(self) -> None:
        """While a call is unanswered, begin another response under the same delegation, and call again in it."""
        assert self._chain.task, "there is no delegation"
        self._line.trigger("F13")
        self._start_run(self._chain.task, requested=False)
        self.call()

    @move(lambda self: self._can_call, weight=1, fault=True)
    def start_call(self) -> None:
        """Stream half a call. A failure or a drop cuts it off; anything else completes it first."""
        name, arguments = self._default_call()
        self._start_call(name, arguments, json.dumps(arguments))

    @move(lambda self: self._can_call, weight=1, fault=True)
    def call_with_broken_arguments(self) -> None:
        """Make a call whose arguments are not JSON. It must not run, but it needs an output like any other."""
        name, arguments = self._default_call()
        call = self._start_call(name, arguments, json.dumps(arguments)[:-2])
        self._end_call()
        call.completed = None

    @move(lambda self: self._chain.run, weight=6)
    def backend_finish(self, text: str | None = None) -> None:
        """Complete the backend's response. With no calls in it, that settles the delegation, and speech is due."""
        run = self._run
        self._end_call()
        if not run.response.calls:
            run.stream.write(f"msg_{self._line.serial()}", text or self._line.word("b"))
            self._chain.task = None
            self._voice.make_due(run.task.prompt)
        run.response.ended = self._end_with_bill("completed", completed_at=int(self._line.now))
        run.response.status = "completed"
        self._chain.run = None

    @move(lambda self: self._chain.run, weight=1, fault=True)
    def backend_fail(self) -> None:
        """End the backend's response as failed, with no usage. Its calls are void."""
        self._abandon("failed", self._run.stream.end("failed", error=_FAILURE))

    @move(lambda self: self._chain.run and not self._chain.run.response.calls, weight=1, fault=True)
    def backend_hit_rate_limit(self) -> None:
        error = {"code": "rate_limit_exceeded", "message": "Rate limit reached."}
        self._abandon("failed", self._run.stream.end("failed", error=error))

    @move(lambda self: self._chain.is_due and not self._overloads, weight=1, fault=True)
    def stay_overloaded(self, responses: int = 5) -> None:
        """Fail each of the backend's next responses as it begins."""
        self._overloads = responses

    @move(lambda self: self._chain.run, weight=1, fault=True)
    def backend_fail_after_error(self) -> None:
        """Send a nested `error`, and then fail."""
        self._run.stream.error(_FAILURE)
        self.backend_fail()

    @move(lambda self: self._chain.run, weight=1, fault=True)
    def backend_stop_short(self) -> None:
        """End the backend's response as incomplete, with usage. Its calls are void."""
        details = {"reason": "max_output_tokens"}
        self._abandon("incomplete", self._end_with_bill("incomplete", incomplete_details=details))

    @move(lambda self: self._chain.run, weight=1, fault=True)
    def backend_fail_without_terminal(self) -> None:
        """Fail with only a top-level error, which names no delegation. The response's calls are void."""
        self._abandon("failed", self._timeline.error(None, "Responses handoff incomplete.", type="server_error"))

    # The chain

    def note_text(self) -> None:
        task, run, speech = self._chain.task, self._chain.run, self._voice.audible
        self._line.trigger("8763c #3", (task and not task.asked) or (speech and is_unasked(speech)))
        if run and self._was_read(run.response.shown):
            content = [speech.shown if speech else None, *(call.completed for call in run.response.calls)]
            self._line.trigger("SIM-2a", not any(map(self._was_read, content)))

    def _was_read(self, frame: Frame | None) -> bool:
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self._line.sent_tick

    @property
    def _run(self) -> Run:
        assert self._chain.run, "the backend is not generating"
        return self._chain.run

    @property
    def _turns_to_delegate(self) -> list[Item]:
        """Due turns that have not been through a delegation. With no backend, a text can be a turn too."""
        kinds = ("speech",) if self._timeline.backend_settings else ("speech", "context")
        return [item for item in self._voice.due or () if item.kind in kinds and item not in self._delegated]

    @property
    def is_unusable(self) -> bool:
        return self._timeline.backend_settings.get("model") == "no-such-model"

    @property
    def _parallel_calls(self) -> bool:
        return self._timeline.backend_settings.get("parallel_tool_calls") is not False

    @property
    def _has_tools(self) -> bool:
        return bool(self.tools) and self._timeline.backend_settings["tool_choice"] != "none"

    @property
    def _can_call(self) -> bool:
        run = self._chain.run
        return run is not None and self._has_tools and (self._parallel_calls or not run.response.calls)

    @property
    def _can_run_on(self) -> bool:
        chain = self._chain
        return self._has_tools and not (chain.run or chain.continuation or self.is_unusable)

    def _announce(self, task: Task, **delegation: str) -> Frame:
        task.id = f"item_{self._line.serial()}"
        self._voice.filler_due = True
        return self._timeline.emit(
            "session.delegation.created",
            None if self._line.variant.azure else task.event_id,
            offset_ms=self._timeline.grid_ms,
            delegation={"id": task.id, "type": "delegation", **delegation},
        )

    def _new_response(self, task: Task) -> Response:
        response = self._line.respond(task.prompt, id := f"resp_{self._line.serial()}")
        response.final = False
        if not task.id:
            response.shown = self._announce(task, response_id=id, target="responses")
        return response

    def _start_run(self, task: Task, *, requested: bool) -> None:
        chain, response, task.announced = self._chain, task.announced or self._new_response(task), None
        response.requested, response_id = requested, response.id or ""

        def forward(event: Json) -> Frame:
            delegation = None if self._line.variant.other_fields else task.id
            return self._timeline.emit("response.event", delegation_id=delegation, event=event)

        stream = Stream(forward, response_id, self._last_response_id, self._timeline.backend_settings, self._line.now)
        chain.run, self._last_response_id = Run(task, response, stream), response_id
        if self._line.variant.cap_frees_consumed:
            chain.item_sizes.clear()
        if self.is_unusable:
            first = self._timeline.error("model_not_found", "The backend model does not exist.")
            self._abandon("failed", first)
        else:
            first = stream.open()
        response.shown = response.shown or first

    def _default_call(self) -> tuple[str, Json]:
        return next(iter(self.tools)), {"key": self._line.word("k")}

    def _start_call(self, name: str, arguments: Json, wire_arguments: str) -> Call:
        run = self._run
        self._end_call()
        call = run.streaming = Call(f"call_{self._line.serial()}", name, arguments)
        run.response.calls.append(call)
        run.stream.start_call(f"fc_{self._line.serial()}", call.id, name, wire_arguments)
        return call

    def _end_call(self) -> None:
        run = self._run
        call, run.streaming = run.streaming, None
        if call is None:
            return
        call.completed = self._chain.unanswered[call.id] = run.stream.end_call(named=self._line.variant.other_fields)
        self._chain.calls[call.id] = call
        if speech := self._voice.audible:
            self._line.trigger("SIM-18", speech.final)  # another reply is being spoken
            self._voice.across_call = not speech.final

    def _end_with_bill(self, status: str, **fields: object) -> Frame:
        input_tokens, output_tokens = 700 + self._line.tokens(), self._line.tokens()
        frame = self._run.stream.end(status, usage=usage(input_tokens, output_tokens), **fields)
        self._run.response.bills.append(Bill(frame, input_tokens, output_tokens))
        return frame

    def _abandon(self, status: Literal["failed", "incomplete"], frame: Frame) -> None:
        """The delegation ends with no result for the voice."""
        chain, response = self._chain, self._run.response
        response.status, response.ended, response.final = status, frame, True
        self._line.trigger("SIM-9", any(call.completed for call in response.calls))
        for call in response.calls:
            call.voided = frame
            chain.unanswered.pop(call.id, None)
        void = {call.id for call in response.calls}
        chain.inbox = [item for item in chain.inbox if item.call_id not in void]
        if request := chain.continuation:
            # An early continuation may have brought more than the void results, and that is still wanted.
            request.prompt = [item for item in request.prompt if item.call_id not in void]
            if request.prompt:
                chain.queue.append(request)
        chain.task = chain.run = chain.continuation = None
        self._voice.filler_due = False
