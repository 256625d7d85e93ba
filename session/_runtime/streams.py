"""What a session gives its app: its streams, and the answers to waits."""

from collections.abc import Callable
from dataclasses import dataclass

from turnlog._runtime.captions import Caption
from turnlog._runtime.feeds import Feed
from turnlog._transport.backend import Flag
from turnlog.core import jsontext
from turnlog.core.errors import TurnlogError
from turnlog.core.limits import MIB
from turnlog.core.log.records import Record
from turnlog.core.log.values import AudioChunk, AudioFormat
from turnlog.projections.obligations import Reply

UNREAD_AUDIO_SECONDS = 300
UNREAD_RECORDS = 100_000
UNREAD_RECORD_BYTES = 256 * MIB
UNREAD_REPLIES = 10_000
UNREAD_CAPTION_CHARS = 16 * MIB


@dataclass(eq=False)
class _Waiter:
    ids: set[str]
    flag: Flag
    reply: Reply | None = None  # none in the end if the session died with it still owed


class Streams:
    def __init__(self, format: AudioFormat, new_flag: Callable[[], Flag]) -> None:
        audio_bound = int(UNREAD_AUDIO_SECONDS * 1000 * format.bytes_per_ms)
        self.audio: Feed[AudioChunk] = Feed("audio", audio_bound, new_flag, _chunk_weight)
        self.events: Feed[Record] = Feed("events", UNREAD_RECORDS, new_flag, _record_weight)
        self.replies: Feed[Reply] = Feed("replies", UNREAD_REPLIES, new_flag, lambda _: 1)
        self.captions: Feed[Caption] = Feed("captions", UNREAD_CAPTION_CHARS, new_flag, lambda it: 64 + len(it.text))
        self._new_flag = new_flag
        self._waiters: list[_Waiter] = []

    async def reply_to(self, ids: list[str]) -> Reply | None:
        """The last reply that these obligations get. `None` if the session died first."""
        self._waiters.append(waiter := _Waiter(set(ids), self._new_flag()))
        try:
            await waiter.flag.wait()
        finally:
            self._waiters.remove(waiter)
        return waiter.reply

    def settle(self, ids: list[str], reply: Reply | None, is_announced: bool) -> None:
        if reply and is_announced:
            self.replies.publish((reply,))
        for waiter in self._waiters:
            if not waiter.ids.isdisjoint(ids):
                waiter.ids.difference_update(ids)
                if is_announced or reply is None or waiter.reply is None:
                    waiter.reply = reply
                if not waiter.ids:
                    waiter.flag.set()

    def end(self, error: Callable[[], TurnlogError | None]) -> None:
        """A call that is suspended still owes its replies, but to another process."""
        for waiter in self._waiters:
            if waiter.ids:
                waiter.reply = Reply("closed")
                waiter.flag.set()
        for feed in (self.audio, self.events, self.replies, self.captions):
            feed.end(error)


def _chunk_weight(chunk: AudioChunk) -> int:
    return max(len(chunk.data), 64)  # it costs memory however little it holds


def _record_weight(record: Record) -> int:
    """A large record counts as several, so that the one bound covers both number and bytes."""
    return 1 + len(jsontext.encode(record)) * UNREAD_RECORDS // UNREAD_RECORD_BYTES
