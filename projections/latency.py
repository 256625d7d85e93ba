"""Where the time went."""

from collections.abc import Iterable

from msgspec import Struct

from turnlog.core import events as ev
from turnlog.core.log import Fold, Record, apply, on


class Span(Struct, frozen=True):
    id: str
    start: float
    seconds: float


class Latency(Struct, frozen=True):
    replies: tuple[Span, ...]  # from the end of speech, or from a send, to the first audio (or text) that answers it
    tools: tuple[Span, ...]
    reconnects: tuple[Span, ...]  # from a drop until the next connection was ready; the id is the drop's reason


class _Stopwatches(Fold):
    def __init__(self) -> None:
        self.replies: list[Span] = []
        self.tools: list[Span] = []
        self.reconnects: list[Span] = []
        self._speaks = True
        self._prompts: dict[str, float] = {}  # not yet answered aloud, and since when
        self._behind: dict[str, ev.Causes] = {}  # the prompts that a response or a call goes back to
        self._running: dict[str, float] = {}
        self._drop: tuple[str, float] | None = None

    def _span(self, id: str, start: float) -> Span:
        return Span(id, start, round(self.at - start, 4))

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._speaks = event.setup.output == "audio"

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if event.respond:
            self._prompts[event.id] = self.at

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        self._prompts[event.turn_id] = self.at

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._behind[event.response_id] = tuple(p for cause in event.answers for p in self._behind.get(cause, (cause,)))

    @on(ev.CallAssembled)
    def _called(self, event: ev.CallAssembled) -> None:
        self._behind[event.call_id] = self._behind.get(event.response_id, ())

    @on(ev.AudioBegan, ev.TextGenerated)
    def _output(self, event: ev.AudioBegan | ev.TextGenerated) -> None:
        if isinstance(event, ev.AudioBegan) or (not self._speaks and event.channel == "text"):
            for prompt in self._behind.get(event.response_id, ()):
                if prompt in self._prompts:
                    self.replies.append(self._span(prompt, self._prompts.pop(prompt)))

    @on(ev.ToolStarted)
    def _tool_started(self, event: ev.ToolStarted) -> None:
        self._running[event.call_id] = self.at

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        if event.call_id in self._running:
            self.tools.append(self._span(event.call_id, self._running.pop(event.call_id)))

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self._drop = self._drop or (event.reason, self.at)

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        if self._drop:
            self.reconnects.append(self._span(*self._drop))
            self._drop = None


def latency(records: Iterable[Record]) -> Latency:
    watches = _Stopwatches()
    for record in records:
        apply([watches], record)
    return Latency(tuple(watches.replies), tuple(watches.tools), tuple(watches.reconnects))
