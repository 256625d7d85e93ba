"""The address of a connection, and its `setup` frame."""

import re
from collections.abc import Mapping
from typing import Any

from turnlog.adapters.gemini import schema
from turnlog.adapters.gemini.models import GeminiProfile
from turnlog.core import jsontext
from turnlog.core.adapter import Endpoint
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log.values import Json, Setup, ToolSpec

_GEMINI_API = "wss://generativelanguage.googleapis.com/ws/google.ai.generativelanguage.{}.GenerativeService.{}"
_VERTEX_PATH = "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
_VERTEX_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
_DETECTION = ("silence_duration_ms", "prefix_padding_ms", "start_of_speech_sensitivity", "end_of_speech_sensitivity")
_USERS_OWN_KEYS = ("args", "response", "parameters", "parametersJsonSchema")


def camel(name: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def camel_keys(value: Any) -> Any:
    """Google's SDK writes snake_case, and the server reads both."""
    if isinstance(value, dict):
        return {camel(k): v if camel(k) in _USERS_OWN_KEYS else camel_keys(v) for k, v in value.items()}
    return [camel_keys(member) for member in value] if isinstance(value, list) else value


def locate(
    profile: GeminiProfile, setup: Setup, key: str, url: str | None, environ: Mapping[str, str]
) -> tuple[Endpoint, str]:
    """The endpoint, and the name that the model has there."""
    name, by_key = setup.model_name, {"x-goog-api-key": key}
    if not profile.vertex:
        model = name if name.startswith("models/") else f"models/{name}"
        if key.startswith("auth_tokens/"):
            url = _GEMINI_API.format("v1alpha", "BidiGenerateContentConstrained")
            return Endpoint(url, {"Authorization": f"Token {key}"}), model
        version = "v1alpha" if "proactivity" in setup.options else "v1beta"
        return Endpoint(_GEMINI_API.format(version, "BidiGenerateContent"), by_key), model
    model = name if "/" in name else f"publishers/google/models/{name}"
    named = re.match("projects/([^/]+)/locations/([^/]+)/", model)
    project, location = named.groups() if named else map(environ.get, ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"))
    is_token = key.startswith("ya29.") or bool(project and not key.startswith(("AIza", "AQ.")))
    if is_token and not (project or url):
        raise ConfigError(f"{setup.model} needs a project to go with an OAuth token. Set GOOGLE_CLOUD_PROJECT.")
    # As in Google's SDK, a key that is passed in ignores the environment's location, and one from there does not.
    if not (is_token or named or (location and key in (environ.get(v, "").strip() for v in profile.key_variables))):
        project, location = None, "global"
    location = location or "us-central1"  # Google says that `global` does not serve the Live models
    host = _VERTEX_HOSTS.get(location, f"{location}-aiplatform")
    model = f"projects/{project}/locations/{location}/{model}" if project and not named else model
    headers = {"Authorization": f"Bearer {key}"} if is_token else by_key
    return Endpoint(f"wss://{host}.googleapis.com{_VERTEX_PATH}", headers), model


def thinks_at_length(profile: GeminiProfile, setup: Setup) -> bool:
    """With a thinking level, the newest models take on extended thinking's rules for tools."""
    thinking = camel_keys(setup.options).get("generationConfig", {}).get("thinkingConfig", {})
    levelled = str(thinking.get("thinkingLevel")).upper() in ("LOW", "MEDIUM", "HIGH")
    return not profile.blocking_calls or (levelled and profile.background_by_default)


def blocks(profile: GeminiProfile, setup: Setup, tool: ToolSpec) -> bool:
    return not thinks_at_length(profile, setup) and not (tool.background and profile.background_calls)


def changeable(profile: GeminiProfile, setup: Setup) -> Json:
    declarations = []
    for tool in setup.tools:
        declaration: Json = {"name": tool.name, "description": tool.description}
        if (parameters := schema.parameters(tool)).get("properties", True):
            declaration["parameters"] = parameters
        if not blocks(profile, setup, tool):
            declaration["behavior"] = "NON_BLOCKING"
        elif profile.background_by_default:
            declaration["behavior"] = "BLOCKING"
        declarations.append(declaration)
    tools = [{"functionDeclarations": declarations}] * bool(declarations) + setup.options.get("tools", [])
    instructions = {"systemInstruction": {"parts": [{"text": setup.instructions}]}} if setup.instructions else {}
    return instructions | {"tools": tools}


def configuration(profile: GeminiProfile, setup: Setup) -> Json:
    generation: Json = {"responseModalities": [setup.output.upper()]}
    if setup.voice:
        generation["speechConfig"] = {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": setup.voice}}}
    if profile.thinking_level:
        generation["thinkingConfig"] = {"thinkingLevel": profile.thinking_level}
    body = {key: value for key, value in changeable(profile, setup).items() if value} | {
        "generationConfig": generation,
        "sessionResumption": {},
        "contextWindowCompression": {"slidingWindow": {}},  # without it a call ends after 15 minutes
    }
    if setup.output == "audio":
        body["outputAudioTranscription"] = {}
    if setup.transcription:
        body["inputAudioTranscription"] = {}
    if realtime := _realtime_input(setup):
        body["realtimeInputConfig"] = realtime
    return jsontext.merged(body, camel_keys({key: value for key, value in setup.options.items() if key != "tools"}))


def _realtime_input(setup: Setup) -> Json:
    if setup.turn_detection is None:
        return {"automaticActivityDetection": {"disabled": True}}
    given = setup.turn_detection
    if unknown := given.keys() - {"type", "interrupt_response", *_DETECTION}:
        raise UnsupportedError(f"{setup.model} does not support {', '.join(sorted(unknown))} in turn_detection.")
    detection = {camel(key): given[key] for key in _DETECTION if key in given}
    handling = {"activityHandling": "NO_INTERRUPTION"} if given.get("interrupt_response") is False else {}
    return ({"automaticActivityDetection": detection} if detection else {}) | handling
