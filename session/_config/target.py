"""A model as something to dial: its provider, address and credentials, checked against the call's settings."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import structs

from turnlog import adapters
from turnlog._config.secrets import secrets_in, without_secrets
from turnlog._config.settings import Model, checked
from turnlog._transport.convert import wire_format
from turnlog.core import jsontext, limits
from turnlog.core.adapter import Adapter, Endpoint, Link, Profile
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log.values import Json, Setup

_HEADER_NAME = re.compile(r"(?!(host|upgrade|connection|sec-websocket-.*)$)[\w!#$%&'*+.^`|~-]+", re.ASCII | re.I)


def register_provider(
    name: str,
    like: str = "compatible",
    *,
    url: str | None = None,
    key_variable: str | None = None,
    profile: Json | None = None,
) -> None:
    """Make `"NAME:MODEL"` work in this process, for a server that speaks as the provider `like` does.

    The key comes from the environment variable `key_variable`, and never from that of `like`.
    """
    own = [name for name, provider in adapters.PROVIDERS.items() if not provider.like]
    if not re.fullmatch(r"[\w.-]+", checked("A provider's name", name, str), re.ASCII) or name in own:
        raise ConfigError(f"{name!r} cannot name a provider. Use letters, digits and . _ -, and a name that is free.")
    if like not in own:
        raise ConfigError(f"like= must be one of {', '.join(own)}.")
    _check_scheme(url)
    keys = [key_variable] if checked("key_variable", key_variable, str | None) else []
    changes = {"key_variables": keys} | (checked("profile", profile, Json | None) or {})
    adapters.resolve(f"{like}:{name}", changes)
    adapters.PROVIDERS[name] = adapters.Provider(adapters.PROVIDERS[like].protocol, like=like, url=url, profile=changes)


class Credentials(NamedTuple):
    key: str
    headers: Mapping[str, str]


class Target:
    """A model that has been checked against the session's settings."""

    def __init__(self, model: Model, base: Setup, environ: Mapping[str, str]) -> None:
        self.model = model
        self._environ = environ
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
        if self._key is None and self.profile.key_variables:
            raise ConfigError(
                f"{model.name} needs a key. Set {' or '.join(self.profile.key_variables)}, or pass api_key=."
            )
        if self._key is not None and not callable(self._key):
            _usable_key(self._key)
        if model.headers is not None and not callable(model.headers):
            _usable_headers(model.headers)
        _check_scheme(model.url)
        self._url = model.url or adapters.provider_of(model.name).url

    @property
    def renewed_by(self) -> str:
        """The app's functions that give credentials for each dial, if any."""
        settings = {"api_key()": self._key, "headers()": self.model.headers}
        return " or ".join(name for name, setting in settings.items() if callable(setting))

    async def credentials(self) -> Credentials:
        key = "" if self._key is None else _usable_key(await _fetched(self._key))
        return Credentials(
            key, {} if self.model.headers is None else _usable_headers(await _fetched(self.model.headers))
        )

    def endpoint(self, adapter: Adapter[Any], credentials: Credentials) -> Endpoint:
        url, own = adapter.endpoint(credentials.key, self._url, self._environ)
        replaced = {name.lower() for name in credentials.headers}
        return Endpoint(
            url, {name: own[name] for name in own if name.lower() not in replaced} | {**credentials.headers}
        )

    def secrets(self, endpoint: Endpoint, credentials: Credentials) -> list[str]:
        return [credentials.key, *secrets_in([self.model.options, endpoint.url, {"headers": credentials.headers}])]

    def applied_to(self, setup: Setup, fallbacks: Sequence["Target"]) -> Setup:
        """As it is logged."""
        model = self.model
        return structs.replace(
            setup,
            model=model.name,
            fallbacks=tuple(each.model.name for each in fallbacks),
            voice=model.voice,
            options=without_secrets(model.options or {}),
            profile=model.profile or {},
        )

    def adapter(self, setup: Setup, link: Link) -> Adapter[Any]:
        on_wire = structs.replace(
            self.applied_to(setup, ()),
            fallbacks=setup.fallbacks,
            options=self.model.options or {},
            input_format=self._input_format,
            output_format=self._output_format,
        )
        return self.adapter_type(on_wire, self.profile, link)

    def check(self, setup: Setup, link: Link) -> None:
        """Rehearses the opening of a connection, so that what cannot be sent is found before dialling."""
        try:
            adapter = self.adapter(setup, replace(link, resumption=None))
            adapter.check(adapter.setup)
            self._check_address(adapter)
            adapter.open([])
        except (AttributeError, TypeError, ValueError, LookupError) as error:
            if not self.model.options:
                raise
            raise ConfigError(f"options= does not have the shape that {self.model.name} takes: {error}.") from None

    def _check_address(self, adapter: Adapter[Any]) -> None:
        """No message quotes the address, which may hold a key."""
        try:
            url = self.endpoint(adapter, Credentials("key", {})).url
            address = urlsplit(url)
            usable = address.scheme in ("ws", "wss") and (address.hostname or "").encode("idna") and address.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(f"The address of {self.model.name} is not valid: check its scheme, host and port.")
        if re.search(r"[\x00-\x20#]", url) or (address.username is not None and address.password is None):
            raise ConfigError(f"The address of {self.model.name} has a space, a # or a user name with no password.")


