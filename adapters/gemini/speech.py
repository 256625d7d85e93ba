"""Spoken turns. Newer models say when speech starts and stops; older ones show it only by its transcript."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnlog.adapters.gemini.exchanges import Prompt
from turnlog.core import events as ev
from turnlog.core.adapter import BargedIn
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.gemini.adapter import GeminiAdapter


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    cause: str
    joined: bool = False
    has_text: bool = False
    followed: bool = False  # it had text when the next turn ended, so further text is more likely that one's
    presumed: bool = False  # a place kept in history, in case a transcript trails the reply


class Speech:
    def __init__(self, adapter: "GeminiAdapter") -> None:
        self._adapter = adapter
        self.speaking: _Turn | None = None
        self._transcribing: list[_Turn] = []  # over, and their reply's turn is not; more text may come
        self._overdue: _Turn | None = None  # the last turn that the app committed, if it was closed without text
        self._announced = adapter.profile.activity_events
        self.fresh_audio = False  # some was sent since the last turn
        self.interrupts = True

    @property
    def idle(self) -> bool:
        return not (self.speaking or self._transcribing)

    def activity(self, kind: str | None) -> None:
        if self._adapter.setup.turn_detection is None:
            return  # the app marks the turns itself
        self._announced = True
        if kind == "ACTIVITY_START" and not self.speaking:
            self.close()  # a transcript from here on is this speech's, so no place is kept for an earlier one
            self.start(expects_reply=True)
            if self.interrupts:
                self._adapter.emit(BargedIn())
        elif kind == "ACTIVITY_END" and (turn := self.speaking):
            self._stop(turn)
            self._adapter.exchanges.ask(Prompt("speech", [turn.id]), first=True)

    def start(self, *, expects_reply: bool) -> None:
        if self._adapter.exchanges.current is None and self._adapter.setup.turn_detection:
            self._finalize([turn for turn in self._transcribing if turn.has_text])
        self.speaking = self._new_turn(expects_reply)

    def commit(self, id: str) -> None:
        adapter = self._adapter
        if adapter.setup.turn_detection is not None:
            adapter.write({"realtimeInput": {"audioStreamEnd": True}})
            adapter.emit(ev.InputRejected(id, Problem("commit_ignored", "voice detection commits by itself")))
        elif turn := self.speaking:
            adapter.write({"realtimeInput": {"activityEnd": {}}})
            turn.cause = id
            self._stop(turn)
            adapter.emit(ev.InputJoined(id, turn_id=turn.id), ev.ReplyRequested((id,)))
            adapter.exchanges.ask(Prompt("speech", [id]))
        else:
            adapter.emit(ev.InputRejected(id, Problem("input_audio_buffer_commit_empty", "there was no speech")))

    def transcript(self, text: str) -> None:
        adapter, exchanges = self._adapter, self._adapter.exchanges
        # A piece that begins with a space or a mark goes on from the last; any other may begin the next turn's text.
        begun = [turn for turn in self._transcribing if turn.has_text and not turn.followed][-1:]
        blank = [turn for turn in self._transcribing if not turn.has_text]
        waiting = (blank + begun if text[0].isalnum() else begun + blank) or self._transcribing[-1:]
        if text[0].isalnum() and exchanges.cut_by_speech:  # the words that cut the reply, not those it answered
            waiting = [turn for turn in blank if not turn.presumed]
        turn = waiting[0] if waiting else self.speaking
        if turn is None and (turn := self._overdue):  # only the app makes turns, so this is no new one
            self._reopen(turn)
        if turn is None:
            turn = self._new_turn(expects_reply=adapter.setup.turn_detection is not None)
            self._transcribing.append(turn)
            exchanges.ask(Prompt("speech", [turn.id]), first=True)
            if self.interrupts and exchanges.current is None:
                adapter.emit(BargedIn())  # the last reply may still be playing
        if turn.presumed:
            turn.presumed = False
            exchanges.reassign_to_speech(turn.id)
        self._join(turn)
        turn.has_text = True
        adapter.emit(ev.TranscriptExtended(turn.id, text))
        exchanges.await_output()

    def before_generation(self) -> None:
        adapter = self._adapter
        unheralded = self.fresh_audio and not self._announced
        unprompted = adapter.exchanges.idle and adapter.setup.transcription  # only speech would explain it
        if (unheralded or unprompted) and self.idle and adapter.setup.turn_detection is not None:
            id = adapter.new_id("turn")
            self._transcribing.append(turn := _Turn(id, id, presumed=True))
            self._join(turn)

    def turn_closed(self, causes: list[str]) -> None:
        """The transcripts of the speech that a turn answered come before its end."""
        closed = [turn for turn in self._transcribing if turn.presumed or turn.cause in causes]
        # A committed turn that is passed on to the next reply may get its transcript only with that one.
        passed_on = self._adapter.exchanges.carried if self._adapter.setup.turn_detection is None else ()
        self._finalize([turn for turn in closed if turn.has_text or turn.cause not in passed_on])

    def close(self) -> None:
        self._finalize([turn for turn in self._transcribing if turn.presumed])

    def _new_turn(self, expects_reply: bool) -> _Turn:
        id = self._adapter.new_id("turn")
        self._adapter.emit(ev.SpeechStarted(id, expects_reply))
        self._adapter.note_activity()
        return _Turn(id, id)

    def _reopen(self, turn: _Turn) -> None:
        """Its reply is over, so no frame will show the end of its text."""
        adapter, self._overdue = self._adapter, None
        self._transcribing.append(turn)
        adapter.after(turn, adapter.profile.silent_seconds, lambda: self.turn_closed([turn.cause]))

    def _stop(self, turn: _Turn) -> None:
        self.speaking = self._overdue = None
        for earlier in self._transcribing:
            earlier.followed = earlier.has_text
        self._transcribing.append(turn)
        self._adapter.emit(ev.SpeechStopped(turn.id))
        self._join(turn)

    def _join(self, turn: _Turn) -> None:
        if not turn.joined:
            turn.joined = True
            self._adapter.emit(ev.SpeechJoined(turn.id))

    def _finalize(self, turns: list[_Turn]) -> None:
        adapter = self._adapter
        generation = adapter.exchanges.current
        unexplained = generation is not None and not generation.answers and not adapter.setup.transcription
        for turn in turns:
            self._transcribing.remove(turn)
            if turn.presumed and not unexplained:
                adapter.emit(ev.SpeechAbandoned(turn.id))
            else:
                adapter.emit(ev.TranscriptEnded(turn.id, "final" if turn.has_text else "given_up"))
                self._overdue = None if turn.has_text or adapter.setup.turn_detection else turn
