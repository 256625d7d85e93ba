"""Simulated OpenAI Realtime, Azure OpenAI Realtime and Azure Voice Live."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlsplit

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime_conversation import query_of
from turnlog.simulation.servers.realtime_output import Output, Reply
from turnlog.simulation.servers.realtime_rules import Refused, invalid
from turnlog.simulation.servers.realtime_shapes import AzureShapes, VoiceLiveShapes
from turnlog.simulation.servers.realtime_speech import SpeechLayer, Turn
from turnlog.simulation.servers.truth import Frame, Json, Truth

MIN_COMMIT_MS = 100


def has_key(headers: Mapping[str, str], *, azure: bool = False) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = (azure and headers.get("api-key")) or (token if scheme == "Bearer" else "")
    return key not in ("", "wrong-key")


class RealtimeServer(SpeechLayer):
    """The turn-taking of OpenAI and Azure: speech joins at its commit, and is transcribed in deltas."""

    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        "refusal_names_request": (True, False),  # the refusal of a second response echoes the request's `event_id`
        "early_cancel_misses": (True, False),  # a cancel that comes before `response.created` has no effect
        "answers_overlap": (False, True),  # speech committed during a response is answered after it
    }

    def _reset(self) -> None:
        super()._reset()
        self._uncommitted_ms = 0.0  # the buffer as the client would reckon it, not counting voice detection's commits
        self._last_commit: Frame | None = None

    @property
    def _reasons(self) -> bool:
        """A deployment can have any name, so only a known family's name rules reasoning out."""
        model = self.session["model"]
        return not model.startswith(("gpt-", "phi4-", "azure-")) or model.startswith(("gpt-realtime-2", "gpt-5"))

    @property
    def _transcribable(self) -> list[Turn]:
        return self._transcribing

    @move(lambda self: self._speaking, weight=1)
    def user_pauses(self) -> None:
        """Report a stop with no commit. The caller goes on with `user_starts`, and only that later id is committed."""
        turn = self._open_turn
        turn.paused = True
        self._emit_stop(turn)
        self._trigger("SIM-38")

    @move(lambda self: self._speaking and "semantic" in self.settings.detection["type"], weight=1)
    def user_resumes(self, text: str | None = None) -> None:
        """Semantic detection reports a second start, under a new id, with no stop before it."""
        self._trigger("repeated_speech_start")
        self.user_starts(text)

    @move(lambda self: self._transcribing, weight=1, fault=True)
    def fail_transcript(self, code: str = "audio_unintelligible") -> None:
        """Fail the oldest transcript that is not finished."""
        self._fail_transcript(self._transcribing[0], "transcription_error", code)

    def _check_update(self, update: Json, session: Json) -> None:
        if self._has_spoken and self.SHAPES.settings(session).voice != self.settings.voice:
            raise Refused("cannot_update_voice", "The voice cannot change once the conversation has assistant audio.")
        self._check_model(update, session)

    def _check_model(self, update: Json, session: Json) -> None:
        for key in ("reasoning", "parallel_tool_calls"):
            if key in update and not self._reasons:
                raise invalid(update[key], f"session.{key}", "left out for a model that does not reason")

    def _message_fields(self) -> Json:
        phased = self.session["model"].startswith("gpt-realtime-2")
        return super()._message_fields() | ({"phase": "final_answer"} if phased else {})

    def _open_call(self, reply: Reply, name: str, arguments: Json) -> Output:
        # A real model knows from a message's start that a call will follow; here it shows only at the message's end.
        if (message := reply.message) and "phase" in message.entry.item:
            message.entry.item = message.entry.item | {"phase": "commentary"}
        return super()._open_call(reply, name, arguments)

    def _appended(self, audio: bytes, ms: float) -> None:
        self._uncommitted_ms += ms

    def _on_input_audio_buffer_commit(self, frame: Json) -> None:
        if self.call_id is None and round(self._buffered_ms, 6) < MIN_COMMIT_MS:
            self._trigger("F4")
            message = f"Buffer too small: expected at least {MIN_COMMIT_MS}ms of audio, got {self._buffered_ms:.2f}ms."
            raced = round(self._uncommitted_ms, 6) >= MIN_COMMIT_MS
            raise Refused("input_audio_buffer_commit_empty", message, None, self._last_commit if raced else None)
        turn = self._turn or self._pushed_turn()
        self._commit(turn)
        self._committed, self._uncommitted_ms = turn.item, 0

    def _on_input_audio_buffer_clear(self, frame: Json) -> None:
        self._uncommitted_ms = 0
        super()._on_input_audio_buffer_clear(frame)

    def _hear_start(self, turn: Turn, interrupted: Reply | None) -> None:
        if interrupted and not interrupted.begun:
            self._begin(interrupted)
        self._emit_start(turn)
        if interrupted:
            self._cancel(interrupted, "turn_detected")

    def _show_commit(self, turn: Turn) -> None:
        turn.item.sent_tick = self.sent_tick
        entry, previous = self._admit(turn, "completed", None)
        self._last_commit = self._emit("input_audio_buffer.committed", previous_item_id=previous, item_id=turn.id)
        turn.item.shown = self._last_commit
        self._announce(entry, previous, done=True)

    def _transcribe(self, turn: Turn) -> None:
        words, sent = turn.words, turn.words_sent
        if sent == len(words):
            self._finish_transcript(turn, **self._transcript_bill(turn))
            return
        turn.words_sent += 1
        frame = self._emit_transcript("delta", turn, delta=(" " if sent else "") + words[sent])
        turn.item.transcripts.append((frame, " ".join(words[: sent + 1])))

    def _transcript_bill(self, turn: Turn) -> Json:
        seconds = max(1, math.ceil(turn.duration_ms / 1000))
        if not (self.session["audio"]["input"]["transcription"] or {}).get("model", "").startswith("gpt-4o"):
            return {"usage": {"type": "duration", "seconds": seconds}}
        heard, written = 10 * seconds, len(turn.words)
        counts = {"input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}
        return {"usage": {"type": "tokens", **counts, "input_token_details": {"text_tokens": 0, "audio_tokens": heard}}}

    def _fail_transcript(self, turn: Turn, kind: str, code: str) -> None:
        self._transcribing.remove(turn)
        self._trigger("transcript_failed")
        message = f"Input transcription failed for item '{turn.id}'."
        self._emit_transcript("failed", turn, error={"type": kind, "code": code, "message": message, "param": None})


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
        kind = code if code == "insufficient_quota" else "invalid_request_error"
        self._emit_error(kind, code, f"The connection was refused: {code.replace('_', ' ')}.")
        self._close(status, f"{kind}.{code}")

    def _report(self, reply: Reply, status: str | None = None) -> Frame:
        frame = super()._report(reply, status)
        limit = {"name": "tokens", "limit": 15_000_000, "remaining": 14_999_000, "reset_seconds": 0.004}
        self._emit("rate_limits.updated", rate_limits=[limit])
        return frame


class AzureServer(RealtimeServer):
    """The GA endpoint. The preview endpoint, with its beta names, is not served."""

    SHAPES = AzureShapes()

    def __init__(
        self, truth: Truth | None = None, *, lifetime: float = 1800, transcriber_deployed: bool = True, **options: Any
    ) -> None:
        super().__init__(truth, lifetime=lifetime, **options)
        self.transcriber_deployed = transcriber_deployed

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers, azure=True):
            return 401
        query = query_of(path)
        preview = "api-version" in query or urlsplit(path).path == "/openai/realtime"
        unknown = query.get("model", query.get("call_id")) in (None, "no-such-model")
        return 404 if preview or unknown or self._call_is_gone(path) else None

    def _emit_part(self, step: str, place: Json, part: Json) -> None:
        super()._emit_part(step, place | {"content": part}, part)

    def _transcribe(self, turn: Turn) -> None:
        if self.transcriber_deployed:
            super()._transcribe(turn)
        else:
            self._fail_transcript(turn, "server_error", "DeploymentNotFound")


