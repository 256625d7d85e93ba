import pytest
from tool_support import everywhere, logged, model_calls, outcomes, results_received, statuses

import turnlog
from turnlog import events as ev
from turnlog.simulation.world.call import Call

APPROVAL = {"approval": True, "approval_timeout": 30}


def refusal(call, decision):
    raised = []

    async def attempt():
        with pytest.raises(turnlog.UsageError) as error:
            await decision
        raised.append(str(error.value))

    call.do(attempt())
    return raised[0]


@everywhere
def test_a_call_waits_in_the_log_and_runs_once_approved(provider):
    with Call(provider, tool=APPROVAL) as call:
        sent = model_calls(call, ("lookup", {"key": "k"}))
        call.advance(20)
        [request] = logged(call, ev.ApprovalRequested)
        assert (request.name, request.arguments) == ("lookup", {"key": "k"})
        assert (call.app.runs, sent.reply) == ([], None)
        call.approve()
        call.tool_returns(output="found")
        call.heal()
        assert (outcomes(call), sent.reply.status) == ([("ok", "found")], "answered")


@everywhere
def test_the_model_is_told_why_a_call_was_rejected(provider):
    with Call(provider, tool=APPROVAL) as call:
        sent = model_calls(call)
        call.do(call.session.reject(call.open_approvals[0], "over the limit"))
        call.heal()
        assert (call.app.runs, statuses(call), sent.reply.status) == ([], ["rejected"], "answered")
        assert "over the limit" in results_received(call)[0]


@everywhere
def test_the_timeout_rejects_and_the_reply_timeout_waits_for_it(provider):
    with Call(provider, tool=APPROVAL, reply_timeout=10) as call:
        sent = model_calls(call)
        [id] = call.open_approvals
        call.advance(29)
        assert not statuses(call)
        call.advance(1)
        call.heal()
        assert (call.app.runs, statuses(call), sent.reply.status) == ([], ["rejected"], "answered")
        assert "30 s" in results_received(call)[0]
        assert id in refusal(call, call.session.approve(id))


def test_each_call_is_decided_once_and_by_its_own_id():
    with Call("openai", tool=APPROVAL) as call:
        model_calls(call, ("lookup", {"key": "a"}), ("lookup", {"key": "b"}))
        first, second = call.open_approvals
        call.approve(1)
        assert second in refusal(call, call.session.reject(second))
        assert "nope" in refusal(call, call.session.approve("nope"))
        assert call.open_approvals == [first]
        call.reject()
        assert [run.key for run in call.app.runs] == ["b"]


def test_nobody_is_asked_about_arguments_that_are_not_valid():
    with Call("openai", tool=APPROVAL) as call:
        model_calls(call, ("lookup", {"key": ["a"]}))
        assert (logged(call, ev.ApprovalRequested), statuses(call)) == ([], ["error"])


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_typing_goes_on_meanwhile(provider):
    with Call(provider, tool=APPROVAL) as call:
        model_calls(call)
        while call.server.proceed():
            call.settle()
        aside = call.send("How long will it take?")
        for _ in range(10):
            call.provider.proceed()
            call.advance(0.5)
        assert aside.reply.status == "answered"
        assert len(call.open_approvals) == 1


@everywhere
def test_speech_goes_on_meanwhile(provider):
    with Call(provider, tool=APPROVAL) as call:
        model_calls(call)
        call.send_audio()
        call.provider.user_starts("Are you there?")
        call.provider.user_stops()
        for _ in range(20):
            call.provider.proceed()
            call.advance(0.5)
        assert any(response.words for response in call.truth.responses)
        assert len(call.open_approvals) == 1


@everywhere
@pytest.mark.parametrize("mishap", [Call.drop, Call.crash])
def test_the_wait_outlasts_a_reconnect_and_a_crash(provider, mishap):
    with Call(provider, tool=APPROVAL) as call:
        sent = model_calls(call)
        waiting = call.open_approvals
        mishap(call)
        call.advance(2)
        assert (call.open_approvals, call.app.runs) == (waiting, [])
        call.approve()
        call.tool_returns(output="r77x")
        call.heal()
        assert (len(logged(call, ev.ApprovalRequested)), outcomes(call)) == (1, [("ok", "r77x")])
        assert any("r77x" in item.text for item in call.truth.items)
        assert sent.reply.status == "answered"


def test_a_call_that_was_waiting_still_waits_if_its_tool_no_longer_asks():
    with Call("openai", tool=APPROVAL) as call:
        model_calls(call)
        call.settings["tools"] = [call.tool.function]
        call.crash()
        assert (len(call.open_approvals), call.app.runs) == (1, [])


def test_a_call_that_the_provider_takes_back_cannot_be_approved():
    with Call("gpt-live", tool=APPROVAL) as call:
        call.send()
        call.provider.backend_begin()
        call.provider.call()
        [id] = call.open_approvals
        call.provider.backend_fail()
        assert id in refusal(call, call.session.approve(id))
        assert (call.app.runs, statuses(call)) == ([], ["cancelled"])


def test_closing_leaves_a_waiting_call_unrun():
    with Call("openai", tool=APPROVAL) as call:
        sent = model_calls(call)
        call.close()
        assert (call.app.runs, statuses(call), sent.reply.status) == ([], ["not_run"], "closed")


def test_approval_is_asked_only_after_the_guardrails_verdict():
    with Call("openai", tool=APPROVAL, guardrail={"on": ["response"]}) as call:
        model_calls(call)
        assert not call.open_approvals
        call.check_passes()
        assert len(call.open_approvals) == 1
