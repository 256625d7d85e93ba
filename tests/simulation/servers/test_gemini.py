import base64
import json
import random

import pytest
from google.genai import types

from turnlog.simulation.servers.gemini.server import GeminiServer
from turnlog.simulation.servers.truth import Close, Item

V25 = "models/gemini-2.5-flash-native-audio-latest"
CASCADE = "publishers/google/models/gemini-live-2.5-flash"
VERTEX_NATIVE = "projects/p/locations/us-central1/publishers/google/models/gemini-live-2.5-flash-native-audio"
V31 = "models/gemini-3.1-flash-live-preview"
V38 = "models/gemini-3.8-live"
THINKING = "models/gemini-3.8-live-extended-thinking"
V4 = "models/gemini-4-live"
MODELS = [V25, CASCADE, VERTEX_NATIVE, V31, V38, THINKING, V4]

API_PATH = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
VERTEX_PATH = "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
KEY = {"x-goog-api-key": "key"}
MANUAL = {"automaticActivityDetection": {"disabled": True}}
HISTORY = {"initialHistoryInClientContent": True}
SEED = [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}]
FUNCTION_SEED = [
    {"role": "model", "parts": [{"functionCall": {"id": "c", "name": "look", "args": {"key": "a"}}}]},
    {"role": "user", "parts": [{"functionResponse": {"id": "c", "name": "look", "response": {"output": 1}}}]},
]
LABELS = {
    "toolCall": "call",
    "toolCallCancellation": "cancel",
    "goAway": "goAway",
    "inputTranscription": "heard",
    "generationComplete": "GC",
    "interrupted": "INT",
    "turnComplete": "TC",
    "waitingForInput": "waiting",
}


def tools(**declaration):
    return [{"functionDeclarations": [{"name": "look", **declaration}]}]


def thinking(**config):
    return {"generationConfig": {"thinkingConfig": config}}


def label(payload):
    """A frame in shorthand, or None for hints, handles and audio."""
    if isinstance(payload, Close):
        return str(payload.code)
    if "voiceActivity" in payload:
        return payload["voiceActivity"]["type"].removeprefix("ACTIVITY_")
    fields = payload.get("serverContent", payload)
    if fields.get("outputTranscription", {}).get("text"):
        return "say"
    return next((name for key, name in LABELS.items() if key in fields), None)


class Client:
    def __init__(self, model=V38, behavior=None, server=None, **setup):
        self.server = server or GeminiServer()
        self.truth = self.server.truth
        self.model = model
        self.frames = []
        self.tick = 0
        self.setup = {
            "model": model,
            "tools": tools(behavior=behavior),
            "inputAudioTranscription": {},
            "outputAudioTranscription": {},
            **(thinking(thinkingLevel="LOW") if model == THINKING else {}),
            **setup,
        }
        self.connect()

    def connect(self, **setup):
        self.read()
        assert self.server.accept(VERTEX_PATH if "publishers" in self.model else API_PATH, KEY) is None
        self.send(setup=self.setup | setup)

    def resume(self):
        self.read()
        self.server.disconnect()
        self.connect(sessionResumption={"handle": self.handles()[-1]})

    def send(self, **frame):
        self.tick += 1
        self.server.sent_tick = self.tick
        self.server.receive(frame)

    def type(self, text, complete=True):
        self.send(clientContent={"turns": [{"role": "user", "parts": [{"text": text}]}], "turnComplete": complete})

    def audio(self, ms=100):
        data = base64.b64encode(bytes(32 * ms)).decode()
        self.send(realtimeInput={"audio": {"data": data, "mimeType": "audio/pcm;rate=16000"}})

    def answer(self, call, **fields):
        result = {"id": call.id, "name": call.name, "response": {"output": "ok"}, **fields}
        self.send(toolResponse={"functionResponses": [result]})

    def moves(self, names):
        for name in names.split():
            assert name in self.server.possible_moves()
            getattr(self.server, name)()

    def ask_for_calls(self, move="call"):
        self.type("A")
        self.moves(f"begin {move}")
        return self.truth.responses[-1].calls

    def read(self):
        self.tick += 1
        fresh = list(self.server.outgoing)
        self.server.outgoing.clear()
        for frame in fresh:
            frame.read_tick = self.tick
        self.frames += fresh
        return [frame.payload for frame in fresh]

    def seen(self):
        return " ".join(filter(None, map(label, self.read())))

    def settle(self):
        assert not all(self.server.proceed() for _ in range(500))
        return self.seen()

    def handles(self):
        payloads = [frame.payload for frame in self.frames if isinstance(frame.payload, dict)]
        return [name for p in payloads if (name := p.get("sessionResumptionUpdate", {}).get("newHandle"))]

    def answers(self):
        return [[item.text for item in response.answers] for response in self.truth.responses]

    def known(self):
        return [entry.text for entry in self.server.conversation if isinstance(entry, Item)]

    def assert_refused(self, code, reason):
        close = self.read()[-1]
        assert (close.code, self.server.open) == (code, False)
        assert reason in close.reason
        assert len(close.reason.encode()) <= 123
        assert reason in self.truth.refusals[-1].reason


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        (API_PATH, {}, 403),
        (API_PATH, {"authorization": "Bearer token"}, 403),
        (API_PATH.replace("v1beta", "v1"), KEY, 404),
        (VERTEX_PATH, {"authorization": "Bearer wrong-key"}, 401),
        (VERTEX_PATH, {"authorization": "Bearer token"}, None),
        (API_PATH + "Constrained", {"authorization": "Token auth_tokens/a"}, None),
    ],
)
def test_upgrade(path, headers, status):
    assert GeminiServer().accept(path, headers) == status


