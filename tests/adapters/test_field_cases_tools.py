"""Failures reported from real calls, in tool rounds."""

import pytest
from field_support import drops, is_receipt, kind_of, logged, sent_frames
from support import PROVIDERS

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_1, GEMINI_3_8, GEMINI_THINKING, REALTIME
from turnlog.simulation.world.call import Call

BLOCKING_GEMINIS = [GEMINI_2_5, GEMINI_3_1, GEMINI_3_8]
REFUSES_INPUT = {"gemini": {"refuses_input_during_call": True}}


@pytest.mark.parametrize("done_after", [0, 1, 2], ids="done after {} results".format)
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("provider", [*REALTIME, "gpt-live"])
def test_f2_two_results_get_one_request(provider, first, done_after):
    with Call(provider, record="frames") as call:
        sent = do.ask(call)
        do.start_work(call)
        do.make_calls(call, 2)
        before = len(sent_frames(call))
        steps = [lambda: call.tool_returns(first), call.tool_returns]
        steps.insert(done_after, call.provider.finish)
        for step in steps:
            step()
            call.advance(0.02)
        call.advance(0.05)
        kinds = [
            kind_of(frame) for frame in sent_frames(call)[before:] if "audio" not in frame and not is_receipt(frame)
        ]
        reply = do.answer(call)

        assert [kind.split(".", 1)[1] for kind in kinds] == ["item.create", "item.create", "create"]
        assert [item.kind for item in call.truth.responses[-1].answers].count("tool_result") == 2
        assert do.outcome(sent) == ("answered", reply)
        assert call.truth.refusals == []


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize("model", [*BLOCKING_GEMINIS, GEMINI_THINKING, *REALTIME, "gpt-live"])
def test_f5_a_result_and_a_text_cross_a_reconnect_in_order(model, text_first):
    with Call(model) as call:
        first = do.ask(call)
        do.respond_with_calls(call)
        call.fail_next_dial()
        call.drop()
        if text_first:
            second, result = do.ask(call), do.tool_returns(call)
        else:
            result, second = do.tool_returns(call), do.ask(call)
        call.advance(1)
        reply = do.answer(call)

        order = [second.text, result] if text_first else [result, second.text]
        assert do.received(call, result, second.text) == order
        assert do.outcome(first) == do.outcome(second) == ("answered", reply)
        assert len(call.app.runs) == 1
        assert call.truth.refused == []  # where a result for an unknown call id would be


@pytest.mark.parametrize("model", [*BLOCKING_GEMINIS, *REALTIME, "gpt-live"])
def test_f5_a_tool_that_outlasts_the_reconnect_is_answered(model):
    with Call(model) as call:
        sent = do.ask(call)
        do.respond_with_calls(call)
        call.drop()
        call.advance(1)
        result = do.tool_returns(call)
        reply = do.answer(call)

        assert do.received(call, result) == [result]
        assert do.outcome(sent) == ("answered", reply)
        assert (len(call.app.runs), call.truth.refused) == (1, [])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_f5_audio_that_the_gap_could_not_hold_is_logged_as_discarded(provider):
    with Call(provider) as call:
        call.fail_next_dial()
        call.drop()
        for _ in range(13):
            call.send_audio(1000)
        call.advance(1)

        assert sum(event.ms for event in logged(call, ev.AudioDiscarded)) == 3000


@pytest.mark.parametrize("result_between", [False, True])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("model", BLOCKING_GEMINIS)
def test_f6_a_call_that_arrives_twice_runs_once(model, background, result_between):
    with Call(model, tool={"background": background}, record="frames") as call:
        sent = do.ask(call)
        call.provider.begin()
        call.hold_frames()
        call.provider.call_twice([("lookup", {"key": (key := call.word("k"))})])
        while not call.open_runs:
            call.deliver_frame()
        if not result_between:
            call.release()
        do.end_reply(call)
        result = do.tool_returns(call)
        call.release()
        reply = do.answer(call)

        assert len(call.app.runs) == len(sent_frames(call, "toolResponse")) == 1
        assert do.story(call.session.history) == [sent.text, key, result, reply]
        assert do.outcome(sent) == ("answered", reply)


