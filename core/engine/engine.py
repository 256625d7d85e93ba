"""Decides what is sent and when. It does no I/O and reads no clock.

The shell sets the clock, gives it an input by calling a method, and calls `advance`. Then it takes the effects: the
log's fresh records, the frames, the audio, and the deadline. The engine keeps no state that a new connection or a new
process would need, but for audio: all that is in the ledger.
"""

import math
from collections.abc import Container
from typing import Any

from turnlog.core import jsontext, limits
from turnlog.core.adapter import Ending
from turnlog.core.audio.microphone import Microphone
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine.connection import HANDSHAKING, OPEN, Connection
from turnlog.core.engine.director import Director
from turnlog.core.engine.intake import Intake
from turnlog.core.engine.keypad import Keypad
from turnlog.core.engine.lookout import Lookout
from turnlog.core.engine.recovery import Recovery
from turnlog.core.engine.resending import Resending
from turnlog.core.engine.seed import seed_for
from turnlog.core.engine.sender import Sender, is_retold
from turnlog.core.engine.watchdog import Watchdog
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioChunk, Clear, Commit, Content, ImageRef, Json, Message, Problem, Setup, Update
from turnlog.core.state.ledger import Ledger
from turnlog.core.state.rounds import ENDLESS_ROUNDS

_LONGEST_SEMANTIC_PAUSE_MS = 8000  # OpenAI's SDK, for the lowest eagerness


