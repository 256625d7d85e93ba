"""`reply_timeout` counts from the provider's last progress, and the call goes on after it."""

import pytest
from support import PROVIDERS

from turnlog.simulation import Call
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_8


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_response_that_stops_is_given_up_and_the_next_question_is_answered(provider):
    with Call(provider, reply_timeout=1.5) as call:
        first = call.send()
        do.play(call, "backend_begin" if provider == "gpt-live" else "begin say")
        call.advance(1.4 if provider == "gpt-live" else 1.6)  # from the end of its 0.2 s of audio
        assert first.reply is None
        call.advance(0.2)
        assert (first.reply.status, first.reply.error.code) == ("timed_out", "reply_timeout")
        assert not [entry for entry in call.session.pending if entry.kind == "assistant"]
        call.heal()
        second = call.send()
        call.heal()
        assert second.reply.status == "answered"


def test_text_with_no_audio_is_progress():
    with Call("openai", output="text", reply_timeout=5) as call:
        question = call.send()
        call.provider.begin()
        for _ in range(3):
            call.advance(4)
            call.provider.say()
    assert question.reply.status == "answered"


@pytest.mark.parametrize("model", [GEMINI_2_5, GEMINI_3_8])
@pytest.mark.parametrize("is_direction", [False, True])
def test_the_end_of_a_gemini_turn_that_was_given_up_does_not_answer_the_next_prompt(model, is_direction):
    with Call(model, reply_timeout=5) as call:
        call.send()
        do.play(call, "begin say")
        call.advance(6)
        second = call.steer.say() if is_direction else call.send()
    assert (second.reply.status, second.reply.text) == ("answered", call.truth.responses[-1].words[0][1].strip())


@pytest.mark.parametrize("provider", ["openai", "gemini", "vertex:gemini-live-2.5-flash"])
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_spoken_turn_whose_reply_is_given_up_joins_history(provider, has_begun):
    with Call(provider, reply_timeout=5, turn_detection=None) as call:
        call.send_audio()
        question = call.commit_audio()
        do.play(call, "begin say" * has_begun)
        call.advance(20)
        assert question.reply.status == "timed_out"
        assert (call.session.pending, call.session.history[0].spoken) == ((), True)


@pytest.mark.parametrize("provider", ["openai", "xai", GEMINI_3_8])
def test_a_caller_who_talks_for_longer_than_the_timeout_gets_their_answer(provider):
    with Call(provider, reply_timeout=5) as call:
        call.send_audio()
        call.provider.user_starts()
        wait = call.wait()
        for _ in range(24):
            call.send_audio(500)
            call.advance(0.5)
        call.provider.user_stops()
    assert wait.reply.status == "answered"


def test_a_turn_that_never_ends_times_out_once_the_caller_is_quiet():
    with Call("openai", reply_timeout=5) as call:
        call.send_audio()
        call.provider.user_starts()
        wait = call.wait()
        for tenth in range(80):
            assert not wait.done
            call.send_audio(100, loud=tenth <= 30)
            call.advance(0.1)
        call.advance(0.1)
        assert wait.reply.status == "timed_out"


def test_gemini_may_end_its_turn_only_when_a_long_answer_has_played():
    with Call(GEMINI_3_8, reply_timeout=5) as call:
        question = call.send()
        call.provider.begin()
        call.provider.say(ms=12_000)
        call.advance(12.5)
    assert question.reply.status == "answered"


@pytest.mark.parametrize("before", ["", "start_call"])
def test_a_call_of_gpt_live_work_that_was_given_up_does_not_block_the_next_question(before):
    with Call("gpt-live", reply_timeout=5) as call:
        call.send()
        do.play(call, f"backend_begin {before}")
        call.advance(6)
        call.provider.call()
        second = call.send()
    assert second.reply.status == "answered"


@pytest.mark.parametrize("settings", [{}, {"call_id": "rtc_1"}, {"reconnect": False}], ids=str)
def test_the_time_that_the_caller_speaks_is_not_counted(settings):
    with Call("openai", reply_timeout=10, **settings) as call:
        send_audio = (lambda: None) if "call_id" in settings else call.send_audio
        send_audio()
        call.provider.user_starts()
        wait = call.wait()
        for _ in range(30):
            send_audio()
            call.advance(0.5)
        call.provider.user_stops()
    assert wait.reply.status == "answered"


def test_a_turn_of_an_attached_call_that_never_ends_is_given_up_after_two_minutes():
    with Call("openai", reply_timeout=10, call_id="rtc_1") as call:
        call.provider.user_starts()
        wait = call.wait()
        call.advance(129)
        assert wait.reply is None
        call.advance(2)
        assert wait.reply.status == "timed_out"
