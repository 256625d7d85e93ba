"""A log that lasts as long as its process."""

from collections.abc import Iterable, Iterator, Sequence

from turnlog.core.errors import LogConflictError, LogError


class MemoryStore:
    remote = False

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._lines = list(lines)
        self._has_writer = False

    def __str__(self) -> str:
        return "in memory"

    def create(self, header: bytes) -> None:
        if self._lines:
            raise LogConflictError("This MemoryStore holds a log already. Use turnlog.resume to continue it.")
        self._lines, self._has_writer = [header], True

    def claim(self) -> None:
        if not self._lines:
            raise LogError("This MemoryStore holds no log.")
        if self._has_writer:
            raise LogConflictError("Another session is writing to this MemoryStore.")
        self._has_writer = True

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        stored = len(self._lines) - 1
        if not self._has_writer or seq > stored:
            raise LogConflictError(f"The log has {stored} records and is not ours to write at {seq}.")
        self._lines += lines[stored - seq :]

    def sync(self) -> None:
        if not self._has_writer:
            raise LogConflictError("The log is not ours to write.")

    def read(self, start: int = 0) -> Iterator[bytes]:
        return iter(self._lines[start:])

    def close(self) -> None:
        self._has_writer = False
