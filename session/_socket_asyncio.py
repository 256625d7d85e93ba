"""A socket on asyncio. Frames go to the listener from the read callback, and to the transport at once.

`recv()` and `send()` would cost a task switch per frame, and a frame could be lost between them and a cancellation.
"""

import functools
import os
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from websockets.asyncio.client import ClientConnection, connect
from websockets.frames import DATA_OPCODES, Frame, apply_mask  # type: ignore[attr-defined]
from websockets.protocol import Event, State

from turnlog import _websockets
from turnlog._network import CLOSE_SECONDS, Listener, Socket
from turnlog.core.adapter import Endpoint

_TEXT_HEADER = struct.Struct("!BBH4s").pack  # RFC 6455, 5.2: a final text frame, masked, with a 16-bit length


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the key is for this host alone


class _Connection(ClientConnection):
    def __init__(self, listener: Listener, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._listener = listener
        self._fragments = _websockets.Fragments()
        self._messages: list[bytes] = []

    def write(self, frame: bytes) -> None:
        if self.protocol.state is not State.OPEN or self.transport.is_closing():
            return
        if 126 <= len(frame) < 1 << 16:  # all audio; the library's general path takes over twice as long
            mask = os.urandom(4)
            self.transport.write(_TEXT_HEADER(0x81, 0xFE, len(frame), mask) + apply_mask(frame, mask))
        else:
            self.protocol.send_text(frame)
            self.send_data()

    def process_event(self, event: Event) -> None:
        if not isinstance(event, Frame) or event.opcode not in DATA_OPCODES:
            super().process_event(event)
        elif (message := self._fragments.add(event)) is not None:
            self._messages.append(message)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if messages := self._messages:
            self._messages = []
            self._listener.on_frames(messages)
        if self.protocol.state is State.CLOSING:
            self._listener.on_closed(*_websockets.close_of(self.protocol))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.response and self.response.status_code == 101:
            self._listener.on_closed(*_websockets.close_of(self.protocol))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._listener.on_congestion(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._listener.on_congestion(False)


async def _open(endpoint: Endpoint, listener: Listener) -> _Connection:
    settings = _websockets.settings(endpoint)
    settings.update(
        create_connection=functools.partial(_Connection, listener), write_limit=_websockets.HIGH_WATER_BYTES
    )
    with _websockets.dial_errors(endpoint):
        connection = await _Connect(endpoint.url, **settings)
    assert isinstance(connection, _Connection) and connection.request and connection.response
    # They would stay for the whole call: 4 KiB, and the key among them.
    connection.request.headers.clear()
    connection.response.headers.clear()
    return connection


@asynccontextmanager
async def dial(endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
    connection = await _open(endpoint, listener)
    try:
        yield connection
    finally:
        try:
            with anyio.move_on_after(CLOSE_SECONDS, shield=True):
                await connection.close()
        finally:
            connection.transport.abort()
