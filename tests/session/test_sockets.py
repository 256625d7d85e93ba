"""Sessions over real loopback sockets, on asyncio and on trio."""

import asyncio
import base64
import json
import socket as sockets
import threading

import anyio
import loopback
import pytest
from loopback import (
    KEY,
    MODEL,
    QUICKLY,
    ask,
    failure,
    greet,
    healthy,
    in_background,
    logged,
    no_upgrade,
    response,
    scripted,
    stall,
    until_asked,
)
from support import PROVIDERS
from websockets.frames import Frame, Opcode

import turnlog
from turnlog import events as ev
from turnlog._runtime import redials as _redials
from turnlog._transport import dialling as _dialling
from turnlog._transport import websockets as _websockets
from turnlog.core import limits
from turnlog.core.engine import connection as _connection
from turnlog.simulation.autopilot import Script
from turnlog.simulation.serve import serve
from turnlog.stores import MemoryStore

run = loopback.run
SOON = 0.15


def raw(opcode, data, fin=True):
    return Frame(opcode, data, fin).serialize(mask=False)


def drops(log):
    return [event.error for event in logged(log, ev.ConnectionDropped)]


@pytest.fixture
def quick_close(monkeypatch):
    monkeypatch.setattr(_websockets, "CLOSE_SECONDS", SOON)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_text_turn_a_tool_round_and_a_drop(run, provider):
    cities = []

    async def weather(city: str) -> str:
        cities.append(city)
        return "sunny"

    async def main():
        profile = {"quiet_ms": 400} if provider == "gpt-live" else None
        settings = {"url": served.url, "api_key": KEY, "tools": [weather], "profile": profile}
        async with turnlog.connect(served.model, **settings) as session:
            assert "Hi" in (await ask(session)).text
            assert "sunny" in (await ask(session, "What is the weather in Oslo?")).text
            events = session.events()
            loop.call_soon_threadsafe(served.drop)
            while not isinstance((await anext(events)).event, ev.ConnectionDropped):
                pass
            assert "Again" in (await ask(session, "Again")).text
        return session

    with in_background(serve(provider, script=Script(words_per_piece=20))) as (served, loop):
        session = run(main)
    assert len(cities) == 1
    assert len(logged(session.log, ev.ConnectionOpened)) == 2
    assert turnlog.replay(session.log).history == session.history


# Refusals


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (MODEL, {"api_key": "wrong-key"}, "invalid_api_key"),
        ("openai:no-such-model", {}, "model_not_found"),
        (MODEL, {"options": {"no_such_setting": 1}}, "no_such_setting"),
        ("azure:gpt-realtime", {"api_key": "wrong-key"}, "401"),
        ("azure:no-such-model", {}, "404"),
        ("xai:grok-voice-latest", {"api_key": "wrong-key"}, "http_40"),
        ("gemini:gemini-3.8-live", {"api_key": "wrong-key"}, "API key"),
        ("gemini:no-such-model", {}, "no-such-model"),
        ("gemini:gemini-3.8-live", {"options": {"noSuchSetting": 1}}, "noSuchSetting"),
        ("gpt-live:gpt-live-1", {"api_key": "wrong-key"}, "401"),
        ("gpt-live:gpt-live-1", {"options": {"no_such_setting": 1}}, "no_such_setting"),
    ],
)
def test_a_wrong_key_model_or_setting_fails_with_the_providers_reason_and_no_redial(run, model, settings, reason):
    with in_background(serve(model.partition(":")[0])) as (served, _):
        given = {"url": served.url, "api_key": KEY, "log": (log := MemoryStore())} | settings
        error = run(lambda: failure(turnlog.connect(model, **given)))
    assert isinstance(error, turnlog.ProviderError)
    assert reason in str(error)
    assert len(drops(log)) == 1


@pytest.mark.parametrize(
    ("status", "body", "kind", "dials"),
    [
        (401, "Who are you?", turnlog.ProviderError, 1),
        (404, "No such path", turnlog.ProviderError, 1),
        (302, "Elsewhere", turnlog.ProviderError, 1),
        (429, "insufficient_quota", turnlog.ProviderError, 1),
        (429, "Slow down", turnlog.ConnectionLostError, 3),
        (500, "Broken", turnlog.ConnectionLostError, 3),
        (503, "Busy", turnlog.ConnectionLostError, 3),
    ],
)
def test_http_refusals(run, status, body, kind, dials):
    with scripted((status, body, {"Location": "/elsewhere"})) as server:
        error = run(lambda: failure(server.connect()))
    assert type(error) is kind
    assert f"http_{status}: {body}" in str(error)
    assert len(server.requests) == dials


