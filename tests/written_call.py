"""Logs written event by event through the real ledger, for tests that need exact times, bills or words."""

import itertools
import math
import struct

from turnlog.core import jsontext
from turnlog.core.log import events as ev
from turnlog.core.log.records import header_line
from turnlog.core.log.values import Clock, Message, Problem, Setup, Usage
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections
from turnlog.stores import MemoryStore

STARTED_AT = 1_798_794_000.0  # 2027-01-01 09:00 UTC
MS_PER_WORD = 300


class WrittenCall:
    def __init__(self, model="openai:gpt-realtime-2.1", started_at=STARTED_AT, **setup):
        self.ledger = Ledger(Clock(), Projections())
        self.setup = Setup(model=model, **setup)
        self._header = header_line(started_at, model)
        self._serial = itertools.count(1)
        self.add(ev.SessionConfigured(self.setup))
        self.add(0.3, ev.ConnectionOpened())

    def add(self, *steps):
        """Each step is an event, or seconds to let pass."""
        for step in steps:
            if isinstance(step, ev.Event):
                self.ledger.record(step)
            else:
                self.ledger.log.clock.now += step

    def user_types(self, text):
        id = self.ledger.queue(Message("user", text), respond=True)
        self.add(ev.InputSent(id), ev.ReplyRequested((id,)), ev.InputJoined(id))
        return id

    def user_says(self, text, cutting=None):
        id = f"item_{next(self._serial)}"
        self.add(ev.SpeechStarted(id, expects_reply=True), *([cutting] if cutting else []))
        self.add(len(text.split()) * MS_PER_WORD / 1000, ev.SpeechStopped(id), ev.SpeechJoined(id))
        self.add(ev.ReplyRequested((id,)), ev.TranscriptEnded(id, "final", text))
        return id

    def model_begins(self, cause, text="", after=0.5):
        id = f"resp_{next(self._serial)}"
        self.add(after / 2, ev.ResponseStarted(id, (cause,)), after / 2)
        if text:
            self.add(ev.AudioBegan(id))
            self.ledger.audio_ms[id] = len(text.split()) * MS_PER_WORD
        for n, word in enumerate(text.split(" ") if text else ()):
            self.add(ev.TextGenerated(id, f" {word}" if n else word), 0.1)
        return id

    def model_says(self, cause, text, after=0.5, usage=None):
        id = self.model_begins(cause, text, after)
        self.model_ends(id, cause, usage)
        return id

    def model_ends(self, id, cause, usage=None):
        self.add(*([ev.UsageReported(usage, id)] if usage else []), ev.ResponseEnded(id, "completed", (cause,)))

    def tool_round(self, cause, name, arguments, output, seconds=1.0, usage=None, status="ok"):
        response, id = self.model_begins(cause), f"call_{next(self._serial)}"
        self.add(ev.CallAssembled(response, id, name, arguments))
        self.model_ends(response, cause, usage)
        self.add(ev.ToolStarted(id), seconds)
        self.ledger.finish_call(id, status, output)
        self.add(ev.InputSent(id), ev.InputJoined(id), ev.ReplyRequested((id,)))
        return id

    def drop(self):
        self.ledger.drop(ev.ConnectionDropped("closed", Problem("connection_lost", "no close frame"), 1006))

    def crash(self, seconds):
        """The process stops now, and another resumes the call after this long."""
        self.add(seconds, ev.SessionConfigured(self.setup))
        for id in list(self.ledger.rounds.unfinished):
            self.ledger.finish_call(id, "unknown", "It may have taken effect.")
        self.ledger.audio_ms.clear()
        self.ledger.drop(ev.ConnectionDropped("crash", Problem("process_stopped")))

    def end(self, error=None):
        self.ledger.end(ev.SessionEnded("error" if error else "closed", error))
        return self

    @property
    def log(self):
        return MemoryStore([self._header, *map(jsontext.encode, self.ledger.log.fresh)])

    def save(self, path):
        path.write_bytes(b"".join(line + b"\n" for line in self.log.read()))
        return path


def spoken_bill(heard, said):
    return Usage(
        input_tokens=heard + 400,
        input_text_tokens=400,
        input_audio_tokens=heard,
        output_tokens=said + 20,
        output_text_tokens=20,
        output_audio_tokens=said,
        responses=1,
    )


def tone(seconds, rate=24000):
    samples = [round(8000 * math.sin(2 * math.pi * 440 * n / rate)) for n in range(round(seconds * rate))]
    return struct.pack(f"<{len(samples)}h", *samples)


def crash_in_a_tool(call):
    """It is killed a second into a tool, and resumed 15 s later."""
    response = call.model_begins(asked := call.user_says("Pay the bill"))
    call.add(ev.CallAssembled(response, "c", "pay", {}))
    call.model_ends(response, asked)
    call.add(ev.ToolStarted("c"), 1)
    call.crash(15)
    call.add(0.2, ev.ConnectionOpened(), ev.InputSent("c"), ev.InputJoined("c"), ev.ReplyRequested(("c",)))
    call.model_says("c", "I am not sure that it went through.")
    return call


def book_a_table(call):
    """Some twenty seconds with a spoken turn, a tool round, a barge-in and a drop."""
    call.add(0.7)
    asked = call.user_says("Do you have a table for four tonight?")
    found = call.tool_round(
        asked, "find_tables", {"guests": 4, "day": "today"}, {"free": ["18:30", "20:15"]}, 1.4, spoken_bill(24, 0)
    )
    offer = "Yes, at half past six or a quarter past eight. The earlier one is on the terrace, which is heated."
    offered = call.model_says(found, offer, usage=spoken_bill(24, 120))
    call.add(1.1)
    chose = call.user_says("The later one, please.", cutting=ev.PlaybackCut(offered, 3100, 6000))
    call.model_says(chose, "A quarter past eight it is. What name shall I put down?", 0.42, spoken_bill(98, 72))
    call.add(3.0)
    named = call.user_says("Ingrid Solberg, with a g.")
    call.add(0.2)
    call.drop()
    call.add(1.9, ev.ConnectionOpened(), ev.ReplyRequested((named,)))
    booked = call.tool_round(
        named, "book", {"name": "Ingrid Solberg", "time": "20:15"}, "confirmed", 0.9, spoken_bill(0, 0)
    )
    call.model_says(booked, "You're booked, Ingrid. See you tonight.", 0.46, spoken_bill(0, 40))
    call.add(2.0)
    return call
