// Runs on the audio thread, and posts the microphone's sound as 20 ms pieces of 16-bit PCM.
registerProcessor("microphone", class extends AudioWorkletProcessor {
  piece = new Int16Array(sampleRate / 50);
  filled = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.piece[this.filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.filled === this.piece.length) {
        this.port.postMessage(this.piece);
        this.filled = 0;
      }
    }
    return true;
  }
});
