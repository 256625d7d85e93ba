"""What the ledger adds to an event or passes over, and what that does to the replies that are owed."""

import pytest
from msgspec import Struct, StructMeta
from written_call import WrittenCall

from turnlog.core import limits
from turnlog.core.log import events as ev
from turnlog.core.log import records, values
from turnlog.core.log.values import Commit, Message, Problem, Request
from turnlog.projections import entries, explain, latency, obligations, silences, stages, usage

ODD = Problem("odd")
CALLED = [ev.ResponseStarted("r", ("in_2",)), ev.CallAssembled("r", "c", "f", {})]
ENDED = ev.ResponseEnded("r", "completed", ("in_2",))
FINISHED = ev.ToolFinished("c", "f", "ok", 1)
VOIDED = ev.CallVoided("c", "interrupted")


def asked(*events, content=None):
    """A call whose first input, `in_2`, is owed a reply."""
    call = WrittenCall()
    call.add(ev.InputSent(call.ledger.queue(content or Message("user", "Hi"), True)), *events)
    call.ledger.log.fresh.clear()
    return call


def logged(call):
    return [record.event for record in call.ledger.log.fresh]


def outcome(call, id="in_2"):
    reply = call.ledger.conversation.obligations.settled.get(id)
    return reply and (reply.status, reply.error)


@pytest.mark.parametrize(
    ("before", "event", "added"),
    [
        (CALLED, CALLED[1], []),
        (CALLED, VOIDED, [VOIDED]),
        ([*CALLED, FINISHED], VOIDED, [VOIDED, ev.InputDiscarded("c", "the provider voided the call")]),
        ([*CALLED, VOIDED], VOIDED, []),
        ([], VOIDED, []),
    ],
)
def test_a_call_is_made_and_voided_once(before, event, added):
    (call := asked(*before)).add(event)
    assert logged(call) == added


def test_a_call_id_that_is_used_again_is_a_further_round_and_wants_its_result():
    call = asked(*CALLED, VOIDED, FINISHED, ENDED)
    assert call.ledger.awaited_calls() == []
    call.add(ev.ResponseStarted("s"), ev.CallAssembled("s", "c", "f", {}))
    assert call.ledger.awaited_calls() == ["c"]
    assert (call.ledger.paused_responses(), [*call.ledger.rounds.in_a_row]) == ({"s"}, ["r", "s"])


def test_a_voided_call_is_not_awaited_though_it_runs():
    assert asked(*CALLED, VOIDED).ledger.awaited_calls() == []


def test_only_a_known_call_of_the_providers_is_hosted():
    rounds = asked(*CALLED, ev.CallAssembled("r", "h", "f", {}, hosted=True)).ledger.rounds
    assert [rounds.is_hosted(id) for id in ("h", "c", "unknown")] == [True, False, False]


@pytest.mark.parametrize(("steps", "status"), [([], "unknown"), ([ev.ApprovalRequested("c", "f", {})], "not_run")])
def test_a_drop_ends_a_hosted_call(steps, status):
    (call := asked(CALLED[0], ev.CallAssembled("r", "c", "f", {}, hosted=True), *steps)).drop()
    [result] = [event for event in logged(call) if isinstance(event, ev.ToolFinished)]
    assert (result.status, [*result.output]) == (status, ["error"])


def test_a_call_that_the_session_ends_in_has_an_error_for_its_result():
    assert logged(asked(*CALLED).end())[0] == ev.ToolFinished(
        "c", "f", "not_run", {"error": "The session ended first."}
    )


def test_a_commit_that_a_drop_cuts_off_stands_for_the_turn_that_was_open():
    (call := asked(ev.SpeechStarted("t"), content=Commit())).drop()
    assert logged(call)[0] == ev.InputJoined("in_2", confirmed=False, turn_id="t")
    assert outcome(call)[0] == "lost"


