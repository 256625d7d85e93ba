"""What Gemini is sent, and when it has to wait."""

import pytest
from gemini_support import START, STOP, TC, V2_5, V3_1, V3_8, Bench, calls, heard, say

from turnlog.adapters.gemini import schema
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log.values import Clear, Commit, Message, Problem, Request, Setup, ToolOutput, ToolSpec, Update

TEXT = {"type": "string"}
HANDLE = {"sessionResumptionUpdate": {"newHandle": "h"}}


def turns(*texts, complete):
    return {
        "clientContent": {
            "turns": [{"role": "user", "parts": [{"text": text}]} for text in texts],
            "turnComplete": complete,
        }
    }


def sending(*contents):
    return lambda adapter: [adapter.send(f"in{number}", content) for number, content in enumerate(contents)]


def after(model, steps, **settings):
    bench = Bench(model, **settings)
    for step in steps:
        bench.take(step)
    return bench


@pytest.mark.parametrize(
    ("steps", "takes"),
    [
        ([], True),
        (["ask A"], False),
        ([START], False),
        ([sending(ToolOutput("f9", "f", "ok", 1))], False),
        ([sending(Message("user", "Hi"))], True),
        (["ask A", calls("f1"), TC], False),
    ],
)
def test_a_direction_waits_for_all_that_would_share_its_turn(steps, takes):
    adapter = after(V3_8, steps).adapter
    assert adapter.takes_direction() == takes
    assert not adapter.takes_direction(ahead_of_results=True)


def test_a_direction_is_a_note_and_a_bare_one_is_no_turn():
    bench = after(V3_8, [lambda adapter: adapter.direct("d", Request(instructions="Be brief."))])
    assert bench.written == [
        turns("[From the system, not the caller: For your next reply only. Be brief.]", complete=True)
    ]
    bench.take(lambda adapter: adapter.direct("e", Request(interruptible=False)))
    assert bench.written == [turns(complete=True)]


@pytest.mark.parametrize(
    ("before", "step", "frame"),
    [
        ([], lambda adapter: adapter.send_audio(b"\0\0"), "realtimeInput"),
        (["mic"], lambda adapter: adapter.send("c", Commit()), "realtimeInput"),
        ([], lambda adapter: adapter.send("u", Update()), "contextUpdate"),
    ],
    ids=["speech", "its commit", "an update"],
)
def test_a_text_that_waits_for_a_request_goes_ahead_of(before, step, frame):
    first, second, *_ = after(V3_8, [*before, sending(Message("user", "Hi")), step], turn_detection=None).written
    assert (first, [*second]) == (turns("Hi", complete=False), [frame])


def test_what_has_no_frame_joins_at_once():
    assert Bench(V3_8).take(sending(Clear(), Update())) == "joined in0, joined in1"


def test_with_voice_detection_a_commit_only_ends_the_stream():
    bench = after(V3_8, ["commit C"])
    assert bench.written == [{"realtimeInput": {"audioStreamEnd": True}}]


def test_a_request_shares_the_turn_of_a_text_though_an_empty_commit_is_between():
    bench = after(V3_8, ["ask A", sending(Commit()), lambda adapter: adapter.request(("B",))], turn_detection=None)
    assert bench.written == []
    assert bench.take(say("a")) == "joined A, start r1 A+B, text a"


def test_a_model_that_refuses_input_during_a_call_gets_no_video_then():
    bench = Bench(V3_8, profile={"gate_input_during_call": True})
    frames = []
    for step in ("ask A", calls("f1")):
        bench.take(step)
        bench.take(lambda adapter: adapter.send_video(b"\0", "image/png"))
        frames += bench.written
    assert frames == [{"realtimeInput": {"video": {"mimeType": "image/png", "data": "AA=="}}}]


def test_quoted_history_names_each_speaker_and_keeps_images():
    bench = Bench(V3_8, ready=False, profile={"quoted_history": True})
    image = bench.adapter.link.store_image(b"\0", "image/png")
    bench.adapter.open([("a", Message("user", "Hi", (image,))), ("b", Message("assistant", "Ho"))])
    bench.take({"setupComplete": {}})
    [turn] = bench.written[-1]["clientContent"]["turns"]
    picture = {"inlineData": {"mimeType": "image/png", "data": "AA=="}}
    assert turn["parts"][1:] == [picture, {"text": "user: Hi"}, {"text": "model: Ho"}]


