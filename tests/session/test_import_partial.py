"""Captures that lack a side or their labels, and what an import says of how things turned out."""

import json

import pytest
from captures import CLOSE, Gemini, Live, Realtime, call, flat, imported, message, output, recv, send, story

import turnlog
from turnlog._capture.importing import import_capture
from turnlog.projections.explain import explain
from turnlog.stores import MemoryStore

g, o, v = Gemini(), Realtime(), Live()
OPENAI, GEMINI = "openai:gpt-realtime", "gemini:gemini-3.1-flash-live-preview"
CALL = [o.ask("Q"), o.begin("r1"), o.calls("r1", "f1"), o.end("r1")]
ROUND = [CALL, o.tell(output("f1")), o.CREATE, o.reply("Sun")]
SEED = [message("Q"), call("f1"), output("f1"), message("Sun", "assistant")]
AGAIN = [o.ask("More"), o.reply("Yes")]
TOLD = "U Q | C f | R f1 | A Sun"


def bare(provider, lines, sides=("send", "recv")):
    capture = MemoryStore(json.dumps(line["frame"]).encode() for line in flat(lines) if line["dir"] in sides)
    import_capture(capture, log := MemoryStore(), provider)
    return turnlog.replay(log)


def outcomes(state):
    return [(told.kind, told.reply.status) for told in explain(state.records())]


def events(state, kind):
    return [record.event for record in state.records() if record.event.type == kind]


# fmt: off
REALTIME = {
    "tool round": (TOLD, [o.setup(), ROUND]),
    "seeded": (f"{TOLD} | U More | A Yes", [o.setup(), o.tell(*SEED), AGAIN]),
    "greeting": ("A Hello", [o.setup(), o.CREATE, o.reply("Hello")]),
    "speech": ("U Hi | A Hello | U More | A Yes", [
        o.setup(), o.speech("u1"), o.reply("Hello"), o.heard("u1", "Hi"), AGAIN]),
    "push to talk": ("U Hi | A Hello", [
        o.setup(vad=False), o.COMMIT, o.CREATE, o.buffer("committed", "u1"), o.spoken("u1"), o.reply("Hello"),
        o.heard("u1", "Hi")]),
    "set up by its key": (TOLD, [recv("session.created"), ROUND]),
    "begun late": (TOLD, [ROUND]),
    "reconnected": (f"{TOLD} | U More | A Yes", [o.setup(), ROUND, CLOSE, o.setup(), o.tell(*SEED), AGAIN]),
}
# fmt: on


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sides", [("send", "recv"), ("recv",)], ids=["both sides", "the server alone"])
@pytest.mark.parametrize("name", REALTIME)
def test_bare_frames_read_as_the_whole_capture_does(name, sides):
    expected, lines = REALTIME[name]
    whole, partial = imported(OPENAI, lines), bare(OPENAI, lines, sides)
    assert story(partial.history) == story(whole.history) == expected
    assert outcomes(partial) == outcomes(whole)
    assert {status for _, status in outcomes(partial)} == {"answered"}
    assert partial.usage.total_tokens == whole.usage.total_tokens


def test_the_settings_and_the_model_come_from_the_servers_echo():
    session = {"model": "gpt-realtime-mini", "instructions": "Be brief.", "output_audio_format": "g711_ulaw"}
    state = bare("openai", [recv("session.created", session=session), AGAIN], ("recv",))
    setup = events(state, "session.configured")[-1].setup
    assert (setup.model, setup.instructions) == ("openai:gpt-realtime-mini", "Be brief.")
    assert setup.output_format.encoding == "ulaw"


def test_bare_frames_of_the_other_protocols():
    gemini = [g.setup(), g.ask("Q"), g.call("f1"), g.result("f1"), g.reply("Sun")]
    assert story(bare(GEMINI, [gemini, g.setup(), g.ask("More"), g.reply("Yes")]).history) == f"{TOLD} | U More | A Yes"
    live = [v.setup(), v.put(message("Q")), v.CREATE, v.delegate("r1"), v.answer("r1"), v.words("output", 0, "Sun")]
    assert story(bare("gpt-live", live).history) == "U Q | A Sun"


def test_a_server_that_repeats_nothing_gets_a_warning_and_no_claim_about_the_tool():
    lines = [g.setup(), g.heard("Q"), g.call("f1"), g.result("f1"), g.reply("Sun")]
    with pytest.warns(UserWarning, match="only the server's frames"):
        state = bare(GEMINI, lines, ("recv",))
    assert story(state.history) == "U Q | C f | A Sun"
    assert [finished.status for finished in events(state, "tool.finished")] == ["unknown"]


