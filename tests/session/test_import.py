"""Importing what other clients sent, in the sequences that the providers are known to produce."""

import pytest
from captures import (
    CLOSE,
    PNG,
    Gemini,
    Live,
    Realtime,
    call,
    image,
    imported,
    message,
    output,
    recv,
    reimported,
    send,
    story,
)

import turnlog
from turnlog.simulation import Call
from turnlog.simulation.explore.machine import Run, Scene, choose_scene
from turnlog.simulation.explore.search import seeded
from turnlog.simulation.findings import script as do

g, o, v = Gemini(), Realtime(), Live()
V2_5, CASCADE = "gemini:gemini-2.5-flash-native-audio-latest", "gemini:gemini-live-2.5-flash"
V3_1, V3_8, V4 = "gemini:gemini-3.1-flash-live-preview", "gemini:gemini-3.8-live", "gemini:gemini-4-live"
THINKING = "gemini:gemini-3.8-live-extended-thinking"
OPENAI, XAI, LIVE = "openai:gpt-realtime", "xai:grok-voice-latest", "gpt-live:gpt-live-1"
MANUAL = {"realtimeInputConfig": {"automatic_activity_detection": {"disabled": True}}}
HISTORY = {"historyConfig": {"initial_history_in_client_content": True}}
RESUME = {"sessionResumption": {"handle": "handle-1"}}
ROUND = "U Q | C f | R f1 | A Sun"
NO_WORDS = "[The user said something.]"


def blob(data=PNG):
    return {"inline_data": {"data": data, "mime_type": "image/png"}}


def asked(id=None):
    return {"function_call": {"name": "f", "args": {"city_name": "Oslo"}} | ({"id": id} if id else {})}


def answered(value, id=None):
    return {"function_response": {"name": "f", "response": {"output": value}} | ({"id": id} if id else {})}


G_CALL = [g.ask("Q"), g.call("f1")]
G_ROUND = [G_CALL, g.result("f1"), g.reply("Sun")]
G_AGAIN = [g.ask("More"), g.reply("Yes")]
O_CALL = [o.ask("Q"), o.begin("r1"), o.calls("r1", "f1"), o.end("r1")]
O_ROUND = [O_CALL, o.tell(output("f1")), o.CREATE, o.reply("Sun")]
O_AGAIN = [o.ask("More"), o.reply("Yes")]
V_ASKED = [v.setup(), v.words("input", 0, "Q"), v.delegate("r1", 400)]
V_ANSWER = [v.CREATE, v.begin("r2"), v.answer("r2"), v.words("output", 3000, "Sun")]

