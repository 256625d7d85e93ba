import base64
import itertools
import json
import random
import re

import pytest
from openai.types.live import ServerEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.live.line import REPORTED_ITEM_CAP
from turnlog.simulation.servers.live.server import LiveServer
from turnlog.simulation.servers.truth import Close, Item

PATH = "/v1/live/sessions"
AUTH = {"authorization": "Bearer key"}
TOOL = {"type": "function", "name": "look_up", "parameters": {"type": "object"}}
CLIENT = {"model": "gpt-live-1"}
EPOCH = 1_800_000_000.0


def with_backend(**settings):
    return {**CLIENT, "delegation": {"type": "responses", "responses": {"model": "gpt-6-sol", **settings}}}


RESPONSES = with_backend(tools=[TOOL])


def message(text, role="user", part="input_text"):
    return {"role": role, "content": [{"type": part, "text": text}]}


class Client:
    def __init__(self, settings=RESPONSES, **options):
        self.server = LiveServer(**options)
        self.truth = self.server.truth
        self.server.advance(EPOCH)
        self.ticks = itertools.count(1)
        if settings is not None:
            self.started = self.connect(settings)

    def connect(self, settings, path=PATH):
        assert self.server.accept(path, AUTH) is None
        self.send("session.start", session=settings)
        return self.read()[0]

    def send(self, kind, **fields):
        self.server.sent_tick = next(self.ticks)
        self.server.receive({"type": kind, **fields})

    def read(self):
        frames = list(self.server.outgoing)
        self.server.outgoing.clear()
        for frame in frames:
            frame.read_tick = next(self.ticks)
        return [frame.payload for frame in frames]

    def read_only(self, kind):
        return [event for event in self.read() if isinstance(event, dict) and event["type"] == kind]

    def errors(self):
        return [event["error"]["code"] for event in self.read_only("error")]

    def audio(self, ms=100):
        self.send("session.input_audio.append", audio=sound.hum_base64(ms, "pcm16", 24000))

    def wait(self, seconds):
        self.server.advance(self.server.now + seconds)

    def stream(self, seconds):
        for _ in range(seconds):
            self.audio(1000)
            self.wait(1)

    def ask(self, text, **fields):
        self.send("response.item.create", item={"type": "message", **message(text)})
        self.send("response.create", **fields)

    def answer(self, call_id):
        self.send("response.item.create", item={"type": "function_call_output", "call_id": call_id, "output": "42"})

    def append(self, kind, content="note", delegation_id=None, **fields):
        self.send(f"session.{kind}.append", content=content, delegation_id=delegation_id, **fields)

    def moves(self, names):
        for name in names.split():
            assert name in self.server.possible_moves()
            getattr(self.server, name)()

    def settle(self):
        assert any(not self.server.proceed() for _ in range(1000))

    @property
    def calls(self):
        return [call for response in self.truth.responses for call in response.calls]


def asking(**options):
    """A session whose backend has begun on a typed question."""
    client = Client(**options)
    client.audio()
    client.ask("question", event_id="ask")
    client.moves("backend_begin")
    return client


def texts(items):
    return [item.text for item in items]


# Connecting


@pytest.mark.parametrize(
    ("azure", "headers", "status"),
    [
        (False, {}, 401),
        (False, {"authorization": "Bearer wrong-key"}, 401),
        (False, {"api-key": "key"}, 401),
        (True, {"api-key": "key"}, None),
        (True, AUTH, None),
    ],
)
def test_upgrade_checks_the_key(azure, headers, status):
    assert LiveServer(azure=azure).accept(PATH, headers) == status


@pytest.mark.parametrize(
    ("change", "code", "param"),
    [
        ({"voice": "marin"}, "unknown_parameter", "voice"),
        ({"audio": {"output": {"speed": 1}}}, "unknown_parameter", "audio.output.speed"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 8000}}}, "invalid_value", "audio.format.rate"),
        ({"model": "no-such-model"}, "model_not_found", "model"),
        ({"instructions": "x" * (4 * 16_384 + 1)}, "invalid_value", "instructions"),
        ({"input": [message("x")] * 129}, "invalid_value", "input"),
        ({"input": [message("é" * 2 * 4_089)] * 2}, "invalid_value", "input"),
        ({"input": [message("x", "assistant")]}, "invalid_value", "input[0]"),
        ({"input": [{"role": "user", "content": []}]}, "invalid_value", "input[0].content"),
        ({"delegation": {"type": "responses"}}, "missing_required_parameter", "delegation.responses.model"),
        (with_backend(max_output_tokens=15), "invalid_value", "delegation.responses.max_output_tokens"),
    ],
)
def test_bad_start_gets_an_error_and_then_a_drop(change, code, param):
    client = Client({**CLIENT, **change})
    assert (client.started["error"]["code"], client.started["error"]["param"]) == (code, f"session.{param}")
    assert client.server.open and not client.server.ready and len(client.truth.refusals) == 1
    client.wait(2)
    assert client.read() == [Close(1008)]


