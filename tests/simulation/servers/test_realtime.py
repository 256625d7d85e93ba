import base64
import json

import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from simulation.servers.realtime_client import KEY, VAD, Client, check_truth, error, every, message, one, types, walk

from turnlog.simulation.servers.realtime.self_hosted import SelfHostedServer
from turnlog.simulation.servers.realtime.vendors import AzureServer, OpenAIServer, VoiceLiveServer
from turnlog.simulation.servers.truth import Close

SERVERS = [OpenAIServer, AzureServer, VoiceLiveServer]


@pytest.fixture
def client():
    return Client(OpenAIServer())


def ga(**session):
    return {"type": "realtime", **session}


@pytest.mark.parametrize(
    ("query", "headers", "status", "code"),
    [
        ("model=m", {"authorization": "Bearer wrong-key"}, 3000, "invalid_api_key"),
        ("model=m", {"api-key": "key"}, 3000, "invalid_api_key"),
        ("model=no-such-model", KEY, 4004, "model_not_found"),
        ("", KEY, 4000, "invalid_model"),
        ("model=m", KEY | {"openai-beta": "realtime=v1"}, 4000, "beta_api_shape_disabled"),
    ],
)
def test_openai_upgrades_before_it_refuses(query, headers, status, code):
    server = OpenAIServer()
    assert server.accept(f"/v1/realtime?{query}", headers) is None
    refusal, close = (frame.payload for frame in server.outgoing)
    assert refusal["error"]["code"] == code
    assert close == Close(status, f"invalid_request_error.{code}")


@pytest.mark.parametrize(
    ("server", "query", "key", "status"),
    [
        (AzureServer, "model=m", "key", None),
        (AzureServer, "model=m", "wrong-key", 401),
        (AzureServer, "model=m&api-version=1", "key", 404),
        (AzureServer, "model=no-such-model", "key", 404),
        (VoiceLiveServer, "model=m&api-version=1", "key", None),
        (VoiceLiveServer, "model=m&api-version=1", "", 401),
        (VoiceLiveServer, "model=m", "key", 400),
    ],
)
def test_azure_refuses_the_upgrade_itself(server, query, key, status):
    assert server().accept(f"/realtime?{query}", {"api-key": key}) == status


@pytest.mark.parametrize(
    ("server", "model", "session", "code", "param"),
    [
        (OpenAIServer, "m", {}, "missing_required_parameter", "type"),
        (OpenAIServer, "m", ga(modalities=["text"]), "unknown_parameter", "modalities"),
        (OpenAIServer, "m", ga(output_modalities=["text", "audio"]), "invalid_value", "output_modalities"),
        (OpenAIServer, "m", ga(max_output_tokens=5000), "invalid_value", "max_output_tokens"),
        (OpenAIServer, "m", ga(model="other"), "invalid_value", "model"),
        (OpenAIServer, "m", ga(tools=[{"type": "function"}]), "missing_required_parameter", "tools[0].name"),
        (OpenAIServer, "gpt-realtime-1.5", ga(reasoning={"effort": "low"}), "invalid_value", "reasoning"),
        (AzureServer, "m", ga(audio={"output": {"voice": "eve"}}), "invalid_value", "audio.output.voice"),
        (
            AzureServer,
            "m",
            ga(audio={"input": {"format": {"type": "audio/pcm", "rate": 16000}}}),
            "invalid_value",
            "audio.input.format.rate",
        ),
        (VoiceLiveServer, "m", ga(), "unknown_parameter", "type"),
        (VoiceLiveServer, "m", {"voice": "alloy"}, "invalid_type", "voice"),
        (VoiceLiveServer, "m", {"parallel_tool_calls": True}, "invalid_value", "parallel_tool_calls"),
        (VoiceLiveServer, "gpt-4o", {"voice": {"type": "openai", "name": "ash"}}, "invalid_value", "voice.type"),
    ],
)
def test_a_bad_update_is_refused_whole(server, model, session, code, param):
    client = Client(server(), f"model={model}")
    before = client.server.session
    refusal = error(client.send("session.update", session=session))
    assert (refusal["code"], refusal["param"]) == (code, f"session.{param}")
    assert client.server.session == before
    assert len(client.truth.refusals) == 1


