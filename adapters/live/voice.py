"""Infers the model's stretches of speech, and what each answers. No frame marks either.

A stretch begins with a voiced frame or a transcript fragment. It ends after `quiet_ms` with neither, or twice that in
mid-sentence, or when the caller has spoken in between. A cause is *due* once it could be answered aloud: the caller
said it, or the backend has finished with it. A stretch that begins takes up all that is due. One under way is:

    filler     It began during delegated work, and has answered nothing. Its next sentence takes up what is due. The
               backend ends in the middle of the filler in both recordings of typed questions.
    answering  It takes up only what the caller says. It may run on past the end of other work, and not be about it.
    silenced   The app interrupted it, which the voice may ignore. It takes up nothing, and a short pause ends it.

If no speech takes a cause up within `silent_ms`, the last stretch since its work began is its reply; with none, it is
`silent`. All this is a guess, so the adapter avoids needing it: a new prompt waits until `takes_prompt`. Should work
on a prompt begin during a stretch all the same, the stretch goes on as a new response from its next sentence, and so
keeps its earlier words out of that prompt's reply.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from turnlog.adapters.live.audio import is_voiced
from turnlog.adapters.live.caller import Caller
from turnlog.adapters.live.port import PAUSE_MS, Port
from turnlog.core.adapter import AudioReceived
from turnlog.core.audio.pace import SENTENCE_END
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem

_GRID_MS = 200
_GIVES_WAY_MS = 1500  # speech that goes on longer than this after the caller began was not stopped by them
_PLAIN_WORD = re.compile(r"\b[^\W\d]+\b")


@dataclass(slots=True, eq=False)
class _Speech:
    id: str
    about_work: bool
    answers: list[str] = field(default_factory=list)
    directed: list[str] = field(default_factory=list)  # those of them that are the app's directions
    start_ms: float = math.inf  # of its first fragment
    end_ms: float = -math.inf  # of its last
    voiced_until_ms: float = -math.inf  # the voice can go on for a second after a fragment
    quiet_ms: float = 0  # of audio, since its last sound
    quiet_since: float = 0  # on the clock, since the audio stops when ours does
    awaited_since: float = 0  # when an answer last became due that may follow within this stretch
    mid_sentence: bool = False  # numbers and codes alone make no sentence
    silenced: bool = False
    predates_prompt: bool = False
    earlier_ids: list[str] = field(default_factory=list)  # the responses that it went by before
    caller_began_ms: float | None = None  # a turn that began during it

    @property
    def is_filler(self) -> bool:
        return self.about_work and self.answers == self.directed

    @property
    def past_caller_ms(self) -> float:
        """How long it went on after the caller began."""
        return math.inf if self.caller_began_ms is None else self.end_ms - self.caller_began_ms


class Voice:
    def __init__(self, port: Port, in_hand: Callable[[], list[str]]) -> None:
        """`in_hand` gives the causes that the backend is working on."""
        self._port = port
        self._in_hand = in_hand
        self.caller = Caller(port)
        self.speech: _Speech | None = None
        self.due: list[str] = []
        self.directions: set[str] = set()
        self.prompts: set[str] = set()  # what it was told to answer by itself, which it may delegate too
        self._undelegated: list[str] = []  # spoken turns that a delegation could be about
        self._last_speech: dict[str, _Speech] = {}  # for what is in hand or due

    @property
    def takes_prompt(self) -> bool:
        """Nothing is being said or about to be. A caller who answers at once leaves no such moment, so that counts."""
        if self.speech:
            return self.speech.caller_began_ms is not None
        return not self.caller.turn and all(cause in self._undelegated for cause in self.due)

    # Frames

    def audio(self, data: bytes) -> None:
        format = self._port.setup.output_format
        if is_voiced(data, format.encoding):
            if self.speech and self.speech.caller_began_ms is not None and self.speech.quiet_ms >= PAUSE_MS:
                self.end_speech()  # its words would show that only after their first sound
            self._sound(new_sentence=False).voiced_until_ms += len(data) / format.bytes_per_ms
        elif speech := self.speech:
            speech.quiet_ms += len(data) / format.bytes_per_ms
            if speech.silenced and speech.quiet_ms >= PAUSE_MS:
                self.end_speech()
        # A short pause is part of the speech. More would count as audio that the caller has still to hear.
        if self.speech and self.speech.quiet_ms < PAUSE_MS:
            self._port.events.append(AudioReceived(self.speech.id, data))

    def output_fragment(self, text: str, start_ms: float, end_ms: float) -> None:
        trails = not text.strip() or SENTENCE_END.fullmatch(text.strip())  # a closing mark can, by any time
        if self.speech is None and trails:
            return
        if self.speech and not trails and self._is_over(self.speech, text, start_ms):
            self.end_speech()
        new_sentence = any(character.isalnum() for character in text)
        if speech := self.speech:
            if text[:1].isupper() and speech.start_ms < start_ms and start_ms - speech.end_ms >= PAUSE_MS:
                text = f" {text}"  # a segment's first fragment can lack its space
            new_sentence &= not speech.mid_sentence
            if new_sentence and speech.predates_prompt and not speech.silenced:
                self._go_on_as_new_response(speech)
            speech.end_ms = max(speech.end_ms, end_ms)
        speech = self._sound(new_sentence=new_sentence)
        speech.start_ms, speech.end_ms = min(speech.start_ms, start_ms), max(speech.end_ms, end_ms)
        speech.voiced_until_ms = start_ms
        speech.mid_sentence = bool(speech.mid_sentence or _PLAIN_WORD.search(text)) and not SENTENCE_END.search(text)
        self._count_silence()
        if speech.caller_began_ms is None:
            self.caller.model_took_turn(start_ms)
        self._port.emit(ev.TextGenerated(speech.id, text))

    def _is_over(self, speech: _Speech, text: str, start_ms: float) -> bool:
        """Whether a fragment belongs to a new stretch."""
        turn, gap_ms = self.caller.turn, start_ms - speech.end_ms
        if speech.silenced and speech.end_ms > -math.inf:
            is_due = any(cause not in self._undelegated for cause in self.due) or (self.due and not turn)
            answer_begins = speech.is_filler and is_due and not speech.mid_sentence and text.lstrip()[:1].isupper()
            if answer_begins or min(gap_ms, start_ms - speech.voiced_until_ms) >= PAUSE_MS:
                return True
        if speech.caller_began_ms is None or start_ms <= speech.caller_began_ms:
            return False
        caller_is_done = turn is None or start_ms >= turn.end_ms
        return (gap_ms >= _GRID_MS or text[:1].isupper()) if caller_is_done else gap_ms >= PAUSE_MS

    def input_fragment(self, text: str, start_ms: float, end_ms: float) -> None:
        if turn := self.caller.fragment(text, start_ms, end_ms):
            self._undelegated.append(turn)
            self.due.append(turn)
            if self.speech and start_ms > min(self.speech.start_ms, self.speech.end_ms):
                self.speech.caller_began_ms = start_ms
                self._count_silence()
        self._await_speech()

    # Speech

    def _sound(self, *, new_sentence: bool) -> _Speech:
        speech, in_hand = self.speech, self._in_hand()
        if speech is None:
            self.speech = speech = _Speech(self._port.new_id("speech"), bool(in_hand), self.due)
            speech.directed = [cause for cause in self.due if cause in self.directions]
            self._announce(speech, ())
            self.due = []
        # The tail of an utterance that the caller is talking over is no answer to them, nor to anything else.
        elif self.due and not speech.silenced and speech.past_caller_ms > _GIVES_WAY_MS:
            due = [cause for cause in self.due if not (speech.predates_prompt and cause in self.prompts)]
            speech.answers += [c for c in due if c in self._undelegated or (speech.is_filler and new_sentence)]
            self.due = [cause for cause in self.due if cause not in speech.answers]
        speech.quiet_ms, speech.quiet_since = 0, self._port.clock.now
        self._last_speech = dict.fromkeys([*in_hand, *self.due], speech)
        self._count_silence()
        self._await_speech()
        return speech

    def _go_on_as_new_response(self, speech: _Speech) -> None:
        owed = (*speech.answers, *speech.earlier_ids, speech.id)
        self._port.emit(ev.ResponseEnded(speech.id, "completed", owed, final=False, inferred=True))
        speech.earlier_ids.append(speech.id)
        speech.id, speech.predates_prompt = self._port.new_id("speech"), False
        self._announce(speech, owed)

    def _announce(self, speech: _Speech, owed: ev.Causes) -> None:
        causes = tuple(dict.fromkeys([*owed, *self.due, *self._in_hand()]))
        self._port.emit(ev.ResponseStarted(speech.id, causes, guessed=causes))

    def _count_silence(self) -> None:
        if speech := self.speech:
            will_go_on = speech.mid_sentence and not speech.silenced and speech.past_caller_ms > _GIVES_WAY_MS
            seconds = self._port.profile.quiet_ms / 1000 * (2 if will_go_on else 1)
            since = speech.quiet_since if speech.silenced else max(speech.quiet_since, speech.awaited_since)
            self._port.after_silence("quiet", seconds, self.end_speech, past=self._port.clock.now - since)

    def silence(self, response_id: str) -> bool:
        """The app has cut this response. True if the voice may still be saying it."""
        if (speech := self.speech) is None or speech.id != response_id:
            return False
        speech.silenced = True
        self._count_silence()
        return speech.quiet_ms < PAUSE_MS

    def end_speech(self, error: Problem | None = None) -> None:
        if speech := self.speech:
            self.speech = None
            self._undelegated = [cause for cause in self._undelegated if cause not in speech.answers]
            cut = speech.silenced or -_GRID_MS <= speech.past_caller_ms <= _GIVES_WAY_MS
            status = "failed" if error else "interrupted" if cut else "completed"
            answers = (*speech.answers, *speech.earlier_ids)
            self._port.emit(ev.ResponseEnded(speech.id, status, answers, inferred=True, error=error))

    def end_if_paused(self) -> None:
        """We are leaving, and will not see the rest of this silence."""
        if self.speech and self.speech.quiet_ms >= PAUSE_MS and not self.speech.mid_sentence:
            self.end_speech()

    # What is due

    def prompted(self) -> None:
        if self.speech:
            self.speech.predates_prompt = True

    def make_due(self, causes: Iterable[str], *, may_be_delegated: bool = False) -> None:
        self.due = list(dict.fromkeys([*self.due, *causes]))
        self._undelegated += causes if may_be_delegated else ()
        if self.speech and self.speech.is_filler and not self.speech.silenced:
            self.speech.awaited_since = self._port.clock.now
            self._count_silence()
        self._await_speech()

    def delegated(self, offset_ms: float) -> list[str]:
        """The turns that a delegation takes over. What is being said about them is only filler."""
        unanswered = [*self.due, *(self.speech.answers if self.speech else ())]
        causes, self._undelegated = [*(c for c in unanswered if c in self.prompts), *self._undelegated], []
        self.caller.model_took_turn(offset_ms)
        self.due = [cause for cause in self.due if cause not in causes]
        if speech := self.speech:
            speech.about_work |= any(cause in causes for cause in speech.answers)
            speech.answers = [cause for cause in speech.answers if cause not in causes]
        return causes

    def _await_speech(self) -> None:
        if self.due:
            self._port.after_silence("silent", self._port.profile.silent_ms / 1000, self._stayed_silent)

    def _stayed_silent(self) -> None:
        if self.speech:
            self._await_speech()
            return
        for cause in self.due:
            said = self._last_speech.get(cause)
            status = "interrupted" if said and said.silenced else "silent"
            reply = said.id if said and not said.predates_prompt else None
            self._port.emit(ev.ReplyGivenUp((cause,), status, inferred=True, response_id=reply))
        self._undelegated = [cause for cause in self._undelegated if cause not in self.due]
        self.due = []
