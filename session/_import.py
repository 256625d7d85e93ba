"""Turns a capture of wire frames into a log."""

import re
from collections.abc import Iterable, Iterator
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
from turnlog.core.log import LogReader, header_line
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


class _Header(msgspec.Struct):
    provider: str | None = None
    model: str | None = None
    format: str | None = None


def read_capture(source: Store) -> tuple[str, Iterator[Line]]:
    """The model and the frames of a capture, or of a log that was written with `record="frames"`."""
    lines = ((number, line) for number, line in enumerate(source.read(), 1) if line.strip())
    try:
        header = jsontext.decode(msgspec.json.Decoder(_Header), next(lines, (0, b""))[1])
    except jsontext.Malformed:
        header = _Header()
    if header.format == "turnlog":
        return header.model or "", _recorded_frames(LogReader(source.read(), str(source)))
    if header.provider not in adapters.PROTOCOLS:
        raise LogError(
            f'{source} is not a capture: its first line must be UTF-8 JSON with a "provider", '
            f"one of {', '.join(adapters.PROTOCOLS)}."
        )
    name = re.sub(r"^.*models/", "", header.model or "") or "unknown"
    return f"{header.provider}:{name}", _captured_frames(lines, str(source))


def _captured_frames(lines: Iterable[tuple[int, bytes]], name: str) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    for number, line in lines:
        try:
            yield jsontext.decode(decoder, line)
        except jsontext.Malformed as error:
            raise LogError(f"{name}, line {number} is damaged: {str(error)[: limits.DIAGNOSTIC_CHARS]}.") from None


def _recorded_frames(reader: LogReader) -> Iterator[Line]:
    model, found = None, False
    for record in reader:
        match record.event:
            case ev.SessionConfigured(setup=setup):
                model = setup.model
            case ev.FrameRecorded(direction=direction, frame=frame):
                found = True
                yield Line("send" if direction == "send" else "recv", msgspec.Raw(frame), at=record.at, model=model)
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
        stored += map(jsontext.encode, ledger.log.fresh)
        ledger.log.fresh.clear()
    follower.end()
    stored += map(jsontext.encode, ledger.log.fresh)
    try:
        with closing(target):
            target.create(header_line(None, model))
            target.append(0, stored)
    except OSError as error:
        raise LogError(f"Cannot write the log {target}: {error.strerror or error}.") from None
    return len(stored)


def _new_adapter(setup: Setup, link: Link) -> Adapter[Any]:
    adapter_type, profile = adapters.resolve(setup.model, {})
    return adapter_type(setup, profile, link)
