"""Where Gemini is dialled, what a close means, and what a new connection is given."""

import pytest
from field_support import drops, logged, sent_frames

import turnlog
from turnlog import adapters
from turnlog import events as ev
from turnlog.adapters.gemini.config import locate
from turnlog.core.log.values import Setup
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_1, GEMINI_3_8
from turnlog.simulation.world.call import Call

CASCADE = "vertex:gemini-live-2.5-flash"
MODELS = [GEMINI_2_5, CASCADE, GEMINI_3_1, GEMINI_3_8]
EARLIER = [{"role": "user", "content": "Is it cold?"}, {"role": "assistant", "content": "Very."}]
KEY, PROJECT, REGION = {"GOOGLE_API_KEY": "AIzaK"}, {"GOOGLE_CLOUD_PROJECT": "p"}, {"GOOGLE_CLOUD_LOCATION": "us-east4"}
SHORT_NAME = "publishers/google/models/m"


def located(name, key, environ, url=None):
    endpoint, model = locate(
        adapters.resolve(f"vertex:{name}", {})[1], Setup(model=f"vertex:{name}"), key, url, environ
    )
    return endpoint.url.split("/")[2].removesuffix(".googleapis.com"), *endpoint.headers, model.removesuffix(SHORT_NAME)


@pytest.mark.parametrize(
    ("key", "environ", "host", "header", "prefix"),
    [
        ("AIzaK", KEY, "aiplatform", "x-goog-api-key", ""),
        ("AIzaK", KEY | REGION, "us-east4-aiplatform", "x-goog-api-key", ""),
        ("AIzaK", KEY | PROJECT | REGION, "us-east4-aiplatform", "x-goog-api-key", "projects/p/locations/us-east4/"),
        ("AIzaPassedIn", KEY | PROJECT | REGION, "aiplatform", "x-goog-api-key", ""),
        ("ya29.t", PROJECT, "us-central1-aiplatform", "Authorization", "projects/p/locations/us-central1/"),
        (
            "ya29.t",
            PROJECT | {"GOOGLE_CLOUD_LOCATION": "eu"},
            "aiplatform.eu.rep",
            "Authorization",
            "projects/p/locations/eu/",
        ),
        (
            "ya29.t",
            PROJECT | {"GOOGLE_CLOUD_LOCATION": "global"},
            "aiplatform",
            "Authorization",
            "projects/p/locations/global/",
        ),
    ],
)
def test_the_vertex_host_and_model_name(key, environ, host, header, prefix):
    assert located("m", key, environ) == (host, header, prefix)


def test_a_full_model_name_gives_the_project_and_the_region():
    prefix = "projects/q/locations/asia-east1/"
    assert located(prefix + SHORT_NAME, "ya29.t", REGION) == ("asia-east1-aiplatform", "Authorization", prefix)


def test_a_token_without_a_project_is_not_dialled():
    with pytest.raises(turnlog.ConfigError, match="GOOGLE_CLOUD_PROJECT"):
        Call("vertex", api_key="ya29.t")
    assert located("m", "ya29.t", {}, url="wss://gateway.test")[1] == "Authorization"


def test_a_robotics_model_has_only_text():
    with pytest.raises(turnlog.UnsupportedError, match="output='text'"):
        Call("gemini:gemini-robotics-er-2")
    with Call("gemini:gemini-robotics-er-2", output="text") as call:
        sent, reply = do.ask(call), do.answer(call)
        assert do.outcome(sent) == ("answered", reply)


@pytest.mark.parametrize("code", [1007, 1008])
@pytest.mark.parametrize("model", MODELS)
def test_a_refusal_of_settings_that_have_worked_is_redialled(model, code):
    with Call(model, reconnect=turnlog.Reconnect(resend=0)) as call:
        do.ask(call), do.answer(call)
        call.provider.issue_handle()
        speech, wait = do.talk(call), call.wait()
        call.provider.refuse_at_random(code)
        reply = do.answer(call)

        assert (do.outcome(wait), drops(call)) == (("answered", reply), ["closed"])
        assert call.truth.responses[-1].answers[-1].text == speech
        assert not logged(call, ev.ProfileAdjusted)


