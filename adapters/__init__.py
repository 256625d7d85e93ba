"""The registry of providers. Each speaks a protocol, which is a package here with `ADAPTER` and `profile_for`."""

import importlib
from typing import Any, NamedTuple

import msgspec

from turnlog.core.adapter import Adapter, Profile
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Json


class Provider(NamedTuple):
    protocol: str
    traced_as: str | None = None  # its `gen_ai.provider.name` in OpenTelemetry, if that is not its name here
    seller: str | None = None  # its id in the price list, if that has its rates
    # For one that an app registered: the provider whose profiles it starts from, and how it differs.
    like: str | None = None
    url: str | None = None
    profile: Json = {}  # noqa: RUF012 (never changed)


PROVIDERS = {
    "openai": Provider("realtime", seller="openai"),
    "azure": Provider("realtime", "azure.ai.openai", "azure"),
    "voice-live": Provider("realtime", "azure.ai.voice_live"),  # the price list would answer with OpenAI's rates
    "xai": Provider("realtime", "x_ai", "x-ai"),
    "compatible": Provider("realtime"),
    "gemini": Provider("gemini", "gcp.gemini", "google"),
    "vertex": Provider("gemini", "gcp.vertex_ai", "google"),
    "gpt-live": Provider("live", "openai", "openai"),
    "azure-gpt-live": Provider("live", "azure.ai.openai", "azure"),
}


def provider_of(model: str) -> Provider:
    """A log may name a provider that only the process which wrote it had registered. Nothing is known of that one."""
    return PROVIDERS.get(model.partition(":")[0], Provider(""))


def resolve(model: str, overrides: Json) -> tuple[type[Adapter[Any]], Profile]:
    prefix, _, name = model.partition(":")
    if prefix not in PROVIDERS or not name.strip():
        raise ConfigError(
            f"{model!r} is not a model. Write PROVIDER:NAME, such as 'openai:gpt-realtime-2.1'. "
            f"The providers are {', '.join(PROVIDERS)}."
        )
    provider = PROVIDERS[prefix]
    protocol = importlib.import_module(f"{__name__}.{provider.protocol}")
    profile: Profile = protocol.profile_for(provider.like or prefix, name)
    if overrides := provider.profile | overrides:
        try:
            profile = msgspec.convert(msgspec.to_builtins(profile) | overrides, type(profile))
        except msgspec.ValidationError as error:
            raise ConfigError(f"profile= does not fit {model}: {error}.") from None
    return protocol.ADAPTER, profile
