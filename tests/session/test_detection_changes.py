"""Changing between voice detection and push-to-talk in mid-call."""

import pytest
from steering_support import Steered, speech

from turnlog import events as ev

with_both = pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini"])


@with_both
@pytest.mark.parametrize("audio_first", [False, True])
def test_turning_detection_on_waits_for_no_commit(provider, audio_first):
    with Steered(provider, turn_detection=None) as call:
        if audio_first:
            call.run(call.session.send_audio(speech(400)))
            call.advance(3)
        else:
            call.run(call.session.say("Hello."))
            call.model_starts_saying("Hello.")
        call.run(call.session.update(turn_detection="server_vad"))
        call.run(call.session.send_audio(speech(400)))
        call.autopilot()
        call.advance(3)

        assert call.server.switches["detects"]
        assert sum(connection > 0 for connection, _ in call.world.sounds) == 1 + audio_first
        assert not call.logged(ev.PlaybackCut)


def test_a_call_that_has_changed_to_push_to_talk_can_be_idle():
    with Steered("openai") as call:
        call.run(call.session.send_audio(bytes(960)))
        call.run(call.session.update(turn_detection=None))
        assert call.run(call.session.wait_for_idle(2), within=3)


def push(call):
    call.run(call.session.send_audio(speech(400)))
    return call.run(call.session.commit_audio())


def overhear(call):
    """What the provider takes from its microphone from now on."""
    take, heard = call.server.microphone, []
    call.server.microphone = lambda: heard.append(take()) or heard[-1]
    return heard


def roles(call):
    return [line.partition(":")[0] for line in call.transcript()]


@with_both
def test_a_push_during_the_reply_in_which_detection_went_off_is_answered(provider):
    with Steered(provider) as call:
        call.run(call.session.send("Hello"))
        call.model_starts_saying("A greeting")
        call.run(call.session.update(turn_detection=None))
        commit = push(call)
        call.autopilot()

        assert call.reply_to(commit).status == "answered"
        assert [connection for connection, _ in call.world.sounds] == [1]


@with_both
@pytest.mark.parametrize("was_pushed", [False, True])
def test_turning_detection_off_ends_the_turn_that_is_being_spoken(provider, was_pushed):
    with Steered(provider, turn_detection=None if was_pushed else "server_vad") as call:
        call.run(call.session.send_audio(speech(600)))
        for detection in ("server_vad", None, "server_vad") if was_pushed else ():
            call.run(call.session.update(turn_detection=detection))
        call.advance(3 * was_pushed)
        call.provider.user_starts()
        heard = overhear(call)
        call.run(call.session.update(turn_detection=None))

        [(audio, _, rate)] = [piece for piece in heard if piece[0]]
        assert len(audio) > 2 * rate and audio.endswith(bytes(2 * rate))  # only silence ends a turn


@with_both
@pytest.mark.parametrize("turns_off_first", [False, True])
def test_detected_speech_that_a_drop_cut_is_committed_on_a_push_to_talk_connection(provider, turns_off_first):
    replies = []

    async def collect():
        replies.extend([reply.status async for reply in call.session.replies()])

    with Steered(provider) as call:
        listening = call.begin(collect())
        call.run(call.session.send_audio(speech(600)))
        call.provider.user_starts("My question")
        while call.can("transcribe") and not call.logged(ev.TranscriptExtended):
            call.provider.transcribe()
        steps = [lambda: call.outage(2), lambda: call.run(call.session.update(turn_detection=None))]
        for step in reversed(steps) if turns_off_first else steps:
            step()
        call.autopilot()
        call.advance(20)
        call.run(call.session.close())

        assert listening.done() and replies == ["answered"]
        assert roles(call) == ["user", "assistant"]


