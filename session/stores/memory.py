"""A log that lasts as long as its process."""

import itertools
import marshal
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence

from turnlog.core.errors import LogConflictError, LogError

_PAGE_LINES = 32  # about a turn; packed, a page is a tenth of the size of its lines


class MemoryStore:
    remote = False

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._pages: list[bytes] = []
        self._lines = list(lines)  # those after the pages
        self._has_writer = False
        self.name = f"in memory {os.urandom(4).hex()}"  # it stands for the call in `logging`

    def __str__(self) -> str:
        return self.name

    def create(self, header: bytes) -> None:
        if self._pages or self._lines:
            raise LogConflictError("This MemoryStore holds a log already. Use turnlog.resume to continue it.")
        self._lines, self._has_writer = [header], True

    def claim(self) -> None:
        if not (self._pages or self._lines):
            raise LogError("This MemoryStore holds no log.")
        if self._has_writer:
            raise LogConflictError("Another session is writing to this MemoryStore.")
        self._has_writer = True

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        stored = len(self._pages) * _PAGE_LINES + len(self._lines) - 1
        if not self._has_writer or seq > stored:
            raise LogConflictError(f"The log has {stored} records and is not ours to write at {seq}.")
        self._lines += lines[stored - seq :]
        if packed := len(self._lines) // _PAGE_LINES * _PAGE_LINES:
            self._pages += (_pack(self._lines[n : n + _PAGE_LINES]) for n in range(0, packed, _PAGE_LINES))
            del self._lines[:packed]

    def sync(self) -> None:
        if not self._has_writer:
            raise LogConflictError("The log is not ours to write.")

    def read(self, start: int = 0) -> Iterator[bytes]:
        skipped = min(start // _PAGE_LINES, len(self._pages))
        unpacked = itertools.chain.from_iterable(map(_unpack, self._pages[skipped:]))
        return itertools.islice(itertools.chain(unpacked, self._lines.copy()), start - skipped * _PAGE_LINES, None)

    def delete(self) -> None:
        self.sync()
        self._pages, self._lines = [], []

    def close(self) -> None:
        self._has_writer = False


def _pack(lines: list[bytes]) -> bytes:
    data = marshal.dumps(lines)
    # Recorded audio and images hardly shrink, and trying would hold up the event loop.
    packer = zlib.compressobj(level=1 if len(data) < 1 << 14 else 0, wbits=12, memLevel=4)
    return packer.compress(data) + packer.flush()


def _unpack(page: bytes) -> list[bytes]:
    lines: list[bytes] = marshal.loads(zlib.decompress(page))
    return lines
