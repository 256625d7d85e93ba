"""What is being said, as it is said: the caller's transcript, and the assistant's words as far as they have played."""

import math
from typing import Literal

from msgspec import Struct

from turnlog._runtime.feeds import Feed
from turnlog.core.audio.pace import FAST_SPEECH, heard_share, most_said, speaking_ms
from turnlog.core.engine.engine import Engine
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message
from turnlog.projections.history import History

TICK_SECONDS = 0.1

Speaker = Literal["user", "assistant"]


class Caption(Struct, frozen=True):
    id: str  # of its history entry
    speaker: Speaker
    text: str  # all of it so far
    final: bool


class Captions:
    """It is made when the app first asks for captions."""

    def __init__(self, engine: Engine, history: History, feed: Feed[Caption]) -> None:
        self._engine, self._history, self._feed = engine, history, feed
        self._lifecycle, self._speaker = engine.ledger.lifecycle, engine.speaker
        playing = [cut.response_id for cut in self._speaker.playback.unheard()]
        playing += [id for id, response in self._lifecycle.responses.items() if not (response.backend or response.cut)]
        self._shown = dict.fromkeys(playing, "")  # by response, until it is final
        self._turns = {id: history.transcript(id) for id in self._lifecycle.turns}
        self._typed: dict[str, str] = {}

    def react(self, event: ev.Event) -> None:
        match event:
            case ev.InputQueued(content=Message("user", text)) if text:
                self._typed[event.id] = text
            case ev.InputSent() if event.id in self._typed:
                self._show(event.id, "user", self._typed.pop(event.id), True)
            case ev.TranscriptExtended() | ev.TranscriptRevised():
                before = self._turns.get(event.turn_id, "") if isinstance(event, ev.TranscriptExtended) else ""
                self._turns[event.turn_id] = before + event.text
                self._show(event.turn_id, "user", self._turns[event.turn_id], False)
            case ev.TranscriptEnded() | ev.SpeechAbandoned():
                shown = self._turns.pop(event.turn_id, "")
                if (text := getattr(event, "text", None) or shown).strip():
                    self._show(event.turn_id, "user", text if isinstance(event, ev.TranscriptEnded) else "", True)
            case ev.ResponseStarted(backend=False):
                self._shown[event.response_id] = ""
            case ev.PlaybackCut(response_id=id) if id in self._shown:
                self._end(id, heard_share(self._text(id), event))
            case ev.PlaybackCut(response_id=id) if self._engine.setup.output == "text":  # synthesis outlasts the text
                if id not in self._engine.ledger.rounds.blocked:
                    self._show(id, "assistant", heard_share(self._text(id), event), True)
            case ev.Blocked() if event.subject_id in self._shown and self._engine.setup.output == "text":
                self._end(event.subject_id, "")

    def advance(self, *, ended: bool) -> float:
        """Returns when to call again."""
        deadline = math.inf
        for id, shown in list(self._shown.items()):
            text, is_open = self._text(id), id in self._lifecycle.responses
            if not is_open and (ended or not self._speaker.has_audio_of(id)):
                self._end(id, text)
            elif len(heard := self._heard(id, text, is_open=is_open)) > len(shown):
                self._shown[id] = heard
                self._show(id, "assistant", heard, False)
            if self._speaker.playback.is_playing(id):
                deadline = self._engine.clock.now + TICK_SECONDS
        return deadline

    def _heard(self, id: str, text: str, *, is_open: bool) -> str:
        if self._engine.setup.output == "text":
            return text
        if (position := self._speaker.playback.position(id)) is None:
            return ""
        # Words can come well ahead of their audio, so the share of what has come so far says too much.
        if is_open and id != self._speaker.given and speaking_ms(text) > position.audio_ms * FAST_SPEECH:
            return most_said(text, position.heard_ms)
        return heard_share(text, self._speaker.in_words(position))

    def _text(self, id: str) -> str:
        return entry.text if (entry := self._history.response(id)) else ""

    def _end(self, id: str, text: str) -> None:
        if self._shown.pop(id) or text.strip():
            self._show(id, "assistant", text, True)

    def _show(self, id: str, speaker: Speaker, text: str, final: bool) -> None:
        if final or text.strip():
            self._feed.publish((Caption(id, speaker, text.strip(), final),))
