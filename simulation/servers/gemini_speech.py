"""The caller's voice on Gemini Live: the microphone, voice activity and input transcripts."""

import re
from collections import deque
from collections.abc import Sequence

from turnlog.simulation.servers import gemini_frames as frames
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini_schema import pcm_rate
from turnlog.simulation.servers.gemini_state import Utterance
from turnlog.simulation.servers.gemini_turns import GeminiTurns
from turnlog.simulation.servers.truth import Frame, Item, Json

_MICROPHONE_SECONDS = 10


class GeminiSpeech(GeminiTurns):
    """Speech joins the conversation when it stops, or with its first transcript if that comes sooner."""

    next_speech: str | None = None  # push-to-talk: what the next activity is heard as

    def microphone(self) -> tuple[bytes, str, int]:
        audio = bytes(self._audio)
        self._audio.clear()
        return audio, "pcm16", self._audio_rate

    @move(
        lambda server: server.setup.detects_voice and server._floor.heard_audio and not server._floor.speaking, weight=4
    )
    def user_starts(self, text: str | None = None) -> None:
        floor = self._floor
        talked_over = self.generating
        if not (floor.turn and floor.turn.visible):
            # No `turnComplete` may come to part the last utterance's transcript from this one's.
            self._finish_transcripts([utterance.item for utterance in floor.transcribing])
        self._voice_activity("ACTIVITY_START")
        self._note("F7", floor.transcribing)
        self._barge_in()
        floor.speaking = self._utter(text)
        floor.speaking.talked_over = talked_over

    @move(lambda server: server._floor.speaking, weight=6)
    def user_stops(self) -> None:
        floor = self._floor
        if not (utterance := floor.speaking):
            raise RuntimeError("The user is not speaking.")
        floor.speaking, floor.heard_audio = None, False
        self._join_speech(utterance, self._voice_activity("ACTIVITY_END"))
        self._note("SIM-11", utterance.talked_over and utterance.talked_over.status != "open")
        floor.unanswered.append(utterance.item)
        self._end_user_turn()

    @move(lambda server: server._floor.transcribing, weight=6)
    def transcribe(self) -> None:
        self._transcribe(1)

    @move(lambda server: server._floor.transcribing)
    def transcribe_rest(self) -> None:
        """Send all that is left of the oldest transcript in one frame, as the newer models do."""
        self._transcribe(None)

    def _hear(self, blob: Json) -> None:
        rate, audio = pcm_rate(blob), blob.get("data", b"")
        if rate != self._audio_rate:
            self._audio.clear()
            self._audio_rate = rate
        self._audio += audio
        del self._audio[: -2 * rate * _MICROPHONE_SECONDS]
        self._floor.audio_seconds += len(audio) / (2 * rate)
        self._floor.heard_audio |= bool(audio)

    def _start_activity(self) -> None:
        floor = self._floor
        if not floor.activity_open:
            floor.activity_open, floor.heard_audio = True, False
        self._barge_in()

    def _end_activity(self) -> None:
        floor = self._floor
        if floor.activity_open and floor.heard_audio:
            utterance = self._utter(self.next_speech)
            self.next_speech = None
            self._join_speech(utterance, None)
            floor.unanswered.append(utterance.item)
        floor.activity_open = floor.heard_audio = False
        self._end_user_turn()

    def _barge_in(self) -> None:
        if self.setup.barge_in:
            self._floor.unanswered[:0] = self._cut("blocking" if self.barge_in_spares_calls else "all")

    def _end_user_turn(self, *, apart: bool = False) -> None:
        """Owe a reply to all that the user has said or typed since the last."""
        floor = self._floor
        prompt, floor.unanswered = floor.unanswered, []
        if not floor.stale_calls:
            self._ask(prompt, apart=apart)
            return
        call = next(iter(floor.stale_calls.values()))
        self._refusal(f"input swallowed: the resumed session was stuck on the call {call.id}", call.completed)
        for id in floor.stale_calls:
            del self._session.open_calls[id]
        floor.stale_calls = {}

    def _voice_activity(self, kind: str) -> Frame | None:
        if not self.setup.model.modern:
            return None
        activity = {"type": kind, "audioOffset": frames.duration(self._floor.audio_seconds)}
        return self._send(frames.content() | {"voiceActivity": activity})

    def _utter(self, text: str | None) -> Utterance:
        if text is None:
            text = f"{self._word('s')} {self._word('s')}"
        pieces = re.findall(r"\s*\S+", text) if self.setup.transcribes_input else []
        utterance = Utterance(self._item("speech", text), deque(pieces))
        if pieces:
            self._floor.transcribing.append(utterance)
        return utterance

    def _join_speech(self, utterance: Utterance, shown: Frame | None) -> None:
        utterance.item.shown = utterance.item.shown or shown
        if not utterance.joined:
            utterance.joined = True
            self._join(utterance.item)

    def _transcribe(self, count: int | None) -> None:
        if not self._floor.transcribing:
            raise RuntimeError("No transcript is under way.")
        utterance = self._floor.transcribing[0]
        text = "".join(utterance.pieces.popleft() for _ in range(count or len(utterance.pieces)))
        lead = "" if utterance.transcript or self.setup.model.modern else " "
        frame = self._send(frames.content(inputTranscription={"text": lead + text}))
        utterance.transcript += text
        utterance.item.transcripts.append((frame, utterance.transcript))
        self._join_speech(utterance, frame)
        if not utterance.pieces:
            self._floor.transcribing.popleft()
            turn = self._floor.turn
            self._note("E", self.conversation[-1] is not utterance.item)
            self._note("F7", turn and turn.response.words and utterance.item in turn.response.answers)

    def _finish_transcripts(self, of: Sequence[Item]) -> None:
        floor = self._floor
        while floor.transcribing and floor.transcribing[0] is not floor.speaking and floor.transcribing[0].item in of:
            self.transcribe_rest()
