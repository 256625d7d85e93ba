"""Failures reported from real calls, when a connection ends."""

import pytest
from field_support import drops, is_receipt, kind_of, logged, sent_frames
from support import PROVIDERS

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_1, GEMINI_3_8, REALTIME
from turnlog.simulation.world.call import Call

EARLIER = [{"role": "user", "content": "Is it cold?"}, {"role": "assistant", "content": "Very."}]


def greeting_and_tool_round(call):
    """Returns what the provider must still know afterwards, of all that it was given."""
    call.request_reply()
    do.answer(call)
    sent = do.ask(call)
    do.respond_with_calls(call)
    result = do.tool_returns(call)
    do.answer(call)
    call.advance(1)
    return [sent.text, result]


def assert_carries_on(call, known):
    call.heal()
    assert call.server.connection == 1
    assert not any(response.connection == 1 for response in call.truth.responses)  # no second greeting
    sent, reply = do.ask(call), do.answer(call)

    assert do.outcome(sent) == ("answered", reply)
    assert do.received(call, *known) == known
    assert list(call.server.tools) == ["lookup"]
    configurations = [f for f in sent_frames(call) if kind_of(f) in ("session.update", "session.start", "setup")]
    assert ["Be brief." in str(frame) for frame in configurations if not is_receipt(frame)] == [True, True]
    bills = [bill for response in call.truth.responses for bill in response.bills]
    assert call.session.usage.input_tokens == sum(bill.input_tokens for bill in bills)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_f8_the_call_outlives_an_expired_session(provider):
    with Call(provider, instructions="Be brief.", record="frames") as call:
        known = greeting_and_tool_round(call)
        call.provider.expire()
        assert_carries_on(call, known)


def test_f8_on_azure_a_response_fails_before_the_close():
    with Call("azure", instructions="Be brief.", record="frames") as call:
        known = greeting_and_tool_round(call)
        sent = do.ask(call)
        call.provider.begin()
        call.provider.fail()
        call.drop(1001, after_frames=True)
        assert do.status(sent) == "failed"
        assert_carries_on(call, [*known, sent.text])


# Each speaks past the moment at which an idle call would move. GPT-Live's reply ends two seconds after its words.
@pytest.mark.parametrize(
    ("provider", "speaks_until"), [("openai", 36), ("azure", 36), ("gemini", 37), ("gpt-live", 34)]
)
def test_f8_a_known_limit_moves_the_call_between_turns(provider, speaks_until):
    with Call(provider, variants={provider: {"lifetime": 40}}, instructions="Be brief.", record="frames") as call:
        known = greeting_and_tool_round(call)
        call.advance(28 - call.world.loop.time())
        sent = do.ask(call)
        do.start_reply(call)
        while call.world.loop.time() < speaks_until:
            do.say(call)
            call.advance(1)
        assert drops(call) == []
        do.end_reply(call)

        assert (do.status(sent), drops(call)) == ("answered", ["rollover"])
        assert_carries_on(call, known)


@pytest.mark.parametrize("model", [GEMINI_3_1, GEMINI_3_8])
def test_f9_history_is_announced_whenever_it_is_seeded(model):
    with Call(model, history=EARLIER, record="frames") as call:
        do.ask(call)
        call.drop()
        call.heal()

        flags = [frame["setup"]["historyConfig"] for frame in sent_frames(call, "setup")]
        assert flags == [{"initialHistoryInClientContent": True}] * 2
        assert do.received(call, "Is it cold?", "Very.") == ["Is it cold?", "Very."]
        assert call.truth.refusals == []


@pytest.mark.parametrize("model", [GEMINI_2_5, GEMINI_3_1, GEMINI_3_8])
def test_f9_refused_history_is_seeded_another_way(model):
    with Call(model, history=EARLIER, variants={"gemini": {"refuses_history": True}}) as call:
        sent, reply = do.ask(call), do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        assert do.received(call, "Is it cold?", "Very.") == ["Is it cold?", "Very."]
        assert len(call.truth.conversations) == 2


def test_f9_a_seed_that_is_refused_both_ways_fails_the_call():
    with Call(GEMINI_3_1, history=EARLIER, variants={"gemini": {"refuses_history": True}}) as call:
        call.drop(1007)

        assert isinstance(call.app.error, turnlog.ProviderError)
        assert "1007" in str(call.app.error) and "clientContent" in str(call.app.error)
        assert len(call.truth.conversations) == 2