def test_seed_at_the_limit_joins_and_prompts_nothing():
    client = Client(
        {**CLIENT, "input": [message("x" * 4 * 4_088), message("y" * 4 * 4_088, "assistant", "output_text")]}
    )
    client.audio()
    assert client.started["session"]["expires_at"] == EPOCH + 7200
    assert [item.kind for item in client.truth.items] == ["text", "assistant"]
    assert not client.server.proceed()


@pytest.mark.parametrize(
    ("kind", "fields", "code"),
    [
        ("session.start", {"session": CLIENT}, "invalid_value"),
        ("response.cancel", {}, "invalid_value"),
        ("response.create", {"response": {}}, "unknown_parameter"),
        ("session.input_audio.append", {"audio": "-_-_"}, "invalid_value"),
        ("session.thinking.append", {"content": "x"}, "missing_required_parameter"),
        ("session.thinking.append", {"content": "x", "delegation_id": "item_1"}, "invalid_value"),
        ("session.commentary.append", {"content": "é" * 1001, "delegation_id": None}, "invalid_value"),
        ("session.update", {"session": {"instructions": "x"}}, "immutable_field_update"),
        ("session.update", {"session": {"delegation": {"type": "client"}}}, "immutable_field_update"),
        ("session.update", {"session": {"delegation": with_backend(tools=[{}])["delegation"]}}, "invalid_value"),
    ],
)
def test_bad_command_is_refused_and_the_session_goes_on(kind, fields, code):
    client = Client()
    client.send(kind, event_id="e1", **fields)
    [event] = client.read()
    assert (event["error"]["code"], event["error"]["client_event_id"]) == (code, "e1")
    assert client.server.ready and len(client.truth.refusals) == 1 and not client.truth.items


@pytest.mark.parametrize("azure", [False, True])
def test_azure_echoes_no_ids_on_delegations_and_errors(azure):
    client = asking(azure=azure)
    client.send("nonsense", event_id="e1")
    delegation, *_, error = client.read()
    assert delegation.get("client_event_id") == (None if azure else "ask")
    assert error["error"].get("client_event_id") == (None if azure else "e1")


def test_update_merges_fields_and_replaces_tools():
    client = Client()
    change = {"type": "responses", "responses": {"tools": [{**TOOL, "name": "other"}]}}
    client.send("session.update", session={"delegation": change})
    assert client.read()[0]["session"]["delegation"]["responses"]["model"] == "gpt-6-sol"
    assert list(client.server.tools) == ["other"]
    assert client.started["session"]["delegation"]["responses"]["tools"] == [TOOL]


def test_unusable_backend_is_reported_after_the_start_and_fails_its_work():
    client = Client(with_backend(model="no-such-model"))
    assert client.started["type"] == "session.started" and len(client.truth.refusals) == 1
    client.ask("question")
    client.settle()
    assert [event["type"] for event in client.read()] == ["session.delegation.created", "error"]
    assert client.truth.responses[0].status == "failed"


# The timeline


def test_without_input_audio_the_backend_runs_and_the_voice_waits():
    client = Client()
    client.append("thinking", event_id="e1")
    client.ask("question")
    client.settle()
    client.wait(5)
    assert [response.status for response in client.truth.responses] == ["completed"]
    assert not any(event["type"].startswith(("session.output", "session.thinking")) for event in client.read())
    client.stream(1)
    [ack] = client.read_only("session.thinking.appended")
    assert (ack["start_ms"], ack["end_ms"], ack["client_event_id"]) == (600, 800, "e1")
    assert "begin" in client.server.possible_moves()
    client.wait(1.1)
    assert "begin" not in client.server.possible_moves() and not client.server.proceed()


def test_output_is_continuous_and_keeps_to_real_time():
    client = Client()
    client.stream(1)
    client.moves("speak_unprompted finish")
    client.stream(1)
    frames = [base64.b64decode(event["delta"]) for event in client.read_only("session.output_audio.delta")]
    assert {len(frame) for frame in frames} == {4800}
    assert [sound.is_loud(frame, "pcm16") for frame in frames] == [False] * 4 + [True] * 2 + [False] * 8
    assert any(frames[0]) and not any(frames[1])


