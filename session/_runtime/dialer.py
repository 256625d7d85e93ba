"""Keeps a session connected. One line serves the call, and another may stand by to take over from it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from turnlog._config.reconnect import Reconnect
from turnlog._config.secrets import Redactor
from turnlog._config.target import Target
from turnlog._runtime.line import Line
from turnlog._runtime.redials import Redials
from turnlog._runtime.runtime import Runtime
from turnlog._transport.backend import Flag
from turnlog._transport.convert import converter
from turnlog.core.adapter import Ending, Endpoint, Link
from turnlog.core.engine.connection import HANDSHAKING, OPEN, Connection
from turnlog.core.errors import TurnlogError
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem, Setup, Update

HEALTHY_SECONDS = 10  # a connection that lasts this long earns a fresh set of attempts
STANDBY_SECONDS = 8  # to open, and be taken
TEND_SECONDS = 0.5
LAST_FRAMES_SECONDS = 0.1  # of a socket that is closing, which goes on doing so while the next is dialled


class Dialer:
    def __init__(self, runtime: Runtime, targets: Sequence[Target], policy: Reconnect, link: Link) -> None:
        self._runtime, self._engine, self._clock = runtime, runtime.engine, runtime.clock
        self._redials = Redials(targets, policy, runtime.network)
        self._redactor = Redactor()  # of the latest dial's credentials
        self.connections_opened = 0
        self.handed_off: set[str] = set()  # models that are fallbacks only because the call was on them
        self._link = link
        self._resumption = link.resumption  # a credential, so it is handed on here and not in the log
        self._needs_seed = False  # what the provider has kept is out of date
        self._standby: Line | None = None
        self._standby_failed_at = -math.inf
        self._news: Flag | None = None

    @property
    def targets(self) -> list[Target]:
        return self._redials.targets

    def aim_at(self, targets: Sequence[Target]) -> None:
        """A dial to the model that the call is leaving is given up, or that model would answer once more."""
        self._redials.aim_at(targets)
        line = self._runtime.line
        left = line.connection if line and line.target.model.name != targets[0].model.name else None
        if left and left.phase is HANDSHAKING:
            left.leave(Ending("rollover", None))
        self._wake()

    def react(self, event: ev.Event) -> None:
        if isinstance(event, ev.ConnectionOpened) and (line := self._runtime.line):
            self.connections_opened += 1
            self._redials.opened(line.target.model.name, self._clock.now - line.dialled_at)
        elif isinstance(event, ev.ResponseEnded) and event.status == "completed" and not event.given:
            self._redials.is_healthy()
        elif isinstance(event, ev.Compacted):
            self._needs_seed = True
        elif isinstance(event, ev.Blocked) and self._standby:  # its seed may have what was blocked
            self._close_standby()
            self._wake()

    def redact(self, text: str) -> str:
        return self._redactor.text(text)

    def check(self, setup: Setup, targets: Sequence[Target]) -> None:
        for target in targets:
            target.check(setup, self._link)

    def serves(self, setup: Setup) -> bool:
        """Whether a connection as the call has it now could take this setup."""
        return self.targets[0].adapter(self._engine.setup, replace(self._link, resumption=None)).serves(setup)

    async def run(self) -> str:
        """Returns when the session is stopping and its socket is closed, with the reason: `closed` or `hangup`."""
        runtime, delay = self._runtime, 0.0
        while not runtime.stopping:
            if not (line := self._take_standby()):
                with runtime.until_stopped():
                    await anyio.sleep(delay)
                if runtime.stopping:
                    break
                runtime.line = line = self._dial(self._begin)
            ending = await self._serve(line)
            if hung_up := ending.next == "hang_up" and not runtime.stopping:
                runtime.move("end")
            await self._let_close(line)
            runtime.line = None
            if runtime.stopping:
                self._close_standby()
                return "hangup" if hung_up else "closed"
            delay = self._leave(line, ending)
        return "closed"

    async def _serve(self, line: Line) -> Ending:
        await self._until(lambda: line.connection or line.ending)
        seconds = self._redials.seconds_for_dial(self._clock.now)
        await self._until(
            lambda: line.ending or (line.connection and line.connection.phase is not HANDSHAKING), seconds
        )
        if (connection := line.connection) and connection.phase is HANDSHAKING and not line.ending:
            connection.end(Ending("dial_failed", Problem("stalled", f"it was not ready within {seconds:g} s")))
        while not (ending := line.ending):
            if connection and connection.phase is OPEN and self._runtime.awake():
                self._tend_standby(connection)
            await self._wait(TEND_SECONDS if connection and connection.wanted_standby else math.inf)
        return ending

    async def _let_close(self, line: Line) -> None:
        if self._runtime.stopping:
            self._close_standby()  # a frozen link is slow to close
        line.close()
        await self._until(lambda: line.is_closed, math.inf if self._runtime.stopping else LAST_FRAMES_SECONDS)

    def _leave(self, line: Line, ending: Ending) -> float:
        """Returns how long to wait before the next dial."""
        runtime, engine, connection = self._runtime, self._engine, line.connection
        self._resumption = connection.adapter.resumption() if connection else self._resumption
        runtime.awake()
        now, opened = self._clock.now, connection is not None and connection.adapter.ready
        if connection and opened and now - connection.socket_opened_at >= HEALTHY_SECONDS:
            self._redials.is_healthy()
        engine.disconnect(ending)
        first, is_unreachable = self.targets[0], (ending.reason, ending.next) == ("dial_failed", "redial")
        is_aimed_elsewhere = line.target.model != first.model and not (
            is_unreachable and line.target.model.name == first.model.name  # another voice would fare no better
        )
        plan = 0 if is_aimed_elsewhere else self._redials.plan(ending, now, None if opened else now - line.dialled_at)
        if isinstance(plan, TurnlogError):
            runtime.fail(plan)
        elif self.targets[0] is not first:
            self._resumption = None
            engine.record(ev.SessionConfigured(self.targets[0].applied_to(engine.setup, self.targets[1:])))
        runtime.pump()
        return 0 if isinstance(plan, TurnlogError) else plan

    # Lines

    def _dial(self, begin: Callable[[Line], Endpoint | None]) -> Line:
        self._runtime.awake()
        line = Line(self._runtime, self.targets[0], self._wake, records_frames="frames" in self._runtime.recorded)
        self._runtime.spawn(functools.partial(line.run, begin))
        return line

    def _begin(self, line: Line) -> Endpoint | None:
        if line.target.model != self.targets[0].model:  # a handoff came while it fetched its key
            return None
        endpoint = self._equip(line, self._usable(self._resumption))
        self._connect(line)
        self._runtime.pump()
        return endpoint

    def _connect(self, line: Line) -> None:
        if line.connection:
            self._redactor, self._needs_seed = line.redactor, False
            self._engine.connect(line.connection)

    def _usable(self, resumption: object) -> object:
        engine = self._engine
        is_updated = any(isinstance(content, Update) for content in engine.ledger.outbox.waiting.values())
        is_stale = self._runtime.projections.has_blocked_content() or self._needs_seed or is_updated
        return resumption if engine.setup.call_id or not is_stale else None

    def _equip(self, line: Line, resumption: object = None) -> Endpoint:
        """Give it a connection for the call as it stands."""
        app, target = self._engine.setup, line.target
        adapter = target.adapter(app, replace(self._link, serial=self._engine.ledger.log.length, resumption=resumption))
        endpoint = target.endpoint(adapter, line.credentials)
        line.redactor = Redactor(target.secrets(endpoint, line.credentials))
        to_wire = converter(app.input_format, adapter.setup.input_format)
        from_wire = converter(adapter.setup.output_format, app.output_format)
        line.connection = Connection(adapter, line.redactor.text, to_wire, from_wire, self._engine.recovery.freeze)
        return endpoint

    # The standby

    def _tend_standby(self, current: Connection) -> None:
        standby, now = self._standby, self._clock.now
        keeps_caller_waiting = standby and not standby.socket and current.rollover.hands_off
        seconds = STANDBY_SECONDS / 2 if keeps_caller_waiting else STANDBY_SECONDS
        if standby and (standby.ending or now >= standby.dialled_at + seconds):
            self._close_standby()
            self._standby_failed_at = now
            current.rollover.standby_failed(now)
            self._runtime.pump_soon()
        elif standby and (not current.wanted_standby or standby.target.model != self.targets[0].model):
            self._close_standby()
            self._tend_standby(current)
        elif current.wanted_standby and not standby and now >= self._standby_failed_at + TEND_SECONDS / 2:
            self._standby = self._dial(self._equip)
        elif standby and standby.socket and (next_one := standby.connection):
            if current.liveness.standby_at == math.inf:
                current.liveness.standby_opened(now)
            # A provider may refuse to resume a session that is still in use, so that handshake has to wait.
            if current.wanted_standby == "handshake" and (
                next_one.adapter.ready or self._usable(current.adapter.resumption())
            ):
                current.rollover.standby_is_ready(now)
            elif current.wanted_standby == "handshake" and not next_one.basis:
                self._equip(standby)
                self._engine.prepare(standby.connection or next_one)
                standby.carry_out()
                standby.on_frames([])
            self._runtime.pump_soon()

    def _close_standby(self) -> None:
        if self._standby:
            self._standby.close()
        if self._engine.connection:
            self._engine.connection.liveness.standby_at = math.inf
        self._standby = None

    def _take_standby(self) -> Line | None:
        line = self._standby
        if not (line and line.socket and line.connection) or line.ending or line.target.model != self.targets[0].model:
            fits = False
        elif line.connection.basis:
            fits = self._engine.can_connect(line.connection)
        else:
            fits = self._equip(line, self._usable(self._resumption)).url == line.url
        if not (line and fits):
            self._close_standby()
            return None
        self._standby, self._runtime.line, line.dialled_at = None, line, self._clock.now
        self._connect(line)
        line.take_over()
        return line

    # Waiting

    def _wake(self) -> None:
        if self._news is not None:
            self._news.set()

    async def _wait(self, seconds: float) -> None:
        self._news = self._runtime.backend.new_flag()
        with anyio.move_on_after(seconds):
            await self._news.wait()

    async def _until(self, condition: Callable[[], object], seconds: float = math.inf) -> None:
        with anyio.move_on_after(seconds):
            while not condition():
                await self._wait(math.inf)
