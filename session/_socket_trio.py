"""A socket on trio. Frames go to the listener from the reading task, and only one other task writes.

As websockets has it, reading waits behind a blocked write, and a write that fails loses the frames just read.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Event, State
from websockets.trio.client import ClientConnection, connect

from turnlog import _websockets
from turnlog._network import CLOSE_SECONDS, DialFailed, Listener, Socket
from turnlog.core.adapter import Endpoint


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the key is for this host alone


class _Connection(ClientConnection):
    def __init__(self, listener: Listener, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._listener = listener
        self._fragments = _websockets.Fragments()
        self._unsent = bytearray()
        self._congested = False
        self._wake = trio.Event()
        self._ended = trio.Event()
        self.nursery.start_soon(self._keep_writing)

    def write(self, frame: bytes) -> None:
        if self.protocol.state is State.OPEN:
            self.protocol.send_text(frame)
            self._queue_data()

    async def send_data(self) -> None:
        self._queue_data()
        if self.protocol.state is State.CLOSING:
            self._ended.set()

    def process_event(self, event: Event) -> None:
        if not isinstance(event, Frame) or event.opcode not in DATA_OPCODES:
            super().process_event(event)
        elif (message := self._fragments.add(event)) is not None:
            self._listener.on_frames([message])

    async def close_stream(self) -> None:
        self._ended.set()
        await super().close_stream()

    async def report_end(self) -> None:
        await self._ended.wait()
        self._listener.on_closed(*_websockets.close_of(self.protocol))

    def _queue_data(self) -> None:
        for data in self.protocol.data_to_send():
            self._unsent += data
            self._wake.set()
        if len(self._unsent) > _websockets.HIGH_WATER_BYTES and not self._congested:
            self._congested = True
            self._listener.on_congestion(True)

    async def _keep_writing(self) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):  # the reader finds out too, and reports it
            while True:
                await self._wake.wait()
                self._wake = trio.Event()
                data, self._unsent = self._unsent, bytearray()
                await self.stream.send_all(data)
                if self._congested and len(self._unsent) <= _websockets.HIGH_WATER_BYTES:
                    self._congested = False
                    self._listener.on_congestion(False)


@asynccontextmanager
async def dial(endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
    def create(*args: Any, **kwargs: Any) -> _Connection:
        return _Connection(listener, *args, **kwargs)

    failure: Exception | None = None
    async with trio.open_nursery() as nursery:
        try:
            with _websockets.dial_errors(endpoint):
                settings = _websockets.settings(endpoint)
                settings.update(create_connection=create)
                connection = await _Connect(endpoint.url, **settings).connect(nursery)
        except trio.BrokenResourceError as error:
            failure = DialFailed(_websockets.dial_problem(error.__cause__ or error, endpoint))
        except DialFailed as error:
            failure = error
        else:
            assert isinstance(connection, _Connection)
            nursery.start_soon(connection.report_end)
            try:
                yield connection
            except Exception as error:
                failure = error
            finally:
                with trio.move_on_after(CLOSE_SECONDS, shield=True):
                    await connection.aclose()
                await trio.aclose_forcefully(connection.stream)
        nursery.cancel_scope.cancel()
    if failure:  # raised out here, so that the nursery does not wrap it
        raise failure
