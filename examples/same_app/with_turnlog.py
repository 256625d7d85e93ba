"""Asks one question, saves the spoken answer, and prints its words and the tokens used."""

import asyncio
import wave
from collections.abc import AsyncIterator

import turnlog


def get_weather(city: str) -> str:
    """The weather in a city today."""
    return f"It is sunny in {city}."


async def save(speech: AsyncIterator[turnlog.AudioChunk], rate: int) -> None:
    with wave.open("answer.wav", "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        async for chunk in speech:
            file.writeframes(chunk.data)


async def main() -> None:
    async with turnlog.connect("openai:gpt-realtime", instructions="Be brief.", tools=[get_weather]) as session:
        saving = asyncio.create_task(save(session.audio(), session.output_format.rate))
        await session.send("What is the weather in Oslo?")
        reply = await session.wait_for_reply()
    await saving
    print(reply.text)
    print(session.usage.total_tokens, "tokens")


if __name__ == "__main__":
    asyncio.run(main())
