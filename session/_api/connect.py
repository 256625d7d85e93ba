"""Beginning a call, or continuing one from its log."""

import functools
import inspect
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import anyio
import msgspec
from msgspec import structs

from turnlog._api.parts import Parts
from turnlog._api.session import Session, current_call
from turnlog._api.stored import begin_log, restore_log
from turnlog._config.reconnect import Reconnect, policy_for
from turnlog._config.settings import (
    Detection,
    FormatName,
    Headers,
    Key,
    Limits,
    Model,
    Positive,
    checked,
    parse_detection,
    parse_format,
    parse_metadata,
)
from turnlog._config.target import Target, listed_models
from turnlog._guardrails.guardrail import Checker, Guardrail, as_guardrails, held_kinds
from turnlog._runtime.dialer import Dialer
from turnlog._runtime.journal import call_store
from turnlog._runtime.logger import CallLogger
from turnlog._runtime.purchases import Purchases
from turnlog._runtime.redaction import Redact, RedactedLog, RedactedRuntime, Redaction
from turnlog._runtime.runtime import Runtime
from turnlog._runtime.spending import Spending
from turnlog._tools.declaring import BoundTool, Tool, bind_tools
from turnlog._transport.network import NETWORK
from turnlog.core import limits as bounds
from turnlog.core.adapter import DELEGATE, Link
from turnlog.core.engine.engine import Engine
from turnlog.core.engine.recovery import Recovery
from turnlog.core.errors import ConfigError
from turnlog.core.log.records import Record, header_line
from turnlog.core.log.store import Store
from turnlog.core.log.values import AudioFormat, Clock, Json, Message, Said, Setup, ToolOutput
from turnlog.core.state.ledger import Ledger
from turnlog.projections.entries import AssistantEntry, Entry
from turnlog.projections.exports import from_history, to_messages
from turnlog.projections.state import Projections
from turnlog.stores import Location, MemoryStore, open_store

Models = str | Model | Sequence[str | Model]
Tools = Iterable[Tool | Callable[..., Any]]
Delegate = Callable[[list[Json]], Awaitable[str]]
Recording = Literal["audio", "frames"]

_DELEGATE_SECONDS = 120
_NO_REPORT = "That is over, with nothing to report."  # the voice would read out "null"


@dataclass
class _Given:
    """What `connect` and `resume` both take, because no log can hold it."""

    tools: Tools
    delegate: Delegate | None
    record: Recording | Collection[Recording] | None
    limits: Limits | None
    reconnect: bool | Reconnect
    reply_timeout: float | None
    guardrails: Iterable[Guardrail | Checker]
    mic_batch_ms: int
    hide_tool_errors: bool
    redact: Redact | None

    def __post_init__(self) -> None:
        self.bound_tools = bind_tools(self.tools)
        self.specs = tuple(tool.spec for tool in self.bound_tools.values())
        self.checks = as_guardrails(self.guardrails)
        self.recorded = checked(
            "record", [self.record] if isinstance(self.record, str) else self.record or [], list[Recording]
        )
        checked("reply_timeout", self.reply_timeout, Positive | None)
        checked("mic_batch_ms", self.mic_batch_ms, Annotated[int, msgspec.Meta(ge=0, le=500)])
        checked("hide_tool_errors", self.hide_tool_errors, bool)
        if not isinstance(self.limits, Limits | None) or not isinstance(self.reconnect, bool | Reconnect):
            raise ConfigError("limits= takes a turnlog.Limits, and reconnect= a bool or a turnlog.Reconnect.")
        if self.delegate is not None and not callable(self.delegate):
            raise ConfigError("delegate= takes an async function.")
        if self.delegate and self.specs:
            raise ConfigError("With delegate= the model calls no tools. Give one or the other.")
        if self.delegate:
            self.bound_tools = {DELEGATE: _delegate_tool(self.delegate)}
        if self.redact is not None and (not callable(self.redact) or inspect.iscoroutinefunction(self.redact)):
            raise ConfigError("redact= takes a plain function from a string to a string.")
        if self.redact is not None and self.recorded:
            raise ConfigError("record= stores audio or frames, which redact= cannot clean. Give one or the other.")
        self.projections, self.purchases = Projections(), Purchases()
        self.ledger = Ledger(Clock(), self.projections, held_kinds(self.checks))
        self.redaction = None if self.redact is None else Redaction(self.redact)
        if self.redaction:
            self.ledger.log = RedactedLog(self.ledger.log, self.projections.history, self.redaction)

    def session(
        self, models: list[Model], setup: Setup, store: Store, epoch: float, past: Sequence[Said] = ()
    ) -> Session:
        ledger, limits = self.ledger, self.limits or Limits()
        link = Link.to(ledger, f"{int(epoch * 1000) % 16**8:x}", epoch)
        link.resumption = setup.call_id if ledger.log.length else None
        targets = [Target(model, setup, NETWORK.get().environ) for model in models]
        ledger.begin(structs.replace(targets[0].applied_to(setup, targets[1:]), redacts=bool(self.redaction)), past)
        policy = policy_for(self.reconnect)
        engine = Engine(
            ledger,
            Recovery(policy.freeze, policy.stall, policy.resend),
            reply_timeout=self.reply_timeout or math.inf,
            most_responses=limits.responses or math.inf,
            mic_batch_ms=self.mic_batch_ms,
            hold_audio=any(guardrail.hold_audio for guardrail in self.checks),
            records_audio="audio" in self.recorded,
            rolls_over=bool(self.reconnect),
        )
        arguments, log = (engine, self.projections, store, limits, self.recorded), ledger.log
        runtime = RedactedRuntime(log, *arguments) if isinstance(log, RedactedLog) else Runtime(*arguments)
        dialer = Dialer(runtime, targets, policy, link)
        dialer.check(setup, targets)
        stored_setup = log.stored_setup if isinstance(log, RedactedLog) else engine.setup
        # A hidden error's message is in no record, so the logger is the one place that can have it.
        logger = CallLogger(str(store), stored_setup, self.bound_tools, self.hide_tool_errors and not self.redaction)
        if self.redaction:
            self.redaction.report_failure(logger.redactor_failed)
        if setup.call_id and any(guardrail.hold_audio for guardrail in self.checks):
            logger.tell(logging.WARNING, "hold_audio has no effect: an attached call's audio does not pass through.")
        spending = Spending(runtime, self.purchases, epoch, limits.dollars, logger)
        parts = (runtime, dialer, self.bound_tools, self.checks, self.hide_tool_errors, self.redaction, logger)
        return Session(functools.partial(Parts, *parts, spending, connect))


