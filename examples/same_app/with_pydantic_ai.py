"""Asks one question, saves the spoken answer, and prints its words and the tokens used."""

import asyncio
import wave
from collections.abc import AsyncIterator

from pydantic_ai import Agent


def get_weather(city: str) -> str:
    """The weather in a city today."""
    return f"It is sunny in {city}."


async def save(speech: AsyncIterator[bytes], rate: int) -> None:
    with wave.open("answer.wav", "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        async for chunk in speech:
            file.writeframes(chunk)


async def main() -> None:
    agent = Agent(instructions="Be brief.", tools=[get_weather])
    async with agent.realtime("openai:gpt-realtime").session() as session:
        saving = asyncio.create_task(save(session.stream_audio(), session.audio_output_sample_rate))
        await session.send("What is the weather in Oslo?")
        await session.wait_for_reply()
        await session.wait_for_playback()  # closing drops audio that has not been read
    await saving
    assert session.result
    print(session.result.output)
    print(session.usage.total_tokens, "tokens")


if __name__ == "__main__":
    asyncio.run(main())
