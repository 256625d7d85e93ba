"""The values that `connect` takes, and the checks that run before anything is dialled."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import structs

from turnlog import adapters
from turnlog._convert import wire_format
from turnlog._secrets import secrets_in, without_secrets
from turnlog.core import jsontext, limits
from turnlog.core.adapter import Adapter, Link, Profile
from turnlog.core.errors import ConfigError, LimitError, UnsupportedError, UsageError
from turnlog.core.values import AudioFormat, Json, Setup

T = TypeVar("T")
Key = str | Callable[[], str | Awaitable[str]]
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


@dataclass(frozen=True, kw_only=True)
class Reconnect:
    """The first redial is immediate. Then the wait doubles from `delay` to `max_delay` seconds, give or take 25%."""

    attempts: int = 6
    delay: float = 0.25
    max_delay: float = 8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked(f"Reconnect.{name}", value, Annotated[float, msgspec.Meta(ge=0)])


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


class Target:
    """A model that has been checked against the session's settings."""

    def __init__(self, model: Model, fallbacks: Sequence[Model], base: Setup, environ: Mapping[str, str]) -> None:
        self.model = model
        self._environ = environ
        self._fallbacks = tuple(fallback.name for fallback in fallbacks)
        for name in ("options", "profile"):
            if jsontext.too_deep(checked(name, getattr(model, name), Json | None)):
                raise ConfigError(f"{name} is nested more than {limits.NESTING} deep.")
        checked("voice", model.voice, str | None)
        self.adapter_type, self.profile = adapters.resolve(model.name, model.profile or {})
        _check_capabilities(model.name, self.profile, base)
        self._input_format = wire_format(model.name, base.input_format, self.profile.input_formats)
        self._output_format = wire_format(model.name, base.output_format, self.profile.output_formats)
        # An empty api_key= must not send the environment's key to whatever url= names.
        from_environ = next(filter(None, map(environ.get, self.profile.key_variables)), None)
        self._key = from_environ if model.api_key is None else model.api_key
        if self._key is None:
            raise ConfigError(
                f"{model.name} needs a key. Set {' or '.join(self.profile.key_variables)}, or pass api_key=."
            )
        if not callable(self._key):
            _usable(self._key)
        if model.url is not None and not (isinstance(model.url, str) and model.url.startswith(("ws://", "wss://"))):
            raise ConfigError("url= must begin with ws:// or wss://.")
        self.secrets = list(secrets_in(model.options))

    @property
    def key_is_renewable(self) -> bool:
        return callable(self._key)

    async def key(self) -> str:
        key: Any = self._key
        key = key() if callable(key) else key
        return _usable(await key if inspect.isawaitable(key) else key)

    def applied_to(self, setup: Setup) -> Setup:
        """As it is logged."""
        model = self.model
        return structs.replace(
            setup,
            model=model.name,
            fallbacks=self._fallbacks,
            voice=model.voice,
            options=without_secrets(model.options or {}),
            profile=model.profile or {},
        )

    def adapter(self, setup: Setup, link: Link) -> Adapter[Any]:
        on_wire = structs.replace(
            self.applied_to(setup),
            options=self.model.options or {},
            input_format=self._input_format,
            output_format=self._output_format,
        )
        return self.adapter_type(on_wire, self.profile, link)

    def check(self, setup: Setup, link: Link) -> None:
        """Rehearses the opening of a connection, so that what cannot be sent is found before dialling."""
        try:
            adapter = self.adapter(setup, replace(link, resumption=None, memory={}))
            adapter.check(adapter.setup)
            _check_address(self.model, adapter, self._environ)
            adapter.open([])
        except (AttributeError, TypeError, ValueError, LookupError) as error:
            if not self.model.options:
                raise
            raise ConfigError(f"options= does not have the shape that {self.model.name} takes: {error}.") from None


def listed_models(models: str | Model | Sequence[str | Model], shared: Model) -> list[Model]:
    """`shared` holds the settings given to `connect` itself. Other providers' models must not inherit a key."""
    given = [models] if isinstance(models, str | Model) else models
    if not isinstance(given, Sequence) or not given or not all(isinstance(model, str | Model) for model in given):
        raise ConfigError("The model must be a string such as 'openai:gpt-realtime-2.1', or a list of them.")
    listed = [Model(model) if isinstance(model, str) else model for model in given]
    for name in ("api_key", "url", "voice", "options", "profile"):
        if (value := getattr(shared, name)) is None:
            continue
        providers = {model.name.partition(":")[0] for model in listed if getattr(model, name) is None}
        if len(providers) > 1 and not (shared.url and name in ("api_key", "url")):
            raise ConfigError(f"{name}= cannot serve several providers. Give it as turnlog.Model(NAME, {name}=...).")
        listed = [replace(model, **{name: value}) if getattr(model, name) is None else model for model in listed]
    return listed


def _check_address(model: Model, adapter: Adapter[Any], environ: Mapping[str, str]) -> None:
    """No message quotes the address, which may hold a key."""
    try:
        url = adapter.endpoint("key", model.url, environ).url
        address = urlsplit(url)
        usable = address.scheme in ("ws", "wss") and (address.hostname or "").encode("idna") and address.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"The address of {model.name} is not valid: check its scheme, host and port.")
    if re.search(r"[\x00-\x20#]", url) or (address.username is not None and address.password is None):
        raise ConfigError(f"The address of {model.name} has a space, a # or a user name with no password.")


def _usable(key: object) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise ConfigError("The API key must be a non-empty string of printable ASCII characters with no spaces.")
    return key.strip()


def _check_capabilities(name: str, profile: Profile, setup: Setup) -> None:
    semantic = (setup.turn_detection or {}).get("type") == "semantic_vad"
    for wanted, possible, what in [
        (setup.output == "text", profile.text_output, "text-only output (output='text')"),
        (setup.turn_detection is None, profile.push_to_talk, "push-to-talk (turn_detection=None)"),
        (semantic, profile.semantic_vad, "semantic voice detection (turn_detection='semantic_vad')"),
        (bool(setup.call_id), profile.attach, "attaching to a call (call_id=)"),
        (setup.delegate, profile.delegate, "client delegation (delegate=)"),
    ]:
        if wanted and not possible:
            raise UnsupportedError(f"{name} does not support {what}.")
