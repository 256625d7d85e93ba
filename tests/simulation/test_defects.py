"""The checks can fail: exploration exposes a planted defect for each invariant."""

import operator
from contextlib import closing

import pytest
from defects import DEFECTS

import turnlog
from turnlog.core.audio.playback import Playback
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine.watchdog import Watchdog
from turnlog.simulation.explore import search
from turnlog.simulation.explore.run import shrink
from turnlog.simulation.findings import script as do
from turnlog.simulation.invariants import CODES, Violation
from turnlog.simulation.world.call import Call

MOST_RUNS = 1500  # most defects show within ten, and the rarest in about one run of 250


def first_catch(defect):
    """A defect can break other invariants too, so only its own counts."""
    others = set()
    with defect.planted():
        for seed in map(str, range(MOST_RUNS)):
            run = search.play_seed(defect.provider, seed)
            if run.failure == defect.code:
                return seed, run
            others |= {run.failure} - {None}
    pytest.fail(f"{MOST_RUNS} runs never broke {defect.code}; they broke {sorted(others) or 'nothing'}")


def test_every_invariant_has_a_defect():
    assert {defect.code for defect in DEFECTS} == set(CODES)


@pytest.mark.parametrize("provider", ["gemini", "gpt-live"])
def test_the_invariants_with_exemptions_have_a_defect_where_those_apply(provider):
    codes = {defect.code for defect in DEFECTS if defect.provider == provider}
    assert codes >= {"wait.early", "wait.hang", "history.order"}


@pytest.mark.parametrize("defect", DEFECTS, ids=str)
def test_exploration_catches(defect):
    seed, _ = first_catch(defect)

    assert search.play_seed(defect.provider, seed).error is None  # without the defect


def test_a_failure_shrinks_to_a_script_that_fails_alike_when_pasted():
    defect = next(defect for defect in DEFECTS if str(defect) == "wait.early-openai-a_wait_ends_at_a_tool_call")
    _, run = first_catch(defect)
    with defect.planted():
        short = shrink(run)
    assert len(short.steps) <= 6
    assert len(short.steps) < len(run.steps)

    def paste():
        exec(short.script(), {"Call": Call, "turnlog": turnlog})

    with defect.planted(), pytest.raises(Violation) as pasted:
        paste()
    assert (pasted.value.code, pasted.value.detail) == (defect.code, short.error.detail)
    paste()  # with the defect gone, it is a passing regression test


@pytest.mark.parametrize(("step", "code"), [("wait_for_playback", "audio.wait"), ("steer.hang_up", "steer.hang_up")])
def test_a_phone_line_that_still_plays_is_judged(step, code, monkeypatch):
    """Exploration seldom lets time pass on both sides of such a step."""

    def play():
        with Call("openai", call_id="rtc_1", steers=True) as call:
            call.send()
            do.play(call, "begin say finish")
            call.advance(0.5)
            operator.attrgetter(step)(call)()
            call.advance(0.5)

    play()
    monkeypatch.setattr(Playback, "finishes_at", lambda *_: None)
    with pytest.raises(Violation, match=code):
        play()


def test_a_hosted_call_that_is_approved_without_the_app_is_judged():
    tools = [{"type": "mcp", "server_label": "docs", "require_approval": "always"}]
    with closing((call := Call("openai", options={"tools": tools})).world):
        call.send()
        do.play(call, "begin call_hosted finish")
        [id] = call.judge.made
        call.session._engine.answer_approval(turnlog.events.ApprovalDecided(id, True))
        call.session._runtime.pump()
        with pytest.raises(Violation, match=r"tool\.approval"):
            call.finish()


def test_a_move_while_a_message_awaits_its_verdict_is_judged(monkeypatch):
    monkeypatch.setattr(Watchdog, "is_stalled", lambda _, now, seconds, heard_until: 8 <= now < 8.4)
    with pytest.raises(Violation, match="a check held it up"), Call("openai", guardrail={"timeout": 600}) as call:
        call.send()
        call.advance(8)
        call.send()
        call.advance(1)


def test_audio_is_owed_again_after_blocked_speech(monkeypatch):
    with closing((call := Call("openai", guardrail={"on": ["input"]})).world):
        do.talk(call)
        call.check_flags()
        call.heal()
        monkeypatch.setattr(Speaker, "_play", lambda *_: None)
        call.send()
        with pytest.raises(Violation, match=r"audio\.missing"):
            call.heal()
