"""What each adapter reads in another client's frames, and what it supplies where a capture lacks some."""

import functools

import pytest
from adapter_support import new_adapter

from turnlog.adapters.gemini import capture as gemini_capture
from turnlog.adapters.gemini import config as gemini_config
from turnlog.adapters.live import capture as live_capture
from turnlog.adapters.realtime import capture as realtime_capture
from turnlog.core import jsontext
from turnlog.core.adapter import Followed
from turnlog.core.log.values import AudioFormat, Clear, Commit, Message, PastCall, Request, Setup, ToolOutput

OPENAI, GEMINI, LIVE = "openai:gpt-realtime", "gemini:gemini-3.8-live", "gpt-live:m"
ASKS = Followed(Request(), respond=True)
NOTE = "[Tool call c: you called f with {}]"


def following(model):
    return new_adapter(Setup(model=model))


def after(model, *frames):
    adapter = following(model)
    for frame in frames:
        list(adapter.follow(frame))
    return adapter


def item(**fields):
    return {"type": "conversation.item.create", "item": fields}


def live_item(**fields):
    return {"type": "response.item.create", "item": fields}


def parts(*parts, role="user", complete=False):
    return {"clientContent": {"turns": [{"role": role, "parts": parts}], "turnComplete": complete}}


def user(text, **flags):
    return Followed(Message("user", text), **flags)


READ = [
    (OPENAI, {"type": "input_audio_buffer.clear"}, [Followed(Clear())]),
    (OPENAI, item(type="function_call", call_id="c"), [Followed(PastCall("c", "", {}))]),
    (OPENAI, item(role="user", content=[{"text": "Hi"}, {"image_url": "https://host/a.png"}]), [user("Hi")]),
    (OPENAI, item(type="function_call"), []),
    (OPENAI, item(role="system", content=[{"text": "VIP"}]), [Followed(Message("context", "VIP"))]),
    (OPENAI, item(role="user", content=[{"text": "Hi"}]) | {"type": "other"}, []),
    (GEMINI, {"clientContent": {"turnComplete": True}}, [ASKS]),
    (GEMINI, {"clientContent": {"turns": [{}]}}, []),
    (GEMINI, {"contextUpdate": {}}, []),
    (GEMINI, {"realtimeInput": {"text": "Hi"}}, [user("Hi", respond=True)]),
    (GEMINI, {"realtimeInput": {"activityEnd": {}}}, [Followed(Commit(), respond=True)]),
    (GEMINI, parts({"text": "Hm", "thought": True}, role="model"), []),
    (GEMINI, parts({"text": "Ho"}, role="model", complete=True), [Followed(Message("assistant", "Ho")), ASKS]),
    (GEMINI, parts({"text": NOTE}), [Followed(Message("context", NOTE))]),
    (GEMINI, parts({"functionCall": {"id": "c"}}, complete=True), [Followed(PastCall("c", "", {})), ASKS]),
    (GEMINI, parts({"functionResponse": {"id": "c"}}), [Followed(ToolOutput("c", "", "ok", None))]),
    (
        GEMINI,
        parts({"functionResponse": {"id": "c", "name": "f", "response": {"output": 1}}}),
        [Followed(ToolOutput("c", "f", "ok", 1))],
    ),
    (LIVE, {"type": "response.create"}, [ASKS]),
    (LIVE, {"type": "session.close", "content": "Hi", "item": {"content": "Hi"}}, []),
    (LIVE, {"type": "session.thinking.append", "content": "Hi"}, [Followed(Message("context", "Hi"))]),
    (LIVE, {"type": "response.item.create"}, []),
    (LIVE, live_item(type="function_call", call_id="c"), []),
    (LIVE, live_item(type="function_call_output"), []),
    (LIVE, live_item(role="user", content="Hi"), [user("Hi")]),
    (LIVE, live_item(role="developer", content="Hi"), [Followed(Message("context", "Hi"))]),
    (LIVE, live_item(role="user", content=NOTE), [Followed(Message("context", NOTE))]),
    (
        LIVE,
        {"type": "session.start", "session": {"input": [{"role": "user", "content": "Hi"}]}},
        [user("Hi", seed=True)],
    ),
]


@pytest.mark.parametrize(("model", "frame", "commands"), READ)
def test_a_frame_is_read_as(model, frame, commands):
    assert list(following(model).follow(frame)) == commands


@pytest.mark.parametrize(
    ("model", "frame"),
    [
        (OPENAI, {"type": "session.update", "session": []}),
        (LIVE, {"type": 1}),
        (GEMINI, {"realtimeInput": functools.reduce(lambda inner, _: {"a": inner}, range(200), {})}),
    ],
)
def test_a_frame_of_another_shape_is_malformed(model, frame):
    with pytest.raises(jsontext.Malformed):
        after(model, frame)


def test_an_inline_image_is_kept():
    [(message, *_)] = following(OPENAI).follow(item(role="user", content=[{"image_url": "data:image/png;base64,AA=="}]))
    assert [image.media_type for image in message.images] == ["image/png"]


def test_a_client_that_sends_before_the_handshake_shows_that_it_is_over():
    assert after(OPENAI, {"type": "response.create"}).ready