def test_a_handle_is_tried_twice():
    resumption, handles = after(V3_8, [HANDLE]).adapter.resumption(), []
    for _ in range(3):
        bench = Bench(V3_8, ready=False, resumption=resumption)
        handles.append(bench.written[0]["setup"]["sessionResumption"].get("handle"))
        resumption = bench.adapter.resumption()
    assert handles == ["h", "h", None]


def test_a_text_that_may_have_closed_the_socket_is_not_sent_again_as_it_was():
    assert after(V3_8, ["ask A"]).take(lambda adapter: adapter.diagnose(1007, "")) == "unconfirmed A"


def test_a_refusal_is_the_providers_error():
    bench = Bench(V3_8, ready=False)
    assert bench.adapter.diagnose(1007, "Unknown name").reason == "provider_error"
    bench.adapter.receive(b'{"error": {"status": "INVALID_ARGUMENT"}}')
    assert bench.adapter.events[-1].ending.reason == "provider_error"


def test_what_is_given_up_is_unconfirmed_and_may_be_answered_yet():
    bench = after(V2_5, ["ask A"])
    assert bench.take(lambda adapter: adapter.abandon(Problem("late"))) == "unconfirmed A"
    assert not bench.adapter.holds_input()


def test_options_of_another_shape_are_refused():
    with pytest.raises(ConfigError, match="shape"):
        Bench(V3_8).adapter.check(Setup(model=V3_8, options={"tools": {}}))


@pytest.mark.parametrize(
    ("key", "model", "host", "header"),
    [
        ("opaque", "m", "us-central1-aiplatform", "Authorization"),
        ("AIza1", "m", "aiplatform", "x-goog-api-key"),
        ("AQ.1", "projects/q/locations/eu/publishers/google/models/m", "aiplatform.eu.rep", "x-goog-api-key"),
        ("ya29.1", "projects/q/locations/us/publishers/google/models/m", "aiplatform.us.rep", "Authorization"),
    ],
)
def test_on_vertex_the_key_and_the_name_decide_the_address(key, model, host, header):
    endpoint = Bench(f"vertex:{model}").adapter.endpoint(key, None, {"GOOGLE_CLOUD_PROJECT": "p"})
    assert (endpoint.url.split("/")[2], [*endpoint.headers]) == (f"{host}.googleapis.com", [header])


def converted(parameter):
    root = {"type": "object", "properties": {"x": parameter}, "title": "Root"}
    return schema.parameters(ToolSpec("f", "", root))["properties"]["x"]


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ({"const": "a"}, {"type": "STRING", "enum": ["a"]}),
        ({"enum": ["a"]}, {"type": "STRING", "enum": ["a"]}),
        ({"enum": ["a", None]}, {"type": "STRING", "enum": ["a"], "nullable": True}),
        (
            {"type": ["string", "integer"], "description": "A"},
            {"description": "A", "anyOf": [{"description": "A", "type": kind} for kind in ("STRING", "INTEGER")]},
        ),
        *(
            ({"type": "string", "format": name}, {"type": "STRING", "format": name})
            for name in ("date-time", "time", "duration")
        ),
        *(
            ({"type": "integer", key: 1}, {"type": "INTEGER", key: 1})
            for key in ("title", "pattern", "default", "maximum", "minLength", "maxLength", "minItems", "maxItems")
        ),
    ],
)
def test_a_schema_keeps_what_gemini_reads(parameter, expected):
    assert converted(parameter) == expected


@pytest.mark.parametrize(
    ("parameter", "why"),
    [
        (True, "untyped"),
        ({}, "untyped"),
        ({"anyOf": [TEXT, True]}, "untyped"),
        ({"anyOf": [TEXT, False]}, "untyped"),
        ({"properties": {"a": TEXT}, "required": ["b"]}, "untyped"),
        ({"$ref": "#"}, "recursive"),
        ({"$ref": "#/title/x"}, "a reference to #/title/x"),
        ({"allOf": [True]}, "an allOf of several schemas"),
        ({"enum": ["a", 1]}, "a choice of values that are not strings"),
    ],
)
def test_a_schema_that_gemini_cannot_read_is_refused_with_the_reason(parameter, why):
    with pytest.raises(UnsupportedError, match=f"it is {why}\\.$"):
        converted(parameter)


def setup_of(model, **settings):
    return Bench(model, ready=False, **settings).written[0]["setup"]