def connect(
    model: Models,
    *,
    instructions: str | None = None,
    tools: Tools = (),
    voice: str | None = None,
    audio_format: FormatName | AudioFormat = "pcm16",
    output: Literal["audio", "text"] = "audio",
    turn_detection: Detection = "server_vad",
    transcription: bool | str = True,
    history: Iterable[Entry | Mapping[str, Any]] = (),
    log: Location | None = None,
    record: Recording | Collection[Recording] | None = None,
    limits: Limits | None = None,
    reconnect: bool | Reconnect = True,
    reply_timeout: float | None = 60,
    guardrails: Iterable[Guardrail | Checker] = (),
    mic_batch_ms: int = 0,
    hide_tool_errors: bool = False,
    call_id: str | None = None,
    delegate: Delegate | None = None,
    api_key: Key | None = None,
    url: str | None = None,
    headers: Headers | None = None,
    options: Json | None = None,
    profile: Json | None = None,
    compact_at: int | None = None,
    metadata: Json | None = None,
    redact: Redact | None = None,
) -> AbstractAsyncContextManager[Session]:
    """Begin a call with `model`, such as `"openai:gpt-realtime-2.1"`, or with the first of a list that works."""

    async def prepare() -> tuple[Session, bool]:
        given = _Given(
            tools,
            delegate,
            record,
            limits,
            reconnect,
            reply_timeout,
            guardrails,
            mic_batch_ms,
            hide_tool_errors,
            redact,
        )
        shared = Model("", api_key=api_key, url=url, headers=headers, voice=voice, options=options, profile=profile)
        models, format = NETWORK.get().models_for(listed_models(model, shared)), parse_format(audio_format)
        if call_id and len(models) > 1:
            raise ConfigError("A call that is attached to with call_id= cannot fail over to another model.")
        setup = Setup(
            model=models[0].name,
            instructions=checked(
                "instructions", instructions, Annotated[str, msgspec.Meta(max_length=bounds.TEXT_CHARS)] | None
            ),
            tools=given.specs,
            input_format=format,
            output_format=format,
            output=checked("output", output, Literal["audio", "text"]),
            turn_detection=parse_detection(turn_detection),
            transcription=checked("transcription", transcription, bool | str),
            call_id=checked("call_id", call_id, Annotated[str, msgspec.Meta(min_length=1)] | None),
            delegate=delegate is not None,
            metadata=parse_metadata(metadata),
            compact_at=checked("compact_at", compact_at, Annotated[int, msgspec.Meta(gt=0)] | None),
        )
        past, epoch = _past(history), NETWORK.get().wall_time()
        store = MemoryStore() if log is None else open_store(log)
        session = given.session(models, setup, store, epoch, past)
        first: Sequence[Record] = given.ledger.log.take_fresh()  # so that guardrails do not judge `history=`
        first = session._runtime.journal.announce(first)
        await call_store(store, functools.partial(begin_log, store, header_line(epoch, setup.model), first))
        return session, False

    return _running(prepare)


