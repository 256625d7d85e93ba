"""Infers responses from a stream of output and turn boundaries.

A *generation* is one response. It begins with its first output. A *turn* is all that one `turnComplete` closes.

    idle ── output ──► generating ── turnComplete ──► idle
                           │ the last result of its blocking calls is sent
                           ▼
                        called ── output ──► generating (the answer, in the same turn)

A `turnComplete` is no answer, so they cannot be counted against prompts. All of these are recorded:

- It follows `interrupted`, which names no cause and also comes for a turn that had shown nothing.
- It is `IN_PROGRESS`: what extended thinking said was filler, and the answer is another turn.
- It closes the calling turn, and crosses the result on the wire. The cascade model always does so. Others are reported
  to after filler, whose last audio then crosses the result too.
"""

from dataclasses import dataclass, field
from typing import Literal

from turnlog.adapters import common
from turnlog.adapters.gemini import config, wire
from turnlog.adapters.gemini.calls import Call, Calls
from turnlog.adapters.gemini.port import ROUND_TRIP_SECONDS, Port
from turnlog.adapters.gemini.prompts import Prompt, Prompts
from turnlog.adapters.gemini.receipts import Receipts
from turnlog.adapters.gemini.speech import Speech
from turnlog.core.adapter import AudioReceived, BargedIn, Generated
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem

_HARMLESS_REASONS = (None, "NEED_MORE_INPUT", "TURN_COMPLETE_REASON_UNSPECIFIED")
_MOST_STRAY_CHARS = 100
_FASTEST_ANSWER_SECONDS = 0.25  # the first output alone takes longer (recorded)


@dataclass(slots=True, eq=False)
class Generation:
    id: str
    prompt: Prompt | None
    answers: list[str]
    may_have_seen: list[Prompt]
    inferred: bool = False
    spoke: bool = False
    trailed: bool = False  # audio has followed its call, as it does when the turn closes behind filler
    generated: bool = False  # it is whole, so a cut that follows does not make it interrupted
    may_be_no_answer: bool = False  # but the rest of the calling turn; only silence tells which
    unheard: bool = False  # the listener gets no more of it, though its turn stays open for as long as it would play
    may_have_ended: bool = False  # a frame was unreadable when only its turn's end was due
    calls: int = 0  # how many it has made
    parts: dict[tuple[str, int], int] = field(default_factory=dict)  # by source, and the calls ahead of it


