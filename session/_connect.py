"""Beginning a call, or continuing one from its log."""

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import anyio
import msgspec
from msgspec import structs

from turnlog._config import Key, Limits, Model, Positive, Reconnect, Target, checked, listed_models, parse_format
from turnlog._guardrails import Checker, Guardrail, as_guardrails, held_kinds
from turnlog._journal import call_store
from turnlog._network import NETWORK
from turnlog._replay import read_log
from turnlog._runner import current_call
from turnlog._runtime import Runtime
from turnlog._session import Session
from turnlog._tools import BoundTool, Tool, bind_tools
from turnlog.core import events as ev
from turnlog.core import limits as bounds
from turnlog.core.adapter import DELEGATE, Link
from turnlog.core.engine import Engine
from turnlog.core.errors import ConfigError, LogError
from turnlog.core.ledger import Ledger
from turnlog.core.log import header_line
from turnlog.core.store import Store
from turnlog.core.values import AudioFormat, Clock, Json, Message, Said, Setup, ToolOutput
from turnlog.projections.entries import Entry
from turnlog.projections.exports import from_history, to_messages
from turnlog.projections.state import Projections
from turnlog.stores import Location, MemoryStore, open_store

Models = str | Model | Sequence[str | Model]
Tools = Iterable[Tool | Callable[..., Any]]
Delegate = Callable[[list[Json]], Awaitable[str]]
Recording = Literal["audio", "frames"]

_DELEGATE_SECONDS = 120


@dataclass
class _Parts:
    """What `connect` and `resume` both take."""

    tools: Tools
    delegate: Delegate | None
    record: Recording | Collection[Recording] | None
    limits: Limits | None
    reconnect: bool | Reconnect
    reply_timeout: float | None
    guardrails: Iterable[Guardrail | Checker]
    mic_batch_ms: int

    def __post_init__(self) -> None:
        self.bound_tools = bind_tools(self.tools)
        self.specs = tuple(tool.spec for tool in self.bound_tools.values())
        self.checks = as_guardrails(self.guardrails)
        self.recorded = checked(
            "record", [self.record] if isinstance(self.record, str) else self.record or [], list[Recording]
        )
        checked("reply_timeout", self.reply_timeout, Positive | None)
        checked("mic_batch_ms", self.mic_batch_ms, Annotated[int, msgspec.Meta(ge=0, le=500)])
        if not isinstance(self.limits, Limits | None) or not isinstance(self.reconnect, bool | Reconnect):
            raise ConfigError("limits= takes a turnlog.Limits, and reconnect= a bool or a turnlog.Reconnect.")
        if self.delegate is not None and not callable(self.delegate):
            raise ConfigError("delegate= takes an async function.")
        if self.delegate and self.specs:
            raise ConfigError("With delegate= the model calls no tools. Give one or the other.")
        if self.delegate:
            self.bound_tools = {DELEGATE: _delegate_tool(self.delegate)}
        self.projections = Projections()
        self.ledger = Ledger(Clock(), self.projections, held_kinds(self.checks))

    def session(self, models: list[Model], setup: Setup, store: Store, epoch: float, now: float) -> Session:
        network, ledger = NETWORK.get(), self.ledger
        tag = f"{int(epoch * 1000) % 16**8:x}"
        link = Link(
            ledger.log.clock, ledger.lifecycle.response_ids, ledger.images.kept, ledger.store_image, 0, tag, epoch
        )
        targets = [Target(model, models[n:], setup, network.environ) for n, model in enumerate(models, 1)]
        for target in targets:
            target.check(setup, link)
        policy = self.reconnect if isinstance(self.reconnect, Reconnect) else Reconnect()
        ledger.log.clock.now = now
        engine = Engine(
            ledger,
            targets[0].applied_to(setup),
            reply_timeout=self.reply_timeout or math.inf,
            mic_batch_ms=self.mic_batch_ms,
            hold_audio=any(guardrail.hold_audio for guardrail in self.checks),
            rolls_over=bool(self.reconnect),
        )
        ledger.record(ev.SessionConfigured(engine.setup))
        runtime = Runtime(engine, self.projections, store, self.limits or Limits(), self.recorded)
        policy = policy if self.reconnect else replace(policy, attempts=0)
        return Session(runtime, targets, policy, link, self.bound_tools, self.checks)


