"""The wire on asyncio. What is read goes to the socket from the read callback, and no task is kept."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from turnlog._transport import websockets
from turnlog._transport.dialling import dial_over
from turnlog._transport.sockets import Listener, Socket
from turnlog.core.adapter import Endpoint


class _Wire(asyncio.Protocol):
    library = "asyncio"

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: Any = None
        self._early: asyncio.Queue[bytes] = asyncio.Queue()  # what is read before `start`
        self._deliver: Callable[[bytes], None] = self._early.put_nowait
        self._set_congested: Callable[[bool], None] = lambda congested: None

    async def connect(self, host: str, port: int, socket: Any = None) -> None:
        where: dict[str, Any] = {"sock": socket} if socket else {"host": host, "port": port}
        self._transport, _ = await self._loop.create_connection(lambda: self, **where)

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._transport = await self._loop.start_tls(self._transport, self, context, server_hostname=host)
        if self._transport is None:
            raise ConnectionResetError("the connection was lost")

    async def ask(self, data: bytes) -> bytes:
        self.send(data)
        return await self._early.get()

    def start(self, socket: websockets.WebSocket) -> None:
        self._deliver, self._set_congested = socket.receive, socket.set_congested
        self._transport.set_write_buffer_limits(websockets.HIGH_WATER_BYTES)
        while not self._early.empty():
            socket.receive(self._early.get_nowait())
        del self._early  # it is 3 KiB

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    # The loop calls these

    def data_received(self, data: bytes) -> None:
        self._deliver(data)

    def eof_received(self) -> None:
        self._deliver(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self._deliver(b"")

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._set_congested(False)


def dial(endpoint: Endpoint, listener: Listener) -> AbstractAsyncContextManager[Socket]:
    return dial_over(_Wire(), endpoint, listener)
