"""The transcript of the caller's speech. Each word has its place on the timeline before it is sent."""

import re
from collections import deque

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.timeline import GRID_MS, Timeline
from turnlog.simulation.servers.truth import Item


class Caller:
    def __init__(self, line: Line, timeline: Timeline) -> None:
        self._line, self._timeline = line, timeline
        self.unsent: deque[tuple[Item, str, int]] = deque()  # each word with its turn and its start
        self.end_ms = 0

    def utter(self, turn: Item, not_before_ms: int) -> None:
        self.catch_up(leaving=0)  # one speaker's fragments come in order
        self.end_ms = max(self._timeline.grid_ms, self.end_ms, not_before_ms)
        for word in re.findall(r"\s*\S+(?:\s+$)?", turn.text) or [turn.text]:
            self.unsent.append((turn, word, self.end_ms))
            self.end_ms += GRID_MS
        self.transcribe()

    def catch_up(self, leaving: int = 1) -> None:
        """Only the caller's last fragment can come after the model has taken the turn."""
        while len(self.unsent) > leaving:
            self.transcribe()

    @move(lambda self: self.unsent, weight=6)
    def transcribe(self) -> None:
        """Send the caller's next word."""
        timeline, (turn, word, start_ms) = self._timeline, self.unsent.popleft()
        timeline.mirror_input(sound.hum_base64(GRID_MS, *timeline.audio_format))
        frame = timeline.emit(
            "session.input_transcript.delta", start_ms=start_ms, end_ms=start_ms + GRID_MS, delta=word
        )
        turn.shown = turn.shown or frame
        if (so_far := turn.transcripts[-1][1] if turn.transcripts else "") != turn.text:
            turn.transcripts.append((frame, so_far + word))
        else:
            turn.repeated = frame
        later = timeline.conversation[timeline.conversation.index(turn) + 1 :]
        self._line.trigger("E", any(isinstance(entry, Item) or entry.shown for entry in later))
