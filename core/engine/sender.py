"""Sends what the outbox and the microphone hold, in order, and asks for the replies that are owed."""

from collections.abc import Callable

from turnlog.core.adapter import Profile
from turnlog.core.audio.microphone import PRE_ROLL_SECONDS, Microphone
from turnlog.core.engine.connection import OPEN, Connection
from turnlog.core.log import events as ev
from turnlog.core.log.values import Clear, Commit, Content, Message, Problem, Request, ToolOutput, Update
from turnlog.core.state.ledger import Ledger


class Sender:
    """It serves one connection, and keeps nothing."""

    def __init__(
        self, ledger: Ledger, microphone: Microphone, connection: Connection, take: Callable[[], None]
    ) -> None:
        """`take` puts the adapter's events in the log, where they may bear on the next send."""
        self._ledger, self._outbox, self._microphone, self._take = ledger, ledger.outbox, microphone, take
        self._connection, self._adapter, self._clock = connection, connection.adapter, ledger.log.clock

    def send_waiting(self) -> None:
        """Inputs go in order, so one that must wait holds up the rest. Tool results may overtake it."""
        queue, blocked = self._microphone.queue, False
        self._send_queued_audio()
        for id, content in self._outbox.waiting.copy().items():
            if id in self._outbox.held:
                blocked = True
            elif isinstance(content, ToolOutput):
                if self._adapter.takes(content):  # the provider may be waiting for it before it takes anything else
                    self._send(id, content)
            elif not blocked:
                marked = isinstance(content, Commit | Clear) and id in queue
                setup = self._ledger.connections.setup
                blocked = (marked and queue[0] != id) or not self._adapter.accepts(content, setup)
                if not blocked:
                    self._send(id, content, marked)
                elif isinstance(content, Update):
                    self._connection.rollover.at_next_pause(self._clock.now)
                    blocked = not self._ledger.lifecycle.turn_for_commit()  # that turn has to end on this connection
        self._send_queued_audio()

    def send_audio(self, audio: bytes) -> bool:
        """Send it if it can go now. False leaves it with the caller."""
        connection = self._connection
        if connection.congested or connection.phase is not OPEN:
            return False
        if not self._adapter.takes_audio(len(audio) / self._microphone.bytes_per_ms):
            return False
        if self._clock.now >= connection.rollover.earliest - PRE_ROLL_SECONDS and self._adapter.setup.turn_detection:
            self._microphone.remember(audio)
        if data := (connection.to_wire.convert(audio) if connection.to_wire else audio):
            self._adapter.send_audio(data)
        return True

    def ready_causes(self) -> ev.Causes:
        """What to ask a reply for now. A tool's result waits for the rest of its round."""
        outbox, rounds = self._outbox, self._ledger.rounds
        causes = [cause for cause in self._ledger.conversation.causes() if cause not in outbox.asked]
        if not causes:
            return ()
        unsent = [call for id in [*rounds.unfinished, *outbox.waiting] if (call := rounds.calls.get(id))]
        open_rounds = {call.response_id for call in unsent if not call.voided} | self._ledger.lifecycle.responses.keys()
        return tuple(
            cause
            for cause in causes
            if cause not in outbox.waiting
            and not (cause in rounds.calls and rounds.calls[cause].response_id in open_rounds)
        )

    def _send(self, id: str, content: Content, marked: bool = False) -> None:
        """`marked` says that it heads the microphone's queue too."""
        adapter, to_wire, setup = self._adapter, self._connection.to_wire, self._ledger.connections.setup
        if id not in self._outbox.waiting:
            return
        if not _supported(content, adapter.profile):  # it was queued for the model before a failover
            self._ledger.record(ev.InputRejected(id, Problem("unsupported", f"{setup.model} cannot take this")))
            if marked:
                self._microphone.pop()
            return
        if marked and to_wire and (tail := to_wire.flush()):
            adapter.send_audio(tail)
        if isinstance(content, Update):
            adapter.reconfigure(setup)
        self._ledger.record(ev.InputSent(id))
        if not isinstance(content, Request):
            adapter.send(id, content)
            self._take()
        if marked:
            self._microphone.pop()
            self._send_queued_audio()

    def _send_queued_audio(self) -> None:
        queue = self._microphone.queue
        while queue and isinstance(head := queue[0], bytes) and self.send_audio(head):
            self._microphone.pop()


def _supported(content: Content, profile: Profile) -> bool:
    if isinstance(content, Message):
        return profile.images or not content.images
    return {Commit: profile.push_to_talk, Clear: profile.clear}.get(type(content), True)
