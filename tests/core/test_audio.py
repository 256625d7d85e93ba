import struct

import pytest

from turnlog.core.audio.loudness import is_loud


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("peak", "given"), [(511, ()), (300, (300,))])
def test_sound_is_a_sample_past_the_peak_on_either_side(sign, peak, given):
    quiet, loud = (struct.pack("<3h", 0, sign * level, 0) for level in (peak, peak + 2))
    assert (is_loud(quiet, "pcm16", *given), is_loud(loud, "pcm16", *given)) == (False, True)
