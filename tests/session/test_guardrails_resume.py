"""Speech whose verdict had not come when its process left."""

import anyio
import pytest
from steering_support import Steered, everywhere, speech

import turnlog
from turnlog import events as ev


@pytest.fixture
def runs():
    return []


@pytest.fixture
def guarded(runs):
    async def wipe() -> None:
        runs.append(1)

    async def no_cards(check):
        await anyio.sleep(1)
        return turnlog.Verdict("4111" in check.text, "a card")

    return {"tools": [wipe], "guardrails": [no_cards]}


def without_cards(text):
    return text.replace("4111", "####")


def asks_for_a_wipe(call):
    call.user_says("Wipe card 4111")
    call.model_calls("wipe")
    call.advance(0.3)


def suspend_and_resume(call, **settings):
    call.run(call.session.suspend())
    call.crash(**settings)


def blocked_turns(call):
    return [event.subject_id for event in call.logged(ev.Blocked) if event.subject_id.startswith("turn")]


@everywhere
def test_a_call_made_on_speech_that_ended_with_a_suspend_does_not_run(provider, guarded, runs):
    with Steered(provider, **guarded) as call:
        asks_for_a_wipe(call)
        suspend_and_resume(call, **guarded)
        call.advance(5)

        assert not runs and len(blocked_turns(call)) == 1


@pytest.mark.parametrize("provider", ["xai", "gemini", "gpt-live"])
def test_words_that_a_suspend_cut_off_are_judged(provider, guarded):
    with Steered(provider, **guarded) as call:
        call.run(call.session.send_audio(speech(300)))
        call.provider.user_starts("4111 is my card")
        call.provider.transcribe()
        suspend_and_resume(call, **guarded)
        call.advance(5)

        assert len(blocked_turns(call)) == 1


def test_a_call_does_not_run_on_a_response_check_of_redacted_history(guarded, runs):
    async def no_cards(check):
        await anyio.sleep(1)
        return turnlog.Verdict("4111" in str(check.messages), "a card")

    guarded |= {"guardrails": [turnlog.Guardrail(no_cards, on=["response"])], "redact": without_cards}
    with Steered("openai", **guarded) as call:
        asks_for_a_wipe(call)
        suspend_and_resume(call, **guarded)
        call.advance(5)

        assert not runs and [event.status for event in call.logged(ev.ToolFinished)] == ["not_run"]


def test_no_crash_parts_a_transcript_from_its_hold(guarded):
    with Steered("openai", **guarded) as call:
        call.user_says("Wipe card 4111")
        assert [type(event) for event in call.logged((ev.HeldForCheck, ev.TranscriptEnded))] == [
            ev.HeldForCheck,
            ev.TranscriptEnded,
        ]


@everywhere
@pytest.mark.parametrize("leave", [suspend_and_resume, Steered.crash])
def test_a_call_does_not_run_on_a_verdict_about_redacted_words(provider, leave, guarded, runs):
    guarded["redact"] = without_cards
    with Steered(provider, **guarded) as call:
        asks_for_a_wipe(call)
        leave(call, **guarded)
        call.advance(5)

        assert not runs and [event.status for event in call.logged(ev.ToolFinished)] == ["not_run"]
