"""Responses that stall, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def times_of(call, kind):
    return [round(record.at) for record in call.app.records if isinstance(record.event, kind)]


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


def test_giving_up_on_an_earlier_responses_end_does_not_put_off_a_stall():
    with Call("xai", variants={"xai": {"slow_cancel": True, "barge_in_completes": False}}) as call:
        call.send_audio()
        call.send()
        do.play(call, "delay_next_done user_starts user_stops begin")
        call.send()
        call.advance(12)
    assert times_of(call, ev.ConnectionDropped) == [7]


def test_a_stalled_response_that_the_caller_had_cut_is_interrupted():
    with Call(
        "xai:grok-voice-latest",
        variants={
            "xai": {
                "barge_in_completes": False,
                "transcribes_cleared": False,
                "cancels_by_id": False,
                "truncates": True,
                "closes_on_expiry": False,
                "early_cancel_misses": False,
                "answers_overlap": True,
                "closes_in_reverse": True,
                "slow_cancel": True,
            }
        },
        call_id="rtc_1",
    ) as call:
        call.advance(0.1)
        call.send()
        call.provider.begin()
        call.provider.say()
        call.provider.user_starts()
        call.provider.delay_next_done()
        call.provider.user_stops()
        call.advance(12)
    assert call.app.inputs[0].reply.status == "interrupted"


def test_giving_up_on_a_turn_does_not_put_off_a_stall():
    with Call(
        "azure:gpt-realtime",
        variants={
            "azure": {
                "refusal_names_request": True,
                "early_cancel_misses": True,
                "answers_overlap": False,
                "audio_leads": False,
                "closes_in_reverse": True,
                "limits_lead": False,
                "cancel_precedes_start": False,
                "slow_cancel": True,
            }
        },
    ) as call:
        call.send()
        call.send_audio()
        call.provider.user_starts()
        call.provider.user_pauses()
        call.send()
        call.advance(12)
    assert times_of(call, ev.ConnectionDropped) == [7]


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


@pytest.mark.parametrize("provider", ["openai", "xai"])
@pytest.mark.parametrize("asks_more", [False, True])
def test_a_question_behind_a_stall_does_not_wait_for_a_slow_tool(provider, asks_more):
    with Call(provider, tool={"background": True}) as call:
        first = call.send()
        do.play(call, "begin call finish")
        call.send()
        do.play(call, "begin say")
        if asks_more:
            call.send()
        call.advance(8)
        assert (len(call.world.providers), len(call.open_runs)) == (1 + asks_more, 1)
    assert (first.reply.status, len(call.app.runs)) == ("answered", 1)


def test_the_refusal_of_a_note_does_not_put_off_a_stall():
    with Call("xai") as call:
        call.send()
        call.provider.begin()
        call.send()
        call.provider.refuse_next_item()
        call.send(respond=False)
        call.advance(12)
    assert times_of(call, ev.ConnectionDropped) == [7]


def test_a_turn_that_timed_out_and_then_makes_a_call_does_not_swallow_the_next_answers():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", reply_timeout=11) as call:
        call.send()
        do.play(call, "begin think")
        call.advance(12)
        call.provider.call()
        asked = call.send()
    assert asked.reply.status == "answered"


def test_a_reply_that_xai_drops_after_its_turn_timed_out_is_settled_by_the_next():
    with Call("xai", reply_timeout=11) as call:
        call.send_audio()
        call.provider.user_starts()
        call.advance(12)
        do.play(call, "user_stops begin user_goes_on_unannounced")
        waiting = call.wait()
    assert waiting.reply.status == "answered"


def test_a_later_question_is_asked_again_when_the_one_ahead_of_it_times_out():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None, reply_timeout=11) as call:
        first = call.send()
        call.send_audio()
        call.advance(2.5)
        second = call.send()
        call.advance(9)
    assert (first.reply.status, second.reply.status) == ("timed_out", "answered")
    assert [event.causes for event in logged(call, ev.RequestLapsed)] == [(second.id,)]


def test_a_late_answer_to_what_timed_out_keeps_no_place_for_the_speech_that_cuts_it():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", reply_timeout=5) as call:
        call.send_audio()
        call.send("Hello?")
        call.advance(6)
        call.provider.begin()
        call.provider.say("Sorry")
        call.provider.user_starts("Stop")
    assert [entry.text.strip() for entry in call.session.history if hasattr(entry, "text")][:3] == [
        "Hello?",
        "Sorry",
        "Stop",
    ]


def test_a_reply_that_timed_out_is_truncated_once_xai_has_ended_it():
    variant = {"truncates": True, "slow_cancel": True, "barge_in_completes": False}
    with Call("xai", variants={"xai": variant}, reply_timeout=11) as call:
        call.send()
        call.send_audio(40, loud=False)
        do.play(call, "begin user_starts say")
        call.advance(12)
    assert (call.truth.responses[0].truncated_ms, call.truth.refusals) == (200, [])


def test_commits_of_silence_that_xai_does_not_answer_are_given_up_one_after_another():
    with Call("xai", turn_detection=None) as call:
        for _ in range(2):
            call.send_audio(120, loud=False)
            call.commit_audio()
    assert times_of(call, ev.InputRejected) == [5, 10]


def test_the_reply_timeout_starts_afresh_when_a_stalled_connection_is_left():
    with Call("xai", reply_timeout=11) as call:
        for _ in range(6):
            call.fail_next_dial()
        asked = [call.send(), call.send()]
        call.advance(12)
    assert [each.reply.status for each in asked] == ["answered", "answered"]


def test_a_request_that_gpt_live_refuses_behind_one_that_timed_out_is_answered_by_that_work():
    with Call("gpt-live", reply_timeout=11) as call:
        first = call.send()
        do.play(call, "backend_begin call backend_finish")
        call.tool_returns()
        call.advance(12)
        second = call.request_reply()
    assert [refusal.reason.partition(":")[0] for refusal in call.truth.refusals] == ["response_already_requested"]
    assert (first.reply.status, second.reply.status) == ("timed_out", "answered")


def test_unreadable_frames_do_not_put_the_reply_timeout_off():
    with Call("openai", reply_timeout=11) as call:
        question = call.send()
        call.advance(8)
        call.garble()
        call.advance(3.5)
        assert question.reply.status == "timed_out"


def test_a_request_that_is_given_up_as_refused_does_not_put_off_the_end_of_a_stall():
    with Call("xai") as call:
        call.send_audio()
        call.provider.turn_down_next_request()
        call.request_reply()
        do.play(call, "user_starts begin_early user_stops")
        call.send()
        call.advance(8.1)
        assert [record.event.error.code for record in call.app.records if record.event.type == "connection.dropped"]


def test_a_question_is_asked_as_soon_as_a_response_that_timed_out_has_ended():
    with Call("azure", variants={"azure": {"slow_cancel": True}}, reply_timeout=11) as call:
        call.send()
        call.provider.begin()
        call.advance(12)
        call.send()
        do.play(call, "say finish")
        assert call.server.can("begin")


def test_the_model_forgets_what_it_said_after_its_reply_had_timed_out():
    with Call("openai", variants={"openai": {"slow_cancel": True}}, reply_timeout=11) as call:
        call.send()
        do.play(call, "begin say")
        call.advance(12)
        call.provider.say()
    assert call.truth.responses[0].truncated_ms == 200


def test_a_reply_that_timed_out_is_truncated_again_if_the_app_had_played_less():
    with Call("xai", variants={"xai": {"slow_cancel": True}}, reply_timeout=11) as call:
        call.send()
        do.play(call, "begin say")
        call.advance(12)
        do.play(call, "say take_cancel")
        call.interrupt(130)
    assert call.truth.responses[0].truncated_ms == 270


def test_a_reply_that_timed_out_and_never_ends_is_truncated_when_the_next_begins():
    with Call("xai", variants={"xai": {"slow_cancel": True}}, turn_detection=None, reply_timeout=11) as call:
        call.send()
        call.provider.begin()
        call.advance(12)
        call.provider.say()
        call.send_audio()
    assert call.truth.responses[0].truncated_ms == 200


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_transcript_that_a_stalled_gemini_repeats_is_no_part_of_the_next_turn(is_answered):
    with Call("vertex:gemini-live-2.5-flash") as call:
        first = do.start_talking(call)
        call.provider.transcribe_rest()
        call.advance(24)
        call.send_audio()
        call.advance(12)
        call.provider.repeat_transcript()
        if is_answered:
            do.answer(call)
        second = do.talk(call)
    assert [text.strip() for text, _ in do.turns(call)] == [first, second]


def test_a_commit_on_a_frozen_link_is_refused_when_an_older_reply_times_out():
    with Call("openai", turn_detection=None, reconnect=False, reply_timeout=11) as call:
        call.send()
        call.advance(0.1)
        call.freeze()
        call.send_audio()
        commit = call.commit_audio()
    assert (commit.reply.status, commit.reply.error.code) == ("refused", "commit_unanswered")


def test_speech_that_met_with_silence_is_not_awaited_after_a_later_reply_has_begun():
    with Call(["gpt-live", "xai"], variants={"gpt-live": {"idle_frames": False}}, steers=True) as call:
        call.advance(0.1)
        call.steer.compact(0, given=True)
        call.provider.user_starts()
        call.advance(12)
        call.fail_over()
        call.steer.say(interruptible=False)
        call.provider.begin()
        call.advance(0.1)
        wait = call.wait()
    assert wait.reply.status == "answered"


def test_a_turn_that_only_begins_like_one_that_gemini_left_unanswered_is_in_history():
    with Call("vertex:gemini-live-2.5-flash") as call:
        for words, seconds in ("Hello is anyone there", 12), ("Hello", 0):
            call.send_audio()
            call.provider.user_starts(words)
            call.provider.user_stops()
            do.transcribe(call)
            call.advance(seconds)
        do.answer(call)
    assert [text.strip() for text, _ in do.turns(call)] == ["Hello is anyone there", "Hello"]


def test_a_question_that_a_pause_cut_in_two_is_not_recorded_again_when_gpt_live_repeats_it():
    with Call("gpt-live") as call:
        words = do.start_talking(call)
        call.advance(12)
        do.play(call, "transcribe user_stops repeat_transcript")
    assert [text.strip() for text, _ in do.turns(call)] == words.split()


def test_speech_right_behind_a_repeat_is_one_turn_with_it_on_gpt_live():
    with Call("gpt-live") as call:
        do.start_talking(call)
        call.provider.transcribe()
        call.advance(12)
        do.play(call, "user_stops repeat_transcript")
        do.start_talking(call)
    assert len(do.turns(call)) == 2 and call.judge.exemptions["short_pause"]


def test_a_late_transcript_that_gemini_repeats_is_recorded_once():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.advance(12)
        call.provider.transcribe_rest()
        call.advance(36)
        call.provider.repeat_transcript()
    assert turnlog.to_messages(call.session.history)[0]["content"] == call.truth.items[0].text


def test_a_reply_to_pushed_speech_is_a_guess_while_gemini_may_answer_an_overdue_message():
    variants = {"vertex": {"every_turn_completes": False}}
    with Call("vertex:gemini-live-2.5-flash", variants=variants, turn_detection=None) as call:
        call.send()
        call.advance(35)
        call.send_audio()
        call.provider.begin()
        committed = call.commit_audio()
        call.advance(4)
    assert committed.reply.inferred


def test_an_empty_end_that_xai_repeats_does_not_put_the_reply_off():
    with Call("xai") as call:
        asked = call.send()
        do.play(call, "begin finish_empty")
        call.advance(0.2)
        call.provider.repeat_done()
        call.advance(0.1)
        assert asked.reply.status == "silent"


def test_a_link_that_freezes_behind_a_backends_error_does_not_fail_the_reply():
    with Call("gpt-live") as call:
        asked = call.send()
        call.hold_frames()
        do.play(call, "backend_begin backend_fail_after_error")
        for _ in range(4):
            call.deliver_frame()
        call.freeze()
    assert asked.reply.status == "answered"


def test_a_call_whose_backend_fails_just_behind_a_full_session_does_not_run():
    with Call("gpt-live", variants={"gpt-live": {"item_cap": (10, 32768)}}) as call:
        call.send_audio()
        call.hold_frames()
        do.play(call, "user_starts user_stops delegate call")
        call.send_pages()
        call.provider.backend_fail_without_terminal()
    assert logged(call, ev.CallVoided) and not call.app.runs


def test_two_utterances_around_a_stalled_uplink_are_one_response():
    with Call("gpt-live", variants={"gpt-live": {"sentences": True, "idle_frames": False}}) as call:
        call.advance(2.5)
        do.play(call, "user_starts user_stops")
        call.send_audio(7000)
        do.play(call, "begin user_starts say end_sentence")
        call.advance(0.7)
        call.send()
        call.advance(0.7)
        call.hold_sends()
        call.advance(0.7)
    assert call.judge.exemptions["short_pause"]


def test_a_wait_that_is_carried_to_a_fallback_has_that_providers_time():
    with Call(["gemini:gemini-4-live", "azure:gpt-realtime"]) as call:
        call.drop(1001, after_frames=True)
        call.drop(1001, after_frames=True)
        call.send_audio()
        call.send()
        call.advance(0.7)
        call.send()
        call.provider.user_starts()
        call.provider.user_stops()
        call.provider.begin()
        call.provider.wait_for_input()
        call.send()
    assert call.session.model.startswith("azure")


def test_a_limit_that_ends_the_call_may_hide_a_short_break_in_playback():
    variants = {"gpt-live": {"audio_leads": False, "idle_frames": True}}
    with Call("gpt-live", variants=variants, limits=turnlog.Limits(seconds=5)) as call:
        for seconds in (0.7, 0.7, 0.7, 0.7):
            call.advance(seconds)
        call.provider.user_starts()
        for seconds in (0.7, 0.1, 0.1, 0.1, 0.1):
            call.advance(seconds)
        do.play(call, "user_stops begin say")
        call.advance(0.7)
        call.hold_frames()
        call.advance(0.7)
    assert isinstance(call.app.error, turnlog.LimitError)
