"""The second layer of a Realtime server: the frames that open, stream and close a response's items."""

from dataclasses import dataclass, field
from typing import Literal

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.realtime_conversation import ConversationLayer, Entry
from turnlog.simulation.servers.realtime_shapes import Settings
from turnlog.simulation.servers.truth import Call, Frame, Json, Response


@dataclass(eq=False)
class Output:
    """A message or a call of a response."""

    entry: Entry
    index: int
    text: str = ""  # the words or the arguments streamed so far
    streamed_ms: int = 0
    call: Call | None = None
    unsent: str = ""  # the rest of a call's arguments
    damage: Literal["broken", "ambiguous"] | None = None

    @property
    def open(self) -> bool:
        return bool(self.entry.item["status"] == "in_progress")


@dataclass(eq=False)
class Reply:
    """A response, from the moment that it is due. Its `record` enters `Truth` when it begins."""

    record: Response
    request: Json | None  # None if the server started it
    session: Json  # as it was then, with the request's overrides
    settings: Settings
    outputs: list[Output] = field(default_factory=list)
    first_content: Frame | None = None
    details: Json | None = None
    usage: Json | None = None

    @property
    def begun(self) -> bool:
        return self.record.shown is not None

    @property
    def out_of_band(self) -> bool:
        return self.request is not None and self.request.get("conversation") == "none"

    @property
    def message(self) -> Output | None:
        return next((output for output in self.outputs if output.open and not output.call), None)

    @property
    def open_calls(self) -> list[Output]:
        return [output for output in self.outputs if output.open and output.call]


class OutputLayer(ConversationLayer):
    def _reset(self) -> None:
        super()._reset()
        self._playing: Reply | None = None  # on a sideband, whose audio the caller is hearing

    def _stop_playing(self, how: str) -> None:
        if self._playing:
            self._emit(f"output_audio_buffer.{how}", response_id=self._playing.record.id)
            self._playing = None

    def _place(self, reply: Reply, output: Output) -> Json:
        place = {"response_id": reply.record.id, "item_id": output.entry.id, "output_index": output.index}
        return place | ({"call_id": output.call.id} if output.call else {"content_index": 0})

    def _emit_output_item(self, step: str, reply: Reply, output: Output) -> Frame:
        item = self.SHAPES.output_item(output.entry.item)
        kind = f"response.output_item.{step}"
        return self._emit(kind, response_id=reply.record.id, output_index=output.index, item=item)

    def _open_output(self, reply: Reply, fields: Json) -> Output:
        entry = Entry({"id": self._id("item"), "status": "in_progress", **fields}, [reply.record])
        reply.outputs.append(output := Output(entry, len(reply.outputs)))
        self._emit_output_item("added", reply, output)
        if not reply.out_of_band:
            self._announce(entry, self._link(entry), done=False)
        return output

    def _message_fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": []}

    def _open_message(self, reply: Reply) -> Output:
        output = self._open_output(reply, self._message_fields())
        self._emit_part("added", self._place(reply, output), _part(reply, ""))
        return output

    def _speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        """Send words with their audio, and return the frame that has the words."""
        frame = self._emit("response.output_audio_transcript.delta", **self._place(reply, output), delta=text)
        self._play(reply, output, ms)
        return frame

    def _play(self, reply: Reply, output: Output, ms: int, **fields: object) -> None:
        if self.call_id is None and ms:
            audio = sound.hum_base64(ms, *reply.settings.output)
            frame = self._emit("response.output_audio.delta", **self._place(reply, output), delta=audio, **fields)
            reply.first_content = reply.first_content or frame
        elif self.call_id is not None and self._playing is not reply:
            self._stop_playing("stopped")
            self._playing = reply
            self._emit("output_audio_buffer.started", response_id=reply.record.id)

    def _close_output(self, reply: Reply, output: Output, status: str) -> None:
        self._close_part(self._place(reply, output), _part(reply, output.text))
        content = [_part(reply, output.text, self.SHAPES.PART_PREFIX)]
        self._close_item(reply, output, {"status": status, "content": content})

    def _close_part(self, place: Json, part: Json) -> None:
        if part["type"] == "audio":
            self._emit("response.output_audio.done", **place)
            self._emit("response.output_audio_transcript.done", **place, transcript=part["transcript"])
        else:
            self._emit("response.output_text.done", **place, text=part["text"])
        self._emit_part("done", place, part)

    def _emit_part(self, step: str, place: Json, part: Json) -> None:
        self._emit(f"response.content_part.{step}", **place, part=part)

    def _close_item(self, reply: Reply, output: Output, fields: Json) -> Frame:
        entry = output.entry
        entry.item = entry.item | fields
        if self.ITEM_DONE and not reply.out_of_band:
            self._emit("conversation.item.done", previous_item_id=None, item=self.SHAPES.item(entry.item))
        return self._emit_output_item("done", reply, output)


def _part(reply: Reply, text: str, prefix: str = "") -> Json:
    if reply.settings.speaks:
        return {"type": f"{prefix}audio", "transcript": text}
    return {"type": f"{prefix}text", "text": text}
