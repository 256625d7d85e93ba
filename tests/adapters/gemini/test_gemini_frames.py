"""The Gemini adapter alone: frames and sends in, events and frames out.

A row is what happens, then all that the adapter makes of it. A number is that many seconds passing.
"""

import json

import pytest
from gemini_support import (
    ASKED,
    AUDIO,
    CALLED,
    CASCADE,
    FILLER,
    GC,
    INT,
    SPOKEN,
    START,
    STOP,
    TC,
    THINKING,
    THOUGHT,
    V2_5,
    V3_1,
    V3_8,
    Bench,
    calls,
    content,
    end,
    heard,
    play,
    say,
)

from turnlog import events as ev
from turnlog.core.log.values import Problem

# fmt: off
TABLES = {
    "a plain turn": (V3_8, [
        ("ask A", ""), (content(), ""), ({}, ""), (say("a"), "joined A, start r1 A, text a"), (AUDIO, "audio r1"),
        (GC, ""), (TC, "bill r1 10, completed r1 A")]),
    "text is held until the last reply shows, and cuts it": (V3_8, [
        ("ask A", ""), ("ask B", "held"), (say("a"), "joined A, start r1 A, text a"), ("ask B", ""), ("ask C", "held"),
        (INT, "barge-in"), (TC, "bill r1 10, interrupted r1 A"), (say("b"), "joined B, start r2 B, text b")]),
    "text queues on 2.5": (V2_5, [
        *ASKED, ("ask B", ""), (say("a"), "text a"), (TC, "bill r1 10, completed r1 A"), ("ask C", "held"),
        (say("b"), "joined B, start r2 B, text b"), (TC, "bill r2 10, completed r2 B")]),
    "a cut after generationComplete leaves the reply whole": (V3_8, [
        *ASKED, (GC, ""), ("ask B", ""), (INT, "barge-in"), (TC, "bill r1 10, completed r1 A")]),
    "a turn that has only thought passes its causes on": (V3_8, [
        ("ask A", ""), (THOUGHT, "joined A, start r1 A, reasoning Hm"), ("ask B", ""), (INT, "barge-in"),
        (TC, "bill r1 10, interrupted r1 A not-final"), (say("b"), "joined B, start r2 A+r1+B, text b")]),
    "a blocking round is two responses and one bill": (V3_8, [
        *CALLED, (calls("f1"), ""), (60, ""), ("result f1", "completed r1 A"),
        (say("b"), "joined f1, start r2 f1, text b"), (TC, "bill r2 10, completed r2 f1")]),
    "the cascade model closes the calling turn": (CASCADE, [
        *CALLED, ("result f1", "completed r1 A"), (GC, ""), (TC, "bill r1 10"),
        (say("b"), "joined f1, start r2 f1, text b")]),
    "the last audio of filler crosses the result": (V3_8, [
        *FILLER, (AUDIO, "audio r1"), (GC, ""), (TC, "completed r1 A, bill r1 10"), (0.4, ""),
        (say("b"), "joined f1, start r2 f1, text b"), (TC, "bill r2 10, completed r2 f1")]),
    "the last words of filler cross the result": (V3_8, [
        *FILLER, (say("a"), "completed r1 A, joined f1, start r2 f1, text a"), (GC, ""),
        (TC, "bill r2 10, completed r2 f1 not-final"), (0.4, ""), (say("b"), "start r3 f1+r2, text b")]),
    "a result crosses its cancellation": (V3_8, [
        *CALLED, ("result f1", "completed r1 A"),
        ({"toolCallCancellation": {"ids": ["f1", "unknown"]}}, "input.discarded f1, call.voided f1")]),
    "text cancels the calls on 3.1, and one reply answers both": (V3_1, [
        *CALLED, ("ask B", ""), ({"toolCallCancellation": {"ids": ["f1"]}}, "call.voided f1"), (INT, "barge-in"),
        (TC, "bill r1 10, interrupted r1 A not-final"), (say("b"), "joined B, start r2 A+r1+B, text b")]),
    "text queues behind a blocking round on 2.5": (V2_5, [
        *CALLED, ("ask B", ""), ("result f1", "completed r1 A"), (say("a"), "joined B, joined f1, start r2 f1, text a"),
        ("ask C", "held"), (TC, "bill r2 10, completed r2 f1"), (9, ""), (say("b"), "start r3 B, text b")]),
    "a background result cuts in": (V3_8, [
        *ASKED, (calls("g1"), "call.assembled g1"), ("result g1", ""), (say("a"), "text a"), (INT, ""),
        (TC, "bill r1 10, interrupted r1 A not-final"), (say("b"), "joined g1, start r2 g1, text b"),
        (TC, "bill r2 10, completed r2 g1")]),
    "text goes ahead of half a batch": (V3_8, [
        *ASKED, (calls("g1", "g2"), "call.assembled g1, call.assembled g2"), (TC, "bill r1 10, completed r1 A"),
        ("result g1", ""), ("ask B", "held"), (3, ""), ("ask B", ""), (1, ""),
        (say("b"), "joined g1, joined B, start r2 B, text b"), (TC, "bill r2 10, completed r2 B inferred"), (60, ""),
        ("result g2", ""), (1, ""), (say("c"), "joined g2, start r3 g1+g2, text c")]),
    "filler of extended thinking": (THINKING, [
        *ASKED, (end(interactionStatus="IN_PROGRESS"), "bill r1 10, completed r1 A not-final"), (39, ""),
        (say("b"), "start r2 A+r1, text b")]),
    "a malformed call": (V3_8, [
        ("ask A", ""),
        (end(turnCompleteReason="MALFORMED_FUNCTION_CALL"),
         "joined A, start r1 A, bill r1 10, call.rejected, failed r1 A")]),
    "a late answer is the overdue prompt's": (V2_5, [
        ("ask A", ""), (9.9, ""), (0.2, "unconfirmed A, silent A"), ("ask B", ""), (1, ""),
        (say("a"), "joined B, start r1, text a"), (TC, "bill r1 10, completed r1 inferred"),
        (say("b"), "start r2 B, text b"), (TC, "bill r2 10, completed r2 B inferred")]),
    "or, if nothing follows, the next prompt's": (V2_5, [
        ("ask A", ""), (10, "unconfirmed A, silent A"), ("ask B", ""), (1, ""),
        (say("b"), "joined B, start r1, text b"),
        (TC, "bill r1 10, completed r1 inferred"), (2.9, ""), (0.2, "silent B r1"), ("ask C", ""), (1, ""),
        (say("c"), "joined C, start r2 C, text c")]),
    "speech cuts a turn that has not shown": (V3_8, [
        ("ask A", ""), (START, "speech.started t1, barge-in"), (INT, "barge-in"), (1, ""),
        (TC, "start r2, bill r2 10, interrupted r2 inferred"), (STOP, "speech.stopped t1, joined A, speech.joined t1"),
        (say("b"), "start r3 A+t1, text b")]),
    "text during speech shares its reply": (V3_8, [
        SPOKEN[0], ("ask A", ""), (1, ""), (heard("Hi"), "joined A, speech.joined t1, transcript.extended t1 Hi"),
        (STOP, "speech.stopped t1"), (say("b"), "start r2 t1, text b"), (2, ""),
        (TC, "bill r2 10, final t1, completed r2 t1+A inferred")]),
    "a frame that may have crossed a text is no receipt for it": (V3_8, [
        SPOKEN[0], ("ask A", ""), (0.9, ""),
        (heard("Hi"), "unconfirmed A, speech.joined t1, transcript.extended t1 Hi")]),
    "a transcript trails the turn": (V3_8, [
        *SPOKEN, (say("b"), "start r2 t1, text b"), (TC, "bill r2 10, completed r2 t1"),
        (heard("Hi"), "transcript.extended t1 Hi"), (1, "final t1"),
        (heard(" you"), "transcript.revised t1 Hi you, final t1")]),
    "a transcript never comes": (V3_8, [
        *SPOKEN, (say("b"), "start r2 t1, text b"), (TC, "bill r2 10, completed r2 t1"), (2.9, ""),
        (0.2, "given_up t1")]),
    "a place is kept for speech that has not shown": (V2_5, [
        ("mic", ""), ("ask A", ""), (1, ""), (say("a"), "joined A, speech.joined t1, start r2 A, text a"),
        (TC, "bill r2 10, speech.abandoned t1, completed r2 A inferred")]),
    "a stalled transcript comes again": (V2_5, [
        (heard(" Hi you"), "speech.started t1, barge-in, speech.joined t1, transcript.extended t1 Hi you"),
        (55, "final t1, silent t1"), (heard(" Hi"), ""), (heard(" you"), ""),
        (say("b"), "speech.joined t2, start r3, text b")]),
    "words that only begin like a stalled transcript are a new turn": (V2_5, [
        ("mic", ""), (heard("a b"), "speech.started t1, barge-in, speech.joined t1, transcript.extended t1 a b"),
        (11, "final t1, silent t1"), (heard("a"), ""), (say("c"), "speech.joined t2, start r3, text c"),
        (TC, "bill r3 10, transcript.extended t2 a, final t2, completed r3 inferred"),
    ]),
    "where turns are marked they are further words of that turn": (V3_8, [
        *SPOKEN, (heard("a b"), "transcript.extended t1 a b"),
        (11, "final t1, silent t1"), (heard("a"), ""), (say("c"), "start r2, text c"),
        (TC, "bill r2 10, transcript.revised t1 a b a, final t1, completed r2 inferred"),
    ]),
    "other words after a stall are a new turn": (V2_5, [
        (heard(" Hi you"), "speech.started t1, barge-in, speech.joined t1, transcript.extended t1 Hi you"),
        (55, "final t1, silent t1"), (heard(" Hi"), ""),
        (heard(" there"), "speech.started t2, barge-in, speech.joined t2, transcript.extended t2 Hi there"),
        (10, "final t2, silent t2")]),
    "voice detection takes no commit": (V3_8, [("commit C", "input.rejected C")]),
    "input from tools is input": (V3_8, [
        *ASKED, ({"usageMetadata": {"promptTokenCount": 10, "toolUsePromptTokenCount": 5}}, "bill r1 15")]),
    "a transcript that trails the reply shows that it was to speech": (V2_5, [
        ("mic", ""), ("ask A", ""), (1, ""), (say("a"), "joined A, speech.joined t1, start r2 A, text a"),
        (heard(" Hi"), "transcript.extended t1 Hi"), (TC, "bill r2 10, final t1, completed r2 t1 inferred"),
        (2.9, ""), (0.2, "silent A r2")]),
    "words that cut a reply are not those that it answered": (V2_5, [
        ("mic", ""), (say("a"), "speech.joined t1, start r2, text a"), (INT, "barge-in"),
        (heard("Stop"), "speech.started t3, speech.joined t3, transcript.extended t3 Stop")]),
    "a piece after the next turn has ended is that one's": (V3_8, [
        *SPOKEN, (say("a"), "start r2 t1, text a"), (heard("Hi"), "transcript.extended t1 Hi"),
        (START, "speech.started t3, barge-in"), (STOP, "speech.stopped t3, speech.joined t3"),
        (heard(" you"), "transcript.extended t3 you")]),
    "nothing is given up while the caller speaks": (V3_8, [("ask A", ""), SPOKEN[0], (60, "")]),
    "filler ends once the result has had time to arrive": (V3_8, [
        *FILLER, (0.98, ""), (0.01, "completed r1 A"), (10, "unconfirmed f1, silent f1")]),
    "a result that is sent into a cut turn leaves it whole": (V3_8, [
        *ASKED, (calls("f1"), "call.assembled f1"), (INT, "barge-in"), ("result f1", ""),
        (TC, "bill r1 10, completed r1 A")]),
    "causes that are carried to no reply are given up": (V3_8, [
        ("ask A", ""), (THOUGHT, "joined A, start r1 A, reasoning Hm"), (INT, "barge-in"),
        (TC, "bill r1 10, interrupted r1 A not-final"), (10, "silent A+r1"), (60, ""),
        ("ask B", ""), (say("b"), "unconfirmed B, start r2 B, text b")]),
    "a cut that has shown nothing and has no bill is no response": (V3_8, [
        ("ask A", ""), (INT, "barge-in"), (content(turnComplete=True), ""),
        (say("a"), "joined A, start r1 A, text a")]),
    "a gateway's error fails nothing while a reply is under way, or none is owed": (V2_5, [
        ({"error": {"status": "INTERNAL"}}, "provider.error"), *ASKED, ("ask B", ""),
        ({"error": {"status": "INTERNAL"}}, "provider.error")]),
    "a warning with no time left is for now": (V3_8, [(2, ""), ({"goAway": {"timeLeft": "soon"}}, "expiring 2")]),
    "a tool call frame with no calls is a broken call": (V3_8, [
        ("ask A", ""), ({"toolCall": {}}, "joined A, start r1 A, call.rejected")]),
    "a place that was kept is given up when speech is marked": (V3_8, [
        (say("a"), "speech.joined t1, start r2, text a"),
        (START, "speech.abandoned t1, speech.started t3, barge-in")]),
    "a reason that means no harm fails nothing": (V3_8, [
        *ASKED, (end(turnCompleteReason="NEED_MORE_INPUT"), "bill r1 10, completed r1 A"),
        (say("b"), ""), (AUDIO, "speech.joined t2, start r3, text b, audio r3"),
        (end(turnCompleteReason="TURN_COMPLETE_REASON_UNSPECIFIED"), "bill r3 10, completed r3 inferred")]),
    "the closing of a calling turn is still expected after a silence": (CASCADE, [
        *CALLED, ("result f1", "completed r1 A"), (10, "unconfirmed f1, silent f1"), (TC, "bill r1 10")]),
    "a piece that goes on from the last is not the next turn's": (V3_8, [
        *SPOKEN, (START, "speech.started t2, barge-in"), (STOP, "speech.stopped t2, speech.joined t2"),
        (heard(" Hi"), "transcript.extended t1 Hi")]),
    "handles and warnings": (V3_8, [
        ({"sessionResumptionUpdate": {"resumable": False}}, ""),
        ({"sessionResumptionUpdate": {"newHandle": "h"}}, "connection.resumption_point"),
        (2, ""), ({"goAway": {"timeLeft": "1.5s"}}, "expiring 3.5")]),
    "a gateway's error fails the prompt": (V3_8, [
        ("ask A", ""), ({"error": {"status": "INTERNAL"}}, "provider.error, joined A, failed A"), (60, "")]),
}
# fmt: on


