"""The app in a simulated call: a real `Session`, and a record of all that it was asked and answered."""

import asyncio
import contextvars
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import turnlog
from turnlog.simulation.world.world import World

NO_TIMEOUT = 600  # as `reply_timeout`, it is beyond the end of any script
IN_TOOL: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("in_tool")  # notes for its `Input`

_ENDS = (turnlog.events.ConnectionDropped, turnlog.events.SessionEnded)
_DOCUMENTED = (
    turnlog.UnsupportedError,
    turnlog.SessionClosedError,
    turnlog.LimitError,
    turnlog.ProviderError,
    turnlog.ConnectionLostError,
)


@dataclass(eq=False)
class Wait:
    """One `wait_for_reply()`."""

    to: "Input | None"
    tick: int
    at: float
    task: asyncio.Task[None] | None = None
    reply: turnlog.Reply | None = None
    error: turnlog.TurnlogError | None = None
    checked: bool = False
    ended_at: float = 0

    @property
    def done(self) -> bool:
        return self.reply is not None or self.error is not None


@dataclass(eq=False)
class Input:
    id: str
    text: str | None  # none for a commit or a request
    tick: int
    respond: bool
    wait: Wait | None = None
    may_be_empty: bool = False  # a commit that the provider would have no speech for
    spoken_after: int | None = None  # how many frames had been written when the speech of a commit ended
    direction: str = ""  # the words or the instructions of one
    given: bool = False
    guarded: bool = False
    breaks_off: bool = False  # the source of its given audio raises or hangs halfway
    during: "Job | None" = None  # the run of the tool that asked for it
    is_awaited: bool = False  # by that tool

    @property
    def reply(self) -> turnlog.Reply | None:
        return self.wait.reply if self.wait else None


@dataclass(eq=False)
class Job:
    """A tool run or a guardrail check, which lasts until the script ends it."""

    subject: str
    tick: int
    outcome: asyncio.Future[Any]
    process: int
    key: str = ""
    at: float = 0
    ended_at: float = math.inf
    is_speech: bool = False  # a check of something that the user said
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    is_waiting: bool = False  # for the session, and so no step can end it


