"""What a type checker makes of an app."""

import re

from mypy import api

APP = """
import turnlog
from turnlog.entries import UserEntry
from turnlog.events import ResponseStarted


@turnlog.tool(timeout=5, approval=True)
def right() -> None: ...


@turnlog.tool(timout=5)  # wrong
def wrong() -> None: ...


async def main(started: ResponseStarted, entry: UserEntry) -> None:
    turnlog.connect("openai:m", audio_format="mulaw")  # wrong
    turnlog.connect("openai:m", turn_detection="server-vad")  # wrong
    async with turnlog.connect("openai:m", audio_format="ulaw") as session:
        reply = await session.wait_for_reply()
        print(reply.status == "answered", started.response_id, entry.text, turnlog.events.ToolFinished)
        print(reply.status == "answerd")  # wrong
"""


def test_typos_are_type_errors_and_nothing_else_is(tmp_path):
    (path := tmp_path / "app.py").write_text(APP)
    output, _, _ = api.run([str(path), "--strict", "--config-file=", f"--cache-dir={tmp_path}"])
    wrong = {number for number, line in enumerate(APP.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(number) for number in re.findall(r"app\.py:(\d+): error", output)} == wrong, output


def test_events_and_entries_are_modules():
    from turnlog.entries import CutEntry
    from turnlog.events import ResponseStarted

    assert (ResponseStarted("r").type, CutEntry("r", 0, 0, "").kind) == ("response.started", "cut")
