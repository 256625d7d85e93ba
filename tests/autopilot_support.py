"""A real session with the autopilot, on trio's virtual time and with no socket."""

import functools
import json
from contextlib import asynccontextmanager

import trio
import trio.testing

import turnlog
from turnlog._transport.network import NETWORK, Network
from turnlog.simulation.autopilot import Autopilot
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.servers import sound


class Wire(Network):
    def __init__(self, autopilot):
        self.autopilot, self.server = autopilot, autopilot.server

    def write(self, frame):
        self.server.receive(json.loads(frame))

    def ping(self):
        """Pongs come unasked."""

    @asynccontextmanager
    async def dial(self, endpoint, listener):
        self.server.advance(trio.current_time())
        assert not self.server.accept(endpoint.url, {name.lower(): value for name, value in endpoint.headers.items()})
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run, listener)
            yield self
            nursery.cancel_scope.cancel()

    async def _run(self, listener):
        self.cut = False
        while True:
            await trio.sleep(0.02)
            if self.cut:
                self.server.disconnect()
                return listener.on_closed(1006, "")
            self.server.advance(trio.current_time())
            self.autopilot.step()
            listener.on_pong()
            while self.server.outgoing:
                payload = self.server.outgoing.popleft().payload
                if not isinstance(payload, dict):
                    return listener.on_closed(payload.code, payload.reason)
                listener.on_frames([json.dumps(payload).encode()])

    async def in_thread(self, function, limiter=None):
        return function()

    def wall_time(self):
        return trio.current_time()


def virtual(test):
    @functools.wraps(test)
    def run(**arguments):
        async def bounded():
            with trio.fail_after(50):
                await test(**arguments)

        trio.run(bounded, clock=trio.testing.MockClock(autojump_threshold=0))

    return run


@asynccontextmanager
async def call(provider, script=None, **settings):
    server = PROVIDERS[provider].server()
    NETWORK.set(Wire(Autopilot(server, script)))
    async with turnlog.connect(PROVIDERS[provider].model, api_key="key", url="ws://simulated", **settings) as session:
        yield session
    assert [refusal.reason for refusal in server.truth.refusals] == []


async def microphone(session, make, ms):
    for _ in range(ms // 20):
        await session.send_audio(make(20, session.input_format.encoding, session.input_format.rate))
        await trio.sleep(0.02)


async def speak(session):
    await microphone(session, sound.hum, 600)
    await microphone(session, sound.silence, 500)
