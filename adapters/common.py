"""Small pieces that several protocols need."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit, urlunsplit

import msgspec
import pybase64

from turnlog.core import jsontext
from turnlog.core.adapter import Link
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import AudioFormat, ImageRef, Json, Problem, ToolSpec

T = TypeVar("T")

G711 = (AudioFormat("ulaw", 8000), AudioFormat("alaw", 8000))
_MEDIA_TYPES = {"pcm16": "audio/pcm", "ulaw": "audio/pcmu", "alaw": "audio/pcma"}
_FOLLOWS_ON = re.compile(r"[\s.,!?;:…'’)\-。、，！？」؟،।]")  # noqa: RUF001
_FATAL = (
    "insufficient_quota",
    "invalid_api_key",
    "account_deactivated",
    "billing_hard_limit_reached",
    "credit_balance_exhausted",
    "forbidden",
    "model_not_found",
)
_OVERLOAD = re.compile(
    r"(rate|session|connection|concurrency).limit|overload|capacity|too.many.(requests|sessions|connections)"
    r"|concurrent.(sessions|connections)|slots are in use|server.(is.)?(busy|full)|(service|temporarily).unavailable",
    re.IGNORECASE,
)


def pcm(*rates: int) -> tuple[AudioFormat, ...]:
    return tuple(AudioFormat("pcm16", rate) for rate in rates)


def format_json(format: AudioFormat) -> Json:
    return {"type": _MEDIA_TYPES[format.encoding]} | ({"rate": format.rate} if format.encoding == "pcm16" else {})


def format_from_json(value: Any, default: AudioFormat) -> AudioFormat:
    name, rate = (value.get("type"), value.get("rate")) if isinstance(value, dict) else (value, None)
    for format in G711:
        if name in (_MEDIA_TYPES[format.encoding], f"g711_{format.encoding}"):
            return format
    return AudioFormat("pcm16", rate) if type(rate) is int and 1000 <= rate <= 384000 else default


def from_base64(text: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise jsontext.Malformed("audio or an image is not base64") from None


def data_url(image: ImageRef, images: Mapping[str, bytes]) -> str:
    return f"data:{image.media_type};base64,{pybase64.b64encode_as_string(images[image.digest])}"


def stored_images(urls: Iterable[str | None], link: Link) -> tuple[ImageRef, ...]:
    """Those of another client's images that came inline."""
    inline = [url.removeprefix("data:").partition(";base64,") for url in urls if url]
    images = []
    for media_type, _, data in inline:
        with suppress(jsontext.Malformed):  # captures often cut media short, and the turn still took place
            images += [link.store_image(from_base64(data), media_type)] if data else []
    return tuple(images)


def function_tool(tool: ToolSpec) -> Json:
    return {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}


def shaped(value: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise jsontext.Malformed(str(error)) from None


def socket_url(base: str, path: str = "", query: Mapping[str, str] | None = None) -> str:
    """`base` with a WebSocket scheme, and with `path` and whatever of `query` it lacks added."""
    parts = urlsplit(base if "://" in base else f"https://{base}")
    added = urlencode({key: value for key, value in (query or {}).items() if f"&{key}=" not in f"&{parts.query}"})
    scheme = {"http": "ws", "https": "wss"}.get(parts.scheme, parts.scheme)
    whole_path = parts.path.rstrip("/") + path if path else parts.path
    return urlunsplit((scheme, parts.netloc, whole_path, "&".join(filter(None, [parts.query, added])), ""))


def azure_host(environ: Mapping[str, str], variable: str) -> str:
    if not (endpoint := environ.get(variable, "").strip()):
        raise ConfigError(f"Set {variable} to your resource's address, or pass url=.")
    parts = urlsplit(socket_url(endpoint))
    return f"{parts.scheme}://{parts.netloc}"


def azure_auth(key: str) -> dict[str, str]:
    is_entra_token = key.startswith("eyJ")  # a JSON Web Token; resource keys never are
    return {"Authorization": f"Bearer {key}"} if is_entra_token else {"api-key": key}


class WireError(msgspec.Struct):
    """An error as OpenAI's protocols write it."""

    type: str | None = None
    code: str | int | None = None
    message: str | None = None
    param: str | None = None
    event_id: str | None = None
    client_event_id: str | None = None

    @property
    def problem(self) -> Problem:
        return Problem(str(self.code or self.type or "error"), self.message or "")

    @property
    def fatal(self) -> bool:
        return self.code in _FATAL or self.type in _FATAL

    @property
    def passing(self) -> bool:
        return self.type == "server_error" or names_overload(f"{self.code} {self.type} {self.message}")


def names_overload(reason: str) -> bool:
    """The server is full, or we are past a rate limit. No two servers say so with the same code."""
    return bool(_OVERLOAD.search(reason))


def names_fatal_error(reason: str) -> bool:
    return any(code in reason for code in _FATAL)


def follows_on(piece: str) -> bool:
    """Whether a piece of a transcript begins as no utterance does: with a space, or a mark that closes something."""
    return _FOLLOWS_ON.match(piece) is not None
