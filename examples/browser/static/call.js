import { Captions } from "./captions.js";
import { RATE, Resampler } from "./resampler.js";
import { Speaker } from "./speaker.js";

const DOUBLE_CLICK_MS = 500;
const ENDED = "The call has ended.";
const $ = (id) => document.getElementById(id);
const captions = new Captions($("captions"));

class Call {
  state = "connecting";
  over = false;

  // It can be ended during either await, and must then let go of what that await gave it.
  async begin() {
    this.showState();
    // Without echo cancellation the assistant hears itself, and takes that for an interruption.
    const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
    [this.track] = stream.getTracks();
    if (this.over) return this.track.stop();
    this.track.enabled = !$("mute").checked;
    this.track.onended = () => this.showState();

    // At the device's own rate. At any other, Firefox cancels no echo, and Firefox 140 refuses the microphone.
    this.context = new AudioContext();
    await this.context.audioWorklet.addModule("microphone.js");
    if (this.over) return;
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    this.microphone = new AudioWorkletNode(this.context, "microphone", mono);
    const resampler = new Resampler(this.context.sampleRate, RATE);
    this.microphone.port.onmessage = ({ data }) => {
      this.send(Int16Array.from(resampler.convert(data), (sample) => Math.max(-1, Math.min(1, sample)) * 32767));
    };
    this.context.createMediaStreamSource(stream).connect(this.microphone);
    this.speaker = new Speaker(this.context, (number) => this.send(JSON.stringify({ type: "played", number })));

    this.socket = new WebSocket(new URL("call", location.href.replace("http", "ws")));
    this.socket.binaryType = "arraybuffer";
    this.socket.onmessage = ({ data }) => this.receive(data);
    this.socket.onclose = ({ code, reason }) => {
      this.end(code === 1000 ? ENDED : reason || "The app's server cannot be reached.");
    };
  }

  send(data) {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(data);
  }

  receive(data) {
    if (data instanceof ArrayBuffer) return this.speaker.play(data);
    const message = JSON.parse(data);
    if (message.type === "clear") return this.speaker.clear();
    if (message.type !== "state") return captions.show(message);
    this.state = message.state;
    this.showState();
  }

  showState() {
    const unplugged = this.track?.readyState === "ended";
    const listening = unplugged ? "The microphone is gone. Type, or call again." : $("mute").checked ? "Muted." : "Listening.";
    const texts = { connecting: "Connecting…", connected: listening, reconnecting: "Reconnecting…" };
    showStatus(texts[this.state] ?? "Hanging up…", unplugged || this.state === "reconnecting");
    $("call").textContent = "Hang up";
    $("send").disabled = this.state === "connecting";
  }

  // It does not wait for the server, which may be gone.
  end(why) {
    if (this.over) return;
    this.over = true;
    this.track?.stop();
    this.context?.close();
    this.socket?.close(1000);
    captions.end();
    showStatus(why, why !== ENDED);
    $("call").textContent = "Call";
    if (document.activeElement === $("send")) $("text").focus();
    $("send").disabled = true;
  }
}

function showStatus(text, isTrouble) {
  $("status").textContent = text;
  $("status").classList.toggle("trouble", isTrouble);
}

let call = { over: true };

// One button both calls and hangs up, so that it keeps the focus. `disabled` would lose that.
$("call").onclick = ({ detail, target }) => {
  if (target.ariaDisabled === "true" || detail > 1) return;
  target.ariaDisabled = true;
  setTimeout(() => { target.ariaDisabled = false; }, DOUBLE_CLICK_MS);
  if (!call.over) return call.end(ENDED);
  captions.clear();
  const begun = call = new Call();
  begun.begin().catch((error) => begun.end(`The microphone cannot be used: ${error.message}`));
};
$("call").onkeydown = (event) => { if (event.repeat && event.key === "Enter") event.preventDefault(); };

// A muted track gives silence, which the provider needs in order to notice that a turn is over.
$("mute").onchange = () => {
  if (call.track) call.track.enabled = !$("mute").checked;
  if (!call.over) call.showState();
};

$("form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value.trim();
  if (text) {
    captions.type(text);
    call.send(JSON.stringify({ type: "text", text }));
  }
  $("form").reset();
};
