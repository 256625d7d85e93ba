"""Many journals whose logs are in Redis."""

import functools
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from session.stores.lines import HEADER
from session.stores.redis_servers import RedisServer, frozen, wait_until

import turnlog
from turnlog import Record, events
from turnlog._runtime.journal import Journal, call_store
from turnlog._runtime.lanes import THREADS
from turnlog._transport.network import NETWORK, Network
from turnlog.simulation import ScriptedCall
from turnlog.stores import open_store
from turnlog.stores.redis import RedisStore

pytestmark = pytest.mark.anyio


class Counting(Network):
    def __init__(self):
        self.trips, self.busy, self.most_busy, self._lock = 0, 0, 0, threading.Lock()

    async def in_thread(self, function, limiter=None):
        def counted():
            with self._lock:
                self.trips, self.busy = self.trips + 1, self.busy + 1
                self.most_busy = max(self.most_busy, self.busy)
            try:
                return function()
            finally:
                with self._lock:
                    self.busy -= 1

        return await super().in_thread(counted, limiter)


class Call:
    def __init__(self, log, tasks, opening=open_store):
        self.log, self.length, self.errors = log, 0, []
        self.journal = Journal(opening(log), NETWORK.get(), tasks.start_soon, self.errors.append)

    async def create(self):
        await call_store(self.journal.store, functools.partial(self.journal.store.create, HEADER))

    def add(self):
        self.journal.add([Record(self.length, 0, events.TextGenerated("r", self.log))])
        self.length += 1

    def is_stored(self):
        return [record.event.text for record in turnlog.replay(self.log).records()] == [self.log] * self.length


async def at_once(functions):
    outcomes = []

    async def run(function):
        try:
            outcomes.append(await function())
        except turnlog.LogError as error:
            outcomes.append(error)

    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            for function in functions:
                tasks.start_soon(run, function)
    return outcomes


@asynccontextmanager
async def calls_at(logs):
    token = NETWORK.set(network := Counting())
    async with anyio.create_task_group() as tasks:
        calls = [Call(log, tasks) for log in logs]
        assert not any(await at_once(call.create for call in calls))
        yield calls, network
    NETWORK.reset(token)


async def add_and_await(calls):
    for call in calls:
        call.add()
    await anyio.to_thread.run_sync(wait_until, lambda: all(call.is_stored() for call in calls))


@pytest.mark.parametrize(("kind", "nodes"), [("redis", 1), ("cluster", 3)])
async def test_calls_share_their_appends_and_their_syncs(new_log, kind, nodes):
    url = new_log(kind)
    async with calls_at(f"{url}-{number}" for number in range(40)) as (calls, network):
        network.trips = 0
        await add_and_await(calls)
        assert network.trips == nodes
        assert await at_once(call.journal.make_durable for call in calls) == [True] * 40
        assert network.trips <= 4 * nodes


async def test_a_log_that_was_taken_over_fails_alone(new_log):
    async with calls_at(new_log("redis") for _ in range(4)) as ([appends, syncs, *others], _):
        await add_and_await([appends, syncs, *others])
        open_store(appends.log).claim()
        appends.add()
        await add_and_await(others)
        open_store(syncs.log).claim()
        assert sorted(await at_once(call.journal.make_durable for call in [syncs, *others])) == [False, True, True]
    for call in (appends, syncs):
        assert [type(error) for error in call.errors] == [turnlog.LogConflictError]
    assert not appends.is_stored() and not any(call.errors for call in others)


async def test_a_server_that_hangs_takes_few_threads_stalls_no_other_and_loses_nothing(tmp_path, new_log):
    with RedisServer(tmp_path) as server:
        logs = [new_log("redis"), *(f"{server.url}?timeout=0.5#call-{number}" for number in range(60))]
        async with calls_at(logs) as ([healthy, *stalled], network), anyio.create_task_group() as tools:
            with frozen(server):
                for call in stalled:
                    call.add()
                for call in stalled[:30]:
                    tools.start_soon(call.journal.make_durable)
                await add_and_await([healthy])
                assert await healthy.journal.make_durable()
                # One after another, these would take a minute.
                late = [Call(f"{server.url}?timeout=0.5#late-{number}", tools) for number in range(480)]
                assert all(isinstance(error, turnlog.LogError) for error in await at_once(c.create for c in late))
            await add_and_await(stalled)
    assert network.most_busy <= 3 * THREADS + 2
    assert not any(call.errors for call in stalled)


async def test_a_node_that_hangs_stalls_no_other_node(cluster):
    async with calls_at(f"{cluster[0].url}?timeout=60#lane-{number}" for number in range(12)) as (calls, _):
        stalled = [call for call in calls if call.journal.store.node[1].endswith(f":{cluster[2].port}")]
        assert 0 < len(stalled) < len(calls)
        with frozen(cluster[2]):
            for call in stalled:
                call.add()
            await add_and_await([call for call in calls if call not in stalled])
        await add_and_await(stalled)


async def test_a_caller_that_gives_up_takes_no_other_s_sync_with_it(tmp_path):
    with RedisServer(tmp_path) as server:
        async with calls_at(f"{server.url}#call-{number}" for number in range(2)) as ([impatient, patient], _):
            await add_and_await([impatient, patient])
            async with anyio.create_task_group() as tools:
                with frozen(server):
                    tools.start_soon(patient.journal.make_durable)
                    assert not await impatient.journal.make_durable(0.1)
    assert (len(impatient.errors), patient.errors) == (1, [])


async def test_a_subclass_sees_every_append(new_log):
    class Watching(RedisStore):
        def append(self, seq, lines):
            seen.append(seq)
            super().append(seq, lines)

    seen, log = [], new_log("redis")
    async with anyio.create_task_group() as tasks:
        call = Call(log, tasks, Watching)
        await call.create()
        await add_and_await([call])
    assert seen == [0]


def test_a_scripted_call_can_have_its_log_in_redis(new_log):
    async def handler():
        async with turnlog.connect("openai:gpt-realtime-2.1", log=log) as session:
            await session.wait_for_reply(await session.send("Hello"))

    log = new_log("redis")
    with ScriptedCall() as call:
        call.autopilot()
        call.start(handler())
        call.result()
    assert turnlog.replay(log).history == call.session.history != ()
