"""The input buffer, spoken turns, their transcripts, and the replies that the provider starts by itself.

    open ─► stopped ─► committed ─► its reply is expected ─► its reply begins

A turn *joins* the conversation at its commit. Its transcript runs apart from all this, and can end after the next turn.
One turn is open at a time: a start under a new id *supersedes* it (semantic detection commits only the last id).

A commit is ours or voice detection's, and its acknowledgement does not say which. Detection's follows a stop directly.
While a reply is *expected* a request would be refused, so none is sent. If it does not begin in time, we ask for it.

xAI differs in two ways, both recorded (`Dialect.eager_turns` and `commit_replies`):

- A turn joins at its start, and its reply can begin before its stop. If the user goes on, the same id starts again
  (reported: even after its commit and final transcript) and that reply never ends. The next one takes its causes.
- In push-to-talk a commit starts a reply, which more audio, a clear or a request can each spoil. So those wait.
"""

import math
from dataclasses import dataclass, field

from turnlog.adapters.realtime import wire
from turnlog.adapters.realtime.idle import IdleAudio
from turnlog.adapters.realtime.items import Items
from turnlog.adapters.realtime.port import Port
from turnlog.adapters.realtime.requests import Requests
from turnlog.adapters.realtime.responses import Responses
from turnlog.core.audio.loudness import is_loud
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem

_LEAST_COMMIT_MS = 100
_COMMIT_SECONDS = 5  # from the end of speech, or from our commit, to its acknowledgement
_OWN_REPLY_SECONDS = 3  # from a commit to the reply that the provider starts by itself
_QUEUED_REPLY_SECONDS = 1  # from the end of one that the turn could not cut; it may get none (OpenAI's SDK)
_TRANSCRIPT_SECONDS = 10
_MIC_IDLE_SECONDS = 1
_EMPTY = Problem("input_audio_buffer_commit_empty", "there was no speech to commit")
_UNANSWERED = Problem("commit_unanswered", "the provider never acknowledged the commit")


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    causes: list[str] = field(default_factory=list)  # what a reply to it would answer, until one begins
    stopped: bool = False
    joined: bool = False
    answered: bool = False  # in full, ahead of its commit
    commit_sent: bool = False
    committed: bool = False
    transcribed: bool = False
    text: str | None = None  # the final transcript, unless that failed


