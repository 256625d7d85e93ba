"""Runs guardrails beside the call, and turns their verdicts into events.

A *subject* is what is judged, by its id: a typed input, a spoken turn, a tool's result or a response. One that is
held is blocked by the first objection, or released when no blocking check of it is left. A response also waits for,
and falls with, the speech that it answers. Speech to which the provider gives no reply of its own is answered by
whatever the app asks for next, though no record says so.
"""

import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import anyio

from turnlog._guardrails.checks import Checks
from turnlog._guardrails.guardrail import Check, Guardrail, Kind, held_kinds
from turnlog._runtime.redaction import Redaction
from turnlog._runtime.runtime import Runtime
from turnlog.core.adapter import Generated
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, Problem, Setup, ToolOutput
from turnlog.core.state.ledger import CALLERS_ROLES
from turnlog.projections.entries import AssistantEntry, BlockedEntry, UserEntry

# Some providers end a response, and the transcript before it, only when its calls have results. So neither end can
# be waited for, and what there is gets judged after this long.
_SETTLE_SECONDS = 0.25
_FIRST_WORD_SECONDS = 3  # how long a response waits for a transcript to begin
_OPEN_SAMPLES = 4  # of one response; a checker that is further behind is spared the next
_UNCHECKED = {"error": "The process stopped before the request had been checked. Ask for it again."}


@dataclass(eq=False)
class _Speech:
    id: str
    has_words: bool = False
    was_cleared: bool = False  # it stopped with no commit, and a provider may transcribe it all the same
    over: bool = False
    is_whole: bool = False
    expects_reply: bool = True
    was_declined: bool = False  # the app has said something of its own since the objection
    sampled: str = ""  # the words that were judged before it was over
    responses: set[str] = field(default_factory=set)
    objection: Problem | None = None


@dataclass
class _Response:
    answered: list[_Speech] = field(default_factory=list)
    pieces: int = 0
    judged: tuple[int, int] | None = None  # the characters and calls that it had when it seemed whole
    last_call: str | None = None
    is_for_results: bool = False  # alone, so the app's request for any speech is still to come
    setup: Setup | None = None  # that of its connection as it began, which a handoff may have replaced since