def test_idle_frames_can_be_turned_off():
    client = Client(idle_frames=False)
    client.stream(3)
    assert client.read() == []


def test_backlog_trips_the_rate_limit_and_real_time_does_not():
    client = Client()
    client.audio(5000)
    client.audio(100)
    assert client.errors() == ["input_audio_rate_limit_exceeded"]
    client.wait(1)
    client.stream(12)
    assert client.errors() == []
    assert client.server.microphone() == (sound.hum(1000, "pcm16", 24000) * 10, "pcm16", 24000)


def test_muted_audio_runs_the_clock_but_is_not_heard():
    client = Client()
    client.send("session.input_audio.mute")
    client.audio()
    assert client.read()[0]["type"] == "session.input_audio.muted"
    assert "speak_unprompted" in client.server.possible_moves()
    assert "user_starts" not in client.server.possible_moves()


def test_seconds_are_cumulative_and_closing_fails_pending_appends():
    client = Client(idle_frames=False)
    client.stream(18)
    client.append("thinking", event_id="late")
    client.send("session.close")
    update, error, closed, close = client.read()
    assert (update["usage"], closed["usage"]) == ({"seconds": 15.0}, {"seconds": 18.0})
    assert [seconds for _, seconds in client.truth.seconds] == [15.0, 3.0]
    assert (error["error"]["client_event_id"], closed["reason"], close) == ("late", "close_requested", Close(1000))


@pytest.mark.parametrize(("finishes", "status"), [(False, "lost"), (True, "completed")])
def test_running_response_may_finish_on_close(finishes, status):
    client = asking(finishes_on_close=finishes)
    client.send("session.close")
    assert client.truth.responses[0].status == status and "SIM-1" not in client.truth.triggers


def test_session_expires():
    client = asking(lifetime=10)
    client.wait(60)
    assert client.read_only("session.closed")[0]["reason"] == "expired"
    assert client.truth.responses[0].status == "lost" and client.truth.triggers == ["SIM-1"]


# The voice


def test_last_fragment_comes_after_the_reply_began():
    client = Client(idle_frames=False)
    client.stream(1)
    client.server.user_starts("one two three")
    client.moves("user_stops begin say transcribe")
    fragments = [(event["delta"], event["start_ms"]) for event in client.read() if "start_ms" in event]
    [turn], [speech] = client.truth.items, client.truth.responses
    assert fragments == [("one", 1000), (" two", 1200), (speech.words[0][1], 1600), (" three", 1400)]
    assert [text for _, text in turn.transcripts] == ["one", "one two", "one two three"]
    assert speech.answers == [turn] and "E" in client.truth.triggers


@pytest.mark.parametrize(("moves", "status"), [("give_way", "cancelled"), ("say finish", "completed")])
def test_model_may_stop_or_go_on_when_the_caller_cuts_in(moves, status):
    client = Client()
    client.audio()
    client.moves(f"speak_unprompted user_starts {moves} user_stops")
    speech, turn = client.server.conversation
    assert (speech.status, speech.ended) == (status, None) and turn not in speech.saw
    assert "SIM-11" in client.truth.triggers


def test_speech_runs_on_across_a_tool_round_and_takes_the_result_up():
    client = asking()
    client.moves("begin say call backend_finish")
    client.answer(client.calls[0].id)
    client.send("response.create")
    client.moves("backend_begin backend_finish talk_on")
    first, speech, second = client.truth.responses
    result = client.truth.items[-1]
    assert not speech.final and not speech.answers and result not in speech.saw
    client.moves("say finish")
    assert speech.final and texts(speech.answers) == ["question", "42"] and result in speech.saw
    assert not (first.final or second.final or first.words or second.words or client.server.proceed())
    assert len(client.read_only("session.delegation.created")) == 1 and "SIM-18" in client.truth.triggers


def test_an_unanswered_transcript_may_come_again_after_a_stall():
    client = Client(idle_frames=False)
    client.audio()
    client.server.user_starts("one two")
    client.moves("transcribe user_stops")
    assert "repeat_transcript" not in client.server.possible_moves()
    client.stream(11)
    client.moves("repeat_transcript")
    assert [event["delta"] for event in client.read_only("session.input_transcript.delta")] == ["one", " two"] * 2
    assert [text for turn in client.truth.items for _, text in turn.transcripts] == ["one", "one two"]


