"""Turns records into spans and measurements. Every time comes from the log, none from a clock."""

from collections.abc import Iterable
from typing import TypeVar

from opentelemetry import metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue

from turnlog import adapters
from turnlog.core import jsontext, wording
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Content, Json, Message, Problem, Request, Usage
from turnlog.core.state.ledger import CALLERS_ROLES
from turnlog.projections import entries as en
from turnlog.projections import spans as sp
from turnlog.projections.silences import Silence, Silences
from turnlog.projections.steering import Control, Steering

Attributes = dict[str, AttributeValue]
T = TypeVar("T")

_USAGE_NAMES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_NO_BILL: tuple[Usage, Attributes] = (Usage(), {})
_SECONDS_BUCKETS = [0.01 * 2**n for n in range(14)]
_TOKEN_BUCKETS = [4**n for n in range(14)]


class Telemetry(Fold):
    """Each span of the timeline is reported whole once it is over. Only the call's own span stays open."""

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
        self._silence = timer("turnlog.silence.duration", "How long the caller was owed sound and heard none.")
        self._open_calls = meter.create_up_down_counter("turnlog.calls.open", "{call}", "Calls that are under way.")
        self._ended_calls = meter.create_counter("turnlog.calls.ended", "{call}", "Calls that have ended.")
        self._replies = meter.create_counter("turnlog.replies", "{reply}", "Replies that were settled.")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", "Tokens billed.", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )
        self._content = content
        self._silences = Silences()
        self._history, self._timeline = self._silences.projections.history, self._silences.timeline
        self._steering = Steering(self._silences.projections.obligations, self._timeline)
        self._root: Span | None = None
        self._opened_as: Attributes = {}  # the model may change, and a call must leave the count that it entered
        self._total = Usage()
        self._bills: dict[str, tuple[Usage, Attributes]] = {}  # of responses that are not yet reported
        self._unbilled: sp.Response | None = None  # it has ended, and its bill may follow
        self._said: dict[str, Json] = {}  # with content: the message that each cause stands for

    def catch_up(self, records: Iterable[Record]) -> None:
        """Take what was another process's to report. What that left open is reported here, once it is over."""
        for record in records:
            self._silences.add(record)
            self._steering.add(record)
        for done in (self._timeline.done, self._silences.done, self._silences.replies, self._steering.done):
            done.clear()

    def add(self, record: Record) -> None:
        self.at = record.at
        self._silences.add(record)
        self._steering.add(record)
        apply([self], record)
        if not self._timeline.may_be_recovering:
            self._report()

    def close(self) -> None:
        """End what is open at the last record's time."""
        self._silences.finish()
        self._steering.finish()
        self._report()
        self._report_unbilled()
        if self._root:
            # Under the conventions' names a backend would add these to the responses' own.
            self._root.set_attributes({f"turnlog.usage.{name}": n for name, n in _counts(self._total).items()})
            self._root.end(self._ns())
            self._open_calls.add(-1, self._opened_as)
        self._root, self._total = None, Usage()

    def _ns(self, at: float | None = None) -> int:
        return self._epoch_ns + round((self.at if at is None else at) * 1e6) * 1000

    def _labels(self, operation: str | None = None, response: sp.Response | None = None) -> Attributes:
        setup = (response or self._timeline).setup
        provider = setup.model.partition(":")[0]
        labels: Attributes = {
            "gen_ai.provider.name": adapters.provider_of(setup.model).traced_as or provider,
            "gen_ai.request.model": setup.model_name,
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

    def _report(self) -> None:
        for span in _taken(self._timeline.done):
            match span:
                case sp.Input(respond=True) if self._content and (message := _input_message(span.content)):
                    self._said[span.id] = message
                case sp.Speech():
                    self._report_speech(span)
                case sp.Response() if not span.started.given:
                    self._report_unbilled()  # a bill that has not come by now is counted for the call only
                    self._unbilled = span
                    if self._measure_response(span) or self._bills.get(span.id, _NO_BILL)[0].responses:
                        self._report_unbilled()
                case sp.Call() if span.result or span.runs:
                    self._report_call(span)
                case sp.Wait():
                    self._waits.record(span.seconds, self._labels())
                    attributes: Attributes = {"turnlog.prompt.id": span.id, "turnlog.inferred": span.inferred}
                    self._start("turnlog.wait", attributes, span.start).end(self._ns(span.end))
                case sp.Outage(status=""):
                    reason: Attributes = {"turnlog.drop.reason": span.id}
                    self._outages.record(span.seconds, self._labels() | reason)
                    self._start("turnlog.reconnect", reason, span.start).end(self._ns(span.end))
        for silence in _taken(self._silences.done):
            self._report_silence(silence)
        for control in _taken(self._steering.done):
            self._report_control(control)
        for reply in _taken(self._silences.replies):
            self._replies.add(1, self._labels() | {"turnlog.status": reply.status})

    # The call

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        setup = event.setup
        if not self._root:
            self._root, self._opened_as = (
                self._start("invoke_agent", self._labels("invoke_agent"), self.at),
                self._labels(),
            )
            self._open_calls.add(1, self._opened_as)
        if self._content and setup.instructions:
            self._root.set_attribute("gen_ai.system_instructions", jsontext.as_text([_text(setup.instructions)]))

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        if self._root:
            self._root.set_attribute("turnlog.end.reason", event.reason)
            cause = self._fail(self._root, event.error) if event.error else {}
            self._ended_calls.add(1, self._labels() | {"turnlog.end.reason": event.reason} | cause)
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

    # Its parts

    def _report_silence(self, silence: Silence) -> None:
        """What a stage waited on can quote an error, so only its kind is given."""
        seconds: dict[str, float] = {}
        for stage in silence.stages:
            seconds[stage.kind] = round(seconds.get(stage.kind, 0) + stage.seconds, 4)
        labels: Attributes = {
            "turnlog.silence.ended": silence.ended,
            "turnlog.silence.stage": max(seconds, key=seconds.__getitem__),
        }
        if silence.ended != "open":  # a process that resumes the call measures it whole
            self._silence.record(silence.seconds, self._labels() | labels)
        shares: Attributes = {f"turnlog.silence.seconds.{kind}": float(share) for kind, share in seconds.items()}
        self._start("turnlog.silence", labels | shares, silence.start).end(self._ns(silence.start + silence.seconds))

    def _report_control(self, control: Control) -> None:
        attributes: Attributes = {f"turnlog.{name}": value for name, value in control.facts.items()}
        if control.status:
            attributes["turnlog.status"] = control.status
        if control.heard_in_full is not None:
            attributes["turnlog.heard_in_full"] = control.heard_in_full
        if control.usage:
            attributes |= _usage_attributes(control.usage)
        if self._content:
            texts = {"turnlog.text": control.text, "turnlog.answer": control.answer}
            attributes |= {name: text for name, text in texts.items() if text}
        span = self._start(f"turnlog.{control.kind}", attributes, control.start)
        if control.error:
            self._fail(span, control.error)
        span.end(self._ns(control.end))

    def _report_speech(self, speech: sp.Speech) -> None:
        """The transcript goes on this span, since it can come after the response that answers it."""
        span = self._start("turnlog.speech", {"turnlog.prompt.id": speech.id}, speech.start)
        entries = reversed([*self._history.entries, *self._history.pending] if self._content else [])
        turn = next((e for e in entries if isinstance(e, en.UserEntry) and e.id == speech.id), None)
        if turn and speech.transcribed:
            span.set_attribute("gen_ai.input.messages", jsontext.as_text([_user_message(turn.text)]))
        span.end(self._ns(speech.stopped_at))

    def _measure_response(self, response: sp.Response) -> Problem | None:
        """Returns its failure."""
        labels, failure = self._labels("chat", response), _failure(response)
        if response.first_chunk_at is not None:
            self._first_chunks.record(round(response.first_chunk_at - response.asked_at, 4), labels)
        if response.ended:
            cause: Attributes = {"error.type": failure.code} if failure else {}
            self._durations.record(round(response.end - response.asked_at, 4), labels | cause)
        return failure

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        self._report()  # so that a response which has just ended is found
        self._total += event.usage
        late = self._unbilled if self._unbilled and self._unbilled.id == event.response_id else None
        response, counts = late or self._timeline.responses.get(event.response_id or ""), _counts(event.usage)
        model: Attributes = {"gen_ai.response.model": event.model.split(":", 1)[-1]} if event.model else {}
        if "input_tokens" in counts:
            labels = self._labels("chat", response) | model
            for kind in ("input", "output"):
                self._tokens.record(counts[f"{kind}_tokens"], labels | {"gen_ai.token.type": kind})
        if response:
            usage, earlier_model = self._bills.get(response.id, _NO_BILL)
            self._bills[response.id] = (usage + event.usage, model or earlier_model)
        if late:
            self._report_unbilled()

    def _report_unbilled(self) -> None:
        response, self._unbilled = self._unbilled, None
        if response is None:
            return
        usage, model = self._bills.pop(response.id, _NO_BILL)
        speaks = response.setup.output == "audio" and not response.started.backend
        attributes = self._labels("chat", response) | model | _usage_attributes(usage)
        attributes |= {
            "gen_ai.response.id": response.id,
            "gen_ai.request.stream": True,
            "gen_ai.output.type": "speech" if speaks else "text",
        }
        if (first := response.first_chunk_at) is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = float(round(first - response.asked_at, 4))
        span = self._start(f"chat {response.setup.model_name}", attributes, response.asked_at, SpanKind.CLIENT)
        if failure := _failure(response):
            self._fail(span, failure)
        if response.ended:
            span.set_attribute("gen_ai.response.finish_reasons", [response.status])
            if self._content and (entry := self._history.response(response.id)):
                if asked := [self._said[cause] for cause in response.ended.answers if cause in self._said]:
                    span.set_attribute("gen_ai.input.messages", jsontext.as_text(asked))
                span.set_attribute("gen_ai.output.messages", jsontext.as_text([_output_message(entry)]))
        span.end(self._ns(response.end))

    def _report_call(self, call: sp.Call) -> None:
        named: Attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name}
        began = call.runs[0].start if call.runs else call.end
        attributes = named | {"gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        span = self._start(f"execute_tool {call.name}", attributes, began)
        if result := call.result:
            failure = {} if result.status == "ok" else self._fail(span, Problem(result.status))
            if call.runs:
                self._durations.record(round(call.end - began, 4), self._labels() | named | failure)
            if self._content:
                part = {"type": "tool_call_response", "id": call.id, "response": result.output}
                self._said[call.id] = {"role": "tool", "parts": [part]}
                span.set_attribute("gen_ai.tool.call.result", jsontext.as_text(result.output))
                if call.arguments is not None:
                    span.set_attribute("gen_ai.tool.call.arguments", jsontext.as_text(call.arguments))
        span.end(self._ns(call.end))


def _taken(done: list[T]) -> list[T]:
    taken, done[:] = done[:], []
    return taken


def _usage_attributes(usage: Usage) -> Attributes:
    return {_USAGE_NAMES.get(name, f"turnlog.usage.{name}"): n for name, n in _counts(usage).items()}


def _failure(response: sp.Response) -> Problem | None:
    ended = response.ended
    return ended.error or Problem(ended.status) if ended and ended.status in ("failed", "lost") else None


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


def _user_message(text: str) -> Json:
    return {"role": "user", "parts": [_text(text)]}


def _input_message(said: Content) -> Json | None:
    """What the app says for itself has the role `system`, so that it is not taken for the caller's words."""
    if isinstance(said, Message) and said.role in CALLERS_ROLES:
        return _user_message(wording.keys_pressed(said.text).text if said.role == "keys" else said.text)
    text = wording.direction(said) if isinstance(said, Request) else said.text if isinstance(said, Message) else None
    return {"role": "system", "parts": [_text(text)]} if text else None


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
