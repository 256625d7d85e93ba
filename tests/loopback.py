"""A scriptable server on a loopback port. It has a thread and a loop of its own, so its client can use any loop."""

import asyncio
import json
import logging
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import pytest
import trio
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

import turnlog
from turnlog import events as ev

MODEL = "openai:gpt-realtime-2.1"
KEY = "sk-test-0123456789abcdef"
QUICKLY = turnlog.Reconnect(attempts=2, delay=0.001)
PATIENCE = 15  # only a failing test waits this long

_QUIET = logging.Logger("loopback", logging.CRITICAL)


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    """Runs an async function as an app would. anyio's pytest plugin has a runner of its own, which hides faults."""

    def runner(main):
        async def bounded():
            with anyio.fail_after(PATIENCE):
                return await main()

        return asyncio.run(bounded()) if request.param == "asyncio" else trio.run(bounded)

    return runner


@contextmanager
def in_background(opening):
    """Holds an async context manager open on another thread. Yields its value and its loop."""
    started, state = threading.Event(), {}

    async def hold():
        async with opening as value:
            state.update(value=value, loop=asyncio.get_running_loop(), stop=asyncio.Event())
            started.set()
            await state["stop"].wait()

    thread = threading.Thread(target=lambda: asyncio.run(hold()), daemon=True)
    thread.start()
    assert started.wait(PATIENCE)
    try:
        yield state["value"], state["loop"]
    finally:
        state["loop"].call_soon_threadsafe(state["stop"].set)
        thread.join(PATIENCE)


class Scripted:
    """Each connection takes the next step, and the last repeats: an async function, or (status, body, headers)."""

    def __init__(self, steps):
        self.steps, self.requests, self.url = steps, [], ""
        self._tasks = {}

    def connect(self, **settings):
        return turnlog.connect(MODEL, **{"url": self.url, "api_key": KEY, "reconnect": QUICKLY} | settings)

    def wait_until_idle(self):
        async def idle():
            await asyncio.gather(*self._tasks)

        asyncio.run_coroutine_threadsafe(idle(), self._loop).result(PATIENCE)

    async def _upgrade(self, socket, request):
        socket.step = step = self.steps[min(len(self.requests), len(self.steps) - 1)]
        self.requests.append(request)
        self._tasks[task := asyncio.current_task()] = socket
        task.add_done_callback(self._tasks.pop)
        if step is no_upgrade:
            await stall()
        if not isinstance(step, tuple):
            return None
        response = socket.respond(step[0], step[1])
        response.headers.update(*step[2:])
        return response

    async def _converse(self, socket):
        with suppress(ConnectionClosed):
            await socket.step(socket)

    @asynccontextmanager
    async def serving(self, host="127.0.0.1", tls=None):
        settings = {"process_request": self._upgrade, "max_size": None, "logger": _QUIET, "compression": None}
        async with serve(self._converse, host, 0, ssl=tls, **settings) as server:
            self.url = f"{'wss' if tls else 'ws'}://{host}:{server.sockets[0].getsockname()[1]}"
            self._loop = asyncio.get_running_loop()
            yield self
            for task, socket in self._tasks.items():
                socket.transport.abort()
                task.cancel()


@contextmanager
def scripted(*steps):
    with in_background(Scripted(steps).serving()) as (server, _):
        yield server


async def stall(_socket=None):
    await asyncio.Future()


async def no_upgrade():
    """A step that never answers the HTTP request."""


async def greet(socket):
    await socket.recv()
    await socket.send('{"type": "session.updated"}')


def response(text, id="r1"):
    return [
        json.dumps({"type": "response.created", "response": {"id": id}}),
        json.dumps({"type": "response.output_text.delta", "response_id": id, "delta": text}),
        json.dumps({"type": "response.done", "response": {"id": id, "status": "completed"}}),
    ]


async def until_asked(socket):
    while (frame := json.loads(await socket.recv()))["type"] != "response.create":
        if frame["type"] == "conversation.item.create":
            await socket.send(json.dumps({"type": "conversation.item.added", "item": frame["item"]}))


async def healthy(socket):
    await greet(socket)
    while True:
        await until_asked(socket)
        for frame in response("Hello"):
            await socket.send(frame)


async def ask(session, text="Hi"):
    return await session.wait_for_reply(await session.send(text))


async def failure(opening, body=ask):
    """The error that ends a call."""
    with pytest.raises(turnlog.TurnlogError) as caught:
        async with opening as session:
            await body(session)
    assert "turnlog failed" not in str(caught.value)
    return caught.value


def logged(log, kind=ev.Event):
    return [record.event for record in turnlog.replay(log).records() if isinstance(record.event, kind)]
