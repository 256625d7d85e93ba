import json
import math
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import duckdb
import pytest
from cli_support import COMMAND, finish, run, start
from playwright.sync_api import sync_playwright
from session.stores.redis_servers import RedisServer
from support import ROOT, needs
from written_call import STARTED_AT, WrittenCall, book_a_table, spoken_bill

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem, Request, Usage
from turnlog.cost import cost
from turnlog.stores import open_store

MODELS = ["openai:gpt-realtime-2.1", "gemini:gemini-3.8-live", "azure:my-deployment"]
DAY = 86400
MARKUP = "</td><script>alert(1)</script><img src=x>\"'; DROP TABLE calls; --\x1b[2J$style"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "turnlog" / "stats"


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def stats(*arguments):
    return run("stats", *arguments, "--json").json


def waits(seconds, **setup):
    call = WrittenCall(**setup)
    call.model_says(call.user_says("Hello"), "Hi.", after=seconds, usage=spoken_bill(10, 20))
    call.add(1)
    return call.end()


def test_what_the_app_says_for_itself_is_no_reply_latency(logs):
    call = WrittenCall()
    call.add(ev.InputQueued("in_1", Request(words="Welcome."), True))
    call.model_says("in_1", "Welcome.", after=0.1)
    call.model_says(call.user_says("Hello"), "Hi.", after=2)
    call.end().save(logs / "a.jsonl")
    figures = stats(logs, "--sql", "SELECT kind FROM turns WHERE latency IS NOT NULL ORDER BY start")
    assert figures["rows"] == [{"kind": "say"}, {"kind": "speech"}]
    assert (figures["latency"]["count"], figures["latency"]["p50"]) == (1, 2)


# A fleet with five bad calls, of which only the first has a long wait for its reply's first sound


def ordinary(dice):
    labels = {"line": dice.choice(["sales", "support", "billing"]), "id": dice.getrandbits(64)}
    call = WrittenCall(dice.choice(MODELS), STARTED_AT + dice.uniform(0, 9 * DAY), metadata=labels)
    for _ in range(dice.randint(1, 6)):
        call.add(dice.choice([1, 3, 90]))  # a caller who takes their time is owed nothing
        cause = call.user_says("word " * dice.choice([2, 8, 150])) if dice.random() < 0.8 else call.user_types("Hi")
        if dice.random() < 0.05:
            call.drop()
            call.add(dice.uniform(0.2, 2), ev.ConnectionOpened(), ev.ReplyRequested((cause,)))
        if dice.random() < 0.3:
            status = dice.choice(["ok"] * 9 + ["error"])
            cause = call.tool_round(cause, "look_up", {}, "found", dice.uniform(0.1, 3), status=status)
        words = dice.choice([3, 12, 120])
        call.model_says(cause, " ".join(["word"] * words), dice.lognormvariate(-0.5, 0.4), spoken_bill(50, 9 * words))
        call.add(0.2 * words)
    return call if dice.random() < 0.03 else call.end(Problem("quota") if dice.random() < 0.03 else None)


def slow_tool(call, asked):
    call.model_says(call.tool_round(asked, "find_order", {}, "found", 40), "Here it is.")


def dead_air_after_filler(call, asked):
    filler = call.model_begins(asked, "One moment.", after=0.4)
    call.add(ev.ResponseEnded(filler, "completed", (asked,), final=False), 33)
    call.model_says(asked, "Here it is.")


def outage(call, asked):
    call.model_begins(asked, "Here it", after=0.4)
    call.drop()
    call.add(27, ev.ConnectionOpened(), ev.ReplyRequested((asked,)))
    call.model_says(asked, "Here it is.")


def caller_gives_up(call, asked):
    call.add(21)


def approval_never_comes(call, asked):
    response = call.model_begins(asked)
    call.add(ev.CallAssembled(response, "call_1", "refund", {}))
    call.model_ends(response, asked)
    call.add(ev.ApprovalRequested("call_1", "refund", {}), 15)


