"""A caller who holds the button, with a microphone that streams in real time."""

from base64 import b64decode

import anyio
import pytest
from steering_support import Steered, speech

import turnlog
from turnlog import events as ev

VOICE = speech(100)
with_commits = pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])


def booking(provider, seconds, then=None, **settings):
    async def book() -> str:
        await anyio.sleep(seconds)
        if then:
            await then(turnlog.current_call().session)
        return "booked"

    call = Steered(provider, tools=[book], turn_detection=None, **settings)
    call.run(call.session.send("Book it"))
    call.model_calls("book")
    return call


def press(call, seconds, frame=VOICE):
    call.run(call.session.interrupt())
    call.microphone(seconds, frame)


def requests(call):
    return [record for record in turnlog.replay(call.session.log).records() if type(record.event) is ev.ReplyRequested]


def appended(call):
    return b"".join(b64decode(frame["audio"]) for frame in call.sent_frames() if "audio" in frame)


@pytest.mark.parametrize("provider", ["openai", "azure"])
@pytest.mark.parametrize("quiet_seconds", [0, 1.5])
def test_a_tools_answer_waits_while_the_caller_holds_the_button(provider, quiet_seconds):
    with booking(provider, 1) as call:
        press(call, quiet_seconds, bytes(4800))
        call.microphone(6, VOICE)
        assert len(requests(call)) == 1
        commit = call.run(call.session.commit_audio())
        [made] = call.logged(ev.CallAssembled)
        assert {*requests(call)[1].event.causes} == {made.call_id, commit}


@pytest.mark.parametrize(
    ("presses", "voiced", "asked_at"), [(False, 40, 2), (True, 0, 2), (True, 3, 4.9), (True, 40, 30)]
)
def test_it_does_not_wait_for_a_microphone_that_is_merely_open(presses, voiced, asked_at):
    with booking("openai", 2) as call:
        if presses:
            call.run(call.session.interrupt())
        call.microphone(voiced, VOICE)
        call.microphone(3)
        assert requests(call)[1].at == pytest.approx(asked_at, abs=0.15)


def test_it_waits_across_a_drop_and_does_not_time_out():
    with booking("openai", 1, reply_timeout=10) as call:
        press(call, 3)
        call.drop()
        call.microphone(12, VOICE)
        assert len(requests(call)) == 1 and not call.logged(ev.ReplyGivenUp)


@pytest.mark.parametrize("provider", ["openai", "gemini"])
def test_an_answer_that_a_drop_cut_off_is_not_said_again_over_a_press(provider):
    with Steered(provider, turn_detection=None) as call:
        call.run(call.session.send("When?"))
        call.model_starts_saying("At")
        call.outage(3)
        call.advance(2)
        press(call, 5)
        assert call.session.state == "connected" and len(requests(call)) == 1


def test_a_tools_filler_waits_and_what_the_app_asks_for_does_not():
    async def filler(session):
        await session.say("Still looking")
        await anyio.sleep_forever()

    with booking("openai", 1, filler) as call:
        press(call, 3)
        assert len(requests(call)) == 1
    with Steered("openai", turn_detection=None) as call:
        press(call, 1)
        call.run(call.session.send("Typed"))
        assert len(requests(call)) == 1


@with_commits
def test_given_audio_waits_for_the_release(provider):
    with Steered(provider, turn_detection=None) as call:
        press(call, 1)
        call.run(call.session.say("Recorded", audio=speech(2000), interruptible=False))
        call.microphone(3, VOICE)
        assert not call.heard
        call.run(call.session.commit_audio())
        assert call.heard == speech(2000)


@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_a_handoff_in_a_pause_of_the_press_takes_its_speech_along(provider):
    with booking(provider, 3, lambda session: session.update(voice="cedar")) as call:
        press(call, 1)
        call.microphone(3)
        assert [drop.reason for drop in call.logged(ev.ConnectionDropped)] == ["rollover"]
        assert appended(call).count(VOICE * 10) == 2


@with_commits
def test_a_chunk_that_trails_the_commit_is_no_new_press(provider):
    with Steered(provider, turn_detection=None) as call:
        press(call, 1)
        commit = call.run(call.session.commit_audio())
        call.microphone(0.1, VOICE)
        call.autopilot()
        assert call.reply_to(commit).status == "answered"
        call.run(call.session.wait_for_playback())
        assert call.run(call.session.wait_for_idle(5), within=6)


@pytest.mark.parametrize("goes_on", ["commit", "speech", "detection"])
def test_that_chunk_is_not_lost(goes_on):
    with Steered("openai", turn_detection=None) as call:
        press(call, 1)
        call.run(call.session.commit_audio(respond=False))
        call.autopilot()
        call.microphone(0.1, VOICE)
        assert appended(call) == VOICE * 10
        if goes_on == "speech":
            call.microphone(0.1, VOICE)
        elif goes_on == "commit":
            call.run(call.session.commit_audio())
        else:
            call.run(call.session.update(turn_detection="server_vad"))
        assert appended(call) == VOICE * (12 if goes_on == "speech" else 11)


def test_a_silent_microphone_that_stays_open_holds_up_neither_a_handoff_nor_idleness():
    with Steered("openai", turn_detection=None) as call:
        idle = call.begin(call.session.wait_for_idle(2))
        call.microphone(3)
        assert idle.result()
        call.run(call.session.update(voice="cedar"))
        call.microphone(1)
        assert [drop.reason for drop in call.logged(ev.ConnectionDropped)] == ["rollover"]


def test_an_announcement_right_behind_an_interruption_does_not_wait_for_a_noisy_microphone():
    async def synthesis():
        await anyio.sleep(0.3)
        yield speech(500)

    with Steered("openai", turn_detection=None) as call:
        press(call, 0)
        call.run(call.session.say("Attention", audio=synthesis()))
        call.microphone(0.5, VOICE)
        assert call.heard == speech(500)
