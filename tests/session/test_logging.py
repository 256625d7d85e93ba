"""What the `turnlog` logger is told: which call, what befell it, and nothing that was said."""

import logging

import anyio
import pytest
from session.open_call import hold_open

import turnlog
from turnlog.simulation import ScriptedCall

OPENAI, XAI = "openai:gpt-realtime-2.1", "xai:grok-voice-latest"
SECRET = "swordfish"


@pytest.fixture
def told(caplog):
    """The lines about a call so far, with their levels and without its id."""
    caplog.set_level(logging.DEBUG, "turnlog")

    def lines(call):
        records, id = [record for record in caplog.records if record.name == "turnlog"], str(call.session.log)
        assert SECRET not in caplog.text + repr([vars(record) for record in records])
        assert {(record.call, record.getMessage()[: len(id) + 3]) for record in records} <= {(id, f"[{id}] ")}
        return [f"{record.levelname} {record.getMessage()[len(id) + 3 :]}" for record in records]

    return lines


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])
def test_a_healthy_call_says_nothing(told, provider):
    with ScriptedCall(provider) as call:
        hold_open(call)
        call.user_says(SECRET)
        call.model_starts_saying("One two three")
        call.user_says("Stop")
        call.finish()
        assert told(call) == []


def test_a_drop_its_failed_dials_and_the_redial(told, caplog, tmp_path):
    with ScriptedCall() as call:
        hold_open(call, log=tmp_path / "100%s.jsonl", metadata={"tenant": "acme"})
        call.fail_next_dial()
        call.do(call.session._runtime.line.on_closed, 1011, f"cannot process {SECRET}")
        call.advance(1)
        assert told(call) == [
            f"WARNING The connection to {OPENAI} dropped (closed, close_1011).",
            f"WARNING Could not dial {OPENAI} (dial_failed).",
            f"INFO Connected to {OPENAI}, after 0.2 s.",
        ]
    assert (caplog.records[-1].call, caplog.records[-1].metadata) == (str(tmp_path / "100%s.jsonl"), {"tenant": "acme"})


def test_a_failover_a_handoff_and_a_fatal_end(told):
    with ScriptedCall() as call:
        hold_open(call, first=[OPENAI, XAI], reconnect=turnlog.Reconnect(attempts=0))
        call.drop()
        call.await_connection()
        call.do(lambda: call.session.update(model=OPENAI))
        call.advance(2)
        call.fail_next_dial(times=9)
        call.drop()
        with pytest.raises(turnlog.ConnectionLostError):
            call.result()
        lines = told(call)
    assert lines[1] == f"WARNING Failing over from {OPENAI} to {XAI}."
    assert lines[3:5] == [f"INFO Handed over from {XAI} to {OPENAI}.", "INFO Moving to a new connection."]
    assert lines[-1] == "ERROR Ended with ConnectionLostError."


def test_a_reply_that_is_given_up_and_a_limit(told):
    with ScriptedCall() as call:
        hold_open(call, reply_timeout=2, limits=turnlog.Limits(seconds=3))
        call.do(call.session.send, SECRET)
        with pytest.raises(turnlog.LimitError):
            call.result()
        lines = told(call)
    assert lines[0] == "WARNING A reply was given up (timed_out, reply_timeout)."
    assert lines[-1] == "ERROR Ended with LimitError: The session reached its limit of 3 s."


async def fail(word: str):
    raise KeyError(word)


def test_tools_that_raise_time_out_or_do_not_exist(told, caplog):
    @turnlog.tool(timeout=1)
    async def stall(word: str):
        await anyio.sleep_forever()

    with ScriptedCall() as call:
        hold_open(call, tools=[fail, stall])
        call.user_says("Go")
        call.model_calls_together(("fail", {"word": SECRET}), ("stall", {"word": SECRET}))
        call.advance(2)
        call.provider.begin()
        call.provider.call([(SECRET, {})])
        assert told(call) == [
            "WARNING The tool fail raised KeyError.",
            "WARNING The tool stall timed out (timed_out).",
            "WARNING The tool of an unknown name failed (error).",
        ]
    assert f'File "{__file__}", line {fail.__code__.co_firstlineno + 1}, in fail\nKeyError' in caplog.text


def test_an_exception_that_is_hidden_from_the_model_is_logged_whole(caplog):
    with ScriptedCall() as call:
        hold_open(call, tools=[fail], hide_tool_errors=True)
        call.user_says("Go")
        call.model_calls("fail", word=SECRET)
    assert f"KeyError: '{SECRET}'" in caplog.text


def test_a_resumed_call_names_the_audio_that_it_needs_again(told):
    with ScriptedCall() as call:
        hold_open(call)
        call.do(lambda: call.session.say(SECRET, audio=bytes(480_000), interruptible=False))
        call.do(call.session.suspend)
        log = call.session.log
    with ScriptedCall() as call:
        hold_open(call, turnlog.resume, log)
        [owed] = call.session.owed
        assert told(call) == [
            "INFO Suspended.",
            f"WARNING The audio of {owed.id} went with the last process. Call say() with its words and audio again.",
        ]


def test_with_no_handler_only_an_exception_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("turnlog"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("turnlog"), "handlers", [])
    with ScriptedCall() as call:
        hold_open(call, tools=[fail])
        call.drop()
        call.user_says("Go")
        call.model_calls("fail", word=SECRET)
    printed = capsys.readouterr().err
    assert (printed.count("[in memory"), "raised KeyError" in printed, SECRET in printed) == (1, True, False)
