"""A model that is stuck for good on a link that works must not cost the caller the rest of the call."""

import pytest
from field_support import drops
from support import PROVIDERS

import turnlog
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, REALTIME

FALL_SILENT = ["gemini", GEMINI_2_5, "gpt-live"]


def timed_out(provider, *, heeds_cancel=False, **settings):
    variants = {provider: {"slow_cancel": not heeds_cancel}} if provider in REALTIME else None
    call = Call(provider, variants=variants, reply_timeout=2, **settings)
    question = call.send()
    call.provider.backend_begin() if provider == "gpt-live" else call.provider.begin()
    call.advance(2.5)
    assert do.status(question) == "timed_out"
    return call


def ignored_question(call):
    do.talk(call)
    call.advance(20)
    assert call.app.replies[-1].status == "silent"


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_question_after_a_timeout_is_answered_by_a_new_connection(provider):
    with timed_out(provider) as call:
        call.advance(2.9)
        assert drops(call) == []
        call.advance(3)
        assert drops(call) == ["rollover"]
        question = call.send()
        words = do.answer(call)
        call.heal()
        assert do.outcome(question) == ("answered", words)


@pytest.mark.parametrize("provider", REALTIME)
def test_a_question_right_behind_a_timeout_is_moved_before_it_is_refused(provider):
    with Call(provider, variants={provider: {"slow_cancel": True}}, reply_timeout=11) as call:
        call.send()
        call.provider.begin()
        call.advance(11.1)
        question = call.send()
        call.advance(4)
        assert drops(call) == ["rollover"]
        words = do.answer(call)
        assert do.outcome(question) == ("answered", words)


@pytest.mark.parametrize("provider", REALTIME)
def test_a_provider_that_heeds_the_cancel_is_not_left(provider):
    with timed_out(provider, heeds_cancel=True) as call:
        call.advance(30)
        assert drops(call) == []


@pytest.mark.parametrize(
    "settings", [{"reconnect": False}, {"reconnect": turnlog.Reconnect(stall=None)}, {"call_id": "rtc_1"}]
)
def test_a_call_that_may_not_move_stays(settings):
    with timed_out("openai", **settings) as call:
        call.advance(30)
        assert drops(call) == []


@pytest.mark.parametrize("model", FALL_SILENT)
def test_two_ignored_questions_move_the_call_once_until_the_model_has_spoken(model):
    with Call(model) as call:
        for moves in (0, 1, 1, 1):
            ignored_question(call)
            assert drops(call) == ["rollover"] * moves
        do.talk(call)
        do.answer(call)
        call.heal()
        for moves in (1, 2):
            ignored_question(call)
            assert drops(call) == ["rollover"] * moves


@pytest.mark.parametrize("model", FALL_SILENT)
def test_silences_with_an_answer_between_them_do_not_move_the_call(model):
    with Call(model) as call:
        for _ in range(3):
            ignored_question(call)
            do.talk(call)
            do.answer(call)
            call.heal()
        assert drops(call) == []


def test_a_message_that_a_stuck_provider_puts_off_does_not_keep_the_call_there():
    with Call("compatible", reply_timeout=11) as call:
        call.send()
        call.advance(11.5)
        question = call.send()
        call.advance(4)
        assert len(drops(call)) == 1
        words = do.answer(call)
        assert do.outcome(question) == ("answered", words)
