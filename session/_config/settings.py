"""The values that `connect` takes."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from turnlog.core import jsontext, limits
from turnlog.core.errors import ConfigError, LimitError, UsageError
from turnlog.core.log.values import AudioFormat, Json

T = TypeVar("T")
Key = str | Callable[[], str | Awaitable[str]]
Headers = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]
FormatName = Literal["pcm16", "ulaw", "g711_ulaw", "pcmu", "audio/pcmu", "alaw", "g711_alaw", "pcma", "audio/pcma"]
Detection = Literal["server_vad", "semantic_vad"] | Json | None
Positive = Annotated[float, msgspec.Meta(gt=0)]

_FORMATS = {
    "pcm16": AudioFormat(),
    **{name: AudioFormat("ulaw", 8000) for name in ("ulaw", "g711_ulaw", "pcmu", "audio/pcmu")},
    **{name: AudioFormat("alaw", 8000) for name in ("alaw", "g711_alaw", "pcma", "audio/pcma")},
}
_IMAGE_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"RIFF": "image/webp"}


@dataclass(frozen=True)
class Model:
    """One model of a failover list, with the settings that differ between providers."""

    name: str
    api_key: Key | None = field(default=None, repr=False, kw_only=True)
    url: str | None = field(default=None, repr=False, kw_only=True)
    headers: Headers | None = field(default=None, repr=False, kw_only=True)
    voice: str | None = field(default=None, kw_only=True)
    options: Json | None = field(default=None, repr=False, kw_only=True)
    profile: Json | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checked("A model's name", self.name, str)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Past any of these, the session ends with `LimitError`."""

    tokens: int | None = None
    responses: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked(f"Limits.{name}", value, Positive | None)


@dataclass(frozen=True)
class Image:
    """A PNG, JPEG or WebP image. Its media type is read from its first bytes if it is not given."""

    data: bytes = field(repr=False)
    media_type: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise UsageError(f"An Image takes the bytes of a file, not {type(self.data).__name__}.")
        if len(self.data) > limits.IMAGE_BYTES:
            raise LimitError(f"The image has {len(self.data)} bytes; the limit is {limits.IMAGE_BYTES}.")
        if not isinstance(self.media_type, str) or not re.fullmatch(r"(image/[\w.+-]+)?", self.media_type):
            raise UsageError(f"An Image's media type is such as 'image/png', not {self.media_type!r}.")
        known = (name for signature, name in _IMAGE_SIGNATURES.items() if self.data.startswith(signature))
        if not (media_type := self.media_type or next(known, "")):
            raise UsageError("These bytes are not a PNG, JPEG or WebP image.")
        object.__setattr__(self, "media_type", media_type)


def checked(name: str, value: T, shape: Any) -> T:
    try:
        msgspec.convert(value, shape)
        jsontext.encode(value)
    except (msgspec.ValidationError, TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid: {error}.") from None
    return value


def parse_format(value: object) -> AudioFormat:
    format = _FORMATS.get(value) if isinstance(value, str) else value
    if isinstance(format, AudioFormat) and format.encoding == "pcm16":
        checked("audio_format's rate", format.rate, Annotated[int, msgspec.Meta(ge=8000, le=192000)])
        return format
    if isinstance(format, AudioFormat) and format in _FORMATS.values():
        return format
    raise ConfigError(f"audio_format is {value!r}. Use 'pcm16', 'ulaw', 'alaw' or AudioFormat('pcm16', RATE).")


def parse_detection(value: Detection) -> Json | None:
    if isinstance(value, str):
        return {"type": checked("turn_detection", value, Literal["server_vad", "semantic_vad"])}
    return None if checked("turn_detection", value, Json | None) is None else {"type": "server_vad"} | (value or {})
