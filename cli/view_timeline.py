"""The bars of the timeline's lanes."""

from collections.abc import Mapping

from msgspec import Struct

from turnlog.core import events as ev
from turnlog.core.log import Fold, Record, apply, on
from turnlog.core.values import Commit, Json, Message
from turnlog.projections.obligations import Obligations

LANES = ("User", "Model", "Playback", "Tools", "Obligations", "Connection")
_ROWS = 4  # of one lane; more bars than this at once overlap
_LABEL_CHARS = 120
_DEBTS = {"input": "reply to input", "speech": "reply to speech", "tool": "reply to tool", "response": "unasked reply"}


class Bar(Struct, omit_defaults=True):
    seq: int  # the record that began it
    start: float
    end: float
    label: str
    id: str = ""
    status: str = ""
    row: int = 0


class Timeline(Fold):
    def __init__(self, obligations: Obligations) -> None:
        self._obligations = obligations
        self._bars: dict[str, list[Bar]] = {lane: [] for lane in LANES}
        self._open: dict[tuple[str, str], Bar] = {}
        self._owed: list[str] = []
        self._played: dict[str, Bar] = {}
        self._unheard: list[Bar] = []
        self._tool_names: dict[str, str] = {}
        self._model = ""
        self._seq = 0

    def note(self, record: Record) -> None:
        """Call this after the projections have applied the record."""
        self._seq, self.at = record.seq, record.at
        apply([self], record)
        if (owed := self._obligations.open_ids) != self._owed:
            for id in set(self._owed).difference(owed):
                self._end("Obligations", id, self._obligations.settled[id].status)
            for debt in self._obligations.owed:
                if ("Obligations", debt.id) not in self._open:
                    self._begin("Obligations", debt.id, _DEBTS.get(debt.kind, debt.kind))
            self._owed = owed

    def data(self, words: Mapping[str, str]) -> list[Json]:
        """`words` has what was said in each turn and response."""
        for lane, id in list(self._open):
            self._end(lane, id, "open")
        for lane in ("User", "Playback", "Model"):
            for bar in self._bars[lane]:
                spoken = lane == "Model" and bar.id in self._played
                bar.label = bar.label if spoken else words.get(bar.id, "")[:_LABEL_CHARS] or bar.label
        lanes = {name: {"name": name, "rows": _stack(bars), "bars": bars} for name, bars in self._bars.items()}
        lanes["Playback"]["bars"] = self._unheard + self._bars["Playback"]  # first, so that they lie beneath
        return list(lanes.values())

    def _mark(self, lane: str, id: str, label: str, status: str = "") -> Bar:
        self._bars[lane].append(bar := Bar(self._seq, self.at, self.at, label[:_LABEL_CHARS], id, status))
        return bar

    def _begin(self, lane: str, id: str, label: str, status: str = "") -> None:
        self._end(lane, id)
        self._open[lane, id] = self._mark(lane, id, label, status)

    def _end(self, lane: str, id: str, status: str = "") -> None:
        if bar := self._open.pop((lane, id), None):
            bar.end, bar.status = self.at, bar.status or status

    # The user

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if isinstance(event.content, Message) and event.content.role != "assistant":
            self._mark("User", event.id, event.content.text or "image")
        elif isinstance(event.content, Commit):
            self._mark("User", event.id, "commit")

    @on(ev.InputJoined)
    def _committed(self, event: ev.InputJoined) -> None:
        self._end("User", event.turn_id or "")

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self._begin("User", event.turn_id, "speech")

    @on(ev.TranscriptExtended, ev.TranscriptRevised)
    def _transcribed(self, event: ev.TranscriptExtended | ev.TranscriptRevised) -> None:
        if bar := self._open.get(("User", event.turn_id)):
            bar.end = self.at

    @on(ev.TranscriptEnded)
    def _transcript_ended(self, event: ev.TranscriptEnded) -> None:
        """Where the provider gives no end of speech, the last piece of transcript is the nearest thing."""
        self._open.pop(("User", event.turn_id), None)

    @on(ev.SpeechStopped, ev.SpeechAbandoned)
    def _speech_ended(self, event: ev.SpeechStopped | ev.SpeechAbandoned) -> None:
        self._end("User", event.turn_id, "abandoned" if isinstance(event, ev.SpeechAbandoned) else "")

    # The model

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._begin("Model", event.response_id, "backend" if event.backend else "generating")

    @on(ev.AudioBegan)
    def _audio_began(self, event: ev.AudioBegan) -> None:
        if event.response_id not in self._played:
            busy_until = max((bar.end for bar in self._bars["Playback"][-_ROWS:]), default=0)
            self._played[event.response_id] = bar = self._mark("Playback", event.response_id, "audio")
            bar.start = bar.end = max(self.at, busy_until)

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        self._end("Model", event.response_id, event.status)
        if (bar := self._played.get(event.response_id)) and bar.status != "cut":
            # Audio that does not pass through us has no known length.
            bar.end = round(bar.start + event.audio_ms / 1000, 4) if event.audio_ms else max(bar.start, self.at)

    @on(ev.PlaybackCut)
    def _playback_cut(self, event: ev.PlaybackCut) -> None:
        if (bar := self._played.get(event.response_id)) and bar.status != "cut":
            bar.start = min(bar.start, self.at)
            bar.end, bar.status = round(bar.start + event.heard_ms / 1000, 4), "cut"
            if event.audio_ms > event.heard_ms:
                end = round(bar.start + event.audio_ms / 1000, 4)
                self._unheard.append(Bar(self._seq, bar.end, end, "not heard", bar.id, "unheard"))

    # Tools

    @on(ev.CallAssembled)
    def _called(self, event: ev.CallAssembled) -> None:
        if bar := self._open.get(("Model", event.response_id)):
            bar.label = f"calls {event.name}"[:_LABEL_CHARS]
        self._tool_names[event.call_id] = event.name

    @on(ev.ApprovalRequested)
    def _approval_requested(self, event: ev.ApprovalRequested) -> None:
        self._begin("Tools", event.call_id, f"approval of {event.name}")

    @on(ev.ToolStarted)
    def _tool_started(self, event: ev.ToolStarted) -> None:
        self._begin("Tools", event.call_id, self._tool_names.get(event.call_id, "tool"))

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        if ("Tools", event.call_id) not in self._open:
            self._begin("Tools", event.call_id, event.name)
        self._end("Tools", event.call_id, event.status)

    # The connection

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._model = event.setup.model
        if not self._bars["Connection"]:
            self._begin("Connection", "", "connecting", "connecting")

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._begin("Connection", "", self._model + (", resumed" if event.resumed else ""))

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self._begin("Connection", "", f"{event.reason} {event.close_code or ''}".strip(), "down")

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        self._end("Connection", "")
        if event.error:
            self._mark("Connection", "", str(event.error), "failed")


def _stack(bars: list[Bar]) -> int:
    """Give each bar the first row that is free, and return the number of rows."""
    ends = [0.0]
    for bar in bars:
        if min(ends) > bar.start and len(ends) < _ROWS:
            ends.append(0.0)
        bar.row = next((row for row, end in enumerate(ends) if end <= bar.start), ends.index(min(ends)))
        ends[bar.row] = max(ends[bar.row], bar.end)
    return len(ends)
