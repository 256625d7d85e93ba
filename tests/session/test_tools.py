"""Running tools through a real session."""

import asyncio
import dataclasses
import functools
import threading

import anyio
import anyio.from_thread
import pytest
from tool_support import (
    add,
    begin,
    everywhere,
    logged,
    model_calls,
    on_real_loop,
    outcomes,
    results_received,
    run_once,
    statuses,
    taking,
)

import turnlog
from turnlog import events as ev
from turnlog.core import limits
from turnlog.simulation.findings import script as do
from turnlog.simulation.world.call import Call


@everywhere
def test_calls_run_side_by_side_and_one_answer_follows(provider):
    with Call(provider) as call:
        sent = model_calls(call, *[("lookup", {"key": key}) for key in "abc"])
        assert [run.key for run in call.open_runs] == ["a", "b", "c"]
        for which in (2, 0, 0):
            call.tool_returns(which)
        call.heal()
        assert (sent.reply.status, len(sent.reply.tool_calls), len(results_received(call))) == ("answered", 3, 3)
        assert len([response for response in call.truth.responses if response.words]) == 1


@everywhere
def test_a_tool_that_takes_too_long_is_cancelled(provider):
    with Call(provider, tool={"timeout": 20}, reply_timeout=5) as call:
        sent = model_calls(call)
        call.advance(20)
        assert call.app.runs[0].outcome.cancelled()
        call.heal()
        assert (statuses(call), sent.reply.status) == (["timed_out"], "answered")
        assert "may or may not" in results_received(call)[0]


@everywhere
def test_an_exception_goes_to_the_model_and_the_logger(provider, monkeypatch):
    logged = []  # not caplog: pytest cannot pass a lone surrogate from a worker to its report
    monkeypatch.setattr("turnlog._runtime.logger.logger.callHandlers", logged.append)

    def fail():
        raise TimeoutError("no \ud800 stock " + "!" * 9000)

    status, output = run_once(fail, {}, provider)
    assert (status, output["error"][:25], len(output["error"])) == ("error", "TimeoutError: no ? stock ", 2000)
    assert logged[0].exc_text.endswith("in fail\nTimeoutError")


def test_a_tool_that_awaits_a_cancelled_task_has_failed():
    async def stumble():
        task = asyncio.ensure_future(asyncio.sleep(9))
        task.cancel()
        await task

    assert run_once(stumble, {})[0] == "error"


@pytest.mark.parametrize(
    ("arguments", "cause"), [({}, "`a`"), ({"a": "many"}, "$.a"), ({"a": 1.5}, "$.a"), ({"a": 1, "c": 2}, "`c`")]
)
def test_bad_arguments_are_explained_to_the_model(arguments, cause):
    status, output = run_once(add, arguments)
    assert (status, cause in output["error"]) == ("error", True)


def test_an_arguments_own_validation_cannot_end_the_session():
    @dataclasses.dataclass
    class Seat:
        row: str

        def __post_init__(self):
            raise LookupError(f"no row {self.row}")

    status, output = run_once(taking(Seat), {"choice": {"row": "Z"}})
    assert (status, "no row Z" in output["error"]) == ("error", True)


@everywhere
def test_a_tool_that_does_not_exist(provider):
    with Call(provider) as call:
        sent = model_calls(call, ("invented", {}))
        call.heal()
        assert (statuses(call), sent.reply.status) == (["error"], "answered")
        assert "no tool named invented" in results_received(call)[0]


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        object,
        circular,
        lambda: "\ud800",
        lambda: "x" * limits.TEXT_CHARS,
        lambda: functools.reduce(lambda v, _: [v], range(70), 0),
    ],
    ids=["object", "circular", "surrogate", "long", "deep"],
)
def test_a_result_that_cannot_be_sent_says_that_the_tool_ran(make):
    status, output = run_once(turnlog.tool(lambda: make(), name="make"), {})
    assert (status, output["error"].startswith("The tool ran")) == ("error", True)


@everywhere
@pytest.mark.parametrize(
    ("result", "sent"),
    [
        (None, None),
        (turnlog.Verdict(False), {"flagged": False, "reason": None, "score": None}),
        ({1: (2,)}, {"1": [2]}),
    ],
)
def test_results_become_json(provider, result, sent):
    assert run_once(turnlog.tool(lambda: result, name="make"), {}, provider) == ("ok", sent)


