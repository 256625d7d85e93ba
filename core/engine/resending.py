"""Keeps the microphone's audio since the last safe point, so that a drop does not cost the caller their words.

Speech is *safe* once the call can go on without its audio: it has its transcript, or has been acted on. The rest is in
a turn that is still open, or went out so late that the provider had no time to report it. After a drop that audio goes
to the next connection, once. The open turns wait meanwhile, and are continued by the first that the new one hears. If
it hears none, they end with what words they have.
"""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import dropwhile, islice

from turnlog.core.audio.loudness import is_loud, is_steady, levels_of
from turnlog.core.audio.microphone import Microphone
from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Json, Message, Problem, Setup
from turnlog.core.state.ledger import Ledger
from turnlog.core.state.lifecycle import OpenResponse

UNSEEN_SECONDS = 1.5  # from the start of speech to its first sign, where that is a transcript
ONSET_SECONDS = 0.3  # of quiet ahead of it, for a soft first sound
HEARING_SECONDS = 3  # for the new connection to report it
_PRUNE_MS = 250

_UNHEARD = Problem("connection_lost", "the next connection heard no speech in the audio that was sent again")


@dataclass(slots=True)
class _Turn:
    began_at: float
    end: int  # the number of the first piece that is known to come after it
    was_owed: bool  # a reply, at any time; if not, the app may be waiting for its words
    stopped: bool = False
    outlasted_reply: bool = False  # one that began early and was stopped, so the provider would have begun another
    commit: str = ""


