"""A whole call while its Redis server is away."""

import anyio
import pytest
from session.stores.calls import ask, kinds, next_event, open_line, until_it_ends, until_stored
from session.stores.redis_servers import RedisServer

import turnlog

pytestmark = pytest.mark.anyio


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path, password="hunter2", appendonly="yes") as server:
        server.log = f"redis://:hunter2@127.0.0.1:{server.port}/0#call"
        yield server


async def test_a_restart_in_mid_reply_loses_no_event_and_interrupts_no_audio(server):
    async with open_line(words_per_piece=1) as line, line.connect(server.log) as session:
        records, audio = session.events(), session.audio()
        id = await session.send("one two three four")
        chunks = [await anext(audio)]
        await until_stored(server.log, "response.audio_began")

        server.kill()
        reply = await session.wait_for_reply(id)  # all the rest is heard with no server
        await anyio.to_thread.run_sync(server.start)
        await ask(session, "five")

    chunks += [chunk async for chunk in audio]
    published = [record async for record in records]
    replay = turnlog.replay(server.log)
    assert list(replay.records())[published[0].seq :] == published
    assert replay.history == session.history
    assert (reply.status, reply.text) == ("answered", "You said: one two three four")
    assert [chunk.end_ms for chunk in chunks if chunk.response_id == chunks[0].response_id] == [*range(200, 1201, 200)]
    assert not any(chunk.clear for chunk in chunks)
    assert "connection.dropped" not in kinds(server.log)


async def test_a_tool_waits_for_the_server_to_come_back(server):
    stored_when_run = []

    def charge():
        stored_when_run.append(kinds(server.log)[-1])

    async with open_line() as line, line.connect(server.log, tools=[charge]) as session:
        records = session.events()
        server.kill()
        id = await session.send("Please charge me.")
        await next_event(records, "tool.started")
        await anyio.to_thread.run_sync(server.start)
        assert (await session.wait_for_reply(id)).status == "answered"
    assert stored_when_run == ["tool.started"]


async def test_a_server_that_has_lost_the_log_ends_the_call_with_a_clear_error(server):
    async with open_line() as line, line.connect(server.log) as session:
        records = session.events()
        server.admin.flushall()
        await session.send("Hello")
        with pytest.raises(turnlog.LogError, match="#call is gone") as raised:
            await until_it_ends(records)
    assert "hunter2" not in str(raised.value)


async def test_no_call_begins_while_the_server_is_down(server):
    server.kill()
    async with open_line() as line:
        for opening in (line.connect(server.log), line.resume(server.log)):
            with pytest.raises(turnlog.LogError, match=rf"redis://127.0.0.1:{server.port}/0#call: .*refused"):
                await opening.__aenter__()
