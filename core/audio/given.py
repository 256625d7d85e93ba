"""Plays the audio that the app gave to `say`, as a response that no model made.

    offered ── it has audio, and no other response has ──► playing ── all is with the speaker ──► ended ─► told

It needs no connection, so it can cover an outage. The provider is *told* the words once it is known how many were
heard. The audio is in memory only: a process that resumes the call has to be given it again.
"""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from turnlog.core.audio.pace import heard_share
from turnlog.core.audio.speaker import Speaker
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioFormat, Message, Problem, Request
from turnlog.core.state.ledger import Ledger

CHUNK_MS = 100
AHEAD_SECONDS = 10  # of playback, so that an endless source can be given
STALL_SECONDS = 10  # for a source that gives nothing
POLITE_SECONDS = 5  # for the caller to finish
AGAIN_SECONDS = 5  # for a resumed app to give the audio again
_SAME_BREATH_SECONDS = 0.25  # an `interrupt()` just ahead of it only makes room, and is no press

AUDIO_GONE = Problem("audio_not_in_log", "the audio went with the process that was given it; call say() with it again")
_STALLED = Problem("audio_stalled", f"the audio's source gave nothing for {STALL_SECONDS} s")


@dataclass(slots=True)
class _Source:
    fed_at: float
    chunks: deque[bytes] = field(default_factory=deque)
    ms: float = 0
    free_at: float = math.inf  # since then only the caller has kept it from playing
    ended: bool = False
    error: Problem | None = None


