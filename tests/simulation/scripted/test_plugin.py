"""A user's own handler under a script, and the pytest plugin that hands them one."""

import asyncio
import re
import subprocess
import sys
import tomllib

import pytest
from support import PROVIDERS, ROOT

import turnlog
from turnlog import simulation
from turnlog.simulation import ScriptedCall, ScriptError

PLUGIN = "turnlog.simulation.plugin"


@pytest.fixture(params=PROVIDERS)
def call(request):
    with ScriptedCall(request.param) as call:
        yield call


async def weather(city: str) -> str:
    """Today's weather."""
    await asyncio.sleep(3)
    return f"Rain in {city}"


async def phone(microphone, model="openai:gpt-realtime-2.1", **settings):
    async with turnlog.connect(model, instructions="Be brief.", tools=[weather], **settings) as session:
        await session.send_audio(microphone)
    return session.model


async def ask(question):
    async with turnlog.connect("openai:gpt-realtime-2.1", tools=[weather]) as session:
        await session.send(question)
        return (await session.wait_for_reply()).text


def test_a_spoken_call_with_a_tool_and_a_drop(call, request):
    call.start(phone(call.microphone(), voice="marin"))
    call.user_says("Is it wet in Oslo?")
    call.model_calls("weather", city="Oslo")
    call.model_says("Yes, it rains.")
    assert call.received() == ["user: Is it wet in Oslo?", "result: Rain in Oslo"]
    call.drop()
    call.user_says("Thank you")
    call.model_says("Goodbye.")
    call.user_hangs_up()

    assert call.result().startswith(request.node.callspec.params["call"] + ":")
    assert call.transcript() == [
        "user: Is it wet in Oslo?",
        'call: weather({"city":"Oslo"})',
        "result: weather: Rain in Oslo",
        "assistant: Yes, it rains.",
        "user: Thank you",
        "assistant: Goodbye.",
    ]
    assert len(call.world.providers) == 2
    assert "Be brief." in str(call.sent_frames()[0])


