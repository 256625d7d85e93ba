"""A microphone that streams in real time, while a tool ends or the link fails."""

import random
from array import array
from base64 import b64decode

import anyio
import pytest
from steering_support import Steered, speech

import turnlog
from turnlog import events as ev

VOICE = speech(100)
NOISE = array("h", random.Random(1).choices(range(-700, 701), k=2400)).tobytes()


def slow_tool(seconds, **settings):
    async def book() -> str:
        await anyio.sleep(seconds)
        return "booked"

    return turnlog.tool(book, **settings)


def booking(provider, tool, **settings):
    call = Steered(provider, tools=[tool], **settings)
    call.run(call.session.send("Book it"))
    call.model_calls("book")
    return call


def test_a_result_that_waits_for_a_long_turn_is_no_stall():
    with booking("xai", slow_tool(2)) as call:
        call.microphone(0.5, VOICE)
        call.provider.user_starts("Let me tell you")
        call.provider.transcribe()
        call.microphone(12, VOICE)
        assert not call.logged(ev.ConnectionDropped)


def test_questions_that_wait_behind_an_approval_do_not_move_the_call():
    with booking("gpt-live", slow_tool(1, approval=True)) as call:
        for question in ("And my balance", "And my address"):
            call.user_says(question)
            call.provider.delegate()
            call.microphone(12)
        assert not call.logged(ev.ConnectionDropped)


def test_work_that_is_queued_behind_a_running_tool_is_no_stall():
    with booking("gpt-live", slow_tool(25)) as call:
        call.user_says("And my balance")
        call.provider.delegate()
        call.provider.announce_queued()
        call.run(call.session.send("And my address"))
        call.microphone(15)
        assert not call.logged(ev.ConnectionDropped)


def test_a_freeze_is_not_the_end_of_gpt_lives_answer():
    with Steered("gpt-live") as call:
        asked = call.run(call.session.send("My reference?"))
        call.model_starts_saying("Here it is.")
        call.freeze()
        call.microphone(4)
        call.model_says("It is 4 7 1 1.")
        assert call.reply_to(asked).text == "It is 4 7 1 1."


def test_a_freeze_is_not_the_end_of_the_callers_turn_on_gpt_live():
    with Steered("gpt-live") as call:
        call.microphone(1, VOICE)
        call.provider.user_starts("I would like")
        call.freeze()
        call.microphone(4, VOICE)
        assert call.logged(ev.SpeechResent)[0].turn_ids and not call.logged(ev.TranscriptEnded)


@pytest.mark.parametrize("line", [bytes(4800), NOISE], ids=["quiet", "noisy"])
def test_a_question_survives_a_long_outage(line):
    with Steered("openai") as call:
        call.outage(15)
        call.microphone(1, line)
        call.microphone(2, VOICE)
        call.microphone(14, line)
        assert call.session.state == "connected"
        assert [b64decode(frame.get("audio", "")) for frame in call.sent_frames()].count(VOICE) == 20


def test_a_soft_voice_in_an_outage_is_not_taken_for_noise():
    with Steered("openai") as call:
        call.outage(6)
        call.microphone(8, NOISE[:3840] + bytes(960))
        assert call.session.state == "connected" and not call.logged(ev.AudioDiscarded)


def test_words_that_may_not_be_interrupted_silence_the_caller_in_an_outage_too():
    with Steered("openai") as call:
        call.run(call.session.say("This call is recorded.", interruptible=False))
        call.model_starts_saying("This call")
        call.provider.say(" is", 6000)
        call.outage(2)
        call.microphone(4, VOICE)
        assert call.session.state == "connected" and not call.world.sounds


def test_audio_that_covers_an_outage_begins_when_the_caller_has_paused():
    with Steered("openai") as call:
        call.microphone(0.5, VOICE)
        call.provider.user_starts()
        call.outage(10)
        call.run(call.session.say("One moment.", audio=speech(500)))
        call.microphone(1, VOICE)
        assert not call.heard
        call.microphone(1)
        assert call.heard


def test_gemini_is_told_of_a_microphone_that_has_stopped_though_no_other_timer_is_near():
    with Steered("gemini", reconnect=False) as call:
        call.advance(0.5)
        call.microphone(0.3, VOICE)
        call.advance(1.1)
        assert call.sent_frames()[-1] == {"realtimeInput": {"audioStreamEnd": True}}


def test_a_handoff_in_mid_sentence_gives_gpt_lives_next_session_all_of_it():
    async def book() -> str:
        await anyio.sleep(2)
        await turnlog.current_call().session.update(voice="cedar")
        return "transferred"

    with booking("gpt-live", book) as call:
        call.microphone(0.5, VOICE)
        call.provider.user_starts("And my account number is one two three four")
        for _ in range(5):
            call.microphone(0.9, VOICE)
            call.microphone(0.1)  # or it would pass for steady noise
            if not call.logged(ev.ConnectionDropped):
                call.provider.transcribe()
        assert [drop.reason for drop in call.logged(ev.ConnectionDropped)] == ["rollover"]
        [resent] = call.logged(ev.SpeechResent)
        assert resent.turn_ids and resent.ms >= 2000


def test_the_first_sound_of_gpt_lives_next_answer_is_not_given_to_the_one_that_gave_way():
    with Steered("gpt-live", {"audio_leads": True, "idle_frames": True}) as call:
        call.user_says("One")
        call.model_starts_saying("The first answer")
        call.provider.user_starts("Stop")
        call.provider.give_way()
        call.microphone(1, VOICE)
        call.provider.user_stops()
        call.model_starts_saying("Yes?")
        sounds = [chunk.response_id for _, chunk in call.chunks if any(chunk.data)]
        first, second = (started.response_id for started in call.logged(ev.ResponseStarted))
        assert sounds[-1] == second != first