@pytest.mark.parametrize(
    ("key", "frame", "code", "reason"),
    [
        ("wrong-key", {"setup": {"model": V38}}, 1007, "API key not valid"),
        ("key", {"setup": {"model": CASCADE}}, 1008, "not found"),
        ("key", {"clientContent": {"turnComplete": True}}, 1007, "must be setup"),
    ],
)
def test_a_bad_first_frame_closes(key, frame, code, reason):
    server = GeminiServer()
    server.accept(API_PATH, {"x-goog-api-key": key})
    server.receive(frame)
    (close,) = [frame.payload for frame in server.outgoing]
    assert close.code == code
    assert reason in close.reason


ALLOY = {"speechConfig": {"voice_config": {"prebuilt_voice_config": {"voice_name": "alloy"}}}}


@pytest.mark.parametrize(
    ("model", "setup", "code", "reason"),
    [
        ("models/no-such-model", {}, 1008, "not found"),
        ("gemini-3.8-live", {}, 1008, "not found"),
        (V25, {"generationConfig": ALLOY}, 1007, "voice api_name 'alloy' is not available"),
        (V38, {"x" * 200: 1}, 1007, "Unknown name"),
        (V38, {"generationConfig": {"responseModalities": ["TEXT"]}}, 1007, "modalities"),
        (V31, {"generationConfig": {"enableAffectiveDialog": True}}, 1007, "enableAffectiveDialog"),
        (V25, {"proactivity": {"proactiveAudio": True}}, 1007, "proactivity"),
        (V25, {"sessionResumption": {"transparent": True}}, 1007, "transparent"),
        (V25, {"sessionResumption": {"handle": "never issued"}}, 1008, "session not found"),
        (CASCADE, thinking(thinkingBudget=1), 1007, "thinkingBudget"),
        (V38, thinking(thinkingLevel="LOW"), 1007, "thinkingLevel"),
        (THINKING, thinking(thinkingLevel="MINIMAL"), 1007, "needs a thinkingLevel"),
        (V4, thinking(thinkingBudget=1), 1007, "thinkingBudget"),
        (V4, {**thinking(thinkingLevel="LOW"), "tools": tools(behavior="BLOCKING")}, 1007, "BLOCKING"),
        (THINKING, {"tools": tools(behavior="BLOCKING")}, 1007, "BLOCKING"),
        (CASCADE, {"tools": tools(behavior="NON_BLOCKING")}, 1007, "NON_BLOCKING"),
        (V38, {"tools": tools() + tools()}, 1007, "repeated function name"),
        (V38, {"tools": [{"codeExecution": {}}]}, 1007, "codeExecution"),
        (V38, {"tools": tools(parameters={"type": "object"})}, 1007, "'type'"),
        (V38, {"tools": tools(parameters={"additionalProperties": False})}, 1007, "additionalProperties"),
        (V38, {"tools": tools(parameters={"properties": {"a": {"$ref": "#/a"}}})}, 1007, "$ref"),
        (V38, {"tools": tools(parameters={"anyOf": [{"enum": [1]}]})}, 1007, "'enum'"),
    ],
)
def test_refused_setups(model, setup, code, reason):
    Client(model, **setup).assert_refused(code, reason)


