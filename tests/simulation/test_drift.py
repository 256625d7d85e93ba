"""The drift check, and mutants of the simulator and of the captures that must each turn it red."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from unittest import mock

import pytest
from support import RECORDINGS

from turnlog.cli import main
from turnlog.simulation.drift.captures import read_connections, refusal
from turnlog.simulation.drift.check import compare
from turnlog.simulation.drift.live import compare_live
from turnlog.simulation.drift.types import read_by_adapter
from turnlog.simulation.serve import serve
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.truth import Frame

KEYS = {"openai": "OPENAI_API_KEY", "gpt-live": "OPENAI_API_KEY", "xai": "XAI_API_KEY", "gemini": "GEMINI_API_KEY"}


def against_loopback(folder, providers, key="key"):
    """`--live`, with a simulated provider in the place of each one that is given a key."""

    async def run():
        async with AsyncExitStack() as stack:
            urls = {name: (await stack.enter_async_context(serve(name))).url for name in providers}
            return await asyncio.to_thread(compare_live, folder, {KEYS[name]: key for name in providers}, urls)

    return asyncio.run(run())


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    return folder, against_loopback(folder, KEYS)


@pytest.fixture
def capture(live, tmp_path):
    """Writes a provider's tool round as a capture, with `change` made to each frame received."""

    def write(provider, change=lambda frame: frame):
        [call] = read_connections(next(live[0].glob(f"{provider}-*")), "")
        return write_capture(tmp_path, call.model, call.sent, filter(None, map(change, call.received)))

    return write


