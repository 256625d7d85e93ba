"""State per response id and per spoken turn: each starts once, owns its content, and ends once.

A response is open from `ResponseStarted` to `ResponseEnded`, and its id is never used again. Providers send late and
repeated frames, so an event for a response that is not open is passed over, and is no error.

A turn is open from its first sign to the end of its transcript. It *joins* the conversation somewhere in between.
Until it has words it cannot be told to a new connection, so a drop loses the reply to it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from turnlog.core import limits
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Problem

_OF_A_RESPONSE = (ev.AudioBegan, ev.ArgumentsStreamed, ev.CallAssembled, ev.CallRejected, ev.ResponseEnded)


@dataclass(slots=True)
class OpenResponse:
    answers: ev.Causes
    backend: bool
    given: bool
    guessed: bool = False  # no frame said what it answers
    chars: int = 0
    audible_at: float = math.inf
    text_at: float = 0  # of its latest piece
    cut: bool = False  # the listener gets no more of it, and it is not asked for again


@dataclass(slots=True)
class OpenTurn:
    joined: bool = False
    presumed: bool = False  # it joined with no start: a place kept in case a transcript comes
    awaits_commit: bool = True
    commit_id: str | None = None
    chars: int = 0


class Lifecycle(Fold):
    def __init__(self) -> None:
        self.responses: dict[str, OpenResponse] = {}
        self.response_ids: set[str] = set()
        self.generations = 0  # the responses that a model made
        self.turns: dict[str, OpenTurn] = {}
        self.wordless: set[str] = set()  # turns and commits of which no new connection could be told
        self._wordless_commits: dict[str, str] = {}  # by turn, for words that come after its end

    def admits(self, event: ev.Event) -> bool:
        """Raises `LimitError` if the provider is past a limit."""
        if isinstance(event, ev.TextGenerated | ev.TextRevised):
            response = self.responses.get(event.response_id)
            so_far = response.chars if response and isinstance(event, ev.TextGenerated) else 0
            _limit(so_far + len(event.text), limits.TEXT_CHARS, "characters in one response")
            return response is not None
        if isinstance(event, _OF_A_RESPONSE):
            _limit(len(getattr(event, "call_id", None) or ""), limits.ID_CHARS, "characters in an id")
            return event.response_id in self.responses
        if isinstance(event, ev.ResponseStarted):
            _limit(len(event.response_id), limits.ID_CHARS, "characters in an id")
            _limit(len(self.responses) + 1, limits.OPEN_RESPONSES, "responses open at once")
            return event.response_id not in self.response_ids
        if isinstance(event, ev.SpeechStarted):
            _limit(len(self.turns) + 1, limits.OPEN_TURNS, "spoken turns open at once")
        elif isinstance(event, ev.TranscriptExtended | ev.TranscriptRevised | ev.TranscriptEnded):
            turn = self.turns.get(event.turn_id)
            so_far = turn.chars if turn and isinstance(event, ev.TranscriptExtended) else 0
            _limit(so_far + len(event.text or ""), limits.TEXT_CHARS, "characters in one transcript")
        return True

    def turn_for_commit(self) -> str | None:
        """The speech that an unacknowledged commit would have closed."""
        return next((id for id, turn in self.turns.items() if turn.awaits_commit and not turn.commit_id), None)

    def end_of_turn(self, id: str, error: Problem | None) -> Iterator[ev.Event]:
        """The events that end a turn of which no more will be heard."""
        turn = self.turns[id]
        if lost := tuple(cause for cause in (id, turn.commit_id) if cause and cause in self.wordless):
            yield ev.ReplyGivenUp(lost, "lost", error)
        if (turn.presumed or not turn.joined) and not turn.chars and not turn.commit_id:
            yield ev.SpeechAbandoned(id)
            return
        if not turn.joined:
            yield ev.SpeechJoined(id, confirmed=False)
        yield ev.TranscriptEnded(id, "given_up")

    @on(ev.ResponseStarted)
    def _started(self, event: ev.ResponseStarted) -> None:
        self.responses[event.response_id] = OpenResponse(event.answers, event.backend, event.given, bool(event.guessed))
        self.generations += not event.given
        self.response_ids.add(event.response_id)

    @on(ev.TextGenerated)
    def _text(self, event: ev.TextGenerated) -> None:
        if response := self.responses.get(event.response_id):
            response.chars += len(event.text)
            response.text_at = self.at

    @on(ev.AudioBegan)
    def _audio_began(self, event: ev.AudioBegan) -> None:
        if response := self.responses.get(event.response_id):
            response.audible_at = self.at

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        if response := self.responses.get(event.response_id):
            response.cut = True

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self.wordless &= {cause for id, turn in self.turns.items() for cause in (id, turn.commit_id)}
        self._wordless_commits.clear()

    @on(ev.ResponseEnded)
    def _ended(self, event: ev.ResponseEnded) -> None:
        self.responses.pop(event.response_id, None)

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self.turns[event.turn_id] = OpenTurn()
        self.wordless.add(event.turn_id)

    @on(ev.SpeechJoined)
    def _speech_joined(self, event: ev.SpeechJoined) -> None:
        self.turns.setdefault(event.turn_id, OpenTurn(presumed=True)).joined = True

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        if turn := self.turns.get(event.turn_id):
            turn.awaits_commit = False

    @on(ev.InputJoined)
    def _committed(self, event: ev.InputJoined) -> None:
        if event.turn_id in self.wordless:
            self.wordless.add(event.id)
        if event.turn_id and (turn := self.turns.get(event.turn_id)):
            turn.commit_id = event.id

    @on(ev.TranscriptExtended, ev.TranscriptRevised, ev.TranscriptEnded)
    def _transcript(self, event: ev.TranscriptExtended | ev.TranscriptRevised | ev.TranscriptEnded) -> None:
        # Text that comes after the wait for it was given up opens its turn again.
        commit_id = self._wordless_commits.pop(event.turn_id, None)
        turn = self.turns.setdefault(event.turn_id, OpenTurn(joined=True, awaits_commit=False, commit_id=commit_id))
        if event.text:
            turn.chars = len(event.text) + (turn.chars if isinstance(event, ev.TranscriptExtended) else 0)
            self.wordless -= {event.turn_id, turn.commit_id}
        if isinstance(event, ev.TranscriptEnded):
            del self.turns[event.turn_id]
            if turn.commit_id and turn.commit_id in self.wordless:
                self._wordless_commits[event.turn_id] = turn.commit_id

    @on(ev.SpeechAbandoned)
    def _abandoned(self, event: ev.SpeechAbandoned) -> None:
        self.turns.pop(event.turn_id, None)
        self.wordless.discard(event.turn_id)


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise LimitError(f"The provider sent more than {most} {what}.")
