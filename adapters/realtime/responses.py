"""Responses by id: their text, audio, calls, bills and ends."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from turnlog.adapters import common
from turnlog.adapters.realtime import wire
from turnlog.adapters.realtime.requests import Request
from turnlog.core import events as ev
from turnlog.core import limits
from turnlog.core.adapter import AudioReceived, Ending, Failed, RemotePlayback
from turnlog.core.calls import CallAssembler, Ref
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.realtime.adapter import RealtimeAdapter

_NO_CALLS = CallAssembler("")  # shared by the responses that have ended, which nothing is added to
_LATE_END_SECONDS = 5  # a response's end can follow the next one's start, or never come
_STATUSES = {"cancelled": "interrupted", "incomplete": "incomplete", "failed": "failed"}


@dataclass(slots=True, eq=False)
class _Response:
    id: str
    wire_id: str | None
    answers: ev.Causes
    guessed: Request | None  # taken for ours with no proof
    calls: CallAssembler
    texts: dict[tuple[str | None, int], tuple[int, list[str]]] = field(default_factory=dict)
    audio: dict[str | None, int] = field(default_factory=dict)  # bytes by item
    heard_ms: int | None = None
    truncated: set[str | None] = field(default_factory=set)
    cancelled: bool = False


class Responses:
    def __init__(self, adapter: "RealtimeAdapter") -> None:
        self._adapter = adapter
        self._open: dict[str | None, _Response] = {}
        self._recent: dict[str, _Response] = {}  # may still be playing, and so be cut
        self._ids: dict[str | None, str] = {}
        self._billed: set[str] = set()
        self.active: _Response | None = None
        self.conversation_id: str | None = None

    # Starts and ends

    def created(self, frame: wire.Frame) -> None:
        if frame.response and frame.response.id not in self._ids:
            self._start(frame.response)

    def _start(self, announced: wire.Response) -> _Response:
        adapter, guessed = self._adapter, None
        if request := adapter.requests.claim_by_name(announced.metadata):
            answers = request.causes
        elif not announced.metadata and (explained := adapter.speech.explain_response()) is not None:
            answers = explained
        else:
            guessed = adapter.requests.claim_by_order(announced.metadata)
            answers = guessed.causes if guessed else ()
        adapter.requests.note_rival()
        if earlier := self.active:
            adapter.after(earlier, _LATE_END_SECONDS, lambda: self._end(earlier, "interrupted", inferred=True))
        id = adapter.fresh_id(announced.id or adapter.new_id("resp"))
        self.active = self._open[announced.id] = _Response(id, announced.id, answers, guessed, CallAssembler(id))
        self._recent[id] = self.active
        if len(self._recent) > limits.OPEN_RESPONSES:
            del self._recent[next(iter(self._recent))]
        if announced.id:
            self._ids[announced.id] = id
        adapter.emit(ev.ResponseStarted(id, answers))
        return self.active

    def _find(self, wire_id: str | None) -> _Response | None:
        if response := self._open.get(wire_id):
            return response
        if wire_id is None:
            return self.active
        return None if wire_id in self._ids else self._start(wire.Response(wire_id))

    def done(self, frame: wire.Frame) -> None:
        done = frame.response or wire.Response()
        wire_id = done.id or frame.response_id
        response = self._find(wire_id)
        if id := response.id if response else self._ids.get(wire_id):
            self._bill(id, frame.usage or done.usage)
        if response is None:
            return
        for index, item in enumerate(done.output or ()):
            self._item_done(response, item, index, done.status)
        details = done.status_details if isinstance(done.status_details, wire.StatusDetails) else wire.StatusDetails()
        status, error = _STATUSES.get(done.status or "", "completed"), None
        if status in ("failed", "incomplete"):
            error = details.error.problem if details.error else Problem(details.reason or f"response_{status}")
        elif details.reason == "tool_calls" and not len(response.calls):
            status, error = "failed", Problem("calls_missing", "the response ended in tool calls, but has none")
        elif self._adapter.profile.eager_turns and done.output == [] and (response.texts or response.audio):
            status = "interrupted"  # how xAI reports a barge-in
        self._end(response, status, error)
        if details.error and details.error.fatal:
            self._adapter.emit(Failed(Ending("provider_error", error, "give_up")))

    def _end(
        self,
        response: _Response,
        status: str,
        error: Problem | None = None,
        *,
        inferred: bool = False,
        final: bool = True,
    ) -> None:
        adapter = self._adapter
        adapter.stop_timer(response)
        self._open.pop(response.wire_id, None)
        if self.active is response:
            self.active = None
        adapter.emit(*response.calls.finish(f"the response ended as {error.code if error else status}"))
        adapter.emit(ev.ResponseEnded(response.id, status, response.answers, final, inferred, error))
        response.texts, response.calls = {}, _NO_CALLS
        self._send_truncates(response)
        adapter.requests.resume()
        adapter.speech.response_ended()

    def drop_premature(self, turn_id: str) -> list[str]:
        """The user went on after a reply to them had begun. It will never end; its causes pass to the next."""
        if (response := self.active) and turn_id in response.answers:
            self._end(response, "interrupted", inferred=True, final=False)
            return [*response.answers]
        return []

    def disown(self, name: str | None) -> Request | None:
        """A refusal shows that a response that was taken for ours is the provider's own."""
        for response in self._open.values():
            if (request := response.guessed) and name in (None, request.name):
                response.guessed, response.answers, request.raced = None, (), True
                return request
        return None

    def abandon(self, error: Problem) -> None:
        for response in list(self._open.values()):
            self.cancel(response.id)
            self._end(response, "failed", error, inferred=True)

    def close(self) -> None:
        for response in self._open.values():
            self._adapter.emit(*response.calls.finish("the connection ended"))

    def _bill(self, id: str, bill: wire.Bill | None) -> None:
        if bill is None or bill == wire.Bill() or id in self._billed:
            return
        self._billed.add(id)
        seconds = 0.0
        if total := bill.billable_audio_seconds:  # a running total for the conversation
            memory, key = self._adapter.link.memory, f"seconds {self.conversation_id or self._adapter.link.serial}"
            seconds = max(0.0, total - memory.get(key, 0))
            memory[key] = memory.get(key, 0) + seconds
        self._adapter.emit(ev.UsageReported(bill.for_response(seconds), id))

    # Content

    def audio(self, frame: wire.Frame) -> None:
        data = common.from_base64(frame.delta or "")
        if response := self._find(frame.response_id):
            response.audio[frame.item_id] = response.audio.get(frame.item_id, 0) + len(data)
            self._adapter.events.append(AudioReceived(response.id, data))

    def text(self, frame: wire.Frame) -> None:
        if frame.delta and (response := self._find(frame.response_id)):
            key = (frame.item_id, frame.content_index or 0)
            part, pieces = response.texts.setdefault(key, (len(response.texts), []))
            pieces.append(frame.delta)
            self._adapter.events.append(ev.TextGenerated(response.id, frame.delta, part))

    def text_done(self, frame: wire.Frame) -> None:
        if response := self._find(frame.response_id):
            self._whole_text(response, (frame.item_id, frame.content_index or 0), frame.text or frame.transcript)

    def _whole_text(self, response: _Response, key: tuple[str | None, int], text: str | None) -> None:
        if not text:
            return
        if key not in response.texts and (None, key[1]) in response.texts:
            key = (None, key[1])  # its deltas named no item
        part, pieces = response.texts.setdefault(key, (len(response.texts), []))
        so_far = "".join(pieces)
        if not text.startswith(so_far):
            self._adapter.emit(ev.TextRevised(response.id, text, part))
        elif text != so_far:
            self._adapter.emit(ev.TextGenerated(response.id, text[len(so_far) :], part))
        pieces[:] = [text]

    def item_added(self, frame: wire.Frame) -> None:
        if (item := frame.item) and (response := self._find(frame.response_id)):
            ref = Ref(item.call_id, item.id, frame.output_index)
            if item.type == "function_call":
                self._adapter.emit(*response.calls.open(ref, item.name))
            else:
                response.calls.note_other_item(ref)

    def item_done(self, frame: wire.Frame) -> None:
        if frame.item and (response := self._find(frame.response_id)):
            self._item_done(response, frame.item, frame.output_index, "completed")

    def _item_done(self, response: _Response, item: wire.Item, index: int | None, assumed: str | None) -> None:
        if item.type == "function_call":
            if item.call_id:
                self._adapter.items.issued_calls.add(item.call_id)
            completed = (item.status or assumed) == "completed"
            ref = Ref(item.call_id, item.id, index)
            self._adapter.emit(*response.calls.close(ref, item.name, item.arguments, completed=completed))
        elif item.type == "message" and not response.truncated:
            streamed_elsewhere = response.texts and not any(id == item.id for id, _ in response.texts)
            for number, part in enumerate(item.content or ()):
                text = part.text or part.transcript
                if not (streamed_elsewhere and any("".join(pieces) == text for _, pieces in response.texts.values())):
                    self._whole_text(response, (item.id, number), text)

    def arguments(self, frame: wire.Frame) -> None:
        if response := self._find(frame.response_id):
            ref = Ref(frame.call_id, frame.item_id, frame.output_index)
            if frame.type.endswith(".delta"):
                self._adapter.emit(*response.calls.extend(ref, frame.delta or ""))
            else:
                self._adapter.emit(*response.calls.restate(ref, frame.name, frame.arguments))

    def note_gap(self) -> None:
        for response in self._open.values():
            response.calls.note_gap()

    # Stopping

    def cancel(self, id: str) -> None:
        if (response := self.active) and response.id == id and not response.cancelled:
            response.cancelled = True
            named = {"response_id": response.wire_id} if response.wire_id else {}
            self._adapter.write({"type": "response.cancel"} | named)

    def truncate(self, id: str, heard_ms: int) -> None:
        if response := self._recent.get(id):
            response.heard_ms = heard_ms
            if self._adapter.profile.truncate_while_open or response.wire_id not in self._open:
                self._send_truncates(response)

    def _send_truncates(self, response: _Response) -> None:
        """Each item is cut where the listener stopped, and never past the audio received for it."""
        if (left := response.heard_ms) is None:
            return
        for number, (item_id, size) in enumerate(response.audio.items(), 1):
            length = int(size / self._adapter.setup.output_format.bytes_per_ms)
            may_grow = number == len(response.audio) and response.wire_id in self._open
            if item_id and item_id not in response.truncated and (left < length or may_grow):
                response.truncated.add(item_id)
                frame = {"item_id": item_id, "content_index": 0, "audio_end_ms": min(left, length)}
                self._adapter.write({"type": "conversation.item.truncate", **frame})
            left = max(0, left - length)

    def truncated(self, frame: wire.Frame) -> None:
        """Someone else cut an item: the client that we follow, or the provider on an attached call."""
        for response in self._recent.values():
            owns = frame.item_id in response.audio or any(id == frame.item_id for id, _ in response.texts)
            if owns and response.heard_ms is None and frame.item_id not in response.truncated:
                response.truncated.add(frame.item_id)
                audio_ms = int(sum(response.audio.values()) / self._adapter.setup.output_format.bytes_per_ms)
                self._adapter.emit(ev.PlaybackCut(response.id, int(frame.audio_end_ms or 0), audio_ms))

    def remote_playback(self, frame: wire.Frame) -> None:
        if id := self._ids.get(frame.response_id):
            self._adapter.emit(RemotePlayback(id, frame.type.endswith(".started")))
