"""The pages' main tasks in Firefox, over WebDriver BiDi. Playwright sends commands that Firefox ESR does not have."""

import base64
import json
import os
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from browser_support import LISTEN, PATIENCE_MS, SIZES, example, running
from cli_support import run
from loopback import in_background
from support import needs
from websockets.sync.client import connect
from written_call import WrittenCall, book_a_table, tone

from turnlog.core.log import events as ev
from turnlog.simulation.autopilot import PIECE_MS, STAND_IN
from turnlog.simulation.serve import serve

ENTER, LEFT = "\ue006", "\ue012"
# The microphone is an endless tone, so a test takes turns with the mute box.
PREFERENCES = 'user_pref("media.navigator.streams.fake", true); user_pref("media.navigator.permission.disabled", true);'


class Page:
    def __init__(self, socket):
        self.socket, self.complaints = socket, []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.send("script.addPreloadScript", functionDeclaration=f"() => {{ if (isSecureContext) {{ {LISTEN} }} }}")
        self.tab = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self.socket.send(json.dumps({"id": 0, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(timeout=60)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.complaints.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        self.send("browsingContext.navigate", context=self.tab, url=url, wait="complete")

    def run(self, script):
        reply = self.send("script.evaluate", expression=script, target={"context": self.tab}, awaitPromise=False)
        assert reply["type"] == "success", reply
        return reply["result"]

    def value(self, script):
        return json.loads(self.run(f"JSON.stringify(({script}) ?? null)")["value"])

    def until(self, script, holds=bool):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not holds(value := self.value(script)):
            assert time.monotonic() < deadline, f"{script} is still {value!r}"
            time.sleep(0.02)
        return value

    def shows(self, selector, *parts):
        """Waits until there is one element for each part, and its text has that part."""
        script = f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)"
        return self.until(script, lambda texts: len(texts) == len(parts) and all(map(str.__contains__, texts, parts)))

    def act(self, kind, *actions):
        self.send("input.performActions", context=self.tab, actions=[{"type": kind, "id": kind, "actions": actions}])

    def click(self, selector):
        self.until(
            f"(node => node && node.ariaDisabled !== 'true')({(node := f'document.querySelector({selector!r})')})"
        )
        self.run(f"{node}.scrollIntoView({{ block: 'nearest', inline: 'nearest' }})")
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {"type": "element", "element": self.run(node)}}
        self.act("pointer", move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0})

    def press(self, keys):
        self.act("key", *({"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")))

    def fits(self, screenshot):
        shot = self.send("browsingContext.captureScreenshot", context=self.tab, origin="document")
        screenshot.write_bytes(base64.b64decode(shot["data"]))
        return self.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    home = tmp_path_factory.mktemp("firefox")
    (home / "user.js").write_text(PREFERENCES)
    env = os.environ | {"HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PULSE_SERVER": f"unix:{home}/sound"}
    # Firefox runs no AudioContext without a sound card. `norewinds` keeps this one from starting two seconds late.
    sound = [needs("pulseaudio"), "-n", "--exit-idle-time=-1", "--log-level=info", "-L", "module-null-sink norewinds=1"]
    sound += ["-L", f"module-native-protocol-unix socket={home}/sound"]
    browser = [needs("firefox-esr"), "--headless", "--profile", home, "--remote-debugging-port=0"]
    with (
        running(sound, "startup complete", env=env),
        running(browser, r"ws://\S+", env=env) as url,
        connect(f"{url}/session", proxy=None, max_size=None) as socket,
    ):
        yield Page(socket)


@pytest.fixture(params=SIZES)
def page(firefox, request):
    firefox.complaints.clear()
    firefox.send("browsingContext.setViewport", context=firefox.tab, viewport=SIZES[request.param])
    yield firefox
    firefox.open("about:blank")
    assert firefox.complaints == []


