"""Answers phone calls through Twilio Media Streams. Run it with `uvicorn examples.twilio_bridge:app`.

Point the number's voice webhook at `PUBLIC_URL/voice` (HTTP POST).
"""

import base64
import itertools
import logging
import math
import os
from urllib.parse import parse_qsl

import anyio
from anyio.abc import ObjectReceiveStream
from fastapi import FastAPI, HTTPException, Request, Response, WebSocket, WebSocketDisconnect, status
from twilio.request_validator import RequestValidator
from twilio.twiml.voice_response import VoiceResponse

import turnlog

MODEL = os.environ.get("VOICE_MODEL", "openai:gpt-realtime-2.1")
URL = os.environ.get("VOICE_URL")  # what `turnlog serve` prints; unset for the real provider
# Twilio signs the address that it asked for, which behind a proxy is not the one that this process sees.
PUBLIC_URL = os.environ["PUBLIC_URL"].rstrip("/")
STREAM_URL = PUBLIC_URL.replace("http", "ws", 1) + "/stream/"
KEY_PAUSE_SECONDS = 2.5
MOST_KEYS = 64

app = FastAPI()
signatures = RequestValidator(os.environ["TWILIO_AUTH_TOKEN"])


def opening_hours(day: str) -> str:
    """When the shop is open on a day of the week."""
    return "Closed." if day.lower() == "sunday" else "From nine to five."


@app.post("/voice")
async def voice(request: Request) -> Response:
    form = dict(parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True))
    if not signatures.validate(f"{PUBLIC_URL}/voice", form, request.headers.get("x-twilio-signature", "")):
        raise HTTPException(status.HTTP_403_FORBIDDEN)
    twiml = VoiceResponse()
    twiml.connect().stream(url=STREAM_URL)
    twiml.say("Sorry, this call cannot go on. Please call again.")  # reached only if we close the stream
    return Response(str(twiml), media_type="text/xml")


@app.websocket("/stream/")
async def stream(phone: WebSocket) -> None:
    if not signatures.validate(STREAM_URL, {}, phone.headers.get("x-twilio-signature", "")):
        await phone.close(status.WS_1008_POLICY_VIOLATION)
        return
    await phone.accept()
    unplayed: dict[str, turnlog.AudioChunk] = {}  # by the name of the mark that follows each
    try:
        while (message := await phone.receive_json())["event"] != "start":
            pass
        stream_sid = message["start"]["streamSid"]
        async with (
            turnlog.connect(
                MODEL,
                url=URL,
                api_key="simulated" if URL else None,
                audio_format="ulaw",
                instructions="You answer a bicycle shop's phone. Greet the caller, and keep your answers short.",
                tools=[opening_hours],
                log=f"turnlog-{stream_sid}.jsonl",
                limits=turnlog.Limits(seconds=30 * 60),
            ) as session,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(listen, phone, session, unplayed)
            await speak(phone, session, unplayed, stream_sid)  # until the session ends
            tasks.cancel_scope.cancel()
        await phone.close()
    except* WebSocketDisconnect:
        pass
    except* turnlog.TurnlogError as failed:
        logging.error("The call failed: %s", failed.exceptions[0])
        await phone.close(status.WS_1011_INTERNAL_ERROR)


async def listen(phone: WebSocket, session: turnlog.Session, unplayed: dict[str, turnlog.AudioChunk]) -> None:
    press, pressed = anyio.create_memory_object_stream[str](math.inf)
    async with press, pressed, anyio.create_task_group() as tasks:
        tasks.start_soon(gather_keys, pressed, session)
        while True:
            match await phone.receive_json():
                case {"event": "media", "media": {"payload": payload}}:
                    await session.send_audio(base64.b64decode(payload))
                case {"event": "dtmf", "dtmf": {"digit": key}}:
                    press.send_nowait(key)
                case {"event": "mark", "mark": {"name": name}} if name in unplayed:
                    session.played(unplayed.pop(name))
                case {"event": "stop"}:
                    raise WebSocketDisconnect


async def gather_keys(pressed: ObjectReceiveStream[str], session: turnlog.Session) -> None:
    """Twilio sends each key alone. A number ends at `#` or at a pause, and gets one reply."""
    async for keys in pressed:
        with anyio.move_on_after(KEY_PAUSE_SECONDS) as pause:
            while not keys.endswith("#") and len(keys) < MOST_KEYS:
                keys += await pressed.receive()
                pause.deadline = anyio.current_time() + KEY_PAUSE_SECONDS
        await session.send_keys(keys)


async def speak(
    phone: WebSocket, session: turnlog.Session, unplayed: dict[str, turnlog.AudioChunk], stream_sid: str
) -> None:
    async def send(event: str, **fields: object) -> None:
        await phone.send_json({"event": event, "streamSid": stream_sid, **fields})

    speech, names = session.audio(), map(str, itertools.count())
    await session.request_reply()  # the greeting; `audio()` comes first, so that none of it is missed
    async for chunk in speech:
        if chunk.clear:
            unplayed.clear()  # Twilio returns the marks of what it drops, too
            await send("clear")
        else:
            unplayed[name := next(names)] = chunk
            await send("media", media={"payload": base64.b64encode(chunk.data).decode()})
            await send("mark", mark={"name": name})
