"""How much of each response the listener has heard.

Audio arrives faster than it plays, so a response that has ended can still be cut. Until the app reports a position,
the clock estimates one, as if audio were played back to back from the moment it came.
"""

import math
from collections.abc import Collection, Container
from dataclasses import dataclass

from turnlog.core import limits
from turnlog.core.log.events import PlaybackCut
from turnlog.core.log.values import Clock

_PAUSE_SECONDS = 0.25  # the last audio before a tool call can trail the call
_LAG_SECONDS = 2  # of a player behind the clock
BREAK_SECONDS = 0.25  # less is jitter, which a player's buffer may hide; but short gaps add up


@dataclass(slots=True)
class _Track:
    received_ms: float = 0
    ends_at: float = 0
    reported_ms: int = 0
    gaps: float = 0  # seconds in which the listener had none of it, since its last break
    pauses: tuple[tuple[float, float], ...] = ()  # where and when it gave way to another, as to a tool's given filler

    def stops(self) -> tuple[tuple[float, float], ...]:
        return (*self.pauses, (self.received_ms, self.ends_at))


class Playback:
    def __init__(self, clock: Clock, open_responses: Container[str]) -> None:
        self._clock = clock
        self._open = open_responses
        self._tracks: dict[str, _Track] = {}
        self._ends_at = 0.0
        self._app_reports = False
        self._fed_at = self._reported_at = 0.0
        self.remote: dict[str, float] = {}  # in the provider's own buffer, in order, and when each starts to play

    def add(self, response_id: str, ms: float) -> int:
        """Returns where in the response the new audio ends."""
        track, now = self._tracks.get(response_id), self._clock.now
        if track is None:
            self._forget_finished()
            ahead = next(reversed(self._tracks.values()), _Track())  # its gaps put this one off too
            self._tracks[response_id] = track = _Track(gaps=ahead.gaps if ahead.ends_at > now else 0)
        elif track.ends_at < self._ends_at:
            track.pauses, track.gaps = (*track.pauses, (track.received_ms, track.ends_at)), 0
        elif track.ends_at < now:
            track.gaps = 0 if self.has_broken_off(response_id) else track.gaps + now - track.ends_at
        self._fed_at = now
        track.ends_at = self._ends_at = (self._ends_at if self._ends_at > now else now) + ms / 1000
        track.received_ms += ms
        return int(track.received_ms)

    def report(self, response_id: str, played_ms: int) -> None:
        self._app_reports = True
        if not (track := self._tracks.get(response_id)):
            return
        if played_ms > track.reported_ms:
            track.reported_ms, self._reported_at = played_ms, self._clock.now
        reached = next((at for ms, at in track.pauses if played_ms <= ms), track.ends_at)
        for id, other in list(self._tracks.items()):  # audio plays in the order that it came
            if other.ends_at < reached and id not in self._open:
                del self._tracks[id]
            elif over := [ms for ms, at in other.stops() if at < reached]:
                other.reported_ms = max(other.reported_ms, int(over[-1]))

    def is_playing(self, response_id: str) -> bool:
        return response_id in self.remote or (response_id in self._tracks and self._is_unfinished(response_id))

    def has_broken_off(self, response_id: str) -> bool:
        """More of its audio would not follow on from what the listener has."""
        if (track := self._tracks.get(response_id)) is None:
            return False
        return track.ends_at < self._ends_at or track.gaps + self._clock.now - track.ends_at > BREAK_SECONDS

    def position(self, response_id: str) -> PlaybackCut | None:
        """Where a cut would fall now. `None` if it is not playing."""
        if response_id in self.remote:
            return PlaybackCut(response_id, int(max(0, self._clock.now - self.remote[response_id]) * 1000), 0)
        if not self.is_playing(response_id):
            return None
        return PlaybackCut(response_id, self._heard(track := self._tracks[response_id]), int(track.received_ms))

    def ends_at(self, response_id: str | None = None) -> float:
        """By the clock: that response, or else all audio so far."""
        return track.ends_at if (track := self._tracks.get(response_id or "")) else self._ends_at

    def last_sign_at(self, response_id: str | None = None) -> float:
        """A player that has fallen behind the clock is still at work for as long as it reports."""
        return max(self.ends_at(response_id), self._reported_at)

    def finishes_at(self, paused: Container[str]) -> float | None:
        """When all audio so far will have been played: `None` if it has, infinity if only news can tell.

        The `paused` responses wait for a tool. Some providers keep them open meanwhile, and the tool may be the asker.
        """
        unheard, still_open = self.unheard(), [id for id in self._tracks if id in self._open]
        if self.remote or (unheard and self._app_reports) or any(id not in paused for id in still_open):
            return math.inf
        end = max(self._ends_at if unheard else 0, self._fed_at + _PAUSE_SECONDS if still_open else 0)
        return end if unheard or end > self._clock.now else None

    def stop(self) -> None:
        """The listener is gone, so the clock plays no more."""
        self._clock = Clock(self._clock.now)

    def unheard(self, elsewhere: Collection[str] = ()) -> list[PlaybackCut]:
        """How far the listener got in each response of which there is more, here or `elsewhere`."""
        tracks = self._tracks | {id: _Track() for id in elsewhere if id not in self._tracks}
        cuts = (PlaybackCut(id, self._heard(track), int(track.received_ms)) for id, track in tracks.items())
        return [cut for cut in cuts if cut.heard_ms < cut.audio_ms or cut.response_id in elsewhere]

    def cut(self, speaking: Collection[str], played_ms: int | None) -> list[PlaybackCut]:
        """Stop everything. `played_ms` is the app's word on the response that is playing."""
        tracks = self._unfinished()
        if played_ms is not None and not tracks:
            tracks = self._lagging(has_moved_on=bool(speaking))
        cuts = {id: PlaybackCut(id, 0, 0) for id in speaking}
        cuts |= {cut.response_id: cut for cut in self.remote_cuts(played_ms)}
        for id, track in tracks.items():
            heard, received = self._heard(track) if played_ms is None else played_ms, int(track.received_ms)
            if heard < received or id in self._open:
                cuts[id] = PlaybackCut(id, min(heard, received), received)
            played_ms = None if played_ms is None else 0
        self._tracks, self._ends_at, self.remote = {}, 0, {}
        return list(cuts.values())

    def _lagging(self, *, has_moved_on: bool) -> dict[str, _Track]:
        """The last response, if only the clock says that it is over and the app's player may still be at it."""
        last = list(self._tracks.items())[-1:] * (not self._app_reports)
        earliest = self._clock.now - _LAG_SECONDS if has_moved_on else -math.inf
        return {id: track for id, track in last if track.ends_at > earliest}

    def remote_cuts(self, played_ms: int | None = None) -> list[PlaybackCut]:
        """Of the response that the provider is playing, and of those behind it."""
        now, cuts = self._clock.now, list[PlaybackCut]()
        for id, since in self.remote.items():
            if since <= now:
                cuts = [PlaybackCut(id, int((now - since) * 1000) if played_ms is None else played_ms, 0)]
            else:
                cuts.append(PlaybackCut(id, 0, 0))
        return cuts

    def _heard(self, track: _Track) -> int:
        if self._app_reports:
            return track.reported_ms
        heard = 0.0
        for ms, at in track.stops():
            heard = max(heard, ms - round(max(0.0, at - self._clock.now) * 1000, 3))
            if at > self._clock.now:
                break
        return int(heard)

    def _is_unfinished(self, id: str) -> bool:
        return id in self._open or self._heard(self._tracks[id]) < int(self._tracks[id].received_ms)

    def _unfinished(self) -> dict[str, _Track]:
        return {id: track for id, track in self._tracks.items() if self._is_unfinished(id)}

    def _forget_finished(self) -> None:
        """Responses play in order, so this need not look behind the first that is unfinished."""
        while self._tracks:
            if self._is_unfinished(first := next(iter(self._tracks))) and len(self._tracks) < limits.UNPLAYED_RESPONSES:
                return
            del self._tracks[first]