class Replies:
    def __init__(self, port: Port, prompts: Prompts, receipts: Receipts, speech: Speech, calls: Calls) -> None:
        self._port, self._prompts, self._receipts, self._speech, self._calls = port, prompts, receipts, speech, calls
        self.current: Generation | None = None
        self._latest: str | None = None
        self._caller: str | None = None  # in the state `called`
        self._closes_call = False  # the next `turnComplete` is the caller's
        self._abandoned: str | None = None  # given up by us, while its turn is still open on the server
        self._cut: Literal["barge_in", "result"] | None = None  # why this turn was interrupted, until it completes
        self._answered_in_turn: list[str] = []
        self._stray = ""  # words with no prompt, which are a reply only if more of one follows

    @property
    def idle(self) -> bool:
        return self.is_free and self.current is None

    @property
    def is_free(self) -> bool:
        """Nothing is due that a further prompt could cut short, or share a reply with."""
        return not (self._prompts.owed or self._prompts.carried or self.is_audible or self._caller)

    @property
    def has_let_speech_pass(self) -> bool:
        """Only speech is due, and for longer than its reply takes to show. A model may ignore a cough or an "mhm"."""
        prompts = self._prompts
        is_only_speech = bool(prompts.owed) and all(prompt.kind == "speech" for prompt in prompts.owed)
        return is_only_speech and not (self.current or self._caller or prompts.hold_back(mid_reply=False))

    @property
    def is_audible(self) -> bool:
        return self.current is not None and not (self.current.unheard and self.current.generated)

    @property
    def keeps_speech_waiting(self) -> bool:
        """The server would play out a turn that nobody hears, since the caller's own could not cut it."""
        due, is_unheard = self._prompts.due, self.current is not None and self.current.unheard
        is_behind = bool(due) and all(prompt.kind == "speech" and not prompt.cuts for prompt in due)
        return is_unheard and is_behind and not (self._speech.speaking or self._calls.blocked)

    @property
    def generating(self) -> bool:
        return self.current is not None and self.current.id != self._caller

    @property
    def _only_explanation_is_ours(self) -> bool:
        """A generation that begins now shows that the server has our one prompt, and all that was sent before it."""
        due = self._prompts.due
        if len(due) != 1 or self._prompts.guessing or self._speech.may_be_unseen or self._speech.speaking:
            return False
        return due[0].kind in ("typed", "result") or (due[0].kind == "speech" and not self._port.detects_voice)

    # What sets the model off

    def transcript(self, text: str) -> None:
        generation, prompts = self.current, self._prompts
        cut_by_speech = self._cut == "barge_in" and generation is not None and not prompts.owed
        turn_id = self._speech.transcript(text, mid_reply=generation is not None, cut_a_reply=cut_by_speech)
        if turn_id and generation:  # it trails the start of this reply, which is therefore to speech
            if prompt := generation.prompt:
                prompts.due.insert(0, prompt)
                generation.may_have_seen.append(prompt)
                generation.answers = [cause for cause in generation.answers if cause not in prompt.causes]
                generation.prompt, prompts.guessing = None, True
            generation.answers.append(turn_id)
        self._answered_in_turn += [turn_id] if turn_id else []

    def result_sent(self, call: Call) -> None:
        profile, prompts, generation = self._port.profile, self._prompts, self.current
        if not call.blocking:
            prompts.add(Prompt("result", [call.id], profile.scheduling == "INTERRUPT", call.caller))
        elif not self._calls.awaited_by(call.caller):
            prompt, next_up = Prompt("result", self._calls.answered.pop(call.caller)), False
            if generation and generation.id == call.caller and self._cut:
                generation.generated = True
            elif generation and generation.id == call.caller:
                cutting = any(p.cuts and p not in generation.may_have_seen for p in prompts.due)
                next_up = profile.queues_typed_turns or not (cutting or self._speech.speaking)
                self._caller, self._closes_call = call.caller, profile.closes_calling_turn or generation.trailed
                self._abandoned = None  # what follows is to the results
                prompt.after_filler = generation.spoke
                if generation.spoke:
                    self._port.after("filler", ROUND_TRIP_SECONDS + 1e-6, self._end_caller)
                else:
                    self._end_caller()
            prompts.add(prompt, first=next_up)

    def _end_caller(self) -> None:
        if self.current and self.current.id == self._caller:
            self._end(self.current, "completed")
            self.watch_silence()

    # Output

    def generation(self) -> Generation:
        self._end_caller()
        if self.current is None and self._abandoned:
            self.current = self._start(None, [])  # the rest of that turn answers nothing that was sent since
        elif self.current is None:
            prompts = self._prompts
            in_round = self._caller is not None and bool(prompts.due) and prompts.due[0].kind == "result"
            if in_round:
                self._receipts.release_in_doubt(*self._receipts.up_to(prompts.due[0].causes))
            elif self._only_explanation_is_ours:
                self._receipts.release()
            else:
                self._receipts.release_in_doubt()
            may_be_to_speech = not in_round and self._speech.keep_place(unprompted=self.idle)
            merged = bool(prompts.carried)
            prompt, answers = prompts.take(in_round=in_round)
            prompts.guessing |= may_be_to_speech and bool(answers)
            self.current = self._start(prompt, answers, inferred=merged or may_be_to_speech)
            self._caller, stray, self._stray = None, self._stray, ""
            if stray and not prompt:
                self.text(stray, "spoken")
        return self.current

    def _start(self, prompt: Prompt | None, answers: list[str], *, inferred: bool = False) -> Generation:
        self._latest = id = self._port.new_id("resp")
        may_have_seen = [other for other in self._prompts.owed if other.overlapped]
        guessed = [cause for other in may_have_seen for cause in other.causes]
        guessed += answers if inferred or self._prompts.guessing else ()
        self._port.emit(ev.ResponseStarted(id, tuple(answers), guessed=tuple(guessed)))
        self._answered_in_turn += answers
        return Generation(id, prompt, answers, may_have_seen, inferred)

    def spoken(self, text: str) -> None:
        """A transcript can trail its turn's end (Google's SDK), and would begin a generation that nothing ends."""
        prompts, speech = self._prompts, self._speech
        if not common.follows_on(text):
            self._end_if_overtaken()
        is_in_turn = self.current or self._abandoned or self._caller or (prompts.owed and not speech.speaking)
        may_be_prompted = prompts.due or prompts.carried or prompts.guessing or speech.may_be_unseen
        if is_in_turn or not self._latest:
            self.text(text, "spoken")
        elif common.follows_on(text) and not self._stray:
            return
        elif may_be_prompted or len(self._stray) > _MOST_STRAY_CHARS:
            self.text(text, "spoken")
        else:
            self._stray += text

    def text(self, text: str, source: str) -> None:
        generation = self.generation()
        # Words after a call are a part of their own, so that history has the order. A word is never split for that.
        begun = [key for key in generation.parts if key[0] == source and not text[0].isspace()]
        part = generation.parts.setdefault(begun[-1] if begun else (source, generation.calls), len(generation.parts))
        generation.spoke |= source != "thought"
        self._port.emit(ev.TextGenerated(generation.id, text, part, "reasoning" if source == "thought" else "text"))

    def audio(self, data: bytes) -> None:
        """An answer's transcript never comes behind its audio (recorded), so bare audio is still the caller's."""
        self._end_if_overtaken()
        generation = self.current or self.generation()
        generation.spoke = self._closes_call = True
        generation.trailed = self._calls.awaited_by(generation.id)
        self._port.events.append(AudioReceived(generation.id, data))

    def calls(self, calls: list[wire.FunctionCall]) -> None:
        self._end_if_overtaken()
        if not calls:
            problem = Problem("calls_missing", "the model's tool call held no calls")
            self._port.emit(ev.CallRejected(self.generation().id, problem))
        for call in calls:
            if call.id not in self._calls.callers:  # some come in a turn's parts, and again as a toolCall
                (generation := self.generation()).calls += 1
                self._calls.add(call, generation.id)

    def bill(self, bill: wire.Bill | None, id: str | None = None) -> None:
        if bill:
            self._port.emit(ev.UsageReported(bill.usage(), id or self._abandoned or self._latest))

    # Boundaries

    def note_gap(self) -> None:
        if self.current and (self.current.generated or self._cut):
            self.current.may_have_ended = True

    def _end_if_overtaken(self) -> None:
        """More output has come, so the unreadable frame was the turn's end."""
        if self.current and self.current.may_have_ended:
            self.turn_complete(wire.NO_CONTENT, None)

    def generation_complete(self) -> None:
        if generation := self.current:
            port, prompt = self._port, generation.prompt
            # With extended thinking it may have been only filler, which the turn's end would have shown.
            generation.generated = not config.thinks_at_length(port.profile, port.setup)
            if prompt and prompt.after_filler:  # no time at all passes in a capture without timings
                generation.may_be_no_answer = 0 < port.clock.now - prompt.at < _FASTEST_ANSWER_SECONDS
            if generation.generated and not (generation.calls or generation.may_be_no_answer or self._speech.presumes):
                port.emit(Generated(generation.id, tuple(generation.answers)))

    def interrupted(self) -> None:
        self._end_caller()
        prompts, generation, speaking = self._prompts, self.current, self._speech.speaking
        sent_since = self._receipts.awaited or any(prompt.cuts for prompt in prompts.due)
        explained = speaking or self._speech.may_be_unseen or sent_since
        if (
            prompts.guessing
            and not explained
            and generation
            and (own := generation.prompt)
            and self._may_have_crossed(own)
        ):
            # What we took for this reply's prompt has only now arrived. The reply was to an earlier one.
            prompts.due.insert(0, own)
            generation.prompt, generation.answers = None, own.causes.copy() if own.batch else []
            generation.generated = False
        cutters = {prompt.kind for prompt in prompts.due if prompt.cuts}
        self._cut = "result" if cutters == {"result"} and not speaking else "barge_in"
        is_ours = generation and generation.unheard and sent_since and not (speaking or self._speech.may_be_unseen)
        if self._cut == "barge_in" and not is_ours:  # or it would cut given audio that has begun since
            self._port.emit(BargedIn())

    def _may_have_crossed(self, prompt: Prompt) -> bool:
        return prompt.cuts and prompt.kind != "speech" and self._port.clock.now - prompt.at <= ROUND_TRIP_SECONDS

    def turn_complete(self, content: wire.ServerContent, bill: wire.Bill | None) -> None:
        self._end_caller()
        prompts, cut, caller = self._prompts, self._cut, self._caller
        head_is_result = bool(prompts.due) and prompts.due[0].kind == "result"
        if caller and (self._closes_call or bill is None or (cut and not head_is_result)):
            self.bill(bill, caller)
        elif self.current is None and self._abandoned:
            self.bill(bill)
        elif self.current is None and cut:
            self._cut_unseen(bill)
        elif self.current or prompts.due or prompts.carried or bill:
            generation = self.generation()
            generation.may_be_no_answer |= bool(caller) and content.turn_complete_reason in _HARMLESS_REASONS
            self.bill(bill)
            self._finish(generation, content)
        self._speech.end_turns(self._answered_in_turn)
        if cut and self._speech.speaking:
            self._speech.has_cut_in()
        self._answered_in_turn, self._cut, self._caller, self._abandoned = [], None, None, None

    def _cut_unseen(self, bill: wire.Bill | None) -> None:
        """With one prompt and no speech, that prompt did the cutting, and is still to be answered."""
        prompts = self._prompts
        if len(prompts.due) > 1 or (prompts.due and self._speech.speaking):
            prompts.carried += prompts.due.pop(0).causes
        if bill:
            unseen = self._start(None, [])
            self.bill(bill)
            self._port.emit(ev.ResponseEnded(unseen.id, "interrupted", inferred=True))

    def _finish(self, generation: Generation, content: wire.ServerContent) -> None:
        prompts, prompt, reason = self._prompts, generation.prompt, content.turn_complete_reason
        for other in [] if self._cut else generation.may_have_seen:
            if other.cuts and other.kind == "typed" and other in prompts.due and not self._may_have_crossed(other):
                prompts.due.remove(other)  # it has arrived and cut nothing, so it was merged in
                generation.answers += other.causes
        causes = [*generation.answers, generation.id]
        cutter_has_text = self._cut == "barge_in" and self._port.setup.transcription  # any that follows is theirs
        self._speech.end_turns(self._answered_in_turn, explained=bool(prompt or generation.answers or cutter_has_text))
        if reason == "MALFORMED_FUNCTION_CALL":
            self._port.emit(ev.CallRejected(generation.id, Problem(reason)))
        if reason not in _HARMLESS_REASONS:
            self._end(generation, "failed", error=Problem(str(reason)))
        elif content.interaction_status == "IN_PROGRESS":
            self._end(generation, "completed", final=False)
            prompts.add(Prompt("continuation", causes), first=True)
        elif self._cut and not (generation.generated or self._calls.awaited_by(generation.id)):
            to_results = prompt.kind == "result" if prompt else bool(generation.answers)
            called = generation.id in self._calls.callers.values()
            goes_on = (self._cut == "result" and (called or to_results)) or not generation.spoke
            # Its calls stand for its causes. If they were cancelled, one reply answers those and the cut (recorded).
            prompts.carried += causes if goes_on and not called else []
            self._end(generation, "interrupted", final=not goes_on)
        elif generation.may_be_no_answer and prompt and not self._cut:
            self._end(generation, "completed", final=False)
            prompts.add(Prompt("result", causes, seen_by=generation.id))
        else:
            self._end(generation, "completed")
        for other in generation.may_have_seen:
            other.kind = "typed" if other.kind == "continuation" else other.kind  # this may have been it
            if generation.spoke:
                other.seen_by = generation.id
                prompts.hold_briefly(other)

    def _end(self, generation: Generation, status: str, *, final: bool = True, error: Problem | None = None) -> None:
        self.current, prompts, prompt = None, self._prompts, generation.prompt
        cuts_all = prompt and prompt.cuts and not (prompt.batch or prompt.follows_others)
        alone = cuts_all and not (generation.may_have_seen or generation.inferred)
        if alone and prompt and self._port.clock.now - prompt.at > ROUND_TRIP_SECONDS:
            prompts.stop_guessing()  # had it been to anything earlier, its own prompt would have cut it by now
        inferred = generation.inferred or prompts.guessing
        self._port.emit(ev.ResponseEnded(generation.id, status, tuple(generation.answers), final, inferred, error))

    # Silence

    def watch_silence(self) -> None:
        """Count it from now. Proactive audio may decline to answer without sending a frame."""
        if self.current is None and (not self.idle or self._receipts.awaited):
            self._port.after("silence", self._prompts.patience(), self._stayed_silent)

    def _stayed_silent(self) -> None:
        port, prompts = self._port, self._prompts
        if self.current or (self._speech.speaking and port.detects_voice):
            return
        expired = prompts.expire()
        if not prompts.owed:
            self._stop_awaiting_answer()
            self._receipts.release(confirmed=False)
        for prompt in expired:
            self._speech.end_turns(prompt.causes, unanswered=True)
            if prompt.causes:
                port.emit(ev.ReplyGivenUp(tuple(prompt.causes), "silent", inferred=True, response_id=prompt.seen_by))
        if expired:
            self.watch_silence()

    def end_if_waiting(self) -> None:
        """We leave while the model waits for results. It has said all that it would have."""
        if (generation := self.current) and self._calls.awaited_by(generation.id):
            self._speech.end_turns(self._answered_in_turn)
            self._end(generation, "completed")
            self._caller, self._closes_call = generation.id, True  # its bill may be among the last frames

    def close(self) -> None:
        """`turnComplete` waits out the playback. A whole answer that lacks only that is not to be given twice."""
        if (generation := self.current) and generation.generated and not generation.may_be_no_answer:
            self._end(generation, "completed")

    def abandon(self, error: Problem) -> None:
        prompts = self._prompts
        self._receipts.release(confirmed=False)
        causes = [*self._answered_in_turn, *prompts.unanswered]
        prompts.due, prompts.carried, prompts.guessing = [Prompt("overdue", []) for _ in prompts.due], [], True
        self._speech.end_turns(causes, unanswered=True)
        if self.current:
            self._abandoned = self.current.id
            self._end(self.current, "failed", error=error)
        self._cut = None
        self._stop_awaiting_answer()

    def _stop_awaiting_answer(self) -> None:
        self._caller = self._caller if self._closes_call else None  # that `turnComplete` is still to come
