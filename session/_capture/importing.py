"""Turns a capture of wire frames into a log."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import msgspec

from turnlog import adapters
from turnlog._capture.reading import Line, Rules, read_capture, rules_for
from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, Link
from turnlog.core.engine.follower import Follower
from turnlog.core.errors import LogError
from turnlog.core.log import events as ev
from turnlog.core.log.records import header_line
from turnlog.core.log.store import Store
from turnlog.core.log.values import Clock, Setup
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections


def import_capture(source: Store, target: Store, provider: str | None = None) -> int:
    """Returns the number of records. Nothing is written unless the whole capture can be read."""
    model, lines = read_capture(source, provider)
    rules, directions = rules_for(model), {line.dir for line in lines}
    lacks_input = "send" not in directions and not rules.ECHOES_INPUT
    ledger = Ledger(Clock(), Projections())
    follower = Follower(ledger, Setup(model=model), _new_adapter)
    stored: list[bytes] = []
    skipped: list[str] = []
    for line in _completed(lines, rules):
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
    if provider and not stored and "send" not in directions:
        raise LogError(f"Cannot import {source}: it has no frame that {provider} would begin a call with.")
    follower.end(saw_results=not lacks_input)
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
    if lacks_input and "recv" in directions:
        lack = "this provider does not repeat typed messages or tool results, so the log lacks any that were sent"
        warnings.warn(f"{source} has only the server's frames, and {lack}.", stacklevel=2)
    return len(stored)


def _completed(lines: list[Line], rules: Rules) -> Iterator[Line]:
    """The lines, and in their places the frames that each connection must also have carried."""
    for _, group in groupby(lines, lambda line: line.dir == "close"):
        connection = list(group)
        frames = [line.json for line in connection]
        sent = [frame for frame, line in zip(frames, connection, strict=True) if line.dir == "send"]
        before = defaultdict(list)
        for place, direction, frame in rules.missing(frames, sent):
            before[place].append((direction, msgspec.Raw(jsontext.encode(frame))))
        for place, line in enumerate(connection):
            yield from (msgspec.structs.replace(line, dir=way, frame=frame) for way, frame in before.get(place, ()))
            yield line


def _new_adapter(setup: Setup, link: Link) -> Adapter[Any]:
    adapter_type, profile = adapters.resolve(setup.model, {})
    return adapter_type(setup, profile, link)