class GivenAudio:
    def __init__(self, ledger: Ledger, speaker: Speaker, format: AudioFormat) -> None:
        self._ledger, self._speaker, self._clock = ledger, speaker, ledger.log.clock
        self._chunk_bytes, self._bytes_per_ms = format.size_of(CHUNK_MS), format.bytes_per_ms
        self._began_at = self._clock.now
        self.sources: dict[str, _Source] = {}  # by their direction's id
        self.playing: str | None = None  # the direction of `speaker.given`
        self.untold: list[str] = []  # responses
        self.caller_has_paused = False  # though a turn is open
        self.button_held_since = math.inf  # by a caller who has spoken into it

    def offer(self, id: str) -> None:
        self.sources[id] = _Source(self._clock.now)

    def add(self, id: str, data: bytes) -> None:
        if source := self.sources.get(id):
            source.fed_at, size = self._clock.now, self._chunk_bytes
            source.ms += len(data) / self._bytes_per_ms
            source.chunks.extend(data[start : start + size] for start in range(0, len(data), size))

    def finish(self, id: str, error: Problem | None = None) -> None:
        if source := self.sources.get(id):
            source.ended, source.error = True, error

    def drop_waiting(self, but: Container[str] = ()) -> None:
        """A stream that began after the cut that was meant to end it would never end."""
        if waiting := tuple(id for id in self.sources if id != self.playing and id not in but):
            self.sources = {id: source for id, source in self.sources.items() if id not in waiting}
            self._ledger.record(ev.ReplyGivenUp(waiting, "interrupted"))

    def wants_more(self, id: str) -> bool:
        most_ms = 1 if id == self.playing else AHEAD_SECONDS * 1000  # once it plays, the speaker has what is ahead
        return id in self.sources and len(self.sources[id].chunks) * CHUNK_MS < most_ms

    def advance(self, *, in_order: bool) -> float:
        """Returns when to call again. With `in_order`, it waits for the directions that a model has yet to speak."""
        conversation, deadline = self._ledger.conversation, self._play()
        for id, request in list(conversation.directions.items()):
            if self.playing or id not in conversation.causes():
                continue
            if request.given:
                deadline = min(deadline, self._try_to_start(id, request))
            if id in conversation.causes() and (id in self.sources or (in_order and not request.given)):
                break
        self.sources = {id: source for id, source in self.sources.items() if id in conversation.directions}
        return deadline

    def tell(self) -> None:
        ledger = self._ledger
        for id in [id for id in self.untold if id != self._speaker.given and id not in ledger.conversation.unheard]:
            self.untold.remove(id)
            for entry_id, said in ledger.conversation.seed()[0]:
                if entry_id == id and isinstance(said, Message):
                    ledger.queue(Message("spoken", said.text), False)

    def _try_to_start(self, id: str, request: Request) -> float:
        ledger, source = self._ledger, self.sources.get(id)
        if source and source.chunks:
            source.free_at = min(source.free_at, self._clock.now) if self._speaker.is_free else math.inf
            if self._clock.now < (start := source.free_at + POLITE_SECONDS * self._caller_is_speaking(id)):
                return start
            self._speaker.give(response_id := f"given_{ledger.log.length}", request.words or "")
            self.playing = id
            self.untold.append(response_id)
            ledger.record(ev.InputSent(id))
            ledger.record(ev.ResponseStarted(response_id, (id,), given=True))
            ledger.record(ev.TextGenerated(response_id, request.words or ""))
            return self._play()
        due = source.fed_at + STALL_SECONDS if source else self._began_at + AGAIN_SECONDS
        if self._clock.now < due and not (source and source.ended):
            return due
        error = (source.error or _STALLED) if source else AUDIO_GONE
        ledger.record(ev.ReplyGivenUp((id,), "failed" if source else "lost", error))
        return math.inf

    def _caller_is_speaking(self, id: str) -> bool:
        """Where no frame marks the end of a turn, the model's reply shows it."""
        if self._ledger.connections.setup.turn_detection is None:
            return self._ledger.conversation.causes()[id] > self.button_held_since + _SAME_BREATH_SECONDS
        lifecycle = self._ledger.lifecycle
        answered = {cause for response in lifecycle.responses.values() for cause in response.answers}
        turns = (turn for id, turn in lifecycle.turns.items() if id not in answered and not turn.presumed)
        is_speaking = not self.caller_has_paused and any(turn.awaits_commit and not turn.commit_id for turn in turns)
        is_answered = any(not response.cut for response in lifecycle.responses.values())
        return is_speaking and not is_answered

    def _play(self) -> float:
        speaker, now, playback = self._speaker, self._clock.now, self._speaker.playback
        if not (self.playing and speaker.given):
            return math.inf
        source, response = self.sources.get(self.playing), self._ledger.lifecycle.responses[speaker.given]
        if response.cut or not source or self.playing not in self._ledger.conversation.causes():
            return self._end("interrupted", None)
        if not source.ended and source.ms >= AHEAD_SECONDS * 1000 and self._outlives_its_tool(self.playing):
            return self._end("interrupted", None)
        speaker.given_ms = round(source.ms) if source.ended and not source.error else 0
        while source.chunks and playback.ends_at() < now + AHEAD_SECONDS:
            speaker.add(speaker.given, source.chunks.popleft())
        if source.chunks:
            return playback.ends_at() - AHEAD_SECONDS / 2
        if source.ended:
            return self._end("failed" if source.error else "completed", source.error)
        due = max(source.fed_at, playback.ends_at()) + STALL_SECONDS
        return due if now < due else self._end("failed", _STALLED)

    def _outlives_its_tool(self, id: str) -> bool:
        """One that has failed cannot stop its hold music, and the model's answer would wait behind that for ever."""
        request = self._ledger.conversation.directions[id]
        call = self._ledger.rounds.calls.get(request.during or "")
        return bool(request.interruptible and call and call.output and call.output.status != "ok")

    def _end(self, status: str, error: Problem | None) -> float:
        id, response_id = self.playing or "", self._speaker.given or ""
        self.playing = self._speaker.given = None
        if (source := self.sources.pop(id, None)) and error:  # the rest of its words have no audio
            said = heard_share(self._speaker.given_words, ev.PlaybackCut(response_id, round(source.ms), 0))
            self._ledger.record(ev.TextRevised(response_id, said))
        self._ledger.record(ev.ResponseEnded(response_id, status, (id,), error=error, given=True))
        self._speaker.release()
        return math.inf
