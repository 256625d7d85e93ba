"""What differs on uvloop, whose clock and timers count whole milliseconds."""

import anyio
import pytest

from turnlog._transport.backend import current_backend

uvloop = pytest.importorskip("uvloop")


def test_an_alarm_between_two_milliseconds_does_not_ring_early():
    async def lateness(seconds):
        backend, rang = current_backend(), anyio.Event()
        async with anyio.create_task_group() as tasks:
            backend.start(tasks, rang.set)
            backend.set_alarm(when := backend.time() + seconds)
            await rang.wait()
        return backend.time() - when

    assert min(uvloop.run(lateness(tenths / 10_000)) for tenths in range(1, 30) if tenths % 10) >= 0
