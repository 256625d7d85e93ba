"""What a reply that is owed is waiting for. `--explain` and silences both tell it in these stages."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, on
from turnlog.core.log.values import Problem
from turnlog.core.state.outbox import Outbox
from turnlog.core.state.rounds import Rounds
from turnlog.projections import spans as sp
from turnlog.projections.state import Projections
from turnlog.projections.timeline import Timeline

Wait = tuple[str, str]  # a stage's kind and description

# What waits on several things is in the stage of the first of these kinds.
KINDS = (
    "approval", "tool", "guardrail", "first_output", "generation", "connection", "speech", "outbox", "provider",
    "playback",
)  # fmt: skip
_CRASHED: Wait = ("connection", "a process to resume the call, after a crash")
_SUSPENDED: Wait = ("connection", "a process to resume the call, which was suspended")
_FROZEN: Wait = ("connection", "a link that had frozen")
_NEED_THE_LINK = ("first_output", "generation", "outbox", "provider")


class Stage(Struct, frozen=True):
    kind: str  # one of KINDS
    waited_on: str
    seq: int  # the record that began it
    start: float
    seconds: float


class _SignsOfLife(Fold):
    """When the provider was last heard from. Given audio is ours, and so are the whole texts of a redacted log."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self.latest = timeline, 0.0

    @on(ev.ConnectionOpened, ev.SpeechStarted, ev.TranscriptExtended, ev.TranscriptRevised, ev.ResponseStarted)
    def _heard(self, event: ev.Event) -> None:
        if not (isinstance(event, ev.ResponseStarted) and event.given):
            self.latest = self.at

    @on(ev.AudioBegan, ev.AudioResumed, ev.ArgumentsStreamed, ev.CallAssembled)
    def _output(self, event: Any) -> None:
        if (response := self._timeline.responses.get(event.response_id)) and not response.started.given:
            self.latest = self.at

    @on(ev.TextGenerated)
    def _text(self, event: ev.TextGenerated) -> None:
        if not (event.text and self._timeline.setup.redacts):
            self._output(event)


class Scene:
    """Where the call stands, as far as that decides what a cause is waiting for."""

    def __init__(self) -> None:
        self.projections = Projections()
        self.timeline = Timeline()
        self.rounds = Rounds()
        self.outbox = Outbox(self.rounds, self.projections.causes)
        self._life = _SignsOfLife(self.timeline)
        self._handlers: dict[type[ev.Event], list[tuple[Fold, Callable[[Any, Any], None]]]] = {}
        for fold in (*self.projections.folds, self.rounds, self.outbox, self._life):
            for kind, handler in fold._handlers.items():
                self._handlers.setdefault(kind, []).append((fold, handler))

    def add(self, record: Record) -> None:
        """As `apply`, but it visits only the folds that want the event."""
        event = record.event
        for fold, handler in self._handlers.get(type(event), ()):
            fold.at = record.at
            handler(fold, event)
        self.timeline.add(record)

    def reblame(self, drop: Record, changes: list[tuple[float, int, Wait]]) -> None:
        """Word of a crash or of a frozen link comes late, and overrules what was thought to be waited for."""
        match drop.event:
            case ev.ConnectionDropped(reason="crash") if changes and changes[0][0] <= self.timeline.stopped_at:
                changes.append((self.timeline.stopped_at, drop.seq, _CRASHED))
            case ev.ConnectionDropped(error=Problem(code="link_frozen")):
                since = self._life.latest
                # Words come as they are spoken, so a turn that has some was not simply going on.
                has_words = any(map(self.projections.transcript, self.timeline.speech))
                blamed = (*_NEED_THE_LINK, "speech") if has_words else _NEED_THE_LINK
                first = bisect.bisect(changes, since, key=lambda change: change[0])
                changes[first:] = [
                    (max(at, since), seq, _FROZEN if wait[0] in blamed else wait)
                    for at, seq, wait in changes[max(first - 1, 0) :]
                ]

    def wait_of(self, causes: Iterable[str]) -> Wait:
        match self.timeline.connection:
            case sp.Connection(cause=ev.ConnectionDropped(reason="suspended")):
                return _SUSPENDED
        waits = [self._wait_for(cause) for cause in causes]
        if len(waits) == 1:
            return waits[0]
        if not waits:
            if self.projections.unheard and not self.outbox.held:
                return "playback", "it to be heard"
            return "guardrail", "a guardrail's verdict on the reply"
        kind = min((kind for kind, _ in waits), key=KINDS.index)
        return kind, " and ".join(dict.fromkeys(what for its_kind, what in waits if its_kind == kind))

    def _wait_for(self, cause: str) -> Wait:
        if wait := self._wait_in_app(cause):
            return wait
        responses, connection = self.timeline.responses, self.timeline.connection
        for id, response in responses.items():
            if cause == id or cause in response.started.answers:
                name = f"the backend's response {id}" if response.started.backend else id
                if response.withheld and not self.timeline.is_giving:
                    return "guardrail", "a guardrail's verdict on the reply"
                if response.output_at is None:
                    return "first_output", f"the first output of {name}"
                return "generation", f"the end of {name}"
        if not (connection and connection.works):
            if connection and isinstance(drop := connection.cause, ev.ConnectionDropped):
                return "connection", f"a new connection ({drop.error or drop.reason})"
            return "connection", "the first connection"
        if cause in self.timeline.speaking:
            return "speech", "the user to stop speaking"
        if cause in self.outbox.waiting:
            return "outbox", "its turn to be sent"
        if cause in self.outbox.asked:
            if responses:  # one of them may yet turn out to be the answer
                return "provider", f"the provider, which is busy with {' and '.join(responses)}"
            return "provider", "the provider to start a response"
        if call := self.rounds.calls.get(cause):
            for other in self.rounds.unfinished.values():
                if other.response_id == call.response_id and not other.voided:
                    return self._wait_for(other.id)
        if responses:
            return "outbox", f"the end of {' and '.join(responses)}, before a reply could be requested"
        return "outbox", "the provider to be ready for a request"

    def _wait_in_app(self, cause: str) -> Wait | None:
        if call := self.rounds.unfinished.get(cause):
            if isinstance(call.approval, ev.ApprovalRequested):
                return "approval", f"approval of {call.name}"
            if not call.started and call.response_id in self.outbox.held:
                return "guardrail", f"a guardrail's verdict on {call.response_id}"
            return "tool", f"the tool {call.name}" + ("" if call.started or call.hosted else " to start")
        if cause in self.projections.directions and any(
            owed.id == cause and owed.needs_audio for owed in self.projections.obligations.owed
        ):
            return "outbox", "the app to give its audio again"
        return ("guardrail", f"a guardrail's verdict on {cause}") if cause in self.outbox.held else None


def staged(changes: Iterable[tuple[float, int, Wait]], start: float, end: float) -> tuple[Stage, ...]:
    """The stages that took any time between `start` and `end`. Each change has its time and its record's number."""
    begun: list[tuple[float, int, Wait]] = []
    for at, seq, wait in changes:
        if (at := max(at, start)) >= end:
            continue
        while begun and begun[-1][0] >= at:  # word of a crash comes late, and overrules what was thought
            begun.pop()
        if not begun or begun[-1][2] != wait:
            begun.append((at, seq, wait))
    ends = [*(at for at, _, _ in begun[1:]), end]
    return tuple(Stage(*wait, seq, at, round(to - at, 4)) for (at, seq, wait), to in zip(begun, ends, strict=False))