def resume(
    log: Location,
    *,
    tools: Tools | None = None,
    model: Models | None = None,
    record: Recording | Collection[Recording] | None = None,
    limits: Limits | None = None,
    reconnect: bool | Reconnect = True,
    reply_timeout: float | None = 60,
    guardrails: Iterable[Guardrail | Checker] = (),
    mic_batch_ms: int = 0,
    hide_tool_errors: bool = False,
    delegate: Delegate | None = None,
    api_key: Key | None = None,
    url: str | None = None,
    headers: Headers | None = None,
    options: Json | None = None,
    redact: Redact | None = None,
) -> AbstractAsyncContextManager[Session]:
    """Continue a call that another process began. The log has its settings; code and keys must be given again."""

    async def load(store: Store) -> tuple[Session, bool]:
        given = _Given(
            given_tools,
            delegate,
            record,
            limits,
            reconnect,
            reply_timeout,
            checks,
            mic_batch_ms,
            hide_tool_errors,
            redact,
        )
        restore = functools.partial(restore_log, store, given.ledger, given.purchases)
        started_at = await call_store(store, restore, reads_it_all=True)
        past, clock = given.ledger.connections, given.ledger.log.clock
        setup, after_crash = past.setup, not past.handed_over
        if setup.redacts and redact is None:
            raise ConfigError("The call's log is redacted, and the rest of it would not be. Pass redact= again.")
        specs = {spec.name: spec for spec in given.specs}
        if tools is None or past.tools_were_updated:
            if missing := [tool.name for tool in setup.tools if tool.name not in specs]:
                raise ConfigError(
                    f"The call has tools that were not given ({', '.join(missing)}). Pass them as tools=."
                )
            specs = {tool.name: specs[tool.name] for tool in setup.tools}
        shared = Model("", api_key=api_key, url=url, headers=headers, options=options)
        models = NETWORK.get().models_for(listed_models(model or [setup.model, *setup.fallbacks], shared))
        wall = NETWORK.get().wall_time()
        clock.now = max(clock.now, wall - (started_at or wall))
        setup = structs.replace(setup, tools=tuple(specs.values()), delegate=delegate is not None)
        models = [_as_logged(model, setup) for model in models]
        return given.session(models, setup, store, started_at or wall - clock.now), after_crash

    async def prepare() -> tuple[Session, bool]:
        store = open_store(log)
        await load(store)  # a rehearsal: a resume that is going to be refused must not fence a healthy writer off
        try:
            await call_store(store, store.claim, reads_it_all=True)
        except anyio.get_cancelled_exc_class():
            store.close()
            raise
        try:
            return await load(store)
        except BaseException:
            store.close()
            raise

    # Each is read twice, and may be an iterator.
    given_tools, checks = [bound.tool for bound in bind_tools(tools or ()).values()], as_guardrails(guardrails)
    return _running(prepare)


def _past(history: Iterable[Entry | Mapping[str, Any]] | None) -> list[Said]:
    if not isinstance(history, Iterable | None) or isinstance(history, str | bytes | Mapping):
        raise ConfigError("history= takes a list of history entries or of chat messages.")
    past = from_history(history or ())
    for said in past:
        text = said.text if isinstance(said, Message) else said.output if isinstance(said, ToolOutput) else ""
        if len(text) > bounds.TEXT_CHARS:
            raise ConfigError(f"history= has a text of {len(text)} characters; the limit is {bounds.TEXT_CHARS}.")
    return past


def _as_logged(model: Model, setup: Setup) -> Model:
    if model.name != setup.model:
        return model
    options, profile = model.options or setup.options, model.profile or setup.profile
    return replace(model, voice=model.voice or setup.voice, options=options, profile=profile)


def _delegate_tool(handler: Delegate) -> BoundTool:
    async def delegate() -> str:
        session = current_call().session
        pending = [*session.pending]
        while pending and isinstance(pending[-1], AssistantEntry):  # the voice's filler, which is not the question
            pending.pop()
        messages = to_messages([*session.history, *pending])
        result = await handler([m for m in messages if m["role"] != "tool" and "tool_calls" not in m])
        return _NO_REPORT if result is None or not str(result).strip() else result

    return BoundTool(Tool(delegate, name=DELEGATE, timeout=_DELEGATE_SECONDS))


@asynccontextmanager
async def _running(prepare: Callable[[], Awaitable[tuple[Session, bool]]]) -> AsyncIterator[Session]:
    """`prepare` also says whether the log's last process crashed."""
    session, after_crash = await prepare()
    del prepare  # or all the arguments, the past history among them, would stay for the whole call
    NETWORK.get().on_session(session)
    runtime, dialer, raised = session._runtime, session._parts.dialer, None
    async with anyio.create_task_group() as group:
        group.start_soon(functools.partial(session._parts.run, after_crash=after_crash))
        try:
            await runtime.until(lambda: dialer.connections_opened or runtime.stopping)
            if dialer.connections_opened or not runtime.error:
                yield session
        except BaseException as error:  # kept out of the task group, which would wrap it
            raised = error
        await session.close()
    if raised is not None:
        raise raised
    if runtime.unseen_error:
        raise runtime.unseen_error
