"""How each Realtime dialect spells its session, its items and its responses.

Nothing here is changed after it is built, so frames can share parts without being copied.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from turnlog.simulation.servers.realtime import rules
from turnlog.simulation.servers.truth import Json

_PCM = {"type": "audio/pcm", "rate": 24000}
_INSTRUCTIONS = "You are a simulated voice assistant."
_TURNS = {"create_response": True, "interrupt_response": True}
_SERVER_VAD = {
    "type": "server_vad",
    "threshold": 0.5,
    "prefix_padding_ms": 300,
    "silence_duration_ms": 500,
    "idle_timeout_ms": None,
    **_TURNS,
}


@dataclass(frozen=True)
class Settings:
    """What a session's configuration means, in no dialect."""

    speaks: bool
    input: tuple[str, int]  # encoding and rate
    output: tuple[str, int]
    detection: Json | None
    transcribes: bool
    voice: object
    tools: dict[str, Json]
    may_call: bool
    parallel_calls: bool
    mcp: list[Json]  # the servers whose tools the provider calls itself


def merged(old: Json, new: Json) -> Json:
    """An update reaches into `audio`, and replaces every other value whole."""
    return old | {
        key: merged(old[key], value) if key in ("audio", "input", "output") and key in old else value
        for key, value in new.items()
        if key != "input" or isinstance(value, dict)  # a request's `input` is a list of items, not a setting
    }


def _encoding(audio_format: Json) -> tuple[str, int]:
    law = {"audio/pcmu": "ulaw", "audio/pcma": "alaw"}.get(audio_format["type"])
    return (law, 8000) if law else ("pcm16", audio_format.get("rate", 24000))


def _flat_encoding(name: str | None, rate: int) -> tuple[str, int]:
    if name in ("g711_ulaw", "g711_alaw"):
        return name.removeprefix("g711_"), 8000
    return "pcm16", {"pcm16_8000hz": 8000, "pcm16_16000hz": 16000}.get(name or "", rate)


def _tools(session: Json) -> tuple[dict[str, Json], bool, bool, list[Json]]:
    tools = {tool["name"]: tool.get("parameters", {}) for tool in session["tools"] if tool["type"] == "function"}
    allowed = session["tool_choice"] != "none"
    mcp = [tool for tool in session["tools"] if tool["type"] == "mcp" and allowed]
    return tools, bool(tools) and allowed, session.get("parallel_tool_calls") is not False, mcp


def _with_defaults(detection: Json | None, server_vad: Json) -> Json | None:
    if detection is None:
        return None
    return ({"eagerness": "auto", **_TURNS} if detection["type"] == "semantic_vad" else server_vad) | detection


def reasons(model: str) -> bool:
    """A deployment can have any name, so only a known family's name rules reasoning out."""
    return not model.startswith(("gpt-", "phi4-", "azure-")) or model.startswith(("gpt-realtime-2", "gpt-5"))


def is_cascade(model: str) -> bool:
    return model.startswith(("gpt-4", "gpt-5", "phi4-"))


