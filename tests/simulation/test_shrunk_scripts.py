"""Races of the controls and of recovery, as exploration shrank them. `Call` checks every invariant at each step."""

import turnlog
from turnlog.projections.explain import explain
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def heard_ms(call):
    return [entry.heard_ms for entry in call.session.history if entry.kind == "cut"]


def spoken(call):
    return [entry.text for entry in call.session.history if entry.kind == "user" and entry.spoken]


def test_a_response_that_goes_on_behind_given_audio_is_cut_where_the_listener_was():
    with Call("openai", steers=True) as call:
        call.send()
        do.play(call, "begin say call")
        call.advance(0.1)
        call.steer.play()
        call.provider.say()
        call.interrupt()
    assert sorted(heard_ms(call))[-1] == 100


def test_so_is_one_whose_rest_waits_for_a_stream():
    with Call("openai", steers=True) as call:
        call.send()
        do.play(call, "begin say")
        call.advance(0.7)
        call.provider.call()
        call.steer.play(streamed=True)
        do.play(call, "say finish")
        call.interrupt()
    assert sorted(heard_ms(call))[-1] == 200


def test_a_request_is_not_refused_with_the_commit_that_muting_made():
    with Call("openai", turn_detection=None, steers=True) as call:
        call.send_audio(40, loud=False)
        call.steer.mute()
        asked = call.request_reply()
    assert asked.reply.status == "answered"


def test_a_commit_that_a_crash_settles_does_not_hold_up_the_next():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.outage(3)
        call.crash()
        call.advance(5)
        commit, _ = do.push_to_talk(call)
    assert commit.reply.status == "answered"


def test_words_that_a_second_connection_did_not_hear_reach_a_third_that_resumes():
    with Call("vertex:gemini-live-2.5-flash") as call:
        call.send()
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.drop()
        do.play(call, "begin say_last finish complete_turn refuse_at_random")
    assert spoken(call)[0] in [fact.text for fact in call.truth.conversations[-1] if hasattr(fact, "text")]


def test_they_reach_a_standby_too():
    with Call("gemini:gemini-3.1-flash-live-preview") as call:
        call.send()
        call.send_audio()
        call.update()
        do.play(call, "user_starts transcribe refuse_at_random")
        call.update()
        do.play(call, "begin call")
    assert spoken(call)[0] in [fact.text for fact in call.truth.conversations[-1] if hasattr(fact, "text")]


def test_a_message_stays_behind_words_that_are_being_heard_again():
    with Call("gemini:gemini-4-live") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.drop()
        asked = call.send()
        call.commit_audio()
    assert [item.text for item in call.truth.items if item.connection] == [*spoken(call), asked.text]


def test_a_result_that_is_sent_again_stays_ahead_of_a_later_message():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(0)
        call.send_audio()
        asked = call.send()
        call.freeze()
    assert asked.reply.status == "answered"


def test_giving_up_on_a_transcript_does_not_put_off_the_end_of_a_stall():
    with Call("openai", turn_detection=None) as call:
        do.push_to_talk(call)
        do.answer(call)
        call.advance(4)
        call.send()
        call.provider.begin()
        call.send()
        call.advance(8)
        assert len(call.world.providers) == 2


def test_a_move_does_not_wait_for_the_goodbye_of_a_frozen_link():
    with Call("gpt-live") as call:
        call.advance(0.7)
        do.play(call, "user_starts user_stops begin say")
        call.update(tools=True)
        call.provider.finish()
        call.freeze()
        call.advance(3.9)
        assert call.session.state == "connected" and call.world.losses


def test_a_handoff_waits_for_a_tool_that_the_provider_runs():
    hosted = {"type": "mcp", "server_label": "docs", "require_approval": "never"}
    with Call("xai", options={"tools": [hosted]}, steers=True) as call:
        call.send()
        do.play(call, "begin call_hosted finish")
        call.steer.change_detection()
        call.advance(1)
    assert [entry.status for entry in call.session.history if entry.kind == "tool_result"] == ["ok"]