def results(**fields):
    return {"toolResponse": {"functionResponses": [{"id": "c", "response": {}, **fields}]}}


def spoken(rate):
    return {"clientContent": {"turns": [{"parts": [{"inlineData": {"mimeType": f"audio/pcm;rate={rate}"}}]}]}}


@pytest.mark.parametrize(
    ("model", "frame", "reason"),
    [
        (V38, {"setup": {"model": V38}}, "must be setup"),
        (V38, {"clientContent": {}, "realtimeInput": {}}, "exactly one"),
        (V38, {"realtimeInput": {"activityStart": {}}}, "Explicit activity"),
        (V38, {"realtimeInput": {"audio": {"data": "AAAA", "mimeType": "audio/mp3"}}}, "audio/mp3"),
        (V38, {"realtimeInput": {"audio": {"data": "!!!!", "mimeType": "audio/pcm"}}}, "'data'"),
        (V38, {"realtimeInput": {"video": {"data": "AAAA", "mimeType": "image/gif"}}}, "image/gif"),
        (V38, {"clientContent": {"turns": [{"role": "system", "parts": [{"text": "a"}]}]}}, "role"),
        (V38, {"clientContent": {"turns": FUNCTION_SEED}}, "functionCall"),
        (V31, {"clientContent": {"turns": SEED}}, "historyConfig"),
        (V38, spoken(24000), "inlineData"),
        (V25, spoken(16000), "inlineData"),
        (V25, {"contextUpdate": {}}, "contextUpdate"),
        (V38, results(id=None), "needs an id"),
        (V38, results(response="text"), "'response'"),
        (V38, results(parts=[{"inlineData": {"mimeType": "application/pdf"}}]), "pdf"),
        (THINKING, results(scheduling="WHEN_IDLE"), "scheduling"),
        (CASCADE, results(willContinue=True), "willContinue"),
    ],
)
def test_refused_frames(model, frame, reason):
    client = Client(model)
    client.send(**frame)
    client.assert_refused(1007, reason)
    assert client.truth.items == []


def test_affective_dialog_fails_on_3_8_only_at_the_first_send():
    client = Client(generationConfig={"enableAffectiveDialog": True})
    assert client.read() == [{"setupComplete": {}}]
    client.type("A")
    client.assert_refused(1007, "enableAffectiveDialog")


def test_snake_case_is_read_but_the_clients_own_keys_keep_their_case():
    parameters = {"type": "OBJECT", "properties": {"zip_code": {"type": "STRING", "max_length": "5"}}}
    client = Client(tools=[{"function_declarations": [{"name": "look", "parameters": parameters}]}])
    client.send(realtime_input={"audio": {"data": "-_-_", "mime_type": "audio/pcm;rate=8000"}})
    assert client.server.tools["look"]["properties"] == {"zip_code": {"type": "STRING", "maxLength": 5}}
    assert client.server.microphone() == (b"\xfb\xff\xbf", "pcm16", 8000)


def test_context_update_replaces_instructions_and_tools():
    client = Client()
    update = {"systemInstruction": {"parts": [{"text": "Be brief"}]}}
    client.send(contextUpdate=update | {"tools": {"tools": tools(name="book", parametersJsonSchema={"a": 1})}})
    assert (client.server.setup.instructions, client.server.tools) == ("Be brief", {"book": {}})


@pytest.mark.parametrize("model", [*MODELS, "models/gemini-9"])
def test_plain_turn(model):
    client = Client(model)
    client.read()
    client.type("A")
    client.moves("begin")
    assert client.read() == []
    assert client.settle() == "say GC TC"
    (response,) = client.truth.responses
    (bill,) = response.bills
    output = "candidatesTokenCount" if "publishers" in model else "responseTokenCount"
    assert bill.frame.payload["usageMetadata"][output] == bill.output_tokens
    assert (label(response.shown.payload), label(response.ended.payload)) == ("say", "GC")


def test_cascade_can_finish_its_transcript_before_any_audio_or_write_text():
    client = Client(CASCADE)
    client.type("A")
    client.settle()
    assert client.frames[3].payload == {"serverContent": {"outputTranscription": {"finished": True}}}
    assert client.frames[4].payload["serverContent"]["modelTurn"]["parts"][0]["inlineData"]["mimeType"] == "audio/pcm"

    client.connect(generationConfig={"responseModalities": ["TEXT"]})
    client.type("A")
    client.moves("begin")
    client.server.say("Hi")
    assert client.read()[1:] == [{"serverContent": {"modelTurn": {"role": "model", "parts": [{"text": "Hi"}]}}}]


