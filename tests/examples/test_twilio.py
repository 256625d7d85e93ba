"""examples/twilio_bridge.py under uvicorn, between a fake Twilio and a simulated provider, all on loopback."""

import asyncio
import base64
import hmac
import json
import runpy
from contextlib import asynccontextmanager
from xml.etree import ElementTree

import httpx
import pytest
from example_support import serving, until
from support import PROVIDERS, ROOT
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import turnlog
from turnlog import entries, events
from turnlog.simulation.autopilot import Script
from turnlog.simulation.serve import serve
from turnlog.simulation.servers import sound

pytestmark = pytest.mark.anyio

TOKEN, PUBLIC_URL, STREAM_URL = "auth-token", "https://shop.example", "wss://shop.example/stream/"
SID = "MZ0123"
LOG = f"turnlog-{SID}.jsonl"
VOICE, SILENCE = sound.hum(20, "ulaw", 8000), sound.silence(20, "ulaw", 8000)
QUESTION, INTERRUPTION = "Opening hours Monday?", "Thanks."
STORY = " ".join(f"word{n}" for n in range(200))


def signed(url, form=None, token=TOKEN):
    text = url + "".join(name + value for name, value in sorted((form or {}).items()))
    return {"X-Twilio-Signature": base64.b64encode(hmac.digest(token.encode(), text.encode(), "sha1")).decode()}


class Phone:
    """Twilio's end of a stream. It plays nothing until told to, so a test knows exactly what was heard."""

    def __init__(self, websocket):
        self.websocket = websocket
        self.microphone = SILENCE
        self.buffer = []  # audio as bytes, and marks as their names
        self.clears = 0
        self.tasks = []

    @property
    def buffered_ms(self):
        """Of the audio that has its mark."""
        return sum(len(audio) for audio, _ in zip(self.buffer[::2], self.buffer[1::2], strict=False)) / 8

    async def send(self, event, **fields):
        await self.websocket.send(json.dumps({"event": event, "streamSid": SID, **fields}))

    async def stream_microphone(self):
        while True:
            await self.send("media", media={"track": "inbound", "payload": base64.b64encode(self.microphone).decode()})
            await asyncio.sleep(0.02)

    async def receive(self):
        async for frame in self.websocket:
            message = json.loads(frame)
            assert message.pop("streamSid") == SID
            match message:
                case {"event": "media", "media": {"payload": payload}}:
                    self.buffer.append(base64.b64decode(payload, validate=True))
                case {"event": "mark", "mark": {"name": str(name)}}:
                    self.buffer.append(name)
                case _:
                    assert message == {"event": "clear"}
                    await self.play(len(self.buffer))  # unheard, but Twilio returns the marks all the same
                    self.clears += 1

    async def play(self, count):
        played, self.buffer = self.buffer[:count], self.buffer[count:]
        for name in (item for item in played if isinstance(item, str)):
            await self.send("mark", mark={"name": name})
        return b"".join(item for item in played if isinstance(item, bytes))

    async def hang_up(self, *, cleanly=True):
        for task in self.tasks:
            task.cancel()
        if cleanly:
            await self.send("stop", stop={"callSid": "CA0123"})
        else:
            self.websocket.transport.abort()

    async def say_something(self):
        turns = len(logged(events.SpeechStarted))
        self.microphone = VOICE
        await until(lambda: len(logged(events.SpeechStarted)) > turns)
        self.microphone = SILENCE


def logged(kind):
    return [record.event for record in turnlog.replay(LOG).records() if isinstance(record.event, kind)]


def said(kind):
    return [entry.text.strip() for entry in turnlog.replay(LOG).history if isinstance(entry, kind)]


@pytest.fixture
def bridge(monkeypatch, tmp_path, caplog):
    """Starts the example, and gives its address. Any traceback that uvicorn logs fails the test."""

    @asynccontextmanager
    async def bridge(served):
        settings = {"VOICE_MODEL": served.model, "VOICE_URL": served.url}
        for name, value in (settings | {"PUBLIC_URL": PUBLIC_URL, "TWILIO_AUTH_TOKEN": TOKEN}).items():
            monkeypatch.setenv(name, value)
        app = runpy.run_path(ROOT / "examples/twilio_bridge.py")["app"]
        async with serving(app) as address:
            yield address
        assert not [record for record in caplog.records if record.exc_info]

    monkeypatch.chdir(tmp_path)
    return bridge


