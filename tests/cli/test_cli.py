"""The command as a whole, and `replay`."""

import os
import signal
import subprocess
import sys

import click
import pytest
from cli_support import capture_lines, conversation, finish, run, start, write_log

from turnlog import Usage, cli
from turnlog.cli.commands import replay
from turnlog.stores import MemoryStore


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path)


def seq_of(log, kind):
    records = run("replay", log, "--events", "--json").json["events"]
    return next(record["seq"] for record in records if record["event"]["type"] == kind)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_is_listed_and_has_help(name):
    assert f"  {name} " in run("--help").out
    assert run(name, "--help").out.startswith(f"Usage: turnlog {name}")


def test_a_command_is_imported_only_when_it_is_used(log):
    code = "import atexit, sys, turnlog.cli; atexit.register(lambda: print(*sys.modules)); turnlog.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "replay", log], capture_output=True, text=True, check=True)
    modules = set(done.stdout.splitlines()[-1].split())
    assert "turnlog.cli.commands.replay" in modules
    assert not modules & {
        "turnlog.cli.commands.demo",
        "turnlog.cli.commands.view",
        "turnlog.simulation",
        "websockets",
        "hypothesis",
    }


def test_version():
    result = run("--version")
    assert result.status == 0 and result.out.startswith("turnlog ")


def test_no_command_prints_the_help():
    result = run()
    assert result.status == 2 and "Commands:" in result.err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["dance"], "No such command 'dance'"),
        (["replay"], "Missing argument 'LOG'"),
        (["replay", "missing.jsonl"], "Cannot read missing.jsonl: No such file"),
        (["replay", "odd\n\x1b[2J"], "odd \\x1b[2J"),
        (["replay", "."], "Is a directory"),
        (["replay", "ftp://host/log"], "redis://"),
        (["replay", "call.jsonl", "--at", "-1"], "--at"),
        (["replay", "call.jsonl", "--at", "999"], "no record 999"),
        (["replay", "call.jsonl", "--follow", "--json"], "cannot be combined"),
        (["import", "source.jsonl", "-o", "no/folder/log"], "Cannot write the log no/folder/log"),
        (["demo", "--provider", "acme"], "'acme' is not one of"),
        (["demo", "--log", "call.jsonl"], "exists already"),
        (["serve", "--port", "70000"], "--port"),
        (["chat", "gpt-4"], "is not a model"),
        (["chat", "openai:gpt-realtime"], "OPENAI_API_KEY"),
    ],
)
def test_bad_input_exits_2_with_one_line(log, monkeypatch, args, cause):
    monkeypatch.chdir(log.parent)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert cause in run(*args).cause


def test_a_failed_check_exits_1(monkeypatch):
    monkeypatch.setattr(replay, "command", click.command()(lambda: click.get_current_context().exit(1)))
    assert run("replay") == (1, "", "")


def test_a_closed_pipe_is_quiet(log):
    reader, writer = os.pipe()
    os.close(reader)
    result = finish(start("replay", log, stdout=writer))
    os.close(writer)
    assert (result.status, result.err) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_one_line(log):
    with open("/dev/full", "w") as full:
        assert "No space left" in finish(start("replay", log, stdout=full)).cause


@pytest.mark.parametrize("encoding", ["ascii", "cp437"])
def test_a_terminal_that_cannot_show_the_text(tmp_path, encoding):
    log = write_log(tmp_path, capture_lines(answer="晴れ"))
    result = finish(start("replay", log, env=os.environ | {"PYTHONIOENCODING": encoding}))
    assert (result.status, result.err) == (0, "")
    assert "\\u6674\\u308c" in result.out or "晴れ" in result.out  # click takes ASCII for a misconfigured UTF-8


def test_the_transcript(log):
    heading, rest = run("replay", log).out.split("\n", 1)
    assert heading.startswith("openai:gpt-realtime, 7.0 s, ") and heading.endswith(" records, ended (closed)")
    assert rest.splitlines() == [
        "",
        "  0:02.0  user       Weather in Oslo?",
        "  0:05.0  assistant  Sunny.",
        "",
        "Usage: 12 input and 5 output tokens in 1 billed response",
    ]


