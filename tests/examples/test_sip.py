"""examples/sip.py under uvicorn, between a stand-in for OpenAI's REST API and a simulated provider, all on loopback."""

import base64
import hmac
import json
import runpy
import time
from pathlib import Path

import httpx
import pytest
from example_support import serving, until
from fastapi import FastAPI, Request, Response
from support import ROOT

import turnlog
from turnlog import events
from turnlog.simulation import ScriptedCall
from turnlog.simulation.autopilot import Script
from turnlog.simulation.serve import serve
from turnlog.simulation.servers import sound

pytestmark = pytest.mark.anyio

SECRET, CALL_ID, STAFF = b"webhook-secret", "rtc_0123", "tel:+15550100"
REPLIES = {"Say goodbye": "Goodbye.", "has begun": "Bye.", "transfer failed": "Sorry."}


class OpenAI:
    """Sends the webhook, takes the REST calls, and plays the caller's end of the SIP call."""

    def __init__(self, served, script):
        self.served, self.script = served, script
        self.requests, self.statuses, self.said_by = [], {}, {}
        self.webhook = None
        self.rest = FastAPI()
        self.rest.post(f"/v1/realtime/calls/{CALL_ID}/{{action}}")(self.act)

    async def act(self, action: str, request: Request):
        assert request.headers["authorization"] == "Bearer test"
        self.requests.append((action, json.loads(await request.body() or "null")))
        self.said_by[action] = said()
        return Response(status_code=self.statuses.get(action, 200))

    @property
    def actions(self):
        return [action for action, _ in self.requests]

    async def ring(self, type="realtime.call.incoming", secret=SECRET, age=0):
        body = json.dumps({"id": "evt_1", "type": type, "data": {"call_id": CALL_ID, "sip_headers": []}})
        at = int(time.time()) - age
        signature = base64.b64encode(hmac.digest(secret or b"", f"wh_1.{at}.{body}".encode(), "sha256")).decode()
        headers = {"webhook-id": "wh_1", "webhook-timestamp": str(at), "webhook-signature": f"v1,{signature}"}
        async with httpx.AsyncClient(trust_env=False) as client:
            return (await client.post(self.webhook, content=body, headers=headers if secret else {})).status_code

    async def answered(self):
        assert await self.ring() == 200
        await until(said)
        [self.server] = self.served.servers

    def caller_says(self, text):
        self.script.speech.append(text)
        self.server.speech.microphone += sound.hum(200, "pcm16", 24000) + sound.silence(500, "pcm16", 24000)


def calls():
    return [turnlog.replay(log) for log in Path().glob("turnlog-*.jsonl")]


def logged(kind):
    return [record.event for call in calls() for record in call.records() if isinstance(record.event, kind)]


def said():
    return [entry.text for call in calls() for entry in call.history if entry.kind == "assistant" and entry.text]


