"""The same app in each library: it passes audio both ways, and leaves faults to the library.

Each is imported only in its own environment. The peers' redials are off or few by default, so they are set to last as
long as turnlog's, and to be as frequent.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Any, NamedTuple

from workload import API_KEY, INSTRUCTIONS, MODELS, OnAudio

MODEL, SECOND_MODEL = MODELS["openai"], "gpt-realtime-mini"
REDIAL_SECONDS, REDIALS = 1.5, 60


class Plan(NamedTuple):
    """One call."""

    fault: str
    phase: float  # from 0 to 1: it moves the fault against the caller's turns and the libraries' timers
    questions: int
    begins: float
    repeats_questions: bool = True

    @property
    def outage_seconds(self) -> float:
        return 20 + REDIAL_SECONDS * self.phase

    @property
    def lifetime(self) -> float:
        return 40 + 4 * self.phase if self.fault == "rollover" else 3600

    @property
    def has_second_model(self) -> bool:
        return self.fault in ("fallback", "handoff")


class Phone(NamedTuple):
    send_audio: Callable[[bytes], Awaitable[object]]
    send_text: Callable[[str], Awaitable[object]]
    hand_off: Callable[[], Awaitable[object]] = NotImplemented
    drops: Callable[[], list[str]] = list


App = Callable[[Plan, str, OnAudio], AbstractAsyncContextManager[Phone]]


@asynccontextmanager
async def _beside(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        yield
        for task in tasks:
            task.cancel()


def _turnlog() -> App:
    import turnlog

    @asynccontextmanager
    async def app(plan: Plan, url: str, on_audio: OnAudio) -> AsyncIterator[Phone]:
        async def listen() -> None:
            async for chunk in session.audio():
                on_audio(chunk.data)

        def drops() -> list[str]:
            events = (record.event for record in turnlog.replay(session.log).records())
            return [event.reason for event in events if isinstance(event, turnlog.events.ConnectionDropped)]

        first, second = (turnlog.Model(f"openai:{name}", url=url, api_key=API_KEY) for name in (MODEL, SECOND_MODEL))
        models = [first, second] if plan.fault == "fallback" else first
        async with turnlog.connect(models, instructions=INSTRUCTIONS) as session, _beside(listen()):
            yield Phone(session.send_audio, session.send, lambda: session.update(model=second), drops)

    return app


def _pydantic_ai() -> App:
    from pydantic_ai import Agent
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.realtime.openai import OpenAIRealtimeModel

    @asynccontextmanager
    async def app(plan: Plan, url: str, on_audio: OnAudio) -> AsyncIterator[Phone]:
        async def listen() -> None:
            async for data in session.stream_audio():
                on_audio(data)

        async def discard_events() -> None:
            async for _ in session:
                pass

        provider = OpenAIProvider(base_url=url.replace("ws", "http", 1), api_key=API_KEY)
        settings = {"reconnect": {"max_attempts": REDIALS, "max_delay": REDIAL_SECONDS}}
        model = OpenAIRealtimeModel(MODEL, provider=provider, settings=settings)
        realtime = Agent(instructions=INSTRUCTIONS).realtime(model)
        async with realtime.session() as session, _beside(listen(), discard_events()):
            yield Phone(session.send_audio, session.send)

    return app


def _agents() -> App:
    from agents.realtime import RealtimeAgent, RealtimeRunner

    @asynccontextmanager
    async def app(plan: Plan, url: str, on_audio: OnAudio) -> AsyncIterator[Phone]:
        async def listen() -> None:
            async for event in session:
                if event.type == "audio":
                    on_audio(event.audio.data)

        config = {"tracing_disabled": True, "model_settings": {"model_name": MODEL}}
        runner = RealtimeRunner(RealtimeAgent("assistant", instructions=INSTRUCTIONS), config=config)
        async with await runner.run(model_config={"api_key": API_KEY, "url": url}) as session, _beside(listen()):
            yield Phone(session.send_audio, session.send_message)

    return app


def _livekit() -> App:
    from aiohttp import ClientSession
    from livekit.agents import APIConnectOptions, llm
    from livekit.plugins.openai.realtime import RealtimeModel
    from livekit.rtc import AudioFrame

    @asynccontextmanager
    async def app(plan: Plan, url: str, on_audio: OnAudio) -> AsyncIterator[Phone]:
        async def play(generation: llm.GenerationCreatedEvent) -> None:
            async for message in generation.message_stream:
                async for frame in message.audio_stream:
                    on_audio(frame.data.tobytes())

        async def send_audio(data: bytes) -> None:
            session.push_audio(AudioFrame(data, sample_rate=24000, num_channels=1, samples_per_channel=len(data) // 2))

        async def send_text(text: str) -> None:
            chat = session.chat_ctx.copy()
            chat.add_message(role="user", content=text)
            await session.update_chat_ctx(chat)
            session.generate_reply()

        players: list[asyncio.Task[None]] = []
        # It fails over only when its retries are used up, and it is not told of a time limit by the provider.
        retries = APIConnectOptions(max_retry=1 if plan.has_second_model else REDIALS, retry_interval=REDIAL_SECONDS)
        options = {"conn_options": retries, "max_session_duration": plan.lifetime - 10, "api_key": API_KEY}
        async with ClientSession() as http:
            options |= {"base_url": url.replace("ws", "http", 1), "http_session": http}
            models = [RealtimeModel(model=name, **options) for name in (MODEL, SECOND_MODEL)]
            model = llm.RealtimeModelFallbackAdapter(models) if plan.has_second_model else models[0]
            async with aclosing(model.session()) as session:
                session.on(
                    "generation_created", lambda generation: players.append(asyncio.create_task(play(generation)))
                )
                await session.update_instructions(INSTRUCTIONS)
                yield Phone(send_audio, send_text, lambda: model.restart_session(switch_model=True))

    return app


APPS = {"turnlog": _turnlog, "pydantic_ai": _pydantic_ai, "agents": _agents, "livekit": _livekit}
