"""The adapter alone: frames, sends and seconds in; events and frames out.

A row is a step and what it must yield, as short lines. Made-up ids lose their numbers: `speech1`, `turn1`, `speech2`.
"""

import json
import re

import pybase64
import pytest

from turnlog.adapters import resolve
from turnlog.core.adapter import AudioReceived, Failed, Link
from turnlog.core.log import events as ev
from turnlog.core.log.values import Clock, Message, Problem, Setup, ToolOutput
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections

VOICE = {"type": "session.output_audio.delta", "delta": pybase64.b64encode_as_string(b"\0\x10" * 2400)}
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
    def __init__(self, model="gpt-live:m", started=True, **setup):
        self.ledger, self.names, self.ids = Ledger(Clock(), Projections()), {}, {}
        kind, profile = resolve(model, {})
        self.adapter = kind(Setup(model=model, **setup), profile, Link.to(self.ledger, "tag"))
        self.adapter.open([])
        self.step({"type": "session.started"} if started else 0)

    def step(self, step):
        adapter = self.adapter
        if isinstance(step, list):
            return [line for each in step for line in self.step(each)]
        if isinstance(step, dict):
            adapter.receive(re.sub(r"\$(\w+)", lambda kind: self.ids[kind[1]], json.dumps(step)).encode())
        elif callable(step):
            step(adapter)
        else:
            end = adapter.clock.now + step
            while adapter.deadline <= end:
                adapter.clock.now = max(adapter.clock.now, adapter.deadline)
                adapter.tick()
            adapter.clock.now = end
        lines = [*map(self._event, adapter.events), *(self._frame(json.loads(frame)) for frame in adapter.frames)]
        adapter.events, adapter.frames = [], []
        return [re.sub(r"(speech|turn|work)_\d+_\d+", self._name, line) for line in lines if line]

    def _name(self, id):
        return self.names.setdefault(id[0], f"{id[1]}{1 + sum(id[1] in known for known in self.names)}")

    def _frame(self, frame):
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

