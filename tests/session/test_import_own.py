"""Importing turnlog's own frames gives the history that the session had."""

import pytest
from captures import CLOSE, Gemini, imported, reimported, story

from turnlog.simulation import Call
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_8


def outline(history):
    said = (entry for entry in history if entry.kind != "cut")
    return [(e.kind, getattr(e, "text", None), getattr(e, "output", None), getattr(e, "delivered", None)) for e in said]


def assert_rebuilt(call):
    assert outline(reimported(call.session.log).history) == outline(call.session.history)


@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_a_hosted_calls_result_stands_ahead_of_its_answer(provider):
    options = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": "never"}]}
    with Call(provider, options=options, record="frames") as call:
        call.send()
        do.play(call, "begin call_hosted")
    assert_rebuilt(call)


def test_a_result_that_is_sent_again_after_a_freeze_is_delivered():
    with Call("openai", record="frames") as call:
        call.send()
        do.play(call, "begin call")
        call.freeze()
        call.tool_returns()
    assert_rebuilt(call)


@pytest.mark.parametrize("models", [[GEMINI_3_8], ["vertex:gemini-live-2.5-flash", "openai"]])
def test_a_result_that_a_later_connection_gets_as_text_or_by_another_id_is_its_calls(models):
    with Call(models, record="frames") as call:
        call.send()
        do.play(call, "begin call")
        call.fail_over() if models[1:] else call.drop()
    assert_rebuilt(call)


def test_frames_are_read_as_the_last_models_until_a_handoff_takes_place():
    with Call(["openai", "gemini"], record="frames") as call:
        call.send()
        call.provider.begin()
        call.steer.hand_off()
        call.provider.say()
        call.heal()
        call.send()
    assert_rebuilt(call)


@pytest.mark.parametrize("provider", ["xai", GEMINI_3_8])
def test_context_and_keys_are_not_the_callers_words(provider):
    with Call(provider, record="frames") as call:
        call.steer.send_context()
        call.steer.send_keys()
    assert [entry.kind for entry in call.session.history][:2] == ["context", "keys"]
    assert_rebuilt(call)


def test_a_message_that_is_sent_again_behind_a_reply_is_there_once():
    with Call(GEMINI_2_5, record="frames") as call:
        call.send()
        do.play(call, "begin call")
        call.send("Hello?")
        call.send_audio()
        call.provider.crash()
    assert story(reimported(call.session.log).history).count("U Hello?") == 1


def test_words_that_were_in_doubt_can_be_said_anew_later():
    g = Gemini()
    frames = [g.setup(), g.ask("Yes"), CLOSE, g.setup(), g.ask("Q"), g.reply("Sure?"), g.ask("Yes"), g.reply("Done")]
    assert story(imported(GEMINI_3_8, frames).history) == "U Yes | U Q | A Sure? | U Yes | A Done"


def test_a_turn_goes_on_through_a_rate_limited_delegation():
    with Call("gpt-live", record="frames") as call:
        call.send_audio()
        call.provider.user_starts("Where is")
        do.play(call, "user_stops delegate backend_hit_rate_limit transcribe shed_load")
    assert [entry.text for entry in reimported(call.session.log).history if entry.kind == "user"] == ["Where is"]


def test_no_timer_runs_between_a_crash_and_its_resume():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None, record="frames") as call:
        do.push_to_talk(call)
        call.provider.transcribe()
        call.send("Hello?")
        call.advance(12)
        call.crash()
    assert story(reimported(call.session.log).history).count("U Hello?") == 1


def test_two_calls_that_are_alike_keep_their_own_results_when_a_fallback_renames_them():
    with Call([GEMINI_2_5, "voice-live:gpt-realtime"], record="frames") as call:
        call.send_audio()
        call.send()
        do.play(call, "begin call user_starts user_stops begin call_again")
        call.fail_over()
        call.drop()
        call.tool_returns(0, "Found")
    results = [entry for entry in reimported(call.session.log).history if entry.kind == "tool_result"]
    assert [result.output for result in results if result.delivered] == ["Found"]


def test_a_text_that_was_in_doubt_and_then_refused_is_new_when_it_comes_again():
    with Call("xai", record="frames") as call:
        call.fail_next_send()
        call.provider.refuse_next_item()
        call.hold_frames()
        call.send("Hello?")
        call.provider.refuse_next_item()
        call.release()
        call.heal()
        call.drop()
        call.send("Hello?")
    assert story(reimported(call.session.log).history).count("U Hello?") == 1


def test_a_message_that_the_client_waited_longer_for_than_the_import_is_there_once():
    with Call("gpt-live", call_id="rtc_1", record="frames") as call:
        for _ in range(5):
            call.fail_next_dial()
        call.freeze()
        call.send()
        call.advance(12)
    assert sum(entry.kind == "user" for entry in reimported(call.session.log).history) == 1