def test_a_typed_question_with_parallel_calls(call):
    call.start(ask("Oslo or Rome?\nBe honest."))
    call.model_calls_together(("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}))
    call.model_starts_saying("Neither,")
    call.model_says("sadly.")

    assert call.result() == "Neither, sadly."
    assert call.transcript()[0] == "user: Oslo or Rome?\nBe honest."
    assert sorted(call.received()[-2:]) == ["result: Rain in Oslo", "result: Rain in Rome"]


def test_the_user_cuts_in(call):
    call.start(phone(call.microphone()))
    call.user_says("When do you open?")
    call.model_starts_saying("We open at")
    call.user_says("On Sundays?")
    call.model_says("At ten.")

    first, cut, second, answer = call.transcript()
    assert (first, second, answer) == ("user: When do you open?", "user: On Sundays?", "assistant: At ten.")
    assert cut in ("assistant: We open at [cut at 0.6 s]", "assistant: We open at [interrupted]")


@pytest.mark.parametrize("call", ["openai", "azure", "xai"], indirect=True)
def test_the_handler_can_cut_a_reply_short(call):
    async def impatient():
        async with turnlog.connect("openai:gpt-realtime-2.1") as session:
            await session.send("Count")
            await asyncio.sleep(0.3)
            await session.interrupt()
            await asyncio.sleep(60)

    call.start(impatient())
    call.model_says("one two three four")
    assert "".join(text for _, text in call.world.truth.responses[0].words) == "one two"


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini"])
def test_push_to_talk(provider):
    with ScriptedCall(provider) as call:
        call.start(phone(call.microphone(), turn_detection=None))
        call.user_says("Over to you")
        call.do(call.session.commit_audio)
        call.model_says("Roger.")
        assert call.transcript() == ["user: Over to you", "assistant: Roger."]


def test_the_autopilot_answers_a_handler_that_has_no_microphone(call):
    async def listen():
        async with turnlog.connect("openai:gpt-realtime-2.1", tools=[weather]) as session:
            return [reply.text async for reply in session.replies()]

    call.autopilot({"rain": "Take a coat."})
    call.start(listen())
    call.user_says("The weather in Oslo")
    call.finish()

    assert call.result() == ["Take a coat."]
    assert call.received() == ["user: The weather in Oslo", "result: Rain in Oslo"]


def test_time_is_virtual():
    async def nap():
        await asyncio.sleep(100)
        return asyncio.get_running_loop().time()

    with ScriptedCall() as call:
        call.start(nap())
        call.advance(99)
        assert not call.ended
        assert call.result() == pytest.approx(100)


@pytest.mark.parametrize(
    ("provider", "asked", "used"),
    [
        (None, "xai:grok-voice-latest", "xai:grok-voice-latest"),
        ("openai", "openai:gpt-realtime-mini", "openai:gpt-realtime-mini"),
        ("openai:gpt-realtime", "openai:gpt-realtime-mini", "openai:gpt-realtime"),
        ("gemini", ["openai:gpt-realtime", "gemini:gemini-4-live"], "gemini:gemini-4-live"),
        ("xai", turnlog.Model("xai:grok-voice-latest", url="wss://proxy.invalid"), "xai:grok-voice-latest"),
    ],
)
def test_which_model_the_handler_gets(provider, asked, used):
    with ScriptedCall(provider) as call:
        call.start(phone(call.microphone(), asked))
        call.user_hangs_up()
        assert call.result() == used
        assert call.world.providers == [used.partition(":")[0]]


def test_the_model_cannot_speak_unasked(call):
    call.start(phone(call.microphone()))
    with pytest.raises(ScriptError, match=r"model_says\('Hi'\) cannot happen: nothing asked .* at .*test_plugin.py:"):
        call.model_says("Hi")


def test_the_model_cannot_call_a_tool_that_the_app_lacks(call):
    call.start(ask("Well?"))
    with pytest.raises(ScriptError, match="no tool 'wether', only weather"):
        call.model_calls("wether")


def test_audio_that_the_handler_does_not_pass_on_is_not_heard(call):
    async def deaf(microphone):
        async with turnlog.connect("openai:gpt-realtime-2.1"):
            await asyncio.Event().wait()

    call.start(deaf(call.microphone()))
    with pytest.raises(ScriptError, match="no audio reached the provider"):
        call.user_says("Hello?")


def test_steps_out_of_order_say_what_is_wrong():
    with ScriptedCall() as call:
        with pytest.raises(ScriptError, match="No handler is running"):
            call.user_says("Hello?")
        with pytest.raises(ScriptError, match="takes a coroutine"):
            call.start(phone)
        with pytest.raises(ScriptError, match="is async"):
            call.always(weather)
        call.start(phone(call.microphone()))
        with pytest.raises(ScriptError, match=r"provider.finish\(\) cannot happen: the moves .* expire"):
            call.provider.finish()
        with pytest.raises(ScriptError, match="did not end within 5 s"):
            call.result(within=5)


@pytest.mark.anyio
async def test_an_async_test_is_told_to_be_a_plain_one():
    with ScriptedCall() as call, pytest.raises(ScriptError, match="not `async def`"):
        call.start(ask("Well?"))


def test_a_handlers_error_is_never_lost():
    with pytest.raises(turnlog.ConnectionLostError), ScriptedCall() as call:
        call.start(phone(call.microphone(), reconnect=False))
        call.drop()
        call.user_hangs_up()
        with pytest.raises(ScriptError, match="The handler has raised ConnectionLostError") as raised:
            call.model_says("Hi")
        assert isinstance(raised.value.__cause__, turnlog.ConnectionLostError)


# The plugin

USERS_TESTS = """
import pytest, turnlog

async def handler():
    async with turnlog.connect("openai:gpt-realtime-2.1") as session:
        await session.send("Hi")
        assert (await session.wait_for_reply()).text == "Hello."

def test_everywhere(scripted_call):
    scripted_call.start(handler())
    scripted_call.model_says("Hello.")
    scripted_call.result()

@pytest.mark.turnlog_providers("xai")
def test_crash(scripted_call):
    scripted_call.start(handler())
    scripted_call.model_says("Go away.")
"""


def test_the_fixture_runs_on_every_provider_and_a_crash_fails_the_test(pytester):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest("-v", "--strict-markers", "-p", PLUGIN)
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines([f"*test_everywhere[[]{name}[]] PASSED*" for name in PROVIDERS])
    result.stdout.fnmatch_lines(["*test_crash[[]xai[]] FAILED*", "*Captured transcript*", "assistant: Go away."])


def test_providers_can_be_chosen_for_a_whole_run(pytester):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest("-v", "-p", PLUGIN, "-k", "everywhere", "-o", "turnlog_providers=vertex")
    result.assert_outcomes(passed=1, deselected=1)
    result.stdout.fnmatch_lines(["*test_everywhere[[]vertex[]] PASSED*"])


def test_the_entry_point_loads_the_plugin(pytester, monkeypatch):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    info = pytester.mkdir("turnlog_entry-0.dist-info")
    (info / "METADATA").write_text("Name: turnlog_entry\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[pytest11]", *map(" = ".join, declared.items())]))
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", raising=False)
    pytester.syspathinsert()
    pytester.makepyfile(USERS_TESTS)
    for arguments in ([], ["-p", PLUGIN]):
        pytester.runpytest("-k", "everywhere and azure", *arguments).assert_outcomes(passed=1, deselected=5)


def test_the_tests_in_the_manual_pass(pytester):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "testing.md").read_text(), re.DOTALL)
    pytester.makepyfile(**{f"test_block_{number}": block for number, block in enumerate(blocks)})
    pytester.runpytest("-p", PLUGIN).assert_outcomes(passed=8)


def test_little_is_imported_before_it_is_needed():
    program = f"""
import sys
sys.modules["hypothesis"] = None
import {PLUGIN}
print(*sorted(name for name in sys.modules if name.startswith("turnlog.simulation")))
sys.modules["pytest"] = None
from turnlog.simulation import *
explore_app(print, "openai")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert ran.stdout.split() == ["turnlog.simulation", PLUGIN]
    assert ran.stderr.endswith("pip install 'turnlog[simulation]'.\n")


def test_the_public_names():
    assert all(getattr(simulation, name).__name__ == name for name in simulation.__all__)
    assert not hasattr(simulation, "World")
