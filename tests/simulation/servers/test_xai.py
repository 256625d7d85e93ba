import pytest
from simulation.servers.realtime_client import KEY, VAD, Client, check_truth, error, every, one, types, walk

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.realtime.xai import XaiServer


@pytest.fixture
def client():
    return Client(XaiServer())


@pytest.fixture
def pushed():
    """A push-to-talk client that has just committed speech."""
    client = Client(XaiServer(), vad=None)
    client.append()
    client.send("input_audio_buffer.commit")
    return client


def test_the_handshake_echoes_loosely(client):
    assert types(client.handshake) == ["created", "created", "ping", "updated"]
    assert client.handshake[-1]["session"]["tools"][0]["function"]["name"] == "look_up"
    assert error(client.send("session.update", session={"turn_detection": {"type": "semantic_vad"}}))
    assert XaiServer().accept("/v1/realtime", {"authorization": "Bearer wrong-key"}) == 400
    assert XaiServer().accept("/v1/realtime", KEY) is None


def test_a_tool_round_has_xais_shapes(client):
    frames = client.ask("begin", "say", "call", "finish")
    assert " ".join(types(frames)) == (
        "created output_item.added item.added content_part.added output_audio.delta output_audio_transcript.delta "
        "output_audio_transcript.done content_part.done output_audio.done output_item.done output_item.added "
        "item.added function_call_arguments.delta function_call_arguments.delta function_call_arguments.done "
        "output_item.done done"
    )
    assert {frame["output_index"] for frame in frames if "output_index" in frame} == {0}
    assert (frames[-1]["response"]["usage"], frames[-1]["response"]["status_details"]) == ({}, "unimplemented")
    assert len(client.truth.responses[0].calls[0].id) > 32


def test_billed_seconds_are_a_running_total(client):
    totals = []
    for _ in range(2):
        client.append(2000, sound.silence)
        totals.append(client.ask("begin", "say", "finish")[-1]["usage"]["billable_audio_seconds"])
    client.play("repeat_done")
    assert (totals, [seconds for _, seconds in client.truth.seconds]) == ([3, 5], [3, 2])


def test_speech_joins_at_its_start_and_is_transcribed_in_snapshots(client):
    client.append()
    client.server.user_starts("Good morning")
    assert types(client.read()) == ["speech_started", "item.added"]
    frames = client.play("transcribe", "transcribe")
    assert "transcribe" not in client.server.possible_moves()
    frames += client.play("user_stops", "transcribe", "repeat_stale_transcript")
    assert [(frame["transcript"], frame["status"]) for frame in every(frames, "completed")] == [
        ("Good", "in_progress"),
        ("Good morning", "in_progress"),
        ("Good morning", "completed"),
        ("Good", "in_progress"),
    ]
    assert client.truth.items[0].transcripts[-1][1] == "Good morning"


def test_create_response_false_and_client_commits_are_ignored():
    client = Client(XaiServer(), vad=VAD | {"create_response": False})
    client.speak()
    assert client.send("input_audio_buffer.commit") == []
    assert "metadata" not in one(client.settle(), "response.created")["response"]


def test_a_response_can_begin_before_the_stop(client):
    assert types(client.speak("begin_early", "user_stops"))[2:] == ["created", "speech_stopped", "committed"]
    client.settle()
    assert [response.answers for response in client.truth.responses] == [client.truth.items]


def test_resumed_speech_keeps_its_id_and_the_early_response_never_ends(client):
    frames = client.speak("begin_early", "user_resumes") + client.settle()
    assert len({frame["item_id"] for frame in every(frames, "speech_started")}) == 1
    abandoned, answer = client.truth.responses
    assert one(frames, "response.done")["response_id"] == answer.id
    assert (abandoned.status, abandoned.bills, answer.answers) == ("cancelled", [], client.truth.items)


def test_a_barge_in_completes_the_reply_with_no_output_and_unlinks_it(client):
    client.text(id="typed")
    client.ask("begin", "say")
    done, _, added = client.speak()
    assert (done["response"]["status"], done["response"]["output"]) == ("completed", [])
    assert added["previous_item_id"] == "typed"
    assert client.truth.responses[0].status == "cancelled"


def test_a_request_replaces_the_servers_own_response_but_not_the_clients(client):
    client.speak("user_stops", "begin")
    assert one(client.ask("begin"), "response.done")["response"]["status"] == "cancelled"
    assert client.truth.responses[1].answers == client.truth.items
    refusal = error(client.ask())
    assert "already has an active response" in refusal["message"]
    assert refusal["code"] != "conversation_already_has_active_response"
    assert refusal["event_id"] != "ask"


