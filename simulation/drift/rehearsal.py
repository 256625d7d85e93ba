"""Finds out what a simulated provider can say, by playing a client's frames to it among seeded random moves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

from turnlog.simulation.drift.protocols import Protocol
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.servers.truth import Json

_HEADERS = {"authorization": "Bearer key", "x-goog-api-key": "key"}
_EPOCH = 1_800_000_000
_STEP_SECONDS = 0.125
_MOVES_PER_FRAME = 8
_CLOSING_MOVES = 12


class Rehearsal:
    def __init__(self, provider: str, protocol: Protocol, seed: int = 0) -> None:
        self._provider, self._protocol = provider, protocol
        self._random = Random(seed)
        self._made: Counter[str] = Counter()

    def play(self, path: str, frames: Sequence[Json], times: int) -> Iterator[tuple[list[Json], bool]]:
        """What the server sent on each connection, and whether it had sent all that it owed."""
        take = 0
        while take < times:
            tried = len(self._made)
            self._server, self._heard = PROVIDERS[self._provider].server(), list[Json]()
            self._answered: set[str] = set()
            self._server.advance(_EPOCH)
            self._server.accept(path, _HEADERS)
            for number, frame in enumerate(frames, 1):
                self._send([frame])
                steps = self._random.randrange(_MOVES_PER_FRAME) + _CLOSING_MOVES * (number == len(frames))
                self._improvise(steps, faults=take % 2 == 1, quiet=take % 3 == 0)
            self._settle()
            yield self._heard, self._server.ready
            if again := self._protocol.resumption(path, self._heard):
                self._heard = []
                self._server.accept(again, _HEADERS)
                self._send(frames[:1])
                yield self._heard, False
            take += len(self._made) == tried  # a take that found a new move does not count: it may have ended there

    def _send(self, frames: Sequence[Json]) -> None:
        for frame in frames:
            if self._server.open:
                self._server.receive(frame)
        self._listen()

    def _listen(self) -> None:
        while self._server.outgoing:
            frame = self._server.outgoing.popleft()
            frame.read_tick = self._server.sent_tick = self._server.sent_tick + 1
            if isinstance(frame.payload, dict):
                self._heard.append(frame.payload)

    def _keep_microphone_on(self) -> bool:
        self._server.advance(self._server.now + _STEP_SECONDS)
        self._send([self._protocol.audio()] * self._server.ready)
        return self._server.ready

    def _improvise(self, steps: int, *, faults: bool, quiet: bool) -> None:
        """In a quiet call nobody cuts in, so that exchanges run their whole course."""
        server = self._server
        for _ in range(steps):
            if not self._keep_microphone_on():
                return
            moves = (
                name
                for name in server.possible_moves()
                if faults or not (server.MOVES[name].fault and self._made[name])
            )
            choices = {name: self._weight(name) for name in moves} | {"answer": 3, "interrupt": 0.5}
            if quiet:
                choices |= {"user_starts": 0, "interrupt": 0}
            [name] = self._random.choices(list(choices), list(choices.values()))
            self._made[name] += 1
            if name == "answer":
                self._answer()
            elif name == "interrupt":
                self._send(self._protocol.interruption(self._heard))
            else:
                getattr(server, name)()
                self._listen()

    def _weight(self, name: str) -> float:
        """Untried moves go first. Faults fade, or those that are always possible would end most calls early."""
        move, made = self._server.MOVES[name], self._made[name]
        return 100 / (1 + made) ** 4 + (0.03 if move.fault else move.weight)

    def _answer(self) -> None:
        made = [call for response in self._server.truth.responses for call in response.calls if call.completed]
        if calls := [call for call in made if call.id not in self._answered and not call.voided]:
            self._answered.update(call.id for call in calls)
            self._send(self._protocol.results(calls))

    def _settle(self) -> None:
        while self._keep_microphone_on() and self._server.proceed():
            self._listen()
