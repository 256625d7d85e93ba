"""Streamed calls, whole and damaged, through a real session."""

import json

import pytest
from tool_support import begin, finish, in_transit, logged, results_received, statuses

import turnlog
from turnlog import events as ev
from turnlog.core import limits
from turnlog.simulation.servers.truth import Frame
from turnlog.simulation.world.call import Call

streaming = pytest.mark.parametrize("provider", ["openai", "xai", "gpt-live"])
realtime = pytest.mark.parametrize("provider", ["openai", "xai"])


def asked(call):
    sent = call.send("Pay the bill.")
    begin(call)
    return sent


def assert_failed_cleanly(call, sent, code, *, outputs):
    """The wait fails, and the model has one more turn."""
    call.heal()
    call.advance(10)
    call.heal()
    assert not call.app.runs
    assert (sent.reply.status, sent.reply.error and sent.reply.error.code) == ("failed", code)
    billed = sum(bill.output_tokens for bill in call.truth.responses[0].bills)
    assert sent.reply.usage.output_tokens == billed > 0
    assert len([response for response in call.truth.responses if response.id or not response.words]) == 2
    assert [("not run" in text) for text in results_received(call)] == [True] * outputs
    following = call.send("Hello?")
    call.heal()
    assert following.reply.status == "answered"


