import functools
import json
import re
import time

import pytest
import trio
from autopilot_support import call, virtual
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode
from steered_call import dead_air, scripted, steered
from support import PROVIDERS
from written_call import STARTED_AT, WrittenCall, book_a_table, crash_in_a_tool

import turnlog
from turnlog import Usage, otel
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.stores import MemoryStore


class Backend:
    def __init__(self):
        self._exporter, self._reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
        tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.providers = {"tracer_provider": tracers, "meter_provider": MeterProvider([self._reader])}

    def spans(self, prefix=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(prefix)]

    @functools.cached_property
    def metrics(self):
        (scope,) = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}

    def summary(self):
        return [(span.name, span.start_time, span.end_time, dict(span.attributes)) for span in self.spans()]


def exported(log, **options):
    backend = Backend()
    otel.export(log, **backend.providers, **options)
    return backend


def times(span):
    return tuple((ns - int(STARTED_AT) * 10**9) / 1e9 for ns in (span.start_time, span.end_time))


def test_a_call_is_one_trace_at_the_times_when_it_happened():
    backend = exported(book_a_table(WrittenCall()).end().log)
    (root,) = backend.spans("invoke_agent")
    assert times(root) == (0, 22.78)
    assert {span.parent.span_id for span in backend.spans() if span is not root} == {root.context.span_id}
    assert times(backend.spans("turnlog.speech")[0]) == (1, 3.4)
    assert times(backend.spans("chat gpt-realtime-2.1")[0]) == (3.4, 3.9)
    assert times(backend.spans("execute_tool find_tables")[0]) == (3.9, 5.3)
    assert times(backend.spans("turnlog.wait")[0]) == (3.4, 5.8)
    assert times(backend.spans("turnlog.reconnect")[0]) == (16.42, 18.32)
    assert [event.name for event in root.events] == ["turnlog.playback.cut", "turnlog.connection.dropped"]
    assert {span.kind for span in backend.spans("chat")} == {SpanKind.CLIENT}


def test_metrics_add_up_to_the_call():
    metrics = exported(book_a_table(WrittenCall()).end().log).metrics

    def sums(name, label):
        return {point.attributes[label]: round(point.sum, 3) for point in metrics[name]}

    assert sums("gen_ai.client.token.usage", "gen_ai.token.type") == {"input": 2146, "output": 332}
    assert sums("turnlog.reply.latency", "gen_ai.provider.name") == {"openai": 6.78}
    assert sums("turnlog.reconnect.duration", "turnlog.drop.reason") == {"closed": 1.9}
    assert sums("gen_ai.client.operation.time_to_first_chunk", "gen_ai.operation.name") == {"chat": 2.38}
    assert sorted(point.count for point in metrics["gen_ai.client.operation.duration"]) == [1, 1, 5]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("provider", [*PROVIDERS, "vertex"])
def test_names_are_those_of_the_conventions(provider):
    call = book_a_table(WrittenCall(f"{provider}:model", instructions="Be brief."))
    usage = Usage(input_tokens=9, cached_tokens=1, cache_write_tokens=1, thought_tokens=1, responses=1)
    call.model_says(call.user_types("Bye"), "Bye", usage=usage)
    backend = exported(call.end().log, content=True)
    points = [point for points in backend.metrics.values() for point in points]
    used = [item for holder in [*backend.spans(), *points] for item in holder.attributes.items()]

    def constants(module):
        return {value for value in vars(module).values() if isinstance(value, str)}

    assert {name for name, _ in used if not name.startswith("turnlog.")} <= constants(gen_ai_attributes)
    assert {name for name in backend.metrics if not name.startswith("turnlog.")} <= constants(gen_ai_metrics)
    for name, values in [
        ("gen_ai.provider.name", gen_ai_attributes.GenAiProviderNameValues),
        ("gen_ai.operation.name", gen_ai_attributes.GenAiOperationNameValues),
        ("gen_ai.output.type", gen_ai_attributes.GenAiOutputTypeValues),
    ]:
        assert set() < {value for key, value in used if key == name} <= {member.value for member in values}


def test_a_late_bill_finds_its_span_with_cached_tokens_inside_the_input():
    call = WrittenCall()
    response = call.model_says(call.user_types("Hello"), "Hi")
    usage = Usage(input_tokens=1000, cached_tokens=800, cached_audio_tokens=500, output_tokens=7, thought_tokens=3)
    call.add(5, ev.UsageReported(usage, response))
    (span,) = exported(call.end().log).spans("chat")
    assert times(span) == (0.3, 0.9)
    assert {name: value for name, value in span.attributes.items() if ".usage." in name} == {
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.cache_read.input_tokens": 800,
        "turnlog.usage.cached_audio_tokens": 500,
        "gen_ai.usage.output_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 3,
    }


