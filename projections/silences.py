"""When the caller was owed sound and heard none.

Silence is the time in which a reply was owed, less playback and less the caller's own speech. How long audio played is
known only once its response has ended, so the fold notes what is waited for as it goes, and cuts the silences out of
that whenever nothing is owed.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.projections import spans as sp
from turnlog.projections.obligations import Reply
from turnlog.projections.stages import Scene, Stage, Wait, staged

Stretch = tuple[float, float]

_TRAILING_TEXT_SECONDS = 0.5  # a transcript can lag its audio by this much with no stall in between
_UNENDED_TURN: Wait = ("provider", "the provider to end the caller's turn")
_WORK = ("approval", "tool", "connection")
_ENDINGS = {
    "sound": "until the reply began",
    "speech": "until the caller spoke again",
    "hangup": "until the call was hung up",
    "error": "until the call failed",
    "open": "until the log ends",
}
# Most of a log is these, and none of them changes what is waited for, but for a response's first output.
_FRAGMENTS = {
    ev.TextGenerated, ev.ArgumentsStreamed, ev.TranscriptExtended, ev.TranscriptRevised, ev.AudioRecorded,
    ev.FrameRecorded, ev.UsageReported, ev.RateLimitsReported, ev.FramesRead, ev.ResumptionPointSaved, ev.UnknownEvent,
}  # fmt: skip


class Silence(Struct, frozen=True):
    start: float
    seconds: float
    stages: tuple[Stage, ...]  # what was waited for meanwhile; their seconds add up to the whole
    # `sound`; `speech`, the caller's; `hangup` or `error`, with the call; `open`, with the log; or the status of a
    # reply that was settled without a sound, such as `timed_out`
    ended: str
    owed: tuple[str, ...] = ()  # the obligations that were open when it began, oldest first


class _Owing(NamedTuple):
    """A stretch in which something was owed throughout."""

    changes: list[tuple[float, int, Wait]]
    owed: list[tuple[float, list[str]]]
    end: float
    ended: str
    last_reply: tuple[float, str]  # when the last that was no cough was settled, and how


class Silences:
    """Give it each record. A reader that empties `done` as it goes can follow a live call.

    It has folded `projections`, `timeline` and `replies` too, so a reader that wants those needs no second pass.
    """

    def __init__(self) -> None:
        self._scene = Scene()
        self.projections, self.timeline = self._scene.projections, self._scene.timeline
        self.done: list[Silence] = []
        self.replies: list[Reply] = []  # as `Replay.replies`
        self._obligations = self.projections.obligations
        self._obligations.settlements = []
        self._changes: list[tuple[float, int, Wait]] = []
        self._owed: list[tuple[float, list[str]]] = []
        self._over: list[_Owing] = []
        self._still_owed: dict[str, float] = {}  # by response, since when something has been owed that outlasts it
        self._last_reply = (0.0, "")
        self._awaits_output = False
        self._unnoted: Record | None = None  # the records of one step share a time, so only the last needs a look

    def add(self, record: Record) -> None:
        if self._unnoted and record.at != self._unnoted.at:
            self._note(self._unnoted)
        self._scene.add(record)
        event = record.event
        if type(event) in _FRAGMENTS and not self._awaits_output:
            return
        if isinstance(event, ev.ConnectionDropped):
            for changes in (self._changes, *(owing.changes for owing in self._over[-1:])):
                self._scene.reblame(record, changes)
        elif isinstance(event, ev.ResponseEnded) and self._obligations.causes():
            self._still_owed.setdefault(event.response_id, self._owed_since())
        elif isinstance(event, ev.ResponseStarted | ev.InputQueued) and self._owes_given_audio():
            self._still_owed |= dict.fromkeys(self.timeline.responses, self._owed_since())
        self._unnoted = record if self._obligations.open_ids else None
        outcome = ""  # it stays empty for a cough, to which no answer turned out to be owed
        if settlements := self._obligations.settlements:
            for _, reply, is_announced in settlements:
                if is_announced:
                    self.replies.append(reply)
                outcome = reply.status if is_announced or reply.status != "silent" else ""
                if outcome:
                    self._last_reply = record.at, outcome
            settlements.clear()
        if self._changes and not self._unnoted:
            self._stop_owing(outcome)
        if isinstance(event, ev.SessionEnded):
            if self._over and self._over[-1].end == record.at:  # it settles what is open just before it ends
                self._over[-1] = self._over[-1]._replace(ended="error" if event.error else "hangup")
            self._cut_out()
        elif self._over and not self._unnoted and self._is_certain(self._over[-1]):
            self._cut_out()

    def finish(self) -> list[Silence]:
        """End what is open at the last record's time, and return `done`. It finishes the timeline too."""
        if self._unnoted:
            self._note(self._unnoted)
        self.timeline.finish()
        if self._changes:
            self._stop_owing("open")
        self._cut_out()
        return self.done

    def _owes_given_audio(self) -> bool:
        """That may be settled ahead of a response that it waited for."""
        return any(said.given and id in self._obligations.causes() for id, said in self._obligations.directions.items())

    def _owed_since(self) -> float:
        """Not by cause: a call is younger than the question that waits on it."""
        return min((each.since for each in self._obligations.owed if each.waits_on), default=self.timeline.at)

    def _note(self, record: Record) -> None:
        ids, self._unnoted = self._obligations.open_ids, None
        if not self._changes and self._over and self._over[-1].end == record.at:  # one took another's place
            self._changes, self._owed, *_ = self._over.pop()
        causes, speaking = self._obligations.causes(), self.timeline.speaking
        wait = self._scene.wait_of([cause for cause in causes if cause not in speaking] or causes)
        wait = _UNENDED_TURN if wait[0] == "speech" else wait  # the speech itself is taken out later
        self._awaits_output = wait[0] == "first_output"
        if not self._changes or self._changes[-1][2] != wait:
            self._changes.append((record.at, record.seq, wait))
        if not self._owed or self._owed[-1][1] != ids:
            self._owed.append((record.at, ids))

    def _stop_owing(self, ended: str) -> None:
        self._over.append(_Owing(self._changes, self._owed, self.timeline.at, ended, self._last_reply))
        self._changes, self._owed, self._awaits_output = [], [], False

    def _is_certain(self, last: _Owing) -> bool:
        """No later record can change it."""
        return (last.ended == "answered" or last.end < self.timeline.at) and all(map(_is_over, self.timeline.voices))

    def _cut_out(self) -> None:
        voices = self.timeline.voices
        responses = sp.only(sp.Response, voices)
        sounds = sorted(sound for each in responses for sound in _sounds(each, self._still_owed.get(each.id, math.inf)))
        given_ends = {end for each in responses if each.started.given for _, end in _sounds(each, math.inf)}
        speech = [(voice.start, voice.end) for voice in voices if isinstance(voice, sp.Speech)]
        for owing in self._over:
            for quiet in _without_sound(owing.changes[0][0], owing.end, owing.ended, sounds):
                for start, end, ended in _without_speech(*quiet, speech):
                    if not ended and start < owing.last_reply[0]:  # only a cough was left to answer after that
                        end, ended = owing.last_reply
                    stages, seconds = staged(owing.changes, start, end), round(end - start, 4)
                    follows_reply = quiet[0] > owing.changes[0][0] and quiet[0] not in given_ends
                    follows_reply &= not any(start < each.playback.start <= end for each in responses if each.playback)
                    if ended and seconds and not _is_aftermath(stages, ended, follows_reply=follows_reply):
                        owed = owing.owed[bisect.bisect(owing.owed, start, key=lambda each: each[0]) - 1][1]
                        self.done.append(Silence(start, seconds, stages, ended, tuple(owed)))
        self._over, self._still_owed = [], {}
        now = self.timeline.at
        voices[:] = [v for v in voices if isinstance(v, sp.Response) and v.playback and v.playback.end > now]


