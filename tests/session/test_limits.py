"""Past each limit comes a quick, clear refusal. The cases run in a child process, under caps on memory and CPU time."""

import asyncio
import inspect
import json
import re
import subprocess
import sys
import tempfile
import traceback

import pytest
from support import ROOT

import turnlog
from turnlog import LimitError
from turnlog import events as ev
from turnlog._api import connect as _connect
from turnlog._api import parts as _parts
from turnlog._runtime import dialer as _dialer
from turnlog._runtime import journal as _journal
from turnlog._runtime import line as _line
from turnlog._runtime import redials as _redials
from turnlog._runtime import streams as _streams
from turnlog._tools import outcomes as _outcomes
from turnlog._tools import runner as _runner
from turnlog._transport import sockets as _sockets
from turnlog._transport import websockets as _websockets
from turnlog.core import limits
from turnlog.core.engine import connection as _connection
from turnlog.core.engine import liveness as _liveness
from turnlog.simulation.world.world import World

MEMORY_BYTES = 768 * limits.MIB
CPU_SECONDS = 10  # for each case
TOO_LONG = "x" * (limits.TEXT_CHARS + 1)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Wire:
    """An open session, and a way to hand it frames as if its provider had sent them."""

    def __init__(self, world, session):
        self.world, self.session = world, session

    def receive(self, type, **fields):
        self.world.pipe.listener.on_frames([json.dumps({"type": type, **fields}).encode()])

    def begin(self, id="r"):
        self.receive("response.created", response={"id": id})

    def finish(self, id="r"):
        self.receive("response.done", response={"id": id, "status": "completed"})

    def call(self, id, arguments="{}"):
        item = {"type": "function_call", "id": id, "call_id": id, "name": "nest", "status": "completed"}
        self.receive("response.output_item.done", response_id="r", item=item | {"arguments": arguments})

    def logged(self, kind):
        return [record.event for record in turnlog.replay(self.session.log).records() if isinstance(record.event, kind)]

    async def dies(self, of):
        with pytest.raises(LimitError, match=of):
            await self.session.send("Still there?")
        await self.session.close()
        assert self.logged(ev.SessionEnded)[0].reason == "error"

    async def goes_on(self):
        await self.session.send("Still there?")


async def nest(depth: int = 0, width: int = 0, extra: list | None = None):
    return json.loads("[" * depth + f'"{"x" * width}"' + "]" * depth)


def png(size, fill=0):
    return turnlog.Image(b"\x89PNG".ljust(size, bytes([fill])))


@case
async def long_message(wire):
    with pytest.raises(LimitError, match=str(limits.TEXT_CHARS)):
        await wire.session.send(TOO_LONG)
    await wire.session.send(TOO_LONG[1:])


@case
async def long_instructions(wire):
    with pytest.raises((LimitError, turnlog.ConfigError), match=str(limits.TEXT_CHARS)):
        await wire.session.update(instructions=TOO_LONG)
    await wire.goes_on()


@case
async def large_images(wire):
    with pytest.raises(LimitError, match=str(limits.IMAGE_BYTES)):
        png(limits.IMAGE_BYTES + 1)
    with pytest.raises(LimitError, match=str(limits.IMAGE_BYTES)):
        await wire.session.send([png(limits.IMAGE_BYTES), png(4)])
    await wire.goes_on()


