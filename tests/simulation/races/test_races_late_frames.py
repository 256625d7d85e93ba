"""Frames that cross or come late, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def test_a_bill_among_the_last_frames_goes_to_the_response_that_waited_for_results():
    variant = {"every_turn_completes": True, "context_interrupts": True, "barge_in_spares_calls": True}
    limits = turnlog.Limits(responses=2)
    with Call("vertex:gemini-live-2.5-flash", variants={"vertex": variant}, limits=limits) as call:
        call.send()
        call.send()
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.send_audio()
        call.hold_frames()
        do.play(call, "begin call_several user_starts")
        call.release()
    [caller] = [entry for entry in call.session.history if getattr(entry, "tool_calls", ())]
    assert call.session.usage.by_response[caller.id].input_tokens == 142


def test_speech_that_is_interrupted_in_a_long_pause_does_not_take_the_next_utterances_audio():
    with Call(
        "gpt-live", variants={"gpt-live": {"sentences": True, "audio_leads": True, "idle_frames": False}}
    ) as call:
        call.request_reply()
        call.send_audio()
        do.play(call, "backend_begin begin say")
        call.advance(2.5)
        call.interrupt()
    assert len({chunk.response_id for chunk in call.app.chunks if chunk.data}) == 2


def test_a_request_that_crosses_a_commit_which_xai_takes_late_is_answered():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.advance(12)
        call.hold_frames()
        do.play(call, "begin say finish")
        asked = call.request_reply()
    assert asked.reply.status == "answered"


def test_a_note_does_not_lengthen_the_wait_for_a_model_that_stays_silent():
    with Call("gemini:gemini-4-live") as call:
        call.send_audio()
        call.provider.user_starts()
        asked = call.send()
        call.advance(0.7)
        do.play(call, "user_stops begin wait_for_input")
        call.send(respond=False)
        call.advance(10.5)
        assert asked.reply.status == "silent"


def test_a_transcript_that_comes_after_its_turn_was_given_up_is_kept_whole():
    variants = {"gemini": {"answer_per_result": True, "every_turn_completes": True, "barge_in_spares_calls": True}}
    model = "gemini:gemini-2.5-flash-native-audio-latest"
    with Call(model, variants=variants, turn_detection=None, tool={"background": True}) as call:
        call.send_audio()
        call.send()
        do.play(call, "begin call call")
        call.tool_returns()
        call.provider.begin()
        call.commit_audio()
        call.advance(12)
        do.play(call, "transcribe say")
    [speech] = [item for item in call.truth.items if item.kind == "speech"]
    assert [entry.text for entry in call.session.history if entry.kind == "transcript"][-1].strip() == speech.text


def test_a_late_refusal_that_names_an_earlier_request_is_not_the_next_ones():
    with Call("azure") as call:
        call.send_audio()
        do.play(call, "user_starts user_stops delay_next_refusal")
        call.advance(4)
        do.play(call, "begin say finish")
        call.send()
        call.provider.release_refusal()
        call.advance(0.7)
    assert len(call.truth.responses) == 2


def test_a_late_refusal_that_names_a_finished_response_does_not_have_the_next_question_answered_twice():
    with Call(
        "voice-live", variants={"voice-live": {"refusal_names_request": False, "echoes_metadata": False}}
    ) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops delay_next_refusal")
        call.advance(12)
        call.provider.begin()
        call.send()
        do.play(call, "finish_empty release_refusal")
    assert len(call.truth.responses) == 2


def test_the_transcript_of_a_barge_in_is_not_taken_for_that_of_a_second_answers_prompt():
    variants = {"gemini": {"answer_per_result": True, "every_turn_completes": False, "barge_in_spares_calls": True}}
    with Call("gemini:gemini-2.5-flash-native-audio-latest", variants=variants, tool={"background": True}) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(2)
        call.tool_returns(0)
        call.provider.begin()
        call.send_audio()
        do.play(call, "say call_during_filler begin say user_starts")
    assert not call.judge.exemptions["unmarked_transcript"]


@pytest.mark.parametrize("moves", ["user_pauses SEND user_resumes", "user_stops SEND delay_next_refusal"])
def test_a_message_that_a_self_hosted_server_puts_off_gets_a_reply_that_has_seen_it(moves):
    before, after = moves.split(" SEND ")
    with Call("compatible") as call:
        call.send_audio()
        do.play(call, f"user_starts {before}")
        question = call.send()
        do.play(call, after)
        call.advance(12)
    assert question.reply.response_ids == (call.truth.responses[-1].id,)
    assert question.text in [item.text for item in call.truth.responses[-1].saw]


def test_a_call_that_comes_as_its_response_is_given_up_does_not_run():
    with Call("azure") as call:
        call.send()
        call.provider.begin()
        call.send()
        call.provider.say()
        call.advance(7.2)
        call.provider.call()
    assert logged(call, ev.ConnectionDropped) and not call.app.runs


def test_each_of_xais_premature_replies_ends_when_the_caller_goes_on():
    with Call("xai:grok-voice-latest") as call:
        call.send_audio()
        call.provider.user_starts()
        call.provider.begin_early()
        call.send()
        call.interrupt()
        call.provider.begin_early()
        call.provider.user_resumes()
        call.provider.begin_early()
        call.provider.user_resumes()
        call.clear_audio()
    assert not logged(call, ev.ConnectionDropped) and call.app.inputs[0].reply.status == "answered"


def test_a_wait_ends_with_the_second_request_for_a_hosted_result():
    with Call(
        "azure:gpt-realtime",
        variants={"azure": {"slow_cancel": True}},
        options={"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]},
    ) as call:
        call.send()
        do.play(call, "begin call_hosted finish run_hosted")
        call.hold_frames()
        call.wait()
        call.provider.fail_hosted()
        call.send()
        call.release()
        do.play(call, "begin call_hosted finish begin")
        call.interrupt(130)
        call.provider.call()
    assert call.app.waits[1].reply.status == "interrupted"


def test_a_message_that_grows_after_it_was_heard_whole_is_cut_where_it_had_ended():
    with Call("voice-live:gpt-realtime", variants={"voice-live": {"slow_cancel": True}}) as call:
        call.send_audio()
        call.commit_audio()
        do.play(call, "begin say")
        call.send_audio()
        call.provider.overlap_message()
        call.advance(0.7)
        do.play(call, "user_starts call say")
    assert call.truth.responses[0].truncated_ms == 200


def test_an_interrupt_ahead_of_an_utterances_first_word_may_be_taken_for_one_of_the_stretch_before():
    with Call("gpt-live:gpt-live-1", variants={"gpt-live": {"audio_leads": True, "idle_frames": False}}) as call:
        call.advance(2.5)
        do.play(call, "user_starts user_stops begin say")
        call.send_audio()
        do.play(call, "finish user_starts user_stops")
        call.hold_frames()
        do.play(call, "begin say")
        call.deliver_frame()
        call.provider.say()
        call.interrupt()
    assert call.judge.exemptions["unmarked_speech"]


def test_a_response_that_names_a_request_answers_it_though_another_was_taken_for_that():
    with Call("xai:grok-voice-latest") as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.advance(2.5)
        call.hold_frames()
        call.provider.begin()
        call.send()
        call.advance(0.7)
    assert (len(call.truth.responses), call.app.inputs[0].reply.text) == (2, call.truth.responses[1].words[0][1])


def test_a_late_answer_seems_filler_of_the_work_that_is_under_way():
    with Call("gpt-live") as call:
        call.send()
        do.play(call, "backend_begin backend_finish")
        call.send()
        call.advance(12)
        do.play(call, "begin backend_begin say")
        call.wait()
        call.provider.call_with_broken_arguments()
    assert (call.app.waits[-1].reply.status, call.judge.exemptions["unmarked_speech"]) == ("failed", 1)


def test_a_late_reply_may_be_taken_for_that_to_a_text_which_a_drop_then_loses():
    with Call("gemini:gemini-3.8-live-extended-thinking") as call:
        call.send()
        call.advance(12)
        call.provider.begin()
        call.hold_frames()
        do.play(call, "stop_for_safety refuse_at_random")
        call.send()
    assert (call.app.inputs[1].reply.status, call.app.inputs[1].reply.inferred) == ("failed", True)


def test_the_answer_to_a_result_does_not_confirm_a_text_that_was_sent_after_the_result():
    with Call("gemini:gemini-3.1-flash-live-preview", turn_detection=None) as call:
        call.send()
        do.play(call, "begin call")
        call.tool_returns(0)
        call.provider.begin()
        call.hold_frames()
        do.play(call, "say exhaust_quota")
        call.send()
        call.send_audio()
    assert [joined.confirmed for joined in logged(call, ev.InputJoined)][:3] == [True, True, False]


HOSTED = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}


def test_a_request_that_crosses_a_hosted_result_leaves_that_to_be_asked_for():
    with Call("xai", options=HOSTED) as call:
        question = call.send()
        do.play(call, "begin call_hosted")
        call.hold_frames()
        call.request_reply()
        do.play(call, "run_hosted finish end_hosted")
    assert question.reply.status == "answered"


def test_a_reply_that_is_taken_for_ours_because_the_refusal_is_late_is_inferred():
    with Call("azure", call_id="rtc_1") as call:
        do.play(call, "user_starts user_stops begin start_call finish")
        call.hold_sends()
        call.tool_returns()
        call.provider.user_starts()
        wait = call.wait()
        call.provider.user_stops()
        call.release()
        call.provider.delay_next_refusal()
        call.advance(35)
    assert (wait.reply.status, wait.reply.inferred) == ("answered", True)


def test_a_result_that_is_refused_before_its_response_ends_refuses_the_reply():
    with Call("xai", options=HOSTED) as call:
        question = call.send()
        do.play(call, "begin call_hosted refuse_next_item")
        call.advance(35)
    assert (question.reply.status, question.reply.error.code) == ("refused", "string_above_max_length")


def test_a_reply_is_inferred_if_xai_may_still_have_owed_one_of_its_own():
    variant = {"barge_in_completes": False, "answers_overlap": True, "slow_cancel": False}
    with Call("xai", variants={"xai": variant}, call_id="rtc_1", options=HOSTED) as call:
        call.provider.user_starts()
        call.hold_frames()
        call.provider.user_stops()
        question = call.send()
        do.play(call, "begin call_hosted run_hosted end_hosted user_starts begin say user_stops finish begin")
    assert (question.reply.status, question.reply.inferred) == ("interrupted", True)


def test_a_proven_reply_does_not_prove_the_answers_to_results_that_were_sent_during_it():
    variant = {"answer_per_result": True, "every_turn_completes": False, "context_interrupts": False}
    with Call("gemini:gemini-4-live", variants={"gemini": variant}, tool={"background": True}) as call:
        call.send()
        call.provider.begin()
        call.advance(0.7)
        call.provider.call_several()
        call.advance(0.7)
        call.hold_sends()
        call.tool_returns()
        call.tool_returns()
        call.release()
        call.provider.begin()
        call.provider.say()
        assert logged(call, ev.ResponseStarted)[1].guessed


def test_a_reply_that_crossing_speech_cut_is_ended_by_the_next():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.send()
        call.provider.delay_next_refusal()
        call.advance(12)
        call.send_audio()
        call.hold_frames()
        call.provider.release_refusal()
        commit = call.commit_audio()
        call.provider.begin()
    cut, answer, _ = call.truth.responses
    assert commit.reply.response_ids == (answer.id,)
    assert [end.status for end in logged(call, ev.ResponseEnded) if end.response_id == cut.id] == ["interrupted"]


def test_a_response_amid_a_turn_that_may_get_several_is_only_guessed_to_be_ours():
    variants = {"xai": {"barge_in_completes": True, "cancels_by_id": False, "early_cancel_misses": True}}
    with Call("xai", variants=variants, call_id="rtc_1") as call:
        call.provider.user_starts()
        call.provider.begin_early()
        call.provider.user_stops()
        question = call.send()
        call.hold_frames()
        call.provider.user_starts()
        call.provider.begin_early()
        call.interrupt()
        call.provider.begin_early()
        call.deliver_frame()
        call.advance(0.3)  # the request goes, since no speech has followed that end
    assert question.reply.inferred


def test_a_reply_that_crossing_speech_may_have_cut_is_cancelled_all_the_same():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.send()
        call.advance(3.2)
        call.hold_sends()
        call.send_audio()
        call.provider.begin()
        call.release()
        call.interrupt()
    assert any(b"response.cancel" in frame for frame in call.world.written)


def test_a_hosted_result_keeps_its_place_among_the_frames_of_one_read():
    with Call("openai", options=HOSTED) as call:
        call.send()
        do.play(call, "begin call_hosted")
        call.hold_frames()
        do.play(call, "run_hosted end_hosted")
        call.send("Hello")
        call.release(one_read=True)
    assert [line.partition(":")[0] for line in call.transcript()[:4]] == ["user", "call", "result", "user"]


def test_a_request_waits_for_a_commit_whose_reply_an_overdue_one_was_taken_for():
    with Call("xai", turn_detection=None, steers=True) as call:
        call.send_audio()
        first = call.commit_audio()
        call.steer.play()
        call.send_audio()
        call.advance(4)
        call.provider.notice_speech()
        call.hold_sends()
        call.commit_audio()
        do.play(call, "begin say")
        call.interrupt()
        call.provider.finish()
    assert (first.reply.status, call.truth.refusals[1:]) == ("answered", [])


def test_a_voice_that_speaks_between_a_result_and_its_receipt_seems_to_come_first():
    with Call("gpt-live") as call:
        call.advance(0.7)
        call.provider.user_starts()
        call.suspend()
        call.provider.backend_begin()
        call.hold_sends()
        call.provider.call()
        call.tool_returns()
        do.play(call, "finish begin")
        call.deliver_send()
        call.provider.say()
        call.release()
        do.play(call, "backend_begin backend_finish say")
    assert call.judge.exemptions["unseen_start"]


def test_a_nameless_response_that_begins_beside_an_early_reply_does_not_settle_our_question():
    variant = {"cancels_by_id": False, "early_cancel_misses": True, "barge_in_completes": True, "answers_overlap": True}
    with Call("xai", variants={"xai": variant}, call_id="rtc_1", guardrail={"timeout": 10}) as call:
        call.provider.user_starts()
        call.hold_sends()
        call.provider.begin_early()
        call.provider.delay_next_done()
        question = call.send()
        call.provider.user_stops()
        call.interrupt()
        call.check_passes()
        call.provider.user_starts()
        call.provider.begin_early()
        call.deliver_send()
        call.provider.user_stops()
        call.provider.begin()
        assert not [joined for joined in logged(call, ev.InputJoined) if joined.id == question.id]
    (answer,) = (r for r in call.truth.responses if question.text in [item.text for item in r.answers])
    assert question.reply.response_ids == (answer.id,)


def test_a_transcript_that_trails_its_interrupted_reply_makes_nothing_owed():
    with Call("gemini:gemini-2.5-flash-native-audio-latest") as call:
        call.send_audio()
        call.provider.user_starts()
        call.provider.user_stops()
        call.provider.begin()
        call.provider.say()
        call.interrupt()
        call.provider.transcribe_rest()
        assert call.wait().reply.status == "interrupted"


def test_a_late_repeat_of_a_transcript_goes_with_the_turn_that_is_sent_again():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None, record="frames") as call:
        call.send_audio()
        call.commit_audio()
        call.provider.transcribe_rest()
        call.send_audio()
        call.advance(35)
        call.provider.repeat_transcript()
        call.provider.crash()
    first, second = (entry.text for entry in call.session.history if entry.kind == "user")
    assert first not in second


def test_the_wait_of_a_turn_that_was_cleared_under_its_early_reply_counts_from_the_clear():
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts begin_early")
        call.clear_audio()
        call.provider.start_call()
        call.advance(0.1)
        call.send_audio(40, loud=False)
        do.play(call, "finish user_starts user_stops")
        call.advance(0.1)
    assert sorted(span.start for span in turnlog.replay(call.session.log).latency.replies) == [0, 0.1]


def test_work_that_was_guessed_to_be_a_reply_is_still_a_guess_after_a_crash():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.hold_sends()
        call.send()
        do.play(call, "user_starts user_stops delegate")
        call.hold_frames()
        call.provider.backend_stop_short()
        call.crash()
    [failed] = [reply for reply in turnlog.replay(call.session.log).replies if reply.status == "failed"]
    assert failed.inferred


def test_words_of_a_response_that_was_given_up_put_off_no_later_timeout():
    with Call("voice-live:gpt-realtime", variants={"voice-live": {"slow_cancel": True}}, reply_timeout=11) as call:
        call.send()
        do.play(call, "begin call_ambiguously")
        call.advance(12)
        do.play(call, "say finish")
        call.advance(12)
    assert [round(record.at) for record in call.app.records if isinstance(record.event, ev.ReplyGivenUp)] == [11, 22]


def test_a_caller_who_goes_on_after_a_long_pause_cuts_given_audio():
    with Call("vertex:gemini-live-2.5-flash", steers=True) as call:
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.advance(12)
        call.steer.play()
    [given] = [started.response_id for started in logged(call, ev.ResponseStarted) if started.given]
    assert logged(call, ev.PlaybackCut)[0] == ev.PlaybackCut(given, 0, 400)


@pytest.mark.parametrize(("background", "seconds", "ended"), [(True, 2.3, "interrupted"), (False, 13.3, "answered")])
def test_a_silence_stays_though_the_last_thing_owed_turns_out_to_need_no_answer(background, seconds, ended):
    with Call("gemini:gemini-3.8-live", tool={"background": background}) as call:
        call.send()
        do.play(call, "begin say")
        call.drop(1001, after_frames=True)
        call.advance(2.5)
        do.play(call, "begin say call")
        call.interrupt()
        call.tool_returns(0)
        call.advance(12)
    [silence] = turnlog.replay(call.session.log).silences
    assert (silence.start, round(silence.seconds, 1), silence.ended) == (0.2, seconds, ended)


def test_speech_that_is_only_presumed_is_unconfirmed_when_no_transcript_can_bear_it_out():
    with Call(["openai:gpt-realtime-2.1", "vertex:gemini-live-2.5-flash"], transcription=False) as call:
        call.send()
        call.fail_over()
        call.advance(12)
        call.hold_frames()
        call.send_audio()
        do.play(call, "begin say_last")
        call.send()
    assert {entry.status for entry in call.session.history if entry.kind == "user" and not entry.text} == {
        "unconfirmed"
    }


def test_words_that_void_a_call_are_a_turn_after_it_though_an_answer_that_was_given_up_came_first():
    with Call("vertex:gemini-live-2.5-flash") as call:
        call.send()
        call.send_audio()
        call.advance(12)
        call.provider.begin()
        call.congest()
        call.send()
        call.provider.call()
        call.deliver_send()
        do.play(call, "begin garble_call user_starts")
        call.send()
    history = [(entry.kind, getattr(entry, "text", "")) for entry in call.session.history]
    assert history.index(("tool_result", "")) < history.index(("user", "s10x s11x"))


def test_a_commit_of_too_little_audio_does_not_hold_a_request_back_as_if_the_caller_were_speaking():
    with Call("xai", turn_detection=None) as call:
        for _ in range(3):
            call.send_audio(40, loud=False)
        call.commit_audio()
        asked = call.send()
        call.send_audio(40, loud=False)
    assert asked.reply.status == "answered"


def test_xais_late_reply_to_one_commit_is_not_taken_for_that_to_a_commit_of_silence():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        first = call.commit_audio()
        call.provider.take_commit()
        call.send_audio(120, loud=False)
        silence = call.commit_audio()
        call.send_audio()
        last = call.commit_audio()
        call.advance(4)
    said = [response.words[0][1] for response in call.truth.responses]
    assert [first.reply.text, last.reply.text] == said
    assert silence.reply.status == "refused"


def test_words_that_were_said_before_a_question_are_not_its_reply_on_gpt_live():
    with Call("gpt-live", call_id="any", variants={"gpt-live": {"idle_frames": False, "sentences": True}}) as call:
        call.provider.speak_unprompted()
        question = call.send()
        do.play(call, "user_starts backend_begin backend_finish finish")
        call.advance(12)
    assert (question.reply.status, question.reply.text) == ("silent", "")


def test_a_message_that_unseen_speech_put_off_is_not_taken_to_be_answered_by_the_response_that_overtook_it():
    with Call("compatible") as call:
        call.send_audio()
        call.hold_frames()
        call.send()
        do.play(call, "user_starts user_pauses")
        late = call.send()
        call.provider.user_resumes()
    (answer,) = (r for r in call.truth.responses if late.text in [item.text for item in r.answers])
    assert answer.id in late.reply.response_ids


def test_a_voice_that_talks_on_over_the_caller_keeps_its_earlier_words_out_of_a_new_question():
    with Call("gpt-live", delegate=True) as call:
        call.send_audio()
        call.send()
        do.play(call, "begin say user_starts say say")
        earlier = {text.strip() for _, text in call.truth.responses[0].words}
        question = call.send()
    assert question.reply.text
    assert earlier.isdisjoint(question.reply.text.split())


def test_an_unnamed_error_is_the_requests_once_every_item_has_been_acknowledged():
    with Call("xai") as call:
        call.provider.turn_down_next_request("internal_error")
        call.hold_sends()
        first = call.send()
        call.send(respond=False)
        call.release()
        call.advance(3.5)
        assert (first.reply.status, first.reply.error.code) == ("refused", "internal_error")


def test_a_message_behind_a_request_that_was_turned_down_is_sent_again_after_a_drop():
    with Call("xai") as call:
        call.provider.turn_down_next_request()
        call.hold_sends()
        call.request_reply()
        question = call.send()
        call.deliver_send()
        call.drop()
    assert question.reply.status == "answered"


def test_a_request_and_the_message_behind_it_each_get_their_own_unnamed_error():
    with Call("xai") as call:
        call.hold_sends()
        call.provider.turn_down_next_request()
        request, message = call.request_reply(), call.send()
        call.provider.refuse_next_item()
        call.release()
    errors = [record.event.error for record in call.app.records if record.event.type == "provider.error"]
    assert message.reply.error == errors[1]
    assert request.reply.error == (None if "rate_limit" in errors[0].code else errors[0])


def test_a_converters_last_samples_are_recorded_ahead_of_the_end_of_the_log():
    with Call("gemini", record="audio", audio_format=turnlog.AudioFormat("pcm16", 16000)) as call:
        call.send()
        do.play(call, "begin say finish")
        call.close()
    assert call.app.records[-1].event.type == "session.ended"


def test_speech_runs_on_if_its_sound_comes_in_time_though_its_words_do_not():
    with Call("gpt-live", variants={"gpt-live": {"audio_leads": True, "idle_frames": False}}) as call:
        question = call.steer.say()
        call.advance(0.7)
        do.play(call, "begin say finish")
        call.advance(1.4)
        call.hold_frames()
        call.provider.speak_unprompted()
        call.deliver_frame()
        call.advance(0.7)
    assert len(question.reply.response_ids) == 1 and call.judge.exemptions["short_pause"]


def test_a_commit_that_is_acknowledged_late_does_not_cost_the_speech_that_followed_it():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.send_audio()
        call.advance(12)
        second = call.commit_audio()
        call.provider.notice_speech()
    assert second.reply.status == "answered"


def test_a_commit_that_only_silence_refuses_says_that_this_is_a_guess():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        commit, request = call.commit_audio(), call.request_reply()
        call.advance(12)
    assert (commit.reply.status, commit.reply.inferred) == ("refused", True)
    assert request.reply.status == "answered" or request.reply.inferred


def test_after_a_request_that_took_pushed_speech_the_next_turn_goes_out_at_once():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        request = call.request_reply()
        call.advance(1.5)
        do.play(call, "begin say finish")
        assert request.reply.status == "answered"
        call.send_audio()
        commit = call.commit_audio()
        assert logged(call, ev.InputSent)[-1].id == commit.id


def test_an_unnamed_error_about_an_item_is_not_held_open_for_an_update_behind_it():
    with Call("xai") as call:
        call.provider.refuse_next_item()
        call.hold_sends()
        question = call.send()
        call.update()
        call.deliver_send()
        assert question.reply.status == "refused"


@pytest.mark.parametrize("provider", ["openai", "xai"])
@pytest.mark.parametrize("delay", [0, 4])
def test_a_caller_whose_turn_our_response_took_up_is_not_answered_again(provider, delay):
    with Call(provider) as call:
        call.send_audio()
        call.provider.user_starts()
        call.advance(2)  # the microphone has paused, so a request does not wait
        call.send()
        call.provider.user_stops()
        call.advance(delay)
        do.play(call, "begin say finish")
        assert not call.session.owed
        call.advance(4)
    assert len(call.truth.responses) == 1


@pytest.mark.parametrize(
    ("provider", "variant"), [("openai", {"cancel_precedes_start": True}), ("xai", {"barge_in_completes": True})]
)
def test_no_reply_is_asked_for_between_a_cut_and_the_start_of_the_speech_that_made_it(provider, variant):
    with Call(provider, variants={provider: variant}) as call:
        call.send()
        call.send()
        call.send_audio()
        call.provider.user_starts()
        assert len(logged(call, ev.ReplyRequested)) == 1


def test_a_response_that_turns_out_not_to_answer_what_it_seemed_to_is_a_reply_of_its_own():
    with Call("gemini:gemini-2.5-flash", turn_detection={"type": "server_vad", "interrupt_response": False}) as call:
        call.send_audio()
        call.send()
        do.play(call, "begin user_starts say")
    assert [reply.text for reply in call.app.replies] == [response.words[0][1] for response in call.truth.responses]


def test_filler_that_is_interrupted_long_after_its_last_sound_does_not_take_the_start_of_the_answer():
    variants = {"gpt-live": {"sentences": True, "audio_leads": True, "idle_frames": False}}
    with Call("gpt-live", variants=variants, delegate=True) as call:
        call.send()
        do.play(call, "delegate begin")
        call.advance(0.7)
        call.provider.say()
        call.advance(1.8)
        call.tool_returns()
        call.advance(0.7)
        call.interrupt()
    assert len({chunk.response_id for chunk in call.app.chunks if chunk.data}) == 2


def test_an_early_reply_that_was_taken_for_ours_passes_its_causes_on_when_the_caller_goes_on():
    with Call("xai", call_id="rtc_1") as call:
        call.provider.turn_down_next_request()
        asked = call.send()
        do.play(call, "user_starts begin_early")
        call.interrupt()
        do.play(call, "begin_early user_stops user_goes_on")
        assert [ended.status for ended in logged(call, ev.ResponseEnded)] == ["interrupted"] * 2
    assert (asked.reply.status, asked.reply.inferred) == ("answered", True)


@pytest.mark.parametrize(("is_ahead", "status"), [(True, "complete"), (False, "unconfirmed")])
def test_a_transcript_of_pushed_speech_confirms_only_what_was_sent_ahead_of_that_speech(is_ahead, status):
    with Call("gemini", turn_detection=None) as call:
        if is_ahead:
            call.send(respond=False)
        call.send_audio()
        call.hold_sends()
        if not is_ahead:
            call.send(respond=False)
        call.commit_audio()
        do.play(call, "notice_speech transcribe")
        call.drop(1001, after_frames=True)
        call.close()
    assert [entry.status for entry in call.session.history if entry.kind == "user" and not entry.spoken] == [status]


def test_an_import_knows_that_a_call_blocks_though_it_crossed_the_update_that_took_its_tool():
    with Call("gemini:gemini-4-live", record="frames") as call:
        call.hold_frames()
        call.send()
        do.play(call, "begin call")
        call.update(tools=True)
        call.release()
        do.play(call, "begin say call_during_filler")
    assert [entry.delivered for entry in call.session.history if entry.kind == "tool_result"] == [True, True]


def test_an_unnamed_error_about_an_item_is_not_taken_for_that_of_the_update_behind_it():
    with Call("xai") as call:
        call.hold_sends()
        call.request_reply()
        asked = call.send()
        call.update(tools=True)
        do.play(call, "refuse_next_item turn_down_next_request")
    assert (asked.reply.error.code, len(logged(call, ev.InputRejected))) == ("string_above_max_length", 1)


def test_a_message_that_an_unnamed_error_refused_is_not_kept_though_the_call_ends_with_another_in_flight():
    with Call("xai") as call:
        first = call.send()
        call.hold_frames()
        call.provider.refuse_next_item()
        refused = call.send()
        call.provider.exhaust_quota()
        last = call.send()
    assert refused.reply.status == "refused"
    assert do.turns(call) == [(first.text, "complete"), (last.text, "unconfirmed")]


def test_a_request_that_crosses_the_start_of_a_commit_which_xai_takes_late_is_not_dropped():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.advance(12)
        call.hold_frames()
        call.provider.begin()
        call.deliver_frame()
        call.provider.refuse_next_item()
        call.send()
        call.provider.call_ambiguously()
    assert call.app.replies[-1].status == "answered"


def test_the_end_of_a_calling_turn_that_timed_out_is_not_taken_for_the_late_answer():
    with Call("vertex:gemini-live-2.5-flash", reply_timeout=11) as call:
        call.request_reply()
        do.play(call, "begin call")
        call.send_audio()
        call.tool_returns()
        call.advance(8)
        call.provider.finish()
        call.advance(4)
        do.play(call, "complete_turn begin call_several user_starts")
    [first, *_] = logged(call, ev.ResponseStarted)
    assert logged(call, ev.UsageReported)[0].response_id == first.response_id


def test_words_behind_a_barge_in_are_not_put_ahead_of_the_reply_that_it_cut():
    with Call("vertex:gemini-live-2.5-flash") as call:
        call.send()
        call.advance(12)
        call.hold_frames()
        call.send_audio(40, loud=False)
        call.provider.begin()
        call.provider.call()
        call.send()
        call.provider.begin()
        call.provider.call_several()
        call.provider.user_starts()
    spoken = next(n for n, entry in enumerate(call.session.history) if getattr(entry, "spoken", False))
    assert [entry.kind for entry in call.session.history[:spoken]].count("assistant") == 2
