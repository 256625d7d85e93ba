"""Which send an error is about, and what a refused upgrade or a close means."""

import json

import pytest
from realtime_support import (
    BUSY,
    ECHO,
    SPOKEN,
    TURN,
    ask,
    created,
    done,
    error,
    opened,
    play,
    ready,
    send,
    sent,
    speech,
    written,
)

from turnlog import events as ev
from turnlog.adapters.realtime.errors import ending_of_close
from turnlog.core.adapter import Ending, Failed
from turnlog.core.log.values import Message, Problem, ToolOutput, Update

ODD = Problem("odd")
REFUSED = ev.ReplyGivenUp(("q",), "refused", ODD)
LAPSED = ev.RequestLapsed(("q",), BUSY)


def send_another(adapter):
    adapter.send("in2", Message("user", "Ho"))


def ask_for_turn(adapter):
    adapter.request((TURN,))


def refuse_last_frame(adapter):
    adapter.receive(json.dumps(error("odd", event_id=written(adapter)[-1]["event_id"])).encode())


ERRORS = {
    "one that names an item is not about the request": (
        [ask, send, refuse_last_frame, 3],
        [ev.InputRejected("in", ODD)],
    ),
    "one that names nothing is the request's if no response follows": ([ask, error("odd"), 2.9, 0.1], [REFUSED]),
    "and is not if one does, which is a guess unless it names the request": (
        [ask, error("odd"), created(), 3],
        [ev.ResponseStarted("r", ("q",), guessed=("q",))],
    ),
    "its parameter can show that it is the request's": (
        [send, ask, error("odd", param="response.voice"), 3],
        [REFUSED],
    ),
    "or that it is the one open item's": (
        [send, ask, error("odd", param="item.content")],
        [ev.InputRejected("in", ODD)],
    ),
    "of two open items, it waits to see which": ([send, send_another, ask, error("odd", param="item.content")], []),
    "one about an item is never the request's": ([ask, error("item_not_found"), error("invalid_tool_call_id"), 3], []),
    "a server that acknowledges items has refused the one that it did not": (
        [send, ECHO, send_another, ask, error("odd"), 3],
        [ev.InputJoined("in"), ev.InputRejected("in2", ODD)],
    ),
    "with no item open there, it is the request's": (
        [send, ECHO, ask, error("odd"), 3],
        [ev.InputJoined("in"), REFUSED],
    ),
    "and so is a second one, after the open item's": (
        [send, ECHO, send_another, ask, error("first"), error("odd"), 3],
        [ev.InputJoined("in"), ev.InputRejected("in2", Problem("first")), REFUSED],
    ),
    "a server that acknowledges nothing may have refused both": (
        [send, ask, error("odd"), 3],
        [ev.InputRejected("in", ODD), REFUSED],
    ),
    "a refused request shows that the server is past the item": (
        [send, ask, error("first", param="item"), error("odd", event_id="ask_0_1")],
        [ev.InputRejected("in", Problem("first")), REFUSED],
    ),
    "what a seed loses is logged": (
        [lambda adapter: adapter.send_seed("old", Message("user", "Hi")), refuse_last_frame],
        [ev.SeedTrimmed(("old",), f"refused: {ODD}"), ev.ReplyGivenUp(("old",), "refused", ODD)],
    ),
    "a probe's answer is no input's": ([lambda adapter: adapter.probe(), {"type": "session.updated"}], []),
    "an update that nobody made changes nothing": ([send, {"type": "session.updated"}], []),
    "a refusal that names an earlier request does not undo the guess at a later one": (
        [ask, created(), error(BUSY, event_id="ask_0_1"), ask, error(BUSY, event_id="ask_0_1")],
        [ev.ResponseStarted("r", ("q",)), LAPSED],
    ),
    "a refusal leaves alone a response that was not guessed at": (
        [created(), error(BUSY), done()],
        [ev.ResponseStarted("r"), ev.ResponseEnded("r", "completed")],
    ),
    "a refusal of another kind begins the count of busy ones anew": (
        [*[ask, error(BUSY)] * 5, ask, refuse_last_frame, *[ask, error(BUSY)] * 5],
        [*[LAPSED] * 5, REFUSED, *[LAPSED] * 5],
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error(name):
    script, events = ERRORS[name]
    assert play(ready(), script) == events


@pytest.mark.parametrize(("names", "lapses"), [("resp_a", [False, True]), ("resp_b", [True, False])])
def test_a_late_refusal_that_names_a_guessed_response_is_not_the_next_requests(names, lapses):
    play(adapter := ready(), [*SPOKEN, 3, ask_for_turn, created("resp_a"), done("resp_a"), ask])
    refusal = error(BUSY, message=f"In progress: {names}.")
    assert [play(adapter, [refusal]) == [LAPSED] for _ in lapses] == lapses


def test_a_refusal_that_names_a_response_that_was_never_in_doubt_is_the_next_requests():
    play(adapter := ready(), [ask, created("resp_a"), done("resp_a"), ask])
    assert play(adapter, [error(BUSY, message="In progress: resp_a.")]) == [LAPSED]


def pause_after(adapter, script):
    play(adapter, script)
    began = adapter.clock.now
    while not adapter.takes_request():
        play(adapter, [0.01])
    return pytest.approx(adapter.clock.now - began, abs=0.02)


def test_the_pause_after_a_busy_refusal_doubles():
    adapter = ready()
    assert [pause_after(adapter, [ask, error(BUSY)]) for _ in range(5)] == [0.2, 0.4, 0.8, 1.6, 3.2]


def test_a_refusal_that_a_response_explains_needs_no_pause():
    assert pause_after(ready(), [ask, created(), error(BUSY), *[ask, error(BUSY)], done()]) == 0


def test_the_pause_after_an_overload_doubles_and_begins_anew_once_given_up():
    adapter, failure = ready(), {"error": {"code": "server_overloaded"}}
    assert [pause_after(adapter, [done(id, "failed", status_details=failure)]) for id in "abcdefgh"] == [
        0.5,
        1,
        2,
        0,
    ] * 2


@pytest.mark.parametrize(("seconds", "pause"), [(8, 8), (9, 0)])
def test_a_rate_limit_is_waited_out_only_if_it_is_short(seconds, pause):
    limit = error("rate_limit_exceeded", event_id="ask_0_1", message=f"Try again in {seconds}s.")
    assert pause_after(ready(), [ask, limit]) == pause


@pytest.mark.parametrize("call_id", [None, "rtc_1"])
def test_a_long_rate_limit_moves_the_call_to_its_fallback_if_it_can_move(call_id):
    adapter = ready(fallbacks=("xai:grok-voice-latest",), call_id=call_id)
    limit = Problem("rate_limit_exceeded", "Try again in 1h.")
    assert play(adapter, [ask, error(limit.code, event_id="ask_0_1", message=limit.message)]) == [
        ev.ReplyGivenUp(("q",), "refused", limit) if call_id else Failed(Ending("provider_error", limit, "give_up"))
    ]


@pytest.mark.parametrize(
    ("status", "message", "was_attached", "reason", "next"),
    [
        (404, "", True, "closed", "hang_up"),
        (404, "", False, "dial_failed", "give_up"),
        (403, "", True, "dial_failed", "give_up"),
        (408, "", False, "dial_failed", "redial"),
        (429, "", False, "dial_failed", "redial"),
        (429, "insufficient_quota", False, "dial_failed", "give_up"),
        (500, "", True, "dial_failed", "redial"),
    ],
)
def test_a_refused_upgrade(status, message, was_attached, reason, next):
    adapter = opened(resumption="rtc_1" if was_attached else None)
    ending = adapter.diagnose_status(status, Problem(f"http_{status}", message))
    assert (ending.reason, ending.next) == (reason, next)


@pytest.mark.parametrize(
    ("code", "attached", "reason", "next"),
    [
        (1000, True, "closed", "hang_up"),
        (1001, True, "closed", "hang_up"),
        (1000, False, "closed", "redial"),
        (1006, True, "read_failed", "redial"),
        (1007, False, "closed", "redial"),
        (3000, False, "provider_error", "give_up"),
        (4000, False, "provider_error", "give_up"),
        (4004, False, "provider_error", "give_up"),
    ],
)
def test_a_close_after_the_handshake(code, attached, reason, next):
    ending = ending_of_close(code, "", setup_accepted=True, attached=attached)
    assert (ending.reason, ending.next, ending.close_code) == (reason, next, code)


@pytest.mark.parametrize(
    ("code", "next"),
    [
        *((code, "redial") for code in ("session_expired", "max_duration", "timeout", "session_output_overflow")),
        *((code, "give_up") for code in ("invalid_api_key", "account_deactivated", "billing_hard_limit_reached")),
        *((code, "give_up") for code in ("credit_balance_exhausted", "forbidden", "model_not_found")),
    ],
)
def test_an_error_that_ends_the_connection(code, next):
    assert play(ready(), [error(code)]) == [Failed(Ending("provider_error", Problem(code), next))]


@pytest.mark.parametrize(
    ("wait", "seconds"),
    [("250ms", 0.25), ("250 milliseconds", 0.25), ("2 minutes", 120), ("2h", 7200), ("2 hours", 7200), ("1d", 86400)],
)
def test_a_wait_is_read_in_any_unit(wait, seconds):
    assert opened().diagnose(1013, f"Try again in {wait}.").retry_after == seconds


def test_a_request_that_was_abandoned_holds_up_no_other():
    play(adapter := ready(), [*SPOKEN, ask])
    assert not adapter.takes_request()
    adapter.abandon(ODD)
    assert adapter.takes_request()


def test_an_abandoned_response_is_cancelled_and_its_end_is_a_guess():
    play(adapter := ready(), [created()])
    assert sent(adapter, [lambda adapter: adapter.abandon(ODD)]) == [{"type": "response.cancel", "response_id": "r"}]
    assert adapter.events == [ev.ResponseEnded("r", "failed", inferred=True, error=ODD)]


def test_at_a_close_a_response_that_another_has_followed_is_over():
    events = play(ready(), [created(), created("s"), lambda adapter: adapter.close()])
    assert events[2:] == [ev.ResponseEnded("r", "interrupted", inferred=True)]


def test_a_message_that_a_response_overtook_is_asked_for_again_only_once():
    play(adapter := ready(), [speech("speech_started"), send])

    def respond(id):
        adapter.request(("in",))
        return play(adapter, [created(id, metadata=written(adapter)[-1]["response"]["metadata"]), done(id)])[:2]

    assert respond("r") == [ev.RequestLapsed(("in",), "the provider put the message off"), ev.ResponseStarted("r")]
    assert respond("s") == [ev.InputJoined("in"), ev.ResponseStarted("s", ("in",))]


@pytest.mark.parametrize("content", [ToolOutput("in", "lookup", "ok", 1), Update()])
def test_only_a_message_is_put_off(content):
    script = [speech("speech_started"), lambda adapter: adapter.send("in", content), ask, created()]
    assert ev.InputJoined("in") in play(ready(), script)


@pytest.mark.parametrize(("proven", "next"), [(True, "redial"), (False, "give_up")])
def test_a_policy_close_in_the_handshake_is_final_only_for_settings_that_never_worked(proven, next):
    (adapter := opened()).link.past.proven = proven
    ending = adapter.diagnose(1008, "")
    assert (ending.next, ending.error.message) == (next, "the provider closed the connection")
