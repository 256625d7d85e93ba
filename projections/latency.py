"""Where the time went."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from turnlog.core import events as ev
from turnlog.core.log import Fold, Record, apply, on


class Span(Struct, frozen=True):
    id: str
    start: float
    seconds: float
    inferred: bool = False  # the provider gave no end of speech, so it starts at the last piece of transcript


class Latency(Struct, frozen=True):
    replies: tuple[Span, ...]  # from the end of speech, or from a send, to the first audio (or text) that answers it
    tools: tuple[Span, ...]
    reconnects: tuple[Span, ...]  # from a drop until the next connection was ready; the id is the drop's reason


@dataclass(slots=True)
class _Response:
    answers: ev.Causes
    calls: list[str] = field(default_factory=list)
    waits: dict[str, Span] | None = None  # how long each prompt had waited when its output began


class Stopwatches(Fold):
    """A reply's span is known when its response ends, since the end has the last word on what it answered."""

    def __init__(self) -> None:
        self.replies: list[Span] = []
        self.tools: list[Span] = []
        self.reconnects: list[Span] = []
        self._speaks = True
        self._prompts: dict[str, float] = {}  # not yet answered aloud, and since when
        self._unstopped: set[str] = set()
        self._behind: dict[str, ev.Causes] = {}  # the prompts that a response or a call goes back to
        self._responses: dict[str, _Response] = {}
        self._running: dict[str, float] = {}
        self._connected_once = False
        self._drop: tuple[str, float] | None = None

    def finish(self) -> Latency:
        """Also counts the responses that have begun to speak and not ended."""
        for id, response in list(self._responses.items()):
            self._close(id, response.answers)
        return Latency(tuple(self.replies), tuple(self.tools), tuple(self.reconnects))

    def _span(self, id: str, start: float) -> Span:
        return Span(id, start, round(self.at - start, 4), id in self._unstopped)

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._speaks = event.setup.output == "audio"

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if event.respond:
            self._prompts[event.id] = self.at

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self._unstopped.add(event.turn_id)

    @on(ev.TranscriptExtended, ev.TranscriptRevised)
    def _transcribed(self, event: ev.TranscriptExtended | ev.TranscriptRevised) -> None:
        if event.turn_id in self._unstopped:
            self._prompts[event.turn_id] = self.at

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        self._unstopped.discard(event.turn_id)
        self._prompts[event.turn_id] = self.at

    @on(ev.InputJoined)
    def _committed(self, event: ev.InputJoined) -> None:
        if event.turn_id:  # the commit stands for its turn
            self._forget(event.turn_id)

    @on(ev.SpeechAbandoned)
    def _abandoned(self, event: ev.SpeechAbandoned) -> None:
        self._forget(event.turn_id)

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._responses[event.response_id] = _Response(event.answers)

    @on(ev.CallAssembled, ev.CallRepeated)
    def _called(self, event: ev.CallAssembled | ev.CallRepeated) -> None:
        if response := self._responses.get(event.response_id):
            response.calls.append(event.call_id)

    @on(ev.AudioBegan, ev.TextGenerated)
    def _output(self, event: ev.AudioBegan | ev.TextGenerated) -> None:
        perceived = isinstance(event, ev.AudioBegan) or (not self._speaks and event.channel == "text")
        if perceived and (response := self._responses.get(event.response_id)) and response.waits is None:
            response.waits = {id: self._span(id, start) for id, start in self._prompts.items()}

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        if response := self._responses.get(event.response_id):
            self._close(event.response_id, event.answers or response.answers)  # a filler ends the silence too

    def _close(self, id: str, answers: ev.Causes) -> None:
        response = self._responses.pop(id)
        prompts = tuple(dict.fromkeys(prompt for cause in answers for prompt in self._behind.get(cause, (cause,))))
        if response.waits is None:
            self._behind.update(dict.fromkeys([id, *response.calls], prompts))
            return
        for prompt in prompts:
            if prompt in self._prompts and prompt in response.waits:
                self.replies.append(response.waits[prompt])
            self._forget(prompt)

    def _forget(self, prompt: str) -> None:
        self._prompts.pop(prompt, None)
        self._unstopped.discard(prompt)

    @on(ev.ToolStarted)
    def _tool_started(self, event: ev.ToolStarted) -> None:
        self._running[event.call_id] = self.at

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        if event.call_id in self._running:
            self.tools.append(self._span(event.call_id, self._running.pop(event.call_id)))

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        if self._connected_once and not self._drop:
            self._drop = (event.reason, self.at)

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._connected_once = True
        if self._drop:
            self.reconnects.append(self._span(*self._drop))
            self._drop = None


def latency(records: Iterable[Record]) -> Latency:
    watches = Stopwatches()
    for record in records:
        apply([watches], record)
    return watches.finish()
