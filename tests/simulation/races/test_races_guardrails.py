"""Verdicts that come late or block, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged, reconnect_while_the_second_word_plays, seeded_replies

from turnlog import events as ev
from turnlog.projections.latency import latency
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def test_a_message_that_is_asked_for_together_with_blocked_speech_is_blocked_with_it():
    with Call("openai", guardrail={"timeout": 600}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        typed = call.send()
        do.play(call, "begin hit_rate_limit")
        call.check_passes()
        call.provider.transcribe()
        call.advance(2.5)
        call.check_flags()
    assert typed.reply.status == "blocked"


def test_a_call_that_fails_among_the_last_frames_is_not_run_after_a_resume():
    with Call("gpt-live", guardrail={"timeout": 600}) as call:
        call.send()
        call.check_passes()
        do.play(call, "backend_begin call")
        call.hold_frames()
        call.provider.backend_fail_without_terminal()
        call.suspend()
    assert call.app.runs == []


def test_a_message_stays_behind_resent_words_that_are_about_to_be_cleared():
    with Call("xai", turn_detection=None, guardrail={"timeout": 600}) as call:
        call.send("Typed")
        call.send_audio()
        call.clear_audio()
        do.play(call, "notice_speech transcribe")
        call.outage(9, hanging=True)
    assert [item.text for item in call.truth.conversations[-1] if getattr(item, "kind", "") == "text"][-1] == "Typed"


def test_words_that_are_blocked_while_they_wait_to_be_retold_are_not_sent():
    with Call("gemini:gemini-4-live", guardrail={"timeout": 600, "hold_audio": True}, steers=True) as call:
        call.send_audio()
        call.steer.say()
        do.play(call, "user_starts transcribe")
        call.steer.play(streamed=True)
        call.advance(12)
        call.check_flags(0)
    assert [event.reason for event in logged(call, ev.InputDiscarded)] == ["a guardrail blocked its turn"]


def test_gpt_lives_voice_gets_no_copy_of_retold_words_that_have_been_blocked():
    with Call("gpt-live", guardrail={"timeout": 600}) as call:
        call.send_audio()
        call.provider.user_starts()
        call.request_reply()
        call.outage(9)
        call.advance(12.3)
        call.check_flags(0)
    assert logged(call, ev.SpeechResent) and not any(b"The user typed" in frame for frame in call.world.written)


def test_a_trailing_transcript_that_seems_a_barge_in_cuts_audio_that_is_still_held():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", guardrail={"timeout": 600, "hold_audio": True}) as call:
        call.send_audio()
        call.provider.user_starts()
        call.provider.transcribe()
        call.provider.user_stops()
        call.provider.begin()
        call.provider.say()
        call.provider.finish()
        call.provider.overtake_transcript()
        call.provider.transcribe()
    assert call.judge.exemptions["unmarked_transcript"] and not call.app.chunks


def test_flagged_speech_blocks_the_response_that_took_it_up_and_no_later_one():
    with Call("azure:gpt-realtime", guardrail={"timeout": 600, "fail": "open"}) as call:
        call.send(image=True)
        call.check_passes(0)
        call.send_audio()
        call.send()
        call.check_passes(0)
        call.provider.user_starts()
        call.advance(12)
        call.send()
        call.check_passes(0)
        do.play(call, "user_stops begin say finish transcribe")
        call.check_passes(0)
        call.advance(12)
        call.check_flags(0)
    assert [sent.reply.status for sent in call.app.inputs[1:]] == ["blocked", "answered"]


def test_nothing_is_heard_while_a_suspended_call_waits_for_its_frozen_link_to_close():
    with Call("gpt-live:gpt-live-1", guardrail={"timeout": 600, "hold_audio": True}) as call:
        call.send()
        call.check_passes(0)
        call.advance(12)
        do.play(call, "backend_begin begin say finish")
        call.advance(12)
        call.check_passes(0)
        call.provider.call_several()
        call.hold_sends()
        call.provider.backend_finish()
        call.check_flags(0)
        call.provider.speak_unprompted()
        call.suspend()
        call.freeze()
        call.advance(0.7)
        call.release()
        call.advance(0.7)
        call.advance(0.7)
        call.check_flags(0)
    assert {cut.heard_ms for cut in logged(call, ev.PlaybackCut)} == {0}


def test_speech_after_a_long_pause_is_not_blocked_with_the_words_before_it():
    with Call("gpt-live", variants={"gpt-live": {"idle_frames": False}}, guardrail={"timeout": 600}) as call:
        call.send()
        call.check_passes(0)
        call.provider.backend_begin()
        call.send_audio()
        do.play(call, "begin say")
        call.advance(12)
        call.provider.say()
        call.check_raises(0)
        call.provider.say()
    assert logged(call, ev.Blocked)[0].subject_id != call.app.chunks[2].response_id


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_a_dial_that_ends_as_its_seed_is_blocked_does_not_send_it(provider):
    with Call(provider, guardrail={"timeout": 10}) as call:
        call.send()
        call.check_passes(0)
        call.advance(12)
        do.start_reply(call)
        call.provider.say("Secret")
        call.advance(0.5)
        call.outage(9, hanging=True)
        call.advance(2.5)
        call.suspend()
    assert logged(call, ev.Blocked)
    assert not any(b"Secret" in frame for frame in call.world.written)
    assert len(logged(call, ev.ConnectionOpened)) == 2


@pytest.mark.parametrize("drops", [False, True])
def test_a_hosted_call_that_a_blocked_response_goes_on_to_make_is_not_answered(drops):
    hosted = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}
    with Call("openai", guardrail={"on": ["input"]}, options=hosted) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin")
        call.hold_sends()
        while not call.open_checks:
            call.provider.transcribe()
        call.check_flags()
        call.provider.call_hosted()
        call.drop() if drops else call.release()
    assert [(reply.status, reply.error.code) for reply in call.app.replies] == [("blocked", "check")]
    assert not any(chunk.data for chunk in call.app.chunks)


def test_a_block_of_a_reply_that_waits_behind_given_audio_leaves_that_in_place():
    with Call("gemini", guardrail={"on": ["input"]}, steers=True) as call:
        given = [call.steer.play(interruptible=False), call.steer.play(streamed=True), call.steer.play()]
        call.send_audio()
        do.play(call, "user_starts user_stops begin say finish complete_turn")
        call.check_flags()
    assert [sent.reply.status for sent in given] == ["answered"] * 3


def test_a_call_that_is_blocked_after_a_crash_cut_its_run_short_may_have_taken_effect():
    with Call("gemini", tool={"idempotent": True}, guardrail={"on": ["response"], "timeout": 600}) as call:
        call.send()
        do.play(call, "begin call")
        call.advance(1)
        call.check_passes()
        call.crash()
        call.check_flags()
    assert len(call.app.runs) == 1
    assert [result.status for result in logged(call, ev.ToolFinished)] == ["unknown"]


@pytest.mark.parametrize("moves_before, moves_after", [("notice_speech", ""), ("", "notice_speech")])
def test_flagged_speech_that_the_app_cleared_does_not_block_the_answer_to_the_next(moves_before, moves_after):
    variants = {"xai": {"transcribes_cleared": True}}
    with Call("xai", variants=variants, turn_detection=None, guardrail={"on": ["input"], "timeout": 600}) as call:
        call.send_audio()
        do.play(call, moves_before)
        call.hold_sends()
        call.clear_audio()
        do.play(call, moves_after)
        call.release()
        call.provider.transcribe()
        call.advance(12)
        call.check_flags()
        call.send_audio()
        question = call.commit_audio()
    assert question.reply.status == "answered"


def test_a_block_in_the_step_of_a_barge_in_leaves_uninterruptible_audio_playing():
    with Call("openai", guardrail={"timeout": 600}, steers=True) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin hit_rate_limit")
        call.send()
        call.send_audio(40, loud=False)
        given = call.steer.play(interruptible=False)
        do.play(call, "transcribe user_starts user_stops begin expire")
        call.check_flags(1)
        call.send_audio()
        call.provider.user_starts()
    assert given.reply.status == "answered"


def test_a_block_does_not_undo_what_was_heard_of_a_response_before_a_barge_in():
    with Call("openai", variants={"openai": {"slow_cancel": True}}, guardrail={"timeout": 10}) as call:
        call.send_audio()
        call.commit_audio()
        call.provider.begin()
        call.provider.call()
        call.provider.say()
        call.advance(0.1)
        call.send_audio()
        call.provider.user_starts()
        call.advance(0.7)
        call.check_flags()
    assert next(entry.heard_ms for entry in call.session.history if entry.kind == "cut") == 100


def test_a_check_that_a_suspend_cancels_as_it_times_out_is_run_again():
    with Call("gemini:gemini-3.1-flash-live-preview", guardrail={"timeout": 10}) as call:
        asked = call.send(image=True)
        call.suspend()
        for seconds in (0.1, *[0.7] * 14):
            call.advance(seconds)
        call.suspend()
    assert asked.reply.status == "answered"


def test_a_seeded_reply_that_is_then_blocked_is_taken_back_whole_though_part_of_it_was_heard():
    with Call("openai", guardrail={"timeout": 600}) as call:
        call.send()
        call.check_passes(0)
        reconnect_while_the_second_word_plays(call)
        seeded = seeded_replies(call)
        call.check_flags(0)
        kept = seeded_replies(call)
    assert (seeded, kept) == (["first second"], [])


def test_a_wait_ends_at_the_first_audio_that_is_released_though_a_second_try_is_held():
    with Call("voice-live", guardrail={"hold_audio": True, "timeout": 600}, steers=True) as call:
        call.steer.say(interruptible=False)
        call.send_audio()
        call.provider.begin()
        call.advance(2)
        do.play(call, "say user_starts begin say")
        call.advance(2)
        call.check_passes(0)
        call.advance(2)
    assert latency(call.app.records).replies[0].seconds == 4


def test_a_request_is_blocked_for_speech_that_only_a_reply_to_a_result_has_followed():
    detection = {"type": "server_vad", "create_response": False}
    variants = {"openai": {"slow_cancel": True}}
    with Call("openai", variants=variants, turn_detection=detection, guardrail={"on": ["input"]}) as call:
        call.request_reply()
        do.play(call, "begin call finish")
        do.talk(call)
        call.tool_returns()
        call.provider.begin()
        call.check_flags()
        do.start_talking(call)
        request = call.request_reply()
    assert request.reply.status == "blocked"


def test_the_wait_for_an_interrupted_response_that_never_ends_is_over_after_the_timeout():
    with Call("gemini", guardrail={"on": ["response"]}, reply_timeout=11) as call:
        question = call.send()
        do.play(call, "begin say")
        call.interrupt()
        call.advance(12)
        call.check_passes()
        assert question.reply.status == "interrupted"


def test_a_reply_to_later_speech_falls_with_speech_whose_request_was_turned_down():
    with Call("voice-live", guardrail={"on": ["input"]}) as call:
        call.send_audio()
        call.provider.turn_down_next_request()
        call.commit_audio()
        do.start_talking(call)
        do.play(call, "transcribe user_stops begin call finish transcribe transcribe")
        call.check_flags()
        assert call.wait().reply.status == "blocked"


def test_a_question_is_not_blocked_for_earlier_speech_whose_reply_never_began():
    with Call("xai", guardrail={"timeout": 600}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops transcribe transcribe transcribe")
        call.check_flags(0)
        call.advance(2)
        question = call.send()
        call.check_passes(0)
        call.advance(2)
    assert question.reply.status == "answered"


def test_committed_speech_that_was_blocked_gets_no_reply_after_a_crash():
    with Call("openai", guardrail={}, turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        do.play(call, "transcribe transcribe transcribe")
        call.check_flags()
        call.crash()
    assert [reply.status for reply in call.app.replies] == ["blocked"]
    assert not call.app.chunks


def test_pushed_speech_that_is_blocked_while_its_reply_is_retried_does_not_take_a_later_question_with_it():
    with Call("openai", turn_detection=None, guardrail={"on": ["input"]}) as call:
        committed, _ = do.push_to_talk(call)
        call.provider.begin()
        call.provider.hit_rate_limit()
        do.transcribe(call)
        call.check_flags()
        assert committed.reply.status == "blocked"
        asked = call.send()
    assert asked.reply.status == "answered"


def test_the_app_can_decline_pushed_speech_that_was_blocked_while_its_request_waited():
    with Call("openai", turn_detection=None, guardrail={"on": ["input"]}, steers=True) as call:
        call.request_reply()
        do.play(call, "begin say")
        do.push_to_talk(call)
        do.transcribe(call)
        call.check_flags()
        call.provider.finish()
        declined = call.steer.instruct()
    assert declined.reply.status == "answered"


@pytest.mark.parametrize("move", ["crash", "suspend"])
def test_after_a_resume_an_answer_does_not_fall_with_speech_that_came_after_it(move):
    with Call("openai", guardrail={"timeout": 600}) as call:
        question = call.send()
        call.check_passes()
        do.answer(call)
        call.advance(2)
        do.talk(call)
        call.advance(1)
        getattr(call, move)()
        call.check_flags([check.is_speech for check in call.open_checks].index(True))
    assert question.reply.status == "answered"


def test_held_audio_does_not_wait_for_the_end_of_geminis_turn():
    with Call("gemini", guardrail={"on": ["response"], "hold_audio": True}) as call:
        call.send()
        do.play(call, "begin say finish")
        assert not call.app.chunks
        call.check_passes()
        assert call.app.chunks
    assert len(call.app.checks) == 1


@pytest.mark.parametrize("moves", ["begin say transcribe_rest finish", "begin say finish transcribe_rest"])
def test_a_whole_reply_on_gemini_still_waits_for_the_speech_whose_transcript_trails_it(moves):
    with Call("gemini:gemini-2.5-flash-native-audio-latest", guardrail={"hold_audio": True}) as call:
        call.send_audio()
        do.play(call, f"user_starts user_stops {moves}")
        call.advance(1)
        while responses := [number for number, check in enumerate(call.open_checks) if not check.is_speech]:
            call.check_passes(responses[0])
        assert not call.app.chunks


def test_speech_that_is_blocked_during_a_rate_limit_does_not_block_the_answer_to_the_next():
    with Call("openai", guardrail={"on": ["input"]}) as call:
        do.talk(call)
        do.play(call, "begin hit_rate_limit")
        call.check_flags()
        call.advance(10)
        do.talk(call)
    assert [reply.status for reply in call.app.replies] == ["blocked", "answered"]


def test_speech_that_is_blocked_after_it_was_heard_again_stays_out_of_the_next_seed():
    with Call("gpt-live", guardrail={"timeout": 600, "on": ["input"]}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops delegate shed_load")
        call.advance(0.7)
        call.provider.user_starts("again")
        call.check_flags()
        call.provider.crash()
    assert [event.continued_as for event in logged(call, ev.SpeechAbandoned)] == [
        logged(call, ev.Blocked)[1].subject_id
    ]
    assert not any("again" in getattr(fact, "text", "") for fact in call.truth.conversations[-1])


def test_after_a_crash_an_empty_response_does_not_fall_with_later_speech():
    with Call("compatible:local", guardrail={"timeout": 10}) as call:
        for _ in range(2):
            call.send_audio()
            do.play(call, "user_starts user_stops")
        call.crash()
        call.check_flags(1)
    assert logged(call, ev.ResponseStarted)[0].response_id not in [each.subject_id for each in logged(call, ev.Blocked)]


def test_a_reply_that_is_asked_for_behind_speech_that_was_sent_again_falls_with_it():
    with Call("gemini:gemini-3.8-live", turn_detection=None, guardrail={"timeout": 600, "sample_every": 2}) as call:
        question = call.send()
        call.check_passes(0)
        call.send_audio()
        call.send()
        do.play(call, "notice_speech transcribe crash begin say notice_speech transcribe_rest")
        call.check_passes(0)
        call.provider.refuse_at_random()
        call.check_raises(1)
    assert question.reply.status == "blocked"


def test_the_commit_of_speech_that_is_blocked_already_is_not_asked_for_after_a_drop():
    guardrail = {"timeout": 10, "on": ["input"]}
    with Call("gemini:gemini-2.5-flash-native-audio-latest", turn_detection=None, guardrail=guardrail) as call:
        call.send_audio(40, loud=False)
        call.send()
        call.check_passes(0)
        do.play(call, "notice_speech transcribe begin say")
        call.advance(2.5)
        innocent = call.send()
        call.check_flags(0)
        call.check_passes(0)
        call.freeze()
    assert innocent.reply.status == "answered"


def test_a_call_waits_for_the_verdict_on_speech_whose_own_reply_was_cut_blank():
    with Call("openai", guardrail={"timeout": 600, "on": ["input"]}) as call:
        call.send_audio()
        for _ in range(2):
            do.play(call, "user_starts user_stops transcribe transcribe transcribe")
        do.play(call, "begin call finish")
        call.check_passes(1)
        call.advance(1)
        assert not call.app.runs
        call.check_passes(0)
        assert call.app.runs


def test_a_second_call_for_blocked_speech_does_not_run():
    with Call("gemini", guardrail={"timeout": 600, "on": ["input"]}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops transcribe_rest begin call")
        call.advance(0.5)
        call.check_flags()
        do.play(call, "begin call")
        call.advance(1)
    assert len(call.judge.made) == 2 and not call.app.runs


def test_an_answer_that_passes_ahead_of_the_response_that_called_is_announced_once():
    with Call("gemini", guardrail={"timeout": 600, "on": ["response"]}) as call:
        call.send()
        do.play(call, "begin call")
        call.advance(0.5)
        call.check_passes()
        call.tool_returns()
        do.play(call, "begin say finish complete_turn")
        call.check_passes(1)
    assert len(call.app.replies) == 1


def test_a_piece_of_transcript_that_was_given_up_holds_no_call():
    with Call("azure", guardrail={"timeout": 600}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.advance(35)
        do.play(call, "transcribe begin fail_transcript call")
    assert call.app.runs


def test_speech_that_is_blocked_is_not_announced_as_silent_too():
    with Call("gemini:gemini-3.8-live-extended-thinking", guardrail={"timeout": 10, "sample_every": 2}) as call:
        call.send_audio()
        call.provider.user_starts()
        call.provider.transcribe()
        call.provider.crash()
        call.advance(35)
        call.freeze()
    assert [reply.status for reply in call.app.replies] == ["blocked"]


def test_a_request_behind_an_interrupted_call_waits_for_the_verdict_on_its_speech():
    with Call("openai", guardrail={"timeout": 600, "on": ["input"]}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin call")
        call.interrupt()
        call.request_reply()
        do.play(call, "transcribe begin call finish")
        call.advance(1)
        assert len(call.judge.made) == 2 and not call.app.runs


def test_blocked_speech_that_has_had_its_response_does_not_hold_the_calls_of_the_next():
    with Call("openai", turn_detection=None, guardrail={"timeout": 600}) as call:
        call.send_audio()
        do.play(call, "refuse_next_item notice_speech")
        call.commit_audio()
        call.send()
        call.provider.begin()
        call.advance(12)
        call.check_flags(1)
        call.check_passes(0)
        do.play(call, "begin call")
    assert call.app.runs
