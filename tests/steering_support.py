"""A scripted call whose app does nothing but listen, so that a test can steer it step by step."""

import anyio
import pytest

import turnlog
from turnlog.simulation import ScriptedCall
from turnlog.simulation.servers import sound
from turnlog.stores import MemoryStore

everywhere = pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])


def speech(ms):
    return sound.hum(ms, "pcm16", 24000)


class Steered(ScriptedCall):
    MODEL = "openai:gpt-realtime-2.1"

    def __init__(self, provider, variant=None, **settings):
        super().__init__(provider, **variant or {})
        self.chunks, self.captions = [], []
        self.start(self._listen(turnlog.connect(self.MODEL, **settings)))
        self.await_connection()

    async def _listen(self, opening):
        async with opening as session, anyio.create_task_group() as tasks:
            tasks.start_soon(self._collect, session.captions(), self.captions)
            await self._collect(session.audio(), self.chunks)

    async def _collect(self, stream, into):
        async for item in stream:
            into.append((round(self.now, 2), item))

    @property
    def now(self):
        return self.world.loop.time()

    @property
    def heard(self):
        return b"".join(chunk.data for _, chunk in self.chunks)

    def begin(self, coroutine):
        """Its task, which may outlast the step."""
        task = self._spawn(coroutine)
        self._tasks.remove(task)
        self.settle()
        return task

    def run(self, coroutine, within=60):
        task = self.begin(coroutine)
        assert self._pass_time_until(task.done, within), "it did not end"
        return task.result()

    def microphone(self, seconds, frame=bytes(4800)):
        """In real time, 100 ms at a time."""
        for _ in range(round(seconds * 10)):
            self.run(self.session.send_audio(frame))
            self.advance(0.1)

    def reply_to(self, id):
        return self.run(self.session.wait_for_reply(id))

    def logged(self, kind):
        return [record.event for record in turnlog.replay(self.session.log).records() if isinstance(record.event, kind)]

    def context(self):
        """What the provider's latest connection has been given, or has heard."""
        return [fact.text for fact in self.world.truth.conversations[-1] if hasattr(fact, "text")]

    def crash(self, **settings):
        """Another process resumes the call from what the store has now."""
        store = MemoryStore(self.session.log.read())
        if self.connected:
            self.world.pipe.server.disconnect()
        self.world.pipe = None
        self._handler.cancel()
        self.world.advance(4)
        self.chunks, self._handler = [], None
        self.start(self._listen(turnlog.resume(store, **settings)))
        self.await_connection()
