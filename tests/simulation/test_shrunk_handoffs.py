from field_support import logged

from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def test_a_message_is_blocked_with_speech_that_an_earlier_request_may_have_answered():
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
    assert call.app.inputs[-1].reply.status == "blocked"


def test_a_broken_call_does_not_have_its_round_answered_on_both_sides_of_a_handoff():
    with Call("azure:gpt-realtime", steers=True) as call:
        call.send()
        do.play(call, "begin call")
        call.steer.send_keys()
        call.tool_returns(0)
        call.send_audio()
        call.steer.change_voice()
        call.provider.call_ambiguously()
    assert len(call.truth.responses) == 2


def test_speech_that_gemini_left_unanswered_is_not_owed_after_a_handoff():
    with Call(["gemini:gemini-4-live", "azure:gpt-realtime"], steers=True) as call:
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.advance(12)
        call.steer.hand_off()
        call.steer.instruct()
        call.wait()
    assert [event.status for event in logged(call, ev.ReplyGivenUp)] == ["silent"]


def test_a_reply_that_was_seeded_with_one_result_of_three_is_not_the_rounds_answer():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None, mic_batch_ms=300) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(2)
        call.send()
        do.play(call, "begin say_last")
        call.send_audio()
        call.tool_returns(1)
        call.provider.expire()
        call.tool_returns(0)
        call.send_audio()
        call.send()
        call.freeze()
    assert call.app.inputs[0].reply.text == "w30x"


def test_a_call_belongs_to_its_own_response_though_an_outage_hid_the_end_of_the_one_before():
    with Call("gpt-live", variants={"gpt-live": {"other_fields": True}}, call_id="rtc_1") as call:
        call.send()
        call.provider.backend_begin()
        call.hold_frames()
        do.play(call, "call backend_finish")
        call.outage(9)
        call.crash()
        call.provider.call_in_further_response()
    [assembled] = logged(call, ev.CallAssembled)
    assert assembled.response_id == call.truth.responses[1].id


def test_misheard_words_that_are_retold_keep_the_place_where_they_were_spoken():
    with Call(["xai:grok-voice-latest", "vertex:gemini-live-2.5-flash"]) as call:
        call.send_audio()
        call.send()
        do.play(call, "user_starts mishear")
        call.fail_over()
    assert [entry.kind for entry in call.session.history if getattr(entry, "text", "")] == ["user"] * 2 + [
        "assistant"
    ] * 2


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


def test_a_turn_that_goes_on_after_a_clear_cuts_xais_premature_reply():
    with Call(["gpt-live:gpt-live-1", "xai:grok-voice-latest"]) as call:
        call.send_audio()
        call.fail_over()
        do.play(call, "user_starts user_stops begin user_goes_on begin_early")
        call.clear_audio()
        call.provider.user_goes_on()
        call.interrupt()
    assert not logged(call, ev.ProviderComplained)


def test_early_words_of_a_turn_keep_their_place_when_they_are_retold():
    with Call(["voice-live:gpt-realtime", "gemini:gemini-2.5-flash-native-audio-latest"]) as call:
        call.send()
        call.send_audio()
        do.play(call, "user_starts transcribe_early")
        call.fail_over()
        call.advance(4)
    assert [entry.kind for entry in call.session.history if getattr(entry, "text", "")] == ["user"] * 2 + [
        "assistant"
    ] * 2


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


def test_a_turn_that_was_answered_is_not_sent_again_for_want_of_a_transcript():
    with Call("xai:grok-voice-latest") as call:
        call.send_audio()
        do.play(call, "user_starts begin_early")
        call.send_audio()
        do.play(call, "user_stops say finish expire")
    assert not logged(call, ev.SpeechResent)


def test_resent_speech_may_wait_behind_the_commit_of_a_quiet_turn():
    with Call("gemini:gemini-3.8-live", turn_detection=None, steers=True) as call:
        call.send_audio(40, loud=False)
        call.steer.instruct()
        call.steer.play(interruptible=False)
        call.commit_audio()
        call.send_audio()
        call.drop()
    assert call.world.sounds[-1][0] == 1


def test_a_result_is_sent_again_if_an_outage_outlasts_the_replay_of_its_receipt():
    with Call("gpt-live:gpt-live-1", call_id="rtc_1") as call:
        call.provider.press_key()
        call.advance(4)
        do.play(call, "backend_begin call_several")
        call.hold_frames()
        call.tool_returns(1)
        call.outage(9)
    assert call.judge.exemptions["crossed_on_the_wire"] == 1


def test_a_stall_does_not_cost_the_call_a_tool_that_the_provider_is_running():
    with Call(
        "azure:gpt-realtime", options={"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}
    ) as call:
        call.send()
        call.send()
        do.play(call, "begin call_hosted finish begin")
        call.send()
        call.advance(12)
    assert len(call.world.providers) == 1


def test_a_barge_in_just_before_a_hang_up_is_not_the_hang_ups_doing():
    with Call(
        "azure:gpt-realtime", variants={"azure": {"cancel_precedes_start": True}}, output="text", steers=True
    ) as call:
        call.send_audio()
        call.steer.say()
        call.steer.say(interruptible=False)
        call.hold_sends()
        call.provider.user_starts()
        call.steer.hang_up()
        call.provider.user_stops()
    assert [sent.reply.status for sent in call.app.inputs] == ["interrupted", "answered"]


def test_a_frozen_link_is_left_though_its_standby_was_for_a_provider_that_is_down():
    with Call(["gemini:gemini-3.8-live", "xai:grok-voice-latest"], steers=True) as call:
        call.steer.hand_off()
        call.outage(9)
        call.send()
        call.steer.hand_off()
        call.freeze()
    assert (call.world.providers[-1], call.app.inputs[0].reply.status) == ("xai", "answered")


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
    assert (len(call.truth.responses), call.app.inputs[0].reply.text) == (2, "w32x")


def test_a_result_waits_with_a_handoff_for_a_transcript_that_never_comes():
    with Call(
        "xai:grok-voice-latest", variants={"xai": {"transcribes_cleared": False}}, turn_detection=None, steers=True
    ) as call:
        call.send()
        do.play(call, "begin call")
        call.send_audio()
        call.steer.change_voice()
        do.play(call, "finish notice_speech")
        call.request_reply()
        call.clear_audio()
    assert (call.app.inputs[0].reply.status, round(call.app.waits[0].ended_at)) == ("answered", 10)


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
