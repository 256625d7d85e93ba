"""The input buffer, spoken turns, their transcripts, and the replies that the provider will start by itself."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from turnlog.adapters.realtime import wire
from turnlog.core import events as ev
from turnlog.core.adapter import BargedIn
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog.adapters.realtime.adapter import RealtimeAdapter

_LEAST_COMMIT_MS = 100
_COMMIT_SECONDS = 5  # from the end of speech, or from our commit, to its acknowledgement
_OWN_REPLY_SECONDS = 3  # from a commit to the reply that the provider starts by itself
_TRANSCRIPT_SECONDS = 10
_MIC_IDLE_SECONDS = 1
_EMPTY = Problem("input_audio_buffer_commit_empty", "there was no speech to commit")


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    causes: list[str] = field(default_factory=list)  # what a reply to it would answer, until one begins
    stopped: bool = False
    joined: bool = False
    committed: bool = False
    transcribed: bool = False


class Speech:
    def __init__(self, adapter: "RealtimeAdapter") -> None:
        self._adapter = adapter
        self._turns: dict[str | None, _Turn | None] = {}  # by item id; None for an item in which nobody spoke
        self._open: _Turn | None = None  # begun and not committed
        self._abandoned: set[str | None] = set()
        self._announces_commits = False
        self._commits: list[str] = []
        self._last_committed: str | None = None  # by the provider, since our latest commit
        self._expected: list[str] | None = None  # the causes of a reply that the provider is about to start
        self.buffered_ms = 0.0
        self.last_audio_at = -math.inf
        self.exhausted = False  # speech was answered and nothing has joined since

    @property
    def detecting(self) -> bool:
        return self._adapter.setup.turn_detection is not None

    @property
    def fragile(self) -> bool:
        """Push-to-talk where a commit starts a reply that further sends can spoil: see `Dialect.commit_replies`."""
        return self._adapter.profile.commit_replies and not self.detecting

    @property
    def reply_expected(self) -> bool:
        return self._expected is not None

    def _detection_does(self, what: str) -> bool:
        return self.detecting and (self._adapter.setup.turn_detection or {}).get(what) is not False

    @property
    def _replies_itself(self) -> bool:
        return self._detection_does("create_response") or (self.detecting and self._adapter.profile.eager_turns)

    def holds_requests(self) -> bool:
        """A request now would talk over the user, or collide with the reply to them."""
        if self._expected is not None or (self._commits and self.detecting):
            return True
        if not (self._open and self.detecting) and not (self.fragile and self.buffered_ms):
            return False
        if self._adapter.setup.call_id or (self._open and self._open.stopped):
            return True
        left = self.last_audio_at + _MIC_IDLE_SECONDS - self._adapter.clock.now
        if left > 1e-6:  # speech can only end while audio flows, so a microphone that stops must not hold us
            self._adapter.after("microphone", left, lambda: None)  # only to wake the engine, which asks again
        return left > 1e-6

    # Sending

    def commit(self, id: str) -> None:
        adapter = self._adapter
        if self.detecting and adapter.profile.eager_turns:
            adapter.emit(ev.InputRejected(id, Problem("commit_ignored", "voice detection commits by itself")))
        elif self.buffered_ms < _LEAST_COMMIT_MS and not (adapter.following or adapter.setup.call_id):
            adapter.emit(ev.InputRejected(id, _EMPTY))
        else:
            self.buffered_ms = 0
            self._commits.append(id)
            adapter.write({"type": "input_audio_buffer.commit", "event_id": id})
            if self.fragile:
                self._expected = [id]
                adapter.emit(ev.ReplyRequested((id,)))
            self._last_committed = None
            adapter.after(id, _COMMIT_SECONDS, lambda: self._commit_overdue(id))

    def _commit_overdue(self, id: str) -> None:
        """Either its acknowledgement was taken for the provider's own commit, or it held only silence."""
        if id in self._commits and self._last_committed and self.detecting:
            self._commits.remove(id)
            self._adapter.emit(ev.InputJoined(id, turn_id=self._last_committed))
        else:
            self.commit_refused(_EMPTY, id)

    def clear(self) -> None:
        self.buffered_ms, self.exhausted = 0, False
        self._adapter.write({"type": "input_audio_buffer.clear"})

    def before_request(self) -> None:
        """xAI silently drops a request that follows answered speech, unless the buffer is cleared first."""
        if self.fragile and self.exhausted and not self._open:
            if self.buffered_ms:
                self._adapter.emit(ev.AudioDiscarded(round(self.buffered_ms), "cleared, so that a request is heard"))
            self.clear()

    # Receiving

    def started(self, frame: wire.Frame) -> None:
        adapter, known = self._adapter, self._turns.get(frame.item_id) if frame.item_id else None
        if known and known is not self._open:
            return
        adapter.stop_timer("speech")
        if known:
            known.stopped = False
            known.causes += adapter.responses.drop_premature(known.id)
        else:
            turn = self._new_turn(frame.item_id, self._replies_itself)
            self._supersede(turn)
            self._open = turn
        if self._detection_does("interrupt_response"):
            adapter.emit(BargedIn())

    def stopped(self, frame: wire.Frame) -> None:
        if self._open and self.detecting:
            self._open.stopped = True
            self._adapter.emit(ev.SpeechStopped(self._open.id))
            self._adapter.after("speech", _COMMIT_SECONDS, self.cleared)

    def timed_out(self, frame: wire.Frame) -> None:
        self._turns[frame.item_id] = None
        self._expect([])

    def committed(self, frame: wire.Frame) -> None:
        self._announces_commits |= bool(frame.type)  # `explain_response` passes a typeless frame for an implied commit
        adapter, turn = self._adapter, self._turns.get(frame.item_id) if frame.item_id else self._open
        if (turn and turn.committed) or (frame.item_id and turn is None and frame.item_id in self._turns):
            self.buffered_ms = 0
            return
        ours = bool(self._commits) and not (turn and turn.stopped)
        turn = turn or self._new_turn(frame.item_id, self._replies_itself and not ours)
        self._supersede(turn)
        self._open, turn.committed = None, True
        adapter.stop_timer("speech")
        self._join(turn)
        if not turn.stopped:
            adapter.emit(ev.SpeechStopped(turn.id))
        if ours:
            adapter.stop_timer(self._commits[0])
            adapter.emit(ev.InputJoined(self._commits.pop(0), turn_id=turn.id))
        else:
            self.buffered_ms, self._last_committed = 0, turn.id
        self.exhausted = True
        if ours and self.fragile:
            if self._expected is not None:
                self._expect([])
        elif ours and turn.causes:
            adapter.emit(ev.RequestLapsed(tuple(turn.causes), "the app committed first"))
        elif turn.causes or (self._replies_itself and not ours and not adapter.responses.active):
            self._expect(turn.causes)
        self._await_transcript(turn)

    def commit_refused(self, error: Problem, name: str | None = None) -> bool:
        if not self._commits or (name and name not in self._commits):
            return False
        self._commits.remove(id := name or self._commits[0])
        if self.fragile:
            self._expected = None
        self._adapter.emit(ev.InputRejected(id, error))
        return True

    def cleared(self, frame: wire.Frame | None = None) -> None:
        self._adapter.stop_timer("speech")
        self._supersede(None)
        self._open = None

    def item_added(self, item: wire.Item) -> None:
        if item.id not in self._turns and self._turns.get(None):
            self._turns[item.id] = self._turns.pop(None)  # some gateways name the item only now
        if item.id not in self._turns and self._adapter.ready:
            turn = self._new_turn(item.id, False)
            if item.text:
                self._adapter.emit(ev.TranscriptRevised(turn.id, item.text))
            self._await_transcript(turn)
        if known := self._turns.get(item.id):
            self._join(known)

    def transcript(self, frame: wire.Frame) -> None:
        adapter = self._adapter
        unheard_of = frame.item_id not in self._turns and frame.item_id not in self._abandoned
        if frame.item_id and frame.transcript and unheard_of and not (adapter.following or adapter.setup.call_id):
            self.item_added(wire.Item(frame.item_id))  # some gateways announce speech only by its transcript
        turn = self._turns.get(frame.item_id)
        if turn and turn.transcribed:
            return  # a stale partial can follow the final text
        if frame.usage:
            adapter.emit(ev.UsageReported(frame.usage.for_transcription()))
        if turn is None:
            return
        if frame.type.endswith(".delta"):
            adapter.emit(ev.TranscriptExtended(turn.id, frame.delta or ""))
        elif frame.type.endswith(".updated") or frame.status == "in_progress":
            adapter.emit(ev.TranscriptRevised(turn.id, frame.transcript or ""))
        else:
            turn.transcribed = True
            adapter.stop_timer(turn)
            self._join(turn)
            if frame.type.endswith(".failed"):
                adapter.emit(ev.TranscriptEnded(turn.id, "failed", error=frame.error.problem if frame.error else None))
            else:
                adapter.emit(ev.TranscriptEnded(turn.id, "final", frame.transcript))
        if turn is not self._open:
            self._await_transcript(turn)

    def explain_response(self) -> ev.Causes | None:
        """What a response that carries no request of ours answers, if speech accounts for it."""
        if self._commit_is_implied():
            self.committed(wire.Frame(""))
        causes, self._expected = self._expected, None
        self._adapter.stop_timer("own reply")
        if (turn := self._open) and turn.causes and self._adapter.profile.eager_turns:
            self._join(turn)
            causes, turn.causes = (causes or []) + turn.causes, []
        return None if causes is None else tuple(causes)

    def _commit_is_implied(self) -> bool:
        """Where no commit has ever been announced, a reply that nobody asked for shows that there was one."""
        adapter, turn = self._adapter, self._open
        explained = self._expected is not None or adapter.requests.outstanding or adapter.profile.eager_turns
        return bool(turn and turn.stopped and turn.causes and not explained and not self._announces_commits)

    def response_ended(self) -> None:
        if self._expected is not None and not self._commits:
            self._expect([])

    def abandon(self) -> None:
        self._expected = None
        while self.commit_refused(Problem("commit_unanswered", "the provider never acknowledged the commit")):
            pass

    def _new_turn(self, item_id: str | None, expects_reply: bool) -> _Turn:
        id = self._adapter.new_id("turn")
        self._turns[item_id] = turn = _Turn(id, [id] if expects_reply else [])
        self._adapter.emit(ev.SpeechStarted(id, expects_reply))
        return turn

    def _supersede(self, successor: _Turn | None) -> None:
        """The open turn will not be committed. If it has joined already, it stays and may still be transcribed."""
        if (turn := self._open) is None or turn is successor:
            return
        if not turn.joined:
            self._abandoned.update(item_id for item_id, known in self._turns.items() if known is turn)
            self._turns = {item_id: known for item_id, known in self._turns.items() if known is not turn}
            self._adapter.emit(ev.SpeechAbandoned(turn.id, successor.id if successor else None))
            turn.causes = [cause for cause in turn.causes if cause != turn.id]
        else:
            turn.causes += self._adapter.responses.drop_premature(turn.id) if successor else []
            self._adapter.emit(ev.SpeechStopped(turn.id))
            self._await_transcript(turn)
        if successor:
            successor.causes += turn.causes
        elif turn.causes:
            self._adapter.emit(ev.ReplyGivenUp(tuple(turn.causes), "silent"))

    def _join(self, turn: _Turn) -> None:
        if not turn.joined:
            turn.joined = True
            self._adapter.emit(ev.SpeechJoined(turn.id))

    def _await_transcript(self, turn: _Turn) -> None:
        adapter = self._adapter
        if not turn.transcribed:
            seconds, status = (_TRANSCRIPT_SECONDS, "given_up") if adapter.setup.transcription else (0, "off")
            adapter.after(turn, seconds, lambda: adapter.emit(ev.TranscriptEnded(turn.id, status)))

    def _expect(self, causes: list[str]) -> None:
        self._expected = (self._expected or []) + causes
        self._adapter.after("own reply", _OWN_REPLY_SECONDS, self._reply_overdue)

    def _reply_overdue(self) -> None:
        """A turn that is committed during another response may get no reply of its own."""
        if self._expected is not None and self._adapter.responses.active:
            self._expect([])
        elif self._expected is not None:
            causes, self._expected = self._expected, None
            if self._commits and self._last_committed:
                self._commit_overdue(self._commits[0])
            self._adapter.emit(ev.RequestLapsed(tuple(causes), "the provider started no reply"))
