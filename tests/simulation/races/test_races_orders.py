"""Orders of frames that no recording has, and that no vendor rules out."""

from contextlib import closing

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do

LONG = "Let me look that up for you, it will only take a moment."
PAST = [{"role": "user", "content": "h1x"}, {"role": "assistant", "content": "h2x"}]


@pytest.mark.parametrize("model", ["openai", "voice-live", "xai"])
def test_a_caller_who_goes_on_before_the_reply_has_begun_is_answered_once(model):
    with Call(model) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.send_audio()
        call.provider.user_preempts_reply()
        for _ in range(20):
            call.send_audio()
            call.advance(0.2)
    assert len(call.truth.responses) == 1


def test_words_that_are_transcribed_ahead_of_their_commit_are_kept():
    with Call("openai", turn_detection=None, record="frames") as call:
        call.server.next_speech = "s1x s2x s3x"
        call.send_audio()
        call.provider.notice_speech()
        call.commit_audio()
        do.play(call, "transcribe fail_transcript")
    assert do.turns(call) == [("s1x s2x", "incomplete")]


def answer_behind_a_preamble(call):
    call.send()
    call.provider.begin()
    call.provider.say(LONG)
    do.play(call, "play_on call finish")
    call.tool_returns()
    call.provider.begin()
    call.provider.say("Your code is 4711.")
    call.provider.finish()


def test_one_stop_ends_the_playback_of_all_that_an_attached_call_has_buffered():
    with Call("openai", call_id="rtc_1") as call:
        answer_behind_a_preamble(call)
        call.wait_for_playback()
        call.advance(5)
        assert not call.app.playback_waits
        call.provider.playback_ends()
        assert call.app.playback_waits


@pytest.mark.parametrize(("seconds", "heard"), [(1.5, ["Let me look that up", ""]), (4.4, ["Your code"])])
def test_a_response_that_is_buffered_behind_another_is_cut_where_the_caller_had_got_to(seconds, heard):
    with Call("openai", call_id="rtc_1") as call:
        answer_behind_a_preamble(call)
        call.advance(seconds)
        call.provider.user_starts()
    assert [entry.heard_text for entry in call.session.history if entry.kind == "cut"] == heard


def test_a_response_that_is_blocked_while_it_is_buffered_is_cleared():
    with Call("openai", call_id="rtc_1", guardrail={"on": ["response"]}) as call:
        call.send()
        do.play(call, "begin say play_on finish")
        call.check_passes()
        call.send()
        do.play(call, "begin say finish")
        call.check_flags()
        assert not call.server.can("playback_ends")


def test_a_cough_does_not_take_the_words_of_the_question_behind_it():
    with Call("gemini:gemini-3.8-live") as call:
        call.send_audio()
        call.provider.user_coughs()
        call.send_audio()
        call.provider.user_starts("Question")
        call.advance(1.5)
        call.provider.transcribe_rest()
    assert [text for text, _ in do.turns(call)] == ["", "Question"]
    assert [reply.status for reply in call.app.replies] == ["answered"]


def test_a_tool_round_is_continued_though_a_delegation_behind_it_has_been_announced():
    with Call("gpt-live") as call:
        asked = call.send()
        do.play(call, "backend_begin call backend_finish")
        do.start_talking(call)
        do.play(call, "user_stops delegate announce_queued")
        call.tool_returns()
        assert call.server.can("backend_begin")
    assert asked.reply.status == "answered"
    assert [ended.status for ended in logged(call, ev.ResponseEnded) if ended.status != "completed"] == []


def test_pushed_words_are_their_own_turns_though_the_turn_before_is_still_open():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        for words in ("First", "Second"):
            call.server.next_speech = words
            call.send_audio()
            do.play(call, "notice_speech transcribe")
            call.commit_audio()
    assert [text for text, _ in do.turns(call)] == ["First", "Second"]


def test_a_delegation_that_azure_announces_is_not_taken_for_the_continuation_that_is_due():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}) as call:
        call.send()
        do.play(call, "backend_begin call backend_finish")
        do.start_talking(call)
        call.provider.user_stops()
        call.tool_returns()
        do.play(call, "delegate announce_queued")
        assert logged(call, ev.ResponseStarted)[-1].answers == (logged(call, ev.SpeechStarted)[0].turn_id,)