@pytest.mark.parametrize("frame", [{}, {"type": []}, {"type": "conversation.item.create", "item": {"content": 1}}])
def test_a_malformed_frame_gets_an_error(client, frame):
    client.server.receive(frame)
    assert types(client.read()) == ["error"]


def test_the_voice_is_fixed_once_the_model_has_spoken(client):
    assert types(client.send("session.update", session=ga(audio={"output": {"voice": "ash"}}))) == ["updated"]
    client.ask("begin", "say")
    refused = client.send("session.update", session=ga(audio={"output": {"voice": "sage"}}))
    assert error(refused)["code"] == "cannot_update_voice"


def test_a_spoken_turn_has_the_usual_order(client):
    assert "user_starts" not in client.server.possible_moves()
    assert " ".join(types(client.speak("user_stops", "begin", "say", "finish"))) == (
        "speech_started speech_stopped committed item.added item.done created output_item.added item.added "
        "content_part.added output_audio_transcript.delta output_audio.delta output_audio.done "
        "output_audio_transcript.done content_part.done item.done output_item.done done updated"
    )
    speech, response = client.server.conversation
    assert response.answers == [speech]
    late = client.settle()
    assert "".join(frame["delta"] for frame in every(late, ".delta")) == speech.text
    assert one(late, "completed")["transcript"] == speech.text
    assert "E" in client.truth.triggers


def test_voice_live_uses_the_beta_names():
    client = Client(VoiceLiveServer(), modalities=["text"])
    assert " ".join(types(client.text() + client.ask("begin", "say", "finish"))) == (
        "item.created created output_item.added item.created content_part.added text.delta text.done "
        "content_part.done output_item.done done"
    )


def test_voice_live_takes_a_setting_that_then_fails_every_response():
    client = Client(VoiceLiveServer(), "model=gpt-4o", reasoning_effort="low")
    assert one(client.ask("begin"), "response.done")["response"]["status"] == "failed"


def test_voice_live_times_the_words_of_an_azure_voice():
    voice = {"type": "azure-standard", "name": "en-US-Ava"}
    client = Client(VoiceLiveServer(), voice=voice, output_audio_timestamp_types=["word"])
    stamps = every(client.ask("begin", "say", "say"), "audio_timestamp.delta")
    assert [stamp["audio_offset_ms"] for stamp in stamps] == [0, 200]


@pytest.mark.parametrize(
    ("item", "code"),
    [
        (message("Hi", "assistant", "text"), "invalid_value"),
        (message("Hi") | {"id": "x" * 33}, "string_above_max_length"),
        (message("Hi") | {"id": "a:b"}, "invalid_value"),
        (message("Hi") | {"id": "taken"}, "item_create_duplicate_item_id"),
        (message("x" * 256_001), "string_above_max_length"),
        ({"type": "function_call_output", "call_id": "unknown", "output": ""}, "invalid_tool_call_id"),
    ],
)
def test_a_refused_item_never_joins(client, item, code):
    assert one(client.text(id="taken"), "item.added")["item"]["id"] == "taken"
    assert error(client.send("conversation.item.create", item=item))["code"] == code
    assert len(client.server.conversation) == len(client.truth.refused) == len(client.truth.refusals) == 1


def test_an_injected_refusal_hits_one_item_and_is_not_the_clients_fault(client):
    client.play("refuse_next_item")
    assert error(client.text("first"))["event_id"] == "mine"
    client.text("second")
    assert [item.text for item in client.truth.refused + client.truth.items] == ["first", "second"]
    assert not client.truth.refusals


def test_items_can_be_placed_and_deleted(client):
    client.text("a", id="a")
    client.text("c", id="c")
    client.send("conversation.item.create", item=message("b"), previous_item_id="a")
    client.send("conversation.item.create", item=message("0"), previous_item_id="root")
    client.send("conversation.item.delete", item_id="c")
    assert [item.text for item in client.server.conversation] == ["0", "a", "b"]


