"""Reads captures as people save them: JSON Lines or one array, of labelled frames or bare ones."""

import importlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Protocol

import msgspec

from turnlog import adapters
from turnlog.core import jsontext, limits
from turnlog.core.errors import LogError
from turnlog.core.log import events as ev
from turnlog.core.log.records import LogReader, is_whole
from turnlog.core.log.store import Store
from turnlog.core.log.values import Json

_OBJECT = msgspec.json.Decoder(Json)


class Line(msgspec.Struct):
    dir: Literal["send", "recv", "close"]
    frame: msgspec.Raw = msgspec.Raw()
    code: int | None = None
    reason: str | None = None
    at: float | None = None
    model: str | None = None  # from here on, after a failover
    place: str = ""  # in the source, for messages

    @property
    def json(self) -> Json:
        """Empty for a frame that is no object, of which the adapter will complain."""
        try:
            return jsontext.decode(_OBJECT, bytes(self.frame))
        except jsontext.Malformed:
            return {}


class Rules(Protocol):
    """The module `capture` beside each adapter. A frame's name is its `type`, or else any of its keys."""

    CLIENT_FRAMES: str  # a pattern for their names
    FIRST_FRAMES: tuple[str, ...]  # the names of those that come once, as a connection opens
    SETTINGS_KEY: str  # of the object in a frame that names the model
    ECHOES_INPUT: bool  # the server repeats typed messages and tool results

    def missing(self, frames: Sequence[Json], sent: Sequence[Json]) -> Iterable[tuple[int, str, Json]]: ...


def rules_for(model: str) -> Rules:
    return importlib.import_module("..capture", adapters.resolve(model, {})[0].__module__)


def read_capture(source: Store, provider: str | None = None) -> tuple[str, list[Line]]:
    """The model and the frames of a capture, or of a log that was written with `record="frames"`.

    `provider`, which may be `PROVIDER:MODEL`, stands in for the header.
    """
    values = _values(source)
    first = next(values, None)
    if first is None:
        raise LogError(f"{source} is not a capture: it is empty.")
    try:
        header = jsontext.decode(_OBJECT, first[1])
    except jsontext.Malformed as error:
        raise LogError(f"{source} is not a capture: {first[0]} is not a JSON object ({error}).") from None
    if header.get("format") == "turnlog":
        reader = LogReader(source.read(), str(source))
        return reader.header.model or "", list(_recorded_frames(reader))
    if "provider" not in header or "dir" in header or "type" in header:
        header, values = {}, itertools.chain([first], values)
    provider, _, name = (provider or str(header.get("provider") or "")).partition(":")
    if provider not in adapters.PROVIDERS:
        wrong = f"its provider is {provider[:40]!r}" if provider else 'it has no header that names a "provider"'
        raise LogError(f"Cannot import {source}: {wrong}. Give --provider, one of {', '.join(adapters.PROVIDERS)}.")
    rules = rules_for(f"{provider}:unknown")
    lines = list(_lines(values, rules, str(source)))
    settings = itertools.chain([{"model": name}, header], (line.json.get(rules.SETTINGS_KEY) for line in lines))
    name = next((str(each["model"]) for each in settings if isinstance(each, dict) and each.get("model")), "")
    return f"{provider}:{re.sub(r'^.*models/', '', name).strip() or 'unknown'}", lines


def _values(source: Store) -> Iterator[tuple[str, bytes]]:
    """Each line, or each member of the array, with its place."""
    first = next((line.lstrip() for line in source.read() if line.strip()), b"")
    if first == b"{":
        raise LogError(f"{source} has an object over several lines. Give one a line (jq -c), or a JSON array.")
    if not first.startswith(b"["):
        return ((f"line {number}", line) for number, line in enumerate(source.read(), 1) if line.strip())
    try:
        members = jsontext.decode(msgspec.json.Decoder(list[msgspec.Raw]), b"\n".join(source.read()))
    except jsontext.Malformed as error:
        raise LogError(f"{source} begins as a JSON array, and is not one: {error}.") from None
    return ((f"member {number}", bytes(member)) for number, member in enumerate(members, 1))


def _lines(values: Iterator[tuple[str, bytes]], rules: Rules, source: str) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    opened_by: set[str] = set()
    for place, text in values:
        try:
            value = jsontext.decode(_OBJECT, text)
            is_bare = value.keys().isdisjoint(("dir", "frame"))
            line = Line("recv", msgspec.Raw(text)) if is_bare else jsontext.decode(decoder, text)
        except jsontext.Malformed as error:
            if is_whole(text.decode(errors="replace").encode()) or next(values, None):
                raise LogError(f"{source}, {place} is damaged: {str(error)[: limits.DIAGNOSTIC_CHARS]}.") from None
            warnings.warn(f"{source}, {place} was cut off in mid-write, and is left out.", stacklevel=2)
            return
        if is_bare:
            names = {str(value["type"])} if "type" in value else set(value)
            if any(re.fullmatch(rules.CLIENT_FRAMES, name) for name in names):
                line.dir = "send"
            if names & opened_by:  # bare frames have no closes among them
                yield Line("close")
                opened_by.clear()
            opened_by |= names.intersection(rules.FIRST_FRAMES)
            line.at = at if isinstance(at := value.get("at"), int | float) else None
        elif line.dir == "close":
            opened_by.clear()
        line.place = place
        yield line


def _recorded_frames(reader: LogReader) -> Iterator[Line]:
    """A handoff is logged while the last model still serves the call."""
    model = next_model = None
    found, at, earlier_at = False, 0.0, 0.0
    for record in reader:
        if record.at > at:
            at, earlier_at = record.at, at
        match record.event:
            case ev.SessionConfigured(setup=setup):
                next_model = setup.model
            case ev.FrameRecorded(direction=direction, frame=frame):
                model, found = model or next_model, True
                way: Literal["send", "recv"] = "send" if direction == "send" else "recv"
                yield Line(way, msgspec.Raw(frame), at=record.at, model=model, place=f"record {record.seq}")
            case ev.ConnectionDropped(reason=reason, close_code=code, error=error):
                model, closed_at = None, earlier_at if reason == "crash" else at  # a crash is logged when it is found
                yield Line("close", code=code, reason=error.message if error else "", at=closed_at)
    if not found:
        raise LogError(f'{reader.name} is a log already, and was not written with record="frames".')
