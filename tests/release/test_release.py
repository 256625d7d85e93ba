"""What a release offered keeps working. `pin.py` made each folder here: never change or remove a file in one."""

import json
import shutil
from pathlib import Path

import pytest
from release import surface
from support import includes

import turnlog
from turnlog import cli
from turnlog.simulation import ScriptedCall

RELEASES = [file.parent for file in sorted(Path(__file__).parent.glob("*/surface.json"))]
LOGS = [log for release in RELEASES for log in sorted(release.glob("*.jsonl"))]
each_log = pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name}-{log.stem}")


def broken_promises(release):
    promised = json.loads((release / "surface.json").read_text())
    return list(surface.broken_promises(promised, surface.surface(sorted(release.glob("*.jsonl")))))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_all_that_the_manual_offered_is_still_there(release):
    assert broken_promises(release) == []


def test_each_kind_of_break_is_noticed(monkeypatch):
    async def request_reply(self, language): ...
    async def commit_audio(self, respond=False): ...
    def to_messages(history, *, instructions=None): ...

    def without_seq(command, *arguments, printed=surface.printed):
        output = printed(command, *arguments) if command == "replay" else {}  # the others would run the broken methods
        return {key: value for key, value in output.items() if key != "seq"}

    to_messages.__module__ = "turnlog"
    view = cli.group.get_command(None, "view")
    monkeypatch.delattr(turnlog.Session, "clear_audio")
    monkeypatch.setattr(turnlog.Session, "request_reply", request_reply)
    monkeypatch.setattr(turnlog, "to_messages", to_messages)
    monkeypatch.setattr(turnlog, "LogConflictError", turnlog.UsageError)
    monkeypatch.setattr(view, "params", [option for option in view.params if "--no-audio" not in option.secondary_opts])
    monkeypatch.setattr(surface, "printed", without_seq)
    monkeypatch.setattr(turnlog.Session, "commit_audio", commit_audio)
    assert set(broken_promises(RELEASES[0])) >= {
        "turnlog.Session.clear_audio is gone",
        "turnlog.Session.request_reply(language) is new, and required",
        "turnlog.Session.commit_audio(respond) had default=True, and now has False",
        "turnlog.to_messages(instructions) had position=1, and now has None",
        "turnlog.LogConflictError is a LogError is gone",
        "turnlog view [--no-audio] is gone",
        "turnlog replay --json: .seq is gone",
    }


@each_log
def test_a_log_opens_whole(log):
    replayed = surface.printed("replay", log, "--events")
    assert includes(replayed, json.loads(log.with_suffix(".json").read_text()))
    assert includes(replayed["events"], [json.loads(line) for line in log.read_text().splitlines()[1:]])


@each_log
def test_a_log_resumes_and_the_call_goes_on(log, tmp_path):
    provider, _, moment = log.stem.rpartition("-")
    runs = []

    async def weather(city: str) -> str:
        """Today's weather."""
        runs.append(city)
        return "Sun"

    async def handler():
        async with turnlog.resume(copy, tools=[weather]) as session:
            await session.wait_for_reply()
            return await session.wait_for_reply(await session.send("The weather in Bodø?"))

    copy = shutil.copy(log, tmp_path)
    with ScriptedCall() as call:
        call.world.truth.serial = 1000  # a provider does not give out the log's ids again
        call.autopilot()
        call.start(handler())
        reply = call.result()
        told = "\n".join(call.received())

    assert (reply.status, "Sun" in reply.text, runs) == ("answered", True, ["Bodø"])
    assert call.session.model.startswith(f"{provider}:")
    assert "Be kind." in json.dumps(call.sent_frames())
    assert [text for text in ("I am Åse.", "Rain in Oslo", "Never mind", "And in Bergen?") if text not in told] == []
    before, after = turnlog.replay(log).history, turnlog.replay(copy).history
    assert after[: len(before)] == before
    results = [entry.status for entry in after if entry.kind == "tool_result"]
    assert results == ["ok", "unknown" if moment == "crashed" else "ok", "ok"]