@pytest.mark.parametrize("empties_it", ["commit_audio", "clear_audio"])
def test_a_commit_of_an_emptied_buffer_is_not_sent_though_its_speech_had_shown(empties_it):
    with Call("openai", turn_detection=None) as call:
        call.send_audio()
        call.provider.notice_speech()
        call.hold_sends()
        getattr(call, empties_it)()
        assert call.commit_audio().reply.status == "refused"
    assert not call.truth.refusals


def test_words_of_the_apps_wait_only_briefly_behind_a_cough():
    with Call("gemini:gemini-3.8-live", steers=True) as call:
        call.send_audio()
        call.provider.user_coughs()
        said = call.steer.say()
        call.advance(3.1)
        assert call.server.can("begin")
    assert (said.reply.status, len(call.world.providers)) == ("answered", 1)


def cuts_after(call, *frames):
    """Frames that the simulated server does not send, so the call is left without its last checks."""
    for frame in frames:
        call.server.emit(**frame)
    call.world.settle()
    return [(cut.response_id, cut.heard_ms) for cut in logged(call, ev.PlaybackCut)]


SPEECH = {"kind": "input_audio_buffer.speech_started", "item_id": "u"}


@pytest.mark.parametrize("speech_comes_first", [True, False])
def test_the_providers_cut_of_a_buffered_response_stands_over_the_estimate(speech_comes_first):
    with closing((call := Call("openai", call_id="rtc_1")).world):
        answer_behind_a_preamble(call)
        call.advance(4.4)
        answer = call.truth.responses[-1]
        item_id = answer.words[0][0].payload["item_id"]
        truncated = {"kind": "conversation.item.truncated", "item_id": item_id, "audio_end_ms": 0}
        cuts = cuts_after(call, *([SPEECH, truncated] if speech_comes_first else [truncated, SPEECH]))
        assert [ms for id, ms in cuts if id == answer.id][-1] == 0


def test_a_cleared_buffer_cuts_what_was_in_it_though_no_speech_is_reported():
    with closing((call := Call("openai", call_id="rtc_1")).world):
        answer_behind_a_preamble(call)
        call.advance(1)
        preamble, answer = (response.id for response in call.truth.responses)
        cleared = {"kind": "output_audio_buffer.cleared", "response_id": preamble}
        assert cuts_after(call, cleared) == [(preamble, 1000), (answer, 0)]


def test_speech_that_was_sent_again_is_not_told_as_text_too_while_its_commit_waits():
    with Call(["gemini:gemini-3.8-live", "openai"], turn_detection=None, steers=True) as call:
        call.send_audio()
        do.play(call, "notice_speech transcribe_rest")
        call.outage(9)
        call.steer.play(streamed=True, then="hangs")
        call.commit_audio()
    assert len(do.turns(call)) == 1


@pytest.mark.parametrize("reply_to_typed", [None, "", "begin say"])
def test_pushed_speech_that_cuts_a_reply_keeps_its_own_words(reply_to_typed):
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None) as call:
        for speech in ("s1x s2x", "s3x s4x"):
            call.server.next_speech = speech
            call.send_audio()
            if reply_to_typed is not None and speech == "s1x s2x":
                call.send("Typed")
                do.play(call, reply_to_typed)
            do.play(call, "notice_speech transcribe transcribe")
            call.commit_audio()
    assert do.turns(call)[-2:] == [("s1x s2x", "complete"), ("s3x s4x", "complete")]


@pytest.mark.parametrize("status", ["closed", "timed_out"])
def test_a_reply_that_is_given_up_says_that_its_words_may_be_anothers(status):
    with Call("gemini:gemini-2.5-flash-native-audio-latest", reply_timeout=11) as call:
        call.send_audio()
        call.hold_sends()
        question = call.send()
        do.play(call, "user_starts user_stops begin say")
        if status == "closed":
            call.close()
        else:
            call.release()
            call.advance(15)
    assert (question.reply.status, question.reply.inferred) == (status, True)


