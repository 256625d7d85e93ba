"""The caller's audio, turns and transcripts.

    speaking ─► committed ─► answered, while its transcript goes on apart

Dialects differ in when a turn joins the conversation and in how it is transcribed. `Speech` is what they share, and
`CommittedSpeech` the way of OpenAI and Azure: a turn joins at its commit, and is transcribed in deltas.
"""

import base64
from abc import ABC, abstractmethod
from dataclasses import dataclass

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Entry, Line
from turnlog.simulation.servers.realtime.output import Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.truth import Frame, Item, Json

MIN_COMMIT_MS = 100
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


class Speech(ABC):
    def __init__(self, line: Line, items: Items, outputs: Outputs, responses: Responses) -> None:
        self._line, self._items, self._outputs, self._responses = line, items, outputs, responses
        responses.watchers.append(self._answer_waiting)
        self.microphone = bytearray()
        self._turn: Turn | None = None
        self._transcribing: list[Turn] = []
        self._last_transcript: Frame | None = None
        self._heard_ms = 0.0
        self._buffered_ms = 0.0
        self._waiting: list[Item] = []  # speech to be answered when the active response is over
        self._committed: Item | None = None  # the client's last commit

    def disconnected(self) -> None:
        if self._transcribing or (self._last_transcript and not self._last_transcript.read):
            self._line.trigger("SIM-25")
        ended = (response for response in self._line.truth.responses if response.status != "open")
        if self._committed and not any(self._committed in response.answers for response in ended):
            self._line.trigger("SIM-34")

    @property
    def _speaking(self) -> bool:
        return bool(self._line.settings.detection and self._turn and not self._turn.paused)

    @property
    def _listening(self) -> bool:
        """Whether voice detection could hear a start. A sideband's audio goes by another route."""
        return bool(self._line.settings.detection and not self._speaking and (self._buffered_ms or self._line.call_id))

    @property
    def _unshown_reply(self) -> Reply | None:
        """One that voice detection has set off, and that speech would cut."""
        reply, detection = self._responses.active, self._line.settings.detection or {}
        is_unshown = reply and not reply.begun and reply.request is None and reply.record.answers
        return reply if is_unshown and detection.get("interrupt_response") else None

    @property
    def _open_turn(self) -> Turn:
        if self._turn is None:
            raise RuntimeError("The caller is not speaking.")
        return self._turn

    @property
    def _transcribable(self) -> list[Turn]:
        return self._transcribing

    def proceed(self) -> bool:
        if self._speaking:
            self.user_stops()
        elif self._turn and self._listening:
            self.user_starts()
        elif self._transcribable:
            self.transcribe()
        else:
            return False
        return True

    # Moves

    @move(lambda self: self._listening, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        """After a pause, the turn gets a new id and keeps the words that it had."""
        if not (detection := self._line.settings.detection):
            raise RuntimeError("Voice detection is off.")
        words = text if text is not None else self._two_words()
        earlier = self._turn
        item = self._line.new_item("speech", f"{earlier.item.text} {words}" if earlier else words)
        self._turn = Turn(self._line.new_id("item"), item, earlier.during if earlier else self._responses.current)
        self._hear_start(self._turn, self._responses.active if detection["interrupt_response"] else None)
        if detection["interrupt_response"]:
            self._outputs.stop_playing("cleared")

    @move(lambda self: self._listening and self._unshown_reply, weight=2)
    def user_preempts_reply(self, text: str | None = None) -> None:
        """The caller goes on before the reply to them has begun. It never does, and the next is to both turns."""
        if reply := self._unshown_reply:
            self._responses.replies.remove(reply)
            self._waiting += reply.record.answers
            self._items.unanswered += reply.record.answers
        self.user_starts(text)

    @move(lambda self: self._speaking, weight=6)
    def user_stops(self) -> None:
        turn = self._open_turn
        self._responses.take_cancel()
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
        turn = Turn(self._line.new_id("item"), self._line.new_item("speech", ""), silent=True)
        span = {"audio_start_ms": int(self._heard_ms - self._buffered_ms), "audio_end_ms": int(self._heard_ms)}
        self._line.emit("input_audio_buffer.timeout_triggered", item_id=turn.id, **span)
        self._line.trigger("idle_timeout")
        self._commit(turn)
        self._responses.schedule(None, [])

    @property
    def _idle(self) -> bool:
        detection = self._line.settings.detection or {}
        return bool(detection.get("idle_timeout_ms") and self._listening and not (self._turn or self._responses.active))

    # Client frames

    def on_input_audio_buffer_append(self, frame: Json) -> None:
        try:
            audio = base64.b64decode(frame["audio"], validate=True)
        except ValueError:
            raise Refused("invalid_value", "Invalid 'audio'. Expected base64-encoded audio bytes.", "audio") from None
        bytes_per_ms = sound.bytes_per_ms(*self._line.settings.input)
        self.microphone += audio
        del self.microphone[: -round(bytes_per_ms * 1000) * MICROPHONE_SECONDS]
        self._heard_ms += len(audio) / bytes_per_ms
        self._buffered_ms += len(audio) / bytes_per_ms
        self._appended(audio, len(audio) / bytes_per_ms)

    def on_input_audio_buffer_clear(self, frame: Json) -> None:
        self._turn, self._buffered_ms = None, 0
        self._line.emit("input_audio_buffer.cleared")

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
        return f"{self._line.word('s')} {self._line.word('s')}"

    def _pushed_turn(self) -> Turn:
        """The turn that the buffer holds, when voice detection has not found one."""
        text, self._line.next_speech = self._line.next_speech, None
        return Turn(
            self._line.new_id("item"), self._line.new_item("speech", self._two_words() if text is None else text)
        )

    def _emit_start(self, turn: Turn) -> Frame:
        start_ms = int(self._heard_ms - self._buffered_ms)
        frame = self._line.emit("input_audio_buffer.speech_started", audio_start_ms=start_ms, item_id=turn.id)
        self._line.truth.barge_ins += [frame] if (self._line.settings.detection or {}).get("interrupt_response") else []
        return frame

    def _emit_stop(self, turn: Turn) -> Frame:
        return self._line.emit("input_audio_buffer.speech_stopped", audio_end_ms=int(self._heard_ms), item_id=turn.id)

    def _commit(self, turn: Turn) -> None:
        turn.duration_ms = int(self._buffered_ms)
        self._turn, self._buffered_ms = None, 0
        self._show_commit(turn)
        if turn.during and turn.during not in self._responses.replies:
            self._line.trigger("SIM-11")

    def _admit(self, turn: Turn, status: str, transcript: str | None) -> tuple[Entry, str | None]:
        """Put a turn in the conversation. Returns its entry and the id before it."""
        content = [{"type": "input_audio", "transcript": transcript}]
        entry = Entry({"id": turn.id, "type": "message", "status": status, "role": "user", "content": content})
        if not turn.silent:
            entry.facts.append(self._line.join(turn.item))
            self._items.joined(turn.item)
        if self._line.settings.transcribes:
            self._transcribing.append(turn)
        return entry, self._items.link(entry)

    def _answer_unasked(self, speech: list[Item]) -> None:
        if self._line.settings.detection and not self._line.settings.detection["create_response"]:
            return
        speech = [item for item in self._waiting if item in self._items.unanswered] + speech
        self._waiting = []
        active = self._responses.active
        if not speech:
            return
        if active is None:
            self._responses.schedule(None, speech)
        elif not active.begun:
            active.record.answers.extend([item for item in speech if item not in active.record.answers])
        else:
            self._line.trigger("speech_during_response")
            if self._line.variant.answers_overlap:
                self._waiting.extend(speech)
            return
        self._items.unanswered = [item for item in self._items.unanswered if item not in speech]

    def _answer_waiting(self) -> None:
        if self._waiting and not self._responses.active and not self._turn:
            self._answer_unasked([])

    def _emit_transcript(self, step: str, turn: Turn, **fields: object) -> Frame:
        kind = f"conversation.item.input_audio_transcription.{step}"
        return self._line.emit(kind, item_id=turn.id, content_index=0, **fields)

    def _finish_transcript(self, turn: Turn, **fields: object) -> None:
        self._transcribing.remove(turn)
        self._last_transcript = self._emit_transcript("completed", turn, transcript=turn.item.text, **fields)
        turn.item.transcripts.append((self._last_transcript, turn.item.text))
        if entry := self._items.entries.get(turn.id):
            content = [{"type": "input_audio", "transcript": turn.item.text}]
            entry.item = entry.item | {"status": "completed", "content": content}
        if not turn.silent and turn.item in self._line.conversation[:-1]:
            self._line.trigger("E")
            later = self._line.conversation[self._line.conversation.index(turn.item) + 1 :]
            if self._turn or any(isinstance(fact, Item) and fact.kind == "speech" for fact in later):
                self._line.trigger("F7")


class CommittedSpeech(Speech):
    _uncommitted_ms = 0.0  # the buffer as the client would reckon it, not counting voice detection's commits
    _last_commit: Frame | None = None

    @move(lambda self: self._speaking, weight=1)
    def user_pauses(self) -> None:
        """Report a stop with no commit. The caller goes on with `user_starts`, and only that later id is committed."""
        turn = self._open_turn
        turn.paused = True
        self._emit_stop(turn)
        self._line.trigger("SIM-38")

    @move(lambda self: self._speaking and "semantic" in self._line.settings.detection["type"], weight=1)
    def user_resumes(self, text: str | None = None) -> None:
        """Semantic detection reports a second start, under a new id, with no stop before it."""
        self._line.trigger("repeated_speech_start")
        self.user_starts(text)

    @move(lambda self: self._speaking and self._line.settings.transcribes and not self._turn.words_sent, weight=1)
    def transcribe_early(self) -> None:
        """A streaming transcriber sends its first word while the caller is still speaking."""
        if self._open_turn.words and self._line.variant.transcriber_deployed:
            self._transcribe(self._open_turn)

    @move(lambda self: self._may_notice_speech, weight=2)
    def notice_speech(self) -> None:
        """Likewise with push-to-talk, where no frame has named the item yet."""
        self._turn = self._pushed_turn()
        self.transcribe_early()

    @property
    def _may_notice_speech(self) -> bool:
        settings = self._line.settings
        return settings.transcribes and not (settings.detection or self._turn) and self._buffered_ms >= MIN_COMMIT_MS

    @move(lambda self: self._transcribing, weight=1, fault=True)
    def fail_transcript(self, code: str = "audio_unintelligible") -> None:
        """Fail the oldest transcript that is not finished."""
        self._fail_transcript(self._transcribing[0], "transcription_error", code)

    def _appended(self, audio: bytes, ms: float) -> None:
        self._uncommitted_ms += ms

    def on_input_audio_buffer_commit(self, frame: Json) -> None:
        if self._line.call_id is None and round(self._buffered_ms, 6) < MIN_COMMIT_MS:
            self._line.trigger("F4")
            message = f"Buffer too small: expected at least {MIN_COMMIT_MS}ms of audio, got {self._buffered_ms:.2f}ms."
            raced = round(self._uncommitted_ms, 6) >= MIN_COMMIT_MS
            raise Refused("input_audio_buffer_commit_empty", message, None, self._last_commit if raced else None)
        turn = self._turn or self._pushed_turn()
        self._commit(turn)
        self._committed, self._uncommitted_ms = turn.item, 0

    def on_input_audio_buffer_clear(self, frame: Json) -> None:
        self._uncommitted_ms = 0
        super().on_input_audio_buffer_clear(frame)

    def _hear_start(self, turn: Turn, interrupted: Reply | None) -> None:
        if interrupted and not interrupted.begun:
            self._responses.start(interrupted)
        if interrupted and self._line.variant.cancel_precedes_start:
            self._responses.cancel(interrupted, "turn_detected")
            self._line.truth.barge_ins += [interrupted.record.ended] if interrupted.record.ended else []
        self._emit_start(turn)
        if interrupted and not interrupted.cancelled_for:
            self._responses.cancel(interrupted, "turn_detected")

    def _show_commit(self, turn: Turn) -> None:
        turn.item.sent_tick = self._line.sent_tick
        entry, previous = self._admit(turn, "completed", None)
        self._last_commit = self._line.emit("input_audio_buffer.committed", previous_item_id=previous, item_id=turn.id)
        turn.item.shown = self._last_commit
        self._items.announce(entry, previous, done=True)

    def _transcribe(self, turn: Turn) -> None:
        words, sent = turn.words, turn.words_sent
        if not self._line.variant.transcriber_deployed:
            self._fail_transcript(turn, "server_error", "DeploymentNotFound")
            return
        if sent == len(words):
            self._finish_transcript(
                turn, **self._line.SHAPES.transcript_bill(self._line.session, turn.duration_ms, len(words))
            )
            return
        turn.words_sent += 1
        frame = self._emit_transcript("delta", turn, delta=(" " if sent else "") + words[sent])
        turn.item.transcripts.append((frame, " ".join(words[: sent + 1])))

    def _fail_transcript(self, turn: Turn, kind: str, code: str) -> None:
        self._transcribing.remove(turn)
        self._line.trigger("transcript_failed")
        message = f"Input transcription failed for item '{turn.id}'."
        self._emit_transcript("failed", turn, error={"type": kind, "code": code, "message": message, "param": None})