TABLES = {
    "a typed question is answered by the speech after its work": [
        *WORKING,
        DONE,
        ([IDLE, says("Yes.", 0), VOICE], ["start speech1", "speech1 'Yes.'", "audio speech1"]),
        (1.9, []),
        (0.2, ["completed speech1: a r"]),
    ],
    "a pause in mid-sentence lasts twice as long": [
        (says("It is", 0), ["start speech1", "speech1 'It is'"]),
        ([3.9, says(" noon", 4000)], ["speech1 ' noon'"]),
        (4.1, ["completed speech1: "]),
    ],
    "the rest of the filler's sentence is no answer": [
        *WORKING,
        (says("Let me", 0), ["start speech1", "speech1 'Let me'"]),
        DONE,
        ([says(" see.", 200), VOICE, 3], ["speech1 ' see.'", "audio speech1", "completed speech1: "]),
        ([says("Yes.", 3400), 2.1], ["start speech2", "speech2 'Yes.'", "completed speech2: a r"]),
    ],
    "the filler's next sentence is": [
        *WORKING,
        SPEAKING,
        DONE,
        ([says("Yes.", 1000), 2.1], ["speech1 ' Yes.'", "completed speech1: a r"]),
    ],
    "speech that was in transit is no answer, unless nothing else comes": [
        *WORKING[:3],
        SPEAKING,
        WORKING[3],
        DONE,
        (says(" Hm.", 200), ["over speech1: speech1", "start speech2", "speech2 ' Hm.'"]),
        (2.1, ["completed speech2: speech1"]),
        (4, ["silent a: speech2", "silent r: speech2"]),
    ],
    "work that is never spoken of is silent": [*WORKING, DONE, (5.9, []), (0.2, ["silent a: ", "silent r: "])],
    "a prompt waits for work, for what is due and for speech": [
        *WORKING,
        ([types("b"), asks("b"), receipt()], ["> item.create", "> update", "> (waits)", "joined b"]),
        DONE,
        (asks("b"), ["> (waits)"]),
        SPEAKING,
        (asks("b"), ["> (waits)"]),
        ([2.1, asks("b")], ["completed speech1: a r", "> thinking.append", "> create"]),
    ],
    "a caller who leaves no pause does not hold a prompt back for ever": [
        SPEAKING,
        ([hears("So", 1000), asks("a")], ["speech.started", "turn1 'So'", "> create"]),
    ],
    "a continuation waits for results, and not for speech": [
        *PAUSED,
        SPEAKING,
        (asks("c"), ["> (waits)"]),
        ([returns("c"), asks("c"), receipt()], ["> item.create", "> update", "> create", "joined c"]),
        ([backend("created", "r2"), backend("completed", "r2")], ["start r2", "over r2: c"]),
    ],
    "a request that a call crossed is made again": [
        *WORKING[:3],
        ([delegates("r", "other"), calls("c")], ["start r", "call.assembled"]),
        (error("function_call_outputs_required", "$ask"), ["reply.request_lapsed"]),
    ],
    "a result that crosses its response's failure is not delivered": [
        *WORKING,
        ([calls("c"), returns("c")], ["call.assembled", "> item.create", "> update"]),
        ([backend("failed", "r"), receipt()], ["failed r: a", "call.voided", "input.discarded"]),
    ],
    "a failure with no terminal": [*WORKING, (error("backend_down"), []), (2.1, ["failed r: a"])],
    "silenced speech runs on until a pause in the audio": [
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        ([says(" And", 200), *[IDLE] * 5], ["speech1 ' And'", *["audio speech1"] * 5]),
        ([IDLE, VOICE], ["interrupted speech1: ", "start speech2", "audio speech2"]),
    ],
    "or until a pause on the timeline that no voice fills": [
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        ([*[VOICE] * 8, says(" And", 1000)], [*["audio speech1"] * 8, "speech1 ' And'"]),
        (says("Hello?", 2000), ["interrupted speech1: ", "start speech2", "speech2 'Hello?'"]),
    ],
    "the answer is heard though its filler was silenced": [
        *WORKING,
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        DONE,
        (says(" Yes.", 200), ["interrupted speech1: ", "start speech2", "speech2 ' Yes.'"]),
    ],
    "the caller talks over the voice, which then answers": [
        SPEAKING,
        (hears("Stop", 200), ["speech.started", "turn1 'Stop'"]),
        (says("Okay.", 1000), ["interrupted speech1: ", "start speech2", "speech2 'Okay.'"]),
        ([hears(".", 400), 2.1], ["turn1 '.'", "completed speech2: turn1", "transcript.ended"]),
    ],
    "an unanswered question that comes again is no new turn": [
        ([hears("Why", 0), hears(" so?", 200)], ["speech.started", "turn1 'Why'", "turn1 ' so?'"]),
        (55, ["transcript.ended", "silent turn1: "]),
        ([hears("Why", 55_000), hears(" so?", 55_200), 3], []),
    ],
    "one that only begins like it is": [
        ([hears("Why", 0), hears(" so?", 200)], ["speech.started", "turn1 'Why'", "turn1 ' so?'"]),
        (55, ["transcript.ended", "silent turn1: "]),
        ([hears("Why", 55_000), hears(" not?", 55_200)], ["speech.started", "turn2 'Why not?'"]),
    ],
    "and so is an answered one that is asked again": [
        ([hears("Why?", 0), says("So.", 400)], ["speech.started", "turn1 'Why?'", "start speech1", "speech1 'So.'"]),
        (3, ["transcript.ended", "completed speech1: turn1"]),
        (hears("Why?", 4000), ["speech.started", "turn2 'Why?'"]),
    ],
    "a receipt with no echo is the oldest send's": [
        ([types("a"), types("b")], TOLD * 2),
        (receipt(None), ["joined a"]),
        (receipt("another client's"), []),
        (5.1, ["unconfirmed b"]),
    ],
    "work on a text shows that it and all before it arrived": [
        ([types("a"), types("b"), asks("b")], [*TOLD, *TOLD, "> create"]),
        (delegates("r", "$ask"), ["joined a", "joined b", "start r"]),
    ],
    "a refused text is rejected, and a refused receipt is still one": [
        ([types("a"), error("invalid_value", "$item"), receipt()], [*TOLD, "input.rejected"]),
        ([types("b"), error("invalid_value", "$receipt")], [*TOLD, "joined b"]),
    ],
    "past the cap, neither the receipt nor the refused request counts": [
        *PAUSED,
        ([returns("c"), asks("c")], ["> item.create", "> update", "> create"]),
        (error("response_input_buffer_full", "$result"), ["connection.profile_adjusted"]),
        ([receipt(), error("function_call_outputs_required", "$ask"), 0], ["redial"]),
    ],
    "moderation ends the speech": [SPEAKING, (error("content_filter"), ["failed speech1: "])],
    "work for the app, which has no handler, is passed over": [([delegates(None, target="client"), 1], [])],
    "words that only begin like the last unanswered turn are a turn": [
        ([hears("Hi there", 0), 2.1], ["speech.started", "turn1 'Hi there'", "transcript.ended"]),
        (hears("Hi", 3000), []),
        (2.1, ["speech.started", "turn2 'Hi'", "transcript.ended"]),
    ],
    "work that is given up fails": [*WORKING, (lambda adapter: adapter.abandon(Problem("late")), ["failed r: a"])],
    "a continuation is no receipt for a result": [
        *PAUSED,
        (returns("c"), ["> item.create", "> update"]),
        (asks("c"), ["> create"]),
        ([backend("created", "s"), backend("completed", "s")], ["start s", "over s: c"]),
        (receipt(), ["joined c"]),
    ],
    "seconds are a running total": [
        ({"type": "session.usage.updated", "usage": {"seconds": 15}}, ["billed 15 s"]),
        ({"type": "session.closed", "reason": "expired", "usage": {"seconds": 18}}, ["billed 3 s", "redial"]),
    ],
}


