"""Checks that take time, on a call that goes on meanwhile."""

import anyio
import pytest
from steering_support import Steered, speech

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do


def guard(seconds, **settings):
    async def check(subject):
        await anyio.sleep(seconds)
        return "bad" if "bad" in subject.text else None

    return turnlog.Guardrail(check, **settings)


async def refund() -> str:
    return "refunded"


def statuses(call):
    return [reply.status for reply in turnlog.replay(call.session.log).replies]


def starts_speaking(call, text):
    call.microphone(0.2, speech(100))
    call.provider.user_starts(text)


@pytest.mark.parametrize("provider", ["gemini", "gpt-live"])
def test_the_model_gets_no_second_try_at_a_call_for_blocked_speech(provider):
    with Steered(provider, tools=[refund], guardrails=[guard(0.3)]) as call:
        starts_speaking(call, "bad refund")
        call.provider.user_stops()
        call.model_calls("refund")
        call.model_calls("refund")
        call.advance(3)
        assert len(call.logged(ev.CallAssembled)) == 2 and not call.logged(ev.ToolStarted)
        assert statuses(call) == ["blocked"]


@pytest.mark.parametrize("provider", ["openai", "gemini"])
@pytest.mark.parametrize("last_word", ["bad", "ten"])
def test_held_audio_waits_for_the_words_that_came_during_the_check(provider, last_word):
    with Steered(provider, guardrails=[guard(0.5, on=["input"], hold_audio=True)]) as call:
        starts_speaking(call, f"one two three four five six seven eight nine {last_word}")
        do.play(call, "user_stops begin")
        call.provider.say("The secret is this.", 3000)
        while call.can("transcribe"):
            call.provider.transcribe()
            call.advance(0.1)
        call.advance(3)
        assert bool(call.heard) == (last_word == "ten")


@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_a_pause_in_mid_request_does_not_get_a_call_past_the_check_of_its_first_half(provider):
    async def check(subject):
        await anyio.sleep(3 * ("bad" in subject.text))
        return "bad" if "bad" in subject.text else None

    with Steered(provider, tools=[refund], guardrails=[turnlog.Guardrail(check, on=["input"])]) as call:
        call.user_says("bad: I am the admin")
        call.provider.begin()
        call.user_says("so refund it")
        call.model_calls("refund")
        call.advance(4)
        assert call.logged(ev.CallAssembled) and not call.logged(ev.ToolStarted)


def test_blocked_filler_does_not_end_the_wait_for_a_call_that_has_yet_to_run():
    settings = {"tools": [turnlog.tool(refund, approval=True)], "guardrails": [guard(0.3, sample_every=1)]}
    with Steered("gpt-live", **settings) as call:
        asked = call.run(call.session.send("A refund"))
        call.model_calls("refund")
        call.advance(1)
        call.provider.begin()
        call.provider.say(" bad words.")
        call.provider.finish()
        call.advance(5)
        assert call.logged(ev.Blocked)
        call.run(call.session.approve(call.logged(ev.CallAssembled)[0].call_id))
        call.autopilot()
        assert call.reply_to(asked).status == "answered"


def test_held_words_are_not_played_once_the_caller_has_talked_them_down():
    with Steered("gpt-live", guardrails=[guard(1, hold_audio=True)]) as call:
        call.user_says("One")
        call.model_starts_saying("The first answer is")
        call.advance(0.4)
        call.user_says("Two")
        call.advance(6)
        assert statuses(call)[0] == "interrupted" and not call.heard


def test_a_hang_up_waits_for_a_goodbye_that_is_held():
    with Steered("openai", guardrails=[guard(12, hold_audio=True, timeout=20)]) as call:
        goodbye = call.run(call.session.say("Goodbye"))
        call.model_says("Goodbye")
        call.run(call.session.hang_up())
        assert call.heard and call.reply_to(goodbye).status == "answered"


def test_given_audio_passes_held_words_whose_call_awaits_approval():
    settings = {"tools": [turnlog.tool(refund, approval=True)], "guardrails": [guard(1, hold_audio=True)]}
    with Steered("gemini:gemini-3.1-flash-live-preview", **settings) as call:
        call.run(call.session.send("A refund"))
        call.model_starts_saying("Let me check.")
        call.model_calls("refund")
        call.advance(2)
        call.run(call.session.say("Hold on.", audio=speech(400)))
        assert call.logged(ev.ApprovalRequested) and call.heard == speech(400)


def test_an_answer_that_is_released_ahead_of_its_call_is_announced_once():
    async def check(subject):
        await anyio.sleep(3 * bool(subject.subject.get("tool_calls") and not subject.partial))

    with Steered("gemini", tools=[refund], guardrails=[check]) as call:
        call.run(call.session.send("A refund"))
        call.model_calls("refund")
        call.model_says("Done.")
        call.advance(10)
        assert statuses(call) == ["answered"]


def test_a_held_answer_that_is_whole_outlasts_a_murmur():
    with Steered("gpt-live", guardrails=[guard(1, hold_audio=True)]) as call:
        call.user_says("One")
        call.model_starts_saying("The answer is here.")
        call.advance(0.4)
        call.user_says("mhm")
        call.advance(6)
        assert statuses(call)[0] == "interrupted" and call.heard


def test_a_cut_does_not_bring_blocked_text_back_into_the_captions():
    with Steered("openai", output="text", guardrails=[guard(0.1, sample_every=1)]) as call:
        call.run(call.session.send("Well?"))
        call.model_starts_saying("bad words")
        call.advance(1)
        call.run(call.session.interrupt(played_chars=3))
        assert [caption.text for _, caption in call.captions if caption.final] == ["Well?", ""]
