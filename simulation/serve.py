"""A simulated provider behind a real WebSocket, with the autopilot as its model. It runs on asyncio."""

import asyncio
import json
import logging
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from websockets.asyncio import server as websocket
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from turnlog.simulation.autopilot import Autopilot, Script
from turnlog.simulation.providers import Provider, provider_named
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.gemini.server import GeminiServer
from turnlog.simulation.servers.truth import Close, Json

STEP_SECONDS = 0.02
FRAME_BYTES = 32 * 2**20
RESUMABLE_NAMES = 256  # the newest are kept, and with them their calls

_NAME_IN_PATH = re.compile(r"(?:[?&]conversation_id=|/sessions/)([^/?&]+)")
# Left to itself, `websockets` prints a traceback for every port scan and browser that comes by.
_LOGGER = logging.getLogger(__name__)
_LOGGER.addHandler(logging.NullHandler())


@dataclass(eq=False)
class _Call:
    autopilot: Autopilot
    socket: websocket.ServerConnection | None = None


class _Connection(websocket.ServerConnection):
    call: _Call


class Served:
    """Give `model`, `url` and any key to `turnlog.connect`."""

    def __init__(self, provider: Provider, script: Script | None) -> None:
        self.url = ""
        self.model = provider.model
        self._provider, self._script = provider, script
        self._sockets: set[_Connection] = set()
        self._resumable: dict[str, _Call] = {}
        self._serial = self._tick = 0
        self._epoch = time.time() - time.monotonic()

    @property
    def servers(self) -> list[Server]:
        """Those of the connections that are open."""
        return [socket.call.autopilot.server for socket in self._sockets]

    def drop(self) -> None:
        """Cut every connection with no closing handshake, as a network does."""
        for socket in self._sockets:
            socket.transport.abort()

    @contextmanager
    def _driving(self, call: _Call) -> Iterator[Server]:
        # All servers count on from one number: a client that dials again must not be given an id for a second time.
        server = call.autopilot.server
        server.truth.serial_before += self._serial - server.truth.serial
        server.truth.serial = self._serial
        server.advance(self._epoch + time.monotonic())
        try:
            yield server
        finally:
            self._serial = server.truth.serial

    def _upgrade(self, socket: websocket.ServerConnection, request: Request) -> Response | None:
        assert isinstance(socket, _Connection)
        named = _NAME_IN_PATH.search(request.path)
        call = self._resumable.get(named[1]) if named else None
        status = self._accept(socket, call or _Call(Autopilot(self._provider.server(), self._script)))
        return socket.respond(status, "The simulated provider refused the key, model or path.\n") if status else None

    def _accept(self, socket: _Connection, call: _Call) -> int | None:
        assert socket.request
        headers = {name.lower(): value for name, value in socket.request.headers.raw_items()}
        with self._driving(call) as server:
            status = server.accept(socket.request.path, headers)
        if not status:
            if call.socket:
                call.socket.transport.abort()
            socket.call, call.socket = call, socket
        return status

    async def _converse(self, socket: websocket.ServerConnection) -> None:
        assert isinstance(socket, _Connection)
        self._sockets.add(socket)
        try:
            with suppress(ConnectionClosed):
                message = None
                while socket.call.socket is socket:
                    await self._step(socket, message)
                    message = None
                    with suppress(TimeoutError):
                        async with asyncio.timeout(STEP_SECONDS):
                            message = await socket.recv()
        finally:
            self._sockets.remove(socket)
            if socket.call.socket is socket:
                socket.call.socket = None
                socket.call.autopilot.server.disconnect()

    async def _step(self, socket: _Connection, message: str | bytes | None) -> None:
        frame = None if message is None else _parse(message)
        if frame and (call := self._resumable.get(_handle_in(frame))) and call is not socket.call:
            self._accept(socket, call)
        with self._driving(socket.call) as server:
            if frame is not None and server.open:
                server.sent_tick = self._tick
                server.receive(frame)
            socket.call.autopilot.step()
        while server.outgoing and socket.call.socket is socket:
            sent = server.outgoing.popleft()
            sent.read_tick = self._tick = self._tick + 1
            if isinstance(sent.payload, Close):
                await socket.close(sent.payload.code, sent.payload.reason)
            else:
                self._remember(sent.payload, socket.call)
                await socket.send(json.dumps(sent.payload), text=not isinstance(server, GeminiServer))

    def _remember(self, payload: Json, call: _Call) -> None:
        match payload:
            case (
                {"sessionResumptionUpdate": {"newHandle": name}}
                | {"type": "conversation.created", "conversation": {"id": name}}
                | {"type": "session.started", "session": {"id": name}}
            ):
                self._resumable[name] = call
                if len(self._resumable) > RESUMABLE_NAMES:
                    del self._resumable[next(iter(self._resumable))]


def _parse(message: str | bytes) -> Json:
    """What is not a JSON object becomes an empty one, which each provider refuses in its own way."""
    try:
        frame = json.loads(message)
    except (ValueError, RecursionError):
        return {}
    return frame if isinstance(frame, dict) else {}


def _handle_in(frame: Json) -> str:
    match frame.get("setup"):
        case {"sessionResumption": {"handle": str(handle)}} | {"session_resumption": {"handle": str(handle)}}:
            return handle
    return ""


@asynccontextmanager
async def serve(
    provider: str, *, host: str = "127.0.0.1", port: int = 0, script: Script | None = None
) -> AsyncIterator[Served]:
    """Serve any number of calls, on any path. Port 0 takes a free one."""
    served = Served(provider_named(provider), script)
    async with websocket.serve(
        served._converse,
        host,
        port,
        process_request=served._upgrade,
        create_connection=_Connection,
        compression=None,
        max_size=FRAME_BYTES,
        close_timeout=1,
        logger=_LOGGER,
    ) as listening:
        address, bound_port = next(iter(listening.sockets)).getsockname()[:2]
        served.url = f"ws://{f'[{address}]' if ':' in address else address}:{bound_port}"
        yield served
