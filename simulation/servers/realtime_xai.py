"""xAI's departures from the Realtime layers in everything but turn-taking."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnlog.simulation.servers.realtime import has_key
from turnlog.simulation.servers.realtime_calls import Calls
from turnlog.simulation.servers.realtime_conversation import Entry, query_of
from turnlog.simulation.servers.realtime_output import Output, Reply
from turnlog.simulation.servers.realtime_rules import Refused
from turnlog.simulation.servers.realtime_shapes import XaiShapes
from turnlog.simulation.servers.realtime_speech import SpeechLayer
from turnlog.simulation.servers.truth import Frame, Json, Truth

IDLE_SECONDS = 900
RESUMABLE_SECONDS = 1800


@dataclass
class Stored:
    """What xAI keeps under a conversation's id."""

    id: str
    chain: list[Entry] = field(default_factory=list)
    used_at: float = 0
    resumable: bool = False
    audio_ms: float = 0
    billed_seconds: int = 0


class XaiSession(SpeechLayer):
    """Connecting, resuming, billing and the shape of a response."""

    SHAPES = XaiShapes()
    ITEM_DONE = False

    def __init__(
        self,
        truth: Truth | None = None,
        *,
        lifetime: float = 7200,
        closes_on_expiry: bool = False,
        cancels_by_id: bool = True,
        truncates: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(truth, lifetime=lifetime, **options)
        self.closes_on_expiry = closes_on_expiry
        self.cancels_by_id = cancels_by_id
        self.truncates = truncates
        self._stored: dict[str, Stored] = {}
        self._resuming = False

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers) or query_of(path).get("model") == "no-such-model":
            return 400
        return 404 if self._call_is_gone(path) else None

    def _greet(self, query: dict[str, str]) -> None:
        super()._greet(query)
        old = self._stored.get(query.get("conversation_id", ""))
        self._resuming = bool(old and old.resumable and self.now - old.used_at < RESUMABLE_SECONDS)
        id = old.id if old and self._resuming else self._conversation_id
        self._store = self._stored.setdefault(id, Stored(id))
        self._store.used_at = self.now
        if self.call_id is None:
            self._emit("conversation.created", conversation={"id": id, "object": "realtime.conversation"})
        self._emit("ping", timestamp=int(self.now * 1000))

    def _configured(self) -> None:
        self._store.resumable = self.session.get("resumption", {}).get("enabled", False)
        if self._resuming and self._store.resumable:
            self._trigger("resumed")
            for entry in self._store.chain:
                self._restore(entry)
        self._resuming, self._store.chain = False, self._chain

    def _restore(self, old: Entry) -> None:
        """Words of the model and transcribed speech come back, under new ids. Typed text and tool rounds do not."""
        role = old.item.get("role")
        spoken = [part["transcript"] for part in old.item.get("content", ()) if part.get("transcript")]
        written = [part["text"] for part in old.item.get("content", ()) if "text" in part and role == "assistant"]
        if not (texts := spoken + written):
            return
        content = old.item["content"] if role == "user" else [{"type": "text", "text": text} for text in texts]
        entry = Entry(old.item | {"id": self._id("item"), "status": "completed", "content": content}, old.facts)
        self.conversation.extend([fact for fact in old.facts if fact not in self.conversation])
        self._announce(entry, self._link(entry), done=False)

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.open and self.call_id is None and now - self._store.used_at >= IDLE_SECONDS:
            self._trigger("idle_session")
            self._emit_error("server_error", "timeout", f"The conversation was idle for {IDLE_SECONDS} seconds.")
            self._close(1000)

    def _announce_expiry(self) -> None:
        self._emit_error("max_duration", "max_duration", "The conversation reached its maximum duration.")
        if self.closes_on_expiry:
            self._close(1000)
        else:
            self.disconnect()  # the socket stays open and deaf: only the error says that the session is over

    def _handle(self, frame: Json) -> None:
        self._store.used_at = self.now
        super()._handle(frame)

    def _on_response_cancel(self, frame: Json) -> None:
        super()._on_response_cancel(frame if self.cancels_by_id else {})

    def _on_conversation_item_truncate(self, frame: Json) -> None:
        if not self.truncates:
            raise Refused("unsupported_event", "Truncation is not supported.", knowable=False)
        if any(reply.record in self._entry(frame, "truncate").facts for reply in self._replies):
            raise Refused("invalid_value", "An item cannot be truncated while its response is under way.", "item_id")
        super()._on_conversation_item_truncate(frame)

    def call_without_ids(self, calls: Calls | None = None) -> None:
        raise RuntimeError("xAI's argument deltas have no `output_index` to tell calls apart by.")

    @property
    def _allows_parallel_calls(self) -> bool:
        return True

    def _announce(self, entry: Entry, previous: str | None, *, done: bool) -> Frame:
        return super()._announce(entry, previous if entry.item["type"] == "message" else None, done=False)

    def _open_call(self, reply: Reply, name: str, arguments: Json) -> Output:
        if reply.message:
            self._close_output(reply, reply.message, "completed")
        return super()._open_call(reply, name, arguments)

    def _speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        self._store.audio_ms += ms
        first = {} if output.streamed_ms else {"latency": "0.50"}
        rid = self._store.id
        self._play(reply, output, ms, rid=rid, audio_duration_ms=ms, ts=int(self.now * 1000), **first)
        place = self._place(reply, output)
        start = output.streamed_ms / 1000
        return self._emit("response.output_audio_transcript.delta", **place, delta=text, rid=rid, start_time=start)

    def _close_part(self, place: Json, part: Json) -> None:
        self._emit("response.output_audio_transcript.done", **place, transcript=part["transcript"])
        self._emit("response.content_part.done", **place)
        self._emit("response.output_audio.done", **place)

    def _usage(self, reply: Reply) -> Json:
        return super()._usage(reply) | {
            "output_audio_seconds": sum(output.streamed_ms for output in reply.outputs) / 1000,
            "billable_audio_seconds": math.ceil(self._store.audio_ms / 1000),
        }

    def _report(self, reply: Reply, status: str | None = None) -> Frame:
        frame = super()._report(reply, status)
        total = math.ceil(self._store.audio_ms / 1000)
        self.truth.seconds.append((frame, total - self._store.billed_seconds))
        self._store.billed_seconds = total
        return frame
