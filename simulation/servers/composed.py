"""A server that is made of parts, each with its own state and moves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from turnlog.simulation.servers.base import Move, Server


def _of_a_part(name: str) -> Callable[..., None]:
    return lambda server, *args, **kwargs: server.__getattr__(name)(*args, **kwargs)


def _through(part: str, its: Move) -> Move:
    return replace(its, when=lambda server: its.when(getattr(server, part)))


class Composed(Server):
    PARTS: ClassVar[dict[str, Any]] = {}  # the attributes whose moves count as the server's own, and their classes

    user_starts, user_stops, transcribe = map(_of_a_part, ("user_starts", "user_stops", "transcribe"))
    begin, say, call, finish = map(_of_a_part, ("begin", "say", "call", "finish"))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        members = ((part, name, getattr(kind, name)) for part, kind in cls.PARTS.items() for name in dir(kind))
        moves = {name: _through(part, member.move) for part, name, member in members if hasattr(member, "move")}
        cls.MOVES = dict(sorted((moves | cls.MOVES).items()))

    def __getattr__(self, name: str) -> Any:
        for part, kind in reversed(self.PARTS.items()):
            if hasattr(kind, name):
                return getattr(getattr(self, part), name)
        raise AttributeError(f"{type(self).__name__} has no move or attribute {name!r}.")
