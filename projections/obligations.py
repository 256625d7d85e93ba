"""Which replies are owed, and how each was settled.

An obligation waits on a set of causes, at first only its own id. A response takes up the causes that it answers;
if it made tool calls, their ids take those causes' place. The obligation is settled when the set is empty.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, cast

from msgspec import Struct

from turnlog.core.audio.given import AUDIO_GONE
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Problem, Request, Usage
from turnlog.projections.entries import AssistantEntry, ToolCall
from turnlog.projections.history import History
from turnlog.projections.usage import NOTHING, Bills

Status = Literal[
    "answered", "interrupted", "failed", "refused", "blocked", "silent", "lost", "timed_out", "closed", "none"
]

_PLAIN = Request()
_RECENT_REPLIES = 256  # in which to look for the latest words, however long the call is


class Reply(Struct, frozen=True, repr_omit_defaults=True):
    """How something that was owed turned out, over all the responses that it took."""

    status: Status
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = NOTHING
    error: Problem | None = None
    inferred: bool = False  # the wire did not say that the reply was over, or what it answered
    response_ids: tuple[str, ...] = ()


class Obligation(Struct, frozen=True):
    id: str
    kind: str  # input, speech, tool or response
    since: float
    waits_on: tuple[str, ...]
    words: str | None = None  # what `say` was given
    needs_audio: bool = False  # another process was given the audio for them


@dataclass(slots=True, eq=False)
class _Debt:
    id: str
    kind: str
    since: float
    waits_on: list[str]
    responses: list[str] = field(default_factory=list)
    status: str = "answered"
    error: Problem | None = None
    inferred: bool = False
    guessed_in: set[str] = field(default_factory=set)  # responses that may or may not be to it
    has_words: bool = False
    turn_id: str | None = None  # the speech that a commit ended
    needs_audio: bool = False
    follows_block: bool = False  # it arose from something whose reply has been given as `blocked` already


@dataclass(slots=True)
class _Generation:
    answers: ev.Causes
    calls: list[str] = field(default_factory=list)
    rejection: Problem | None = None
    cut: bool = False
    blocked: bool = False
    is_reported: bool = False  # it is in a reply that was given up ahead of its end
    lost_call: tuple[str, Problem | None] | None = None  # the status and error of one that will get no answer


class Obligations(Fold):
    def __init__(self, history: History, bills: Bills) -> None:
        self._history = history
        self._bills = bills
        self._debts: dict[str, _Debt] = {}
        self._generations: dict[str, _Generation] = {}
        self._start_order: dict[str, int] = {}  # not by time, which the frames of one read share
        self._running: set[str] = set()  # calls with no result yet, which filler does not answer
        self._unchecked: set[str] = set()  # held for a guardrail's verdict, which a reply waits for
        self._causes: dict[str, float] | None = None  # a cache; reset it whenever a `waits_on` changes
        self.directions: dict[str, Request] = {}
        self.unheard: dict[str, None] = {}  # responses whose playback a reply waits for
        self.settled: dict[str, Reply] = {}
        self.latest: Reply | None = None
        # Set this to a list to be told of each: the ids, their reply, and whether `replies()` should yield it.
        self.settlements: list[tuple[list[str], Reply, bool]] | None = None

    @property
    def owed(self) -> tuple[Obligation, ...]:
        words = {id: request.words for id, request in self.directions.items()}
        debts = self._debts.values()
        return tuple(
            Obligation(d.id, d.kind, d.since, tuple(d.waits_on), words.get(d.id), d.needs_audio) for d in debts
        )

    @property
    def open_ids(self) -> list[str]:
        return list(self._debts)

    @property
    def committed_turns(self) -> dict[str, str]:
        """Those whose reply is owed through a commit, by that commit."""
        return {debt.id: debt.turn_id for debt in self._debts.values() if debt.turn_id}

    def causes(self) -> dict[str, float]:
        if self._causes is None:
            self._causes = {cause: debt.since for debt in self._debts.values() for cause in debt.waits_on}
        return self._causes

    def latest_texts(self) -> dict[str, str]:
        """Those of the reply that has the latest words, and of the responses that are open."""
        spoken = (id for id in reversed(self._start_order) if (entry := self._history.response(id)) and entry.text)
        last = next(spoken, "")
        ids = tuple(id for debt in self._debts.values() for id in debt.responses)
        if last not in (*ids, *self._generations):
            replies = islice(reversed(self.settled.values()), _RECENT_REPLIES)
            ids = max((r.response_ids for r in replies if last in r.response_ids), key=len, default=ids)
        return {id: entry.text for id in (*ids, last, *self._generations) if (entry := self._history.response(id))}

    def _open(self, id: str, kind: str, follows_block: bool = False) -> None:
        self.settled.pop(id, None)
        self._debts.setdefault(id, _Debt(id, kind, self.at, [id], follows_block=follows_block))
        self._causes = None

    def _waiting_on(self, causes: Iterable[str]) -> list[_Debt]:
        wanted = set(causes)
        self._causes = None
        return [debt for debt in self._debts.values() if not wanted.isdisjoint(debt.waits_on)]

    # Opening

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if event.respond:
            self._open(event.id, "input")
            if isinstance(event.content, Request) and event.content.is_direction:
                self.directions[event.id] = event.content

    @on(ev.InputJoined)
    def _joined(self, event: ev.InputJoined) -> None:
        if debt := self._debts.get(event.id):
            debt.turn_id = event.turn_id

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        if event.expects_reply and event.turn_id not in self.settled:
            self._open(event.turn_id, "speech")

    @on(ev.TranscriptExtended, ev.TranscriptRevised, ev.TranscriptEnded)
    def _transcribed(self, event: ev.TranscriptExtended | ev.TranscriptRevised | ev.TranscriptEnded) -> None:
        if (debt := self._debts.get(event.turn_id)) and (event.text or "").strip():
            debt.has_words = True

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._generations[event.response_id] = _Generation(event.answers)
        self._start_order[event.response_id] = len(self._start_order)
        if self.causes().keys().isdisjoint(event.answers):
            replies = (self.settled.get(cause) for cause in event.answers)
            self._open(event.response_id, "response", any(reply and reply.status == "blocked" for reply in replies))
        for debt in self._waiting_on(event.answers if event.given else ()):
            debt.needs_audio = False
        for debt in self._waiting_on(event.guessed):
            debt.guessed_in.add(event.response_id)

    @on(ev.CallAssembled, ev.CallRepeated)
    def _called(self, event: ev.CallAssembled | ev.CallRepeated) -> None:
        if generation := self._generations.get(event.response_id):
            generation.calls.append(event.call_id)
            self._open(event.call_id, "tool", generation.blocked)
            self._running |= {event.call_id} if isinstance(event, ev.CallAssembled) else set()

    @on(ev.ToolFinished)
    def _finished(self, event: ev.ToolFinished) -> None:
        self._running.discard(event.call_id)

    @on(ev.ReplyWanted)
    def _wanted(self, event: ev.ReplyWanted) -> None:
        self._open(event.cause, "tool")

    @on(ev.CallRejected)
    def _call_rejected(self, event: ev.CallRejected) -> None:
        if generation := self._generations.get(event.response_id):
            generation.rejection = event.error

    # Settling

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        id = event.response_id
        generation = self._generations.pop(id, None) or _Generation((), is_reported=True)
        calls = [call for call in generation.calls if call in self.causes()]
        if event.status in ("lost", "failed") and not (calls or event.final):
            return  # it is asked for again
        taken = {id, *event.answers}
        status, error = self._outcome(event, generation)
        if taken.isdisjoint(self.causes()) and event.final and not generation.is_reported:
            self._open(id, "response", generation.blocked)  # it has turned out not to answer what it seemed to
        debts = self._waiting_on(taken)
        to_be_heard = (self._debts[owed] for owed, request in self.directions.items() if request.must_be_heard)
        if event.audio_ms and not generation.cut and any(d in debts or id in d.guessed_in for d in to_be_heard):
            self.unheard[id] = None
        for debt in debts:
            must_be_heard = self.directions.get(debt.id, _PLAIN).must_be_heard
            debt.responses.append(id)
            debt.guessed_in -= set() if event.inferred else {id}
            debt.inferred |= event.inferred and event.status != "lost"
            debt.status = "interrupted" if must_be_heard and generation.cut and status == "answered" else status
            debt.error = (None if event.status == "lost" else error) or debt.error
            if status == "interrupted" and event.final:
                debt.waits_on = []
            elif event.final or calls:
                debt.waits_on = [cause for cause in debt.waits_on if cause not in taken] + calls
        self._settle(debts)
        if debts and status == "failed":
            self._owe_what_outlives(taken)

    def _owe_what_outlives(self, failed: set[str]) -> None:
        """A response that was for the same causes goes on, and is now a reply of its own."""
        for id, generation in self._generations.items():
            if not failed.isdisjoint(generation.answers) and self.causes().keys().isdisjoint(generation.answers):
                self._open(id, "response")

    def _outcome(self, event: ev.ResponseEnded, generation: _Generation) -> tuple[str, Problem | None]:
        if event.status == "interrupted":
            return "interrupted", event.error
        if event.status == "failed" or generation.rejection:
            return "failed", event.error or generation.rejection
        entry = self._history.responses.get(event.response_id)
        if entry and (entry.text or entry.audio_ms):
            return "answered", event.error
        if generation.lost_call and self.causes().keys().isdisjoint(generation.calls):
            return generation.lost_call[0], event.error or generation.lost_call[1]
        return "failed" if event.error else "silent", event.error

    @on(ev.PlaybackFinished, ev.PlaybackCut)
    def _played(self, event: ev.PlaybackFinished | ev.PlaybackCut) -> None:
        id, is_cut = event.response_id, isinstance(event, ev.PlaybackCut)
        if generation := self._generations.get(id):
            generation.cut = True
        elif id in self.unheard:
            del self.unheard[id]
            debts = [debt for debt in self._debts.values() if id in debt.responses]
            for debt in debts:
                debt.status = "interrupted" if is_cut and debt.id in self.directions else debt.status
            self._settle(debts)

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        """What may not be interrupted is owed again from its beginning, if its process left before it was heard."""
        for id, request in list(self.directions.items()) if event.ends_process else ():
            debt = self._debts[id]
            if request.given and request.interruptible:
                self._give_up([debt], "lost", AUDIO_GONE)
            elif request.must_be_heard and (request.given or not debt.waits_on):
                self._debts[id], self._causes = _Debt(id, debt.kind, debt.since, [id], needs_audio=request.given), None
        if event.ends_process:
            self.unheard.clear()

    @on(ev.ReplyGivenUp)
    def _given_up(self, event: ev.ReplyGivenUp) -> None:
        debts = self._waiting_on(event.causes)
        for debt in debts:
            debt.responses += [event.response_id] if event.response_id else []
        # Words that had to be heard were cut off, and the model has not said them again.
        is_silence = event.status == "silent" and not (event.response_id or event.error)
        unsaid = [debt for debt in debts if is_silence and self._was_cut(debt)]
        self._give_up(unsaid, "interrupted", event.error, event.inferred)
        self._give_up([debt for debt in debts if debt not in unsaid], event.status, event.error, event.inferred)

    def _was_cut(self, debt: _Debt) -> bool:
        return debt.status == "interrupted" and self.directions.get(debt.id, _PLAIN).must_be_heard

    @on(ev.InputRejected)
    def _rejected(self, event: ev.InputRejected) -> None:
        self._lose_call(event.id, "refused", event.error)
        self._withdraw(event.id, "refused", event.error, event.inferred)

    @on(ev.CallVoided)
    def _voided(self, event: ev.CallVoided) -> None:
        if event.status == "interrupted":
            self._lose_call(event.call_id, event.status, None)
        self._withdraw(event.call_id, event.status, event.error)
        if event.status == "failed":
            self._owe_what_outlives({event.call_id})

    def _lose_call(self, call_id: str, status: str, error: Problem | None) -> None:
        for generation in self._generations.values():
            if call_id in generation.calls:
                generation.lost_call = (status, error)

    @on(ev.SpeechAbandoned)
    def _abandoned(self, event: ev.SpeechAbandoned) -> None:
        if event.continued_as in self.causes():
            for debt in self._waiting_on([event.turn_id]):
                debt.waits_on.append(event.continued_as)
        elif event.continued_as and event.turn_id in self._debts:
            self._debts[event.turn_id].has_words = False  # they go on in a turn whose reply is its commit's
        self._withdraw(event.turn_id, "silent", None)

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        self._unchecked.clear()
        self.unheard.clear()
        self._give_up(list(self._debts.values()), "failed" if event.error else "closed", event.error)

    @on(ev.HeldForCheck)
    def _held(self, event: ev.HeldForCheck) -> None:
        self._unchecked.add(event.subject_id)

    @on(ev.Released)
    def _released(self, event: ev.Released) -> None:
        self._unchecked.discard(event.subject_id)
        self._settle(list(self._debts.values()))

    @on(ev.Blocked)
    def _blocked(self, event: ev.Blocked) -> None:
        id = event.subject_id
        self._unchecked.discard(id)
        entry, generation = self._history.response(id), self._generations.get(id)
        if not entry and id in self._debts and self._debts[id].kind == "tool":
            return  # the model is told that the result was withheld, and answers that
        if generation:
            generation.blocked = True
        causes = [
            id,
            *(cause for cause in (generation.answers if generation else ()) if cause not in self._running),
            *(c.call_id for c in (entry.tool_calls if entry else ())),
        ]
        waiting = self._waiting_on(causes)
        debts = [debt for debt in self._debts.values() if debt in waiting or id in (debt.turn_id, *debt.responses)]
        was_told = bool(generation and generation.is_reported) or (id in self._debts and self._debts[id].follows_block)
        for debt in debts:
            debt.follows_block |= was_told and debt.kind == "tool"
        self._give_up(debts, "blocked", event.error)

    def _withdraw(self, cause: str, status: str, error: Problem | None, inferred: bool = False) -> None:
        debts = self._waiting_on([cause])
        for debt in debts:
            debt.waits_on.remove(cause)
            debt.status, debt.error = status, error or debt.error
            debt.inferred |= inferred
        self._settle(debts)

    def _give_up(self, debts: list[_Debt], status: str, error: Problem | None, inferred: bool = False) -> None:
        for debt in debts:
            for id, generation in self._generations.items():
                if {id, *generation.answers} & {*debt.waits_on}:
                    debt.responses.append(id)
                    generation.is_reported = True
            debt.waits_on, debt.status, debt.error = [], status, error or debt.error
            debt.inferred |= inferred
        self._settle(debts)

    def _settle(self, debts: list[_Debt]) -> None:
        """Those that wait on nothing more share one reply, if they fared alike."""
        self._causes = None
        batches: dict[str, list[_Debt]] = {}
        for debt in debts:
            if not debt.waits_on and not self._is_held(debt):
                self.directions.pop(debt.id, None)
                batches.setdefault(debt.status, []).append(self._debts.pop(debt.id))
        for status, batch in batches.items():
            reply = self._reply(status, batch)
            ids = [debt.id for debt in batch]
            for debt in batch:  # one that joined late has no share in what was said before
                shares_all = {*reply.response_ids} <= {*debt.responses}
                self.settled[debt.id] = reply if shares_all else self._reply(status, [debt])
            # A cough, or a call that the provider took back, is no reply to anyone.
            uneventful = status in ("silent", "interrupted", "closed") and not self._has_content(reply)
            uneventful |= status == "blocked" and all(debt.follows_block for debt in batch)
            if status == "answered" and all(debt.kind == "tool" for debt in batch):  # its question may be held
                uneventful = any({*reply.response_ids} <= {*debt.responses} for debt in self._debts.values())
            was_asked = any(debt.kind == "input" or (debt.has_words and status == "silent") for debt in batch)
            if is_announced := was_asked or not uneventful:
                self.latest = reply
            if self.settlements is not None:
                self.settlements.append((ids, reply, is_announced))

    def _is_held(self, debt: _Debt) -> bool:
        if (
            debt.id in self.directions
            and debt.status in ("answered", "silent")  # the last, if it is taken to have shared another's response
            and not self.unheard.keys().isdisjoint(debt.responses)
        ):
            return True
        return debt.status != "blocked" and not self._unchecked.isdisjoint(debt.responses)

    def _has_content(self, reply: Reply) -> bool:
        return any(entry.parts or entry.audio_ms for id in reply.response_ids if (entry := self._history.response(id)))

    def _reply(self, status: str, batch: list[_Debt]) -> Reply:
        ids = dict.fromkeys(id for debt in batch for id in debt.responses)
        entries: list[AssistantEntry] = [entry for id in ids if (entry := self._history.response(id))]
        entries.sort(key=lambda entry: self._start_order.get(entry.id, 0))
        texts = [] if status == "blocked" else [text for entry in entries if (text := entry.text.strip())]
        bills = [bill for id in ids if (bill := self._bills.by_response.get(id))]
        if status in ("closed", "timed_out"):  # that is a fact, but whose words it holds may be a guess
            is_guess = any(entry.inferred and entry.status == "completed" for entry in entries)
            is_guess |= bool(entries) and any(debt.guessed_in for debt in batch)
        else:
            is_guess = any(debt.inferred or debt.guessed_in for debt in batch)
        return Reply(
            "answered" if status == "silent" and texts else cast(Status, status),
            " ".join(texts),
            tuple(call for entry in entries for call in entry.tool_calls),
            functools.reduce(operator.add, bills) if bills else NOTHING,
            next((debt.error for debt in batch if debt.error), None),
            is_guess,
            tuple(entry.id for entry in entries),
        )