def private_call():
    call = WrittenCall(instructions="private instructions")
    call.user_says("private speech")
    result = call.tool_round(call.user_types("private text"), "look", {"q": "private"}, "private error", status="error")
    call.model_begins(result, "private reply")
    call.add(ev.ProviderComplained(Problem("bad", "private complaint")))
    return call.end(Problem("ProviderError", "private message")).log


def test_content_is_left_out_and_failures_are_not():
    backend = exported(private_call())
    assert "private" not in "".join(span.to_json() for span in backend.spans()) + repr(backend.metrics)
    failed = [span for span in backend.spans() if span.status.status_code is StatusCode.ERROR]
    assert [(span.name.split()[0], span.attributes["error.type"]) for span in failed] == [
        ("execute_tool", "error"),
        ("chat", "ProviderError"),
        ("invoke_agent", "ProviderError"),
    ]


def test_content_when_asked_for():
    backend = exported(private_call(), content=True)

    def parts(prefix, index, name):
        (message,) = json.loads(backend.spans(prefix)[index].attributes[f"gen_ai.{name}.messages"])
        return message["role"], *(part.get("content") or part["type"] for part in message["parts"])

    assert parts("turnlog.speech", 0, "input") == ("user", "private speech")
    assert parts("chat", 0, "input") == ("user", "private text")
    assert parts("chat", 0, "output") == ("assistant", "tool_call")
    assert parts("chat", 1, "input") == ("tool", "tool_call_response")
    assert parts("chat", 1, "output") == ("assistant", "private reply")
    assert backend.spans("execute_tool")[0].attributes["gen_ai.tool.call.arguments"] == '{"q":"private"}'
    assert "private instructions" in backend.spans("invoke_agent")[0].attributes["gen_ai.system_instructions"]


def test_a_log_that_stops_short_leaves_no_span_open():
    call = WrittenCall()
    response = call.model_begins(call.user_types("Hello"))
    call.add(ev.CallAssembled(response, "c", "look", {}), ev.ToolStarted("c"), 1, ev.SpeechStarted("s"))
    ends = {span.name.split()[0]: times(span)[1] for span in exported(call.log).spans()}
    assert ends == dict.fromkeys(["chat", "execute_tool", "turnlog.speech", "turnlog.silence", "invoke_agent"], 1.8)


def test_a_log_with_no_date_ends_now():
    before = time.time()
    (root,) = exported(book_a_table(WrittenCall(started_at=None)).end().log).spans("invoke_agent")
    assert before - 0.001 <= root.end_time / 1e9 <= time.time() + 0.001


def test_silence_and_outcomes_are_measured():
    backend = exported(scripted(dead_air))

    def points(name, *labels):
        return {tuple(point.attributes[label] for label in labels): point for point in backend.metrics[name]}

    silences = points("turnlog.silence.duration", "turnlog.silence.ended", "turnlog.silence.stage")
    assert {key: point.sum for key, point in silences.items()} == {("sound", "provider"): 0.4, ("hangup", "tool"): 23}
    assert backend.spans("turnlog.silence")[-1].attributes["turnlog.silence.seconds.connection"] == 3
    assert points("turnlog.calls.ended", "turnlog.end.reason")["closed",].value == 1
    assert points("turnlog.replies", "turnlog.status")["closed",].value == 1


def test_a_crash_is_not_a_slow_tool():
    backend = exported(crash_in_a_tool(WrittenCall()).end().log)
    assert [times(backend.spans(name)[0]) for name in ("execute_tool", "turnlog.reconnect")] == [
        (1.7, 1.7),
        (1.7, 17.9),
    ]


def test_each_control_is_a_span_with_no_content():
    backend = exported(log := steered())
    assert not re.search("private|1234#", "".join(span.to_json() for span in backend.spans()) + repr(backend.metrics))
    kinds = {"say", "instructions", "system", "keys", "mute", "handoff", "aside", "summary", "hang_up"}
    assert {span.name.removeprefix("turnlog.") for span in backend.spans()} >= kinds
    said = [
        (span.attributes["turnlog.audio"], span.attributes["turnlog.heard_in_full"])
        for span in backend.spans("turnlog.say")
    ]
    assert said == [(True, True), (True, False), (False, True)]
    billed = [
        span.attributes["gen_ai.usage.input_tokens"] for span in backend.spans("chat") + backend.spans("turnlog.aside")
    ]
    assert (len(billed), sum(billed)) == (5, turnlog.replay(log).usage.input_tokens)


