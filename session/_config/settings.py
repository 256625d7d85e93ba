"""The values that `connect` takes."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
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

METADATA_BYTES = 16 << 10  # it is stored again with each change of settings
METADATA_NESTING = 8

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
    dollars: float | Decimal | None = None  # at list prices, of what can be priced; it needs the extra `cost`

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_money = name == "dollars" and isinstance(value, Decimal) and value.is_finite()
            checked(f"Limits.{name}", float(value) if is_money else value, Positive | None)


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


def parse_metadata(value: Json | None) -> Json:
    """A copy, as a replay will read it."""
    encoded = jsontext.encode(checked("metadata", {} if value is None else value, Json))
    if len(encoded) > METADATA_BYTES:
        raise ConfigError(f"metadata has {len(encoded)} bytes as JSON; the limit is {METADATA_BYTES}.")
    copy: Json = {}
    with suppress(jsontext.Malformed):  # too deep even to be read
        copy = jsontext.decode(jsontext.ANY, encoded)
    level: list[Any] = [copy]
    for _ in range(METADATA_NESTING):
        members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
        level = [member for member in members if isinstance(member, dict | list)]
    if level or (value and not copy):
        raise ConfigError(f"metadata is nested more than {METADATA_NESTING} deep.")
    return copy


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
