"""The settings by which the engine keeps a fault from the caller."""

from typing import NamedTuple


class Recovery(NamedTuple):
    """Each is in seconds, and does nothing by default."""

    freeze: float | None = None
    stall: float | None = None
    resend: float = 0
