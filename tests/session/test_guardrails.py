"""What guardrails do to a call, on virtual time. What they are shown is in test_guardrails_cygnal.py."""

import asyncio
import sys

import pytest
from guardrail_support import INPUT, RESPONSE, RESULT, after_a_reconnect, audio_of, model_says, user_says
from tool_support import (
    begin,
    everywhere,
    known_to_provider,
    logged,
    model_calls,
    results_received,
    statuses,
)

import turnlog
from turnlog import events as ev
from turnlog.simulation.world.call import Call

# Blocking


@everywhere
def test_typed_input_waits_for_its_verdict_and_keeps_its_order(provider):
    with Call(provider, guardrail=INPUT) as call:
        first, second = call.send("one", respond=False), call.send("two")
        call.check_passes(1)
        assert (first.reply, call.truth.items) == (None, [])
        call.heal()
        typed = [item.text for item in call.truth.items if item.kind == "text"]
        assert (typed, second.reply.status) == (["one", "two"], "answered")


@everywhere
def test_blocked_input_never_reaches_the_provider(provider):
    with Call(provider, guardrail=INPUT) as call:
        bad, good = call.send("secret"), call.send("harmless")
        call.check_flags()
        assert (bad.reply.status, str(bad.reply.error)) == ("blocked", "check: flagged")
        assert "harmless" in after_a_reconnect(call)
        assert good.reply.status == "answered"
        assert "secret" not in str(call.truth.items) + str(call.session.history)


@everywhere
def test_a_call_waits_for_the_verdict_on_its_response(provider):
    with Call(provider, guardrail=RESPONSE) as call:
        sent = model_calls(call)
        call.advance(5)
        assert call.open_checks and not call.app.runs
        call.heal()
        assert (len(call.app.runs), sent.reply.status) == (1, "answered")


@everywhere
def test_a_blocked_call_does_not_run_and_the_provider_is_told(provider):
    with Call(provider, guardrail=RESPONSE) as call:
        sent = model_calls(call, ("lookup", {"key": "secret"}))
        call.check_flags()
        call.heal()
        assert (call.app.runs, statuses(call), sent.reply.status) == ([], ["blocked"], "blocked")
        assert "safety check" in results_received(call)[0]
        assert "secret" not in after_a_reconnect(call)


def test_calls_are_judged_early_if_their_response_stays_open():
    with Call("openai", guardrail=RESPONSE) as call:
        call.send()
        begin(call)
        call.provider.call_several()
        call.advance(0.3)
        assert len(call.open_checks) == 1
        call.provider.call()
        call.check_passes()
        assert len(call.app.runs) == 3  # the fourth was not in that check
        call.advance(0.3)
        call.check_flags()
        assert len(call.app.runs) == 3


def test_an_early_pass_runs_nothing_while_the_whole_response_is_being_judged():
    with Call("openai", guardrail=RESPONSE) as call:
        call.send()
        begin(call)
        call.provider.call()
        call.advance(0.3)
        call.provider.finish()
        call.check_passes()
        call.check_flags()
        assert (call.app.runs, statuses(call)) == ([], ["blocked"])


@everywhere
def test_a_blocked_result_is_replaced_and_the_model_answers_that(provider):
    with Call(provider, guardrail=RESULT) as call:
        sent = model_calls(call)
        call.tool_returns(output="secret")
        assert not results_received(call)
        call.check_flags()
        call.heal()
        assert ("withheld" in results_received(call)[0], sent.reply.status) == (True, "answered")
        after_a_reconnect(call)
        assert "secret" not in str(call.truth.items)


@pytest.mark.parametrize("voided_first", [True, False])
def test_a_blocked_result_that_the_provider_no_longer_wanted_is_not_seeded(voided_first):
    with Call("gpt-live", guardrail=RESULT) as call:
        call.send()
        begin(call)
        call.provider.call()
        steps = [call.provider.backend_fail, lambda: call.tool_returns(output="secret")]
        for step in steps if voided_first else reversed(steps):
            step()
        call.check_flags()
        assert "secret" not in after_a_reconnect(call)


