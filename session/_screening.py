"""Runs guardrails beside the call, and turns their verdicts into events."""

import copy
import functools
import itertools
from typing import TYPE_CHECKING

import anyio
import msgspec

from turnlog._guardrails import Check, Guardrail, Kind, Verdict
from turnlog.core import events as ev
from turnlog.core import jsontext, limits
from turnlog.core.rounds import Call
from turnlog.core.values import Json, Message, Problem, ToolOutput
from turnlog.projections import exports
from turnlog.projections.entries import Entry, UserEntry

if TYPE_CHECKING:
    from turnlog._runtime import Runtime

# Some providers end a response only when its calls have results, so the calls cannot wait for its end.
_CALLS_SETTLE_SECONDS = 0.25


class Screening:
    def __init__(self, runtime: "Runtime", guardrails: list[Guardrail]) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._history = runtime.projections.history
        self._guardrails = guardrails
        self._pieces: dict[str, int] = {}
        self._cleared_calls: set[str] = set()
        self._blocked_turns: dict[str, Problem] = {}
        self._answers: dict[str, list[str]] = {}  # the responses to each spoken turn that has no verdict yet

    def cleared(self, call: Call) -> bool:
        return call.response_id not in self._ledger.outbox.held or call.id in self._cleared_calls

    def react(self, event: ev.Event) -> None:
        if not self._guardrails:
            return
        match event:
            case ev.InputQueued(content=Message() as message):
                self._judge_message(event.id, message)
            case ev.ToolFinished() if (call := self._ledger.rounds.calls[event.call_id]).started and call.output:
                self._judge_output(call.output)
            case ev.SpeechStarted():
                self._answers[event.turn_id] = []
            case ev.InputJoined(turn_id=str(turn_id)) if turn_id in self._answers:
                self._answers[event.id] = self._answers[turn_id]
            case ev.TranscriptEnded():
                turns = (
                    e for e in reversed(self._conversation()) if isinstance(e, UserEntry) and e.id == event.turn_id
                )
                if text := event.text or next((turn.text for turn in turns), ""):
                    self._judge_message(event.turn_id, Message("user", text))
            case ev.ResponseStarted():
                for cause in event.answers:
                    self._answers.get(cause, []).append(event.response_id)
                    if error := self._blocked_turns.get(cause):
                        self._block(event.response_id, error)
            case ev.TextGenerated(channel="text"):
                count = self._pieces[event.response_id] = self._pieces.get(event.response_id, 0) + 1
                if due := [g for g in self._guardrails if g.sample_every and count % g.sample_every == 0]:
                    self._judge_response(event.response_id, due, partial=True)
            case ev.CallAssembled() if event.response_id in self._ledger.outbox.held:
                self._runtime.spawn(functools.partial(self._judge_calls_early, event))
            case ev.ResponseEnded():
                self._pieces.pop(event.response_id, None)
                self._judge_response(event.response_id, self._guardrails, partial=False)

    def recover(self) -> None:
        """Check again what an earlier process left waiting. It stays blocked if no guardrail is left to ask."""
        outbox = self._ledger.outbox
        for id in sorted(outbox.held):
            content = outbox.waiting.get(id)
            if content is None and self._history.response(id) is None:
                self._ledger.record(ev.Released(id))  # the log was cut before its subject
            elif not any(guardrail.mode == "block" for guardrail in self._guardrails):
                self._block(id, Problem("guardrail_missing", "the call was resumed without its guardrails"))
            elif isinstance(content, Message):
                self._judge_message(id, content)
            elif isinstance(content, ToolOutput):
                self._judge_output(content)
            elif id not in self._ledger.lifecycle.responses:
                self._judge_response(id, self._guardrails, partial=False)

    def _conversation(self) -> list[Entry]:
        return [*self._history.entries, *self._history.pending]

    def _judge_message(self, id: str, message: Message) -> None:
        self._judge(id, "input", {"role": "user", "content": exports.message_text(message)}, self._guardrails)

    def _judge_output(self, output: ToolOutput) -> None:
        subject = {"role": "tool", "tool_call_id": output.call_id, "content": jsontext.as_text(output.output)}
        self._judge(output.call_id, "tool_result", subject, self._guardrails)

    def _judge_response(self, id: str, guardrails: list[Guardrail], *, partial: bool) -> None:
        response = self._history.response(id)
        if response is None or id in self._ledger.rounds.blocked:
            return
        subject: Json = {"role": "assistant", "content": response.text or None}
        if calls := response.tool_calls:
            subject["tool_calls"] = [exports.chat_call(call.call_id, call.name, call.arguments) for call in calls]
        self._judge(id, "response", subject, guardrails if calls or response.text.strip() else [], partial)

    async def _judge_calls_early(self, call: ev.CallAssembled) -> None:
        await anyio.sleep(_CALLS_SETTLE_SECONDS)
        response = self._history.response(call.response_id)
        if response and response.status == "open" and response.tool_calls[-1].call_id == call.call_id:
            self._judge_response(response.id, self._guardrails, partial=True)

    def _judge(self, id: str, kind: Kind, subject: Json, guardrails: list[Guardrail], partial: bool = False) -> None:
        setup = self._runtime.engine.setup
        before = itertools.takewhile(lambda entry: getattr(entry, "id", None) != id, self._conversation())
        earlier = {entry.id for entry in before if hasattr(entry, "id")}
        # Corrections and results come later in history than what they refer to.
        entries = [entry for entry in self._conversation() if not hasattr(entry, "id") or entry.id in earlier]
        context = [m for m in exports.to_messages(entries, setup.instructions) if m.get("tool_call_id") != id]
        tools = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in setup.tools
        ]
        check = Check(kind, subject, context, tools, partial)
        judges = [guardrail for guardrail in guardrails if guardrail.judges(kind)]
        for monitor in (guardrail for guardrail in judges if guardrail.mode == "monitor"):
            self._runtime.spawn(functools.partial(self._ask, monitor, id, check, []))
        blockers = [guardrail for guardrail in judges if guardrail.mode == "block"]
        complete = guardrails is self._guardrails
        self._runtime.spawn(functools.partial(self._decide, id, check, blockers, complete))

    async def _decide(self, id: str, check: Check, guardrails: list[Guardrail], asked_all: bool) -> None:
        objections: list[Problem] = []
        async with anyio.create_task_group() as group:
            for guardrail in guardrails:
                group.start_soon(self._ask, guardrail, id, check, objections)
        runtime = self._runtime
        if objections or not runtime.awake():
            return
        if check.partial and asked_all:
            self._cleared_calls.update(call["id"] for call in check.subject.get("tool_calls", ()))
            runtime.notify()
        elif not check.partial and id in self._ledger.outbox.held:
            self._ledger.record(ev.Released(id))
            runtime.engine.speaker.release()
        self._answers.pop(id, None)
        runtime.pump()

    async def _ask(self, guardrail: Guardrail, id: str, check: Check, objections: list[Problem]) -> None:
        error = None
        try:
            with anyio.fail_after(guardrail.timeout):
                verdict = _as_verdict(await guardrail.check(copy.deepcopy(guardrail.scoped(check))))
        except Exception as raised:
            cause = "it timed out" if isinstance(raised, TimeoutError) else f"{type(raised).__name__}: {raised}"
            error = Problem("guardrail_failed", _short(cause))
            verdict = Verdict(guardrail.fail == "closed")
        if not self._runtime.awake():
            return
        reason = verdict.reason and _short(verdict.reason)
        self._ledger.record(ev.VerdictGiven(id, guardrail.label, verdict.flagged, reason, verdict.score, error))
        if verdict.flagged and guardrail.mode == "block":
            objections.append(error or Problem(guardrail.label, reason or "flagged"))
            self._block(id, objections[0])
        self._runtime.pump()

    def _block(self, id: str, error: Problem) -> None:
        engine, ledger = self._runtime.engine, self._ledger
        if id in ledger.rounds.blocked:
            return
        if (call := ledger.rounds.calls.get(id)) and call.voided and id not in ledger.outbox.held:
            return  # the provider never gets this result
        ledger.record(ev.Blocked(id, error))
        response = ledger.lifecycle.responses.get(id)
        if (response and not response.backend) or engine.speaker.has_audio_of(id):
            engine.interrupt()
        if (responses := self._answers.get(id)) is not None:  # speech cannot be kept back, so its answers are
            self._blocked_turns |= {cause: error for cause, same in self._answers.items() if same is responses}
            for response_id in responses:
                self._block(response_id, error)


def _as_verdict(answer: object) -> Verdict:
    if isinstance(answer, Verdict):
        return msgspec.convert(msgspec.structs.asdict(answer), Verdict)
    if answer is None or isinstance(answer, str):
        return Verdict(answer is not None, answer)
    raise TypeError(f"a guardrail returns a Verdict, a reason or None, not {type(answer).__name__}")


def _short(text: str) -> str:
    return text[: limits.DIAGNOSTIC_CHARS].encode(errors="replace").decode()