@pytest.mark.parametrize("transcribes", [True, False])
def test_a_clear_mid_speech_leaves_the_item(transcribes):
    client = Client(XaiServer(transcribes_cleared=transcribes))
    client.speak()
    client.send("input_audio_buffer.clear")
    client.settle()
    (speech,) = client.server.conversation
    assert bool(speech.transcripts) == ("SIM-37" in client.truth.triggers) == transcribes


@pytest.mark.parametrize(("by_id", "status"), [(True, "open"), (False, "cancelled")])
def test_a_cancel_may_ignore_its_id(by_id, status):
    client = Client(XaiServer(cancels_by_id=by_id))
    client.ask("begin", "say", "finish")
    client.ask("begin")
    client.send("response.cancel", response_id=client.truth.responses[0].id)
    assert client.truth.responses[1].status == status


def test_a_truncate_has_to_wait_for_the_end(client):
    item_id = one(client.ask("begin", "say"), "audio.delta")["item_id"]
    assert types(client.truncate(item_id, 100)) == ["error"]
    client.play("finish")
    assert types(client.truncate(item_id, 100)) == ["item.truncated"]


def test_committed_speech_is_answered_unasked_and_silence_is_not(pushed):
    pushed.settle()
    assert [response.answers for response in pushed.truth.responses] == [pushed.truth.items]
    pushed.append(audio=sound.silence)
    assert pushed.send("input_audio_buffer.commit") + pushed.settle() == []


def test_a_request_along_with_the_commit_is_answered_without_the_speech(pushed):
    frames = types(pushed.ask())
    assert frames.index("created") < frames.index("item.added")
    pushed.settle()
    assert [response.saw for response in pushed.truth.responses] == [[], pushed.truth.items]


def test_a_request_alone_commits_the_speech_and_answers_it():
    client = Client(XaiServer(), vad=None)
    client.append()
    assert one(client.ask("begin", metadata={"ask": "1"}), "response.created")["response"]["metadata"] == {"ask": "1"}
    assert [item.kind for item in client.truth.responses[0].answers] == ["speech"]


@pytest.mark.parametrize("renew", [Client.text, Client.append, lambda client: client.send("input_audio_buffer.clear")])
def test_a_request_with_nothing_new_is_dropped_in_silence(pushed, renew):
    pushed.settle()
    assert pushed.ask() + pushed.settle() == []
    assert "SIM-30" in pushed.truth.triggers
    renew(pushed)
    pushed.ask("begin")
    assert (len(pushed.truth.responses), len(pushed.truth.refusals)) == (2, 1)


def test_a_clear_just_after_the_commit_cancels_its_reply(pushed):
    pushed.send("input_audio_buffer.clear")
    pushed.settle()
    assert (len(pushed.truth.items), pushed.truth.responses) == (1, [])


def test_speech_during_a_reply_kills_it_with_no_done(pushed):
    pushed.play("begin", "say")
    pushed.append(audio=sound.silence)
    assert pushed.server.generating
    assert not every(pushed.append() + pushed.settle(), "response.done")
    assert pushed.truth.refusals[0].warning is pushed.truth.responses[0].shown


@pytest.mark.parametrize(("enabled", "away", "restored"), [(True, 0, True), (False, 0, False), (True, 1800, False)])
def test_resumption_brings_back_only_the_models_words_under_new_ids(enabled, away, restored):
    client = Client(XaiServer(), resumption={"enabled": enabled})
    id = one(client.handshake, "conversation.created")["conversation"]["id"]
    client.text()
    said = one(client.ask("begin", "say", "call", "finish"), "transcript.done")
    client.server.disconnect()
    client.server.advance(away)
    client.connect(f"conversation_id={id}", resumption={"enabled": True})
    items = [frame["item"] for frame in every(client.handshake, "item.added")]
    assert [item["content"] for item in items] == [[{"type": "text", "text": said["transcript"]}]] * restored
    assert said["item_id"] not in [item["id"] for item in items]
    assert client.server.conversation == client.truth.responses * restored


@pytest.mark.parametrize(("closes", "expected"), [(False, ["error"]), (True, ["error", "close"])])
def test_expiry_may_leave_the_socket_open(closes, expected):
    client = Client(XaiServer(lifetime=60, closes_on_expiry=closes))
    client.server.advance(60)
    frames = client.read()
    assert (types(frames), error(frames)["type"], client.server.open) == (expected, "max_duration", False)


def test_an_idle_session_times_out(client):
    client.server.advance(899)
    client.text()
    client.server.advance(1798)
    assert client.server.open
    client.server.advance(1799)
    assert error(client.read())["code"] == "timeout"


def test_random_walks_keep_the_truth_and_reach_every_move():
    reached = set()
    for seed in range(300):
        client, made = walk(XaiServer, seed)
        check_truth(client)
        assert all(seconds >= 0 for _, seconds in client.truth.seconds)
        reached |= made
    assert reached == set(XaiServer.MOVES)
    assert walk(XaiServer, 299)[0].received == client.received
