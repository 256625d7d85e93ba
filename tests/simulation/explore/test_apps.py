"""Exploration pointed at a user's own handler."""

import asyncio
import itertools
import runpy
from typing import Literal

import pytest
from support import PROVIDERS, ROOT

import turnlog
from turnlog.simulation import ScriptError, explore_app

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "race.py"))


def script_of(raised):
    return raised.value.__notes__[-1].partition("\n\n")[2]


def steps_of(raised):
    return [line.strip() for line in script_of(raised).splitlines() if line.startswith("    call.")]


async def phone(microphone, **settings):
    async with turnlog.connect("openai:gpt-realtime-2.1", **settings) as session:
        await session.send_audio(microphone)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_race_is_found_and_its_script_repeats_it(provider):
    with pytest.raises(AssertionError) as raised:
        explore_app(EXAMPLE["racy"], provider, says=EXAMPLE["SAYS"], seed=1)
    assert raised.traceback[-1].name == "nothing_is_oversold"
    assert len(steps_of(raised)) <= 10
    assert script_of(raised).count("'book'") == 2

    with pytest.raises(AssertionError) as pasted:
        exec(script_of(raised), {"racy": EXAMPLE["racy"]})
    assert pasted.traceback[-1].name == "nothing_is_oversold"
    exec(script_of(raised), {"racy": EXAMPLE["fixed"]})


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_fixed_app_passes(provider):
    explore_app(EXAMPLE["fixed"], provider, says=EXAMPLE["SAYS"], runs=12, seed=1)


def test_the_examples_ordinary_call_passes(pytester):
    pytester.makepyfile(test_race=(ROOT / "examples" / "race.py").read_text())
    pytester.runpytest("-p", "turnlog.simulation.plugin", "-k", "ordinary").assert_outcomes(passed=5, deselected=10)


def test_a_handlers_crash_is_found():
    async def greet():
        async with turnlog.connect("openai:gpt-realtime-2.1") as session:
            await session.send("Greet the caller")
            return (await session.wait_for_reply()).text[0]  # a reply can be empty

    with pytest.raises(IndexError) as raised:
        explore_app(lambda call: call.start(greet()), "openai", seed=1)
    assert len(steps_of(raised)) <= 4
    assert "    setup(call)\n" in script_of(raised)


def test_a_handler_that_outlives_the_caller_is_found():
    async def clingy(microphone):
        await phone(microphone)
        await asyncio.Event().wait()

    with pytest.raises(ScriptError, match="the handler did not end") as raised:
        explore_app(lambda call: call.start(clingy(call.microphone())), "openai", seed=1)
    assert steps_of(raised) == ["call.finish()"]


def test_actions_are_explored_and_pytest_fail_counts():
    def keypad(call):
        @call.action
        async def press_one():
            await call.session.send("One")

        @call.at_end
        def one_press_at_most():
            if call.transcript().count("user: One") > 1:
                pytest.fail("pressed twice")

        call.start(phone(call.microphone()))

    with pytest.raises(pytest.fail.Exception, match="pressed twice") as raised:
        explore_app(keypad, "openai", seed=1)
    assert steps_of(raised) == ["call.act('press_one')", "call.act('press_one')", "call.finish()"]


def test_faults_can_be_left_out():
    def fragile(call):
        @call.always
        def never_redials():
            assert len(call.world.providers) <= 1

        call.start(phone(call.microphone()))

    explore_app(fragile, "openai", faults=False, runs=15, seed=1)
    with pytest.raises(AssertionError):
        explore_app(fragile, "openai", runs=15, seed=1)


@pytest.mark.parametrize(("provider", "settings"), [("gemini", {}), ("openai", {"turn_detection": None})])
def test_arguments_fit_the_tools(provider, settings):
    seen = set()

    async def orderPizza(size: Literal["small", "large"], count: int, town: str):
        """Order."""
        seen.add((size, count, town))

    async def cancel(id: str):
        """Cancel."""
        seen.add(id)

    def shop(call):
        call.start(phone(call.microphone(), tools=[orderPizza, cancel], **settings))
        if settings:
            call.action(call.session.commit_audio)

    says, arguments = ["Send 2 large ones to Oslo"], {"cancel": [{"id": "A7"}]}
    explore_app(shop, provider, says=says, arguments=arguments, faults=False, runs=15, seed=1)
    assert seen == {("large", 2, "Oslo"), "A7"}


def test_a_failure_that_does_not_repeat_is_called_that():
    calls = itertools.count()

    def leaky(call):
        assert next(calls) != 0
        call.start(phone(call.microphone()))

    with pytest.raises(AssertionError, match="keep state from call to call"):
        explore_app(leaky, "openai", seed=1)


@pytest.mark.parametrize("wrong", [{"says": "Hello"}, {"says": []}, {"says": [" "]}, {"runs": 0}, {"provider": "acme"}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(turnlog.ConfigError):
        explore_app(EXAMPLE["fixed"], **{"provider": "openai"} | wrong)
