"""A real session, over a real socket, against a server that we did not write: npm's @copilotkit/aimock."""

import json
import re
import subprocess

import anyio
import pytest
from support import needs

import turnlog
from turnlog import events

pytestmark = pytest.mark.anyio

GREETING = "Good morning, this is the front desk. How can I help?"
STORY = "Once there was a lighthouse keeper who had never seen the sea."
FORECAST = "It is four degrees and raining in Oslo."
CALL = {"name": "get_weather", "arguments": json.dumps({"city": "Oslo", "days": [1, 2, 3]})}
FIXTURES = [
    {"match": {"userMessage": "hello"}, "response": {"content": GREETING}},
    {"match": {"userMessage": "weather", "hasToolResult": True}, "response": {"content": FORECAST}},
    {"match": {"userMessage": "weather"}, "response": {"toolCalls": [CALL]}},
    # The first telling breaks off, socket and all. The latency lets its first words out before that.
    {
        "match": {"userMessage": "story", "sequenceIndex": 0},
        "response": {"content": STORY},
        "truncateAfterChunks": 3,
        "latency": 10,
    },
    {"match": {"userMessage": "story"}, "response": {"content": STORY}},
]
PATHS = {
    "openai:gpt-realtime": "/v1/realtime",
    "gemini:gemini-3.1-flash-live-preview": (
        "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
    ),
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    fixtures = tmp_path_factory.mktemp("aimock") / "fixtures.json"
    fixtures.write_text(json.dumps({"fixtures": FIXTURES}))
    command = [needs("llmock"), "-h", "127.0.0.1", "-p", "0", "-c", "8", "-f", fixtures]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"listening on http://(\S+)", line) for line in server.stdout)
            yield next(filter(None, found))[1]
        finally:
            server.kill()


def connect(model, address, **settings):
    return turnlog.connect(model, url=f"ws://{address}{PATHS[model]}", api_key="test", **settings)


async def ask(session, text):
    with anyio.fail_after(20):
        await session.send(text)
        return await session.wait_for_reply()


def logged(session, kind):
    return [record.event for record in turnlog.replay(session.log).records() if isinstance(record.event, kind)]


def said(session):
    return [(message["role"], message.get("content")) for message in turnlog.to_messages(session.history)]


@pytest.mark.parametrize("model", PATHS)
async def test_text_turns(model, address):
    async with connect(model, address, instructions="Be brief.") as session:
        replies = [await ask(session, "hello"), await ask(session, "hello again")]

    assert [(reply.status, reply.text) for reply in replies] == [("answered", GREETING)] * 2
    assert said(session) == [
        ("user", "hello"),
        ("assistant", GREETING),
        ("user", "hello again"),
        ("assistant", GREETING),
    ]
    assert not logged(session, events.ProviderComplained | events.FrameSkipped)


@pytest.mark.parametrize("model", PATHS)
async def test_tool_round(model, address):
    runs = []

    async def get_weather(city: str, days: list[int]) -> str:
        runs.append((city, days))
        return "4 degrees, rain"

    async with connect(model, address, tools=[get_weather]) as session:
        reply = await ask(session, "What is the weather in Oslo?")

    assert (reply.status, reply.text) == ("answered", FORECAST)
    assert runs == [("Oslo", [1, 2, 3])]
    assert said(session) == [
        ("user", "What is the weather in Oslo?"),
        ("assistant", None),
        ("tool", "4 degrees, rain"),
        ("assistant", FORECAST),
    ]
    assert not logged(session, events.ProviderComplained | events.FrameSkipped)


async def test_a_reply_cut_off_by_a_drop_is_asked_for_again(address):
    async with connect("openai:gpt-realtime", address, output="text") as session:
        await ask(session, "hello")
        reply = await ask(session, "Tell me a story.")

    assert (reply.status, reply.text) == ("answered", STORY)
    assert len(logged(session, events.ConnectionOpened)) == 2
    _, cut, whole = logged(session, events.ResponseEnded)
    assert (cut.status, whole.status) == ("lost", "completed")
    begun = "".join(e.text for e in logged(session, events.TextGenerated) if e.response_id == cut.response_id)
    assert "" < begun < STORY and STORY.startswith(begun)
    assert [text for role, text in said(session) if role == "user"] == ["hello", "Tell me a story."]
