"""How the drift check reads each protocol's frames, and what it says to a simulated server as its client."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from turnlog.simulation.servers.sound import hum_base64
from turnlog.simulation.servers.truth import Call, Json

Event = tuple[str, Any]  # a name and a body
Span = tuple[str, Hashable]  # a kind, such as a response, and which one

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}
_TOOL = {"name": "look_up", "description": "Look something up.", "parameters": _SCHEMA}
_TEXT = {"type": "input_text", "text": "Hello."}
_PICTURE = "iVBORw0KGgo="


class Protocol(ABC):
    @abstractmethod
    def events(self, frame: Json) -> list[Event]:
        """What a server's frame says."""

    @abstractmethod
    def spans(self, frames: Sequence[Json]) -> Iterator[Span | None]:
        """For each frame of a connection, the stretch of the call within which its order matters."""

    @abstractmethod
    def path(self, provider: str, model: str, *, attached: bool) -> str: ...

    @abstractmethod
    def calls(self, provider: str) -> Iterator[tuple[str, list[Json]]]:
        """A path and a client's frames for each of some calls that between them allow every move of the server."""

    @abstractmethod
    def audio(self) -> Json: ...

    @abstractmethod
    def results(self, calls: Sequence[Call]) -> list[Json]: ...

    def is_audio(self, sent: Json) -> bool:
        return str(sent.get("type")).endswith(("input_audio_buffer.append", "input_audio.append"))

    def interruption(self, heard: Sequence[Json]) -> list[Json]:
        return []

    def resumption(self, path: str, heard: Sequence[Json]) -> str | None:
        """The path of a second connection, on which the server plays the conversation back."""
        return None


def _message(*content: Json, role: str = "user") -> Json:
    return {"type": "message", "role": role, "content": list(content)}


def _results(kind: str, calls: Sequence[Call]) -> list[Json]:
    items = ({"type": "function_call_output", "call_id": call.id, "output": "Found."} for call in calls)
    return [*({"type": kind, "item": item} for item in items), {"type": "response.create"}]


class Realtime(Protocol):
    def events(self, frame: Json) -> list[Event]:
        return [(str(frame.get("type")), frame)]

    def spans(self, frames: Sequence[Json]) -> Iterator[Span | None]:
        for frame in frames:
            match frame:
                case {"response_id": str(id)} | {"response": {"id": str(id)}}:
                    yield "response", id
                case {"item_id": str(id), "type": str(kind)} if "input_audio" in kind:
                    yield "spoken turn", id
                case _:
                    yield None

    def path(self, provider: str, model: str, *, attached: bool) -> str:
        if provider == "voice-live":
            return f"/voice-live/realtime?api-version=2026-07-15&model={model}"
        return "/v1/realtime?call_id=rtc_1" if attached else f"/v1/realtime?model={model}"

    def calls(self, provider: str) -> Iterator[tuple[str, list[Json]]]:
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,{_PICTURE}"}
        frames: list[Json] = [
            {"type": "conversation.item.create", "item": _message(_TEXT | {"type": "output_text"}, role="assistant")},
            {"type": "conversation.item.create", "item": _message(_TEXT)},
            {"type": "response.create", "response": {"metadata": {"request": "1"}}},
            {"type": "conversation.item.create", "event_id": "picture", "item": _message(picture)},
            {"type": "response.create"},
            {"type": "input_audio_buffer.commit"},
            {"type": "input_audio_buffer.clear"},
            {"type": "conversation.item.delete", "event_id": "refused", "item_id": "none"},
            {"type": "response.create"},
        ]
        detection = {"type": "server_vad"} | ({} if provider == "xai" else {"idle_timeout_ms": 5000})
        model = "grok-voice-latest" if provider == "xai" else "gpt-realtime-2.1"
        for output, turns, transcriber, attached in [
            ("audio", detection, "whisper-1", False),
            ("audio", detection, "whisper-1", True),
            ("audio", None, "gpt-4o-transcribe", False),
            ("text", {"type": "server_vad"}, "whisper-1", False),
        ]:
            hosted = {"type": "mcp", "server_label": "docs", "require_approval": "never" if turns else "always"}
            session = {"tools": [{"type": "function", **_TOOL}, hosted]} | _settings(
                provider, output, turns, transcriber
            )
            yield (
                self.path(provider, model, attached=attached),
                [{"type": "session.update", "session": session}, *frames],
            )

    def audio(self) -> Json:
        return {"type": "input_audio_buffer.append", "audio": hum_base64(120, "pcm16", 24000)}

    def results(self, calls: Sequence[Call]) -> list[Json]:
        return _results("conversation.item.create", calls)

    def interruption(self, heard: Sequence[Json]) -> list[Json]:
        spoken = next((frame for frame in reversed(heard) if "audio" in str(frame.get("type"))), {})
        cut = {"item_id": spoken.get("item_id"), "content_index": 0, "audio_end_ms": 50}
        return [{"type": "response.cancel"}, {"type": "conversation.item.truncate", **cut}]

    def resumption(self, path: str, heard: Sequence[Json]) -> str | None:
        ids = (frame["conversation"].get("id") for frame in heard if "conversation" in frame)
        return next((f"{path}&conversation_id={id}" for id in ids), None)


def _settings(provider: str, output: str, turns: object, transcriber: str) -> Json:
    transcription = {"model": transcriber}
    if provider == "xai":
        audio = {"input": {"transcription": {"model": "grok-transcribe"}}}
        return {"turn_detection": turns, "audio": audio, "resumption": {"enabled": True}}
    if provider == "voice-live":
        modalities = sorted({output, "text"})
        return {"modalities": modalities, "turn_detection": turns, "input_audio_transcription": transcription}
    heard = {"turn_detection": turns, "transcription": transcription}
    return {"type": "realtime", "output_modalities": [output], "audio": {"input": heard}}