class OpenAIShapes:
    check = staticmethod(rules.OPENAI)
    DEFAULT_MODEL = "gpt-realtime-2.1"
    RENAMED: ClassVar[Mapping[str, str]] = {}
    PART_PREFIX = "output_"
    PADS_DELTAS = True
    PHASED_MODELS: tuple[str, ...] = ("gpt-realtime-2",)  # their messages have a `phase`
    ANSWERS_HOSTED_CALLS = False
    ITEM_DONE = True  # `conversation.item.done` follows each item
    CLOSING_ORDER: tuple[str, ...] = ("output_audio", "output_audio_transcript", "output_text", "content_part")
    REPORTS_LIMITS = True

    def check_model(self, update: Json, model: str) -> None:
        for key in ("reasoning", "parallel_tool_calls"):
            if key in update and not reasons(model):
                raise rules.invalid(update[key], f"session.{key}", "left out for a model that does not reason")

    def id(self, prefix: str, serial: int) -> str:
        return f"{prefix}_{serial:016d}" if prefix == "call" else f"{prefix}_{serial:021d}"

    def event(self, kind: str, serial: int, fields: Json) -> Json:
        if self.PADS_DELTAS and kind.endswith(".delta") and kind != "response.output_audio.delta":
            fields["obfuscation"] = "padding"
        return {"type": self.RENAMED.get(kind, kind), "event_id": self.id("event", serial), **fields}

    def new_session(self, id: str, model: str, expires_at: int) -> Json:
        return {
            "type": "realtime",
            "object": "realtime.session",
            "id": id,
            "model": model,
            "output_modalities": ["audio"],
            "instructions": _INSTRUCTIONS,
            "tools": [],
            "tool_choice": "auto",
            "max_output_tokens": "inf",
            "tracing": None,
            "truncation": "auto",
            "prompt": None,
            "expires_at": expires_at,
            "audio": {
                "input": {
                    "format": _PCM,
                    "transcription": None,
                    "noise_reduction": None,
                    "turn_detection": _SERVER_VAD,
                },
                "output": {"format": _PCM, "voice": "marin", "speed": 1.0},
            },
            "include": None,
        }

    def updated(self, session: Json, update: Json) -> Json:
        session = merged(session, update)
        heard = session["audio"]["input"]
        filled = {
            "turn_detection": _with_defaults(heard["turn_detection"], _SERVER_VAD),
            "transcription": heard["transcription"] and {"language": None, "prompt": None} | heard["transcription"],
        }
        return merged(session, {"audio": {"input": filled}})

    def greeting(self, session: Json) -> Json:
        return session

    def echo(self, session: Json) -> Json:
        return session

    def settings(self, session: Json) -> Settings:
        heard, spoken = session["audio"]["input"], session["audio"]["output"]
        return Settings(
            session["output_modalities"] == ["audio"],
            _encoding(heard["format"]),
            _encoding(spoken["format"]),
            heard["turn_detection"],
            bool(heard["transcription"]),
            spoken["voice"],
            *_tools(session),
        )

    def item(self, item: Json) -> Json:
        """An item as `conversation.item.*` shows it."""
        return item

    def output_item(self, item: Json) -> Json:
        """An item as `response.*` shows it."""
        return self.item(item)

    def response(self, body: Json, session: Json, conversation_id: str | None) -> Json:
        """The fields of `response.created` or `response.done`, given those that OpenAI's dialect starts from."""
        common = {"object": "realtime.response", "conversation_id": conversation_id}
        return {"response": common | body | self._response_settings(session)}

    def _response_settings(self, session: Json) -> Json:
        spoken = session["audio"]["output"]
        return {
            "output_modalities": session["output_modalities"],
            "max_output_tokens": session["max_output_tokens"],
            "audio": {"output": {"format": spoken["format"], "voice": spoken["voice"]}},
        }

    def usage(self, scale: int, speaks: bool, thinks: bool) -> Json:
        """Token counts that differ for each `scale`, and are all zero for none."""
        spoken, pictured = 2 * scale if speaks else 0, scale // 2
        thought = {"reasoning_tokens": scale // 3} if thinks else {}
        return {
            "total_tokens": 10 * scale,
            "input_tokens": 7 * scale,
            "output_tokens": 3 * scale,
            "input_token_details": {
                "text_tokens": 4 * scale - 2 * pictured,
                "audio_tokens": 3 * scale,
                "image_tokens": 2 * pictured,
                "cached_tokens": 3 * scale,
                "cached_tokens_details": {
                    "text_tokens": 2 * scale - pictured,
                    "audio_tokens": scale,
                    "image_tokens": pictured,
                },
            },
            "output_token_details": {"text_tokens": 3 * scale - spoken, "audio_tokens": spoken, **thought},
        }

    def transcript_bill(self, session: Json, ms: int, words: int) -> Json:
        seconds = max(1, math.ceil(ms / 1000))
        if not (session["audio"]["input"]["transcription"] or {}).get("model", "").startswith("gpt-4o"):
            return {"usage": {"type": "duration", "seconds": seconds}}
        heard = 10 * seconds
        counts = {"input_tokens": heard, "output_tokens": words, "total_tokens": heard + words}
        return {"usage": {"type": "tokens", **counts, "input_token_details": {"text_tokens": 0, "audio_tokens": heard}}}

    def error(self, refused: rules.Refused, event_id: object, serial: int) -> Json:
        unnamed = refused.code in (
            "response_cancel_not_found",
            "invalid_tool_call_id",
            "unsupported_content_type",
            "cannot_update_voice",
        ) or (refused.code, refused.param) == ("invalid_value", "audio_end_ms")
        return {
            "type": "invalid_request_error",
            "code": refused.code,
            "message": refused.message,
            "param": refused.param,
            "event_id": None if unnamed else event_id,
        }


class AzureShapes(OpenAIShapes):
    check = staticmethod(rules.AZURE)
    REPORTS_LIMITS = False

    def event(self, kind: str, serial: int, fields: Json) -> Json:
        return super().event(kind, serial, fields | ({"content": fields["part"]} if "part" in fields else {}))


class VoiceLiveShapes(OpenAIShapes):
    check = staticmethod(rules.VOICE_LIVE)
    RENAMED: ClassVar[Mapping[str, str]] = {"conversation.item.added": "conversation.item.created"}
    PART_PREFIX = ""
    PADS_DELTAS = ITEM_DONE = REPORTS_LIMITS = False
    PHASED_MODELS = ()
    _DETECTION: ClassVar[Json] = _SERVER_VAD | {
        "speech_duration_ms": None,
        "end_of_utterance_detection": None,
        "auto_truncate": False,
        "appended_text_after_truncation": None,
    }

    def check_model(self, update: Json, model: str) -> None:
        detection = update.get("turn_detection") or {}
        if is_cascade(model) and detection.get("type") == "semantic_vad":
            raise rules.invalid("semantic_vad", "session.turn_detection.type", "another kind for a cascaded model")
        if is_cascade(model) and update.get("voice", {}).get("type") == "openai":
            raise rules.invalid("openai", "session.voice.type", "an Azure voice for a cascaded model")
        if not is_cascade(model) and (setting := detection.get("end_of_utterance_detection")):
            raise rules.invalid(setting, "session.turn_detection.end_of_utterance_detection", "null but for a cascade")

    def event(self, kind: str, serial: int, fields: Json) -> Json:
        if "text" in fields.get("part", ()):
            fields["part"] = fields["part"] | {"text": ""}  # even when it is done
        return super().event(re.sub("output_(?=audio|text)(?!audio_buffer)", "", kind), serial, fields)

    def transcript_bill(self, session: Json, ms: int, words: int) -> Json:
        return {}

    def new_session(self, id: str, model: str, expires_at: int) -> Json:
        return {
            "id": id,
            "object": "realtime.session",
            "model": model,
            "modalities": ["audio"],
            "instructions": _INSTRUCTIONS,
            "voice": {"name": "alloy", "type": "openai"},
            "input_audio_format": "pcm16",
            "input_audio_sampling_rate": 24000,
            "turn_detection": self._DETECTION,
            "tools": [],
            "tool_choice": "auto",
            "max_response_output_tokens": "inf",
            "expires_at": expires_at,
            **dict.fromkeys(("output_audio_format", "output_audio_timestamp_types", "input_audio_transcription")),
            **dict.fromkeys(("input_audio_noise_reduction", "input_audio_echo_cancellation")),
            **dict.fromkeys(("animation", "avatar", "truncation_strategy", "include")),
        }

    def updated(self, session: Json, update: Json) -> Json:
        new = session | update
        unset: Json = dict.fromkeys(("language", "prompt", "custom_speech", "phrase_list"))
        return new | {
            "instructions": new["instructions"] or session["instructions"],
            "modalities": sorted(new["modalities"]),
            "turn_detection": _with_defaults(new["turn_detection"], self._DETECTION),
            "input_audio_transcription": new["input_audio_transcription"] and unset | new["input_audio_transcription"],
        }

    def settings(self, session: Json) -> Settings:
        return Settings(
            "audio" in session["modalities"],
            _flat_encoding(session["input_audio_format"], session["input_audio_sampling_rate"]),
            _flat_encoding(session["output_audio_format"], 24000),
            session["turn_detection"],
            bool(session["input_audio_transcription"]),
            session["voice"],
            *_tools(session),
        )

    def item(self, item: Json) -> Json:
        return {"object": "realtime.item", **item}

    def _response_settings(self, session: Json) -> Json:
        settings = {key: session.get(key) for key in ("modalities", "voice", "output_audio_format", "temperature")}
        return settings | {"max_output_tokens": session["max_response_output_tokens"]}

    def usage(self, scale: int, speaks: bool, thinks: bool) -> Json:
        usage = super().usage(scale, speaks, thinks)
        usage["output_token_details"].setdefault("reasoning_tokens", 0)
        usage["input_token_details"] |= {"cache_write_tokens": scale} if scale % 2 else {}
        return usage


class XaiShapes(OpenAIShapes):
    check = staticmethod(rules.XAI)
    DEFAULT_MODEL = "grok-voice-latest"
    ANSWERS_HOSTED_CALLS = True
    ITEM_DONE = REPORTS_LIMITS = False
    CLOSING_ORDER = ("output_audio_transcript", "content_part", "output_audio")
    PART_PREFIX = ""

    def id(self, prefix: str, serial: int) -> str:
        uuid = f"{serial:08x}-0000-4000-8000-{serial:012x}"
        return {"call": f"call-{uuid}-0", "sess": uuid.replace("-", "")}.get(prefix, uuid)

    def event(self, kind: str, serial: int, fields: Json) -> Json:
        event = {"type": kind, "event_id": self.id("event", serial), **fields}
        if "output_index" in event:
            event["output_index"] = 0
        if kind == "response.function_call_arguments.delta":
            event.pop("output_index", None)
        if kind.startswith("response.output_item."):
            event["item"].pop("content", None)
        if kind == "response.content_part.done":
            del event["part"]
        if kind == "conversation.item.added" and event["item"]["type"] != "message":
            event["previous_item_id"] = None
        if kind != "session.created":
            event.setdefault("previous_item_id", "0" if kind == "response.content_part.added" else None)
        return event

    def new_session(self, id: str, model: str, expires_at: int) -> Json:
        audio = {"format": _PCM, "transport": "json"}
        return {
            "id": id,
            "model": model,
            "instructions": "",
            "voice": "xai_ara",
            "tools": [],
            "tool_choice": "auto",
            "turn_detection": None,
            "audio": {"input": audio, "output": audio},
        }

    def updated(self, session: Json, update: Json) -> Json:
        return merged(session, update)

    def greeting(self, session: Json) -> Json:
        shown = {key: session[key] for key in ("id", "instructions", "voice", "tools", "model")}
        return shown | {"object": "realtime.session", "modalities": ["audio"], "turn_detection": {"type": None}}

    def echo(self, session: Json) -> Json:
        optional: dict[str, Any] = {
            "turn_detection": session["turn_detection"],
            "input_audio_transcription": session["audio"]["input"].get("transcription"),
            "tools": [
                {"type": tool["type"], "function": {key: value for key, value in tool.items() if key != "type"}}
                for tool in session["tools"]
            ],
        }
        return {
            **{key: session[key] for key in ("instructions", "model", "tool_choice", "audio")},
            **{key: value for key, value in optional.items() if value},
            "enable_noise_suppression": False,
            "enable_phonetic_spelling": False,
            "keep_context": False,
            "modalities": ["audio"],
            "input_audio_format": "not specified",
            "output_audio_format": "not specified",
            "temperature": -1.0,
            "max_response_output_tokens": "inf",
        }

    def settings(self, session: Json) -> Settings:
        heard, detection = session["audio"]["input"], session["turn_detection"]
        return Settings(
            True,
            _encoding(heard["format"]),
            _encoding(session["audio"]["output"]["format"]),
            detection and _TURNS | detection | {"create_response": True},  # `false` is echoed, and ignored
            bool(heard.get("transcription")),
            session["voice"],
            *_tools(session | {"parallel_tool_calls": True}),  # likewise
        )

    def item(self, item: Json) -> Json:
        return {"object": "realtime.item", "status": "completed", "role": "tool", "replayed": False, **item}

    def output_item(self, item: Json) -> Json:
        return self.item({"role": "user", **item})

    def response(self, body: Json, session: Json, conversation_id: str | None) -> Json:
        response = body | {"object": "realtime.response", "status_details": "unimplemented", "usage": {}}
        if response["metadata"] is None:
            del response["metadata"]
        outer = {"response_id": body["id"], "usage": body["usage"]} if body["usage"] else {}
        return {"response": response, **outer}

    def usage(self, scale: int, speaks: bool, thinks: bool) -> Json:
        usage = super().usage(scale, speaks, thinks)
        for side in ("input_token_details", "output_token_details"):
            usage[side] = {key: usage[side][key] for key in ("text_tokens", "audio_tokens")} | {"grok_tokens": 0}
        return usage

    def error(self, refused: rules.Refused, event_id: object, serial: int) -> Json:
        error = super().error(refused, event_id, serial) | {"event_id": self.id("event", serial)}
        if refused.code.startswith(("response_cancel", "conversation_already")):
            error["code"] = "invalid_request_error"  # only the message tells these races apart
        return error
