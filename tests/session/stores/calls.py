"""What tests of whole calls have in common."""

from contextlib import asynccontextmanager

import anyio
from session.stores.redis_servers import wait_until

import turnlog
from turnlog.simulation.autopilot import Script
from turnlog.simulation.serve import serve


class Line:
    """A simulated provider on loopback."""

    def __init__(self, served):
        self._model, self._settings = served.model, {"url": served.url, "api_key": "key"}

    def connect(self, log, **settings):
        return turnlog.connect(self._model, log=log, **self._settings, **settings)

    def resume(self, log, **settings):
        return turnlog.resume(log, **self._settings, **settings)


@asynccontextmanager
async def open_line(words_per_piece=100):
    async with serve("openai", script=Script(words_per_piece=words_per_piece)) as served:
        yield Line(served)


async def ask(session, text):
    return await session.wait_for_reply(await session.send(text))


async def next_event(records, type):
    async for record in records:
        if record.event.type == type:
            return record.event
    raise AssertionError(f"the session ended with no {type}")


async def until_it_ends(records):
    with anyio.fail_after(30):
        async for _ in records:
            pass


def kinds(log):
    return [record.event.type for record in turnlog.replay(log).records()]


def results(state):
    return [(entry.name, entry.status) for entry in state.history if entry.kind == "tool_result"]


async def until_stored(log, *types):
    await anyio.to_thread.run_sync(wait_until, lambda: set(types) <= set(kinds(log)))
