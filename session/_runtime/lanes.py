"""Lets all the calls whose logs are on one server share a few threads, and their round trips.

Each server, or node of a cluster, has a lane of its own, so one that is slow holds up no other. A lane's tasks belong
to no session: any session may end while others wait for the same round trip.
"""

import functools
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeGuard, TypeVar

import anyio
from anyio.lowlevel import RunVar

from turnlog._transport.backend import Backend, Flag, current_backend
from turnlog._transport.network import Network

T = TypeVar("T")

BATCH_SECONDS = 0.05
OUTAGE_SECONDS = 30
THREADS = 4  # of a lane for each of: opening logs, writing one alone, and syncing. Its batches take one more
_SYNC_GAP_SECONDS = 1 / THREADS  # a sync can wait a second for the disk, and no tool should wait for two
_SLOW_FAILURE_SECONDS = 0.1


class Shared(Protocol):
    """A store that can do its work together with others of its node. Its `close` never waits."""

    @property
    def node(self) -> Hashable: ...

    @classmethod
    def append_together(cls, appends: Sequence[tuple[Self, int, Sequence[bytes]]]) -> list[bool]:
        """Whether each was stored. One that was not is for its own `append` to repeat, or to explain."""

    @classmethod
    def sync_together(cls, stores: Sequence[Self]) -> list[Exception | None]: ...


def is_shared(store: object) -> TypeGuard[Shared]:
    """Not an app's subclass or wrapper of one: a batch would go round its `append`, which may encrypt."""
    return "append_together" in vars(type(store))


class Writer(Protocol):
    def unstored(self) -> tuple[Any, int, Sequence[bytes]]:
        """The store, and the arguments of its `append`."""

    def batch_ended(self, stored_up_to: int | None, seconds: float) -> None: ...


@dataclass
class _Errand:
    done: Flag
    result: Any = None
    error: Exception | None = None

    async def outcome(self) -> Any:
        await self.done.wait()
        if self.error:
            raise self.error
        return self.result


@dataclass
class _Sync:
    errand: _Errand = field(init=False)
    stores: list[Shared] = field(default_factory=list)


class Lane:
    def __init__(self, network: Network, backend: Backend) -> None:
        self._network, self._backend = network, backend
        self._writers: list[Writer] = []
        self._is_batching = False
        self._threads = {purpose: anyio.Semaphore(THREADS, fast_acquire=True) for purpose in ("open", "write", "sync")}
        self._limiter = anyio.CapacityLimiter(len(self._threads) * THREADS + 1)
        self._slow_failure: OSError | None = None  # the latest
        self._next_sync: _Sync | None = None
        self._last_sync: _Errand | None = None

    def append_soon(self, writer: Writer) -> None:
        self._writers.append(writer)
        if not self._is_batching:
            self._is_batching = True
            self._backend.detach(self._append_in_batches, lambda: None)

    async def call(self, purpose: str, function: Callable[[], T]) -> T:
        """Those that wait for a thread share a slow failure. Or each would wait out the timeouts of all before."""
        threads, before = self._threads[purpose], self._slow_failure
        await threads.acquire()
        if (failure := self._slow_failure) is not before:
            threads.release()
            raise OSError(str(failure))
        # The thread stays taken until it returns, even if its caller is cancelled.
        result: T = await self._begin(functools.partial(self._in_thread, function), threads.release).outcome()
        return result

    async def sync(self, store: Shared) -> None:
        if (sync := self._next_sync) is None:
            sync = self._next_sync = _Sync()
            sync.errand = self._begin(functools.partial(self._sync_together, sync), lambda: None)
        place = len(sync.stores)
        sync.stores.append(store)
        if error := (await sync.errand.outcome())[place]:
            raise error

    async def _append_in_batches(self) -> None:
        try:
            while self._writers:
                await anyio.sleep(BATCH_SECONDS)
                writers, self._writers, began = self._writers, [], self._backend.time()
                appends, stored = [writer.unstored() for writer in writers], [False] * len(writers)
                # After a failure each writer tries again alone, and learns the cause.
                with suppress(Exception), anyio.move_on_after(OUTAGE_SECONDS):
                    stored = await self._in_thread(functools.partial(appends[0][0].append_together, appends))
                seconds = self._backend.time() - began
                for writer, (_, first, lines), is_stored in zip(writers, appends, stored, strict=True):
                    writer.batch_ended(first + len(lines) if is_stored else None, seconds)
        finally:
            self._is_batching = False

    async def _sync_together(self, sync: _Sync) -> list[Exception | None]:
        if self._last_sync:
            with anyio.move_on_after(_SYNC_GAP_SECONDS):
                await self._last_sync.done.wait()
        async with self._threads["sync"]:
            self._next_sync, self._last_sync = None, sync.errand
            return await self._in_thread(functools.partial(sync.stores[0].sync_together, sync.stores))

    def _begin(self, work: Callable[[], Awaitable[Any]], on_done: Callable[[], None]) -> _Errand:
        errand = _Errand(self._backend.new_flag(), error=OSError("the event loop is shutting down"))

        async def run() -> None:
            try:
                errand.result, errand.error = await work(), None
            except Exception as error:
                errand.error = error

        def end() -> None:
            on_done()
            errand.done.set()

        self._backend.detach(run, end)
        return errand

    async def _in_thread(self, function: Callable[[], T]) -> T:
        began = self._backend.time()
        try:
            return await self._network.in_thread(function, self._limiter)
        except Exception as error:
            cause = error if isinstance(error, OSError) else error.__context__  # a reader has put it in its own words
            if isinstance(cause, OSError) and self._backend.time() - began >= _SLOW_FAILURE_SECONDS:
                self._slow_failure = OSError(str(cause))
            raise


class Lanes:
    """Those of one event loop. They last as long as some session or caller holds them."""

    def __init__(self, network: Network) -> None:
        self._network, self._backend = network, current_backend()
        self._lanes: dict[Hashable, Lane] = {}

    def of(self, store: Shared) -> Lane:
        if (lane := self._lanes.get(node := store.node)) is None:
            lane = self._lanes[node] = Lane(self._network, self._backend)
        return lane


_LANES: RunVar["weakref.WeakValueDictionary[Network, Lanes]"] = RunVar("turnlog.lanes")


def current_lanes(network: Network) -> Lanes:
    if (known := _LANES.get(None)) is None:
        _LANES.set(known := weakref.WeakValueDictionary())
    return known.get(network) or known.setdefault(network, Lanes(network))