def two_responses_with_a_call_each(call):
    sent = do.ask(call)
    do.respond_with_calls(call)
    call.provider.call_in_further_response()
    assert "F13" in call.truth.triggers
    return sent


@pytest.mark.parametrize("first", [1, 0], ids=["B first", "A first"])
def test_f13_one_continuation_follows_the_last_open_call(first):
    with Call("gpt-live", record="frames") as call:
        sent = two_responses_with_a_call_each(call)
        call.provider.backend_finish()
        call.tool_returns(first)
        call.advance(1)
        assert len(sent_frames(call, "response.create")) == 1
        call.tool_returns()
        reply = do.answer(call)

        assert len(sent_frames(call, "response.create")) == 2
        assert do.outcome(sent) == ("answered", reply)
        assert call.truth.refusals == []


def test_f13_a_new_text_waits_at_the_barrier_too():
    with Call("gpt-live") as call:
        first = do.ask(call)
        do.respond_with_calls(call)
        second = do.ask(call)
        call.tool_returns()
        reply = do.answer(call)

        assert do.outcome(first) == do.outcome(second) == ("answered", reply)
        assert call.truth.refusals == []


def test_f13_a_failed_response_s_call_no_longer_blocks():
    with Call("gpt-live") as call:
        failed = do.ask(call)
        do.start_work(call)
        do.make_calls(call)
        call.provider.backend_fail()
        assert do.status(failed) == "failed"

        sent = do.ask(call)
        do.respond_with_calls(call)
        call.tool_returns(1)
        reply = do.answer(call)
        assert do.outcome(sent) == ("answered", reply)
        assert len(call.open_runs) == 1


def test_f13_the_turn_ends_when_the_second_response_fails():
    with Call("gpt-live") as call:
        sent = two_responses_with_a_call_each(call)
        call.provider.backend_fail()
        call.heal()

        assert sent.wait.done and call.session.owed == ()
        assert call.truth.refusals == []


LIFTS = {
    "result": Call.tool_returns,
    "failure": Call.tool_raises,
    "timeout": lambda call: call.advance(5),
    "cancellation": do.ask,
    "reconnect": Call.drop,
}


@pytest.mark.parametrize("lift", LIFTS)
def test_f16_the_microphone_is_gated_while_a_blocking_call_is_open(lift):
    gated = {"profile": {"gate_input_during_call": True}, "tool": {"timeout": 5}}
    with Call(GEMINI_3_1, variants=REFUSES_INPUT, **gated) as call:
        do.ask(call)
        do.respond_with_calls(call)
        call.send_audio()
        call.advance(2)
        assert not call.server.microphone()[0]
        LIFTS[lift](call)

        assert call.server.microphone()[0]
        assert "F16" not in call.truth.triggers


@pytest.mark.parametrize("model", BLOCKING_GEMINIS)
def test_f16_a_close_during_a_call_is_survived_and_not_provoked_again(model):
    with Call(model, variants=REFUSES_INPUT, record="frames", reconnect=turnlog.Reconnect(resend=0)) as call:
        for _ in range(2):
            sent = do.ask(call)
            do.respond_with_calls(call)
            call.send_audio()
            call.tool_returns()
            reply = do.answer(call)
            assert do.outcome(sent) == ("answered", reply)

        assert (len(call.app.runs), drops(call)) == (2, ["closed"])
        events = [record.event for record in call.app.records]
        [dropped] = logged(call, ev.ConnectionDropped)
        last_frame = [event for event in events[: events.index(dropped)] if isinstance(event, ev.FrameRecorded)][-1]
        assert dropped.close_code == 1008
        assert "realtimeInput" in last_frame.frame
        assert "realtimeInput" in dropped.error.message
