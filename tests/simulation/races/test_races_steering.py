"""Races of the controls, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.projections.explain import explain
from turnlog.projections.latency import latency
from turnlog.projections.silences import silences
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def heard_ms(call):
    return [entry.heard_ms for entry in call.session.history if entry.kind == "cut"]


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


def test_a_wait_for_audio_that_a_crash_lost_is_explained_as_that():
    with Call("openai", steers=True) as call:
        call.steer.play(interruptible=False)
        call.crash()
    [owed] = explain(turnlog.replay(call.session.log).records())
    assert owed.stages[-1].waited_on == "the app to give its audio again"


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


def test_a_guess_that_was_made_on_gpt_live_is_still_marked_after_a_failover():
    with Call(["gpt-live:gpt-live-1", "xai:grok-voice-latest"], steers=True) as call:
        question = call.send()
        call.advance(0.1)
        call.steer.say(interruptible=False)
        do.play(call, "backend_begin backend_finish begin say user_starts")
        call.advance(2.5)
        call.fail_over()
    assert (question.reply.status, question.reply.inferred) == ("answered", True)


def test_given_audio_that_resent_speech_cuts_at_once_is_unheard():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", turn_detection=None, steers=True) as call:
        call.send_audio()
        call.steer.say(interruptible=False)
        call.commit_audio()
        call.provider.begin()
        call.provider.say()
        call.played()
        call.send_audio()
        call.commit_audio()
        call.send_audio()
        call.steer.play(streamed=True)
        call.fail_next_send()
        call.commit_audio()
    assert [cut.heard_ms for cut in logged(call, ev.PlaybackCut) if cut.response_id.startswith("given")] == [0]


def test_a_response_that_a_later_one_overtook_is_not_asked_for_again_after_a_drop():
    with Call("voice-live:gpt-realtime", steers=True) as call:
        call.send_audio()
        call.send()
        call.provider.delay_next_done()
        call.send()
        call.steer.play(interruptible=False)
        call.provider.user_starts()
        call.provider.user_stops()
        call.provider.begin()
        call.provider.say()
        call.provider.finish()
        call.provider.begin()
        call.provider.say()
        call.provider.finish()
        call.drop(1001, after_frames=True)
    assert call.app.inputs[0].reply.status == "interrupted"


def test_a_reply_is_a_guess_if_a_prompt_was_sent_in_the_middle_of_its_pushed_turn():
    with Call("gemini:gemini-3.8-live", turn_detection=None, steers=True) as call:
        call.send()
        call.steer.say(interruptible=False)
        call.send_audio()
        call.hold_frames()
        call.provider.overload()
        call.steer.send_keys()
        call.steer.play(interruptible=False)
        call.deliver_frame()
        call.send()
        call.deliver_frame()
        call.provider.begin()
        call.provider.say()
        call.commit_audio()
        call.provider.begin()
        call.release()
        call.advance(4)
    assert [sent.reply.inferred for sent in call.app.inputs if sent.text == "t8x"] == [True]


def test_a_call_keeps_its_connection_if_the_provider_refuses_the_one_that_a_summary_needs():
    with Call(["xai:grok-voice-latest", "openai:gpt-realtime-2.1"], steers=True) as call:
        call.hold_sends()
        call.steer.compact(0, given=True)
        call.fail_over()
        call.steer.compact(0, given=True)
    assert len(logged(call, ev.ConnectionDropped)) == 1 and call.world.providers == ["xai", "xai"]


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


def test_resent_speech_may_wait_behind_the_commit_of_a_quiet_turn():
    with Call("gemini:gemini-3.8-live", turn_detection=None, steers=True) as call:
        call.send_audio(40, loud=False)
        call.steer.instruct()
        call.steer.play(interruptible=False)
        call.commit_audio()
        call.send_audio()
        call.drop()
    assert call.world.sounds[-1][0] == 1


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


def test_the_end_of_a_response_that_the_app_had_cut_still_tells_of_a_barge_in():
    with Call("openai", variants={"openai": {"cancel_precedes_start": True}}) as call:
        call.send_audio()
        call.send()
        call.provider.begin()
        call.hold_frames()
        call.provider.user_starts()
        call.interrupt()
        call.steer.play()
        call.deliver_frame()
        assert call.app.chunks[-1].clear


def test_uninterruptible_words_that_were_cut_and_never_repeated_do_not_count_as_said():
    with Call("gpt-live", steers=True) as call:
        notice = call.steer.say(interruptible=False)
        call.send_audio(40, loud=False)
        do.play(call, "begin say user_starts")
        call.advance(35)
    assert (notice.reply.status, notice.reply.inferred) == ("interrupted", True)


def waited_for(call, filler):
    """The tool was not held up until its timeout."""
    assert [event.status for event in logged(call, ev.ToolFinished)] == ["ok"] * len(call.app.runs)
    return filler.reply.status, filler.reply.error and filler.reply.error.code


@pytest.mark.parametrize("step", ["steer.say", "steer.play"])
def test_filler_does_not_wait_behind_a_question_that_waits_for_its_tool(step):
    with Call("gpt-live", steers=True) as call:
        call.send()
        do.respond_with_calls(call)
        call.send()
        call.steer.say()
        filler = call.steer.in_tool(step, "waits")
    assert waited_for(call, filler) == ("answered", None)


@pytest.mark.parametrize(
    ("then", "ending"), [("waits", ("silent", "filler_too_late")), ("goes on", ("answered", None))]
)
def test_uninterruptible_words_that_a_blocked_model_cannot_say_follow_the_result_unless_that_awaits_them(then, ending):
    with Call("gemini:gemini-2.5-flash-native-audio-latest", steers=True) as call:
        call.send()
        do.respond_with_calls(call)
        filler = call.steer.in_tool("steer.say", then, interruptible=False)
        call.advance(2)
    assert waited_for(call, filler) == ending


def test_filler_does_not_wait_for_the_answer_to_a_batch_that_lacks_its_tools_result():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", tool={"background": True}, steers=True) as call:
        call.send()
        call.provider.begin()
        do.make_calls(call, 2)
        filler = call.steer.in_tool("steer.say", "waits")
    assert waited_for(call, filler) == ("silent", "filler_too_late")


def test_filler_does_not_move_the_first_sound_of_a_reply_that_has_spoken():
    with Call("openai", steers=True) as call:
        question = call.send()
        call.provider.begin()
        call.provider.say()
        call.provider.call_several()
        call.advance(2)
        call.steer.in_tool("steer.play", "returns")
    assert [span.seconds for span in turnlog.replay(call.session.log).latency.replies if span.id == question.id] == [0]


@pytest.mark.parametrize("words", ["steer.say", "steer.play"])
@pytest.mark.parametrize("provider", ["openai", "xai", "gemini", "gpt-live"])
def test_the_new_agent_answers_a_tool_that_speaks_and_then_hands_off(provider, words):
    with Call(provider, steers=True) as call:
        question = call.send()
        do.start_work(call)
        do.make_calls(call)
        call.steer.in_tool(words, "goes on")
        call.steer.in_tool("steer.change_voice", "returns")
    answers = [r for r in call.truth.responses if r.words and r.words[-1][1].strip() in question.reply.text]
    assert [response.connection for response in answers[-1:]] == [1]


@pytest.mark.parametrize("words", ["steer.say", "steer.play"])
def test_new_instructions_go_ahead_of_the_request_for_the_result_of_a_tool_that_spoke(words):
    with Call("openai", steers=True) as call:
        call.send()
        do.start_work(call)
        do.make_calls(call)
        call.steer.in_tool(words, "goes on")
        call.steer.in_tool("update", "returns")
    sent = [frame for frame in call.world.written if b'"response.create"' in frame or b"Be brief" in frame]
    assert b"session.update" in sent[-2] and b"response.create" in sent[-1]


def test_a_suspend_lets_a_call_run_that_a_running_tools_filler_made():
    with Call("gemini:gemini-4-live", steers=True) as call:
        call.send()
        call.provider.begin()
        call.provider.call()
        call.provider.overload()
        call.suspend()
        filler = call.steer.in_tool("steer.instruct", "waits")
        call.provider.begin()
        call.provider.call()
    assert waited_for(call, filler) == ("answered", None)


def test_a_tool_can_wait_for_the_playback_of_words_that_were_asked_for_behind_a_question():
    with Call("gpt-live", steers=True) as call:
        call.send()
        call.send()
        call.steer.say()
        given = call.steer.play()
        do.respond_with_calls(call)
        call.steer.in_tool("wait_for_playback", "returns")
    assert waited_for(call, given) == ("answered", None)


def test_uninterruptible_words_that_may_have_shared_a_reply_wait_for_its_playback():
    with Call("gemini:gemini-4-live", steers=True) as call:
        call.send_audio()
        words = call.steer.say(interruptible=False)
        call.provider.user_starts()
        call.provider.user_stops()
        call.provider.begin()
        call.provider.say(ms=5000)
    assert (words.reply.status, words.reply.inferred, round(words.wait.ended_at)) == ("answered", True, 5)


def test_the_rest_of_a_reply_is_shown_behind_given_audio_that_is_still_being_handed_over():
    with Call("openai", steers=True) as call:
        call.send()
        call.provider.begin()
        call.provider.say(ms=10_000)
        call.provider.call()
        call.steer.in_tool("steer.play", "returns")
        call.provider.say()
    assert [*dict.fromkeys(chunk.response_id[:4] for chunk in call.app.chunks[1:])] == ["give", "resp"]


def test_speech_that_begins_while_a_hang_up_waits_for_the_last_bill_is_not_played():
    with Call("gpt-live", steers=True) as call:
        call.hold_sends()
        call.steer.hang_up()
        call.provider.speak_unprompted()
        call.advance(0.1)
    assert [entry.heard_text for entry in call.session.history if entry.kind == "cut"] == [""]
    assert not call.app.chunks


def test_uninterruptible_words_are_said_though_the_tool_ends_while_one_of_its_tasks_waits_for_them():
    with Call("gpt-live", steers=True) as call:
        call.send()
        call.advance(0.1)
        call.provider.backend_begin()
        call.provider.call()
        call.provider.speak_unprompted()
        call.provider.user_starts()
        said = call.steer.in_tool("steer.say", "waits", interruptible=False)
        call.advance(1.1)
        call.played()
        call.tool_returns()
    assert said.reply.text


def test_a_later_round_ends_the_wait_if_the_first_words_were_cut_while_held_behind_given_audio():
    with Call("openai", steers=True) as call:
        question = call.send()
        do.play(call, "begin call")
        call.steer.play(streamed=True)
        do.play(call, "say finish")
        call.tool_returns()
        do.play(call, "begin call finish")
        call.send_audio()
        call.provider.user_starts()
        call.advance(2)
    waits = {wait.id: wait.seconds for wait in latency(call.app.records).replies}
    assert waits[question.id] == pytest.approx(2)


@pytest.mark.parametrize("behind", ["a tool that still runs", "a refused commit"])
def test_the_latest_text_is_cut_whatever_else_is_owed_or_has_been_settled(behind):
    with Call("openai", output="text") as call:
        if behind == "a tool that still runs":
            call.send()
            do.play(call, "begin say call finish")
        call.send()
        call.provider.begin()
        call.provider.say("Your balance is")
        call.provider.finish()
        if behind == "a refused commit":
            call.commit_audio()
        call.interrupt(played_chars=4)
    assert [entry.heard_text for entry in call.session.history if entry.kind == "cut"] == ["Your"]


def test_the_silence_after_the_apps_own_audio_is_reported_though_the_late_reply_is_cut_at_once():
    with Call("openai", guardrail={}, steers=True) as call:
        call.request_reply()
        call.steer.play(interruptible=False)
        call.advance(12)
        do.play(call, "begin say finish")
        call.interrupt()
    assert [(each.start, each.seconds) for each in silences(call.app.records)] == [(0.4, 11.6)]


def test_a_request_waits_for_a_caller_whose_latest_audio_is_still_in_a_batch():
    with Call("openai", mic_batch_ms=300) as call:
        call.send_audio(300)
        call.provider.user_starts()
        call.advance(2)
        call.send_audio(100)
        call.send()
        assert not [record for record in call.app.records if record.event.type == "reply.requested"]


def test_a_commit_that_voice_detection_lets_pass_does_not_take_a_message_past_a_direction():
    with Call("openai", steers=True) as call:
        call.send()
        words, later = call.steer.say(), call.send()
        call.commit_audio()
    order = [response.id for response in call.truth.responses]
    assert order.index(words.reply.response_ids[0]) < order.index(later.reply.response_ids[0])


def test_a_request_waits_for_a_caller_whose_latest_audio_waits_for_the_socket():
    with Call("openai") as call:
        call.send_audio()
        call.provider.user_starts()
        call.advance(0.7)
        call.congest()
        call.send()
        call.send_audio()
        call.advance(0.7)
        assert not [record for record in call.app.records if record.event.type == "reply.requested"]


def test_a_summary_does_not_cover_committed_speech_that_is_still_to_be_answered():
    with Call("openai", turn_detection=None, steers=True) as call:
        call.send_audio()
        call.commit_audio()
        while call.server.can("transcribe"):
            call.provider.transcribe()
        assert [entry.kind for entry in call.session.history] == ["user"]
        call.steer.compact(0, given=True)
    assert [entry.covers for entry in call.session.history if entry.kind == "summary"] == [0]


def test_words_whose_audio_was_waiting_behind_given_audio_do_not_count_as_heard():
    with Call("openai", steers=True) as call:
        call.send()
        do.play(call, "begin call say")
        call.steer.play(streamed=True)
        do.play(call, "say say")
        call.played()
        call.interrupt()
    cut = next(entry for entry in call.session.history if entry.kind == "cut")
    assert len(cut.heard_text.split()) <= 1


def test_a_handoff_gives_up_a_dial_to_the_model_that_it_leaves():
    with Call(["openai", "xai"], steers=True, record="frames") as call:
        call.hold_frames()
        call.drop()
        question = call.send()
        call.steer.hand_off()
    assert question.reply.status == "answered"
    assert {call.world.providers[response.connection] for response in call.truth.responses} == {"xai"}
    assert sum(record.event.type == "connection.opened" for record in call.app.records) == 2


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("plays_first", [False, True])
def test_given_audio_does_not_cost_the_model_its_turn_after_a_broken_call(plays_first, streamed):
    with Call("openai", steers=True) as call:
        call.send()
        call.provider.begin()
        steps = [call.provider.call_with_broken_arguments, lambda: call.steer.play(streamed=streamed)]
        for step in reversed(steps) if plays_first else steps:
            step()
    assert len(call.truth.responses) == 2


def test_a_direction_is_not_heard_in_full_if_its_second_response_is_cut_behind_given_audio():
    with Call("openai", steers=True) as call:
        direction = call.steer.instruct()
        do.play(call, "begin call say finish")
        call.tool_returns()
        call.advance(1)
        call.steer.play(streamed=True, then="hangs")
        do.play(call, "begin say finish")
        do.start_talking(call)
    assert [cut.heard_ms for cut in call.judge.logged(ev.PlaybackCut)][:2] == [0, 0]
    assert direction.reply.status == "answered"


def test_given_audio_does_not_wait_for_a_backend_that_is_still_at_work():
    with Call("gpt-live", steers=True) as call:
        call.send()
        do.start_work(call)
        call.steer.play()
        assert any(chunk.response_id.startswith("given_") for chunk in call.app.chunks)


def test_a_note_waits_for_an_interrupted_gemini_reply_that_is_still_being_generated():
    with Call("gemini", steers=True) as call:
        call.send()
        do.play(call, "begin say")
        call.interrupt()
        sent = len(call.world.written)
        call.steer.send_context()
        assert len(call.world.written) == sent


def test_a_reply_that_waited_behind_a_failed_stream_is_cut_ahead_of_the_next_given_audio():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", turn_detection=None, steers=True) as call:
        call.send()
        call.provider.begin()
        call.steer.play(streamed=True, then="raises")
        do.play(call, "say expire")
        call.drop(1001, after_frames=True)
        call.steer.play(streamed=True)
        call.send_audio()
    assert [cut.heard_ms for cut in logged(call, ev.PlaybackCut)][:2] == [50, 0]


def test_words_that_must_be_heard_are_said_though_xai_reports_their_cut_as_an_empty_reply():
    with Call("xai", steers=True) as call:
        call.send_audio()
        notice = call.steer.say(interruptible=False)
        call.provider.user_starts()
    assert (notice.reply.status, notice.reply.text) == ("answered", call.truth.responses[-1].words[0][1])


def test_a_pushed_turn_that_cut_a_direction_before_its_first_word_is_committed_at_once():
    with Call("gemini:gemini-3.1-flash-live-preview", turn_detection=None, steers=True) as call:
        call.steer.say()
        call.send_audio()
        commit = call.commit_audio()
        assert logged(call, ev.InputSent)[-1].id == commit.id


def test_a_handoff_does_not_wait_out_a_note_that_gemini_never_acknowledges():
    with Call("gemini", steers=True) as call:
        call.send("Note", respond=False)
        call.steer.change_voice()
        call.advance(1.1)
        assert [[item.text for item in facts] for facts in call.truth.conversations] == [["Note"], ["Note"]]


def test_a_reply_that_shares_a_response_with_guarded_words_is_not_interrupted_by_a_cut_behind_its_end():
    with Call("gemini:gemini-3.1-flash-live-preview", guardrail={"on": ["response"]}, steers=True) as call:
        call.steer.say(interruptible=False)
        asked = call.send()
        do.play(call, "begin call")
        call.fail_next_send()
        call.drop()
        call.check_passes()
        call.tool_returns()
        call.advance(0.7)
        do.play(call, "begin say finish complete_turn")
        call.interrupt()
    assert asked.reply.status == "answered"


def test_work_that_is_queued_behind_a_tool_round_does_not_hold_up_a_handoff():
    with Call("gpt-live") as call:
        asked = call.send()
        call.update()
        call.send_audio()
        do.play(call, "user_starts backend_begin user_stops delegate call announce_queued")
    assert asked.reply.status == "answered" and call.world.loop.time() < 10


def test_results_wait_for_the_next_agent_though_a_turn_has_lost_its_microphone():
    with Call(["azure", "openai"], guardrail={"timeout": 600}, steers=True) as call:
        call.steer.instruct()
        call.provider.begin()
        call.send_audio()
        do.play(call, "call_several user_starts")
        call.advance(4)
        call.check_passes(0)
        call.tool_returns(1)
        call.tool_returns(1)
        call.steer.in_tool("steer.hand_off", "returns")
        for oldest in (1, 1, 0):
            call.check_passes(oldest)
        assert len(logged(call, ev.ReplyRequested)) == 1


def test_a_tool_that_waits_for_its_filler_is_not_stuck_behind_a_handoff_and_queued_work():
    with Call("gpt-live", steers=True) as call:
        question = call.send()
        do.play(call, "backend_begin call")
        call.update()
        call.steer.in_tool("steer.say", "waits")
        do.play(call, "user_starts user_stops delegate announce_queued")
    assert question.reply.status == "answered"


def test_held_speech_that_the_caller_talks_down_is_dropped():
    with Call("gpt-live", guardrail={"timeout": 600, "hold_audio": True}) as call:
        do.play(call, "user_starts user_stops begin say user_starts")
    first = logged(call, ev.ResponseStarted)[0].response_id
    assert call.app.chunks and first not in {chunk.response_id for chunk in call.app.chunks}


def test_held_words_are_left_alone_by_a_barge_in_that_is_ignored():
    with Call("xai:grok-voice-latest", guardrail={"timeout": 10, "hold_audio": True}, steers=True) as call:
        call.steer.play(interruptible=False)
        call.send_audio()
        call.provider.user_starts()
        call.provider.mishear()
        call.suspend()
        call.steer.play_again()
        call.send_audio()
        call.provider.begin()
        call.provider.say()
        call.provider.user_starts()
    assert call.judge.ignored_barge_ins


def test_filler_that_was_cut_and_then_came_too_late_is_silent():
    with Call(["openai:gpt-realtime-2.1", "gemini:gemini-4-live"], tool={"idempotent": True}, steers=True) as call:
        call.request_reply()
        call.provider.begin()
        call.provider.call_without_ids()
        call.crash()
        call.steer.in_tool("steer.say", "waits", interruptible=False)
        call.send_audio()
        call.provider.user_starts()
        call.advance(2.5)
        call.provider.user_stops()
        call.provider.transcribe()
        call.fail_over()
        call.provider.begin()
        call.provider.call_several()
    reply = call.app.inputs[1].reply
    assert (reply.status, reply.error.code) == ("silent", "filler_too_late")


def test_a_handoff_waits_for_the_end_of_a_response_on_a_server_that_wants_results_first():
    with Call("compatible:local", steers=True) as call:
        call.send()
        call.provider.begin()
        call.send()
        call.provider.call()
        call.steer.change_detection()
        call.tool_returns(0)
        call.provider.finish()
        call.provider.begin()
        call.provider.call_several()
        call.steer.in_tool("steer.change_voice", "goes on")
    assert all(end.status == "completed" for end in logged(call, ev.ResponseEnded))
