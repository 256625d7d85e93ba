"""Decides what is sent and when. It does no I/O: the shell feeds it, calls `advance`, and drains it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from turnlog.core import events as ev
from turnlog.core import jsontext, limits
from turnlog.core.adapter import Adapter, AudioReceived, BargedIn, Ending, Expiring, Failed, Profile, RemotePlayback
from turnlog.core.errors import LimitError
from turnlog.core.ledger import Ledger
from turnlog.core.microphone import PRE_ROLL_SECONDS, Microphone
from turnlog.core.rollover import Rollover
from turnlog.core.speaker import Converter, Speaker
from turnlog.core.values import Clear, Commit, Content, Message, Problem, Request, Seed, Setup, ToolOutput, Update
from turnlog.core.watchdog import NO_PROGRESS, Watchdog

SAME_BREATH_SECONDS = 0.05  # between a commit and the request that goes with it


@dataclass(slots=True)
class _LastCommit:
    id: str
    at: float
    request: str | None = None
    error: Problem | None = None


class Engine:
    def __init__(
        self,
        ledger: Ledger,
        setup: Setup,
        *,
        reply_timeout: float = math.inf,
        mic_batch_ms: int = 0,
        hold_audio: bool = False,
        rolls_over: bool = True,
    ) -> None:
        self.ledger = ledger
        self.setup = setup
        self.clock = ledger.log.clock
        self.microphone = Microphone(setup.input_format, mic_batch_ms)
        self.speaker = Speaker(ledger, setup.output_format, hold_audio=hold_audio)
        self.adapter: Adapter[Any] | None = None
        self.ending: Ending | None = None  # set when the connection should be closed
        self.closing = False  # goodbye has been said, so nothing more is sent
        self.congested = False  # the socket's buffer is full
        self.may_request: Callable[[], None] = lambda: None  # raises if the app's limits allow no further response
        self._outbox = ledger.outbox
        self._to_wire: Converter | None = None
        self._commit: _LastCommit | None = None
        self._rolls_over = rolls_over
        self._rollover = Rollover()
        self._watchdog = Watchdog(ledger, reply_timeout)
        for id, content in ledger.outbox.waiting.items():  # from before a crash, so ahead of any audio to come
            if isinstance(content, Commit | Clear):
                self.microphone.mark(id)

    @property
    def deadline(self) -> float:
        """When `advance` must be called, at the latest."""
        protocol = self.adapter.deadline if self.adapter else math.inf
        return min(protocol, self._watchdog.deadline, self.microphone.deadline, self._rollover.deadline(self.clock.now))

    # The connection

    def connect(self, adapter: Adapter[Any], to_wire: Converter | None, from_wire: Converter | None) -> None:
        self.adapter, self._to_wire, self.speaker.converter, self.congested = adapter, to_wire, from_wire, False
        adapter.reconfigure(self.setup)
        for id, content in self._outbox.waiting.copy().items():
            if isinstance(content, Update):
                self.ledger.record(ev.InputJoined(id))  # the handshake carries the new setup
        self.ledger.forget_unseeded_calls()
        adapter.open(self._seed(adapter))
        self._take(adapter)

    def receive(self, frame: bytes) -> None:
        if adapter := self.adapter:
            try:
                adapter.receive(frame)
            except jsontext.Malformed as error:
                adapter.note_gap()
                self.ledger.record(ev.FrameSkipped(Problem("malformed_frame", f"{error} in {frame[:120]!r}")))
            self._take(adapter)

    def disconnect(self, ending: Ending) -> None:
        self._release_adapter()
        for id in [id for id in self.ledger.lifecycle.responses if id in self.speaker.playback.muted]:
            self._settle_as_interrupted(id)  # its end will never come, and it must not be asked for again
        self.ledger.drop(ev.ConnectionDropped(ending.reason, ending.error, ending.close_code))
        self.speaker.playback.remote.clear()
        if ending.reason == "rollover":
            self.microphone.repeat_recent()

    def end(self, ended: ev.SessionEnded) -> None:
        self._release_adapter()
        self.microphone.drop_all()
        self._log_lost_audio("the session ended")
        self.ledger.end(ended)

    # The app

    def finish_call(self, call_id: str, status: str, output: Any) -> None:
        self._watchdog.progress_at = self.clock.now
        self.ledger.finish_call(call_id, status, output)

    def queue(self, content: Content, respond: bool) -> str:
        if len(self._outbox.waiting) + len(self._outbox.in_flight) >= limits.QUEUED_SENDS:
            raise LimitError(f"{limits.QUEUED_SENDS} sends are waiting for the provider; this one was not queued.")
        id = self.ledger.queue(content, respond)
        if isinstance(content, Commit | Clear):
            self.microphone.mark(id)
        commit, self._commit = self._commit, _LastCommit(id, self.clock.now) if isinstance(content, Commit) else None
        if commit and isinstance(content, Request) and self.clock.now - commit.at < SAME_BREATH_SECONDS:
            self._commit, commit.request = commit, id
            self._refuse_request_of(commit)
        return id

    def _refuse_request_of(self, commit: _LastCommit) -> None:
        """A request made right after a commit is for that speech. If voice detection took it, it has its reply."""
        if commit.request and commit.error and commit.request not in self._outbox.asked:
            self.ledger.record(ev.InputRejected(commit.request, commit.error))

    def send_audio(self, data: bytes) -> bool:
        """True if `advance` is needed; otherwise any frame for it is ready."""
        adapter, microphone = self.adapter, self.microphone
        if microphone.batch_bytes:
            was_watched = microphone.deadline < math.inf
            if not (data := microphone.gather(data, self.clock.now)):
                return not was_watched
        if adapter and not microphone.queue and len(data) <= microphone.piece_bytes and self._sends(adapter, data):
            return bool(adapter.events)
        microphone.add(data)
        if not (adapter and self._usable(adapter)):
            microphone.drop_oldest()
        return True

    @property
    def sender_must_wait(self) -> bool:
        """During an outage nobody waits: the oldest audio goes instead."""
        return bool(self.adapter and self._usable(self.adapter) and self.microphone.size > self.microphone.capacity)

    def send_video(self, data: bytes, media_type: str) -> None:
        if self.adapter and self._usable(self.adapter) and not self.congested:
            self.adapter.send_video(data, media_type)

    def interrupt(self, played_ms: int | None = None) -> None:
        """Stop what is being said. Where the provider cannot be stopped, the rest goes unheard."""
        responses = self.ledger.lifecycle.responses
        for id in [id for id, response in responses.items() if not response.backend]:
            if self.adapter and self.adapter.profile.cancel:
                self.adapter.cancel(id)
            else:
                self._settle_as_interrupted(id)
        self._cut_playback(played_ms)

    def _settle_as_interrupted(self, response_id: str) -> None:
        causes = (response_id, *self.ledger.lifecycle.responses[response_id].answers)
        if owed := tuple(cause for cause in causes if cause in self.ledger.conversation.causes()):
            self.ledger.record(ev.ReplyGivenUp(owed, "interrupted"))

    def advance(self) -> None:
        """Act on the time, and send all that can go."""
        now, adapter = self.clock.now, self.adapter
        if now >= self.microphone.deadline:
            self.microphone.check_batch(now)
        if adapter and now >= adapter.deadline:
            adapter.tick()
            self._take(adapter)
        if (stall := self._watchdog.check(now)) and adapter:
            adapter.abandon(stall)
            self._take(adapter)
        if adapter and self._usable(adapter):
            if self._outbox.waiting or self.microphone.queue:
                self._send_waiting(adapter)
            if adapter.takes_request() and (causes := self._ready_causes()):
                self.may_request()
                self.ledger.record(ev.ReplyRequested(causes))
                adapter.request(causes)
            adapter.flush()
            self._take(adapter)
            if self._rollover.is_due(now, self.ledger, adapter):
                self.ending = Ending("rollover", None)

    # Sending

    def _usable(self, adapter: Adapter[Any]) -> bool:
        return adapter.ready and not self.ending and not self.closing

    def _seed(self, adapter: Adapter[Any]) -> Seed:
        seed, wordless = self.ledger.conversation.seed()
        if adapter.link.resumption is not None:
            return seed
        if wordless:
            self.ledger.record(ev.SeedTrimmed(tuple(wordless), "speech without a transcript"))
        for index, (id, said) in enumerate(seed):
            if isinstance(said, Message) and said.images:
                kept = tuple(i for i in said.images if adapter.profile.images and i.digest in self.ledger.images.kept)
                if kept != said.images:
                    seed[index] = (id, Message(said.role, said.text, kept))
                    self.ledger.record(ev.SeedTrimmed((id,), "an image that is no longer kept, or not supported"))
        return [(id, said) for id, said in seed if not isinstance(said, Message) or said.text or said.images]

    def _send_waiting(self, adapter: Adapter[Any]) -> None:
        """Inputs go in order, so one that must wait holds up the rest. Tool results may overtake it."""
        microphone, blocked = self.microphone, False
        self._log_lost_audio("the connection was down")
        self._send_queued_audio(adapter)
        for id, content in self._outbox.waiting.copy().items():
            if id in self._outbox.held:
                blocked = True
            elif isinstance(content, ToolOutput):
                self._send(adapter, id, content)  # the provider may be waiting for it before it takes anything else
            elif not blocked:
                marked = isinstance(content, Commit | Clear) and id in microphone.queue
                blocked = (marked and microphone.queue[0] != id) or not adapter.accepts(content, self.setup)
                if not blocked:
                    self._send(adapter, id, content, marked)
                elif isinstance(content, Update):
                    self._rollover.at_next_pause(self.clock.now)
                    blocked = not self.ledger.lifecycle.turn_for_commit()  # that turn has to end on this connection
        self._send_queued_audio(adapter)

    def _send(self, adapter: Adapter[Any], id: str, content: Content, marked: bool = False) -> None:
        if id not in self._outbox.waiting:
            return
        if not _supported(content, adapter.profile):  # it was queued for the model before a failover
            self.ledger.record(ev.InputRejected(id, Problem("unsupported", f"{self.setup.model} cannot take this")))
            if marked:
                self.microphone.pop()
            return
        if marked and self._to_wire and (tail := self._to_wire.flush()):
            adapter.send_audio(tail)
        if isinstance(content, Update):
            adapter.reconfigure(self.setup)
        self.ledger.record(ev.InputSent(id))
        if not isinstance(content, Request):
            adapter.send(id, content)
            self._take(adapter)
        if marked:
            self.microphone.pop()
            self._send_queued_audio(adapter)

    def _send_queued_audio(self, adapter: Adapter[Any]) -> None:
        queue = self.microphone.queue
        while queue and isinstance(head := queue[0], bytes) and self._sends(adapter, head):
            self.microphone.pop()

    def _sends(self, adapter: Adapter[Any], audio: bytes) -> bool:
        """Send the audio if it can go now. False leaves it with the caller."""
        if self.congested or self.ending or self.closing or not adapter.ready:
            return False
        if not adapter.takes_audio(len(audio) / self.microphone.bytes_per_ms):
            return False
        if self.clock.now >= self._rollover.earliest - PRE_ROLL_SECONDS and self.setup.turn_detection:
            self.microphone.remember(audio)
        if data := (self._to_wire.convert(audio) if self._to_wire else audio):
            adapter.send_audio(data)
        return True

    def _ready_causes(self) -> ev.Causes:
        """What to ask a reply for now. A tool's result waits for the rest of its round."""
        outbox, rounds = self._outbox, self.ledger.rounds
        causes = [cause for cause in self.ledger.conversation.causes() if cause not in outbox.asked]
        if not causes:
            return ()
        unsent = [call for id in [*rounds.unfinished, *outbox.waiting] if (call := rounds.calls.get(id))]
        open_rounds = {call.response_id for call in unsent if not call.voided} | self.ledger.lifecycle.responses.keys()
        return tuple(
            cause
            for cause in causes
            if cause not in outbox.waiting
            and not (cause in rounds.calls and rounds.calls[cause].response_id in open_rounds)
        )

    def _log_lost_audio(self, reason: str) -> None:
        if lost := self.microphone.lost_bytes:
            self.microphone.lost_bytes = 0
            self.ledger.record(ev.AudioDiscarded(round(lost / self.microphone.bytes_per_ms), reason))

    # Receiving

    def _take(self, adapter: Adapter[Any]) -> None:
        while adapter.events:
            taken, adapter.events = adapter.events, []
            for item in taken:
                if isinstance(item, AudioReceived):
                    self._watchdog.progress_at = self.clock.now
                    self.speaker.add(item.response_id, item.data)
                elif isinstance(item, ev.Event):
                    self._record(item)
                else:
                    self._obey(item)

    def _record(self, event: ev.Event) -> None:
        if not isinstance(event, NO_PROGRESS):
            self._watchdog.progress_at = self.clock.now
        if isinstance(event, ev.ResponseEnded):
            self.speaker.end(event.response_id)
        elif isinstance(event, ev.SpeechStopped):
            self.microphone.forget()
        self.ledger.record(event)
        if isinstance(event, ev.InputRejected) and self._commit and self._commit.id == event.id:
            self._commit.error = event.error
            self._refuse_request_of(self._commit)

    def _obey(self, signal: BargedIn | RemotePlayback | Expiring | Failed) -> None:
        match signal:
            case BargedIn():
                self._cut_playback(None)
            case RemotePlayback():
                self.speaker.play_remotely(signal.response_id, signal.playing)
            case Expiring() if self._rolls_over:
                self._rollover.plan(signal, self.clock.now)
            case Failed(ending=ending):
                self.ending = self.ending or ending

    def _cut_playback(self, played_ms: int | None) -> None:
        if self.setup.output != "audio":
            self.speaker.playback.muted = set(self.ledger.lifecycle.responses)
            return
        for cut in self.speaker.cut(played_ms):
            if self.adapter:
                self.adapter.truncate(cut.response_id, cut.heard_ms)

    def _release_adapter(self) -> None:
        if adapter := self.adapter:
            adapter.close()
            self._take(adapter)
        self.adapter, self.ending, self.closing = None, None, False
        self._rollover = Rollover()


def _supported(content: Content, profile: Profile) -> bool:
    if isinstance(content, Message):
        return profile.images or not content.images
    return {Commit: profile.push_to_talk, Clear: profile.clear}.get(type(content), True)