@pytest.mark.parametrize(("echoes", "expected"), [(True, {"ask": "1"}), (False, None)])
def test_metadata_comes_back_unless_a_gateway_drops_it(echoes, expected):
    frames = Client(OpenAIServer(echoes_metadata=echoes)).ask("begin", "say", "finish", metadata={"ask": "1"})
    assert [frame["response"]["metadata"] for frame in frames if "response" in frame] == [expected] * 2


@pytest.mark.parametrize(("names", "event_id"), [(True, "ask"), (False, None)])
def test_a_second_request_is_refused_and_the_client_knew(names, event_id):
    client = Client(OpenAIServer(refusal_names_request=names))
    client.ask()
    refusal = error(client.ask())
    assert (refusal["code"], refusal["event_id"]) == ("conversation_already_has_active_response", event_id)
    assert (client.truth.refusals[0].knowable, client.truth.refusals[0].warning) == (True, None)


def test_a_request_can_lose_to_voice_detection_and_hear_of_it_late(client):
    client.speak("user_stops", "delay_next_refusal")
    client.server.begin()
    client.write("response.create")
    assert types(client.settle())[-3:] == ["done", "updated", "error"]
    assert client.truth.refusals[0].warning is client.truth.responses[0].shown
    assert "SIM-24" in client.truth.triggers


def test_text_sent_as_a_response_falls_due_is_seen_but_not_answered(client):
    client.speak("user_stops")
    client.text()
    client.settle()
    client.ask("begin")
    speech, text = client.truth.items
    assert [(r.saw, r.answers) for r in client.truth.responses] == [
        ([speech, text], [speech]),
        ([speech, text], [text]),
    ]


def test_an_out_of_band_response_runs_beside_the_conversation(client):
    client.ask("begin")
    client.ask("begin", conversation="none")
    assert len(every(client.settle(), "item.added")) == 3  # two output items, of which one joins
    assert client.server.conversation == client.truth.responses[:1]


