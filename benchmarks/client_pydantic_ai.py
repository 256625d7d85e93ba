"""Pydantic AI's realtime session. Its events are read too, or they would pile up and count as its memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.realtime.openai import OpenAIRealtimeModel
from workload import API_KEY, INSTRUCTIONS, MODELS, Dial, Job, Line, OnAudio


def prepare(job: Job, url: str) -> Dial:
    provider = OpenAIProvider(base_url=url.replace("ws", "http", 1), api_key=API_KEY)
    model, agent = OpenAIRealtimeModel(MODELS["openai"], provider=provider), Agent(instructions=INSTRUCTIONS)

    @asynccontextmanager
    async def dial(on_audio: OnAudio) -> AsyncIterator[Line]:
        async def listen() -> None:
            async for data in session.stream_audio():
                on_audio(data)
                del data  # or the app's last frame would count as the library's memory

        async def discard_events() -> None:
            async for _ in session:
                pass

        async def ask(text: str) -> None:
            await session.send(text)
            await session.wait_for_reply()

        realtime = agent.realtime(model, usage_limits=UsageLimits(request_limit=None))
        async with realtime.session() as session, asyncio.TaskGroup() as tasks:
            readers = tasks.create_task(listen()), tasks.create_task(discard_events())
            yield Line(session.send_audio, ask)
            for reader in readers:
                reader.cancel()

    return dial