def test_drops_and_errors_are_shown_where_they_happened(tmp_path):
    lines = capture_lines()
    error = {"type": "error", "error": {"code": "slow_down", "message": "Too fast."}}
    lines.insert(5, {"dir": "recv", "frame": error, "at": 3.5})
    lines += [{"dir": "close", "code": 1011, "reason": "oops", "at": 8}, lines[1] | {"at": 9}, lines[2] | {"at": 10}]
    rows = run("replay", write_log(tmp_path, lines)).out.splitlines()[2:7]
    assert [row[10:19].strip() for row in rows] == ["user", "! error", "assistant", "! drop", "! back"]
    assert rows[1].endswith("slow_down: Too fast.") and "oops" in rows[3] and rows[4].endswith("after 2.00 s")


def test_json_has_every_usage_key_even_when_nothing_was_billed(log):
    for options, tokens in (([], 12), (["--at", "0"], 0)):
        usage = run("replay", log, "--json", *options).json["usage"]
        assert usage.keys() == {*Usage.__struct_fields__, "by_response", "by_model"}
        assert usage["input_tokens"] == tokens
    by_response = run("replay", log, "--json").json["usage"]["by_response"]
    assert by_response["r1"].keys() == set(Usage.__struct_fields__)


def test_at_shows_what_was_pending_and_owed(log):
    at = seq_of(log, "response.text")
    state = run("replay", log, "--at", at, "--json").json
    assert conversation(state) == ["Weather in Oslo?"]
    assert [entry["status"] for entry in state["pending"]] == ["open"]
    [owed] = state["owed"]
    out = run("replay", log, "--at", at).out
    assert "not ended" in out and "Pending:\n  0:05.0  assistant  Sunny. [open]" in out
    assert f"Owed:\n  0:04.0  input      {owed['id']} " in out
    assert len(run("replay", log, "--at", at, "--events").out.splitlines()) == at + 1


def test_explain(log):
    assert [" ".join(line.split()) for line in run("replay", log, "--explain").out.splitlines()[1:]] == [
        "1.000 s waiting for the provider to start a response",
        "1.000 s waiting for the first output of r1",
        "1.000 s waiting for the end of r1",
        f"3.000 s in all: answered, by response.ended at record {seq_of(log, 'response.ended')}",
        "",
        "Silences: 1, 2.0 s in all. The longest:",
        "",
        "0:04.0 silence 2.0 s, until the reply began",
        "1.000 s waiting for the provider to start a response",
        "1.000 s waiting for the first output of r1",
    ]
    assert "in all: still owed" in run("replay", log, "--explain", "--at", seq_of(log, "response.text")).out
    [told] = run("replay", log, "--explain", "--json").json["obligations"]
    assert [stage["kind"] for stage in told["stages"]] == ["provider", "first_output", "generation"]


def test_follow_prints_a_log_that_grows_in_arbitrary_pieces(log, monkeypatch):
    whole, expected = log.read_bytes(), run("replay", log).out.splitlines()[2:]
    sizes = iter(range(37, len(whole) + 37, 37))
    log.write_bytes(b"")
    monkeypatch.setattr(replay.time, "sleep", lambda _: log.write_bytes(whole[: next(sizes)]))
    result = run("replay", log, "--follow")
    assert (result.status, result.out.splitlines(), result.err) == (0, expected, "")


def test_follow_outlasts_an_outage_of_a_remote_store(log, monkeypatch):
    class Flaky(MemoryStore):
        remote, reads = True, 0

        def read(self, start=0):
            self.reads += 1
            if self.reads in (2, 3):
                raise OSError("connection refused")
            return iter(lines[start : 5 if self.reads == 1 else None])

    lines, expected = log.read_bytes().splitlines(), run("replay", log).out.splitlines()[2:]
    monkeypatch.setattr(replay.time, "sleep", lambda _: None)
    monkeypatch.setattr(replay, "open_store", lambda _: Flaky())
    result = run("replay", log, "--follow")
    assert (result.status, result.out.splitlines()) == (0, expected)


def test_follow_prints_before_the_call_ends_and_ctrl_c_is_quiet(log):
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    process = start("replay", log, "--follow")
    assert "Weather in Oslo?" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.status, result.err) == (130, "")
