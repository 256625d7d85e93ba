"""Takes the audio that the app gives to `say` to the engine, as fast as it plays."""

import functools
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress

import anyio

from turnlog._runtime.logger import CallLogger
from turnlog._runtime.runtime import Runtime
from turnlog.core.errors import UsageError
from turnlog.core.log.values import Problem, Request

Audio = bytes | bytearray | memoryview

_CLEANUP_SECONDS = 1
_HALF_A_SAMPLE = "The audio ends in half a sample: 16-bit PCM has an even number of bytes."


def say_with_audio(runtime: Runtime, logger: CallLogger, request: Request, audio: Audio | AsyncIterable[bytes]) -> str:
    engine, given = runtime.engine, runtime.engine.director.given
    if engine.setup.output != "audio":
        raise UsageError("audio= is for a session with output='audio'.")
    if not isinstance(audio, Audio | AsyncIterable):
        raise UsageError(f"audio= takes bytes, or an async iterable of them, not {type(audio).__name__}.")
    whole = None if isinstance(audio, AsyncIterable) else bytes(audio)
    if whole is not None and (not whole or len(whole) % engine.setup.output_format.sample_bytes):
        raise UsageError(_HALF_A_SAMPLE if whole else "The audio is empty.")
    if whole and whole.startswith(b"RIFF") and whole[8:12] == b"WAVE":
        raise UsageError(f"The audio is a WAV file. Give only its samples, as {engine.setup.output_format}.")
    runtime.require_open()
    lacking = (
        owed.id for owed in runtime.projections.obligations.owed if owed.needs_audio and owed.words == request.words
    )
    id = next((id for id in lacking if id not in given.sources), None) or engine.queue(request, True)
    given.offer(id)
    if isinstance(audio, AsyncIterable):
        runtime.spawn(functools.partial(_feed, runtime, logger, id, audio))
    elif whole:
        given.add(id, whole)
        given.finish(id)
    runtime.pump()
    return id


async def _feed(runtime: Runtime, logger: CallLogger, id: str, audio: AsyncIterable[bytes]) -> None:
    given = runtime.engine.director.given
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_read, runtime, logger, id, audio)
        await runtime.until(lambda: runtime.stopping or id not in given.sources)
        tasks.cancel_scope.cancel()


async def _read(runtime: Runtime, logger: CallLogger, id: str, audio: AsyncIterable[bytes]) -> None:
    given, width, rest = runtime.engine.director.given, runtime.engine.setup.output_format.sample_bytes, b""
    try:
        async for piece in audio:
            data = rest + piece  # a stream may part a sample
            rest = data[len(data) - len(data) % width :]
            if runtime.awake():
                given.add(id, data[: len(data) - len(rest)])
                runtime.pump()
            await runtime.backend.checkpoint()
            await runtime.until(lambda: given.wants_more(id))
        error = Problem("audio_malformed", _HALF_A_SAMPLE) if rest else None
    except Exception as raised:
        logger.raised("The audio given to say()", raised)
        error = Problem("audio_failed", f"the audio's source raised {type(raised).__name__}")
    finally:
        with anyio.move_on_after(_CLEANUP_SECONDS, shield=True), suppress(Exception):
            if isinstance(audio, AsyncGenerator):
                await audio.aclose()
    if runtime.awake():
        given.finish(id, error)
        runtime.pump()