def test_a_result_with_no_id_is_the_open_calls_of_its_name():
    adapter = following(GEMINI)
    adapter.receive(b'{"toolCall": {"functionCalls": [{"id": "a", "name": "f"}, {"id": "b", "name": "g"}]}}')
    [(output, *_)] = adapter.follow({"toolResponse": {"functionResponses": [{"name": "g"}]}})
    assert output.call_id == "b"


@pytest.mark.parametrize(("model", "by_default"), [(GEMINI, True), ("gemini:gemini-2.5-flash-native-audio", False)])
def test_geminis_settings_are_adopted(model, by_default):
    declarations = [{"name": "f", "description": "Finds."}, {"name": "g", "behavior": "BLOCKING"}]
    setup = {
        "systemInstruction": {"parts": [{"text": "Be brief."}, {"text": "Be kind."}]},
        "tools": [{"functionDeclarations": declarations}],
        "sessionResumption": {"handle": "h"},
    }
    adapter = after(model, {"setup": setup})
    assert (adapter.setup.instructions, adapter.resumed) == ("Be brief.\nBe kind.", True)
    assert [(tool.description, tool.background) for tool in adapter.setup.tools] == [
        ("Finds.", by_default),
        ("", False),
    ]
    assert after(model, {"setup": {}}).setup.instructions is None


@pytest.mark.parametrize("key", ["audio", "mediaChunks"])
def test_geminis_microphone_has_two_names(key):
    assert after(GEMINI, {"realtimeInput": {key: {}}}).microphone_used


def test_a_turn_that_is_begun_twice_is_one():
    assert len(after(GEMINI, *[{"realtimeInput": {"activityStart": {}}}] * 2).events) == 1


def test_gpt_lives_settings_are_adopted():
    adapter = after(LIVE, {"type": "session.start", "session": {"audio": {"format": {"type": "audio/pcmu"}}}})
    assert (adapter.setup.output_format, adapter.setup.call_id) == (AudioFormat("ulaw", 8000), None)
    adapter.receive(b'{"type": "session.started"}')
    list(adapter.follow({"type": "session.update"}))
    assert adapter.setup.call_id is None
    assert after(LIVE, {"type": "session.update"}).setup.call_id


def test_gpt_lives_work_is_known_by_the_followed_clients_id():
    adapter = after(LIVE, {"type": "response.create", "event_id": "theirs"})
    adapter.request(("a",))
    adapter.receive(b'{"type": "session.delegation.created", "delegation": {"id": "d"}, "client_event_id": "theirs"}')
    assert (adapter.events[-1].answers, adapter.events[-1].guessed) == (("a",), ())


def frames(*kinds):
    return [{"type": kind} if isinstance(kind, str) else kind for kind in kinds]


def added(**fields):
    return {"type": "conversation.item.added", "item": fields}


def buffer(step):
    return {"type": f"input_audio_buffer.{step}", "item_id": "u"}


UPDATED = {"type": "session.updated", "session": {"voice": "marin"}}
RESULT = added(type="function_call_output", call_id="c")


@pytest.mark.parametrize(
    ("received", "sent", "missing"),
    [
        (frames(UPDATED), [], [(0, "send", "session.update")]),
        (frames(UPDATED), frames("session.update"), []),
        (frames("session.updated", {"response_id": "r", "item_id": "i"}, added(id="i")), [], []),
        (frames({"type": "other", "session": {"a": 1}}), [], []),
        (frames("session.created", buffer("speech_started")), [], [(1, "recv", "session.updated")]),
        (frames("other", buffer("speech_started")), [], [(0, "recv", "session.updated")]),
        (frames("session.updated", RESULT, RESULT), [], [(1, "send", "conversation.item.create")]),
        (frames("session.updated", RESULT), [item(**RESULT["item"])], []),
        (frames("session.updated", buffer("speech_started"), "response.created", buffer("committed")), [], []),
    ],
)
def test_what_a_realtime_capture_lacks(received, sent, missing):
    assert [(place, way, frame["type"]) for place, way, frame in realtime_capture.missing(received, sent)] == missing


@pytest.mark.parametrize(
    ("received", "missing"),
    [
        ([{"usageMetadata": {}}, {"serverContent": {}}], [(0, "recv", {"setupComplete": {}})]),
        ([{"setupComplete": {}}, {"serverContent": {}}], []),
        ([{"error": {}}], []),
    ],
)
def test_what_a_gemini_capture_lacks(received, missing):
    assert list(gemini_capture.missing(received, [])) == missing


def test_what_a_gpt_live_capture_lacks():
    received = frames("error", {"type": "session.started", "session": {"id": "s"}})
    assert list(live_capture.missing(received, [])) == [(1, "send", {"type": "session.start", "session": {"id": "s"}})]


@pytest.mark.parametrize("key", ["args", "response", "parameters", "parameters_json_schema"])
def test_only_the_protocols_own_keys_are_respelled(key):
    assert [*gemini_config.camel_keys({"a_b": {key: {"c_d": 1}}})["aB"].values()] == [{"c_d": 1}]


def test_the_older_names_of_audio_formats_are_adopted():
    session = {"input_audio_format": "g711_ulaw", "output_audio_format": "g711_alaw"}
    setup = after(OPENAI, {"type": "session.update", "session": session}).setup
    assert (setup.input_format.encoding, setup.output_format.encoding) == ("ulaw", "alaw")