PLANTED = [slow_tool, dead_air_after_filler, outage, caller_gives_up, approval_never_comes]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, dice, planted = tmp_path_factory.mktemp("fleet"), random.Random(1), []
    paths = [folder / f"shelf-{number % 7}" / f"call-{number}.jsonl" for number in range(500)]
    dice.shuffle(paths)
    for number, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        if number < len(PLANTED):
            call = WrittenCall(started_at=STARTED_AT + number * DAY, metadata={"line": "support"})
            PLANTED[number](call, call.user_says("Where is my order?"))
            planted.append(str(call.end().save(path)))
        else:
            ordinary(dice).save(path)
    return folder, planted


def test_five_bad_calls_come_first_among_500(fleet):
    folder, planted = fleet
    figures = stats(folder, "--jobs", 2)
    assert figures["calls"] == 500 and figures["damaged"] == []
    assert [call["log"] for call in figures["worst"][:5]] == planted
    stages = [call["silence_stage"] for call in figures["worst"][:5]]
    assert stages == ["tool", "provider", "connection", "provider", "approval"]
    assert len(figures["worst"]) == 10 and figures["worst"][5]["longest_silence"] < 10
    text = run("stats", folder).out.partition("Worst calls\n")[2].splitlines()
    assert [line.split()[0] for line in text[1:6]] == planted and text[1].endswith("the tool find_order")


def test_the_figures_are_those_of_each_call_s_replay(fleet):
    def percentiles(values):
        ranked = sorted(values)
        ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
        found = {name: ranked[math.ceil(rank * len(ranked)) - 1] for name, rank in ranks.items()}
        return pytest.approx({"count": len(ranked), **found}, abs=0.005, rel=0.005)

    folder, _ = fleet
    figures, calls = stats(folder), [turnlog.replay(log) for log in folder.glob("*/*.jsonl")]
    for group, chosen in [
        (figures, calls),
        (figures["by_model"][MODELS[1]], [call for call in calls if call.model == MODELS[1]]),
        (figures["by_metadata"]["line"]["sales"], [call for call in calls if call.metadata["line"] == "sales"]),
        (figures["by_day"]["2027-01-02"], [call for call in calls if 15 <= (call.started_at - STARTED_AT) / 3600 < 39]),
    ]:
        costs, latencies = [cost(call) for call in chosen], [call.latency for call in chosen]
        assert group["calls"] == sum(group["outcomes"].values()) == len(chosen)
        assert group["longest_silence"] == percentiles(max(s.seconds for s in call.silences) for call in chosen)
        assert group["latency"] == percentiles(wait.seconds for latency in latencies for wait in latency.replies)
        assert group["drops"] == sum(len(latency.reconnects) for latency in latencies)
        assert group["replies"]["answered"] == sum(r.status == "answered" for call in chosen for r in call.replies)
        assert group["cost"] == pytest.approx(float(sum(each.known for each in costs)), abs=1e-6)
        assert group["unpriced"] == sum(each.total is None for each in costs)
    assert figures["outcomes"].keys() == {"closed", "error", "open"}
    assert figures["ungrouped"] == ["id"] and list(figures["by_metadata"]) == ["line"]


def test_bills_that_do_not_add_up_are_priced_apart(logs):
    bills = {
        "gemini:gemini-2.5-pro": [Usage(input_tokens=150_000, responses=1)] * 2,  # dearer above 200,000 in a request
        MODELS[0]: [Usage(input_tokens=n, input_audio_tokens=50, responses=1) for n in (10, 500)],
    }
    for number, (model, usages) in enumerate(bills.items()):
        call = WrittenCall(model)
        for usage in usages:
            call.model_says(call.user_types("Hi"), "Hello.", usage=usage)
        call.end().save(logs / f"{number}.jsonl")
    for call in stats(logs, ROOT / "tests/logs", "--worst", 100)["worst"]:
        priced = cost(turnlog.replay(call["log"]))
        assert (call["cost"], call["cost_is_whole"]) == (pytest.approx(float(priced.known)), priced.total is not None)


