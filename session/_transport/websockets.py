"""A WebSocket with no I/O of its own, on the sans-IO protocol of `websockets`. Each event loop supplies a `Wire`.

    opening ──► open ──► closing ──► ended
       └────────────────────────────► ended, with `handshake_exc`

The wire pushes in what it reads, and whole messages reach the listener in that same call. `recv()` and `send()`
would cost a task switch per frame, and a frame could be lost between them and a cancellation.

The listener hears of the close when closing begins, since a server may keep the TCP connection long after its close
frame. It is the server that ends that connection (RFC 6455, 7.1.1), so we wait for it, within a bound.
"""

import logging
import platform
from collections.abc import Callable

import anyio
from websockets import __version__ as library_version  # type: ignore[attr-defined]
from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import WebSocketURI

from turnlog._transport.sockets import CLOSE_SECONDS, Listener
from turnlog.core import limits

HIGH_WATER_BYTES = 1 << 16

_OPEN = State.OPEN  # looking it up for each frame is measurable
_DATA = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
_USER_AGENT = f"Python/{platform.python_version()} websockets/{library_version}"
_LOGGER = logging.getLogger("turnlog.websockets")
_LOGGER.setLevel(logging.INFO)  # at DEBUG, which an app may set for all loggers, websockets prints our key


class WebSocket:
    def __init__(self, uri: WebSocketURI, send: Callable[[bytes], None], listener: Listener) -> None:
        # No compression: base64 audio hardly shrinks, and deflate doubles the CPU of a call.
        self._protocol = ClientProtocol(uri, max_size=limits.FRAME_BYTES, logger=_LOGGER)
        self._send, self._listener = send, listener
        self._fragments = bytearray()  # one buffer, so that many small ones cost no more than their bytes
        self._changed: anyio.Event | None = None  # while a task waits for the handshake or the end
        self._congested = False

    # For the session

    async def open(self, headers: dict[str, str]) -> None:
        """A redirect is a refusal like any other, since the key is for this host alone."""
        protocol = self._protocol
        request = protocol.connect()
        request.headers.update(headers)
        request.headers.setdefault("User-Agent", _USER_AGENT)
        protocol.send_request(request)
        self._flush()
        while protocol.state is State.CONNECTING and not protocol.handshake_exc:
            await self._change()
        if protocol.handshake_exc:
            raise protocol.handshake_exc

    def write(self, frame: bytes) -> None:
        if (protocol := self._protocol).state is _OPEN:
            protocol.send_text(frame)
            for data in protocol.data_to_send():
                self._send(data)

    def ping(self) -> None:
        if self._protocol.state is _OPEN:
            self._protocol.send_ping(b"")
            self._flush()

    async def close(self) -> None:
        if self._protocol.state is _OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            while self._protocol.state is State.CLOSING:
                await self._change()

    # For the wire

    def receive(self, data: bytes) -> None:
        """Nothing stands for the end of the stream."""
        protocol, messages = self._protocol, []
        if data:
            protocol.receive_data(data)
        else:
            protocol.receive_eof()
        for event in protocol.events_received():
            if not isinstance(event, Frame):
                if not protocol.handshake_exc:
                    event.headers.clear()  # the parser would keep them for the whole call
            elif event.opcode not in _DATA:
                self._flush()
                if event.opcode is Opcode.PONG:
                    self._listener.on_pong()
            elif event.fin and not self._fragments:
                messages.append(bytes(event.data))
            else:
                self._fragments += event.data
                if event.fin:
                    messages.append(bytes(self._fragments))
                    self._fragments.clear()
        if messages:
            self._listener.on_frames(messages)
        if self._changed:
            self._changed.set()
        if protocol.state is not _OPEN:
            self._flush()
            self._report_close()

    def set_congested(self, congested: bool) -> None:
        """More than `HIGH_WATER_BYTES` wait to be written, or no longer."""
        if congested != self._congested:
            self._congested = congested
            self._listener.on_congestion(congested)

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:  # an empty piece asks for a half-close, which TLS lacks; the wire is aborted soon after
                self._send(data)

    def _report_close(self) -> None:
        protocol = self._protocol
        if protocol.state in (State.CLOSING, State.CLOSED) and not protocol.handshake_exc:
            close = protocol.close_rcvd if protocol.close_rcvd_then_sent else protocol.close_sent or protocol.close_rcvd
            self._listener.on_closed(*((close.code, close.reason) if close else (1006, "the connection was lost")))

    async def _change(self) -> None:
        self._changed = anyio.Event()
        await self._changed.wait()
        self._changed = None
