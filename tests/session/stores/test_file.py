import errno
import os
import resource
from contextlib import contextmanager

import pytest
from session.stores.lines import HEADER, records, started, stored

from turnlog import LogError
from turnlog.stores import open_store


@contextmanager
def files_limited_to(size):
    """Only for a few lines of code: the limit holds for every file of the process, pytest's too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.jsonl"


def test_only_its_owner_can_read_a_log_whatever_the_umask(path):
    before = os.umask(0)
    try:
        started(path).close()
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_write_that_only_half_fits_leaves_nothing_and_can_be_repeated(path):
    writer = started(path, 2)
    whole = path.read_bytes()
    with pytest.raises(OSError, match="too large"), files_limited_to(len(whole) + 30):
        writer.append(2, records(2, 5))
    assert path.read_bytes() == whole
    writer.append(2, records(2, 6))
    assert stored(path) == records(0, 6)


def test_a_create_on_a_full_disk_leaves_the_name_free(path):
    with pytest.raises(OSError, match="too large"), files_limited_to(5):
        started(path)
    started(path, 1)
    assert stored(path) == records(0, 1)


def test_a_failed_fsync_is_final(path, monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    writer = started(path, 1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(LogError, match="to its disk: Input/output error"):
        writer.sync()


def test_a_relative_path_survives_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    writer = started(path.name, 1)
    monkeypatch.chdir(path.parent.parent)
    writer.sync()
    assert list(writer.read(1)) == records(0, 1)


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n", b"\n\n", b'\n{"seq":2,"pad', b"\n" + b"\0" * 4096])
def test_a_writer_goes_on_after_the_last_whole_line(path, ending):
    path.write_bytes(before := b"\n".join([HEADER, *records(0, 2)]) + ending)
    writer = open_store(path)
    writer.claim()
    assert path.read_bytes() == before
    writer.append(2, records(2, 3))
    assert stored(path) == records(0, 3)