class VoiceLiveServer(RealtimeServer):
    SHAPES = VoiceLiveShapes()
    ITEM_DONE = False

    @move(lambda self: True, weight=1)
    def warn(self) -> None:
        """Send a harmless warning."""
        self._emit("warning", warning={"message": "A setting had no effect.", "code": "ignored", "param": None})

    @move(lambda self: self._current, weight=1, fault=True)
    def overflow(self) -> None:
        """Give up on a client that reads too slowly."""
        self._trigger("output_overflow")
        self._emit_error("server_error", "session_output_overflow", "The session's output was not read in time.")
        self._close(1008, "session_output_overflow")

    @property
    def _cascade(self) -> bool:
        return bool(self.session["model"].startswith(("gpt-4", "gpt-5", "phi4-")))

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if not has_key(headers, azure=True):
            return 401
        query = query_of(path)
        if "call_id" in query or not query.keys() >= {"api-version", "model"}:
            return 400
        return 404 if query["model"] == "no-such-model" else None

    def _check_model(self, update: Json, session: Json) -> None:
        detection = update.get("turn_detection") or {}
        if self._cascade and detection.get("type") == "semantic_vad":
            raise invalid("semantic_vad", "session.turn_detection.type", "another kind for a cascaded model")
        if self._cascade and update.get("voice", {}).get("type") == "openai":
            raise invalid("openai", "session.voice.type", "an Azure voice for a cascaded model")
        if not self._cascade and (setting := detection.get("end_of_utterance_detection")):
            raise invalid(setting, "session.turn_detection.end_of_utterance_detection", "null but for a cascade")

    def _begin(self, reply: Reply) -> None:
        super()._begin(reply)
        # The session took these settings without complaint.
        unsupported = "reasoning_effort" if not self._reasons else "temperature" if self._cascade else None
        if unsupported in reply.session:
            self._fail(reply, "unsupported_parameter", "invalid_request_error")

    def _message_fields(self) -> Json:
        return {key: value for key, value in super()._message_fields().items() if key != "phase"}

    def _speak(self, reply: Reply, output: Output, text: str, ms: int) -> Frame:
        frame = super()._speak(reply, output, text, ms)
        synthesised = reply.session["voice"]["type"] not in ("openai", "azure-realtime-native")
        if synthesised and reply.session["output_audio_timestamp_types"]:
            words = text.split()
            for index, word in enumerate(words):
                self._emit(
                    "response.audio_timestamp.delta",
                    **self._place(reply, output),
                    text=word,
                    timestamp_type="word",
                    audio_offset_ms=output.streamed_ms + index * ms // len(words),
                    audio_duration_ms=ms // len(words),
                )
        return frame

    def _emit_part(self, step: str, place: Json, part: Json) -> None:
        super()._emit_part(step, place, part | {"text": ""} if part["type"] == "text" else part)  # empty even when done

    def _transcript_bill(self, turn: Turn) -> Json:
        return {}
