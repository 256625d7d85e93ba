// Runs on the audio thread, and posts the microphone's sound in pieces of 20 ms.
registerProcessor("microphone", class extends AudioWorkletProcessor {
  piece = new Float32Array(sampleRate / 50);
  filled = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.piece[this.filled++] = sample;
      if (this.filled === this.piece.length) {
        this.port.postMessage(this.piece);
        this.filled = 0;
      }
    }
    return true;
  }
});
