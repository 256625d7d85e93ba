"""What is still to be sent, in order, and what the provider has been asked.

An input is *waiting*, then *in flight*, and then gone: it joined, was rejected or was discarded. A drop puts what is
in flight back ahead of what waits, and forgets what was asked. So a new connection, or a process that resumes the
call, sends and asks again with no code of its own. Microphone audio is not here: see `audio/microphone.py`.
"""

from collections.abc import Callable, Iterable

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Commit, Content, Request
from turnlog.core.state.rounds import Rounds


class Outbox(Fold):
    def __init__(self, rounds: Rounds, owed: Callable[[], Iterable[str]]) -> None:
        """Both must have seen each record before this fold does."""
        self._rounds = rounds
        self._owed = owed
        self.waiting: dict[str, Content] = {}
        self.in_flight: dict[str, Content] = {}  # sent, and not known to have arrived
        self.resending: set[str] = set()  # waiting again after a drop, though they may have arrived
        self.held: set[str] = set()  # awaiting a guardrail
        self.asked: set[str] = set()  # causes that this connection is dealing with
        self.cut_off: dict[str, ev.Causes] = {}  # responses that a drop ended, and their causes, while any is owed

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        self.waiting[event.id] = event.content

    @on(ev.ToolFinished, ev.CallRepeated)
    def _result_queued(self, event: ev.ToolFinished | ev.CallRepeated) -> None:
        if (call := self._rounds.calls.get(event.call_id)) and call.output:
            self.waiting[call.id] = call.output
            self.asked.discard(call.id)

    @on(ev.InputSent)
    def _sent(self, event: ev.InputSent) -> None:
        content = self.waiting.pop(event.id, None)
        # A bare request has no content to deliver; it lives on as an obligation.
        if content and not isinstance(content, Request):
            self.in_flight[event.id] = content

    @on(ev.InputJoined, ev.InputRejected, ev.InputDiscarded)
    def _done(self, event: ev.InputJoined | ev.InputRejected | ev.InputDiscarded) -> None:
        self.waiting.pop(event.id, None)
        self.in_flight.pop(event.id, None)
        self.resending.discard(event.id)

    @on(ev.ReplyRequested)
    def _requested(self, event: ev.ReplyRequested) -> None:
        self.asked.update(event.causes)

    @on(ev.RequestLapsed)
    def _lapsed(self, event: ev.RequestLapsed) -> None:
        self.asked.difference_update(event.causes)

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        if event.expects_reply:
            self.asked.add(event.turn_id)

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self.asked.add(event.response_id)

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        self.asked &= (owed := {*self._owed()})
        self.cut_off = {id: causes for id, causes in self.cut_off.items() if not owed.isdisjoint(causes)}
        if event.status == "lost":
            self.cut_off[event.response_id] = (event.response_id, *event.answers)

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self.resending.update(self.in_flight)
        self.waiting, self.in_flight = self.in_flight | self.waiting, {}
        self.asked.clear()

    @on(ev.SpeechResent)
    def _speech_resent(self, event: ev.SpeechResent) -> None:
        self.waiting = {id: Commit() for id in event.commit_ids if id not in self.waiting} | self.waiting

    @on(ev.HeldForCheck)
    def _held(self, event: ev.HeldForCheck) -> None:
        self.held.add(event.subject_id)

    @on(ev.Released)
    def _released(self, event: ev.Released) -> None:
        self.held.discard(event.subject_id)

    @on(ev.Blocked)
    def _blocked(self, event: ev.Blocked) -> None:
        id = event.subject_id
        self.held.discard(id)
        if id in self.waiting and (call := self._rounds.calls.get(id)) and call.output:
            self.waiting[id] = call.output
        else:
            self.waiting.pop(id, None)
