import itertools
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright
from steered_call import dead_air, scripted, steered
from support import needs
from written_call import WrittenCall, book_a_table, crash_in_a_tool, spoken_bill, tone

import turnlog
from turnlog.cli import main
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioFormat, Problem, Request, Setup
from turnlog.stores import MemoryStore

# Notes what the page gives to the sound card.
LISTEN = """
window.sounds = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when, offset) {
  const { sampleRate, duration } = this.buffer;
  const samples = [...this.buffer.getChannelData(0).slice(0, 4)].map((x) => x * 32768);
  sounds.push({ when, offset, sampleRate, duration, samples });
  start.call(this, when, offset);
};
"""


def view(*args):
    with pytest.raises(SystemExit) as exit:
        main(["view", *map(str, args)])
    return exit.value.code


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=needs("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a call's page. Any script error, policy violation or request for something else fails the test."""
    page, complaints = browser.new_page(viewport={"width": 1440, "height": 900}), []
    path = tmp_path / "page.html"
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda request: request.url.startswith(path.as_uri()) or complaints.append(request.url))
    page.add_init_script(LISTEN)

    def saved(call):
        log = tmp_path / "call.jsonl"
        log.write_bytes(b"\n".join(getattr(call, "log", call).read()))
        return log

    def show(call, *options):
        assert view(saved(call), "-o", path, *options) == 0
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert complaints == []


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd").inner_text()


