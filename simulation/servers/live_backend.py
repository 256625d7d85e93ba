"""GPT-Live's backend: one chain of responses, which works on one delegation at a time.

Its text goes to the voice, not to the caller, so its responses have no `words` and are final only when they fail.
"""

import json
from collections.abc import Sequence
from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live_schema import CallOutput, InputImage, Message, Refused
from turnlog.simulation.servers.live_state import Backend, Run, Task
from turnlog.simulation.servers.live_stream import Stream, usage
from turnlog.simulation.servers.live_voice import LiveVoice, is_unasked
from turnlog.simulation.servers.truth import Bill, Call, Frame, Item, ItemKind, Json

REPORTED_ITEM_CAP = (128, 32_768)  # items and bytes
ROLE_KINDS: dict[str, ItemKind] = {
    "user": "text",
    "assistant": "assistant",
    "developer": "context",
    "system": "context",
}
_FAILURE = {"code": "server_error", "message": "The backend could not finish the response."}


class LiveBackend(LiveVoice):
    barrier_code: str
    tolerates_repeated_output: bool
    item_cap: tuple[int, int] | None
    cap_frees_consumed: bool

    @property
    def tools(self) -> dict[str, Json]:
        declared = self._session.backend_settings.get("tools", ())
        return {tool["name"]: tool.get("parameters") or {} for tool in declared if tool["type"] == "function"}

    # Moves

    @move(lambda self: self._ticking and not self._session.caller.turn and self._spoken_turns, weight=4)
    def delegate(self) -> None:
        """The voice hands on the spoken turns that it has not answered. A busy backend keeps them waiting."""
        voice, turns = self._voice, self._spoken_turns
        voice.due = [item for item in voice.due or () if item not in turns] or None
        voice.delegated.update(turns)
        self._catch_up_with_caller()
        self._trigger("SIM-2b")
        if not self._session.backend_settings:
            task = Task(turns, asked=False)
            self._announce(task, target="client")
            voice.client_tasks[task.id] = turns
            return
        idle = not (self._backend.task or self._backend.queue or self._backend.unanswered)
        self._backend.queue.append(Task(turns, asked=False))
        if idle:
            self.backend_begin()

    @move(lambda self: self._backend_is_due, weight=8)
    def backend_begin(self) -> None:
        """Begin the continuation that was asked for, or else the next delegation."""
        backend = self._backend
        if backend.task and backend.continuation:
            # Calls that came after an early request have had their outputs by now.
            backend.task.prompt += backend.continuation.prompt + self._take_inbox(only="tool_result")
        task = backend.task or backend.queue.popleft()
        requested = task.asked or backend.continuation is not None
        backend.task, backend.continuation = task, None
        self._start_run(task, requested=requested)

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

    @move(lambda self: self._backend.task and self._backend.unanswered and self._can_run_on, weight=1)
    def call_in_further_response(self) -> None:
        """While a call is unanswered, begin another response under the same delegation, and call again in it."""
        assert self._backend.task, "there is no delegation"
        self._trigger("F13")
        self._start_run(self._backend.task, requested=False)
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

    @move(lambda self: self._backend.run, weight=6)
    def backend_finish(self, text: str | None = None) -> None:
        """Complete the backend's response. With no calls in it, that settles the delegation, and speech is due."""
        run = self._run
        self._end_call()
        if not run.response.calls:
            run.stream.write(f"msg_{self._serial()}", text or self._word("b"))
            self._backend.task = None
            self._owe(run.task.prompt)
        run.response.ended = self._end_with_bill("completed", completed_at=int(self.now))
        run.response.status = "completed"
        self._backend.run = None

    @move(lambda self: self._backend.run, weight=1, fault=True)
    def backend_fail(self) -> None:
        """End the backend's response as failed, with no usage. Its calls are void."""
        self._abandon("failed", self._run.stream.end("failed", error=_FAILURE))

    @move(lambda self: self._backend.run, weight=1, fault=True)
    def backend_fail_after_error(self) -> None:
        """Send a nested `error`, and then fail."""
        self._run.stream.error(_FAILURE)
        self.backend_fail()

    @move(lambda self: self._backend.run, weight=1, fault=True)
    def backend_stop_short(self) -> None:
        """End the backend's response as incomplete, with usage. Its calls are void."""
        details = {"reason": "max_output_tokens"}
        self._abandon("incomplete", self._end_with_bill("incomplete", incomplete_details=details))

    @move(lambda self: self._backend.run, weight=1, fault=True)
    def backend_fail_without_terminal(self) -> None:
        """Fail with only a top-level error, which names no delegation. The response's calls are void."""
        self._abandon("failed", self._error(None, "Responses handoff incomplete.", kind="server_error"))

    # The client's commands

    def _create_item(self, item: Message | CallOutput, size: int) -> None:
        backend = self._backend
        items = [self._result(item)] if isinstance(item, CallOutput) else self._parts(item)
        self._need_backend(items)
        if self.item_cap:
            most_items, most_bytes = self.item_cap
            if len(backend.item_sizes) >= most_items or sum(backend.item_sizes) + size > most_bytes:
                raise Refused("response_input_buffer_full", "No room for the item.", items=items, knowable=False)
        if isinstance(item, CallOutput):
            backend.inbox += items if self._answer_call(item.call_id, items) else []
        elif texts := [part for part in items if part.kind == "text"]:
            self._note_text()
            backend.inbox += texts
        backend.item_sizes.append(size)
        for part in items:
            self._join(part)

    def _create_response(self, event_id: str | None) -> None:
        backend = self._backend
        self._need_backend([])
        if backend.unanswered:
            # If the client could have known of any of these calls, it could have known of the oldest.
            oldest = next(iter(backend.unanswered.values()))
            raise Refused(
                self.barrier_code, f"Outputs are missing for {', '.join(backend.unanswered)}.", warning=oldest
            )
        if backend.continuation and not any(item.kind == "text" for item in backend.inbox):
            raise Refused("response_already_requested", "The continuation has been requested already.")
        request = Task(self._take_inbox(only="text" if backend.continuation else None), event_id)
        has_results = any(item.kind == "tool_result" for item in request.prompt)
        if backend.task and has_results and (not backend.run or backend.run.response.calls):
            backend.continuation = request
        else:
            backend.queue.append(request)

    def _need_backend(self, items: list[Item]) -> None:
        if not self._session.backend_settings:
            raise Refused("invalid_value", "This command needs Responses delegation.", "type", items=items)

    def _result(self, item: CallOutput) -> Item:
        return self._item(
            "tool_result", item.output if isinstance(item.output, str) else json.dumps(item.output), item.call_id
        )

    def _parts(self, message: Message) -> list[Item]:
        kind = ROLE_KINDS[message.role]
        if isinstance(message.content, str):
            return [self._item(kind, message.content)]
        return [
            self._item("image", part.image_url.rpartition("base64,")[2])
            if isinstance(part, InputImage)
            else self._item(kind, part.text)
            for part in message.content
        ]

    def _answer_call(self, call_id: str, items: list[Item]) -> bool:
        """Whether the output answers an open call; false for a repeat that is tolerated."""
        if self._backend.unanswered.pop(call_id, None):
            return True
        call = self._backend.calls.get(call_id)
        if call is None or call.voided:
            warning = call.voided if call else None
            raise Refused("invalid_value", f"No call {call_id} is open.", "item.call_id", items=items, warning=warning)
        if not self.tolerates_repeated_output:
            raise Refused("invalid_value", f"Call {call_id} has its output already.", "item.call_id", items=items)
        return False

    def _note_text(self) -> None:
        task, run, speech = self._backend.task, self._backend.run, self._audible
        self._trigger("8763c #3", (task and not task.asked) or (speech and is_unasked(speech)))
        if run and self._was_read(run.response.shown):
            content = [speech.shown if speech else None, *(call.completed for call in run.response.calls)]
            self._trigger("SIM-2a", not any(map(self._was_read, content)))

    def _was_read(self, frame: Frame | None) -> bool:
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self.sent_tick

    # The chain

    @property
    def _backend(self) -> Backend:
        return self._session.backend

    @property
    def _run(self) -> Run:
        assert self._backend.run, "the backend is not generating"
        return self._backend.run

    @property
    def _spoken_turns(self) -> list[Item]:
        """Due turns that have not been through a delegation."""
        return [item for item in self._voice.due or () if item.kind == "speech" and item not in self._voice.delegated]

    @property
    def _backend_is_due(self) -> bool:
        backend = self._backend
        return not (backend.run or backend.unanswered) and bool(backend.continuation if backend.task else backend.queue)

    @property
    def _backend_is_unusable(self) -> bool:
        return self._session.backend_settings.get("model") == "no-such-model"

    @property
    def _parallel_calls(self) -> bool:
        return self._session.backend_settings.get("parallel_tool_calls") is not False

    @property
    def _has_tools(self) -> bool:
        return bool(self.tools) and self._session.backend_settings["tool_choice"] != "none"

    @property
    def _can_call(self) -> bool:
        run = self._backend.run
        return run is not None and self._has_tools and (self._parallel_calls or not run.response.calls)

    @property
    def _can_run_on(self) -> bool:
        backend = self._backend
        return self._has_tools and not (backend.run or backend.continuation or self._backend_is_unusable)

    def _take_inbox(self, only: ItemKind | None) -> list[Item]:
        taken = [item for item in self._backend.inbox if only in (None, item.kind)]
        self._backend.inbox = [item for item in self._backend.inbox if item not in taken]
        return taken

    def _announce(self, task: Task, **delegation: str) -> Frame:
        task.id = f"item_{self._serial()}"
        self._voice.filler_due = True
        return self._emit(
            "session.delegation.created",
            None if self.azure else task.event_id,
            offset_ms=self._session.grid_ms,
            delegation={"id": task.id, "type": "delegation", **delegation},
        )

    def _start_run(self, task: Task, *, requested: bool) -> None:
        backend, response_id = self._backend, f"resp_{self._serial()}"
        response = self._respond(task.prompt, response_id)
        response.requested, response.final = requested, False
        if not task.id:
            response.shown = self._announce(task, response_id=response_id, target="responses")

        def forward(event: Json) -> Frame:
            return self._emit("response.event", delegation_id=task.id, event=event)

        stream = Stream(forward, response_id, backend.last_response_id, self._session.backend_settings, self.now)
        backend.run, backend.last_response_id = Run(task, response, stream), response_id
        if self.cap_frees_consumed:
            backend.item_sizes.clear()
        if self._backend_is_unusable:
            first = self._error("model_not_found", "The backend model does not exist.")
            self._abandon("failed", first)
        else:
            first = stream.open()
        response.shown = response.shown or first

    def _default_call(self) -> tuple[str, Json]:
        return next(iter(self.tools)), {"key": self._word("k")}

    def _start_call(self, name: str, arguments: Json, wire_arguments: str) -> Call:
        run = self._run
        self._end_call()
        call = run.streaming = Call(f"call_{self._serial()}", name, arguments)
        run.response.calls.append(call)
        run.stream.start_call(f"fc_{self._serial()}", call.id, name, wire_arguments)
        return call

    def _end_call(self) -> None:
        run = self._run
        call, run.streaming = run.streaming, None
        if call is None:
            return
        call.completed = self._backend.unanswered[call.id] = run.stream.end_call()
        self._backend.calls[call.id] = call
        if speech := self._audible:
            self._trigger("SIM-18", speech.final)  # another reply is being spoken
            self._voice.across_call = not speech.final

    def _end_with_bill(self, status: str, **fields: object) -> Frame:
        input_tokens, output_tokens = 700 + self._serial(), self._serial()
        frame = self._run.stream.end(status, usage=usage(input_tokens, output_tokens), **fields)
        self._run.response.bills.append(Bill(frame, input_tokens, output_tokens))
        return frame

    def _abandon(self, status: Literal["failed", "incomplete"], frame: Frame) -> None:
        """The delegation ends with no result for the voice."""
        backend, response = self._backend, self._run.response
        response.status, response.ended, response.final = status, frame, True
        self._trigger("SIM-9", any(call.completed for call in response.calls))
        for call in response.calls:
            call.voided = frame
            backend.unanswered.pop(call.id, None)
        void = {call.id for call in response.calls}
        backend.inbox = [item for item in backend.inbox if item.call_id not in void]
        if request := backend.continuation:
            # An early continuation may have brought more than the void results, and that is still wanted.
            request.prompt = [item for item in request.prompt if item.call_id not in void]
            if request.prompt:
                backend.queue.append(request)
        backend.task = backend.run = backend.continuation = None
        self._voice.filler_due = False
