"""The journal in front of a store that is slow, down or broken, on virtual time."""

import errno
from contextlib import asynccontextmanager

import anyio
import pytest
import trio.testing

from turnlog import LogConflictError, LogError, Record, events
from turnlog._runtime.journal import BACKLOG_BYTES, BATCH_SECONDS, OUTAGE_SECONDS, Journal
from turnlog._transport.network import Network
from turnlog.core.log.records import LogReader, header_line
from turnlog.stores import MemoryStore

pytestmark = pytest.mark.anyio
ROUND_TRIP = 0.01


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


class SlowNetwork(Network):
    async def in_thread(self, function, limiter=None):
        await anyio.sleep(ROUND_TRIP)
        return function()


class Rig:
    """A journal, and the store behind it."""

    def __init__(self, remote, tasks):
        self.remote, self.calls, self.errors = remote, [], []
        self.failure, self.stores_before_failing = None, False
        self._memory, self._length = MemoryStore(), 0
        self._memory.create(header_line(0, "model"))
        self.journal = Journal(self, SlowNetwork(), tasks.start_soon, self.errors.append)

    def __str__(self):
        return "rig"

    def append(self, seq, lines):
        self.calls.append(len(lines))
        if not self.failure or self.stores_before_failing:
            self._memory.append(seq, lines)
        if self.failure:
            raise self.failure

    def sync(self):
        self.calls.append("sync")

    def add(self, count=1, text="x"):
        for _ in range(count):
            self.journal.add([Record(self._length, 0, events.TextGenerated("r", text))])
            self._length += 1

    @property
    def stored(self):
        return len(list(LogReader(self._memory.read(), "rig")))


@asynccontextmanager
async def rigged(remote):
    async with anyio.create_task_group() as tasks:
        yield Rig(remote, tasks)


async def test_a_local_store_has_each_record_at_once():
    async with rigged(remote=False) as rig:
        rig.add(3)
        assert rig.stored == 3


async def test_a_remote_store_is_given_batches():
    async with rigged(remote=True) as rig:
        rig.add(40)
        await anyio.sleep(BATCH_SECONDS + ROUND_TRIP / 2)
        rig.add(2)  # while the first batch is on its way
    assert (rig.calls, rig.stored) == ([40, 2], 42)


@pytest.mark.parametrize("remote", [False, True])
async def test_tools_that_start_together_share_a_sync_and_a_later_one_has_its_own(remote):
    async with rigged(remote) as rig:
        rig.add(3)
        async with anyio.create_task_group() as tools:
            for _ in range(3):
                tools.start_soon(rig.journal.make_durable)
        assert (rig.stored, rig.calls.count("sync")) == (3, 1)
        rig.add()
        assert await rig.journal.make_durable()
        assert rig.calls[-2:] == [1, "sync"]


@pytest.mark.parametrize("stores_before_failing", [False, True])
@pytest.mark.parametrize("remote", [False, True])
async def test_an_outage_within_the_limit_loses_and_repeats_nothing(remote, stores_before_failing):
    async with rigged(remote) as rig:
        rig.failure, rig.stores_before_failing = OSError("down"), stores_before_failing
        for _ in range(OUTAGE_SECONDS - 2):
            rig.add()
            await anyio.sleep(1)
        rig.failure = None
    assert (rig.stored, rig.errors) == (OUTAGE_SECONDS - 2, [])


@pytest.mark.parametrize("remote", [False, True])
async def test_a_longer_outage_ends_in_one_error_with_the_cause(remote):
    async with rigged(remote) as rig:
        rig.failure = OSError(errno.ENOSPC, "No space left on device")
        rig.add(2)
        assert not await rig.journal.make_durable()
        assert anyio.current_time() == pytest.approx(OUTAGE_SECONDS)
        rig.failure = None
        rig.add()  # it would leave a gap
    assert list(map(str, rig.errors)) == [
        "Cannot write the log rig: No space left on device. 2 records may be missing from it."
    ]
    assert rig.stored == 0


async def test_the_backlog_is_bounded():
    async with rigged(remote=True) as rig:
        rig.add(63, "x" * (BACKLOG_BYTES // 64))
        assert not rig.errors
        rig.add(1, "x" * (BACKLOG_BYTES // 64))
        assert "does not answer" in str(rig.errors[0])


@pytest.mark.parametrize("failure", [LogConflictError("taken over"), KeyError("a fault in the store")])
@pytest.mark.parametrize("remote", [False, True])
async def test_any_other_failure_is_final_at_once(remote, failure):
    async with rigged(remote) as rig:
        rig.failure = failure
        rig.add()
        assert not await rig.journal.make_durable()
    (error,) = rig.errors
    assert isinstance(error, LogError)
    assert failure in (error, error.__cause__)
    assert rig.calls == [1]
