"""What went on when: the call as spans. Latency, `--explain`, traces and the viewer are views of it.

`Timeline` keeps the spans that are open, and hands each to `done` once it is over. A reader that empties `done` as it
goes can follow a live call. `Debts` does the same for obligations, and needs the session's own fold of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

from turnlog.core import limits
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Content, Json, Problem, Setup
from turnlog.projections.obligations import Obligation, Obligations, Reply

_QUEUED_REPLIES = 4  # how far back to look for audio that a new reply has to wait behind


@dataclass
class Span:
    id: str
    seq: int  # the record that began it
    start: float
    end: float  # while it is open, the latest time at which it is known to have gone on
    status: str = ""  # `open` if the log ended first

    @property
    def seconds(self) -> float:
        return round(self.end - self.start, 4)


@dataclass(kw_only=True)
class Input(Span):
    content: Content
    respond: bool


@dataclass
class Speech(Span):
    """Where the provider gives no end of speech, the last piece of transcript is the nearest thing."""

    over: bool = False
    transcribed: bool = False
    stopped_at: float | None = None  # by the provider's own word


@dataclass
class Wait(Span):
    """From the end of speech, or from a send, to the first audio (or text) that answers it."""

    inferred: bool = False


@dataclass(kw_only=True)
class Response(Span):
    started: ev.ResponseStarted
    setup: Setup
    asked_at: float
    first_chunk_at: float | None = None
    has_output: bool = False  # other than reasoning
    calls: list[str] = field(default_factory=list)
    last_tool: str = ""
    waits: dict[str, Wait] | None = None  # each prompt's, as they stood when the caller first got something
    ended: ev.ResponseEnded | None = None


@dataclass
class Playback(Span):
    """It is in `done` from its start, since a cut can shorten it at any later time."""

    unheard: Span | None = None


@dataclass
class Call(Span):
    name: str = "tool"
    arguments: Json | None = None
    steps: list[Span] = field(default_factory=list)  # each is an `approval` or a `run`; a crash can repeat a run
    result: ev.ToolFinished | None = None

    @property
    def runs(self) -> list[Span]:
        return [step for step in self.steps if step.id == "run"]


@dataclass
class Connection(Span):
    """Its id is the model. Its status is `connecting`, `down` or `failed` unless it was up."""

    cause: ev.ConnectionOpened | ev.ConnectionDropped | Problem | None = None
    works: bool = False
    over: bool = False


class Outage(Span):
    """From a drop until the next connection was ready, over any failed dials. Its id is the drop's reason."""


S = TypeVar("S", bound=Span)


