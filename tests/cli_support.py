"""Running the command, and the files that its tests give it."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from turnlog.cli import main

COMMAND = [sys.executable, "-m", "turnlog.cli"]


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def cause(self):
        """The one line of a refusal."""
        assert self.status == 2, self
        [line] = self.err.splitlines()
        return line


def run(*args):
    """In this process, which is quicker than `start`."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, pytest.raises(SystemExit) as end:
        main([str(arg) for arg in args])
    return Ran(end.value.code, out.getvalue(), err.getvalue())


def start(*args, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *map(str, args)], encoding="utf-8", **pipes | options)


def finish(process, typed=None):
    try:
        out, err = process.communicate(typed, timeout=60)
    finally:
        process.kill()
    return Ran(process.returncode, out, err)


def capture_lines(question="Weather in Oslo?", answer="Sunny."):
    """Another client's text turn on OpenAI, a line a second."""
    content = [{"type": "input_text", "text": question}]
    item = {"type": "message", "role": "user", "content": content}
    place = {"response_id": "r1", "item_id": "i2", "output_index": 0, "content_index": 0}
    message = {"id": "i2", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]}
    done = {"id": "r1", "status": "completed", "output": [message], "usage": {"input_tokens": 12, "output_tokens": 5}}
    frames = [
        ("send", {"type": "session.update", "session": {"type": "realtime", "output_modalities": ["text"]}}),
        ("recv", {"type": "session.updated", "session": {}}),
        ("send", {"type": "conversation.item.create", "item": item}),
        ("recv", {"type": "conversation.item.added", "item": item | {"id": "i1"}}),
        ("send", {"type": "response.create"}),
        ("recv", {"type": "response.created", "response": {"id": "r1", "status": "in_progress"}}),
        ("recv", {"type": "response.output_text.delta", **place, "delta": answer}),
        ("recv", {"type": "response.done", "response": done}),
    ]
    lines = [{"dir": way, "frame": frame, "at": at} for at, (way, frame) in enumerate(frames)]
    return [{"provider": "openai", "model": "gpt-realtime"}, *lines]


def as_text(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def write_log(folder, lines=None):
    capture, log = folder / "source.jsonl", folder / "call.jsonl"
    capture.write_text(as_text(lines or capture_lines()), encoding="utf-8")
    assert run("import", capture, "-o", log).status == 0
    return log


def conversation(state):
    return [entry.get("text") or entry["parts"][0]["text"] for entry in state["history"]]
