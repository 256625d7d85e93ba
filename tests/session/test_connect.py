"""What `connect` dials, when it dials again, and what it refuses beforehand. No socket is opened here."""

import asyncio
import functools
import inspect
import itertools
import json
import math
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

import turnlog
from turnlog import AudioFormat, ConfigError, Model, Reconnect, UnsupportedError
from turnlog.simulation.world.call import Call
from turnlog.simulation.world.world import World

OPENAI, XAI, GEMINI, LIVE = "openai:gpt-realtime-2.1", "xai:grok-voice-latest", "gemini:gemini-3.8-live", "gpt-live:g"
AZURE = {"AZURE_OPENAI_ENDPOINT": "https://mine.openai.azure.com/"}
BEARER = {"Authorization": "Bearer k"}
GEMINI_URL = (
    "wss://generativelanguage.googleapis.com/ws/"
    "google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
)


class Watched(World):
    def __init__(self):
        super().__init__()
        self.dials = []

    def dial(self, endpoint, listener):
        self.dials.append((self.loop.time(), endpoint))
        return super().dial(endpoint, listener)

    def enter(self, opening):
        async def call():
            async with opening() as session:
                return session

        with self.installed():
            return self.loop.run_until_complete(call())

    def connect(self, model=OPENAI, **settings):
        return self.enter(lambda: turnlog.connect(model, **settings))


@pytest.fixture
def world():
    yield (world := Watched())
    world.close()


async def delegate(messages):
    return "done"


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)


def lookup(key: str) -> str:
    return key


@pytest.mark.parametrize(
    ("model", "environ", "url", "headers"),
    [
        ("openai:m", {"OPENAI_API_KEY": " k\n"}, "wss://api.openai.com/v1/realtime?model=m", BEARER),
        (
            "openai:m",
            {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "http://gateway.test:4000/v1/"},
            "ws://gateway.test:4000/v1/realtime?model=m",
            BEARER,
        ),
        (
            "azure:m",
            AZURE | {"AZURE_OPENAI_API_KEY": "k"},
            "wss://mine.openai.azure.com/openai/v1/realtime?model=m",
            {"api-key": "k"},
        ),
        (
            "azure:m",
            AZURE | {"AZURE_OPENAI_AD_TOKEN": "eyJk"},
            "wss://mine.openai.azure.com/openai/v1/realtime?model=m",
            {"Authorization": "Bearer eyJk"},
        ),
        (
            "voice-live:m",
            {"AZURE_VOICELIVE_API_KEY": "k", "AZURE_VOICELIVE_ENDPOINT": "mine.services.ai.azure.com"},
            "wss://mine.services.ai.azure.com/voice-live/realtime?model=m&api-version=2026-07-15",
            {"api-key": "k"},
        ),
        ("xai:m", {"XAI_API_KEY": "k"}, "wss://api.x.ai/v1/realtime?model=m", BEARER),
        ("gemini:m", {"GOOGLE_API_KEY": "k"}, GEMINI_URL, {"x-goog-api-key": "k"}),
        ("gemini:m", {"GOOGLE_API_KEY": "", "GEMINI_API_KEY": "k"}, GEMINI_URL, {"x-goog-api-key": "k"}),
        (
            "vertex:m",
            {"GOOGLE_API_KEY": "ya29.k", "GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": "us-east4"},
            "wss://us-east4-aiplatform.googleapis.com/ws/"
            "google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent",
            {"Authorization": "Bearer ya29.k"},
        ),
        ("gpt-live:m", {"OPENAI_API_KEY": "k"}, "wss://api.openai.com/v1/live/sessions", BEARER),
        (
            "azure-gpt-live:m",
            AZURE | {"AZURE_OPENAI_API_KEY": "k"},
            "wss://mine.openai.azure.com/openai/v1/live/sessions",
            {"api-key": "k"},
        ),
    ],
)
def test_the_address_and_headers_come_from_the_vendors_variables(world, model, environ, url, headers):
    world.environ, world.failing_dials = environ, 1
    with pytest.raises(turnlog.ConnectionLostError):
        world.connect(model, reconnect=False)
    assert [endpoint for _, endpoint in world.dials] == [(url, headers)]


