"""The parts of the frames that we read."""

from typing import Any

import msgspec
from msgspec import Struct

from turnlog.adapters.common import WireError
from turnlog.core.log.values import Json, Usage


class Part(Struct):
    text: str | None = None
    image_url: str | None = None


class Item(Struct):
    id: str | None = None
    type: str | None = None
    role: str | None = None
    status: str | None = None
    content: list[Part] | str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None

    @property
    def parts(self) -> list[Part]:
        return [Part(self.content)] if isinstance(self.content, str) else self.content or []


class Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Bill(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None
    seconds: float | None = None

    def usage(self) -> Usage:
        read, written = self.input_tokens_details or Details(), self.output_tokens_details or Details()
        return Usage(
            input_tokens=self.input_tokens or 0,
            output_tokens=self.output_tokens or 0,
            cached_tokens=read.cached_tokens or 0,
            cache_write_tokens=read.cache_write_tokens or 0,
            reasoning_tokens=written.reasoning_tokens or 0,
            responses=1,
        )


class Incomplete(Struct):
    reason: str | None = None


class Response(Struct):
    id: str | None = None
    model: str | None = None
    usage: Bill | None = None
    error: WireError | None = None
    incomplete_details: Incomplete | None = None


class BackendEvent(Struct):
    type: str
    response: Response | None = None
    item: Item | None = None
    item_id: str | None = None
    output_index: int | None = None
    delta: str | None = None
    name: str | None = None
    arguments: str | None = None
    code: str | None = None
    message: str | None = None


class Delegation(Struct):
    id: str
    target: str | None = None
    response_id: str | None = None


class Session(Struct):
    id: str | None = None
    expires_at: float | None = None
    instructions: str | None = None
    audio: Json | None = None
    delegation: Json | None = None
    input: list[Item] | None = None


class Frame(Struct, gc=False):
    type: str
    event_id: str | None = None
    client_event_id: str | None = None
    delta: str | None = None
    offset_ms: float | None = None
    start_ms: float | None = None
    end_ms: float | None = None
    delegation: Delegation | None = None
    delegation_id: str | None = None
    event: BackendEvent | str | None = None  # a string is a key
    session: Session | None = None
    usage: Bill | None = None
    reason: str | None = None
    error: WireError | None = None
    content: str | None = None
    item: Item | None = None


DECODER = msgspec.json.Decoder(Frame)
SPARE_KEYS = {"usage", "incomplete_details", "model", "code", "param", "message", "expires_at"}