def test_a_reply_behind_an_error_that_names_nothing_is_a_guess_on_xai():
    tools = [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]
    with Call("xai", call_id="rtc_1", options={"tools": tools}) as call:
        call.provider.turn_down_next_request()
        question = call.send()
        do.play(call, "user_starts begin_early user_stops call_hosted user_starts run_hosted user_stops")
        do.play(call, "end_hosted user_starts")
    assert question.reply.inferred


def test_speech_whose_reply_hit_a_rate_limit_shares_the_response_to_a_request_that_crossed_it():
    with Call("voice-live") as call:
        call.send_audio()
        call.hold_frames()
        do.play(call, "user_starts user_stops begin hit_rate_limit")
        call.send()
    assert len([response for response in call.truth.responses if response.words]) == 1


def test_a_cough_that_seemed_to_be_answered_does_not_take_the_words_that_cut_that_answer():
    with Call("gemini") as call:
        call.hold_frames()
        call.send_audio()
        call.provider.user_coughs()
        call.request_reply()
        do.play(call, "begin say")
        call.send_audio()
        call.provider.user_starts("Stop")
    assert [text for text, _ in do.turns(call)] == ["", "Stop"]


def test_a_caller_who_goes_on_during_a_rate_limit_is_answered_once():
    with Call("openai") as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin hit_rate_limit")
        call.send_audio()
        do.play(call, "user_starts user_stops")
    assert len([response for response in call.truth.responses if response.words]) == 1


def test_a_rate_limit_that_names_nothing_is_the_requests_though_a_message_behind_it_is_refused_too():
    with Call("xai") as call:
        call.hold_sends()
        call.provider.turn_down_next_request("rate_limit_exceeded")
        first = call.send()
        call.deliver_send()
        call.provider.refuse_next_item()
        refused, last = call.send(), call.send()
    assert [do.status(each) for each in (first, refused, last)] == ["answered", "refused", "answered"]
    assert (refused.reply.error.code, len(call.world.providers)) == ("string_above_max_length", 1)


def test_a_cough_does_not_take_the_late_transcript_of_the_speech_right_behind_it():
    with Call("gemini") as call:
        call.send_audio()
        call.provider.user_coughs()
        call.send_audio()
        call.provider.user_starts("Hello")
        do.play(call, "user_stops begin call")
    assert [text for text, _ in do.turns(call)] == ["", "Hello"]


def test_a_turn_that_goes_on_unannounced_behind_a_clear_gets_the_answer_to_it():
    variants = {"xai": {"transcribes_cleared": True}}
    with Call("xai", variants=variants) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin user_goes_on begin_early")
        call.clear_audio()
        call.provider.user_goes_on_unannounced()
        wait = call.wait()
    assert wait.reply.status == "answered"


def test_pushed_speech_whose_commit_never_arrived_is_unconfirmed():
    model, variants = "gemini:gemini-2.5-flash-native-audio-latest", {"gemini": {"every_turn_completes": False}}
    with Call(model, variants=variants, turn_detection=None, history=PAST) as call:
        call.send_audio()
        call.provider.begin()
        call.congest()
        call.commit_audio()
        do.play(call, "call notice_speech transcribe_rest expire")
    assert call.session.history[2].status == "unconfirmed"


def test_a_delegation_that_the_app_has_outlives_a_planned_move():
    with Call("gpt-live", steers=True, delegate=True) as call:
        asked = call.send()
        call.steer.compact(0, given=True)
        call.advance(0.1)
        call.steer.play()
        call.provider.delegate()
    assert asked.reply.status == "answered"


def test_a_transcript_that_a_stalled_server_repeats_behind_another_reply_is_there_once():
    with Call("gemini", turn_detection=None) as call:
        call.send_audio()
        call.send()
        call.advance(12)
        call.provider.begin()
        call.commit_audio()
        do.play(call, "transcribe transcribe say")
        call.advance(36)
        call.provider.repeat_transcript()
    assert "user: s2x s3x" in call.transcript()


