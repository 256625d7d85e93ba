"""How the dialects differ, and the address and configuration that follow from it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import structs

from turnlog.adapters import common
from turnlog.core import jsontext
from turnlog.core.adapter import Endpoint, Profile
from turnlog.core.values import AudioFormat, Json, Setup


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


_OPENAI = Dialect(
    key_variables=("OPENAI_API_KEY",),
    base_url="https://api.openai.com/v1",
    base_variable="OPENAI_BASE_URL",
    input_formats=(*common.pcm(24000), *common.G711),
    output_formats=(*common.pcm(24000), *common.G711),
    text_output=True,
    push_to_talk=True,
    silent_commit=True,
    clear=True,
    semantic_vad=True,
    cancel=True,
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
    transcription_model="whisper-1",
    input_formats=(*common.pcm(24000, 16000, 8000), *common.G711),
    output_formats=(*common.pcm(24000, 16000, 8000), *common.G711),
    attach=False,
)
# Speech recognition, a chat model and speech synthesis in a row.
_CASCADE = structs.replace(
    _VOICE_LIVE, semantic_vad=False, transcription_model="azure-speech", voice_type="azure-standard"
)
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
    return {"openai": _OPENAI, "azure": _AZURE, "xai": _XAI}[provider]


def endpoint(dialect: Dialect, setup: Setup, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
    query = {"call_id": setup.call_id} if setup.call_id else {"model": setup.model_name}
    if dialect.api_version:
        query["api-version"] = environ.get(dialect.api_version_variable) or dialect.api_version
    headers = common.azure_auth(key) if dialect.azure else {"Authorization": f"Bearer {key}"}
    if url:
        return Endpoint(common.socket_url(url, query=query), headers)
    if dialect.azure:
        base = common.azure_host(environ, dialect.base_variable)
    else:
        base = environ.get(dialect.base_variable) or dialect.base_url
    return Endpoint(common.socket_url(base, dialect.path, query), headers)


def changeable(dialect: Dialect, setup: Setup) -> Json:
    """The part of the configuration that `update()` sends."""
    session: Json = {"type": "realtime"} if dialect.session_shape == "nested" else {}
    if setup.instructions is not None:
        session["instructions"] = setup.instructions
    session["tools"] = [common.function_tool(tool) for tool in setup.tools] + setup.options.get("tools", [])
    return session


def configuration(dialect: Dialect, setup: Setup) -> Json:
    model = setup.transcription if isinstance(setup.transcription, str) else dialect.transcription_model
    transcription = {"model": model} if setup.transcription else None
    shaped = (_flat if dialect.session_shape == "flat" else _nested)(dialect, setup, transcription)
    session = changeable(dialect, setup)
    if setup.call_id and not session["tools"]:
        del session["tools"]  # whoever set the call up may have given it some
    options = {key: value for key, value in setup.options.items() if key != "tools"}
    return jsontext.merged(session | shaped, options)


def _nested(dialect: Dialect, setup: Setup, transcription: Json | None) -> Json:
    heard: Json = {"transcription": transcription} if transcription else {}
    spoken: Json = {}
    if not setup.call_id:  # an attached call has negotiated its own formats
        heard["format"] = common.format_json(setup.input_format)
        spoken["format"] = common.format_json(setup.output_format)
    voice = {"voice": setup.voice} if setup.voice else {}
    if dialect.session_shape == "mixed":
        return {"turn_detection": setup.turn_detection, "audio": {"input": heard, "output": spoken}} | voice
    heard["turn_detection"] = setup.turn_detection
    return {"output_modalities": [setup.output], "audio": {"input": heard, "output": spoken | voice}}


def _flat(dialect: Dialect, setup: Setup, transcription: Json | None) -> Json:
    def name(format: AudioFormat) -> str:
        return "pcm16" if format.encoding == "pcm16" else f"g711_{format.encoding}"

    spoken = setup.output_format
    unusual_rate = spoken.encoding == "pcm16" and spoken.rate != 24000
    session: Json = {
        "modalities": ["text", "audio"] if setup.output == "audio" else ["text"],
        "input_audio_format": name(setup.input_format),
        "input_audio_sampling_rate": setup.input_format.rate,
        "output_audio_format": f"pcm16_{spoken.rate}hz" if unusual_rate else name(spoken),
        "turn_detection": setup.turn_detection,
    }
    if transcription:
        session["input_audio_transcription"] = transcription
    if setup.voice:
        is_azure_voice = "Neural" in setup.voice
        session["voice"] = {"type": "azure-standard" if is_azure_voice else dialect.voice_type, "name": setup.voice}
    return session


def adopted(setup: Setup, session: Json) -> Setup:
    """`setup` with what a `session.update` says about the things that change how frames are read."""

    def section(parent: Json, key: str) -> Json:
        return value if isinstance(value := parent.get(key), dict) else {}

    heard, spoken = section(section(session, "audio"), "input"), section(section(session, "audio"), "output")
    detection = heard.get("turn_detection", session.get("turn_detection", setup.turn_detection))
    instructions = session.get("instructions", setup.instructions)
    modalities = session.get("output_modalities", session.get("modalities"))
    transcriber = (section(heard, "transcription") or section(session, "input_audio_transcription")).get("model")
    return structs.replace(
        setup,
        output=("audio" if "audio" in modalities else "text") if isinstance(modalities, list) else setup.output,
        transcription=transcriber if isinstance(transcriber, str) and transcriber else setup.transcription,
        instructions=instructions if isinstance(instructions, str) else None,
        turn_detection=detection if isinstance(detection, dict) and detection.get("type") else None,
        input_format=common.format_from_json(
            heard.get("format", session.get("input_audio_format")), setup.input_format
        ),
        output_format=common.format_from_json(
            spoken.get("format", session.get("output_audio_format")), setup.output_format
        ),
    )
