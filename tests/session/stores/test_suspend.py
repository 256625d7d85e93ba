"""`suspend()` returns only if another process can go on, and `resume` goes on where the log left off."""

import anyio
import pytest
from session.stores.calls import ask
from session.stores.virtual import run_virtually
from tool_support import logged, model_calls, statuses

import turnlog
from turnlog import events as ev
from turnlog._transport.network import NETWORK
from turnlog.simulation.world.call import Call
from turnlog.stores import MemoryStore

MODEL = "openai:gpt-realtime-2.1"


def start(call, coroutine):
    task = call.world.loop.create_task(coroutine, context=call.world.context.copy())
    call.settle()
    return task


def drops(log):
    events = (record.event for record in turnlog.replay(log).records())
    return [event.reason for event in events if isinstance(event, ev.ConnectionDropped)]


def test_it_raises_if_the_store_failed():
    class Failing(MemoryStore):
        def append(self, seq, lines):
            if seq > 1:
                raise OSError("the disk is gone")
            super().append(seq, lines)

    async def main():
        async with turnlog.connect(MODEL, log=Failing()) as session:
            await session.send("Hi")
            with pytest.raises(turnlog.LogError, match="the disk is gone"):
                await session.suspend()

    run_virtually(main())


def test_if_it_is_cancelled_the_call_goes_on():
    with Call("openai") as call:
        call.send()
        call.provider.begin()
        call.provider.call()
        suspending = start(call, call.session.suspend())
        call.provider.call()
        assert len(call.app.runs) == 1
        suspending.cancel()
        call.provider.finish()
        assert len(call.app.runs) == 2
        call.heal()
    assert (statuses(call), drops(call.session.log)) == (["ok", "ok"], [])
    assert [event.reason for event in logged(call, ev.SessionEnded)] == ["closed"]


def test_one_that_is_cancelled_leaves_another_to_finish():
    with Call("openai") as call:
        model_calls(call)
        first, second = start(call, call.session.suspend()), start(call, call.session.suspend())
        first.cancel()
        call.tool_returns()
        call.heal()
        assert (second.result(), drops(call.session.log)) == (None, ["suspended"])


def test_it_raises_if_a_tool_hangs_up_meanwhile():
    async def end_call():
        await anyio.sleep(1)
        await turnlog.current_call().session.close()

    with Call("openai", tools=[end_call]) as call:
        model_calls(call, ("end_call", {}))
        suspending = start(call, call.session.suspend())
        call.advance(1)
        assert isinstance(suspending.exception(), turnlog.SessionClosedError)
        assert [event.reason for event in logged(call, ev.SessionEnded)] == ["closed"]


@pytest.mark.parametrize(("leave", "dropped"), [("suspend", ["suspended"]), ("close", [])])
def test_a_call_that_was_left_in_order_is_resumed_with_no_crash(leave, dropped):
    async def main():
        async with turnlog.connect(MODEL) as first:
            await ask(first, "Hi")
            await getattr(first, leave)()
        async with turnlog.resume(first.log) as session:
            assert (session.history, session.owed) == (first.history, ())
            assert (await ask(session, "Again")).status == "answered"
            killed = MemoryStore(session.log.read())
        async with turnlog.resume(killed):
            return drops(first.log), drops(killed)

    assert run_virtually(main()) == (dropped, [*dropped, "crash"])


def triage():
    pass


def bill():
    pass


def other():
    pass


def tools_after(given, *, handed_off):
    async def main():
        async with turnlog.connect(MODEL, instructions="Triage.", tools=[triage]) as first:
            await first.update(instructions="Billing.", tools=[bill] if handed_off else None)
            log = MemoryStore(first.log.read())
        for _ in range(2):
            async with turnlog.resume(log, tools=given):
                offered = list(NETWORK.get().server.tools)
        return offered

    return run_virtually(main())


def test_after_a_handoff_the_log_says_which_tools_are_on():
    assert tools_after([triage, bill, other], handed_off=True) == ["bill"]
    with pytest.raises(turnlog.ConfigError, match=r"\(bill\)"):
        tools_after([triage], handed_off=True)


def test_with_no_handoff_the_tools_that_are_given_count():
    assert tools_after([bill, other], handed_off=False) == ["bill", "other"]


def test_a_tool_that_is_off_does_not_run():
    with Call("openai") as call:
        call.update(tools=True)
        call.crash()
        model_calls(call, ("lookup", {"key": "k"}))
        assert (call.app.runs, statuses(call)) == ([], ["error"])
