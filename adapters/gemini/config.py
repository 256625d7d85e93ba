"""The address of a connection, and its `setup` frame."""

import re
from collections.abc import Mapping
from typing import Any

from turnlog.adapters.gemini import schema
from turnlog.adapters.gemini.models import GeminiProfile
from turnlog.core import jsontext
from turnlog.core.adapter import Endpoint
from turnlog.core.errors import UnsupportedError
from turnlog.core.values import Json, Setup, ToolSpec

_GEMINI_API = "wss://generativelanguage.googleapis.com/ws/google.ai.generativelanguage.{}.GenerativeService.{}"
_VERTEX_PATH = "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
_DETECTION = ("silence_duration_ms", "prefix_padding_ms", "start_of_speech_sensitivity", "end_of_speech_sensitivity")
_USERS_OWN_KEYS = ("args", "response", "parameters", "parametersJsonSchema")


def camel(name: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def camel_keys(value: Any) -> Any:
    """Google's SDK writes snake_case, and the server reads both."""
    if isinstance(value, dict):
        return {camel(k): v if camel(k) in _USERS_OWN_KEYS else camel_keys(v) for k, v in value.items()}
    return [camel_keys(member) for member in value] if isinstance(value, list) else value


def locate(profile: GeminiProfile, setup: Setup, key: str, environ: Mapping[str, str]) -> tuple[Endpoint, str]:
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
    project, location = environ.get("GOOGLE_CLOUD_PROJECT"), environ.get("GOOGLE_CLOUD_LOCATION") or "global"
    if not key.startswith("ya29.") and (not project or key.startswith(("AIza", "AQ."))):
        return Endpoint(f"wss://aiplatform.googleapis.com{_VERTEX_PATH}", by_key), model
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    url = f"wss://{hosts.get(location, f'{location}-aiplatform')}.googleapis.com{_VERTEX_PATH}"
    if project and not model.startswith("projects/"):
        model = f"projects/{project}/locations/{location}/{model}"
    return Endpoint(url, {"Authorization": f"Bearer {key}"}), model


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
        if (parameters := schema.parameters(tool))["properties"]:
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
