"""What each dialect is told of the settings, and of one reply."""

import pytest
from msgspec import structs
from realtime_support import opened, play, ready, sent, written

from turnlog import adapters
from turnlog.core.adapter import Expiring
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import AudioFormat, Message, PastCall, Request, Setup, Update

VOICE_LIVE = "voice-live:gpt-realtime"
PATIENT = {"type": "server_vad", "silence_duration_ms": 900}


def session_of(model, **setup):
    [update] = written(opened(model, **setup))
    return update["session"]


def updated(model, before, **changes):
    adapter = ready(model, turn_detection=before)
    adapter.reconfigure(structs.replace(adapter.setup, **changes))
    [update] = sent(adapter, [lambda adapter: adapter.send("u", Update())])
    return update["session"]


@pytest.mark.parametrize(
    ("model", "voice", "kind"),
    [
        ("gpt-realtime", "marin", "openai"),
        ("gpt-realtime", "en-US-AvaNeural", "azure-standard"),
        ("gpt-4.1", "ava", "azure-standard"),
        ("phi4-mm-realtime", "ava", "azure-standard"),
        ("azure-realtime", "ava", "azure-realtime-native"),
    ],
)
def test_voice_live_is_told_whose_voice_it_is(model, voice, kind):
    assert session_of(f"voice-live:{model}", voice=voice)["voice"] == {"type": kind, "name": voice}


@pytest.mark.parametrize(
    ("format", "heard", "spoken"),
    [
        (AudioFormat("pcm16", 24000), "pcm16", "pcm16"),
        (AudioFormat("pcm16", 16000), "pcm16", "pcm16_16000hz"),
        (AudioFormat("ulaw", 8000), "g711_ulaw", "g711_ulaw"),
        (AudioFormat("alaw", 8000), "g711_alaw", "g711_alaw"),
    ],
)
def test_voice_live_has_its_own_names_for_formats(format, heard, spoken):
    session = session_of(VOICE_LIVE, input_format=format, output_format=format)
    assert (session["input_audio_format"], session["input_audio_sampling_rate"]) == (heard, format.rate)
    assert session["output_audio_format"] == spoken


def test_voice_live_can_write_and_leave_speech_untranscribed():
    session = session_of(VOICE_LIVE, output="text", transcription=False)
    assert session["modalities"] == ["text"]
    assert not session.keys() & {"input_audio_transcription", "voice"}


def test_the_environment_can_name_voice_lives_api_version():
    environ = {"AZURE_VOICELIVE_ENDPOINT": "https://host", "AZURE_VOICELIVE_API_VERSION": "2031-01-01"}
    assert opened(VOICE_LIVE).endpoint("k", None, environ).url.endswith("&api-version=2031-01-01")


def test_an_update_has_voice_detection_only_if_that_changed():
    assert "audio" not in updated("openai:gpt-realtime", PATIENT, instructions="Be brief.")
    quick = {"type": "server_vad"}
    assert updated("openai:gpt-realtime", PATIENT, turn_detection=quick)["audio"] == {
        "input": {"turn_detection": quick}
    }
    assert updated(VOICE_LIVE, PATIENT, turn_detection=quick)["turn_detection"] == quick


@pytest.mark.parametrize("name", ["create_response", "interrupt_response"])
def test_an_update_puts_back_a_default_that_the_old_detection_had_changed(name):
    session = updated("openai:gpt-realtime", {"type": "server_vad", name: False}, turn_detection=PATIENT)
    assert session["audio"]["input"]["turn_detection"] == PATIENT | {name: True}


@pytest.mark.parametrize(
    ("direction", "keys"),
    [
        (Request(words="Hello."), {"instructions", "tool_choice"}),
        (Request(instructions="Stall.", during="call"), {"instructions", "tool_choice"}),
        (Request(instructions="Look it up."), {"instructions"}),
        (Request(interruptible=False), set()),
    ],
)
def test_set_words_and_filler_may_call_no_tool(direction, keys):
    [request] = sent(ready(instructions="Be brief."), [lambda adapter: adapter.direct("d", direction)])
    assert request["response"].keys() - {"metadata"} == keys


@pytest.mark.parametrize("heard", [{}, {"transcription": {"model": "theirs"}}])
def test_an_attached_call_is_given_transcription_only_if_it_says_that_it_has_none(heard):
    echo = {"type": "session.updated", "session": {"audio": {"input": heard}}}
    assert sent(opened(call_id="rtc_1"), [echo]) == []


def test_an_attached_call_is_not_given_the_transcription_that_options_turned_off():
    off = {"audio": {"input": {"transcription": None}}}
    assert sent(opened(call_id="rtc_1", options=off), [{"type": "session.updated", "session": off}]) == []


def test_the_providers_own_tools_must_be_a_list():
    with pytest.raises(ConfigError, match="must be a list"):
        opened().check(Setup(model="openai:gpt-realtime", options={"tools": {}}))


def test_an_aside_gets_the_options_but_for_tools():
    kind, _ = adapters.resolve("openai:gpt-realtime", {})
    assert kind.without_tools({"tools": [], "tool_choice": "required", "tracing": "auto"}) == {"tracing": "auto"}


def test_xai_announces_no_time_limit_and_has_one_of_two_hours():
    assert play(opened("xai:grok-voice-latest"), [{"type": "session.updated"}])[-1] == Expiring(7200)


@pytest.mark.parametrize(
    ("model", "id_chars", "role"), [("openai:gpt-realtime", 32, "system"), ("xai:grok", 256, "user")]
)
def test_a_call_id_that_is_too_long_is_replaced_and_context_has_its_role(model, id_chars, role):
    past = [*(PastCall("c" * length, "f", {}) for length in (id_chars, id_chars + 1)), Message("context", "VIP")]
    kept, replaced, context = (
        frame["item"] for frame in sent(ready(model), [lambda adapter: [adapter.send_seed("s", said) for said in past]])
    )
    assert (len(kept["call_id"]), len(replaced["call_id"]) <= 32, context["role"]) == (id_chars, True, role)
