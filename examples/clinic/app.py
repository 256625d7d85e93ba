"""The clinic's agent in a browser. Run it with `uvicorn examples.clinic.app:app`."""

import os
import uuid

import turnlog
from examples.browser.bridge import voice_page
from examples.clinic.agent import clinic

MODEL = os.environ.get("VOICE_MODEL", "openai:gpt-realtime-2.1")
URL = os.environ.get("VOICE_URL")  # what `turnlog serve` prints; unset for the real provider

app = voice_page(
    lambda: clinic(
        MODEL,
        url=URL,
        api_key="simulated" if URL else None,
        log=f"turnlog-{uuid.uuid4().hex}.jsonl",
        limits=turnlog.Limits(seconds=30 * 60),
    )
)
