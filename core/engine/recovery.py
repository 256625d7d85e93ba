"""The settings by which the engine keeps a fault from the caller."""

from typing import NamedTuple


class Recovery(NamedTuple):
    """Each is in seconds."""

    freeze: float | None
    stall: float | None
    resend: float