def test_a_thought_shows_the_start_but_is_not_a_word():
    client = Client(V25)
    client.type("A")
    client.moves("begin think")
    client.read()
    client.type("B")
    client.settle()
    response = client.truth.responses[0]
    assert response.shown.payload["serverContent"]["modelTurn"]["parts"][0]["thought"]
    assert len(response.words) == 1
    assert response.bills[0].frame.payload["usageMetadata"]["thoughtsTokenCount"]
    assert "SIM-2a" in client.truth.triggers


@pytest.mark.parametrize(
    ("model", "bare", "sequence"), [(V38, True, "say GC TC"), (V25, True, ""), (V25, False, "say GC TC")]
)
def test_a_turn_complete_asks_for_a_reply_to_what_was_added_but_2_5_needs_a_turn(model, bare, sequence):
    client = Client(model)
    client.send(clientContent={"turns": SEED})
    client.type("A", complete=False)
    assert client.settle() == ""
    client.send(clientContent={"turnComplete": True}) if bare else client.type(".")
    assert client.settle() == sequence
    assert client.answers() == [["A"]] * bool(sequence)


@pytest.mark.parametrize(("model", "saw"), [(V25, ["Well?"]), (V38, ["Hi", "Hello", "Well?"])])
def test_2_5_misses_an_open_seed_if_speech_comes_next(model, saw):
    client = Client(model)
    client.send(clientContent={"turns": SEED})
    client.audio()
    client.server.user_starts("Well?")
    client.settle()
    assert [item.text for item in client.truth.responses[-1].saw] == saw


@pytest.mark.parametrize(
    ("model", "behavior", "sequence", "bills"),
    [
        (V25, None, "say GC TC", [0, 1]),
        (V31, "NON_BLOCKING", "say GC TC", [0, 1]),
        (V38, "BLOCKING", "say GC TC", [0, 1]),
        (THINKING, None, "say GC TC", [0, 1]),
        (CASCADE, None, "GC TC say GC TC", [1, 1]),
        (V38, None, "GC TC say GC TC", [1, 1]),
    ],
)
def test_a_batch_gets_one_answer_after_its_last_result(model, behavior, sequence, bills):
    client = Client(model, behavior)
    *first, last = client.ask_for_calls("call_several")
    for call in first:
        client.answer(call)
    early = client.settle()
    client.answer(last)
    assert "say" not in early
    assert f"{early} {client.settle()}" == f"call {sequence}"
    assert client.answers() == [["A"], ['"ok"'] * 3]
    assert [len(response.bills) for response in client.truth.responses] == bills


def test_a_non_blocking_batch_may_get_an_answer_per_result():
    client = Client(server=GeminiServer(answer_per_result=True))
    for call in client.ask_for_calls("call_several"):
        client.answer(call)
    assert client.settle() == "call GC TC" + " say GC TC" * 3


@pytest.mark.parametrize(
    ("model", "scheduling", "sequence"),
    [
        (V25, "WHEN_IDLE", "TC say GC TC"),
        (V25, "INTERRUPT", "INT TC say GC TC"),
        (V25, "SILENT", "TC"),
        (VERTEX_NATIVE, "INTERRUPT", "TC say GC TC"),
    ],
)
def test_scheduling(model, scheduling, sequence):
    client = Client(model, "NON_BLOCKING")
    (call,) = client.ask_for_calls()
    client.moves("say finish")
    client.answer(call, scheduling=scheduling)
    assert client.settle() == f"call say GC {sequence}"
    assert client.truth.responses[0].status == "completed"
    assert client.truth.triggers == ["8760", "8760-accepted"] + ["SIM-33"] * ("INT" in sequence)


def test_will_continue_keeps_a_call_open():
    client = Client()
    (call,) = client.ask_for_calls()
    client.answer(call, willContinue=True)
    assert client.settle() == "call GC TC say GC TC"
    client.answer(call)
    assert client.settle() == "say GC TC"
    client.answer(call)
    assert (client.settle(), len(client.truth.refused)) == ("", 1)