def test_a_drop_loses_the_reply_to_a_turn_that_ended_with_no_words():
    call = asked(ev.SpeechStarted("t", True), ev.SpeechJoined("t"), ev.TranscriptEnded("t", "failed"))
    call.drop()
    assert (outcome(call, "t")[0], outcome(call)) == ("lost", None)


def test_a_turn_that_never_joined_is_only_abandoned_by_a_drop():
    (call := asked(ev.SpeechStarted("t"))).drop()
    assert logged(call)[:-1] == [ev.SpeechAbandoned("t")]


@pytest.mark.parametrize(
    ("id", "is_input"), [("in_2", True), ("in_4", False), ("2", False), ("in_x", False), (2, False)]
)
def test_an_input_id_is_one_that_the_log_could_have_given(id, is_input):
    assert asked().ledger.is_input(id) == is_input


def test_the_oldest_images_go_once_they_are_delivered_and_too_many(monkeypatch):
    monkeypatch.setattr(limits, "SEEDABLE_IMAGE_BYTES", 2)
    call = WrittenCall()
    for data in (b"a", b"b", b"c", b"d"):
        id = call.ledger.queue(Message("user", "", (call.ledger.store_image(data, "image/png"),)), False)
        call.add(*[ev.InputJoined(id)] * (data != b"a"))
    assert [*call.ledger.images.kept.values()] == [b"a", b"d"]


def test_an_attached_call_remembers_its_newest_frames():
    past = asked(ev.FramesRead(tuple(map(str, range(1001))))).ledger.connections
    assert [*past.frames_read] == [*map(str, range(1, 1001))]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([*CALLED, VOIDED, ENDED], ("interrupted", None)),
        ([*CALLED, ev.CallVoided("c", "blocked"), ENDED], ("silent", None)),
        ([*CALLED, ev.InputRejected("c", ODD), ENDED], ("refused", ODD)),
        ([*CALLED, VOIDED, ev.ResponseEnded("r", "incomplete", ("in_2",), error=ODD)], ("interrupted", ODD)),
        ([CALLED[0], ev.ResponseStarted("s"), ev.CallAssembled("s", "c", "f", {}), VOIDED, ENDED], ("silent", None)),
        ([*CALLED, ENDED, ev.ReplyGivenUp(("in_2",), "silent"), ev.Blocked("r", ODD)], ("blocked", ODD)),
    ],
)
def test_a_response_of_calls_alone_fares_as_they_do(events, expected):
    assert outcome(asked(*events)) == expected


@pytest.mark.parametrize(
    ("answers", "end", "owed"),
    [
        (("in_2",), ev.ResponseEnded("r", "failed", ("in_2",), error=ODD), ["s"]),
        (("in_2",), ENDED, []),
        (("in_2", "t"), ev.ResponseEnded("r", "failed", ("in_2",), error=ODD), ["t"]),
    ],
)
def test_speech_that_outlives_failed_work_is_a_reply_of_its_own(answers, end, owed):
    call = asked(*[ev.SpeechStarted("t", True)] * ("t" in answers), CALLED[0], ev.ResponseStarted("s", answers), end)
    assert [*call.ledger.conversation.causes()] == owed


@pytest.mark.parametrize(("status", "owed"), [("failed", ["s"]), ("interrupted", [])])
def test_so_is_speech_that_outlives_a_failed_call(status, owed):
    call = asked(*CALLED, ENDED, ev.ResponseStarted("s", ("c",)), ev.CallVoided("c", status))
    assert [*call.ledger.conversation.causes()] == owed


@pytest.mark.parametrize(
    ("request_", "was_cut", "status"),
    [
        (Request(words="Hi", interruptible=False), True, "interrupted"),
        (Request(words="Hi", interruptible=False), False, "silent"),
        (Request(words="Hi"), True, "silent"),
    ],
)
def test_words_that_had_to_be_heard_stay_interrupted_if_nothing_follows(request_, was_cut, status):
    cut = [CALLED[0], ev.ResponseEnded("r", "interrupted", ("in_2",), final=False)] * was_cut
    assert outcome(asked(*cut, ev.ReplyGivenUp(("in_2",), "silent"), content=request_))[0] == status


