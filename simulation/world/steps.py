"""The steps that a script can take on the network and the provider, whichever app is at their other end."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from turnlog.simulation.servers.base import Server
from turnlog.simulation.world.world import World


class _Moves:
    def __init__(self, move: Callable[..., None]) -> None:
        self._move = move

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._move, name)


class WorldSteps(ABC):
    """`provider.MOVE(...)` makes a move of the simulated provider."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.provider: Any = _Moves(self._move)

    @property
    def server(self) -> Server:
        return self.world.server

    @property
    def connected(self) -> bool:
        return self.world.pipe is not None and self.server.ready

    def _move(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        getattr(self.server, name)(*args, **kwargs)
        self.settle()

    @abstractmethod
    def settle(self) -> None:
        """Run until nothing more happens without time passing, and check the result."""

    def hold_sends(self) -> None:
        """What the client sends stays in transit until `release`."""
        self.world.holding_sends = True

    def hold_frames(self) -> None:
        """What the provider sends stays in transit until `release`."""
        self.world.holding_frames = True

    def deliver_send(self) -> None:
        self.world.deliver_sends(1)
        self.settle()

    def deliver_frame(self) -> None:
        self.world.loop.call_soon(self.world.deliver_frames, 1, context=self.world.context)
        self.settle()

    def release(self, *, one_read: bool = False) -> None:
        """With `one_read`, the client gets all the frames together, as it does from a socket when it has been busy."""
        self.world.holding_sends = self.world.holding_frames = False
        self.world.joins_frames = one_read
        self.settle()
        self.world.joins_frames = False

    def drop(self, code: int = 1006, *, after_frames: bool = False) -> None:
        """The socket closes, and what is in transit is lost. With `after_frames`, what the provider sent arrives."""
        self.world.drop(code, after_frames=after_frames)
        self.settle()

    def freeze(self) -> None:
        """Nothing more gets through this connection, and it does not close."""
        if (pipe := self.world.pipe) and not pipe.frozen:
            pipe.frozen_at = self.world.loop.time()
            self.world.freezes.append(pipe.frozen_at)

    def outage(self, seconds: float, *, hanging: bool = False) -> None:
        """The connection drops, and for this long its provider refuses each dial, or lets it hang."""
        world, name = self.world, self.world.providers[-1]
        world.down[name] = hanging
        world.loop.call_later(seconds, world.down.pop, name, None)
        self.drop()

    def fail_next_send(self) -> None:
        self.world.next_send_fails = True

    def fail_next_dial(self, times: int = 1) -> None:
        self.world.failing_dials += times

    def _stop_faults(self) -> None:
        self.world.next_send_fails, self.world.failing_dials = False, 0
        self.release()
