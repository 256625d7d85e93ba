"""The frames that Gemini Live reads. Like any protobuf service, it takes either case and refuses unknown fields."""

import base64
import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from turnlog.simulation.servers.truth import Json

INVALID_ARGUMENT = "Request contains an invalid argument."


class Refused(Exception):
    """The protocol has no error frame: whatever is refused closes the socket."""

    def __init__(self, reason: str, code: int = 1007, *, knowable: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.code, self.knowable = reason, code, knowable


def unknown_field(name: str, where: str) -> Refused:
    return Refused(f"Invalid JSON payload received. Unknown name \"{name}\" at '{where}': Cannot find field.")


@dataclass(frozen=True)
class _MapOf:
    """An object whose keys are the client's own, and so keep their case."""

    values: Json


# A shape is a dict (a message), a list (repeated), a set (an enum), a `_MapOf` or a type. `dict` is any object.
_BLOB = {"data": bytes, "mimeType": str, "displayName": str}
_FUNCTION_RESPONSE = {
    "id": str,
    "name": str,
    "response": dict,
    "scheduling": {"SCHEDULING_UNSPECIFIED", "WHEN_IDLE", "INTERRUPT", "SILENT"},
    "willContinue": bool,
    "parts": [{"inlineData": _BLOB}],
}
_PART = {
    "text": str,
    "thought": bool,
    "thoughtSignature": bytes,
    "inlineData": _BLOB,
    "functionCall": {"id": str, "name": str, "args": dict},
    "functionResponse": _FUNCTION_RESPONSE,
}
_CONTENT = {"role": str, "parts": [_PART]}
_SCHEMA: Json = {
    "type": {"STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL"},
    "nullable": bool,
    **dict.fromkeys(("description", "title", "format", "pattern"), str),
    "required": [str],
    "enum": [str],
    "propertyOrdering": [str],
    **dict.fromkeys(("default", "example"), object),
    **dict.fromkeys(("minimum", "maximum"), float),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), int),
}
_SCHEMA.update(items=_SCHEMA, anyOf=[_SCHEMA], properties=_MapOf(_SCHEMA))
_DECLARATION = {
    "name": str,
    "description": str,
    "behavior": {"UNSPECIFIED", "BLOCKING", "NON_BLOCKING"},
    "parameters": _SCHEMA,
    "response": _SCHEMA,
    "parametersJsonSchema": object,
    "responseJsonSchema": object,
}
_TOOLS = [{"functionDeclarations": [_DECLARATION], "googleSearch": dict}]
_GENERATION_CONFIG = {
    "responseModalities": [{"AUDIO", "TEXT"}],
    "speechConfig": {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": str}}, "languageCode": str},
    "thinkingConfig": {
        "includeThoughts": bool,
        "thinkingBudget": int,
        "thinkingLevel": {"MINIMAL", "LOW", "MEDIUM", "HIGH", "XHIGH"},
    },
    "mediaResolution": {f"MEDIA_RESOLUTION_{level}" for level in ("UNSPECIFIED", "LOW", "MEDIUM", "HIGH")},
    "enableAffectiveDialog": bool,
    **dict.fromkeys(("temperature", "topP", "topK", "presencePenalty", "frequencyPenalty"), float),
    **dict.fromkeys(("maxOutputTokens", "seed", "candidateCount"), int),
}
_REALTIME_INPUT_CONFIG = {
    "automaticActivityDetection": {
        "disabled": bool,
        "startOfSpeechSensitivity": {f"START_SENSITIVITY_{level}" for level in ("UNSPECIFIED", "HIGH", "LOW")},
        "endOfSpeechSensitivity": {f"END_SENSITIVITY_{level}" for level in ("UNSPECIFIED", "HIGH", "LOW")},
        "prefixPaddingMs": int,
        "silenceDurationMs": int,
    },
    "activityHandling": {"ACTIVITY_HANDLING_UNSPECIFIED", "START_OF_ACTIVITY_INTERRUPTS", "NO_INTERRUPTION"},
    "turnCoverage": {
        "TURN_COVERAGE_UNSPECIFIED",
        "TURN_INCLUDES_ONLY_ACTIVITY",
        "TURN_INCLUDES_AUDIO_ACTIVITY_AND_ALL_VIDEO",
        "TURN_INCLUDES_ALL_INPUT",
    },
}
_TRANSCRIPTION = {"languageCodes": [str], "customVocabulary": [str]}
_CLIENT_MESSAGE = {
    "setup": {
        "model": str,
        "generationConfig": _GENERATION_CONFIG,
        "systemInstruction": _CONTENT,
        "tools": _TOOLS,
        "realtimeInputConfig": _REALTIME_INPUT_CONFIG,
        "inputAudioTranscription": _TRANSCRIPTION,
        "outputAudioTranscription": _TRANSCRIPTION,
        "contextWindowCompression": {"triggerTokens": int, "slidingWindow": {"targetTokens": int}},
        "sessionResumption": {"handle": str, "transparent": bool},
        "historyConfig": {"initialHistoryInClientContent": bool},
        "proactivity": {"proactiveAudio": bool},
        "safetySettings": [dict],
    },
    "clientContent": {"turns": [_CONTENT], "turnComplete": bool},
    "realtimeInput": {
        "audio": _BLOB,
        "video": _BLOB,
        "mediaChunks": [_BLOB],
        "text": str,
        "audioStreamEnd": bool,
        "activityStart": {},
        "activityEnd": {},
    },
    "toolResponse": {"functionResponses": [_FUNCTION_RESPONSE]},
    "contextUpdate": {"systemInstruction": _CONTENT, "tools": {"tools": _TOOLS}},
}


def read_frame(frame: Json) -> tuple[str, Json]:
    """The kind of a client frame and its body, in camelCase, without nulls and with base64 decoded."""
    message = _read(frame, _CLIENT_MESSAGE, "message")
    if len(message) != 1:
        raise Refused(f"{INVALID_ARGUMENT} A message sets exactly one field.")
    kind, body = message.popitem()
    return kind, body


def pcm_rate(blob: Json) -> int:
    mime_type = blob.get("mimeType", "")
    if not (match := re.fullmatch(r"audio/pcm(?:; ?rate=([1-9]\d*))?", mime_type)):
        raise Refused(f"{INVALID_ARGUMENT} Unsupported audio type '{mime_type}'.")
    return int(match[1] or 16000)


def result_text(result: Json) -> str:
    response = result.get("response", {})
    return json.dumps(response["output"] if response.keys() == {"output"} else response)


def blob_text(blob: Json) -> str:
    return base64.b64encode(blob.get("data", b"")).decode()


@functools.lru_cache(maxsize=512)
def _camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def _read(value: Any, shape: Any, where: str) -> Any:
    if isinstance(shape, dict) and isinstance(value, dict):
        message = {}
        for written, member in value.items():
            if (name := _camel_case(written)) not in shape:
                raise unknown_field(written, where)
            if member is not None:
                message[name] = _read(member, shape[name], name)
        return message
    if isinstance(shape, _MapOf) and isinstance(value, dict):
        return {key: _read(member, shape.values, key) for key, member in value.items()}
    if isinstance(shape, list) and isinstance(value, list):
        return [_read(member, shape[0], where) for member in value]
    if isinstance(shape, set) and isinstance(value, str) and value in shape:
        return value
    if shape is object or type(value) is shape or (shape is float and type(value) is int):
        return value
    try:
        if shape is int and (isinstance(value, str) or (isinstance(value, float) and value.is_integer())):
            return int(value)
        if shape is bytes and isinstance(value, str):
            return base64.b64decode(value.replace("-", "+").replace("_", "/") + "=" * (-len(value) % 4), validate=True)
    except ValueError:
        pass
    raise Refused(f"Invalid value at '{where}': {value!r:.60}")