class Timeline(Fold):
    def __init__(self) -> None:
        self.done: list[Span] = []
        self.setup = Setup(model="")
        self.speech: dict[str, Speech] = {}  # until its transcript has ended
        self.speaking: set[str] = set()
        self.responses: dict[str, Response] = {}
        self.calls: dict[str, Call] = {}
        self.connection: Connection | None = None  # the latest
        self._seq = 0
        self._playback: dict[str, Playback] = {}
        self._was_connected = False
        self._outage: Outage | None = None
        self._asked_at: dict[str, float] = {}
        self._waiting: dict[str, Wait] = {}  # prompts that are not yet answered aloud
        self._unstopped: set[str] = set()  # turns whose wait starts anew with each piece of transcript
        self._behind: dict[str, ev.Causes] = {}  # the prompts that a silent response or its call goes back to

    def add(self, record: Record) -> None:
        self._seq, self.at = record.seq, record.at
        apply([self], record)

    def finish(self) -> list[Span]:
        """End what is open at the last record's time, and return `done`."""
        for response in list(self.responses.values()):
            self._end_response(response, response.started.answers, "open")
        for id in list(self.speech):
            self._stop_speech(id, "open")
            self.done.append(self.speech.pop(id))
        for call in list(self.calls.values()):
            self._end_call(call, "open")
        self._end_connection("open")
        return self.done

    def _end(self, span: S, status: str = "") -> S:
        span.end, span.status = self.at, span.status or status
        return span

    def _here(self, id: str) -> tuple[str, int, float, float]:
        return id, self._seq, self.at, self.at

    # The user

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        self.done.append(Input(*self._here(event.id), content=event.content, respond=event.respond))
        if event.respond:
            self._waiting[event.id] = Wait(*self._here(event.id))

    @on(ev.InputJoined)
    def _committed(self, event: ev.InputJoined) -> None:
        if event.turn_id:  # the commit stands for its turn
            self._stop_speech(event.turn_id)
            self._stop_waiting(event.turn_id)

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self.speech.setdefault(event.turn_id, Speech(*self._here(event.turn_id)))
        self.speaking.add(event.turn_id)
        self._unstopped.add(event.turn_id)

    @on(ev.TranscriptExtended, ev.TranscriptRevised)
    def _transcribed(self, event: ev.TranscriptExtended | ev.TranscriptRevised) -> None:
        if (speech := self.speech.get(event.turn_id)) and not speech.over:
            speech.end = self.at
        if event.turn_id in self._unstopped:
            self._waiting[event.turn_id] = Wait(*self._here(event.turn_id), inferred=True)

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        id = event.turn_id
        self._stop_speech(id)
        if id in self.speech:
            self.speech[id].stopped_at = self.at
        self.speaking.discard(id)
        self._unstopped.discard(id)
        self._waiting[id] = Wait(*self._here(id))

    @on(ev.TranscriptEnded, ev.SpeechAbandoned)
    def _turn_ended(self, event: ev.TranscriptEnded | ev.SpeechAbandoned) -> None:
        if isinstance(event, ev.SpeechAbandoned):
            self._stop_speech(event.turn_id, "abandoned")
            self._stop_waiting(event.turn_id)
            self.speaking.discard(event.turn_id)
        if speech := self.speech.pop(event.turn_id, None):
            speech.transcribed = True
            self.done.append(speech)

    def _stop_speech(self, id: str, status: str = "") -> None:
        if (speech := self.speech.get(id)) and not speech.over:
            self._end(speech, status).over = True

    def _stop_waiting(self, prompt: str) -> None:
        self._waiting.pop(prompt, None)
        self._unstopped.discard(prompt)

    # The model

    @on(ev.ReplyRequested)
    def _requested(self, event: ev.ReplyRequested) -> None:
        self._asked_at.update(dict.fromkeys(event.causes, self.at))

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        id = event.response_id
        asked_at = max((self._asked_at.pop(c) for c in event.answers if c in self._asked_at), default=self.at)
        self.responses[id] = Response(*self._here(id), started=event, setup=self.setup, asked_at=asked_at)
        if self.connection:
            self.connection.works = True  # a capture may begin after the handshake

    @on(ev.TextGenerated, ev.AudioBegan, ev.ArgumentsStreamed)
    def _output(self, event: ev.TextGenerated | ev.AudioBegan | ev.ArgumentsStreamed) -> None:
        id, channel = event.response_id, getattr(event, "channel", None)
        is_audio = isinstance(event, ev.AudioBegan)
        if is_audio and id not in self._playback:
            self._begin_playback(id)
        if response := self._chunk_of(id):
            response.has_output |= channel != "reasoning"
            if response.waits is None and (is_audio or (channel == "text" and self.setup.output != "audio")):
                response.waits = {p: replace(wait, end=self.at) for p, wait in self._waiting.items()}

    def _chunk_of(self, id: str) -> Response | None:
        if (response := self.responses.get(id)) and response.first_chunk_at is None:
            response.first_chunk_at = self.at
        return response

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        if response := self.responses.get(event.response_id):
            response.ended = event
            self._end_response(response, event.answers or response.started.answers, event.status)
        if (played := self._playback.get(event.response_id)) and played.status != "cut":
            # Audio that does not pass through us has no known length.
            played.end = _after(played.start, event.audio_ms) if event.audio_ms else max(played.start, self.at)

    def _end_response(self, response: Response, answers: ev.Causes, status: str) -> None:
        """A wait is known only now, since the end has the last word on what was answered. A filler ends one too."""
        self.done.append(self._end(self.responses.pop(response.id), status))
        prompts = tuple(dict.fromkeys(prompt for cause in answers for prompt in self._behind.get(cause, (cause,))))
        if response.waits is None:
            self._behind.update(dict.fromkeys([response.id, *response.calls], prompts))
            return
        for prompt in prompts:
            if prompt in self._waiting and prompt in response.waits:
                self.done.append(response.waits[prompt])
            self._stop_waiting(prompt)

    def _begin_playback(self, id: str) -> None:
        start = max([self.at, *(played.end for played in islice(reversed(self._playback.values()), _QUEUED_REPLIES))])
        self._playback[id] = Playback(id, self._seq, start, start)
        self.done.append(self._playback[id])
        if len(self._playback) > limits.UNPLAYED_RESPONSES:
            del self._playback[next(iter(self._playback))]

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        if (played := self._playback.get(event.response_id)) and played.status != "cut":
            played.start = min(played.start, self.at)
            played.end, played.status = _after(played.start, event.heard_ms), "cut"
            if event.audio_ms > event.heard_ms:
                played.unheard = Span(played.id, self._seq, played.end, _after(played.start, event.audio_ms), "unheard")

    # Tools

    def _call(self, id: str) -> Call:
        return self.calls.setdefault(id, Call(*self._here(id)))

    @on(ev.CallAssembled, ev.CallRepeated)
    def _called(self, event: ev.CallAssembled | ev.CallRepeated) -> None:
        if response := self.responses.get(event.response_id):
            response.calls.append(event.call_id)
        if isinstance(event, ev.CallAssembled):
            call = self._call(event.call_id)
            call.name, call.arguments = event.name, event.arguments
            if response := self._chunk_of(event.response_id):
                response.last_tool = event.name

    @on(ev.ApprovalRequested, ev.ToolStarted)
    def _stepped(self, event: ev.ApprovalRequested | ev.ToolStarted) -> None:
        if steps := self._call(event.call_id).steps:
            self._end(steps[-1])
        steps.append(Span(*self._here("run" if isinstance(event, ev.ToolStarted) else "approval")))

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        call = self._call(event.call_id)
        call.name, call.result = event.name, event
        call.steps = call.steps or [Span(*self._here("result"))]
        self._end_call(call, event.status)

    def _end_call(self, call: Call, status: str) -> None:
        if call.steps:
            self._end(call.steps[-1], status)
        self.done.append(self._end(self.calls.pop(call.id), status))

    # The connection

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self.setup = event.setup
        if not self.connection or self.connection.over:
            self._begin_connection("connecting", None)

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._begin_connection("", event)
        if self._outage:
            self.done.append(self._end(self._outage))
        self._was_connected, self._outage = True, None

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self._begin_connection("down", event)
        self.speaking.clear()
        if self._was_connected:
            self._outage = self._outage or Outage(*self._here(event.reason))

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        self._end_connection()
        if event.error:
            self.done.append(Connection(*self._here(self.setup.model), "failed", event.error))

    def _begin_connection(self, status: str, cause: ev.ConnectionOpened | ev.ConnectionDropped | None) -> None:
        self._end_connection()
        self.connection = Connection(*self._here(self.setup.model), status, cause, works=not status)

    def _end_connection(self, status: str = "") -> None:
        if self.connection and not self.connection.over:
            self.connection.over = True
            self.done.append(self._end(self.connection, status))


def _after(start: float, ms: int) -> float:
    return round(start + ms / 1000, 4)


def only(kind: type[S], spans: Iterable[Span]) -> list[S]:
    return [span for span in spans if isinstance(span, kind)]


@dataclass(kw_only=True)
class Debt(Span):
    obligation: Obligation  # as it last stood
    reply: Reply | None = None
    settled_by: Record | None = None


class Debts:
    def __init__(self, obligations: Obligations) -> None:
        self._obligations = obligations
        self.all: list[Debt] = []  # in the order in which they arose
        self.open: dict[str, Debt] = {}

    def add(self, record: Record) -> None:
        """Call this after the obligations have applied the record."""
        before, self.open = self.open, {}
        for owed in self._obligations.owed:
            if not (debt := before.pop(owed.id, None)):
                self.all.append(debt := Debt(owed.id, record.seq, owed.since, record.at, "open", obligation=owed))
            debt.obligation, debt.end, self.open[owed.id] = owed, record.at, debt
        for id, debt in before.items():
            debt.reply, debt.settled_by = self._obligations.settled[id], record
            debt.end, debt.status = record.at, debt.reply.status
