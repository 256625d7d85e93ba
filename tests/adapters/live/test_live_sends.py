"""What GPT-Live is sent, and the settings that it refuses."""

import json

import pytest
from live_support import (
    DONE,
    SPEAKING,
    WORKING,
    Bench,
    asks,
    check,
    delegates,
    error,
    flushes,
    hears,
    receipt,
    says,
    types,
)
from msgspec import structs

from turnlog.adapters import resolve
from turnlog.adapters.live import config
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioFormat, Message, Request, Setup, ToolSpec

TOOL = ToolSpec("f", "", {"type": "object"})


def backend_settings(**settings):
    return {"delegation": {"responses": settings}}


@pytest.mark.parametrize(
    ("settings", "kind", "why"),
    [
        ({"turn_detection": {"type": "server_vad", "threshold": 0.7}}, UnsupportedError, "takes turns by itself"),
        ({"call_id": "c", "instructions": "Be brief."}, UnsupportedError, "Attaching"),
        ({"call_id": "c", "voice": "marin"}, UnsupportedError, "Attaching"),
        ({"call_id": "c", "input_format": AudioFormat("ulaw", 8000)}, UnsupportedError, "Attaching"),
        ({"delegate": True, "tools": (TOOL,)}, ConfigError, "one or the other"),
        ({"options": {"delegation": []}}, ConfigError, "shape"),
    ],
)
def test_a_setting_that_is_refused(settings, kind, why):
    with pytest.raises(kind, match=why):
        Bench().adapter.check(Setup(model="gpt-live:m", **settings))


def test_an_aside_gets_the_backends_options_but_for_tools():
    kind, _ = resolve("gpt-live:m", {})
    assert kind.without_tools(backend_settings(model="m", tools=[{}])) == config.backend_update(model="m")
    assert kind.without_tools(backend_settings(tools=[{}])) == {"delegation": {}}


def test_azure_takes_a_key_or_a_token():
    assert resolve("azure-gpt-live:m", {})[1].key_variables == ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")


def test_a_probe_changes_nothing_and_is_no_receipt():
    bench = Bench()
    bench.step(types("a"))
    assert bench.adapter.probe()
    assert bench.step(0) == ["> update"]
    assert bench.written[-1]["session"] == {}
    assert bench.step(receipt(bench.written[-1]["event_id"])) == []


def test_a_fork_is_stored_too():
    [start] = Bench(started=False, resumption="s").written
    assert start["session"] == {"store": True, "audio": {"format": {"type": "audio/pcm", "rate": 24000}}}


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("a" * 498 + " bc de", ["a" * 498 + " ", "bc de"]),
        ("a" * 501, ["a" * 500, "a"]),
        ("€" * 167, ["€" * 166, "€"]),
    ],
)
def test_a_long_text_is_broken_between_words_or_characters(text, pieces):
    assert config.append_pieces(text) == pieces


@pytest.mark.parametrize(
    ("settings", "text"),
    [({"profile": {"item_bytes": 100}}, "[an image that was too large]"), ({"delegate": True}, None)],
)
def test_an_image_that_the_backend_cannot_see_is_logged_as_left_out(settings, text):
    bench = Bench(**settings)
    image = bench.ledger.store_image(bytes(200), "image/png")
    assert bench.step(lambda adapter: adapter.send("a", Message("user", "", (image,))))[0] == "connection.seed_trimmed"
    items = [frame["item"]["content"] for frame in bench.written if "item" in frame]
    assert items == ([[{"type": "input_text", "text": text}]] if text else [])


@pytest.mark.parametrize("prompt", [flushes, lambda adapter: adapter.direct("d", Request(words="Bye."))])
def test_a_text_that_waited_for_speech_to_end_reaches_the_voice(prompt):
    check(
        bench := Bench(), [SPEAKING, ([types("a"), flushes, 2.1], ["> item.create", "> update", "completed speech1: "])]
    )
    assert bench.step(prompt)[0] == "> thinking.append"


