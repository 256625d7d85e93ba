"""Speech does not cut a reply, and the app may do so itself."""

from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5
from turnlog.simulation.world.call import Call

NO_BARGE_IN = {"type": "server_vad", "interrupt_response": False}


def speak(call, text):
    call.send_audio()
    call.provider.user_starts(text)
    call.provider.user_stops()
    call.provider.transcribe_rest() if call.judge.provider == "gemini" else call.provider.transcribe()


def speak_over_an_answer(call):
    speak(call, "One")
    call.provider.begin()
    call.provider.say("Answer", 20_000)
    call.advance(4)
    speak(call, "Two")


def test_words_long_after_the_last_are_a_new_turn_where_no_frame_marks_one():
    with Call(GEMINI_2_5, turn_detection=NO_BARGE_IN) as call:
        speak_over_an_answer(call)
    said = [(entry.kind, entry.text.strip()) for entry in call.session.history if entry.kind in ("user", "assistant")]
    assert [kind for kind, _ in said] == ["user", "assistant", "user", "assistant"]
    assert (said[0][1], said[2][1]) == ("One", "Two")


def test_gemini_does_not_play_out_an_interrupted_turn_while_speech_waits():
    with Call("gemini", turn_detection=NO_BARGE_IN) as call:
        speak_over_an_answer(call)
        call.interrupt()
        do.play(call, "begin say")
        assert [item.text for item in call.truth.responses[-1].answers] == ["Two"]
        assert call.truth.responses[0].status == "cancelled"


def test_a_turn_that_openai_passed_over_is_asked_for_soon_after_the_reply_ends():
    with Call("openai", turn_detection=NO_BARGE_IN, variants={"openai": {"answers_overlap": False}}) as call:
        speak_over_an_answer(call)
        call.interrupt()
        call.advance(1.1)
        call.provider.begin()
        assert call.truth.responses[-1].requested
