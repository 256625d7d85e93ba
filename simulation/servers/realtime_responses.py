"""The third layer of a Realtime server: a response's life, from its request to its `response.done`."""

from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime_output import OutputLayer, Reply
from turnlog.simulation.servers.realtime_rules import Refused
from turnlog.simulation.servers.realtime_shapes import merged
from turnlog.simulation.servers.truth import Bill, Frame, Item, Json, Response, Truth

Ending = Literal["completed", "cancelled", "incomplete", "failed"]
ALREADY_ACTIVE = "conversation_already_has_active_response"


class ResponseLayer(OutputLayer):
    def __init__(
        self,
        truth: Truth | None = None,
        *,
        lifetime: float = 3600,
        echoes_metadata: bool = True,
        refusal_names_request: bool = True,
        early_cancel_misses: bool = True,
    ) -> None:
        super().__init__(truth, lifetime=lifetime)
        self.echoes_metadata = echoes_metadata
        self.refusal_names_request = refusal_names_request
        self.early_cancel_misses = early_cancel_misses
        self._was_asked = False

    def _reset(self) -> None:
        super()._reset()
        self._replies: list[Reply] = []  # due or under way; all but one are out of band
        self._latest: Reply | None = None  # the last to begin
        self._last_done: Json | None = None
        self._delaying_done = self._delaying_refusal = False
        self._late_ends: list[Reply] = []
        self._late_refusals: list[tuple[Refused, Json]] = []

    def disconnect(self) -> None:
        if self.open and (self._replies or (self._latest and not _read(self._latest.record.ended))):
            self._trigger("SIM-1")
        if active := self._active:
            self._half_answered = active.record.answers
        super().disconnect()
        self._reset()

    @property
    def _active(self) -> Reply | None:
        return next((reply for reply in self._replies if not reply.out_of_band), None)

    @property
    def _due(self) -> Reply | None:
        return next((reply for reply in self._replies if not reply.begun), None)

    @property
    def _current(self) -> Reply | None:
        return next((reply for reply in self._replies if reply.begun), None)

    @property
    def _under_way(self) -> Reply:
        if reply := self._current:
            return reply
        raise RuntimeError("No response is under way: one must be due, and then `begin`.")

    @property
    def generating(self) -> Response | None:
        return reply.record if (reply := self._current) else None

    def proceed(self) -> bool:
        if self._due:
            self.begin()
        elif reply := self._current:
            if reply.outputs:
                self.finish()
            else:
                self.say()
        elif self._late_ends:
            self.release_done()
        elif self._late_refusals:
            self.release_refusal()
        elif self._playing:
            self.playback_ends()
        else:
            return False
        return True

    # Moves

    @move(lambda self: self._due, weight=8)
    def begin(self) -> None:
        if not (reply := self._due):
            raise RuntimeError("No response is due.")
        self._begin(reply)

    @move(lambda self: self._current and not self._current.open_calls, weight=8)
    def say(self, text: str | None = None, ms: int = 200) -> None:
        reply = self._under_way
        if text is None:
            text = (" " if reply.record.words else "") + self._word("w")
        output = reply.message or self._open_message(reply)
        if reply.settings.speaks:
            frame = self._speak(reply, output, text, ms)
            output.streamed_ms += ms
            output.entry.audio_ms = output.streamed_ms
            self._has_spoken = True
        else:
            frame = self._emit("response.output_text.delta", **self._place(reply, output), delta=text)
        output.text += text
        reply.record.words.append((frame, text))
        reply.first_content = reply.first_content or frame

    @move(lambda self: self._current and self._current.message and not self._current.open_calls, weight=1)
    def end_message(self) -> None:
        """Close the message under way, so that further words make a second one in the same response."""
        reply = self._under_way
        if reply.message:
            self._close_output(reply, reply.message, "completed")

    @move(lambda self: self._current and self._current.outputs, weight=6)
    def finish(self, usage: Json | None = None) -> None:
        reply = self._under_way
        reply.usage = usage
        self._end(reply, "completed")

    @move(lambda self: self._current and not self._current.outputs, weight=1, fault=True)
    def finish_empty(self) -> None:
        """Complete a response that holds nothing."""
        self._trigger("empty_response")
        self.finish()

    @move(lambda self: self._current and self._current.outputs, weight=1, fault=True)
    def cut_short(self, reason: str = "max_output_tokens") -> None:
        """End the response as incomplete. The other reason is `content_filter`."""
        self._trigger("incomplete_response")
        self._end(self._under_way, "incomplete", reason=reason)

    @move(lambda self: self._current and not self._current.outputs, weight=1, fault=True)
    def fail(self, code: str | None = None, kind: str = "server_error") -> None:
        """End the response as failed, with zero usage and no error frame."""
        self._fail(self._under_way, code, kind)

    @move(lambda self: self._active and not self._delaying_done, weight=1, fault=True)
    def delay_next_done(self) -> None:
        """Keep back the `response.done` of the next response to be cancelled."""
        self._delaying_done = True

    @move(lambda self: self._late_ends, weight=2)
    def release_done(self) -> None:
        reply = self._late_ends.pop(0)
        if reply is not self._latest:
            self._trigger("8801")
        self._report(reply)

    @move(lambda self: self._last_done, weight=1, fault=True)
    def repeat_done(self) -> None:
        """Send the last `response.done` once more."""
        if self._last_done is None:
            raise RuntimeError("There is no `response.done` to repeat.")
        self._trigger("8801")
        self._emit("response.done", **self._last_done)
        self._last_done = None

    @move(lambda self: self._active and not self._delaying_refusal, weight=1, fault=True)
    def delay_next_refusal(self) -> None:
        """Keep back the next refusal of a second active response."""
        self._delaying_refusal = True

    @move(lambda self: self._late_refusals, weight=2)
    def release_refusal(self) -> None:
        self._trigger("late_refusal")
        super()._refuse(*self._late_refusals.pop(0))

    @move(lambda self: self._playing and self._playing not in self._replies, weight=4)
    def playback_ends(self) -> None:
        """On a sideband, the caller has heard the whole response."""
        self._stop_playing("stopped")

    # Client frames

    def _on_response_create(self, frame: Json) -> None:
        request = frame.get("response") or {}
        if not self._was_asked:
            self._was_asked = True
            rival = self._active or self._latest
            if rival and not self._had_read(rival.record.shown):
                self._trigger("SIM-24")
        if request.get("conversation") == "none":
            self._schedule(request, [])
        else:
            self._request(request)

    def _request(self, request: Json) -> None:
        if active := self._active:
            self._trigger("F1")
            # A client knows of its own requests, and of the server's responses once it has read their start.
            theirs = active.request is None
            message = f"Conversation already has an active response in progress: {active.record.id}."
            raise Refused(
                ALREADY_ACTIVE, message, None, active.record.shown if theirs else None, active.begun or not theirs
            )
        self._schedule(request, self._unanswered or self._half_answered)
        self._unanswered, self._half_answered = [], []

    def _refuse(self, refused: Refused, frame: Json) -> None:
        if refused.code == ALREADY_ACTIVE and not self.refusal_names_request:
            frame = {"type": frame["type"]}
        if refused.code == ALREADY_ACTIVE and self._delaying_refusal:
            self._delaying_refusal = False
            self._late_refusals.append((refused, frame))
        else:
            super()._refuse(refused, frame)

    def _on_response_cancel(self, frame: Json) -> None:
        id = frame.get("response_id")
        reply = next((reply for reply in self._replies if reply.record.id == id), None) if id else self._active
        if reply and (reply.begun or not self.early_cancel_misses):
            self._cancel(reply, "client_cancelled")
            return
        code = "response_cancel_not_found" if id and self._active else "response_cancel_not_active"
        message = "Cancellation failed: no active response found."
        if reply:
            raise Refused(code, message, knowable=False)
        latest = self._latest.record if self._latest else None
        over = next((known for known in reversed(self.truth.responses) if known.id == id), None) if id else latest
        if over is None or over.connection != self.connection:
            raise Refused(code, message)
        if over.status == "completed":
            self._trigger("SIM-10")
        raise Refused(code, message, None, over.ended, over.ended is not None)

    def _on_output_audio_buffer_clear(self, frame: Json) -> None:
        if self.call_id is None:
            raise Refused("invalid_value", "Only a WebRTC or SIP call has an output audio buffer.", "type")
        self._stop_playing("cleared")

    def _joined(self, item: Item) -> None:
        super()._joined(item)
        if item.kind != "text":
            return
        latest, active = self._latest, self._active
        if latest and self._had_read(latest.record.shown):
            if not self._had_read(latest.first_content) and not self._had_read(latest.record.ended):
                self._trigger("SIM-2a")
            if latest is active and active.outputs:
                self._trigger("F1")
        if active and active.request is None:
            self._trigger("8763c #3")

    # A response's life

    def _schedule(self, request: Json | None, answers: list[Item]) -> Reply:
        session = merged(self.session, request) if request else self.session
        settings = self.SHAPES.settings(session) if request else self.settings
        record = Response(self.connection, [], list(answers), self._id("resp"), requested=request is not None)
        reply = Reply(record, request, session, settings)
        self._replies.append(reply)
        return reply

    def _begin(self, reply: Reply) -> None:
        record = reply.record
        record.saw = self._context(reply.request or {})
        record.answers = [item for item in record.answers if item in record.saw]
        self.truth.responses.append(record)
        if not reply.out_of_band:
            self.conversation.append(record)
            self._latest = reply
        record.shown = self._emit("response.created", **self._describe(reply, "in_progress", []))
        if reply.request is None:
            self._trigger("SIM-2b")

    def _context(self, request: Json) -> list[Item]:
        facts = self.conversation
        if "input" in request:
            named = (self._entries.get(str(item.get("id"))) for item in request["input"])
            facts = [fact for entry in named if entry for fact in entry.facts]
        return [fact for fact in facts if isinstance(fact, Item)]

    def _cancel(self, reply: Reply, reason: str) -> None:
        if not reply.begun:
            self._begin(reply)
        if reply in self._replies:
            self._end(reply, "cancelled", reason=reason)

    def _fail(self, reply: Reply, code: str | None, kind: str) -> None:
        self._trigger("F17")
        self._end(reply, "failed", error={"type": kind, "code": code, "message": "The response was not generated."})

    def _end(self, reply: Reply, status: Ending, **details: object) -> None:
        for output in reply.outputs:
            if output.open:
                self._close_output(reply, output, "completed" if status == "completed" else "incomplete")
        reply.details = {"type": status, **details} if details else None
        self._retire(reply, status)
        if status == "cancelled" and self._delaying_done:
            self._delaying_done = False
            self._late_ends.append(reply)
        else:
            self._report(reply)

    def _retire(self, reply: Reply, status: Ending) -> None:
        self._replies.remove(reply)
        reply.record.status = status
        if not reply.out_of_band:
            self._half_answered = [] if status == "completed" else reply.record.answers

    def _report(self, reply: Reply, status: str | None = None) -> Frame:
        record = reply.record
        usage = reply.usage = self._usage(reply)
        output = [self.SHAPES.final_item(output.entry.item) for output in reply.outputs if not output.open]
        self._last_done = self._describe(reply, status or record.status, output)
        record.ended = frame = self._emit("response.done", **self._last_done)
        record.bills.append(Bill(frame, usage["input_tokens"], usage["output_tokens"]))
        return frame

    def _usage(self, reply: Reply) -> Json:
        scale = 0 if reply.record.status == "failed" else self._serial()
        return reply.usage or self.SHAPES.usage(scale, reply.settings.speaks)

    def _describe(self, reply: Reply, status: str, output: list[Json]) -> Json:
        body = {
            "id": reply.record.id,
            "status": status,
            "status_details": reply.details,
            "output": output,
            "usage": reply.usage,
            "metadata": reply.request.get("metadata") if reply.request and self.echoes_metadata else None,
        }
        return self.SHAPES.response(body, reply.session, None if reply.out_of_band else self._conversation_id)


def _read(frame: Frame | None) -> bool:
    return frame is not None and frame.read
