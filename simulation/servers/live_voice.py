"""GPT-Live's voice model, and the caller that it listens to.

A stretch of speech is a `Response` that no frame ends. It is filler until its words take up something that is due.
"""

import re

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live_schema import APPEND_TOKENS, Refused, TextAppend, tokens
from turnlog.simulation.servers.live_state import GRID_MS, Append, Fragment, Voice
from turnlog.simulation.servers.live_timeline import LiveTimeline
from turnlog.simulation.servers.truth import Item, Response, Truth

APPEND_MS = 800  # from an append to its acknowledgement, as recorded


class LiveVoice(LiveTimeline):
    def __init__(self, truth: Truth | None, *, azure: bool, idle_frames: bool) -> None:
        super().__init__(truth, azure=azure, idle_frames=idle_frames)
        # From and to, in `now` seconds: speech was owed or unfinished, and none was sent. The last may still grow.
        self.pauses: list[tuple[float, float]] = []
        self._pausing = False

    # The caller

    @move(lambda self: self._can_hear, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        """The caller begins a turn. Its first fragment is the only sign of that, also when it cuts in."""
        caller, voice = self._session.caller, self._voice
        while caller.fragments:  # one speaker's fragments come in order
            self.transcribe()
        text = text or f"{self._word('s')} {self._word('s')}"
        caller.turn = self._join(self._item("speech", text))
        caller.talked_over = self._audible
        voice.may_stop = self._audible is not None
        caller.end_ms = max(self._session.grid_ms, caller.end_ms, voice.end_ms)
        for word in re.findall(r"\s*\S+(?:\s+$)?", text) or [text]:
            caller.fragments.append(Fragment(caller.turn, word, caller.end_ms))
            caller.end_ms += GRID_MS
        self.transcribe()

    @move(lambda self: self._session.caller.turn, weight=8)
    def user_stops(self) -> None:
        """The caller's turn is over and wants an answer. No frame says so."""
        caller = self._session.caller
        assert caller.turn, "the caller is not speaking"
        self._trigger("SIM-11", caller.talked_over and caller.talked_over.status != "open")
        self._owe([caller.turn])
        caller.turn, caller.heard = None, False

    @move(lambda self: self._session.caller.fragments, weight=6)
    def transcribe(self) -> None:
        """Send the caller's next word."""
        fragment = self._session.caller.fragments.popleft()
        turn, start_ms = fragment.turn, fragment.start_ms
        self._mirror_input(sound.hum_base64(GRID_MS, *self._session.audio_format))
        frame = self._emit(
            "session.input_transcript.delta", start_ms=start_ms, end_ms=start_ms + GRID_MS, delta=fragment.text
        )
        turn.shown = turn.shown or frame
        turn.transcripts.append((frame, (turn.transcripts[-1][1] if turn.transcripts else "") + fragment.text))
        later = self.conversation[self.conversation.index(turn) + 1 :]
        self._trigger("E", any(isinstance(entry, Item) or entry.shown for entry in later))

    # The voice

    @move(lambda self: self._has_floor and (self._voice.due is not None or self._voice.filler_due), weight=6)
    def begin(self) -> None:
        """Begin a stretch of speech: the answer to what is due, or else filler. Only its first word shows it."""
        voice = self._voice
        assert not voice.speech, "the voice is speaking already"
        self._trigger("SIM-2b", any(item.kind == "speech" for item in voice.due or ()))
        speech = voice.speech = self._respond([])
        speech.saw = self._known_to_voice()
        speech.final = not (self._session.backend.task or any(voice.client_tasks.values()))
        voice.filler_due = False
        self._take_up(speech)
        self._trigger("8763c #3", self._session.backend.unanswered and is_unasked(speech))

    @move(lambda self: self._has_floor and self._voice.due is None and not self._voice.filler_due, weight=1)
    def speak_unprompted(self) -> None:
        """Begin to speak though nothing is due."""
        self.begin()
        self.say()

    @move(lambda self: self._ticking and self._voice.speech, weight=8)
    def say(self, text: str | None = None, ms: int = 200) -> None:
        """Add words to the speech. They take up all that has become due."""
        assert self._voice.speech, "the voice is not speaking"
        self._take_up(self._voice.speech)
        self.talk_on(text, ms)

    @move(lambda self: self._ticking and self._audible and self._voice.due is not None, weight=2)
    def talk_on(self, text: str | None = None, ms: int = 200) -> None:
        """Add words to the speech that leave what has become due for later."""
        voice = self._voice
        speech = voice.speech
        assert speech, "the voice is not speaking"
        start_ms = max(self._session.grid_ms, voice.end_ms)
        if not speech.words:
            # Speech has no place on the timeline, and so none in the conversation, until it is audible.
            self._catch_up_with_caller()
            self.conversation.remove(speech)
            self.conversation.append(speech)
            start_ms = max(start_ms, self._session.caller.end_ms)
        if text is None:
            text = (" " if speech.words else "") + self._word("w")
        voice.end_ms = start_ms + max(1, -(-ms // GRID_MS)) * GRID_MS
        frame = self._emit("session.output_transcript.delta", start_ms=start_ms, end_ms=voice.end_ms, delta=text)
        speech.shown = speech.shown or frame
        speech.words.append((frame, text))
        self._play_voice(ms)
        self._trigger("SIM-18", voice.across_call)
        voice.across_call = self._pausing = False

    @move(lambda self: self._ticking and self._audible and self._voice.may_stop, weight=4)
    def give_way(self) -> None:
        """Break off because the caller or an instruction cut in. No frame says so."""
        self._end_speech().status = "cancelled"

    @move(lambda self: self._has_floor and self._voice.due is not None, weight=1, fault=True)
    def stay_silent(self) -> None:
        """Leave what is due unspoken. The truth records that as a final response with no words."""
        self.begin()
        self._end_speech()

    @move(lambda self: self._ticking and self._audible, weight=1, fault=True)
    def moderate(self) -> None:
        """Moderation cuts the speech off with an error, and the session goes on."""
        speech = self._end_speech()
        speech.status = "incomplete"
        speech.ended = self._error("content_filter", "Moderation stopped the speech.")

    @property
    def _voice(self) -> Voice:
        return self._session.voice

    @property
    def _audible(self) -> Response | None:
        speech = self._voice.speech
        return speech if speech and speech.words else None

    @property
    def _can_hear(self) -> bool:
        caller = self._session.caller
        return self._ticking and (caller.heard or self._session.webrtc) and not (caller.turn or caller.muted)

    @property
    def _has_floor(self) -> bool:
        return self._ticking and not (self._voice.speech or self._session.caller.turn)

    @property
    def _owes_speech(self) -> bool:
        """Speech is unfinished or on its way, and neither a request nor a running delegation shows that."""
        voice, backend = self._voice, self._session.backend
        hidden_task = backend.queue and not backend.task and not backend.queue[0].asked
        return bool(voice.speech or voice.due is not None or self._session.caller.turn or hidden_task)

    def _append(self, kind: str, event: TextAppend) -> None:
        voice = self._voice
        item = None if kind == "instructions" else self._item("context", event.content)
        items = [item] if item else []
        if tokens(event.content) > APPEND_TOKENS:
            raise Refused("invalid_value", f"The content exceeds {APPEND_TOKENS} tokens.", "content", items=items)
        if event.delegation_id is not None and event.delegation_id not in voice.client_tasks:
            raise Refused("invalid_value", "There is no such client delegation.", "delegation_id", items=items)
        if item:
            self._join(item)
        voice.appends.append(Append(kind, event.event_id, item, self._session.grid_ms + APPEND_MS))
        if kind == "instructions":
            voice.may_stop = self._audible is not None
        if kind == "commentary" or (kind == "instructions" and not self._session.backend_settings):
            self._owe([])
        if kind == "commentary" and event.delegation_id is not None:
            self._owe(voice.client_tasks[event.delegation_id])
            voice.client_tasks[event.delegation_id] = []

    def _owe(self, items: list[Item]) -> None:
        self._voice.due = [*(self._voice.due or ()), *items]

    def _take_up(self, speech: Response) -> None:
        due, self._voice.due = self._voice.due, None
        if due is None:
            return
        speech.final, self._voice.filler_due = True, False
        speech.saw = self._known_to_voice()
        speech.answers += due
        for finding, kind in (("SIM-6", "tool_result"), ("SIM-7", "text")):
            several = sum(item.kind == kind for item in speech.answers) > 1
            self._trigger(finding, several and any(item.kind == kind for item in due))

    def _known_to_voice(self) -> list[Item]:
        return [item for item in self.conversation if isinstance(item, Item) and item.kind != "image"]

    def _catch_up_with_caller(self) -> None:
        """Only the caller's last fragment can come after the model has taken the turn."""
        while len(self._session.caller.fragments) > 1:
            self.transcribe()

    def _end_speech(self) -> Response:
        voice = self._voice
        speech, voice.speech = voice.speech, None
        assert speech, "the voice is not speaking"
        speech.status = "completed"
        voice.may_stop = voice.across_call = False
        return speech

    def _note_pause(self, now: float) -> None:
        if not self._owes_speech:
            self._pausing = False
        elif now > self.now:
            self.pauses.append((self.pauses.pop()[0] if self._pausing else self.now, now))
            self._pausing = True


def is_unasked(speech: Response) -> bool:
    return speech.final and all(item.kind == "speech" for item in speech.answers)
