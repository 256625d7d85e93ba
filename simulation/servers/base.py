"""What the simulated providers have in common.

A server does no I/O and draws no random number. It reacts at once to what the protocol answers at once (handshakes,
acknowledgements, refusals). All that a model or a caller would do in their own time is a *move*, which a script,
the explorer or the autopilot makes.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from turnlog.simulation.servers.truth import Close, Frame, Item, ItemKind, Json, Refusal, Response, Truth

Method = TypeVar("Method", bound=Callable[..., object])


@dataclass(frozen=True)
class Move:
    when: Callable[[Any], object]
    weight: int
    fault: bool


def move(when: Callable[[Any], object], *, weight: int = 2, fault: bool = False) -> Callable[[Method], Method]:
    """Mark a method as a move. It is possible while `when(server)` is true, and needs no arguments."""

    def mark(method: Method) -> Method:
        method.move = Move(when, weight, fault)  # type: ignore[attr-defined]
        return method

    return mark


class Server(ABC):
    """One provider, for one call. It serves one connection at a time and outlives each."""

    MOVES: ClassVar[dict[str, Move]]
    # Where the protocol's behaviour is unknown: the keyword argument that selects it, and its possible values.
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {}

    def __init_subclass__(cls) -> None:
        members = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        cls.MOVES = {name: member.move for name, member in members.items() if hasattr(member, "move")}

    def __init__(self, truth: Truth | None = None) -> None:
        self.truth = truth or Truth()
        self.outgoing: deque[Frame] = deque()  # the network takes frames from here
        self.now = 0.0  # seconds since the epoch, set through `advance`
        self.sent_tick = 0  # set by the network before each `receive`
        self.admitted = False  # set by the network while it repeats a handshake that was accepted from a standby
        self.connection = -1
        self.open = False
        self.ready = False  # the handshake is over

    # The network's side

    def accept(self, path: str, headers: Mapping[str, str]) -> int | None:
        """Take a connection, or return the HTTP status that refuses it. Header names are in lower case."""
        if status := self._refuse_upgrade(path, headers):
            return status
        self.disconnect()
        self.outgoing.clear()
        self.truth.conversations.append([])
        self.connection = len(self.truth.conversations) - 1
        self.open = True
        self._opened(path)
        return None

    def disconnect(self) -> None:
        """The socket is gone, and with it whatever was under way."""
        self.open = self.ready = False
        for response in self.truth.responses:
            if response.connection == self.connection and response.status == "open":
                response.status = "lost"

    def advance(self, now: float) -> None:
        self.now = now

    @abstractmethod
    def receive(self, frame: Json) -> None:
        """Handle one client frame. Called only while `open`."""

    def can(self, name: str) -> bool:
        """Whether this provider has the move, and could make it now."""
        return name in self.MOVES and bool(self.MOVES[name].when(self))

    def possible_moves(self) -> list[str]:
        return [name for name, move in self.MOVES.items() if move.when(self)] if self.ready else []

    # Moves that every provider has. With no text given, each makes up words that are unique in the call.

    @abstractmethod
    def user_starts(self, text: str | None = None) -> None:
        """Voice detection hears the caller begin to say `text`, and barges in as configured."""

    @abstractmethod
    def user_stops(self) -> None:
        """Voice detection hears the caller stop."""

    @abstractmethod
    def transcribe(self) -> None:
        """Send the next piece of the oldest transcript that is not finished."""

    @abstractmethod
    def begin(self) -> None:
        """Begin a generation that is due."""

    @abstractmethod
    def say(self, text: str | None = None, ms: int = 200) -> None:
        """Add words to the generation under way, with `ms` of audio if the output is audio."""

    @abstractmethod
    def call(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Make these tool calls in the generation under way. By default, call the first tool with a unique `key`."""

    @abstractmethod
    def finish(self) -> None:
        """End the generation under way normally, with its bill."""

    @abstractmethod
    def expire(self) -> None:
        """The connection reaches its time limit."""

    @abstractmethod
    def proceed(self) -> bool:
        """Take the next step that a healthy provider owes, other than to make a call. False if it owes nothing."""

    @property
    @abstractmethod
    def generating(self) -> Response | None:
        """The generation that `say`, `call` and `finish` would act on."""

    @property
    @abstractmethod
    def tools(self) -> dict[str, Json]:
        """The declared tools' parameter schemas, by name."""

    @property
    @abstractmethod
    def instructions(self) -> str: ...

    @property
    def switches(self) -> dict[str, bool]:
        """Whether it `speaks`, `transcribes`, `detects` speech and `barges_in`, for those that a client can set."""
        return {}

    @abstractmethod
    def microphone(self) -> tuple[bytes, str, int]:
        """Take the audio received since the last call, with its encoding (`pcm16`, `ulaw`, `alaw`) and rate."""

    # For subclasses

    @abstractmethod
    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None: ...

    @abstractmethod
    def _opened(self, path: str) -> None:
        """Reset the state of a connection, and greet the client if the protocol does."""

    @property
    def conversation(self) -> list[Item | Response]:
        return self.truth.conversations[self.connection]

    def _send(self, payload: Json) -> Frame:
        self.outgoing.append(frame := Frame(payload))
        return frame

    def _close(self, code: int, reason: str = "") -> Frame:
        self.outgoing.append(frame := Frame(Close(code, reason)))
        self.disconnect()
        return frame

    def _tokens(self) -> int:
        return self._serial() - self.truth.serial_before

    def _serial(self) -> int:
        self.truth.serial += 1
        return self.truth.serial

    def _word(self, prefix: str) -> str:
        """A word that is part of no other: `w` for the model's, `s` for the caller's, `k` for a tool's key."""
        return f"{prefix}{self._serial()}x"

    def _item(self, kind: ItemKind, text: str, call_id: str | None = None) -> Item:
        return Item(kind, text, self.connection, self.sent_tick, call_id)

    def _join(self, item: Item) -> Item:
        self.conversation.append(item)
        self.truth.items.append(item)
        return item

    def _respond(self, answers: Sequence[Item], id: str | None = None) -> Response:
        saw = [item for item in self.conversation if isinstance(item, Item)]
        response = Response(self.connection, saw, list(answers), id)
        self.conversation.append(response)
        self.truth.responses.append(response)
        return response

    def _refusal(self, reason: str, warning: Frame | None = None, *, knowable: bool = True) -> None:
        self.truth.refusals.append(Refusal(reason, self.sent_tick, warning, knowable))
