"""Why was it silent? What each obligation waited on, for how long, and what settled it.

What is owed and how it is settled come from the folds that a session runs. This only looks at them after each record.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.log import Fold, Record, apply, on
from turnlog.core.outbox import Outbox
from turnlog.core.rounds import Rounds
from turnlog.core.values import Message
from turnlog.projections import entries as en
from turnlog.projections.exports import message_text
from turnlog.projections.obligations import Obligation, Reply
from turnlog.projections.state import Projections

Wait = tuple[str, str]  # a stage's kind and description

# An obligation that waits on several things is in the stage of the first of these kinds.
KINDS = ("approval", "tool", "guardrail", "first_output", "generation", "connection", "speech", "outbox", "provider")


class Stage(Struct, frozen=True):
    kind: str  # one of KINDS
    waited_on: str
    seq: int  # the record that began it
    start: float
    seconds: float


class Explanation(Struct, frozen=True):
    id: str
    kind: str  # as in `Obligation`
    subject: str  # what was said or called
    since: float
    seconds: float  # until it was settled, or until the last record
    stages: tuple[Stage, ...]  # those that took any time, and the last one of an obligation that is still owed
    reply: Reply | None = None  # None while it is owed
    settled_by: Record | None = None


class _Scene(Fold):
    """Where the call stands, as far as that decides what a cause is waiting for."""

    def __init__(self) -> None:
        self.rounds = Rounds()
        self.outbox = Outbox(self.rounds)
        self.subjects: dict[str, str] = {}
        self._outage: str | None = "the first connection"
        self._speaking: set[str] = set()
        self._responses: dict[str, ev.ResponseStarted] = {}
        self._silent: set[str] = set()  # responses that have shown nothing yet

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._outage = None

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self._outage = f"a new connection ({event.error or event.reason})"
        self._speaking.clear()

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if event.respond:
            content = event.content
            kind = f"({content.__struct_config__.tag})"
            self.subjects[event.id] = message_text(content) if isinstance(content, Message) else kind

    @on(ev.CallAssembled)
    def _called(self, event: ev.CallAssembled) -> None:
        self.subjects[event.call_id] = f"{event.name}({jsontext.as_text(event.arguments)})"

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self._speaking.add(event.turn_id)

    @on(ev.SpeechStopped, ev.SpeechAbandoned)
    def _speech_stopped(self, event: ev.SpeechStopped | ev.SpeechAbandoned) -> None:
        self._speaking.discard(event.turn_id)

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._outage = None  # a capture may begin after the handshake
        self._responses[event.response_id] = event
        self._silent.add(event.response_id)

    @on(ev.TextGenerated, ev.AudioBegan, ev.ArgumentsStreamed)
    def _output(self, event: ev.TextGenerated | ev.AudioBegan | ev.ArgumentsStreamed) -> None:
        if not isinstance(event, ev.TextGenerated) or event.channel != "reasoning":
            self._silent.discard(event.response_id)

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        self._responses.pop(event.response_id, None)
        self._silent.discard(event.response_id)

    def wait_of(self, obligation: Obligation) -> Wait:
        waits = [self._wait_for(cause) for cause in obligation.waits_on]
        if not waits:
            return "guardrail", "a guardrail's verdict on the reply"
        kind = min((kind for kind, _ in waits), key=KINDS.index)
        return kind, " and ".join(dict.fromkeys(what for its_kind, what in waits if its_kind == kind))

    def _wait_for(self, cause: str) -> Wait:
        if wait := self._wait_in_app(cause):
            return wait
        for id, started in self._responses.items():
            if cause == id or cause in started.answers:
                name = f"the backend's response {id}" if started.backend else id
                if id in self._silent:
                    return "first_output", f"the first output of {name}"
                return "generation", f"the end of {name}"
        if self._outage:
            return "connection", self._outage
        if cause in self._speaking:
            return "speech", "the user to stop speaking"
        if cause in self.outbox.waiting:
            return "outbox", "its turn to be sent"
        if cause in self.outbox.asked:
            if self._responses:  # one of them may yet turn out to be the answer
                return "provider", f"the provider, which is busy with {' and '.join(self._responses)}"
            return "provider", "the provider to start a response"
        if call := self.rounds.calls.get(cause):
            others = [other for other in self.rounds.unfinished.values() if other.response_id == call.response_id]
            if others := [other for other in others if not other.voided]:
                return self._wait_for(others[0].id)
        if self._responses:
            return "outbox", f"the end of {' and '.join(self._responses)}, before a reply could be requested"
        return "outbox", "the provider to be ready for a request"

    def _wait_in_app(self, cause: str) -> Wait | None:
        if call := self.rounds.unfinished.get(cause):
            if isinstance(call.approval, ev.ApprovalRequested):
                return "approval", f"approval of {call.name}"
            if not call.started and call.response_id in self.outbox.held:
                return "guardrail", f"a guardrail's verdict on {call.response_id}"
            return "tool", f"the tool {call.name}"
        return ("guardrail", f"a guardrail's verdict on {cause}") if cause in self.outbox.held else None


@dataclass
class _Story:
    obligation: Obligation
    changes: list[tuple[Wait, int, float]] = field(default_factory=list)  # with the record's number and time
    reply: Reply | None = None
    settled_by: Record | None = None

    def note(self, wait: Wait, record: Record) -> None:
        if self.changes and self.changes[-1][0] != wait and self.changes[-1][2] == record.at:
            self.changes.pop()  # it took no time
        if not self.changes or self.changes[-1][0] != wait:
            self.changes.append((wait, record.seq, record.at))

    def explanation(self, subject: str, now: float) -> Explanation:
        end = self.settled_by.at if self.settled_by else now
        ends = [at for _, _, at in self.changes[1:]] + [end]
        stages = tuple(
            Stage(*wait, seq, start, round(until - start, 4))
            for (wait, seq, start), until in zip(self.changes, ends, strict=True)
            if until > start or not self.settled_by
        )
        id, kind, since = self.obligation.id, self.obligation.kind, self.obligation.since
        return Explanation(id, kind, subject, since, round(end - since, 4), stages, self.reply, self.settled_by)


def explain(records: Iterable[Record]) -> tuple[Explanation, ...]:
    """Every obligation of a call, in the order in which they arose."""
    projections, scene = Projections(), _Scene()
    obligations, folds = projections.obligations, (*projections.folds, scene.rounds, scene.outbox, scene)
    obligations.settlements = []
    stories: list[_Story] = []
    owed: dict[str, _Story] = {}
    now = 0.0
    for record in records:
        now = record.at
        apply(folds, record)
        for ids, reply, _ in obligations.settlements:
            for id in ids:
                story = owed.pop(id)
                story.reply, story.settled_by = reply, record
        obligations.settlements.clear()
        for obligation in obligations.owed:
            if obligation.id not in owed:
                owed[obligation.id] = _Story(obligation)
                stories.append(owed[obligation.id])
            owed[obligation.id].note(scene.wait_of(obligation), record)
    subjects = _words([*projections.history.entries, *projections.history.pending]) | scene.subjects
    return tuple(story.explanation(subjects.get(story.obligation.id, ""), now) for story in stories)


def _words(history: Iterable[en.Entry]) -> dict[str, str]:
    words = {}
    for entry in history:
        if isinstance(entry, en.UserEntry | en.AssistantEntry):
            words[entry.id] = entry.text
        elif isinstance(entry, en.TranscriptEntry):
            words[entry.turn_id] = entry.text
    return words
