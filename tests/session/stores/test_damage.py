"""Whole calls on a file that is cut short, or on a disk that fills up."""

import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
from session.stores.calls import kinds, results
from session.stores.virtual import Shop, call_on_a_full_disk, run_virtually
from session.stores.worker import PROCESSES
from support import PROVIDERS

import turnlog
from turnlog.core.log.records import LogReader
from turnlog.stores import open_store


def whole_log(provider, path):
    run_virtually(Shop().begin(provider, path))
    assert results(turnlog.replay(path)) == [("charge", "ok")]
    return path.read_bytes()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_call_is_finished_from_any_of_its_records(tmp_path, provider):
    lines = whole_log(provider, tmp_path / "whole.jsonl").splitlines(keepends=True)
    for count in range(2, len(lines) + 1):  # with no settings it is refused
        (path := tmp_path / f"{count}.jsonl").write_bytes(b"".join(lines[:count]))
        kept, shop = kinds(path), Shop()
        session = run_virtually(shop.finish(path))

        replay = turnlog.replay(path)
        asked, started, finished = (type in kept for type in ("input.queued", "tool.started", "tool.finished"))
        assert shop.runs == (asked and not started), kept
        assert results(replay) == [("charge", "unknown" if started and not finished else "ok")] * asked, kept
        assert (replay.history, replay.usage, replay.owed) == (session.history, session.usage, ()), kept


def cuts(whole):
    """Each size that leaves the header, with the lines that it leaves whole. A line needs no line end for that."""
    for size in range(whole.index(b"\n"), len(whole) + 1):
        yield size, whole[: whole.rindex(b"\n", 0, size + 1) + 1]


@pytest.mark.filterwarnings("ignore:.*cut off in mid-write")
def test_a_log_cut_at_any_byte_is_read_and_continued_as_if_cut_after_its_last_whole_record(tmp_path):
    """With the test above this covers every byte, at a fraction of the cost of a session for each."""
    whole = whole_log("openai", path := tmp_path / "call.jsonl")
    records = list(turnlog.replay(path).records())
    for size, kept in cuts(whole):
        path.unlink()
        path.write_bytes(whole[:size])
        seq, store = kept.count(b"\n") - 1, open_store(path)
        assert list(LogReader(store.read(), "cut")) == records[:seq], size
        store.claim()
        store.append(seq, [b"{}"])
        store.close()
        assert path.read_bytes() == kept + b"{}\n", size


def test_a_log_cut_at_any_byte_of_a_tool_s_records_resumes_with_a_warning_and_replays_without(tmp_path):
    whole = whole_log("openai", path := tmp_path / "call.jsonl")
    start, end = whole.rindex(b"\n", 0, whole.index(b"tool.started")), whole.index(b"\n", whole.index(b"tool.finished"))
    for size, kept in cuts(whole[: end + 1]):
        if size >= start:
            path.unlink()
            path.write_bytes(whole[:size])
            with warnings.catch_warnings(record=True, action="always") as warned:
                session = run_virtually((shop := Shop()).finish(path))
            assert any("cut off in mid-write" in str(warning.message) for warning in warned) == (size > len(kept))
            assert shop.runs == (b"tool.started" not in kept), size
            with warnings.catch_warnings(action="error"):
                assert turnlog.replay(path).history == session.history, size


def test_a_log_cut_inside_its_header_is_refused_and_left_alone(tmp_path):
    whole = whole_log("openai", path := tmp_path / "call.jsonl")
    for size in range(whole.index(b"\n")):
        path.write_bytes(whole[:size])
        with pytest.raises(turnlog.LogError, match=r"call\.jsonl is not a log: it(s first line is not| is empty)"):
            run_virtually(Shop().finish(path))
        assert path.read_bytes() == whole[:size]


@pytest.fixture(scope="module")
def elsewhere():
    with ProcessPoolExecutor(1, PROCESSES) as process:
        yield lambda *arguments: process.submit(call_on_a_full_disk, *arguments).result(60)


@pytest.mark.parametrize("first_lost", ["input.joined", "tool.started", "tool.finished", "session.ended"])
def test_a_full_disk_ends_in_a_clear_error_with_the_log_whole(tmp_path, elsewhere, first_lost):
    room = whole_log("openai", tmp_path / "trial.jsonl").index(first_lost.encode())
    runs, error = elsewhere(path := tmp_path / "call.jsonl", room, 100)
    assert error.startswith(f"Cannot write the log {path}: File too large.")
    assert path.read_bytes().endswith(b"}\n")
    assert first_lost not in kinds(path)
    assert runs == kinds(path).count("tool.started")

    shop = Shop()
    session = run_virtually(shop.finish(path))
    assert runs + shop.runs == 1
    assert results(session) == [("charge", "unknown" if first_lost == "tool.finished" else "ok")]


def test_a_disk_that_is_full_for_a_while_costs_nothing(tmp_path, elsewhere):
    whole_log("openai", trial := tmp_path / "trial.jsonl")
    assert elsewhere(path := tmp_path / "call.jsonl", trial.read_bytes().index(b"input.joined"), 10) == (1, None)
    assert kinds(path) == kinds(trial)
