"""When the listener heard each response, if it plays audio back to back from the moment that it comes.

The log gives the length of a piece of audio only at its end or its next break. Until then the piece takes no time, and
when it grows it pushes back what was queued behind it.
"""

from turnlog.core import limits
from turnlog.core.log import events as ev
from turnlog.projections.spans import Playback, Span


class Playout:
    def __init__(self) -> None:
        self.latest: dict[str, Playback] = {}  # by response, for the newest ones
        self._last: Playback | None = None

    def add(self, id: str, seq: int, at: float, from_ms: int = 0) -> Playback:
        """A response's audio begins, or goes on after a break."""
        if earlier := self.latest.pop(id, None):
            self.measure(earlier, from_ms)
        start = max(at, self._last.end) if self._last and not self._last.status else at
        piece = self.latest[id] = Playback(id, seq, start, start, from_ms=from_ms, earlier=earlier)
        if self._last:
            self._last.behind = piece
        self._last = piece
        if len(self.latest) > limits.UNPLAYED_RESPONSES:
            del self.latest[next(iter(self.latest))]
        return piece

    def measure(self, piece: Playback, to_ms: int) -> None:
        piece.end = _time_of(piece, to_ms)
        while (behind := piece.behind) and behind.start < piece.end and not behind.status:
            behind.start, behind.end = piece.end, round(piece.end + behind.seconds, 4)
            piece = behind
        if behind and behind.cut_at is not None and not piece.status:  # it was cut before this length was known
            late = max(0.0, min(piece.end - behind.start, behind.cut_at - behind.end))
            for span in filter(None, (behind, behind.unheard)):
                span.start, span.end = round(span.start + late, 4), round(span.end + late, 4)

    def cut(self, cut: ev.PlaybackCut, seq: int, at: float) -> None:
        if not (last := self.latest.get(cut.response_id)) or last.status == "cut":
            return
        pieces = last.pieces
        for piece, to_ms in zip(pieces, [*(piece.from_ms for piece in pieces[1:]), cut.audio_ms], strict=True):
            if piece is last or to_ms > cut.heard_ms:
                piece.start, piece.cut_at, piece.status = min(piece.start, at), at, "cut"
                self.measure(piece, cut.heard_ms)
                if to_ms > cut.heard_ms:
                    piece.unheard = Span(piece.id, seq, piece.end, _time_of(piece, to_ms), "unheard")

    def stop(self, known_until: float, at: float) -> None:
        """The process has gone."""
        for piece in (piece for last in self.latest.values() for piece in last.pieces):
            if piece.end > known_until and not piece.status:
                piece.start, piece.end, piece.status = min(piece.start, at), min(piece.end, at), "stopped"


def _time_of(piece: Playback, ms: int) -> float:
    return round(piece.start + max(0, ms - piece.from_ms) / 1000, 4)