@everywhere
def test_a_tool_can_hang_up(provider):
    async def hang_up():
        await turnlog.current_call().session.close()

    with Call(provider, tools=[hang_up]) as call:
        sent = call.send("Bye.")
        begin(call)
        call.provider.call([("hang_up", {})])
        call.advance(5)
        assert (call.app.ended, statuses(call), sent.reply.status) == (True, ["ok"], "closed")


@pytest.mark.parametrize("method", ["wait_for_reply", "suspend"])
def test_a_tool_cannot_wait_for_itself(method):
    async def wait():
        await getattr(turnlog.current_call().session, method)()

    status, output = run_once(wait, {})
    assert (status, output["error"].startswith(f"UsageError: {method}()")) == ("error", True)


def test_current_call_works_only_inside_a_tool():
    assert run_once(turnlog.tool(lambda: turnlog.current_call().name, name="who"), {}) == ("ok", "who")
    with pytest.raises(turnlog.UsageError):
        turnlog.current_call()


def test_a_call_that_gemini_sends_twice_runs_once():
    with Call("gemini") as call:
        call.send()
        begin(call)
        call.provider.call_twice()
        call.heal()
        assert (len(call.app.runs), len(results_received(call))) == (1, 1)


async def call_with_id(call, id):
    """The simulator's invariants take call ids to be unique, so these tests do without them."""
    make_id = call.server.new_id
    call.server.new_id = lambda kind: id if kind == "call" else make_id(kind)
    await call.session.send("Add.")
    await call.respond(calls=[("add", {"a": 1})])


@pytest.mark.anyio
async def test_a_call_id_that_is_used_again_gets_the_first_result():
    async with on_real_loop(tools=[add]) as call:
        for _ in range(2):
            await call_with_id(call, "call_same")
            await call.respond("Two.")
            assert (await call.reply()).text == "Two."
    assert (len(logged(call, ev.ToolStarted)), results_received(call)) == (1, ["2", "2"])


@pytest.mark.anyio
async def test_repeating_a_call_id_does_not_get_round_the_first_verdict():
    may_judge = anyio.Event()

    async def objects(check):
        await may_judge.wait()
        return "no"

    async with on_real_loop(tools=[add], guardrails=[turnlog.Guardrail(objects, on=["response"])]) as call:
        for _ in range(2):
            await call_with_id(call, "call_same")
        await call.until(lambda: logged(call, ev.Released))  # the second response, which has nothing new to judge
        may_judge.set()
        await call.until(lambda: statuses(call))
    assert (logged(call, ev.ToolStarted), statuses(call)) == ([], ["blocked"])


def test_gemini_can_cancel_a_running_tool():
    with Call("gemini", variants={"gemini": {"barge_in_spares_calls": False}}) as call:
        model_calls(call)
        call.send_audio()
        call.provider.user_starts()
        assert call.app.runs[0].outcome.cancelled()
        assert (statuses(call), results_received(call)) == (["cancelled"], [])


@pytest.mark.parametrize(("idempotent", "runs", "status"), [(False, 1, "unknown"), (True, 2, "ok")])
def test_after_a_crash_only_an_idempotent_tool_runs_again(idempotent, runs, status):
    with Call("openai", tool={"idempotent": idempotent}) as call:
        model_calls(call)
        call.crash()
        call.heal()
        assert ([run.subject for run in call.app.runs], statuses(call)) == ([call.app.runs[0].subject] * runs, [status])


def test_update_changes_the_tools_for_later_calls():
    with Call("openai") as call:
        call.do(call.session.update(tools=[add]))
        model_calls(call, ("add", {"a": 1}), ("lookup", {"key": "k"}))
        assert (list(call.server.tools), sorted(statuses(call))) == (["add"], ["error", "ok"])


# Real threads


@pytest.mark.anyio
async def test_sync_tools_run_in_threads_side_by_side():
    both_running = threading.Barrier(2, timeout=10)

    def meet():
        both_running.wait()
        return turnlog.current_call().id

    async with on_real_loop(tools=[meet]) as call:
        await call.session.send("Meet.")
        await call.respond(calls=[("meet", {})] * 2)
        await call.respond("Met.")
        reply = await call.reply()
    assert sorted(results_received(call)) == sorted(made.call_id for made in reply.tool_calls)


