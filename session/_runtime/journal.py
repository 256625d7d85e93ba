"""Gets records into the store without holding up audio."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast

import anyio

from turnlog._runtime.lanes import BATCH_SECONDS, OUTAGE_SECONDS, Lane, Shared, current_lanes, is_shared
from turnlog._transport.network import NETWORK, Network
from turnlog._transport.sockets import CLOSE_SECONDS
from turnlog.core import jsontext, limits
from turnlog.core.errors import LogError
from turnlog.core.log.records import Record
from turnlog.core.log.store import Store
from turnlog.stores import FileStore, MemoryStore

T = TypeVar("T")

BACKLOG_BYTES = 64 * limits.MIB


async def call_store(store: Store, function: Callable[[], T], *, reads_it_all: bool = False) -> T:
    """An app's own store is called from a thread only if it says that it is remote."""
    in_thread = store.remote or (reads_it_all and isinstance(store, FileStore | MemoryStore))
    try:
        if is_shared(store):
            lanes = current_lanes(NETWORK.get())
            return await lanes.of(store).call("open", function)
        return await NETWORK.get().in_thread(function, anyio.CapacityLimiter(1)) if in_thread else function()
    except OSError as error:
        raise LogError(f"Cannot use the log {store}: {error.strerror or error}.") from None


class Journal:
    def __init__(
        self,
        store: Store,
        network: Network,
        spawn: Callable[[Callable[[], Awaitable[None]]], None],
        fail: Callable[[LogError], None],
    ) -> None:
        self.store = store
        self._network, self._spawn, self._fail = network, spawn, fail
        self._lanes = current_lanes(network) if is_shared(store) else None
        self._backlog: list[bytes] = []
        self._backlog_bytes = 0
        self._first = 0  # the number of the first record that the store has not confirmed
        self._first_unsynced = 0
        self._flushing = False
        self._last_failure: OSError | None = None
        self.error: LogError | None = None
        self.as_stored: Callable[[Sequence[Record]], Sequence[Record]] | None = None  # for `redact=`
        # Given each record as it is stored. Unlike reactors they get the last ones too, and must add none.
        self.readers: list[Callable[[Sequence[Record]], None]] = []

    # Made when first needed: a call with a local store and no tools gets by without them.

    @functools.cached_property
    def _lock(self) -> anyio.Lock:
        return anyio.Lock(fast_acquire=True)

    @functools.cached_property
    def _threads(self) -> anyio.CapacityLimiter:
        return anyio.CapacityLimiter(1)  # its own, so that busy tools cannot starve the log

    def announce(self, records: Sequence[Record]) -> Sequence[Record]:
        """Returns them as they are to be stored."""
        if self.as_stored:
            records = self.as_stored(records)
        for read in self.readers:
            read(records)
        return records

    def add(self, records: Sequence[Record]) -> None:
        records = self.announce(records)
        if self.error:
            return None
        lines = list(map(jsontext.encode, records))
        if not self._backlog:
            self._first = records[0].seq
            if not self.store.remote:
                try:
                    self.store.append(self._first, lines)
                    self._first += len(lines)
                    return None
                except OSError as error:
                    self._last_failure = error
                except Exception as error:
                    return self._give_up(error)
        self._backlog += lines
        self._backlog_bytes += sum(map(len, lines))
        if self._backlog_bytes > BACKLOG_BYTES:
            self._give_up(self._outage())
        elif not self._flushing:
            self._flush_soon()
        return None

    async def close(self) -> None:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True), suppress(Exception):
            self.store.close() if self._lanes else await call_store(self.store, self.store.close)

    async def make_durable(self, seconds: float = OUTAGE_SECONDS) -> bool:
        """Whether all records so far are stored for good."""
        await self._flush(seconds, sync=True)
        return self.error is None

    # A lane stores the backlog along with those of other calls, and leaves any trouble to `_flush`.

    @property
    def _lane(self) -> Lane | None:
        return self._lanes.of(cast(Shared, self.store)) if self._lanes else None

    def unstored(self) -> tuple[Store, int, list[bytes]]:
        return self.store, self._first, self._backlog.copy()

    def batch_ended(self, stored_up_to: int | None, seconds: float) -> None:
        if stored_up_to is None and self._backlog:
            self._spawn(functools.partial(self._flush_alone, OUTAGE_SECONDS - seconds))
        else:
            self._confirm(stored_up_to or 0)
            self._flush_soon()

    def _flush_soon(self) -> None:
        self._flushing = bool(self._backlog)
        if self._flushing and (lane := self._lane):
            lane.append_soon(self)
        elif self._flushing:
            self._spawn(functools.partial(self._flush_alone, OUTAGE_SECONDS))

    async def _flush_alone(self, seconds: float) -> None:
        await anyio.sleep(BATCH_SECONDS)
        await self._flush(seconds, sync=False)
        self._flush_soon()

    async def _flush(self, seconds: float, *, sync: bool) -> None:
        end = self._first + len(self._backlog)
        with anyio.move_on_after(seconds) as patience:
            delay = 0.05
            while not self.error:
                try:
                    async with self._lock:
                        await self._write_backlog()
                        if sync and not self.error and self._first_unsynced < end:  # parallel tools share a sync
                            await self._sync()
                    self._last_failure = None
                    return
                except OSError as error:
                    self._last_failure = error
                    await anyio.sleep(delay := min(2 * delay, 1))
                except Exception as error:
                    self._give_up(error)
        if patience.cancelled_caught:
            self._give_up(self._outage())

    async def _write_backlog(self) -> None:
        if lines := self._backlog.copy():
            append, end = functools.partial(self.store.append, self._first, lines), self._first + len(lines)
            if lane := self._lane:
                await lane.call("write", append)
            else:
                await self._network.in_thread(append, self._threads) if self.store.remote else append()
            self._confirm(end)

    def _confirm(self, end: int) -> None:
        if (count := end - self._first) > 0:
            self._backlog_bytes -= sum(map(len, self._backlog[:count]))
            del self._backlog[:count]
            self._first = end

    async def _sync(self) -> None:
        covered = self._first
        if lane := self._lane:
            await lane.sync(cast(Shared, self.store))
        elif not isinstance(self.store, MemoryStore):
            await self._network.in_thread(self.store.sync, self._threads)
        self._first_unsynced = covered

    def _outage(self) -> LogError:
        cause = (self._last_failure.strerror or self._last_failure) if self._last_failure else "it does not answer"
        lost = f"{len(self._backlog)} records may be missing from it" if self._backlog else "Its end may not be durable"
        return LogError(f"Cannot write the log {self.store}: {cause}. {lost}.")

    def _give_up(self, error: Exception) -> None:
        if not isinstance(error, LogError):  # a fault in the app's own store
            cause, error = error, LogError(f"Cannot write the log {self.store}: it raised {error!r}.")
            error.__cause__ = cause
        if not self.error:
            self.error = error
            self._backlog.clear()
            self._fail(error)
