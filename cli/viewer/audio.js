// Plays the recorded clips from the cursor on, and moves the cursor with them.

function offerPlayback() {
  const LOOKAHEAD_SECONDS = 2;
  const sources = document.querySelectorAll("script.clip");
  const clips = call.clips.map(([start, end, encoding, rate], n) => ({ start, end, encoding, rate, source: sources[n] }));
  const lastSound = clips.reduce((latest, clip) => Math.max(latest, clip.end), 0);
  let context;
  let playing = null;

  function decode({ encoding, rate, source }) {
    const [bytes, levels] = [atob(source.textContent), call.levels[encoding]];
    const buffer = context.createBuffer(1, levels ? bytes.length : bytes.length >> 1, rate);
    const samples = buffer.getChannelData(0);
    for (let n = 0; n < samples.length; n++) {
      const level = levels ? levels[bytes.charCodeAt(n)] : ((bytes.charCodeAt(2 * n + 1) << 24) >> 16) | bytes.charCodeAt(2 * n);
      samples[n] = level / 32768;
    }
    return buffer;
  }

  function advance() {
    const { origin, queue, output } = playing;
    const now = context.currentTime - origin;
    while (queue.length && queue[0].start < now + LOOKAHEAD_SECONDS) {
      const clip = queue.shift();
      const node = new AudioBufferSourceNode(context, { buffer: decode(clip) });
      node.connect(output);
      node.start(origin + Math.max(clip.start, now), Math.max(0, now - clip.start));
    }
    cursor.toTime(Math.min(now, lastSound), false);
    if (now >= lastSound) pause();
  }

  function play(from) {
    context ??= new AudioContext();
    const output = new GainNode(context);
    output.connect(context.destination);
    const queue = clips.filter((clip) => clip.end > from);
    // A timer, since animation frames stop in a tab that is not in front.
    playing = { origin: context.currentTime - from, queue, output, timer: setInterval(advance, 50) };
    $("play").textContent = "Pause";
    advance();
  }

  function pause() {
    clearInterval(playing.timer);
    playing.output.disconnect();
    playing = null;
    $("play").textContent = "Play";
  }

  $("play").hidden = !clips.length;
  $("play").onclick = () => {
    if (playing) return pause();
    cursor.toTime(cursor.cue < lastSound ? Math.max(cursor.cue, clips[0].start) : clips[0].start);
    play(cursor.time);
  };
  cursor.addEventListener("seek", () => {
    if (!playing) return;
    pause();
    if (cursor.cue < lastSound) play(cursor.cue);
  });
}
