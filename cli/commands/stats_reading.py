"""Reads many logs on every core, and only those that have changed. No more than a few batches are held at a time."""

import functools
import hashlib
import heapq
import itertools
import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import NamedTuple

from turnlog._runtime.purchases import Purchases
from turnlog.cli.commands.stats_cache import HAS_PRICES, Cache, Entry
from turnlog.core.errors import LogError, TurnlogError
from turnlog.core.log.records import LogReader
from turnlog.core.log.store import Store
from turnlog.projections.silences import Silences
from turnlog.projections.summary import Summary, condensed, summarise
from turnlog.stores import list_logs, open_store

BATCH = 32  # logs that a worker is given at a time
RECORDS = 1024  # that it decodes at a time, which is quicker than taking turns with the folds


class Log(NamedTuple):
    key: str  # the same however its place was spelled
    location: str  # may hold a password
    name: str


class Reading(NamedTuple):
    log: Log
    summary: Summary | None
    problem: str | None  # why there is no summary, or what was left out of it
    is_fresh: bool


class Fleet:
    """The logs in some folders and Redis databases, each once, in the order of their keys."""

    def __init__(self, places: Sequence[str]) -> None:
        self._listed = [(place, list_logs(place)) for place in places]
        self.identity = sorted({_identity(place) for place in places})

    def __iter__(self) -> Iterator[Log]:
        merged = heapq.merge(*itertools.starmap(_logs, self._listed))
        return (next(same) for _, same in itertools.groupby(merged, lambda log: log.key))

    @functools.cached_property
    def size(self) -> int:
        return sum(1 for _ in self)


def _is_url(place: str) -> bool:
    return "://" in place


def _identity(place: str) -> str:
    """Files stand for their folder, so that a shell's `*.jsonl` is the same fleet tomorrow."""
    if _is_url(place):
        return str(open_store(place if place.partition("#")[2] else f"{place.partition('#')[0]}#*"))
    return os.path.realpath(place if os.path.isdir(place) else os.path.dirname(place))


def _logs(place: str, locations: list[str]) -> Iterator[Log]:
    if _is_url(place):
        server = _identity(place).partition("#")[0]
        names = (f"{server}#{location.partition('#')[2]}" for location in locations)
        return (Log(name, location, name) for name, location in zip(names, locations, strict=True))
    real, given = os.path.realpath(place), len(place.rstrip(os.sep))
    return (Log(real + location[given:], location, _as_text(location)) for location in locations)


def _as_text(path: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def read(fleet: Fleet, cache: Cache, jobs: int) -> Generator[Reading, None, None]:
    asked = ((log, cache.take(log.key)) for log in fleet)
    batches = iter(lambda: list(itertools.islice(asked, BATCH)), [])
    for batch, results in _worked(batches, min(jobs, -(-fleet.size // BATCH))):
        for (log, known), result in zip(batch, results, strict=True):
            if isinstance(result, str):
                yield Reading(log, None, result, True)
            elif entry := result or known:
                cache.keep(log.key, entry)
                yield Reading(log, entry.summary, entry.warning, result is not None)


Batch = list[tuple[Log, Entry | None]]
Results = list[Entry | str | None]  # for each log a new entry, or why it cannot be read, or that it has not changed


def _worked(batches: Iterable[Batch], jobs: int) -> Iterator[tuple[Batch, Results]]:
    def work_of(batch: Batch) -> list[tuple[Log, tuple[int, ...]]]:
        return [(log, known.stamp if known else ()) for log, known in batch]

    if jobs <= 1:
        yield from ((batch, _read_batch(work_of(batch))) for batch in batches)
        return
    pool, begun = ProcessPoolExecutor(jobs, initializer=_serve_parent), deque[tuple[Batch, Future[Results]]]()
    try:
        for batch in batches:
            begun.append((batch, pool.submit(_read_batch, work_of(batch))))
            if len(begun) > 4 * jobs:
                batch, future = begun.popleft()
                yield batch, future.result()
        yield from ((batch, future.result()) for batch, future in begun)
    except BrokenProcessPool:
        raise TurnlogError("A process that was reading logs was killed. If memory ran out, lower --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive one that was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _read_batch(work: list[tuple[Log, tuple[int, ...]]]) -> Results:
    results: Results = []
    for log, stamp in work:
        try:
            with closing(open_store(log.location)) as store:
                now = _stream_stamp(store, stamp) if store.remote else _file_stamp(log.location)
                results.append(None if now == stamp != () else _entry(store, now))
        except LogError as error:
            results.append(_as_text(str(error)))
        except OSError as error:
            results.append(f"Cannot read {log.name}: {error.strerror or error}.")
        except Exception as error:  # each line is a record, but together they are no call
            results.append(f"{log.name} is damaged: its records make no sense ({type(error).__name__}).")
    return results


def _file_stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stream_stamp(store: Store, known: tuple[int, ...]) -> tuple[int, ...]:
    """Its length, with a digest of its first and last lines. A log that has grown has no stamp until it is read."""
    if known and len(tail := list(itertools.islice(store.read(known[0] - 1), 2))) == 1:
        return known[0], _digest(next(store.read()), tail[0])
    return ()


def _digest(first: bytes, last: bytes) -> int:
    return int.from_bytes(hashlib.sha256(first + last).digest()[:7])


def _entry(store: Store, stamp: tuple[int, ...]) -> Entry:
    first, last, length = b"", b"", 0

    def noted(lines: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal first, last, length
        for last in lines:
            first, length = first or last, length + 1
            yield last

    call, purchases = Silences(), Purchases()
    with warnings.catch_warnings(record=True, action="always") as caught:
        reader = LogReader(noted(store.read()) if store.remote else store.read(), str(store))
        records = iter(reader)
        while some := condensed(itertools.islice(records, RECORDS)):
            for record in some:
                call.add(record)
            purchases.read(some)
    summary = summarise(call)
    summary.started_at = reader.header.started_at
    if HAS_PRICES:
        from turnlog.cli.commands.stats_prices import price  # slow to import

        summary.cost, summary.cost_is_whole = price(purchases, summary.started_at)
    stamp = (length, _digest(first, last)) if store.remote else stamp
    return Entry(stamp, summary, _as_text(str(caught[0].message)) if caught else None)
