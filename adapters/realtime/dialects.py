"""How the dialects differ, and the address that follows from it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import structs

from turnlog.adapters import common
from turnlog.core.adapter import Endpoint, Profile
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Setup


class Dialect(Profile, frozen=True, kw_only=True):
    base_url: str = ""
    base_variable: str = ""
    path: str = "/realtime"
    azure: bool = False
    api_version: str = ""
    api_version_variable: str = ""
    session_shape: Literal["nested", "flat", "mixed"] = "nested"
    transcription_model: str = "gpt-realtime-whisper"
    voice_type: str = "openai"  # for the flat shape
    context_role: str = "system"
    call_id_chars: int = 32
    lifetime_seconds: float = 0  # if the provider does not announce it
    truncate_while_open: bool = True
    # The user's item joins in mid-speech, a reply may start before the commit, and a cut reply may never end.
    eager_turns: bool = False
    # In push-to-talk a commit starts a reply by itself, and audio, a clear or a request can each spoil it.
    commit_replies: bool = False
    answers_hosted_calls: bool = False  # it goes on by itself after a call to an MCP server
    hears_keys: bool = False  # it gives a SIP call's key presses to the model by itself
    results_before_requests: bool = False  # it refuses to reply while a call lacks its result


# Some servers accept a setting and then ignore it, so only what all have is assumed.
_COMPATIBLE = Dialect(
    key_variables=(),
    input_formats=common.pcm(24000),
    output_formats=common.pcm(24000),
    text_output=True,
    cancel=True,
)
_OPENAI = structs.replace(
    _COMPATIBLE,
    key_variables=("OPENAI_API_KEY",),
    base_url="https://api.openai.com/v1",
    base_variable="OPENAI_BASE_URL",
    input_formats=(*common.pcm(24000), *common.G711),
    output_formats=(*common.pcm(24000), *common.G711),
    push_to_talk=True,
    silent_commit=True,
    clear=True,
    semantic_vad=True,
    updates_detection=True,
    truncate=True,
    images=True,
    attach=True,
)
_AZURE = structs.replace(
    _OPENAI,
    key_variables=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    base_variable="AZURE_OPENAI_ENDPOINT",
    path="/openai/v1/realtime",
    azure=True,
)
_VOICE_LIVE = structs.replace(
    _AZURE,
    key_variables=("AZURE_VOICELIVE_API_KEY",),
    base_variable="AZURE_VOICELIVE_ENDPOINT",
    path="/voice-live/realtime",
    api_version="2026-07-15",
    api_version_variable="AZURE_VOICELIVE_API_VERSION",
    session_shape="flat",
    transcription_model="azure-speech",  # every model takes it; whisper-1 is for some, and is being retired
    input_formats=(*common.pcm(24000, 16000, 8000), *common.G711),
    output_formats=(*common.pcm(24000, 16000, 8000), *common.G711),
    attach=False,
)
# Speech recognition, a chat model and speech synthesis in a row.
_CASCADE = structs.replace(_VOICE_LIVE, semantic_vad=False, voice_type="azure-standard")
_XAI_FORMATS = (*common.pcm(24000, 8000, 16000, 22050, 32000, 44100, 48000), *common.G711)
_XAI = Dialect(
    key_variables=("XAI_API_KEY",),
    base_url="https://api.x.ai/v1",
    session_shape="mixed",
    transcription_model="grok-transcribe",
    context_role="user",
    call_id_chars=256,
    lifetime_seconds=120 * 60,
    truncate_while_open=False,
    eager_turns=True,
    commit_replies=True,
    answers_hosted_calls=True,
    hears_keys=True,
    input_formats=_XAI_FORMATS,
    output_formats=_XAI_FORMATS,
    push_to_talk=True,
    clear=True,
    cancel=True,
    truncate=True,
    attach=True,
)


def profile_for(provider: str, name: str) -> Dialect:
    if provider == "voice-live" and name.startswith("azure-realtime"):
        return structs.replace(_VOICE_LIVE, voice_type="azure-realtime-native")
    if provider == "voice-live":
        return _VOICE_LIVE if "realtime" in name and not name.startswith("phi") else _CASCADE
    return {"openai": _OPENAI, "azure": _AZURE, "xai": _XAI, "compatible": _COMPATIBLE}[provider]


def endpoint(dialect: Dialect, setup: Setup, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
    query = {"call_id": setup.call_id} if setup.call_id else {"model": setup.model_name}
    if dialect.api_version:
        query["api-version"] = environ.get(dialect.api_version_variable) or dialect.api_version
    headers = common.azure_auth(key) if dialect.azure else {"Authorization": f"Bearer {key}"}
    headers = headers if key else {}
    if url:
        return Endpoint(common.socket_url(url, query=query), headers)
    if dialect.azure:
        base = common.azure_host(environ, dialect.base_variable)
    else:
        base = environ.get(dialect.base_variable) or dialect.base_url
    if not base:
        raise ConfigError(f"{setup.model} needs its server's address, such as url='ws://127.0.0.1:8765/v1/realtime'.")
    return Endpoint(common.socket_url(base, dialect.path, query), headers)
