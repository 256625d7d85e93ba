"""Streams that the app reads. A reader that is slow or absent never holds the session up."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

import anyio.lowlevel

from turnlog._transport.backend import Flag
from turnlog.core.errors import LimitError, TurnlogError, UsageError

T = TypeVar("T")


class Feed(Generic[T]):
    """Subscribers are held weakly, so one that the app has dropped keeps nothing alive."""

    def __init__(self, name: str, bound: int, new_flag: Callable[[], Flag], weight: Callable[[T], int]) -> None:
        self.name, self.bound, self.new_flag, self.weight = name, bound, new_flag, weight
        self.readers: list[weakref.ref[Reader[T]]] = []
        self.ending: Callable[[], TurnlogError | None] | None = None
        self.was_read = False

    def subscribe(self) -> "Reader[T]":
        reader = Reader(self)
        self.readers = [ref for ref in self.readers if ref()] + [weakref.ref(reader)]
        return reader

    def publish(self, items: Sequence[T], *, replacing: bool = False) -> None:
        for ref in self.readers:
            if reader := ref():
                reader._put(items, replacing)

    def end(self, ending: Callable[[], TurnlogError | None]) -> None:
        self.ending = ending
        self.publish(())


class Reader(Generic[T]):
    def __init__(self, feed: Feed[T]) -> None:
        self._feed = feed
        self._items: deque[T] = deque()
        self._size = 0
        self._flag: Flag | None = None
        self._stop: type[StopAsyncIteration] | LimitError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        feed = self._feed
        feed.was_read = True
        while not self._items:
            if self._stop or feed.ending:
                await anyio.lowlevel.checkpoint()
                raise self._stop or (feed.ending and feed.ending()) or StopAsyncIteration
            if self._flag is not None:
                raise UsageError(f"Two tasks are reading one {feed.name}(). Let each call {feed.name}() itself.")
            self._flag = flag = feed.new_flag()
            try:
                await flag.wait()
            finally:
                self._flag = None
        item = self._items.popleft()
        self._size -= feed.weight(item)
        return item

    async def aclose(self) -> None:
        self._stop = StopAsyncIteration
        self._put((), replacing=True)

    def _put(self, items: Sequence[T], replacing: bool) -> None:
        feed = self._feed
        if replacing:
            self._items.clear()
            self._size = 0
        if not self._stop:
            self._items.extend(items)
            self._size += sum(map(feed.weight, items))
        if self._size > feed.bound:
            self._stop = LimitError(f"The reader of {feed.name}() fell too far behind, and has missed some of it.")
            self._put((), replacing=True)
        if self._flag is not None:
            self._flag.set()
