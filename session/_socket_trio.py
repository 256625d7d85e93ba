"""A socket on trio: one task reads and one writes."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.client import ClientConnection, connect

from turnlog import _websockets
from turnlog._network import CLOSE_SECONDS, DialFailed, Listener, Socket
from turnlog.core.adapter import Endpoint
from turnlog.core.values import Problem


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the key is for this host alone


class _Socket:
    def __init__(self, connection: ClientConnection, listener: Listener) -> None:
        self._connection = connection
        self._listener = listener
        self._unsent: deque[bytes | None] = deque()  # None asks for the close
        self._size = 0
        self._wake = trio.Event()
        self.read_all = trio.Event()

    def write(self, frame: bytes) -> None:
        self._unsent.append(frame)
        self._wake.set()
        self._size += len(frame)
        if self._size > _websockets.HIGH_WATER_BYTES >= self._size - len(frame):
            self._listener.on_congestion(True)

    def close(self) -> None:
        self._unsent.append(None)
        self._wake.set()

    async def read(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                self._listener.on_frames([await self._connection.recv(decode=False)])
        self._listener.on_closed(*_websockets.close_of(self._connection.protocol))
        self.read_all.set()

    async def send(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                await self._wake.wait()
                self._wake = trio.Event()
                while self._unsent:
                    if (frame := self._unsent.popleft()) is None:
                        await self._connection.aclose()
                        return
                    await self._connection.send(frame, text=True)
                    self._size -= len(frame)
                    if self._size <= _websockets.HIGH_WATER_BYTES < self._size + len(frame):
                        self._listener.on_congestion(False)


@asynccontextmanager
async def dial(endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
    failure = None
    async with trio.open_nursery() as nursery:
        try:
            with _websockets.dial_errors(endpoint):
                connection = await _Connect(endpoint.url, **_websockets.settings(endpoint)).connect(nursery)
        except (DialFailed, trio.BrokenResourceError) as error:
            cause = Problem("dial_failed", str(error.__cause__ or error))
            failure = error if isinstance(error, DialFailed) else DialFailed(cause)
        else:
            socket = _Socket(connection, listener)
            nursery.start_soon(socket.read)
            nursery.start_soon(socket.send)
            yield socket
            socket.close()
            with trio.move_on_after(CLOSE_SECONDS):
                await socket.read_all.wait()
            await trio.aclose_forcefully(connection.stream)
        nursery.cancel_scope.cancel()
    if failure:  # raised out here, so that the nursery does not wrap it
        raise failure