@pytest.mark.parametrize(
    ("model", "behaviours"),
    [(V3_8, ["BLOCKING", "NON_BLOCKING"]), (V2_5, [None, "NON_BLOCKING"]), (V3_1, [None, None])],
)
def test_a_tool_is_declared_with_a_behaviour_only_where_that_is_needed(model, behaviours):
    declarations = setup_of(model)["tools"][0]["functionDeclarations"]
    assert [declaration.get("behavior") for declaration in declarations] == behaviours
    assert not any("parameters" in declaration for declaration in declarations)


@pytest.mark.parametrize(("model", "is_history"), [(V3_8, True), (V2_5, False)])
def test_only_newer_models_are_told_that_a_seed_is_history(model, is_history):
    assert ("historyConfig" in setup_of(model, seed=[("a", Message("user", "Hi"))])) == is_history


@pytest.mark.parametrize(
    "name", ["silence_duration_ms", "prefix_padding_ms", "start_of_speech_sensitivity", "end_of_speech_sensitivity"]
)
def test_each_setting_of_voice_detection_is_passed_on(name):
    detection = setup_of(V3_8, turn_detection={"type": "server_vad", name: 1})["realtimeInputConfig"]
    assert [*detection["automaticActivityDetection"].values()] == [1]


@pytest.mark.parametrize(("status", "response"), [("ok", {"output": {"error": "No."}}), ("error", {"error": "No."})])
def test_only_a_result_that_succeeded_is_an_output(status, response):
    bench = after(
        V3_8,
        ["ask A", calls("f1"), lambda adapter: adapter.send("f1", ToolOutput("f1", "f", status, {"error": "No."}))],
    )
    assert bench.written[0]["toolResponse"]["functionResponses"][0]["response"] == response


def test_a_microphone_that_stops_ends_its_stream_each_time():
    bench = Bench(V3_8)
    for _ in range(2):
        for step in ("mic", 0.5, "mic", 0.9):
            bench.take(step)
        assert bench.written == []
        bench.take(0.2)
        assert bench.written == [{"realtimeInput": {"audioStreamEnd": True}}]


@pytest.mark.parametrize(
    ("model", "steps", "resumes"),
    [
        (V3_1, [HANDLE], True),
        (V3_1, [HANDLE, sending(Clear())], False),
        (V3_8, [HANDLE, START], False),
        (V3_8, [HANDLE, "tell A", 11], False),
    ],
)
def test_a_handle_is_used_only_if_it_is_known_to_cover_the_call(model, steps, resumes):
    assert (after(model, steps).adapter.resumption() is not None) == resumes


def test_nor_while_a_seed_is_in_doubt():
    assert after(V3_8, [HANDLE], seed=[("a", Message("user", "Hi"))]).adapter.resumption() is None


@pytest.mark.parametrize(("reason", "keeps_handle"), [("Session not found", False), ("Internal error", True)])
def test_a_handle_is_dropped_only_if_it_was_refused(reason, keeps_handle):
    adapter = Bench(V3_8, ready=False, resumption=after(V3_8, [HANDLE]).adapter.resumption()).adapter
    adapter.diagnose(1011, reason)
    assert (adapter.resumption() is not None) == keeps_handle


@pytest.mark.parametrize(("ready", "next"), [(True, "redial"), (False, "give_up")])
def test_a_policy_close_is_final_only_in_the_first_handshake(ready, next):
    assert Bench(V3_8, ready=ready).adapter.diagnose(1008, "").next == next


@pytest.mark.parametrize(("steps", "takes"), [(["ask A", say("a")], False), (["ask A", say("a"), START], True)])
def test_a_note_waits_for_the_reply_unless_the_caller_has_cut_that(steps, takes):
    assert after(V3_8, steps).adapter.takes(Message("context", "VIP")) == takes


def test_a_text_that_is_due_holds_back_another_until_an_alarm_but_no_update():
    adapter = after(V3_8, [START, STOP]).adapter
    assert (adapter.takes(Message("user", "Hi")), adapter.takes(Update()), adapter.deadline) == (False, True, 3)


def test_a_result_waits_in_case_a_request_follows_a_text_and_no_longer():
    adapter = after(V3_8, ["ask A", calls("f1"), sending(Message("user", "Hi"))]).adapter
    assert not adapter.takes(result := ToolOutput("f1", "f", "ok", 1))
    adapter.flush()
    assert (adapter.deadline, adapter.takes(result)) == (0, True)


def test_speech_that_may_not_interrupt_is_no_barge_in():
    bench = Bench(V2_5, turn_detection={"type": "server_vad", "interrupt_response": False})
    assert "barge-in" not in bench.take(heard("Hi"))
