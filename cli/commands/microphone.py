"""A stand-in for a microphone: recorded audio in real time, and silence in between."""

import asyncio
from typing import Self

from turnlog import Session, SessionClosedError, TurnlogError

FRAME_MS = 20


class Microphone:
    """It is on inside `async with`. The session's input format must be PCM."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsent = bytearray()
        self._played = asyncio.Event()
        self._error: TurnlogError | None = None

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        if self._error and not isinstance(self._error, SessionClosedError):
            raise self._error

    async def play(self, audio: bytes) -> None:
        """Returns when all of it has been sent, or the session is over."""
        if not self._task.done():
            self._unsent += audio
            self._played.clear()
            await self._played.wait()

    async def _run(self) -> None:
        size = 2 * (self._session.input_format.rate * FRAME_MS // 1000)
        clock = asyncio.get_running_loop().time
        due = clock()
        try:
            while True:
                frame = bytes(self._unsent[:size]).ljust(size, b"\0")
                del self._unsent[:size]
                await self._session.send_audio(frame)
                if not self._unsent:
                    self._played.set()
                due += FRAME_MS / 1000
                await asyncio.sleep(due - clock())
        except TurnlogError as error:
            self._error = error
            self._played.set()
