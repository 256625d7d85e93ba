"""Spoken turns, and which of them a piece of transcript belongs to.

    speaking ── it stops ──► transcribing ── its reply's turn completes ──► ended
                                  └── with no text yet ──► lingering ── a pause ──► ended

With push-to-talk we mark the turns, and from 3.1 on `voiceActivity` does. Older models show speech only by its
transcript, which names no turn, never says that it is finished (recorded), and has no order against the reply
(Google's SDK). So where a reply may be to speech that has not shown, a *presumed* turn keeps a place ahead of it in
history, and is given up if no text comes.

Text that finds no open turn is the last turn's where turns are marked. Elsewhere it is new speech. But a server that
has stalled is reported to send the unanswered transcript again before it answers, and that is dropped.
"""

import math
from dataclasses import dataclass

from turnlog.adapters import common
from turnlog.adapters.gemini.port import ROUND_TRIP_SECONDS, Port
from turnlog.adapters.gemini.prompts import Prompt, Prompts
from turnlog.adapters.gemini.receipts import Receipts, Send
from turnlog.core.adapter import BargedIn
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    cause: str  # with push-to-talk, its commit
    text: str = ""
    prompts_before: int = 0
    sent_before: tuple[Send, ...] = ()  # with push-to-talk; its text can come while it is spoken, so proves no more
    stopped_at: float = math.inf
    text_at: float = math.inf  # of its latest piece
    joined: bool = False
    followed: bool = False  # it had text at `_move_on`
    passed_over: bool = False  # it had no reply when the next turn ended
    presumed: bool = False
    lingering: bool = False
    repeated: str | None = None  # once it has been given up unanswered: how much of its text has come again