@pytest.mark.parametrize("name", TABLES)
def test_table(name):
    model, rows = TABLES[name]
    play(Bench(model), rows)


def test_push_to_talk():
    rows = [
        ("commit C", "input.rejected C"),
        ("tell X", ""),
        ("mic", "speech.started t1"),
        (START, ""),
        ("commit D", "speech.stopped t1, joined D"),
        (heard("Hi"), "joined X, speech.joined t1, transcript.extended t1 Hi"),
        (say("a"), "start r2 D, text a"),
        (TC, "bill r2 10, final t1, completed r2 D"),
    ]
    play(Bench(V3_8, turn_detection=None), rows)


@pytest.mark.parametrize(("status", "then"), [("UNAVAILABLE", "redial"), ("INVALID_ARGUMENT", "give_up")])
def test_a_gateways_error_during_the_handshake(status, then):
    play(Bench(V3_8, ready=False), [({"error": {"status": status}}, f"provider.error, {then}")])


def test_a_thought_and_the_words_after_it_are_two_parts():
    adapter = Bench(V3_8).adapter
    for frame in (THOUGHT, say("a"), THOUGHT, say("b")):
        adapter.receive(json.dumps(frame).encode())
    assert [event.part for event in adapter.events if isinstance(event, ev.TextGenerated)] == [0, 1, 0, 1]