def test_extended_thinking_follows_up_its_filler():
    client = Client(THINKING)
    client.type("A")
    client.moves("begin say finish_filler complete_turn begin call_several")
    for call in client.truth.responses[1].calls:
        client.answer(call)
    assert client.settle() == "say GC TC call say GC TC"
    ends = [bill.frame.payload["serverContent"] for r in client.truth.responses for bill in r.bills]
    assert [end["interactionStatus"] for end in ends] == ["IN_PROGRESS", "IDLE"]
    assert [response.final for response in client.truth.responses] == [False, True, True]
    assert "SIM-17" in client.truth.triggers


def test_text_cancels_the_calls_of_3_1_and_a_result_that_crosses_is_ignored():
    client = Client(V31)
    (call,) = client.ask_for_calls()
    client.type("B")
    client.answer(call)
    client.moves("begin call_again")
    (again,) = client.truth.responses[1].calls
    client.answer(again)
    assert client.settle() == "call cancel INT TC call say GC TC"
    assert (again.arguments, again.id != call.id) == (call.arguments, True)
    assert client.answers() == [["A"], ["A", "B"], ['"ok"']]
    assert client.truth.refusals[0].warning is call.voided
    assert [len(response.bills) for response in client.truth.responses] == [1, 0, 1]
    assert "SIM-13" in client.truth.triggers


def test_calls_survive_text_on_3_8():
    client = Client(V38, "BLOCKING")
    (call,) = client.ask_for_calls()
    client.type("B")
    assert client.settle() == "call INT TC say GC TC"
    client.answer(call)
    assert client.settle() == "say GC TC"


def test_text_right_after_a_blocking_result_leaves_it_unspoken():
    client = Client(V31)
    client.answer(*client.ask_for_calls())
    client.type("B")
    assert client.settle() == "call INT TC say GC TC"
    assert client.answers() == [["A"], ['"ok"'], ["B"]]
    assert [response.status for response in client.truth.responses] == ["completed", "cancelled", "completed"]


@pytest.mark.parametrize("model", [V38, THINKING])
def test_non_blocking_results_that_text_cuts_off_are_answered_with_it(model):
    client = Client(model)
    client.type("A")
    client.moves("begin")
    client.server.call([("look", {}), ("look", {})])
    client.settle()
    for call in client.truth.responses[0].calls:
        client.answer(call)
    client.type("B")
    client.settle()
    assert client.answers()[-1] == ['"ok"', '"ok"', "B"]
    assert "SIM-19" in client.truth.triggers


@pytest.mark.parametrize(("model", "end"), [(V25, "GC"), (CASCADE, "INT"), (V31, "INT"), (V38, "INT"), (V4, "INT")])
def test_text_mid_reply_queues_or_cuts(model, end):
    client = Client(model)
    client.type("A")
    client.moves("begin say")
    client.type("B")
    assert client.settle() == f"say {end} TC say GC TC"
    assert client.answers() == [["A"], ["B"]]


@pytest.mark.parametrize(("interrupts", "sequence"), [(False, "say GC TC"), (True, "say INT TC")])
def test_context_mid_reply(interrupts, sequence):
    client = Client(server=GeminiServer(context_interrupts=interrupts))
    client.type("A")
    client.moves("begin say")
    client.type("B", complete=False)
    assert client.settle() == sequence


@pytest.mark.parametrize("begun", ["", "begin"])
@pytest.mark.parametrize(("completes", "sequence"), [(True, "INT TC say GC TC"), (False, "say GC TC")])
def test_a_turn_cut_before_any_output(completes, sequence, begun):
    client = Client(server=GeminiServer(every_turn_completes=completes))
    client.type("A")
    client.moves(begun)
    client.type("B")
    assert client.settle() == sequence
    assert client.answers()[-1] == ["A", "B"]


def test_a_call_sent_twice_is_one_call():
    client = Client(V25)
    (call,) = client.ask_for_calls("call_twice")
    part, top_level = client.read()[1:]
    assert part["serverContent"]["modelTurn"]["parts"] == [{"functionCall": top_level["toolCall"]["functionCalls"][0]}]
    assert call.completed.payload is part


@pytest.mark.parametrize("refuses", [False, True])
def test_input_during_a_blocking_call(refuses):
    client = Client(V31, server=GeminiServer(refuses_input_during_call=refuses))
    client.ask_for_calls()
    client.audio()
    assert client.seen() == ("call 1008" if refuses else "call")


