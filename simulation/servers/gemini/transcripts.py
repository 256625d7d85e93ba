"""What the caller says, and its transcript. Speech joins the conversation when it stops, or with its first text."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.line import Line
from turnlog.simulation.servers.truth import Frame, Item, Response

_STALL_SECONDS = 30


@dataclass(eq=False)
class Utterance:
    item: Item
    pieces: deque[str]  # of the transcript, still to be sent
    talked_over: Response | None = None
    transcript: str = ""
    active_at: float = 0


@dataclass
class Transcripts:
    line: Line
    speaking: Utterance | None = None
    latest: Utterance | None = None
    unfinished: deque[Utterance] = field(default_factory=deque)

    @move(lambda transcripts: transcripts.unfinished, weight=6)
    def transcribe(self) -> None:
        self._transcribe(1)

    @move(lambda transcripts: transcripts.unfinished)
    def transcribe_rest(self) -> None:
        """Send all that is left of the oldest transcript in one frame, as the newer models do."""
        self._transcribe(None)

    @move(lambda transcripts: transcripts._has_stalled(), weight=6)
    def repeat_transcript(self) -> None:
        """A server that has stalled is reported to send the transcript again before it answers."""
        if utterance := self.latest:
            self.latest = None
            utterance.item.repeated = self._send(utterance.transcript, first=True)

    def _has_stalled(self) -> bool:
        line, said = self.line, self.latest
        if (
            not said
            or self.speaking
            or said.pieces
            or not said.transcript
            or line.now - said.active_at < _STALL_SECONDS
        ):
            return False
        return not any(entry.shown for entry in line.conversation[line.conversation.index(said.item) + 1 :])

    def utter(self, text: str | None) -> Utterance:
        line = self.line
        text = f"{line.word('s')} {line.word('s')}" if text is None else text
        pieces = re.findall(r"\s*\S+", text) if line.setup.transcribes_input else []
        self.latest = Utterance(line.new_item("speech", text), deque(pieces))
        self.unfinished += [self.latest] if pieces else []
        return self.latest

    def show(self, utterance: Utterance, frame: Frame | None) -> None:
        utterance.item.shown, utterance.active_at = utterance.item.shown or frame, self.line.now
        if utterance.item not in self.line.conversation:
            self.line.join(utterance.item)

    def catch_up(self, of: Sequence[Item]) -> None:
        while self.unfinished and self.unfinished[0] is not self.speaking and self.unfinished[0].item in of:
            self.transcribe_rest()

    def _send(self, text: str, *, first: bool) -> Frame:
        lead = " " if first and not self.line.setup.model.modern else ""
        return self.line.send(frames.content(inputTranscription={"text": lead + text}))

    def _transcribe(self, count: int | None) -> None:
        if not self.unfinished:
            raise RuntimeError("No transcript is under way.")
        line, utterance = self.line, self.unfinished[0]
        text = "".join(utterance.pieces.popleft() for _ in range(count or len(utterance.pieces)))
        frame = self._send(text, first=not utterance.transcript)
        utterance.transcript += text
        utterance.item.transcripts.append((frame, utterance.transcript))
        self.show(utterance, frame)
        if not utterance.pieces:
            self.unfinished.popleft()
            line.note("E", line.conversation[-1] is not utterance.item)
            line.note("F7", any(r.words and utterance.item in r.answers for r in line.truth.responses[-1:]))
