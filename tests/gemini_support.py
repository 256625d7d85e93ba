"""Drives the Gemini adapter alone, and tells what it yields as one line for each step."""

import json
import re

from adapter_support import new_adapter, pass_time

from turnlog import events as ev
from turnlog.core.adapter import AudioReceived, BargedIn, Expiring, Failed, Generated
from turnlog.core.log.values import Commit, Message, Setup, ToolOutput, ToolSpec

V2_5, CASCADE = "gemini:gemini-2.5-flash-native-audio-latest", "vertex:gemini-live-2.5-flash"
V3_1 = "gemini:gemini-3.1-flash-live-preview"
V3_8, THINKING = "gemini:gemini-3.8-live", "gemini:gemini-3.8-live-extended-thinking"
TOOLS = (
    ToolSpec("f", "", {"type": "object", "properties": {}}),
    ToolSpec("g", "", {"type": "object", "properties": {}}, True),
)


def content(**fields):
    return {"serverContent": fields}


def say(text):
    return content(outputTranscription={"text": text})


def heard(text):
    return content(inputTranscription={"text": text})


def end(**fields):
    return content(turnComplete=True, **fields) | {"usageMetadata": {"promptTokenCount": 10}}


def calls(*ids):
    """`f1` calls the blocking tool, and `g1` the background one."""
    return {"toolCall": {"functionCalls": [{"id": id, "name": id[0]} for id in ids]}}


GC, INT, TC = content(generationComplete=True), content(interrupted=True), end()
AUDIO = content(modelTurn={"parts": [{"inlineData": {"data": "AAAA"}}]})
THOUGHT = content(modelTurn={"parts": [{"text": "Hm", "thought": True}]})
START, STOP = ({"voiceActivity": {"type": f"ACTIVITY_{edge}"}} for edge in ("START", "END"))


def told(event):
    match event:
        case ev.ResponseStarted():
            return f"start {event.response_id} {'+'.join(event.answers)}"
        case ev.ResponseEnded():
            marks = ["not-final"] * (not event.final) + ["inferred"] * event.inferred
            return " ".join([event.status, event.response_id, "+".join(event.answers), *marks])
        case ev.TextGenerated():
            return f"{event.channel} {event.text}"
        case ev.InputJoined():
            return f"{'joined' if event.confirmed else 'unconfirmed'} {event.id}"
        case ev.ReplyGivenUp():
            return f"{event.status} {'+'.join(event.causes)} {event.response_id or ''}"
        case ev.UsageReported():
            return f"bill {event.response_id} {event.usage.input_tokens}"
        case ev.TranscriptExtended() | ev.TranscriptRevised():
            return f"{event.type} {event.turn_id} {event.text}"
        case ev.TranscriptEnded():
            return f"{event.status} {event.turn_id}"
        case AudioReceived():
            return f"audio {event.response_id}"
        case Expiring():
            return f"expiring {event.at:g}"
        case Failed():
            return event.ending.next
        case BargedIn():
            return "barge-in"
    named = (getattr(event, name, None) for name in ("call_id", "turn_id", "id"))
    return f"{event.type} {next(filter(None, named), '')}"


class Bench:
    def __init__(self, model, ready=True, profile=None, resumption=None, seed=(), **settings):
        self.adapter = new_adapter(Setup(model=model, tools=TOOLS, **settings), None, profile, resumption)
        self.adapter.open([*seed])
        self.take({"setupComplete": {}} if ready else 0)

    def take(self, step):
        adapter, held = self.adapter, []
        if isinstance(step, dict):
            adapter.receive(json.dumps(step).encode())
        elif callable(step):
            step(adapter)
        elif not isinstance(step, str):
            pass_time(adapter, step)
        elif step == "mic":
            adapter.send_audio(b"\0\0")
        else:
            verb, id = step.split()
            sent = {"result": ToolOutput(id, id[0], "ok", 1), "commit": Commit()}.get(verb, Message("user", id))
            if adapter.takes(sent):
                adapter.send(id, sent)
                adapter.request((id,)) if verb == "ask" else adapter.flush()
            else:
                held = ["held"]
        events = [told(event) for event in adapter.events if not isinstance(event, ev.ReplyRequested | Generated)]
        self.written = [*map(json.loads, adapter.frames)]
        adapter.events, adapter.frames = [], []
        names = re.sub(r"(resp|turn)_0_", lambda match: match[1][0], ", ".join(held + events))
        return " ".join(names.split()).replace(" ,", ",")


ASKED = [("ask A", ""), (say("a"), "joined A, start r1 A, text a")]
CALLED = [("ask A", ""), (calls("f1"), "joined A, start r1 A, call.assembled f1")]
FILLER = [*ASKED, (calls("f1"), "call.assembled f1"), ("result f1", ""), (0.02, "")]
SPOKEN = [(START, "speech.started t1, barge-in"), (STOP, "speech.stopped t1, speech.joined t1")]


def play(bench, rows):
    assert [(step, bench.take(step)) for step, _ in rows] == rows
