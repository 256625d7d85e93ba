"""Keeps a session connected: redials, rollover and failover."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from turnlog._config.reconnect import Reconnect
from turnlog._config.secrets import Redactor
from turnlog._config.target import Target
from turnlog._runtime.line import Line
from turnlog._runtime.runtime import Runtime
from turnlog._transport.convert import converter
from turnlog._transport.sockets import DialFailed
from turnlog.core.adapter import Ending, Link
from turnlog.core.engine.connection import Connection
from turnlog.core.errors import ConfigError, ConnectionLostError, ProviderError, TurnlogError
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem, Setup, Update

CREDENTIALS_SECONDS = 10
HEALTHY_SECONDS = 10  # a connection that lasts this long earns a fresh set of attempts
LONGEST_RETRY_AFTER = 30

_KEY_REFUSED = re.compile(r"^http_40[13]|invalid_api_key|api key|authentication", re.IGNORECASE)


class Dialer:
    def __init__(self, runtime: Runtime, targets: Sequence[Target], policy: Reconnect, link: Link) -> None:
        self._runtime, self._engine = runtime, runtime.engine
        self.targets = list(targets)
        self._redactor = Redactor()  # of the latest dial's credentials
        self.connections_opened = 0
        self._policy = policy
        self._link = link
        self._resumption = link.resumption  # a credential, so it is handed on here and not in the log
        self._needs_seed = False  # what the provider has kept is out of date
        self._failures = 0
        self._moves = 0  # rollovers in quick succession: they back off too, but use up no attempts
        self._renewals = 0

    def react(self, event: ev.Event) -> None:
        if isinstance(event, ev.ConnectionOpened):
            self.connections_opened += 1
            self._renewals = 0
        elif isinstance(event, ev.ResponseEnded) and event.status == "completed" and not event.given:
            self._failures = self._moves = 0
        elif isinstance(event, ev.Compacted):
            self._needs_seed = True

    def redact(self, text: str) -> str:
        return self._redactor.text(text)

    def check(self, setup: Setup, targets: Sequence[Target]) -> None:
        for target in targets:
            target.check(setup, self._link)

    def serves(self, setup: Setup) -> bool:
        """Whether a connection as the call has it now could take this setup."""
        return self.targets[0].adapter(self._engine.setup, replace(self._link, resumption=None)).serves(setup)

    def aim_at(self, targets: Sequence[Target]) -> None:
        self.targets = list(targets)

    async def run(self) -> str:
        """Returns when the session is stopping and its socket is closed, with the reason: `closed` or `hangup`."""
        runtime, engine, delay = self._runtime, self._engine, None
        while not runtime.stopping:
            with runtime.until_stopped() as on_socket:  # from then on the engine closes it, with a goodbye
                if delay is not None:
                    await anyio.sleep(delay)
                ending = await self._connect(target := self.targets[0], on_socket)
            if runtime.stopping:
                break
            if ending.next == "hang_up":
                runtime.move("end")
                return "hangup"
            self._resumption = engine.connection.adapter.resumption() if engine.connection else None
            runtime.awake()
            engine.disconnect(ending)
            delay = self._plan(ending) if target.model == self.targets[0].model else 0
            runtime.pump()
        return "closed"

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
            self._runtime.fail(self._error(ending, failures))
            return 0
        del self.targets[0]
        self._failures, self._renewals, self._resumption = 0, 0, None
        self._engine.record(ev.SessionConfigured(self.targets[0].applied_to(self._engine.setup)))
        return 0

    def _backoff(self, failures: int) -> float:
        delay = min(self._policy.delay * 2.0 ** min(failures - 1, 30), self._policy.max_delay) if failures else 0
        return delay * (0.75 + self._runtime.network.random() / 2)  # so that a fleet does not dial in step

    def _renews_key(self, ending: Ending) -> bool:
        """A function's key gets one more try, whether it was refused at the upgrade or after it."""
        if not self.targets[0].renewed_by or not _KEY_REFUSED.search(str(ending.error)):
            return False
        self._renewals += 1
        return self._renewals == 1

    def _error(self, ending: Ending, redials: int) -> TurnlogError:
        model = self.targets[0].model.name
        if ending.next == "give_up":
            code = ending.error.code if ending.error else None
            what = "cannot be trusted" if code == "bad_certificate" else "refused the call"
            return ProviderError(f"{model} {what}: {ending.error}", code)
        what = "Lost the connection" if self.connections_opened else "Could not connect"
        return ConnectionLostError(
            f"{what} to {model}{f', after {redials} redials' if redials else ''}: {ending.error}"
        )

    async def _connect(self, target: Target, on_socket: Callable[[], None]) -> Ending:
        runtime, engine = self._runtime, self._engine
        try:
            with anyio.fail_after(CREDENTIALS_SECONDS):
                credentials = await target.credentials()
        except ConfigError:
            raise
        except Exception as error:  # its message may hold a key
            what = "timed out" if isinstance(error, TimeoutError) else f"raised {type(error).__name__}"
            return Ending("dial_failed", Problem("key_unavailable", f"{target.renewed_by} {what}"))
        runtime.awake()
        if target.model != self.targets[0].model:
            return Ending("rollover", None)
        app, target = engine.setup, self.targets[0]
        is_updated = any(isinstance(content, Update) for content in engine.ledger.outbox.waiting.values())
        may_resume = app.call_id or not (runtime.projections.has_blocked_content() or self._needs_seed or is_updated)
        self._needs_seed = False
        link = replace(self._link, serial=engine.ledger.log.length, resumption=self._resumption if may_resume else None)
        adapter = target.adapter(app, link)
        endpoint = target.endpoint(adapter, credentials)
        self._redactor = redactor = Redactor(target.secrets(endpoint, credentials))
        to_wire = converter(app.input_format, adapter.setup.input_format)
        from_wire = converter(adapter.setup.output_format, app.output_format)
        engine.connect(connection := Connection(adapter, redactor.text, to_wire, from_wire))
        stored = redactor.frame if "frames" in runtime.recorded else None
        runtime.line = line = Line(runtime, connection, runtime.backend.new_flag(), stored)
        try:
            async with runtime.network.dial(endpoint, line) as socket:
                on_socket()
                await line.attend(socket)
                if adapter.ready and runtime.clock.now - connection.socket_opened_at >= HEALTHY_SECONDS:
                    self._failures = self._moves = 0
        except DialFailed as failed:
            connection.dial_failed(failed.error, failed.status, failed.retry_after)
        finally:
            runtime.line = None
        return connection.ending or Ending("closed", None)