def _is_aftermath(stages: Iterable[Stage], ended: str, *, follows_reply: bool) -> bool:
    """The caller had heard the answer, and only turnlog did not yet know that it was all."""
    kinds = {stage.kind for stage in stages}
    return kinds == {"playback"} or (ended == "answered" and follows_reply and kinds.isdisjoint(_WORK))


def _is_over(voice: sp.Speech | sp.Response) -> bool:
    return voice.over or voice.transcribed if isinstance(voice, sp.Speech) else bool(voice.ended and not voice.withheld)


def _sounds(response: sp.Response, still_owed_since: float) -> Iterator[Stretch]:
    """Text counts as sound while it comes, if it is the output or all that is seen of an attached call."""
    played, text, ended = response.playback, response.text, response.ended
    if played:
        for piece in played.pieces:
            if ended is None and piece is played:
                end = response.end  # the log ends before it says how much audio there was
            elif piece.cut_at is not None and piece.unheard and piece.end > piece.start:
                end = min(piece.cut_at, piece.unheard.end)
            else:
                end = piece.end
            if end > piece.start:
                yield piece.start, end
    elif text and (response.setup.output != "audio" or response.setup.call_id):
        yield text.start, (end := text.end)
    else:
        return
    if ended and ended.final and ended.status == "completed" and not (response.calls or ended.given):
        # All had been said, however long the provider took to say so. After filler it has not.
        stalled = text and text.end > end + _TRAILING_TEXT_SECONDS
        if (said_at := text.end if text and stalled else end) <= (until := min(response.end, still_owed_since)):
            yield said_at, until


def _without_sound(start: float, end: float, ended: str, sounds: list[Stretch]) -> Iterator[tuple[float, float, str]]:
    for began, stopped in sounds:
        if began > end:
            break
        if began > start:
            yield start, began, "sound"
        start = max(start, stopped)
    if start < end:
        yield start, end, ended


def _without_speech(start: float, end: float, ended: str, speech: list[Stretch]) -> Iterator[tuple[float, float, str]]:
    """Speech that is shorter than the silence before it, such as "Hello?", does not end that silence."""
    for began, stopped in speech:
        if began >= end:
            break
        if stopped - began >= began - start:
            if began > start:
                yield start, began, "speech"
            start = max(start, stopped)
    if start < end:
        yield start, end, ended


def ending(silence: Silence) -> str:
    """How it ended, in words."""
    return _ENDINGS.get(silence.ended, f"until the reply was settled as {silence.ended.replace('_', ' ')}")


def silences(records: Iterable[Record]) -> tuple[Silence, ...]:
    fold = Silences()
    for record in records:
        fold.add(record)
    return tuple(fold.finish())