class Engine:
    def __init__(
        self,
        ledger: Ledger,
        recovery: Recovery,
        *,
        reply_timeout: float = math.inf,
        most_responses: float = math.inf,
        mic_batch_ms: int = 0,
        hold_audio: bool = False,
        records_audio: bool = False,
        rolls_over: bool = True,
    ) -> None:
        self.ledger = ledger
        self.clock = ledger.log.clock
        self.microphone = Microphone(self.setup.input_format, mic_batch_ms)
        self.speaker = Speaker(ledger, self.setup.output_format, hold_audio=hold_audio, records=records_audio)
        self.director = Director(ledger, self.speaker, self._cut_playback)
        self.deaf = self.director.silences_microphone  # as of the last `advance`
        self.hangs_up = False  # the shell is to end the session
        self.keypad = Keypad(ledger)
        self._padding = 0  # bytes of silence that went ahead of the muted microphone
        self.recovery = recovery
        self._resending = Resending(ledger, self.microphone, recovery.resend)
        self.connection: Connection | None = None
        self._sender: Sender | None = None
        self._most_responses = most_responses
        self._watchdog = Watchdog(ledger, reply_timeout)
        parts = (ledger, self.speaker, self.director, self._resending, self._watchdog)
        self._intake = Intake(*parts, self.keypad, rolls_over)
        self.generated = self._intake.generated
        self._lookout = Lookout(*parts, self._intake, self.microphone.button, recovery.stall)
        for id, content in ledger.outbox.waiting.items():  # from before a crash, so ahead of any audio to come
            if isinstance(content, Commit | Clear):
                self.microphone.mark(id)

    @property
    def setup(self) -> Setup:
        return self.ledger.connections.setup

    @property
    def deadline(self) -> float:
        """When `advance` must be called, at the latest."""
        own = min(self._watchdog.deadline, self.microphone.deadline, self.director.deadline, self.keypad.deadline)
        if (connection := self.connection) is None:
            return own
        if connection.phase is OPEN:
            own = min(own, self._resending.deadline, self._watchdog.stall_deadline, self._watchdog.gone_deadline)
        return min(own, connection.deadline)

    @property
    def hears_a_turn(self) -> bool:
        return self._lookout.hears_a_turn()

    def advance(self) -> None:
        """Act on the time, and send all that can go."""
        now, connection, sender, director = self.clock.now, self.connection, self._sender, self.director
        if now >= self.microphone.deadline:
            self.microphone.check_batch(now)
        if connection:
            connection.tick()
            self._intake.take(connection)
        if now >= self.keypad.deadline:
            self.keypad.flush()
        director.deadline = math.inf
        if director.is_active:
            self._watchdog.progress_at = now if director.is_playing else self._watchdog.progress_at
            director.advance(connection.adapter if connection and connection.phase is OPEN else None, self.microphone)
        if (stall := self._watchdog.check(now, self._lookout.busy_until)) and connection:
            self._abandon(stall, connection)
        if connection and sender and connection.phase is OPEN:
            if now >= self._resending.deadline:
                self._resending.give_up()
            if self.ledger.outbox.waiting or self.microphone.queue:
                sender.send_waiting()
                if self.microphone.has_loss_to_log:
                    self._log_lost_audio("the connection was down")
            sender.ask(self._most_responses)
            connection.adapter.flush()
            self._intake.take(connection)
            self._lookout.watch(connection, now)
        self.deaf = director.silences_microphone
        if self.ledger.controls.hanging_up and director.is_active:
            self.hangs_up = self.speaker.is_off = director.hangs_up()

    def take_audio(self) -> list[AudioChunk]:
        chunks, self.speaker.chunks = self.speaker.chunks, []
        return chunks

    # Connections

    def prepare(self, standby: Connection) -> None:
        """Begin its handshake while another serves the call. Nothing of it is logged until `connect`."""
        adapter, untold = standby.adapter, self._untold()
        resumes = adapter.link.resumption is not None
        seed, trimmed = (
            (self.ledger.conversation.seed()[0], []) if resumes else seed_for(self.ledger, adapter.profile, untold)
        )
        standby.basis = (self.setup, self.ledger.conversation.seed(), untold)
        adapter.seed_losses += trimmed
        adapter.open(seed)

    def can_connect(self, standby: Connection) -> bool:
        """Whether the call is still as a standby was told."""
        return standby.basis == (self.setup, self.ledger.conversation.seed(), self._untold())

    def _untold(self) -> list[str]:
        """What a new connection gets in another way than by its seed."""
        return [*self.director.given.untold, *self._resending.awaited]

    def connect(self, connection: Connection) -> None:
        ledger, resumes = self.ledger, connection.adapter.link.resumption is not None
        self.connection = connection
        self._sender = Sender(ledger, self.microphone, self._resending, connection, self._intake)
        self.speaker.converter = connection.from_wire
        for id, content in ledger.outbox.waiting.copy().items():
            if isinstance(content, Update) or (is_retold(content) and not resumes):
                ledger.record(ev.InputJoined(id))  # the handshake carries the new setup, and the seed the words
        if not self.setup.call_id:
            ledger.forget_unseeded_calls()
        if not connection.basis:
            self.prepare(connection)
        connection.basis = None
        self._intake.take(connection)

    def receive(self, frame: bytes) -> None:
        if (connection := self.connection) and connection.is_read:
            connection.liveness.heard(self.clock.now)
            try:
                connection.adapter.receive(frame)
            except jsontext.Malformed as error:
                connection.adapter.note_gap()
                start = connection.redact(frame[: limits.DIAGNOSTIC_CHARS].decode(errors="replace"))[:120]
                self._intake.record(ev.FrameSkipped(Problem("malformed_frame", f"{error} in {start!r}")), connection)
            self._intake.take(connection)

    def disconnect(self, ending: Ending) -> None:
        alive_at = self.connection.liveness.alive_at if self.connection else self.clock.now
        self._release_connection()
        self._resending.drop(ev.ConnectionDropped(ending.reason, ending.error, ending.close_code), alive_at)
        self.speaker.playback.remote.clear()

    def take_over(self) -> None:
        """The log's last process stopped without a word, so its connection is gone."""
        cuts = {cut.response_id: cut for cut in self.speaker.cuts_by_a_crash() if not self.setup.call_id}
        cuts |= {id: ev.PlaybackCut(id, 0, 0) for id in self.director.must_be_heard()}
        self.disconnect(Ending("crash", Problem("process_stopped", "the call was resumed from its log")))
        for cut in cuts.values():
            self.ledger.record(cut)

    # The end: `stop`, and once the socket is closed, `end` or `suspend`

    def stop(self) -> None:
        self._watchdog.stop()
        self.speaker.playback.stop()
        self.director.stop()
        if self.connection:
            self.connection.leave(Ending("closed", None))

    def end(self, ended: ev.SessionEnded, *, had_listener: bool) -> None:
        self._release_connection()
        self.keypad.flush()
        self.microphone.drop_all()
        self._log_lost_audio("the session ended")
        if ended.reason == "hangup" and self.speaker.playback.remote:
            self.speaker.cut(None)
        elif had_listener:
            self.speaker.log_unheard()
        self.ledger.end(ended)

    def suspend(self, *, had_listener: bool) -> None:
        self.keypad.flush()
        self.disconnect(Ending("suspended", None))
        if had_listener:
            self.speaker.log_unheard()  # after the drop, so that a reply which was half spoken is still owed

    # The app, its tools and its guardrails

    def queue(self, content: Content, respond: bool) -> str:
        outbox = self.ledger.outbox
        if len(outbox.waiting) + len(outbox.in_flight) >= limits.QUEUED_SENDS:
            raise LimitError(f"{limits.QUEUED_SENDS} sends are waiting for the provider; this one was not queued.")
        id = self.ledger.queue(content, respond)
        if isinstance(content, Commit | Clear):
            self.microphone.mark(id)
        self._intake.note_queued(id, content)
        return id

    def store_image(self, data: bytes, media_type: str) -> ImageRef:
        return self.ledger.store_image(data, media_type)

    def update(self, setup: Setup) -> None:
        if setup == self.setup:
            return
        id = self.queue(Update(), False)
        if (detection := self.setup.turn_detection) and not setup.turn_detection:
            self._end_detection(id, detection)
        elif setup.turn_detection and not detection:
            self.microphone.end_press()
        self.ledger.record(ev.SessionConfigured(setup))

    def _end_detection(self, update_id: str, detection: Json) -> None:
        connection = self.connection
        is_pushed = connection is not None and not connection.adapter.setup.turn_detection  # it has yet to move
        if connection and not (is_pushed or self.setup.call_id):
            self._close_detected_turn(detection)
        if not (is_pushed and self.microphone.has_marks):
            self._resending.end_detection(update_id, detection, is_pushed)
        self.microphone.has_news = False  # no button is being held

    def _close_detected_turn(self, detection: Json) -> int:
        """It ends only at silence, and the app may send no more audio. Returns the bytes of silence."""
        usual_ms = _LONGEST_SEMANTIC_PAUSE_MS if detection.get("type") == "semantic_vad" else 500
        size = self.setup.input_format.size_of(detection.get("silence_duration_ms", usual_ms) + 1000)
        self.microphone.end_batch()
        self.microphone.add(self.setup.input_format.silence(size))
        return size

    def mute(self, on: bool) -> None:
        if on == self.ledger.controls.muted:
            return
        self.ledger.record(ev.MicrophoneMuted(on))
        if self.connection and self.connection.phase is OPEN and not self.connection.congested:
            self.microphone.take_back(self._padding)  # a provider that takes audio in real time would hear speech late
        self._padding = 0
        detection = self.setup.turn_detection
        if on and self.microphone.has_news and detection is None:
            self.queue(Commit(), True)
            self._intake.commit = None  # a request that follows is not for this speech
        elif on and self.microphone.has_news and detection:
            self._padding = self._close_detected_turn(detection)

    def silenced(self, data: bytes) -> bytes:
        """What stands for the microphone's audio while `deaf`. With push-to-talk, silence would begin a turn."""
        return b"" if self.setup.turn_detection is None else self.setup.input_format.silence(len(data))

    def send_audio(self, data: bytes) -> bool:
        """True if `advance` is needed; otherwise any frame for it is ready."""
        connection, sender, microphone = self.connection, self._sender, self.microphone
        if self.setup.turn_detection is None and not (data := microphone.button.hear(data, self.clock.now)):
            return False
        microphone.has_news = True
        if padding := self._padding:
            self._padding = max(0, padding - len(data))
            if not (data := data[padding:]):
                return False
        if microphone.batch_bytes:
            was_watched = microphone.deadline < math.inf
            if not (data := microphone.gather(data, self.clock.now)):
                return not was_watched
        if connection and sender and not microphone.queue and len(data) <= microphone.piece_bytes:
            deadline = connection.adapter.deadline
            if sender.send_audio(data):
                return bool(connection.adapter.events) or connection.adapter.deadline < deadline
        if connection and connection.phase is OPEN:
            microphone.add_live(data)
        else:
            microphone.add_in_outage(data)
        return True

    def flush_audio(self) -> None:
        self.microphone.end_batch()

    @property
    def sender_must_wait(self) -> bool:
        """During an outage nobody waits: the oldest audio goes instead."""
        is_open = self.connection is not None and self.connection.phase is OPEN
        return is_open and self.microphone.size > self.microphone.capacity

    def send_video(self, data: bytes, media_type: str) -> None:
        if (connection := self.connection) and connection.phase is OPEN and not connection.congested:
            connection.adapter.send_video(data, media_type)

    def played(self, response_id: str, ms: int) -> None:
        self.speaker.playback.report(response_id, ms)

    def interrupt(self, played_ms: int | None = None, played_chars: int | None = None) -> None:
        self._cancel(self.ledger.lifecycle.responses)
        self.microphone.button.pressed_at = self.clock.now
        self._give_up_cut_off_replies()
        self._cut_playback(played_ms, played_chars)
        self.director.given.drop_waiting()

    def _give_up_cut_off_replies(self) -> None:
        """The listener is still on what came before a drop, which the next connection would say again."""
        conversation, outbox = self.ledger.conversation, self.ledger.outbox
        under_way = {*outbox.asked, *outbox.waiting, *self._resending.awaited}  # these draw a response in any case
        for id, causes in outbox.cut_off.items():
            is_audible = conversation.text_of(id) if self.setup.output == "text" else self.speaker.has_audio_of(id)
            owed = tuple(cause for cause in causes if cause in conversation.causes())
            if is_audible and owed and under_way.isdisjoint(owed):
                self.ledger.record(ev.ReplyGivenUp(owed, "interrupted", response_id=id))

    def _cancel(self, ids: Container[str]) -> None:
        """Where the provider cannot be stopped, the rest goes unheard. One that only waits for a tool has no rest."""
        adapter = self.connection.adapter if self.connection else None
        for id, said in list(self.ledger.lifecycle.responses.items()):
            if id not in ids or said.backend or said.given:
                continue
            if adapter and adapter.profile.cancel:
                adapter.cancel(id)
            elif not (adapter and adapter.waits_for_result() and id in self.ledger.paused_responses()):
                self.ledger.give_up_on(id, "interrupted")

    def _silence(self, blocked_id: str) -> None:
        """The listener can only drop all that it has, so that is done only if it has some of this."""
        if self.speaker.playback.is_playing(blocked_id) or self.setup.call_id or self.setup.output == "text":
            self._cancel(self.ledger.lifecycle.responses)
            self._cut_playback()
            return
        self._cancel([blocked_id])
        if not ((response := self.ledger.lifecycle.responses.get(blocked_id)) and response.cut):
            self.speaker.leave_out(blocked_id)
            if self.connection:
                self.connection.adapter.truncate(blocked_id, 0)

    def record(self, event: ev.Event) -> None:
        """Log a fact from the shell, and do what follows from it."""
        self.ledger.record(event)
        match event:
            case ev.Released():
                self.speaker.release()
            case ev.Blocked(subject_id=id):
                self._withhold_retelling(id)
                response = self.ledger.lifecycle.responses.get(id)
                if (response and not response.backend) or self.speaker.has_audio_of(id):
                    self._silence(id)
                connection = self.connection
                if connection and connection.phase is HANDSHAKING and self.ledger.conversation.has_blocked_content():
                    connection.leave(Ending("rollover", None))  # the seed that it is about to get has this
            case ev.Compacted() if self.connection:
                self.connection.rollover.at_next_pause(self.clock.now)

    def answer_approval(self, decision: ev.ApprovalDecided) -> None:
        """Of a call that the provider runs."""
        if self.connection:
            self.connection.adapter.decide(decision.call_id, decision.approved, decision.reason)
            self._intake.take(self.connection)

    def _withhold_retelling(self, blocked_id: str) -> None:
        """Speech that a new connection did not hear is told as text, which may not have gone yet."""
        words = self.ledger.conversation.transcript(blocked_id).strip()
        for id in [id for id, said in self.ledger.outbox.waiting.items() if said == Message("transcribed", words)]:
            self.ledger.record(ev.InputDiscarded(id, "a guardrail blocked its turn"))
        if self.connection and words:
            self.connection.adapter.withhold(words)

    def finish_call(self, call_id: str, status: str, output: Any) -> None:
        """A model that is past its rounds is told so once. Then it is not asked again, and then it gets no result."""
        ledger, call = self.ledger, self.ledger.rounds.calls[call_id]
        self._watchdog.progress_at = self.clock.now
        self.director.tool_finished(call_id)
        if call.rounds_too_many > 2:  # where a result prompts the model by itself, nothing else stops it
            ledger.record(ev.CallVoided(call_id, "failed", ENDLESS_ROUNDS))
        ledger.finish_call(call_id, status, output)
        ledger.give_up_if_endless(call)
        if call.rounds_too_many > 2 and self.connection:
            self._abandon(ENDLESS_ROUNDS, self.connection)
            if not self.setup.call_id:  # this one may do nothing more until it has the result
                self.connection.rollover.at_next_pause(self.clock.now)

    def _abandon(self, error: Problem, connection: Connection) -> None:
        """The adapter forgets all that it was asked, so what has not been given up is asked for again."""
        connection.adapter.abandon(error)
        self._intake.take(connection)
        if rest := tuple(cause for cause in self.ledger.conversation.causes() if cause in self.ledger.outbox.asked):
            self.ledger.record(ev.RequestLapsed(rest, error.code))

    def _cut_playback(self, played_ms: int | None = None, played_chars: int | None = None) -> None:
        self._intake.cut_playback(self.connection, played_ms, played_chars)

    def _log_lost_audio(self, reason: str) -> None:
        if lost := self.microphone.lost_bytes:
            self.microphone.lost_bytes = 0
            self.ledger.record(ev.AudioDiscarded(round(lost / self.microphone.bytes_per_ms), reason))

    def _release_connection(self) -> None:
        if self.connection:
            self.connection.adapter.close()
            self._intake.take(self.connection)
        self.connection = self._sender = None
