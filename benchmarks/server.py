"""The provider's end, on loopback. It prints its port, and what it counted once its input is closed.

It runs no task per call, so that it is cheaper than any client and the client is what saturates first.
"""

import asyncio
import binascii
import json
import ssl
import sys
import time
from dataclasses import asdict, dataclass, field

import msgspec
import pybase64
from scripts import SCRIPTS, Audio, Frames
from websockets.frames import DATA_OPCODES
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol
from workload import REPLY_FRAME_MS, STAMP_BYTES, WARM_UP, Job


@dataclass
class Counts:
    mic_bytes: int = 0
    reply_bytes: int = 0
    worst_lag_ms: float = 0  # behind the schedule of a paced reply
    faults: list[str] = field(default_factory=list)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, job: Job, counts: Counts) -> None:
        self._job, self._counts = job, counts
        self._script = SCRIPTS[job.provider]()
        self._socket = ServerProtocol()  # no extensions: a client that offers deflate is refused it
        self._write = self._socket.send_binary if self._script.binary else self._socket.send_text
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._socket.receive_data(data)
        for event in self._socket.events_received():
            if isinstance(event, Request):
                self._socket.send_response(self._socket.accept(event))
                self._play(self._script.greet(), self._loop.time())
            elif getattr(event, "opcode", None) in DATA_OPCODES:
                self._take(msgspec.json.decode(event.data))  # type: ignore[union-attr]
        self._flush()

    def _take(self, frame: dict[str, object]) -> None:
        if (encoded := self._script.microphone(frame)) is None:
            self._play(self._script.answer(frame), self._loop.time())
        elif (audio := pybase64.b64decode(encoded, validate=True)).strip(b"\0"):  # GPT-Live is sent silence in pauses
            self._counts.mic_bytes += len(audio)

    def _play(self, frames: Frames, due: float) -> None:
        """Send until the frames run out, or until a paced reply has to wait."""
        counts = self._counts
        counts.worst_lag_ms = max(counts.worst_lag_ms, (self._loop.time() - due) * 1000)
        while self._socket.state is State.OPEN and not self._transport.is_closing() and (frame := next(frames, None)):
            if isinstance(frame, Audio):
                stamp = time.monotonic_ns().to_bytes(STAMP_BYTES)
                self._write(frame.before + binascii.b2a_base64(stamp, newline=False) + frame.after)
                counts.reply_bytes += STAMP_BYTES + frame.after.index(b'"') * 3 // 4
            else:
                self._write(msgspec.json.encode(frame))
            if not self._job.one_write:
                self._flush()
            if isinstance(frame, Audio) and self._job.paced and self._script.question != WARM_UP:
                due += REPLY_FRAME_MS / 1000
                self._loop.call_at(due, self._play, frames, due)
                break
        self._flush()

    def _flush(self) -> None:
        if pieces := self._socket.data_to_send():
            self._transport.write(b"".join(pieces))
            if not pieces[-1]:  # how websockets asks for the end of the stream
                self._transport.close()


async def serve(job: Job, certificate: str) -> None:
    loop, counts, tls = asyncio.get_running_loop(), Counts(), None
    loop.set_exception_handler(lambda _, context: counts.faults.append(repr(context.get("exception", context))))
    if job.tls:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    server = await loop.create_server(lambda: Connection(job, counts), "127.0.0.1", 0, ssl=tls, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(asdict(counts)))


if __name__ == "__main__":
    asyncio.run(serve(Job(**json.loads(sys.argv[1])), sys.argv[2]))
