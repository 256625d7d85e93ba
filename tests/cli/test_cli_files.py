"""Logs and captures as people really save them."""

import bz2
import gzip
import json
import re
import unicodedata

import pytest
from cli_support import as_text, capture_lines, conversation, finish, run, start, write_log

QUESTION, ANSWER = "¿Qué tal? 天気は？ مرحبا 👩‍👩‍👧 e\u0301", "नमस्ते 🌍 a\u2028b\x85c"  # noqa: RUF001


@pytest.fixture(params=["log", "capture"])
def kind(request):
    return request.param


@pytest.fixture
def text(kind, tmp_path):
    lines = capture_lines(QUESTION, ANSWER)
    return as_text(lines) if kind == "capture" else write_log(tmp_path, lines).read_text(encoding="utf-8")


@pytest.fixture
def read(kind, tmp_path):
    """Replays a file with this content, after importing it if it is a capture."""

    def read(content, *options):
        path, notes = tmp_path / "saved.jsonl", ""
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if kind == "capture":
            imported = run("import", path, "-o", path := tmp_path / "imported.jsonl")
            if imported.status:
                assert not path.exists()
                return imported
            notes = imported.err
        replayed = run("replay", path, *(options or ["--json"]))
        return replayed._replace(err=notes + replayed.err)

    return read


def edited(text, edit):
    lines = [json.loads(line) for line in text.rstrip("\n").split("\n")]
    return as_text(edit(lines))


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="as written"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text: "\ufeff" + text, id="byte-order mark"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n \t\n\n"), id="blank lines"),
        pytest.param(lambda text: text.rstrip("\n"), id="no final newline"),
        pytest.param(lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n").rstrip("\r\n"), id="all of these"),
        pytest.param(lambda text: re.sub(r"[^\0-~]", lambda m: json.dumps(m[0])[1:-1], text), id="escaped"),
        pytest.param(lambda text: text.replace('{"', '{"from_later": [1], "'), id="unknown fields"),
    ],
)
def test_the_way_of_saving_changes_nothing(text, read, save):
    result = read(save(text))
    assert conversation(result.json) == [QUESTION, ANSWER]
    assert (result.json["usage"]["input_tokens"], result.json["usage"]["output_tokens"]) == (12, 5)
    assert (result.json["owed"], result.err) == ([], "")


def test_a_lone_surrogate_costs_one_character(text, read):
    assert conversation(read(text.replace("🌍", "\\ud83c")).json) == [QUESTION, ANSWER.replace("🌍", "\ufffd")]


@pytest.mark.parametrize("torn", ['{"seq": 99, "dir": "recv", "text": "🌍'.encode()[:-2], b"{", b"\0" * 64])
def test_a_torn_last_line_is_left_out_with_one_warning(text, read, torn):
    result = read(text.encode() + torn, "--json", "--events", "--explain")
    assert conversation(result.json) == [QUESTION, ANSWER]
    [warning] = result.err.splitlines()
    assert re.fullmatch(rf"turnlog: warning: .*saved.jsonl, line {text.count(chr(10)) + 1} was cut off.*", warning)


@pytest.mark.parametrize("damage", [lambda line: line[:20], lambda line: "[]", lambda line: "[" * 100_000])
def test_damage_in_the_middle_names_the_line(text, read, damage):
    lines = text.split("\n")
    lines[3] = damage(lines[3])
    assert "saved.jsonl, line 4 is damaged" in read("\n".join(lines)).cause


def test_text_in_a_legacy_encoding_names_the_line(text, read):
    number = text[: text.index("é")].count("\n") + 1
    assert f"line {number} is damaged" in read(text.encode().replace("é".encode(), b"\xe9")).cause


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_is_named_as_the_cause(text, read, encoding):
    assert "UTF-16" in read(text.encode(encoding)).cause


def test_an_empty_file(read):
    assert "it is empty" in read("").cause


@pytest.mark.parametrize("options", [[], ["--events"], ["--explain"], ["--follow"], ["--json"]])
def test_control_characters_do_not_reach_the_terminal(tmp_path, options):
    hostile = "a\x1b[2J\x07\r\x08\x7f\x9b\u202eb"
    lines = capture_lines(hostile, hostile)
    lines[0]["model"] += hostile
    lines.insert(3, {"dir": "recv", "frame": {"type": "error", "error": {"code": hostile, "message": hostile}}})
    log = write_log(tmp_path, lines)
    log.write_bytes(log.read_bytes().replace(b'"r1"', json.dumps(hostile).encode()))
    result = run("replay", log, *options)
    assert result.status == 0 and "[2J" in result.out
    assert {char for char in result.out if unicodedata.category(char) in ("Cc", "Cf")} == {"\n"}


def test_a_newer_format_is_refused_by_name(tmp_path):
    log = write_log(tmp_path)
    log.write_text(edited(log.read_text(), lambda lines: [lines[0] | {"version": 2}, *lines[1:]]))
    assert "format version 2" in run("replay", log).cause
    assert "format version 2" in run("import", log, "-o", tmp_path / "again.jsonl").cause