def test_an_answer_begins_a_sentence_of_its_own():
    client = asking(sentences=True)
    client.moves("begin say say backend_finish talk_on say finish")
    said = "".join(text for _, text in client.truth.responses[-1].words)
    assert re.sub(r"w\d+x", "w", said) == "So w w w. So w."


def test_a_full_server_refuses_one_start():
    client = Client()
    client.moves("shed_load")
    assert client.read() == [Close(1013, "try again later")]
    assert client.connect(RESPONSES)["error"]["code"] == "server_overloaded"
    assert client.connect(RESPONSES)["type"] == "session.started"


def test_result_may_go_unspoken():
    client = asking()
    client.moves("backend_finish stay_silent")
    silence = client.truth.responses[-1]
    assert silence.final and texts(silence.answers) == ["question"] and not silence.words and not silence.shown
    assert not client.server.proceed()


def test_client_delegation_is_answered_by_commentary():
    client = Client(CLIENT)
    client.audio()
    client.moves("user_starts user_stops delegate begin say finish")
    delegation = client.read_only("session.delegation.created")[0]["delegation"]
    assert delegation["target"] == "client" and "response_id" not in delegation
    client.append("thinking", delegation_id=delegation["id"])
    client.settle()
    work, filler = client.truth.responses
    assert (work.id, work.status, filler.final) == (delegation["id"], "open", False)
    client.append("commentary", delegation_id=delegation["id"])
    client.settle()
    assert work.status == "completed"
    assert [item.kind for item in client.truth.responses[2].saw] == ["speech", "context", "context"]
    assert client.truth.responses[2].answers == client.truth.items[:1]
    client.ask("question")
    assert client.errors() == ["invalid_value"] * 2 and texts(client.truth.refused) == ["question"]


@pytest.mark.parametrize(("settings", "replies"), [(CLIENT, 1), (RESPONSES, 0)])
def test_instruction_prompts_speech_only_under_client_delegation(settings, replies):
    client = Client(settings)
    client.audio()
    client.append("instructions")
    client.settle()
    assert len(client.truth.responses) == replies


# The backend


def test_generic_driver_completes_a_tool_round():
    client = Client()
    server = client.server
    client.audio()
    client.ask("question")
    for wants_tool in (True, False, False):
        while not server.generating:
            assert server.proceed()
        if wants_tool:
            server.call([("look_up", {"city": "Oslo"})])
        if "say" in server.possible_moves():
            server.say("It is 42.")
        server.finish()
        if wants_tool:
            client.answer(client.calls[0].id)
            client.send("response.create")
    assert json.loads(client.calls[0].completed.payload["event"]["item"]["arguments"]) == {"city": "Oslo"}
    assert [[text for _, text in response.words] for response in client.truth.responses] == [[], [], ["It is 42."]]
    assert not client.truth.refusals and not server.proceed()


def test_barrier_spans_responses_and_nothing_continues_by_itself():
    client = asking()
    client.moves("call backend_finish call_in_further_response backend_finish")
    a, b = client.calls
    client.answer(b.id)
    client.send("response.create")
    assert client.errors() == ["function_call_outputs_required"]
    assert client.truth.refusals[0].warning is a.completed
    client.answer(a.id)
    assert not client.server.proceed()
    client.send("response.create")
    client.settle()
    assert len(client.truth.responses[-1].answers) == 3 and {"F13", "SIM-6"} <= set(client.truth.triggers)


def test_early_continuation_waits_for_later_calls_and_must_not_be_repeated():
    client = asking()
    client.moves("call")
    client.answer(client.calls[0].id)
    client.send("response.create")
    client.moves("call backend_finish")
    assert not client.server.proceed()
    client.answer(client.calls[1].id)
    client.send("response.create")
    assert client.errors() == ["response_already_requested"]
    client.moves("backend_begin")
    assert texts(client.server.generating.answers) == ["question", "42", "42"]


def test_open_call_blocks_a_spoken_question():
    client = asking()
    client.moves("call backend_finish user_starts user_stops delegate")
    client.settle()
    assert len(client.truth.responses) == 1
    client.answer(client.calls[0].id)
    client.send("response.create")
    client.settle()
    assert [item.kind for item in client.truth.responses[-1].answers] == ["text", "tool_result", "speech"]