def test_a_cancel_by_id_spares_the_next_response(client):
    client.ask("begin", "say", "finish")
    client.ask("begin")
    first, second = client.truth.responses
    assert error(client.send("response.cancel", response_id=first.id))["code"] == "response_cancel_not_found"
    assert (first.status, second.status) == ("completed", "open")
    assert "SIM-10" in client.truth.triggers
    done = one(client.send("response.cancel", response_id=second.id), "response.done")
    assert done["response"]["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}


@pytest.mark.parametrize(("misses", "status"), [(True, "completed"), (False, "cancelled")])
def test_a_cancel_ahead_of_the_start_may_miss(misses, status):
    client = Client(OpenAIServer(early_cancel_misses=misses))
    client.ask()
    client.send("response.cancel")
    client.settle()
    assert client.truth.responses[0].status == status


def test_a_done_can_be_late_and_repeated_and_is_billed_once(client):
    client.ask("begin", "say", "delay_next_done")
    frames = client.speak("user_stops", "begin", "release_done", "repeat_done")
    first, second = client.truth.responses
    assert [frame["response"]["id"] for frame in frames if "response" in frame] == [second.id, first.id, first.id]
    assert (first.status, len(first.bills), client.truth.triggers.count("8801")) == ("cancelled", 1, 2)


def test_a_failed_response_has_no_error_frame_and_its_prompt_can_be_asked_again(client):
    client.text()
    frames = client.ask("begin", "fail")
    response = one(frames, "response.done")["response"]
    assert (response["status"], response["output"], response["usage"]["total_tokens"]) == ("failed", [], 0)
    assert not every(frames, "error")
    client.ask("begin")
    assert client.truth.responses[1].answers == client.truth.items


def test_g711_audio_can_be_truncated_only_within_its_length(client):
    client.send("session.update", session=ga(audio={"output": {"format": {"type": "audio/pcmu"}}}))
    delta = one(client.ask("begin", "say"), "output_audio.delta")
    assert len(base64.b64decode(delta["delta"])) == 200 * 8
    refusal = error(client.truncate(delta["item_id"], 201))
    assert (refusal["code"], refusal["event_id"]) == ("invalid_value", None)
    assert types(client.truncate(delta["item_id"], 200)) == ["item.truncated"]
    client.text(id="typed")
    assert error(client.truncate("typed", 0))["code"] == "unsupported_content_type"
    assert error(client.truncate("unknown", 0))["code"] == "item_truncate_invalid_item_id"


def test_a_commit_needs_100_ms_and_starts_nothing():
    client = Client(OpenAIServer(), vad=None)
    client.append(500)
    client.send("input_audio_buffer.clear")
    client.append(99)
    assert error(client.send("input_audio_buffer.commit"))["code"] == "input_audio_buffer_commit_empty"
    client.append(1)
    client.server.next_speech = "Good morning"
    client.send("input_audio_buffer.commit")
    assert one(client.settle(), "completed")["transcript"] == "Good morning"
    assert not client.truth.responses


def test_a_commit_that_voice_detection_beat_is_a_lost_race(client):
    client.speak("user_stops")
    client.send("input_audio_buffer.commit")
    assert client.truth.refusals[0].warning is client.truth.items[0].shown


def test_the_microphone_keeps_ten_seconds(client):
    for _ in range(12):
        client.append(1000)
    audio, *encoding = client.server.microphone()
    assert (len(audio), encoding) == (480_000, ["pcm16", 24000])
    assert client.server.microphone()[0] == b""


@pytest.mark.parametrize(
    ("vad", "answers_overlap", "statuses"),
    [
        ({}, False, ["cancelled", "completed"]),
        ({"create_response": False}, False, ["cancelled"]),
        ({"interrupt_response": False}, False, ["completed"]),
        ({"interrupt_response": False}, True, ["completed", "completed"]),
    ],
)
def test_speech_during_a_response(vad, answers_overlap, statuses):
    client = Client(OpenAIServer(answers_overlap=answers_overlap), vad=VAD | vad)
    client.ask("begin", "say")
    client.speak()
    client.settle()
    assert [response.status for response in client.truth.responses] == statuses


def test_after_a_stop_with_no_commit_only_the_later_id_joins(client):
    frames = client.speak("user_pauses") + client.settle()
    first, second = (frame["item_id"] for frame in every(frames, "speech_stopped"))
    assert first != second == one(frames, "committed")["item_id"]
    assert len(client.truth.items) == 1


def test_an_idle_timeout_gets_a_response_though_nobody_spoke():
    client = Client(OpenAIServer(), vad=VAD | {"idle_timeout_ms": 5000})
    client.append()
    assert types(client.play("idle_timeout"))[:2] == ["timeout_triggered", "committed"]
    assert one(client.settle(), "completed")["transcript"] == ""
    assert (client.truth.items, len(client.truth.responses)) == ([], 1)


def test_azure_without_a_transcriber_fails_each_transcript():
    client = Client(AzureServer(transcriber_deployed=False))
    assert one(client.speak("user_stops", "transcribe"), "failed")["error"]["code"] == "DeploymentNotFound"


@pytest.mark.parametrize(("end", "whole"), [("finish", True), ("cut_short", False)])
def test_arguments_done_fires_even_for_a_call_that_was_cut_off(client, end, whole):
    arguments = one(client.ask("begin", "start_call", end), "arguments.done")["arguments"]
    (call,) = client.truth.responses[0].calls
    assert (arguments == json.dumps(call.arguments), bool(call.completed), not call.voided) == (whole,) * 3


def test_calls_without_ids_can_be_assembled_by_index(client):
    deltas = every(client.ask("begin", "say", "call_without_ids"), "arguments.delta")
    assert not any({"call_id", "item_id"} <= delta.keys() for delta in deltas)
    for index, call in enumerate(client.truth.responses[0].calls, 1):
        assert json.loads("".join(d["delta"] for d in deltas if d["output_index"] == index)) == call.arguments
        assert call.completed


def test_ambiguous_calls_are_spelled_out_nowhere(client):
    frames = client.ask("begin", "call_ambiguously", "finish")
    assert not any({"call_id", "item_id", "output_index"} & frame.keys() for frame in every(frames, "arguments.delta"))
    assert "key" not in json.dumps(every(frames, ".done"))
    assert [call.completed for call in client.truth.responses[0].calls] == [None, None]


def test_broken_arguments_come_in_a_completed_item(client):
    item = one(client.ask("begin", "call_with_broken_arguments"), "output_item.done")["item"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(item["arguments"])
    assert (item["status"], client.truth.responses[0].calls[0].completed) == ("completed", None)


def test_a_sideband_has_no_greeting_or_audio_and_its_conversation_outlives_it():
    client = Client(OpenAIServer(), "call_id=rtc_1")
    assert types(client.handshake) == ["updated"]
    client.text(id="kept")
    frames = client.ask() + client.settle()
    assert not every(frames, "output_audio.delta")
    assert frames[-1]["type"] == "output_audio_buffer.stopped"
    client.connect("call_id=rtc_1")
    assert client.truth.conversations[1] == client.truth.conversations[0]
    assert error(client.text(id="kept"))["code"] == "item_create_duplicate_item_id"
    client.play("hang_up")
    assert client.server.accept("/realtime?call_id=rtc_1", KEY) == 404


def test_a_session_expires_when_it_said_and_the_next_starts_empty():
    client = Client(OpenAIServer(lifetime=60))
    client.text()
    client.ask("begin")
    client.server.advance(59)
    assert not client.read()
    client.server.advance(client.handshake[0]["session"]["expires_at"])
    expired, close = client.read()
    assert (expired["error"]["code"], close.code) == ("session_expired", 1001)
    assert client.truth.responses[0].status == "lost"
    client.connect()
    assert (client.server.conversation, client.handshake[0]["session"]["expires_at"]) == ([], 120)


def test_a_self_hosted_cascade_hides_a_pause_and_puts_items_off_until_its_reply_is_over():
    client = Client(SelfHostedServer())
    assert types(client.speak("user_pauses", "user_resumes", "user_pauses") + client.text()) == ["speech_started"]
    assert error(client.ask())["type"] == "conversation_already_has_active_response"
    assert types(client.play("user_stops"))[:3] == ["speech_stopped", "committed", "item.created"]
    assert types(client.settle())[-2:] == ["done", "item.created"]


@pytest.mark.parametrize(
    ("variant", "order"),
    [
        ("cancel_precedes_start", ["response.done", "input_audio_buffer.speech_started"]),
        ("audio_leads", ["response.output_audio.delta", "response.output_audio_transcript.delta"]),
        ("closes_in_reverse", ["response.content_part.done", "response.output_audio.done"]),
        ("limits_lead", ["rate_limits.updated", "response.done"]),
    ],
)
def test_a_variant_turns_the_recorded_order_round(variant, order):
    for on, wanted in [(True, order), (False, order[::-1])]:
        client = Client(OpenAIServer(**{variant: on}))
        frames = client.ask("begin", "say") + client.speak()
        assert [frame["type"] for frame in frames if frame["type"] in order] == wanted


def test_a_response_can_stream_on_after_the_speech_that_cancels_it():
    client = Client(OpenAIServer(slow_cancel=True))
    client.ask("begin")
    frames = client.speak("say", "finish")
    assert every(frames, "output_audio.delta") and one(frames, "response.done")["response"]["status"] == "cancelled"


@pytest.mark.parametrize("server", [OpenAIServer, AzureServer])
def test_frames_are_valid_for_the_vendors_types(server):
    events = TypeAdapter(RealtimeServerEvent)
    for seed in range(15):
        client, _ = walk(server, seed, skip=("call_without_ids", "call_ambiguously"))
        for frame in every(client.received, ""):
            assert events.validate_python(frame).type == frame["type"]


@pytest.mark.parametrize("server", SERVERS)
def test_random_walks_keep_the_truth_and_reach_every_move(server):
    reached = set()
    for seed in range(150):
        client, made = walk(server, seed)
        check_truth(client)
        reached |= made
    assert set(server.MOVES) - reached == (
        {"playback_ends", "play_on", "press_key", "participant_types"} if server is VoiceLiveServer else set()
    )
    assert walk(server, 149)[0].received == client.received
