"""The caller's voice on Gemini Live: the microphone, and voice activity."""

from dataclasses import dataclass, field

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.line import Line
from turnlog.simulation.servers.gemini.schema import pcm_rate
from turnlog.simulation.servers.gemini.transcripts import Transcripts, Utterance
from turnlog.simulation.servers.gemini.turns import Turns
from turnlog.simulation.servers.truth import Frame, Item, Json

_MICROPHONE_SECONDS = 10


@dataclass
class Speech:
    line: Line
    transcripts: Transcripts
    turns: Turns
    audio: bytearray = field(default_factory=bytearray)
    rate: int = 16000
    audio_seconds: float = 0
    heard_audio: bool = False  # since the last spoken turn, or the start of manual activity
    activity_open: bool = False  # push-to-talk
    open_seed: list[Item] = field(default_factory=list)  # no `turnComplete` has followed it, so speech would miss it

    @move(lambda s: s.line.setup.detects_voice and s.heard_audio and not s.transcripts.speaking, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        transcripts, turn, talked_over = self.transcripts, self.turns.turn, self.turns.generating
        if not (turn and turn.visible):
            # No `turnComplete` may come to part the last utterance's transcript from this one's.
            transcripts.catch_up([utterance.item for utterance in transcripts.unfinished])
        if (started := self._voice_activity("ACTIVITY_START")) and self.line.setup.barge_in:
            self.line.truth.barge_ins.append(started)
        self.line.note("F7", transcripts.unfinished)
        self.barge_in()
        transcripts.speaking = transcripts.utter(text)
        transcripts.speaking.talked_over, transcripts.speaking.item.began = talked_over, started

    @move(lambda s: s.activity_open and s.heard_audio and not s.transcripts.speaking, weight=4)
    def notice_speech(self) -> None:
        """With push-to-talk, let the transcript begin ahead of the commit."""
        self.transcripts.speaking = self._pushed_utterance()
        self.transcripts.speaking.item.awaits_commit = True

    @move(lambda s: s.line.setup.detects_voice and s.transcripts.speaking, weight=6)
    def user_stops(self) -> None:
        if not (utterance := self.transcripts.speaking):
            raise RuntimeError("The user is not speaking.")
        self.transcripts.speaking, self.heard_audio = None, False
        self.line.note("SIM-11", utterance.talked_over and utterance.talked_over.status != "open")
        self._end_utterance(utterance, self._voice_activity("ACTIVITY_END"))
        self.turns.end_user_turn()

    @move(lambda s: s._may_cough, weight=1, fault=True)
    def user_coughs(self) -> None:
        """Activity in which no words are found, and which the model passes over."""
        self.user_starts("")
        if utterance := self.transcripts.speaking:
            self.transcripts.speaking, self.heard_audio = None, False
            self.transcripts.show(utterance, self._voice_activity("ACTIVITY_END"))

    @property
    def _may_cough(self) -> bool:
        setup, turns = self.line.setup, self.turns
        is_busy = self.transcripts.speaking or turns.turn or turns.due or turns.unanswered
        return setup.model.modern and setup.detects_voice and self.heard_audio and not is_busy

    def hear(self, blob: Json) -> None:
        rate, audio = pcm_rate(blob), blob.get("data", b"")
        if rate != self.rate:
            self.audio.clear()
            self.rate = rate
        self.audio += audio
        del self.audio[: -2 * rate * _MICROPHONE_SECONDS]
        self.audio_seconds += len(audio) / (2 * rate)
        self.heard_audio |= bool(audio)

    def start_activity(self) -> None:
        if not self.activity_open:
            self.activity_open, self.heard_audio = True, False
        self.barge_in()

    def end_activity(self) -> None:
        if self.activity_open and self.heard_audio:
            utterance = self.transcripts.speaking or self._pushed_utterance()
            utterance.item.awaits_commit, utterance.item.sent_tick = False, self.line.sent_tick
            self._end_utterance(utterance, None)
        self.transcripts.speaking = None
        self.activity_open = self.heard_audio = False
        self.turns.end_user_turn()

    def _pushed_utterance(self) -> Utterance:
        text, self.line.next_speech = self.line.next_speech, None
        return self.transcripts.utter(text)

    def barge_in(self) -> None:
        if self.line.setup.barge_in:
            self.turns.unanswered[:0] = self.turns.cut("blocking" if self.line.variant.barge_in_spares_calls else "all")

    def _end_utterance(self, utterance: Utterance, shown: Frame | None) -> None:
        self.transcripts.show(utterance, shown)
        self.turns.unanswered.append(utterance.item)
        self.turns.missed += self.open_seed
        self.open_seed = []

    def _voice_activity(self, kind: str) -> Frame | None:
        activity = {"voiceActivity": {"type": kind, "audioOffset": frames.duration(self.audio_seconds)}}
        return self.line.send(frames.content() | activity) if self.line.setup.model.modern else None
