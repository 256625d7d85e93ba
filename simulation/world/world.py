"""An in-memory network between real sessions and simulated providers, with the faults that a network has."""

import asyncio
import contextvars
import math
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import anyio
import msgspec

from turnlog._transport.network import NETWORK, Network
from turnlog._transport.sockets import DIAL_SECONDS, DialFailed, Listener, Socket
from turnlog.core.adapter import Endpoint
from turnlog.core.log.values import Problem
from turnlog.simulation.autopilot import Autopilot, Script
from turnlog.simulation.providers import PROVIDERS, provider_named
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.truth import Close, Frame, Truth
from turnlog.simulation.world.loop import VirtualLoop

T = TypeVar("T")

EPOCH = 1_800_000_000.0
_AUDIO = re.compile(rb'{"type":"[\w.]*input_audio\w*\.append"|{"realtimeInput":{"audio"')
_PROMPT = re.compile(rb'"response\.create"|"session\.(instruc|commen)|"turnComplete":true|"toolResponse"|"activityEnd"')
_UNACKNOWLEDGED_TEXT = re.compile(rb'{"clientContent"|{"type":"response.item.create"')


def _has_sound(frame: bytes) -> bool:
    """Silence takes few letters in base64. A batch may have its sound in any part."""
    size = len(frame)
    return any(len({*frame[end - 60 : end]}) > 4 for end in (size // 4 if size > 800 else -10, size // 2 + 60, -10))


class _Pipe:
    def __init__(self, world: "World", server: Server, listener: Listener) -> None:
        self.world, self.server, self.listener = world, server, listener
        self.up: deque[tuple[int, bytes]] = deque()
        self.pings, self.ponged, self.is_congested = 0, False, False
        self.frozen_at: float | None = None  # since then nothing gets through, and it does not close

    @property
    def frozen(self) -> bool:
        return self.frozen_at is not None

    def ping(self) -> None:
        self.pings += 1
        self.world.carry_soon()

    def write(self, frame: bytes) -> None:
        world = self.world
        world.written.append(frame)
        ends_turn = frame.startswith(b'{"realtimeInput":{"activityEnd"')
        world.turn_ends += [world.tick + 1 if world.pipe is self and not world.next_send_fails else 0] * ends_turn
        world.prompts += [world.loop.time()] if not _AUDIO.match(frame) and _PROMPT.search(frame) else []
        if world.pipe is self:
            if world.next_send_fails:
                world.next_send_fails = False
                world.truth.triggers.append("send_failed")
                world.pipe = None
                self.server.disconnect()
                world.loop.call_soon(self.listener.on_closed, 1006, "the connection was lost")
                return
            if _AUDIO.match(frame) and _has_sound(frame):
                world.sounds.append((len(world.providers) - 1, frame))
            world.results += [frame] if b'"functionResponses"' in frame else []
            world.unacknowledged_texts += [frame] if _UNACKNOWLEDGED_TEXT.match(frame) else []
            self.up.append((world.next_tick(), frame))
            world.turn_starts += [world.tick] if frame.startswith(b'{"realtimeInput":{"activityStart"') else []
            world.carry_soon()


class _Standby(_Pipe):
    """A second connection. A server has one at a time, so a twin answers the handshake until the first has closed."""

    def __init__(self, world: "World", name: str, upgrade: tuple[str, dict[str, str]], listener: Listener) -> None:
        twin = provider_named(name).server(Truth(serial=world.truth.serial), **world.variants.get(name, {}))
        super().__init__(world, twin, listener)
        self.name, self.upgrade = name, upgrade
        self.answered = 0  # the frames that the twin sent
        self._early: list[bytes] = []

    def write(self, frame: bytes) -> None:
        if self.world.standby is not self:
            return super().write(frame)
        self._early.append(frame)
        return self.world.carry_soon()

    def handshake(self) -> None:
        twin = self.server
        twin.advance(self.world.wall_time())
        if self._early and not self.answered and not twin.accept(*self.upgrade):
            twin.receive(msgspec.json.decode(self._early[0]))
            frames = [msgspec.json.encode(f.payload) for f in twin.outgoing if not isinstance(f.payload, Close)]
            self.answered = len(frames)
            self.listener.on_frames(frames)

    def take_over(self) -> None:
        world, self.server = self.world, self.world.server_of(self.name)
        if self.server.accept(*self.upgrade):
            world.loop.call_soon(self.listener.on_closed, 1006, "the connection was lost")
            return
        world.providers.append(self.name)
        world.pipe = self
        if self.answered:
            world.written.append(self._early[0])
            self.server.sent_tick, self.server.admitted = world.next_tick(), True
            self.server.receive(msgspec.json.decode(self._early.pop(0)))
            self.server.admitted = False
            for _ in range(min(self.answered, len(self.server.outgoing)) * self.server.ready):
                world.read(self.server.outgoing.popleft())
        for frame in self._early:
            self.write(frame)
        world.carry_soon()


class World(Network):
    """In its `context`, or while `installed`, `turnlog.connect` reaches simulated providers and needs no key.

    Time is virtual on its `loop`.
    """

    environ = {name: value for provider in PROVIDERS.values() for name, value in provider.environ.items()}  # noqa: RUF012

    def __init__(
        self, variants: Mapping[str, Mapping[str, Any]] | None = None, loop: VirtualLoop | None = None
    ) -> None:
        """`variants` has the arguments of each provider's server, by provider."""
        self.loop = loop or VirtualLoop()
        self.asides: list[World] = []  # each has a provider of its own
        self.answer: Script | None = None  # for the world of an aside: what its model has been told to say
        self.truth = Truth()
        self.servers: dict[str, Server] = {}
        self.providers: list[str] = []  # by connection
        self.pipe: _Pipe | None = None
        self.standby: _Standby | None = None
        self.dialled_at = 0.0  # the latest dial that was not for a standby
        self.standbys = 0  # how many were dialled
        self.down: dict[str, bool] = {}  # providers that cannot be reached for now, and whether a dial hangs
        self.tick = 0  # orders writes and reads
        self.reads: list[tuple[float, Frame]] = []
        self.written: list[bytes] = []  # all that sessions wrote
        self.prompts: list[float] = []  # when each frame was written that asks for a reply
        self.sounds: list[tuple[int, bytes]] = []  # each frame of audio that was not silence, behind its connection
        self.results: list[bytes] = []  # those written to Gemini, whether they arrived or not
        self.unacknowledged_texts: list[bytes] = []  # likewise, on the protocols that acknowledge none
        self.turn_starts: list[int] = []  # the tick of each push-to-talk turn that was begun on Gemini
        self.turn_ends: list[int] = []  # likewise of each commit; 0 if it was written to a dead connection
        self.garbled = 0  # frames
        self.congestions = 0
        self.freezes: list[float] = []
        self.losses: list[int] = []  # the tick at which each connection ended
        self.holding_sends = self.holding_frames = self.next_send_fails = self.withholds_pongs = False
        self.joins_frames = False
        self.thawed = False  # a frozen link gave up its old frames as it closed
        self.failing_dials = 0
        self.dial_failed_at = -math.inf  # the latest of those
        self.refused_dials = 0  # so far, with an HTTP status
        self.unavailable: set[str] = set()  # providers that refuse the upgrade for good
        self.context = contextvars.copy_context()
        self.context.run(NETWORK.set, self)
        self.variants = variants or {}
        self._carrying = False

    @property
    def server(self) -> Server:
        """The one that was last connected to."""
        return self.servers[self.providers[-1]]

    def server_of(self, model: str) -> Server:
        """A provider's server, with its clock set. It is made on first use."""
        name = model.partition(":")[0].replace("azure-gpt-live", "gpt-live")
        if name not in self.servers:
            self.servers[name] = provider_named(name).server(self.truth, **self.variants.get(name, {}))
        self.servers[name].advance(self.wall_time())
        return self.servers[name]

    @contextmanager
    def installed(self) -> Iterator[None]:
        token = NETWORK.set(self)
        try:
            yield
        finally:
            NETWORK.reset(token)

    def next_tick(self) -> int:
        self.tick += 1
        return self.tick

    # Driving, from outside the loop

    def settle(self) -> None:
        """Run until nothing more happens without time passing."""
        self.carry_soon()
        self.loop.run_for(0)

    def advance(self, seconds: float, step: float = 0.5) -> None:
        end = self.loop.time() + seconds
        while (left := end - self.loop.time()) > 1e-9:
            self.loop.run_for(min(step, left))
            self.settle()

    def close(self) -> None:
        """Cancel whatever still runs. It may be called again."""
        while tasks := asyncio.all_tasks(self.loop):
            for task in sorted(tasks, key=asyncio.Task.get_name):
                task.cancel()
            self.holding_sends = self.holding_frames = False
            self.advance(5, step=5)
        self.loop.close()

    @property
    def open_asides(self) -> list["World"]:
        return [aside for aside in self.asides if aside.pipe and not aside.answer]

    def answer_with(self, script: Script) -> None:
        """An autopilot plays this world's model, for as long as it is connected."""
        self.answer, pilot = script, Autopilot(self.server, script)

        def fly() -> None:
            if self.pipe:
                self._carry()
                pilot.step()
                self.carry_soon()
                self.loop.call_later(0.1, fly, context=self.context)

        self.loop.call_soon(fly, context=self.context)

    # Faults

    def drop(self, code: int = 1006, reason: str = "", *, after_frames: bool = False) -> None:
        """Lose the socket and all that is in transit. With `after_frames`, what the server sent arrives first."""
        if pipe := self.pipe:
            if not after_frames:
                pipe.server.outgoing.clear()
            pipe.up.clear()
            self.thawed |= pipe.frozen and bool(pipe.server.outgoing)
            pipe.frozen_at = None
            pipe.server.disconnect()
            pipe.server.outgoing.append(Frame(Close(code, reason)))
            self.loop.call_soon(self.deliver_frames, context=self.context)

    def congest(self, is_full: bool) -> None:
        if (pipe := self.pipe) and pipe.is_congested != is_full:
            pipe.is_congested = is_full
            self.loop.call_soon(pipe.listener.on_congestion, is_full, context=self.context)

    # The session's side

    @asynccontextmanager
    async def dial(self, endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
        await asyncio.sleep(0)
        self.dialled_at = self.dialled_at if self.pipe else self.loop.time()
        name = next(name for name in reversed(PROVIDERS) if PROVIDERS[name].url_part in endpoint.url)
        name = "compatible" if name == "openai" and "Authorization" not in endpoint.headers else name
        if self.down.get(name):
            await asyncio.sleep(DIAL_SECONDS)
        if self.failing_dials or name in self.down:
            if self.failing_dials:
                self.failing_dials, self.dial_failed_at = self.failing_dials - 1, self.loop.time()
            raise DialFailed(Problem("dial_failed", "connection refused"))
        server, address = self.server_of(name), urlsplit(endpoint.url)
        headers = {header.lower(): value for header, value in endpoint.headers.items()}
        upgrade = (f"{address.path}?{address.query}".rstrip("?"), headers)
        if status := 403 if name in self.unavailable else None if self.pipe else server.accept(*upgrade):
            self.refused_dials += 1
            raise DialFailed(Problem(f"http_{status}"), status)
        pipe: _Pipe
        if self.pipe:
            self.standbys += 1
            self.standby = pipe = _Standby(self, name, upgrade, listener)
        else:
            self.providers.append(name)
            self.pipe = pipe = _Pipe(self, server, listener)
        self.carry_soon()
        try:
            yield pipe
        finally:
            self._closed(pipe)

    def _closed(self, pipe: _Pipe) -> None:
        if pipe is self.standby:
            self.standby = None
        elif pipe.server.truth is self.truth and len(self.losses) < len(self.providers):
            self.losses.append(self.next_tick())
            if self.pipe is pipe:  # an orderly close: what was sent arrives, and what was not read is lost
                self.deliver_sends()
                self.pipe = None
                pipe.server.disconnect()
            if standby := self.standby:
                self.standby = None
                standby.take_over()

    def for_aside(self) -> "World":
        self.asides.append(aside := World(self.variants, self.loop))
        aside.unavailable = self.unavailable
        return aside

    async def in_thread(self, function: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
        await asyncio.sleep(0)
        return function()

    def wall_time(self) -> float:
        return EPOCH + self.loop.time()

    def random(self) -> float:
        return 0.5

    def spread(self) -> float:
        return 0

    # Carrying frames, inside the loop

    def carry_soon(self) -> None:
        if not self._carrying:
            self._carrying = True
            self.loop.call_soon(self._carry, context=self.context)

    def _carry(self) -> None:
        self._carrying = False
        if self.pipe:
            self.pipe.server.advance(self.wall_time())
        if not self.holding_sends:
            self.deliver_sends()
            self.congest(False)
        if not self.holding_frames:
            self.deliver_frames()
        if not (self.holding_sends or self.holding_frames):
            while (pipe := self.pipe) and pipe.pings and not (pipe.frozen or self.withholds_pongs):
                pipe.pings, pipe.ponged = pipe.pings - 1, True
                pipe.listener.on_pong()
            if self.standby:
                self.standby.handshake()

    def read(self, frame: Frame) -> None:
        frame.read_tick, frame.read_at = self.next_tick(), self.loop.time()
        self.reads.append((self.loop.time(), frame))

    def deliver_sends(self, count: int = -1) -> None:
        while (pipe := self.pipe) and pipe.up and count and not pipe.frozen:
            count -= 1
            pipe.server.sent_tick, frame = pipe.up.popleft()
            if pipe.server.open:
                pipe.server.receive(msgspec.json.decode(frame))

    def deliver_frames(self, count: int = -1) -> None:
        """A frame that is a read of its own lets the client act too early, and joined ones let it act too late."""
        joined: list[bytes] = []
        while (pipe := self.pipe) and count and (outgoing := pipe.server.outgoing) and not pipe.frozen:
            count -= 1
            self.read(frame := outgoing.popleft())
            if isinstance(frame.payload, Close):
                self.pipe = None
                pipe.listener.on_closed(frame.payload.code, frame.payload.reason)
                continue
            joined.append(msgspec.json.encode(frame.payload))
            if not (self.joins_frames and count and outgoing) or isinstance(outgoing[0].payload, Close):
                pipe.listener.on_frames(joined)
                joined = []
