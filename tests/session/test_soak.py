"""Five hundred calls over real loopback sockets, with drops and barge-ins, leave nothing behind."""

import base64
import functools
import gc
import json
import os
import sys

import anyio
import loopback
from loopback import ask, greet, response, scripted, until_asked

import turnlog
from turnlog import events as ev
from turnlog._runtime.logger import logger
from turnlog._runtime.runtime import Runtime

run = loopback.run

CALLS, AT_ONCE = 500, 25  # on each of asyncio and trio
SPEECH = base64.b64encode(bytes(48_000)).decode()


async def talked_over_then_dropped(seen, socket):
    """A call's first connection has a barge-in and is cut in mid-reply. Its second, which is given a seed, answers."""
    await greet(socket)
    await until_asked(socket)
    if socket.request.path in seen:
        seen.remove(socket.request.path)
        frames = response("Back again")
    else:
        seen.add(socket.request.path)
        cancelled = {"id": "r1", "status": "cancelled", "status_details": {"reason": "turn_detected"}}
        heard = {"item_id": "u1", "transcript": "Wait"}
        for frame in [
            {"type": "response.created", "response": {"id": "r1"}},
            {"type": "response.output_audio.delta", "response_id": "r1", "item_id": "a1", "delta": SPEECH},
            {"type": "input_audio_buffer.speech_started", "item_id": "u1"},
            {"type": "response.done", "response": cancelled},
            {"type": "input_audio_buffer.speech_stopped", "item_id": "u1"},
            {"type": "input_audio_buffer.committed", "item_id": "u1"},
            {"type": "conversation.item.input_audio_transcription.completed"} | heard,
            {"type": "response.created", "response": {"id": "r2"}},
        ]:
            await socket.send(json.dumps(frame))
        await (await socket.ping())  # the client has read it all
        socket.transport.abort()
        return
    for frame in frames:
        await socket.send(frame)
    await socket.wait_closed()


def open_files():
    return len(os.listdir("/dev/fd"))


def test_a_soak_leaves_no_task_socket_or_memory_behind(run, tmp_path, monkeypatch):
    monkeypatch.setattr(loopback, "PATIENCE", 120)
    monkeypatch.setattr(logger, "disabled", True)  # pytest would keep the line about each drop

    async def call(number):
        log = tmp_path / f"{number}.jsonl" if number % 10 == 0 else None
        async with server.connect(url=f"{server.url}/{number}", log=log) as session:
            audio = session.audio()
            assert (await ask(session)).status == "interrupted"
            assert (await session.wait_for_reply()).text == "Back again"
            assert (await anext(audio)).clear
        assert len(loopback.logged(session.log, ev.ConnectionDropped)) == 1

    async def after(numbers):
        for start in numbers[::AT_ONCE]:
            async with anyio.create_task_group() as group:
                for number in range(start, start + AT_ONCE):
                    group.start_soon(call, number)
        await anyio.to_thread.run_sync(server.wait_until_idle)
        await anyio.wait_all_tasks_blocked()
        server.requests.clear()
        gc.collect()
        return len(anyio.get_running_tasks()), open_files(), sys.getallocatedblocks()

    def sessions():
        return sum(type(thing) in (turnlog.Session, Runtime) for thing in gc.get_objects())

    async def main():
        gc.collect()
        others = sessions()
        tasks, files, blocks = await after(range(2 * AT_ONCE))  # the first calls fill caches
        later_tasks, later_files, later_blocks = await after(range(2 * AT_ONCE, CALLS))
        assert (later_tasks, later_files, sessions()) == (tasks, files, others)
        assert later_blocks - blocks < 5 * CALLS  # one call allocates thousands

    with scripted(functools.partial(talked_over_then_dropped, set())) as server:
        run(main)
