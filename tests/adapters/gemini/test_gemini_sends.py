"""What Gemini is sent, and when it has to wait."""

import pytest
from gemini_support import START, TC, V2_5, V3_8, Bench, calls, say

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
