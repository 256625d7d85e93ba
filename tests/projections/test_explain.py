from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.values import Message, Problem
from turnlog.projections.explain import explain

OPENED = (0, ev.ConnectionOpened())


def told(*timed):
    return {each.id: each for each in explain(Record(seq, at, event) for seq, (at, event) in enumerate(timed))}


def stages(explanation):
    return [(stage.kind, stage.waited_on, stage.seconds) for stage in explanation.stages]


def queued(at, id="q"):
    return at, ev.InputQueued(id, Message("user", "Weather?"), respond=True)


def asked(at, id="q"):
    return [(at, ev.InputSent(id)), (at, ev.InputJoined(id)), (at, ev.ReplyRequested((id,)))]


def answered(at, response, *causes):
    """It starts, is silent for half a second, and speaks for one."""
    return [
        (at, ev.ResponseStarted(response, causes)),
        (at + 0.5, ev.TextGenerated(response, "Sunny.")),
        (at + 1.5, ev.ResponseEnded(response, "completed", causes)),
    ]


def called(at, *calls):
    return [
        (at, ev.ResponseStarted("r1", ("q",))),
        *[(at, ev.CallAssembled("r1", call, f"tool_{call}", {"city": "Oslo"})) for call in calls],
        (at, ev.ResponseEnded("r1", "completed", ("q",))),
    ]


def test_a_plain_turn():
    question = told(OPENED, queued(1), *asked(1), *answered(3, "r1", "q"))["q"]
    assert (question.kind, question.subject, question.since, question.seconds) == ("input", "Weather?", 1, 3.5)
    assert stages(question) == [
        ("provider", "the provider to start a response", 2),
        ("first_output", "the first output of r1", 0.5),
        ("generation", "the end of r1", 1),
    ]
    assert [(stage.seq, stage.start) for stage in question.stages] == [(4, 1), (5, 3), (6, 3.5)]
    assert (question.reply.status, question.reply.text) == ("answered", "Sunny.")
    assert (question.settled_by.seq, question.settled_by.event.type) == (7, "response.ended")


def test_a_quick_tools_result_waits_for_the_slow_one():
    call = told(
        OPENED,
        queued(0),
        *asked(0),
        *called(1, "a", "b"),
        (1, ev.ToolStarted("a")),
        (1, ev.ToolStarted("b")),
        (2, ev.ToolFinished("a", "tool_a", "ok", 1)),
        (2, ev.InputSent("a")),
        (9, ev.ToolFinished("b", "tool_b", "ok", 2)),
        (9, ev.InputSent("b")),
        (9, ev.ReplyRequested(("a", "b"))),
        *answered(9, "r2", "a", "b"),
    )
    assert stages(call["q"])[1:3] == [
        ("tool", "the tool tool_a and the tool tool_b", 1),
        ("tool", "the tool tool_b", 7),
    ]
    assert stages(call["a"])[:2] == [("tool", "the tool tool_a", 1), ("tool", "the tool tool_b", 7)]
    assert call["a"].subject == 'tool_a({"city":"Oslo"})'
    assert call["q"].settled_by == call["a"].settled_by == call["b"].settled_by


def test_an_approval_that_nobody_gave_is_still_owed():
    call = told(
        OPENED,
        queued(0),
        *asked(0),
        *called(1, "a"),
        (1, ev.ApprovalRequested("a", "tool_a", {})),
        (31, ev.ResumptionPointSaved()),
    )
    assert stages(call["q"])[-1] == ("approval", "approval of tool_a", 30)
    assert (call["q"].seconds, call["q"].reply, call["q"].settled_by) == (31, None, None)


def test_a_drop_in_mid_reply():
    question = told(
        OPENED,
        queued(0),
        *asked(0),
        *answered(0, "r1", "q")[:2],
        (1, ev.ResponseEnded("r1", "lost", ("q",), final=False)),
        (1, ev.ConnectionDropped("closed", Problem("1006"))),
        (5, ev.ConnectionOpened()),
        (5, ev.ReplyRequested(("q",))),
        *answered(5, "r2", "q"),
    )["q"]
    assert stages(question)[2:4] == [
        ("connection", "a new connection (1006)", 4),
        ("first_output", "the first output of r2", 0.5),
    ]
    assert sum(stage.seconds for stage in question.stages) == question.seconds == 6.5