@realtime
def test_a_call_cut_off_by_the_token_limit(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.provider.start_call()
        call.provider.cut_short()
        code = "max_output_tokens" if provider == "openai" else "response_incomplete"  # xAI gives no reason
        assert_failed_cleanly(call, sent, code, outputs=1)


def test_a_call_cut_off_by_the_token_limit_of_gpt_lives_backend():
    with Call("gpt-live") as call:
        sent = asked(call)
        call.provider.start_call()
        call.provider.backend_stop_short()
        assert_failed_cleanly(call, sent, "max_output_tokens", outputs=0)  # it would refuse one


@realtime
def test_a_call_cut_off_by_a_cancel(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.provider.start_call()
        call.interrupt()
        call.heal()
        assert (sent.reply.status, call.app.runs, len(call.truth.responses)) == ("interrupted", [], 1)
        assert sent.reply.usage.output_tokens == sum(bill.output_tokens for bill in call.truth.responses[0].bills)
        assert [event.error.code for event in logged(call, ev.CallRejected)] == ["call_cut_off"]
        assert len(results_received(call)) == 1


@streaming
def test_a_call_cut_off_by_a_drop_is_forgotten_and_the_message_is_answered_anew(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.provider.start_call()
        call.drop()
        call.heal()
        assert (call.app.runs, statuses(call), results_received(call)) == ([], ["not_run"], [])
        assert [event.error.code for event in logged(call, ev.CallRejected)] == ["call_cut_off"]
        assert sent.reply.status == "answered"


@streaming
def test_with_no_reconnect_the_waiter_learns_of_the_drop(provider):
    with Call(provider, reconnect=False) as call:
        sent = asked(call)
        call.provider.start_call()
        call.drop()
        call.advance(1)
        assert isinstance(sent.wait.error, turnlog.ConnectionLostError)
        assert (call.app.runs, statuses(call)) == ([], ["not_run"])


@streaming
def test_malformed_arguments(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.provider.call_with_broken_arguments()
        finish(call)
        assert_failed_cleanly(call, sent, "arguments_malformed", outputs=1)


def test_a_call_that_gemini_reports_as_malformed():
    with Call("gemini") as call:
        sent = asked(call)
        call.provider.garble_call()
        call.heal()
        assert (sent.reply.status, call.app.runs, len(call.truth.responses)) == ("failed", [], 2)
        assert "malformed" in str(sent.reply.error).lower()
        assert sent.reply.usage.input_tokens == call.truth.responses[0].bills[0].input_tokens


def test_a_gemini_call_whose_arguments_are_no_object():
    with Call("gemini") as call:
        sent = asked(call)
        call.hold_frames()
        call.provider.call([("lookup", ["key"])])
        call.truth.responses[0].calls[0].completed = None  # the truth is that it must not run
        call.heal()
        assert (call.app.runs, statuses(call), len(results_received(call))) == ([], ["not_run"], 1)
        assert sent.reply.error.code == "arguments_malformed"


@realtime
def test_fragments_that_name_no_call_fail_the_calls(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.provider.call_ambiguously()
        call.provider.finish()
        assert_failed_cleanly(call, sent, "call_ambiguous", outputs=2)


@realtime
def test_a_response_that_claims_calls_and_has_none(provider):
    with Call(provider) as call:
        sent = asked(call)
        call.hold_frames()
        call.provider.finish_empty()
        [done] = in_transit(call, "response.done")
        done["response"]["status_details"] = {"reason": "tool_calls"}
        call.truth.responses[0].status = "failed"
        call.heal()
        assert (sent.reply.status, sent.reply.error.code) == ("failed", "calls_missing")
        assert sent.reply.usage.input_tokens == call.truth.responses[0].bills[0].input_tokens
        assert len(call.truth.responses) == 2


def test_a_gemini_tool_call_that_holds_no_calls():
    with Call("gemini") as call:
        sent = asked(call)
        call.server.outgoing.append(Frame({"toolCall": {"functionCalls": []}}))
        call.provider.finish_empty()
        call.truth.responses[0].status = "failed"
        call.heal()
        assert (sent.reply.status, sent.reply.error.code) == ("failed", "calls_missing")
        assert len(call.truth.responses) == 2


def test_the_log_tells_the_ways_in_which_a_call_can_break_apart():
    def diagnosis(mishap):
        with Call("openai") as call:
            asked(call)
            call.provider.start_call()
            mishap(call)
            call.settle()
            told = logged(call, ev.FrameSkipped | ev.ConnectionDropped | ev.ResponseEnded)
            assert all(len(str(event.error)) <= 2 * limits.DIAGNOSTIC_CHARS + 2 for event in told)
            if isinstance(told[-1], ev.FrameSkipped):
                call.provider.cut_short()
            return told[-1].reason if isinstance(told[-1], ev.ConnectionDropped) else told[-1].error.code

    def garbage(call):
        call.world.context.run(call.world.pipe.listener.on_frames, [b'{"delta": "' + b"x" * 100_000])

    def hang_up(call):
        call.provider.hang_up()

    assert diagnosis(garbage) == "malformed_frame"
    assert diagnosis(hang_up) == "closed"
    assert diagnosis(Call.drop) == "read_failed"
    assert diagnosis(lambda call: call.provider.fail("overloaded" + "!" * 9000)).startswith("overloaded")


@streaming
def test_argument_fragments_reach_events_in_log_order_with_their_call(provider):
    calls = [("lookup", {"key": "first"}), ("lookup", {"key": "second"})]
    with Call(provider) as call:
        asked(call)
        (call.provider.call_without_ids if provider == "openai" else call.provider.call)(calls)
        records = [r for r in call.app.records if isinstance(r.event, ev.ArgumentsStreamed)]
        assert [record.event for record in records] == logged(call, ev.ArgumentsStreamed)
        for position, made in enumerate(call.truth.responses[0].calls):
            own = [record.event for record in records if record.event.call_id == made.id]
            assert json.loads("".join(event.text for event in own)) == made.arguments
            assert {(event.name, event.position) for event in own} == {("lookup", position)}
        assert [run.key for run in call.app.runs] == ["first", "second"]


def test_an_mcp_item_beside_a_call_changes_nothing():
    with Call("openai") as call:
        sent = asked(call)
        call.provider.start_call(("lookup", {"key": "mine"}))
        place = {"response_id": call.truth.responses[0].id, "output_index": 7}
        item = {"id": "mcp_1", "type": "mcp_call", "name": "lookup", "arguments": "{}"}
        for frame in (
            {"type": "response.output_item.added", "item": item},
            {"type": "response.mcp_call_arguments.delta", "item_id": "mcp_1", "delta": "{}"},
            {"type": "response.function_call_arguments.delta", "delta": "{}"},
            {"type": "response.output_item.done", "item": item | {"output": "found"}},
        ):
            call.server.outgoing.append(Frame(frame | place))
        call.provider.finish()
        call.heal()
        assert ([run.key for run in call.app.runs], sent.reply.status) == (["mine"], "answered")
        assert not logged(call, ev.CallRejected)


@realtime
def test_the_turn_after_a_broken_call_is_a_reply_of_its_own_and_is_given_once(provider):
    def breaks_a_call():
        call.provider.begin()
        call.provider.call_with_broken_arguments()
        call.provider.finish()

    with Call(provider) as call:
        call.send()
        breaks_a_call()
        call.heal()
        assert [(reply.status, bool(reply.text)) for reply in call.app.replies] == [
            ("failed", False),
            ("answered", True),
        ]
        call.send()
        breaks_a_call()
        breaks_a_call()
        call.heal()
        assert ([reply.status for reply in call.app.replies[2:]], len(call.truth.responses)) == (["failed"] * 2, 4)