# name: (model, the story, how many bills, the capture)
# fmt: off
CASES = {
    "gemini_blocking_call": (V3_1, ROUND, 1, [g.setup(), G_ROUND]),
    "gemini_blocking_call_on_3_8": (V3_8, ROUND, 1, [g.setup("BLOCKING"), G_ROUND]),
    "gemini_parallel_calls": (V2_5, "U Q | C f | C g | R g1 | R f1 | A Sun", 1, [
        g.setup(), g.ask("Q"), g.call("f1", "g1"), g.result("g1"), g.result("f1"), g.reply("Sun")]),
    "gemini_calls_in_a_row": (V3_1, "U Q | C f | R f1 | C g | R g1 | A Sun", 1, [
        g.setup(), G_CALL, g.result("f1"), g.call("g1"), g.result("g1"), g.reply("Sun")]),
    "gemini_cascade_turn_ends_before_result": (CASCADE, ROUND, 2, [
        g.setup(), G_CALL, g.GC, g.tc(), g.result("f1"), g.reply("Sun")]),
    "gemini_cascade_turn_ends_after_result": (CASCADE, ROUND, 2, [
        g.setup(), G_CALL, g.result("f1"), g.GC, g.tc(), g.reply("Sun")]),
    "gemini_non_blocking_on_3_8": (V3_8, ROUND, 2, [
        g.setup(), G_CALL, recv(), g.result("f1", scheduling="INTERRUPT"), g.GC, g.tc(), recv(), g.reply("Sun")]),
    "gemini_turn_while_call_is_open": (V2_5, "U Q | C f | A Wait | U More | A Yes | R f1 | A Sun", 3, [
        g.setup("NON_BLOCKING"), G_CALL, g.reply("Wait"), G_AGAIN, g.result("f1"), g.reply("Sun")]),
    "gemini_result_interrupts": (V2_5, "U Q | C f | A Wait a bit | R f1 | A Sun", 2, [
        g.setup("NON_BLOCKING"), G_CALL, g.say("Wait"), g.result("f1"), g.say(" a bit"), g.INT, g.tc(),
        g.reply("Sun")]),
    "gemini_tools_changed": (V3_8, "U Q | A Wait | C f | R f1 | A Sun", 1, [
        g.setup(),
        send(context_update={"tools": {"tools": [{"function_declarations": [{"name": "f", "behavior": "BLOCKING"}]}]}}),
        g.ask("Q"), g.say("Wait"), g.call("f1"), g.result("f1"), g.reply("Sun")]),
    "gemini_extended_thinking": (THINKING, "U Q | A Wait | C f | R f1 | A Sun", 2, [
        g.setup("NON_BLOCKING"), g.ask("Q"), g.reply("Wait", interactionStatus="IN_PROGRESS"), g.call("f1"),
        g.result("f1"), g.reply("Sun", interactionStatus="IDLE")]),
    "gemini_4_with_a_thinking_level": (V4, "U Q | A Wait | C f | R f1 | A Sun", 2, [
        g.setup(generationConfig={"thinkingConfig": {"thinking_level": "LOW"}}), g.ask("Q"),
        g.reply("Wait", interactionStatus="IN_PROGRESS"), g.call("f1"), g.result("f1"), g.reply("Sun")]),
    "gemini_text_cuts_a_calling_turn": (V3_1, "U Q | U B | C f | C f | R f2 | A Both", 2, [
        g.setup(), g.ask("Q"), g.ask("B"), g.call("f1"), g.cancel("f1"), g.INT, g.tc(), g.call("f2"), g.result("f2"),
        g.reply("Both")]),
    "gemini_result_crosses_cancellation": (V3_1, "U Q | C f | R f1 | U More | A Yes", 2, [
        g.setup(), G_CALL, g.result("f1"), g.ask("More"), g.cancel("f1"), g.INT, g.tc(), g.reply("Yes")]),
    "gemini_text_right_after_a_result": (V3_1, "U Q | C f | R f1 | U B | A Bee", 2, [
        g.setup(), G_CALL, g.result("f1"), g.ask("B"), g.INT, g.tc(), g.reply("Bee")]),
    "gemini_text_mid_reply": (V2_5, "U Q | A One two | U B | A Bee", 2, [
        g.setup(), g.ask("Q"), g.say("One"), g.ask("B"), g.reply(" two"), g.reply("Bee")]),
    "gemini_cut_before_any_output": (V3_8, "U Q | U B | A Bee", 2, [
        g.setup(), g.ask("Q"), g.ask("B"), g.INT, g.tc(), g.reply("Bee")]),
    "gemini_speech_cancels_a_call": (V3_1, "U Q | C f | U Stop | A Fine", 2, [
        g.setup(), G_CALL, g.MIC, g.activity("START"), g.cancel("f1"), g.INT, g.tc(), g.heard("Stop"),
        g.activity("END"), g.reply("Fine")]),
    "gemini_barge_in_on_2_5": (V2_5, "U Tell me | A Once | U Stop it | A Fine", 2, [
        g.setup(), g.MIC, g.heard(" Te", "ll", " me"), g.say("Once"), g.INT, g.tc(), g.heard(" Stop", " it"),
        g.reply("Fine")]),
    "gemini_spoken_tool_round": (V2_5, "U Q | C f | R f1 | A Sun | U More | A Yes", 2, [
        g.setup(), g.MIC, g.heard(" Q"), g.call("f1"), g.result("f1"), g.reply("Sun"), g.heard(" More"),
        g.reply("Yes")]),
    "gemini_transcript_trails_reply": (V2_5, "U Hi | A Hello you", 1, [
        g.setup(), g.MIC, g.say("Hello"), g.heard("Hi"), g.reply(" you")]),
    "gemini_speech_with_transcription_off": (V2_5, "U | A Hello", 1, [
        g.setup(transcribe=False), g.MIC, g.reply("Hello")]),
    "gemini_push_to_talk": (V3_8, "U One | A Uno | U Two | A Dos", 2, [
        g.setup(**MANUAL), g.push_to_talk(), g.activity("START"), g.heard("One"), g.activity("END"), g.reply("Uno"),
        g.push_to_talk(), g.heard("Two"), g.reply("Dos")]),
    "gemini_push_to_talk_with_no_transcript": (V2_5, "U | A Uno", 1, [
        g.setup(**MANUAL), g.push_to_talk(), g.reply("Uno")]),
    "gemini_images": (V3_1, "U What | A Cat | U | A Dog", 2, [
        g.setup(), send(realtime_input={"video": blob()["inline_data"]}), g.ask(blob(), "What"), g.reply("Cat"),
        g.ask(blob()), g.reply("Dog")]),
    "gemini_cut_image": (V3_1, "U What | A Cat", 1, [g.setup(), g.ask(blob("iVBOR"), "What"), g.reply("Cat")]),
    "gemini_function_parts_in_a_seed": (V3_8, "U Q | C f | R f1 | U Note | A Sun | U More | A Yes", 1, [
        g.setup(**HISTORY), g.turns(("user", "Q"), ("model", asked("f1")), ("user", answered("f1", "f1"), "Note"),
                                    ("model", "Sun"), complete=True), G_AGAIN]),
    "gemini_seeded_calls_without_ids": (V3_8, "C f | C f | R one | R two | U More | A Yes", 1, [
        g.setup(**HISTORY),
        g.turns(("model", asked(), asked()), ("user", answered("one"), answered("two")), complete=True),
        G_AGAIN]),
    "gemini_resumed_and_asked_the_same": (V2_5, "U More | A Yes | U More | A Yes", 2, [
        g.setup(), G_AGAIN, CLOSE, g.setup(**RESUME), G_AGAIN]),
    "gemini_resumed_with_an_open_call": (V3_8, "U Q | C f | R {'error': 'lost'} | U More | A Yes", 2, [
        g.setup("BLOCKING"), G_CALL, CLOSE, g.setup("BLOCKING", **RESUME), g.result("f1", {"error": "lost"}), g.tc(),
        G_AGAIN]),
    "gemini_reseeded_with_tool_notes": (V2_5, f"{ROUND} | U More | A Yes", 2, [
        g.setup(), G_ROUND, CLOSE, g.setup(**RESUME)[0], CLOSE, g.setup(),
        g.turns(("user", "Q"), ("model", "(called f)"), ("user", "f gave f1"), ("model", "Sun")), G_AGAIN]),
    "gemini_reseeded_with_function_parts": (V3_8, f"{ROUND} | U More | A Yes", 2, [
        g.setup("BLOCKING"), G_ROUND, CLOSE, g.setup(**HISTORY),
        g.turns(("user", "Q"), ("model", asked("f1")), ("user", answered("f1", "f1")), ("model", "Sun"),
            complete=True), G_AGAIN]),
    "gemini_reseeded_and_asked_again": (V3_1, "U More | A Yes | U Note | U Q | A Sun", 2, [
        g.setup(), G_AGAIN, g.turns(("user", "Note")), g.ask("Q"), CLOSE, g.setup(),
        g.turns(("user", "More"), ("model", "Yes")), g.ask("Note", "Q"), g.reply("Sun")]),
    "gemini_new_text_ahead_of_a_tool_note": (V3_1, "U Q | C f | U New | U More | A Yes", 1, [
        g.setup(), G_CALL, CLOSE, g.setup(), g.turns(("user", "Q"), ("model", "[called f]")),
        g.turns(("user", "New"), ("user", "[f was lost]"), ("user", "More"), complete=True), g.reply("Yes")]),
    "gemini_new_session_asked_the_same": (V3_1, "U More | A Yes | U More | A Yes", 2, [
        g.setup(), G_AGAIN, CLOSE, g.setup(), G_AGAIN]),

    "openai_text_as_vad_starts_and_a_late_refusal": (OPENAI, "U Hi | A Hello | U B | A Bee", 2, [
        o.setup(), o.speech("u1"), o.put(message("B")), send("response.create", event_id="e1"), o.begin("r1"),
        o.added(message("B")), o.say("r1", "Hello"), o.end("r1"), o.heard("u1", "Hi"),
        o.error("conversation_already_has_active_response", event_id="e1"),
        send("response.create", response={"metadata": {"ask": "2"}}), o.reply("Bee", metadata={"ask": "2"})]),
    "openai_long_item_refused_by_id": (OPENAI, "U More | A Yes", 1, [
        o.setup(), o.put(message("Long"), event_id="e1"), o.error("string_above_max_length", event_id="e1"), O_AGAIN]),
    "openai_long_item_refused_with_no_id": (OPENAI, "A Eh | U More | A Yes", 2, [
        o.setup(), o.put(message("Long")), o.CREATE, o.error("string_above_max_length"), o.reply("Eh"), O_AGAIN]),
    "openai_failed_response": (OPENAI, "U | U More | A Yes", 1, [
        o.setup(), o.tell(image()), o.CREATE, o.begin("r1"),
        o.end("r1", "failed", usage={"input_tokens": 0},
            status_details={"error": {"code": "input_image_safety_violation"}}),
        O_AGAIN]),
    "openai_several_messages": (OPENAI, "U Q | A Let me see. Sun", 1, [
        o.setup(), o.ask("Q"), o.begin("r1"), o.say("r1", "Let me"), o.say("r1", "Sun", "n"), o.say("r1", " see."),
        o.end("r1")]),
    "openai_parallel_calls": (OPENAI, "U Q | C f | C g | R f1 | R g1 | A Sun", 2, [
        o.setup(), o.ask("Q"), o.begin("r1"), o.calls("r1", "f1"), o.put(output("f1")), o.calls("r1", "g1", 1),
        o.end("r1"),
        o.added(output("f1")), o.tell(output("g1")), o.CREATE, o.reply("Sun")]),
    "openai_result_before_the_call_is_closed": (OPENAI, ROUND, 2, [
        o.setup(), o.ask("Q"), o.begin("r1"), o.calls("r1", "f1", meanwhile=o.put(output("f1"))), o.end("r1"),
        o.added(output("f1")), o.CREATE, o.reply("Sun")]),
    "openai_image": (OPENAI, "U | U More | A Yes", 1, [
        o.setup(), o.put(image()), o.added(image() | {"content": [{"type": "input_image"}]}), O_AGAIN]),
    "openai_cut_image": (OPENAI, "U What | A Cat", 1, [
        o.setup(), o.tell(image("iVBOR", "What")), o.CREATE, o.reply("Cat")]),
    "openai_push_to_talk": (OPENAI, "U Hi | A Hello", 1, [
        o.setup(vad=False), o.COMMIT, o.error("input_audio_buffer_commit_empty"), o.COMMIT, o.CREATE,
        o.buffer("committed", "u1"), o.spoken("u1"), o.reply("Hello"), o.heard("u1", "Hi")]),
    "openai_audio_items": (OPENAI, "U Hi | U | U More | A Yes", 1, [
        o.setup(), o.tell(*(message("") | {"content": [{"type": "input_audio", "audio": "AAAA", "transcript": text}]}
                            for text in ("Hi", None))), O_AGAIN]),
    "openai_interleaved_transcripts": (OPENAI, "U One more | U Two | A Both", 2, [
        o.setup(), o.speech("u1"), o.begin("r1"), o.end("r1", "cancelled"), o.speech("u2"),
        o.heard("u1", "One", "delta"),
        o.heard("u2", "Tw", "delta"), o.heard("u1", " mo", "delta"), o.reply("Both"), o.heard("u2", "Two"),
        o.heard("u1", "One more")]),
    "openai_replay_of_a_tool_round": (OPENAI, f"{ROUND} | U Q | A Again", 3, [
        o.setup(), O_ROUND, CLOSE, o.setup(),
        o.tell(message("Q"), call("f1"), output("f1"), message("Sun", "assistant")),
        o.ask("Q"), o.reply("Again")]),
    "openai_result_after_a_replay": (OPENAI, ROUND, 2, [
        o.setup(), O_CALL, CLOSE, o.setup(), o.tell(message("Q"), call("f1"), output("f1")), o.CREATE, o.reply("Sun")]),
    "openai_replay_of_speech_with_no_transcript": (OPENAI, "U | A Hello | U More | A Yes", 2, [
        o.setup(), o.speech("u1"), o.reply("Hello"), CLOSE, o.setup(),
        o.tell(message(NO_WORDS), message("Hello", "assistant")),
        O_AGAIN]),
    "openai_sideband": (OPENAI, f"U Theirs | {ROUND}", 2, [
        o.setup()[1:], o.added(message("Theirs")), O_ROUND, recv("output_audio_buffer.stopped", response_id="r1")]),

    "xai_speech_resumes": (XAI, "U One and two | A Both", 1, [
        o.setup(), o.buffer("speech_started", "u1"), o.spoken("u1")[0], o.heard("u1", "One", status="in_progress"),
        o.begin("r1"), o.buffer("speech_stopped", "u1"), o.buffer("speech_started", "u1"), o.begin("r2"),
        o.buffer("speech_stopped", "u1"), o.buffer("committed", "u1"), o.heard("u1", "One and two", status="completed"),
        o.say("r2", "Both"), o.end("r2")]),
    "xai_stale_partial_and_second_item": (XAI, "U One two | A Both", 1, [
        o.setup(), o.speech("u1"), o.heard("u1", "One two", status="completed"), o.heard("u1", "One", "updated"),
        o.heard("u1", "One", status="in_progress"), o.spoken("u1")[0], o.reply("Both")]),
    "xai_resumption_echoes": (XAI, f"{ROUND} | U More | A Yes", 3, [
        o.setup(), O_ROUND, CLOSE,
        o.setup(echoes=[o.spoken("new"), o.added(message("Q")), o.added(output("f1")),
            o.added(message("Sun", "assistant"))]),
        O_AGAIN]),
    "xai_commit_of_silence": (XAI, "U More | A Yes", 1, [o.setup(vad=False), o.COMMIT, O_AGAIN]),

    "gemini_realtime_text": (V3_8, "U Q | A Sun", 1, [g.setup(), send(realtime_input={"text": "Q"}), g.reply("Sun")]),
    "openai_result_sent_twice": (OPENAI, ROUND, 2, [
        o.setup(), O_CALL, o.tell(output("f1")), o.put(output("f1")), o.CREATE, o.reply("Sun")]),
    "live_seed_with_both_roles": (LIVE, "U Old | A Then | A Now", 0, [
        v.setup(message("Old"), message("Then", "assistant")), v.words("output", 0, "Now")]),
    "live_spoken_tool_round": (LIVE, ROUND, 2, [
        V_ASKED, v.item(call("f1")), v.put(output("f1")), v.end("r1"), V_ANSWER]),
    "live_parallel_calls": (LIVE, "U Q | C f | C g | R g1 | R f1 | A Sun", 2, [
        V_ASKED, v.item(call("f1")), v.item(call("g1"), 1), v.end("r1"), v.put(output("g1")), v.put(output("f1")),
        V_ANSWER]),
    "live_web_search": (LIVE, "U Q | A Sun", 1, [
        V_ASKED, v.item({"id": "ws_1", "type": "web_search_call", "action": {"query": "Q"}}),
        v.item({"id": "rs_1", "type": "reasoning", "content": []}, 1), v.answer("r1"), v.words("output", 3000, "Sun")]),
    "live_image": (LIVE, "U | U What | A Cat", 1, [
        v.setup(), v.put(image()), v.put(message("What")), v.CREATE, v.delegate("r1"), v.answer("r1"),
        v.words("output", 0, "Cat")]),
    "live_cut_image": (LIVE, "U What", 0, [v.setup(), v.put(image("iVBOR", "What"))]),
    "live_failed_backend": (LIVE, "U Q | C f | A Sorry", 1, [
        V_ASKED, v.item(call("f1")), v.end("r1", "failed", error={"code": "server_error"}),
        v.words("output", 3000, "Sorry")]),
    "live_backend_with_no_terminal": (LIVE, "U Q | A Sorry", 0, [
        V_ASKED, recv("error", error={"code": None, "message": "Responses handoff incomplete."}),
        v.words("output", 3000, "Sorry")]),
    "live_appends": (LIVE, "A Hello there", 0, [
        v.setup(message("Rules", "developer")),
        [v.append(kind, "Greet") for kind in ("thinking", "commentary", "instructions")],
        v.words("output", 0, "Hello there")]),
    "live_seed_on_reconnect": (LIVE, "U Old | U Q | C f | R f1 | A Sun | U More | A Yes", 2, [
        v.setup(message("Old")), V_ASKED[1:], v.item(call("f1")), v.put(output("f1")), v.end("r1"), V_ANSWER, CLOSE,
        v.setup(message("Old"), message("Q"), message("f gave f1"), message("Sun", "assistant")),
        v.words("input", 0, "More"), v.words("output", 1000, "Yes")]),
}
# fmt: on


