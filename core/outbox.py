"""What is still to be sent, in order, and what the provider has been asked.

All of this is a fold of the log, so a process that resumes a call gets the outbox back. Microphone audio, which
goes round the log, is the exception: see `microphone.py`.
"""

from turnlog.core import events as ev
from turnlog.core.log import Fold, on
from turnlog.core.rounds import Rounds
from turnlog.core.values import Content, Request


class Outbox(Fold):
    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self.waiting: dict[str, Content] = {}
        self.in_flight: dict[str, Content] = {}  # sent, and not known to have arrived
        self.held: set[str] = set()  # awaiting a guardrail
        self.asked: set[str] = set()  # causes that this connection is dealing with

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

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self.waiting, self.in_flight = self.in_flight | self.waiting, {}
        self.asked.clear()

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
