"""examples/browser in Chromium, started as docs/examples.md says: under uvicorn, against `turnlog serve`."""

import json
import os
import re
import wave
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
from browser_support import LISTEN, PATIENCE_MS, SIZES, example, running
from cli_support import COMMAND
from loopback import greet, in_background, scripted, stall, until_asked
from playwright.sync_api import expect, sync_playwright
from support import ROOT, needs
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import turnlog
from turnlog import events
from turnlog.simulation.autopilot import PIECE_MS, STAND_IN, Script
from turnlog.simulation.serve import serve

MARKUP = "<img src=x onerror=alert(1)> <b>hi</b>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="module")
def provider():
    with running([*COMMAND, "serve"], r"ws://\S+") as url:
        yield url


@pytest.fixture(scope="module")
def address(folder, provider):
    with example(folder, provider) as address:
        yield address


@pytest.fixture(scope="module")
def browser(folder):
    """Its microphone never stops talking, so a test takes turns with the mute box instead of a clock."""
    time = np.arange(48000 * 2) / 48000
    phase = 2 * np.pi * (160 * time + 4 * np.sin(2 * np.pi * 2 * time))  # a steady tone would be removed as noise
    voice = sum(np.sin(n * phase) / n for n in range(1, 9)) * (0.6 + 0.4 * np.sin(2 * np.pi * 4 * time))
    with wave.open(str(path := folder / "voice.wav"), "wb") as file:
        file.setparams((1, 2, 48000, 0, "NONE", ""))
        file.writeframes((voice * 12000).astype("<i2").tobytes())
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=needs("chromium"), args=[*flags, f"--use-file-for-fake-audio-capture={path}"]
        )


@pytest.fixture
def page(browser):
    page, complaints = browser.new_page(viewport=SIZES["laptop"]), []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.add_init_script(LISTEN)
    page.complaints = complaints
    yield page
    page.close()
    assert complaints == []


def shows(locator, text):
    expect(locator).to_have_text(text, timeout=PATIENCE_MS)


def dial(page, address, status="Muted."):
    page.goto(address)
    page.check("#mute")
    page.click("#call")
    shows(page.locator("#status"), status)