def write_capture(folder, model, sent, received, *more):
    provider, _, name = model.partition(":")
    lines = [{"provider": provider, "model": name}, *({"dir": "send", "frame": frame} for frame in sent)]
    lines += [*({"dir": "recv", "frame": frame} for frame in received), *more]
    (folder / "call.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def critical(folder):
    return {(row.kind, row.subject) for row in compare(folder).critical}


def run(capsys, *args):
    with pytest.raises(SystemExit) as exit:
        main(["drift", *map(str, args)])
    return exit.value.code, *capsys.readouterr()


def renamed(old, new):
    return lambda frame: json.loads(json.dumps(frame).replace(f'"{old}"', f'"{new}"'))


def dropped(name):
    return lambda frame: None if f'"{name}"' in json.dumps(frame) else frame


def mutate_simulator(monkeypatch, change):
    send = Server._send
    monkeypatch.setattr(Server, "_send", lambda self, frame: send(self, new) if (new := change(frame)) else Frame({}))


# Green


@pytest.mark.skipif(not RECORDINGS, reason="TURNLOG_RECORDINGS names no folder of recordings")
def test_the_recordings_show_no_critical_drift(capsys):
    status, out, _ = run(capsys, RECORDINGS, "--json")
    report = json.loads(out)
    assert (status, report["critical"]) == (0, [])
    assert report["compared"] + len(report["skipped"]) == len(list(RECORDINGS.rglob("*.jsonl")))
    assert all("generated nothing" in skip["reason"] for skip in report["skipped"])


def test_live_records_and_compares_a_call_for_each_key(live):
    _, report = live
    assert (report.compared, report.critical, report.skipped) == (4, [], [])


def test_a_field_that_only_the_capture_has_is_a_note(capture, capsys):
    status, out, _ = run(capsys, capture("gemini", lambda frame: frame | {"novelty": 1}), "--notes")
    assert status == 0
    assert "note      gemini: novelty: recorded, and the simulator never sends it (call.jsonl)" in out
    assert "Captures compared: 1. 0 critical" in out


def test_a_missing_sdk_is_a_skip_and_the_adapter_still_counts(capture, monkeypatch):
    folder = capture("gemini")
    monkeypatch.setitem(sys.modules, "google.genai.types", None)
    mutate_simulator(monkeypatch, renamed("functionCalls", "calls"))
    report = compare(folder)
    assert [row.subject for row in report.critical] == ["toolCall functionCalls"]
    assert "google-genai" in report.skipped[0].reason


def test_the_events_of_gpt_live_come_from_its_adapter():
    events = read_by_adapter("live").events
    assert {"session.closed", "error", "response.event/response.failed", "response.event/error"} <= events.keys()
    assert not {"session.start", "response.event/response.create"} & events.keys()


# Mutants


@pytest.mark.parametrize(
    ("provider", "change", "subject"),
    [
        ("openai", renamed("call_id", "callId"), "response.output_item.done item<function_call>.call_id"),
        ("openai", dropped("response.output_item.done"), "response.output_item.done"),
        # The adapter does not read this one. The SDK and the capture have it.
        ("openai", dropped("rate_limits.updated"), "rate_limits.updated"),
        ("xai", renamed("input_tokens", "prompt_tokens"), "response.done usage.input_tokens"),
        ("gemini", renamed("promptTokenCount", "promptTokens"), "usageMetadata promptTokenCount"),
        # The capture does not have these two. The adapter and the SDK do.
        ("gemini", dropped("goAway"), "goAway"),
        ("gemini", renamed("ids", "callIds"), "toolCallCancellation ids"),
        ("gpt-live", renamed("start_ms", "from_ms"), "session.output_transcript.delta start_ms"),
        ("gpt-live", dropped("response.completed"), "response.event/response.completed"),
    ],
)
def test_a_mutant_of_the_simulator_is_critical(provider, change, subject, capture, monkeypatch):
    folder = capture(provider)
    mutate_simulator(monkeypatch, change)
    assert ("missing", subject) in critical(folder)


@pytest.mark.parametrize(
    ("provider", "change", "row"),
    [
        ("openai", renamed("delta", "chunk"), ("misnamed", "response.output_audio.delta delta")),
        ("openai", dropped("response.done"), ("dropped", "response.done")),
        ("gemini", renamed("functionCalls", "calls"), ("misnamed", "toolCall functionCalls")),
        ("gemini", renamed("turnComplete", "done"), ("dropped", "serverContent/turnComplete")),
        ("gemini", lambda f: {"toolCall": []} if "toolCall" in f else f, ("type", "toolCall")),
        ("gpt-live", dropped("response.output_item.added"), ("dropped", "response.event/response.output_item.added")),
        (
            "gpt-live",
            lambda frame: {key: value for key, value in frame.items() if key != "end_ms"},
            ("invented", "session.output_transcript.delta end_ms"),
        ),
    ],
)
def test_a_provider_that_has_changed_is_critical(provider, change, row, capture):
    assert row in critical(capture(provider, change))


def test_events_in_the_opposite_order_are_critical(capture, capsys):
    created, done = "response.created", "response.done"
    swapped = {created: done, done: created}
    folder = capture("xai", lambda frame: frame | {"type": swapped.get(frame["type"], frame["type"])})
    status, out, _ = run(capsys, folder)
    assert status == 1
    assert f"CRITICAL  xai: {done}: recorded before" in out


# Nothing to compare


def failed_response(**changes):
    details = {"type": "failed", "error": {"type": "insufficient_quota", "code": "insufficient_quota"}}
    response = {"id": "resp_7", "status": "failed", "status_details": details, "output": []}
    return {"type": "response.done", "response": response | {"usage": {"output_tokens": 0}} | changes}


def test_comparing_nothing_fails(tmp_path, capsys):
    status, out, _ = run(capsys, tmp_path, "--json")
    report = json.loads(out)
    assert (status, report["compared"], [row["kind"] for row in report["critical"]]) == (1, 0, ["empty"])


@pytest.mark.parametrize("received", [[], [{}]])
def test_a_capture_with_no_events_and_no_reason_is_critical(received, tmp_path):
    write_capture(tmp_path, "gemini:m", [{"setup": {}}], received, {"dir": "close", "code": 1011, "reason": ""})
    assert ("empty", "call.jsonl") in critical(tmp_path)


@pytest.mark.parametrize(
    ("model", "received", "close", "cited"),
    [
        ("openai:m", [{"type": "response.created"}, failed_response()], [], "insufficient_quota in resp_7"),
        ("gemini:m", [], [{"dir": "close", "code": 1007, "reason": "No such voice"}], "1007 (No such voice)"),
    ],
)
def test_a_provider_that_generated_nothing_is_a_skip_and_not_a_pass(model, received, close, cited, tmp_path):
    report = compare(write_capture(tmp_path, model, [], received, *close))
    [skip] = report.skipped
    assert cited in skip.reason
    assert (report.compared, [row.kind for row in report.critical]) == (0, ["empty"])


@pytest.mark.parametrize(
    "frames",
    [
        [failed_response(status="completed")],
        [failed_response(status_details=None)],
        [failed_response(output=[{"type": "message"}])],
        [failed_response(usage={"output_tokens": 3})],
        [{"type": "response.output_text.delta", "delta": "Hi"}, failed_response()],
        [{"type": "error", "error": {"message": "no code"}}],
    ],
)
def test_only_the_exact_shape_is_excused(frames, tmp_path):
    [connection] = read_connections(write_capture(tmp_path, "openai:m", [], frames) / "call.jsonl", "")
    assert refusal(connection) is None


def test_live_without_keys_says_why_and_fails_for_comparing_nothing(tmp_path, capsys):
    with mock.patch.dict(os.environ, clear=True):
        status, out, _ = run(capsys, tmp_path / "new", "--live")
    assert (status, out.count("there is no key: set ")) == (1, 6)
    assert "skipped   live xai: there is no key: set XAI_API_KEY" in out
    assert "there is no capture to compare" in out


def test_live_cites_a_refusal_and_fails_a_call_that_left_no_frames(tmp_path):
    report = against_loopback(tmp_path, ["openai", "gpt-live"], key="wrong-key")
    assert "generated nothing: invalid_api_key in event_" in report.skipped[0].reason
    [failed] = [row for row in report.critical if row.kind == "call"]
    assert failed.provider == "gpt-live" and "401" in failed.detail


@pytest.mark.parametrize("text", [None, "not a capture\n", '{"provider":"openai"}\n{"dir":"recv","frame":[]}\n'])
def test_bad_input_exits_2_with_one_line(text, tmp_path, capsys):
    if text:
        (tmp_path / "bad.jsonl").write_text(text)
    status, out, err = run(capsys, tmp_path if text else tmp_path / "bad")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "bad" in err
