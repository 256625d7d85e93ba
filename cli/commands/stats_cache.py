"""What the last run made of each log in a fleet.

It is a file in the order of the logs' keys, which a run reads in step with its logs and writes anew. So it needs no
index and no lock, and a log that was deleted leaves it at the next run.
"""

import gzip
import hashlib
import importlib.util
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from turnlog import projections
from turnlog.projections.summary import Summary

_PRICES = importlib.util.find_spec("genai_prices")
HAS_PRICES = _PRICES is not None
KEPT_DAYS = 30


class Entry(msgspec.Struct, array_like=True):
    stamp: tuple[int, ...]  # changes when the log does
    summary: Summary
    warning: str | None


_decoder = msgspec.json.Decoder(tuple[bytes, Entry])


class Cache:
    """With no `identity` it knows and keeps nothing."""

    def __init__(self, identity: Sequence[str] | None) -> None:
        self._identity = identity
        self._old: Iterator[tuple[str, Entry]] = iter(())
        self._next: tuple[str, Entry] | None = None
        self._new: gzip.GzipFile | None = None
        self._files = ExitStack()

    def __enter__(self) -> Self:
        if self._identity is not None:
            try:
                self._open()
            except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder
                self._give_up(error)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that was stopped keeps what it read, and what it had not come to."""
        while kind and self._next:
            self.keep(*self._next)
            self._next = next(self._old, None)
        try:
            with self._files:
                if self._new:
                    self._new.close()
                    os.replace(self._draft, self._path)
        except OSError as error:
            if self._new:
                self._give_up(error)

    def take(self, key: str) -> Entry | None:
        """Keys must be asked for in order."""
        while self._next and self._next[0] < key:
            self._next = next(self._old, None)
        return self._next[1] if self._next and self._next[0] == key else None

    def keep(self, key: str, entry: Entry) -> None:
        try:
            if self._new:
                self._new.write(msgspec.json.encode((os.fsencode(key), entry)) + b"\n")
        except OSError as error:
            self._give_up(error)

    def _open(self) -> None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "turnlog", "stats")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for file in folder.iterdir():
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    file.unlink()
        self._path = folder / hashlib.sha256(ascii(self._identity).encode()).hexdigest()[:32]
        release = _release()
        self._old = _entries(self._path, release)
        self._next = next(self._old, None)
        descriptor, self._draft = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        self._files.callback(Path(self._draft).unlink, missing_ok=True)
        self._new = self._files.enter_context(gzip.GzipFile(self._draft, "wb", compresslevel=1))
        self._new.write(release)

    def _give_up(self, error: Exception) -> None:
        self._new = None
        warnings.warn(f"The cache cannot be kept, so the next run reads these logs again: {error}", stacklevel=1)


def _release() -> bytes:
    """Installing other code or prices changes these files' times, which a version number need not show."""
    files = [*map(str, Path(projections.__file__).parent.glob("*.py")), __file__]
    files += [_PRICES.origin] if _PRICES and _PRICES.origin else []
    return b"%d\n" % sum(os.stat(file).st_mtime_ns for file in files)


def _entries(path: Path, release: bytes) -> Iterator[tuple[str, Entry]]:
    """As far as they can be read."""
    with suppress(OSError, EOFError, ValueError, zlib.error, msgspec.DecodeError), gzip.open(path) as lines:
        if lines.readline() == release:
            for key, entry in map(_decoder.decode, lines):
                yield os.fsdecode(key), entry
