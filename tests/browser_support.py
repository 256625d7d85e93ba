"""What the tests in Chromium and in Firefox share."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

from support import ROOT

# Notes what the page gives to the sound card, what it takes back, and the microphones that it opens.
LISTEN = """
window.sounds = { peak: 0, seconds: 0, ended: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  sounds.peak = Math.max(sounds.peak, ...this.buffer.getChannelData(0));
  sounds.rate = this.context.sampleRate;
  sounds.seconds += this.buffer.duration;
  this.addEventListener("ended", () => sounds.ended++);
  start.call(this, when);
};
AudioBufferSourceNode.prototype.stop = function () { sounds.stopped++; stop.call(this); };
window.microphones = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  await window.permission;
  const stream = await open(wanted);
  microphones.push(...stream.getTracks());
  return stream;
};
"""
PATIENCE_MS = 20_000
SIZES = {"laptop": {"width": 1366, "height": 768}, "phone": {"width": 360, "height": 640}}


@contextmanager
def running(command, announcement, **options):
    """Gives the address that a server announces. A traceback in its output fails the test."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            yield next(filter(None, (re.search(announcement, line) for line in process.stdout)))[0]
        finally:
            process.kill()
        assert "Traceback" not in (output := process.stdout.read()), output


def example(folder, url, name="browser", **settings):
    command = [sys.executable, "-m", "uvicorn", f"examples.{name}.app:app", "--app-dir", ROOT, "--port", "0"]
    return running(command, r"http://127\S+", cwd=folder, env=os.environ | {"VOICE_URL": url} | settings)