@dataclass
class App:
    world: World
    session: turnlog.Session = field(init=False)
    guardrail: turnlog.Guardrail | None = None
    process: int = 0  # counts crashes and handovers
    suspended: bool = False  # this process has left the call, and the next has yet to resume it
    _opened_by: int = -1  # the process whose session `session` is
    inputs: list[Input] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    runs: list[Job] = field(default_factory=list)
    checks: list[Job] = field(default_factory=list)
    flagged: list[tuple[int, str]] = field(default_factory=list)  # when a check objected, and to what text
    instructions: str | None = None  # these two are as the last `update` left them
    tool_names: list[str] = field(default_factory=lambda: ["lookup"])
    speech_was_blocked: bool = False
    interruptions: dict[int, int | None] = field(default_factory=dict)  # the `played_ms` of each, by tick
    approved: dict[str, int] = field(default_factory=dict)  # the tick, by call id
    played: list[turnlog.AudioChunk] = field(default_factory=list)
    chunks: list[turnlog.AudioChunk] = field(default_factory=list)
    chunk_times: list[float] = field(default_factory=list)
    playback_waits: list[tuple[float, float]] = field(default_factory=list)  # from when to when
    replies: list[turnlog.Reply] = field(default_factory=list)
    records: list[turnlog.Record] = field(default_factory=list)
    steers: bool = False  # it reads captions, and exploration uses the controls
    captions: list[tuple[float, turnlog.Caption]] = field(default_factory=list)
    idles: list[tuple[float, float]] = field(default_factory=list)  # from when to when each wait found the call idle
    asides: list[turnlog.Reply] = field(default_factory=list)
    controls: list[tuple[str, float, str]] = field(default_factory=list)  # each one's kind, time and text
    muted: bool = False
    voice: str | None = None
    handed_to: str | None = None
    handoffs: dict[int, str | None] = field(default_factory=dict)  # by connection: the call, if one tool asked to leave
    hung_up_at: float | None = None
    streaming: int = 0  # how many sources of given audio are open
    unsupported: list[str] = field(default_factory=list)  # the message of each `UnsupportedError`
    unexpected: list[BaseException] = field(default_factory=list)
    error: turnlog.TurnlogError | None = None  # what the session died of
    ended: bool = False
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    @property
    def audio_seconds(self) -> float:
        """Of all that it has been given to play."""
        return sum(len(chunk.data) for chunk in self.chunks) / self.session.output_format.bytes_per_ms / 1000

    def start(self, coroutine: Coroutine[Any, Any, object], within: Job | None = None) -> asyncio.Task[None]:
        async def watched() -> None:
            try:
                await coroutine
            except turnlog.UnsupportedError as error:
                self.unsupported.append(str(error))
            except _DOCUMENTED:
                pass
            except Exception as error:
                self.unexpected.append(error)

        task = self.world.loop.create_task(watched(), context=(within or self.world).context.copy())
        task.add_done_callback(lambda _: coroutine.close())  # it may be cancelled before it starts
        self.tasks.append(task)
        return task

    async def hold_open(self, opening: AbstractAsyncContextManager[turnlog.Session]) -> None:
        process = self.process
        try:
            async with opening as session:
                self.session, self._opened_by = session, process
                self.records = list(turnlog.replay(session.log).records())
                self.start(self._listen(session.audio()))
                self.start(_collect(session.replies(), self.replies))
                if self.steers:
                    self.start(self._read(session.captions()))
                events = session.events()
                for sent in self.inputs:
                    if sent.wait and not sent.wait.done:
                        self._begin(sent.wait)
                await _collect(events, self.records)
        except turnlog.TurnlogError as error:
            if process == self.process:
                self.error = error
                for wait in self.waits:
                    if wait.task and wait.task.done() and not wait.done:  # the last process left it, to no avail
                        wait.error = error
            raise
        finally:
            if process == self.process:
                reasons = [record.event.reason for record in self.records if isinstance(record.event, _ENDS)]
                self.suspended = reasons[-1:] == ["suspended"] and not self.error
                self.ended = not self.suspended

    async def _listen(self, audio: AsyncIterable[turnlog.AudioChunk]) -> None:
        async for chunk in audio:
            self.chunks.append(chunk)
            self.chunk_times.append(self.world.loop.time())

    async def _read(self, captions: AsyncIterable[turnlog.Caption]) -> None:
        async for caption in captions:
            self.captions.append((self.world.loop.time(), caption))

    async def queue(self, sending: Awaitable[str], text: str | None, respond: bool, **notes: Any) -> None:
        tick = self.world.next_tick()
        self.inputs.append(sent := Input(await sending, text, tick, respond, **notes, **IN_TOOL.get({})))
        if respond:
            sent.wait = self.wait(sent)

    def note_control(self, kind: str, text: str = "") -> None:
        self.controls.append((kind, self.world.loop.time(), text))

    async def interrupt(self, played_ms: int | None, played_chars: int | None) -> None:
        tick = self.world.next_tick()
        await self.session.interrupt(played_ms, played_chars=played_chars)
        self.interruptions[tick] = played_ms  # only if it was not refused

    async def wait_for_playback(self) -> None:
        began = self.world.loop.time()
        await self.session.wait_for_playback()
        self.playback_waits.append((began, self.world.loop.time()))

    async def update(self, instructions: str, tools: list[turnlog.Tool] | None) -> None:
        await self.session.update(instructions=instructions, tools=tools)
        self.note_control("handoff", instructions)
        self.instructions, self.tool_names = instructions, [str(tool.name) for tool in tools or ()] or self.tool_names

    def wait(self, to: Input | None) -> Wait:
        self.waits.append(wait := Wait(to, self.world.next_tick(), self.world.loop.time()))
        self._begin(wait)
        return wait

    def _begin(self, wait: Wait) -> None:
        async def waiting() -> None:
            try:
                wait.reply = await self.session.wait_for_reply(wait.to.id if wait.to else None)
                wait.ended_at = self.world.loop.time()
            except _DOCUMENTED as error:
                wait.error = error

        wait.task = self.start(waiting())

    def tool(self) -> Callable[[str], Awaitable[str]]:
        async def lookup(key: str) -> str:
            """Look a key up."""
            result: str = await self._job(self.runs, turnlog.current_call().id, key)
            return result

        return lookup

    async def delegate(self, messages: list[Any]) -> str:
        result: str = await self._job(self.runs, turnlog.current_call().id)
        return result

    async def check(self, check: turnlog.Check) -> turnlog.Verdict:
        outcome = self._job(self.checks, str(check.subject))
        self.checks[-1].is_speech = check.kind == "input" and check.text not in (sent.text for sent in self.inputs)
        job = self.checks[-1]
        try:
            verdict: turnlog.Verdict = await outcome
        except asyncio.CancelledError:
            is_late = self.guardrail and self.world.loop.time() >= job.at + self.guardrail.timeout - 1e-6
            has_left = self._opened_by == self.process and self.session.state == "closed"
            if is_late and job.process == self.process and not has_left:  # or a crash came first
                self.object_to(job, is_failure=True)
            raise
        return verdict

    def object_to(self, check: Job, *, is_failure: bool = False) -> None:
        if self.guardrail and self.guardrail.mode == "block" and not (is_failure and self.guardrail.fail == "open"):
            self.flagged.append((self.world.next_tick(), check.subject))
            self.speech_was_blocked |= check.is_speech

    def _job(self, jobs: list[Job], subject: str, key: str = "") -> asyncio.Future[Any]:
        loop = self.world.loop
        jobs.append(job := Job(subject, self.world.next_tick(), loop.create_future(), self.process, key, loop.time()))
        job.outcome.add_done_callback(lambda _: setattr(job, "ended_at", loop.time()))
        return job.outcome


async def _collect(stream: Any, into: list[Any]) -> None:
    async for item in stream:
        into.append(item)
