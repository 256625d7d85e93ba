"""Turns records into spans and measurements. Every time comes from the log, none from a clock."""

from dataclasses import dataclass, field

from opentelemetry import metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue

from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.log import Fold, Record, apply, on
from turnlog.core.values import Json, Message, Problem, Setup, Usage
from turnlog.projections import entries as en
from turnlog.projections.history import History
from turnlog.projections.latency import Stopwatches

Attributes = dict[str, AttributeValue]

_PROVIDERS = {
    "gpt-live": "openai",
    "azure": "azure.ai.openai",
    "azure-gpt-live": "azure.ai.openai",
    "voice-live": "azure.ai.voice_live",
    "xai": "x_ai",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}
_USAGE_NAMES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_SECONDS_BUCKETS = [0.01 * 2**n for n in range(14)]
_TOKEN_BUCKETS = [4**n for n in range(14)]


@dataclass(slots=True)
class _Response:
    span: Span
    labels: Attributes
    began: float
    first_chunk: float | None = None
    ended: float | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(slots=True)
class _Call:
    name: str
    arguments: Json
    span: Span | None = None
    began: float = 0


class Telemetry(Fold):
    def __init__(
        self,
        started_at: float,
        content: bool,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
    ) -> None:
        self._epoch_ns = round(started_at * 1e6) * 1000
        self._tracer = trace.get_tracer("turnlog", tracer_provider=tracer_provider)
        meter = metrics.get_meter("turnlog", meter_provider=meter_provider)

        def timer(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS)

        self._durations = timer("gen_ai.client.operation.duration", "How long a response or a tool took.")
        self._first_chunks = timer("gen_ai.client.operation.time_to_first_chunk", "From a request to its first output.")
        self._waits = timer("turnlog.reply.latency", "From the end of speech, or a send, to the first sound.")
        self._outages = timer("turnlog.reconnect.duration", "From a drop until the next connection was ready.")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", "Tokens billed.", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )
        self._content = content
        self._history, self._watches = History(), Stopwatches()
        self._folds = [self._history, self._watches, self] if content else [self._watches, self]
        self._setup = Setup(model="")
        self._root: Span | None = None
        self._total = Usage()
        self._requested: dict[str, float] = {}
        self._responses: dict[str, _Response] = {}  # open, or ended and waiting for a bill
        self._calls: dict[str, _Call] = {}
        self._speech: dict[str, tuple[Span, float | None]] = {}  # and when it stopped
        self._said: dict[str, Json] = {}  # with content: the message that each cause stands for

    def add(self, record: Record) -> None:
        self.at = record.at
        apply(self._folds, record)
        self._report_stopwatches()

    def close(self) -> None:
        """End what is open at the last record's time."""
        self._watches.finish()
        self._report_stopwatches()
        for id in list(self._responses):
            self._end_response(id)
        for span, stopped in self._speech.values():
            span.end(self._ns(stopped))
        for call in self._calls.values():
            if call.span:
                call.span.end(self._ns())
        if self._root:
            # Under the conventions' names a backend would add these to the responses' own.
            self._root.set_attributes({f"turnlog.usage.{name}": n for name, n in _counts(self._total).items()})
            self._root.end(self._ns())
        self._root, self._total, self._speech, self._calls = None, Usage(), {}, {}

    def _ns(self, at: float | None = None) -> int:
        return self._epoch_ns + round((self.at if at is None else at) * 1e6) * 1000

    def _labels(self, operation: str | None = None) -> Attributes:
        provider = self._setup.model.partition(":")[0]
        labels: Attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": self._setup.model_name,
        }
        return labels | ({"gen_ai.operation.name": operation} if operation else {})

    def _start(self, name: str, attributes: Attributes, at: float, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        parent = trace.set_span_in_context(self._root) if self._root else None
        return self._tracer.start_span(name, parent, kind, attributes, start_time=self._ns(at))

    def _fail(self, span: Span, error: Problem) -> Attributes:
        """An error's message can quote the conversation."""
        span.set_status(StatusCode.ERROR, error.message if self._content else None)
        span.set_attribute("error.type", error.code)
        return {"error.type": error.code}

    def _note(self, event: ev.Event, attributes: Attributes, error: Problem | None = None) -> None:
        if self._root:
            cause: Attributes = {"error.type": error.code} if error else {}
            self._root.add_event(f"turnlog.{event.type}", attributes | cause, self._ns())

    def _report_stopwatches(self) -> None:
        watches = self._watches
        for wait in watches.replies:
            self._waits.record(wait.seconds, self._labels())
            attributes: Attributes = {"turnlog.prompt.id": wait.id, "turnlog.inferred": wait.inferred}
            self._start("turnlog.wait", attributes, wait.start).end(self._ns(wait.start + wait.seconds))
        for outage in watches.reconnects:
            reason: Attributes = {"turnlog.drop.reason": outage.id}
            self._outages.record(outage.seconds, self._labels() | reason)
            self._start("turnlog.reconnect", reason, outage.start).end(self._ns())
        watches.replies, watches.reconnects, watches.tools = [], [], []

    # The call

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._setup = setup = event.setup
        self._root = self._root or self._start("invoke_agent", self._labels("invoke_agent"), self.at)
        if self._content and setup.instructions:
            self._root.set_attribute("gen_ai.system_instructions", jsontext.as_text([_text(setup.instructions)]))

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        if self._root:
            self._root.set_attribute("turnlog.end.reason", event.reason)
            if event.error:
                self._fail(self._root, event.error)
        self.close()

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        self._note(event, {"turnlog.drop.reason": event.reason}, event.error)

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        self._note(event, {"gen_ai.response.id": event.response_id, "turnlog.heard_ms": event.heard_ms})

    @on(ev.ReplyGivenUp)
    def _given_up(self, event: ev.ReplyGivenUp) -> None:
        self._note(event, {"turnlog.status": event.status}, event.error)

    @on(ev.ProviderComplained, ev.InputRejected, ev.Blocked)
    def _went_wrong(self, event: ev.ProviderComplained | ev.InputRejected | ev.Blocked) -> None:
        self._note(event, {}, event.error)

    # The user

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if self._content and event.respond and isinstance(event.content, Message):
            self._said[event.id] = {"role": "user", "parts": [_text(event.content.text)]}

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        if event.turn_id not in self._speech:
            span = self._start("turnlog.speech", {"turnlog.prompt.id": event.turn_id}, self.at)
            self._speech[event.turn_id] = (span, None)

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        if event.turn_id in self._speech:
            self._speech[event.turn_id] = (self._speech[event.turn_id][0], self.at)

    @on(ev.TranscriptEnded, ev.SpeechAbandoned)
    def _speech_over(self, event: ev.TranscriptEnded | ev.SpeechAbandoned) -> None:
        """The transcript goes on this span, since it can come after the response that answers it."""
        if event.turn_id not in self._speech:
            return
        span, stopped = self._speech.pop(event.turn_id)
        if self._content:
            entries = reversed([*self._history.entries, *self._history.pending])
            if turn := next((e for e in entries if isinstance(e, en.UserEntry) and e.id == event.turn_id), None):
                message = {"role": "user", "parts": [_text(turn.text)]}
                span.set_attribute("gen_ai.input.messages", jsontext.as_text([message]))
        span.end(self._ns(stopped))

    # Responses

    @on(ev.ReplyRequested)
    def _reply_requested(self, event: ev.ReplyRequested) -> None:
        self._requested.update(dict.fromkeys(event.causes, self.at))

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        began = max((self._requested.pop(id) for id in event.answers if id in self._requested), default=self.at)
        labels = self._labels("chat")
        attributes = labels | {
            "gen_ai.response.id": event.response_id,
            "gen_ai.request.stream": True,
            "gen_ai.output.type": "speech" if self._setup.output == "audio" and not event.backend else "text",
        }
        span = self._start(f"chat {self._setup.model_name}", attributes, began, SpanKind.CLIENT)
        self._responses[event.response_id] = _Response(span, labels, began)

    @on(ev.AudioBegan, ev.TextGenerated, ev.ArgumentsStreamed)
    def _chunk(self, event: ev.AudioBegan | ev.TextGenerated | ev.ArgumentsStreamed | ev.CallAssembled) -> None:
        if (response := self._responses.get(event.response_id)) and response.first_chunk is None:
            response.first_chunk = seconds = round(self.at - response.began, 4)
            response.span.set_attribute("gen_ai.response.time_to_first_chunk", float(seconds))
            self._first_chunks.record(seconds, response.labels)

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        for id in [id for id, earlier in self._responses.items() if earlier.ended is not None]:
            self._end_response(id)  # a bill that has not come by now is counted for the call only
        if (response := self._responses.get(event.response_id)) is None:
            return
        span, response.ended = response.span, self.at
        span.set_attribute("gen_ai.response.finish_reasons", [event.status])
        failure = self._fail(span, event.error or Problem(event.status)) if event.status in ("failed", "lost") else {}
        self._durations.record(round(self.at - response.began, 4), response.labels | failure)
        if entry := self._history.response(event.response_id):
            if asked := [self._said[cause] for cause in event.answers if cause in self._said]:
                span.set_attribute("gen_ai.input.messages", jsontext.as_text(asked))
            span.set_attribute("gen_ai.output.messages", jsontext.as_text([_output_message(entry)]))
        if response.usage.responses or failure:
            self._end_response(event.response_id)

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        self._total += event.usage
        response, counts = self._responses.get(event.response_id or ""), _counts(event.usage)
        model: Attributes = {"gen_ai.response.model": event.model.split(":", 1)[-1]} if event.model else {}
        if "input_tokens" in counts:
            labels = (response.labels if response else self._labels("chat")) | model
            for kind in ("input", "output"):
                self._tokens.record(counts[f"{kind}_tokens"], labels | {"gen_ai.token.type": kind})
        if response and event.response_id:
            response.usage += event.usage
            response.span.set_attributes(model)
            if response.ended is not None:
                self._end_response(event.response_id)

    def _end_response(self, id: str) -> None:
        response = self._responses.pop(id)
        for name, count in _counts(response.usage).items():
            response.span.set_attribute(_USAGE_NAMES.get(name, f"turnlog.usage.{name}"), count)
        response.span.end(self._ns(response.ended))

    # Tools

    @on(ev.CallAssembled)
    def _called(self, event: ev.CallAssembled) -> None:
        self._chunk(event)
        self._calls[event.call_id] = _Call(event.name, event.arguments)

    @on(ev.ToolStarted)
    def _tool_started(self, event: ev.ToolStarted) -> None:
        if (call := self._calls.get(event.call_id)) and not call.span:
            call.span, call.began = self._tool_span(event.call_id, call.name), self.at

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        call = self._calls.pop(event.call_id, None)
        span = (call and call.span) or self._tool_span(event.call_id, event.name)
        failure = {} if event.status == "ok" else self._fail(span, Problem(event.status))
        if call and call.span:
            labels = self._labels("execute_tool") | {"gen_ai.tool.name": call.name}
            self._durations.record(round(self.at - call.began, 4), labels | failure)
        if self._content:
            result = {"type": "tool_call_response", "id": event.call_id, "response": event.output}
            self._said[event.call_id] = {"role": "tool", "parts": [result]}
            span.set_attribute("gen_ai.tool.call.result", jsontext.as_text(event.output))
            if call:
                span.set_attribute("gen_ai.tool.call.arguments", jsontext.as_text(call.arguments))
        span.end(self._ns())

    def _tool_span(self, id: str, name: str) -> Span:
        attributes: Attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": id,
            "gen_ai.tool.type": "function",
        }
        return self._start(f"execute_tool {name}", attributes, self.at)


def _counts(usage: Usage) -> dict[str, float]:
    """The counts that are not zero. By the conventions, all reasoning is part of the output."""
    counts = {name: getattr(usage, name) for name in Usage.__struct_fields__ if name != "responses"}
    thoughts = counts.pop("thought_tokens")
    counts["output_tokens"] += thoughts
    counts["reasoning_tokens"] += thoughts
    always = ("input_tokens", "output_tokens") if usage.total_tokens + thoughts else ()
    return {name: count for name, count in counts.items() if count or name in always}


def _text(text: str) -> Json:
    return {"type": "text", "content": text}


def _output_message(entry: en.AssistantEntry) -> Json:
    parts: list[Json] = []
    for part in entry.parts:
        if isinstance(part, en.ToolCall):
            parts.append({"type": "tool_call", "id": part.call_id, "name": part.name, "arguments": part.arguments})
        elif isinstance(part, en.ReasoningPart):
            parts.append({"type": "reasoning", "content": part.text})
        elif not isinstance(part, en.RejectedCallPart):
            parts.append(_text(part.text))
    return {"role": "assistant", "parts": parts, "finish_reason": entry.status}