class Gemini(Protocol):
    def events(self, frame: Json) -> list[Event]:
        """Frames have no type. Each member is an event, and so is each member of `serverContent`."""
        content = frame.get("serverContent")
        if not isinstance(content, dict):
            return list(frame.items())
        others = [(key, body) for key, body in frame.items() if key != "serverContent"]
        return [(f"serverContent/{key}", body) for key, body in content.items()] + others

    def spans(self, frames: Sequence[Json]) -> Iterator[Span | None]:
        turn = 0
        for frame in frames:
            yield ("turn", turn) if frame.keys() & {"serverContent", "toolCall", "usageMetadata"} else None
            turn += any(name == "serverContent/turnComplete" for name, _ in self.events(frame))

    def path(self, provider: str, model: str, *, attached: bool) -> str:
        if provider == "vertex":
            return "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
        return "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"

    def calls(self, provider: str) -> Iterator[tuple[str, list[Json]]]:
        prefix, resumption = ("publishers/google/", {"transparent": True}) if provider == "vertex" else ("", {})
        models = ["gemini-3.1-flash-live-preview", "gemini-3.8-live", "gemini-3.8-live-extended-thinking"]
        models += ["gemini-live-2.5-flash", "gemini-2.5-flash-native-audio-latest"]
        typed = {"clientContent": {"turns": [{"role": "user", "parts": [{"text": "Hello."}]}], "turnComplete": True}}
        for model in models:
            level = {"thinkingLevel": "LOW"} if "thinking" in model else {}
            thinking = {"thinkingConfig": {"includeThoughts": True, **level}} if level or "native" in model else {}
            tool = {"name": _TOOL["name"]} | ({"behavior": "NON_BLOCKING"} if level else {})
            setup = {
                "model": f"{prefix}models/{model}",
                "generationConfig": {"responseModalities": ["AUDIO"], **thinking},
                "tools": [{"functionDeclarations": [tool]}],
                "inputAudioTranscription": {},
                "outputAudioTranscription": {},
                "sessionResumption": resumption,
            }
            yield self.path(provider, model, attached=False), [{"setup": setup}, *[typed] * 4]

    def audio(self) -> Json:
        blob = {"mimeType": "audio/pcm;rate=16000", "data": hum_base64(120, "pcm16", 16000)}
        return {"realtimeInput": {"audio": blob}}

    def is_audio(self, sent: Json) -> bool:
        return "audio/pcm" in str(sent.get("realtimeInput") or sent.get("realtime_input"))

    def results(self, calls: Sequence[Call]) -> list[Json]:
        responses = [{"id": call.id, "name": call.name, "response": {"output": "Found."}} for call in calls]
        return [{"toolResponse": {"functionResponses": responses}}]


class Live(Protocol):
    def events(self, frame: Json) -> list[Event]:
        """A backend's event, which comes wrapped in one of the session's, is an event too."""
        name, inner = str(frame.get("type")), frame.get("event")
        if not isinstance(inner, dict):
            return [(name, frame)]
        return [(name, frame | {"event": {}}), (f"{name}/{inner.get('type')}", inner)]

    def spans(self, frames: Sequence[Json]) -> Iterator[Span | None]:
        current: dict[str, object] = {}  # by delegation: most of a backend's events do not name their response
        for frame in frames:
            delegation = json.dumps(frame.get("delegation_id"))
            match frame:
                case {"event": {"response": {"id": str(id)}}}:
                    current[delegation] = id
            yield ("backend response", current.get(delegation)) if "event" in frame else None

    def path(self, provider: str, model: str, *, attached: bool) -> str:
        return "/v1/live/sessions"

    def calls(self, provider: str) -> Iterator[tuple[str, list[Json]]]:
        backend = {"model": "gpt-5.6-sol", "tools": [{"type": "function", **_TOOL}]}
        change = {"delegation": {"type": "responses", "responses": {"instructions": "Be brief."}}}
        typed: list[Json] = [{"type": "response.item.create", "item": _message(_TEXT)}, {"type": "response.create"}]
        others: list[Json] = [
            *(
                {"type": f"session.{kind}.append", "delegation_id": None, "content": "A note."}
                for kind in ("thinking", "commentary", "instructions")
            ),
            {"type": "session.update", "session": change},
            {"type": "session.input_audio.mute"},
            {"type": "session.input_audio.unmute"},
            {"type": "session.close"},
        ]
        for delegation in ({"type": "responses", "responses": backend}, {"type": "client"}):
            session = {"model": "gpt-live-1", "delegation": delegation}
            seeded = session | {"instructions": "Be brief.", "input": [_message(_TEXT)]}
            bare, full = ({"type": "session.start", "session": settings} for settings in (session, seeded))
            unnamed = [bare, *typed * 4, *others[:-1]]
            named = [frame | {"event_id": f"event_{n}"} for n, frame in enumerate([full, *typed, *others])]
            yield from ((self.path(provider, "", attached=False), call) for call in (unnamed, named))

    def audio(self) -> Json:
        return {"type": "session.input_audio.append", "audio": hum_base64(120, "pcm16", 24000)}

    def results(self, calls: Sequence[Call]) -> list[Json]:
        return _results("response.item.create", calls)


PROTOCOLS: dict[str, Protocol] = {"realtime": Realtime(), "gemini": Gemini(), "live": Live()}
