"""The simulated providers, by the name that begins a model string."""

from dataclasses import dataclass

from turnlog.core.errors import ConfigError
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.gemini import GeminiServer
from turnlog.simulation.servers.live import LiveServer
from turnlog.simulation.servers.realtime import AzureServer, OpenAIServer, VoiceLiveServer
from turnlog.simulation.servers.xai import XaiServer


@dataclass(frozen=True)
class Provider:
    server: type[Server]
    model: str  # a default to give to `connect`


PROVIDERS = {
    "openai": Provider(OpenAIServer, "openai:gpt-realtime-2.1"),
    "azure": Provider(AzureServer, "azure:gpt-realtime"),
    "xai": Provider(XaiServer, "xai:grok-voice-latest"),
    "gemini": Provider(GeminiServer, "gemini:gemini-3.8-live"),
    "gpt-live": Provider(LiveServer, "gpt-live:gpt-live-1"),
    "voice-live": Provider(VoiceLiveServer, "voice-live:gpt-realtime"),
    "vertex": Provider(GeminiServer, "vertex:gemini-live-2.5-flash-native-audio"),
}


def provider_named(name: str) -> Provider:
    if name not in PROVIDERS:
        raise ConfigError(f"There is no simulated provider {name!r}. There are {', '.join(PROVIDERS)}.")
    return PROVIDERS[name]
