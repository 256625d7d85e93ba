"""What the Realtime dialects refuse on sight, whatever the state of the conversation.

A rule is a type, a tuple of allowed values, a dict of known fields, a list holding its elements' rule, or a function.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from turnlog.simulation.servers.truth import Frame, Json

Rule = Any
Check = Callable[[Any, str], None]

MAX_TEXT_CHARACTERS = 256_000
MAX_ID_CHARACTERS = 32
MAX_APPEND_BYTES = 15 * 2**20
OPENAI_VOICES = ("marin", "cedar", "alloy", "ash", "ballad", "coral", "echo", "sage", "shimmer", "verse")


class Refused(Exception):
    """A client frame gets an error in place of its effect. `warning` and `knowable` are as in `Refusal`."""

    def __init__(
        self, code: str, message: str, param: str | None = None, warning: Frame | None = None, knowable: bool = True
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.param, self.warning, self.knowable = code, message, param, warning, knowable


def invalid(value: object, param: str, expected: str) -> Refused:
    return Refused("invalid_value", f"Invalid value: {value!r:.80}. Value must be {expected}.", param)


def too_long(param: str, limit: int) -> Refused:
    return Refused("string_above_max_length", f"Invalid '{param}': longer than {limit} characters.", param)


def check(value: Any, rule: Rule, param: str) -> None:
    if isinstance(rule, dict):
        check(value, dict, param)
        for key, field in value.items():
            if key not in rule:
                raise Refused("unknown_parameter", f"Unknown parameter: '{_path(param, key)}'.", _path(param, key))
            check(field, rule[key], _path(param, key))
    elif isinstance(rule, list):
        check(value, list, param)
        for index, element in enumerate(value):
            check(element, rule[0], f"{param}[{index}]")
    elif isinstance(rule, tuple):
        if value not in rule:
            raise invalid(value, param, " or ".join(map(repr, rule)))
    elif not isinstance(rule, type):
        rule(value, param)
    elif not isinstance(value, rule):
        raise Refused("invalid_type", f"Invalid type for '{param}': expected {rule.__name__}.", param)


def _path(param: str, key: str) -> str:
    return f"{param}.{key}" if param else key


def _anything(value: Any, param: str) -> None:
    """For settings that have no bearing on the simulation."""


def _needs(required: Json, **optional: Rule) -> Check:
    fields = required | optional

    def rule(value: Any, param: str) -> None:
        check(value, dict, param)
        for key in required:
            if key not in value:
                path = _path(param, key)
                raise Refused("missing_required_parameter", f"Missing required parameter: '{path}'.", path)
        check(value, fields, param)

    return rule


def _tagged(kinds: Mapping[str, Rule], tag: str = "type") -> Check:
    """An object whose `tag` field selects its rule."""
    has_tag = _needs({tag: tuple(kinds)})

    def rule(value: Any, param: str) -> None:
        check(value, dict, param)
        has_tag({tag: value[tag]} if tag in value else {}, param)
        check({key: field for key, field in value.items() if key != tag}, kinds[value[tag]], param)

    return rule


def _nullable(rule: Rule) -> Check:
    return lambda value, param: None if value is None else check(value, rule, param)


def _word_or(words: Rule, other: Rule) -> Check:
    return lambda value, param: check(value, words if isinstance(value, str) else other, param)


def _between(low: float, high: float = float("inf"), *, whole: bool = True) -> Check:
    def rule(value: Any, param: str) -> None:
        if type(value) not in ((int,) if whole else (int, float)) or not low <= value <= high:
            raise invalid(value, param, f"{'an integer' if whole else 'a number'} from {low} to {high}")

    return rule


def _string(limit: int) -> Check:
    def rule(value: Any, param: str) -> None:
        check(value, str, param)
        if len(value) > limit:
            raise too_long(param, limit)

    return rule


def _matching(pattern: str, expected: str, base: Rule = str) -> Check:
    def rule(value: Any, param: str) -> None:
        check(value, base, param)
        if not re.match(pattern, value):
            raise invalid(value, param, expected)

    return rule


def _metadata(value: Any, param: str) -> None:
    check(value, dict, param)
    if len(value) > 16:
        raise invalid(len(value), param, "at most 16 pairs")
    for key, text in value.items():
        check(key, _string(64), param)
        check(text, _string(512), f"{param}.{key}")


def _content(parts: Json) -> Check:
    each = [_tagged(parts)]

    def rule(value: Any, param: str) -> None:
        check(value, each, param)
        if not value:
            raise Refused("empty_array", f"Invalid '{param}': empty array.", param)

    return rule


_TEXT = _needs({"text": _string(MAX_TEXT_CHARACTERS)})
_MEDIA = {
    "input_audio": _needs({"audio": str}, transcript=_nullable(str)),
    "input_image": _needs({"image_url": _matching(r"data:image/\w+;base64,.", "a data URI")}, detail=str),
}


def _item(item_id: Rule, call_id: Rule, media: Json, assistant_parts: tuple[str, ...]) -> Check:
    common: Json = {"id": item_id, "object": ("realtime.item",), "status": ("completed", "incomplete", "in_progress")}
    roles = {
        "user": _needs({"content": _content({"input_text": _TEXT, **media})}, **common),
        "system": _needs({"content": _content({"input_text": _TEXT})}, **common),
        "assistant": _needs({"content": _content(dict.fromkeys(assistant_parts, _TEXT))}, phase=str, **common),
    }
    return _tagged(
        {
            "message": _tagged(roles, "role"),
            "function_call": _needs({"call_id": call_id, "name": str, "arguments": str}, **common),
            "function_call_output": _needs({"call_id": call_id, "output": str}, **common),
            "mcp_approval_response": _needs({"id": item_id, "approval_request_id": str, "approve": bool}, reason=str),
        }
    )


def _frames(session: Rule, item: Rule, response: Json, **further: Json) -> Check:
    fields: dict[str, Json] = {
        "session.update": {"session": session},
        "input_audio_buffer.append": {"audio": _string(MAX_APPEND_BYTES * 4 // 3)},
        "input_audio_buffer.commit": {},
        "input_audio_buffer.clear": {},
        "output_audio_buffer.clear": {},
        "conversation.item.truncate": {"item_id": str, "content_index": (0,), "audio_end_ms": _between(0)},
        "conversation.item.delete": {"item_id": str},
        **further,
    }
    event_id = _nullable(_string(512))
    request = {"metadata": _nullable(_metadata), "conversation": ("auto", "none"), "input": [dict], **_PROMPT}
    kinds: Json = {kind: _needs(required, event_id=event_id) for kind, required in fields.items()}
    kinds["conversation.item.create"] = _needs({"item": item}, previous_item_id=_nullable(str), event_id=event_id)
    kinds["response.create"] = {"response": _nullable(request | response), "event_id": event_id}
    kinds["response.cancel"] = {"response_id": _nullable(str), "event_id": event_id}
    return _tagged(kinds)


def _pcm_or_g711(*rates: int) -> Check:
    return _tagged({"audio/pcm": {"rate": rates}, "audio/pcmu": {}, "audio/pcma": {}})


_PROMPT: Json = {
    "instructions": str,
    "tools": [_tagged({"function": _needs({"name": str}, description=_nullable(str), parameters=dict), "mcp": dict})],
    "tool_choice": _word_or(("auto", "none", "required"), dict),
}
_TOKEN_CAP = _word_or(("inf",), _between(1, 4096))
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_SHORT_ID = _string(MAX_ID_CHARACTERS)
_ITEM_ID = _matching(r"(?!.*[:/])[!-~]+\Z", "ASCII without colon, slash or space", _SHORT_ID)
_RETRIEVE: Json = {"conversation.item.retrieve": {"item_id": str}}
_TURNS: Json = {"create_response": bool, "interrupt_response": bool}
_SERVER_VAD: Json = {
    "threshold": _between(0, 1, whole=False),
    "prefix_padding_ms": _between(0),
    "silence_duration_ms": _between(0),
    "idle_timeout_ms": _nullable(_between(0)),
    **_TURNS,
}
_SEMANTIC_VAD: Json = {"eagerness": ("low", "medium", "high", "auto"), **_TURNS}


def _transcription(model: Rule, *more: str) -> Check:
    return _nullable({"model": model, **dict.fromkeys(("language", "prompt", *more), _anything)})


def _current_protocol(transcription_model: Rule) -> Check:
    output = {
        "format": _pcm_or_g711(24000),
        "voice": _word_or(OPENAI_VOICES, _needs({"id": str})),
        "speed": _between(0.25, 1.5, whole=False),
    }
    microphone = {
        "format": _pcm_or_g711(24000),
        "noise_reduction": _nullable(dict),
        "transcription": _transcription(transcription_model, "languages", "keywords", "delay"),
        "turn_detection": _nullable(_tagged({"server_vad": _SERVER_VAD, "semantic_vad": _SEMANTIC_VAD})),
    }
    generation = {
        "output_modalities": (["audio"], ["text"]),
        "max_output_tokens": _TOKEN_CAP,
        "reasoning": {"effort": _EFFORTS},
        "parallel_tool_calls": bool,
        "prompt": _nullable(dict),
    }
    session = {
        "model": str,
        "audio": {"input": microphone, "output": output},
        "truncation": _word_or(("auto", "disabled"), dict),
        "tracing": _anything,
        "include": _nullable([str]),
        **generation,
        **_PROMPT,
    }
    item = _item(_ITEM_ID, _SHORT_ID, _MEDIA, ("output_text",))
    return _frames(_tagged({"realtime": session}), item, {"audio": {"output": output}, **generation}, **_RETRIEVE)


def _voice_live() -> Check:
    shared = {"auto_truncate": bool, "end_of_utterance_detection": _nullable(dict), "speech_duration_ms": _between(0)}
    azure_vad = {**_SERVER_VAD, **shared, "remove_filler_words": bool, "languages": [str]}
    detectors = {
        "server_vad": _SERVER_VAD | shared,
        "semantic_vad": _SEMANTIC_VAD,
        **{f"azure_semantic_vad{suffix}": azure_vad for suffix in ("", "_en", "_multilingual")},
    }
    tuning = dict.fromkeys(("temperature", "endpoint_id", "model", "rate", "pitch", "style", "locale"), _anything)
    voices = {
        "openai": _needs({"name": OPENAI_VOICES}),
        **{
            f"azure-{kind}": _needs({"name": str}, **tuning)
            for kind in ("standard", "custom", "personal", "realtime-native")
        },
    }
    formats = ("pcm16", "g711_ulaw", "g711_alaw")
    generation = {
        "modalities": (["text", "audio"], ["audio", "text"], ["text"]),
        "voice": _tagged(voices),
        "output_audio_format": (*formats, "pcm16_8000hz", "pcm16_16000hz"),
        "temperature": _between(0, 2, whole=False),
        "reasoning_effort": _EFFORTS,
    }
    session = {
        "model": str,
        "input_audio_format": formats,
        "input_audio_sampling_rate": (8000, 16000, 24000),
        "input_audio_transcription": _transcription(str, "custom_speech", "phrase_list"),
        "input_audio_noise_reduction": _nullable(dict),
        "input_audio_echo_cancellation": _nullable(dict),
        "output_audio_timestamp_types": _nullable([("word",)]),
        "turn_detection": _nullable(_tagged(detectors)),
        "max_response_output_tokens": _TOKEN_CAP,
        "parallel_tool_calls": (False,),
        **generation,
        **_PROMPT,
    }
    item = _item(_ITEM_ID, _SHORT_ID, _MEDIA, ("text", "output_text"))
    return _frames(session, item, {"max_output_tokens": _TOKEN_CAP, **generation}, **_RETRIEVE)


def _xai() -> Check:
    audio_format = _pcm_or_g711(8000, 16000, 22050, 24000, 32000, 44100, 48000)
    ignored = dict.fromkeys(
        ("modalities", "output_modalities", "max_output_tokens", "max_response_output_tokens", "parallel_tool_calls"),
        _anything,
    )
    session = {
        "voice": str,
        "turn_detection": _nullable(_tagged({"server_vad": _SERVER_VAD})),
        "audio": {
            "input": {"format": audio_format, "transcription": _transcription(str)},
            "output": {"format": audio_format},
        },
        "reasoning": {"effort": ("high", "none")},
        "resumption": {"enabled": bool},
        **ignored,
        **_PROMPT,
    }
    return _frames(session, _item(str, str, {}, ("text", "output_text")), ignored)


OPENAI = _current_protocol(
    _matching(r"(gpt-(live-)?transcribe|gpt-realtime-whisper|whisper-1)\Z|gpt-4o-", "a transcription model")
)
AZURE = _current_protocol(str)  # the transcription model is a deployment, which can have any name
VOICE_LIVE = _voice_live()
XAI = _xai()