def test_only_the_callers_words_have_the_role_user():
    backend = exported(steered(), content=True)
    asked = [json.loads(span.attributes["gen_ai.input.messages"])[0] for span in backend.spans("chat")]
    assert [(message["role"], "private" in str(message)) for message in asked] == [("system", True)] * 2 + [
        ("user", False)
    ] * 2
    assert backend.spans("turnlog.aside")[0].attributes["turnlog.text"] == "A private aside"


# Live


async def get_weather(city: str) -> str:
    """The weather."""
    return "sunny"


async def ask(session, text="Weather in Oslo?"):
    await session.send(text)
    await session.wait_for_reply()


class RemoteStore(MemoryStore):
    remote = True  # so records reach it late, in batches


@pytest.mark.parametrize("store", [MemoryStore, RemoteStore])
@pytest.mark.parametrize("provider", PROVIDERS)
@virtual
async def test_following_a_call_gives_what_exporting_its_log_does(provider, store):
    live = Backend()
    async with trio.open_nursery() as tasks, call(provider, tools=[get_weather], log=store()) as session:
        await ask(session)
        await session.send("Thanks")
        tasks.start_soon(functools.partial(otel.follow, session, **live.providers))
        await session.wait_for_reply()
        assert live.spans("execute_tool get_weather") and not live.spans("invoke_agent")
    assert live.summary() == exported(session.log).summary()


@virtual
async def test_a_call_counts_as_open_until_it_ends_also_if_its_model_changes():
    live = Backend()

    def open_calls():
        return [point.value for point in Backend.metrics.func(live)["turnlog.calls.open"]]

    async with trio.open_nursery() as tasks, call("openai") as session:
        tasks.start_soon(functools.partial(otel.follow, session, **live.providers))
        await ask(session)
        assert open_calls() == [1]
        await session.update(model="openai:gpt-realtime-mini")
    assert open_calls() == [0]


@virtual
async def test_a_silence_across_a_suspension_is_measured_once_and_whole():
    live = Backend()
    follow = functools.partial(otel.follow, **live.providers)
    async with trio.open_nursery() as tasks:
        await trio.sleep(1)  # a call that began at the epoch is taken to have no date
        async with call("openai") as session:
            tasks.start_soon(follow, session)
            await session.send("One")
            await session.suspend()
        await trio.sleep(7)
        async with turnlog.resume(session.log, api_key="key", url="ws://simulated") as session:
            tasks.start_soon(follow, session)
            await session.wait_for_reply()
    (point,), (silence,) = live.metrics["turnlog.silence.duration"], turnlog.replay(session.log).silences
    assert point.count == 1 and point.sum == silence.seconds > 7


@virtual
async def test_a_followed_call_is_traced_as_it_was_redacted():
    live = Backend()
    async with (
        trio.open_nursery() as tasks,
        call("openai", redact=lambda text: text.replace("4111", "[card]")) as session,
    ):
        tasks.start_soon(functools.partial(otel.follow, session, content=True, **live.providers))
        await ask(session, "Hello")
        await ask(session, "My card is 4111")
    traced = "".join(span.to_json() for span in live.spans())
    assert "is 4111" not in traced and "You said: My card is [card]" in traced


@pytest.mark.parametrize("late", [False, True])
@virtual
async def test_the_error_of_a_session_still_reaches_the_app(late):
    live = Backend()
    follow = functools.partial(otel.follow, **live.providers)
    async with trio.open_nursery() as tasks:
        with pytest.raises(turnlog.LimitError):
            async with call("openai", limits=turnlog.Limits(seconds=1)) as session:
                await trio.sleep(2 * late)
                tasks.start_soon(follow, session)
                await trio.sleep(2)
    assert [span.attributes["error.type"] for span in live.spans()] == ["LimitError"]


@pytest.mark.parametrize("leave", ["suspend", "close"])
@virtual
async def test_a_resumed_call_is_reported_once(leave):
    live = Backend()
    follow = functools.partial(otel.follow, **live.providers)
    async with trio.open_nursery() as tasks:
        async with call("openai") as session:
            tasks.start_soon(follow, session)
            await ask(session, "One")
            await getattr(session, leave)()
        async with turnlog.resume(session.log, api_key="key", url="ws://simulated") as session:
            tasks.start_soon(follow, session)
            await ask(session, "Two")
    assert (len(live.spans("invoke_agent")), len(live.spans("chat"))) == (2, 2)
    assert sum(point.sum for point in live.metrics["gen_ai.client.token.usage"]) == session.usage.total_tokens
