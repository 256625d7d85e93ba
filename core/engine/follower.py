"""Builds a log from a capture of another client's call. It watches, and decides nothing."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import msgspec

from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, AudioReceived, Ending, Failed, Followed, Link
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine.repeats import Repeats
from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Json, Message, Problem, Request, Said, Setup, ToolOutput
from turnlog.core.state.ledger import Ledger

_OBJECT = msgspec.json.Decoder(Json)


class Follower:
    """Stands where the engine would: the adapter reads both sides' frames, and what it makes of them is logged.

    Another client does things that ours never does. It may run a tool as soon as the arguments are complete, before
    the call is (recording: openai/tool-round); its frames then wait, in order, until the call is logged. And after a
    drop it retells the conversation in its own words, which must not enter history twice.
    """

    def __init__(self, ledger: Ledger, setup: Setup, new_adapter: Callable[[Setup, Link], Adapter[Any]]) -> None:
        self._ledger = ledger
        self._setup = setup
        self._new_adapter = new_adapter
        self._link = Link.to(ledger)
        self._adapter = new_adapter(setup, self._link)
        self._speaker = Speaker(ledger, setup.output_format, hold_audio=False)
        self._repeats = Repeats(ledger, [], [])
        self._overtaken: set[str] = set()  # inputs that were unacknowledged when a later item was
        self._unconfirmed: list[str] = []  # texts that our timers gave up on; the client's need not have
        self._configured = False
        self._early: list[bytes] = []  # a result for a call that is not yet whole, and what was sent after it
        self._early_call = ""
        self._ending: Ending | None = None  # of the latest connection

    def use_model(self, model: str) -> None:
        """Between connections: the call failed over."""
        if model != self._setup.model:
            self._adapter = self._new_adapter(Setup(model=model), self._link)
            self._take()

    def advance(self, now: float) -> None:
        clock = self._ledger.log.clock
        while self._adapter.deadline <= now:
            clock.now = max(clock.now, self._adapter.deadline)
            self._adapter.tick()
            self._take()
        clock.now = max(clock.now, now)

    def received(self, frame: bytes) -> None:
        try:
            self._adapter.receive(frame)
        except jsontext.Malformed as error:
            self._adapter.note_gap()
            self._ledger.record(ev.FrameSkipped(Problem("malformed_frame", str(error))))
        self._take()
        if self._early and not self._is_coming(self._early_call):
            self._catch_up()

    def sent(self, frame: bytes, *, may_wait: bool = True) -> None:
        if self._early:
            self._early.append(frame)
            return
        try:
            commands = [*map(self._repeats.with_notes_read, self._adapter.follow(jsontext.decode(_OBJECT, frame)))]
        except jsontext.Malformed as error:
            commands = []
            self._ledger.record(ev.FrameSkipped(Problem("malformed_frame", str(error))))
        self._take()
        match commands:
            case [Followed(ToolOutput(call_id=call_id))] if may_wait and self._is_coming(call_id):
                self._early, self._early_call = [frame], call_id
                return
        for command, is_history in zip(commands, self._repeats.sift(commands), strict=True):
            if id := self._repeats.sent_again(command):
                self._send_again(id, command)
            elif is_history and isinstance(command.content, Said):
                self._retell(command.content, command.respond)
            else:
                self._follow(command)
            self._take()
        self._adapter.flush()
        self._take()

    def _send_again(self, id: str, command: Followed) -> None:
        self._give_up_waiting(ahead_of=id)
        if command.seed:
            self._ledger.record(ev.InputJoined(id))
        else:
            self._ledger.record(ev.InputSent(id))
            self._adapter.send(id, command.content)
        if command.respond:
            self._request(list(self._ledger.conversation.causes()))

    def _give_up_waiting(self, ahead_of: str = "") -> None:
        """These were unacknowledged at a drop, and the client has gone on without sending them again as they were."""
        for id in list(takewhile(ahead_of.__ne__, self._ledger.outbox.waiting)):
            self._ledger.record(ev.InputJoined(id, confirmed=False))

    def _is_coming(self, call_id: str) -> bool:
        return call_id not in self._ledger.rounds.calls and bool(self._ledger.lifecycle.responses)

    def _catch_up(self, *, may_wait: bool = True) -> None:
        frames, self._early = self._early, []
        for frame in frames:
            self.sent(frame, may_wait=may_wait)

    def closed(self, code: int, reason: str) -> None:
        ending = self._adapter.diagnose(code, reason)
        self._close()
        self._ending = ending
        ledger = self._ledger
        spoken = [said for id, said in ledger.conversation.seed()[0] if id.startswith("turn_")]
        cut_speech = [ledger.conversation.transcript(id).strip() for id in ledger.lifecycle.turns]
        cut_speech += [said.text for said in spoken[-1:] if isinstance(said, Message)]
        ledger.drop(ev.ConnectionDropped(ending.reason, ending.error, code))
        ledger.forget_unseeded_calls()
        self._repeats = Repeats(ledger, self._repeats.expected + self._unconfirmed, cut_speech)
        self._unconfirmed = []
        self._link.serial = self._ledger.log.length
        self._adapter = self._new_adapter(self._setup, self._link)

    def end(self, *, saw_results: bool) -> None:
        """Without `saw_results` the capture could not show whether a tool ran."""
        self._close()
        for call_id in [] if saw_results else list(self._ledger.rounds.unfinished):
            self._ledger.finish_call(call_id, "unknown", {"error": "The capture does not have the result."})
        match self._ending:
            case Ending(next="give_up", error=error) | Ending(reason="provider_error", error=error):
                self._ledger.end(ev.SessionEnded("error", error))
            case _:
                self._ledger.end(ev.SessionEnded("closed"))

    def _close(self) -> None:
        self._catch_up(may_wait=False)
        self._adapter.close()
        self._take()
        if not self._configured:  # a connection that was refused has said nothing
            self._configure()
        # A commit of silence may get no answer at all, and a capture with no timings never shows it to be overdue.
        for id, content in self._ledger.outbox.in_flight.copy().items():
            if isinstance(content, Commit) and id in self._overtaken and not self._ledger.lifecycle.turn_for_commit():
                error = Problem("commit_unanswered", "the provider passed over it")
                self._ledger.record(ev.InputRejected(id, error, inferred=True))
        self._overtaken.clear()

    def _retell(self, said: Said, respond: bool) -> None:
        self._adapter.send_seed("seed", said)
        if respond:
            self._request(list(self._ledger.conversation.causes()))

    def _follow(self, command: Followed) -> None:
        ledger, content = self._ledger, command.content
        is_callers = getattr(content, "role", "") == "user"
        if command.respond or is_callers:
            self._give_up_waiting()
        if is_callers:
            self._repeats.note_new_message()
        if isinstance(content, ToolOutput) and (call := ledger.rounds.calls.get(content.call_id)):
            if call.output:
                return
            ledger.finish_call(id := call.id, content.status, content.output)
            if call.voided:
                return
        elif command.seed and isinstance(content, Said):
            ledger.add_history(content)
            return
        elif isinstance(content, Request) and self._unasked_results():
            id = ""
        else:
            id = ledger.queue(content, command.respond)
        if id:
            ledger.record(ev.InputSent(id))
        if not isinstance(content, Request):
            self._adapter.send(id, content)
            self._take()
        if command.respond:
            self._request([*self._unasked_results(), id])

    def _request(self, wanted: list[str]) -> None:
        self._repeats.is_seeding = False
        if causes := tuple(cause for cause in wanted if cause and cause not in self._ledger.outbox.asked):
            self._ledger.record(ev.ReplyRequested(causes))
            self._adapter.request(causes)

    def _unasked_results(self) -> list[str]:
        ledger = self._ledger
        unasked = [cause for cause in ledger.conversation.causes() if cause not in ledger.outbox.asked]
        return [cause for cause in unasked if cause in ledger.rounds.calls and ledger.rounds.calls[cause].output]

    def _configure(self) -> None:
        self._setup, self._configured = self._adapter.setup, True
        self._speaker = Speaker(self._ledger, self._setup.output_format, hold_audio=False)
        self._ledger.record(ev.SessionConfigured(self._setup))

    def _take(self) -> None:
        adapter = self._adapter
        adapter.frames.clear()
        taken, adapter.events = adapter.events, []
        if adapter.setup != self._setup or (taken and not self._configured):
            self._configure()
        for item in taken:
            if isinstance(item, AudioReceived):
                self._speaker.add(item.response_id, item.data)
                self._speaker.chunks.clear()
            elif isinstance(item, Failed):
                self._ending = item.ending
            elif isinstance(item, ev.Event):
                in_flight = self._ledger.outbox.in_flight
                if isinstance(item, ev.InputJoined) and isinstance(said := in_flight.get(item.id), Said):
                    self._overtaken.update(takewhile(item.id.__ne__, in_flight))
                    if isinstance(said, Message):
                        self._unconfirmed = [] if item.confirmed else [*self._unconfirmed, said.text]
                if isinstance(item, ev.InputRejected):
                    self._repeats.note_refusal(in_flight.get(item.id))
                if isinstance(item, ev.ResponseStarted) or (isinstance(item, ev.SpeechStarted) and item.expects_reply):
                    self._give_up_waiting()
                self._ledger.record(item)
                if isinstance(item, ev.ToolFinished) and item.call_id in self._ledger.outbox.waiting:
                    self._ledger.record(ev.InputJoined(item.call_id))  # the provider ran it
                if isinstance(item, ev.ResponseStarted | ev.ConnectionOpened):
                    self._ending = None
                if isinstance(item, ev.ResponseStarted) or (isinstance(item, ev.ConnectionOpened) and item.resumed):
                    self._repeats.is_seeding = False