@pytest.mark.filterwarnings("error")  # a frame that is not understood only warns
@pytest.mark.parametrize("seconds_apart", [None, 0.2], ids=["untimed", "timed"])
@pytest.mark.parametrize("name", CASES)
def test_another_clients_capture(name, seconds_apart):
    model, expected, bills, lines = CASES[name]
    state = imported(model, lines, seconds_apart)
    assert story(state.history) == expected
    assert (state.usage.input_tokens, state.usage.output_tokens) == (10 * bills, bills)
    assert not state.pending
    assert not state.owed
    calls = [call for entry in state.history if entry.kind == "assistant" for call in entry.tool_calls]
    assert all(call.arguments == {"city_name": "Oslo"} for call in calls)
    results = [entry.call_id for entry in state.history if entry.kind == "tool_result"]
    assert sorted(results) == sorted({call.call_id for call in calls})
    assert len(results) == len(calls)


def explored(provider, seed):
    """A finished call that recorded its frames, with no crash, failover, guardrail, limit or control.

    Nor is speech sent again: frames alone do not show that two turns are one.
    """
    choose = seeded(f"{provider} {seed}")
    scene = choose_scene(provider, choose)
    settings = {
        name: value
        for name, value in scene.settings.items()
        if name not in ("guardrail", "limits", "steers", "compact_at", "delegate")
    }
    settings.setdefault("reconnect", turnlog.Reconnect(resend=0))
    run = Run(Scene(scene.models[:1], settings | {"record": "frames"}))
    steps = (run.choose(choose) for _ in range(40))
    run.play(step for step in steps if step and step.name not in ("crash", "suspend"))
    assert run.error is None
    return run


