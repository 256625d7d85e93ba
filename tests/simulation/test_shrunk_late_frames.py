"""Races in which a frame or a verdict comes late, as exploration shrank them. `Call` checks every invariant."""

import pytest

from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def logged(call, kind):
    return [record for record in call.app.records if isinstance(record.event, kind)]


def test_words_that_are_blocked_while_they_wait_to_be_retold_are_not_sent():
    with Call("gemini:gemini-4-live", guardrail={"timeout": 600, "hold_audio": True}, steers=True) as call:
        call.send_audio()
        call.steer.say()
        do.play(call, "user_starts transcribe")
        call.steer.play(streamed=True)
        call.advance(12)
        call.check_flags(0)
    assert [record.event.reason for record in logged(call, ev.InputDiscarded)] == ["a guardrail blocked its turn"]


def test_giving_up_on_an_earlier_responses_end_does_not_put_off_a_stall():
    with Call("xai", variants={"xai": {"slow_cancel": True, "barge_in_completes": False}}) as call:
        call.send_audio()
        call.send()
        do.play(call, "delay_next_done user_starts user_stops begin")
        call.send()
        call.advance(12)
    assert [round(record.at) for record in logged(call, ev.ConnectionDropped)] == [7]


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


def test_the_transcript_of_a_barge_in_may_be_taken_for_that_of_a_second_answers_prompt():
    variants = {"gemini": {"answer_per_result": True, "every_turn_completes": False, "barge_in_spares_calls": True}}
    with Call("gemini:gemini-2.5-flash-native-audio-latest", variants=variants, tool={"background": True}) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(2)
        call.tool_returns(0)
        call.provider.begin()
        call.send_audio()
        do.play(call, "say call_during_filler begin say user_starts")
    assert call.judge.exemptions["unmarked_transcript"]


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


def test_gpt_lives_voice_gets_no_copy_of_retold_words_that_have_been_blocked():
    with Call("gpt-live", guardrail={"timeout": 600}) as call:
        call.send_audio()
        call.provider.user_starts()
        call.request_reply()
        call.outage(9)
        call.advance(12.3)
        call.check_flags(0)
    assert logged(call, ev.SpeechResent) and not any(b"The user typed" in frame for frame in call.world.written)


def test_a_result_is_sent_again_if_an_attached_call_lost_the_request_for_its_receipt():
    with Call("gpt-live", variants={"gpt-live": {"tolerates_repeated_output": False}}, call_id="rtc_1") as call:
        call.send()
        do.play(call, "backend_begin call")
        call.hold_sends()
        call.tool_returns(0)
        call.deliver_send()
        call.drop()
    assert [entry.delivered for entry in call.session.history if entry.kind == "tool_result"] == [True]
    assert call.judge.exemptions["no_warning"]


def test_a_call_that_comes_as_its_response_is_given_up_does_not_run():
    with Call("azure") as call:
        call.send()
        call.provider.begin()
        call.send()
        call.provider.say()
        call.advance(7.2)
        call.provider.call()
    assert logged(call, ev.ConnectionDropped) and not call.app.runs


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
    assert [r.event.heard_ms for r in logged(call, ev.PlaybackCut) if r.event.response_id.startswith("given")] == [0]


def test_a_provider_is_found_within_three_seconds_of_its_return_though_its_fallbacks_dials_hang_too():
    with Call(["openai:gpt-realtime-2.1", "gpt-live:gpt-live-1"]) as call:
        call.outage(9, hanging=True)
        call.advance(2.5)
        call.outage(9, hanging=True)
    assert 9 <= logged(call, ev.ConnectionOpened)[-1].at <= 12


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


def test_an_error_about_the_sessions_end_does_not_refuse_the_question():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True, "finishes_on_close": False}}) as call:
        question = call.send()
        call.hold_frames()
        call.provider.expire()
        call.deliver_frame()
        call.freeze()
    assert question.reply.status == "answered"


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
    assert [round(record.at) for record in logged(call, ev.ConnectionDropped)] == [7]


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


def test_a_transcript_that_may_be_an_earlier_turns_confirms_no_send():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send()
        call.send()
        call.send_audio()
        call.commit_audio()
        call.drop()
        call.hold_frames()
        call.commit_audio()
        call.provider.transcribe()
        call.send_audio()
        call.provider.begin()
        call.provider.call_several()
        call.provider.transcribe()
        call.send()
        call.send()
        call.provider.refuse_at_random()
        call.commit_audio()
    assert [entry.status for entry in call.session.history if getattr(entry, "text", "") == "t16x"] == ["unconfirmed"]


def test_a_call_keeps_its_connection_if_the_provider_refuses_the_one_that_a_summary_needs():
    with Call(["xai:grok-voice-latest", "openai:gpt-realtime-2.1"], steers=True) as call:
        call.hold_sends()
        call.steer.compact(0, given=True)
        call.fail_over()
        call.steer.compact(0, given=True)
    assert len(logged(call, ev.ConnectionDropped)) == 1 and call.world.providers == ["xai", "xai"]
