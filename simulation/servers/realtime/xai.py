"""Simulated xAI Grok Voice: connecting, resuming, billing and the shape of a response."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from turnlog.simulation.servers.realtime.calls import Calls, ToolCalls
from turnlog.simulation.servers.realtime.line import Entry, Stored
from turnlog.simulation.servers.realtime.output import Output, Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.realtime.server import RealtimeServer, either_way, has_key, query_of
from turnlog.simulation.servers.realtime.shapes import XaiShapes
from turnlog.simulation.servers.realtime.xai_speech import XaiSpeech
from turnlog.simulation.servers.truth import Frame, Json, Truth

IDLE_SECONDS = 900
RESUMABLE_SECONDS = 1800


class XaiOutputs(Outputs):
    def open_call(self, reply: Reply, name: str, arguments: Json) -> Output:
        if reply.message:
            self.close_output(reply, reply.message, "completed")
        return super().open_call(reply, name, arguments)

    def speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        self._line.stored.audio_ms += ms
        first = {} if output.streamed_ms else {"latency": "0.50"}
        rid = self._line.stored.id
        self.play(reply, output, ms, rid=rid, audio_duration_ms=ms, ts=int(self._line.now * 1000), **first)
        place = self.place(reply, output)
        start = output.streamed_ms / 1000
        return self._line.emit("response.output_audio_transcript.delta", **place, delta=text, rid=rid, start_time=start)


class XaiResponses(Responses):
    def lose_voice(self) -> None:
        raise RuntimeError("xAI always speaks.")

    def on_response_cancel(self, frame: Json) -> None:
        super().on_response_cancel(frame if self._line.variant.cancels_by_id else {})

    def on_conversation_item_truncate(self, frame: Json) -> None:
        if not self._line.variant.truncates:
            raise Refused("unsupported_event", "Truncation is not supported.", knowable=False)
        if any(reply.record in self._items.entry(frame, "truncate").facts for reply in self.replies):
            raise Refused("invalid_value", "An item cannot be truncated while its response is under way.", "item_id")
        self._items.on_conversation_item_truncate(frame)

    def _usage(self, reply: Reply) -> Json:
        return super()._usage(reply) | {
            "output_audio_seconds": sum(output.streamed_ms for output in reply.outputs) / 1000,
            "billable_audio_seconds": math.ceil(self._line.stored.audio_ms / 1000),
        }

    def report(self, reply: Reply, status: str | None = None) -> Frame:
        frame = super().report(reply, status)
        total = math.ceil(self._line.stored.audio_ms / 1000)
        self._line.stored.totals.append((frame, total))
        # The total runs on over an attached call's connections, so it makes up for frames that went with a socket.
        outgoing = self._line.outgoing
        known = [seconds for told, seconds in self._line.stored.totals[:-1] if told.read or told in outgoing]
        self._line.truth.seconds.append((frame, total - max(known, default=0)))
        return frame

    def _describe(self, reply: Reply, status: str, output: list[Json]) -> Json:
        dropped = not reply.out_of_band and any(each.entry not in self._items.chain for each in reply.outputs)
        return super()._describe(reply, status, [] if dropped else output)


class XaiCalls(ToolCalls):
    def call_without_ids(self, calls: Calls | None = None) -> None:
        raise RuntimeError("xAI's argument deltas have no `output_index` to tell calls apart by.")


class XaiServer(RealtimeServer):
    SHAPES = XaiShapes()
    DEFAULTS: ClassVar[Json] = {"lifetime": 7200}
    VARIANTS = either_way(
        *("barge_in_completes", "transcribes_cleared", "cancels_by_id", "truncates", "closes_on_expiry"),
        *("early_cancel_misses", "answers_overlap", "closes_in_reverse", "slow_cancel"),
    )
    PARTS = RealtimeServer.PARTS | {
        "outputs": XaiOutputs,
        "responses": XaiResponses,
        "calls": XaiCalls,
        "speech": XaiSpeech,
    }

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth, **variant)
        self._conversations: dict[str, Stored] = {}
        self._resuming = False

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers) or query_of(path).get("model") == "no-such-model":
            return 400
        return 404 if self._call_is_gone(path) else None

    def _greet(self, query: dict[str, str]) -> None:
        super()._greet(query)
        old = self._conversations.get(query.get("conversation_id", ""))
        self._resuming = bool(old and old.resumable and self.now - old.used_at < RESUMABLE_SECONDS)
        self.stored = old if old and self._resuming else self.stored
        self._conversations[id := self.stored.id] = self.stored
        self.stored.used_at = self.now
        if self.call_id is None:
            self.emit("conversation.created", conversation={"id": id, "object": "realtime.conversation"})
        self.emit("ping", timestamp=int(self.now * 1000))

    def _take_update(self, update: Json, session: Json) -> None:
        self.stored.resumable = session.get("resumption", {}).get("enabled", False)
        if self._resuming and self.stored.resumable:
            self.trigger("resumed")
            for entry in self.stored.chain:
                self._restore(entry)
        self._resuming, self.stored.chain = False, self.items.chain

    def _restore(self, old: Entry) -> None:
        """Words of the model and transcribed speech come back, under new ids. Typed text and tool rounds do not."""
        role = old.item.get("role")
        spoken = [part["transcript"] for part in old.item.get("content", ()) if part.get("transcript")]
        written = [part["text"] for part in old.item.get("content", ()) if "text" in part and role == "assistant"]
        if not (texts := spoken + written):
            return
        content = old.item["content"] if role == "user" else [{"type": "text", "text": text} for text in texts]
        entry = Entry(old.item | {"id": self.new_id("item"), "status": "completed", "content": content}, old.facts)
        self.conversation.extend([fact for fact in old.facts if fact not in self.conversation])
        self.items.announce(entry, self.items.link(entry), done=False)

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.open and self.call_id is None and now - self.stored.used_at >= IDLE_SECONDS:
            self.trigger("idle_session")
            self.emit_error("server_error", "timeout", f"The conversation was idle for {IDLE_SECONDS} seconds.")
            self._close(1000)

    def _announce_expiry(self) -> None:
        self.emit_error("max_duration", "max_duration", "The conversation reached its maximum duration.")
        if self.variant.closes_on_expiry:
            self._close(1000)
        else:
            self.disconnect()  # the socket stays open and deaf: only the error says that the session is over

    def _before_handling(self, frame: Json) -> None:
        self.stored.used_at = self.now
        if frame["type"] != "response.create":
            self.take_commit()