@pytest.mark.parametrize(
    "steps",
    [[says("Well.", 0)], [hears("So", 0), delegates("r")], [step for step, _ in (*WORKING, DONE)]],
    ids=["the voice speaks", "the caller does", "an answer is due"],
)
def test_a_direction_waits_while(steps):
    bench = Bench()
    assert bench.adapter.takes_direction()
    bench.step(steps)
    assert not bench.adapter.takes_direction()


def test_a_direction_waits_for_the_last_ones_receipt():
    (bench := Bench()).step(lambda adapter: adapter.direct("d", Request(words="Bye.")))
    assert not bench.adapter.takes_direction()


def test_the_apps_own_tool_choice_is_put_back_after_a_reply_without_tools():
    rounds = [
        event
        for n in map(str, range(30))
        for event in (ev.ResponseStarted(n), ev.CallAssembled(n, n, "f", {}), ev.ResponseEnded(n, "completed"))
    ]
    bench = Bench(past=rounds, options=backend_settings(tool_choice="required"))
    bench.step([asks("a"), error("odd", "$ask"), flushes])
    updates = [frame["session"] for frame in bench.written if frame["type"] == "session.update"]
    assert updates == [config.backend_update(tool_choice=choice) for choice in ("none", "required")]


def test_an_attached_call_that_delegates_to_its_client_has_no_backend_to_tell():
    bench = Bench(call_id="c", started=False)
    bench.step({"type": "session.started", "session": {"delegation": {"type": "client"}}})
    assert bench.step(types("a")) == ["> thinking.append", "> update"]


def test_a_typed_text_is_marked_for_the_voice_and_an_image_goes_to_the_backend_alone():
    bench = Bench()
    image = bench.ledger.store_image(b"\0", "image/png")
    bench.step([types("a"), lambda adapter: adapter.send("b", Message("user", "", (image,)))])
    assert [frame["content"] for frame in bench.written if "content" in frame] == ["The user typed: Hi"]
    assert bench.written[-2]["item"]["content"] == [{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]


def test_only_tools_can_change_in_mid_session():
    adapter = Bench(instructions="Be brief.").adapter
    changes = [{"tools": (TOOL,)}, {"instructions": "Be kind."}]
    assert [adapter.can_update(structs.replace(adapter.setup, **change)) for change in changes] == [True, False]


APPENDED = {"type": "session.thinking.appended"}


@pytest.mark.parametrize(
    ("steps", "forks"),
    [
        ([types("a"), types("b"), receipt(), APPENDED, APPENDED], True),
        ([types("a"), types("b"), receipt(), APPENDED], False),
        ([types("a"), APPENDED], False),
    ],
)
def test_a_session_is_forked_only_once_it_has_all_that_was_sent(steps, forks):
    (bench := Bench(profile={"fork": True})).step(steps)
    assert bench.adapter.resumption() == ("s" if forks else None)


@pytest.mark.parametrize(("text", "tokens", "kept"), [("abc", 20, 2), ("abc", 19, 1), ("a", 8192, 128)])
def test_a_seed_has_the_newest_messages_that_fit(text, tokens, kept):
    adapter = Bench(profile={"seed_tokens": tokens}).adapter
    adapter.open([(str(n), Message("user", text)) for n in range(200)])
    assert len(json.loads(adapter.frames[-1])["session"]["input"]) == kept
    assert adapter.seed_losses[-1].ids == (*map(str, range(200 - kept)),)


def test_the_voice_gets_only_so_much_of_a_text():
    lines = Bench().step(types("a", "x" * 4000))
    assert (lines[0], lines.count("> thinking.append")) == ("connection.seed_trimmed", 8)


def test_a_backlog_of_audio_goes_a_little_faster_than_real_time():
    adapter = Bench().adapter
    adapter.send_audio(bytes(48 * 2300))
    room = []
    for adapter.clock.now in (0.99, 1.01):
        room.append(adapter.takes_audio(20))
    assert room == [False, True]


def test_a_microphone_that_stops_is_soon_filled_in_for():
    bench = Bench()
    bench.step([lambda adapter: adapter.send_audio(bytes(48 * 115)), 0.29])
    assert len(bench.written) == 2
    bench.step(0.12)
    assert [len(frame["audio"]) for frame in bench.written[2:]] == [6400, 6400]
