"""Calls that the provider runs itself, whose frames come in any order and may be repeated."""

from contextlib import closing

import pytest
from field_support import logged
from realtime_support import HOSTED, MCP, created, done, of_response, play, ready, sent

from turnlog import events as ev
from turnlog.core.log.values import Commit, Message, ToolOutput
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do

APPROVAL = MCP | {"id": "a", "type": "mcp_approval_request"}
ASKED = ev.ApprovalRequested("i", "search", {})
FOUND = ev.ToolFinished("i", "search", "ok", "Found.")
JOINED = ev.InputJoined("i")
MADE = done(output=[MCP])


def progress(step, item="i"):
    return {"type": f"response.mcp_call.{step}", "item_id": item}


def item(step, fields):
    return {"type": f"conversation.item.{step}", "item": fields}


def failed(why):
    return [ev.ToolFinished("i", "search", "error", {"error": why}), JOINED]


def give_up(adapter):
    adapter.send("i", ToolOutput("i", "search", "timeout", {"error": "Too slow."}))


RESULT = item("done", MCP | {"output": "Found."})
AFTER_IT_WAS_MADE = {
    "it starts": ([progress("in_progress"), 30], [ev.ToolStarted("i")]),
    "its item has the result, which counts once": ([RESULT, RESULT, progress("completed"), 1], [FOUND, JOINED]),
    "an item that is only added does not": ([item("added", RESULT["item"])], []),
    "it does not start once it is over": ([progress("completed"), progress("in_progress"), RESULT], [FOUND, JOINED]),
    "it fails with no item": ([progress("failed"), 0.5], failed("The call failed.")),
    "its item says why it failed": ([item("done", MCP | {"error": {"message": "Down."}})], failed("Down.")),
    "it is cut off": ([item("done", MCP | {"status": "incomplete"})], failed("The call was cut off.")),
    "frames of an unknown call are passed over": (
        [progress("completed", "j"), item("done", MCP | {"id": "j", "output": ""}), 1],
        [],
    ),
    "its approval request is known by name and arguments": ([item("added", APPROVAL), 30], [ASKED]),
    "and not by its name alone": ([item("added", APPROVAL | {"arguments": '{"a": 1}'})], []),
    "a second request is not for a call that has one": (
        [item("added", APPROVAL), item("added", APPROVAL | {"id": "b"}), item("done", MCP | {"id": "b", "output": ""})],
        [ASKED],
    ),
    "nor for one that is over": ([RESULT, item("added", APPROVAL)], [FOUND, JOINED]),
    "a late item that is no hosted call is passed over": (
        [of_response("output_item.done", item={"id": "i", "type": "message", "status": "incomplete"})],
        [],
    ),
}


@pytest.mark.parametrize("name", AFTER_IT_WAS_MADE)
def test_a_hosted_call(name):
    script, events = AFTER_IT_WAS_MADE[name]
    assert play(ready(), [MADE, *script]) == [*HOSTED, *events]


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({"arguments": '{"a": 1}'}, [("search", {"a": 1})]),
        ({"arguments": "{", "name": None}, [("", {})]),
        ({"arguments": None}, [("search", {})]),
        ({"status": "incomplete"}, []),
        ({"id": None}, []),
    ],
)
def test_what_a_call_is_assembled_from(fields, calls):
    events = play(ready(), [done(output=[MCP | fields])])
    assert [(event.name, event.arguments) for event in events if isinstance(event, ev.CallAssembled)] == calls


def test_an_approval_request_is_whole_from_its_start():
    events = play(ready(), [of_response("output_item.added", item=APPROVAL | {"id": "i"})])
    assert events == [*HOSTED[:2], ASKED]


def test_arguments_for_no_known_item_are_passed_over():
    assert play(ready(), [of_response("mcp_call_arguments.done", arguments="{}")]) == HOSTED[:1]


@pytest.mark.parametrize(("reason", "stated"), [("Too dear.", {"reason": "Too dear."}), ("", {})])
def test_a_denial_is_sent_as_the_calls_result(reason, stated):
    play(adapter := ready(), [MADE, item("added", APPROVAL)])
    [result] = play(adapter, [lambda adapter: adapter.decide("i", False, reason)])
    assert (result.status, [*result.output]) == ("rejected", ["error"])
    [frame] = sent(adapter, [give_up])
    del frame["item"]["id"]
    assert frame["item"] == {"type": "mcp_approval_response", "approval_request_id": "a", "approve": False, **stated}


def test_a_decision_on_an_unknown_call_sends_nothing():
    assert sent(ready(), [lambda adapter: adapter.decide("i", True, None)]) == []


def test_a_result_that_comes_after_the_call_was_given_up_is_context_once():
    play(adapter := ready(), [MADE, give_up])
    queued, joined = play(adapter, [RESULT, RESULT])
    assert isinstance(queued.content, Message)
    assert (queued.content.role, joined.id) == ("context", queued.id)
    assert "Found." in queued.content.text


@pytest.mark.parametrize("ending", [[RESULT], [progress("completed")], [progress("completed"), RESULT]])
def test_xai_answers_a_hosted_call_by_itself(ending):
    play(adapter := ready("xai:grok-voice-latest"), [MADE, *ending])
    assert play(adapter, [created("s")]) == [ev.ResponseStarted("s", ("i",), guessed=("i",))]


def test_xai_takes_no_commit_while_a_call_runs_that_is_still_waited_for():
    play(adapter := ready("xai:grok-voice-latest", turn_detection=None), [MADE])
    assert not adapter.takes(Commit())
    give_up(adapter)
    assert adapter.takes(Commit())


@pytest.mark.parametrize(("status", "requests"), [("completed", 2), ("cancelled", 1)])
def test_a_call_that_never_begins_gets_a_reply_unless_its_response_was_cut(status, requests):
    options = {"tools": [{"type": "mcp", "server_label": "docs", "server_url": "https://example.com/mcp"}]}
    options["tools"][0]["require_approval"] = "never"
    call = Call("openai", options=options)
    with closing(call.world):
        call.send("Cancel my order")
        do.play(call, "begin call_hosted")
        call.provider.finish() if status == "completed" else call.interrupt()
        call.advance(31)
        assert sum(b'"response.create"' in frame for frame in call.world.written) == requests
        assert [event.status for event in logged(call, ev.ToolFinished)] == ["unknown"]