def test_a_resumed_connection_that_is_refused_too_loses_its_handle():
    with Call(GEMINI_3_8) as call:
        sent = do.ask(call)
        do.answer(call)
        for _ in range(2):
            call.provider.refuse_at_random(1007)
            call.advance(1)
        assert [opened.resumed for opened in logged(call, ev.ConnectionOpened)][-2:] == [True, False]
        assert do.received(call, sent.text) == [sent.text]


@pytest.mark.parametrize(
    ("code", "reason", "redialled"),
    [
        (1008, "Operation is not implemented, or supported, or enabled.", True),
        (1007, "Request contains an invalid argument.", False),
        (1007, "API key not valid. Please pass a valid API key.", False),
        (1011, "RESOURCE_EXHAUSTED: You exceeded your current quota.", False),
        (1011, "Resource has been exhausted (e.g. check quota).", True),
        (1011, "Quota exceeded for bidi_gen_concurrent_reqs_per_project.", True),
        (1007, "The model is overloaded. Please try again later.", True),
        (1013, "", True),
    ],
)
def test_a_close_before_the_first_reply(code, reason, redialled):
    with Call(GEMINI_3_8) as call:
        call.world.drop(code, reason)
        call.settle()
        assert (call.server.ready, isinstance(call.app.error, turnlog.ProviderError)) == (redialled, not redialled)


def test_what_a_close_taught_outlives_a_crash():
    with Call(GEMINI_3_1, history=EARLIER, variants={"gemini": {"refuses_history": True}}) as call:
        call.crash()
        assert (len(call.truth.refusals), do.received(call, "Very.")) == (1, ["Very."])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("during_outage", [False, True])
def test_one_large_result_does_not_empty_a_seed(model, during_outage):
    with Call(model, history=EARLIER) as call:
        sent = do.ask(call)
        do.respond_with_calls(call)
        call.fail_next_dial()
        steps = [lambda: call.tool_returns(0, "Rows: " + "a" * 600_000), call.drop]
        for step in reversed(steps) if during_outage else steps:
            step()
        call.advance(3)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        known = ["Is it cold?", "Very.", sent.text, "Rows: "]
        assert do.received(call, *known) == known
        assert logged(call, ev.SeedTrimmed)[0].ids == (sent.reply.tool_calls[0].call_id,)


@pytest.mark.parametrize(("model", "turns"), [(GEMINI_2_5, 1), (CASCADE, 1), (GEMINI_3_1, 0), (GEMINI_3_8, 0)])
def test_a_bare_request_has_a_placeholder_where_it_needs_one(model, turns):
    with Call(model, record="frames") as call:
        asked, reply = call.request_reply(), do.answer(call)

        assert (do.outcome(asked), do.story(call.session.history)) == (("answered", reply), [reply])
        assert len(sent_frames(call, "clientContent")[0]["clientContent"]["turns"]) == turns


@pytest.mark.parametrize(("model", "recaps"), [(GEMINI_2_5, 1), (GEMINI_3_8, 0)])
def test_speech_after_a_seed_is_answered_with_the_history_in_view(model, recaps):
    with Call(model, history=EARLIER) as call:
        assert not do.can(call, "begin")  # an app that only types gets no recap
        call.send_audio()
        call.heal()
        assert len(call.truth.responses) == recaps
        do.talk(call)
        do.answer(call)
        assert "Very." in [item.text for item in call.truth.responses[-1].saw]


def test_an_ephemeral_token_has_an_endpoint_and_a_header_of_its_own():
    with Call(GEMINI_3_8, api_key="auth_tokens/a") as call:
        question = call.send()
    assert question.reply.status == "answered"
    endpoint, _ = locate(adapters.resolve(GEMINI_3_8, {})[1], Setup(model=GEMINI_3_8), "auth_tokens/a", None, {})
    assert endpoint.url.endswith("v1alpha.GenerativeService.BidiGenerateContentConstrained")
    assert endpoint.headers == {"Authorization": "Token auth_tokens/a"}


def test_a_setting_of_turn_detection_that_it_lacks_is_refused_by_name():
    with pytest.raises(turnlog.UnsupportedError, match="does not support threshold in turn_detection"):
        Call(GEMINI_3_8, turn_detection={"type": "server_vad", "threshold": 0.5})
