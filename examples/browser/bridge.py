"""Joins a web page to a session.

The socket carries audio both ways as binary frames (16-bit PCM at 24 kHz), and everything else as JSON. If the call
fails, the socket's closing reason is a sentence for the page to show.
"""

import itertools
import json
import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import anyio
from fastapi import FastAPI, WebSocket, WebSocketDisconnect, status
from fastapi.staticfiles import StaticFiles

import turnlog
from turnlog import events

Agent = Callable[[], AbstractAsyncContextManager[turnlog.Session]]

KEYPAD = re.compile(r"[0-9*]{0,64}#")
UNANSWERED = ("failed", "lost", "timed_out")
# An error's own text is for the server's log, since it may name hosts and accounts.
REASONS = {
    turnlog.ConfigError: "The app is not set up correctly. Its output says why.",
    turnlog.ProviderError: "The provider refused the call. Check the key and the model's name.",
    turnlog.ConnectionLostError: "The provider cannot be reached.",
    turnlog.LimitError: "The call reached its limit.",
}


def voice_page(agent: Agent) -> FastAPI:
    """An app that serves the page, and enters `agent()` for each call."""
    app = FastAPI()

    @app.websocket("/call")
    async def call(page: WebSocket) -> None:
        # Browsers let any site open a WebSocket, and this one spends your key.
        if urlsplit(page.headers.get("origin", "")).netloc != page.headers["host"]:
            await page.close(status.WS_1008_POLICY_VIOLATION)
            return
        await page.accept()
        code, reason = status.WS_1000_NORMAL_CLOSURE, None
        try:
            await Bridge(page).run(agent)
        except* WebSocketDisconnect:
            pass
        except* turnlog.TurnlogError as failed:
            error: BaseException = failed
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            logging.error("The call failed: %s", error)
            code = status.WS_1011_INTERNAL_ERROR
            reason = next((text for kind, text in REASONS.items() if isinstance(error, kind)), "The call failed.")
        with suppress(WebSocketDisconnect, RuntimeError):  # the page may have closed it first
            await page.close(code, reason)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


class Bridge:
    def __init__(self, page: WebSocket) -> None:
        self.page = page
        self.session: turnlog.Session | None = None
        self.unplayed: dict[int, turnlog.AudioChunk] = {}

    async def run(self, agent: Agent) -> None:
        """Returns when the session ends. Raises `WebSocketDisconnect` if the page hangs up first."""
        async with anyio.create_task_group() as listening:
            listening.start_soon(self.listen)  # from the start, so that hanging up stops the dialling too
            async with agent() as session, anyio.create_task_group() as tasks:
                # Each stream is taken before any await, since the agent may speak first.
                self.session = session
                tasks.start_soon(self.speak, session.audio())
                tasks.start_soon(self.show_captions, session.captions())
                tasks.start_soon(self.show_failures, session.replies())
                tasks.start_soon(self.show_progress, session, session.events())
            listening.cancel_scope.cancel()

    async def tell(self, type: str, **fields: object) -> None:
        await self.page.send_json({"type": type, **fields})

    async def listen(self) -> None:
        while (frame := await self.page.receive())["type"] != "websocket.disconnect":
            if (session := self.session) is None:
                continue
            with suppress(turnlog.SessionClosedError):  # the page is about to learn of it
                if (audio := frame.get("bytes")) is not None:
                    await session.send_audio(audio)
                    continue
                match json.loads(frame["text"]):
                    case {"type": "played", "number": int(number)} if number in self.unplayed:
                        session.played(self.unplayed.pop(number))
                    case {"type": "text", "text": str(text)}:
                        send = session.send_keys if KEYPAD.fullmatch(text) else session.send
                        await self.tell("queued", id=await send(text))  # ahead of anything else with that id
        raise WebSocketDisconnect(frame["code"])

    async def speak(self, speech: AsyncIterator[turnlog.AudioChunk]) -> None:
        numbers = itertools.count()  # the page counts binary frames in the same way
        async for chunk in speech:
            if chunk.clear:
                self.unplayed.clear()
                await self.tell("clear")
            else:
                self.unplayed[next(numbers)] = chunk
                await self.page.send_bytes(chunk.data)

    async def show_captions(self, captions: AsyncIterator[turnlog.Caption]) -> None:
        async for caption in captions:
            await self.tell("caption", id=caption.id, speaker=caption.speaker, text=caption.text, final=caption.final)

    async def show_failures(self, replies: AsyncIterator[turnlog.Reply]) -> None:
        async for reply in replies:
            if reply.status in UNANSWERED:
                await self.tell("unanswered")

    async def show_progress(self, session: turnlog.Session, records: AsyncIterator[turnlog.Record]) -> None:
        await self.tell("state", state=(shown := session.state))
        async for record in records:
            if session.state != shown:
                await self.tell("state", state=(shown := session.state))
            match record.event:
                case events.SpeechStarted(turn_id=id):  # keeps its place, since its words may come after the reply
                    await self.tell("speaking", id=id)
                case events.TranscriptEnded(turn_id=id) | events.SpeechAbandoned(turn_id=id):
                    await self.tell("spoken", id=id)
                case events.InputSent(id=id):
                    await self.tell("sent", id=id)
                case events.PlaybackCut(response_id=id):
                    await self.tell("cut", id=id, why="Interrupted")
                case events.ResponseEnded(response_id=id, status="lost"):
                    await self.tell("cut", id=id, why="Lost with the connection")