@pytest.mark.parametrize(
    ("request_", "status", "needs_audio"),
    [
        (Request(words="Hi", given=True), "lost", []),
        (Request(words="Hi", given=True, interruptible=False), None, [True]),
        (Request(words="Hi", interruptible=False), None, [False]),
    ],
)
def test_given_audio_goes_with_its_process(request_, status, needs_audio):
    call = asked(ev.ConnectionDropped("crash"), content=request_)
    assert (outcome(call) or [None])[0] == status
    assert [debt.needs_audio for debt in call.ledger.conversation.obligations.owed] == needs_audio


@pytest.mark.parametrize("request_", [Request(words="Hi"), Request(words="Hi", interruptible=False)])
def test_a_direction_whose_tool_is_running_goes_on_waiting_for_that(request_):
    call = asked(*CALLED, ENDED, ev.ConnectionDropped("crash"), content=request_)
    assert [*call.ledger.conversation.causes()] == ["c"]


def test_a_blocked_result_is_replaced_only_while_it_waits():
    call = asked(*CALLED, FINISHED, ev.InputSent("c"), ev.Blocked("c", ODD))
    assert "c" not in call.ledger.outbox.waiting


def test_nothing_is_given_up_for_a_response_that_nothing_waits_on():
    (call := asked(ev.ResponseStarted("r", ("in_2",)), ENDED)).ledger.give_up_on("r", "interrupted")
    assert logged(call) == []


def test_a_rejected_call_keeps_its_name_for_its_result():
    (call := asked(CALLED[0])).add(ev.CallRejected("r", ODD, "c", "f"))
    assert logged(call)[-1].name == "f"


def test_words_that_had_to_be_heard_and_were_cut_before_their_end_are_interrupted():
    call = asked(
        CALLED[0], ev.TextGenerated("r", "Hi"), ev.PlaybackCut("r", 0, 0), ENDED, content=Request(interruptible=False)
    )
    assert outcome(call) == ("interrupted", None)


def test_audio_that_was_given_again_is_needed_no_more():
    request = Request(words="Hi", given=True, interruptible=False)
    call = asked(ev.ConnectionDropped("crash"), ev.ResponseStarted("g", ("in_2",), given=True), content=request)
    assert [debt.needs_audio for debt in call.ledger.conversation.obligations.owed] == [False]


@pytest.mark.parametrize(
    "module", [ev, values, entries, obligations, explain, latency, silences, stages, usage, records]
)
def test_nothing_that_an_app_is_given_can_be_changed(module):
    kinds = [
        kind
        for name, kind in vars(module).items()
        if isinstance(kind, StructMeta) and name[0] != "_" and kind is not Struct
    ]
    assert kinds and [kind for kind in kinds if not kind.__struct_config__.frozen] == []


def test_failed_work_does_not_make_a_reply_of_speech_that_was_for_something_settled():
    call = asked(ev.SpeechStarted("t", True), ev.ResponseStarted("s", ("t",)), ev.ReplyGivenUp(("t",), "interrupted"))
    call.add(CALLED[0], ev.ResponseEnded("r", "failed", ("in_2",), error=ODD))
    assert [*call.ledger.conversation.causes()] == []


def test_the_end_of_the_session_does_not_stop_a_hosted_call():
    call = asked(CALLED[0], ev.CallAssembled("r", "c", "f", {}, hosted=True), ev.ToolStarted("c"))
    assert logged(call.end())[0].status == "unknown"


def test_a_cause_that_is_owed_again_is_no_longer_settled():
    call = asked(*CALLED, VOIDED, ENDED)
    assert outcome(call, "c")
    call.add(ev.ReplyWanted("c"))
    assert outcome(call, "c") is None


def test_a_reply_is_no_guess_unless_it_says_so():
    assert not obligations.Reply("none").inferred