@pytest.mark.parametrize(
    ("provider", "api_key", "variable"),
    [
        ("openai", None, "OPENAI_API_KEY"),
        ("azure", None, "AZURE_OPENAI_API_KEY"),
        ("azure", "k", "AZURE_OPENAI_ENDPOINT"),
        ("voice-live", None, "AZURE_VOICELIVE_API_KEY"),
        ("voice-live", "k", "AZURE_VOICELIVE_ENDPOINT"),
        ("xai", None, "XAI_API_KEY"),
        ("gemini", None, "GOOGLE_API_KEY or GEMINI_API_KEY"),
        ("vertex", None, "GOOGLE_API_KEY"),
        ("gpt-live", None, "OPENAI_API_KEY"),
    ],
)
def test_what_is_missing_is_named(world, provider, api_key, variable):
    world.environ = {}
    with pytest.raises(ConfigError, match=variable):
        world.connect(f"{provider}:m", api_key=api_key)
    assert not world.dials


BAD_ARGUMENTS = {
    "model": ("model", [None, 5, [], [5], "", "gpt-realtime", "openai:", "acme:m", "openai:\ud800", b"openai:m"]),
    "instructions": ("instructions", [5, ["a"], "\ud800", "x" * (2**20 + 1)]),
    "tools": ("tool", [5, "lookup", lookup, [5], [lookup, lookup]]),
    "voice": ("voice", [5, "\ud800"]),
    "audio_format": ("audio_format", ["mp3", 5, [], AudioFormat("pcm16", 0), AudioFormat("ulaw", 16000)]),
    "output": ("output", ["video", None]),
    "turn_detection": ("turn_detection", ["vad", False, 5, {"threshold": object()}]),
    "transcription": ("transcription", [5, None]),
    "history": ("history", [5, "Hi", {"role": "user"}, [5], [{"role": "user", "content": "x" * (2**20 + 1)}]]),
    "log": ("log", [5, "s3://bucket/call"]),
    "record": ("record", ["video", 5, True, ["frames", 5]]),
    "limits": ("limits", [5, {"tokens": 5}]),
    "reconnect": ("reconnect", [5, None]),
    "reply_timeout": ("reply_timeout", [0, -1, "5", math.nan, 10**400]),
    "guardrails": ("(?i)guardrail", [5, [5], "strict"]),
    "mic_batch_ms": ("mic_batch_ms", [-1, 501, 1.5, None]),
    "call_id": ("call_id", [5, ""]),
    "delegate": ("delegate", [5, "backend"]),
    "api_key": ("key", [5, "", b"k", "two words", "clé", lambda: None]),
    "url": (
        "url=|address",
        [
            5,
            "",
            "https://a.test",
            "ws://",
            "ws://[",
            "ws://a.test:x",
            "ws://a..test",
            "ws://me@a.test",
            "ws://a.test/ b",
        ],
    ),
    "headers": (
        "header",
        [5, [("a", "b")], {"a b": "c"}, {"Host": "a.test"}, {"a": 5}, {"a": "b\r\nc: d"}, {"a": "é"}, lambda: None],
    ),
    "hide_tool_errors": ("hide_tool_errors", [5, None]),
    "options": ("options", [5, {1: 2}, {"a": object()}, {"tools": 5}, json.loads('{"a":' * 70 + "1" + "}" * 70)]),
    "profile": ("profile", [5, {"no_such_trait": True}, {"images": "yes"}]),
    "compact_at": ("compact_at", [0, -1, 1.5, "5", True]),
    "metadata": (
        "metadata",
        [5, [], {1: 2}, {"a": object()}, {"a": "\ud800"}, {"a": "x" * 2**14}, nested(9), nested(5000)],
    ),
    "redact": ("redact", [5, "digits", False, delegate]),
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_a_bad_argument_is_named_before_dialling(world, name):
    named, values = BAD_ARGUMENTS[name]
    for value in values:
        with pytest.raises(ConfigError, match=named):
            world.connect(**{name: value})
    assert not world.dials


def test_metadata_is_copied_and_stored_up_to_its_bounds(world):
    labels = {"deep": nested(7), "long": "x" * 16000, "tags": ("a", "b")}
    session = world.connect(metadata=labels)
    labels["deep"]["a"] = "changed"
    stored = {"deep": nested(7), "long": "x" * 16000, "tags": ["a", "b"]}
    assert turnlog.replay(session.log).metadata == session._engine.setup.metadata == stored


def test_every_argument_has_bad_values_above():
    assert set(BAD_ARGUMENTS) == set(inspect.signature(turnlog.connect).parameters)


@pytest.mark.parametrize(
    ("model", "option"),
    [(GEMINI, "generationConfig"), (GEMINI, "realtimeInputConfig"), (GEMINI, "tools"), (LIVE, "delegation")],
)
def test_options_of_the_wrong_shape_are_refused_before_dialling(world, model, option):
    with pytest.raises(ConfigError, match="options"):
        world.connect(model, options={option: 5}, tools=[lookup])
    assert not world.dials


@pytest.mark.parametrize(
    "make",
    [
        lambda: Model(5),
        lambda: turnlog.Limits(tokens=0),
        lambda: turnlog.Limits(seconds="1"),
        lambda: turnlog.Limits(dollars=0),
        lambda: turnlog.Limits(dollars="1"),
        lambda: turnlog.Limits(dollars=Decimal("NaN")),
        lambda: Reconnect(attempts=-1),
        lambda: Reconnect(delay=math.nan),
        lambda: turnlog.resume("call.jsonl", tools=lookup),
    ],
)
def test_bad_settings_are_refused_where_they_are_made(make):
    with pytest.raises(ConfigError):
        make()


@pytest.mark.parametrize("given", [("photo.png",), (b"GIF89a",), (b"\x89PNG", 5), (b"\x89PNG", "png")])
def test_what_is_not_an_image(given):
    with pytest.raises(turnlog.UsageError):
        turnlog.Image(*given)


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        (XAI, {"output": "text"}, "text-only"),
        (GEMINI, {"output": "text"}, "text-only"),
        ([OPENAI, GEMINI], {"output": "text"}, "gemini.*text-only"),
        (LIVE, {"turn_detection": None}, "push-to-talk"),
        (XAI, {"turn_detection": "semantic_vad"}, "semantic"),
        (GEMINI, {"turn_detection": {"type": "semantic_vad"}}, "semantic"),
        (GEMINI, {"call_id": "rtc_1"}, "call_id"),
        (OPENAI, {"delegate": delegate}, "delegate"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name_and_leaves_no_log(world, tmp_path, model, settings, named):
    with pytest.raises(UnsupportedError, match=named):
        world.connect(model, log=tmp_path / "call.jsonl", **settings)
    assert not world.dials
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [".", "missing/call.jsonl", "taken.jsonl", "nul\0"])
def test_a_log_that_cannot_be_made_is_refused_before_dialling(world, tmp_path, name):
    (tmp_path / "taken.jsonl").write_text("mine")
    with pytest.raises((turnlog.LogError, ConfigError)):
        world.connect(log=f"{tmp_path}/{name}")
    assert not world.dials
    assert (tmp_path / "taken.jsonl").read_text() == "mine"


def test_one_providers_key_is_not_sent_to_another(world):
    with pytest.raises(ConfigError, match="several providers"):
        world.connect([OPENAI, XAI], api_key="k")
    world.unavailable.add("openai")
    assert world.connect([Model(OPENAI, api_key="k"), XAI]).model == XAI
    assert [(urlsplit(url).hostname, headers["Authorization"]) for _, (url, headers) in world.dials] == [
        ("api.openai.com", "Bearer k"),
        ("api.x.ai", "Bearer simulated-key"),
    ]


@pytest.mark.parametrize(
    ("reconnect", "waits"),
    [(True, [0, 0.25, 0.5, 1, 2, 4]), (Reconnect(attempts=5, delay=3), [0, 3, 6, 8, 8]), (False, [])],
)
def test_backoff_doubles_up_to_a_bound_and_then_gives_up(world, reconnect, waits):
    world.failing_dials = 100
    with pytest.raises(turnlog.ConnectionLostError, match=r"Could not connect.*connection refused"):
        world.connect(reconnect=reconnect)
    assert [later - earlier for (earlier, _), (later, _) in itertools.pairwise(world.dials)] == pytest.approx(waits)


def test_a_key_function_that_hangs_is_given_up_on(world):
    with pytest.raises(turnlog.ConnectionLostError, match=r"api_key\(\) timed out"):
        world.connect(api_key=asyncio.Event().wait, reconnect=False)
    assert world.loop.time() == pytest.approx(10)


def test_rollovers_use_up_no_attempts():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", reconnect=Reconnect(attempts=2)) as call:
        for _ in range(3):
            call.update()
            call.advance(2)
        assert len(call.world.providers) == 4
        call.drop()
        sent = call.send()
        call.heal()
        assert sent.reply.status == "answered"
