"""examples/browser in Chromium, started as docs/examples.md says: under uvicorn, against `turnlog serve`."""

import os
import re
import subprocess
import sys
import wave
from contextlib import contextmanager

import numpy as np
import pytest
from cli_support import COMMAND
from playwright.sync_api import expect, sync_playwright
from support import ROOT, needs
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import turnlog
from turnlog import events
from turnlog.simulation.autopilot import PIECE_MS, STAND_IN

# Notes what the page gives to the sound card, and what it takes back.
LISTEN = """
window.sounds = { peak: 0, seconds: 0, ended: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  sounds.peak = Math.max(sounds.peak, ...this.buffer.getChannelData(0));
  sounds.seconds += this.buffer.duration;
  this.addEventListener("ended", () => sounds.ended++);
  start.call(this, when);
};
AudioBufferSourceNode.prototype.stop = function () { sounds.stopped++; stop.call(this); };
"""
MARKUP = "<img src=x onerror=alert(1)> <b>hi</b>"
PATIENCE_MS = 20_000


@contextmanager
def running(command, announcement, **options):
    """Gives the address that a server announces. A traceback in its output fails the test."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            yield next(filter(None, (re.search(announcement, line) for line in process.stdout)))[0]
        finally:
            process.kill()
        assert "Traceback" not in (output := process.stdout.read()), output


def example(folder, **settings):
    command = [sys.executable, "-m", "uvicorn", "examples.browser.app:app", "--app-dir", ROOT, "--port", "0"]
    return running(command, r"http://127\S+", cwd=folder, env=os.environ | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="module")
def provider():
    with running([*COMMAND, "serve"], r"ws://\S+") as url:
        yield url


@pytest.fixture(scope="module")
def address(folder, provider):
    with example(folder, VOICE_MODEL="openai:gpt-realtime-2.1", VOICE_URL=provider) as address:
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
    page, complaints = browser.new_page(viewport={"width": 800, "height": 640}), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.add_init_script(LISTEN)
    yield page
    page.close()
    assert complaints == []


def shows(locator, text):
    expect(locator).to_have_text(text, timeout=PATIENCE_MS)


def speak(page):
    turns = page.locator(".user").count()
    page.uncheck("#mute")
    expect(page.locator(".user")).to_have_count(turns + 1, timeout=PATIENCE_MS)
    page.check("#mute")


# Chromium's microphone runs on the real clock. On a starved machine it leaves a gap, which is heard as two turns.
@pytest.mark.flaky(reruns=2, only_rerun="Locator expected")
def test_a_call_with_captions_typing_and_a_barge_in(page, address, folder):
    page.goto(address)
    page.check("#mute")
    page.click("#start")
    shows(page.locator("#status"), "Listening.")

    speak(page)
    shows(page.locator("#captions p"), [STAND_IN, answer := f"You said: {STAND_IN}"])
    pieces = len(answer.split())
    page.wait_for_function(f"sounds.ended === {pieces}")
    assert page.evaluate("sounds.seconds") == pytest.approx(pieces * PIECE_MS / 1000)
    assert page.evaluate("sounds.peak") == pytest.approx(4000 / 32768, abs=0.001)

    page.fill("#text", typed := MARKUP + " la" * 50)
    page.click("#send")
    page.wait_for_function(f"sounds.ended >= {pieces + 8}")
    speak(page)
    shows(page.locator(".assistant").nth(2), answer)
    page.screenshot(path=folder / "call.png")

    shows(page.locator(".user"), [STAND_IN, typed, STAND_IN])
    shows(page.locator(".assistant").nth(1), re.compile(re.escape(f"You said: {MARKUP}") + "( la)+$"))
    shows(page.locator("#captions del"), re.compile(" la$"))
    assert page.locator("#captions :not(p, del)").count() == 0

    page.click("#stop")
    shows(page.locator("#status"), "The call has ended.")
    log = max(folder.glob("turnlog-*.jsonl"), key=os.path.getmtime)
    cuts = [record.event for record in turnlog.replay(log).records() if isinstance(record.event, events.PlaybackCut)]
    cut, *at_the_hang_up = cuts
    assert len(at_the_hang_up) <= 1
    # The cut is at the end of a chunk that the page reported, and the page dropped what came after it.
    assert cut.heard_ms % PIECE_MS == 0 and cut.heard_ms >= 8 * PIECE_MS
    assert 0 < page.evaluate("sounds.stopped") <= (cut.audio_ms - cut.heard_ms) / PIECE_MS


def test_the_page_says_when_the_call_fails(page, provider, tmp_path):
    with example(tmp_path, VOICE_MODEL="nobody:nothing", VOICE_URL=provider) as address:
        page.goto(address)
        page.click("#start")
        shows(page.locator("#status"), re.compile("The call failed"))
        expect(page.locator("#start")).to_be_enabled()


@pytest.mark.parametrize("origin", ["https://elsewhere.example", None])
def test_another_site_cannot_start_a_call(address, origin):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{address.replace('http', 'ws')}/call", origin=origin, proxy=None)
