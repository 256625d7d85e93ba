"""No tool, and no model that calls tools, can hold up a call, its neighbours or its process."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
from tool_support import begin, everywhere, finish, model_calls, on_real_loop, outcomes, run_once, statuses

import turnlog
from turnlog import events as ev
from turnlog._tools.runner import CLEANUP_SECONDS
from turnlog.core.limits import TOOL_ROUNDS
from turnlog.core.log.values import Clock, Request
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections
from turnlog.simulation.world.call import Call


@pytest.mark.anyio
async def test_slow_sync_tools_starve_neither_another_call_nor_the_apps_threads():
    release, begun = threading.Event(), threading.Semaphore(0)

    def slow(n: int) -> None:
        begun.release()
        release.wait(30)

    def instant() -> str:
        return "at once"

    try:
        async with on_real_loop(tools=[slow]) as busy:
            await busy.session.send("Go")
            await busy.respond(calls=[("slow", {"n": n}) for n in range(50)])
            with anyio.fail_after(10):
                for _ in range(50):
                    await anyio.to_thread.run_sync(begun.acquire, True, 10, abandon_on_cancel=True)
            async with on_real_loop(tools=[instant]) as call:
                await call.session.send("Go")
                await call.respond(calls=[("instant", {})])
                await call.until(lambda: outcomes(call))
    finally:
        release.set()
    assert outcomes(call) == [("ok", "at once")]


@pytest.mark.parametrize("no_thread", ["refused", "late"])
def test_a_tool_that_never_began_is_not_run(no_thread):
    runs, late = [], []

    async def in_thread(function, limiter=None):
        late.append(function)
        if no_thread == "refused":
            raise RuntimeError("can't start new thread")
        await anyio.sleep_forever()

    with Call("openai", tools=[turnlog.Tool(lambda: runs.append(1), name="pay", timeout=2)]) as call:
        call.world.in_thread = in_thread
        model_calls(call, ("pay", {}))
        call.advance(2)
        late[0]()
        assert (statuses(call), runs) == (["not_run"], [])


@pytest.mark.parametrize("ending", ["timeout", "hang-up"])
def test_a_cancelled_tool_can_await_its_cleanup(ending):
    steps = []

    @turnlog.tool(timeout=2)
    async def transfer():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(1)
            steps.append("rolled back")

    with Call("openai", tools=[transfer]) as call:
        model_calls(call, ("transfer", {}))
        call.advance(2) if ending == "timeout" else call.close()
        assert (statuses(call), steps, call.app.ended) == (
            ["timed_out" if ending == "timeout" else "cancelled"],
            [],
            False,
        )
        call.advance(1.1)
        assert (steps, call.app.ended) == (["rolled back"], ending == "hang-up")


def test_a_tool_that_ignores_cancellation_holds_up_neither_its_timeout_nor_the_close():
    @turnlog.tool(timeout=2)
    async def stubborn():
        for _ in range(3):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)

    with Call("openai", tools=[stubborn]) as call:
        model_calls(call, ("stubborn", {}))
        call.advance(2)
        assert statuses(call) == ["timed_out"]
        call.close()
        call.advance(CLEANUP_SECONDS)
        assert call.app.ended


@pytest.mark.anyio
async def test_a_tool_that_awaits_a_thread_keeps_its_timeout():
    release = threading.Event()

    @turnlog.tool(timeout=0.01)
    async def query():
        await anyio.to_thread.run_sync(release.wait, 30)

    try:
        with anyio.fail_after(10):
            async with on_real_loop(tools=[query]) as call:
                await call.session.send("Go")
                await call.respond(calls=[("query", {})])
                await call.until(lambda: outcomes(call))
    finally:
        release.set()
    assert statuses(call) == ["timed_out"]


HUNG = """
import asyncio, threading, turnlog
from tool_support import on_real_loop, statuses

async def main():
    begun, loop = asyncio.Event(), asyncio.get_running_loop()

    def hang():
        loop.call_soon_threadsafe(begun.set)
        threading.Event().wait()

    async with on_real_loop(tools=[hang]) as call:
        await call.session.send("Go")
        await call.respond(calls=[("hang", {})])
        await begun.wait()
    print(*statuses(call))

