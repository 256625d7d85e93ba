"""The commands that make or take calls, over real loopback sockets."""

import asyncio
import json
import os
import signal
import wave
from concurrent.futures import ThreadPoolExecutor

import pytest
from cli_support import finish, run, start
from support import PROVIDERS
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

import turnlog
from turnlog.simulation.autopilot import STAND_IN, Script
from turnlog.simulation.serve import serve
from turnlog.simulation.servers import sound

pytestmark = pytest.mark.anyio

MODEL = "openai:gpt-realtime"
KEYED = os.environ | {"OPENAI_API_KEY": "any"}
HEADERS = {"authorization": "Bearer any", "x-goog-api-key": "any"}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    """A demo takes real time, so they all run at once."""
    folder = tmp_path_factory.mktemp("demos")
    (folder / "turnlog-demo-openai-1.jsonl").write_text("from an earlier run")
    processes = [start("demo", "--provider", provider, cwd=folder) for provider in PROVIDERS]
    with ThreadPoolExecutor() as pool:
        return folder, dict(zip(PROVIDERS, pool.map(finish, processes), strict=True))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_demo_has_a_spoken_turn_a_tool_round_a_barge_in_and_a_drop(demos, provider):
    folder, result = demos[0], demos[1][provider]
    assert (result.status, result.err) == (0, "")
    name = f"turnlog-demo-{provider}-{2 if provider == 'openai' else 1}.jsonl"
    for expected in ("simulated", "sunny in Oslo.", "! drop", "Usage: ", name):
        assert expected in result.out
    call = turnlog.replay(folder / name)
    assert [(entry.text, entry.spoken) for entry in call.history if entry.kind == "user"] == [
        ("Weather in Oslo?", True),
        ("Which sights should I see?", False),
        ("Need a coat?", True),
        ("Thanks, that is all.", False),
    ]
    assert [entry.output["city"] for entry in call.history if entry.kind == "tool_result"] == ["Oslo"]
    replies = [entry for entry in call.history if entry.kind == "assistant" and entry.text]
    assert replies[1].text.startswith("Start at the opera") and "goes down" not in replies[1].text
    assert [reply.status for reply in replies[-2:]] == ["lost", "completed"]
    assert replies[-1].text == "You are welcome. Have a good trip."
    assert call.usage.input_tokens and not call.owed and not call.pending


@pytest.fixture(scope="module")
def url():
    process = start("serve", "--provider", "openai")
    yield process.stdout.readline().strip()
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert result.status == 130 and "Traceback" not in result.err


def chat(url, *options, env=KEYED):
    return start("chat", MODEL, "--url", url, *options, env=env)


def test_serve_is_on_loopback_and_a_port_in_use_is_bad_input(url):
    host, _, port = url.rpartition(":")
    assert host == "ws://127.0.0.1"
    assert "address already in use" in run("serve", "--port", port).cause.lower()


def test_chat_answers_each_line(url, tmp_path):
    log = tmp_path / "call.jsonl"
    result = finish(chat(url, "--log", log, "--instructions", "Be brief."), "\ufeffHi\r\n\n  \n世界\x1b[2J")
    assert (result.status, result.out) == (0, "You said: Hi\nYou said: 世界\\x1b[2J\n")
    assert result.err.startswith("Usage: ")
    assert next(turnlog.replay(log).records()).event.setup.instructions == "Be brief."


def test_chat_says_a_wav_file_and_keeps_the_answer(url, tmp_path):
    spoken, heard = str(tmp_path / "in.wav"), str(tmp_path / "out.wav")
    mono = sound.hum(300, "pcm16", 24000)
    with wave.open(spoken, "wb") as file:
        file.setparams((2, 2, 24000, 0, "NONE", ""))
        file.writeframes(b"".join(b"\0\0" + mono[at : at + 2] for at in range(0, len(mono), 2)))
    result = finish(chat(url, "--wav-in", spoken, "--wav-out", heard))
    assert (result.status, result.out) == (0, f"You said: {STAND_IN}\n")
    with wave.open(heard) as file:
        assert file.getparams()[:3] == (1, 2, 24000)
        assert file.readframes(file.getnframes()) == sound.hum(200, "pcm16", 24000) * len(result.out.split())


@pytest.mark.parametrize(
    ("width", "data", "cause"), [(1, b"\x80" * 99, "8-bit"), (2, b"", "no audio"), (0, b"", "WAV")]
)
def test_chat_refuses_a_wav_file_that_it_cannot_use(tmp_path, width, data, cause):
    (path := tmp_path / "in").write_bytes(b"ID3")
    if width:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, width, 24000, 0, "NONE", ""))
            file.writeframes(data)
    assert cause in run("chat", MODEL, "--wav-in", path).cause


def test_chat_gives_the_providers_reason_for_a_wrong_key(url):
    assert "invalid_api_key" in finish(chat(url, env=KEYED | {"OPENAI_API_KEY": "wrong-key"})).cause


def test_ctrl_c_at_the_prompt_ends_the_call(url, tmp_path):
    process = chat(url, "--log", tmp_path / "call.jsonl")
    print("Hi", file=process.stdin, flush=True)
    assert process.stdout.readline() == "You said: Hi\n"
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), finish(process).err) == (130, "")
    assert list(turnlog.replay(tmp_path / "call.jsonl").records())[-1].event.type == "session.ended"


