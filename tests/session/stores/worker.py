"""A worker process that takes one call, and dies by SIGKILL at a chosen point of it."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import anyio

import turnlog
from turnlog.stores import open_store

ORDERS = ["Please charge me.", "Please reserve it."]

# Forked from a server that has done the imports, a worker starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "anyio._backends._asyncio",
        "turnlog._transport.socket_asyncio",
        "turnlog.adapters.realtime",
        "turnlog.stores.redis",
    ]
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Witness:
    """A store that notes each line it has confirmed, and dies as soon as it has confirmed record `last`."""

    def __init__(self, log, notes, last):
        self._store, self._notes, self._last = open_store(log), notes, last

    def __getattr__(self, name):
        return getattr(self._store, name)

    def append(self, seq, lines):
        if self._last is not None:
            lines = lines[: self._last + 1 - seq]
        self._store.append(seq, lines)
        with self._notes.open("ab") as notes:
            notes.writelines(line + b"\n" for line in lines)
        if seq + len(lines) - 1 == self._last:
            die()


def tools(effects, die_in=None):
    """Each run leaves a line in the file `effects`. `die_in` is such as "before charge" or "after reserve"."""

    def take_effect():
        call = turnlog.current_call()
        if die_in == f"before {call.name}":
            die()
        with effects.open("a") as file:
            file.write(json.dumps([call.name, call.id]) + "\n")
        if die_in == f"after {call.name}":
            die()
        return f"{call.name} done"

    def charge():
        return take_effect()

    @turnlog.tool(idempotent=True)
    async def reserve():
        return take_effect()

    return [charge, reserve]


async def _take_call(model, url, log, folder, point):
    settings = {"tools": tools(folder / "effects", point), "url": url, "api_key": "key"}
    if model:
        store = Witness(log, folder / "confirmed", point if isinstance(point, int) else None)
        opening = turnlog.connect(model, log=store, **settings)
    else:
        opening = turnlog.resume(log, **settings)
    async with opening as session:
        await session.wait_for_reply()
        said = [entry.text for entry in session.history if entry.kind == "user"]
        for order in ORDERS:
            if order not in said:
                await session.wait_for_reply(await session.send(order))
    (folder / "state").write_text(repr((session.history, session.usage)))


def take_call(model, url, log, folder, point=None):
    """With no model, it resumes the call. `point` is the number of a record, or a moment in a tool."""
    anyio.run(_take_call, model, url, log, Path(folder), point)


async def run_worker(*arguments):
    """Returns the process's exit code."""
    process = PROCESSES.Process(target=take_call, args=arguments)
    process.start()
    try:
        with anyio.fail_after(60):
            await anyio.wait_readable(process.sentinel)
        return process.exitcode
    finally:
        if process.is_alive():
            process.kill()
        process.join()