@pytest.mark.parametrize("wait", ["1", "1.5", "9" * 400, "Fri, 01 Jan 2100 00:00:00 GMT"], ids=lambda wait: wait[:4])
def test_retry_after_is_obeyed_up_to_a_bound(run, monkeypatch, wait):
    monkeypatch.setattr(_redials, "LONGEST_RETRY_AFTER", 0.1)

    async def main():
        async with server.connect() as session:
            return {type(record.event): record.at for record in turnlog.replay(session.log).records()}

    with scripted((429, "Slow down", {"Retry-After": wait}), healthy) as server:
        times = run(main)
    assert times[ev.ConnectionOpened] - times[ev.ConnectionDropped] >= 0.099


async def refuse_key_in_band(socket):
    await socket.send(json.dumps({"type": "error", "error": {"code": "invalid_api_key", "message": "Expired."}}))
    await socket.close(3000, "invalid_api_key")


@pytest.mark.parametrize("refusal", [(401, "Expired"), refuse_key_in_band], ids=["at the upgrade", "after it"])
def test_a_key_function_is_asked_once_more_when_its_key_is_refused(run, refusal):
    async def key():
        return f"token-number-{len(server.requests)}"

    async def main():
        async with server.connect(api_key=key) as session:
            assert (await ask(session)).text == "Hello"

    with scripted(refusal, healthy) as server:
        run(main)
    assert [request.headers["Authorization"] for request in server.requests] == [
        "Bearer token-number-0",
        "Bearer token-number-1",
    ]
    for reconnect, dials in [(True, 2), (False, 1)]:
        with scripted(refusal) as server:
            error = run(lambda reconnect=reconnect: failure(server.connect(api_key=lambda: KEY, reconnect=reconnect)))
        assert isinstance(error, turnlog.ProviderError)
        assert len(server.requests) == dials


def test_a_port_where_nobody_listens(run):
    with sockets.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{bound.getsockname()[1]}"
        error = run(lambda: failure(turnlog.connect(MODEL, url=url, api_key=KEY, reconnect=QUICKLY)))
    assert isinstance(error, turnlog.ConnectionLostError)
    assert "after 2 redials" in str(error)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
