"""A voice assistant in a browser. Run it with `uvicorn examples.browser.app:app`."""

import os
import uuid
from contextlib import AbstractAsyncContextManager

import turnlog
from examples.browser.bridge import voice_page

MODEL = os.environ.get("VOICE_MODEL", "openai:gpt-realtime-2.1")
URL = os.environ.get("VOICE_URL")  # what `turnlog serve` prints; unset for the real provider
SECONDS = float(os.environ.get("VOICE_SECONDS", 30 * 60))


def get_weather(city: str) -> str:
    """The weather in a city today."""
    return f"It is sunny in {city}."


def assistant() -> AbstractAsyncContextManager[turnlog.Session]:
    return turnlog.connect(
        MODEL,
        url=URL,
        api_key="simulated" if URL else None,
        instructions="You are a friendly assistant. Keep your answers short.",
        tools=[get_weather],
        log=f"turnlog-{uuid.uuid4().hex}.jsonl",
        limits=turnlog.Limits(seconds=SECONDS),
    )


app = voice_page(assistant)
