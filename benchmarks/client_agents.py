"""The OpenAI Agents SDK, with tracing off."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents.realtime import RealtimeAgent, RealtimeRunner
from workload import API_KEY, INSTRUCTIONS, MODELS, Dial, Job, Line, OnAudio


def prepare(job: Job, url: str) -> Dial:
    agent = RealtimeAgent("assistant", instructions=INSTRUCTIONS)

    @asynccontextmanager
    async def dial(on_audio: OnAudio) -> AsyncIterator[Line]:
        async def listen() -> None:
            async for event in session:
                match event.type:
                    case "audio":
                        on_audio(event.audio.data)
                    case "agent_end":
                        ended.set()
                    case "error":
                        raise RuntimeError(f"the SDK reported {event.error}")

        async def ask(text: str) -> None:
            ended.clear()
            await session.send_message(text)
            await ended.wait()

        ended, settings = asyncio.Event(), {"model_name": MODELS["openai"]}
        runner = RealtimeRunner(agent, config={"tracing_disabled": True, "model_settings": settings})
        session = await runner.run(model_config={"api_key": API_KEY, "url": url})
        async with session, asyncio.TaskGroup() as tasks:
            listener = tasks.create_task(listen())
            yield Line(session.send_audio, ask)
            listener.cancel()

    return dial
