const RATE = 24000;
const HEAD_START = 0.08; // seconds of slack, so that an uneven network leaves no gaps in speech
const $ = (id) => document.getElementById(id);

// Plays chunks back to back, and reports each one that was heard to its end.
class Speaker {
  queued = new Set();
  count = 0;
  endsAt = 0;

  constructor(context, onPlayed) {
    Object.assign(this, { context, onPlayed });
  }

  play(bytes) {
    const { context } = this, number = this.count++, samples = new Int16Array(bytes);
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.onended = () => this.queued.delete(source) && this.onPlayed(number);
    source.connect(context.destination);
    if (this.endsAt < context.currentTime) this.endsAt = context.currentTime + HEAD_START;
    source.start(this.endsAt);
    this.endsAt += buffer.duration;
    this.queued.add(source);
  }

  clear() {
    for (const source of this.queued) source.stop();
    this.queued.clear();
    this.endsAt = 0;
  }
}

// Strings given to `append` become text nodes, so nothing that is said can turn into markup.
function showCaptions(captions) {
  $("captions").replaceChildren(...captions.map(({ who, text, unheard }) => {
    const line = Object.assign(document.createElement("p"), { className: who });
    line.append(text);
    if (unheard) line.appendChild(document.createElement("del")).append(unheard);
    return line;
  }));
  $("captions").scrollTop = $("captions").scrollHeight;
}

function showStatus(text, inCall) {
  $("status").textContent = text;
  $("start").hidden = inCall;
  $("stop").hidden = $("send").disabled = !inCall;
  $("start").disabled = false;
}

async function call() {
  // Without echo cancellation the assistant hears itself, and takes that for an interruption.
  const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
  const [track] = stream.getTracks();
  const context = new AudioContext({ sampleRate: RATE });
  await context.audioWorklet.addModule("microphone.js");
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const microphone = new AudioWorkletNode(context, "microphone", mono);
  context.createMediaStreamSource(stream).connect(microphone);

  const socket = new WebSocket(new URL("call", location.href.replace("http", "ws")));
  socket.binaryType = "arraybuffer";
  const send = (data) => socket.readyState === WebSocket.OPEN && socket.send(data);
  const speaker = new Speaker(context, (number) => send(JSON.stringify({ type: "played", number })));

  microphone.port.onmessage = ({ data }) => send(data);
  socket.onopen = () => {
    showCaptions([]);
    showStatus("Listening.", true);
  };
  socket.onmessage = ({ data }) => {
    if (data instanceof ArrayBuffer) return speaker.play(data);
    const message = JSON.parse(data);
    if (message.type === "clear") speaker.clear();
    if (message.type === "captions") showCaptions(message.captions);
  };
  socket.onclose = ({ code }) => {
    track.stop();
    context.close();
    showStatus(code === 1000 ? "The call has ended." : "The call failed. The server's output says why.", false);
  };

  // A muted track gives silence, which the provider needs in order to notice that a turn is over.
  $("mute").onchange = () => { track.enabled = !$("mute").checked; };
  $("mute").onchange();
  $("stop").onclick = () => socket.close(1000);
  $("form").onsubmit = (event) => {
    event.preventDefault();
    send(JSON.stringify({ type: "text", text: $("text").value }));
    $("form").reset();
  };
}

$("start").onclick = () => {
  $("start").disabled = true;
  call().catch((error) => showStatus(`The microphone cannot be used: ${error.message}`, false));
};
