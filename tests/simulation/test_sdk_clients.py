"""Clients that we did not write, the vendors' own SDKs, each complete a tool round against `turnlog serve`."""

import asyncio
import base64
import json
import ssl
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
import trustme
from google import genai
from google.genai import types
from openai import AsyncOpenAI

pytestmark = pytest.mark.anyio

QUESTION = "What is the weather in Oslo?"
RESULT = "Rain"
ANSWER = f"The result is: {RESULT}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": SCHEMA}
MESSAGE = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]}


@asynccontextmanager
async def served(provider):
    """The URL of the real command, running in a process of its own."""
    command = [sys.executable, "-m", "turnlog.cli", "serve", "--provider", provider, "--port", "0"]
    server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(60):
            url = (await server.stdout.readline()).decode().strip()
            assert url.startswith("ws://127.0.0.1:")
            yield url
    finally:
        with suppress(ProcessLookupError):
            server.kill()
        await server.communicate()


@asynccontextmanager
async def behind_tls(url):
    """google-genai dials only `wss://`. Gives the front's address, and a context that trusts its certificate."""
    authority = trustme.CA()
    front, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(front)
    authority.configure_trust(trusting)

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(copy(reader, back_writer), copy(back_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=front) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", trusting


async def until(connection, kind):
    """The SDK's events up to the first of this type. Its parser is lenient, so each is validated in full here."""
    events = []
    while not events or events[-1].type != kind:
        events.append(event := await connection.recv())
        assert event.type != "error", event
        type(event).model_validate(event.to_dict(warnings=False))
    return events


async def test_openai_realtime():
    async with (
        served("openai") as url,
        AsyncOpenAI(api_key="test", websocket_base_url=url) as client,
        client.realtime.connect(model="gpt-realtime-2.1") as connection,
    ):
        await connection.session.update(session={"type": "realtime", "tools": [{"type": "function", **TOOL}]})
        await connection.conversation.item.create(item=MESSAGE)
        await connection.response.create()
        [call] = (await until(connection, "response.done"))[-1].response.output
        await connection.conversation.item.create(
            item={"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        )
        await connection.response.create()
        events = await until(connection, "response.done")

    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    response = events[-1].response
    assert (response.status, response.output[0].content[0].transcript) == ("completed", ANSWER)
    assert response.usage.output_tokens > 0
    assert any(event.type == "response.output_audio.delta" and event.delta for event in events)


async def test_openai_live():
    async def backend_event(kind):
        while (event := (await until(connection, "response.event"))[-1].event)["type"] != kind:
            pass
        return event

    async def keep_microphone_on():  # the session's clock runs on input audio
        while True:
            await connection.session.input_audio.append(audio=base64.b64encode(bytes(4800)).decode())
            await asyncio.sleep(0.1)

    backend = {"model": "gpt-6-luna", "tools": [{"type": "function", **TOOL}]}
    async with (
        served("gpt-live") as url,
        AsyncOpenAI(api_key="test", websocket_base_url=url) as client,
        client.live.connect() as connection,
        asyncio.TaskGroup() as tasks,
    ):
        await connection.session.start(
            session={"model": "gpt-live-1", "delegation": {"type": "responses", "responses": backend}}
        )
        await until(connection, "session.started")
        microphone = tasks.create_task(keep_microphone_on())
        await connection.response.item.create(item=MESSAGE)
        await connection.response.create()
        call = (await backend_event("response.output_item.done"))["item"]
        await backend_event("response.completed")
        await connection.response.item.create(
            item={"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
        )
        await connection.response.create()
        spoken = ""
        while RESULT not in spoken:
            spoken += (await until(connection, "session.output_transcript.delta"))[-1].delta
        microphone.cancel()
        await connection.session.close()
        closed = (await until(connection, "session.closed"))[-1]

    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Oslo"})
    assert spoken.strip() == ANSWER
    assert closed.reason == "close_requested"


async def test_google_genai():
    config = {
        "response_modalities": ["AUDIO"],
        "output_audio_transcription": {},
        "tools": [{"function_declarations": [TOOL]}],
    }
    calls, spoken, audio = [], "", b""
    async with served("gemini") as url, behind_tls(url) as (address, trusting):
        # The SDK's default version, v1, does not serve Live.
        options = types.HttpOptions(base_url=address, api_version="v1beta", async_client_args={"ssl": trusting})
        client = genai.Client(api_key="test", vertexai=False, http_options=options)
        async with client.aio.live.connect(model="gemini-3.1-flash-live-preview", config=config) as session:
            await session.send_client_content(turns={"role": "user", "parts": [{"text": QUESTION}]})
            async for message in session.receive():
                for call in message.tool_call.function_calls if message.tool_call else ():
                    calls.append((call.name, call.args))
                    result = {"id": call.id, "name": call.name, "response": {"output": RESULT}}
                    await session.send_tool_response(function_responses=result)
                if (content := message.server_content) and content.output_transcription:
                    spoken += content.output_transcription.text
                audio += message.data or b""

    assert calls == [("get_weather", {"city": "Oslo"})]
    assert spoken == ANSWER
    assert audio and message.usage_metadata.response_token_count > 0
