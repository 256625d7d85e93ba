"""The sample values of ITU-T G.711. Python 3.13 dropped `audioop`, which had them."""


def levels(encoding: str) -> list[int]:
    """The 16-bit level of each of the 256 codes."""
    return [(_ulaw if encoding == "ulaw" else _alaw)(code) for code in range(256)]


def _ulaw(code: int) -> int:
    bits = code ^ 0xFF
    magnitude = ((((bits & 0x0F) << 3) + 0x84) << ((bits >> 4) & 7)) - 0x84
    return -magnitude if bits & 0x80 else magnitude


def _alaw(code: int) -> int:
    bits = code ^ 0x55
    segment, step = (bits >> 4) & 7, ((bits & 0x0F) << 4) + 8
    magnitude = (step + 0x100) << (segment - 1) if segment else step
    return magnitude if bits & 0x80 else -magnitude
