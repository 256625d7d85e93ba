"""Converts audio where a provider lacks the app's format. Needs the extra `resample`."""

import importlib.util
from collections.abc import Sequence

from turnlog.core.audio.speaker import Converter
from turnlog.core.errors import UnsupportedError
from turnlog.core.log.values import AudioFormat


def wire_format(model: str, wanted: AudioFormat, supported: Sequence[AudioFormat]) -> AudioFormat:
    if wanted in supported:
        return wanted
    if importlib.util.find_spec("soxr") is None:
        raise UnsupportedError(
            f"{model} does not support audio_format {wanted}. "
            "Choose one that it has, or let turnlog convert: pip install 'turnlog[resample]'."
        )
    return supported[0]


def converter(source: AudioFormat, target: AudioFormat) -> Converter | None:
    if source == target:
        return None
    from turnlog._transport.resample import Resampler

    return Resampler(source, target)