def test_a_request_waits_behind_another_reply():
    start, text, end = answered(0, "r1")
    call = told(OPENED, start, text, queued(1), *asked(1)[:2], end, (1.5, ev.ReplyRequested(("q",))))
    assert call["r1"].kind == "response" and call["r1"].subject == "Sunny."
    assert stages(call["q"]) == [
        ("outbox", "the end of r1, before a reply could be requested", 0.5),
        ("provider", "the provider to start a response", 0),
    ]


def test_a_response_that_shows_only_at_its_end_what_it_answered():
    start, text, _ = answered(0, "r1")
    question = told(OPENED, start, text, queued(1), *asked(1), (4, ev.ResponseEnded("r1", "completed", ("q",))))["q"]
    assert stages(question) == [("provider", "the provider, which is busy with r1", 3)]
    assert question.reply.response_ids == ("r1",)


def test_speech_that_the_provider_never_answers_times_out():
    error = Problem("reply_timeout", "no progress")
    turn = told(
        OPENED,
        (1, ev.SpeechStarted("t", expects_reply=True)),
        (3, ev.SpeechStopped("t")),
        (3, ev.SpeechJoined("t")),
        (4, ev.TranscriptEnded("t", "final", "Hello?")),
        (63, ev.ReplyGivenUp(("t",), "timed_out", error)),
    )["t"]
    assert stages(turn) == [
        ("speech", "the user to stop speaking", 2),
        ("provider", "the provider to start a response", 60),
    ]
    assert (turn.subject, turn.reply.status, turn.reply.error) == ("Hello?", "timed_out", error)


def test_guardrails_on_the_input_and_on_the_reply():
    question = told(
        OPENED,
        (0, ev.HeldForCheck("q")),
        queued(0),
        (2, ev.Released("q")),
        *asked(2),
        (2, ev.HeldForCheck("r1")),
        *answered(2, "r1", "q"),
        (6.5, ev.Released("r1")),
    )["q"]
    assert stages(question)[0] == ("guardrail", "a guardrail's verdict on q", 2)
    assert stages(question)[-1] == ("guardrail", "a guardrail's verdict on the reply", 3)
    assert question.settled_by.event.type == "guardrail.released"


def test_reasoning_is_not_yet_output():
    start, text, end = answered(0, "r1", "q")
    thought = (0.1, ev.TextGenerated("r1", "Hmm.", channel="reasoning"))
    question = told(OPENED, queued(0), *asked(0), start, thought, text, end)["q"]
    assert stages(question)[0] == ("first_output", "the first output of r1", 0.5)


def test_a_call_that_ends_before_it_connects():
    question = told(queued(0), (4, ev.SessionEnded("closed")))["q"]
    assert stages(question) == [("connection", "the first connection", 4)]
    assert (question.reply.status, question.settled_by.event.type) == ("closed", "session.ended")


def test_a_tool_that_has_yet_to_start_is_not_said_to_run():
    call = WrittenCall()
    response = call.model_begins(asked := call.user_types("Pay"), after=0)
    call.add(ev.CallAssembled(response, "c", "pay", {}), ev.ResponseEnded(response, "completed", (asked,)))
    call.add(1, ev.ToolStarted("c"), 1, ev.ToolFinished("c", "pay", "ok", None))
    stages = explain(turnlog.replay(call.log).records())[0].stages
    assert [stage.waited_on for stage in stages[:2]] == ["the tool pay to start", "the tool pay"]


def test_a_message_that_waits_to_be_sent():
    explained = told(OPENED, queued(1), *asked(3), *answered(3, "r1", "q"))["q"]
    assert stages(explained)[0] == ("outbox", "its turn to be sent", 2)
