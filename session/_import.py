"""Turns a capture of wire frames into a log."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal

import msgspec

from turnlog import adapters
from turnlog.core import events as ev
from turnlog.core import jsontext, limits
from turnlog.core.adapter import Adapter, Link
from turnlog.core.errors import LogError
from turnlog.core.follower import Follower
from turnlog.core.ledger import Ledger
from turnlog.core.log import LogReader, header_line, is_whole
from turnlog.core.store import Store
from turnlog.core.values import Clock, Setup
from turnlog.projections.state import Projections


class Line(msgspec.Struct):
    dir: Literal["send", "recv", "close"]
    frame: msgspec.Raw = msgspec.Raw()
    code: int | None = None
    reason: str | None = None
    at: float | None = None
    model: str | None = None  # from here on, after a failover
    place: str = ""  # in the source, for messages


class _Header(msgspec.Struct):
    provider: str | None = None
    model: str | None = None
    format: str | None = None


def read_capture(source: Store) -> tuple[str, Iterator[Line]]:
    """The model and the frames of a capture, or of a log that was written with `record="frames"`."""
    lines = ((number, line) for number, line in enumerate(source.read(), 1) if line.strip())
    _, first = next(lines, (0, b""))
    try:
        header = jsontext.decode(msgspec.json.Decoder(_Header), first)
    except jsontext.Malformed:
        header = _Header()
    if header.format == "turnlog":
        return header.model or "", _recorded_frames(LogReader(source.read(), str(source)))
    if header.provider not in adapters.PROTOCOLS:
        raise LogError(f"{source} is not a capture: {_wrong_with(first, header)}.")
    name = re.sub(r"^.*models/", "", header.model or "") or "unknown"
    return f"{header.provider}:{name}", _captured_frames(lines, str(source))


def _wrong_with(first_line: bytes, header: _Header) -> str:
    providers = ", ".join(adapters.PROTOCOLS)
    if not first_line:
        return "it is empty"
    if b"\0" in first_line[:4]:
        return "it is UTF-16 or UTF-32 text; save it as UTF-8"
    if header.provider:
        return f"its provider is {header.provider[:40]!r}, and not one of {providers}"
    return f'its first line must be a JSON object with a "provider", one of {providers}'


def _captured_frames(lines: Iterator[tuple[int, bytes]], name: str) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    for number, line in lines:
        try:
            captured = jsontext.decode(decoder, line)
            line.decode()  # a raw frame is not checked, and would be lost to the adapter
        except (jsontext.Malformed, UnicodeDecodeError) as error:
            if isinstance(error, UnicodeDecodeError) or is_whole(line) or next(lines, None):
                raise LogError(f"{name}, line {number} is damaged: {str(error)[: limits.DIAGNOSTIC_CHARS]}.") from None
            warnings.warn(f"{name}, line {number} was cut off in mid-write, and is left out.", stacklevel=2)
            return
        captured.place = f"line {number}"
        yield captured


def _recorded_frames(reader: LogReader) -> Iterator[Line]:
    model, found = None, False
    for record in reader:
        match record.event:
            case ev.SessionConfigured(setup=setup):
                model = setup.model
            case ev.FrameRecorded(direction=direction, frame=frame):
                found = True
                way: Literal["send", "recv"] = "send" if direction == "send" else "recv"
                yield Line(way, msgspec.Raw(frame), at=record.at, model=model, place=f"record {record.seq}")
            case ev.ConnectionDropped(close_code=code, error=error):
                yield Line("close", code=code, reason=error.message if error else "", at=record.at)
    if not found:
        raise LogError(f'{reader.name} is a log already, and was not written with record="frames".')


def import_capture(source: Store, target: Store) -> int:
    """Returns the number of records. Nothing is written unless the whole capture can be read."""
    model, lines = read_capture(source)
    ledger = Ledger(Clock(), Projections())
    follower = Follower(ledger, Setup(model=model), _new_adapter)
    stored: list[bytes] = []
    skipped: list[str] = []
    for line in lines:
        if line.model:
            follower.use_model(line.model)
        follower.advance(line.at or 0)
        if line.dir == "recv":
            follower.received(bytes(line.frame))
        elif line.dir == "send":
            follower.sent(bytes(line.frame))
        else:
            follower.closed(line.code or 1006, line.reason or "")
        for record in ledger.log.fresh:
            stored.append(jsontext.encode(record))
            if isinstance(record.event, ev.FrameSkipped):
                skipped.append(f"{line.place}: {record.event.error.message}")
        ledger.log.fresh.clear()
    follower.end()
    stored += map(jsontext.encode, ledger.log.fresh)
    try:
        with closing(target):
            target.create(header_line(None, model))
            target.append(0, stored)
    except OSError as error:
        raise LogError(f"Cannot write the log {target}: {error.strerror or error}.") from None
    if skipped:
        count = "1 frame was" if len(skipped) == 1 else f"{len(skipped)} frames were"
        warnings.warn(f"{source}: {count} not understood and left out, starting at {skipped[0]}.", stacklevel=2)
    return len(stored)


def _new_adapter(setup: Setup, link: Link) -> Adapter[Any]:
    adapter_type, profile = adapters.resolve(setup.model, {})
    return adapter_type(setup, profile, link)