class Speech:
    def __init__(self, port: Port, prompts: Prompts, receipts: Receipts) -> None:
        self._port, self._prompts, self._receipts = port, prompts, receipts
        self.speaking: _Turn | None = None
        self._transcribing: list[_Turn] = []
        self._last: _Turn | None = None  # of those that have ended, unless another has begun since
        self._marked = False  # this connection has marked a turn

    @property
    def idle(self) -> bool:
        return not (self.speaking or self._transcribing)

    @property
    def presumes(self) -> bool:
        return any(turn.presumed for turn in self._transcribing)

    @property
    def may_be_unseen(self) -> bool:
        port = self._port
        return port.detects_voice and port.microphone_used and not (port.profile.activity_events or self._marked)

    def activity(self, kind: str | None, *, mid_reply: bool) -> None:
        if kind == "ACTIVITY_START" and not self.speaking:
            self._end([turn for turn in self._transcribing if turn.presumed or (turn.text and not mid_reply)])
            self.start()
            if self._port.speech_interrupts:
                self._port.emit(BargedIn())
        elif kind == "ACTIVITY_END" and (turn := self.speaking):
            for earlier in self._transcribing:
                earlier.passed_over |= earlier.id in self._prompts.unanswered
            if self._port.speech_interrupts:
                self._prompts.carry_speech()
            self._stop(turn)
            self._join(turn)

    def start(self) -> None:
        self._end([turn for turn in self._transcribing if turn.lingering])
        self.speaking, self._marked = self._new_turn(), True

    def commit(self, id: str) -> Prompt | None:
        port = self._port
        if port.detects_voice:
            port.write({"realtimeInput": {"audioStreamEnd": True}})
            port.emit(ev.InputRejected(id, Problem("commit_ignored", "voice detection commits by itself")))
        elif turn := self.speaking:
            port.write({"realtimeInput": {"activityEnd": {}}})
            turn.cause = id
            prompt = self._stop(turn)
            port.emit(ev.InputJoined(id, turn_id=turn.id), ev.ReplyRequested((id,)))
            if not turn.joined:
                self._receipts.expect(ev.SpeechJoined(turn.id))
            return prompt
        else:
            port.emit(ev.InputRejected(id, Problem("input_audio_buffer_commit_empty", "there was no speech")))
        return None

    def keep_place(self, *, unprompted: bool) -> bool:
        """Whether the generation that begins now may be to speech that has not shown."""
        port = self._port
        only_explanation = unprompted and port.detects_voice and port.setup.transcription and not self._marked
        presumed = bool(self.may_be_unseen or only_explanation) and all(turn.lingering for turn in self._transcribing)
        if presumed:
            id = port.new_id("turn")
            self._transcribing.append(turn := _Turn(id, id, presumed=True))
            self._join(turn)
        return presumed

    def transcript(self, text: str, *, mid_reply: bool, cut_a_reply: bool) -> str | None:
        """Returns the turn's id if this shows that the reply under way is to it."""
        may_begin = not common.follows_on(text)
        if self._port.detects_voice and may_begin:
            self._end_noises()
        port, last = self._port, self._last
        turns = [turn for turn in (*self._transcribing, self.speaking) if turn]
        begun = [turn for turn in turns if turn.text and not turn.followed][-1:]
        blank = [turn for turn in turns if not turn.text]
        waiting = (blank + begun if may_begin else begun + blank) or turns[-1:]
        if may_begin and cut_a_reply:  # the words that cut the reply, not those it answered
            waiting = [turn for turn in blank if not turn.presumed]
        elif mid_reply and not (port.speech_interrupts or self._marked):  # only a pause can show a new turn
            waiting = [turn for turn in waiting if port.clock.now - turn.text_at < port.profile.merged_seconds]
        turn = waiting[0] if waiting else self.speaking
        if last and last.repeated is not None and (turn is None or turn.presumed):
            text = last.repeated = last.repeated + text
            if last.text.strip().startswith(text.strip()):
                return None
            last.repeated = "" if self._marked else None  # there, the words become that turn's
        is_late = turn and port.clock.now - turn.stopped_at > port.profile.silent_seconds
        if turn and is_late and turn.text and text.strip() == turn.text.strip():
            return None  # the stall was behind another reply, so this turn was never given up
        if turn is None and last and self._marked:
            self._extend_ended(last, text)
            return None
        if turn is None:
            self._transcribing.append(turn := self._new_turn())
            self._prompts.add(Prompt("speech", [turn.id], port.speech_interrupts), first=True)
            if port.speech_interrupts and not mid_reply:
                port.emit(BargedIn())  # the last reply may still be playing
        self._join(turn)
        was_presumed, turn.presumed = turn.presumed, False
        turn.text, turn.text_at = turn.text + text, port.clock.now
        port.emit(ev.TranscriptExtended(turn.id, text))
        if turn.lingering:
            self._linger(turn, ROUND_TRIP_SECONDS)
        return turn.id if was_presumed and not turn.lingering else None

    def _end_noises(self) -> None:
        """Detected speech has its text just ahead of its end (recorded), so a turn that still lacks any was a cough.

        It would take the words of the turn behind it, and that one those of the next. Only behind its reply does a
        turn have a moment for its text to trail.
        """
        unanswered, latest = self._prompts.unanswered, self._port.clock.now - ROUND_TRIP_SECONDS
        followed = self._transcribing if self.speaking else self._transcribing[:-1]
        blank = (turn for turn in followed if not turn.text and turn.stopped_at < math.inf)
        self._end([turn for turn in blank if turn.passed_over or turn.id in unanswered or turn.stopped_at < latest])

    def _extend_ended(self, turn: _Turn, text: str) -> None:
        self._join(turn)
        turn.text += text
        self._port.emit(ev.TranscriptRevised(turn.id, turn.text), ev.TranscriptEnded(turn.id, "final"))

    def end_turns(self, causes: list[str], *, explained: bool = True, unanswered: bool = False) -> None:
        """The reply to `causes` is over or given up. One that no prompt has `explained` was to speech."""
        port = self._port
        unrecorded = "" if unanswered else self._end_stall()
        for turn in [turn for turn in self._transcribing if turn.presumed or turn.cause in causes]:
            if turn.lingering or (not turn.text and turn.cause in self._prompts.carried):
                continue
            if turn.presumed and unrecorded:
                turn.presumed, turn.text, unrecorded = False, unrecorded, ""
                port.emit(ev.TranscriptExtended(turn.id, turn.text))
            if turn.text or unanswered or (turn.presumed and explained) or not port.setup.transcription:
                turn.presumed &= explained
                turn.repeated = "" if unanswered and (turn.text or self._marked) else None
                self._end([turn])
            else:
                self._linger(turn, port.profile.merged_seconds)

    def _end_stall(self) -> str:
        """Returns any words that only began like the unanswered turn, and so were said anew."""
        if (last := self._last) is None:
            return ""
        text, last.repeated = last.repeated or "", None
        is_new = text.strip() not in ("", last.text.strip())
        if is_new and self._marked:
            self._extend_ended(last, f" {text.lstrip()}")
        return text if is_new and not self._marked else ""

    def cut_in(self) -> None:
        """The caller has begun to speak, so text that follows is not that of a reply which is over."""
        self._end([turn for turn in self._transcribing if turn.presumed and turn.lingering])

    def has_cut_in(self) -> None:
        """The turn that is being spoken has ended the model's. A detected one that still has no text was a cough."""
        self._end([turn for turn in self._transcribing if turn.lingering and self._port.detects_voice])
        self._move_on()

    def _move_on(self) -> None:
        """The newest turn has ended or has cut the model's, so further text is more likely its own."""
        for earlier in self._transcribing:
            earlier.followed = bool(earlier.text)

    def close(self) -> None:
        self._end([turn for turn in self._transcribing if turn.presumed or turn.lingering])

    def _new_turn(self) -> _Turn:
        id, self._last = self._port.new_id("turn"), None
        self._port.emit(ev.SpeechStarted(id, expects_reply=self._port.detects_voice))
        sent_before = () if self._port.detects_voice else tuple(self._receipts.awaited)
        return _Turn(id, id, prompts_before=self._prompts.added, sent_before=sent_before)

    def _stop(self, turn: _Turn) -> Prompt:
        port, self.speaking, turn.stopped_at = self._port, None, self._port.clock.now
        self._move_on()
        self._transcribing.append(turn)
        port.emit(ev.SpeechStopped(turn.id))
        prompt = Prompt("speech", [turn.cause], port.speech_interrupts)
        prompt.follows_others = self._prompts.added > turn.prompts_before or self._prompts.due != self._prompts.owed
        self._prompts.add(prompt, first=port.detects_voice)
        return prompt

    def _join(self, turn: _Turn) -> None:
        if not turn.joined:
            turn.joined = True
            may_be_anothers = turn in self._transcribing[1:]  # the text that shows it
            proven = [] if may_be_anothers else [*turn.sent_before, ev.SpeechJoined(turn.id)]
            self._receipts.release_in_doubt(*proven)
            if turn.cause == turn.id:  # a commit has awaited a receipt itself
                is_guess = turn.presumed and self._prompts.guessing and not self._port.setup.transcription
                self._port.emit(ev.SpeechJoined(turn.id, confirmed=not is_guess))  # no text will bear it out

    def _linger(self, turn: _Turn, seconds: float) -> None:
        """Its reply is over, so no frame will show the end of its text."""
        turn.lingering = True
        self._port.after(turn, seconds, lambda: self._end([turn]))

    def _end(self, turns: list[_Turn]) -> None:
        for turn in turns:
            self._transcribing.remove(turn)
            self._port.stop_timer(turn)
            if turn.presumed:
                self._port.emit(ev.SpeechAbandoned(turn.id))
            else:
                self._last = turn
                self._port.emit(ev.TranscriptEnded(turn.id, "final" if turn.text else "given_up"))
