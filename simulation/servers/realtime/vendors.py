"""Simulated OpenAI Realtime, Azure OpenAI Realtime and Azure Voice Live."""

from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import urlsplit

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.output import Output, Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.realtime.server import RealtimeServer, has_key, query_of
from turnlog.simulation.servers.realtime.shapes import AzureShapes, VoiceLiveShapes, is_cascade, reasons
from turnlog.simulation.servers.truth import Frame, Json


class OpenAIServer(RealtimeServer):
    """It takes any upgrade, and turns a bad one away with an error and a close."""

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        query = query_of(path)
        grounds = [
            (not has_key(headers), 3000, "invalid_api_key"),
            ("openai-beta" in headers, 4000, "beta_api_shape_disabled"),
            (not query.keys() & {"model", "call_id"}, 4000, "invalid_model"),
            (query.get("model") == "no-such-model", 4004, "model_not_found"),
        ]
        self._rejection = next(((status, code) for applies, status, code in grounds if applies), None)
        return 404 if self._call_is_gone(path) else None

    def _greet(self, query: dict[str, str]) -> None:
        if self._rejection is None:
            super()._greet(query)
            return
        status, code = self._rejection
        kind = "invalid_request_error"
        self.emit_error(kind, code, f"The connection was refused: {code.replace('_', ' ')}.")
        self._close(status, f"{kind}.{code}")


class AzureServer(RealtimeServer):
    """The GA endpoint. The preview endpoint, with its beta names, is not served."""

    SHAPES = AzureShapes()
    DEFAULTS: ClassVar[Json] = {"lifetime": 1800}

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers, azure=True):
            return 401
        query = query_of(path)
        preview = "api-version" in query or urlsplit(path).path == "/openai/realtime"
        unknown = query.get("model", query.get("call_id")) in (None, "no-such-model")
        return 404 if preview or unknown or self._call_is_gone(path) else None


class VoiceLiveOutputs(Outputs):
    def speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        frame = super().speak(reply, output, text, ms)
        synthesised = reply.session["voice"]["type"] not in ("openai", "azure-realtime-native")
        if synthesised and reply.session["output_audio_timestamp_types"]:
            words = text.split()
            for index, word in enumerate(words):
                self._line.emit(
                    "response.audio_timestamp.delta",
                    **self.place(reply, output),
                    text=word,
                    timestamp_type="word",
                    audio_offset_ms=output.streamed_ms + index * ms // len(words),
                    audio_duration_ms=ms // len(words),
                )
        return frame


class VoiceLiveResponses(Responses):
    def start(self, reply: Reply) -> None:
        super().start(reply)
        # The session took these settings without complaint.
        model = reply.session["model"]
        unsupported = "reasoning_effort" if not reasons(model) else "temperature" if is_cascade(model) else None
        if unsupported in reply.session:
            self.end_as_failed(reply, "unsupported_parameter", "invalid_request_error")


class VoiceLiveServer(RealtimeServer):
    SHAPES = VoiceLiveShapes()
    PARTS = RealtimeServer.PARTS | {"outputs": VoiceLiveOutputs, "responses": VoiceLiveResponses}

    @move(lambda self: True, weight=1)
    def warn(self) -> None:
        """Send a harmless warning."""
        self.emit("warning", warning={"message": "A setting had no effect.", "code": "ignored", "param": None})

    @move(lambda self: self.responses.current, weight=1, fault=True)
    def overflow(self) -> None:
        """Give up on a client that reads too slowly."""
        self.trigger("output_overflow")
        self.emit_error("server_error", "session_output_overflow", "The session's output was not read in time.")
        self._close(1008, "session_output_overflow")

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers, azure=True):
            return 401
        query = query_of(path)
        if "call_id" in query or not query.keys() >= {"api-version", "model"}:
            return 400
        return 404 if query["model"] == "no-such-model" else None