@pytest.mark.parametrize(
    ("moves", "sequence", "status", "reason"),
    [
        ("stay_silent", "TC", "completed", None),
        ("finish_empty complete_turn", "GC TC", "completed", None),
        ("garble_call", "TC", "failed", "MALFORMED_FUNCTION_CALL"),
        ("stop_for_safety", "TC", "failed", "PROHIBITED_INPUT_CONTENT"),
        ("say stop_for_safety", "say TC", "incomplete", "GENERATED_AUDIO_SAFETY"),
    ],
)
def test_other_ends(moves, sequence, status, reason):
    client = Client()
    client.type("A")
    client.moves(f"begin {moves}")
    assert client.settle() == sequence
    (response,) = client.truth.responses
    assert response.status == status
    assert response.bills[0].frame.payload["serverContent"].get("turnCompleteReason") == reason


def test_silence_without_a_frame():
    client = Client()
    client.read()
    client.type("A")
    client.moves("begin ignore")
    (response,) = client.truth.responses
    assert (client.server.proceed(), client.read()) == (False, [])
    assert (response.status, response.shown, response.ended, response.bills) == ("completed", None, None, [])


@pytest.mark.parametrize(("model", "sequence"), [(V25, "heard heard say GC TC"), (V31, "START heard END say GC TC")])
def test_spoken_turn(model, sequence):
    client = Client(model)
    assert "user_starts" not in client.server.possible_moves()
    client.audio()
    client.server.user_starts("Hello there")
    assert client.settle() == sequence
    assert client.truth.items[0].transcripts[-1][1] == "Hello there"
    assert "user_starts" not in client.server.possible_moves()


def test_a_transcript_can_trail_the_reply_but_not_its_turn_complete():
    client = Client()
    client.audio(1880)
    client.moves("user_starts")
    client.send(realtimeInput={"audioStreamEnd": True})
    client.moves("begin say transcribe finish complete_turn")
    assert client.seen() == "START END say heard GC heard TC"
    assert client.truth.items[0].shown.payload["voiceActivity"] == {"type": "ACTIVITY_END", "audioOffset": "1.880s"}
    assert {"E", "F7", "SIM-2b"} <= set(client.truth.triggers)


def test_waiting_for_input_answers_both_utterances_later():
    client = Client()
    client.audio()
    client.moves("user_starts user_stops begin wait_for_input")
    assert client.settle() == "START END heard waiting"
    client.audio()
    client.moves("user_starts")
    client.settle()
    assert client.truth.responses[-1].answers == client.truth.items


@pytest.mark.parametrize(
    ("behavior", "spares", "handling", "sequence"),
    [
        ("BLOCKING", True, None, "call START cancel INT TC"),
        ("NON_BLOCKING", True, None, "call START INT TC"),
        ("NON_BLOCKING", False, None, "call START cancel INT TC"),
        ("BLOCKING", True, "NO_INTERRUPTION", "call START"),
    ],
)
def test_barge_in(behavior, spares, handling, sequence):
    server = GeminiServer(barge_in_spares_calls=spares)
    client = Client(V38, behavior, server, realtimeInputConfig={"activityHandling": handling})
    client.ask_for_calls()
    client.audio()
    client.moves("user_starts")
    assert client.seen() == sequence


def test_push_to_talk():
    client = Client(V25, realtimeInputConfig=MANUAL)
    client.type("A")
    client.moves("begin say")
    client.send(realtimeInput={"activityStart": {}})
    client.audio()
    assert "user_starts" not in client.server.possible_moves()
    assert client.settle() == "say INT TC"
    client.server.next_speech = "Stop"
    client.send(realtimeInput={"activityEnd": {}})
    assert client.settle() == "heard say GC TC"
    assert (client.answers(), client.server.next_speech) == ([["A"], ["Stop"]], None)
    client.send(realtimeInput={"audioStreamEnd": True})
    client.assert_refused(1007, "audioStreamEnd")


def test_the_microphone_keeps_ten_seconds():
    client = Client()
    client.audio(11_000)
    assert len(client.server.microphone()[0]) == 320_000
    assert client.server.microphone()[0] == b""


@pytest.mark.parametrize(("delay", "saw"), [(0, ["text"]), (2, ["image", "text"])])
def test_a_typed_turn_misses_a_video_frame_sent_just_before(delay, saw):
    client = Client()
    client.send(realtimeInput={"video": {"data": "AAAA", "mimeType": "image/png"}})
    assert client.settle() == ""
    client.server.advance(delay)
    client.type("A")
    client.settle()
    assert [item.kind for item in client.truth.responses[0].saw] == saw
    assert client.server.closes_at == 120