def test_a_new_voice_does_not_send_a_call_back_to_a_provider_that_is_down():
    with Call(["xai:grok-voice-latest", "openai:gpt-realtime-2.1"], steers=True) as call:
        call.outage(9, hanging=True)
        call.steer.change_voice()
        call.advance(2.5)
        assert (call.session.state, call.session.model) == ("connected", "openai:gpt-realtime-2.1")


def test_no_reply_is_asked_for_ahead_of_words_that_are_being_heard_again():
    with Call("openai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe_early")
        call.send()
        call.drop()
        call.advance(3.5)
    assert [entry.kind for entry in call.session.history][:3] == ["user", "user", "assistant"]
    assert len(call.truth.responses) == 1


def test_a_bill_among_the_last_frames_goes_to_the_response_that_waited_for_results():
    variant = {"every_turn_completes": True, "context_interrupts": True, "barge_in_spares_calls": True}
    limits = turnlog.Limits(responses=2)
    with Call("vertex:gemini-live-2.5-flash", variants={"vertex": variant}, limits=limits) as call:
        call.send()
        call.send()
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.commit_audio()
        do.play(call, "begin call_several")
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


def test_a_request_that_crosses_a_commit_which_xai_takes_late_is_answered():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.advance(12)
        call.hold_frames()
        do.play(call, "begin say finish")
        asked = call.request_reply()
    assert asked.reply.status == "answered"


def test_a_commit_on_a_frozen_link_is_not_said_to_be_empty():
    with Call("openai", turn_detection=None, reconnect=False) as call:
        call.send_audio()
        call.freeze()
        commit = call.commit_audio()
    assert commit.reply.error.code == "commit_unanswered"


def test_a_wait_for_audio_that_a_crash_lost_is_explained_as_that():
    with Call("openai", steers=True) as call:
        call.steer.play(interruptible=False)
        call.crash()
    [owed] = explain(turnlog.replay(call.session.log).records())
    assert owed.stages[-1].waited_on == "the app to give its audio again"


def test_a_reply_that_has_said_nothing_does_not_keep_the_rest_of_a_sentence_from_being_sent_again():
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe begin_early")
        call.send_audio()
        call.drop()
    assert [record.event.ms for record in call.app.records if record.event.type == "speech.resent"] == [400]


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


def test_given_audio_that_a_resumed_call_still_owes_does_not_hold_up_a_commit():
    with Call("gemini:gemini-3.8-live", turn_detection=None, steers=True) as call:
        call.send()
        directed = call.steer.instruct()
        call.fail_next_send()
        call.steer.play(interruptible=False)
        call.send_audio(40, loud=False)
        call.suspend()
        call.send_audio()
    assert directed.reply.status == "answered"


def test_a_call_that_fails_among_the_last_frames_is_not_run_after_a_resume():
    with Call("gpt-live", guardrail={"timeout": 600}) as call:
        call.send()
        call.check_passes()
        do.play(call, "backend_begin call")
        call.hold_frames()
        call.provider.backend_fail_without_terminal()
        call.suspend()
    assert call.app.runs == []


def test_speech_ends_by_its_pause_also_while_the_call_is_closing():
    with Call("gpt-live") as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin say finish")
        call.freeze()
        call.close()
        call.provider.speak_unprompted()
        call.advance(2.5)
        call.drop(1001, after_frames=True)
    assert len([entry for entry in call.session.history if entry.kind == "assistant"]) == 2


def test_a_request_that_waits_for_calls_which_were_missed_in_an_outage_is_refused():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.send()
        call.provider.backend_begin()
        call.hold_frames()
        call.provider.call()
        asked = call.send()
        call.outage(9, hanging=True)
    assert asked.reply.status == "refused"


