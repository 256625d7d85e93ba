"""Races that exploration found. The invariants are checked at every step too."""

import json

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5
from turnlog.simulation.world.call import Call

HOSTED = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}


def test_audio_that_follows_a_slow_cancel_is_truncated_too():
    with Call("openai", variants={"openai": {"slow_cancel": True}}) as call:
        call.send()
        do.play(call, "begin say")
        call.interrupt(130)
        do.play(call, "say take_cancel")
        frames = [json.loads(frame) for frame in call.world.written]
        assert [frame["audio_end_ms"] for frame in frames if "audio_end_ms" in frame] == [130, 130]
        assert call.truth.responses[0].truncated_ms == 270


def test_speech_that_is_blocked_during_a_handshake_is_not_seeded():
    with Call("openai", guardrail={}, reconnect=turnlog.Reconnect(resend=0)) as call:
        call.send_audio()
        call.hold_sends()
        do.play(call, "user_starts user_stops transcribe hang_up")
        call.check_flags()
        call.heal()
        assert call.truth.conversations[-1] == []


def test_a_text_that_an_attached_call_has_already_is_not_refused():
    with Call("xai", call_id="rtc_1") as call:
        call.hold_frames()
        sent = call.send()
        call.suspend()
        call.heal()
        assert sent.reply.status == "answered"


def test_a_second_early_reply_ends_when_the_user_goes_on():
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts begin_early")
        call.interrupt()
        do.play(call, "begin_early user_stops user_goes_on")
        assert [event.status for event in logged(call, ev.ResponseEnded)] == ["interrupted"] * 2


def test_a_stale_transcript_does_not_shorten_a_reopened_turn():
    with Call("xai") as call:
        speech = do.talk(call)
        do.play(call, "begin user_goes_on_unannounced repeat_stale_transcript")
        call.crash()
        assert do.turns(call)[0][0] == speech


def test_audio_does_not_spoil_the_reply_to_a_hosted_call():
    with Call("xai", turn_detection=None, options=HOSTED) as call:
        sent = call.send()
        do.play(call, "begin call_hosted finish run_hosted")
        call.hold_sends()
        call.send_audio()
        do.play(call, "end_hosted begin")
        call.heal()
        assert sent.reply.status == "answered"


def test_a_whole_answer_is_not_given_again_after_a_drop():
    with Call("gemini") as call:
        sent = call.send()
        call.provider.begin()
        words = do.say(call)
        call.provider.finish()
        call.drop()
        call.heal()
        assert (do.outcome(sent), len(call.truth.responses)) == (("answered", words), 1)


def test_a_text_that_leaves_with_a_commit_shares_its_reply():
    with Call("gemini", turn_detection=None) as call:
        call.fail_next_dial()
        call.drop()
        call.send_audio()
        sent, commit = call.send(), call.commit_audio()
        call.heal()
        assert do.outcome(sent) == do.outcome(commit) and sent.reply.status == "answered"


def test_a_call_that_crosses_the_removal_of_its_tool_still_blocks():
    with Call("gemini") as call:
        call.send()
        call.provider.begin()
        call.hold_sends()
        call.update(tools=True)
        call.provider.call()
        call.heal()
        assert len(do.responses(call)) == 2


def test_a_reply_that_another_response_may_have_given_is_inferred_after_a_drop():
    with Call(GEMINI_2_5) as call:
        call.send_audio()
        sent = call.send()
        do.play(call, "user_starts transcribe_rest user_stops begin say")
        call.drop()
        call.heal()
        assert (sent.reply.status, sent.reply.inferred) == ("answered", True)


def test_a_closing_mark_that_trails_is_no_reply():
    with Call("gpt-live", variants={"gpt-live": {"sentences": True}}) as call:
        call.advance(0.2)
        call.provider.speak_unprompted()
        call.advance(5)
        call.provider.end_sentence()
        assert len(logged(call, ev.ResponseStarted)) == 1


@pytest.mark.parametrize("move", ["drop", "crash"])
def test_a_backends_response_outlives_a_connection_to_an_attached_call(move):
    with Call("gpt-live", call_id="any") as call:
        sent = call.send()
        do.play(call, "backend_begin call")
        getattr(call, move)()
        call.provider.call()
        call.heal()
        assert (sent.reply.status, len(do.responses(call)[0].tool_calls)) == ("answered", 2)


def test_a_continuation_that_an_earlier_connection_asked_for_is_awaited():
    with Call("gpt-live", call_id="any") as call:
        sent = call.send()
        do.play(call, "backend_begin call backend_finish")
        call.tool_returns()
        call.drop()
        call.heal()
        assert sent.reply.status == "answered"


def test_a_text_outwaits_the_reply_to_a_commit_that_was_given_up():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.commit_audio()
        sent = call.send()
        call.advance(12)
        call.heal()
        assert sent.reply.status == "answered"


def test_speech_that_xai_has_noticed_is_committed():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.send_audio()
        call.advance(12)
        call.provider.notice_speech()
        commit = call.commit_audio()
        call.heal()
        assert commit.reply.status == "answered"


def test_an_empty_answer_has_its_own_bill_while_an_older_call_is_open():
    with Call("gemini:gemini-4-live") as call:
        call.send()
        do.play(call, "begin call")
        call.send()
        do.play(call, "begin say call")
        call.tool_returns(1)
        do.play(call, "begin finish_empty complete_turn")
        assert do.responses(call)[-1].id not in call.session.usage.by_response
