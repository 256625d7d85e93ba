"""System messages, keys, muting, waiting for idleness, captions and hanging up."""

import base64

import anyio
import pytest
from steering_support import Steered, everywhere, speech

import turnlog
from turnlog import events as ev
from turnlog.simulation import Call


@everywhere
def test_a_system_message_is_context_and_draws_no_reply(provider):
    with Steered(provider) as call:
        call.autopilot()
        call.run(call.session.send("The caller is a member.", role="system"))
        call.advance(11)

        assert call.transcript() == ["context: The caller is a member."] and not call.world.truth.responses
        item = next(item for item in call.world.truth.items if "member" in item.text)
        assert item.kind == "context" or "not the caller" in item.text


@everywhere
def test_keys_are_an_entry_of_their_own_and_reach_the_model_also_after_a_drop(provider):
    with Steered(provider) as call:
        call.user_presses("1234#")
        call.model_says("Thank you.")
        call.drop()
        call.await_connection()

        assert call.transcript() == ["keys: 1234#", "assistant: Thank you."]
        assert any("keypad: 1234#" in text for text in call.context())


@pytest.mark.parametrize("provider", ["openai", "xai", "gpt-live"])
def test_a_sip_calls_keys_are_gathered_until_a_hash_or_a_pause(provider):
    with Call(provider, call_id="rtc_1") as call:
        for key in "12#7":
            call.provider.press_key(key)
        call.advance(2.6)
        call.heal()

        assert [entry.text for entry in call.session.history if entry.kind == "keys"] == ["12#", "7"]
        assert any("12#" in item.text for item in call.truth.items) == (provider != "xai")  # xAI tells its model itself


@everywhere
def test_a_muted_caller_is_neither_heard_nor_recorded_also_after_a_crash(provider):
    with Steered(provider, record="audio") as call:
        call.do(call.session.mute)
        call.user_makes_sound()
        assert not any(any(event.data) for event in call.logged(ev.AudioRecorded))
        call.crash()
        call.user_makes_sound()
        assert not call._voice_arrived

        call.do(call.session.mute, False)
        call.user_makes_sound()
        assert call._voice_arrived


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_muting_closes_an_open_turn_though_no_more_audio_is_sent(provider):
    with Steered(provider) as call:
        call.user_makes_sound()
        call.server.microphone()
        call.world.holding_sends = True
        call.do(call.session.mute)
        call.world.deliver_sends()
        audio, _, rate = call.server.microphone()
        assert not any(audio) and len(audio) / 2 / rate >= 1

    with Steered(provider, turn_detection=None) as call:
        call.user_says("My card is")
        call.do(call.session.mute)
        call.model_says("Go on.")
        assert call.transcript() == ["user: My card is", "assistant: Go on."]


@everywhere
def test_idleness_counts_from_the_end_of_what_was_heard(provider):
    with Steered(provider) as call:
        idle = call.begin(call.session.wait_for_idle(3))
        call.advance(2)
        call.user_says("Hello")
        call.model_says("Hi there.")
        call.run(call.session.say("Anything else?", speech(4000)))
        call.advance(6.5)
        assert not idle.done()
        call.advance(3)
        assert idle.result() is True


def test_an_outage_is_not_idleness_and_the_end_of_the_call_is_not_either():
    with Steered("openai") as call:
        idle = call.begin(call.session.wait_for_idle(1))
        call.fail_next_dial(100)
        call.drop()
        call.advance(3)
        assert not idle.done()
        call.run(call.session.close())
        assert idle.result() is False


@everywhere
def test_captions_have_both_speakers_and_end_with_what_history_has(provider):
    with Steered(provider) as call:
        call.user_says("When do you open?")
        call.model_says("We open at nine.")
        call.advance(3)

        final = [(caption.id, caption.speaker, caption.text) for _, caption in call.captions if caption.final]
        assert sorted(final) == sorted((entry.id, entry.kind, entry.text) for entry in call.session.history)
        assert len(final) == 2 and len(call.captions) > 3