def gists(live, imported):
    """What was unacknowledged at a drop is left out: the session knows that it sends it again, and an import cannot."""
    doubtful = {entry.text for entry in imported.history if entry.kind == "user" and entry.status == "unconfirmed"}
    return gist(live, doubtful - {""}), gist(imported, doubtful - {""})


def gist(state, doubtful):
    turns = [entry for entry in state.history if entry.kind == "user" and entry.status != "unconfirmed"]
    late = {entry.turn_id: entry.text for entry in state.history if entry.kind == "transcript"}
    replies = [entry for entry in state.history if entry.kind == "assistant"]
    return {
        "user": [late.get(entry.id, entry.text) for entry in turns if entry.text not in doubtful],
        "assistant": [entry.text for entry in replies if entry.text],
        "calls": [(call.name, call.arguments) for entry in replies for call in entry.tool_calls],
        "tokens": (state.usage.input_tokens, state.usage.output_tokens),
    }


@pytest.mark.filterwarnings("ignore:.*not understood")  # the simulated providers send broken frames too
@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])
def test_the_frames_of_a_call_import_to_the_same_conversation(provider):
    for seed in range(20):
        run = explored(provider, seed)
        live, from_frames = gists(run.call.session, reimported(run.call.session.log))
        assert from_frames == live, run.script()