def test_several_texts_share_one_reply_and_the_voice_sees_no_image():
    client = asking()
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    client.send("response.item.create", item={"role": "user", "content": [image]})
    client.ask("another")
    client.settle()
    _, second, speech = client.truth.responses
    assert texts(second.saw) == ["question", "AAAA", "another"]
    assert texts(speech.saw) == texts(speech.answers) == ["question", "another"]
    assert "SIM-7" in client.truth.triggers


@pytest.mark.parametrize(
    "failure", ["backend_fail", "backend_fail_after_error", "backend_stop_short", "backend_fail_without_terminal"]
)
def test_failure_voids_calls(failure):
    client = asking()
    client.moves(f"call start_call {failure}")
    [response], (whole, half) = client.truth.responses, client.calls
    assert response.final and whole.voided is response.ended and half.completed is None
    client.answer(whole.id)
    assert texts(client.truth.refused) == ["42"] and client.truth.refusals[0].warning is whole.voided
    assert not client.server.proceed() and "SIM-9" in client.truth.triggers
    client.ask("another")
    client.settle()
    assert texts(client.truth.responses[-1].answers) == ["another"]


def test_broken_call_must_not_run_but_needs_an_output():
    client = asking()
    client.moves("call_with_broken_arguments")
    with pytest.raises(json.JSONDecodeError):
        json.loads(client.read()[-1]["event"]["item"]["arguments"])
    client.send("response.create")
    assert client.calls[0].completed is None and client.errors() == ["function_call_outputs_required"]


@pytest.mark.parametrize(("tolerates", "errors"), [(False, ["invalid_value"]), (True, [])])
def test_repeated_output(tolerates, errors):
    client = asking(tolerates_repeated_output=tolerates)
    client.moves("call")
    client.answer(client.calls[0].id)
    client.answer(client.calls[0].id)
    assert client.errors() == errors


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"item_cap": (1, 1000)}, True),
        ({"item_cap": (9, 100)}, True),
        ({"item_cap": (1, 1000), "cap_frees_consumed": True}, False),
        ({"item_cap": REPORTED_ITEM_CAP}, False),
    ],
)
def test_output_over_the_cap_leaves_its_call_open(options, refused):
    client = asking(**options)
    client.moves("call backend_finish")
    client.answer(client.calls[0].id)
    client.send("response.create")
    assert client.errors() == (["response_input_buffer_full", "function_call_outputs_required"] if refused else [])


def test_text_sent_after_an_unasked_delegation_was_read_is_noted():
    client = Client()
    client.audio()
    client.moves("user_starts user_stops delegate")
    client.read()
    client.ask("question")
    assert client.truth.triggers == ["SIM-2b", "8763c #3", "SIM-2a"]


# Fork and sideband


def test_fork_keeps_the_history_but_not_the_format_or_the_cut_off_reply():
    client = asking(settings={**RESPONSES, "store": True, "audio": {"format": {"type": "audio/pcmu", "rate": 8000}}})
    client.server.disconnect()
    path = f"{PATH}/{client.started['session']['id']}/fork"
    assert client.connect(CLIENT, path)["error"]["code"] == "immutable_field_update"
    fork = client.connect({}, path)["session"]
    assert fork["id"] != client.started["session"]["id"] and fork["audio"]["format"]["rate"] == 24000
    assert client.server.conversation == client.truth.items and list(client.server.tools) == ["look_up"]
    assert not client.server.proceed()


@pytest.mark.parametrize(("store", "options"), [(False, {}), (True, {"forks_after_drop": False})])
def test_fork_needs_a_stored_recording(store, options):
    client = Client({**CLIENT, "store": store}, **options)
    client.server.disconnect()
    assert client.server.accept(f"{PATH}/{client.started['session']['id']}/fork", AUTH) == 404


def attached(**options):
    client = Client(None, **options)
    client.path = f"{PATH}/{client.server.place_call(RESPONSES)}/attach"
    assert client.server.accept(client.path, AUTH) is None
    return client


def test_attach_replays_recent_events_and_keeps_open_calls():
    client = attached(idle_frames=False)
    assert client.read()[0]["type"] == "session.started"
    client.wait(6)
    client.ask("question")
    client.moves("backend_begin")
    seen = client.read()
    client.moves("call")
    client.server.disconnect()
    assert client.server.accept(client.path, AUTH) is None
    assert client.read()[: len(seen)] == seen and client.calls[0].completed.read
    client.answer(client.calls[0].id)
    client.send("response.create")
    client.settle()
    assert texts(client.truth.responses[-1].answers) == ["question", "42"]
    client.moves("hang_up")
    assert client.server.accept(client.path, AUTH) == 404