def turn_rows(page):
    return page.locator("#turns tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def test_each_lane_has_its_part_of_the_call(show):
    page = show(book_a_table(WrittenCall()).end())

    def labels(lane):
        return page.locator(f".lane[data-lane={lane}] .bar").evaluate_all(
            "all => all.map(b => b.title.split('\\n')[0])"
        )

    assert labels("User")[1] == "The later one, please."
    assert labels("Model") == ["calls find_tables", "generating", "generating", "calls book", "generating"]
    assert labels("Playback")[0] == "not heard"
    assert labels("Tools") == ["find_tables", "book"]
    assert labels("Obligations").count("reply to speech") == 3
    assert labels("Connection") == ["connecting", "openai:gpt-realtime-2.1", "closed 1006", "openai:gpt-realtime-2.1"]

    tool, outage = page.locator("[data-lane=Tools] .bar").first, page.locator(".bar[data-status=down]")
    assert tool.bounding_box()["width"] / outage.bounding_box()["width"] == pytest.approx(1.4 / 1.9, abs=0.01)
    outage.click()
    expect(page.locator("#inspector")).to_contain_text('"close_code": 1006')
    expect(page.locator("#owed li")).to_contain_text(["speech"])


def test_what_was_cut_off_is_struck_out_from_the_moment_of_the_cut(show):
    page = show(book_a_table(WrittenCall()).end())
    expect(page.locator("#conversation del")).to_have_text("earlier one is on the terrace, which is heated.")
    page.locator(".bar[data-status=unheard]").click(position={"x": 10, "y": 10})
    expect(page.locator("#conversation del")).to_have_count(1)
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#conversation del")).to_have_count(0)


def test_turns_have_their_wait_tokens_and_cost(show):
    page = show(book_a_table(WrittenCall()).end())
    assert turn_rows(page) == [
        ["0:01.0", "Do you have a table for four tonight?", "answered", "2.40 s", "2.40 s", "848 / 160", "$0.0134"],
        ["0:08.9", "The later one, please.", "answered", "420 ms", "420 ms", "498 / 92", "$0.0098"],
        ["0:14.7", "Ingrid Solberg, with a g.", "answered", "3.96 s", "3.96 s", "800 / 80", "$0.0067"],
    ]
    assert [figure(page, name) for name in ("Tokens", "Cost", "Outages")] == ["2,146 / 332", "$0.0299", "1 (1.90 s)"]


def test_a_turn_leads_to_the_event_that_settled_it(show):
    call = WrittenCall()
    response = call.model_begins(asked := call.user_types("Hello"), "Hi")
    call.add(ev.FrameRecorded("recv", "{}"), ev.ResponseEnded(response, "failed", (asked,)))
    page = show(call.end())
    page.locator("#turns tr").click()
    expect(page.locator("#inspector b")).to_have_text("response.ended")


def test_a_response_to_two_prompts_is_counted_once(show):
    call = WrittenCall()
    both = (call.user_types("One"), call.user_types("Two"))
    call.add(ev.ResponseStarted("r", both), ev.TextGenerated("r", "Both"), ev.ResponseEnded("r", "completed", both))
    call.add(ev.UsageReported(spoken_bill(0, 0), "r"))
    assert [row[5] for row in turn_rows(show(call.end()))] == ["–", "400 / 20"]  # noqa: RUF001


@pytest.mark.parametrize("has_extra", [True, False])
def test_an_unknown_price_is_not_shown_as_zero(show, monkeypatch, has_extra):
    if not has_extra:
        for module in ("turnlog.cost", "turnlog._runtime.prices"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        monkeypatch.setitem(sys.modules, "genai_prices", None)
    page = show(book_a_table(WrittenCall("openai:not-listed")).end())
    assert figure(page, "Cost") == "unknown"
    assert "$" not in page.locator("body").inner_text()
    why = page.locator("#figures div", has_text="Cost").get_attribute("title")
    assert ("not in the price list" if has_extra else "pip install 'turnlog[cost]'") in why


def test_the_scrubber_shows_what_replay_has_at_every_event_in_either_direction(show):
    call = book_a_table(WrittenCall())
    call.model_says(call.user_says("Takk 🙂 skal du ha"), "Vær så god 🙂🙂 og velkommen")
    page, log = show(call.end()), call.log
    order = [*reversed(range(call.ledger.log.length)), *range(call.ledger.log.length)]
    shown = page.evaluate(
        """order => order.map(index => {
            const scrubber = document.getElementById("scrubber");
            scrubber.value = index;
            scrubber.dispatchEvent(new Event("input"));
            const all = selector => [...document.querySelectorAll(selector)].filter(node => !node.hidden);
            const words = entry => entry.querySelector(".words")?.textContent ?? "";
            const entries = id => all(`#${id} .entry`).map(entry => [entry.dataset.kind, words(entry)]);
            return [entries("history"), entries("pending"), all("#owed code:first-of-type").map(id => id.textContent)];
        })""",
        order,
    )

    def words(entries):
        return [[entry.kind, getattr(entry, "text", "")] for entry in entries if entry.kind != "cut"]

    for seq, seen in zip(order, shown, strict=True):
        state = turnlog.replay(log, at=seq)
        assert seen == [words(state.history), words(state.pending), [debt.id for debt in state.owed]], seq


def test_events_can_be_filtered_and_inspected(show):
    page = show(book_a_table(WrittenCall()).end())
    page.get_by_label("Filter events").fill("CALL.assembled solberg")
    expect(page.locator(".event")).to_have_count(1)
    page.locator(".event").click()
    fields = json.loads(page.locator("#inspector").inner_text().partition("\n")[2])
    assert fields["arguments"] == {"name": "Ingrid Solberg", "time": "20:15"}

    page.get_by_label("Filter events").fill("")
    page.get_by_label("Kind of event").select_option(label="Trouble")
    expect(page.locator(".event")).to_contain_text(["connection.dropped"])
    expect(page.locator("#event-count")).to_have_text("1 of 90")


def test_the_address_can_name_an_event(show):
    page = show(book_a_table(WrittenCall()).end())
    page.goto(f"{page.url}#12")
    expect(page.locator("#position")).to_contain_text("event 12")


@pytest.mark.parametrize(
    "text",
    [
        "</script><script>document.title = 'changed'</script>",
        "<!--<script> <img src=x onerror=\"document.title = 'changed'\"> &amp; <!-- data -->",
        "$script ${style} `x` \\u003c \u2028 \u202e __proto__",
    ],
)
def test_text_that_looks_like_markup_stays_text(show, text):
    call = WrittenCall(f"openai:{text}", instructions=text)
    call.model_says(call.tool_round(call.user_says(text), text, {text: text}, text), text)
    call.user_types(text)
    call.ledger.queue(Request(text), respond=True)
    call.add(6, ev.ConnectionDropped("dial_failed", Problem(text, text)), 6)
    page = show(call.end(Problem(text, text)))
    assert all(text in page.locator(part).text_content() for part in ("#failure", "#silence", "#troubles", ".control"))
    assert page.locator("#conversation .words").all_text_contents() == [text] * 3
    assert page.locator("#turns td:nth-child(2)").all_text_contents() == [text, text, f"instructions{text}"]
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("call.jsonl · turnlog", 2, 0)


def test_the_policy_allows_only_the_page_itself(show):
    page = show(WrittenCall().end())
    policy = page.locator("head meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none';")
    sources = {source for rule in policy.split(";") for source in rule.split()[1:]}
    assert {source for source in sources if not source.startswith("'sha256-")} == {"'none'", "data:"}


def test_a_call_that_has_not_ended_shows_what_is_open(show):
    call = WrittenCall()
    call.model_begins(call.user_says("Hello"), "Good morning")
    page = show(call)
    expect(page.locator("#subtitle")).to_contain_text("not ended")
    expect(page.locator("#pending .words")).to_have_text("Good morning")
    assert turn_rows(page)[0][2:4] == ["owed", "500 ms"]


def test_a_log_with_no_records_has_a_page(show):
    call = WrittenCall()
    call.ledger.log.fresh.clear()
    assert figure(show(call), "Turns") == "0"


def test_an_hour_stays_small(show, tmp_path):
    call = WrittenCall()
    while call.ledger.log.clock.now < 3600:
        book_a_table(call)
    page = show(call.end())
    assert (tmp_path / "page.html").stat().st_size < 3 * (tmp_path / "call.jsonl").stat().st_size
    assert page.locator(".event").count() < 40
    assert page.locator(".bar").count() < 400
    last_entries = page.locator(".entry:visible").count()

    page.locator("#turns tr").nth(2).click()
    expect(page.locator(".entry:visible")).to_have_count(10)
    assert last_entries == 10 * page.locator("#turns tr").count() // 3 > 1500
    page.get_by_text("Fit").click()
    expect(page.locator("[data-lane=User] .bar")).to_have_count(page.locator("#turns tr").count())


def test_a_long_reply_is_not_stored_again_for_each_word(tmp_path):
    call = WrittenCall()
    call.model_says(call.user_says("Go on"), " ".join(f"word{n}" for n in range(2000)))
    assert view(log := call.end().save(tmp_path / "call.jsonl")) == 0
    assert (tmp_path / "call.html").stat().st_size < 3 * log.stat().st_size


# Bad calls


def in_a_thread(make_log, *arguments):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(make_log, *arguments).result()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


@pytest.mark.parametrize("size", [(1366, 768), (390, 800)])
def test_dead_air_is_the_headline(show, size):
    page = show(in_a_thread(scripted, dead_air))
    page.set_viewport_size({"width": size[0], "height": size[1]})
    assert [figure(page, name) for name in ("Longest silence", "Outages")] == ["23.0 s", "1 (4.00 s)"]
    expect(page.locator("#verdict")).to_be_in_viewport(ratio=1)
    expect(page.locator("#silence-headline")).to_have_text("23.0 s of silence from 0:00.8, until the call was hung up")
    assert texts(page, "#silence-stages span") == [
        "20.0 s waiting for the tool look_up",
        "3.00 s waiting for a new connection (dial_failed: connection refused)",
    ]
    assert texts(page, "#troubles button")[0] == "the connection dropped, and did not come back"
    assert turn_rows(page)[0][2:5] == ["closed", "400 ms", "23.0 s"]
    assert page.evaluate(
        "[document.documentElement, $('turns').closest('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )


def test_a_good_call_has_no_verdict(show):
    call = WrittenCall()
    call.model_says(call.user_says("Hello"), "Hi")
    expect(show(call.end()).locator("#verdict")).to_be_hidden()


def test_a_wait_that_never_ended_counts(show):
    call = WrittenCall()
    call.user_says("Hello")
    call.add(12)
    page = show(call.end())
    assert (figure(page, "Median wait"), turn_rows(page)[0][3]) == ("12.0 s", "≥ 12.0 s")


def test_a_crash_is_an_outage_and_not_a_slow_tool(show):
    page = show(crash_in_a_tool(WrittenCall()).end())
    assert figure(page, "Outages") == "1 (16.2 s)"
    assert texts(page, ".bar[data-status=down]") == ["16.2 s · crash"]
    assert texts(page, "[data-lane=Tools] .bar") == ["pay"]
    assert texts(page, "#troubles button") == ["tool pay: outcome unknown", "the process crashed"]
    expect(page.locator("#silence-stages")).to_contain_text("16.0 s waiting for a process to resume the call")


def test_turns_sort_and_the_figures_lead_to_the_worst(show):
    call = WrittenCall()
    for n in range(60):
        asked = call.user_says(f"Question {n} is long enough to need more than one line of its column, as most are")
        call.model_says(asked, "Yes", after=9 if n == 31 else 0.5, usage=spoken_bill(900 if n == 17 else 9, 9))
        call.add(1)
    page = show(call.end())
    for name, number in [("Longest silence", 31), ("Cost", 17), ("Median wait", 31)]:
        page.locator("#figures div", has_text=name).get_by_role("button").click()
        expect(page.locator("#turns tr.current")).to_contain_text(f"Question {number} ")
        expect(page.locator("#turns tr.current")).to_be_in_viewport()
        assert turn_rows(page)[0][1].startswith(f"Question {number} ")
    page.locator("th").get_by_text("Wait").click()
    assert turn_rows(page)[-1][3] == "9.00 s"
    page.locator("th").get_by_text("At", exact=True).click()
    assert [row[1].split()[1] for row in turn_rows(page)] == list(map(str, range(60)))
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("At")


def test_a_capture_with_no_times_is_laid_out_in_order(show):
    lines = book_a_table(WrittenCall(started_at=None)).end().log.read()
    page = show(MemoryStore([re.sub(rb'"at":[\d.]+', b'"at":0', line) for line in lines]))
    assert figure(page, "Length") == "No timings"
    assert not re.search(r"\b0 ms|0:00", page.locator("body").inner_text())
    boxes = [bar.bounding_box() for bar in page.locator("[data-lane=User] .bar, [data-lane=Model] .bar").all()]
    boxes.sort(key=lambda box: box["x"])
    assert len(boxes) == 8
    assert all(a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))


def test_what_is_owed_counts_to_the_playhead(show):
    page = show(in_a_thread(scripted, dead_air))
    bar = page.locator("[data-lane=Silence] .bar[data-status=tool]")
    for share, seconds in [(0.25, 5.8), (0.5, 10.8)]:
        bar.click(position={"x": bar.bounding_box()["width"] * share, "y": 10})
        assert float(texts(page, "#owed time")[0].split()[1]) == pytest.approx(seconds, abs=0.1)
    expect(page.locator("#chosen")).to_contain_text("the tool look_up 0:00.800 · 20.0 s")


def test_a_call_that_never_connected_says_why_and_names_each_model(show):
    call, refused = WrittenCall(fallbacks=("xai:grok",)), Problem("ProviderError", "a long reason " * 12 + "wrong key")
    del call.ledger.log.fresh[1:]
    call.ledger.log.length = 1
    call.add(ev.ConnectionDropped("dial_failed", refused), ev.SessionConfigured(Setup(model="xai:grok")), 1)
    page = show(call.end(refused))
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("#failure")).to_have_text(f"The call never connected: {refused}")
    expect(page.locator("#failure")).to_be_in_viewport(ratio=1)
    expect(page.locator("#subtitle")).to_contain_text("openai:gpt-realtime-2.1 → xai:grok")
    expect(page.locator(".control")).to_contain_text("failover")


# Steering


def test_each_control_shows_and_none_as_the_callers_words(show):
    page = show(in_a_thread(steered, "gpt-live"))
    assert texts(page, "[data-kind=user] .words") == ["Goodbye"]
    assert texts(page, "[data-lane=User] .bar") == ["keys 1234#", "Goodbye"]
    assert texts(page, ".control b") == ["say", "say", "say", "instructions", "mute", "handoff", "aside", "hang up"]
    assert [texts(page, f"[data-kind={kind}] .words") for kind in ("context", "keys", "summary")] == [
        ["A private note"],
        ["1234#"],
        ["A private summary"],
    ]
    disclosure, advert, *_ = page.locator("[data-kind=control]").all()
    assert texts(disclosure, ".badge") == ["the app's audio", "uninterruptible", "heard in full"]
    assert texts(advert, ".badge") == ["the app's audio", "interrupted", "not heard in full"]
    expect(page.locator("[data-kind=control]", has_text="A private aside")).to_contain_text("output tokens")
    assert turn_rows(page)[3][1:3] == ["instructionsAsk a private question", "answeredinferred"]


def test_an_event_of_a_later_release_does_no_harm(show):
    lines = list(in_a_thread(scripted, dead_air).read())
    at = next(n for n, line in enumerate(lines) if b"provider.rate_limits" in line)
    lines[at] = lines[at].replace(b"provider.rate_limits", b"later.thing")
    assert figure(show(MemoryStore(lines)), "Longest silence") == "23.0 s"


# Audio


def recorded_turns(count):
    call = WrittenCall(input_format=AudioFormat("ulaw", 8000), output_format=AudioFormat("ulaw", 8000))
    for n in range(count):
        call.add(ev.AudioRecorded(b"\xff" * 4800))
        response = call.model_begins(asked := call.user_says(f"Question {n}"))
        call.add(ev.AudioBegan(response), ev.TextGenerated(response, f"Answer {n}"))
        call.add(ev.AudioRecorded(b"\xff" * 32000, response))
        call.ledger.audio_ms[response] = 4000
        call.model_ends(response, asked)
        call.add(4.9 * (n < count - 1))
    return call


def playing_from(page):
    """It presses Play, and Pause at once."""
    return page.evaluate("() => { $('play').click(); $('play').click(); return cursor.time; }")


def test_play_begins_with_the_turn_or_entry_that_was_chosen(show):
    page = show(recorded_turns(3))
    assert playing_from(page) == pytest.approx(0.3, abs=0.1)
    page.locator("#turns tr").nth(1).click()
    expect(page.locator(".entry:visible").last).to_contain_text("Answer 1")
    assert playing_from(page) == pytest.approx(6.3, abs=0.1)
    page.locator(".entry", has_text="Answer 0").click()
    assert playing_from(page) == pytest.approx(1.4, abs=0.1)


def test_play_goes_on_from_a_pause_after_the_last_event(show):
    page = show(recorded_turns(1))
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#position")).to_contain_text(re.compile(r"^0:0[23]"))
    page.get_by_role("button", name="Pause").click()
    assert playing_from(page) >= 2


def test_playing_leaves_what_the_reader_scrolled_to(show):
    page = show(recorded_turns(60))
    boxes = "[$('viewport'), $('conversation'), $('events'), $('turns').closest('.scroll')]"
    offsets = f"{boxes}.map(box => box.scrollTop + box.scrollLeft)"
    page.locator("#turns tr").nth(50).click()
    page.get_by_role("button", name="Play").click()
    assert min(page.evaluate(offsets)) > 100
    page.evaluate(f"{boxes}.forEach(box => box.scrollTo(0, 0))")
    expect(page.locator(".entry:visible").last).to_contain_text("Answer 50")
    assert page.evaluate(offsets) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("format", "data", "samples"),
    [
        (AudioFormat("pcm16", 24000), b"\x00\x80\xff\x7f\xff\xff\x02\x01", [-32768, 32767, -1, 258]),
        (AudioFormat("ulaw", 8000), b"\x00\x80\xff\xfe", [-32124, 32124, 0, 8]),
        (AudioFormat("alaw", 8000), b"\x2a\xaa\xd5\x55", [-32256, 32256, 8, -8]),
    ],
)
def test_recorded_audio_plays_with_its_true_samples(show, format, data, samples):
    call, whole = WrittenCall(input_format=format), data * (format.rate // 40)
    call.add(ev.AudioRecorded(whole[:3]), ev.AudioRecorded(whole[3:]), 1)
    page = show(call.end())
    page.get_by_role("button", name="Play").click()
    (sound,) = page.evaluate("sounds")
    assert (sound["samples"], sound["sampleRate"], sound["duration"]) == (samples, format.rate, pytest.approx(0.1))


def test_playback_has_both_sides_stops_at_the_cut_and_moves_the_cursor(show):
    call = WrittenCall()
    call.add(ev.AudioRecorded(tone(0.1)), 0.1)
    response = call.model_begins(call.user_types("Hello"), after=0.1)
    call.add(ev.AudioRecorded(tone(1), response), ev.AudioRecorded(tone(1), response))
    call.add(0.25, ev.PlaybackCut(response, 250, 2000), 5)
    page = show(call.end())
    page.get_by_role("button", name="Play").click()
    user, model = page.evaluate("sounds")
    assert [user["duration"], model["duration"]] == pytest.approx([0.1, 0.25])
    assert model["when"] - (user["when"] - user["offset"]) == pytest.approx(0.2)
    expect(page.locator("#position")).to_contain_text("0:00.75")
    expect(page.locator("#play")).to_have_text("Play")


def test_audio_can_be_left_out(show):
    call = WrittenCall()
    call.add(ev.AudioRecorded(tone(0.1)), ev.FrameRecorded("send", json.dumps({"audio": "QUJD" * 100})))
    page = show(call.end(), "--no-audio")
    expect(page.locator("#play")).to_be_hidden()
    assert not re.search(r"[A-Za-z0-9+/]{200}", page.content())


# The file


@pytest.fixture
def log(tmp_path):
    return book_a_table(WrittenCall()).end().save(tmp_path / "call.jsonl")


def test_only_the_owner_can_read_the_page_even_if_it_replaces_one(log, tmp_path, capsys):
    page = tmp_path / "call.html"
    page.write_text("<p>An earlier page")
    page.chmod(0o644)
    assert view(log) == 0
    assert capsys.readouterr().out == f"{page}\n"
    assert page.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [page, log]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_log_is_never_overwritten(log, tmp_path, link, capsys):
    before, target = log.read_bytes(), tmp_path / "page.html" if link else log
    if link:
        link(log, target)
    assert view(log, "-o", target) == 2
    assert "looks like a log" in capsys.readouterr().err
    assert log.read_bytes() == target.read_bytes() == before


@pytest.mark.parametrize("output", [".", "missing/page.html"])
def test_a_bad_target_is_one_line(log, tmp_path, output, capsys):
    assert view(log, "-o", tmp_path / output) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_damaged_log_leaves_no_page(log, tmp_path):
    log.write_bytes(log.read_bytes().replace(b'"seq":5,', b'"seq":'))
    assert view(log) == 2
    assert list(tmp_path.iterdir()) == [log]
