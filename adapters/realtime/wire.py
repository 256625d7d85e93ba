"""The parts of the frames that we read. Any field may be absent or null."""

from typing import Any

import msgspec
from msgspec import Struct

from turnlog.adapters.common import WireError
from turnlog.core.log.values import RateLimit, Usage


class Part(Struct):
    type: str | None = None
    text: str | None = None
    transcript: str | None = None
    image_url: str | None = None


class Item(Struct):
    id: str | None = None
    type: str | None = None
    role: str | None = None
    status: str | None = None
    content: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None
    error: WireError | None = None
    approval_request_id: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(text for part in self.content or () if (text := part.text or part.transcript))

    @property
    def is_speech(self) -> bool:
        return self.role == "user" and any(part.type == "input_audio" for part in self.content or ())

    @property
    def is_hosted(self) -> bool:
        return self.type in ("mcp_call", "mcp_approval_request")


class Modalities(Struct):
    text_tokens: int | None = None
    audio_tokens: int | None = None
    image_tokens: int | None = None


class Details(Modalities):
    cached_tokens: int | None = None
    cached_tokens_details: Modalities | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Bill(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_token_details: Details | None = None
    output_token_details: Details | None = None
    seconds: float | None = None
    billable_audio_seconds: float | None = None

    def for_response(self, billed_seconds: float) -> Usage:
        read, written = self.input_token_details or Details(), self.output_token_details or Details()
        cached = read.cached_tokens_details or Modalities()
        return Usage(
            input_tokens=self.input_tokens or 0,
            output_tokens=self.output_tokens or 0,
            input_text_tokens=read.text_tokens or 0,
            input_audio_tokens=read.audio_tokens or 0,
            input_image_tokens=read.image_tokens or 0,
            cached_tokens=read.cached_tokens or 0,
            cached_text_tokens=cached.text_tokens or 0,
            cached_audio_tokens=cached.audio_tokens or 0,
            cached_image_tokens=cached.image_tokens or 0,
            cache_write_tokens=read.cache_write_tokens or 0,
            output_text_tokens=written.text_tokens or 0,
            output_audio_tokens=written.audio_tokens or 0,
            reasoning_tokens=written.reasoning_tokens or 0,
            billed_seconds=billed_seconds,
            responses=1,
        )

    def for_transcription(self) -> Usage:
        return Usage(
            transcription_input_tokens=self.input_tokens or 0,
            transcription_output_tokens=self.output_tokens or 0,
            transcription_seconds=self.seconds or 0,
        )


class StatusDetails(Struct):
    reason: str | None = None
    error: WireError | None = None


class Response(Struct):
    id: str | None = None
    status: str | None = None
    status_details: StatusDetails | str | None = None  # xAI writes "unimplemented"
    output: list[Item] | None = None
    metadata: dict[str, Any] | None = None
    usage: Bill | None = None


class Session(Struct, omit_defaults=True):
    expires_at: float | None = None
    audio: Any = None
    output_modalities: Any = None


class Allowance(Struct):
    name: str | None = None
    limit: float | None = None
    remaining: float | None = None
    reset_seconds: float | None = None

    def read(self) -> RateLimit:
        return RateLimit(self.name or "", self.limit, self.remaining, self.reset_seconds)


class Frame(Struct, gc=False):
    type: str
    event_id: str | None = None
    response_id: str | None = None
    item_id: str | None = None
    call_id: str | None = None
    output_index: int | None = None
    content_index: int | None = None
    delta: str | None = None
    text: str | None = None
    transcript: str | None = None
    name: str | None = None
    arguments: str | None = None
    status: str | None = None
    event: str | None = None  # a key; some servers are reported to name it `digit`
    digit: str | None = None
    audio_end_ms: float | None = None
    item: Item | None = None
    response: Response | None = None
    session: Session | None = None
    rate_limits: list[Allowance] | None = None
    usage: Bill | None = None
    error: WireError | None = None


DECODER = msgspec.json.Decoder(Frame)
SPARE_KEYS = {"usage", "status_details", "metadata", "output", "code", "param", "message", "expires_at"}