def test_an_empty_commit_lets_no_note_overtake_a_result_that_is_sent_again():
    variants = {"gemini": {"every_turn_completes": True, "context_interrupts": True, "barge_in_spares_calls": True}}
    with Call("gemini:gemini-3.1-flash-live-preview", variants=variants, turn_detection=None) as call:
        call.send_audio()
        call.send()
        do.play(call, "begin call")
        call.tool_returns()
        call.hold_frames()
        call.send("A note", respond=False)
        call.provider.expire()
        call.deliver_frame()
        call.commit_audio()
        for _ in range(3):
            call.deliver_frame()
        call.commit_audio()
    assert [item.text for item in call.truth.items if item.kind == "text"][-1] == "A note"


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


def test_a_barge_in_that_was_ignored_does_not_cut_what_plays_when_its_cancel_is_confirmed():
    variants = {"openai": {"slow_cancel": True, "answers_overlap": True}}
    with Call("openai", variants=variants, steers=True) as call:
        call.steer.instruct()
        call.steer.send_keys()
        call.steer.play(interruptible=False)
        do.play(call, "begin")
        call.send_audio()
        do.play(call, "say finish user_starts")
        call.advance(0.7)
        do.play(call, "call")
        call.steer.play()
    assert not [e for e in call.session.history if e.kind == "cut" and e.response_id.startswith("given")]


def test_a_request_that_crosses_a_late_commit_of_a_noticed_turn_is_answered_on_xai():
    with Call(["openai:gpt-realtime-2.1", "xai:grok-voice-latest"], turn_detection=None, steers=True) as call:
        call.steer.instruct()
        call.send()
        call.commit_audio()
        call.outage(9, hanging=True)
        call.send_audio()
        call.advance(4)
        do.play(call, "begin say finish notice_speech")
    assert b'{"type":"input_audio_buffer.clear"}' in call.world.written


def test_a_standby_is_closed_as_soon_as_the_session_leaves():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.provider.user_starts()
        call.freeze()
        call.provider.transcribe()
        call.advance(2.5)
        assert call.world.standby
        call.suspend()
    assert len(call.world.providers) == 2  # the first, and that of the next process


def test_a_guess_that_was_made_on_gpt_live_is_still_marked_after_a_failover():
    with Call(["gpt-live:gpt-live-1", "xai:grok-voice-latest"], steers=True) as call:
        question = call.send()
        call.advance(0.1)
        call.steer.say(interruptible=False)
        do.play(call, "backend_begin backend_finish begin say user_starts")
        call.advance(2.5)
        call.fail_over()
    assert (question.reply.status, question.reply.inferred) == ("answered", True)


def test_a_message_stays_behind_resent_words_that_are_about_to_be_cleared():
    with Call("xai", turn_detection=None, guardrail={"timeout": 600}) as call:
        call.send("Typed")
        call.send_audio()
        call.clear_audio()
        do.play(call, "notice_speech transcribe")
        call.outage(9, hanging=True)
    assert [item.text for item in call.truth.conversations[-1] if getattr(item, "kind", "") == "text"][-1] == "Typed"


def test_a_half_transcribed_turn_keeps_its_place_ahead_of_a_message():
    with Call("xai") as call:
        call.send_audio()
        call.provider.user_starts()
        call.send("Typed")
        call.provider.transcribe()
        call.send_audio()
        call.provider.user_stops()
        call.drop(1001, after_frames=True)
    assert [entry.spoken for entry in call.session.history if entry.kind == "user"] == [True, False]


def test_speech_that_a_freeze_cut_is_in_history_once_though_the_standby_goes_unused():
    with Call(["azure:gpt-realtime", "openai:gpt-realtime-2.1"]) as call:
        call.drop()
        call.drop(1001, after_frames=True)
        call.advance(2.5)
        call.send_audio()
        call.commit_audio()
        call.freeze()
    assert len(spoken(call)) == 1
