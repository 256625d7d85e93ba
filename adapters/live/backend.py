"""Delegated work: the backend's responses, their calls, and the barrier that all open calls make."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from turnlog.adapters.live import wire
from turnlog.core import events as ev
from turnlog.core.adapter import DELEGATE
from turnlog.core.calls import CallAssembler, Ref
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.live.adapter import LiveAdapter

_TERMINALS = {"response.completed": "completed", "response.failed": "failed", "response.incomplete": "failed"}
_LAST_WORD_SECONDS = 0.3
_TERMINAL_SECONDS = 2  # after an error; some failures get no terminal at all


@dataclass(slots=True, eq=False)
class _Work:
    id: str
    wire_id: str | None
    delegation: str | None
    answers: list[str]
    assembler: CallAssembler
    calls: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Request:
    name: str | None
    causes: ev.Causes
    continues: bool
    crossed: bool = False  # a call was made after it was sent


class Backend:
    def __init__(self, adapter: "LiveAdapter") -> None:
        self._adapter = adapter
        self._working: list[_Work] = []
        self._ids: dict[str, str] = {}
        self._billed: set[str] = set()
        self._requests: list[_Request] = []
        self._echoed = False  # this server returns our event ids, so work without one is not from our request
        # An attached call keeps its open calls when we reconnect.
        self.open_calls: set[str] = adapter.link.memory.setdefault("calls", set()) if adapter.setup.call_id else set()
        self.client_work: set[str] = set()
        self._paused: dict[str | None, list[str]] = {}  # the calls of delegations that await a continuation

    @property
    def ready(self) -> bool:
        # New work that we asked for may be queued behind a delegation that awaits its continuation.
        return not (self._working or self.open_calls) and (bool(self._paused) or not self._requests)

    @property
    def needs_continuation(self) -> bool:
        return bool(self._paused) and self.ready

    def in_hand(self) -> list[str]:
        working = [cause for work in self._working for cause in (*work.answers, work.id)]
        paused = [call for calls in self._paused.values() for call in calls]
        return [*working, *paused, *self.client_work, *(cause for r in self._requests for cause in r.causes)]

    def request(self, causes: ev.Causes, name: str | None) -> None:
        self._requests.append(_Request(name, causes, continues=bool(self._paused)))
        self._paused.clear()
        self._adapter.write({"type": "response.create", "event_id": name})

    def refused(self, name: str | None, error: Problem) -> bool:
        barrier = error.code.endswith("outputs_required")
        request = next((r for r in self._requests if r.name == name or (barrier and not name)), None)
        crossed = barrier and request is not None and request.crossed
        if request is None or (barrier and not name and not crossed):
            return barrier  # it is about an earlier request, which a further response was taken to answer
        self._requests.remove(request)
        if crossed:
            self._adapter.emit(ev.RequestLapsed(request.causes, error.code))  # a call crossed it on the wire
        else:
            self._adapter.emit(ev.ReplyGivenUp(request.causes, "refused", error))
        return True

    def delegated(self, frame: wire.Frame) -> None:
        adapter = self._adapter
        if (delegation := frame.delegation) is None:
            return
        if delegation.target == "client":
            self._hand_to_app(delegation.id, frame.offset_ms or 0)
            return
        request = next((r for r in self._requests if r.name and r.name == frame.client_event_id), None)
        if not frame.client_event_id:  # Azure echoes no id, and another client may have given none
            request = next((r for r in self._requests if adapter.profile.azure or not r.name), None)
        self._echoed |= bool(frame.client_event_id)
        causes = list(request.causes) if request else adapter.voice.delegated(frame.offset_ms or 0)
        if not (request or causes or self._echoed):  # some gateways strip the id
            request = next((r for r in self._requests if not r.continues), None)
            causes = list(request.causes) if request else []
        if request:
            self._requests.remove(request)
        self._start(delegation.response_id, delegation.id, causes)

    def _hand_to_app(self, id: str, offset_ms: float) -> None:
        """The app's handler runs as a tool would: once, under a timeout, with its result in the log."""
        if self._adapter.setup.delegate:
            work = self._start(None, id, self._adapter.voice.delegated(offset_ms))
            # A delegation has no task text, and the user's last word can trail it.
            self._adapter.after(work, _LAST_WORD_SECONDS, lambda: self._call_app(work, id))

    def _call_app(self, work: _Work, id: str) -> None:
        self._working.remove(work)
        self.client_work.add(id)
        self._adapter.emit(ev.CallAssembled(work.id, id, DELEGATE, {}))
        self._adapter.emit(ev.ResponseEnded(work.id, "completed", tuple(work.answers)))

    def _start(self, wire_id: str | None, delegation: str | None, answers: list[str]) -> _Work:
        id = self._adapter.fresh_id(wire_id or self._adapter.new_id("work"))
        self._working.append(work := _Work(id, wire_id, delegation, answers, CallAssembler(id)))
        if wire_id:
            self._ids[wire_id] = id
        self._adapter.emit(ev.ResponseStarted(id, tuple(answers), backend=True))
        return work

    def event(self, frame: wire.Frame) -> None:
        if (event := frame.event) is None:
            return
        wire_id = event.response.id if event.response else None
        # Item events name no response: they belong to their delegation's latest one.
        owned = [work for work in self._working if frame.delegation_id in (None, work.delegation)]
        named = next((work for work in self._working if wire_id and work.wire_id == wire_id), None)
        work = named or (owned[-1 if frame.delegation_id else 0] if owned else None)
        if event.type == "response.created" and wire_id and wire_id not in self._ids:
            self._created(wire_id, frame.delegation_id, work)
        elif event.type in _TERMINALS and event.response:
            self._terminal(named if wire_id in self._ids else work, event.response, _TERMINALS[event.type])
        elif event.type == "error":
            self.suspect(Problem(event.code or "backend_error", event.message or ""))
        elif work:
            self._content(work, event)

    def _created(self, wire_id: str, delegation: str | None, announced: _Work | None) -> None:
        if announced and announced.wire_id is None:
            announced.wire_id, self._ids[wire_id] = wire_id, announced.id
            return
        causes: list[str] = []
        if not self.open_calls and self._requests:
            request = next((request for request in self._requests if request.continues), self._requests[0])
            self._requests.remove(request)
            causes = list(request.causes)
        self._start(wire_id, delegation, causes)

    def _content(self, work: _Work, event: wire.BackendEvent) -> None:
        item, calls, events = event.item or wire.Item(), work.assembler, []
        ref = Ref(item.call_id, item.id or event.item_id, event.output_index)
        if event.type == "response.output_text.delta" and event.delta:
            self._adapter.emit(ev.TextGenerated(work.id, event.delta, channel="backend"))
        elif event.type == "response.output_item.added" and item.type != "function_call":
            calls.note_other_item(ref)
        elif event.type == "response.output_item.added":
            events = calls.open(ref, item.name)
        elif event.type == "response.function_call_arguments.delta":
            events = calls.extend(ref, event.delta or "")
        elif event.type == "response.function_call_arguments.done":
            events = calls.restate(ref, event.name, event.arguments)
        elif event.type == "response.output_item.done" and item.type == "function_call":
            events = calls.close(ref, item.name, item.arguments, completed=item.status in (None, "completed"))
        self._note_calls(work, events)

    def note_gap(self) -> None:
        for work in self._working:
            work.assembler.note_gap()

    def _note_calls(self, work: _Work, events: list[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.CallAssembled | ev.CallRejected) and event.call_id:
                work.calls.append(event.call_id)
                self.open_calls.add(event.call_id)
                for request in self._requests:
                    request.crossed = True
        self._adapter.emit(*events)

    def _terminal(self, work: _Work | None, response: wire.Response, status: str) -> None:
        id = work.id if work else self._ids.get(response.id or "")
        if id and response.usage and id not in self._billed:
            self._billed.add(id)
            model = (
                f"{'azure' if self._adapter.profile.azure else 'openai'}:{response.model}" if response.model else None
            )
            self._adapter.emit(ev.UsageReported(response.usage.usage(), id, model))
        if work and status == "completed":
            self._end(work, None)
        elif work:
            reason = response.incomplete_details.reason if response.incomplete_details else None
            self._end(work, response.error.problem if response.error else Problem(reason or "backend_failed"))

    def _end(self, work: _Work, error: Problem | None) -> None:
        adapter = self._adapter
        self._working.remove(work)
        adapter.stop_timer(work)
        self._note_calls(work, work.assembler.finish(f"the response ended as {error.code if error else 'completed'}"))
        to_be_spoken = not error and not len(work.assembler)
        status = "failed" if error else "completed"
        adapter.emit(ev.ResponseEnded(work.id, status, tuple(work.answers), final=not to_be_spoken, error=error))
        if error:
            if adapter.voice.turn and adapter.voice.turn.id in work.answers:
                adapter.voice.end_turn()  # that turn is settled, so further words need a reply of their own
            self.open_calls.difference_update(work.calls)
            self._paused.pop(work.delegation, None)  # it has failed, so a request for its earlier calls is new work
            adapter.emit(*(ev.CallVoided(call, "failed", error) for call in work.calls))
        elif work.calls:
            self._paused.setdefault(work.delegation, []).extend(work.calls)
        elif to_be_spoken:
            adapter.voice.owe([*work.answers, work.id])

    def suspect(self, error: Problem) -> None:
        """An error that names no delegation. If the running response gets no terminal, it was that one's end."""
        if self._working:
            work = self._working[0]
            seconds = 0 if "handoff incomplete" in error.message.lower() else _TERMINAL_SECONDS
            self._adapter.after(work, seconds, lambda: self._end(work, error))
        elif self._requests:
            request = self._requests[0]
            self._adapter.after(request, _TERMINAL_SECONDS, lambda: self.refused(request.name, error))

    def abandon(self, error: Problem) -> None:
        self._requests.clear()
        self._paused.clear()
        for work in self._working.copy():
            self._end(work, error)

    def close(self) -> None:
        for work in self._working:
            self._adapter.emit(*work.assembler.finish("the connection ended"))
