"""One socket, from its dial to its close, and the way between it and the engine. It decides nothing.

A line that is not the engine's yet is a *standby*. It keeps what it reads for later, but for the answer to a handshake.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

import anyio

from turnlog._config.secrets import Redactor
from turnlog._config.target import Credentials, Target
from turnlog._transport.backend import Backend
from turnlog._transport.network import Network
from turnlog._transport.sockets import DialFailed, Socket
from turnlog.core import jsontext
from turnlog.core.adapter import Ending, Endpoint, Failed
from turnlog.core.engine.connection import OVER, Connection
from turnlog.core.engine.engine import Engine
from turnlog.core.errors import ConfigError
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem

CREDENTIALS_SECONDS = 10
_STANDBY_FRAMES = 4096


class Stepper(Protocol):
    """What a line needs of the runtime."""

    engine: Engine
    network: Network
    backend: Backend

    def awake(self) -> bool: ...

    def pump(self) -> None: ...

    def pump_soon(self) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def until_stopped(self) -> AbstractContextManager[Callable[[], None]]: ...


class Line:
    def __init__(self, runtime: Stepper, target: Target, on_news: Callable[[], None], *, records_frames: bool) -> None:
        """`on_news` is called when it opens, is ready, ends or closes, and when its connection wants a standby."""
        self._runtime, self._engine, self._on_news, self._records = runtime, runtime.engine, on_news, records_frames
        self.target = target
        self.credentials = Credentials("", {})
        self.redactor = Redactor()
        self.connection: Connection | None = None
        self.url = ""
        self.socket: Socket | None = None
        self.dialled_at = runtime.engine.clock.now
        self.is_closed = False
        self._ending: Ending | None = None
        self._state: object = None  # as `on_news` last told of it
        self._dialling = anyio.CancelScope()
        self._over = runtime.backend.new_flag()
        self._unread: list[bytes] = []
        self._unrecorded: list[ev.FrameRecorded] = []

    @property
    def ending(self) -> Ending | None:
        """Set once it is over."""
        return self.connection.ending if self.connection and self.connection.phase is OVER else self._ending

    async def run(self, begin: Callable[["Line"], Endpoint | None]) -> None:
        """`begin` gives it a connection, once it has credentials."""
        try:
            with self._runtime.until_stopped() as on_socket, self._dialling:
                if await self._has_credentials() and self._runtime.awake() and (endpoint := begin(self)):
                    self.url, self.dialled_at = endpoint.url, self._engine.clock.now
                    self._on_news()
                    await self._attend(endpoint, on_socket)
        except DialFailed as failed:
            if self.connection:
                self.connection.dial_failed(failed.error, failed.status, failed.retry_after)
        finally:
            self.socket, self.is_closed, self._ending = None, True, self.ending or Ending("rollover", None)
            self._on_news()

    async def _has_credentials(self) -> bool:
        try:
            with anyio.fail_after(CREDENTIALS_SECONDS):
                self.credentials = await self.target.credentials()
        except ConfigError:
            raise
        except Exception as error:  # its message may hold a key
            what = "timed out" if isinstance(error, TimeoutError) else f"raised {type(error).__name__}"
            self._ending = Ending("dial_failed", Problem("key_unavailable", f"{self.target.renewed_by} {what}"))
        return self._ending is None

    async def _attend(self, endpoint: Endpoint, on_socket: Callable[[], None]) -> None:
        async with self._runtime.network.dial(endpoint, self) as self.socket:
            on_socket()  # from now on the engine closes it, with a goodbye
            if self._is_current():
                self.take_over()
            self._on_news()
            await self._over.wait()

    def take_over(self) -> None:
        """The socket is open, and the connection is the engine's."""
        for frame in self._unrecorded:
            self._engine.record(frame)
        if self.connection:
            self.connection.socket_opened()
        unread, self._unread, self._unrecorded = self._unread, [], []
        self.carry_out()
        self.on_frames(unread)

    def close(self) -> None:
        self._over.set() if self.socket else self._dialling.cancel()

    def carry_out(self) -> None:
        if (connection := self.connection) is None:
            return
        self.write_frames()
        if connection.liveness.wants_ping and self.socket:
            connection.liveness.wants_ping = False
            self.socket.ping()
        if (state := (connection.phase, connection.wanted_standby)) != self._state:
            self._state = state
            self._on_news()

    def write_frames(self) -> None:
        """All that is left to do after a step that only sent audio."""
        if (connection := self.connection) and connection.adapter.frames and (socket := self.socket):
            for frame in connection.take_frames():
                socket.write(frame)
                if self._records:
                    self._record("send", frame)

    def _record(self, direction: str, frame: bytes) -> None:
        event = ev.FrameRecorded(direction, self.redactor.frame(frame))
        self._engine.record(event) if self._engine.connection is self.connection else self._unrecorded.append(event)

    # The socket's listener. The last two may be called from within a write, so they leave the pump for later.

    def on_frames(self, frames: list[bytes]) -> None:
        if not self._is_current():
            return self._read_on_standby(frames)
        for frame in frames:
            try:
                if self._records:
                    self._record("recv", frame)
                self._engine.receive(frame)
            except Exception as error:
                self._runtime.fail(error)
        return self._runtime.pump()

    def _read_on_standby(self, frames: list[bytes]) -> None:
        self._unread += frames
        if not (connection := self.connection) or connection.phase is OVER:
            return self._unread.clear()
        while self._unread and connection.basis and not connection.adapter.ready:
            frame = self._unread.pop(0)
            if self._records:
                self._record("recv", frame)
            with suppress(jsontext.Malformed):
                connection.adapter.receive(frame)
        failures = [signal.ending for signal in connection.adapter.events if isinstance(signal, Failed)]
        if failures or len(self._unread) > _STANDBY_FRAMES:
            connection.end(next(iter(failures), Ending("read_failed", None)))
        return self._on_news()

    def on_pong(self) -> None:
        if self._is_current() and self.connection:
            self.connection.liveness.ponged(self._engine.clock.now)
            if self.connection.wanted_standby:
                self._runtime.pump_soon()

    def on_congestion(self, congested: bool) -> None:
        if self._runtime.awake() and self.connection:
            self.connection.set_congested(congested)
            self._runtime.pump_soon()

    def on_closed(self, code: int, reason: str) -> None:
        if self._runtime.awake() and self.connection:
            self.connection.socket_closed(code, reason)
            self._over.set()
            self._on_news()

    def _is_current(self) -> bool:
        return self._runtime.awake() and self._engine.connection is self.connection
