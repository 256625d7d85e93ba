"""A response's life.

    due ─► under way ─► retired ─► reported, by its `response.done`

It falls due at a request, or when voice detection commits a turn, and from then on it is *active*: a second request is
refused, although the client cannot know of it before `response.created`. The report of a cancelled response can be
kept back until the next one has begun, and so can a refusal (both seen of OpenAI).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Line
from turnlog.simulation.servers.realtime.output import Outputs, Reply
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.realtime.shapes import merged, reasons
from turnlog.simulation.servers.truth import Bill, Frame, Item, Json, Response

Ending = Literal["completed", "cancelled", "incomplete", "failed"]
ALREADY_ACTIVE = "conversation_already_has_active_response"


class TurnedDown(Refused):
    """For no fault of the client's."""


class Responses:
    def __init__(self, line: Line, items: Items, outputs: Outputs) -> None:
        self._line, self._items, self._outputs = line, items, outputs
        items.watchers.append(self._note_joined)
        self.watchers: list[Callable[[], None]] = []  # told when a response has ended
        self.done_was_repeated = False
        self.replies: list[Reply] = []  # due or under way; all but one are out of band
        self.latest: Reply | None = None  # the last to begin
        self._last_done: Json | None = None
        self._delaying_done = self._delaying_refusal = False
        self._overloads = 0  # how many more responses fail as they begin
        self._turning_down: tuple[str, str] | None = None
        self._late_ends: list[Reply] = []
        self._late_refusals: list[tuple[Refused, object]] = []

    def disconnected(self) -> None:
        if self.replies or (self.latest and not (self.latest.record.ended and self.latest.record.ended.read)):
            self._line.trigger("SIM-1")
        for reply in self._cancelling:
            reply.record.status = "cancelled"
        if active := self.active:
            self._items.half_answered = active.record.answers

    @property
    def active(self) -> Reply | None:
        return next((reply for reply in self.replies if not reply.out_of_band), None)

    @property
    def due(self) -> Reply | None:
        return next((reply for reply in self.replies if not reply.begun), None)

    @property
    def current(self) -> Reply | None:
        return next((reply for reply in self.replies if reply.begun and not reply.is_held()), None)

    @property
    def under_way(self) -> Reply:
        if reply := self.current:
            return reply
        raise RuntimeError("No response is under way: one must be due, and then `begin`.")

    @property
    def _cancelling(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.cancelled_for]

    @property
    def _may_lose_voice(self) -> bool:
        seeded = any(isinstance(fact, Item) and fact.kind == "assistant" for fact in self._line.conversation)
        return bool(seeded and self.current and not self.current.outputs)

    def proceed(self) -> bool:
        if self._cancelling:
            self.take_cancel()
        elif self.due:
            self.begin()
        elif reply := self.current:
            if reply.outputs:
                self.finish()
            else:
                self.say()
        elif self._late_ends:
            self.release_done()
        elif self._late_refusals:
            self.release_refusal()
        elif self._outputs.playing:
            self.playback_ends()
        else:
            return False
        return True

    # Moves

    @move(lambda self: self.due, weight=8)
    def begin(self) -> None:
        if not (reply := self.due):
            raise RuntimeError("No response is due.")
        self.start(reply)
        if self._overloads and self.current is reply:
            self._overloads -= 1
            self.hit_rate_limit(None)

    @move(lambda self: self.current and not self.current.open_calls, weight=8)
    def say(self, text: str | None = None, ms: int = 200) -> None:
        reply = self.under_way
        if text is None:
            text = (" " if reply.record.words else "") + self._line.word("w")
        output = reply.message or self._outputs.open_message(reply)
        if reply.settings.speaks:
            frame = self._outputs.speak(reply, output, text, ms)
            output.streamed_ms += ms
            output.entry.audio_ms = (output.entry.audio_ms or 0) + ms
            self._line.has_spoken = True
        else:
            frame = self._line.emit("response.output_text.delta", **self._outputs.place(reply, output), delta=text)
        output.text += text
        reply.record.words.append((frame, text))
        reply.first_content = reply.first_content or frame

    @move(lambda self: self.current and self.current.message and not self.current.open_calls, weight=1)
    def end_message(self) -> None:
        """Close the message under way, so that further words make a second one in the same response."""
        reply = self.under_way
        if reply.message:
            self._outputs.close_output(reply, reply.message, "completed")

    @move(lambda self: self.current and self.current.message and not self.current.open_calls, weight=1)
    def overlap_message(self) -> None:
        """Open a second message before the first is closed (recorded of OpenAI)."""
        self._outputs.open_message(self.under_way)
        self.say()

    @move(lambda self: self._may_lose_voice, weight=2, fault=True)
    def lose_voice(self) -> None:
        """After a seed that has the assistant's text, answer in text too (reported of older models)."""
        self.under_way.settings = replace(self.under_way.settings, speaks=False)

    @move(lambda self: self._cancelling, weight=6)
    def take_cancel(self) -> None:
        for reply in self._cancelling:
            self.end(reply, "cancelled")

    @move(lambda self: self.current and not self.current.outputs, weight=2, fault=True)
    def hit_rate_limit(self, hint: str | None = "1.2s") -> None:
        """Fail the response for a rate limit, or with no hint for an overload."""
        code = "rate_limit_exceeded" if hint else "inference_rate_limit_exceeded"
        message = f"Rate limit reached. Please try again in {hint}." if hint else "The service is under heavy load."
        self.end(self.under_way, "failed", error={"type": "invalid_request_error", "code": code, "message": message})

    @move(lambda self: self.due and not self._overloads, weight=1, fault=True)
    def stay_overloaded(self, responses: int = 5) -> None:
        """Fail each of the next responses as it begins."""
        self._overloads = responses

    @move(lambda self: not self._turning_down, weight=1, fault=True)
    def turn_down_next_request(self, code: str | None = None) -> None:
        """With an error and no response, for a rate limit or a fault of the server's."""
        code = code or ("rate_limit_exceeded", "internal_error")[self._line.serial() % 2]
        self._turning_down = (code, "The request was not taken.")

    @move(lambda self: self.current and self.current.outputs, weight=6)
    def finish(self, usage: Json | None = None) -> None:
        reply = self.under_way
        reply.usage = usage
        self.end(reply, "completed")

    @move(lambda self: self.current and not self.current.outputs, weight=1, fault=True)
    def finish_empty(self) -> None:
        """Complete a response that holds nothing."""
        self._line.trigger("empty_response")
        self.finish()

    @move(lambda self: self.current and self.current.outputs, weight=1, fault=True)
    def cut_short(self, reason: str = "max_output_tokens") -> None:
        """End the response as incomplete. The other reason is `content_filter`."""
        self._line.trigger("incomplete_response")
        self.end(self.under_way, "incomplete", reason=reason)

    @move(lambda self: self.current and not self.current.outputs, weight=1, fault=True)
    def fail(self, code: str | None = None, kind: str = "server_error") -> None:
        """End the response as failed, with zero usage and no error frame."""
        self.end_as_failed(self.under_way, code, kind)

    @move(lambda self: self.active and not self._delaying_done, weight=1, fault=True)
    def delay_next_done(self) -> None:
        """Keep back the `response.done` of the next response to be cancelled."""
        self._delaying_done = True

    @move(lambda self: self._late_ends, weight=2)
    def release_done(self) -> None:
        reply = self._late_ends.pop(0)
        if reply is not self.latest:
            self._line.trigger("8801")
        self.report(reply)

    @move(lambda self: self._last_done, weight=1, fault=True)
    def repeat_done(self) -> None:
        """Send the last `response.done` once more."""
        if self._last_done is None:
            raise RuntimeError("There is no `response.done` to repeat.")
        self._line.trigger("8801")
        self._line.emit("response.done", **self._last_done)
        self._last_done, self.done_was_repeated = None, True

    @move(lambda self: self.active and not self._delaying_refusal, weight=1, fault=True)
    def delay_next_refusal(self) -> None:
        """Keep back the next refusal of a second active response."""
        self._delaying_refusal = True

    @move(lambda self: self._late_refusals, weight=2)
    def release_refusal(self) -> None:
        self._line.trigger("late_refusal")
        self._line.emit_refusal(*self._late_refusals.pop(0))

    @move(lambda self: self._outputs.playing and self._outputs.playing not in self.replies, weight=4)
    def playback_ends(self) -> None:
        """On a sideband, the caller has heard the whole response."""
        self._outputs.stop_playing("stopped")

    @move(lambda self: self._outputs.playing and not self._outputs.plays_on, weight=3)
    def play_on(self) -> None:
        """From now on a response queues behind the one that is playing, and one stop ends them all (OpenAI's SDK)."""
        self._outputs.plays_on = True

    # Client frames

    def on_response_create(self, frame: Json, in_band: Callable[[Json], None] | None = None) -> None:
        request = frame.get("response") or {}
        if not self._line.was_asked:
            self._line.was_asked = True
            rival = self.active or self.latest
            if rival and not self._line.had_read(rival.record.shown):
                self._line.trigger("SIM-24")
        if request.get("conversation") == "none":
            self.schedule(request, [])
        else:
            (in_band or self.request)(request)

    def request(self, request: Json) -> None:
        if active := self.active:
            self._line.trigger("F1")
            # A client knows of its own requests, and of the server's responses once it has read their start.
            theirs = active.request is None or any(r.crossed_by is active.record for r in self._line.truth.responses)
            message = f"Conversation already has an active response in progress: {active.record.id}."
            raise Refused(
                ALREADY_ACTIVE, message, None, active.record.shown if theirs else None, active.begun or not theirs
            )
        if grounds := self._turning_down:
            self._turning_down = None
            raise TurnedDown(*grounds)
        if "instructions" in request:  # the model does as it is told, and leaves the rest for later
            self.schedule(request, [])
            return
        self.schedule(request, self._items.unanswered or self._items.half_answered)
        self._items.unanswered, self._items.half_answered = [], []

    def refuse(self, refused: Refused, frame: Json) -> None:
        event_id = frame.get("event_id") if self._line.variant.refusal_names_request else None
        if self._delaying_refusal:
            self._delaying_refusal = False
            self._late_refusals.append((refused, event_id))
        else:
            self._line.emit_refusal(refused, event_id)

    def on_response_cancel(self, frame: Json) -> None:
        id = frame.get("response_id")
        reply = next((reply for reply in self.replies if reply.record.id == id), None) if id else self.active
        if reply and (reply.begun or not self._line.variant.early_cancel_misses):
            self.cancel(reply, "client_cancelled")
            return
        code = "response_cancel_not_found" if id and self.active else "response_cancel_not_active"
        message = "Cancellation failed: no active response found."
        if reply:
            raise Refused(code, message, knowable=False)
        latest = self.latest.record if self.latest else None
        over = next((known for known in reversed(self._line.truth.responses) if known.id == id), None) if id else latest
        if over is None or over.connection != self._line.connection:
            raise Refused(code, message)
        if over.status == "completed":
            self._line.trigger("SIM-10")
        raise Refused(code, message, None, over.ended, over.ended is not None)

    def on_output_audio_buffer_clear(self, frame: Json) -> None:
        if self._line.call_id is None:
            raise Refused("invalid_value", "Only a WebRTC or SIP call has an output audio buffer.", "type")
        self._outputs.stop_playing("cleared")

    def _note_joined(self, item: Item) -> None:
        if item.kind != "text":
            return
        latest, active = self.latest, self.active
        if latest and self._line.had_read(latest.record.shown):
            if not self._line.had_read(latest.first_content) and not self._line.had_read(latest.record.ended):
                self._line.trigger("SIM-2a")
            if latest is active and active.outputs:
                self._line.trigger("F1")
        if active and active.request is None:
            self._line.trigger("8763c #3")

    # A response's life

    def schedule(self, request: Json | None, answers: list[Item]) -> Reply:
        session = merged(self._line.session, request) if request else self._line.session
        settings = self._line.SHAPES.settings(session) if request else self._line.settings
        record = Response(
            self._line.connection, [], list(answers), self._line.new_id("resp"), requested=request is not None
        )
        record.instructions = (request or {}).get("instructions", "")
        reply = Reply(record, request, session, settings)
        latest = self.latest.record if self.latest else None
        if latest and not latest.requested and not self._line.had_read(latest.shown):
            latest.crossed_by = record
        self.replies.append(reply)
        return reply

    def start(self, reply: Reply) -> None:
        record, before = reply.record, self.latest
        record.saw = self._context(reply.request or {})
        record.answers = [item for item in record.answers if item in record.saw]
        self._line.truth.responses.append(record)
        if not reply.out_of_band:
            self._line.conversation.append(record)
            self.latest = reply
        record.shown = self._line.emit("response.created", **self._describe(reply, "in_progress", []))
        if self._line.variant.limits_lead:
            self._report_limits()
        if reply.request is None:
            self._line.trigger("SIM-2b")
            if (before and before.record.calls) or any(item.kind == "tool_result" for item in self._items.unanswered):
                self._line.trigger("8763c #3")

    def _context(self, request: Json) -> list[Item]:
        facts = self._line.conversation
        if "input" in request:
            named = (self._items.entries.get(str(item.get("id"))) for item in request["input"])
            facts = [fact for entry in named if entry for fact in entry.facts]
        return [fact for fact in facts if isinstance(fact, Item)]

    def cancel(self, reply: Reply, reason: str) -> None:
        if not reply.begun:
            self.start(reply)
        reply.cancelled_for, reply.record.told_to_stop = reason, True
        if reply in self.replies and not self._line.variant.slow_cancel:
            self.end(reply, "cancelled")

    def end_as_failed(self, reply: Reply, code: str | None, kind: str) -> None:
        self._line.trigger("F17")
        self.end(reply, "failed", error={"type": kind, "code": code, "message": "The response was not generated."})

    def end(self, reply: Reply, status: Ending, **details: object) -> None:
        if reply.cancelled_for:
            status, details = "cancelled", {"reason": reply.cancelled_for}
        for output in self._outputs.in_closing_order(reply.outputs):
            if output.open:
                self._outputs.close_output(reply, output, "completed" if status == "completed" else "incomplete")
        reply.details = {"type": status, **details} if details else None
        self.retire(reply, status)
        if status == "cancelled" and self._delaying_done:
            self._delaying_done = False
            self._late_ends.append(reply)
        else:
            self.report(reply)
        for watcher in self.watchers:
            watcher()

    def retire(self, reply: Reply, status: Ending) -> None:
        self.replies.remove(reply)
        reply.record.status = status
        if not (reply.out_of_band or reply.record.instructions):
            self._items.half_answered = [] if status == "completed" else reply.record.answers

    def report(self, reply: Reply, status: str | None = None) -> Frame:
        record = reply.record
        usage = reply.usage = self._usage(reply)
        output = [self._line.SHAPES.output_item(output.entry.item) for output in reply.outputs if not output.open]
        self._last_done = self._describe(reply, status or record.status, output)
        record.ended = frame = self._line.emit("response.done", **self._last_done)
        record.bills.append(Bill(frame, usage["input_tokens"], usage["output_tokens"]))
        if not self._line.variant.limits_lead:
            self._report_limits()
        return frame

    def _report_limits(self) -> None:
        if self._line.SHAPES.REPORTS_LIMITS:
            limit = {"name": "tokens", "limit": 15_000_000, "remaining": 14_999_000, "reset_seconds": 0.004}
            self._line.emit("rate_limits.updated", rate_limits=[limit])

    def _usage(self, reply: Reply) -> Json:
        scale = 0 if reply.record.status == "failed" else self._line.tokens()
        return reply.usage or self._line.SHAPES.usage(scale, reply.settings.speaks, reasons(reply.session["model"]))

    def _describe(self, reply: Reply, status: str, output: list[Json]) -> Json:
        body = {
            "id": reply.record.id,
            "status": status,
            "status_details": reply.details,
            "output": output,
            "usage": reply.usage,
            "metadata": reply.request.get("metadata") if reply.request and self._line.variant.echoes_metadata else None,
        }
        return self._line.SHAPES.response(body, reply.session, None if reply.out_of_band else self._line.stored.id)
