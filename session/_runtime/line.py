"""Joins one socket to the engine. It decides nothing."""

from collections.abc import Callable
from typing import Protocol

from turnlog._transport.backend import Flag
from turnlog._transport.sockets import Socket
from turnlog.core.engine.connection import OVER, Connection
from turnlog.core.engine.engine import Engine
from turnlog.core.log import events as ev


class Stepper(Protocol):
    """What a line needs of the runtime."""

    engine: Engine

    def awake(self) -> bool: ...

    def pump(self) -> None: ...

    def pump_soon(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Line:
    def __init__(
        self, runtime: Stepper, connection: Connection, over: Flag, stored: Callable[[bytes], str] | None
    ) -> None:
        """With `stored`, each frame is recorded as that function gives it."""
        self._runtime, self._engine, self._connection = runtime, runtime.engine, connection
        self._over, self._stored = over, stored
        self._socket: Socket | None = None

    async def attend(self, socket: Socket) -> None:
        """Returns when the connection is over."""
        self._socket = socket
        try:
            self._runtime.awake()
            self._connection.socket_opened()
            self._runtime.pump()
            await self._over.wait()
        finally:
            self._socket = None

    def carry_out(self) -> None:
        if socket := self._socket:
            for frame in self._connection.take_frames():
                socket.write(frame)
                if self._stored:
                    self._engine.record(ev.FrameRecorded("send", self._stored(frame)))
        if self._connection.phase is OVER:
            self._over.set()

    # The socket's listener. The last two may be called from within a write, so they leave the pump for later.

    def on_frames(self, frames: list[bytes]) -> None:
        if self._is_current():
            for frame in frames:
                try:
                    if self._stored:
                        self._engine.record(ev.FrameRecorded("recv", self._stored(frame)))
                    self._engine.receive(frame)
                except Exception as error:
                    self._runtime.fail(error)
            self._runtime.pump()

    def on_congestion(self, congested: bool) -> None:
        if self._is_current():
            self._connection.set_congested(congested)
            self._runtime.pump_soon()

    def on_closed(self, code: int, reason: str) -> None:
        if self._is_current():
            self._connection.socket_closed(code, reason)
            self._over.set()

    def _is_current(self) -> bool:
        return self._runtime.awake() and self._engine.connection is self._connection
