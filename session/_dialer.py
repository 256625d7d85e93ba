"""Keeps a session connected: handshakes, redials, rollover and failover."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import anyio

from turnlog._backend import Flag
from turnlog._config import Reconnect, Target
from turnlog._convert import converter
from turnlog._network import DialFailed
from turnlog._runtime import Runtime
from turnlog._secrets import Redactor, secrets_in
from turnlog.core import events as ev
from turnlog.core.adapter import Adapter, Ending, Link
from turnlog.core.errors import ConfigError, ConnectionLostError, ProviderError, TurnlogError
from turnlog.core.limits import FRAME_BYTES
from turnlog.core.values import Problem

HANDSHAKE_SECONDS = 10
GOODBYE_SECONDS = 3
CONGESTION_SECONDS = 20
HEALTHY_SECONDS = 10  # a connection that lasts this long earns a fresh set of attempts
LONGEST_RETRY_AFTER = 30

_KEY_REFUSED = re.compile(r"^http_40[13]|invalid_api_key|api key|authentication", re.IGNORECASE)


class _Connection:
    """The listener of one socket."""

    def __init__(self, runtime: Runtime, adapter: Adapter[Any], redactor: Redactor) -> None:
        self._runtime, self._engine, self.adapter = runtime, runtime.engine, adapter
        self.redactor = redactor
        self.congested_at = math.inf

    def on_frames(self, frames: list[bytes]) -> None:
        runtime, engine = self._runtime, self._engine
        if not runtime.awake() or engine.adapter is not self.adapter:
            return
        for frame in map(self.redactor.frame, frames):
            try:
                if runtime.records_frames:
                    runtime.record_frame("recv", frame)
                engine.receive(frame)
            except Exception as error:
                runtime.crash(error)
        runtime.pump()

    def on_congestion(self, congested: bool) -> None:
        if self._engine.adapter is self.adapter and self._runtime.awake():
            self._engine.congested = congested
            self.congested_at = self._engine.clock.now if congested else math.inf
            self._runtime.on_connection_news()
            if not congested:
                self._runtime.pump()
                self._runtime.notify()

    def on_closed(self, code: int, reason: str) -> None:
        if self._engine.adapter is self.adapter and not self._engine.ending:
            if code == 1009:
                too_large = Problem("frame_too_large", f"a frame was over the limit (ours is {FRAME_BYTES} bytes)")
                self._engine.ending = Ending("read_failed", too_large, "give_up", code)
            else:
                self._engine.ending = self.adapter.diagnose(code, self.redactor.text(reason))
            self._runtime.on_connection_news()


class Dialer:
    def __init__(self, runtime: Runtime, targets: Sequence[Target], policy: Reconnect, link: Link) -> None:
        self._runtime, self._engine = runtime, runtime.engine
        self.targets = list(targets)
        self._policy = policy
        self._link = link
        self._news: Flag = runtime.new_flag()
        self._dialling = anyio.CancelScope()
        self._failures = 0
        self._moves = 0  # rollovers in quick succession: they back off too, but use up no attempts
        self._key_was_renewed = False
        self.has_connected = False
        self.hung_up = False
        runtime.on_connection_news = self._on_news

    def react(self, event: ev.Event) -> None:
        if isinstance(event, ev.ConnectionOpened):
            self.has_connected, self._key_was_renewed = True, False
            self._news.set()
        elif isinstance(event, ev.ResponseEnded) and event.status == "completed":
            self._failures = self._moves = 0

    def _on_news(self) -> None:
        self._news.set()
        if self._runtime.stopping and self._runtime.socket is None:
            self._dialling.cancel()

    async def run(self) -> None:
        """Returns when the session is stopping and its socket is closed."""
        runtime = self._runtime
        with anyio.CancelScope() as self._dialling:
            while not runtime.stopping:
                ending = await self._connect(self.targets[0])
                if runtime.stopping:
                    return
                if ending.next == "hang_up":
                    self.hung_up = True
                    runtime.stop()
                    return
                adapter = self._engine.adapter
                self._link.resumption = adapter.resumption() if adapter else None
                runtime.awake()
                self._engine.disconnect(ending)
                delay = self._plan(ending)
                runtime.pump()
                runtime.notify()
                await anyio.sleep(delay)

    def _plan(self, ending: Ending) -> float:
        """Choose where to dial next, and return how long to wait first."""
        if ending.reason == "rollover":
            self._moves += 1
            return self._backoff(self._moves - 1)
        failures = self._failures
        self._failures += 1
        if failures < self._policy.attempts and (ending.next == "redial" or self._renews_key(ending)):
            return max(self._backoff(failures), min(ending.retry_after, LONGEST_RETRY_AFTER))
        if len(self.targets) == 1:
            self._runtime.stop(self._error(ending, failures))
            return 0
        del self.targets[0]
        self._failures, self._key_was_renewed, self._link.resumption = 0, False, None
        self._engine.setup = self.targets[0].applied_to(self._engine.setup)
        self._engine.ledger.record(ev.SessionConfigured(self._engine.setup))
        return 0

    def _backoff(self, failures: int) -> float:
        delay = min(self._policy.delay * 2.0 ** min(failures - 1, 30), self._policy.max_delay) if failures else 0
        return delay * (0.75 + self._runtime.network.random() / 2)  # so that a fleet does not dial in step

    def _renews_key(self, ending: Ending) -> bool:
        """A function's key gets one more try, whether it was refused at the upgrade or after it."""
        if self._key_was_renewed or not self.targets[0].key_is_renewable or not _KEY_REFUSED.search(str(ending.error)):
            return False
        self._key_was_renewed = True
        return True

    def _error(self, ending: Ending, redials: int) -> TurnlogError:
        model = self.targets[0].model.name
        if ending.next == "give_up":
            code = ending.error.code if ending.error else None
            what = "cannot be trusted" if code == "bad_certificate" else "refused the call"
            return ProviderError(f"{model} {what}: {ending.error}", code)
        what = "Lost the connection" if self.has_connected else "Could not connect"
        return ConnectionLostError(
            f"{what} to {model}{f', after {redials} redials' if redials else ''}: {ending.error}"
        )

    async def _connect(self, target: Target) -> Ending:
        runtime, engine, link = self._runtime, self._engine, self._link
        try:
            with anyio.fail_after(HANDSHAKE_SECONDS):
                key = await target.key()
        except ConfigError:
            raise
        except Exception as error:
            what = "timed out" if isinstance(error, TimeoutError) else f"raised {type(error).__name__}"
            return Ending("dial_failed", Problem("key_unavailable", f"api_key() {what}"))  # its message may hold a key
        runtime.awake()
        link.serial = engine.ledger.log.length
        if runtime.projections.has_blocked_content() and not engine.setup.call_id:
            link.resumption = None
        adapter, app = target.adapter(engine.setup, link), engine.setup
        endpoint = adapter.endpoint(key, target.model.url, runtime.network.environ)
        to_wire = converter(app.input_format, adapter.setup.input_format)
        engine.connect(adapter, to_wire, converter(adapter.setup.output_format, app.output_format))
        connection = _Connection(runtime, adapter, Redactor([key, *target.secrets, *secrets_in(endpoint.url)]))
        runtime.redact = connection.redactor.frame
        try:
            async with runtime.network.dial(endpoint, connection) as runtime.socket:
                await self._attend(connection)
        except DialFailed as failed:
            return self._dial_failure(failed, connection)
        finally:
            runtime.socket = None
        return engine.ending or Ending("closed", None)

    def _dial_failure(self, failed: DialFailed, connection: _Connection) -> Ending:
        error = Problem(failed.error.code, connection.redactor.text(failed.error.message))
        if failed.status is None:
            return Ending("dial_failed", error, "give_up" if error.code == "bad_certificate" else "redial")
        return connection.adapter.diagnose_status(failed.status, error)._replace(retry_after=failed.retry_after)

    async def _attend(self, connection: _Connection) -> None:
        runtime, engine, adapter = self._runtime, self._engine, connection.adapter
        runtime.awake()
        opened_at = runtime.clock.now
        runtime.pump()
        while not engine.ending and not runtime.stopping:
            limit = connection.congested_at + CONGESTION_SECONDS if adapter.ready else opened_at + HANDSHAKE_SECONDS
            if not await self._wait(limit):
                what = "stopped reading" if adapter.ready else "did not finish the handshake"
                engine.ending = engine.ending or Ending("read_failed", Problem("stalled", f"the provider {what}"))
        if adapter.ready and runtime.clock.now - opened_at >= HEALTHY_SECONDS:
            self._failures = self._moves = 0
        if adapter.ready and (not engine.ending or engine.ending.reason == "rollover") and adapter.say_goodbye():
            runtime.write_frames(adapter.frames)
            planned, engine.ending, engine.closing = engine.ending, None, True
            limit = runtime.clock.now + GOODBYE_SECONDS
            while not engine.ending and await self._wait(limit):
                pass
            engine.ending = planned or engine.ending

    async def _wait(self, until: float) -> bool:
        """False if the time ran out before there was news."""
        self._news = self._runtime.new_flag()
        # A call spends its life here with no deadline, and a cancel scope is a kilobyte.
        with anyio.move_on_after(until - self._runtime.clock.now) if until < math.inf else nullcontext() as scope:
            await self._news.wait()
        self._runtime.awake()
        return not (scope and scope.cancelled_caught)
