"""One call and two sessions: a suspension, a takeover, and a second writer that is refused."""

import anyio
import pytest
from session.stores.calls import ask, kinds, next_event, open_line, results, until_it_ends, until_stored

import turnlog
from turnlog.stores import MemoryStore

pytestmark = pytest.mark.anyio


@pytest.fixture
async def line():
    async with open_line() as line:
        yield line


class Till:
    """Its tool waits until it is let go."""

    def __init__(self, held=False):
        self.runs, self.entered, self.let_go = [], anyio.Event(), anyio.Event()
        if not held:
            self.let_go.set()

    async def charge(self):
        self.runs.append(turnlog.current_call().id)
        self.entered.set()
        await self.let_go.wait()
        return "charged"


@pytest.mark.parametrize("kind", ["file", "redis", "cluster"])
async def test_suspend_lets_a_running_tool_finish_and_the_next_worker_gives_its_answer(line, new_log, kind):
    log, till = new_log(kind), Till(held=True)
    async with line.connect(log, tools=[till.charge]) as first, anyio.create_task_group() as group:
        await first.send("Please charge me.")
        await till.entered.wait()
        group.start_soon(first.suspend)
        await anyio.wait_all_tasks_blocked()
        till.let_go.set()
    assert "session.ended" not in kinds(log)

    async with line.resume(log, tools=[till.charge]) as second:
        assert (await second.wait_for_reply()).text == "The result is: charged"
    assert len(till.runs) == 1
    assert results(second) == [("charge", "ok")]
    assert second.history[: len(first.history)] == first.history
    assert turnlog.replay(log).history == second.history


async def test_an_approval_that_was_open_at_suspension_is_decided_on_the_next_worker(line, new_log):
    log, till = new_log("redis"), Till()
    tools = [turnlog.tool(till.charge, approval=True)]
    async with line.connect(log, tools=tools) as first:
        records = first.events()
        await first.send("Please charge me.")
        request = await next_event(records, "call.approval_requested")
        await first.suspend()
    assert till.runs == []

    async with line.resume(log, tools=tools) as second:
        await second.approve(request.call_id)
        assert (await second.wait_for_reply()).text == "The result is: charged"
    assert till.runs == [request.call_id]


async def test_a_second_writer_of_a_file_is_refused_and_the_call_goes_on(line, new_log):
    async with line.connect(log := new_log("file")) as session:
        for second, message in [(line.resume(log), "Another session is writing"), (line.connect(log), "exists")]:
            with pytest.raises(turnlog.LogConflictError, match=message):
                await second.__aenter__()
        assert (await ask(session, "Hello")).text == "You said: Hello"
    assert turnlog.replay(log).history == session.history


@pytest.mark.parametrize("kind", ["redis", "cluster"])
async def test_a_fenced_writer_runs_no_further_tool(line, new_log, kind):
    log, old_till, new_till = new_log(kind), Till(), Till()
    async with line.connect(log, tools=[turnlog.tool(old_till.charge, approval=True)]) as old:
        records = old.events()
        await old.send("Please charge me.")
        request = await next_event(records, "call.approval_requested")
        await until_stored(log, "call.approval_requested", "response.ended")

        # The old session has nothing to write, so it does not know of the takeover when its tool is approved.
        async with line.resume(log, tools=[turnlog.tool(new_till.charge, approval=True)]) as new:
            await old.approve(request.call_id)
            with pytest.raises(turnlog.LogConflictError, match="taken over"):
                await old.wait_for_reply()
            await new.approve(request.call_id)
            assert (await new.wait_for_reply()).text == "The result is: charged"
    assert (old_till.runs, new_till.runs) == ([], [request.call_id])
    assert turnlog.replay(log).history == new.history
    assert kinds(log).count("session.ended") == 1


async def test_a_tool_that_is_running_at_a_takeover_has_an_unknown_outcome(line, new_log):
    log, till = new_log("redis"), Till(held=True)
    async with line.connect(log, tools=[till.charge]) as old:
        await old.send("Please charge me.")
        await till.entered.wait()
        async with line.resume(log, tools=[till.charge]) as new:
            records = old.events()
            till.let_go.set()
            with pytest.raises(turnlog.LogConflictError, match="taken over"):
                await until_it_ends(records)
            assert "may or may not have taken effect" in (await new.wait_for_reply()).text
    assert len(till.runs) == 1
    assert results(turnlog.replay(log)) == [("charge", "unknown")]


async def test_a_refused_resume_does_not_fence_the_live_writer(line, new_log):
    async with line.connect(log := new_log("redis"), tools=[Till().charge]) as session:
        await ask(session, "Please charge me.")
        with pytest.raises(turnlog.ConfigError, match="Pass them as tools="):
            await line.resume(log).__aenter__()
        assert (await ask(session, "Hello")).text == "You said: Hello"
    assert turnlog.replay(log).history == session.history


@pytest.mark.parametrize("kind", ["memory", "file", "redis"])
async def test_a_refused_resume_does_not_close_the_live_writer_s_store(line, new_log, kind):
    async with line.connect(MemoryStore() if kind == "memory" else new_log(kind)) as session:
        with pytest.raises(turnlog.LogConflictError):
            await line.resume(session.log).__aenter__()
        assert (await ask(session, "Hello")).text == "You said: Hello"
    assert turnlog.replay(session.log).history == session.history