def test_history_config_swallows_content_up_to_the_first_turn_complete():
    client = Client(V31, historyConfig=HISTORY)
    client.send(clientContent={"turns": SEED})
    client.type("A")
    assert client.settle() == ""
    client.type("B")
    assert client.settle() == "say GC TC"


@pytest.mark.parametrize(("model", "refuses", "seed"), [(V31, True, SEED), (V25, False, FUNCTION_SEED)])
def test_history_refused_despite_the_flag(model, refuses, seed):
    client = Client(model, server=GeminiServer(refuses_history=refuses), historyConfig=HISTORY)
    client.send(clientContent={"turns": seed, "turnComplete": True})
    client.assert_refused(1007, "invalid argument")


@pytest.mark.parametrize(("model", "kept"), [(V31, []), (V38, ['{"key": "a"}', "1"])])
def test_3_1_forgets_seeded_functions_on_resume(model, kept):
    client = Client(model, historyConfig=HISTORY)
    client.send(clientContent={"turns": SEED + FUNCTION_SEED, "turnComplete": True})
    client.moves("issue_handle")
    client.resume()
    assert client.known() == ["Hi", "Hello", *kept]


@pytest.mark.parametrize(
    ("model", "past_handle", "kept"),
    [(V25, True, ["A"]), (V38, False, ["A", "B"]), (V31, True, ["A", "B"]), (V31, False, ["A"])],
)
def test_what_a_resume_keeps(model, past_handle, kept):
    client = Client(model, server=GeminiServer(resumes_past_handle=past_handle), sessionResumption={})
    client.type("A")
    client.settle()
    client.type("B")
    client.moves("begin")
    if model != V31:
        client.moves("issue_handle")
    client.resume()
    assert (client.known(), client.settle()) == (kept, "")
    assert client.truth.responses[-1].status == "lost"
    assert "SIM-1" in client.truth.triggers


def test_a_new_session_ignores_a_result_for_an_old_call():
    client = Client(V25)
    (call,) = client.ask_for_calls()
    client.connect()
    client.answer(call)
    assert (client.settle(), client.known(), len(client.truth.refusals)) == ("", [], 1)
    assert "F5" in client.truth.triggers


@pytest.mark.parametrize(("response", "sequence"), [({"output": "ok"}, ""), ({"error": "lost"}, "TC say GC TC")])
def test_3_8_resumed_with_an_open_call_is_stuck_until_it_gets_an_error(response, sequence):
    client = Client()
    (call,) = client.ask_for_calls()
    client.resume()
    client.answer(call, response=response)
    client.type("B")
    assert client.settle() == sequence
    client.type("C")
    assert client.settle() == "say GC TC"


def test_go_away_is_followed_by_the_close_when_its_time_is_up():
    client = Client(V25)
    client.server.go_away(5)
    client.server.advance(4.9)
    assert client.read()[1:] == [{"goAway": {"timeLeft": "5s"}}]
    client.server.advance(5)
    assert client.seen() == "1008"


@pytest.mark.parametrize(("compression", "end"), [(None, "1011"), ({"slidingWindow": {}}, "")])
def test_a_connection_expires_and_without_compression_so_does_its_session(compression, end):
    client = Client(contextWindowCompression=compression)
    client.moves("issue_handle")
    client.server.advance(560)
    client.server.advance(600)
    assert client.seen() == "goAway 1011"
    client.resume()
    client.server.advance(900)
    assert client.seen() == end
    client.server.advance(2 * 3600)
    client.resume()
    client.assert_refused(1008, "session not found")


def test_a_resume_can_be_refused_while_the_earlier_socket_is_open():
    client = Client(server=GeminiServer(refuses_overlapping_resume=True))
    client.moves("issue_handle")
    client.read()
    client.connect(sessionResumption={"handle": client.handles()[0]})
    client.assert_refused(1011, "Internal error")
    client.resume()
    assert client.server.ready


def client_step(client, rng):
    calls = [call for response in client.truth.responses[-4:] for call in response.calls]
    match rng.choice(["text", "text", "context", "realtime text", "audio", "activity", "results", "results", "read"]):
        case "text" | "context" as kind:
            client.type(f"u{client.tick}", complete=kind == "text")
        case "realtime text":
            client.send(realtimeInput={"text": f"u{client.tick}"})
        case "audio":
            client.audio(1)
        case "activity" if not client.server.setup.detects_voice:
            client.send(realtimeInput={rng.choice(["activityStart", "activityEnd"]): {}})
        case "results":
            scheduling = None if client.model == THINKING else rng.choice([None, "INTERRUPT", "SILENT"])
            for call in rng.sample(calls, rng.randint(0, len(calls))):
                client.answer(call, scheduling=scheduling, response={rng.choice(["output", "error"]): client.tick})
        case _:
            client.read()


