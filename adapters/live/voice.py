"""Infers the model's stretches of speech and the user's turns from the timeline.

Nothing on the wire ties speech to its cause. Something becomes *unspoken* when it could be answered aloud (the user
said it, or the backend finished with it), and the first sound after that is taken to answer it.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from turnlog.adapters.live import loudness, wire
from turnlog.core import events as ev
from turnlog.core.adapter import AudioReceived
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.live.adapter import LiveAdapter

_GRID_MS = 200
_GAP_MS = 600  # a pause that, around the other speaker's words, parts two utterances
_GIVES_WAY_MS = 1500  # speech that goes on longer than this after the user began was not stopped by them


@dataclass(slots=True, eq=False)
class _Speech:
    id: str
    answers: list[str] = field(default_factory=list)
    start_ms: float = math.inf  # of its first fragment
    end_ms: float = -math.inf
    silenced: bool = False  # the app interrupted it, which the voice does not know
    user_began_ms: float | None = None  # a turn that began during it

    @property
    def talked_over(self) -> bool:
        return self.user_began_ms is not None and -_GRID_MS <= self.end_ms - self.user_began_ms <= _GIVES_WAY_MS


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    end_ms: float
    reply_began_ms: float | None = None


class Voice:
    def __init__(self, adapter: "LiveAdapter") -> None:
        self._adapter = adapter
        self._quiet = adapter.profile.quiet_ms / 1000
        self.speech: _Speech | None = None
        self.turn: _Turn | None = None
        self.unspoken: list[str] = []
        self._undelegated: list[str] = []  # spoken turns that a delegation could be about
        self._spoken_since: dict[str, str] = {}  # for work in hand, the speech that has come since it was asked for

    @property
    def idle(self) -> bool:
        return not (self.speech or self.turn or self.unspoken)

    # The model

    def audio(self, data: bytes) -> None:
        if loudness.is_voiced(data, self._adapter.setup.output_format.encoding):
            self._sound()
        if self.speech:  # a pause inside speech is part of it; the silence between stretches is dropped
            self._adapter.events.append(AudioReceived(self.speech.id, data))

    def output_fragment(self, frame: wire.Frame) -> None:
        text, speech, start = frame.delta or "", self.speech, frame.start_ms or 0
        if not text.strip() and speech is None:
            return
        opens_segment = text[:1].isupper()  # a segment's first fragment can lack its leading space
        if speech and (began := speech.user_began_ms) is not None and start > began:
            user_is_done = self.turn is None or start >= self.turn.end_ms
            if start - speech.end_ms >= (_GRID_MS if user_is_done else _GAP_MS) or (user_is_done and opens_segment):
                self.end_speech()  # the user spoke in between, so this is a new reply
        if speech := self.speech:
            after_pause = speech.start_ms < start and start - speech.end_ms >= _GAP_MS
            text = f" {text}" if after_pause and opens_segment else text
            speech.end_ms = max(speech.end_ms, frame.end_ms or start)
        speech = self._sound()
        speech.start_ms, speech.end_ms = min(speech.start_ms, start), max(speech.end_ms, frame.end_ms or start)
        if self.turn and self.turn.reply_began_ms is None and speech.user_began_ms is None:
            self.turn.reply_began_ms = start
        self._adapter.emit(ev.TextGenerated(speech.id, text))

    def _sound(self) -> _Speech:
        if self.speech and self.speech.silenced and self.unspoken:
            self.end_speech("interrupted")  # the voice runs on, but what it says to something new must be heard
        adapter, speech = self._adapter, self.speech
        in_hand = adapter.backend.in_hand()
        if speech is None:
            self.speech = speech = _Speech(adapter.new_id("speech"))
            adapter.emit(ev.ResponseStarted(speech.id, tuple(dict.fromkeys([*self.unspoken, *in_hand]))))
        # The tail of an utterance that the user is talking over is no answer to them, nor to anything else.
        overlaps = speech.user_began_ms is not None and speech.end_ms - speech.user_began_ms <= _GIVES_WAY_MS
        if not overlaps:
            speech.answers += self.unspoken
            self.unspoken = []
        self._spoken_since = dict.fromkeys([*in_hand, *self.unspoken], speech.id)
        adapter.after("quiet", self._quiet, self.end_speech)
        return speech

    def end_speech(self, status: str = "completed", error: Problem | None = None) -> None:
        if speech := self.speech:
            self.speech = None
            self._adapter.stop_timer("quiet")
            self._undelegated = [cause for cause in self._undelegated if cause not in speech.answers]
            status = "interrupted" if speech.talked_over and not error else status
            self._adapter.emit(ev.ResponseEnded(speech.id, status, tuple(speech.answers), inferred=True, error=error))
            self._await_speech()

    def owe(self, causes: list[str]) -> None:
        """The answer may still come within the speech that is under way, so its count of silence starts again."""
        self.unspoken += [cause for cause in causes if cause not in self.unspoken]
        if self.speech:
            self._adapter.after("quiet", self._quiet, self.end_speech)
        self._await_speech()

    def delegated(self, offset_ms: float) -> list[str]:
        """The spoken turns that a delegation takes over. Speech until it finishes is only filler."""
        causes, self._undelegated = self._undelegated, []
        if self.turn and self.turn.reply_began_ms is None:
            self.turn.reply_began_ms = offset_ms
        self.unspoken = [cause for cause in self.unspoken if cause not in causes]
        if self.speech:
            self.speech.answers = [cause for cause in self.speech.answers if cause not in causes]
        return causes

    def _await_speech(self) -> None:
        if self.unspoken:
            self._adapter.after("silent", self._adapter.profile.silent_ms / 1000, self._stayed_silent)

    def _stayed_silent(self) -> None:
        if self.speech is None:
            for cause in self.unspoken:
                said = self._spoken_since.get(cause)
                self._adapter.emit(ev.ReplyGivenUp((cause,), "silent", inferred=True, response_id=said))
            self._undelegated = [cause for cause in self._undelegated if cause not in self.unspoken]
            self.unspoken = []

    # The user

    def input_fragment(self, frame: wire.Frame) -> None:
        adapter, turn, text, start = self._adapter, self.turn, frame.delta or "", frame.start_ms or 0
        if turn and any(character.isalnum() for character in text):  # a closing mark can trail by any time
            after_reply = turn.reply_began_ms is not None and start > max(turn.reply_began_ms, turn.end_ms)
            if after_reply or start - turn.end_ms >= adapter.profile.quiet_ms:
                self.end_turn()
        if self.turn is None and not text.strip():
            return
        turn = self.turn or self._begin_turn(start)
        turn.end_ms = max(turn.end_ms, frame.end_ms or start)
        adapter.emit(ev.TranscriptExtended(turn.id, text))
        adapter.after("user quiet", self._quiet, self.end_turn)
        self._await_speech()

    def _begin_turn(self, start: float) -> _Turn:
        self.turn = turn = _Turn(self._adapter.new_id("turn"), start)
        self._adapter.emit(ev.SpeechStarted(turn.id, expects_reply=True), ev.SpeechJoined(turn.id))
        self._undelegated.append(turn.id)
        self.unspoken.append(turn.id)
        if self.speech and start > min(self.speech.start_ms, self.speech.end_ms):
            self.speech.user_began_ms = start
        return turn

    def end_turn(self) -> None:
        if turn := self.turn:
            self.turn = None
            self._adapter.stop_timer("user quiet")
            self._adapter.emit(ev.TranscriptEnded(turn.id, "final"))