@pytest.mark.parametrize("answer", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 101 OK\r\n\r\n"])
def test_a_server_that_does_not_speak_websocket(run, scheme, answer):
    async def talk(reader, writer):
        await reader.read(4096)
        writer.write(answer)
        writer.close()

    class Listening:
        async def __aenter__(self):
            self.server = await asyncio.start_server(talk, "127.0.0.1", 0)
            return self.server.sockets[0].getsockname()[1]

        async def __aexit__(self, *_):
            self.server.close()

    with in_background(Listening()) as (port, _):
        url = f"{scheme}://127.0.0.1:{port}"
        error = run(lambda: failure(turnlog.connect(MODEL, url=url, api_key=KEY, reconnect=False)))
    assert isinstance(error, turnlog.ConnectionLostError)


# Frames


def test_frames_that_make_no_sense_are_logged_and_passed_over(run):
    nonsense = [b"", b"not JSON", b"[]", b'{"type": 7}', b'{"type": "response.done", "response": 1}', b"[" * 100_000]
    nonsense.append(b'{"type": "response.output_text.delta", "delta": "\xff"}')

    async def step(socket):
        await greet(socket)
        await until_asked(socket)
        created, delta, done = (frame.encode() for frame in response("é"))
        delta = delta.replace(rb"\u00e9", "é".encode())
        pieces = [raw(Opcode.CONT, bytes([byte]), False) + raw(Opcode.PING, b"") for byte in delta]
        frames = [raw(Opcode.TEXT, frame) for frame in nonsense] + [raw(Opcode.BINARY, b"\x00\x80")]
        frames += [raw(Opcode.BINARY, created), raw(Opcode.TEXT, b"", False), *pieces, raw(Opcode.CONT, b"")]
        socket.transport.write(b"".join([*frames, raw(Opcode.TEXT, done)]))
        await socket.wait_closed()

    async def main():
        async with server.connect(record="frames") as session:
            assert (await ask(session)).text == "é"
        return session.log

    with scripted(step) as server:
        log = run(main)
    assert len(logged(log, ev.FrameSkipped)) == len(nonsense) + 1
    assert not drops(log)


@pytest.mark.parametrize("fragmented", [False, True])
def test_a_frame_over_the_limit_ends_the_call_before_it_is_read(run, quick_close, fragmented):
    async def step(socket):
        await greet(socket)
        start = raw(Opcode.TEXT, b"{", False) + b"\x80" if fragmented else b"\x81"
        socket.transport.write(start + b"\x7f" + (limits.FRAME_BYTES + 1 - fragmented).to_bytes(8))
        socket.transport.pause_reading()
        await stall()

    with scripted(step) as server:
        error = run(lambda: failure(server.connect()))
    assert error.code == "frame_too_large"
    assert len(server.requests) == 1


@pytest.mark.parametrize("end", [raw(Opcode.CLOSE, b"\x03\xf3"), b"\xff\x00"], ids=["close", "broken framing"])
def test_what_came_before_the_end_is_applied_though_the_server_keeps_the_socket_open(run, quick_close, end):
    async def step(socket):
        await greet(socket)
        await until_asked(socket)
        socket.transport.pause_reading()
        socket.transport.write(b"".join(raw(Opcode.TEXT, frame.encode()) for frame in response("First", "r0")) + end)
        await stall()

    async def main():
        async with server.connect() as session:
            return [(await ask(session)).text, (await ask(session)).text]

    with scripted(step, healthy) as server:
        assert run(main) == ["First", "Hello"]


def test_frames_are_read_while_writing_is_blocked(run, quick_close):
    blocked = threading.Event()

    async def step(socket):
        await greet(socket)
        socket.transport.pause_reading()
        await asyncio.to_thread(blocked.wait, loopback.PATIENCE)
        for frame in response("Unasked"):
            await socket.send(frame)
        await stall()

    async def main():
        async with server.connect() as session:
            replies = session.replies()
            await session.send(turnlog.Image(b"\x89PNG" + bytes(8 * limits.MIB)), respond=False)
            await anyio.wait_all_tasks_blocked()
            blocked.set()
            return (await anext(replies)).text

    with scripted(step) as server:
        assert run(main) == "Unasked"


def test_a_sender_faster_than_the_socket_loses_nothing(run):
    sound, heard = bytes(range(256)) * 4096 * 6, []

    async def step(socket):
        await greet(socket)
        while (frame := json.loads(await socket.recv()))["type"] == "input_audio_buffer.append":
            heard.append(base64.b64decode(frame["audio"]))
        await socket.close(4000, "heard it all")

    async def body(session):
        for start in range(0, len(sound), 4800):
            await session.send_audio(sound[start : start + 4800])
        await session.wait_for_reply(await session.commit_audio())

    with scripted(step) as server:
        assert "heard it all" in str(run(lambda: failure(server.connect(turn_detection=None), body)))
    assert b"".join(heard) == sound


def test_frames_on_both_sides_of_each_length_encoding_arrive_whole(run):
    frames, heard = [b"x" * length for length in (125, 126, 127, 65535, 65536)], []

    async def step(socket):
        await greet(socket)
        heard.extend([await socket.recv() for _ in frames])
        await socket.close(4000, "heard it all")

    async def body(session):
        session._engine.connection.adapter.frames += frames
        await ask(session)

    with scripted(step) as server:
        assert "heard it all" in str(run(lambda: failure(server.connect(), body)))
    assert heard == [frame.decode() for frame in frames]


# Stalls. Each shortens only the bound under test; any other would outlast the test's patience or change the error.


async def deaf(socket):
    await greet(socket)
    socket.transport.pause_reading()
    await stall()


async def flood(session):
    while True:
        await session.send_audio(bytes(48_000))


@pytest.mark.parametrize(
    ("step", "module", "bound", "body", "cause"),
    [
        (no_upgrade, _dialling, "DIAL_SECONDS", ask, "timed out"),
        (stall, _connection, "HANDSHAKE_SECONDS", ask, "did not finish the handshake"),
        (deaf, _connection, "CONGESTION_SECONDS", flood, "stopped reading"),
    ],
    ids=["upgrade", "handshake", "reading"],
)
def test_a_server_that_stalls_is_given_up_on(run, monkeypatch, quick_close, step, module, bound, body, cause):
    monkeypatch.setattr(module, bound, SOON)
    with scripted(step) as server:
        log = MemoryStore()
        error = run(lambda: failure(server.connect(reconnect=False, log=log), body))
    assert isinstance(error, turnlog.ConnectionLostError)
    assert cause in str(error)
    assert list(turnlog.replay(log).records())[-1].at < 5


def test_a_link_that_freezes_is_left_for_a_standby(run, quick_close):
    async def main():
        async with server.connect(reconnect=turnlog.Reconnect(freeze=0.6)) as session:
            return (await ask(session)).text, loopback.logged(session.log, ev.ConnectionDropped)

    with scripted(deaf, healthy) as server:
        text, [dropped] = run(main)
    assert (text, dropped.error.code) == ("Hello", "link_frozen")


def test_a_server_that_answers_pings_is_kept(run):
    pinged = threading.Event()

    async def step(socket):
        pings, process_event = [], socket.process_event

        def count(frame):
            pings.extend([frame] * (frame.opcode is Opcode.PING))
            if len(pings) == 3:
                pinged.set()
            process_event(frame)

        socket.process_event = count
        await healthy(socket)

    async def main():
        async with server.connect(reconnect=turnlog.Reconnect(freeze=1.5)) as session:
            await anyio.to_thread.run_sync(pinged.wait, loopback.PATIENCE)
            return (await ask(session)).text

    with scripted(step) as server:
        assert run(main) == "Hello"


@pytest.mark.parametrize("how", ["by leaving the block", "by cancelling"])
def test_the_server_is_told_of_a_normal_close(run, how):
    codes = []

    async def step(socket):
        await greet(socket)
        await socket.wait_closed()
        codes.append(socket.close_code)

    async def main():
        with anyio.CancelScope() as scope:
            async with server.connect():
                if how == "by cancelling":
                    scope.cancel()
                    await anyio.sleep_forever()

    with scripted(step) as server:
        run(main)
        server.wait_until_idle()
    assert codes == [1000]


@pytest.mark.parametrize("backlog", [0, 8 * limits.MIB])
def test_a_server_that_ignores_the_close_cannot_hold_us(run, quick_close, backlog):
    async def main():
        async with server.connect() as session:
            await session.send(turnlog.Image(b"\x89PNG" + bytes(backlog)))
            began = anyio.current_time()
        assert anyio.current_time() - began < 1.9
        return session.log

    with scripted(deaf) as server:
        assert logged(run(main))[-1] == ev.SessionEnded("closed")


# Leaving the block


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()]), SystemExit(3)], ids=repr)
def test_the_apps_own_error_comes_out_as_it_is(run, error):
    async def main():
        with pytest.raises(type(error)) as caught:
            async with server.connect() as session:
                raise error
        assert caught.value is error
        return session.log

    with scripted(healthy) as server:
        assert logged(run(main))[-1] == ev.SessionEnded("closed")