def test_speech_that_shows_behind_what_seemed_a_late_answer_is_answered_after_a_drop():
    with Call("gemini:gemini-2.5-flash-native-audio-latest") as call:
        call.send_audio()
        call.send()
        call.provider.user_starts()
        call.advance(35)
        do.play(call, "begin say finish overtake_transcript transcribe refuse_at_random")
    assert [line.partition(":")[0] for line in call.transcript()[-2:]] == ["user", "assistant"]


def test_words_that_go_on_from_a_repeat_are_kept_whole_since_the_caller_may_have_said_them_again():
    variants = {"gemini": {"every_turn_completes": False}}
    with Call("gemini:gemini-2.5-flash-native-audio-latest", variants=variants) as call:
        call.send_audio(40, loud=False)
        do.play(call, "user_starts transcribe transcribe")
        call.advance(36)
        call.send_audio(40, loud=False)
        do.play(call, "repeat_transcript user_starts")
    assert call.transcript()[:2] == ["user: s1x s2x", "user: s1x s2x s3x s4x"]


def test_a_goodbye_that_cannot_be_written_still_ends_the_call():
    with Call("gpt-live", steers=True) as call:
        call.advance(0.1)
        call.fail_next_send()
        call.steer.hang_up()
    assert logged(call, ev.SessionEnded) == [ev.SessionEnded("closed")]


def test_audio_that_waited_behind_given_audio_until_its_cut_is_no_sound():
    with Call("openai", steers=True) as call:
        call.send()
        do.play(call, "begin say")
        call.steer.play(streamed=True, then="hangs")
        do.play(call, "call say say say")
        call.advance(2)
        call.interrupt()
    assert turnlog.replay(call.session.log).silences[0].start == pytest.approx(0.4)


def test_a_response_to_flagged_speech_and_the_next_turn_is_blocked_for_both():
    with Call("openai", guardrail={"timeout": 600, "on": ["input"]}, steers=True) as call:
        call.send_audio()
        call.provider.user_starts()
        call.steer.say(interruptible=False)
        call.advance(4)
        call.provider.user_stops()
        call.send_audio(7000)
        call.provider.transcribe()
        call.advance(12)
        call.check_flags(0)
        call.provider.user_starts()
    assert [event.subject_id[:4] for event in logged(call, ev.Blocked)] == ["turn", "resp"]


def test_a_wait_ends_with_the_cut_reply_that_was_asked_for_its_speech():
    with Call("xai") as call:
        call.send_audio()
        call.provider.user_starts()
        call.advance(4)
        wait = call.wait()
        call.send()
        do.play(call, "begin call user_stops finish")
        call.send_audio()
        call.advance(5)
        do.play(call, "begin call user_starts")
    assert wait.reply.status == "interrupted"


def test_given_audio_that_may_not_be_interrupted_shields_the_reply_ahead_of_it():
    with Call("vertex:gemini-live-2.5-flash", steers=True) as call:
        call.steer.instruct()
        call.steer.say()
        call.hold_frames()
        do.play(call, "begin say finish")
        call.send_audio()
        call.provider.complete_turn()
        call.steer.play(interruptible=False)
        do.play(call, "user_starts transcribe_rest user_stops begin say call_several")
    assert "resp_1_4" in {chunk.response_id for chunk in call.app.chunks if chunk.data}


def test_a_message_whose_request_crossed_a_call_gets_none_of_the_words_before_it():
    with Call("gpt-live") as call:
        call.send_audio()
        call.send()
        do.play(call, "backend_begin backend_finish begin")
        earlier = do.say(call)
        asked = call.send()
        call.hold_frames()
        do.play(call, "user_starts say say user_stops delegate call_several")
    assert earlier not in asked.reply.text


def test_a_barge_in_ends_the_wait_for_speech_that_a_request_and_the_provider_both_took_up():
    with Call("xai", mic_batch_ms=300) as call:
        call.send_audio(7000)
        call.provider.user_starts()
        wait = call.wait()
        call.send()
        call.advance(12)
        call.send_audio()
        do.play(call, "begin call finish begin_early user_stops call_several")
        call.advance(12)
        call.provider.user_starts()
        assert wait.reply.status == "interrupted"