@pytest.fixture
async def openai(monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    async with serve("openai", script=(script := Script(replies=REPLIES))) as served:
        openai = OpenAI(served, script)
        async with serving(openai.rest) as rest:
            settings = {
                "OPENAI_API_KEY": "test",
                "OPENAI_BASE_URL": f"http://{rest}/v1",
                "OPENAI_WEBHOOK_SECRET": f"whsec_{base64.b64encode(SECRET).decode()}",
                "TRANSFER_TO": STAFF,
                "VOICE_URL": served.url,
                "no_proxy": "127.0.0.1",
            }
            for name, value in settings.items():
                monkeypatch.setenv(name, value)
            example = runpy.run_path(ROOT / "examples/sip.py")
            openai.answering = example["answering"]
            async with example["client"], serving(example["app"]) as address:
                openai.webhook = f"http://{address}/webhook"
                yield openai
    assert not [record for record in caplog.get_records("call") if record.exc_info and record.name != "turnlog"]


async def test_a_call_is_accepted_once_attached_to_and_hung_up_after_the_goodbye(openai):
    await openai.answered()
    assert await openai.ring() == 200
    assert openai.server.call_id == CALL_ID
    openai.caller_says("Please end the call")
    await until(lambda: not openai.answering)

    assert openai.actions == ["accept", "hangup"]
    assert openai.requests[0][1].items() >= {"type": "realtime", "model": "gpt-realtime-2.1"}.items()
    assert openai.said_by["hangup"] == ["How can I help?", "Goodbye."]
    assert (logged(events.PlaybackCut), openai.server.truth.refusals) == ([], [])


async def test_a_transfer_is_announced_first_and_the_carrier_ends_the_call(openai, caplog):
    openai.statuses["hangup"] = 404
    await openai.answered()
    openai.caller_says("Please transfer me")
    await until(lambda: "Bye." in said())
    assert openai.requests[1:] == [("refer", {"target_uri": STAFF})]
    assert len(openai.said_by["refer"]) == 2  # the greeting and the announcement

    openai.server.hang_up()
    await until(lambda: not openai.answering)
    assert logged(events.SessionEnded) == [events.SessionEnded("hangup")]
    assert "The call failed" not in caplog.text


async def test_the_call_goes_on_after_a_transfer_that_fails(openai):
    openai.statuses["refer"] = 400
    await openai.answered()
    openai.caller_says("Please transfer me")
    await until(lambda: "Sorry." in said())
    assert openai.actions == ["accept", "refer"]
    openai.server.hang_up()


async def test_the_caller_is_not_left_on_the_line_when_the_session_fails(openai, caplog):
    await openai.answered()
    openai.server.exhaust_quota()
    await until(lambda: not openai.answering)
    assert openai.actions == ["accept", "hangup"]
    assert "The call failed" in caplog.text


async def test_a_call_that_cannot_be_accepted_is_left_alone(openai, caplog):
    openai.statuses["accept"] = 404
    await openai.ring()
    await until(lambda: "The call failed" in caplog.text)
    assert (openai.actions, calls()) == (["accept"], [])


@pytest.mark.parametrize(
    ("webhook", "status"),
    [({"secret": b"other"}, 403), ({"secret": None}, 403), ({"age": 3600}, 403), ({"type": "batch.completed"}, 200)],
    ids=["wrong", "unsigned", "old", "not a call"],
)
async def test_other_webhooks_answer_no_call(openai, webhook, status):
    assert await openai.ring(**webhook) == status
    assert (openai.answering, openai.requests) == (set(), [])


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """`converse` alone, on virtual time. It has no REST API to reach."""
    monkeypatch.chdir(tmp_path)
    for name in ("OPENAI_API_KEY", "OPENAI_WEBHOOK_SECRET", "TRANSFER_TO"):
        monkeypatch.setenv(name, "test")
    converse = runpy.run_path(ROOT / "examples/sip.py")["converse"]
    monkeypatch.setitem(converse.__globals__, "client", None)
    with ScriptedCall("openai") as call:
        call.start(converse(CALL_ID))
        call.model_says("Hello.")
        yield call


def cut_into(call, words):
    call.provider.begin()
    call.provider.say(words, 2000)
    call.provider.finish()
    call.advance(0.7)
    call.provider.user_starts("No, wait")
    call.provider.user_stops()
    call.advance(1)


def test_a_caller_who_cuts_into_the_announcement_is_not_transferred(scripted):
    scripted.user_says("Get me a human")
    scripted.model_calls("transfer")
    cut_into(scripted, "I will put you through.")

    assert "was not transferred" in str(logged(events.ToolFinished))


def test_a_caller_who_speaks_over_the_goodbye_is_not_asked_for_more(scripted):
    scripted.user_says("That is all")
    scripted.model_calls("end_call")
    cuts = logged(events.PlaybackCut)
    cut_into(scripted, "Goodbye.")

    assert not scripted.can("begin") and logged(events.PlaybackCut) == cuts
