"""Drives a Realtime adapter alone, by scripts of frames, sends and seconds."""

import json

from adapter_support import new_adapter

from turnlog import events as ev
from turnlog.core.adapter import BargedIn
from turnlog.core.log.values import Clock, Commit, Message, Problem, Setup
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections

TURN, NEXT_TURN = "turn_0_1", "turn_0_2"
BUSY = "conversation_already_has_active_response"


def opened(model="openai:gpt-realtime", resumption=None, **setup):
    (ledger := Ledger(Clock(), Projections())).connections.setup = Setup(model=model, **setup)
    adapter = new_adapter(ledger.connections.setup, ledger, resumption=resumption)
    adapter.open([])
    return adapter


def play(adapter, script):
    adapter.events.clear()
    for step in script:
        if isinstance(step, dict):
            adapter.receive(json.dumps(step).encode())
        elif callable(step):
            step(adapter)
        else:
            adapter.clock.now += step
            adapter.tick()
    return [event for event in adapter.events if not isinstance(event, ev.ProviderComplained)]


def ready(model="openai:gpt-realtime", **setup):
    play(adapter := opened(model, **setup), [{"type": "session.updated"}])
    return adapter


def written(adapter):
    return [json.loads(frame) for frame in adapter.frames]


def speech(step, item="u"):
    return {"type": f"input_audio_buffer.{step}", "item_id": item}


def transcript(step, **fields):
    return {"type": f"conversation.item.input_audio_transcription.{step}", "item_id": "u", **fields}


def created(id="r", **fields):
    return {"type": "response.created", "response": {"id": id, **fields}}


def done(id="r", status="completed", **fields):
    return {"type": "response.done", "response": {"id": id, "status": status, **fields}}


def of_response(kind, **fields):
    return {"type": f"response.{kind}", "response_id": "r", "item_id": "i", **fields}


def error(code=None, **fields):
    return {"type": "error", "error": {"code": code, **fields}}


def ask(adapter):
    adapter.request(("q",))


def send(adapter):
    adapter.send("in", Message("user", "Hi"))


def speaks(adapter):
    adapter.send_audio(bytes(9600))


def commit(adapter):
    adapter.send("c", Commit())


SPEECH_ITEM = {
    "type": "conversation.item.added",
    "item": {"id": "u", "role": "user", "content": [{"type": "input_audio"}]},
}
UNANSWERED = Problem("commit_unanswered", "the provider never acknowledged the commit")
FINAL = transcript("completed", transcript="A")
ECHO = {"type": "conversation.item.added", "item": {"id": "theirs", "role": "user", "content": [{"text": "Hi"}]}}
OURS = {"turnlog_request": "ask_0_1"}
SPOKEN = [speech("speech_started"), speech("speech_stopped"), speech("committed")]
HEARD = [ev.SpeechStarted(TURN, True), BargedIn(), ev.SpeechStopped(TURN), ev.SpeechJoined(TURN)]
MCP = {"id": "i", "type": "mcp_call", "name": "search", "arguments": "{}"}
HOSTED = [ev.ResponseStarted("r"), ev.CallAssembled("r", "i", "search", {}, True), ev.ResponseEnded("r", "completed")]
LIMITED = {"code": "rate_limit_exceeded", "message": "Try again in 2s."}


def sent(adapter, script):
    adapter.frames.clear()
    play(adapter, script)
    return written(adapter)