@case
async def more_images_than_a_reconnect_gets(wire):
    ids = []
    for fill in range(3):
        ids.append(await wire.session.send(png(limits.SEEDABLE_IMAGE_BYTES // 2, fill), respond=False))
        await asyncio.sleep(0.1)
    wire.world.drop()
    await asyncio.sleep(1)
    assert [trimmed.ids for trimmed in wire.logged(ev.SeedTrimmed)] == [(ids[0],)]


@case
async def endless_response(wire):
    wire.begin()
    for _ in range(limits.TEXT_CHARS // 1000 + 5):
        wire.receive("response.output_text.delta", response_id="r", delta="x" * 1000)
    await wire.dies("characters in one response")


@case
async def one_large_delta(wire):
    wire.begin()
    wire.receive("response.output_text.delta", response_id="r", delta=TOO_LONG)
    await wire.dies("characters in one response")


@case
async def one_large_final_text(wire):
    wire.begin()
    wire.receive("response.output_text.delta", response_id="r", delta="y")
    wire.receive("response.output_text.done", response_id="r", text=TOO_LONG)
    await wire.dies("characters in one response")


@case
async def endless_transcript(wire):
    wire.receive("input_audio_buffer.committed", item_id="u")
    for _ in range(limits.TEXT_CHARS // 1000 + 5):
        wire.receive("conversation.item.input_audio_transcription.delta", item_id="u", delta="x" * 1000)
    await wire.dies("characters in one transcript")


@case
async def one_large_transcript(wire):
    wire.receive("input_audio_buffer.committed", item_id="u")
    wire.receive("conversation.item.input_audio_transcription.completed", item_id="u", transcript=TOO_LONG)
    await wire.dies("characters in one transcript")


@case
async def large_or_deep_arguments_and_results(wire):
    def nested(depth):
        return '{"extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    calls = {
        "deep": (nested(limits.NESTING), "ok"),
        "too_deep": (nested(limits.NESTING + 1), "not_run"),
        "far_too_deep": (nested(200_000), "not_run"),
        "too_long": (json.dumps({"extra": [TOO_LONG]}), "not_run"),
        "deep_result": (json.dumps({"depth": limits.NESTING}), "ok"),
        "too_deep_result": (json.dumps({"depth": limits.NESTING + 1}), "error"),
        "too_long_result": (json.dumps({"width": limits.TEXT_CHARS}), "error"),
    }
    wire.begin()
    for id, (arguments, _) in calls.items():
        wire.call(id, arguments)
    wire.finish()
    await asyncio.sleep(1)
    statuses = {finished.call_id: finished.status for finished in wire.logged(ev.ToolFinished)}
    assert statuses == {id: status for id, (_, status) in calls.items()}, statuses
    await wire.goes_on()


@case
async def long_id(wire):
    wire.begin("r" * (limits.ID_CHARS + 1))
    await wire.dies("characters in an id")


@case
async def unplayed_responses(wire):
    for number in range(limits.UNPLAYED_RESPONSES + 100):
        wire.begin(id := f"r{number}")
        wire.receive("response.output_audio.delta", response_id=id, delta="A" * 640)
        wire.finish(id)
    await wire.session.interrupt()
    assert len(wire.logged(ev.PlaybackCut)) == limits.UNPLAYED_RESPONSES


@case
async def open_responses(wire):
    for number in range(limits.OPEN_RESPONSES + 1):
        wire.begin(f"r{number}")
    await wire.dies(f"{limits.OPEN_RESPONSES} responses")


@case
async def open_turns(wire):
    for number in range(limits.OPEN_TURNS + 1):
        wire.receive("input_audio_buffer.committed", item_id=f"u{number}")
    await wire.dies(f"{limits.OPEN_TURNS} spoken turns")


@case
async def open_calls(wire):
    wire.begin()
    for number in range(limits.OPEN_CALLS + 1):
        wire.call(f"c{number}")
    await wire.dies(f"{limits.OPEN_CALLS} tool calls")


@case
async def queued_sends(wire):
    wire.world.holding_sends = True
    for _ in range(limits.QUEUED_SENDS):
        await wire.session.send("Hi", respond=False)
    with pytest.raises(LimitError, match=f"{limits.QUEUED_SENDS} sends"):
        await wire.session.send("Hi")
    wire.world.deliver_sends(1)
    wire.world.deliver_frames()
    await wire.goes_on()


@case
async def microphone_in_an_outage(wire):
    wire.world.failing_dials = 3
    wire.world.drop()
    await asyncio.sleep(0.01)
    for _ in range(20_000):  # more than the memory cap
        await wire.session.send_audio(b"\x7f" * 48_000)
    await asyncio.sleep(5)
    assert sum(lost.ms for lost in wire.logged(ev.AudioDiscarded)) == (20_000 - limits.MIC_BACKLOG_SECONDS) * 1000


@case
async def long_error_and_deep_frame(wire):
    wire.receive("error", error={"message": TOO_LONG})
    wire.world.pipe.listener.on_frames([b'{"x":' * 1_000_000])
    assert len(wire.logged(ev.ProviderComplained)[0].error.message) == limits.DIAGNOSTIC_CHARS
    assert len(wire.logged(ev.FrameSkipped)) == 1
    await wire.goes_on()


async def falls_behind(wire, stream, bound, produce):
    """One reader is exactly at the bound, and the other one item past it."""
    late = stream()
    produce(0)
    in_time = stream()
    for number in range(bound):
        produce(number + 1)
    with pytest.raises(LimitError, match="fell too far behind"):
        await anext(late)
    assert await anext(in_time)
    await wire.goes_on()


@case
async def unread_audio(wire):
    def a_second(_):
        wire.receive("response.output_audio.delta", response_id="r", delta="A" * 64_000)

    wire.begin()
    await falls_behind(wire, wire.session.audio, _streams.UNREAD_AUDIO_SECONDS, a_second)


@case
async def unread_audio_in_crumbs(wire):
    audio = wire.session.audio()
    wire.begin()
    crumb = b'{"type": "response.output_audio.delta", "response_id": "r", "delta": "AAA="}'
    wire.world.pipe.listener.on_frames([crumb] * 250_000)
    with pytest.raises(LimitError, match="fell too far behind"):
        await anext(audio)


@case
async def unread_events(wire):
    def a_record(_):
        wire.receive("response.output_text.delta", response_id="r", delta="x")

    wire.begin()
    await falls_behind(wire, wire.session.events, _streams.UNREAD_RECORDS, a_record)


@case
async def unread_large_events(wire):
    events = wire.session.events()
    wire.begin()
    text = "x" * limits.TEXT_CHARS
    wire.session.log.append = lambda seq, lines: None  # or the log in memory would be what fills up
    for number in range(_streams.UNREAD_RECORD_BYTES // len(text) + 1):
        wire.receive("response.output_text.done", response_id="r", text=f"{number}{text[9:]}")
    with pytest.raises(LimitError, match="fell too far behind"):
        await anext(events)


@case
async def unread_replies(wire):
    def a_reply(number):
        wire.begin(id := f"r{number}")
        wire.receive("response.output_text.delta", response_id=id, delta="x")
        wire.finish(id)

    await falls_behind(wire, wire.session.replies, _streams.UNREAD_REPLIES, a_reply)


@case
async def endless_line(wire):
    with tempfile.NamedTemporaryFile() as file:
        file.write(next(iter(wire.session.log.read())).rstrip() + b"\n")
        file.truncate(4 * MEMORY_BYTES)  # sparse
        file.flush()
        with pytest.raises(turnlog.LogError, match=f"line 2 is longer than {limits.LINE_BYTES}"):
            turnlog.replay(file.name)


def run_cases():
    import resource

    async def in_a_call(function):
        async with turnlog.connect("openai:gpt-realtime-2.1", tools=[nest]) as session:
            await function(Wire(world, session))

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for name, function in CASES.items():
        allowed = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + CPU_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (allowed, resource.RLIM_INFINITY))
        world, outcome = World(), "passed"
        try:
            with world.installed():
                world.loop.run_until_complete(in_a_call(function))
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()[-2000:]
        world.close()
        print(json.dumps([name, outcome]), flush=True)


@pytest.fixture(scope="module")
def child():
    command = [sys.executable, "-c", "from session import test_limits; test_limits.run_cases()"]
    return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=300)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(child, name):
    outcomes = dict(map(json.loads, child.stdout.splitlines()))
    outcome = outcomes.get(name, f"The child ended with status {child.returncode}. {child.stderr[-2000:]}")
    assert outcome == "passed", outcome


def test_the_docs_give_the_numbers_that_the_code_has():
    modules = (
        limits,
        _connect,
        _connection,
        _dialer,
        _journal,
        _line,
        _liveness,
        _redials,
        _outcomes,
        _parts,
        _runner,
        _sockets,
        _streams,
        _websockets,
    )
    code = {name: value for module in modules for name, value in vars(module).items() if name.isupper()}
    code = {name: value for name, value in code.items() if type(value) in (int, float)}
    for owner in (turnlog.Reconnect, turnlog.Tool, turnlog.Guardrail, turnlog.connect):
        prefix = f"{owner.__name__}." if isinstance(owner, type) else ""
        code |= {prefix + name: given.default for name, given in inspect.signature(owner).parameters.items()}
    page = (ROOT / "docs/limits.md").read_text()
    rows = re.findall(r"^\|[^|]+\| ([\d,.]+) ?(\w*) \|.*\| `([\w.]+)` \|$", page, re.MULTILINE)

    assert len(rows) == len(re.findall(r"` \|$", page, re.MULTILINE))
    for number, unit, name in rows:
        assert float(number.replace(",", "")) * (limits.MIB if unit == "MiB" else 1) == code[name], name
    assert f"a connection that lasted {_dialer.HEALTHY_SECONDS} s" in page
    not_bounds = {"MIB", "HEALTHY_SECONDS", "BATCH_SECONDS", "HIGH_WATER_BYTES", "TEND_SECONDS", "LAST_FRAMES_SECONDS"}
    not_bounds |= {"PROMPT_SECONDS", "GRACE_SECONDS", "LAST_CHANCE_SECONDS"}
    assert {name for name in code if name.isupper()} - not_bounds <= {name for _, _, name in rows}
