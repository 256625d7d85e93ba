"""How to read a capture: another client's frames, also where they lack their labels or are missing."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.live import wire
from turnlog.adapters.live.port import Port
from turnlog.core import wording
from turnlog.core.adapter import Followed, Link
from turnlog.core.log.values import AudioFormat, Json, Message, Request, Said, ToolOutput

CLIENT_FRAMES = r".*\.(start|update|append|create|cancel|mute|unmute|close)"
FIRST_FRAMES = ("session.start", "session.started")
SETTINGS_KEY = "session"
ECHOES_INPUT = False


def missing(frames: Sequence[Json], sent: Sequence[Json]) -> Iterator[tuple[int, str, Json]]:
    """The server repeats the settings, whose audio format gives speech its length, and nothing else."""
    if not any(frame.get("type") == "session.start" for frame in sent):
        for place, frame in enumerate(frames):
            if frame.get("type") == "session.started":
                yield place, "send", {"type": "session.start", "session": frame.get("session")}


def read(port: Port, sent: wire.Frame) -> Iterator[Followed]:
    if sent.type == "session.start" and (session := sent.session):
        format = common.format_from_json((session.audio or {}).get("format"), AudioFormat())
        port.setup = structs.replace(
            port.setup, instructions=session.instructions, input_format=format, output_format=format
        )
        yield from (Followed(said, seed=True) for item in session.input or () if (said := _said(item, port.link)))
    elif sent.type == "session.update" and not port.ready:  # only a client that attaches begins so
        port.setup = structs.replace(port.setup, call_id="unknown")
    elif sent.type == "response.item.create" and sent.item and (said := _said(sent.item, port.link)):
        yield Followed(said)
    elif sent.type.endswith(".append") and sent.content:
        yield Followed(Message("context", sent.content))
    elif sent.type == "response.create":
        yield Followed(Request(), respond=True)


def _said(item: wire.Item, link: Link) -> Said | None:
    if item.type == "function_call_output" and item.call_id:
        return ToolOutput(item.call_id, "", "ok", item.output)
    text = "\n".join(part.text for part in item.parts if part.text)
    images = common.stored_images([part.image_url for part in item.parts], link)
    role = item.role if item.role in ("user", "assistant") and not wording.is_tool_note(text) else "context"
    return Message(role, text, images) if item.parts else None