def two_turns_with_a_handle_each(call):
    asked = []
    for _ in range(2):
        asked.append(do.ask(call).text)
        do.answer(call)
        call.provider.issue_handle()
    return asked


@pytest.mark.parametrize("refuses_overlap", [False, True])
@pytest.mark.parametrize("model", [GEMINI_2_5, GEMINI_3_1, GEMINI_3_8])
def test_f10_go_away_resumes_with_the_newest_handle(model, refuses_overlap):
    with Call(model, variants={"gemini": {"refuses_overlapping_resume": refuses_overlap}}) as call:
        asked = two_turns_with_a_handle_each(call)
        newest = call.world.reads[-1][1].payload["sessionResumptionUpdate"]["newHandle"]
        call.provider.go_away(5)
        call.advance(6)

        assert (drops(call), call.truth.refusals) == (["rollover"], [])
        assert call.server.setup.resumption["handle"] == newest
        assert not any(item.connection == 1 for item in call.truth.items)
        sent, reply = do.ask(call), do.answer(call)
        assert do.outcome(sent) == ("answered", reply)
        assert do.received(call, *asked) == asked
        assert [event.resumed for event in logged(call, ev.ConnectionOpened)][-1] is True


def test_f10_a_reply_that_would_pass_the_deadline_moves_before_it():
    with Call("gemini") as call:
        sent = do.ask(call)
        call.provider.begin()
        do.say(call)
        call.provider.go_away(5)
        call.advance(4.9)
        assert drops(call) == ["rollover"]
        reply = do.answer(call)
        assert do.outcome(sent) == ("answered", reply)


@pytest.mark.parametrize("refusal", ["unknown handle", "internal error"])
def test_f10_a_resume_that_keeps_failing_gives_way_to_a_seed(refusal):
    with Call("gemini") as call:
        asked = two_turns_with_a_handle_each(call)
        if refusal == "unknown handle":
            call.provider.forget_handles()
            call.provider.go_away(5)
        else:
            call.hold_sends()
            call.provider.go_away(5)
            for _ in range(2):
                call.drop(1011)
                call.advance(1)
            call.release()
        call.advance(2)
        sent, reply = do.ask(call), do.answer(call)

        assert "handle" not in call.server.setup.resumption
        assert do.received(call, *asked) == asked
        assert do.outcome(sent) == ("answered", reply)
        assert logged(call, ev.ConnectionOpened)[-1].resumed is False and not call.app.ended


def reply_in_progress(call):
    sent = do.ask(call)
    do.start_reply(call)
    return sent, do.say(call)


@pytest.mark.parametrize("code", [1000, 1001])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_f12_a_clean_close_in_mid_reply_is_a_lost_connection(provider, code):
    with Call(provider) as call:
        sent, partial = reply_in_progress(call)
        call.drop(code)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        spoken = [(entry.text.strip(), entry.status) for entry in do.responses(call) if entry.text]
        assert spoken == [(partial, "lost"), (reply, "completed")]


@pytest.mark.parametrize("code", [1000, 1001])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_f12_without_a_reconnect_both_tasks_are_told_why(provider, code):
    with Call(provider, reconnect=False) as call:
        sent, partial = reply_in_progress(call)
        call.drop(code)

        for error in (sent.wait.error, call.app.error):  # the second was raised to the reader of events
            assert isinstance(error, turnlog.ConnectionLostError) and str(code) in str(error)
        assert (do.responses(call)[-1].text.strip(), do.responses(call)[-1].status) == (partial, "lost")


@pytest.mark.parametrize("code", [1000, 1001])
@pytest.mark.parametrize("provider", REALTIME)
def test_f12_on_a_sideband_a_clean_close_ends_the_call(provider, code):
    with Call(provider, call_id="rtc_1") as call:
        sent, partial = reply_in_progress(call)
        call.provider.hang_up(code)

        assert call.app.ended and call.app.error is None
        assert logged(call, ev.SessionEnded) == [ev.SessionEnded("hangup")]
        assert sent.wait.done and len(call.truth.conversations) == 1
        assert [(entry.text.strip(), entry.status) for entry in do.responses(call)] == [(partial, "interrupted")]