async def test_chat_ends_at_the_prompt_when_the_provider_turns_it_away():
    async with serve("gemini") as served:
        process = start("chat", served.model, "--url", served.url, env=os.environ | {"GEMINI_API_KEY": "any"})
        print("Hi", file=process.stdin, flush=True)
        assert await asyncio.to_thread(process.stdout.readline) == "You said: Hi\n"
        served.servers[0].exhaust_quota()
        await asyncio.to_thread(process.wait, 30)
    assert "quota" in finish(process).cause


async def test_chat_exits_1_when_a_reply_fails():
    async with serve("openai") as served:
        process = chat(served.url)
        print("Hi", file=process.stdin, flush=True)
        await asyncio.to_thread(process.stdout.readline)
        served.servers[0].refuse_next_item()
        result = await asyncio.to_thread(finish, process, "Refuse this\nGo on\n")
    assert result.status == 1 and "turnlog: reply refused: " in result.err
    assert result.out.endswith("You said: Go on\n")


async def get_weather(city: str) -> str:
    """The weather."""
    return f"sunny in {city}"


async def converse(provider, log):
    async with (
        serve(provider, script=Script(words_per_piece=9)) as served,
        turnlog.connect(
            served.model, url=served.url, api_key="any", tools=[get_weather], log=log, record="frames"
        ) as session,
    ):
        for city in ("Oslo", "Rome"):
            if city == "Rome":
                served.drop()
            await session.send(f"Weather in {city}?")
            assert (await session.wait_for_reply()).text == f"The result is: sunny in {city}"


async def test_import_rebuilds_a_call_from_its_recorded_frames(tmp_path):
    await asyncio.gather(*(converse(provider, tmp_path / provider) for provider in PROVIDERS))
    for provider in PROVIDERS:
        log, again = tmp_path / provider, tmp_path / f"{provider}-again"
        assert run("import", log, "-o", again)[::2] == (0, "")
        live, rebuilt = turnlog.replay(log), turnlog.replay(again)
        messages = turnlog.to_messages(rebuilt.history)
        if provider == "gpt-live":  # typed text also reaches its voice as an append, and on the wire that is context
            messages = [message for message in messages if message["role"] != "system"]
        assert messages == turnlog.to_messages(live.history), provider
        assert rebuilt.usage.total_tokens == live.usage.total_tokens > 0, provider


async def test_calls_at_the_same_time_have_a_server_each():
    async def ask(text):
        async with turnlog.connect(served.model, url=served.url, api_key="any") as session:
            await session.send(text)
            return (await session.wait_for_reply()).text

    async with serve("openai") as served:
        assert await asyncio.gather(ask("one"), ask("two")) == ["You said: one", "You said: two"]


@pytest.mark.parametrize("provider", ["openai", "gemini"])
async def test_a_calls_token_counts_do_not_depend_on_earlier_calls(provider):
    async def billed():
        async with turnlog.connect(served.model, url=served.url, api_key="any") as session:
            await session.send("Hi")
            return (await session.wait_for_reply()).usage.total_tokens

    async with serve(provider) as served:
        assert await billed() == await billed() > 0


async def test_a_gemini_handle_resumes_its_own_call_and_frames_are_binary():
    async def set_up(socket, resumption):
        await socket.send(json.dumps({"setup": {"model": "models/gemini-3.8-live", "sessionResumption": resumption}}))
        assert await socket.recv() == b'{"setupComplete": {}}'

    async with serve("gemini") as served:
        async with connect(served.url, additional_headers=HEADERS) as socket:
            await set_up(socket, {})
            await socket.send(json.dumps({"realtimeInput": {"text": "Remember me"}}))
            while "sessionResumptionUpdate" not in (frame := json.loads(await socket.recv())):
                pass
        for resumption, known in (
            ({}, []),
            ({"handle": frame["sessionResumptionUpdate"]["newHandle"]}, ["Remember me"]),
        ):
            async with connect(served.url, additional_headers=HEADERS) as socket:
                await set_up(socket, resumption)
                [server] = [server for server in served.servers if server.ready]
                assert [item.text for item in server.conversation[:1]] == known


@pytest.mark.parametrize("bad", ["{not json", "[1]", b"\xff\xfe", "[" * 100_000], ids=["text", "list", "bytes", "deep"])
@pytest.mark.parametrize("provider", PROVIDERS)
async def test_bad_client_json_is_refused_in_the_providers_way(provider, bad):
    async with serve(provider) as served, connect(f"{served.url}/?model=m", additional_headers=HEADERS) as socket:
        await socket.send(bad)
        if provider == "gemini":
            with pytest.raises(ConnectionClosedError, match="1007"):
                await socket.recv()
        else:
            while json.loads(await socket.recv())["type"] != "error":
                pass
            assert len(served.servers[0].truth.refusals) == 1


async def test_an_upgrade_without_a_key_is_refused():
    async with serve("azure") as served:
        with pytest.raises(InvalidStatus, match="401"):
            await connect(served.url)
