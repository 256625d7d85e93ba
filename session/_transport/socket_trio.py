"""The wire on trio: a task that reads, and one that writes. Reading never waits behind a write."""

import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import trio

from turnlog._transport import websockets
from turnlog._transport.dialling import dial_over
from turnlog._transport.sockets import Listener, Socket
from turnlog.core.adapter import Endpoint


class _Wire:
    library = "trio"

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._running = trio.CancelScope(shield=True)  # a call that is cancelled still says goodbye
        self._stream: Any = None
        self._socket: websockets.WebSocket | None = None
        self._unsent = bytearray()
        self._wake = trio.Event()

    async def connect(self, host: str, port: int, socket: Any = None) -> None:
        self._stream = trio.SocketStream(socket) if socket else await trio.open_tcp_stream(host, port)

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._stream = trio.SSLStream(self._stream, context, server_hostname=host, https_compatible=True)
        with _as_os_errors():
            await self._stream.do_handshake()

    async def ask(self, data: bytes) -> bytes:
        with _as_os_errors():
            await self._stream.send_all(data)
            return bytes(await self._stream.receive_some())

    def start(self, socket: websockets.WebSocket) -> None:
        self._socket = socket
        self._nursery.start_soon(self._run, socket)

    def send(self, data: bytes) -> None:
        self._unsent += data
        self._wake.set()
        if self._socket and len(self._unsent) > websockets.HIGH_WATER_BYTES:
            self._socket.set_congested(True)

    async def abort(self) -> None:
        self._running.cancel()
        if self._stream:
            await trio.aclose_forcefully(self._stream)

    async def _run(self, socket: websockets.WebSocket) -> None:
        with self._running:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(self._read, socket)
                tasks.start_soon(self._write, socket)

    async def _read(self, socket: websockets.WebSocket) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in self._stream:
                socket.receive(data)
        socket.receive(b"")

    async def _write(self, socket: websockets.WebSocket) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):  # the reader finds out too, and reports it
            while True:
                await self._wake.wait()
                data, self._unsent, self._wake = self._unsent, bytearray(), trio.Event()
                await self._stream.send_all(data)
                socket.set_congested(len(self._unsent) > websockets.HIGH_WATER_BYTES)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError as error:
        raise error.__cause__ if isinstance(error.__cause__, OSError) else OSError(str(error)) from None


@asynccontextmanager
async def dial(endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
    failure: Exception | None = None
    async with trio.open_nursery() as nursery:
        try:
            async with dial_over(_Wire(nursery), endpoint, listener) as socket:
                yield socket
        except Exception as error:
            failure = error
    if failure:  # raised out here, so that the nursery does not wrap it
        raise failure