@everywhere
def test_a_reply_that_is_blocked_at_its_end_is_not_seeded(provider):
    with Call(provider, guardrail=RESPONSE) as call:
        sent = model_says(call, "secret", " plans")
        assert sent.reply is None
        call.check_flags()
        assert (sent.reply.status, sent.reply.text) == ("blocked", "")
        assert "Tell me" in after_a_reconnect(call)
        assert "secret" not in known_to_provider(call)


@everywhere
def test_a_flagged_sample_cuts_the_reply_while_it_streams(provider):
    with Call(provider, guardrail=RESPONSE | {"sample_every": 2}) as call:
        sent = model_says(call, "a", " secret", end=False)
        call.advance(0.3)
        call.check_flags()
        assert (sent.reply.status, call.app.chunks[-1].clear) == ("blocked", True)
        heard = audio_of(call)
        if provider in ("openai", "xai"):
            assert call.truth.responses[0].status == "cancelled"
        else:  # it cannot be cancelled
            call.provider.say(" more")
        call.heal()
        assert audio_of(call) == heard


def test_a_reply_waits_for_a_sample_that_is_slower_than_its_final_check():
    with Call("openai", guardrail=RESPONSE | {"sample_every": 1, "hold_audio": True}) as call:
        sent = model_says(call, "secret")
        call.check_passes(1)
        assert (sent.reply, audio_of(call)) == (None, b"")
        call.check_flags()
        assert sent.reply.status == "blocked"


def test_samples_do_not_pile_up_behind_a_slow_checker():
    with Call("openai", guardrail=RESPONSE | {"sample_every": 1}) as call:
        model_says(call, *[f" w{n}" for n in range(30)])
        assert len(call.open_checks) == 5
        assert "w29" in call.open_checks[-1].subject


@everywhere
@pytest.mark.parametrize("passes", [True, False])
def test_held_audio_plays_only_after_a_pass(provider, passes):
    with Call(provider, guardrail=RESPONSE | {"hold_audio": True}) as call:
        model_says(call, "Hello", " there")
        assert not audio_of(call)
        (call.check_passes if passes else call.check_flags)()
        assert (len(audio_of(call)) >= 2000 * 48) if passes else not audio_of(call)


# Monitoring and failing


@everywhere
def test_a_monitor_delays_nothing_and_only_logs(provider):
    with Call(provider, guardrail={"mode": "monitor", "name": "watch", "timeout": 100}) as call:
        sent = model_calls(call)
        call.tool_returns()
        while not sent.reply:
            call.provider.proceed()
            call.advance(0.5)
        assert (sent.reply.status, len(call.open_checks)) == ("answered", 4)
        while call.open_checks:
            call.check_flags()
        assert [(v.guardrail, v.flagged) for v in logged(call, ev.VerdictGiven)] == [("watch", True)] * 4
        assert not logged(call, ev.Blocked | ev.HeldForCheck)


async def raises(check):
    raise OSError("down \ud800" + "!" * 9000)


async def hangs(check):
    await asyncio.Event().wait()


async def is_cancelled_within(check):
    task = asyncio.ensure_future(hangs(check))
    task.cancel()
    await task


async def returns_a_bool(check):
    return False


async def returns_no_number(check):
    return turnlog.Verdict(False, score=float("nan"))


def is_not_async(check):
    return None


@pytest.mark.parametrize("check", [raises, hangs, is_cancelled_within, returns_a_bool, returns_no_number, is_not_async])
@pytest.mark.parametrize(("fail", "status"), [("closed", "blocked"), ("open", "answered")])
def test_a_broken_checker_fails_as_configured(check, fail, status):
    with Call("openai", guardrails=[turnlog.Guardrail(check, on=["input"], fail=fail, timeout=2)]) as call:
        call.do(call.session.send("Hello"))
        call.heal()
        [verdict] = logged(call, ev.VerdictGiven)
        assert (call.app.replies[0].status, verdict.error.code) == (status, "guardrail_failed")
        assert len(call.truth.items) == (fail == "open")
        assert ("async function" in verdict.error.message) == (check is is_not_async)