def test_a_clients_truncate_is_a_cut():
    truncate = send("conversation.item.truncate", item_id="r1m", content_index=0, audio_end_ms=300)
    history = imported(
        OPENAI, [o.setup(), o.ask("Q"), o.begin("r1"), o.say("r1", "Sun"), truncate, o.end("r1")]
    ).history
    assert [entry.heard_ms for entry in history if entry.kind == "cut"] == [300]


def test_only_an_image_is_taken_for_one():
    sound = {"inline_data": {"data": PNG, "mime_type": "audio/pcm"}}
    assert len(imported(V3_8, [g.setup(), g.ask("Q", blob(), sound), g.reply("Sun")]).history[0].images) == 1


def test_gpt_lives_own_frames_give_the_settings():
    started = recv("session.started", session={"id": "live_1", "instructions": "Be brief."})
    with pytest.warns(match="only the server's frames"):
        assert imported(LIVE, [started, v.words("output", 0, "Hi")]).settings.instructions == "Be brief."


def test_gpt_lives_speech_is_interrupted_where_turnlog_told_it_to_stop():
    with Call("gpt-live", record="frames") as call:
        call.send()
        do.play(call, "backend_begin backend_finish begin say")
        call.interrupt()
        call.heal()
    for state in (call.session, reimported(call.session.log)):
        assert [entry.status for entry in state.history if entry.kind == "assistant" and entry.text] == ["interrupted"]


def test_a_question_that_is_asked_again_on_a_new_connection_gets_the_reply():
    state = imported(V3_8, [g.setup(), g.ask("Q"), CLOSE, g.setup(), g.ask("Q"), g.reply("Sun")])
    assert [(reply.status, reply.text) for reply in state.replies] == [("answered", "Sun")]


def test_the_frames_of_a_call_that_failed_over_are_read_as_each_providers():
    with Call(["openai", "gemini"], record="frames") as call:
        call.send("One")
        call.heal()
        call.fail_over()
        call.send("Two")
    assert story(reimported(call.session.log).history) == story(call.session.history)