asyncio.run(main())
"""


def test_a_sync_tool_that_hangs_lets_the_process_exit():
    done = subprocess.run([sys.executable, "-c", HUNG], cwd=Path(__file__).parents[1], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"cancelled\n", b"")


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_a_tool_hangs_up_once_the_goodbye_has_played(provider):
    async def end_call():
        await turnlog.current_call().session.wait_for_playback()
        await turnlog.current_call().session.close()

    with Call(provider, tools=[end_call]) as call:
        call.send()
        call.provider.begin()
        call.provider.say("Goodbye for now", 2000)
        call.provider.call([("end_call", {})])
        finish(call)
        call.advance(1.9)
        assert not call.app.ended
        call.advance(0.2)
        assert (call.app.ended, statuses(call)) == (True, ["ok"])
        assert "cut" not in [entry.kind for entry in call.session.history]


@pytest.mark.parametrize("returns_after", [0, 0.05])
def test_a_task_that_a_tool_spawns_can_wait_for_the_reply(returns_after):
    waits = []

    async def transfer():
        waits.append(asyncio.create_task(turnlog.current_call().session.wait_for_reply()))
        await asyncio.sleep(returns_after)

    with Call("openai", tools=[transfer]) as call:
        sent = model_calls(call, ("transfer", {}))
        call.heal()
        assert (waits[0].result().status, waits[0].result().text) == ("answered", sent.reply.text)


def rounds_until_it_stops(call):
    rounds = 0
    while (
        rounds < 2 * TOOL_ROUNDS and {"begin", "backend_begin"} & {*call.server.possible_moves()} and call.session.owed
    ):
        begin(call)
        if "call" not in call.server.possible_moves():
            break
        call.provider.call([("again", {})])
        finish(call)
        call.advance(0.3)
        rounds += 1
    return rounds


@everywhere
def test_a_model_that_calls_tools_without_end_is_stopped(provider):
    runs = []

    async def again():
        runs.append(1)

    with Call(provider, tools=[again]) as call:
        sent = call.send()
        assert rounds_until_it_stops(call) <= TOOL_ROUNDS + 3
        call.heal()
        assert len(runs) == TOOL_ROUNDS
        assert sent.reply.status == "answered" or sent.reply.error.code == "too_many_tool_rounds"
        model_calls(call, ("again", {}))
        assert len(runs) == TOOL_ROUNDS + 1


def test_a_model_that_was_left_without_a_result_answers_the_next_question():
    async def again():
        pass

    with Call("gemini:gemini-2.5-flash-native-audio-latest", tools=[again]) as call:
        call.send()
        for _ in range(TOOL_ROUNDS + 3):
            call.provider.begin()
            call.provider.call([("again", {})])
            call.advance(0.3)
        sent = call.send()
        call.heal()
        assert sent.reply.status == "answered"


def test_a_model_that_repeats_one_call_id_without_end_is_stopped():
    ledger = Ledger(Clock(), state := Projections())
    question = cause = ledger.queue(Request(), True)
    for number in range(TOOL_ROUNDS + 2):
        assert question not in state.obligations.settled
        ledger.record(ev.ResponseStarted(id := f"resp_{number}", (cause,)))
        ledger.record(ev.CallAssembled(id, "call_0", "again", {}))
        ledger.record(ev.ResponseEnded(id, "completed", (cause,)))
        ledger.finish_call(cause := "call_0", "ok", None)
    assert state.obligations.settled[question].error.code == "too_many_tool_rounds"
    assert not state.causes()


def test_a_model_that_is_past_its_rounds_is_told_to_answer_and_can():
    async def again():
        pass

    with Call("gemini", tools=[again]) as call:
        sent = call.send()
        for _ in range(TOOL_ROUNDS + 1):
            call.provider.begin()
            call.provider.call([("again", {})])
            call.advance(0.3)
        call.heal()
        assert (sent.reply.status, statuses(call)) == ("answered", ["ok"] * TOOL_ROUNDS + ["not_run"])
        assert "answer the user in words" in outcomes(call)[-1][1]["error"]


@pytest.mark.parametrize(
    ("raised", "told"),
    [
        ("cannot reach postgres://app:hunter2@db/clinic", "cannot reach postgres://[key]@db/clinic"),
        ("dsn was host=db password=hunter2 port=5432", "dsn was host=db password=[key] port=5432"),
        ("403 for https://crm.test/v1?id=7&api_key=hunter2", "403 for https://crm.test/v1?id=7&api_key=[key]"),
        ("sent {'Authorization': 'Bearer hunter2'}", "sent {'Authorization': [key]}"),
        ("refused Bearer hunter2 twice", "refused Bearer [key] twice"),
        ("no bearer token was sent", "no bearer token was sent"),
        ("the key simulated-key is wrong", "the key [key] is wrong"),
        ("the password is too short, and no token was found", "the password is too short, and no token was found"),
    ],
)
def test_credentials_are_taken_out_of_a_tools_error(raised, told):
    def query():
        raise OSError(raised)

    assert run_once(query, {}) == ("error", {"error": f"OSError: {told}"})


@pytest.mark.parametrize(
    ("error", "told"), [(OSError("table patients"), "The tool failed."), (turnlog.ToolError("No slot."), "No slot.")]
)
def test_with_errors_hidden_the_model_gets_only_what_is_meant_for_it(error, told):
    def query():
        raise error

    with Call("openai", tools=[query], hide_tool_errors=True) as call:
        model_calls(call, ("query", {}))
        assert outcomes(call) == [("error", {"error": told})]
