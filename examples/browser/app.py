"""A voice assistant in a browser. Run it with `uvicorn examples.browser.app:app`.

The socket carries audio both ways as binary frames (16-bit PCM at 24 kHz), and everything else as JSON.
"""

import itertools
import json
import logging
import os
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import anyio
from fastapi import FastAPI, WebSocket, WebSocketDisconnect, status
from fastapi.staticfiles import StaticFiles

import turnlog
from turnlog import entries

MODEL = os.environ.get("VOICE_MODEL", "openai:gpt-realtime-2.1")
URL = os.environ.get("VOICE_URL")  # what `turnlog serve` prints; unset for the real provider
ENTRIES_SHOWN = 40

app = FastAPI()


def get_weather(city: str) -> str:
    """The weather in a city today."""
    return f"It is sunny in {city}."


@app.websocket("/call")
async def call(page: WebSocket) -> None:
    # Browsers let any site open a WebSocket, and this one spends your key.
    if urlsplit(page.headers.get("origin", "")).netloc != page.headers["host"]:
        await page.close(status.WS_1008_POLICY_VIOLATION)
        return
    await page.accept()
    unplayed: dict[int, turnlog.AudioChunk] = {}
    try:
        async with (
            turnlog.connect(
                MODEL,
                url=URL,
                api_key="simulated" if URL else None,
                instructions="You are a friendly assistant. Keep your answers short.",
                tools=[get_weather],
                log=f"turnlog-{uuid.uuid4().hex}.jsonl",
                limits=turnlog.Limits(seconds=30 * 60),
            ) as session,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(listen, page, session, unplayed)
            tasks.start_soon(show_captions, page, session)
            await speak(page, session, unplayed)  # until the session ends
            tasks.cancel_scope.cancel()
        await page.close()
    except* WebSocketDisconnect:
        pass
    except* turnlog.TurnlogError as failed:
        logging.error("The call failed: %s", failed.exceptions[0])
        await page.close(status.WS_1011_INTERNAL_ERROR)


async def listen(page: WebSocket, session: turnlog.Session, unplayed: dict[int, turnlog.AudioChunk]) -> None:
    while (frame := await page.receive())["type"] != "websocket.disconnect":
        if (audio := frame.get("bytes")) is not None:
            await session.send_audio(audio)
            continue
        match json.loads(frame["text"]):
            case {"type": "played", "number": int(number)} if number in unplayed:
                session.played(unplayed.pop(number))
            case {"type": "text", "text": str(text)} if text.strip():
                await session.send(text)
    raise WebSocketDisconnect(frame["code"])


async def speak(page: WebSocket, session: turnlog.Session, unplayed: dict[int, turnlog.AudioChunk]) -> None:
    numbers = itertools.count()  # the page counts binary frames in the same way
    async for chunk in session.audio():
        if chunk.clear:
            unplayed.clear()
            await page.send_json({"type": "clear"})
        else:
            unplayed[next(numbers)] = chunk
            await page.send_bytes(chunk.data)


async def show_captions(page: WebSocket, session: turnlog.Session) -> None:
    shown: list[dict[str, str]] = []
    async for _ in session.events():
        if (latest := captions(session)) != shown:
            shown = latest
            await page.send_json({"type": "captions", "captions": shown})


def captions(session: turnlog.Session) -> list[dict[str, str]]:
    """Entries never change once they are final: a late transcript or a cut is a new entry that refers back."""
    by_id: dict[str, dict[str, str]] = {}
    for entry in [*session.history[-ENTRIES_SHOWN:], *session.pending]:
        match entry:
            case entries.UserEntry() | entries.AssistantEntry() if entry.text or entry.kind == "user":
                by_id[entry.id] = {"who": entry.kind, "text": entry.text}
            case entries.TranscriptEntry() if caption := by_id.get(entry.turn_id):
                caption["text"] = entry.text
            case entries.CutEntry() if caption := by_id.get(entry.response_id):
                caption.update(text=entry.heard_text, unheard=caption["text"].removeprefix(entry.heard_text))
    for debt in session.owed:
        if debt.kind == "speech":  # a turn that is still being spoken may have no entry yet
            by_id.setdefault(debt.id, {"who": "user", "text": ""})
    return list(by_id.values())


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