def write(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")
    return page.locator(".user").last


def has_note(line, note):
    expect(line).to_have_attribute("data-note", note, timeout=PATIENCE_MS)


def has_ended(page, why="The call has ended."):
    shows(page.locator("#status"), why)
    shows(page.locator("#call"), "Call")
    assert set(page.evaluate("microphones.map((track) => track.readyState)")) == {"ended"}
    assert page.locator("[aria-busy=true]").count() == 0


def logged(folder, kind):
    log = max(folder.glob("turnlog-*.jsonl"), key=os.path.getmtime)
    return [record.event for record in turnlog.replay(log).records() if isinstance(record.event, kind)]


def until(page, condition):
    for _ in range(PATIENCE_MS // 50):
        if condition():
            return
        page.wait_for_timeout(50)
    pytest.fail("It did not happen.")


def speak(page):
    turns = page.locator(".user").count()
    page.uncheck("#mute")
    expect(page.locator(".user")).to_have_count(turns + 1, timeout=PATIENCE_MS)
    page.check("#mute")


# Chromium's microphone runs on the real clock. On a starved machine it leaves a gap, which is heard as two turns.
@pytest.mark.flaky(reruns=2, only_rerun="Locator expected")
@pytest.mark.parametrize("size", SIZES)
def test_a_call_with_captions_typing_and_a_barge_in(page, address, folder, size):
    page.set_viewport_size(SIZES[size])
    dial(page, address)

    speak(page)
    shows(page.locator("#captions p"), [STAND_IN, answer := f"You said: {STAND_IN}"])
    pieces = len(answer.split())
    page.wait_for_function(f"sounds.ended === {pieces}")
    assert page.evaluate("sounds.seconds") == pytest.approx(pieces * PIECE_MS / 1000)
    assert page.evaluate("sounds.peak") == pytest.approx(4000 / 32768, abs=0.001)

    write(page, typed := MARKUP + " la" * 50)
    page.wait_for_function(f"sounds.ended >= {pieces + 10}")
    speak(page)
    shows(page.locator(".assistant").nth(2), answer)
    page.screenshot(path=folder / f"call-{size}.png")

    shows(page.locator(".user"), [STAND_IN, typed, STAND_IN])
    assert f"You said: {typed}".startswith(heard := page.locator(".assistant").nth(1).text_content())
    assert heard.startswith("You said: <img") and not heard.endswith(typed)
    assert page.locator("[data-note]").count() == 1
    has_note(page.locator(".assistant").nth(1), "Interrupted")
    assert page.locator("#captions :not(p)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == SIZES[size]["width"]
    for control in ("#call", "#mute", "#text", "#send"):
        expect(page.locator(control)).to_be_in_viewport(ratio=1)

    page.click("#call")
    has_ended(page)
    cut, *at_the_hang_up = logged(folder, events.PlaybackCut)
    assert len(at_the_hang_up) <= 1
    # The cut is at the end of a chunk that the page reported, and the page dropped what came after it.
    assert cut.heard_ms % PIECE_MS == 0 and cut.heard_ms >= 10 * PIECE_MS
    assert 0 < page.evaluate("sounds.stopped") <= (cut.audio_ms - cut.heard_ms) / PIECE_MS


def test_an_outage_shows_and_what_is_typed_in_it_waits(page, tmp_path):
    page.set_viewport_size(SIZES["phone"])
    with ExitStack() as outage:
        served, _ = outage.enter_context(in_background(serve("openai")))
        with example(tmp_path, served.url) as address:
            dial(page, address)
            write(page, "la " * 100)
            shows(reply := page.locator(".assistant").first, re.compile("You said: la"))
            outage.close()
            shows(page.locator("#status"), "Reconnecting…")
            has_note(reply, "Lost with the connection")
            has_note(line := write(page, "Still there?"), "Waiting")
            page.screenshot(path=tmp_path / "outage.png")

            with in_background(serve("openai", port=urlsplit(served.url).port, script=Script(words_per_piece=50))):
                shows(page.locator("#status"), "Muted.")
                shows(page.locator(".assistant").last, re.compile(r"You said: Still there\?"))
                assert line.get_attribute("data-note") is None
            shows(page.locator("#status"), "Reconnecting…")
            line = write(page, "Hello?")
            page.click("#call")
            has_ended(page)
            has_note(line, "Not sent")


@pytest.mark.parametrize("rates", [(48000, 24000), (44100, 24000), (16000, 24000), (24000, 44100), (24000, 48000)])
def test_resampling_keeps_a_tone_across_chunks_and_drops_what_would_alias(page, address, rates):
    source, target = rates
    time = np.arange(source // 5) / source
    sound = np.sin(2 * np.pi * 3000 * time) + (source > target) * np.sin(2 * np.pi * 15000 * time)
    page.goto(address)
    output = page.evaluate(
        """async ([rates, chunks]) => {
            const resampler = new (await import("./resampler.js")).Resampler(...rates);
            return chunks.flatMap((chunk) => resampler.convert(chunk));
        }""",
        [list(rates), [chunk.tolist() for chunk in np.split(sound, [1, 8, 500, 1501, 2999])]],
    )
    assert len(output) == target // 5
    levels = abs(np.fft.rfft(output[target // 10 :])) / (target / 20)  # 10 Hz apart
    assert levels[300] == pytest.approx(1, abs=0.01) and np.delete(levels, 300).max() < 0.001


def test_a_reply_that_fails_shows(page, tmp_path):
    async def failing(socket):
        await greet(socket)
        await until_asked(socket)
        await socket.send(json.dumps({"type": "response.created", "response": {"id": "r1"}}))
        await socket.send(json.dumps({"type": "response.done", "response": {"id": "r1", "status": "failed"}}))
        await socket.wait_closed()

    with scripted(failing) as provider, example(tmp_path, provider.url) as address:
        dial(page, address)
        write(page, "Hello")
        shows(page.locator(".notice"), re.compile("No answer came"))


def test_hanging_up_while_it_connects_stops_the_dialling(page, tmp_path):
    with scripted(stall) as provider, example(tmp_path, provider.url) as address:
        dial(page, address, "Connecting…")
        until(page, lambda: provider.requests)
        expect(page.locator("#send")).to_be_disabled()
        page.click("#call")
        has_ended(page)
        until(page, lambda: logged(tmp_path, events.SessionEnded))
        assert (len(provider.requests), logged(tmp_path, events.ConnectionDropped)) == (1, [])


def test_hanging_up_before_the_microphone_is_allowed_starts_no_call(page, address):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket))
    page.add_init_script("window.permission = new Promise((resolve) => { window.allow = resolve; })")
    dial(page, address, "Connecting…")
    page.click("#call")
    page.evaluate("allow()")
    page.wait_for_function("microphones.length")
    has_ended(page)
    assert sockets == []


def test_a_double_click_is_one_action(page, address):
    page.goto(address)
    page.dblclick("#call", delay=40)
    shows(page.locator("#status"), "Listening.")
    page.dblclick("#call", delay=40)
    has_ended(page)
    assert page.evaluate("microphones.length") == 1


def test_an_unplugged_microphone_shows(page, address):
    dial(page, address)
    page.evaluate("microphones[0].stop(), microphones[0].dispatchEvent(new Event('ended'))")
    shows(page.locator("#status"), re.compile("The microphone is gone"))
    write(page, "Typing works")
    shows(page.locator(".assistant"), "You said: Typing works")


@pytest.mark.parametrize(
    ("step", "settings", "why"),
    [
        ((401, "Wrong key"), {}, "The provider refused the call. Check the key and the model's name."),
        ((503, "Down"), {}, "The provider cannot be reached."),
        (stall, {"VOICE_SECONDS": "1"}, "The call reached its limit."),
        (stall, {"VOICE_MODEL": "nobody:nothing"}, "The app is not set up correctly. Its output says why."),
    ],
    ids=["key", "down", "limit", "setup"],
)
def test_the_page_says_why_a_call_failed(page, tmp_path, step, settings, why):
    with scripted(step) as provider, example(tmp_path, provider.url, **settings) as address:
        dial(page, address, why)
        has_ended(page, why)


def test_the_page_says_when_the_apps_server_has_stopped(page, provider, tmp_path):
    with example(tmp_path, provider) as address:
        dial(page, address)
    has_ended(page, "The app's server cannot be reached.")
    page.click("#call")
    page.wait_for_function("microphones.length === 2")
    has_ended(page, "The app's server cannot be reached.")
    page.complaints.clear()  # Chromium's own, about the refused connection


def test_a_long_call_keeps_its_captions_the_view_and_the_focus(page, address):
    page.goto(address)
    page.check("#mute")
    page.press("#call", "Enter")
    shows(page.locator("#status"), "Muted.")
    expect(page.locator("#call")).to_be_focused()

    for number in range(45):
        write(page, f"Line {number}")
    shows(page.locator(".user"), [f"Line {number}" for number in range(45)])
    expect(page.locator("#captions p:visible").last).to_be_in_viewport()
    page.press("#captions", "Home")
    page.wait_for_function("captions.scrollTop === 0")
    page.uncheck("#mute")
    expect(page.locator(".user")).to_have_count(46, timeout=PATIENCE_MS)

    page.press("#call", "Enter")  # in the middle of that speech
    has_ended(page)
    expect(page.locator("#call")).to_be_focused()
    assert page.evaluate("captions.scrollTop") == 0
    shows(page.locator(".user").first, "Line 0")


def test_a_reader_can_scroll_back_while_words_keep_coming(page, address):
    page.goto(address)
    page.evaluate("""async () => {
        const { Captions } = await import(new URL("captions.js", document.querySelector("script[src]").src));
        const shown = new Captions(captions);
        const say = (id) => shown.show({ type: "caption", id, speaker: "assistant", text: "Words", final: false });
        for (let id = 0; id < 45; id++) say(id);
        setInterval(say, 1, 44);
        let cuts = 0;
        setInterval(() => shown.show({ type: "cut", id: cuts++ % 44, why: "Cut" }), 25);
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    }""")
    assert page.evaluate("captions.scrollTop") > 0
    page.press("#captions", "Home")
    page.wait_for_function("captions.scrollTop === 0", timeout=PATIENCE_MS)


def test_the_clinic_speaks_first_and_takes_typed_keys(page, provider, tmp_path):
    with example(tmp_path, provider, "clinic") as address:
        dial(page, address)
        shows(page.locator(".assistant").first, re.compile("This call is transcribed.*assistant.$"))
        shows(page.locator(".assistant").nth(1), "How can I help?")
        with wave.open(str(ROOT / "examples/clinic/disclosure.wav")) as disclosure:
            seconds = disclosure.getnframes() / 24000 + 4 * PIECE_MS / 1000
        assert page.evaluate("sounds.seconds") == pytest.approx(seconds, abs=0.001)

        write(page, "An appointment in Oslo")
        shows(page.locator(".assistant").last, re.compile("Tuesday at ten in Oslo$"))
        write(page, "Hours in Paris")
        shows(page.locator(".assistant").last, re.compile("nine to six"))
        write(page, "Billing")
        shows(page.locator(".assistant").last, re.compile("You are the billing desk"))
        expect(write(page, "1234#")).not_to_have_attribute("data-note", "Waiting", timeout=PATIENCE_MS)
        write(page, "My balance")
        expect(page.locator("#captions")).to_contain_text("80 euros", timeout=PATIENCE_MS)
        write(page, "End the call")
        has_ended(page)
        shows(page.locator(".assistant").last, re.compile("unless you have already.$"))


@pytest.mark.parametrize("origin", ["https://elsewhere.example", None])
def test_another_site_cannot_start_a_call(address, origin):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{address.replace('http', 'ws')}/call", origin=origin, proxy=None)
