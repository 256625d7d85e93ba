"""Runs sessions on virtual time, against a simulated provider with the autopilot as its model."""

import asyncio
import resource

import anyio
from session.stores.calls import ask

import turnlog
from turnlog._transport.network import NETWORK
from turnlog.simulation.autopilot import Autopilot, Script
from turnlog.simulation.providers import provider_named
from turnlog.simulation.world.world import World

PATIENCE_SECONDS = 120


def run_virtually(coroutine):
    world, pilots = World(), {}

    async def main():
        call = asyncio.ensure_future(coroutine)
        while not (await asyncio.wait([call], timeout=0.1))[0]:
            assert world.loop.time() < PATIENCE_SECONDS, "the call never finished"
            if pipe := world.pipe:
                pipe.server.advance(world.wall_time())
                pilots.setdefault(pipe, Autopilot(pipe.server, Script(words_per_piece=100))).step()
                world.carry_soon()
        return call.result()

    try:
        with world.installed():
            return world.loop.run_until_complete(main())
    finally:
        world.close()


class Shop:
    def __init__(self):
        self.runs = 0

    def charge(self):
        self.runs += 1
        return "12 €"  # more than one byte, so that a cut can fall inside a character

    async def begin(self, provider, log):
        async with turnlog.connect(provider_named(provider).model, tools=[self.charge], log=log) as session:
            await ask(session, "charge")

    async def finish(self, log):
        NETWORK.get().truth.serial = 1000  # a provider does not give a resumed call the same ids again
        async with turnlog.resume(log, tools=[self.charge]) as session:
            await session.wait_for_reply()
        return session


def call_on_a_full_disk(path, room, seconds_full):
    """Runs in a process of its own. Returns how often the tool ran, and the error."""
    shop, (_, hard_limit) = Shop(), resource.getrlimit(resource.RLIMIT_FSIZE)

    async def make_room():
        await anyio.sleep(seconds_full)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))

    async def call():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(make_room)
            try:
                return await shop.begin("openai", path)
            except turnlog.LogError as error:
                return str(error)
            finally:
                tasks.cancel_scope.cancel()

    resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard_limit))
    error = run_virtually(call())
    return shop.runs, error