def test_the_assistants_captions_follow_playback_and_end_at_a_cut():
    with Steered("openai") as call:
        call.run(call.session.send("Count."))
        began = call.now
        call.provider.begin()
        call.provider.say("one two six ten red tan", 2400)
        call.provider.finish()
        call.advance(1.3)
        call.user_says("Stop")

        shown = [(round(at - began, 1), c.text, c.final) for at, c in call.captions if c.speaker == "assistant"]
        assert shown == [
            (0.3, "one", False),
            (0.7, "one two", False),
            (1.1, "one two six", False),
            (1.3, "one two six", True),
        ]


def test_audio_that_a_guardrail_holds_has_no_caption():
    async def objects(check):
        await anyio.sleep(1)
        return turnlog.Verdict(True)

    with Steered("openai", guardrails=[turnlog.Guardrail(objects, on=["response"], hold_audio=True)]) as call:
        call.user_says("Tell me")
        call.model_says("The secret is out.")
        call.advance(2)

        assert [caption.speaker for _, caption in call.captions if caption.final] == ["user"]


async def end_call() -> str:
    await turnlog.current_call().session.hang_up()
    return "The call will end."


@everywhere
def test_a_hang_up_in_a_tool_lets_the_goodbye_after_it_be_heard(provider):
    with Steered(provider, tools=[end_call]) as call:
        call.user_says("Bye")
        call.model_calls("end_call")
        assert call.session.state == "connected"
        call.model_says("Goodbye and take care.")
        call.result(within=3)

        assert call.transcript()[-1] == "assistant: Goodbye and take care." and not call.logged(ev.PlaybackCut)


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini"])
def test_and_one_before_it_though_the_model_then_says_nothing_more(provider):
    with Steered(provider, tools=[end_call]) as call:
        call.run(call.session.send("Bye"))
        began = call.now
        call.provider.begin()
        call.provider.say("Goodbye and take care.", 15000)
        call.model_calls("end_call")
        call.result(within=26)

        assert call.now - began >= 15 and not call.logged(ev.PlaybackCut)


@everywhere
def test_a_hang_up_waits_for_what_the_app_had_said_and_no_longer(provider):
    with Steered(provider) as call:
        call.run(call.session.say("Goodbye.", speech(2000)))
        began = call.now
        call.run(call.session.hang_up())

        assert 2 <= call.now - began < 2.2 and call.session.state == "closed" and not call.logged(ev.PlaybackCut)
        call.run(call.session.hang_up())


@everywhere
def test_it_does_not_wait_for_a_provider_that_has_stalled(provider):
    with Steered(provider) as call:
        call.run(call.session.send("Bye"))
        call.run(call.session.hang_up(), within=10.2)


def test_it_survives_a_crash():
    with Steered("openai") as call:
        call.run(call.session.say("Goodbye."))
        call.begin(call.session.hang_up())
        call.crash()
        call.model_says("Goodbye.")
        call.result(within=1)