@pytest.mark.anyio
async def test_a_sync_tool_that_hangs_is_left_behind():
    may_end = threading.Event()
    try:
        async with on_real_loop(tools=[turnlog.tool(lambda: may_end.wait(), name="hang", timeout=0.01)]) as call:
            await call.session.send("Hang.")
            await call.respond(calls=[("hang", {})])
            await call.respond("Sorry.")
            assert ((await call.reply()).text, statuses(call)) == ("Sorry.", ["timed_out"])
    finally:
        may_end.set()


@pytest.mark.anyio
async def test_a_sync_tool_can_hang_up():
    def hang_up():
        anyio.from_thread.run(turnlog.current_call().session.close)

    async with on_real_loop(tools=[hang_up]) as call:
        await call.session.send("Bye.")
        await call.respond(calls=[("hang_up", {})])
        assert (await call.reply()).status == "closed"


# GPT-Live's delegate=


def delegating(call, words):
    call.send_audio()
    call.provider.user_starts(words)
    call.provider.user_stops()
    call.provider.delegate()
    wait = call.wait()
    call.heal()
    return wait.reply


def test_the_delegate_gets_the_conversation_and_its_answer_is_spoken():
    seen = []

    async def handler(messages):
        seen.append(messages)
        return "r9x"

    with Call("gpt-live", tools=[], delegate=handler) as call:
        reply = delegating(call, "Where is my order?")
        delegating(call, "And the other?")
        assert seen[0] == [{"role": "user", "content": "Where is my order?"}]
        assert [message["role"] for message in seen[1]] == ["user", "assistant", "user"]
        assert (reply.status, outcomes(call)) == ("answered", [("ok", "r9x")] * 2)
        assert sum("r9x" in item.text for item in call.truth.items) == 2


def test_a_delegate_that_raises_does_not_leave_the_caller_in_silence():
    async def handler(messages):
        raise ConnectionError("the agent is down")

    with Call("gpt-live", tools=[], delegate=handler) as call:
        assert (delegating(call, "Where is my order?").status, statuses(call)) == ("answered", ["error"])
        assert "the agent is down" in outcomes(call)[0][1]["error"]
        assert "the agent is down" not in str(call.truth.items)  # the voice would read it out


@pytest.mark.parametrize("result", [None, "", " "])
def test_a_delegate_that_returns_no_text_is_told_to_the_voice_in_words(result):
    async def handler(messages):
        return result

    with Call("gpt-live", tools=[], delegate=handler) as call:
        assert (delegating(call, "Cancel my order.").status, statuses(call)) == ("answered", ["ok"])
        assert "nothing to report" in str(call.truth.items) and "null" not in str(call.truth.items)


@pytest.mark.parametrize("drops_first", [False, True])
def test_nor_does_a_later_connection_get_the_error(drops_first):
    with Call("gpt-live", delegate=True) as call:
        do.talk(call)
        call.provider.delegate()
        call.advance(0.5)
        call.drop() if drops_first else None
        call.tool_raises()
        call.heal()
        call.drop()
    error = outcomes(call)[0][1]["error"].split()[-1]
    assert "could not be completed" in str(call.truth.conversations[-1]) and error not in str(call.truth.items)


def test_a_typed_question_that_is_delegated_waits_past_the_filler_for_its_answer():
    with Call("gpt-live", delegate=True) as call:
        asked = call.send()
        call.advance(0.2)
        do.play(call, "delegate begin")
        call.provider.say("One moment.")
        call.provider.finish()
        call.advance(10)
        assert asked.reply is None
        call.tool_returns()
        call.provider.begin()
        call.provider.say("It has shipped.")
    assert (asked.reply.status, asked.reply.text) == ("answered", "It has shipped.")


def test_an_update_does_not_ask_for_a_backend_in_place_of_the_delegate():
    with Call("gpt-live", delegate=True, instructions="Be brief.") as call:
        do.start_talking(call)  # so the second update finds the first connection still there
        call.do(call.session.update(instructions="Be kind."))
        call.do(call.session.update(instructions="Be brief."))
    assert call.truth.refusals == [] and "Be brief." in call.server.instructions


def test_a_delegate_excludes_tools_and_other_providers():
    async def handler(messages):
        return ""

    with pytest.raises(turnlog.ConfigError, match="one or the other"):
        Call("gpt-live", delegate=handler)
    with pytest.raises(turnlog.UnsupportedError, match="delegate"):
        Call("openai", tools=[], delegate=handler)
