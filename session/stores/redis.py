"""A log in a Redis stream, which any worker can read or take over.

`turnlog:{NAME}:lines` is the stream; line `n` has the id `n-1`. `turnlog:{NAME}:writer` is a hash with the token of
the one writer. The braces put both in one cluster slot, so that a script can check the token and append in one step.
"""

import itertools
import re
import secrets
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self
from urllib.parse import quote

from turnlog.core import limits
from turnlog.core.errors import LogConflictError, LogError
from turnlog.stores._redis_client import connected, node_name, write_durably, write_together
from turnlog.stores._redis_url import parse

PAGE_LINES = 256
TAIL_BYTES = limits.MIB  # of the newest lines, kept in case the server forgets what it had acknowledged

_MISSING, _TAKEN = -1, -2

# Arguments: the action, the token, the retention or "", the number of the first line given, and the lines.
# It returns how many lines the stream has. A script that is run twice has the effect of one.
_SCRIPT = f"""
local stream, writer = KEYS[1], KEYS[2]
local action, token, retention, first = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local length, owner = redis.call('XLEN', stream), redis.call('HGET', writer, 'token')
if length == 0 and action ~= 'create' then return {_MISSING} end
if length > 0 and action ~= 'claim' and owner ~= token then return {_TAKEN} end
if action == 'delete' then return redis.call('DEL', stream, writer) end
if first > length then return length end
for i = 5 + length - first, #ARGV do
    redis.call('XADD', stream, string.format('%d-1', length), 'line', ARGV[i])
    length = length + 1
end
redis.call('HSET', writer, 'token', token)
if retention ~= '' or action == 'create' then redis.call('HSET', writer, 'retention', retention) end
retention = redis.call('HGET', writer, 'retention') or ''
if retention ~= '' then
    redis.call('EXPIRE', stream, retention)
    redis.call('EXPIRE', writer, retention)
end
return length
"""