def listed_models(models: str | Model | Sequence[str | Model], shared: Model) -> list[Model]:
    """`shared` holds the settings given to `connect` itself. Other providers' models must not inherit a key."""
    given = [models] if isinstance(models, str | Model) else models
    if not isinstance(given, Sequence) or not given or not all(isinstance(model, str | Model) for model in given):
        raise ConfigError("The model must be a string such as 'openai:gpt-realtime-2.1', or a list of them.")
    listed = [Model(model) if isinstance(model, str) else model for model in given]
    for name in ("api_key", "url", "headers", "voice", "options", "profile"):
        if (value := getattr(shared, name)) is None:
            continue
        providers = {model.name.partition(":")[0] for model in listed if getattr(model, name) is None}
        if len(providers) > 1 and not (shared.url and name in ("api_key", "url", "headers")):
            raise ConfigError(f"{name}= cannot serve several providers. Give it as turnlog.Model(NAME, {name}=...).")
        listed = [replace(model, **{name: value}) if getattr(model, name) is None else model for model in listed]
    return listed


async def _fetched(setting: Any) -> object:
    value = setting() if callable(setting) else setting
    return await value if inspect.isawaitable(value) else value


def _check_scheme(url: object) -> None:
    if url is not None and not (isinstance(url, str) and url.startswith(("ws://", "wss://"))):
        raise ConfigError("url= must begin with ws:// or wss://.")


def _usable_key(key: object) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise ConfigError("The API key must be a non-empty string of printable ASCII characters with no spaces.")
    return key.strip()


def _usable_headers(headers: object) -> dict[str, str]:
    """No message quotes a value, or a name that is not one, since either may hold a key."""
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers= takes a dict, or a function that returns one, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise ConfigError("headers= has a name that is not valid, or that the WebSocket handshake sets itself.")
        if not (isinstance(value, str) and re.fullmatch(r"[ -~]*", value.strip())):
            raise ConfigError(f"The header {name} must be a string of printable ASCII characters, on one line.")
    return {name: value.strip() for name, value in headers.items()}


def _check_capabilities(name: str, profile: Profile, setup: Setup) -> None:
    semantic = (setup.turn_detection or {}).get("type") == "semantic_vad"
    for wanted, possible, what in [
        (setup.output == "text", profile.text_output, "text-only output (output='text')"),
        (setup.turn_detection is None, profile.push_to_talk, "push-to-talk (turn_detection=None)"),
        (semantic, profile.semantic_vad, "semantic voice detection (turn_detection='semantic_vad')"),
        (bool(setup.call_id), profile.attach, "attaching to a call (call_id=)"),
        (bool(setup.compact_at), profile.two_connections and not setup.call_id, "compact_at= on this call"),
        (setup.delegate, profile.delegate, "client delegation (delegate=)"),
    ]:
        if wanted and not possible:
            raise UnsupportedError(f"{name} does not support {what}.")