def test_a_result_that_a_sideband_gave():
    state = imported(OPENAI, [o.setup(), CALL, o.added(output("f1")), o.reply("Sun")])
    assert story(state.history) == TOLD


@pytest.mark.parametrize("asks_early", [False, True])
def test_a_tool_that_ran_before_its_call_was_closed(asks_early):
    early, late = ([o.CREATE], []) if asks_early else ([], [o.CREATE])
    called = o.calls("r1", "f1", meanwhile=[o.put(output("f1")), early])
    lines = [o.setup(), o.ask("Q"), o.begin("r1"), called, o.end("r1"), late, o.added(output("f1")), o.reply("Sun")]
    state = imported(OPENAI, lines)
    assert story(state.history) == TOLD
    assert [finished.status for finished in events(state, "tool.finished")] == ["ok"]
    assert outcomes(state) == [("input", "answered"), ("tool", "answered")]
    assert not events(state, "input.discarded")


def test_what_follows_an_early_result_is_kept_when_the_call_never_closes():
    lines = [o.setup(), o.ask("Q"), o.begin("r1"), o.calls("r1", "f1")[:2], o.put(output("f1")), o.put(message("B"))]
    assert story(imported(OPENAI, lines).history) == "U Q | C f | R f1 | U B"


@pytest.mark.parametrize(
    "model, lines",
    [
        (GEMINI, [g.setup()[0], {"dir": "close", "code": 1007, "reason": "No."}]),
        (OPENAI, [o.setup()[:2], o.error("invalid_value")]),
        (OPENAI, [o.setup(), AGAIN, o.error("insufficient_quota"), {"dir": "close", "code": 1000}]),
    ],
)
def test_a_call_that_the_provider_refused_ends_in_its_error(model, lines):
    state = imported(model, lines)
    [ended] = events(state, "session.ended")
    assert (state.model, ended.reason, ended.error.message[:3]) == (model, "error", "No.")


def test_a_refusal_that_was_got_over_is_not_how_the_call_ended():
    lines = [g.setup()[0], {"dir": "close", "code": 1007, "reason": "No."}, g.setup(), g.ask("Q"), g.reply("Sun")]
    [ended] = events(imported(GEMINI, lines), "session.ended")
    assert (ended.reason, ended.error) == ("closed", None)


@pytest.mark.parametrize("sides", [("send", "recv"), ("recv",)])
def test_a_cut_of_audio_that_went_another_way(sides):
    cut = {"item_id": "r1m", "content_index": 0, "audio_end_ms": 600}
    reply = [o.begin("r1"), o.say("r1", "One two three four five six"), o.end("r1")]
    lines = [
        o.ask("Count"),
        reply,
        send("conversation.item.truncate", **cut),
        recv("conversation.item.truncated", **cut),
    ]
    [entry] = [entry for entry in bare(OPENAI, lines, sides).history if entry.kind == "cut"]
    assert (entry.heard_ms, entry.heard_text) == (600, "One two")


def test_a_frame_that_makes_no_sense_is_logged_whichever_side_sent_it():
    senseless = [send("session.update", session=[]), recv("response.done", response=1)]
    with pytest.warns(UserWarning, match="2 frames were not understood"):
        state = imported(OPENAI, [o.setup(), senseless, AGAIN])
    assert [event.error.code for event in events(state, "provider.frame_skipped")] == ["malformed_frame"] * 2
    assert story(state.history) == "U More | A Yes"


def test_a_result_that_is_sent_twice_counts_once():
    state = imported(OPENAI, [o.setup(), CALL, o.tell(output("f1")), o.put(output("f1")), o.CREATE, o.reply("Sun")])
    assert (story(state.history), len(events(state, "input.sent"))) == (TOLD, 3)


def test_a_reply_has_the_length_of_its_audio():
    audio = recv("response.output_audio.delta", response_id="r", delta="AAAA" * 1600)
    assert imported(OPENAI, [o.setup(), o.begin("r"), audio, o.end("r")]).history[0].audio_ms == 100


def test_a_text_that_a_drop_left_in_doubt_has_arrived_if_the_next_seed_has_it():
    as_history = {"historyConfig": {"initialHistoryInClientContent": True}}
    state = imported(GEMINI, [g.setup(), g.turns(("user", "Q")), CLOSE, g.setup(**as_history), g.ask("Q")])
    assert [(entry.text, entry.status) for entry in state.history] == [("Q", "complete")]


def test_a_connection_that_says_nothing_still_has_its_settings_logged():
    assert len(events(imported(OPENAI, [send("response.cancel"), CLOSE]), "session.configured")) == 1
    assert len(events(imported(OPENAI, [recv("session.created"), CLOSE]), "session.configured")) == 1
