"""What `Store` promises, asked of every store. Each `open_store(log)` stands for another session."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from session.stores.lines import HEADER, records, started, stored

from turnlog import LogConflictError, LogError
from turnlog.stores import MemoryStore, open_store


@pytest.fixture(params=["memory", "file", "redis", "cluster"])
def log(request, new_log):
    return MemoryStore() if request.param == "memory" else new_log(request.param)


def test_lines_come_back_in_order_under_the_header(log):
    writer = started(log, 2)
    writer.append(2, records(2, 5))
    writer.sync()
    assert list(open_store(log).read()) == [HEADER, *records(0, 5)]


@pytest.mark.parametrize("start", [0, 1, 255, 256, 257, 1000, 1001, 5000])
def test_a_long_log_is_read_from_any_line(log, start):
    started(log, 1000).close()
    assert list(open_store(log).read(start)) == [HEADER, *records(0, 1000)][start:]


def test_lines_are_kept_byte_for_byte(log):
    lines = ['{"text":"naïve 你好 \u2028 \\n 🙂"}'.encode(), *records(1, 2, padding=3_000_000)]
    started(log).append(0, lines)
    assert stored(log) == lines


def test_a_follower_sees_each_append_without_a_claim(log):
    writer, follower = started(log, 1), open_store(log)
    assert list(follower.read(2)) == []
    writer.append(1, records(1, 3))
    assert list(follower.read(2)) == records(1, 3)


@pytest.mark.parametrize("again_up_to", [3, 5, 7])
def test_a_repeated_append_stores_each_record_once(log, again_up_to):
    writer = started(log, 2)
    writer.append(2, records(2, 5))
    writer.append(2, records(2, again_up_to))
    assert stored(log) == records(0, max(5, again_up_to))


def test_an_append_that_would_leave_a_gap_stores_nothing(log):
    writer = started(log, 2)
    with pytest.raises(LogConflictError):
        writer.append(3, records(3, 5))
    writer.append(2, records(2, 3))
    assert stored(log) == records(0, 3)


@pytest.mark.parametrize("closed", [False, True])
def test_create_never_touches_a_log_that_exists(log, closed):
    writer = started(log, 2)
    if closed:
        writer.close()
    for store in (open_store(log), writer):
        with pytest.raises(LogConflictError, match=r"turnlog\.resume"):
            store.create(b"{}")
    assert list(open_store(log).read()) == [HEADER, *records(0, 2)]


def test_claim_does_not_make_a_log(log):
    with pytest.raises(LogError) as refused:
        open_store(log).claim()
    assert not isinstance(refused.value, LogConflictError)
    started(log, 1)
    assert stored(log) == records(0, 1)


def test_a_store_that_is_not_the_writer_can_read_and_no_more(log):
    closed = started(log, 2)
    closed.close()
    closed.close()
    for store in (closed, open_store(log)):
        with pytest.raises(LogConflictError):
            store.append(2, records(2, 3))
        with pytest.raises(LogConflictError):
            store.sync()
        assert list(store.read(1)) == records(0, 2)


def test_the_next_writer_goes_on_where_the_last_stopped(log):
    first = started(log, 2)
    first.close()
    for seq, writer in [(2, open_store(log)), (3, first)]:
        writer.claim()
        writer.append(seq, records(seq, seq + 1))
        writer.sync()
        writer.close()
    assert stored(log) == records(0, 4)


def test_a_second_writer_is_refused_or_fences_the_first(log):
    first, second = started(log, 2), open_store(log)
    try:
        second.claim()
    except LogConflictError:
        winner = first
    else:
        winner = second
        with pytest.raises(LogConflictError):
            first.append(2, [b'{"from":"the loser"}'])
        with pytest.raises(LogConflictError):
            first.sync()
        first.close()
    winner.append(2, records(2, 3))
    assert stored(log) == records(0, 3)


def test_two_sessions_cannot_write_through_one_store_object(log):
    writer = started(log, 1)
    with pytest.raises(LogConflictError):
        writer.claim()
    writer.append(1, records(1, 2))
    assert stored(log) == records(0, 2)


@pytest.mark.parametrize("kind", ["file", "redis", "cluster"])
def test_racing_writers_lose_nothing_that_was_confirmed(new_log, kind):
    started(log := new_log(kind)).close()

    def write(writer):
        confirmed = []
        for attempt in range(20):
            store = open_store(log)
            with suppress(LogConflictError):
                store.claim()
                seq = len(stored(log))
                batch = [b'{"seq":%d,"by":[%d,%d]}' % (seq + n, writer, attempt) for n in range(3)]
                store.append(seq, batch)
                confirmed.append((seq, batch))
            store.close()
        return confirmed

    with ThreadPoolExecutor(4) as threads:
        batches = sorted(batch for confirmed in threads.map(write, range(4)) for batch in confirmed)
    assert batches
    assert stored(log) == [line for _, batch in batches for line in batch]


def test_only_its_writer_deletes_a_log_and_its_name_is_then_free(log):
    started(log, 2).close()
    with pytest.raises(LogConflictError):
        open_store(log).delete()
    assert stored(log) == records(0, 2)
    (writer := open_store(log)).claim()
    writer.delete()
    writer.close()
    started(log, 1)
    assert stored(log) == records(0, 1)