def connect(
    model: Models,
    *,
    instructions: str | None = None,
    tools: Tools = (),
    voice: str | None = None,
    audio_format: str | AudioFormat = "pcm16",
    output: Literal["audio", "text"] = "audio",
    turn_detection: str | Json | None = "server_vad",
    transcription: bool | str = True,
    history: Iterable[Entry | Mapping[str, Any]] = (),
    log: Location | None = None,
    record: Recording | Collection[Recording] | None = None,
    limits: Limits | None = None,
    reconnect: bool | Reconnect = True,
    reply_timeout: float | None = 60,
    guardrails: Iterable[Guardrail | Checker] = (),
    mic_batch_ms: int = 0,
    call_id: str | None = None,
    delegate: Delegate | None = None,
    api_key: Key | None = None,
    url: str | None = None,
    options: Json | None = None,
    profile: Json | None = None,
) -> AbstractAsyncContextManager[Session]:
    """Begin a call with `model`, such as `"openai:gpt-realtime-2.1"`, or with the first of a list that works."""

    async def prepare() -> Session:
        parts = _Parts(tools, delegate, record, limits, reconnect, reply_timeout, guardrails, mic_batch_ms)
        shared = Model("", api_key=api_key, url=url, voice=voice, options=options, profile=profile)
        models, format = NETWORK.get().models_for(listed_models(model, shared)), parse_format(audio_format)
        if call_id and len(models) > 1:
            raise ConfigError("A call that is attached to with call_id= cannot fail over to another model.")
        if isinstance(turn_detection, str):
            detection = {"type": checked("turn_detection", turn_detection, Literal["server_vad", "semantic_vad"])}
        else:
            detection = {"type": "server_vad"} | (checked("turn_detection", turn_detection, Json | None) or {})
        setup = Setup(
            model=models[0].name,
            instructions=checked(
                "instructions", instructions, Annotated[str, msgspec.Meta(max_length=bounds.TEXT_CHARS)] | None
            ),
            tools=parts.specs,
            input_format=format,
            output_format=format,
            output=checked("output", output, Literal["audio", "text"]),
            turn_detection=None if turn_detection is None else detection,
            transcription=checked("transcription", transcription, bool | str),
            call_id=checked("call_id", call_id, Annotated[str, msgspec.Meta(min_length=1)] | None),
            delegate=delegate is not None,
        )
        past, epoch = _past(history), NETWORK.get().wall_time()
        store = MemoryStore() if log is None else open_store(log)
        session = parts.session(models, setup, store, epoch, 0)
        for said in past:
            parts.ledger.add_history(said)
        await call_store(store, functools.partial(store.create, header_line(epoch, setup.model)))
        return session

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
    delegate: Delegate | None = None,
    api_key: Key | None = None,
    url: str | None = None,
    options: Json | None = None,
) -> AbstractAsyncContextManager[Session]:
    """Continue a call that another process began. The log has its settings; code and keys must be given again."""

    async def load(store: Store) -> Session:
        parts = _Parts(given_tools, delegate, record, limits, reconnect, reply_timeout, checks, mic_batch_ms)
        setup, started_at = await call_store(store, functools.partial(_restore, store, parts))
        if tools is None and setup.tools:
            raise ConfigError(f"The call has tools ({', '.join(t.name for t in setup.tools)}). Pass them as tools=.")
        models = listed_models(
            model or [setup.model, *setup.fallbacks], Model("", api_key=api_key, url=url, options=options)
        )
        models = NETWORK.get().models_for(models)
        wall, last = NETWORK.get().wall_time(), parts.ledger.log.clock.now
        now = max(last, wall - (started_at or wall))
        setup = structs.replace(setup, tools=parts.specs, delegate=delegate is not None)
        return parts.session(
            [_as_logged(model, setup) for model in models], setup, store, started_at or wall - now, now
        )

    async def prepare() -> Session:
        store = open_store(log)
        await load(store)  # a rehearsal: a resume that is going to be refused must not fence a healthy writer off
        await call_store(store, store.claim)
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


def _restore(store: Store, parts: _Parts) -> tuple[Setup, float | None]:
    reader = read_log(store)
    for stored in reader:
        parts.ledger.log.restore(stored)
        if isinstance(stored.event, ev.ImageStored):
            parts.ledger.trim_images()
    if not (setup := parts.projections.facts.setup) and not reader.header.model:
        raise LogError(f"{store} does not say which model the call was with.")
    return setup or Setup(model=reader.header.model or ""), reader.header.started_at


def _as_logged(model: Model, setup: Setup) -> Model:
    if model.name != setup.model:
        return model
    options, profile = model.options or setup.options, model.profile or setup.profile
    return replace(model, voice=model.voice or setup.voice, options=options, profile=profile)


def _delegate_tool(handler: Delegate) -> BoundTool:
    async def delegate() -> str:
        session = current_call().session
        messages = to_messages([*session.history, *session.pending])
        return await handler([m for m in messages if m["role"] != "tool" and "tool_calls" not in m])

    return BoundTool(Tool(delegate, name=DELEGATE, timeout=_DELEGATE_SECONDS))


@asynccontextmanager
async def _running(prepare: Callable[[], Awaitable[Session]]) -> AsyncIterator[Session]:
    session = await prepare()
    del prepare  # or all the arguments, the past history among them, would stay for the whole call
    NETWORK.get().on_session(session)
    runtime, raised = session._runtime, None
    async with anyio.create_task_group() as group:
        group.start_soon(session._run)
        try:
            await runtime.until(lambda: session._dialer.has_connected or runtime.stopping)
            if session._dialer.has_connected or not runtime.error:
                yield session
        except BaseException as error:  # kept out of the task group, which would wrap it
            raised = error
        await session.close()
    if raised is not None:
        raise raised
    if runtime.error and not runtime.error_was_seen:
        raise runtime.error