BAD = {
    "not a key": lambda session: session.send_keys("12x"),
    "string of 1 to": lambda session: session.send_keys(""),
    "half a sample": lambda session: session.say("Hi", b"abc"),
    "is empty": lambda session: session.say("Hi", b""),
    "WAV file": lambda session: session.say("Hi", b"RIFF....WAVEfmt "),
    "not str": lambda session: session.say("Hi", "hello.wav"),
    "not blank": lambda session: session.say(" "),
    "instructions must be": lambda session: session.request_reply(""),
    "role= is": lambda session: session.send("Hi", role="assistant"),
    "seconds must be": lambda session: session.wait_for_idle(-1),
    "keep_last must be": lambda session: session.compact(keep_last=-1),
    "model must be": lambda session: session.update(model=3),
    "turn_detection is not valid": lambda session: session.update(turn_detection="sometimes"),
    "voice is not valid": lambda session: session.update(voice=3),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_by_name_and_the_call_goes_on(message):
    with Steered("openai") as call:
        before = turnlog.replay(call.session.log).seq
        with pytest.raises((turnlog.UsageError, turnlog.ConfigError), match=message):
            call.run(BAD[message](call.session))

        assert turnlog.replay(call.session.log).seq == before
        call.user_says("Hello")
        call.model_says("Hi.")


async def mute(session):
    session.mute()


CONTROLS = {
    "given": lambda session: session.say("Hi", speech(100)),
    "guarded": lambda session: session.request_reply(interruptible=False),
    "mute": mute,
    "voice": lambda session: session.update(voice="cedar"),
    "compact": lambda session: session.compact("So far."),
}


@pytest.mark.parametrize(
    "control", [*CONTROLS.values(), lambda session: session.aside("Why?")], ids=[*CONTROLS, "aside"]
)
def test_a_control_after_the_close_says_so(control):
    with Steered("openai") as call:
        call.run(call.session.close())
        with pytest.raises(turnlog.SessionClosedError):
            call.run(control(call.session))


@pytest.mark.parametrize("name", CONTROLS)
def test_what_an_attached_call_cannot_do_is_refused_at_once(name):
    with Steered("openai", call_id="rtc_1") as call, pytest.raises(turnlog.UnsupportedError, match="attached"):
        call.run(CONTROLS[name](call.session), within=0)


def test_a_caller_who_is_typing_is_not_idle():
    with Steered("openai", call_id="rtc_1") as call:
        idle = call.begin(call.session.wait_for_idle(3))
        for key in "41111111":
            call.provider.press_key(key)
            call.advance(0.8)

        assert not idle.done()


def test_a_system_message_does_not_put_idleness_off():
    with Steered("openai") as call:
        idle = call.begin(call.session.wait_for_idle(8))
        call.advance(5)
        call.run(call.session.send("The caller is second in the queue.", role="system"))
        call.advance(3.1)

        assert idle.result()


def speak_in_frames(call, seconds, *, loud):
    for _ in range(round(seconds * 10)):
        call.run(call.session.send_audio(speech(100) if loud else bytes(4800)))
        call.advance(0.1)


def is_heard_at_once(call):
    before = len(call.world.sounds)
    speak_in_frames(call, 0.2, loud=True)
    return len(call.world.sounds) > before


def test_muting_leaves_no_delay_on_a_provider_that_takes_audio_at_its_pace():
    with Steered("gpt-live") as call:
        for _ in range(4):
            speak_in_frames(call, 3, loud=False)
            call.session.mute()
            speak_in_frames(call, 1, loud=False)
            call.session.mute(False)

        assert is_heard_at_once(call)


def test_nor_does_an_outage_once_the_caller_has_paused():
    with Steered("gpt-live") as call:
        call.outage(8)
        speak_in_frames(call, 8, loud=True)
        speak_in_frames(call, 12, loud=False)

        assert is_heard_at_once(call)
        assert 1 < len(call.logged(ev.AudioDiscarded)) < 30


def test_a_recording_has_silence_for_all_of_a_mute():
    with Steered("openai", record="audio") as call:
        speak_in_frames(call, 1, loud=True)
        call.session.mute()
        speak_in_frames(call, 1, loud=True)

        assert b"".join(piece.data for piece in call.logged(ev.AudioRecorded)) == speech(100) * 10 + bytes(48_000)


def test_an_asides_log_lines_have_its_calls_metadata(caplog):
    with Steered("openai", metadata={"line": "sales"}) as call:
        call.begin(call.session.aside("Is anybody there?"))
        call.world.open_asides[0].drop()
        call.advance(0.1)
        call.autopilot()

    assert {str(record.metadata) for record in caplog.records if "aside" in record.call} == {"{'line': 'sales'}"}


def test_a_report_that_never_comes_does_not_put_idleness_off_for_good():
    with Steered("openai") as call:
        call.run(call.session.send("Your hours?"))
        call.model_says("Nine to five.", seconds=1)
        call.session.played(call.chunks[0][1])

        assert call.run(call.session.wait_for_idle(8), within=19)
        assert call.now > 18


def test_a_word_in_the_noise_at_a_move_reaches_the_next_connection():
    with Steered("openai") as call:
        noise, word = b"\x00\x03" * 2400, b"\x00\x20" * 2400
        call.run(call.session.send_audio(noise))
        call.run(call.session.compact("Nothing yet."))
        for piece in [*[noise] * 17, word, *[noise] * 12]:
            call.run(call.session.send_audio(piece))
            call.advance(0.1)

        assert [dropped.reason for dropped in call.logged(ev.ConnectionDropped)] == ["rollover"]
        assert sum(base64.b64encode(word) in frame for frame in call.world.written) == 2


def test_a_delegate_is_not_given_the_voices_filler_as_the_last_message():
    given = []

    async def agent(messages):
        given.append(messages)
        return "Friday"

    with Steered("gpt-live", delegate=agent) as call:
        call.user_says("Where is my order")
        call.provider.delegate()
        call.provider.begin()
        call.provider.say("Let me")
        call.advance(1)

    assert given == [[{"role": "user", "content": "Where is my order"}]]


def test_short_mutes_do_not_delay_a_provider_that_takes_audio_in_real_time():
    with Steered("gpt-live") as call:
        for on in (False, True) * 8:
            call.session.mute(on)
            call.run(call.session.send_audio(bytes(9600)))
            call.advance(0.2)
        call.session.mute(False)
        call.run(call.session.send_audio(speech(200)))
        call.advance(1)
        assert call.world.sounds


def test_a_microphone_that_parts_its_samples_is_sent_in_whole_ones():
    with Steered("openai") as call:
        audio = speech(100)
        for start in range(0, len(audio), 333):
            call.run(call.session.send_audio(audio[start : start + 333]))
        frames = [base64.b64decode(frame["audio"]) for frame in call.sent_frames() if "audio" in frame]
        assert b"".join(frames) == audio and not any(len(frame) % 2 for frame in frames)


@pytest.mark.parametrize("create_response", [True, False])
def test_a_microphone_that_dies_in_mid_turn_leaves_the_call_idle(create_response):
    with Call("openai", reply_timeout=30, turn_detection={"create_response": create_response}) as call:
        call.send_audio()
        call.provider.user_starts()
        waiting = call.world.loop.create_task(call.session.wait_for_idle(8))
        call.advance(15)
        assert not waiting.done()
        call.advance(30)
        assert waiting.result()


def test_a_call_is_not_idle_while_a_player_that_has_fallen_behind_reports():
    with Steered("openai") as call:
        call.run(call.session.send("Go on"))
        call.provider.begin()
        for _ in range(30):
            call.provider.say("word ", 1000)
        call.provider.finish()
        idle = call.begin(call.session.wait_for_idle(3))
        for number, (_, chunk) in enumerate(call.chunks):
            call.do(call.session.played, chunk)
            call.advance(1 if number else 20)
            assert not idle.done()
        call.advance(3)
        assert idle.result()


def test_a_drop_of_the_sideband_does_not_part_a_number_that_is_being_keyed():
    with Steered("openai", call_id="rtc_1") as call:
        call.user_presses("123")
        call.drop()
        call.advance(0.5)
        call.user_presses("456#")
        assert [event.content.text for event in call.logged(turnlog.events.InputQueued)] == ["123456#"]


@pytest.mark.parametrize("leave", ["close", "suspend"])
def test_keys_that_are_still_being_gathered_are_logged_when_the_call_is_left(leave):
    with Steered("openai", call_id="rtc_1") as call:
        call.user_presses("123")
        call.run(getattr(call.session, leave)())
        assert [event.content.text for event in call.logged(turnlog.events.InputQueued)] == ["123"]
