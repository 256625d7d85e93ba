"""Drives the GPT-Live adapter alone, and tells what it yields as short lines."""

import json
import re

import pybase64
from adapter_support import new_adapter, pass_time

from turnlog.core.adapter import AudioReceived, Failed
from turnlog.core.log import events as ev
from turnlog.core.log.values import Clock, Message, Setup, ToolOutput
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections

VOICE = {"type": "session.output_audio.delta", "delta": pybase64.b64encode_as_string(b"\0\x10" * 2400)}
STARTED = {"type": "session.started", "session": {"id": "s", "delegation": {"type": "responses"}}}
IDLE = {"type": "session.output_audio.delta", "delta": pybase64.b64encode_as_string(b"\0\0" * 2400)}


def says(text, start_ms, who="output"):
    return {"type": f"session.{who}_transcript.delta", "delta": text, "start_ms": start_ms, "end_ms": start_ms + 200}


def hears(text, start_ms):
    return says(text, start_ms, "input")


def delegates(response_id, echo=None, target="responses"):
    delegation = {"id": "d", "target": target, "response_id": response_id}
    return {"type": "session.delegation.created", "delegation": delegation, "client_event_id": echo}


def backend(kind, response_id=None, **fields):
    event = {"type": f"response.{kind}", **fields} | ({"response": {"id": response_id}} if response_id else {})
    return {"type": "response.event", "delegation_id": "d", "event": event}


def calls(id):
    return backend("output_item.done", item={"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"})


def error(code, echo=None, **fields):
    return {"type": "error", "error": {"code": code, "client_event_id": echo, **fields}}


def receipt(echo="$receipt"):
    """`$kind` stands for the id of the latest frame of that kind."""
    return {"type": "session.updated", "client_event_id": echo}


def types(id, text="Hi"):
    return lambda adapter: adapter.send(id, Message("user", text))


def returns(id):
    return lambda adapter: adapter.send(id, ToolOutput(id, "f", "ok", "42"))


def asks(*causes):
    return lambda adapter: adapter.request(causes) if adapter.takes_request() else adapter.write({"type": "(waits)"})


def interrupts(adapter):
    adapter.truncate(adapter._voice.speech.id, 0)


class Bench:
    def __init__(self, model="gpt-live:m", started=True, past=(), resumption=None, profile=None, **settings):
        """`past` is what the log has of earlier connections."""
        self.ledger, self.names, self.ids, self.written = Ledger(Clock(), Projections()), {}, {}, []
        for event in (ev.SessionConfigured(setup := Setup(model=model, **settings)), *past):
            self.ledger.record(event)
        self.adapter = new_adapter(setup, self.ledger, profile, resumption, "tag")
        self.adapter.open([])
        self.step(STARTED if started else 0)

    def step(self, step):
        adapter = self.adapter
        if isinstance(step, list):
            return [line for each in step for line in self.step(each)]
        if isinstance(step, dict):
            adapter.receive(re.sub(r"\$(\w+)", lambda kind: self.ids[kind[1]], json.dumps(step)).encode())
        elif callable(step):
            step(adapter)
        else:
            pass_time(adapter, step)
        lines = [*map(self._event, adapter.events), *(self._frame(json.loads(frame)) for frame in adapter.frames)]
        adapter.events, adapter.frames = [], []
        return [re.sub(r"(speech|turn|work)_\d+_\d+", self._name, line) for line in lines if line]

    def _name(self, id):
        return self.names.setdefault(id[0], f"{id[1]}{1 + sum(id[1] in known for known in self.names)}")

    def _frame(self, frame):
        self.written.append(frame)
        if id := frame.get("event_id"):
            self.ids[id.partition("_")[0]] = id
        return "audio" not in frame and f"> {frame['type'].removeprefix('session.').removeprefix('response.')}"

    def _event(self, event):
        match event:
            case ev.ResponseStarted():
                return f"start {event.response_id}"
            case ev.ResponseEnded():
                return f"{event.status if event.final else 'over'} {event.response_id}: {' '.join(event.answers)}"
            case ev.TextGenerated() | ev.TranscriptExtended():
                return f"{getattr(event, 'response_id', None) or event.turn_id} {event.text!r}"
            case ev.ReplyGivenUp():
                return f"{event.status} {' '.join(event.causes)}: {event.response_id or ''}"
            case ev.InputJoined():
                return f"{'joined' if event.confirmed else 'unconfirmed'} {event.id}"
            case ev.UsageReported():
                return f"billed {event.usage.billed_seconds:g} s"
            case AudioReceived():
                return f"audio {event.response_id}"
            case Failed():
                return event.ending.next
            case ev.SpeechJoined() | ev.ProviderComplained():
                return None
        return event.type


TOLD = ["> thinking.append", "> item.create", "> update"]
WORKING = [
    (types("a"), TOLD),
    (asks("a"), ["> create"]),
    (receipt(), ["joined a"]),
    (delegates("r", "$ask"), ["start r"]),
]
DONE = (backend("completed", "r"), ["over r: a"])
PAUSED = [*WORKING, (calls("c"), ["call.assembled"]), (backend("completed", "r"), ["completed r: a"])]
SPEAKING = (says("Well.", 0), ["start speech1", "speech1 'Well.'"])


def check(bench, rows):
    assert [bench.step(step) for step, _ in rows] == [expected for _, expected in rows]


def requests(*causes):
    return lambda adapter: adapter.request(causes)


def flushes(adapter):
    adapter.flush()