class RedisStore:
    """`redis://host/0#call-7`, or `rediss://` for TLS. For a cluster, the URL of any of its nodes."""

    remote = True

    def __init__(self, url: str) -> None:
        self._address = parse(url)
        self._stream, self._writer = (f"turnlog:{{{self._address.name}}}:{part}" for part in ("lines", "writer"))
        self._token = secrets.token_hex(16)
        self._writing = False
        self._length = 0  # lines that the server has acknowledged
        self._tail: deque[bytes] = deque()  # the last of those
        self._tail_bytes = 0
        self._lock = threading.Lock()  # a call that its session stopped waiting for may still be running

    def __str__(self) -> str:
        return str(self._address)

    def __repr__(self) -> str:
        return f"<RedisStore {self}>"

    def create(self, header: bytes) -> None:
        with self._lock:
            if self._writing or self._run("create", 0, [header]) == _TAKEN:
                raise LogConflictError(
                    f"{self} exists already. Choose another name, or continue it with turnlog.resume."
                )
            self._begin(1)

    def claim(self) -> None:
        with self._lock:
            if self._writing:
                raise LogConflictError(f"Another session is writing to {self} through this same RedisStore.")
            if (length := self._run("claim", 0, [])) == _MISSING:
                raise LogError(f"{self} does not exist.")
            self._begin(length)

    def append(self, seq: int, lines: Sequence[bytes]) -> None:
        with self._lock:
            if seq >= self._length:
                raise LogConflictError(f"{self} is not ours to write at {seq}.")
            new = lines[self._length - 1 - seq :]
            self._extend(new)
            self._acknowledged(new)

    def sync(self) -> None:
        with self._lock:
            self._extend([])  # restores a lost tail, and finds the node if the cluster has moved the log
            with connected(self._address) as client:
                command = self._command("append", self._length, [])
                [length] = write_durably(client, self._address.server, self._stream, [command])
            if self._as_writer(length) < self._length:
                raise OSError("the server lost records while they were being made durable")

    def read(self, start: int = 0) -> Iterator[bytes]:
        with connected(self._address) as client:
            length = client.xlen(self._stream)
        if not length:
            raise LogError(f"{self} does not exist.")
        for first in range(start, length, PAGE_LINES):
            count = min(PAGE_LINES, length - first)
            with connected(self._address) as client:
                page = client.xrange(self._stream, f"{first}-1", f"{first + count - 1}-1")
            if len(page) < count or any(b"line" not in fields for _, fields in page):
                raise LogError(f"{self} lacks lines after line {first}: it expired, or something else changed it.")
            yield from (fields[b"line"] for _, fields in page)

    def delete(self) -> None:
        with self._lock:
            self._as_writer(self._run("delete", 0, []))

    def close(self) -> None:
        # The server needs no word, since the next writer takes over in any case. So closing never waits.
        self._writing, self._token = False, secrets.token_hex(16)

    # With other logs of the same node

    @property
    def node(self) -> Hashable:
        return self._address.server, node_name(self._address.server, self._stream)

    @classmethod
    def append_together(cls, appends: Sequence[tuple[Self, int, Sequence[bytes]]]) -> list[bool]:
        news: dict[Self, Sequence[bytes]] = {}
        with ExitStack() as locks:
            for store, seq, lines in appends:
                if store._lock.acquire(blocking=False):  # one that is being synced must not hold up the others
                    locks.callback(store._lock.release)
                    if store._writing and seq < store._length:
                        news[store] = lines[store._length - 1 - seq :]
            commands = [store._command("append", store._length, new) for store, new in news.items()]
            with connected((first := appends[0][0])._address) as client:
                replies = dict(zip(news, write_together(client, first._stream, commands), strict=True))
            stored = {store for store, new in news.items() if replies[store] == store._length + len(new)}
            for store in stored:
                store._acknowledged(news[store])
        return [store in stored for store, _, _ in appends]

    @classmethod
    def sync_together(cls, stores: Sequence[Self]) -> list[Exception | None]:
        """It changes nothing but by `sync`, so it takes no locks."""
        first, lengths = stores[0], [store._length for store in stores]
        replies: list[Any] = [None] * len(stores)
        if len(stores) > 1:
            commands = [store._command("append", length, []) for store, length in zip(stores, lengths, strict=True)]
            try:
                with connected(first._address) as client:
                    replies = write_durably(client, first._address.server, first._stream, commands)
            except OSError:
                if node_name(first._address.server, first._stream):
                    with suppress(OSError, LogError):
                        first._run("append", lengths[0], [])  # by which the client learns if the cluster has changed
                raise
            except LogError:
                pass  # it may concern only the first
        return [
            None if isinstance(reply, int) and reply >= length else store._failure_to_sync()
            for store, length, reply in zip(stores, lengths, replies, strict=True)
        ]

    def _failure_to_sync(self) -> Exception | None:
        try:
            self.sync()
        except (OSError, LogError) as error:
            return error
        return None

    def _acknowledged(self, new: Sequence[bytes]) -> None:
        self._length += len(new)
        self._tail += new
        self._tail_bytes += sum(map(len, new))
        while self._tail_bytes > TAIL_BYTES:
            self._tail_bytes -= len(self._tail.popleft())

    def _begin(self, length: int) -> None:
        self._writing, self._length = True, length
        self._tail, self._tail_bytes = deque(), 0

    def _extend(self, new: Sequence[bytes]) -> None:
        if not self._writing:
            raise LogConflictError(f"{self} is not ours to write.")
        length = self._as_writer(self._run("append", self._length, new))
        if (lost := self._length - length) <= 0:
            return
        if lost > len(self._tail):
            raise LogError(
                f"{self} lost its last {lost} records after it had acknowledged them, and only {len(self._tail)} "
                "can be written again. Check the server's persistence settings."
            )
        again = itertools.islice(self._tail, len(self._tail) - lost, None)
        if self._as_writer(self._run("append", length, [*again, *new])) < self._length:
            raise OSError("the server lost records while others were being restored")

    def _as_writer(self, reply: int) -> int:
        if reply == _MISSING:
            raise LogError(f"{self} is gone: it expired, was deleted, or the server restarted without saving it.")
        if reply == _TAKEN:
            raise LogConflictError(f"Another session has taken over {self}, or the server lost this one's claim.")
        return reply

    def _run(self, action: str, first: int, lines: Sequence[bytes]) -> int:
        with connected(self._address) as client:
            return int(client.execute_command(*self._command(action, first, lines)))

    def _command(self, action: str, first: int, lines: Sequence[bytes]) -> tuple[Any, ...]:
        retention = self._address.retention or ""
        return "EVAL", _SCRIPT, 2, self._stream, self._writer, action, self._token, retention, first, *lines


def logs_at(url: str) -> set[str]:
    """The URL's name, if it has one, chooses among the logs, with `*` for any text."""
    base, _, pattern = url.strip().partition("#")
    address = parse(f"{base}#{pattern or '*'}")
    before, after = "turnlog:{", "}:lines"
    match = before + re.sub(r"[][?\\]", r"\\\g<0>", address.name) + after
    with connected(address) as client:
        keys = [key.decode(errors="replace") for key in client.scan_iter(match=match, count=1000)]
    return {f"{base}#{quote(key[len(before) : -len(after)], safe=':/+=')}" for key in keys}
