"""No await of a session's can starve the event loop, or outlast the session."""

import contextlib
import inspect

import anyio
import loopback
from loopback import ask, greet, healthy, scripted

import turnlog
from turnlog.simulation.world.call import Call

run = loopback.run

AWAITS = {
    "send": lambda session: session.send("Hi", respond=False),
    "send_audio": lambda session: session.send_audio(b"\0\0"),
    "send_video_frame": lambda session: session.send_video_frame(None),
    "commit_audio": lambda session: session.commit_audio(),
    "clear_audio": lambda session: session.clear_audio(),
    "request_reply": lambda session: session.request_reply(),
    "update": lambda session: session.update(instructions="Be brief."),
    "say": lambda session: session.say("Hi"),
    "send_keys": lambda session: session.send_keys("1"),
    "aside": lambda session: session.aside("Why?"),
    "compact": lambda session: session.compact("So far."),
    "hang_up": lambda session: session.hang_up(),
    "wait_for_idle": lambda session: session.wait_for_idle(0),
    "interrupt": lambda session: session.interrupt(),
    "approve": lambda session: session.approve("none"),
    "reject": lambda session: session.reject("none"),
    "wait_for_reply": lambda session: session.wait_for_reply(),
    "wait_for_playback": lambda session: session.wait_for_playback(),
    "suspend": lambda session: session.suspend(),
}


def test_every_await_is_listed():
    awaited = {name for name, member in vars(turnlog.Session).items() if inspect.iscoroutinefunction(member)}
    assert {name for name in awaited if not name.startswith("_")} == {*AWAITS, "close"}


def test_each_await_is_a_checkpoint_and_does_nothing_if_cancelled(run):
    async def passed_by(session):
        names = []
        for name, begin in AWAITS.items():
            with anyio.CancelScope() as scope, contextlib.suppress(turnlog.TurnlogError):
                scope.cancel()
                await begin(session)
            names += [] if scope.cancelled_caught else [name]
        return names

    async def main():
        async with server.connect() as session:
            assert await passed_by(session) == []
        assert await passed_by(session) == []
        return session

    with scripted(healthy) as server:
        events = loopback.logged(run(main).log)
    assert [event.type for event in events] == ["session.configured", "connection.opened", "session.ended"]


def test_a_source_that_never_waits_does_not_keep_the_call_from_redialling(run):
    async def hang_up(socket):
        await greet(socket)
        await socket.recv()

    async def endless():
        for _ in range(1_000_000):
            yield b"\0\0"
        raise AssertionError("nothing else was let run")

    async def main():
        async with anyio.create_task_group() as tasks, server.connect() as session:
            records = session.events()
            tasks.start_soon(session.send_audio, endless())
            async for record in records:
                if record.event.type == "connection.opened":
                    break

    with scripted(hang_up, healthy) as server:
        run(main)
    assert len(server.requests) == 2


async def quiet():
    await anyio.sleep_forever()
    yield b""


def test_a_quiet_source_ends_with_a_close(run):
    async def main():
        async with anyio.create_task_group() as tasks, server.connect() as session:
            tasks.start_soon(session.send_audio, quiet())
            return await ask(session)

    with scripted(healthy) as server:
        assert run(main).text == "Hello"


def test_a_quiet_source_ends_with_the_error_that_ended_the_session():
    with Call("openai", limits=turnlog.Limits(seconds=5)) as call:
        task = call.world.loop.create_task(call.session.send_audio(quiet()), context=call.world.context)
        call.advance(6)
        assert isinstance(task.exception(), turnlog.LimitError)