def test_from_the_stats_to_a_calls_turns_timeline_and_events(page, tmp_path):
    log = book_a_table(WrittenCall()).end().save(tmp_path / "call.jsonl")
    assert run("stats", log, "-o", tmp_path / "stats.html").status == 0
    page.open((tmp_path / "stats.html").as_uri())
    assert page.value("[...document.querySelectorAll('svg')].map(plot => plot.getBBox().height > 20)") == [True] * 4
    assert page.fits(tmp_path / "stats.png")

    page.click(".worst a")
    page.shows("#turns tr", "a table for four", "The later one", "Ingrid Solberg")
    assert page.fits(tmp_path / "view.png")
    page.click("#fit")
    page.click(".bar[data-status=down]")
    page.shows("#inspector", '"close_code": 1006')
    page.click(".bar[data-status=unheard]")
    page.shows("#conversation del", "earlier one is on the terrace")
    page.press(LEFT)
    page.shows("#conversation del")
    page.click("#turns tr:last-child")
    page.shows("#turns .current", "Ingrid Solberg")
    page.click("#search")
    page.press("assembled solberg")
    page.shows(".event", "call.assembled")
    page.click(".event")
    page.shows("#inspector", '"time": "20:15"')


def test_the_viewer_plays_both_sides_as_far_as_the_cut(page, tmp_path):
    call = WrittenCall()
    call.add(ev.AudioRecorded(tone(0.1)), 0.1)
    response = call.model_begins(call.user_types("Hello"), after=0.1)
    call.add(ev.AudioRecorded(tone(1), response), 0.25, ev.PlaybackCut(response, 250, 1000), 5)
    assert run("view", call.end().save(tmp_path / "call.jsonl")).status == 0
    page.open((tmp_path / "call.html").as_uri())
    page.click("#play")
    page.until("sounds.ended === 2")
    page.shows("#play", "Play")
    assert page.value("sounds.seconds") == pytest.approx(0.35)


def test_a_call_with_captions_a_barge_in_and_an_outage(page, tmp_path):
    def speak(*earlier):
        page.click("#mute")
        page.shows(".user", *earlier, "")
        page.click("#mute")
        page.shows(".user", *earlier, STAND_IN)

    def write(text):
        page.click("#text")
        page.run(f"text.value = {text!r}")
        page.press(ENTER)

    with ExitStack() as outage:
        served, _ = outage.enter_context(in_background(serve("openai")))
        with example(tmp_path, served.url) as address:
            page.open(address)
            page.click("#mute")
            page.click("#call")
            page.shows("#status", "Muted.")
            speak()
            page.shows(".assistant", answer := f"You said: {STAND_IN}")
            page.until(f"sounds.ended === {(pieces := len(answer.split()))}")
            assert page.value("sounds.seconds") == pytest.approx(pieces * PIECE_MS / 1000)
            assert page.value("sounds.peak") == pytest.approx(4000 / 32768, abs=0.001)
            assert page.value("sounds.rate === new AudioContext().sampleRate"), "Firefox would cancel no echo"

            write("la " * 100 + "end")
            page.shows(".assistant", answer, "You said: la")
            speak(STAND_IN, "la end")
            assert "end" not in page.shows(".assistant", answer, "You said: la", answer)[1]
            page.shows("[data-note=Interrupted]", "You said: la")
            assert page.value("sounds.stopped") > 0

            outage.close()
            page.shows("#status", "Reconnecting…")
            write("Still there?")
            page.shows("[data-note=Waiting]", "Still there?")
            assert page.fits(tmp_path / "outage.png")
            with in_background(serve("openai", port=urlsplit(served.url).port)):
                page.shows("#captions p:last-child", "You said: Still there?")
                page.shows("[data-note=Waiting]")
                page.until("captions.scrollHeight - captions.scrollTop - captions.clientHeight < 2")
                page.click("#call")
                page.shows("#status", "The call has ended.")
            assert page.value("microphones.map(track => track.readyState)") == ["ended"]
