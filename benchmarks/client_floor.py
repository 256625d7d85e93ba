"""The floor: websockets, msgspec and the stdlib's base64. It keeps no state, and hands audio over as it reads it."""

import asyncio
import ssl
from binascii import a2b_base64, b2a_base64
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from workload import Dial, Job, Line, OnAudio


class _Typed(msgspec.Struct):
    type: str
    delta: str = ""


class _Blob(msgspec.Struct):
    data: str


class _Part(msgspec.Struct, rename="camel"):
    inline_data: _Blob


class _ModelTurn(msgspec.Struct):
    parts: list[_Part]


class _Content(msgspec.Struct, rename="camel"):
    model_turn: _ModelTurn | None = None
    turn_complete: bool = False


class _Gemini(msgspec.Struct, rename="camel"):
    server_content: _Content | None = None


async def _read_typed(socket: ClientConnection, on_audio: OnAudio, ended: asyncio.Event) -> None:
    decode = msgspec.json.Decoder(_Typed).decode
    while True:
        frame = decode(await socket.recv(decode=False))
        if frame.type in ("response.output_audio.delta", "session.output_audio.delta"):
            on_audio(a2b_base64(frame.delta))
        elif frame.type in ("response.done", "session.delegation.created"):  # GPT-Live marks no end of speech
            ended.set()


async def _read_gemini(socket: ClientConnection, on_audio: OnAudio, ended: asyncio.Event) -> None:
    decode = msgspec.json.Decoder(_Gemini).decode
    while True:
        if content := decode(await socket.recv(decode=False)).server_content:
            if content.model_turn:
                on_audio(a2b_base64(content.model_turn.parts[0].inline_data.data))
            elif content.turn_complete:
                ended.set()


def _ask_with(kind: str) -> Callable[[str], list[object]]:
    def frames(text: str) -> list[object]:
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        return [{"type": kind, "item": item}, {"type": "response.create"}]

    return frames


def _ask_gemini(text: str) -> list[object]:
    return [{"clientContent": {"turns": [{"role": "user", "parts": [{"text": text}]}], "turnComplete": True}}]


class _Protocol(NamedTuple):
    opening: bytes
    audio: bytes
    ask: Callable[[str], list[object]]
    read: Callable[[ClientConnection, OnAudio, asyncio.Event], Any]


_PROTOCOLS = {
    "openai": _Protocol(
        b'{"type":"session.update","session":{}}',
        b'{"type":"input_audio_buffer.append","audio":"%b"}',
        _ask_with("conversation.item.create"),
        _read_typed,
    ),
    "gemini": _Protocol(
        b'{"setup":{}}',
        b'{"realtimeInput":{"audio":{"mimeType":"audio/pcm;rate=24000","data":"%b"}}}',
        _ask_gemini,
        _read_gemini,
    ),
    "gpt-live": _Protocol(
        b'{"type":"session.start","session":{}}',
        b'{"type":"session.input_audio.append","audio":"%b"}',
        _ask_with("response.item.create"),
        _read_typed,
    ),
}


def prepare(job: Job, url: str) -> Dial:
    protocol, tls = _PROTOCOLS[job.provider], ssl.create_default_context() if job.tls else None

    @asynccontextmanager
    async def dial(on_audio: OnAudio) -> AsyncIterator[Line]:
        async def send_audio(data: bytes) -> None:
            await socket.send(protocol.audio % b2a_base64(data, newline=False), text=True)

        async def send_in_batches(data: bytes) -> None:
            batch.append(data)
            if len(batch) * job.mic_frame_ms >= job.mic_batch_ms:
                await send_audio(b"".join(batch))
                batch.clear()

        async def ask(text: str) -> None:
            ended.clear()
            for frame in protocol.ask(text):
                await socket.send(msgspec.json.encode(frame), text=True)
            await ended.wait()

        ended = asyncio.Event()
        batch: list[bytes] = []
        async with connect(url, ssl=tls, compression=None, proxy=None) as socket, asyncio.TaskGroup() as tasks:
            await socket.send(protocol.opening, text=True)
            reader = tasks.create_task(protocol.read(socket, on_audio, ended))
            yield Line(send_in_batches if job.mic_batch_ms else send_audio, ask)
            reader.cancel()

    return dial
