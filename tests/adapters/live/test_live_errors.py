"""Errors, refusals and ends, and what an attached call had begun before we came to it."""

import pytest
from live_support import (
    DONE,
    IDLE,
    PAUSED,
    SPEAKING,
    STARTED,
    TOLD,
    WORKING,
    Bench,
    asks,
    backend,
    calls,
    check,
    delegates,
    error,
    flushes,
    hears,
    receipt,
    requests,
    returns,
    says,
    types,
)

from turnlog.core.adapter import Failed
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem, Request

BARRIER = "function_call_outputs_required"
CAME_BACK = [ev.FramesRead(("old",))]
HAD_ASKED = [*CAME_BACK, ev.InputQueued("a", Request(), respond=True), ev.ReplyRequested(("a",))]
UNDER_WAY = [*CAME_BACK, ev.ResponseStarted("r", ("a",), backend=True)]
WORKED_ON = [*UNDER_WAY, ev.ResponseEnded("r", "completed", ("a",), final=False)]
ASKED = (asks("a"), ["> create"])


def abandons(adapter):
    adapter.abandon(Problem("late"))


def fails(code):
    return {
        "type": "response.event",
        "event": {"type": "response.failed", "response": {"id": "r", "error": {"code": code}}},
    }


TABLES = {
    "a refused request is given up, and the next may go": [
        ASKED,
        ([error("odd", "$ask"), asks("b")], ["refused a: ", "> create"]),
    ],
    "so is one that an unnamed error follows, and no work": [ASKED, ([error("odd"), 1.9], []), (0.2, ["refused a: "])],
    "an unnamed error with nothing under way is passed over": [([error("odd"), error("handoff incomplete"), 3], [])],
    "nor is it the request's if it has a parameter, an echo or the code of another send": [
        ASKED,
        ([error("odd", param="x"), error("odd", "other"), error("input_audio_bad"), error("invalid_value"), 3], []),
        ([error(code) for code in ("unknown_parameter", "immutable_field", "call_output", "session_closed")], []),
        (3, []),
    ],
    "a barrier that names no request is the one's that a call crossed": [
        ASKED,
        ([delegates("r", "other"), calls("c")], ["start r", "call.assembled"]),
        (error(BARRIER), ["reply.request_lapsed"]),
    ],
    "and otherwise an earlier one's": [ASKED, ([error(BARRIER), 3], []), (error(BARRIER, "$ask"), ["redial"])],
    "a refusal for its content is the message's, and not the speech's": [
        SPEAKING,
        ([types("a"), error("content_filter", "$item")], ["> item.create", "> update", "input.rejected"]),
    ],
    "or the request's": [ASKED, (error("content_filter", "$ask"), ["refused a: "])],
    "a request that a call crossed can be refused for another reason": [
        ASKED,
        ([delegates("r", "other"), calls("c")], ["start r", "call.assembled"]),
        (error("odd", "$ask"), ["refused a: "]),
    ],
    "a barrier with no request is passed over": [*WORKING, ([error(BARRIER), 3], [])],
    "an incomplete handoff ends the work at once": [
        *WORKING,
        (error("odd", message="Handoff incomplete."), ["failed r: a"]),
    ],
    "moderation may be named only in the message": [
        SPEAKING,
        (error("odd", message="Stopped by moderation."), ["failed speech1: "]),
    ],
    "a refused result is not taken for a receipt": [
        *PAUSED,
        ([returns("c"), error("invalid_value", "$result"), 4], ["> item.create", "> update"]),
    ],
    "the voice is not told a text that the backend refused": [
        SPEAKING,
        ([types("a"), error("odd", "$item")], ["> item.create", "> update", "input.rejected"]),
        ([2.1, flushes], ["completed speech1: "]),
    ],
    "work that failed takes with it the turn that it was for": [
        ([hears("Why", 0), delegates("r")], ["speech.started", "turn1 'Why'", "start r"]),
        (backend("failed", "r"), ["failed r: turn1", "transcript.ended"]),
    ],
    "but not a later one": [
        *WORKING,
        ([hears("Why", 0), backend("failed", "r")], ["speech.started", "turn1 'Why'", "failed r: a"]),
    ],
    "an overload is asked for again": [
        *WORKING,
        (fails("server_overloaded"), ["over r: a"]),
        (0.5, ["reply.request_lapsed"]),
    ],
    "a continuation that failed leaves nothing to continue": [
        *PAUSED,
        ([returns("c"), asks("c"), receipt()], ["> item.create", "> update", "> create", "joined c"]),
        ([backend("created", "s"), backend("failed", "s"), flushes], ["start s", "failed s: c"]),
    ],
    "work that was given up goes on once, as work of its own": [
        *WORKING,
        (
            [abandons, calls("c"), backend("completed", "r")],
            ["failed r: a", "start r", "call.assembled", "completed r: "],
        ),
        (backend("output_text.delta", delta="Hm"), []),
    ],
    "a request that was given up holds up no other": [ASKED, ([abandons, asks("b")], ["> create"])],
    "nor is a round that was given up continued": [
        *PAUSED,
        ([returns("c"), abandons, flushes], ["> item.create", "> update"]),
    ],
    "results that nobody awaits are continued all the same": [
        *PAUSED,
        ([returns("c"), flushes], ["> item.create", "> update", "> create"]),
    ],
    "an error may name its send beside itself": [ASKED, (error("odd") | {"client_event_id": "$ask"}, ["refused a: "])],
    "an incomplete response has failed": [*WORKING, (backend("incomplete", "r"), ["failed r: a"])],
    "a call with no id is not waited for": [
        *WORKING,
        (backend("output_item.done", item={"type": "function_call", "name": "f"}), ["call.rejected"]),
        ([backend("completed", "r"), asks("b")], ["completed r: a", "> create"]),
    ],
    "pieces of another item are no call's": [
        *WORKING,
        (backend("output_item.added", item={"type": "message", "id": "m"}), []),
        (backend("function_call_arguments.delta", item_id="m"), []),
    ],
    "a frame that could not be read spoils the call that is being streamed": [
        *WORKING,
        (backend("output_item.added", item={"type": "function_call", "call_id": "c", "name": "f"}), []),
        (lambda adapter: adapter.note_gap(), []),
        (backend("output_item.done", item={"type": "function_call", "call_id": "c"}), ["call.rejected"]),
    ],
}
ATTACHED = {
    "work that was under way goes on under its id": (
        UNDER_WAY,
        [(backend("output_text.delta", delta="Hm"), ["r 'Hm'"]), (7, []), (backend("completed", "r"), ["over r: a"])],
    ),
    "it is taken to be over if nothing more comes of it": (UNDER_WAY, [(5.9, []), (0.2, ["over r: a"])]),
    "it takes over what is asked for again": (
        UNDER_WAY,
        [(requests("turn_1", "speech_1"), []), (backend("completed", "r"), ["over r: a turn_1 speech_1"])],
    ),
    "speech that was under way is not work": ([ev.ResponseStarted("speech_1")], [ASKED]),
    "what it has worked on is left to the voice": (
        WORKED_ON,
        [(asks("a", "r"), []), ([says("Yes.", 0), 2.1], ["start speech1", "speech1 'Yes.'", "completed speech1: a r"])],
    ),
    "which may hand it on again": (
        WORKED_ON,
        [([asks("a"), delegates("s"), backend("completed", "s")], ["start s", "over s: a"])],
    ),
    "a refusal shows that our last connection had asked already": (
        HAD_ASKED,
        [
            ASKED,
            ([error("odd", "$ask"), 3], []),
            ([backend("created", "r"), backend("completed", "r")], ["start r", "over r: a"]),
        ],
    ),
    "unless it had not": (CAME_BACK, [ASKED, (error("odd", "$ask"), ["refused a: "])]),
    "a call that cannot move gives up at a barrier": ([], [ASKED, (error(BARRIER, "$ask"), ["refused a: "])]),
    "a refusal is final once work has been seen": (
        HAD_ASKED,
        [*WORKING, DONE, (requests("b"), ["> create"]), (error("odd", "$ask"), ["refused b: "])],
    ),
    "a barrier may be about calls that were made while we were away": (
        CAME_BACK,
        [ASKED, (error(BARRIER), []), (2.1, ["refused a: "])],
    ),
    "an overload is not asked for again": ([], [*WORKING, ([fails("server_overloaded"), 1], ["failed r: a"])]),
    "past the cap it stays for the receipt": (
        [],
        [
            (types("a"), TOLD),
            ([error("response_input_buffer_full"), 0.9], ["connection.profile_adjusted"]),
            (0.2, ["redial"]),
        ],
    ),
    "and gives up a text that cannot be shorter": (
        [ev.ProfileAdjusted({"item_bytes": 16_384})],
        [(types("a"), TOLD), ([error("response_input_buffer_full"), 2], ["input.rejected"])],
    ),
    "whatever ends its session is a hang-up": ([], [({"type": "session.closed", "reason": "expired"}, ["hang_up"])]),
    "speech that had paused is over when the connection is": (
        [],
        [SPEAKING, ([IDLE] * 6, ["audio speech1"] * 5), (lambda adapter: adapter.close(), ["completed speech1: "])],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_an_error(name):
    check(Bench(), TABLES[name])


@pytest.mark.parametrize("name", ATTACHED)
def test_an_attached_call(name):
    past, rows = ATTACHED[name]
    check(Bench(past=past, call_id="c"), rows)


def test_only_an_attached_call_has_work_under_way():
    check(Bench(past=UNDER_WAY), [(asks("b"), ["> create"])])


def test_a_replayed_receipt_settles_the_last_connections_send():
    bench = Bench(call_id="c", started=False, past=[*UNDER_WAY, ev.CallAssembled("r", "c", "f", {})])
    rows = [
        ([receipt("receipt_1_1-tag-request"), receipt("receipt_1_2-tag-c"), STARTED], ["joined c", "connection.opened"])
    ]
    check(bench, [*rows, (backend("completed", "r"), ["completed r: a"]), (asks("c"), ["> create"])])


@pytest.mark.parametrize(
    ("event", "problem"),
    [({"code": "odd", "message": "Why."}, Problem("odd", "Why.")), ({}, Problem("backend_error"))],
)
def test_an_error_of_the_backends_own_ends_its_work(event, problem):
    check(bench := Bench(), [*WORKING, ({"type": "response.event", "event": {"type": "error", **event}}, [])])
    bench.adapter.clock.now += 2
    bench.adapter.tick()
    assert bench.adapter.events[-1].error == problem


@pytest.mark.parametrize(
    ("frame", "next"),
    [
        ({"type": "session.closed", "reason": "content"}, "give_up"),
        ({"type": "session.closed", "reason": "expired"}, "redial"),
        (error("responses_validation_failed"), "give_up"),
        (error("response_input_buffer_full"), "redial"),
    ],
)
def test_what_the_provider_ends_a_session_with_outlasts_its_close(frame, next):
    (bench := Bench()).step(frame)
    ending = bench.adapter.diagnose(1000, "")
    assert (ending.reason, ending.next) == ("provider_error", next)
    assert not (bench.adapter.takes_request() or bench.adapter.takes_direction())


@pytest.mark.parametrize(
    ("settings", "status", "ending"),
    [
        ({"call_id": "c", "past": CAME_BACK}, 404, ("closed", "hang_up")),
        ({"call_id": "c", "past": CAME_BACK}, 403, ("dial_failed", "give_up")),
        ({"call_id": "c"}, 404, ("dial_failed", "give_up")),
        ({"resumption": "s"}, 404, ("dial_failed", "redial")),
    ],
)
def test_a_refused_upgrade(settings, status, ending):
    found = Bench(started=False, **settings).adapter.diagnose_status(status, Problem("http"))
    assert (found.reason, found.next) == ending


def test_a_fork_that_is_refused_is_tried_as_a_new_session():
    assert Bench(started=False, resumption="s").step(error("odd")) == ["redial"]


def test_a_seed_that_is_too_long_is_halved():
    adapter = Bench(started=False).adapter
    adapter.receive(b'{"type": "error", "error": {"code": "invalid_value", "param": "session.input"}}')
    assert ev.ProfileAdjusted({"seed_tokens": 4096, "seed_entry_bytes": 4000}) in adapter.events
    assert isinstance(adapter.events[-1], Failed)


@pytest.mark.parametrize(("texts", "room"), [("", 16_384), ("a", 16_384), ("ab", 8192)])
def test_past_the_cap_the_room_is_shared_among_what_has_no_receipt(texts, room):
    bench = Bench(past=[ev.ProfileAdjusted({"item_bytes": 100})])
    assert bench.step([*map(types, texts), error("response_input_buffer_full"), 0])[-1] == "redial"
    assert bench.adapter.profile.item_bytes == room


@pytest.mark.parametrize(("started", "resumption", "kept"), [(True, None, "c"), (False, "c", "c"), (False, None, None)])
def test_an_attached_call_is_resumed_once_it_has_been_reached(started, resumption, kept):
    assert Bench(call_id="c", started=started, resumption=resumption).adapter.resumption() == kept
