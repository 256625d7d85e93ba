"""The frames that open, stream and close the messages and calls of a response."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Entry, Line
from turnlog.simulation.servers.realtime.shapes import Settings
from turnlog.simulation.servers.truth import Call, Frame, Json, Response

T = TypeVar("T")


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
    cancelled_for: str | None = None  # the reason of a cancel that has yet to take effect
    is_held: Callable[[], bool] = lambda: False  # it has begun, and can have no output yet

    @property
    def begun(self) -> bool:
        return self.record.shown is not None

    @property
    def out_of_band(self) -> bool:
        return self.request is not None and self.request.get("conversation") == "none"

    @property
    def message(self) -> Output | None:
        return next((output for output in reversed(self.outputs) if output.open and not output.call), None)

    @property
    def open_calls(self) -> list[Output]:
        return [output for output in self.outputs if output.open and output.call]


class Outputs:
    def __init__(self, line: Line, items: Items) -> None:
        self._line, self._items = line, items
        self.playing: Reply | None = None  # on a sideband, the last whose audio is in the buffer
        self.plays_on = False  # from one response into the next, with no frame to mark that

    def stop_playing(self, how: str) -> None:
        if self.playing:
            self._line.emit(f"output_audio_buffer.{how}", response_id=self.playing.record.id)
            self.playing = None
            for response in self._line.truth.responses:
                response.is_playing = False

    def place(self, reply: Reply, output: Output) -> Json:
        place = {"response_id": reply.record.id, "item_id": output.entry.id, "output_index": output.index}
        if output.entry.item["type"] == "mcp_call":
            return place
        return place | ({"call_id": output.call.id} if output.call else {"content_index": 0})

    def _emit_output_item(self, step: str, reply: Reply, output: Output) -> Frame:
        item = self._line.SHAPES.output_item(output.entry.item)
        kind = f"response.output_item.{step}"
        return self._line.emit(kind, response_id=reply.record.id, output_index=output.index, item=item)

    def open_output(self, reply: Reply, fields: Json) -> Output:
        entry = Entry({"id": self._line.new_id("item"), "status": "in_progress", **fields}, [reply.record])
        reply.outputs.append(output := Output(entry, len(reply.outputs)))
        self._emit_output_item("added", reply, output)
        if not reply.out_of_band:
            self._items.announce(entry, self._items.link(entry), done=False)
        return output

    def open_message(self, reply: Reply) -> Output:
        phase = {"phase": "final_answer"} if reply.session["model"].startswith(self._line.SHAPES.PHASED_MODELS) else {}
        output = self.open_output(reply, {"type": "message", "role": "assistant", "content": [], **phase})
        self._line.emit("response.content_part.added", **self.place(reply, output), part=_part(reply, ""))
        return output

    def speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        """Send words with their audio, and return the frame that has the words."""
        audio_leads = self._line.variant.audio_leads
        if audio_leads:
            self.play(reply, output, ms)
        frame = self._line.emit("response.output_audio_transcript.delta", **self.place(reply, output), delta=text)
        if not audio_leads:
            self.play(reply, output, ms)
        return frame

    def play(self, reply: Reply, output: Output, ms: int, **fields: object) -> None:
        if self._line.call_id is None and ms:
            audio = sound.hum_base64(ms, *reply.settings.output)
            frame = self._line.emit("response.output_audio.delta", **self.place(reply, output), delta=audio, **fields)
            reply.first_content = reply.first_content or frame
            reply.record.audio.append((frame, ms))
        elif self._line.call_id is not None and self.playing is not reply:
            if self.playing and self.plays_on:
                began = self.playing.record.playbacks[-1]
            else:
                self.stop_playing("stopped")
                began = self._line.emit("output_audio_buffer.started", response_id=reply.record.id)
            reply.record.playbacks.append(began)
            self.playing, reply.record.is_playing = reply, True

    def open_call(self, reply: Reply, name: str, arguments: Json) -> Output:
        # A real model knows from a message's start that a call will follow; here it shows only at the message's end.
        if (message := reply.message) and "phase" in message.entry.item:
            message.entry.item = message.entry.item | {"phase": "commentary"}
        call = Call(self._line.new_id("call"), name, arguments)
        reply.record.calls.append(call)
        self._items.call_ids.add(call.id)
        output = self.open_output(reply, {"type": "function_call", "name": name, "call_id": call.id, "arguments": ""})
        output.call, output.unsent = call, json.dumps(arguments)
        return output

    def stream(self, reply: Reply, output: Output, length: int, omitted: tuple[str, ...] = ()) -> None:
        delta, output.unsent = output.unsent[:length], output.unsent[length:]
        if delta:
            output.text += delta
            place = {key: value for key, value in self.place(reply, output).items() if key not in omitted}
            frame = self._line.emit("response.function_call_arguments.delta", **place, delta=delta)
            reply.first_content = reply.first_content or frame

    def in_closing_order(self, things: Sequence[T]) -> Sequence[T]:
        return things[::-1] if self._line.variant.closes_in_reverse else things

    def close_output(self, reply: Reply, output: Output, status: str) -> None:
        if output.call:
            self._close_call(reply, output, output.call, status)
            return
        part = _part(reply, output.text)
        fields: dict[str, Json] = {"content_part": {"part": part}}
        if reply.settings.speaks:
            fields |= {"output_audio": {}, "output_audio_transcript": {"transcript": output.text}}
        else:
            fields["output_text"] = {"text": output.text}
        for stream in (stream for stream in self.in_closing_order(self._line.SHAPES.CLOSING_ORDER) if stream in fields):
            self._line.emit(f"response.{stream}.done", **self.place(reply, output), **fields[stream])
        content = [_part(reply, output.text, self._line.SHAPES.PART_PREFIX)]
        self.close_item(reply, output, {"status": status, "content": content})

    def _close_call(self, reply: Reply, output: Output, call: Call, status: str) -> None:
        if status == "completed":
            self.stream(reply, output, len(output.unsent))
        arguments = {} if output.damage == "ambiguous" else {"arguments": output.text}
        output.entry.item = {key: value for key, value in output.entry.item.items() if key != "arguments"}
        self._line.emit(
            "response.function_call_arguments.done", **self.place(reply, output), name=call.name, **arguments
        )
        closed = self.close_item(reply, output, {"status": status, **arguments})
        if status != "completed":
            call.voided = closed
            self._line.trigger("call_cut_off")
        elif not output.damage:
            call.completed = closed

    def close_item(self, reply: Reply, output: Output, fields: Json) -> Frame:
        entry = output.entry
        entry.item = entry.item | fields
        if self._line.SHAPES.ITEM_DONE and not reply.out_of_band:
            self._line.emit("conversation.item.done", previous_item_id=None, item=self._line.SHAPES.item(entry.item))
        return self._emit_output_item("done", reply, output)


def _part(reply: Reply, text: str, prefix: str = "") -> Json:
    if reply.settings.speaks:
        return {"type": f"{prefix}audio", "transcript": text}
    return {"type": f"{prefix}text", "text": text}
