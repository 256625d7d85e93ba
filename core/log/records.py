"""Records, the append-only log, and its stored form: JSON Lines under a header."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec

from turnlog.core import jsontext, limits
from turnlog.core.errors import LogError
from turnlog.core.log.events import Event, UnknownEvent
from turnlog.core.log.values import Clock

FORMAT_VERSION = 1
Handler = TypeVar("Handler", bound=Callable[..., None])

_EVENT_TYPES = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}
if TYPE_CHECKING:
    _AnyEvent = Event
else:
    _AnyEvent = functools.reduce(operator.or_, _EVENT_TYPES.values())


class Record(msgspec.Struct, frozen=True, gc=False):
    seq: int  # dense, from 0
    at: float  # seconds since the session began
    event: _AnyEvent


class Header(msgspec.Struct, frozen=True):
    format: str
    version: int
    started_at: float | None = None  # seconds since the epoch
    model: str | None = None


def on(*kinds: type[Event]) -> Callable[[Handler], Handler]:
    """Mark a fold's method as its handler for these events."""

    def mark(handler: Handler) -> Handler:
        handler.kinds = kinds  # type: ignore[attr-defined]
        return handler

    return mark


class Fold:
    """State that is a function of the records applied to it. One `@on` handler per event type; none is inherited."""

    _handlers: ClassVar[dict[type[Event], Callable[[Any, Any], None]]]
    at = 0.0  # of the last record handled

    def __init_subclass__(cls) -> None:
        cls._handlers = {kind: method for method in vars(cls).values() for kind in getattr(method, "kinds", ())}


def apply(folds: Iterable[Fold], record: Record) -> None:
    event = record.event
    kind = type(event)
    for fold in folds:
        if handler := fold._handlers.get(kind):
            fold.at = record.at
            handler(fold, event)


class Log:
    """Numbers events and applies them to its folds. The shell takes `fresh` records to the store and to readers."""

    def __init__(self, clock: Clock, folds: Iterable[Fold]) -> None:
        self.clock = clock
        self.folds = list(folds)
        self.length = 0
        self.fresh: list[Record] = []  # appended, and not yet taken by the shell

    def append(self, event: Event) -> None:
        record = Record(self.length, round(self.clock.now, 4), event)
        self.length += 1
        self.fresh.append(record)
        apply(self.folds, record)

    def take_fresh(self) -> list[Record]:
        fresh, self.fresh = self.fresh, []
        return fresh

    def restore(self, record: Record) -> None:
        """Apply a record that an earlier process stored."""
        self.length = record.seq + 1
        self.clock.now = record.at
        apply(self.folds, record)


def header_line(started_at: float | None, model: str) -> bytes:
    return jsontext.encode(Header("turnlog", FORMAT_VERSION, started_at, model))


class _Tagged(msgspec.Struct):
    type: str


class _LaterRecord(msgspec.Struct):
    seq: int
    at: float
    event: _Tagged


class LogReader:
    """The records in a log's lines. `name` is how errors refer to the log."""

    def __init__(self, lines: Iterable[bytes], name: str) -> None:
        self.name = name
        self._lines = enumerate(lines, 1)
        self._decoder = msgspec.json.Decoder(Record)
        self.header = self._read_header()

    def _read_header(self) -> Header:
        first = next((line for _, line in self._lines if line.strip()), b"")
        try:
            header = jsontext.decode(msgspec.json.Decoder(Header), first)
            if header.format != "turnlog":
                raise jsontext.Malformed("another format")
        except jsontext.Malformed as error:
            why = f"its first line is not a turnlog header ({error})" if first else "it is empty"
            is_capture = first.lstrip()[:1] in (b"{", b"[") and b'"turnlog"' not in first
            hint = " If it is a wire capture, use `turnlog import`." if is_capture else ""
            raise LogError(f"{self.name} is not a log: {why}.{hint}") from None
        if header.version > FORMAT_VERSION:
            raise LogError(
                f"{self.name} has log format version {header.version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade turnlog."
            )
        return header

    def __iter__(self) -> Iterator[Record]:
        decode, expected = self._decoder.decode, 0
        for number, line in self._lines:
            try:
                record = decode(line)
            except (ValueError, msgspec.DecodeError, RecursionError):
                if (unusual := self._read_unusual(number, line)) is None:
                    continue
                record = unusual
            if record.seq != expected:
                raise LogError(f"{self.name}, line {number}: expected record {expected}, found {record.seq}.")
            expected += 1
            yield record

    def _read_unusual(self, number: int, line: bytes) -> Record | None:
        if not line.strip():
            return None
        try:
            later = jsontext.decode(msgspec.json.Decoder(_LaterRecord), line)
            if later.event.type not in _EVENT_TYPES:
                return Record(later.seq, later.at, UnknownEvent(later.event.type))
            return jsontext.decode(self._decoder, line)
        except jsontext.Malformed as error:
            if is_whole(line) or any(rest.strip() for _, rest in self._lines):
                cause = str(error)[: limits.DIAGNOSTIC_CHARS]
                raise LogError(f"{self.name}, line {number} is damaged: {cause}.") from None
        warnings.warn(f"{self.name}, line {number} was cut off in mid-write, and is left out.", stacklevel=2)
        return None


def is_whole(line: bytes) -> bool:
    """Whether a line was written to its end. No proper prefix of a JSON object is JSON."""
    try:
        jsontext.decode(jsontext.ANY, line)
    except jsontext.Malformed:
        return False
    return True
