"""Speech cannot be kept from the provider, so its verdict falls on the response to it."""

import pytest
from guardrail_support import INPUT, after_a_reconnect, audio_of, user_says
from tool_support import (
    everywhere,
    finish,
)

from turnlog.simulation.world.call import Call

speaking_at_once = pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])


@speaking_at_once
def test_flagged_speech_cuts_its_answer_and_neither_is_seeded(provider):
    with Call(provider, guardrail=INPUT) as call:
        wait = user_says(call, "secret words")
        call.provider.begin()
        call.provider.say("Certainly", 5000)
        call.advance(0.5)
        call.check_flags()
        assert (wait.reply.status, call.app.chunks[-1].clear) == ("blocked", True)
        known = after_a_reconnect(call)
        assert "secret" not in known and "Certainly" not in known


def test_an_answer_that_begins_after_its_speech_was_blocked_is_not_heard():
    with Call("openai", guardrail=INPUT) as call:
        user_says(call, "secret")
        call.check_flags()
        call.heal()
        assert not audio_of(call)
        assert [response.status for response in call.truth.responses] == ["cancelled"]


@everywhere
@pytest.mark.parametrize("passes", [True, False])
def test_a_call_waits_for_the_verdict_on_the_speech_that_led_to_it(provider, passes):
    with Call(provider, guardrail=INPUT) as call:
        wait = user_says(call, "delete my account")
        call.provider.delegate() if provider == "gpt-live" else call.provider.begin()
        call.provider.call()
        finish(call)
        call.advance(4)
        assert "delete my account" in call.open_checks[0].subject
        assert not call.app.runs
        (call.check_passes if passes else call.check_flags)()
        call.heal()
        assert (len(call.app.runs), wait.reply.status) == ((1, "answered") if passes else (0, "blocked"))


def test_an_answer_that_is_quicker_than_the_transcript_waits_for_it():
    with Call("openai", guardrail=INPUT | {"hold_audio": True}, turn_detection=None) as call:
        call.send_audio()
        sent = call.commit_audio()
        call.provider.begin()
        call.provider.say()
        call.provider.finish()
        call.advance(2)
        while not call.open_checks:
            call.provider.transcribe()
        call.check_flags()
        assert (sent.reply.status, audio_of(call)) == ("blocked", b"")


def test_a_transcript_that_does_not_come_holds_the_answer_for_three_seconds():
    with Call("openai", guardrail=INPUT) as call:
        user_says(call, "mumble", transcribed=False)
        call.provider.begin()
        call.provider.call()
        call.advance(2.9)
        assert not call.app.runs
        call.advance(0.2)
        assert call.app.runs
