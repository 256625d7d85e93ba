"""Where a log's lines are kept."""

from collections.abc import Iterator, Sequence
from typing import Protocol


class Store(Protocol):
    """Line 0 is the header and line `n + 1` is record `n`. Lines are given and returned without a line end.

    A failure that may pass is an `OSError`; any other is a `LogError`. `str(store)` names it, without secrets.
    It may also have `delete()`, with which its writer removes the log.
    """

    remote: bool  # its calls wait on a network, so a session makes them from a worker thread

    def create(self, header: bytes) -> None:
        """Start the log and become its writer. `LogConflictError` if it exists."""

    def claim(self) -> None:
        """Become the writer of a log that exists: fence the earlier writer off, or raise `LogConflictError`."""

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        """Add the records from `seq` on. Safe to repeat after a failure, with the same lines and perhaps more.

        `LogConflictError` if that would leave a gap, or if this is not the log's writer.
        """

    def sync(self) -> None:
        """Return once all that was appended is as durable as this store can make it."""

    def read(self, start: int = 0) -> Iterator[bytes]:
        """The lines from number `start` on, as far as they go now. Needs no claim."""

    def close(self) -> None:
        """Stop being the writer, and release what is held. Reading stays possible."""