def test_memory_does_not_hold_the_calls(logs, tmp_path):
    def peak(calls):
        for number in range(len(os.listdir(logs)), calls):
            os.link(log, logs / f"{number}.jsonl")
        tracemalloc.start()
        try:
            assert stats(logs, "--jobs", 1, "--no-cache")["calls"] == calls
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    log = book_a_table(WrittenCall("compatible:local")).save(tmp_path / "call.jsonl")
    stats(log)  # for its imports
    assert peak(100) + 300 * 600 > peak(400)  # room for each log's name, and not for its figures


# What is read


def test_only_what_changed_is_read_again(logs, cache):
    for number in range(4):
        waits(number + 1).save(logs / f"{number}.jsonl")
    first = stats(logs)
    assert first["read"] == 4 and stats(logs) == first | {"read": 0}
    waits(9).save(logs / "1.jsonl")  # of the same size
    waits(7).save(logs / "15.jsonl")
    (logs / "3.jsonl").unlink()
    changed = stats(f"{logs}/../logs/")
    assert changed["read"] == 2 and [call["longest_silence"] for call in changed["worst"]] == [9, 7, 3, 1]
    assert stats(logs, "--no-cache")["read"] == 4
    [file] = cache.iterdir()
    assert file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda kept: kept[: len(kept) // 2], lambda kept: b"nonsense", lambda kept: b""])
def test_a_damaged_cache_costs_only_time(damage, logs, cache):
    waits(2).save(logs / "call.jsonl")
    first = stats(logs)
    [file] = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert stats(logs) == first


def test_a_cache_that_cannot_be_written_is_a_warning(logs, tmp_path):
    (tmp_path / "cache").touch()
    ran = run("stats", waits(2).save(logs / "call.jsonl"), "--json")
    assert ran.json["calls"] == 1 and "The cache cannot be kept" in ran.err


def test_a_damaged_log_is_named_each_time_and_passed_over(logs):
    whole = waits(2).save(logs / "good.jsonl").read_bytes()
    lines = whole.splitlines(keepends=True)
    (logs / "windows.jsonl").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    (logs / os.fsdecode(b"caf\xe9.jsonl")).write_bytes(whole)
    (logs / "torn.jsonl").write_bytes(whole[:-9])
    (logs / "far.jsonl").write_bytes(whole.replace(b"1798794000.0", b"1e300"))
    (logs / "gap.jsonl").write_bytes(b"".join(lines[:3] + lines[4:]))
    (logs / "garbled.jsonl").write_bytes(b"".join([*lines[:3], b"\xff\n", *lines[3:]]))
    (logs / "empty.jsonl").touch()
    (logs / "notes.txt").write_text("no log")
    for _ in range(2):
        ran = run("stats", logs, "--json")
        assert [call["longest_silence"] for call in ran.json["worst"]] == [2] * 5
        assert [Path(bad["log"]).stem for bad in ran.json["damaged"]] == ["empty", "gap", "garbled"]
        assert [line.split(": ")[1] for line in ran.err.splitlines()] == ["passed over"] * 3 + ["warning"]
        assert "gap.jsonl, line 4" in ran.err and "torn.jsonl" in ran.err
    assert ran.json["by_day"]["unknown"]["calls"] == 1


def test_a_log_counts_once_however_it_is_reached(logs, tmp_path):
    log = waits(1).save(logs / "call.jsonl")
    (tmp_path / "link").symlink_to(logs)
    assert stats(logs, log, tmp_path / "link", tmp_path)["calls"] == 1


def test_no_logs_is_no_error_but_no_folder_is(logs, tmp_path):
    assert run("stats", logs, "-o", tmp_path / "page.html") == (0, "0 calls, 0.0 minutes\n", "")
    assert stats(logs, "--sql", "SELECT count(*) n FROM turns", "--parquet", tmp_path)["rows"] == [{"n": 0}]
    assert "No such file" in run("stats", tmp_path / "other").cause


def test_logs_in_redis(logs, tmp_path):
    def put(name, call):
        header, *lines = call.log.read()
        store = open_store(f"{url}#{name}")
        store.create(header)
        store.append(0, lines)
        return store

    waits(1.5).save(logs / "call.jsonl")
    with RedisServer(tmp_path / "redis", password="hunter2") as server:
        url = server.url.replace("//", "//:hunter2@")
        live = WrittenCall()
        live.user_says("Hello")
        writer = put("live", live)
        for number in range(70):
            put(f"call-{number}", waits(number / 10))
        ran = run("stats", url, logs, "--json", "--jobs", 2, "-o", tmp_path / "page.html")
        assert (ran.json["calls"], ran.json["worst"][0]["log"]) == (72, f"{server.url}#call-69")
        assert stats(url, logs)["read"] == 0 and stats(f"{url}#call-6*")["calls"] == 11

        live.add(30)
        writer.append(0, list(live.end().log.read())[1:])
        turnlog.stores.delete(f"{url}#call-1")
        put("call-1", waits(0.1, started_at=STARTED_AT + DAY))  # differs only in its header
        again = stats(url, logs)
        assert (again["read"], again["worst"][0]["longest_silence"], len(again["by_day"])) == (2, 30, 2)
    pages = [page.read_text() for page in tmp_path.rglob("*.html")]
    assert len(pages) == 11 and "hunter2" not in "".join([ran.out, ran.err, *pages])


def test_it_needs_no_extra(logs):
    waits(2).save(logs / "call.jsonl")
    without = "import sys; sys.modules.update(duckdb=None, genai_prices=None); from turnlog.cli import main; main()"

    def bare(*options):
        command = [sys.executable, "-P", "-c", without, "stats", logs, *options]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    stats(logs)  # its prices must not be taken for this one's
    figures = json.loads(bare("--json", "-o", logs / "page.html").stdout)
    assert (figures["cost"], figures["worst"][0]["longest_silence"]) == (None, 2)
    assert "turnlog[cost]" in bare().stdout and "turnlog[stats]" in bare("--sql", "SELECT 1").stderr


def test_a_terminal_is_shown_progress(fleet):
    terminal, stderr = pty.openpty()
    process = start("stats", fleet[0] / "shelf-0", "--json", stderr=stderr)
    assert finish(process).json["calls"] == 72
    shown = b""
    while b"72/72" not in shown:
        shown += os.read(terminal, 65536)
    os.close(terminal), os.close(stderr)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_no_worker(stop, fleet, logs):
    for copy in range(2):
        shutil.copytree(fleet[0], logs / str(copy), copy_function=os.link)
    terminal, stderr = pty.openpty()
    with subprocess.Popen([*COMMAND, "stats", logs, "--jobs", "2"], stdout=subprocess.PIPE, stderr=stderr) as process:
        shown = b""
        while b" 64/1000" not in shown:
            shown += os.read(terminal, 65536)
        process.send_signal(stop)
        assert process.communicate(timeout=60)[0] == b""  # the workers too have closed the pipe
    os.close(terminal), os.close(stderr)
    if stop == signal.SIGINT:
        assert process.returncode == 130 and stats(logs)["read"] <= 1000 - 64


# Tables


def test_sql_has_calls_turns_and_tools(logs, tmp_path):
    book_a_table(WrittenCall(metadata={"shop": MARKUP, "floor": 2})).end().save(logs / "it's.jsonl")
    query = """
        SELECT started_at, metadata->>'shop' AS shop, drops, turns, tools, name, tools.seconds
        FROM calls JOIN tools USING (log) ORDER BY start LIMIT 1"""
    assert stats(logs, "--sql", query)["rows"] == [
        {"started_at": "2027-01-01 09:00:00", "shop": MARKUP, "drops": 1, "turns": 3, "tools": 2}
        | {"name": "find_tables", "seconds": 1.4}
    ]
    assert "\x1b" not in run("stats", logs, "--sql", query).out + run("stats", logs).out
    ran = run("stats", logs, "--sql", "SELECT kind, status, latency, silence, error FROM turns ORDER BY start LIMIT 2;")
    assert ran.out.splitlines() == [
        "kind    status    latency  silence  error",
        "speech  answered  2.4      2.4      NULL",
        "speech  answered  0.42     0.42     NULL",
    ]
    assert len(run("stats", logs, "--sql", "FROM range(2500)").out.splitlines()) == 2501


@pytest.mark.parametrize(("query", "cause"), [("SELEC 1", "syntax error"), ("FROM call", "calls"), ("", "a query")])
def test_a_bad_query_is_explained(query, cause, logs):
    assert cause in run("stats", logs, "--sql", query).cause


def test_parquet_has_the_same_tables_and_none_of_the_words(fleet, tmp_path):
    folder = tmp_path / "it's" / "new"
    figures = stats(fleet[0], "--parquet", folder)
    assert sorted(os.listdir(folder)) == ["calls.parquet", "tools.parquet", "turns.parquet"]
    tables = {file.stem: duckdb.read_parquet(str(file)).fetchall() for file in folder.iterdir()}
    assert (len(tables["calls"]), len(tables["tools"])) == (500, sum(figures["tools"].values()))
    assert sum(turn[5] is not None for turn in tables["turns"]) == figures["latency"]["count"]
    assert "word" not in repr(tables) and all(file.stat().st_mode & 0o077 == 0 for file in folder.iterdir())


def test_the_manual_lists_every_column(logs):
    page = (ROOT / "docs/fleet.md").read_text()
    query = "SELECT column_name FROM duckdb_columns WHERE table_name IN ('calls', 'turns', 'tools')"
    names = [row["column_name"] for row in stats(logs, "--sql", query)["rows"]]
    assert len(names) > 30 and [name for name in names if f"`{name}`" not in page] == []


# The page


@pytest.mark.parametrize("width", [1366, 375])
def test_the_page_has_plots_and_leads_to_the_worst_calls(width, fleet, logs, tmp_path):
    folder, planted = fleet
    waits(12, model=MARKUP, metadata={MARKUP: MARKUP}).save(logs / '<img src=x>"#.jsonl')
    (logs / "<b>.jsonl").touch()
    path, complaints = tmp_path / "a #1.html", []
    assert run("stats", folder, logs, "-o", path).status == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=needs("chromium")).new_page()
        page.set_viewport_size({"width": width, "height": 768})
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.goto(path.as_uri())
        assert page.locator("svg").count() == 4 and page.locator("script, img, b").count() == 0
        assert "10: 2, 20: 2, 30: 2, 60: 0" in page.locator("svg").first.get_attribute("aria-label")
        assert page.locator("rect.bad").first.evaluate("bar => getComputedStyle(bar).fill") != "rgb(0, 0, 0)"
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".worst a").all_inner_texts()[:6] == [*planted, str(logs / '<img src=x>"#.jsonl')]
        assert "<b>.jsonl" in page.locator(".damaged").inner_text()
        page.locator(".worst a").first.click()
        page.get_by_text("Where is my order?").first.wait_for()
        assert Path(planted[0]).name in page.locator("h1").inner_text()
    assert complaints == []


def test_the_page_replaces_no_log_and_leaves_no_earlier_call(logs, tmp_path):
    kept = [waits(seconds).save(logs / f"{seconds}.jsonl") for seconds in (1, 2)]
    assert "looks like a log" in run("stats", logs, "-o", kept[0]).cause
    assert "no folder" in run("stats", logs, "-o", tmp_path / "none" / "page.html").cause
    assert stats(logs, "-o", tmp_path / "page.html")["calls"] == 2
    kept[1].unlink()
    (tmp_path / "page-calls" / "mine.html").touch()
    stats(logs, "-o", tmp_path / "page.html")
    assert sorted(os.listdir(tmp_path / "page-calls")) == ["mine.html", "worst-1.html"]
