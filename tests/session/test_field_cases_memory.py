"""F15: a long call holds on to its text, and to none of its audio.

`Call` keeps every chunk and frame for its invariants, so this drives the world itself.
"""

import gc
import tracemalloc
import weakref
from contextlib import contextmanager

import pytest

import turnlog
from turnlog.simulation.providers import provider_named
from turnlog.simulation.servers import sound
from turnlog.simulation.world.world import World

SECOND = 48_000  # bytes of audio


class LongCall:
    """An app that plays the audio, and subscribes to events and replies without ever reading them."""

    def __init__(self, provider):
        self.world = World()
        self.played = 0
        self.task = self.start(self._run(provider_named(provider).model))

    def start(self, coroutine):
        task = self.world.loop.create_task(coroutine, context=self.world.context.copy())
        self.world.settle()
        return task

    async def _run(self, model):
        async with turnlog.connect(model) as self.session:
            self.unread = [self.session.events(), self.session.replies()]
            async for chunk in self.session.audio():
                self.played += len(chunk.data)

    def turns(self, count, seconds):
        """Each has `seconds` of audio in both directions."""
        world = self.world
        for _ in range(count):
            self.start(self.session.send_audio(bytes(bytearray(sound.hum(1000, "pcm16", 24000)) * seconds)))
            server = world.server
            server.user_starts()
            server.user_stops()
            server.begin()
            server.say(ms=1000 * seconds)
            while server.proceed():
                pass
            world.settle()
            world.advance(2 * seconds, step=2 * seconds)
            world.reads.clear()
            world.written.clear()
            world.sounds.clear()
            server.microphone()


@contextmanager
def long_call(provider):
    tracemalloc.start()
    call = LongCall(provider)
    try:
        yield call
    finally:
        tracemalloc.stop()
        call.world.close()


def held():
    """Bytes allocated since tracing began and still alive, except by the simulated provider."""
    gc.collect()
    by_file = tracemalloc.take_snapshot().statistics("filename")
    return sum(each.size for each in by_file if "servers" not in each.traceback[0].filename)


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_a_turn_costs_the_same_memory_however_much_audio_it_has(provider):
    with long_call(provider) as call:
        call.turns(3, seconds=1)
        start = held()
        call.turns(11, seconds=1)
        short = held() - start
        call.turns(10, seconds=5)
        call.turns(1, seconds=1)  # the app's loop variable has the last chunk
        long = held() - start - short

    assert call.played == (15 + 50) * SECOND
    assert long - short < SECOND  # of the 80 s more that passed through


def test_a_long_call_stays_small_and_closing_releases_the_rest():
    with long_call("openai") as call:
        call.turns(300, seconds=7)  # past the hour that one connection lasts
        assert len(call.session.history) == 600 and call.world.server.connection == 1
        during = held()

        session = weakref.ref(call.session)
        call.start(call.session.close())
        call.task.result()
        del call.session, call.unread, call.task
        after = held()

    assert call.played == 2100 * SECOND
    assert during < 0.1 * call.played
    assert session() is None
    assert after < during / 4


def test_an_audio_stream_that_nobody_reads_is_let_go():
    with long_call("openai") as call:
        forgotten = call.session.audio()
        call.turns(45, seconds=7)
        assert held() < 0.1 * call.played

        with pytest.raises(turnlog.LimitError):
            call.start(anext(forgotten)).result()
