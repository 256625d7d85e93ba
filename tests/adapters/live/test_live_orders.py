"""GPT-Live frames that come late, or seem to be about something that they are not."""

import pytest
from live_support import PAUSED, WORKING, Bench, backend, calls, check, delegates, error, hears


def test_a_closing_mark_behind_the_end_of_a_turn_is_no_turn():
    bench = Bench()
    bench.step([hears("Where", 0), 2.5])
    check(bench, [(hears("?", 200), [])])


@pytest.mark.parametrize(
    ("first", "second", "start_ms", "logged"),
    [
        ("2", "7", 800, " 7"),
        ("2", "7", 200, "7"),
        ("2 ", "7", 800, "7"),
        ("a", "Out", 800, " Out"),
        ("二", "人", 800, "人"),
    ],
)
def test_words_that_a_pause_parts_are_not_run_together(first, second, start_ms, logged):
    bench = Bench()
    bench.step(hears(first, 0))
    check(bench, [(hears(second, start_ms), [f"turn1 {logged!r}"])])


def test_work_that_goes_on_behind_an_error_that_names_nothing_has_not_failed():
    goes_on = backend("output_item.added", item={"type": "reasoning"})
    check(Bench(), [*WORKING, ([error(None), 1, goes_on, 1.5], []), (calls("c"), ["call.assembled"])])


def test_a_call_is_answered_though_its_work_had_been_taken_for_failed():
    bench = Bench()
    check(bench, [*WORKING, ([error(None), 2.5], ["failed r: a"])])
    assert bench.step(calls("c"))[-1] == "call.assembled"


@pytest.mark.parametrize("sign", ["$", "¿"])
def test_a_sign_can_open_a_turn(sign):
    assert Bench().step(hears(sign, 0))[-1] == f"turn1 {sign!r}"


def test_work_that_falls_silent_behind_an_error_has_failed_though_an_event_trailed_that():
    trails = backend("output_item.added", item={"type": "reasoning"})
    check(Bench(), [*WORKING, ([error(None), trails, 9], []), (1.5, ["failed r: a"])])


def test_an_error_that_names_nothing_is_not_about_work_that_waits_behind_a_tool_round():
    bench = Bench()
    check(bench, PAUSED)
    bench.step([hears("And", 0), delegates("queued")])
    assert not any(line.startswith("failed") for line in bench.step([error(None), 3]))
