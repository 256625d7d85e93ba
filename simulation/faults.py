"""The steps that a script can take on the network, whichever app is at its other end."""

from abc import ABC, abstractmethod

from turnlog.simulation.world import World


class NetworkSteps(ABC):
    world: World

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

    def release(self) -> None:
        self.world.holding_sends = self.world.holding_frames = False
        self.settle()

    def drop(self, code: int = 1006, *, after_frames: bool = False) -> None:
        """The socket closes, and what is in transit is lost. With `after_frames`, what the provider sent arrives."""
        self.world.drop(code, after_frames=after_frames)
        self.settle()

    def fail_next_send(self) -> None:
        self.world.next_send_fails = True

    def fail_next_dial(self, times: int = 1) -> None:
        self.world.failing_dials += times
