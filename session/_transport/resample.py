"""A stream of audio from one format to another, on soxr."""

import functools

import numpy as np
import soxr
from numpy.typing import NDArray

from turnlog.core.audio import g711
from turnlog.core.log.values import AudioFormat


@functools.cache
def _tables(encoding: str) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """The level of each G.711 code, and the nearest code to each 16-bit sample."""
    levels = np.array(g711.levels(encoding), np.int16)
    order = np.argsort(levels, kind="stable")
    midpoints = (levels[order][:-1].astype(np.int32) + levels[order][1:]) / 2
    samples = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    return levels, order[np.searchsorted(midpoints, samples, side="right")].astype(np.uint8)


class Resampler:
    def __init__(self, source: AudioFormat, target: AudioFormat) -> None:
        self._source, self._target = source, target
        # Low quality keeps back half as much audio as the better filters, at the cost of some treble.
        # Floats, because soxr dithers integers: silence would come out as noise, and differently each time.
        self._stream = soxr.ResampleStream(source.rate, target.rate, 1, dtype="float32", quality="LQ")
        self._odd_byte = b""

    def convert(self, data: bytes) -> bytes:
        if self._source.encoding == "pcm16":
            data = self._odd_byte + data
            self._odd_byte = data[len(data) & ~1 :]
            samples = np.frombuffer(data, "<i2", len(data) // 2)
        else:
            samples = _tables(self._source.encoding)[0][np.frombuffer(data, np.uint8)]
        return self._encode(self._stream.resample_chunk(samples.astype(np.float32)))

    def flush(self) -> bytes:
        tail = self._stream.resample_chunk(np.zeros(0, np.float32), last=True)
        self._stream.clear()
        self._odd_byte = b""
        return self._encode(tail)

    def _encode(self, levels: NDArray[np.float32]) -> bytes:
        samples = np.rint(levels).clip(-32768, 32767).astype(np.int16)
        if self._target.encoding == "pcm16":
            return samples.astype("<i2").tobytes()
        return _tables(self._target.encoding)[1][samples.view(np.uint16)].tobytes()
