"""The simulated providers, by the name that begins a model string."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnlog.core.errors import ConfigError
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.gemini.server import GeminiServer
from turnlog.simulation.servers.live.server import LiveServer
from turnlog.simulation.servers.realtime.self_hosted import SelfHostedServer
from turnlog.simulation.servers.realtime.vendors import AzureServer, OpenAIServer, VoiceLiveServer
from turnlog.simulation.servers.realtime.xai import XaiServer

_PCM = (("pcm16", 24000),)
_ALL = ("call_id", "commit_audio()", "commit_audio(respond=False)", "clear_audio()", "images", "played_ms")


@dataclass(frozen=True)
class Provider:
    server: type[Server]
    model: str  # a default to give to `connect`
    url_part: str  # a session dials the real address, and the last provider whose part is in that answers
    environ: Mapping[str, str] = field(default_factory=dict)  # what a session needs to dial it
    url: str | None = None  # for one that has no address of its own
    truncates: bool = True  # it can forget what was not heard
    takes: tuple[str, ...] = _ALL  # as an `UnsupportedError` would name them
    outputs: tuple[tuple[str, int], ...] = (*_PCM, ("ulaw", 8000), ("alaw", 8000))  # any other audio is converted


_KEY = "simulated-key"
_PLAIN: Mapping[str, Any] = {"truncates": False, "outputs": _PCM, "takes": ()}
_GEMINI: Mapping[str, Any] = {**_PLAIN, "takes": ("commit_audio()", "images", "video")}
_XAI = ("call_id", "commit_audio()", "clear_audio()", "played_ms")
_AZURE = {"AZURE_OPENAI_API_KEY": _KEY, "AZURE_OPENAI_ENDPOINT": "https://simulated.openai.azure.com"}
_VOICE_LIVE = {"AZURE_VOICELIVE_API_KEY": _KEY, "AZURE_VOICELIVE_ENDPOINT": "https://simulated.services.ai.azure.com"}

PROVIDERS = {
    "openai": Provider(OpenAIServer, "openai:gpt-realtime-2.1", "", {"OPENAI_API_KEY": _KEY}),
    "azure": Provider(AzureServer, "azure:gpt-realtime", "azure", _AZURE),
    "xai": Provider(XaiServer, "xai:grok-voice-latest", "x.ai", {"XAI_API_KEY": _KEY}, takes=_XAI),
    "gemini": Provider(
        GeminiServer, "gemini:gemini-3.8-live", "BidiGenerateContent", {"GOOGLE_API_KEY": _KEY}, **_GEMINI
    ),
    "gpt-live": Provider(
        LiveServer, "gpt-live:gpt-live-1", "/live/sessions", truncates=False, takes=("call_id", "images")
    ),
    "voice-live": Provider(VoiceLiveServer, "voice-live:gpt-realtime", "/voice-live/", _VOICE_LIVE, takes=_ALL[1:]),
    "vertex": Provider(GeminiServer, "vertex:gemini-live-2.5-flash-native-audio", "aiplatform", **_GEMINI),
    "compatible": Provider(
        SelfHostedServer, "compatible:local", "self-hosted", url="ws://self-hosted.invalid/v1/realtime", **_PLAIN
    ),
}


def provider_named(name: str) -> Provider:
    if name not in PROVIDERS:
        raise ConfigError(f"There is no simulated provider {name!r}. There are {', '.join(PROVIDERS)}.")
    return PROVIDERS[name]