def check(bench, rows):
    assert [bench.step(step) for step, _ in rows] == [expected for _, expected in rows]


@pytest.mark.parametrize("name", TABLES)
def test_frames_in_events_out(name):
    check(Bench(), TABLES[name])


def test_speech_ahead_of_a_commentarys_receipt_does_not_answer_it():
    rows = [
        ([delegates(None, target="client"), 0.4], ["start work1", "call.assembled", "completed work1: "]),
        (returns("d"), ["reply.requested", "> commentary.append", "> update"]),
        SPEAKING,
        ([receipt(), 2.1], ["joined d", "completed speech1: "]),
        ([says("Yes.", 3000), 2.1], ["start speech2", "speech2 'Yes.'", "completed speech2: d"]),
    ]
    check(Bench(delegate=True), rows)


def test_an_error_that_is_replayed_on_attaching_is_no_refusal():
    rows = [(error("content_filter"), []), (error("invalid_value", "$attach"), ["give_up"])]
    check(Bench(started=False, call_id="c"), rows)


def test_on_azure_work_is_no_proof_that_a_text_arrived():
    check(Bench("azure-gpt-live:m"), [*WORKING[:2], (delegates("r"), ["start r"]), (receipt(), ["joined a"])])


@pytest.mark.parametrize(
    ("refusal", "plan"),
    [
        (error("rate_limit_exceeded"), "redial"),
        (error("server_overloaded", type="invalid_request_error"), "redial"),
        (error(None, message="Too many concurrent sessions."), "redial"),
        (error(None, type="server_error"), "redial"),
        (error("invalid_value", param="session.input"), "redial"),
        (error("unknown_parameter", param="session.speed"), "give_up"),
        (error("insufficient_quota", message="Rate limit: you have no credit."), "give_up"),
    ],
)
def test_a_refused_start(refusal, plan):
    assert Bench(started=False).step(refusal)[-1] == plan


@pytest.mark.parametrize(
    ("code", "reason", "call_id", "ending"),
    [
        (1008, "insufficient_quota", None, ("provider_error", "give_up")),
        (1000, "", "c", ("closed", "hang_up")),
        (1000, "", None, ("closed", "redial")),
        (1006, "", "c", ("read_failed", "redial")),
    ],
)
def test_a_close(code, reason, call_id, ending):
    found = Bench(call_id=call_id, started=False).adapter.diagnose(code, reason)
    assert (found.reason, found.next) == ending


def test_with_no_backend_a_request_is_an_instruction_to_the_voice():
    rows = [
        (asks("a"), ["> instructions.append", "> update"]),
        (receipt(), []),
        ([says("Yes.", 0), 2.1], ["start speech1", "speech1 'Yes.'", "completed speech1: a"]),
    ]
    check(Bench(delegate=True), rows)