class Speech:
    def __init__(self, port: Port, items: Items, requests: Requests, responses: Responses) -> None:
        self._port, self._items, self._requests, self._responses = port, items, requests, responses
        self._turns: dict[str | None, _Turn | None] = {}  # by item id; None for an idle timeout's
        self.open: _Turn | None = None  # begun and not committed
        self._abandoned: set[str | None] = set()
        self._idle_audio = IdleAudio(port)
        self._announces_commits = False
        self.commits: list[str] = []
        self._last_committed: str | None = None  # by the provider, since our latest commit
        self._expected: list[str] | None = None  # the causes of a reply that the provider is about to start
        self.buffered_ms = self._ms_before_request = 0.0
        self._buffer_has_sound = False  # of what was pushed
        self.last_audio_at = -math.inf

    @property
    def detecting(self) -> bool:
        return self._port.setup.turn_detection is not None

    @property
    def commit_starts_reply(self) -> bool:
        return self._port.profile.commit_replies and not self.detecting

    @property
    def commit_is_unheard(self) -> bool:
        """Nothing shows that the provider has the speech that we committed, so no reply to it can begin yet."""
        return self.commit_starts_reply and bool(self.commits) and not self.open

    @property
    def reply_expected(self) -> bool:
        return self._expected is not None

    @property
    def may_start_a_reply(self) -> bool:
        """A turn that is open can get one after another."""
        return bool(self.open) and self.detecting and self._port.profile.eager_turns

    @property
    def awaits_commit(self) -> bool:
        """A microphone may stay open between presses."""
        return not self.detecting and self.buffered_ms >= _LEAST_COMMIT_MS and self._buffer_has_sound

    @property
    def _has_unshown_speech(self) -> bool:
        """It has been pushed and not cleared, so its transcript can begin ahead of its commit."""
        return not (self.detecting or self.open) and bool(self.buffered_ms or self.commits or self._port.following)

    def _detection_does(self, what: str) -> bool:
        return self.detecting and (self._port.setup.turn_detection or {}).get(what) is not False

    @property
    def _replies_itself(self) -> bool:
        return self._detection_does("create_response") or (self.detecting and self._port.profile.eager_turns)

    def holds_requests(self) -> bool:
        """A request now would talk over the user, or collide with the reply to them."""
        if self._expected is not None or (self.commits and (self.detecting or self.commit_starts_reply)):
            return True
        if not (self.open and self.detecting) and not (self.commit_starts_reply and self.buffered_ms):
            return False
        return self._speech_may_end()

    def _speech_may_end(self) -> bool:
        if self._port.setup.call_id or (self.open and self.open.stopped):
            return True
        left = self.last_audio_at + _MIC_IDLE_SECONDS - self._port.clock.now
        if left > 1e-6:  # speech can only end while audio flows, so a microphone that stops must not hold us
            self._port.wake_in("microphone", left)
        return left > 1e-6

    # Sending

    def append(self, data: bytes) -> None:
        format = self._port.setup.input_format
        if not (self.detecting or (self._buffer_has_sound and self.buffered_ms)):
            self._buffer_has_sound = is_loud(data, format.encoding)
        self.buffered_ms += len(data) / format.bytes_per_ms
        self.last_audio_at = self._port.clock.now

    def commit(self, id: str) -> None:
        port = self._port
        noticed = self.open and self.open.joined and not self.detecting  # then the server has it, whatever we counted
        if self.detecting and port.profile.eager_turns:
            port.emit(ev.InputRejected(id, Problem("commit_ignored", "voice detection commits by itself")))
        elif self.buffered_ms < _LEAST_COMMIT_MS and not (port.following or port.setup.call_id or noticed):
            port.emit(ev.InputRejected(id, _EMPTY))
            if not self.detecting:
                self.last_audio_at = -math.inf  # nobody is speaking
        else:
            self.buffered_ms = self._ms_before_request = 0
            self.commits.append(id)
            if self.open:
                self.open.commit_sent = True
            port.write({"type": "input_audio_buffer.commit", "event_id": id})
            if self.commit_starts_reply:
                self._expected = [id]
                port.emit(ev.ReplyRequested((id,)))
            self._last_committed = None
            self._await_commit(id)

    def _await_commit(self, id: str) -> None:
        self._port.after_silence(id, _COMMIT_SECONDS, lambda: self._commit_overdue(id))

    def _commit_overdue(self, id: str) -> None:
        """Its acknowledgement was taken for the provider's own commit, or none came, as on xAI after silence."""
        if id in self.commits and self._last_committed and self.detecting:
            self.commits.remove(id)
            self._port.emit(ev.InputJoined(id, turn_id=self._last_committed))
        else:
            self._items.speech_is_last |= id in self.commits  # or it is only late, and a request would cross it
            self.commit_refused(_EMPTY if self._port.profile.commit_replies else _UNANSWERED, id, inferred=True)

    def clear(self) -> None:
        self.buffered_ms, self._ms_before_request, self._items.speech_is_last = 0, 0, False
        self._port.write({"type": "input_audio_buffer.clear"})

    def before_request(self) -> None:
        """xAI silently drops a request that follows answered speech, unless the buffer is cleared first."""
        would_lose_speech = self.open and (self.buffered_ms or (self._port.setup.call_id and not self.open.commit_sent))
        if self.commit_starts_reply and self._items.speech_is_last and not would_lose_speech:
            if self.buffered_ms:
                self._port.emit(ev.AudioDiscarded(round(self.buffered_ms), "cleared, so that a request is heard"))
            self.clear()
        self._ms_before_request = self.buffered_ms

    # Receiving

    def started(self, frame: wire.Frame) -> None:
        port, known = self._port, self._turns.get(frame.item_id) if frame.item_id else None
        if known and known is not self.open and not self._reopens(known):
            return
        port.stop_timer("speech")
        self._requests.speech_began()
        if self.commit_is_unheard:
            self._await_commit(self.commits[0])  # it is slow, and not of silence
        if known:
            known.stopped = known.answered = False
            self._reopen_transcript(known)
            known.causes += self._responses.drop_premature(known.id)
        else:
            self._supersede(self._new_turn(frame.item_id, self._replies_itself))
        if self._detection_does("interrupt_response"):
            self._responses.barge_in()

    def stopped(self, frame: wire.Frame) -> None:
        known = self._turns.get(frame.item_id)
        if known and (known.stopped or not (known.committed or self.open)) and self._reopens(known):
            known.causes += self._responses.drop_premature(known.id)  # the second start was left out
        if self.open and self.detecting:
            self.open.stopped = True
            self._port.emit(ev.SpeechStopped(self.open.id))
            self._port.after_silence("speech", _COMMIT_SECONDS, self.cleared)

    def _reopens(self, turn: _Turn) -> bool:
        """The user goes on with a turn that was committed or cleared. A reply that is expected passes back to it."""
        if turn is self.open or not (self.detecting and self._port.profile.eager_turns):
            return False
        turn.committed, turn.causes, self._expected = False, self._expected or [], None
        self._supersede(turn)
        self._reopen_transcript(turn)
        return True

    def _reopen_transcript(self, turn: _Turn) -> None:
        self._port.stop_timer(turn)
        if turn.transcribed:
            turn.transcribed = False
            self._port.emit(ev.TranscriptRevised(turn.id, turn.text or ""))

    def timed_out(self, frame: wire.Frame) -> None:
        self._turns[frame.item_id] = None
        self._idle_audio.keep_place(frame.item_id)
        self.expect_reply([])

    def committed(self, frame: wire.Frame) -> None:
        self._announces_commits = True
        self._commit_turn(frame.item_id)

    def _commit_turn(self, item_id: str | None) -> None:
        port, turn = self._port, self._turns.get(item_id) if item_id else self.open
        is_repeat = (turn and turn.committed) or (item_id and turn is None and item_id in self._turns)
        ours = bool(self.commits) and not (is_repeat or (turn and turn.stopped))
        is_by_request = self._ms_before_request > 0
        if not ours:  # with push-to-talk a request made it, or it is a late one of ours; more audio may have followed
            self.buffered_ms = 0 if self.detecting else self.buffered_ms - self._ms_before_request
            self._ms_before_request = 0
        if is_repeat:
            return
        turn = turn or self._new_turn(item_id, self._replies_itself and not ours)
        self._supersede(turn)
        self.open, turn.committed = None, True
        port.stop_timer("speech")
        self._join(turn)
        if not turn.stopped:
            port.emit(ev.SpeechStopped(turn.id))
        if ours:
            port.stop_timer(self.commits[0])
            port.emit(ev.InputJoined(self.commits.pop(0), turn_id=turn.id))
        else:
            self._last_committed = turn.id
        self._items.speech_is_last = True
        if ours and self.commit_starts_reply:
            if self.reply_expected:
                self.expect_reply([])
        elif self.commit_starts_reply and not is_by_request:  # one that we had given up
            self.expect_reply([turn.id])
        elif ours and turn.causes:
            port.emit(ev.RequestLapsed(tuple(turn.causes), "the app committed first"))
        elif turn.causes or (self._replies_itself and not (ours or self._responses.active or turn.answered)):
            self.expect_reply(turn.causes)
        self._await_transcript(turn)

    def commit_refused(self, error: Problem, id: str | None = None, *, inferred: bool = False) -> None:
        """With no id, it is the oldest."""
        if (id := id or next(iter(self.commits), "")) in self.commits:
            self.commits.remove(id)
            self._expected = None if self.commit_starts_reply else self._expected
            self._port.emit(ev.InputRejected(id, error, inferred))

    def cleared(self, frame: wire.Frame | None = None) -> None:
        self._port.stop_timer("speech")
        self._supersede(None)

    def item_added(self, item: wire.Item) -> None:
        if item.id not in self._turns and self._turns.get(None):
            self._turns[item.id] = self._turns.pop(None)  # some gateways name the item only now
        if item.id not in self._turns and self._port.ready:
            turn = self._new_turn(item.id, False)
            if item.text:
                self._port.emit(ev.TranscriptRevised(turn.id, item.text))
            self._await_transcript(turn)
        if known := self._turns.get(item.id):
            self._join(known)

    def transcript(self, frame: wire.Frame) -> None:
        port = self._port
        unheard_of = frame.item_id not in self._turns and frame.item_id not in self._abandoned
        if frame.item_id and frame.transcript and unheard_of and not (port.following or port.setup.call_id):
            self.item_added(wire.Item(frame.item_id))  # some gateways announce speech only by its transcript
        elif frame.item_id and frame.delta and unheard_of and self._has_unshown_speech:
            self.open = self._new_turn(frame.item_id, False)
        turn = self._turns.get(frame.item_id)
        is_partial = frame.type.endswith((".delta", ".updated")) or frame.status == "in_progress"
        if turn and turn.transcribed:
            if is_partial or frame.transcript in (None, turn.text):
                return  # a stale partial can follow the final text
            self._reopen_transcript(turn)
        elif turn and turn.text and frame.transcript and is_partial and turn.text.startswith(frame.transcript):
            return  # likewise, though the user has gone on
        if frame.usage:
            port.emit(ev.UsageReported(frame.usage.for_transcription()))
        if turn is None:
            if not is_partial:
                self._idle_audio.transcribed(frame.item_id, frame.transcript or "")
            return
        if frame.type.endswith(".delta"):
            port.emit(ev.TranscriptExtended(turn.id, frame.delta or ""))
        elif is_partial:
            port.emit(ev.TranscriptRevised(turn.id, frame.transcript or ""))
        else:
            turn.transcribed, turn.text = True, frame.transcript
            port.stop_timer(turn)
            self._join(turn)
            if frame.type.endswith(".failed"):
                port.emit(ev.TranscriptEnded(turn.id, "failed", error=frame.error.problem if frame.error else None))
            else:
                port.emit(ev.TranscriptEnded(turn.id, "final", frame.transcript))
        if turn is not self.open:
            self._await_transcript(turn)

    def take_expected_reply(self) -> ev.Causes | None:
        """What a response that carries no request of ours answers, if speech accounts for it."""
        if self._commit_is_implied():
            self._commit_turn(None)
        causes, self._expected = self._expected, None
        self._port.stop_timer("own reply")
        if (turn := self.open) and turn.causes and self._port.profile.eager_turns:
            self._join(turn)
            causes, turn.causes = (causes or []) + turn.causes, []
        return None if causes is None else tuple(causes)

    def take_committed_speech(self) -> ev.Causes:
        """Where a response of ours begins in place of the reply that voice detection would have started."""
        turns = {turn.id for turn in self._turns.values() if turn} if self.detecting and self._expected else set()
        return (self.take_expected_reply() or ()) if turns.intersection(self._expected or ()) else ()

    def _commit_is_implied(self) -> bool:
        """Where no commit has ever been announced, a reply that nobody asked for shows that there was one."""
        port, turn = self._port, self.open
        explained = self._expected is not None or self._requests.outstanding or port.profile.eager_turns
        return bool(turn and turn.stopped and turn.causes and not explained and not self._announces_commits)

    def response_ended(self, status: str) -> None:
        if self.open:
            self.open.answered = status == "completed" and not self.open.causes
        if self._expected is not None and not self.commits:
            may_be_slow = self._detection_does("interrupt_response") or self._port.profile.eager_turns
            self.expect_reply([], _OWN_REPLY_SECONDS if may_be_slow else _QUEUED_REPLY_SECONDS)

    def abandon(self) -> None:
        self._expected = None
        while self.commits:
            self.commit_refused(_UNANSWERED, inferred=True)

    def _new_turn(self, item_id: str | None, expects_reply: bool) -> _Turn:
        id = self._port.new_id("turn")
        self._turns[item_id] = turn = _Turn(id, [id] if expects_reply else [])
        self._port.emit(ev.SpeechStarted(id, expects_reply))
        return turn

    def _supersede(self, successor: _Turn | None) -> None:
        """The turn that was open will not be committed. If it has joined, it stays and may still be transcribed."""
        turn, self.open = self.open, successor
        if turn is None or turn is successor:
            return
        if not turn.joined:
            self._abandoned.update(item_id for item_id, known in self._turns.items() if known is turn)
            self._turns = {item_id: known for item_id, known in self._turns.items() if known is not turn}
            self._port.emit(ev.SpeechAbandoned(turn.id, successor.id if successor else None))
            turn.causes = [cause for cause in turn.causes if cause != turn.id]
        else:
            turn.causes += self._responses.drop_premature(turn.id) if successor else []
            self._port.emit(ev.SpeechStopped(turn.id))
            self._await_transcript(turn)
        if successor:
            successor.causes += turn.causes
        elif turn.causes:
            self._port.emit(ev.ReplyGivenUp(tuple(turn.causes), "silent"))

    def _join(self, turn: _Turn) -> None:
        if not turn.joined:
            turn.joined = True
            self._port.emit(ev.SpeechJoined(turn.id))

    def _await_transcript(self, turn: _Turn) -> None:
        port = self._port
        if not turn.transcribed:
            seconds, status = (_TRANSCRIPT_SECONDS, "given_up") if port.setup.transcription else (0, "off")
            port.after(turn, seconds, lambda: port.emit(ev.TranscriptEnded(turn.id, status)))

    def expect_reply(self, causes: list[str], seconds: float = _OWN_REPLY_SECONDS) -> None:
        self._expected = (self._expected or []) + causes
        self._port.after("own reply", seconds, self._reply_overdue)

    def _reply_overdue(self) -> None:
        """A turn may get no reply of its own, but share that of another response, of ours, or of the next turn."""
        caller_goes_on = self.open and self.open.causes and self._speech_may_end()
        may_share = self._responses.active or (self.detecting and (self._requests.outstanding or caller_goes_on))
        if self._expected is not None and may_share:
            self.expect_reply([])
        elif self._expected is not None:
            causes, self._expected = self._expected, None
            if self.commits and self._last_committed:
                self._commit_overdue(self.commits[0])
            # A cascade commits a cough, finds no words in it, and rightly says nothing.
            wordless = tuple(turn.id for turn in self._turns.values() if turn and turn.id in causes and turn.text == "")
            if wordless:
                self._port.emit(ev.ReplyGivenUp(wordless, "silent", inferred=True))
            self._responses.overdue = tuple(cause for cause in causes if cause not in wordless)
            self._port.emit(ev.RequestLapsed(self._responses.overdue, "the provider started no reply"))
