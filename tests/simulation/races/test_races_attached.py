"""Drops of attached calls, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.projections.explain import explain
from turnlog.projections.silences import silences
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def test_a_request_that_waits_for_calls_which_were_missed_in_an_outage_is_refused():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.send()
        call.provider.backend_begin()
        call.hold_frames()
        call.provider.call()
        asked = call.send()
        call.outage(9, hanging=True)
    assert asked.reply.status == "refused"


def test_a_standby_is_closed_as_soon_as_the_session_leaves():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.provider.user_starts()
        call.freeze()
        call.provider.transcribe()
        call.advance(2.5)
        assert call.world.standby
        call.suspend()
    assert len(call.world.providers) == 2  # the first, and that of the next process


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


def test_a_result_is_sent_again_if_an_outage_outlasts_the_replay_of_its_receipt():
    with Call("gpt-live:gpt-live-1", call_id="rtc_1") as call:
        call.provider.press_key()
        call.advance(4)
        do.play(call, "backend_begin call_several")
        call.hold_frames()
        call.tool_returns(1)
        call.outage(9)
    assert call.judge.exemptions["crossed_on_the_wire"] == 1


def test_work_that_is_only_guessed_to_be_for_a_message_is_no_receipt_for_it():
    with Call("gpt-live:gpt-live-1", call_id="rtc_1") as call:
        call.provider.user_starts()
        call.advance(12)
        call.hold_sends()
        call.provider.user_stops()
        call.send()
        do.play(call, "delegate finish")
        assert not logged(call, ev.InputJoined)
        call.provider.user_starts()


def test_a_continuation_that_waits_behind_slow_work_is_not_asked_for_twice():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.send()
        do.play(call, "backend_begin call")
        call.tool_returns()
        call.advance(35)
        call.provider.call()
    assert not logged(call, ev.ProviderComplained)


def test_work_that_failed_is_not_given_a_call_that_is_read_along_with_its_error():
    with Call("gpt-live", variants={"gpt-live": {"other_fields": True}}, call_id="rtc_1") as call:
        call.request_reply()
        call.provider.backend_begin()
        call.hold_frames()
        call.provider.backend_fail_without_terminal()
        second = call.request_reply()
        do.play(call, "user_starts user_stops")
        call.freeze()
        do.play(call, "delegate call")
    assert (len(call.app.runs), second.reply.status) == (1, "answered")


@pytest.mark.parametrize("fault", ["drop", "suspend", "crash"])
def test_a_delegation_that_had_not_reached_the_app_yet_does_after_a(fault):
    with Call("gpt-live", call_id="any", delegate=True) as call:
        do.play(call, "user_starts user_stops delegate")
        getattr(call, fault)()
        call.advance(1)
        assert len(call.open_runs) == 1


def test_an_interruption_that_crosses_the_calls_expiry():
    with Call("azure", call_id="rtc_1") as call:
        request = call.request_reply()
        call.provider.begin()
        call.provider.say()
        call.hold_frames()
        call.provider.expire()
        call.interrupt()
    assert request.reply.status != "answered"


def test_a_call_does_not_run_once_work_that_seemed_over_has_failed():
    with Call("gpt-live", call_id="rtc_1", tool={"approval": True}) as call:
        question = call.send()
        call.provider.backend_begin()
        call.provider.call()
        call.drop()
        call.advance(12)
        call.provider.backend_fail_after_error()
        next_one = call.send()
    assert not call.app.runs
    assert (question.reply.status, next_one.reply.status) == ("failed", "answered")


def test_words_that_are_sent_again_are_kept_though_a_limit_ends_the_handshake():
    with Call("gpt-live", call_id="rtc_1", limits=turnlog.Limits(responses=2), delegate=True) as call:
        call.send()
        call.provider.begin()
        call.freeze()
        call.provider.say()
        for words in ("One more", "Two more"):
            call.provider.user_starts(words)
            call.provider.user_stops()
            call.provider.delegate()
        call.fail_next_send()
        call.provider.transcribe()
        call.advance(2.5)
    assert isinstance(call.app.error, turnlog.LimitError)
    assert " ".join(entry.text for entry in call.session.history if entry.kind == "user").count("more") == 2


def test_a_wait_for_playback_ends_when_the_provider_says_that_it_is_over():
    with Call("openai", call_id="rtc_1") as call:
        call.send()
        do.answer(call)
        call.wait_for_playback()
        call.advance(2)
        call.provider.playback_ends()
        assert call.app.playback_waits == [(0, 2)]


@pytest.mark.parametrize("reconnect", [True, turnlog.Reconnect(freeze=20)])
def test_a_message_that_a_frozen_link_took_is_sent_again_though_the_freeze_is_found_late(reconnect):
    with Call("gpt-live", call_id="rtc_1", reconnect=reconnect, variants={"gpt-live": {"idle_frames": False}}) as call:
        call.fail_next_dial(5)
        call.freeze()
        question = call.send()
        call.advance(5)
    assert [item.text for item in call.truth.items if item.kind == "text"] == [question.text]


def test_work_that_is_taken_for_over_after_a_reconnect_gives_an_inferred_reply():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.provider.press_key()
        question = call.send()
        do.play(call, "backend_begin call_with_broken_arguments")
        call.advance(35)
    assert question.reply.inferred


def test_held_work_that_times_out_in_an_outage_is_not_given_up_again_at_each_step():
    with Call("gpt-live", call_id="rtc_1", guardrail={"on": ["response"]}, reply_timeout=11) as call:
        call.send()
        do.start_work(call)
        call.outage(30)
        call.advance(11.1)
        for _ in range(5):
            call.send(respond=False)
        assert len(logged(call, ev.ReplyGivenUp)) == 2  # the question, and the work that its wait is held for


def test_a_reply_is_explained_as_generating_once_its_playback_has_begun():
    with Call("xai", call_id="rtc_1") as call:
        do.play(call, "user_starts user_stops begin")
        call.hold_frames()
        call.provider.say()
        while not logged(call, ev.AudioBegan):
            call.deliver_frame()
        call.advance(0.1)
    assert [stage.kind for stage in explain(call.app.records)[0].stages] == ["generation"]


@pytest.mark.parametrize("model", ["gpt-live:gpt-live-1", "azure-gpt-live:gpt-live-1"])
@pytest.mark.parametrize("after", ["message", "result", "result with no receipt"])
def test_a_reply_that_began_behind_a_frozen_link_is_not_asked_for_again(model, after):
    with Call(model, variants={"gpt-live": {"azure": model.startswith("azure")}}, call_id="rtc_1") as call:
        asked = call.send()
        if after != "message":
            do.play(call, "backend_begin call backend_finish")
            if after != "result":
                call.hold_frames()
            call.tool_returns()
        call.freeze()
        do.play(call, "backend_begin backend_finish begin say")
    [spoken] = [response for response in call.truth.responses if response.words]
    assert asked.reply.text == "".join(text for _, text in spoken.words)
    assert call.app.replies == [asked.reply]


def test_a_request_that_a_frozen_link_took_is_made_again_though_other_work_began_meanwhile():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.freeze()
        asked = call.send()
        do.play(call, "user_starts user_stops delegate backend_finish")
    for_speech, for_message = (response.id for response in call.truth.responses if response.id)
    assert for_message in asked.reply.response_ids and for_speech not in asked.reply.response_ids


def test_a_request_that_was_made_again_is_answered_by_the_work_that_began_first():
    with Call("gpt-live", call_id="rtc_1") as call:
        asked = call.send()
        call.drop()
        do.play(call, "backend_begin")
    assert asked.reply.response_ids[0] == call.truth.responses[0].id


def test_results_that_are_ready_along_with_a_direction_are_answered_once():
    with Call("gpt-live", call_id="rtc_1", steers=True) as call:
        call.request_reply()
        call.steer.say()
        do.play(call, "backend_begin call_several")
        call.crash()
    assert len([response for response in call.truth.responses if response.id]) == 2


def test_a_request_that_continues_nothing_does_not_stand_in_for_a_later_continuation():
    with Call("gpt-live", call_id="rtc_1") as call:
        do.play(call, "user_starts user_stops delegate user_starts user_stops delegate")
        asked = call.send()
        do.play(call, "call backend_finish call_in_further_response backend_fail_without_terminal")
        call.drop(1001, after_frames=True)
        call.tool_returns()
        do.play(call, "backend_begin call_several")
    assert asked.reply.status == "answered"


def test_a_request_that_was_queued_behind_a_tool_round_is_not_made_again_after_a_drop():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.fail_next_dial()
        call.send()
        call.drop()
        second = call.send()
        call.advance(0.7)
        do.play(call, "backend_begin call backend_finish")
        call.tool_returns()
        call.provider.backend_begin()
        call.drop()
    *_, last = work = [response for response in call.truth.responses if response.id]
    assert len(work) == 3 and last.id in second.reply.response_ids


def test_each_later_question_is_refused_while_the_backend_awaits_a_call_that_an_outage_hid():
    with Call("gpt-live", call_id="rtc_1") as call:
        do.play(call, "user_starts user_stops delegate")
        call.hold_frames()
        call.provider.call()
        call.outage(9, hanging=True)
        call.ask_again()
    assert logged(call, ev.ReplyGivenUp)[-1].error.code == "function_call_outputs_required"
    assert call.judge.exemptions["no_warning"]


def test_work_for_a_request_that_was_made_twice_is_not_taken_for_a_later_ones():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.send()
        call.drop(1001, after_frames=True)
        call.provider.backend_begin()
        call.provider.backend_fail()
        call.drop(1001, after_frames=True)
        call.advance(2.5)
        call.freeze()
        later = call.send()
        do.play(call, "backend_begin backend_fail")
    assert later.reply.status == "answered"


def test_a_result_whose_round_failed_before_a_drop_is_asked_for_as_new_work():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        asked = call.send()
        do.play(call, "backend_begin call finish call_in_further_response backend_fail user_starts")
        call.drop(1001, after_frames=True)
    assert asked.reply.status == "answered"


def test_the_late_end_of_work_that_was_taken_for_over_is_billed_and_ends_no_other():
    variants = {"gpt-live": {"azure": True, "idle_frames": False}}
    with Call("azure-gpt-live:gpt-live-1", variants=variants, call_id="rtc_1") as call:
        call.send()
        do.play(call, "user_starts user_stops backend_begin delegate")
        call.drop(1001, after_frames=True)
        call.advance(7.5)
        call.provider.announce_queued()
    assert call.session.usage.responses == 2


def test_a_question_that_was_taken_for_the_voices_own_work_is_not_asked_again():
    variants = {"gpt-live": {"azure": True, "idle_frames": False}}
    with Call("azure-gpt-live:gpt-live-1", variants=variants, call_id="rtc_1") as call:
        call.provider.speak_unprompted()
        call.send_pages()
        do.play(call, "user_starts user_stops delegate give_way backend_begin finish")
        call.send()
        call.provider.backend_begin()
        call.drop()
        do.play(call, "backend_finish backend_begin call")
    assert sum('"response.create"' in str(frame) for frame in call.world.written) == 3


def test_an_empty_end_that_speech_follows_is_inferred_to_cut_the_reply_to_earlier_speech():
    options = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}
    with Call("xai", call_id="rtc_1", options=options, steers=True) as call:
        call.steer.send_keys()
        call.provider.user_starts()
        call.fail_next_send()
        wait = call.wait()
        call.provider.mishear()
        call.steer.send_keys()
        do.play(call, "begin call_hosted user_starts")
    assert (wait.reply.status, wait.reply.inferred) == ("interrupted", True)


def test_a_call_after_a_crash_is_the_tool_rounds_and_not_that_of_work_queued_behind_it():
    variants = {"gpt-live": {"azure": True, "other_fields": True, "idle_frames": False}}
    with Call("azure-gpt-live:gpt-live-1", variants=variants, call_id="rtc_1") as call:
        call.request_reply()
        do.play(call, "user_starts backend_begin user_stops call backend_finish delegate announce_queued")
        call.tool_returns(0)
        call.provider.backend_begin()
        call.crash()
        wait = call.wait()
        call.provider.call_with_broken_arguments()
    assert wait.reply.status == "answered"


def test_a_request_to_continue_work_that_then_fails_holds_up_no_question():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1") as call:
        call.send()
        do.play(call, "backend_begin call")
        call.tool_returns(0)
        call.advance(35)
        call.provider.backend_fail()
        later = call.send()
    assert later.reply.status == "answered"


def test_a_reply_that_a_late_clear_of_ours_cut_was_not_cut_by_the_caller():
    with Call("azure", call_id="rtc_1") as call:
        do.play(call, "user_starts user_stops")
        call.advance(4)
        call.hold_sends()
        call.advance(0.7)
        call.provider.user_starts()
        call.deliver_send()
        do.play(call, "begin say finish")
        call.release()
        call.advance(4)
        do.play(call, "user_stops user_starts")
    assert len(logged(call, ev.PlaybackCut)) == 3


def test_a_message_that_joins_a_waiting_continuation_gets_none_of_the_words_before_it():
    variants = {"gpt-live": {"azure": True, "sentences": True, "audio_leads": True, "idle_frames": False}}
    with Call("azure-gpt-live:gpt-live-1", variants=variants, call_id="rtc_1", steers=True) as call:
        call.send()
        call.provider.speak_unprompted()
        call.provider.backend_begin()
        call.provider.call()
        call.steer.in_tool("steer.say", "waits")
        call.advance(35)
        call.provider.say()
        call.send()
        call.provider.call_several()
    assert call.app.inputs[-1].reply.text.count("So") == 1


def test_speech_right_behind_a_repeated_transcript_shares_its_turn():
    with Call("gpt-live", call_id="rtc_1") as call:
        do.play(call, "user_starts transcribe")
        call.crash()
        call.provider.user_stops()
        call.crash()
        call.crash()
        do.play(call, "repeat_transcript delegate user_starts")
        wait = call.wait()
        call.provider.backend_fail_without_terminal()
    assert wait.reply.status == "failed" and call.judge.exemptions["short_pause"]


def test_a_call_after_a_crash_belongs_to_the_work_that_was_running_and_not_to_the_queued():
    with Call("gpt-live", variants={"gpt-live": {"other_fields": True}}, call_id="rtc_1") as call:
        do.play(call, "speak_unprompted user_starts")
        question = call.send()
        do.play(call, "user_stops backend_begin call backend_finish delegate announce_queued call_in_further_response")
        call.crash()
        call.provider.call()
    _, *later = (made.response_id for made in logged(call, ev.CallAssembled))
    assert len(later) == 2 and len(set(later)) == 1
    assert question.reply.status == "answered"


def test_words_that_the_caller_hears_after_an_interruption_are_no_silence():
    variants = {"gpt-live": {"sentences": True, "audio_leads": True, "idle_frames": False}}
    with Call("gpt-live", variants=variants, call_id="rtc_1") as call:
        call.send()
        call.provider.backend_begin()
        call.send()
        do.play(call, "begin say")
        call.interrupt()
        do.play(call, "backend_finish say")
        call.advance(0.7)
    assert [silence.start for silence in silences(call.app.records)] == [0.7]


def test_work_that_was_queued_at_a_drop_does_not_hold_up_the_tool_round_ahead_of_it():
    with Call("gpt-live", call_id="rtc_1") as call:
        call.send()
        do.play(call, "user_starts backend_begin user_stops delegate start_call announce_queued")
        call.drop()
        call.heal()
    continued = [record.at for record in call.app.records if isinstance(record.event, ev.ReplyRequested)][1]
    assert continued < 1


def test_a_message_falls_with_speech_whose_turn_a_crash_ended_early():
    with Call("azure", call_id="rtc_1", guardrail={"timeout": 10}) as call:
        do.play(call, "user_starts transcribe_early")
        question = call.send()
        call.check_passes(0)
        call.crash()
        call.advance(12)
    assert question.reply.status == "blocked"