@pytest.mark.parametrize("step", [healthy, stall, no_upgrade, (503, "Busy")], ids=["body", "hello", "dial", "backoff"])
def test_cancelling_by_scope_closes_and_ends_the_log(run, quick_close, step):
    async def main():
        with anyio.move_on_after(SOON) as scope:
            async with server.connect(log=log, reconnect=turnlog.Reconnect(delay=60, max_delay=60)):
                await anyio.sleep_forever()
        assert scope.cancelled_caught

    log = MemoryStore()
    with scripted(step) as server:
        run(main)
    assert logged(log)[-1] == ev.SessionEnded("closed")
    assert list(turnlog.replay(log).records())[-1].at < 5


@pytest.mark.parametrize("how", ["once", "again and again", "by leaving asyncio.run"])
def test_native_cancellation_closes_and_ends_the_log(how):
    log, closed, codes = MemoryStore(), threading.Event(), []

    async def step(socket):
        await greet(socket)
        await socket.wait_closed()
        codes.append(socket.close_code)
        closed.set()

    async def call(entered):
        async with server.connect(log=log) as session:
            entered.set()
            await ask(session)

    async def main():
        task = asyncio.create_task(call(entered := asyncio.Event()))
        await entered.wait()
        if how != "by leaving asyncio.run":
            task.cancel()
            while how == "again and again" and task.cancel():
                await asyncio.sleep(0)
            await asyncio.wait([task])
            assert asyncio.all_tasks() <= {asyncio.current_task()}
        return task

    with scripted(step) as server:
        assert asyncio.run(main()).cancelled()
        assert closed.wait(loopback.PATIENCE)
    assert codes == [1000]
    assert logged(log)[-1] == ev.SessionEnded("closed")
