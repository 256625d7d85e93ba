"""The examples that are run from a command line, against stand-ins on loopback."""

import asyncio
import json
import os
import re
import runpy
import sys
import threading
import wave
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter, ValidationError
from support import PROVIDERS, ROOT

import turnlog
from turnlog import events
from turnlog.simulation.autopilot import PIECE_MS, Script
from turnlog.simulation.serve import serve
from turnlog.simulation.servers import sound

pytestmark = pytest.mark.anyio

NOTE = "Booked for 4. Nothing is left to do."
CHAT_REQUEST = TypeAdapter(CompletionCreateParamsNonStreaming)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example as a script, in a thread so that it can have its own event loop, and gives what it printed."""

    async def run(example, *args):
        monkeypatch.setattr(sys, "argv", [example, *args])
        await asyncio.to_thread(runpy.run_path, str(ROOT / "examples" / example), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return run


@pytest.fixture
def chat_requests(monkeypatch):
    """What a stand-in for the Chat Completions API was sent."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": NOTE}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        yield requests
        server.shutdown()


def validated(request):
    """Pydantic checks an `Iterable` only as it is read, and drops unknown keys. So read all, and compare."""

    def read(value):
        if isinstance(value, dict):
            return {key: read(member) for key, member in value.items()}
        return value if isinstance(value, str | None) else [read(member) for member in value]

    return read(CHAT_REQUEST.validate_python(request))


@pytest.mark.parametrize(
    "message", [{"role": "tool", "content": "no id"}, {"role": "assistant", "tool_calls": [{"id": "no function"}]}]
)
def test_validation_reaches_into_the_messages(message):
    with pytest.raises(ValidationError):
        validated({"model": "any", "messages": [message]})


def reserve_table(people: int) -> dict:
    return {"reserved": people}


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_finished_call_is_handed_to_a_text_model(run, chat_requests, provider):
    script = Script(replies={"reserved": "Done.", "menu": "Soup. " * 100})
    async with (
        serve(provider, script=script) as served,
        turnlog.connect(served.model, url=served.url, tools=[reserve_table], api_key="test", log="call.jsonl") as call,
        asyncio.timeout(20),
    ):
        await call.send("Reserve for 4.")
        await call.wait_for_reply()
        await call.send("What is on the menu?")
        async for record in call.events():
            if isinstance(record.event, events.TextGenerated) and record.event.channel == "text":
                break  # the caller hangs up in the middle of the answer

    assert await run("hand_off.py", "call.jsonl") == NOTE + "\n"

    [(path, request)] = chat_requests
    assert path == "/v1/chat/completions"
    assert validated(request) == request
    system, asked, called, result, *rest, last = request["messages"]
    assert (system["role"], asked, last["role"]) == ("system", {"role": "user", "content": "Reserve for 4."}, "user")
    [tool_call] = called["tool_calls"]
    assert tool_call["function"] == {"name": "reserve_table", "arguments": '{"people":4}'}
    assert result == {"role": "tool", "tool_call_id": tool_call["id"], "content": '{"reserved":4}'}
    assert [message["content"] for message in rest[:2]] == ["Done.", "What is on the menu?"]


async def test_a_log_that_cannot_be_read_is_not_handed_off(chat_requests, run):
    with pytest.raises(SystemExit, match=r"missing\.jsonl"):
        await run("hand_off.py", "missing.jsonl")
    assert chat_requests == []


@pytest.mark.parametrize("library", ["turnlog", "pydantic_ai"])
async def test_the_same_app_gives_the_same_answer(run, monkeypatch, library):
    if not os.environ.get("TURNLOG_NO_SKIPS"):
        pytest.importorskip(library)
    async with serve("openai", script=Script(replies={"sunny in Oslo": "Sunny today."})) as served:
        monkeypatch.setenv("OPENAI_BASE_URL", served.url.replace("ws", "http") + "/v1")
        printed = await run(f"same_app/with_{library}.py")

    assert re.fullmatch(r"Sunny today\.\n[1-9]\d* tokens\n", printed)
    with wave.open("answer.wav") as answer:
        assert answer.getparams()[:3] == (1, 2, 24000)
        assert answer.readframes(answer.getnframes()) == sound.hum(PIECE_MS, "pcm16", 24000) * 2


def test_the_comparison_shows_the_files_as_they_are():
    page = (ROOT / "docs/from-pydantic-ai.md").read_text(encoding="utf-8")
    for fence, library in [("py", "pydantic_ai"), ("python", "turnlog")]:
        source = (ROOT / f"examples/same_app/with_{library}.py").read_text(encoding="utf-8")
        assert re.findall(rf"^```{fence}\n(.*?)^```$", page, re.DOTALL | re.MULTILINE) == [source]