class Screening:
    def __init__(self, runtime: Runtime, guardrails: list[Guardrail], redaction: Redaction | None) -> None:
        self._runtime, self._redaction = runtime, redaction
        self._engine, self._ledger = runtime.engine, runtime.ledger
        self._history = runtime.projections.history
        self._checks = Checks(runtime.engine, self._history)
        self._guardrails = guardrails
        self._blockers = [guardrail for guardrail in guardrails if guardrail.mode == "block"]
        self._asking: Counter[tuple[str, str]] = Counter()  # checks under way, by subject and guardrail
        self._awaited: Counter[str] = Counter()  # those of them that can block, by subject
        self._speech: dict[str, _Speech] = {}  # by its turn's id, and by any other cause that stands for it
        self._unanswered: list[str] = []  # turns that have joined, and that no response will name
        self._responses: dict[str, _Response] = {}
        self._cleared_calls: set[str] = set()

    def cleared(self, response_id: str, call_id: str) -> bool:
        return response_id not in self._ledger.outbox.held or call_id in self._cleared_calls

    def react(self, event: ev.Event) -> None:
        match event:
            case ev.InputQueued(content=Message() as message) if message.role in CALLERS_ROLES:
                self._forget_declined()
                self._judge_message(event.id, message)
            case ev.ConnectionOpened(resumed=False):  # its seed leaves blocked speech out
                self._unanswered = [id for id in self._unanswered if not self._speech[id].objection]
            case ev.ToolFinished() if (call := self._ledger.rounds.calls[event.call_id]).started and call.output:
                self._judge_result(call.output)
            case ev.ResponseStarted():
                self._begin(event)
                if not self._blocks("response"):
                    self._release_later(event.response_id)  # it is held only for the speech that it answers
            case ev.TextGenerated(channel="text") if event.text:
                self._sample(event.response_id)
            case ev.CallAssembled() if event.response_id in self._ledger.outbox.held:
                self._response(event.response_id).last_call = event.call_id
                self._spawn(self._clear_calls_early, event.response_id, event.call_id)
            case ev.ResponseEnded():
                self._link(event.response_id, event.answers)
                if event.final:
                    self._count_as_answer(event.response_id)
                if event.status == "interrupted":
                    self._pass_speech_on(event.response_id)
                self._judge_whole_response(event.response_id)
            case _ if any(guardrail.judges("input") for guardrail in self._guardrails):
                self._follow_speech(event)

    def judge_ahead_of_end(self, generated: Generated) -> None:
        """It is whole. Its end would come only when the caller had heard it, or had waited that long."""
        if (id := generated.response_id) in self._ledger.lifecycle.responses:
            self._link(id, generated.answers)
            self._judge_whole_response(id)

    def recover(self) -> None:
        """Check again what an earlier process left waiting. It is blocked if no guardrail is left to ask."""
        ledger = self._ledger
        held, turns = sorted(ledger.outbox.held), self._spoken_turns()
        unjudged = [self._speech_of(id) for id in (*held, *ledger.lifecycle.turns) if id in turns]
        self._unanswered = [speech.id for speech in unjudged]
        entries = (*self._history.entries, *self._history.pending)
        last = next((entry for entry in reversed(entries) if isinstance(entry, AssistantEntry | BlockedEntry)), None)
        if isinstance(last, BlockedEntry) and last.subject_id in turns:  # an attached call still has it
            self._speech[last.subject_id] = _Speech(last.subject_id, over=True, objection=last.error)
            self._unanswered.append(last.subject_id)
        for commit, turn_id in self._runtime.projections.obligations.committed_turns.items():
            if turn_id in self._speech:
                self._speech[commit] = self._speech[turn_id]
        for id in held:
            message, call = ledger.outbox.waiting.get(id), ledger.rounds.calls.get(id)
            if isinstance(message, Message):
                if self._still_guarded(id, "input"):
                    self._judge_message(id, message)
            elif id in turns:
                if self._still_guarded(id, "input"):
                    self._judge_speech(self._speech_of(id), turns[id])
            elif call and call.output:
                if self._still_guarded(id, "tool_result"):
                    self._judge_result(call.output)
            elif self._history.response(id) is None:
                self._engine.record(ev.Released(id))  # the log was cut before its subject
            elif self._still_guarded(id, "response"):
                said = [entry.id for entry in entries if isinstance(entry, UserEntry | AssistantEntry)]
                ahead = said[: said.index(id)] if id in said else []  # or it is over, and has nothing to guard
                self._link(id, (each.id for each in unjudged if each.id in ahead))  # which it answered is not known
                if self._redaction and (self._response(id).answered or self._blocks("response")):
                    self._withhold_calls(id)
                if id not in ledger.lifecycle.responses:  # one that is open is about to end, and be judged
                    self._judge_whole_response(id)

    def _withhold_calls(self, response_id: str) -> None:
        """The model made them on the real words, and a guardrail can now be shown only the stored ones."""
        for call in list(self._ledger.rounds.unfinished.values()):
            if call.response_id == response_id and not (call.started or call.hosted):
                self._engine.finish_call(call.id, "not_run", _UNCHECKED)

    def _still_guarded(self, id: str, kind: Kind) -> bool:
        if not (guarded := kind in held_kinds(self._guardrails)):
            self._block(id, Problem("guardrail_missing", "the call was resumed without its guardrails"))
        return guarded

    # Typed input and tool results

    def _judge_message(self, id: str, message: Message) -> None:
        self._judge(id, "input", self._guardrails, lambda: self._checks.of_input(id, message))
        self._release_later(id)

    def _judge_result(self, output: ToolOutput) -> None:
        self._judge(output.call_id, "tool_result", self._guardrails, lambda: self._checks.of_result(output))
        self._release_later(output.call_id)

    # Speech

    def _follow_speech(self, event: ev.Event) -> None:
        match event:
            case ev.SpeechStarted():
                self._speech_of(event.turn_id).expects_reply = event.expects_reply
            case ev.SpeechJoined() if not self._speech_of(event.turn_id).expects_reply:
                self._forget_declined()
                self._unanswered.append(event.turn_id)
            case ev.SpeechStopped() if not self._engine.setup.turn_detection:
                self._speech_of(event.turn_id).was_cleared = True  # unless its commit follows
            case ev.InputJoined(turn_id=str(turn_id)):
                self._speech[event.id] = self._speech_of(turn_id)
                self._speech[event.id].was_cleared = False
                if (objection := self._speech[event.id].objection) and event.id in self._ledger.conversation.causes():
                    self._engine.record(ev.ReplyGivenUp((event.id,), "blocked", objection))
            case ev.TranscriptExtended() | ev.TranscriptRevised():
                self._speech_of(event.turn_id).has_words = True
            case ev.SpeechAbandoned():
                self._speech_of(event.turn_id).over = True
                if event.continued_as:
                    self._speech[event.turn_id] = self._speech_of(event.continued_as)
            case ev.TranscriptEnded():
                self._speech_of(event.turn_id).is_whole = event.status == "final"
                self._judge_speech(self._speech_of(event.turn_id), event.text or self._words_of(event.turn_id))

    def _speech_of(self, turn_id: str) -> _Speech:
        return self._speech.setdefault(turn_id, _Speech(turn_id))

    def _spoken_turns(self) -> dict[str, str]:
        entries = (*self._history.entries, *self._history.pending)
        return {entry.id: entry.text for entry in entries if isinstance(entry, UserEntry) and entry.spoken}

    def _words_of(self, turn_id: str) -> str:
        return self._spoken_turns().get(turn_id, "")

    def _judge_speech(self, speech: _Speech, text: str) -> None:
        speech.over = True
        if text.strip() and not speech.objection:
            self._judge(speech.id, "input", self._guardrails, lambda: self._speech_check(speech, text))
        self._release_later(speech.id)

    async def _await_words(self, speech: _Speech) -> None:
        """Return once the speech is being judged, whole or as far as it has been transcribed."""
        with anyio.move_on_after(_FIRST_WORD_SECONDS if self._engine.setup.transcription else 0):
            await self._runtime.until(lambda: speech.over or speech.has_words)
        with anyio.move_on_after(_SETTLE_SECONDS if speech.has_words else 0):
            await self._runtime.until(lambda: speech.over)
        if not (speech.over or speech.objection) and (text := self._words_of(speech.id)) not in ("", speech.sampled):
            speech.sampled = text
            self._judge(speech.id, "input", self._blockers, lambda: self._speech_check(speech, text))

    def _speech_check(self, speech: _Speech, text: str) -> Check:
        return self._checks.of_input(speech.id, Message("user", text), partial=not speech.over)

    # Responses

    def _response(self, id: str) -> _Response:
        return self._responses.setdefault(id, _Response())

    def _begin(self, started: ev.ResponseStarted) -> None:
        """The words of a `say` are the app's, whatever the caller has said."""
        response, connection, causes = self._response(started.response_id), self._engine.connection, started.answers
        response.setup = connection.adapter.setup if connection else None
        response.is_for_results = bool(causes) and all(cause in self._ledger.rounds.calls for cause in causes)
        if any(request and request.words for request in map(self._ledger.conversation.directions.get, causes)):
            for id in self._unanswered:
                self._speech[id].was_declined = bool(self._speech[id].objection)
        else:
            causes += tuple(self._unanswered)
        self._link(started.response_id, (*causes, *self._blocked_speech_behind(started.answers)))

    def _blocked_speech_behind(self, causes: ev.Causes) -> list[str]:
        """Where a result prompts the model by itself, a call that was stopped would get it a second try."""
        calls = self._ledger.rounds.calls
        earlier = [self._responses.get(calls[cause].response_id if cause in calls else cause) for cause in causes]
        blocked = [[speech.id for speech in each.answered if speech.objection] if each else [] for each in earlier]
        return [id for ids in blocked for id in ids] if all(blocked) else []

    def _pass_speech_on(self, id: str) -> None:
        """A pause in mid-request starts a response, and the rest cuts it before its first word."""
        if (said := self._history.response(id)) and not said.text:
            unblocked = (speech.id for speech in self._response(id).answered if not speech.objection)
            self._unanswered = [*dict.fromkeys([*self._unanswered, *unblocked])]

    def _count_as_answer(self, id: str) -> None:
        if (response := self._responses.get(id)) and not response.is_for_results:
            self._unanswered = [turn for turn in self._unanswered if id not in self._speech[turn].responses]

    def _forget_declined(self) -> None:
        """The caller has gone on to something else."""
        speech = self._speech
        self._unanswered = [id for id in self._unanswered if not (speech[id].was_declined or speech[id].was_cleared)]

    def _link(self, response_id: str, causes: Iterable[str]) -> None:
        for cause in causes if self._blocks("input") else ():
            if (speech := self._speech.get(cause)) and response_id not in speech.responses:
                speech.responses.add(response_id)
                self._response(response_id).answered.append(speech)
                if speech.objection:
                    self._block(response_id, speech.objection)

    def _sample(self, id: str) -> None:
        response = self._response(id)
        response.pieces += 1
        due = [g for g in self._guardrails if g.sample_every and response.pieces % g.sample_every == 0]
        if due := [guardrail for guardrail in due if self._asking[id, guardrail.label] < _OPEN_SAMPLES]:
            self._judge_response(id, due, partial=True)

    def _judge_whole_response(self, id: str) -> None:
        said, response = self._history.response(id), self._response(id)
        if said and response.judged != (content := (len(said.text), len(said.tool_calls))):
            response.judged = content
            self._judge_response(id, self._guardrails, partial=False)
        self._release_later(id)

    def _judge_response(self, id: str, guardrails: list[Guardrail], *, partial: bool) -> None:
        response = self._history.response(id)
        has_content = response and not response.given and (response.tool_calls or response.text.strip())
        if response and has_content and id not in self._ledger.rounds.blocked:
            setup = self._response(id).setup or self._engine.setup
            self._judge(id, "response", guardrails, lambda: self._checks.of_response(response, setup, partial=partial))

    async def _clear_calls_early(self, response_id: str, call_id: str) -> None:
        await anyio.sleep(_SETTLE_SECONDS)
        response = self._history.response(response_id)
        if response and response.status == "open" and self._response(response_id).last_call == call_id:
            self._judge_response(response_id, self._blockers, partial=True)
            await self._await_verdicts(response_id)
            self._cleared_calls.update(call.call_id for call in response.tool_calls)
            self._runtime.notify()

    # Verdicts

    def _blocks(self, kind: Kind) -> bool:
        return any(guardrail.judges(kind) for guardrail in self._blockers)

    def _spawn(self, task: Callable[..., Awaitable[None]], *arguments: object) -> None:
        self._runtime.spawn(functools.partial(task, *arguments))

    def _judge(self, id: str, kind: Kind, guardrails: list[Guardrail], build: Callable[[], Check]) -> None:
        if judges := [guardrail for guardrail in guardrails if guardrail.judges(kind)]:
            check = build()
            for guardrail in judges:
                self._asking[id, guardrail.label] += 1
                self._awaited[id] += guardrail.mode == "block"
                self._spawn(self._ask, guardrail, id, check)

    async def _ask(self, guardrail: Guardrail, id: str, check: Check) -> None:
        verdict, error = await guardrail.ask(check)
        self._asking[id, guardrail.label] -= 1
        self._awaited[id] -= guardrail.mode == "block"
        if self._redaction and (check.partial or self._was_cut_short(id)):
            self._redaction.withheld.update([verdict.reason or "", error.message if error else ""])
        if self._runtime.awake():
            label = guardrail.label
            self._engine.record(ev.VerdictGiven(id, label, verdict.flagged, verdict.reason, verdict.score, error))
            if verdict.flagged and guardrail.mode == "block":
                self._block(id, error or Problem(label, verdict.reason or "flagged"))
            self._runtime.pump()

    def _was_cut_short(self, id: str) -> bool:
        if response := self._history.response(id):
            return response.status != "completed"
        return id in self._speech and not self._speech[id].is_whole

    async def _await_verdicts(self, id: str) -> None:
        answered, has_news = self._responses[id].answered if id in self._responses else [], True
        while has_news:
            for speech in answered:
                await self._await_words(speech)
            await self._runtime.until(lambda: not (self._awaited[id] or any(self._awaited[s.id] for s in answered)))
            has_news = not all(s.over or s.objection or self._words_of(s.id) in ("", s.sampled) for s in answered)

    def _release_later(self, id: str) -> None:
        if id in self._ledger.outbox.held:
            self._spawn(self._release, id)

    async def _release(self, id: str) -> None:
        await self._await_verdicts(id)
        if id in self._ledger.outbox.held:
            self._runtime.record(ev.Released(id))

    def _block(self, id: str, error: Problem) -> None:
        if id in self._ledger.rounds.blocked:
            return
        is_committed = id in self._runtime.projections.obligations.committed_turns.values()
        self._engine.record(ev.Blocked(id, error))
        self._count_as_answer(id)
        if speech := self._speech.get(id):
            speech.objection = error
            if is_committed and id in self._unanswered:  # a reply that is still to begin will name its commit
                self._unanswered.remove(id)
            for other in (speech.id, *sorted(speech.responses)):  # it may have been heard again, as another turn
                self._block(other, error)
