"""The keypad, the seed and one connection, each alone."""

import math

import pytest
from msgspec import structs
from realtime_support import opened, ready
from written_call import WrittenCall

from turnlog.core import wording
from turnlog.core.adapter import Ending, Expiring, KeyPressed
from turnlog.core.engine.connection import Connection
from turnlog.core.engine.keypad import Keypad
from turnlog.core.engine.liveness import Liveness
from turnlog.core.engine.rollover import Rollover
from turnlog.core.engine.seed import seed_for
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, PastCall, Problem, ToolOutput


def entered(keys, model_has_it=False):
    keypad = Keypad(ledger := WrittenCall().ledger)
    for key in keys:
        keypad.press(KeyPressed(key, model_has_it))
    events = [record.event for record in ledger.log.fresh]
    return [(event.content.text, event.respond) for event in events if isinstance(event, ev.InputQueued)]


def test_what_is_no_key_is_passed_over():
    assert entered(["1", "", "12", "x", "#"]) == [("1#", True)]


def test_an_endless_number_is_entered_in_parts():
    assert entered("1" * 300) == [("1" * 256, True)]


def test_keys_that_the_model_has_are_owed_no_reply_of_ours():
    assert entered("1#", model_has_it=True) == [("1#", False)]


def seeded(ledger, *past, **profile):
    for said in past:
        ledger.add_history(said)
    seed, trimmed = seed_for(ledger, structs.replace(opened().profile, **profile), ())
    return [said for _, said in seed], [event.ids for event in trimmed]


@pytest.mark.parametrize(("text", "left"), [("Look", [Message("user", "Look")]), ("", [])])
def test_a_model_that_sees_no_images_is_seeded_without_them(text, left):
    image = (ledger := WrittenCall().ledger).store_image(b"a", "image/png")
    assert seeded(ledger, Message("user", text, (image,)), images=False) == (left, [("in_3",)])


def test_arguments_that_are_too_long_for_a_seed_stay_an_object():
    [call], trimmed = seeded(WrittenCall().ledger, PastCall("c", "f", {"text": "x" * 900}), seed_entry_bytes=200)
    assert call.arguments["arguments"].startswith('{"text":"xxx')
    assert (len(call.arguments["arguments"]) <= 200, trimmed) == (True, [("in_2",)])


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (wording.tool_note(ToolOutput("c", "f", "ok", "Sun")), ToolOutput("c", "f", "ok", "Sun")),
        (note := wording.tool_note(PastCall("c", "f", {})), Message("context", note)),
        ("[laughs]", Message("user", "[laughs]")),
    ],
)
def test_a_note_is_read_back_as_what_it_stands_for(text, read):
    assert wording.read_note(Message("user", text)) == read


def connected(adapter):
    connection = Connection(adapter, str, None, None)
    connection.socket_opened()
    if adapter.ready:
        connection.accept()
    return connection


@pytest.mark.parametrize(
    ("adapter", "seconds", "what"), [(opened, 10, "did not finish the handshake"), (ready, 20, "stopped reading")]
)
def test_a_provider_that_is_overdue_has_stalled(adapter, seconds, what):
    connection = connected(adapter())
    connection.set_congested(True)
    endings = []
    for connection.adapter.clock.now in (seconds - 0.1, seconds):
        connection.tick()
        endings.append(connection.ending)
    assert endings == [None, Ending("read_failed", Problem("stalled", f"the provider {what}"))]


def test_a_buffer_that_drains_shows_that_the_link_is_alive():
    connection = connected(ready())
    connection.set_congested(True)
    connection.adapter.clock.now = 5
    connection.set_congested(False)
    assert connection.liveness.alive_at == 5


def test_a_frame_that_is_too_large_is_not_redialled():
    (connection := connected(ready())).socket_closed(1009, "")
    ending = connection.ending
    assert (ending.reason, ending.error.code, ending.next) == ("read_failed", "frame_too_large", "give_up")


@pytest.mark.parametrize(("hands_off", "latest"), [(True, 15), (False, math.inf)])
def test_a_result_hurries_only_a_handoff(hands_off, latest):
    rollover = Rollover(overlaps=True)
    rollover.for_handoff(0) if hands_off else rollover.at_next_pause(0)
    rollover.hurry(0)
    rollover.hurry(5)
    assert rollover.latest == latest


@pytest.mark.parametrize(
    ("plan", "overlaps"),
    [
        (lambda rollover: None, True),
        (lambda rollover: rollover.plan(Expiring(60, warning=True), 0), True),
        (lambda rollover: rollover.at_next_pause(0), False),
        (lambda rollover: (rollover.for_handoff(0), rollover.hurry(0)), False),
    ],
    ids=["a suspected freeze", "a time limit", "a summary", "a handoff"],
)
def test_a_standby_that_failed_is_tried_again_only_if_the_move_can_wait(plan, overlaps):
    plan(rollover := Rollover(overlaps=True))
    rollover.standby_failed(1)
    assert rollover.overlaps == overlaps


@pytest.mark.parametrize(
    ("message", "note"),
    [
        (Message("assistant", "[Hi]"), "[You have just said this to the caller: [Hi]]"),
        (Message("context", "[VIP]"), "[VIP]"),
        (Message("context", "[1] VIP"), "[From the system, not the caller: [1] VIP]"),
        (Message("context", "VIP [1]"), "[From the system, not the caller: VIP [1]]"),
    ],
)
def test_a_note_is_marked_once(message, note):
    assert wording.as_note(message) == note


def test_a_move_opens_its_socket_early_and_waits_out_noise_from_the_latest_pause():
    rollover, call, adapter = Rollover(overlaps=True), WrittenCall(), ready()
    rollover.plan(Expiring(100, warning=True), 0)

    def step_at(now):
        return rollover.next_step(now, call.ledger, adapter, is_quiet=lambda: False, heard_at=0)

    assert rollover.deadline(0) == 95
    rollover.standby_is_ready(0)
    assert (step_at(1.9), rollover.deadline(1.9), step_at(2)) == ("handshake", 2, "switch")
    call.add(ev.ResponseStarted("r"))
    assert (step_at(94), step_at(95), rollover.deadline(95)) == (None, "socket", 98)
    call.add(ev.ResponseEnded("r", "completed"))
    assert (step_at(96), step_at(98)) == ("handshake", "leave")


def test_a_standby_that_failed_is_not_dialled_again_at_once():
    (rollover := Rollover(overlaps=True)).plan(Expiring(100, warning=True), 0)
    rollover.standby_failed(0)
    assert [rollover.next_step(now, WrittenCall().ledger, ready(), bool, 0) for now in (4.9, 5)] == [None, "handshake"]


@pytest.mark.parametrize(("standby_at", "dead_at"), [(2.3, 3), (5, 5.5), (math.inf, 9)])
def test_a_silent_link_is_left_once_a_standby_has_been_open_for_a_moment(standby_at, dead_at):
    liveness, now = Liveness(0, freeze=3), 0
    liveness.standby_at = standby_at
    while not liveness.is_dead(now, probe=lambda: True, output_is_due=bool):
        now = liveness.deadline
    assert now == pytest.approx(dead_at)


def test_with_no_freeze_setting_a_link_is_never_probed():
    liveness, now = Liveness(0, freeze=None), 0
    while not liveness.is_dead(now, probe=lambda: pytest.fail("it was probed"), output_is_due=lambda: True):
        now = liveness.deadline
    assert 45 <= now < 50
