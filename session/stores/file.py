"""A log in a JSON Lines file that only its owner can read. A lock on the file keeps a second writer out."""

import codecs
import copy
import errno
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from turnlog.core import limits
from turnlog.core.errors import ConfigError, LogConflictError, LogError
from turnlog.core.log.records import is_whole

_HEADER_BYTES = 4096
_BUFFER_BYTES = 65536
_OTHER_FORMS = {  # by their first bytes
    rb"\x1f\x8b": "compressed with gzip; unpack it, or pipe it in from zcat",
    rb"PK\x03\x04|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed; unpack it first",
    rb"\xff\xfe|\xfe\xff|\0[^\0]\0|[^\0]\0[^\0]\0": "UTF-16 text; save it as UTF-8",
    rb"[^\r]*}\r{": "text whose lines end in CR alone; save it with LF",
    rb".{0,3}\0": "not UTF-8 text",
}


class FileStore:
    remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        if not self._name or "\0" in self._name:
            raise ConfigError(f"{self._name!r} cannot be the path of a log.")
        self.path = os.path.join(os.getcwd(), self._name)  # the app may change its directory during the call
        self._file: int | None = None
        self._records = 0
        self._size = 0
        self._mend = b""  # the line end that the last line lacks
        self._ragged = False  # there may be bytes after `_size`
        self._name_is_durable = False
        self._piped: Iterator[bytes] | None = None

    def __str__(self) -> str:
        return self._name

    @property
    def is_pipe(self) -> bool:
        return Path(self.path).is_fifo()

    def create(self, header: bytes) -> None:
        try:
            self._lock(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            raise LogConflictError(
                f"{self} exists already. Choose another name, or continue it with turnlog.resume."
            ) from None
        self._records, self._size, self._mend = 0, 0, b""
        try:
            self._write([header])
        except OSError:
            with suppress(OSError):
                os.unlink(self.path)  # an empty file could be neither created again nor resumed
            self.close()
            raise

    def claim(self) -> None:
        try:
            self._lock(os.open(self.path, os.O_WRONLY))
        except FileNotFoundError:
            raise LogError(f"{self} does not exist.") from None
        try:
            self._find_end()
        except LogError:
            self.close()
            raise

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        if self._file is None or seq > self._records:
            raise LogConflictError(f"{self} has {self._records} records and is not ours to write at {seq}.")
        if new := lines[self._records - seq :]:
            self._write(new)
            self._records += len(new)

    def sync(self) -> None:
        if self._file is None:
            raise LogConflictError(f"{self} is not ours to write.")
        try:
            os.fsync(self._file)
        except OSError as error:
            # Not to be retried: the kernel drops the pages that it could not write, and the next fsync succeeds.
            raise LogError(f"Cannot write the log {self} to its disk: {error.strerror}.") from None
        if not self._name_is_durable:
            _sync_folder(os.path.dirname(self.path))
            self._name_is_durable = True

    def read(self, start: int = 0) -> Iterator[bytes]:
        if self._piped is None and self.is_pipe:  # it can be read only once, so what it gives is kept
            [self._piped] = itertools.tee(self._text_lines(), 1)
        return itertools.islice(copy.copy(self._piped) if self._piped else self._text_lines(), start, None)

    def delete(self) -> None:
        if self._file is None:
            raise LogConflictError(f"{self} is not ours to delete.")
        os.unlink(self.path)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _find_end(self) -> None:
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
            self._records, self._size, self._mend = lines - 2, before_last, b""
        self._ragged = True

    def _text_lines(self) -> Iterator[bytes]:
        lines = self._raw_lines()
        for first in itertools.islice(lines, 1):
            if form := next((form for start, form in _OTHER_FORMS.items() if re.match(start, first)), None):
                raise LogError(f"Cannot read {self}: it is {form}.")
            yield first.removeprefix(codecs.BOM_UTF8).rstrip()
        yield from map(bytes.rstrip, lines)

    def _raw_lines(self) -> Iterator[bytes]:
        most = limits.LINE_BYTES
        try:
            with open(self.path, "rb", _BUFFER_BYTES) as file:
                for number, line in enumerate(iter(functools.partial(file.readline, most + 1), b""), 1):
                    if len(line) > most:
                        raise LogError(f"{self}, line {number} is longer than {most} bytes.")
                    yield line
        except OSError as error:
            raise LogError(f"Cannot read {self}: {error.strerror}.") from None

    def _lock(self, file: int) -> None:
        import fcntl  # here, so that logs can be read where it is missing

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(file)
            if isinstance(error, BlockingIOError):
                raise LogConflictError(f"Another session is writing to {self}.") from None
            raise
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


def logs_in(folder: str) -> Iterator[str]:
    """A path that is no folder stands for itself."""
    if not folder or "\0" in folder:
        raise ConfigError(f"{folder!r} cannot be the path of a folder.")
    try:
        entries = os.scandir(folder)
    except NotADirectoryError:
        os.stat(folder)
        yield folder
        return
    with entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not entry.name.startswith(".") and os.access(entry, os.R_OK):
                    yield from logs_in(entry.path)
            elif is_log(entry.path):
                yield entry.path


def is_log(path: str) -> bool:
    """By its header. A `.jsonl` file that begins with no JSON at all counts too, since it may be a damaged log."""
    if not os.path.isfile(path):
        return False
    first = b""
    with suppress(OSError), open(path, "rb") as file:
        first = file.read(_HEADER_BYTES).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
    if re.match(rb'{[^{]*"format"\s*:\s*"turnlog"', first):
        return True
    is_other_json = is_whole(first) or (first.startswith(b"{") and len(first) > _HEADER_BYTES // 2)
    return path.endswith(".jsonl") and not is_other_json


def _sync_folder(path: str) -> None:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL):  # a drop box, or a file system that cannot do it
            raise