class Resending:
    def __init__(self, ledger: Ledger, microphone: Microphone, seconds: float) -> None:
        self._ledger, self._microphone, self._clock = ledger, microphone, ledger.log.clock
        self._encoding = ledger.connections.setup.input_format.encoding
        self._most_bytes = seconds * 1000 * microphone.bytes_per_ms
        self._kept: deque[tuple[float, bytes | str]] = deque()  # audio, or a commit's id, and when it was sent
        self._count = self._bytes = self._prune_at = self._quiet_until = 0
        self._turns: dict[str, _Turn] = {}  # those that are not safe
        self._whole_since = -math.inf  # a turn that began before has lost some of its audio
        self._is_detected = True  # on the connection that was sent this audio, whatever the app has asked for since
        self._again: list[bytes | str] = []  # for the next connection that opens
        self._retold: dict[str, str] = {}  # the cause of each message that stands for a turn
        self._detected_until = ("", True)  # the mark of a change to push-to-talk, and whether speech got replies
        self.awaited: list[str] = []  # the turns that are to be heard again
        self.spoke_at = -math.inf  # the last sound in a turn, whether or not it is kept
        self.deadline = math.inf

    # While connected

    def keep(self, data: bytes, alive_at: float) -> None:
        """`alive_at` is when the provider last showed that the link works."""
        now = self._clock.now
        if self._microphone.repeated_bytes:
            self._whole_since, self.deadline = now + UNSEEN_SECONDS, now + HEARING_SECONDS
            return
        if self._ledger.lifecycle.turns and is_loud(data, self._encoding):
            self.spoke_at = now
        self._kept.append((now, data))
        self._count += 1
        self._bytes += len(data)
        if self._bytes > self._prune_at:
            self._prune(alive_at)

    def keep_commit(self, id: str) -> None:
        """Not if its audio has been sent again already: the next connection would refuse it as empty."""
        if self._kept:
            self._kept.append((self._clock.now, id))
            self._count += 1

    def forget(self) -> None:
        self._drop_until(self._count)

    def forget_unless_it_may_be_speech(self) -> None:
        """At a planned move. A first word that stands out from the noise may not have been reported yet."""
        if not self._is_detected:
            return  # no provider reports what was pushed and not committed
        audio = (data for _, data in self._kept if isinstance(data, bytes))
        if self.is_quiet() or is_steady(levels_of(audio, self._encoding)):
            self.forget()

    def clear(self) -> None:
        """The app has cleared the provider's buffer, so nothing that was sent again will be heard."""
        self.forget()
        self.deadline = min(self.deadline, self._clock.now) if self.awaited else self.deadline

    def is_quiet(self) -> bool:
        """No speech can be on its way of which the provider has yet to tell."""
        return self.last_sound_at() <= self._clock.now - UNSEEN_SECONDS

    def last_sound_at(self) -> float:
        kept = reversed(self._kept)
        return next((at for at, data in kept if isinstance(data, bytes) and is_loud(data, self._encoding)), -math.inf)

    def note(self, event: ev.Event) -> None:
        """Call this once the event is in the log."""
        match event:
            case ev.SpeechStarted(turn_id=id):
                self._turns[id] = _Turn(self._clock.now, self._count, event.expects_reply)
                self._continue_as(id)
            case ev.SpeechStopped() | ev.TranscriptExtended() | ev.TranscriptRevised():
                if (turn := self._turns.get(event.turn_id)) and not turn.stopped:
                    turn.end, turn.stopped = self._count, isinstance(event, ev.SpeechStopped)
                    turn.outlasted_reply = turn.stopped and turn.was_owed and not self._is_owed(event.turn_id)
            case ev.InputJoined(turn_id=str(id)) if id in self._turns:
                self._turns[id].commit = event.id
                self._turns[id].was_owed |= event.id in self._ledger.conversation.causes()
            case ev.InputRejected(id=id):
                self._kept = deque((at, b"" if piece == id else piece) for at, piece in self._kept)
                if (cause := self._retold.pop(id, "")) in self._ledger.conversation.causes():
                    self._ledger.record(ev.ReplyGivenUp((cause,), "refused", event.error))
            case ev.SpeechAbandoned():
                if (turn := self._turns.pop(event.turn_id, None)) and event.continued_as in self._turns:
                    self._turns[event.continued_as or ""].began_at = turn.began_at
            case ev.TranscriptEnded():
                self._make_safe(event.turn_id)
            case ev.CallAssembled():  # the same words would make the model call it again
                response = self._ledger.lifecycle.responses.get(event.response_id)
                for id in [id for id in self._turns if response and self._cause_of(id) in response.answers]:
                    self._make_safe(id)
                if not self._turns and self._ledger.connections.setup.turn_detection:
                    self.forget()

    def _continue_as(self, turn_id: str) -> None:
        """Voice detection may divide the audio anew, but with push-to-talk each commit ends a turn again."""
        outbox = self._ledger.outbox
        while self.awaited:
            earlier = self._ledger.lifecycle.turns.get(id := self.awaited.pop(0))
            self._ledger.record(ev.SpeechAbandoned(id, continued_as=turn_id))
            is_due = earlier and (earlier.commit_id in outbox.waiting or earlier.commit_id in outbox.in_flight)
            if is_due and not self._ledger.connections.setup.turn_detection:
                return

    def _cause_of(self, turn_id: str) -> str:
        return self._turns[turn_id].commit or turn_id

    def _replies_to(self, turn_id: str) -> dict[str, OpenResponse]:
        cause = self._cause_of(turn_id)
        return {id: reply for id, reply in self._ledger.lifecycle.responses.items() if cause in reply.answers}

    def _is_owed(self, turn_id: str) -> bool:
        is_cut = any(reply.cut for reply in self._replies_to(turn_id).values())
        return self._cause_of(turn_id) in self._ledger.conversation.causes() and not is_cut

    def _make_safe(self, turn_id: str) -> None:
        """And all before it, or the conversation would change its order."""
        if turn := self._turns.get(turn_id):
            pieces, first = [piece for _, piece in self._kept], self._count - len(self._kept)
            self._drop_until(first + pieces.index(turn.commit) + 1 if turn.commit in pieces else turn.end)
            ids = [*self._turns]
            self._turns = {id: self._turns[id] for id in ids[ids.index(turn_id) + 1 :]}

    def _drop_until(self, number: int) -> None:
        kept = self._kept
        for _ in range(len(kept) - max(0, self._count - number)):
            if isinstance(piece := kept.popleft()[1], bytes):
                self._bytes -= len(piece)
        self._prune_at = 0

    def _prune(self, alive_at: float) -> None:
        kept, since = self._kept, min([alive_at, *(turn.began_at for turn in self._turns.values())]) - UNSEEN_SECONDS
        since = since if self._is_detected and self._ledger.connections.setup.turn_detection else -math.inf
        while kept and self._bytes > self._most_bytes:
            self._whole_since = max(self._whole_since, kept[0][0] + UNSEEN_SECONDS)
            self._drop_until(self._count - len(kept) + 1)
        self._drop_until(self._count - len(kept) + bisect_left(kept, (since,)))
        if not self._turns:
            self._drop_leading_quiet()
        self._prune_at = self._bytes + int(_PRUNE_MS * self._microphone.bytes_per_ms)

    def _drop_leading_quiet(self) -> None:
        first = self._count - len(self._kept)
        self._quiet_until = max(self._quiet_until, first)
        for _, piece in islice(self._kept, self._quiet_until - first, None):
            if isinstance(piece, str) or is_loud(piece, self._encoding):
                break
            self._quiet_until += 1
        if self._quiet_until > first:
            onset_at = self._kept[self._quiet_until - first - 1][0] - ONSET_SECONDS
            self._drop_until(first + bisect_left(self._kept, (onset_at,)))

    # After a drop

    def drop(self, dropped: ev.ConnectionDropped, alive_at: float) -> None:
        ledger = self._ledger
        self._again = self._again or self._microphone.take_unsent_repeat()
        is_news = not self._again
        unheard = self._words_of(self.awaited) if is_news and not dropped.ends_process else {}
        if dropped.ends_process:
            self._again, self.awaited = [], []
        elif is_news:
            self._take_unsafe(alive_at)
        commits = tuple(piece for piece in self._again if isinstance(piece, str))
        ledger.drop(dropped, {*self.awaited, *commits})
        self._tell(unheard)
        if is_news and self._again:
            size = sum(len(piece) for piece in self._again if isinstance(piece, bytes))
            ledger.record(ev.SpeechResent(round(size / self._microphone.bytes_per_ms), tuple(self.awaited), commits))
        self._turns, self.deadline = {}, math.inf
        self.forget()

    def _take_unsafe(self, alive_at: float) -> None:
        for id in [id for id in self._turns if not self._is_worth_resending(id)]:
            self._make_safe(id)
        self._prune(alive_at)
        ledger, pieces = self._ledger, [piece for _, piece in self._kept if piece]
        open_commits = {*ledger.outbox.in_flight, *map(self._cause_of, self._turns)}
        done = [
            number for number, piece in enumerate(pieces, 1) if isinstance(piece, str) and piece not in open_commits
        ]
        pieces = pieces[max(done, default=0) :]
        self._again, self.awaited = (pieces, [*self._turns]) if self._has_sound(pieces) else ([], [])

    def _has_sound(self, pieces: list[bytes | str]) -> bool:
        return any(isinstance(piece, bytes) and is_loud(piece, self._encoding) for piece in pieces)

    def _is_worth_resending(self, id: str) -> bool:
        ledger, cause = self._ledger, self._cause_of(id)
        is_kept = not self._turns[id].commit or any(piece == cause for _, piece in self._kept)
        if not ledger.connections.setup.turn_detection and all(each.stopped for each in self._turns.values()):
            is_kept &= any(isinstance(piece, str) for _, piece in self._kept)  # or nothing would end it again
        if (turn := ledger.lifecycle.turns.get(id)) is None or not is_kept:
            return False
        is_being_spoken = not (turn.commit_id or self._turns[id].stopped)
        behind = [*dropwhile(id.__ne__, (entry for entry, _ in ledger.conversation.seed()[0]))]
        is_answered = any(reply.chars or name in ledger.audio_ms for name, reply in self._replies_to(id).items())
        is_overtaken = is_answered or any(entry not in self._turns for entry in behind)
        has_enough_words = turn.chars and (is_overtaken or self._turns[id].began_at < self._whole_since)
        was_passed = is_answered or not ledger.lifecycle.response_ids.isdisjoint(behind)
        is_for_the_app = not (self._turns[id].was_owed or was_passed)
        is_due = self._is_owed(id) or self._turns[id].outlasted_reply
        return (is_due or is_being_spoken or is_for_the_app) and not has_enough_words

    @property
    def has_words(self) -> bool:
        """Then later messages wait, or they would come ahead of a turn that has to be told as text."""
        return any(self._ledger.lifecycle.turns[id].chars for id in self.awaited)

    def opened(self, setup: Setup) -> None:
        self._is_detected = setup.turn_detection is not None
        self._microphone.put_back(self._again)
        self._again = []
        if not self._is_detected:
            self._commit_undetected()

    def end_detection(self, update_id: str, detection: Json, is_pushed_already: bool) -> None:
        """What comes from now on is pushed, and waits for a connection that takes it so."""
        self._microphone.mark(update_id)
        self._detected_until = update_id, detection.get("create_response") is not False
        if is_pushed_already:
            self._commit_undetected()

    def _commit_undetected(self) -> None:
        """Only a commit or a clear ends a turn that was spoken before that change, and the app may send none."""
        queue, (mark, respond) = self._microphone.queue, self._detected_until
        if [item for item in queue if isinstance(item, str)] != [mark]:
            return
        ahead = [*islice(queue, queue.index(mark))]
        if self.awaited or self._has_sound(ahead):
            queue[len(ahead)] = self._ledger.queue(Commit(), respond)
        else:
            for _ in (*ahead, mark):
                self._microphone.pop()

    def give_up(self) -> None:
        """The deadline has passed. A turn that has words is told to the provider as text, as a seed would have."""
        outbox = self._ledger.outbox
        next_up = islice(outbox.waiting.values(), 1)  # one behind a message waits for this
        if any(isinstance(content, Commit) for content in (*outbox.in_flight.values(), *next_up)):
            self.deadline = self._clock.now + HEARING_SECONDS  # xAI tells of a commit only when it begins to reply
            return
        awaited, self.awaited, self.deadline = self.awaited, [], math.inf
        words = self._words_of(awaited)
        self._ledger.end_turns(awaited, _UNHEARD)
        self._tell(words)

    def _words_of(self, turn_ids: list[str]) -> dict[str, str]:
        """By the cause through which each is owed."""
        ledger, turns = self._ledger, self._ledger.lifecycle.turns
        told = (id for id in turn_ids if id in turns and id not in ledger.rounds.blocked)
        return {turns[id].commit_id or id: ledger.conversation.transcript(id).strip() for id in told}

    def _tell(self, words: dict[str, str]) -> None:
        for cause, text in words.items():
            if text:
                self._retold[self._ledger.queue(Message("transcribed", text), False)] = cause