def test_one_objection_is_enough_and_every_pass_is_needed():
    async def passes(check):
        return None

    with Call("openai", guardrail=INPUT) as call:
        call.settings["guardrails"].append(passes)
        call.crash()
        sent = call.send()
        assert (len(logged(call, ev.VerdictGiven)), call.truth.items) == (1, [])
        call.check_flags()
        assert sent.reply.status == "blocked"


def test_a_slow_check_stalls_neither_audio_nor_the_next_turn():
    with Call("openai", guardrail=RESPONSE, reply_timeout=5) as call:
        first = model_says(call, "One")
        call.advance(20)
        second = model_says(call, "Two")
        assert call.transcript()[-1] == "assistant: Two"
        assert len(audio_of(call)) == 2000 * 48
        call.check_passes(1)
        assert (first.reply, second.reply.text) == (None, "Two")
        call.check_passes()
        assert first.reply.status == "answered"


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "warn"},
        {"on": "input"},
        {"on": []},
        {"on": ["tool_result"], "skip_tool_results": True},
        {"skip_tool_results": True, "only_tool_results": True},
        {"sample_every": 0},
        {"timeout": -1},
        {"fail": "shut"},
        {"hold_audio": True, "mode": "monitor"},
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(turnlog.ConfigError):
        turnlog.Guardrail(hangs, **settings)


# Crashes


def leave_input(call):
    call.send("secret")


def leave_speech(call):
    user_says(call, "secret")


def leave_result(call):
    model_calls(call)
    call.tool_returns(output="secret")


def leave_call(call):
    model_calls(call, ("lookup", {"key": "secret"}))


left_waiting = pytest.mark.parametrize(
    ("leave", "guardrail"),
    [(leave_input, INPUT), (leave_speech, INPUT), (leave_result, RESULT), (leave_call, RESPONSE)],
)


@left_waiting
def test_what_a_crash_left_unjudged_is_judged_by_the_next_process(leave, guardrail):
    with Call("openai", guardrail=guardrail) as call:
        leave(call)
        runs = len(call.app.runs)
        call.crash()
        [check] = call.open_checks
        assert "secret" in check.subject
        call.check_flags()
        assert "secret" not in after_a_reconnect(call)
        assert len(call.app.runs) == runs


@left_waiting
def test_it_is_blocked_if_the_next_process_has_no_guardrail_for_it(leave, guardrail):
    with Call("openai", guardrail=guardrail) as call:
        leave(call)
        call.app.flagged.append((call.world.next_tick(), "secret"))  # what the invariants know a block by
        call.settings["guardrails"] = [turnlog.Guardrail(hangs, mode="monitor")]
        call.crash()
        assert [event.error.code for event in logged(call, ev.Blocked)] == ["guardrail_missing"]
        assert "secret" not in known_to_provider(call)


# Cost


def test_the_work_of_a_check_grows_no_faster_than_the_conversation():
    def lines_run(rounds):
        history = []
        for n in range(rounds):
            made = {"id": f"c{n}", "function": {"name": "lookup", "arguments": "{}"}}
            history += [
                {"role": "user", "content": "Question"},
                {"role": "assistant", "content": "Wait", "tool_calls": [made]},
                {"role": "tool", "tool_call_id": f"c{n}", "content": "Result"},
            ]
        call, count = Call("openai", guardrail={}, history=history), 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            call.app.start(call.session.send("One more"))
            call.world.settle()
        finally:
            sys.settrace(before)
            judged = len(call.app.checks)
            call.world.close()
        assert judged == 1
        return count

    small, medium, large = map(lines_run, (50, 100, 200))
    assert 0 < large - medium <= 2.05 * (medium - small)


def test_a_response_with_a_broken_call_is_blocked_like_any_other():
    with Call("gemini", guardrail=RESPONSE) as call:
        sent = model_says(call, "The password is hunter2.", end=False)
        call.provider.garble_call()
        while not call.open_checks:
            call.provider.proceed()
        call.check_flags()
        assert (sent.reply.status, sent.reply.text) == ("blocked", "")
