export const RATE = 24000; // of the audio on the socket

// A windowed sinc filter. It remembers the end of each chunk, since chunks that are converted alone click at the joins.
export class Resampler {
  position = 0; // of the next output, in input samples times `to`, so that it stays a whole number
  filters = [];

  constructor(from, to) {
    Object.assign(this, { from, to, cutoff: 0.9 * Math.min(1, to / from) });
    this.reach = Math.ceil(16 / this.cutoff);
    this.kept = new Float32Array(2 * this.reach);
  }

  filter(phase) {
    return this.filters[phase] ??= Float32Array.from({ length: 2 * this.reach + 1 }, (_, n) => {
      const x = Math.PI * (n - this.reach - phase / this.to);
      return (x ? Math.sin(this.cutoff * x) / x : this.cutoff) * (1 + Math.cos(x / (this.reach + 1))) / 2;
    });
  }

  convert(samples) {
    const input = new Float32Array(this.kept.length + samples.length), output = [];
    input.set(this.kept);
    input.set(samples, this.kept.length);
    for (; this.position < samples.length * this.to; this.position += this.from) {
      const first = Math.floor(this.position / this.to), filter = this.filter(this.position % this.to);
      let sum = 0;
      for (let n = 0; n < filter.length; n++) sum += filter[n] * input[first + n];
      output.push(sum);
    }
    this.position -= samples.length * this.to;
    this.kept = input.slice(samples.length);
    return output;
  }
}