@with_both
def test_silence_from_before_the_change_begins_no_pushed_turn(provider):
    with Steered(provider) as call:
        call.outage(2)
        call.run(call.session.send_audio(bytes(9600)))
        call.run(call.session.update(turn_detection=None))
        call.autopilot()
        call.advance(10)

        assert not (call.logged(ev.SpeechStarted) or call.logged(ev.ResponseStarted) or call.logged(ev.InputRejected))


def test_a_change_that_is_taken_back_does_not_carry_a_new_voice_to_the_old_connection():
    with Steered("openai") as call:
        call.run(call.session.send("Hello"))
        call.model_starts_saying("A greeting")
        call.run(call.session.update(turn_detection=None))
        call.run(call.session.update(turn_detection="server_vad", voice="cedar"))
        call.run(call.session.send_audio(speech(400)))
        call.autopilot()
        call.advance(10)

        assert [connection for connection, _ in call.world.sounds] == [1]
        assert call.server.switches["detects"]


@with_both
def test_words_that_wait_for_a_pushed_turn_do_not_hold_up_turning_detection_on(provider):
    with Steered(provider, turn_detection=None) as call:
        call.run(call.session.send_audio(speech(400)))
        words = call.run(call.session.say("Hold on."))
        call.run(call.session.update(turn_detection="server_vad"))
        call.autopilot()
        call.advance(5)

        assert call.server.switches["detects"] and call.reply_to(words).status == "answered"


def test_semantic_detection_gets_its_longest_pause():
    with Steered("openai", turn_detection="semantic_vad") as call:
        call.run(call.session.send_audio(speech(600)))
        call.provider.user_starts()
        heard = overhear(call)
        call.run(call.session.update(turn_detection=None))

        assert b"".join(audio for audio, _, _ in heard).endswith(bytes(8 * 48_000))


def test_a_message_behind_given_audio_does_not_hold_up_turning_detection_on():
    with Steered("openai", turn_detection=None) as call:
        call.run(call.session.say("Please hold.", speech(30_000)))
        call.run(call.session.send("The caller is on hold.", role="system"))
        call.run(call.session.update(turn_detection="server_vad"))
        call.run(call.session.send_audio(speech(400)))
        call.advance(3)

        assert [connection for connection, _ in call.world.sounds] == [1]


@pytest.mark.parametrize("replies", [True, False])
def test_what_was_said_in_an_outage_is_answered_as_detection_would_have(replies):
    with Steered("openai", turn_detection={"create_response": replies}) as call:
        call.outage(2)
        call.run(call.session.send_audio(speech(400)))
        call.run(call.session.update(turn_detection=None))
        call.autopilot()
        call.advance(10)

        assert roles(call) == ["user", *["assistant"] * replies]


@with_both
def test_speech_between_turning_detection_on_and_off_again_is_answered(provider):
    with Steered(provider, turn_detection=None) as call:
        call.run(call.session.send("Hello"))
        call.model_starts_saying("A greeting")
        call.run(call.session.update(turn_detection="server_vad"))
        call.run(call.session.send_audio(speech(400)))
        call.run(call.session.update(turn_detection=None))
        call.autopilot()
        call.advance(10)

        assert roles(call) == ["user", "assistant"] * 2


def test_a_question_that_a_push_cut_off_does_not_hold_up_turning_detection_on():
    with Steered("gemini", turn_detection=None) as call:
        call.run(call.session.send("Hello"))
        call.run(call.session.send_audio(speech(400)))
        call.run(call.session.update(turn_detection="server_vad"))
        call.advance(3)

        assert call.server.switches["detects"]


def test_a_clear_behind_audio_that_had_to_wait_does_not_hold_up_turning_detection_on():
    with Steered("xai", turn_detection=None) as call:
        call.run(call.session.send("Hello"))
        call.model_starts_saying("A greeting")
        call.run(call.session.send_audio(speech(400)))
        call.run(call.session.clear_audio())
        call.run(call.session.update(turn_detection="server_vad"))
        call.autopilot()
        call.advance(10)

        assert call.server.switches["detects"]
