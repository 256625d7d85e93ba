"""The last common layer of a Realtime server: the caller's audio, turns and transcripts.

Dialects differ in when a spoken turn joins the conversation and in how it is transcribed, and supply those parts.
"""

import base64
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime_calls import CallLayer
from turnlog.simulation.servers.realtime_conversation import Entry
from turnlog.simulation.servers.realtime_output import Reply
from turnlog.simulation.servers.realtime_responses import Ending
from turnlog.simulation.servers.realtime_rules import Refused
from turnlog.simulation.servers.truth import Frame, Item, Json, Truth

MICROPHONE_SECONDS = 10


@dataclass(eq=False)
class Turn:
    """Something that the caller says, from its start to the end of its transcript."""

    id: str
    item: Item
    during: Reply | None = None  # the response under way when it began
    silent: bool = False  # an idle timeout's
    paused: bool = False
    words_sent: int = 0
    duration_ms: int = 0

    @property
    def words(self) -> list[str]:
        return self.item.text.split(" ") if self.item.text else []


class SpeechLayer(CallLayer):
    def __init__(self, truth: Truth | None = None, *, answers_overlap: bool = False, **options: Any) -> None:
        super().__init__(truth, **options)
        self.answers_overlap = answers_overlap
        self.next_speech: str | None = None
        self._microphone = bytearray()

    def _reset(self) -> None:
        super()._reset()
        self._turn: Turn | None = None
        self._transcribing: list[Turn] = []
        self._last_transcript: Frame | None = None
        self._heard_ms = 0.0
        self._buffered_ms = 0.0
        self._waiting: list[Item] = []  # speech to be answered when the active response is over
        self._committed: Item | None = None  # the client's last commit, until its reply ends

    def disconnect(self) -> None:
        if self.open and (self._transcribing or (self._last_transcript and not self._last_transcript.read)):
            self._trigger("SIM-25")
        if self.open and self._committed:
            self._trigger("SIM-34")
        super().disconnect()

    def microphone(self) -> tuple[bytes, str, int]:
        audio = bytes(self._microphone)
        self._microphone.clear()
        return audio, *self.settings.input

    @property
    def _speaking(self) -> bool:
        return bool(self.settings.detection and self._turn and not self._turn.paused)

    @property
    def _listening(self) -> bool:
        """Whether voice detection could hear a start. A sideband's audio goes by another route."""
        return bool(self.settings.detection and not self._speaking and (self._buffered_ms or self.call_id))

    @property
    def _open_turn(self) -> Turn:
        if self._turn is None:
            raise RuntimeError("The caller is not speaking.")
        return self._turn

    @property
    @abstractmethod
    def _transcribable(self) -> list[Turn]: ...

    def proceed(self) -> bool:
        if self._speaking:
            self.user_stops()
        elif self._turn and self._listening:
            self.user_starts()
        elif self._transcribable:
            self.transcribe()
        else:
            return super().proceed()
        return True

    # Moves

    @move(lambda self: self._listening, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        """After a pause, the turn gets a new id and keeps the words that it had."""
        if not (detection := self.settings.detection):
            raise RuntimeError("Voice detection is off.")
        words = text if text is not None else self._two_words()
        earlier = self._turn
        item = self._item("speech", f"{earlier.item.text} {words}" if earlier else words)
        self._turn = Turn(self._id("item"), item, earlier.during if earlier else self._current)
        self._hear_start(self._turn, self._active if detection["interrupt_response"] else None)
        if detection["interrupt_response"]:
            self._stop_playing("cleared")

    @move(lambda self: self._speaking, weight=6)
    def user_stops(self) -> None:
        turn = self._open_turn
        self._emit_stop(turn)
        self._commit(turn)
        self._answer_unasked([turn.item])

    @move(lambda self: self._transcribable, weight=4)
    def transcribe(self) -> None:
        if not self._transcribable:
            raise RuntimeError("No transcript has a piece to send.")
        self._transcribe(self._transcribable[0])

    @move(lambda self: len(self._transcribable) > 1, weight=1)
    def transcribe_newest(self) -> None:
        """Let a later turn's transcript overtake an earlier one's."""
        self._transcribe(self._transcribable[-1])

    @move(lambda self: self._idle, weight=1)
    def idle_timeout(self) -> None:
        """Commit a stretch of silence and respond to it. Nobody spoke, so `Truth` gains no item."""
        turn = Turn(self._id("item"), self._item("speech", ""), silent=True)
        span = {"audio_start_ms": int(self._heard_ms - self._buffered_ms), "audio_end_ms": int(self._heard_ms)}
        self._emit("input_audio_buffer.timeout_triggered", item_id=turn.id, **span)
        self._trigger("idle_timeout")
        self._commit(turn)
        self._schedule(None, [])

    @property
    def _idle(self) -> bool:
        detection = self.settings.detection or {}
        return bool(detection.get("idle_timeout_ms") and self._listening and not (self._turn or self._active))

    # Client frames

    def _on_input_audio_buffer_append(self, frame: Json) -> None:
        try:
            audio = base64.b64decode(frame["audio"], validate=True)
        except ValueError:
            raise Refused("invalid_value", "Invalid 'audio'. Expected base64-encoded audio bytes.", "audio") from None
        bytes_per_ms = sound.bytes_per_ms(*self.settings.input)
        self._microphone += audio
        del self._microphone[: -round(bytes_per_ms * 1000) * MICROPHONE_SECONDS]
        self._heard_ms += len(audio) / bytes_per_ms
        self._buffered_ms += len(audio) / bytes_per_ms
        self._appended(audio, len(audio) / bytes_per_ms)

    def _on_input_audio_buffer_clear(self, frame: Json) -> None:
        self._turn, self._buffered_ms = None, 0
        self._emit("input_audio_buffer.cleared")

    # For the dialects

    @abstractmethod
    def _appended(self, audio: bytes, ms: float) -> None: ...

    @abstractmethod
    def _hear_start(self, turn: Turn, interrupted: Reply | None) -> None: ...

    @abstractmethod
    def _show_commit(self, turn: Turn) -> None: ...

    @abstractmethod
    def _transcribe(self, turn: Turn) -> None: ...

    def _two_words(self) -> str:
        return f"{self._word('s')} {self._word('s')}"

    def _pushed_turn(self) -> Turn:
        """The turn that the buffer holds, when voice detection has not found one."""
        text, self.next_speech = self.next_speech, None
        return Turn(self._id("item"), self._item("speech", self._two_words() if text is None else text))

    def _emit_start(self, turn: Turn) -> Frame:
        start_ms = int(self._heard_ms - self._buffered_ms)
        return self._emit("input_audio_buffer.speech_started", audio_start_ms=start_ms, item_id=turn.id)

    def _emit_stop(self, turn: Turn) -> None:
        self._emit("input_audio_buffer.speech_stopped", audio_end_ms=int(self._heard_ms), item_id=turn.id)

    def _commit(self, turn: Turn) -> None:
        turn.duration_ms = int(self._buffered_ms)
        self._turn, self._buffered_ms = None, 0
        self._show_commit(turn)
        if turn.during and turn.during not in self._replies:
            self._trigger("SIM-11")

    def _admit(self, turn: Turn, status: str, transcript: str | None) -> tuple[Entry, str | None]:
        """Put a turn in the conversation. Returns its entry and the id before it."""
        content = [{"type": "input_audio", "transcript": transcript}]
        entry = Entry({"id": turn.id, "type": "message", "status": status, "role": "user", "content": content})
        if not turn.silent:
            entry.facts.append(self._join(turn.item))
            self._joined(turn.item)
        if self.settings.transcribes:
            self._transcribing.append(turn)
        return entry, self._link(entry)

    def _answer_unasked(self, speech: list[Item]) -> None:
        if self.settings.detection and not self.settings.detection["create_response"]:
            return
        speech = [item for item in self._waiting if item in self._unanswered] + speech
        self._waiting = []
        active = self._active
        if not speech:
            return
        if active is None:
            self._schedule(None, speech)
        elif not active.begun:
            active.record.answers.extend([item for item in speech if item not in active.record.answers])
        else:
            self._trigger("speech_during_response")
            if self.answers_overlap:
                self._waiting.extend(speech)
            return
        self._unanswered = [item for item in self._unanswered if item not in speech]

    def _end(self, reply: Reply, status: Ending, **details: object) -> None:
        super()._end(reply, status, **details)
        if self._waiting and not self._active and not self._turn:
            self._answer_unasked([])

    def _retire(self, reply: Reply, status: Ending) -> None:
        super()._retire(reply, status)
        if self._committed in reply.record.answers:
            self._committed = None

    def _emit_transcript(self, step: str, turn: Turn, **fields: object) -> Frame:
        kind = f"conversation.item.input_audio_transcription.{step}"
        return self._emit(kind, item_id=turn.id, content_index=0, **fields)

    def _finish_transcript(self, turn: Turn, **fields: object) -> None:
        self._transcribing.remove(turn)
        self._last_transcript = self._emit_transcript("completed", turn, transcript=turn.item.text, **fields)
        turn.item.transcripts.append((self._last_transcript, turn.item.text))
        if entry := self._entries.get(turn.id):
            content = [{"type": "input_audio", "transcript": turn.item.text}]
            entry.item = entry.item | {"status": "completed", "content": content}
        if not turn.silent and turn.item in self.conversation[:-1]:
            self._trigger("E")
            later = self.conversation[self.conversation.index(turn.item) + 1 :]
            if self._turn or any(isinstance(fact, Item) and fact.kind == "speech" for fact in later):
                self._trigger("F7")