def test_the_result_of_another_connections_call_waits_for_the_reply_that_it_would_cut():
    play(Bench(V3_8), [*ASKED, ("result f9", "held"), (TC, "bill r1 10, completed r1 A"), ("result f9", "")])


def test_the_rest_of_a_turn_that_was_given_up_answers_nothing():
    play(bench := Bench(V2_5), ASKED)
    bench.adapter.abandon(Problem("reply_timeout"))
    rows = [
        ("ask B", "failed r1 A inferred"),
        (say("a"), "start r2, text a"),
        (TC, "bill r1 10, completed r2 inferred"),
    ]
    play(bench, [*rows, (say("b"), "unconfirmed B, start r3 B, text b")])


@pytest.mark.parametrize(("seconds", "answers", "later"), [(2, "t1+B", ""), (0.1, "t1", "silent B r2")])
def test_a_text_that_has_arrived_and_cut_nothing_was_merged_into_the_reply(seconds, answers, later):
    overlapping = [*SPOKEN, (heard("s"), "transcript.extended t1 s"), (3.5, ""), ("ask B", "")]
    reply = [(say("a"), "unconfirmed B, start r2 t1, text a"), (seconds, ""), (GC, "")]
    over = (TC, f"bill r2 10, final t1, completed r2 {answers} inferred")
    play(Bench(V3_8), [*overlapping, *reply, over, (20, later)])


@pytest.mark.parametrize("piece", [" way", ".", "です"])
def test_a_piece_of_transcript_behind_the_end_of_its_turn_does_not_take_the_next_answer(piece):
    late = [(TC, "bill r1 10, completed r1 A"), (say(piece), "")]
    play(Bench(V3_8), [*ASKED, *late, ("ask B", ""), (say(" b"), "joined B, start r2 B, text b")])


def test_words_with_no_prompt_are_a_reply_once_their_audio_follows():
    rows = [(TC, "bill r1 10, completed r1 A"), (say("Also"), ""), (say(" this"), "")]
    play(Bench(V3_8, transcription=False), [*ASKED, *rows, (AUDIO, "start r2, text Also this, audio r2")])
