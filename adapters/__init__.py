"""A package per protocol, and the table that picks one for a model."""

import importlib
from typing import Any

import msgspec

from turnlog.core.adapter import Adapter, Profile
from turnlog.core.errors import ConfigError
from turnlog.core.values import Json

PROTOCOLS = {
    "openai": "realtime",
    "azure": "realtime",
    "voice-live": "realtime",
    "xai": "realtime",
    "gemini": "gemini",
    "vertex": "gemini",
    "gpt-live": "live",
    "azure-gpt-live": "live",
}


def resolve(model: str, overrides: Json) -> tuple[type[Adapter[Any]], Profile]:
    provider, _, name = model.partition(":")
    if provider not in PROTOCOLS or not name.strip():
        raise ConfigError(
            f"{model!r} is not a model. Write PROVIDER:NAME, such as 'openai:gpt-realtime-2.1'. "
            f"The providers are {', '.join(PROTOCOLS)}."
        )
    protocol = importlib.import_module(f"{__name__}.{PROTOCOLS[provider]}")
    profile: Profile = protocol.profile_for(provider, name)
    if overrides:
        try:
            profile = msgspec.convert(msgspec.to_builtins(profile) | overrides, type(profile))
        except msgspec.ValidationError as error:
            raise ConfigError(f"profile= does not fit {model}: {error}.") from None
    return protocol.ADAPTER, profile