def test_an_unknown_event_is_passed_over(tmp_path):
    def add(lines):
        records = [*lines[1:3], {"at": 1, "event": {"type": "weather.changed", "to": "rain"}}, *lines[3:]]
        return [lines[0], *(record | {"seq": seq} for seq, record in enumerate(records))]

    log = write_log(tmp_path)
    log.write_text(edited(log.read_text(), add))
    assert conversation(run("replay", log, "--json").json) == ["Weather in Oslo?", "Sunny."]
    assert "weather.changed" in run("replay", log, "--events").out


def test_a_missing_record_is_damage(tmp_path):
    log = write_log(tmp_path)
    log.write_text(edited(log.read_text(), lambda lines: lines[:3] + lines[4:]))
    assert "line 4: expected record 2, found 3" in run("replay", log).cause


def test_import_passes_over_unknown_frames_and_warns_of_malformed_ones(tmp_path):
    lines = capture_lines()
    lines[3:3] = [{"dir": "recv", "frame": frame} for frame in ({"type": "later.thing"}, [1], "text")]
    (capture := tmp_path / "capture.jsonl").write_text(as_text(lines))
    result = run("import", capture, "-o", tmp_path / "log.jsonl")
    assert result.status == 0 and "2 frames were not understood and left out, starting at line 5" in result.err
    assert conversation(run("replay", tmp_path / "log.jsonl", "--json").json) == ["Weather in Oslo?", "Sunny."]


def test_import_names_a_provider_that_it_does_not_know(tmp_path):
    (capture := tmp_path / "capture.jsonl").write_text('{"provider": "acme"}')
    assert "'acme'" in run("import", capture, "-o", tmp_path / "log.jsonl").cause


def test_a_log_and_a_capture_are_not_mistaken_for_each_other(tmp_path):
    log = write_log(tmp_path)
    assert "use `turnlog import`" in run("replay", tmp_path / "source.jsonl").cause
    assert "is a log already" in run("import", log, "-o", tmp_path / "again.jsonl").cause


def test_import_never_overwrites(tmp_path):
    log = write_log(tmp_path)
    before = log.read_bytes()
    assert "exists already" in run("import", tmp_path / "source.jsonl", "-o", log).cause
    assert log.read_bytes() == before


@pytest.mark.parametrize("pack, cause", [(gzip.compress, "compressed with gzip"), (bz2.compress, "compressed")])
def test_compression_is_named_as_the_cause(text, read, pack, cause):
    assert cause in read(pack(text.encode())).cause


@pytest.mark.parametrize("name, options", [("-", []), ("/dev/stdin", ["--json", "--events", "--explain"])])
def test_a_log_that_is_piped_in_reads_as_its_file_does(tmp_path, name, options):
    log = write_log(tmp_path)
    assert finish(start("replay", name, *options), log.read_text()) == run("replay", log, *options)


def test_following_a_pipe_ends_with_the_pipe(tmp_path):
    unended = "".join(write_log(tmp_path).read_text().splitlines(keepends=True)[:-1])
    result = finish(start("replay", "-", "--follow"), unended)
    assert result.status == 0 and "Sunny." in result.out


def test_a_capture_that_is_piped_in(tmp_path):
    assert finish(start("import", "-", "-o", tmp_path / "log"), as_text(capture_lines())).status == 0
    assert conversation(run("replay", tmp_path / "log", "--json").json) == ["Weather in Oslo?", "Sunny."]


@pytest.mark.parametrize("save", [as_text, json.dumps, lambda lines: json.dumps(lines, indent=2)])
@pytest.mark.parametrize("sides", [("send", "recv"), ("recv",)])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_capture_with_no_header(tmp_path, save, sides, labelled):
    lines = [line if labelled else line["frame"] for line in capture_lines()[1:] if line["dir"] in sides]
    (capture := tmp_path / "capture.json").write_text(save(lines))
    log = tmp_path / "log.jsonl"
    assert "--provider" in run("import", capture, "-o", log).cause
    assert run("import", capture, "-o", log, "--provider", "openai")[::2] == (0, "")
    assert conversation(run("replay", log, "--json").json) == ["Weather in Oslo?", "Sunny."]


@pytest.mark.parametrize(
    "save, provider, cause",
    [
        (as_text, "gemini", "no frame that gemini"),
        (lambda frames: json.dumps(frames)[:-9], "openai", "begins as a JSON array"),
        (lambda frames: "\n".join(json.dumps(frame, indent=2) for frame in frames), "openai", "over several lines"),
    ],
)
def test_bare_frames_that_cannot_be_read(tmp_path, save, provider, cause):
    (capture := tmp_path / "capture.json").write_text(save([line["frame"] for line in capture_lines()[1:]]))
    assert cause in run("import", capture, "-o", tmp_path / "log.jsonl", "--provider", provider).cause


def test_a_page_never_replaces_a_log_that_has_a_byte_order_mark(tmp_path):
    log = write_log(tmp_path)
    log.write_text("\ufeff" + log.read_text())
    assert "looks like a log" in run("view", log, "-o", log).cause


@pytest.mark.parametrize(
    "save, cause", [(lambda text: text.replace("\n", "\r"), "end in CR"), (lambda text: f"```\n{text}```", "malformed")]
)
def test_a_first_line_that_is_not_json_is_named_as_the_cause(text, read, save, cause):
    assert cause in read(save(text)).cause
