"""The session of LiveKit's OpenAI plugin, without a room or an agent around it. It batches the microphone."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from aiohttp import ClientSession
from livekit.plugins.openai.realtime import RealtimeModel
from livekit.rtc import AudioFrame
from workload import API_KEY, BYTES_PER_MS, INSTRUCTIONS, MODELS, Dial, Job, Line, OnAudio


def prepare(job: Job, url: str) -> Dial:
    base_url, rate = url.replace("ws", "http", 1), BYTES_PER_MS * 1000 // 2

    @asynccontextmanager
    async def dial(on_audio: OnAudio) -> AsyncIterator[Line]:
        async def send_audio(data: bytes) -> None:
            session.push_audio(AudioFrame(data, sample_rate=rate, num_channels=1, samples_per_channel=len(data) // 2))

        async def ask(text: str) -> None:
            chat = session.chat_ctx.copy()
            chat.add_message(role="user", content=text)
            await session.update_chat_ctx(chat)
            async for message in (await session.generate_reply()).message_stream:
                async for frame in message.audio_stream:
                    on_audio(frame.data.tobytes())
                async for _ in message.text_stream:
                    pass

        async with ClientSession() as http:
            model = RealtimeModel(model=MODELS["openai"], base_url=base_url, api_key=API_KEY, http_session=http)
            async with aclosing(model.session()) as session:
                await session.update_instructions(INSTRUCTIONS)
                yield Line(send_audio, ask)

    return dial
