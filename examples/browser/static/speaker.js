import { RATE, Resampler } from "./resampler.js";

const HEAD_START = 0.08; // seconds of slack, so that an uneven network leaves no gaps in speech

// Plays chunks back to back, and reports each one that was heard to its end.
export class Speaker {
  queued = new Set();
  count = 0;
  endsAt = 0;

  constructor(context, onPlayed) {
    Object.assign(this, { context, onPlayed });
    this.clear();
  }

  play(bytes) {
    const { context } = this, number = this.count++;
    const samples = this.resampler.convert(new Int16Array(bytes));
    const buffer = context.createBuffer(1, samples.length || 1, context.sampleRate);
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
    this.resampler = new Resampler(RATE, this.context.sampleRate);
  }
}