@asynccontextmanager
async def dial(address):
    async with (
        connect(f"ws://{address}/stream/", additional_headers=signed(STREAM_URL), proxy=None) as websocket,
        asyncio.TaskGroup() as tasks,
    ):
        phone = Phone(websocket)
        await websocket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
        await phone.send("start", start={"streamSid": SID, "callSid": "CA0123", "mediaFormat": format})
        phone.tasks = [tasks.create_task(phone.stream_microphone()), tasks.create_task(phone.receive())]
        yield phone


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_call_with_a_greeting_a_tool_and_a_barge_in(bridge, provider):
    script = Script([QUESTION, INTERRUPTION], {"nine to five": STORY, "Thanks": "Goodbye."}, 4)
    async with serve(provider, script=script) as served, bridge(served) as address, dial(address) as phone:
        await until(lambda: phone.buffer and "How can I help?" in said(entries.AssistantEntry))
        await until(lambda: phone.buffered_ms == logged(events.ResponseEnded)[-1].audio_ms)
        assert sound.is_loud(await phone.play(len(phone.buffer)), "ulaw")

        await phone.say_something()
        await until(lambda: len(phone.buffer) >= 8)
        heard_ms = len(await phone.play(4)) // 8
        await phone.say_something()
        await until(lambda: "Goodbye." in " ".join(said(entries.AssistantEntry)))
        [server] = served.servers
        barge_ins = logged(events.PlaybackCut)
        await phone.hang_up()
        await until(lambda: logged(events.SessionEnded))

    assert server.truth.refusals == []
    assert said(entries.UserEntry) == [QUESTION, INTERRUPTION]
    assert [(e.status, e.output) for e in logged(events.ToolFinished)] == [("ok", "From nine to five.")]
    assert logged(events.SessionEnded) == [events.SessionEnded("closed")]
    story = next(m["content"] for m in turnlog.to_messages(turnlog.replay(LOG).history) if "word0" in str(m["content"]))
    assert STORY.startswith(story) and story != STORY
    if provider == "gpt-live":  # it speaks in real time and stops by itself, so there is nothing to take back
        assert (phone.clears, barge_ins) == (0, [])
    else:
        [cut] = barge_ins
        assert (phone.clears, cut.heard_ms) == (1, heard_ms)
        assert cut.audio_ms > heard_ms > 0
    assert "Goodbye" not in str(turnlog.to_messages(turnlog.replay(LOG).history))  # the phone never played it


async def test_keys_are_gathered_into_numbers(bridge):
    async with serve("openai") as served, bridge(served) as address, dial(address) as phone:
        for key in "1234#*7":
            await phone.send("dtmf", dtmf={"track": "inbound_track", "digit": key})
        await until(lambda: phone.buffer and len(said(entries.KeysEntry)) == 2)  # the second ends at a pause
        await phone.hang_up()

    assert said(entries.KeysEntry) == ["1234#", "*7"]
    assert said(entries.UserEntry) == []


async def test_a_line_that_goes_dead_ends_the_session(bridge):
    async with serve("openai") as served, bridge(served) as address, dial(address) as phone:
        await until(lambda: phone.buffer)
        await phone.hang_up(cleanly=False)
        await until(lambda: logged(events.SessionEnded) and not served.servers)


async def test_the_stream_is_closed_when_the_provider_cannot_be_used(bridge, caplog):
    async with serve("openai") as served:
        served.model = "nobody:nothing"
        async with (
            bridge(served) as address,
            connect(f"ws://{address}/stream/", additional_headers=signed(STREAM_URL), proxy=None) as websocket,
        ):
            await Phone(websocket).send("start", start={"streamSid": SID})
            await until(lambda: websocket.close_code)

    assert websocket.close_code == 1011
    assert "The call failed" in caplog.text and "nobody" in caplog.text


async def test_the_webhook_sends_a_signed_call_to_the_stream(bridge):
    form = {"CallSid": "CA0123", "From": "+15550100", "FromCity": "", "CallerName": "Åse & Co"}
    async with serve("openai") as served, bridge(served) as address, httpx.AsyncClient(trust_env=False) as client:
        answer = await client.post(f"http://{address}/voice", data=form, headers=signed(f"{PUBLIC_URL}/voice", form))

    assert answer.headers["content-type"].startswith("text/xml")
    assert ElementTree.fromstring(answer.text).find("Connect/Stream").attrib == {"url": STREAM_URL}


@pytest.mark.parametrize("sign", [lambda url: {}, lambda url: signed(url, token="other")], ids=["unsigned", "wrong"])
async def test_requests_that_are_not_twilios_are_refused(bridge, sign):
    async with serve("openai") as served, bridge(served) as address, httpx.AsyncClient(trust_env=False) as client:
        assert (await client.post(f"http://{address}/voice", headers=sign(f"{PUBLIC_URL}/voice"))).status_code == 403
        with pytest.raises(InvalidStatus, match="403"):
            await connect(f"ws://{address}/stream/", additional_headers=sign(STREAM_URL), proxy=None)
