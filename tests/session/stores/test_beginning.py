"""A log has a call's settings before the call begins, and one in which nothing happened blocks no name."""

import threading

import anyio
import pytest
from session.stores.calls import ask, kinds, open_line
from session.stores.virtual import run_virtually

import turnlog
from turnlog._transport.network import NETWORK
from turnlog.stores import FileStore, MemoryStore

MODEL = "openai:gpt-realtime-2.1"
SETTINGS = {
    "instructions": "Be brief.",
    "audio_format": "ulaw",
    "history": [{"role": "user", "content": "I am Ada."}] * 2,
}


class Remote(MemoryStore):
    remote = True


async def enter(opening):
    async with opening as session:
        return session, list(session.log.read())


def test_a_worker_that_dies_as_connect_returns_leaves_the_settings():
    _, lines = run_virtually(enter(turnlog.connect(MODEL, log=Remote(), **SETTINGS)))
    session, _ = run_virtually(enter(turnlog.resume(MemoryStore(lines))))
    setups = [record.event.setup for record in turnlog.replay(session.log).records() if hasattr(record.event, "setup")]
    assert [(setup.instructions, setup.input_format.encoding) for setup in setups] == [("Be brief.", "ulaw")] * 2
    assert [entry.text for entry in session.history] == ["I am Ada."] * 2


@pytest.mark.parametrize("kept", range(1, 6))
def test_a_log_that_lacks_some_of_its_settings_or_history_is_refused(kept):
    _, lines = run_virtually(enter(turnlog.connect(MODEL, **SETTINGS)))
    with pytest.raises(turnlog.LogError, match="never began"):
        run_virtually(enter(turnlog.resume(MemoryStore(lines[:kept]))))


def test_a_disk_that_fills_after_the_header_fails_connect_and_frees_the_name(tmp_path):
    class Full(FileStore):
        def append(self, seq, lines):
            raise OSError(28, "No space left on device")

    with pytest.raises(turnlog.LogError, match="No space left"):
        run_virtually(enter(turnlog.connect(MODEL, log=Full(tmp_path / "call.jsonl"))))
    run_virtually(enter(turnlog.connect(MODEL, log=tmp_path / "call.jsonl")))


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["memory", "file", "redis"])
async def test_a_connect_that_failed_can_be_tried_again_with_its_log(new_log, kind):
    def no_key():
        raise OSError

    log = MemoryStore() if kind == "memory" else new_log(kind)
    with pytest.raises(turnlog.ConnectionLostError):
        await enter(turnlog.connect(MODEL, log=log, api_key=no_key, reconnect=False, **SETTINGS))
    assert kinds(log)[-1] == "session.ended"
    async with open_line() as line:
        async with line.connect(log, history=[{"role": "user", "content": "I am Bo."}]) as session:
            await ask(session, "Hi")
        assert [entry.text for entry in turnlog.replay(log).history][:2] == ["I am Bo.", "Hi"]
        with pytest.raises(turnlog.LogConflictError):
            await enter(line.connect(log))
    assert turnlog.replay(log).history == session.history


def test_a_call_that_is_still_dialling_keeps_its_name():
    async def main():
        NETWORK.get().failing_dials, log = 3, Remote()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(enter, turnlog.connect(MODEL, log=log))
            await anyio.sleep(0.2)
            with pytest.raises(turnlog.LogConflictError, match="holds a log already"):
                await enter(turnlog.connect(MODEL, log=log))
        return kinds(log)

    assert run_virtually(main())[-2:] == ["connection.opened", "session.ended"]


@pytest.mark.anyio
async def test_resume_reads_a_file_off_the_event_loop(tmp_path, monkeypatch):
    threads, opened = set(), FileStore._raw_lines

    def watched(store, *arguments, **settings):
        threads.add(threading.current_thread())
        return opened(store, *arguments, **settings)

    async with open_line() as line:
        async with line.connect(log := tmp_path / "call.jsonl") as session:
            await session.suspend()
        monkeypatch.setattr(FileStore, "_raw_lines", watched)
        async with line.resume(log):
            assert threads and threading.current_thread() not in threads
