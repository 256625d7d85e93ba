"""A log in a JSON Lines file that only its owner can read. A lock on the file keeps a second writer out."""

import codecs
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from turnlog.core import limits
from turnlog.core.errors import LogConflictError, LogError
from turnlog.core.log import is_whole


class FileStore:
    remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._file: int | None = None
        self._records = 0
        self._size = 0
        self._mend = b""  # the line end that the last line lacks
        self._ragged = False  # there may be bytes after `_size`
        self._name_is_durable = False

    def __str__(self) -> str:
        return self._path

    def create(self, header: bytes) -> None:
        try:
            self._lock(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            raise LogConflictError(
                f"{self._path} exists already. Choose another name, or continue it with turnlog.resume."
            ) from None
        self._write([header])

    def claim(self) -> None:
        try:
            self._lock(os.open(self._path, os.O_WRONLY))
        except FileNotFoundError:
            raise LogError(f"{self._path} does not exist.") from None
        # A torn last line is cut off by the first append, so a file that turns out to be no log stays untouched.
        lines, end, before_last, last = 0, 0, 0, b""
        for line in self._raw_lines():
            if line.strip():
                lines, before_last, last = lines + 1, end, line
            end += len(line)
        if is_whole(last.removeprefix(codecs.BOM_UTF8)):
            self._records, self._size = lines - 1, before_last + len(last)
            self._mend = b"" if last.endswith(b"\n") else b"\n"
        else:
            self._records, self._size = lines - 2, before_last
        self._ragged = True

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        if self._file is None or seq > self._records:
            raise LogConflictError(f"{self._path} has {self._records} records and is not ours to write at {seq}.")
        if new := lines[self._records - seq :]:
            self._write(new)
            self._records += len(new)

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file)
        if not self._name_is_durable:
            folder = os.open(os.path.dirname(self._path) or ".", os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            self._name_is_durable = True

    def read(self, start: int = 0) -> Iterator[bytes]:
        lines = map(bytes.rstrip, self._raw_lines())
        first = [line.removeprefix(codecs.BOM_UTF8) for line in itertools.islice(lines, 1)]
        return itertools.islice(itertools.chain(first, lines), start, None)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _raw_lines(self) -> Iterator[bytes]:
        try:
            with open(self._path, "rb") as file:
                for number in itertools.count(1):
                    if not (line := file.readline(limits.LINE_BYTES + 1)):
                        return
                    if len(line) > limits.LINE_BYTES:
                        raise LogError(f"{self._path}, line {number} is longer than {limits.LINE_BYTES} bytes.")
                    yield line
        except OSError as error:
            raise LogError(f"Cannot read {self._path}: {error.strerror}.") from None

    def _lock(self, file: int) -> None:
        import fcntl  # here, so that logs can be read where it is missing

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(file)
            raise LogConflictError(f"Another session is writing to {self._path}.") from None
        self._file = file

    def _write(self, lines: Sequence[bytes]) -> None:
        assert self._file is not None
        data, written = self._mend + b"\n".join(lines) + b"\n", 0
        try:
            if self._ragged:
                os.ftruncate(self._file, self._size)
            while written < len(data):
                written += os.pwrite(self._file, data[written:], self._size + written)
        except OSError:
            self._ragged = True
            with suppress(OSError):
                os.ftruncate(self._file, self._size)  # a full disk must not leave half a line
            raise
        self._size, self._mend, self._ragged = self._size + written, b"", False
