"""The adapter alone: frames, sends and seconds in; events and frames out.

A row is a step and what it must yield, as short lines. Made-up ids lose their numbers: `speech1`, `turn1`, `speech2`.
"""

import pytest
from live_support import (
    DONE,
    IDLE,
    PAUSED,
    SPEAKING,
    TOLD,
    VOICE,
    WORKING,
    Bench,
    asks,
    backend,
    calls,
    check,
    delegates,
    error,
    hears,
    interrupts,
    receipt,
    returns,
    says,
    types,
)

from turnlog.core.log.values import Problem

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
    "silenced filler is not taken for the answer in mid-sentence": [
        *WORKING,
        (says("Let me ask", 0), ["start speech1", "speech1 'Let me ask'"]),
        (interrupts, ["> instructions.append"]),
        DONE,
        ([says(" Ann.", 200), says(" and so.", 400)], ["speech1 ' Ann.'", "speech1 ' and so.'"]),
        (says(" Yes.", 600), ["interrupted speech1: ", "start speech2", "speech2 ' Yes.'"]),
    ],
    "nor before its work is done, nor for a caller who is still speaking": [
        *WORKING,
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        (says(" So.", 200), ["speech1 ' So.'"]),
        ([hears("No", 400), says(" Now.", 400)], ["speech.started", "turn1 'No'", "speech1 ' Now.'"]),
    ],
    "a silenced answer runs on though more is due": [
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        ([delegates("r"), backend("completed", "r"), says(" So.", 200)], ["start r", "over r: ", "speech1 ' So.'"]),
    ],
    "silenced filler that nothing follows is an interrupted answer": [
        *WORKING,
        SPEAKING,
        (interrupts, ["> instructions.append"]),
        DONE,
        (6.1, ["interrupted speech1: ", "interrupted a: speech1", "interrupted r: speech1"]),
    ],
    "the voice talks on over the caller, until it pauses": [
        SPEAKING,
        ([hears("Stop", 100), hears(" it", 1800)], ["speech.started", "turn1 'Stop'", "turn1 ' it'"]),
        (says(" And", 700), ["speech1 ' And'"]),
        (says(" so", 1500), ["interrupted speech1: ", "start speech2", "speech2 ' so'"]),
    ],
    "once the caller is done, a short gap begins the answer": [
        SPEAKING,
        ([hears("No", 100), says(" and", 300)], ["speech.started", "turn1 'No'", "speech1 ' and'"]),
        (says(" so", 700), ["interrupted speech1: ", "start speech2", "speech2 ' so'"]),
    ],
    "and so does a capital": [
        SPEAKING,
        (hears("No", 100), ["speech.started", "turn1 'No'"]),
        (says("Okay", 300), ["interrupted speech1: ", "start speech2", "speech2 'Okay'"]),
    ],
    "speech that goes on long after the caller's answers them": [
        SPEAKING,
        (hears("Hm", 100), ["speech.started", "turn1 'Hm'"]),
        ([says(" a", at) for at in range(200, 1800, 200)], ["speech1 ' a'"] * 8),
        (11, ["transcript.ended", "completed speech1: turn1"]),
    ],
    "speech about a turn that is then delegated was filler": [
        (
            [hears("Why?", 0), says("Well.", 400)],
            ["speech.started", "turn1 'Why?'", "start speech1", "speech1 'Well.'"],
        ),
        ([delegates("r"), backend("completed", "r")], ["start r", "over r: turn1"]),
        ([says(" So.", 600), 2.1], ["speech1 ' So.'", "transcript.ended", "completed speech1: turn1 r"]),
    ],
    "filler has its pause counted from the end of the work": [
        *WORKING,
        SPEAKING,
        (1.5, []),
        DONE,
        ([1.5, says(" Yes.", 3000)], ["speech1 ' Yes.'"]),
    ],
    "what is due is not given up while the voice speaks": [
        SPEAKING,
        ([delegates("r"), backend("completed", "r")], ["start r", "over r: "]),
        ([1.5, VOICE] * 5, ["audio speech1"] * 5),
        (5.9, ["completed speech1: "]),
        (0.2, ["silent r: speech1"]),
    ],
    "a space is part of a turn, and begins none": [
        (hears(" ", 0), []),
        ([hears("Hi", 0), hears(" ", 200)], ["speech.started", "turn1 'Hi'", "turn1 ' '"]),
    ],
    "words after a delegation are a new turn": [
        ([hears("Why?", 0), delegates("r") | {"offset_ms": 300}], ["speech.started", "turn1 'Why?'", "start r"]),
        (hears("Well?", 400), ["transcript.ended", "speech.started", "turn2 'Well?'"]),
    ],
    "a turn that was given up is not what later work is for": [
        ([hears("Why?", 0), 6.1], ["speech.started", "turn1 'Why?'", "transcript.ended", "silent turn1: "]),
        ([delegates("r"), backend("completed", "r")], ["start r", "over r: "]),
    ],
    "nor is one that was answered": [
        ([hears("Why?", 0), says("So.", 400)], ["speech.started", "turn1 'Why?'", "start speech1", "speech1 'So.'"]),
        (3, ["transcript.ended", "completed speech1: turn1"]),
        ([delegates("r"), backend("completed", "r")], ["start r", "over r: "]),
    ],
    "a closing mark that trails the caller's words begins no new speech": [
        (says("Well", 0), ["start speech1", "speech1 'Well'"]),
        ([hears("No", 100), says(".", 1000)], ["speech.started", "turn1 'No'", "speech1 '.'"]),
    ],
    "seconds are a running total": [
        ({"type": "session.usage.updated", "usage": {"seconds": 15}}, ["billed 15 s"]),
        ({"type": "session.closed", "reason": "expired", "usage": {"seconds": 18}}, ["billed 3 s", "redial"]),
    ],
}


@pytest.mark.parametrize("name", TABLES)
def test_frames_in_events_out(name):
    check(Bench(), TABLES[name])


def test_speech_ahead_of_a_commentarys_receipt_does_not_answer_it():
    rows = [
        ([delegates(None, target="client"), 0.4], ["start work_for_d", "call.assembled", "completed work_for_d: "]),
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
