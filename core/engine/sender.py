"""Sends what the outbox and the microphone hold, in order, and asks for the replies that are owed."""

from turnlog.core import wording
from turnlog.core.adapter import Profile
from turnlog.core.audio.microphone import Microphone
from turnlog.core.engine.connection import OPEN, Connection
from turnlog.core.engine.intake import Intake
from turnlog.core.engine.resending import Resending
from turnlog.core.engine.rollover import awaits_detection
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.values import RETOLD, Clear, Commit, Content, Message, Problem, Request, ToolOutput, Update
from turnlog.core.state.ledger import Ledger


class Sender:
    """It serves one connection, and keeps nothing."""

    def __init__(
        self,
        ledger: Ledger,
        microphone: Microphone,
        resending: Resending,
        connection: Connection,
        intake: Intake,
    ) -> None:
        self._ledger, self._outbox, self._microphone, self._intake = ledger, ledger.outbox, microphone, intake
        self._resending = resending
        self._connection, self._adapter, self._clock = connection, connection.adapter, ledger.log.clock

    def send_waiting(self) -> None:
        """Inputs go in order, so one that must wait holds up the rest. Tool results and marks may overtake it.

        But a result does not overtake a handoff, or the agent that is leaving would answer it.
        """
        queue, adapter, rollover = self._microphone.queue, self._adapter, self._connection.rollover
        directions = self._ledger.conversation.directions
        blocked = behind_direction = handing_off = False
        behind_resent, keeps_order = self._resending.has_words, False
        self._send_queued_audio()
        for id, content in sorted(self._outbox.waiting.items(), key=lambda waiting: not is_retold(waiting[1])):
            if id in self._outbox.held:
                blocked = True
            elif isinstance(content, ToolOutput) and handing_off and self._can_be_handed_on(id):
                rollover.hurry(self._clock.now)
            elif isinstance(content, Request) and handing_off and content.during and not content.given:
                rollover.hurry(self._clock.now)  # its tool may be waiting for it
            elif queue and queue[0] == id and self._goes_with_audio(content) and adapter.takes(content):
                self._send(id, content, marked=True)
            elif keeps_order and id in self._outbox.resending:
                continue
            elif isinstance(content, ToolOutput) or is_retold(content):
                if adapter.takes(_worded(content)):  # the provider may be waiting for it before it takes anything else
                    self._send(id, content)
                else:
                    behind_resent |= id in self._outbox.resending
            elif blocked or (isinstance(content, Request) and content.given and id in directions):
                continue  # given audio is played, not sent
            elif isinstance(content, Message) and behind_resent and not self._commit_is_due():
                blocked, keeps_order = True, id in self._outbox.resending and self._resending.has_words
            elif (earlier := self._direction_ahead_of(id, content)) or (behind_direction and not self._holds_audio(id)):
                behind_direction |= not isinstance(content, Request)  # an update may pass a direction
                handing_off |= isinstance(content, Update) and earlier is not None and self._needs_no_result(earlier)
            elif isinstance(content, Update) and not adapter.serves(self._ledger.connections.setup):
                rollover.for_handoff(self._clock.now)
                blocked = handing_off = not self._awaits_commit()
            else:
                marked = isinstance(content, Commit | Clear) and id in queue
                if not (blocked := (marked and queue[0] != id) or not adapter.takes(_worded(content))):
                    self._send(id, content, marked)
        self._send_queued_audio()

    def _goes_with_audio(self, mark: Content) -> bool:
        """The caller's voice waits behind it. A clear joins nothing, and detected speech overtakes messages anyway."""
        detects = self._adapter.setup.turn_detection and self._ledger.connections.setup.turn_detection
        return isinstance(mark, Clear) or (isinstance(mark, Commit) and bool(detects))

    def _holds_audio(self, id: str) -> bool:
        """An update that turns voice detection on or off."""
        is_update = isinstance(self._outbox.waiting.get(id), Update)
        return is_update and (id in self._microphone.queue or awaits_detection(self._ledger, self._adapter))

    def _can_be_handed_on(self, call_id: str) -> bool:
        """The provider has a hosted call's result already, and the next connection is not told of a broken call."""
        call = self._ledger.rounds.calls.get(call_id)
        return call is None or (call.runnable and not call.hosted)

    def _commit_is_due(self) -> bool:
        """Then a message that is ahead of it cannot wait for anything that waits for the turn's end."""
        has_turn = self._ledger.lifecycle.turn_for_commit() or self._resending.awaited
        is_pushed = self._adapter.setup.turn_detection is None
        marks = [content for content in self._outbox.waiting.values() if isinstance(content, Commit | Clear)]
        is_cleared = self._resending.awaited and (marks[:1] == [Clear()] or self._resending.deadline <= self._clock.now)
        return bool(has_turn) and is_pushed and Commit() in marks and not is_cleared

    def _awaits_commit(self) -> bool:
        """With push-to-talk, a turn has to end on the connection that it began on."""
        has_turn = self._ledger.lifecycle.turn_for_commit() or self._adapter.holds_input()
        return bool(has_turn and self._adapter.setup.turn_detection is None and self._microphone.has_marks)

    def _direction_ahead_of(self, id: str, content: Content) -> str | None:
        """What comes after one waits for it, unless the direction is itself waiting for a commit or a result."""
        conversation, outbox = self._ledger.conversation, self._outbox
        if id in outbox.resending:
            return None  # it keeps the place that it had
        frees_result = isinstance(content, Update) and self._adapter.waits_for_result()
        for earlier, request in conversation.directions.items():
            if _number(earlier) >= _number(id):
                break
            if isinstance(content, Update) and (request.given or earlier not in conversation.causes()):
                holds = False  # the model has no part in what is left of it
            elif earlier not in conversation.causes():
                holds = request.must_be_heard and bool(conversation.unheard)
            elif self._is_being_answered(earlier) if request.given else earlier in outbox.asked:
                was_cut_unseen = self._commit_is_due() and not self._is_being_answered(earlier)  # by the open turn
                holds = request.given or not (frees_result or was_cut_unseen)
            else:
                has_mark = self._microphone.has_marks and not self._goes_with_audio(Commit())
                ends_turn = has_mark or awaits_detection(self._ledger, self._adapter)
                holds = not ((ends_turn and not self._adapter.takes_direction()) or frees_result)
            if holds:
                return earlier
        return None

    def _needs_no_result(self, direction: str) -> bool:
        """One that has yet to be asked for comes after the replies to messages, which may be waiting for a result."""
        conversation, outbox = self._ledger.conversation, self._outbox
        others = conversation.causes().keys() - {*outbox.asked, *outbox.waiting, *conversation.directions}
        return direction in outbox.asked or others <= self._ledger.rounds.calls.keys()

    def _is_being_answered(self, cause: str) -> bool:
        return any(cause in response.answers for response in self._ledger.lifecycle.responses.values())

    def send_audio(self, audio: bytes) -> bool:
        """Send it if it can go now. False leaves it with the caller."""
        connection = self._connection
        if connection.congested or connection.phase is not OPEN:
            self._adapter.note_audio_waits()
            return False
        if awaits_detection(self._ledger, self._adapter):
            return False
        if not self._adapter.takes_audio(len(audio) / self._microphone.bytes_per_ms):
            return False
        self._resending.keep(audio, connection.liveness.alive_at)
        if data := (connection.to_wire.convert(audio) if connection.to_wire else audio):
            self._adapter.send_audio(data)
        return True

    def ask(self, most_responses: float) -> None:
        """A direction goes by itself: after the reply to a message that has gone, and ahead of that to a result."""
        ledger, adapter, directions = self._ledger, self._adapter, self._ledger.conversation.directions
        if not (directions or adapter.takes_request()) or not (causes := self._ready_causes()):
            return
        calls, owed = ledger.rounds.calls, ledger.conversation.causes()
        causes = tuple(cause for cause in causes if not (cause in directions and directions[cause].given))
        in_hand = self._outbox.asked & (owed.keys() - ledger.lifecycle.turns.keys())
        only_results = causes and all(cause in calls for cause in causes) and not in_hand
        if only_results and Update() in self._outbox.waiting.values():
            self._connection.rollover.hurry(self._clock.now)
            return  # the next agent is to answer them
        if self._waits_for_release(causes):
            return
        if ledger.rounds.unfinished and not adapter.takes_request():
            causes = tuple(cause for cause in causes if cause in directions)  # the rest may be waiting for a tool
        first = next((cause for cause in causes if cause not in calls), "")
        is_next = all(cause in directions or cause in calls for cause in causes)
        has_results = any(cause in calls for cause in causes)
        if direction := first and is_next and adapter.takes_direction(has_results) and directions[first]:
            causes = (first,)
        else:
            causes = tuple(cause for cause in causes if cause not in directions) * adapter.takes_request()
        if causes and self._microphone.end_batch():  # the caller may be speaking, which only their audio can show
            self._send_queued_audio()
            self.ask(most_responses)
            return
        if causes and ledger.lifecycle.generations >= most_responses:
            raise LimitError(f"The session reached its limit of {most_responses} responses.")
        if causes:
            ledger.record(ev.ReplyRequested(causes))
            adapter.direct(first, direction) if direction else adapter.request(causes)

    def _waits_for_release(self, causes: ev.Causes) -> bool:
        """A reply would talk over the caller. What the app itself asks for during the press is its own choice."""
        button, conversation = self._microphone.button, self._ledger.conversation
        if (left := button.held_until - self._clock.now) < 1e-6:
            return False
        fillers = (id for id, request in conversation.directions.items() if request.during)
        chosen = {*causes} - {*fillers, *self._ledger.rounds.calls}
        if waits := all(conversation.causes()[cause] < button.pressed_at for cause in chosen):
            self._adapter.after("button", left, lambda: None)
        return waits

    def _ready_causes(self) -> ev.Causes:
        """A tool's result waits for the rest of its round."""
        outbox, rounds = self._outbox, self._ledger.rounds
        causes = [cause for cause in self._ledger.conversation.causes() if cause not in outbox.asked]
        if not (causes := [cause for cause in causes if cause not in self._resending.awaited]):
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
        elif isinstance(content, Commit):
            self._resending.keep_commit(id)
        elif isinstance(content, Clear):
            self._resending.clear()
        self._ledger.record(ev.InputSent(id))
        if not isinstance(content, Request):
            adapter.send(id, _worded(content))
            self._intake.take(self._connection)  # its events may bear on the next send
        if marked:
            self._microphone.pop()
            self._send_queued_audio()

    def _send_queued_audio(self) -> None:
        """A mark goes with its input, which a crash can settle."""
        queue, waiting = self._microphone.queue, self._outbox.waiting
        while queue and (self.send_audio(head) if isinstance(head := queue[0], bytes) else head not in waiting):
            self._microphone.pop()


def _number(input_id: str) -> int:
    return int(input_id.split("_")[1])


def is_retold(content: Content) -> bool:
    return isinstance(content, Message) and content.role in RETOLD


def _worded(content: Content) -> Content:
    match content:
        case Message("keys", keys):
            return wording.keys_pressed(keys)
        case Message(role, text) if role in RETOLD:
            return Message(RETOLD[role], text)
    return content


def _supported(content: Content, profile: Profile) -> bool:
    if isinstance(content, Message):
        return profile.images or not content.images
    return {Commit: profile.push_to_talk, Clear: profile.clear}.get(type(content), True)