def walk(seed, steps=120):
    rng = random.Random(seed)
    model = MODELS[seed % len(MODELS)]
    server = GeminiServer(**{name: rng.choice(values) for name, values in GeminiServer.VARIANTS.items()})
    behavior = None if model in (CASCADE, THINKING) else rng.choice(["BLOCKING", "NON_BLOCKING"])
    activity = rng.choice([{}, {}, MANUAL, {"activityHandling": "NO_INTERRUPTION"}])
    client = Client(model, behavior, server, realtimeInputConfig=activity, sessionResumption={})
    made = set()
    for _ in range(steps):
        if not server.open:
            client.resume() if client.handles() and rng.random() < 0.7 else client.connect()
        elif rng.random() < 0.01:
            server.advance(server.now + 31)
        elif rng.random() < 0.45:
            client_step(client, rng)
        else:
            names = [name for name in server.possible_moves() if not server.MOVES[name].fault or rng.random() < 0.2]
            for name in rng.choices(names, [server.MOVES[name].weight for name in names]):
                getattr(server, name)()
                made.add(name)
    client.settle()
    return client, made


def check_truth(client, moves):
    truth = client.truth
    order = {frame: index for index, frame in enumerate(client.frames)}
    bills = [bill for response in truth.responses for bill in response.bills]
    assert [bill.frame for bill in bills] == [frame for frame in client.frames if label(frame.payload) == "TC"]
    assert len({bill.input_tokens for bill in bills}) == len(bills)
    words = [frame for response in truth.responses for frame, _ in response.words]
    assert words == [frame for frame in client.frames if label(frame.payload) == "say"]
    ids = [call.id for response in truth.responses for call in response.calls]
    assert len(set(ids)) == len(ids)
    assert len(set(truth.items)) == len(truth.items)
    assert not set(truth.refused) & set(truth.items)
    for response in truth.responses:
        assert response.status != "open"
        assert len(set(response.answers)) == len(response.answers)
        assert set(response.answers) <= set(response.saw) <= set(truth.items)
        output = [frame for frame, _ in response.words] + [call.completed for call in response.calls]
        assert all(order[response.shown] <= order[frame] for frame in output)
        if response.status != "lost":
            assert bool(response.shown) == bool(response.ended)
            assert all(order[frame] <= order[response.ended] for frame in output)
        for bill in response.bills:
            assert order[response.ended] <= order[bill.frame]
            for item in response.answers:
                if (
                    item.kind == "speech"
                    and item.connection == response.connection
                    and "overtake_transcript" not in moves
                ):
                    frame, text = item.transcripts[-1]
                    assert (text, order[frame] < order[bill.frame]) == (item.text, True)


def check_against_sdk(payload):
    if activity := payload.get("voiceActivity"):
        # The SDK renames these before it validates.
        renamed = {"voiceActivityType": activity["type"], "audioOffset": activity["audioOffset"]}
        payload = payload | {"voiceActivity": renamed}
    text = json.dumps(payload).replace("candidatesToken", "responseToken")
    usage = types.LiveServerMessage.model_validate_json(text).usage_metadata
    if usage:
        assert sum(detail.token_count for detail in usage.prompt_tokens_details) == usage.prompt_token_count
        assert sum(detail.token_count for detail in usage.response_tokens_details) == usage.response_token_count


@pytest.mark.filterwarnings("error")  # the SDK only warns of an unknown enum value
def test_random_walks_settle_with_a_consistent_truth_and_valid_frames():
    made, triggers = set(), set()
    for seed in range(210):
        client, moves = walk(seed)
        check_truth(client, moves)
        made |= moves
        triggers.update(client.truth.triggers)
        for frame in client.frames:
            if isinstance(frame.payload, dict):
                check_against_sdk(frame.payload)
    assert made == set(GeminiServer.MOVES)
    assert triggers >= {"8760", "8760-accepted", "8763c #3", "E", "F5", "F6", "F7", "F10"}
    assert triggers >= {f"SIM-{number}" for number in ("1", "2a", "2b", 11, 13, 15, 17, 19, 33)}


def test_a_walk_is_deterministic():
    first, second = ([frame.payload for frame in walk(4)[0].frames] for _ in range(2))
    assert first == second
