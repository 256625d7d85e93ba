"""Infers responses, and what each answers, from a stream of output and turn boundaries.

Whatever can make the model speak is a *prompt*. A generation takes up the oldest prompt alone, since output that
comes after a later prompt need not answer it. A turn that is cut before it says anything passes its causes on to the
next. If the server merged prompts without a sign, silence after the reply shows it.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from turnlog.adapters.gemini import wire
from turnlog.core import events as ev
from turnlog.core.adapter import BargedIn
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.gemini.adapter import GeminiAdapter

_AT_WORK_PATIENCE = 4  # times the usual, when the model has said that more is coming
_HARMLESS_REASONS = (None, "NEED_MORE_INPUT", "TURN_COMPLETE_REASON_UNSPECIFIED")


@dataclass(slots=True, eq=False)
class Prompt:
    kind: Literal["typed", "speech", "result", "continuation"]
    causes: list[str]
    batch: str | None = None  # for results, the response that made the calls
    interrupts: bool = False
    seen_by: str | None = None  # a finished reply that may have answered it


@dataclass(slots=True, eq=False)
class Generation:
    id: str
    prompt: Prompt | None
    answers: list[str]
    may_have_seen: list[Prompt]  # others that were due when it began, which the server may have merged in
    spoke: bool = False
    called: bool = False
    generated: bool = False  # it is whole, so a cut that follows does not make it interrupted
    error: Problem | None = None
    parts: dict[str, int] = field(default_factory=dict)


class Exchanges:
    def __init__(self, adapter: "GeminiAdapter") -> None:
        self._adapter = adapter
        self.due: list[Prompt] = []  # not yet taken up, in the order in which answers are expected
        self.current: Generation | None = None
        self.carried: list[str] = []  # causes that the next generation answers besides its own prompt
        self._answered_in_turn: list[str] = []
        self._calling: str | None = None  # ended by its results; its turn is still open
        self._latest: str | None = None
        self._cut: Literal["barge_in", "result"] | None = None  # why this turn was interrupted, until it completes

    @property
    def idle(self) -> bool:
        return not (self.due or self.current or self.carried or self._calling)

    @property
    def cut_by_speech(self) -> bool:
        return self._cut == "barge_in" and self.current is not None and not self.due

    # Prompts

    def ask(self, prompt: Prompt, *, first: bool = False) -> None:
        last = self.due[-1] if self.due else None
        if last and prompt.batch and last.batch == prompt.batch:
            last.causes += prompt.causes  # whether a batch gets one answer or several, the wire does not say
            last.seen_by = None
            if self.current and last in self.current.may_have_seen:
                self.current.may_have_seen.remove(last)
        else:
            self.due.insert(0 if first else len(self.due), prompt)
        self.await_output()

    def carry(self, causes: list[str]) -> None:
        self.carried += causes

    def results_complete(self, caller: str, call_ids: list[str]) -> None:
        """A blocking round is two responses in one turn: whatever comes now is the answer."""
        generation, next_up = self.current, False
        if generation and generation.id == caller and self._cut:
            generation.generated = True
        elif generation and generation.id == caller:
            about_to_be_cut = self._adapter.speech.speaking or any(
                prompt.kind != "result" and prompt not in generation.may_have_seen for prompt in self.due
            )
            next_up = self._adapter.profile.queues_typed_turns or not about_to_be_cut
            self._end(generation, "completed")
            self._calling = caller
        self.ask(Prompt("result", call_ids), first=next_up)

    def reassign_to_speech(self, turn_id: str) -> None:
        """A transcript that trails the start of a reply shows that the reply is to speech."""
        if (generation := self.current) and generation.prompt:
            self.due.insert(0, generation.prompt)
            generation.may_have_seen.append(generation.prompt)
            generation.answers = [cause for cause in generation.answers if cause not in generation.prompt.causes]
            generation.prompt = None
        if generation:
            generation.answers.append(turn_id)
        self._answered_in_turn.append(turn_id)

    # Output

    def generation(self) -> Generation:
        if self.current is None:
            answers_results = self._calling is not None and bool(self.due) and self.due[0].kind == "result"
            if not answers_results:
                self._adapter.speech.before_generation()
            prompt = self.due.pop(0) if self.due else None
            answers, self.carried = self.carried + (prompt.causes if prompt else []), []
            self.current = self._start(prompt, answers)
            self._calling = None
        return self.current

    def _start(self, prompt: Prompt | None, answers: list[str]) -> Generation:
        self._adapter.stop_timer("output")
        self._latest = id = self._adapter.new_id("resp")
        self._adapter.emit(ev.ResponseStarted(id, tuple(answers)))
        self._answered_in_turn += answers
        return Generation(id, prompt, answers, self.due.copy())

    def text(self, text: str, source: str) -> None:
        generation = self.generation()
        part = generation.parts.setdefault(source, len(generation.parts))
        generation.spoke |= source != "thought"
        self._adapter.emit(ev.TextGenerated(generation.id, text, part, "reasoning" if source == "thought" else "text"))

    def interrupted(self) -> None:
        """It names no cause. It is a result's doing if one that interrupts was sent and nothing else explains it."""
        others = self._adapter.speech.speaking or any(prompt.kind in ("typed", "speech") for prompt in self.due)
        self._cut = "result" if not others and any(prompt.interrupts for prompt in self.due) else "barge_in"
        if self._cut == "barge_in" and (self.current or not self.due):
            self._adapter.emit(BargedIn())

    def bill(self, bill: wire.Bill | None, id: str | None = None) -> None:
        if bill:
            self._adapter.emit(ev.UsageReported(bill.usage(), id or self._latest))

    def turn_complete(self, content: wire.ServerContent, bill: wire.Bill | None) -> None:
        cut, calling, self._cut, self._calling = self._cut, self._calling, None, None
        head_is_result = bool(self.due) and self.due[0].kind == "result"
        closes_call = self._adapter.profile.closes_calling_turn or bill is None
        if self.current is None and calling and (closes_call or (cut and not head_is_result)):
            self.bill(bill, calling)
        elif self.current is None and cut:
            self._cut_unseen(bill)
        elif self.current or self.due or self.carried or bill:
            may_close_call = self.current is None and calling and content.turn_complete_reason in _HARMLESS_REASONS
            self._calling = calling
            generation = self.generation()
            self.bill(bill)
            if may_close_call and generation.prompt:
                # An empty answer, or a model that ended its calling turn after all. Only silence tells which.
                self._end(generation, "completed", final=False)
                self.due.insert(0, Prompt("result", [*generation.answers, generation.id], seen_by=generation.id))
            else:
                self._finish(generation, content, cut)
        self._adapter.speech.turn_closed(self._answered_in_turn)
        self._answered_in_turn = []
        self.await_output()

    def _cut_unseen(self, bill: wire.Bill | None) -> None:
        """With one prompt and no speech, that prompt did the cutting, and is still to be answered."""
        if len(self.due) > 1 or (self.due and self._adapter.speech.speaking):
            self.carried += self.due.pop(0).causes
        self._answered_in_turn += self.carried
        if bill:
            unseen = self._start(None, [])
            self.bill(bill)
            self._adapter.emit(ev.ResponseEnded(unseen.id, "interrupted", inferred=True))

    def _finish(self, generation: Generation, content: wire.ServerContent, cut: str | None) -> None:
        reason = content.turn_complete_reason
        error = generation.error or (None if reason in _HARMLESS_REASONS else Problem(str(reason)))
        in_progress = content.interaction_status == "IN_PROGRESS"
        was_whole = generation.generated or self._adapter.calls.awaited_by(generation.id)
        cut_short = bool(cut) and not (error or in_progress or was_whole)
        goes_on = cut_short and (cut == "result" or not (generation.spoke or generation.called))
        self.carried += [*generation.answers, generation.id] if goes_on else []
        self._adapter.speech.turn_closed([*self._answered_in_turn, *generation.answers])
        if error:
            self._end(generation, "failed", error=error)
        elif in_progress:
            self._end(generation, "completed", final=False)
            self.due.insert(0, Prompt("continuation", [*generation.answers, generation.id]))
        elif cut_short:
            self._end(generation, "interrupted", final=not goes_on)
        else:
            self._end(generation, "completed")
        for prompt in generation.may_have_seen:
            prompt.kind = "typed" if prompt.kind == "continuation" else prompt.kind  # this may have been it
            prompt.seen_by = generation.id if generation.spoke else prompt.seen_by

    def _end(self, generation: Generation, status: str, *, final: bool = True, error: Problem | None = None) -> None:
        self.current = None
        unsure = bool(generation.may_have_seen) or bool(generation.prompt and len(generation.prompt.causes) > 1)
        self._adapter.emit(ev.ResponseEnded(generation.id, status, tuple(generation.answers), final, unsure, error))

    # Silence

    def await_output(self) -> None:
        if self.current is None and (self.due or self.carried):
            profile = self._adapter.profile
            merged = bool(self.due) and self.due[0].seen_by is not None
            at_work = bool(self.due) and self.due[0].kind == "continuation"
            patience = profile.silent_seconds * (_AT_WORK_PATIENCE if at_work else 1)
            self._adapter.after("output", profile.merged_seconds if merged else patience, self._no_output)

    def _no_output(self) -> None:
        adapter = self._adapter
        if (
            self.current
            or (adapter.speech.speaking and adapter.setup.turn_detection)
            or adapter.calls.holding(self.due)
        ):
            return
        merged = bool(self.due) and self.due[0].seen_by is not None
        for prompt in [prompt for prompt in self.due if prompt.seen_by or not merged]:
            self.due.remove(prompt)
            self._give_up(prompt.causes, prompt.seen_by)
        if not self.due:
            carried, self.carried, self._calling = self.carried, [], None
            self._give_up(carried, None)
        self.await_output()

    def _give_up(self, causes: list[str], seen_by: str | None) -> None:
        if causes:
            self._adapter.unconfirmed = True
            self._adapter.speech.turn_closed(causes)
            self._adapter.emit(ev.ReplyGivenUp(tuple(causes), "silent", inferred=True, response_id=seen_by))

    def abandon(self, error: Problem) -> None:
        self._adapter.unconfirmed = True
        if self.current:
            self._end(self.current, "failed", error=error)
        self.due, self.carried, self._calling, self._cut = [], [], None, None
