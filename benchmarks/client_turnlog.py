"""turnlog, used as an app would use it."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from workload import API_KEY, INSTRUCTIONS, MODELS, Dial, Job, Line, OnAudio

import turnlog


def prepare(job: Job, url: str) -> Dial:
    model, numbers = f"{job.provider}:{MODELS[job.provider]}", itertools.count()

    @asynccontextmanager
    async def dial(on_audio: OnAudio) -> AsyncIterator[Line]:
        asked, log = 0, job.log.format(next(numbers)) if job.log else None

        async def listen(chunks: AsyncIterator[turnlog.AudioChunk]) -> None:
            async for chunk in chunks:
                on_audio(chunk.data)
                del chunk  # or the app's last frame would count as the library's memory

        async def ask(text: str) -> None:
            nonlocal asked
            asked += 1
            await session.send(text)
            if job.provider == "gpt-live":
                return  # its replies end after two seconds of silence, which would only lengthen the run
            if (reply := await session.wait_for_reply()).status != "answered":
                raise RuntimeError(f"turn {asked} ended with {reply}")
            if job.reads_history and len(session.history) != 2 * asked:
                raise RuntimeError(f"history has {len(session.history)} entries after {asked} turns")

        connection = turnlog.connect(
            model, url=url, api_key=API_KEY, instructions=INSTRUCTIONS, log=log, mic_batch_ms=job.mic_batch_ms
        )
        async with asyncio.TaskGroup() as tasks, connection as session:
            tasks.create_task(listen(session.audio()))
            yield Line(session.send_audio, ask)
        if len(session.history) < 2 * asked or turnlog.replay(session.log).history != session.history:
            raise RuntimeError(f"{session.log} does not hold the {asked} turns of its call")

    return dial