def test_sideband_mirrors_audio_and_takes_none():
    client = attached()
    client.read()
    client.wait(0.7)
    mirrored, output = client.read()
    assert mirrored["type"] == "session.input_audio.append" and (output["start_ms"], output["end_ms"]) == (600, 700)
    client.audio()
    assert client.errors() == ["invalid_value"]


def test_seconds_in_a_frame_that_a_sideband_missed_come_with_the_next():
    client = attached(idle_frames=False)
    client.wait(15)
    client.server.disconnect()
    client.wait(10)
    client.server.accept(client.path, AUTH)
    client.moves("hang_up")
    client.read()
    assert sum(seconds for frame, seconds in client.truth.seconds if frame.read) == 25


# Random walks


def walk(seed):
    """Mix moves with a careless client, heal, and return the client with all that it read."""
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in LiveServer.VARIANTS.items() if name != "item_cap"}
    settings = CLIENT if seed % 5 == 0 else RESPONSES
    sideband = seed % 5 == 1
    client = attached(**options) if sideband else Client(settings, **options)
    server, events, made = client.server, [], set()
    actions = [
        client.audio,
        client.audio,
        lambda: client.wait(rng.choice([0.1, 0.5, 1.5])),
        lambda: client.ask(f"t{next(client.ticks)}"),
        lambda: client.append(rng.choice(["thinking", "commentary", "instructions"])),
        lambda: [client.answer(call.id) for call in client.calls[-3:]],
        lambda: client.send("response.create"),
    ]
    for _ in range(80):
        if rng.random() < 0.5:
            rng.choice(actions)()
        else:
            names = server.possible_moves()
            [name] = rng.choices(names, [server.MOVES[name].weight for name in names])
            getattr(server, name)()
            made.add(name)
        events += client.read()
        if not server.open and sideband:
            assert server.accept(f"{PATH}/{server.place_call(RESPONSES)}/attach", AUTH) is None
        while not server.ready:
            events.append(client.connect(settings))
    client.audio()
    for _ in range(2):  # the first round may complete a call that was half streamed
        client.settle()
        for call in client.calls:
            client.answer(call.id)
        client.send("response.create")
    client.settle()
    return client, [event for event in events + client.read() if isinstance(event, dict)], made


@pytest.mark.parametrize("seed", range(60))
def test_walk_keeps_the_truth_consistent(seed):
    client, events, _ = walk(seed)
    truth = client.truth
    entries = [entry for conversation in truth.conversations for entry in conversation]
    assert [entry for entry in entries if isinstance(entry, Item)] == truth.items
    assert {entry for entry in entries if not isinstance(entry, Item)} == set(truth.responses)
    assert not set(truth.refused) & set(truth.items)
    for response in truth.responses:
        assert response.status != "open"
        assert set(response.answers) <= set(response.saw) <= set(truth.conversations[response.connection])
        if response.id:
            assert response.shown and not response.words
            assert response.final == (response.status in ("failed", "incomplete"))
            assert (response.ended is None) == (response.status == "lost")
    spoken = [event["delta"] for event in events if event["type"] == "session.output_transcript.delta"]
    assert spoken == [text for response in truth.responses for _, text in response.words]
    nested = [event["event"] for event in events if event["type"] == "response.event"]
    billed = [usage for event in nested if (usage := event.get("response", {}).get("usage"))]
    bills = [bill for response in truth.responses for bill in response.bills]
    assert [usage["total_tokens"] for usage in billed] == [bill.input_tokens + bill.output_tokens for bill in bills]
    answered = [item for response in truth.responses if response.final for item in response.answers]
    assert len(answered) == len(set(answered))
    if client.server.tools:
        assert {item for item in truth.items if item.kind in ("text", "speech")} & set(
            client.server.conversation
        ) <= set(answered)


def test_walks_repeat_exactly():
    assert walk(3)[1] == walk(3)[1]


def test_walks_make_every_move_and_send_what_the_sdk_types_describe():
    outer, inner = TypeAdapter(ServerEvent), TypeAdapter(ResponseStreamEvent)
    made = set()
    for seed in range(150):
        _, events, moves = walk(seed)
        made |= moves
        for event in events:
            if event["type"] == "error" and event["error"]["code"] is None:  # the SDK wrongly demands a code
                event = {**event, "error": {**event["error"], "code": ""}}
            outer.validate_python(event)
            if event["type"] == "response.event":
                inner.validate_python(event["event"])
    assert made == set(LiveServer.MOVES) - {"repeat_transcript"}  # no walk stalls for so long
