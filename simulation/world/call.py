"""A call as a script: each method is one step, after which everything settles and the invariants are checked."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import turnlog
from turnlog.simulation import invariants
from turnlog.simulation.providers import provider_named
from turnlog.simulation.servers import sound
from turnlog.simulation.servers.live.server import LiveServer
from turnlog.simulation.servers.truth import Json
from turnlog.simulation.world.app import NO_TIMEOUT, App, Input, Job, Wait
from turnlog.simulation.world.steering import Steering
from turnlog.simulation.world.steps import WorldSteps
from turnlog.simulation.world.world import World
from turnlog.stores import MemoryStore

_HEALING_SECONDS = 45  # far below the reply timeout, so that a wait which only the timeout would end is a hang
_HEALING_STEPS = 2000
_MOST_TRIES = 10
_PASSED_ON = (
    "tools",
    "guardrails",
    "reply_timeout",
    "limits",
    "reconnect",
    "delegate",
    "mic_batch_ms",
    "url",
    "record",
)
_PAGES = " And so on." * 3700
_PNG = b"\x89PNG\r\n\x1a\n"


class Call(WorldSteps):
    """Leaving the `with` block calls `finish`.

    Args:
        models: A provider such as "gemini", a model string, or a list of them for failover.
        variants: Arguments for the simulated servers, by provider.
        tool: Settings for the one tool, `lookup(key)`, whose runs last until `tool_returns` or `tool_raises`.
        guardrail: If given, settings for a guardrail whose checks last until `check_passes` and the like.
        steers: Whether the app reads captions. Exploration then uses the steps of `call.steer` too.
        settings: Passed to `turnlog.connect`. With any `call_id`, the provider has a call to attach to. With
            `delegate=True`, each delegation is a run like the tool's.
    """

    def __init__(
        self,
        models: str | Sequence[str],
        *,
        variants: Mapping[str, Mapping[str, Any]] | None = None,
        tool: Mapping[str, Any] | None = None,
        guardrail: Mapping[str, Any] | None = None,
        steers: bool = False,
        **settings: Any,
    ) -> None:
        names = [models] if isinstance(models, str) else models
        self.models = [name if ":" in name else provider_named(name).model for name in names]
        super().__init__(World(variants))
        self.app = App(self.world, steers=steers)
        self.truth, self.steer = self.world.truth, Steering(self)
        self.tool = turnlog.Tool(self.app.tool(), **tool or {})
        self.guardrail = None if guardrail is None else turnlog.Guardrail(self.app.check, **guardrail)
        self.app.guardrail = self.guardrail
        self.settings: dict[str, Any] = {"tools": [self.tool], "reply_timeout": NO_TIMEOUT, **settings}
        if settings.get("delegate") is True:
            self.settings |= {"tools": [], "delegate": self.app.delegate}
        if self.guardrail:
            self.settings["guardrails"] = [self.guardrail]
        if settings.get("call_id") and isinstance(host := self.world.server_of(self.models[0]), LiveServer):
            backend: Json = {"type": "responses", "responses": {"model": "gpt-5.6-sol"}}
            backend = {"type": "client"} if settings.get("delegate") else backend
            self.settings["call_id"] = host.place_call({"model": "gpt-live-1", "delegation": backend})
        if url := provider_named(self.models[0].partition(":")[0].removeprefix("azure-")).url:
            self.settings.setdefault("url", url)
        self._spoken_on: object = None  # the connection whose buffer has speech in it
        self._spoken_after = 0
        self._uncommitted = False
        self.judge = invariants.Judge(self.app, self.models, self.settings, self.tool, self.guardrail)
        self.app.start(self.app.hold_open(turnlog.connect(self.models, **self.settings)))
        self.world.settle()
        if not hasattr(self.app, "session"):
            self.world.close()
            raise self.app.error or next(iter(self.app.unexpected), RuntimeError("The session did not connect."))
        self.judge.begin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is None:
                self.finish()
        finally:
            self.world.close()

    @property
    def session(self) -> turnlog.Session:
        return self.app.session

    def settle(self) -> None:
        self.world.settle()
        if self.app.suspended:
            self.judge.suspended()
            self._resume()
        self.judge.each_step()

    def transcript(self) -> list[str]:
        """History without its times, as `who: what`."""
        lines = turnlog.to_transcript(self.session.history).splitlines()
        return [": ".join(line.split(None, 2)[1:]) for line in lines]

    def do(self, coroutine: Any) -> None:
        """Any other call of the session's, as a step."""
        self.steer.start(coroutine)
        self.settle()

    def word(self, prefix: str) -> str:
        self.truth.serial += 1
        return f"{prefix}{self.truth.serial}x"

    # The app

    def send(self, text: str | None = None, *, respond: bool = True, image: bool = False) -> Input | None:
        """Each input that wants a reply gets a wait of its own: `call.send().reply`."""
        text = text or self.word("t")
        content = [text, turnlog.Image(_PNG + text.encode())] if image else text
        return self.queue(self.session.send(content, respond), text, respond)  # type: ignore[arg-type]

    def send_pages(self) -> Input | None:
        """A message that is too long for a seed, and for GPT-Live's voice."""
        return self.queue(self.session.send((word := self.word("t")) + _PAGES), word, True)

    def send_audio(self, ms: int = 200, *, loud: bool = True) -> None:
        format, self._uncommitted, self.judge.spoke = self.session.input_format, True, True
        self.judge.sounds += [self.world.loop.time()] * loud * -(-ms // 500)
        self.judge.pauses += not loud
        is_heard = loud and ms >= 100 and not self.app.steers  # a control may silence it
        if is_heard:
            self._spoken_on, self._spoken_after = self.world.pipe, len(self.world.written)
        audio = (sound.hum if loud else sound.silence)(ms, format.encoding, format.rate)
        self.judge.microphone += audio * (self.session.state in ("connected", "reconnecting"))
        with self.judge.watching_microphone(loud):
            self.do(self.session.send_audio(audio))

    def commit_audio(self, *, respond: bool = True) -> Input | None:
        ours_alone = self.judge.push_to_talk  # voice detection too takes audio out of the buffer
        spoken, self._spoken_on = self._spoken_on, None
        self._uncommitted &= not respond
        may_be_empty = not (ours_alone and self.world.pipe and spoken is self.world.pipe)
        commit = self.session.commit_audio(respond)
        return self.queue(commit, None, respond, may_be_empty=may_be_empty, spoken_after=self._spoken_after)

    def request_reply(self) -> Input | None:
        last = self.app.inputs[-1] if self.app.inputs else None  # a request shares the fate of a commit before it
        notes = {"may_be_empty": last.may_be_empty, "spoken_after": last.spoken_after} if last else {}
        return self.queue(self.session.request_reply(), None, True, **notes)

    def clear_audio(self) -> None:
        self._spoken_on, self.judge.cleared_at = None, self.world.next_tick()
        self.judge.clears += 1
        self.do(self.session.clear_audio())

    def send_video_frame(self) -> None:
        with self.judge.watching_video():
            self.do(self.session.send_video_frame(turnlog.Image(_PNG)))

    def interrupt(self, played_ms: int | None = None, *, played_chars: int | None = None) -> None:
        count = len(self.app.interruptions)
        self.do(self.app.interrupt(played_ms, played_chars))
        self.judge.presses += [(len(self.app.records), self.world.loop.time())] * (len(self.app.interruptions) - count)
        if played_chars is not None:
            self.judge.after_text_cut(played_chars)

    def wait_for_playback(self) -> None:
        self.do(self.app.wait_for_playback())

    def update(self, *, tools: bool = False) -> None:
        """With `tools`, a handoff: a tool of a new name, which works like the first, becomes the only one."""
        tool = [dataclasses.replace(self.tool, name=f"lookup_{len(self.settings['tools'])}")] if tools else None
        self.settings["tools"] = [*self.settings["tools"], *(tool or ())]  # a later process is given them all
        self.do(self.app.update(f"Be brief. {self.word('i')}", tool))
        if tool and tool[0].name not in self.app.tool_names:  # it was refused
            self.settings["tools"].pop()

    def played(self) -> None:
        self.app.played.append(self.app.chunks[-1])
        self.session.played(self.app.chunks[-1])
        self.settle()

    def wait(self) -> Wait:
        wait = self.app.wait(None)
        self.settle()
        return wait

    def cancel_wait(self) -> None:
        wait = self.open_waits[0]
        self.app.waits.remove(wait)
        assert wait.task
        wait.task.cancel()
        self.settle()

    def close(self) -> None:
        self.judge.closed_by_app |= not (self.app.ended or self.judge.is_at_rest)
        self.do(self.session.close())

    @property
    def open_waits(self) -> list[Wait]:
        return [wait for wait in self.app.waits if wait.to is None and not wait.done]

    def queue(self, sending: Any, text: str | None, respond: bool, **notes: Any) -> Input | None:
        before = len(self.app.inputs)
        self.do(self.app.queue(sending, text, respond, **notes))
        return self.app.inputs[-1] if len(self.app.inputs) > before else None

    # Tools, approvals and checks. `which` counts among those that are open.

    @property
    def open_runs(self) -> list[Job]:
        """One that waits for the session is not, unless that may in turn be waiting for the app's `played()`."""
        return [job for job in self.app.runs if not job.outcome.done() and (self.app.played or not job.is_waiting)]

    @property
    def open_checks(self) -> list[Job]:
        return [job for job in self.app.checks if not job.outcome.done()]

    @property
    def open_approvals(self) -> list[str]:
        waiting: dict[str, None] = {}
        for record in self.app.records if self.tool.approval else ():
            if isinstance(event := record.event, turnlog.events.ApprovalRequested):
                waiting[event.call_id] = None
            elif isinstance(event, turnlog.events.ApprovalDecided | turnlog.events.ToolFinished):
                waiting.pop(event.call_id, None)
        return list(waiting)

    def tool_returns(self, which: int = 0, output: Any = None) -> None:
        self.open_runs[which].outcome.set_result(self.word("r") if output is None else output)
        self.settle()

    def tool_returns_pages(self, which: int = 0) -> None:
        self.tool_returns(which, self.word("r") + _PAGES)

    def tool_raises(self, which: int = 0) -> None:
        self.open_runs[which].outcome.set_exception(RuntimeError(self.word("r")))
        self.settle()

    def approve(self, which: int = 0) -> None:
        id = self.open_approvals[which]
        if self.session.state != "closing":  # or the app is told that it came too late
            self.app.approved[id] = self.world.next_tick()
        self.do(self.session.approve(id))

    def reject(self, which: int = 0) -> None:
        id = self.open_approvals[which]
        if self.session.state != "closing":
            self.app.flagged.append((self.world.next_tick(), id))
        self.do(self.session.reject(id))

    def check_passes(self, which: int = 0) -> None:
        self.open_checks[which].outcome.set_result(turnlog.Verdict(False))
        self.settle()

    def check_flags(self, which: int = 0) -> None:
        self.app.object_to(check := self.open_checks[which])
        check.outcome.set_result(turnlog.Verdict(True, "flagged"))
        self.settle()

    def check_raises(self, which: int = 0) -> None:
        self.app.object_to(check := self.open_checks[which], is_failure=True)
        check.outcome.set_exception(RuntimeError("the checker is down"))
        self.settle()

    # Time, and larger faults

    def advance(self, seconds: float) -> None:
        self.world.freezes += [self.world.loop.time()] * (self.world.holding_frames and seconds > 1)
        end = self.world.loop.time() + seconds
        while (left := end - self.world.loop.time()) > 1e-9:
            self.world.loop.run_for(min(left, 0.5))
            self.settle()

    def congest(self) -> None:
        """Like `hold_sends`, and the socket's buffer is full."""
        self.hold_sends()
        self.world.congest(True)
        self.world.congestions += 1
        self.settle()

    def garble(self) -> None:
        """The client reads a frame that is not JSON, which may have been anything."""
        if pipe := self.world.pipe:
            self.world.garbled += 1
            self.world.loop.call_soon(pipe.listener.on_frames, [b'{"type":'], context=self.world.context)
        self.settle()

    def fail_over(self) -> None:
        """The provider goes down for good."""
        self.world.unavailable.add(self.world.providers[-1])
        self.drop()

    def suspend(self) -> None:
        """Another process resumes the call as soon as this one has left it, which may be some steps later."""
        self.do(self.session.suspend())

    def crash(self) -> None:
        """The process is killed, and another resumes the call from what the store has."""
        self._resume()
        self.settle()

    def _resume(self) -> None:
        app, world = self.app, self.world
        store = MemoryStore(self.session.log.read())
        if world.pipe:
            world.pipe.server.disconnect()
        world.pipe, world.standby, world.holding_sends, world.holding_frames = None, None, False, False
        app.process, app.suspended = app.process + 1, False
        app.streaming = 0
        for wait in app.waits:
            if (wait.reply and wait.reply.status == "closed") or isinstance(wait.error, turnlog.SessionClosedError):
                wait.reply, wait.error, wait.checked = None, None, False  # the next process waits again
        app.waits = [wait for wait in app.waits if wait.to or wait.done]
        for task in app.tasks:
            task.cancel()
        commits = len(world.turn_ends)
        world.advance(4, step=4)  # for the old session to go, unseen by the provider
        del world.turn_ends[commits:]
        app.start(app.hold_open(turnlog.resume(store, **{k: v for k, v in self.settings.items() if k in _PASSED_ON})))
        world.next_send_fails, world.failing_dials = False, 0
        before = self.session
        while self.session is before and not app.ended:
            world.advance(0.1)
        self.judge.store = store

    # The end

    def heal(self) -> None:
        """Stop all faults, and let the provider, the tools and the checks do what they owe."""
        world = self.world
        self._stop_faults()
        if self.settings.get("turn_detection", True) is None and self._uncommitted and not self.app.ended:
            self.commit_audio()
        while not self.app.ended and (world.down or (world.pipe and world.pipe.frozen)):
            self.advance(0.5)
        unreported = sum(sent.given or sent.guarded for sent in self.app.inputs) * bool(self.app.played)  # 10 s each
        unreported += sum(sent.breaks_off for sent in self.app.inputs)
        busy_at = world.loop.time()
        end = busy_at + _HEALING_SECONDS + 11 * unreported + 3 * len(self.session.owed)  # they take turns
        is_guarded = any(sent.given or sent.guarded for sent in self.app.inputs)
        if is_guarded or self.app.hung_up_at is not None:  # these wait until all has been heard
            end += self.app.audio_seconds
        for _ in range(_HEALING_STEPS):
            if world.loop.time() >= end or self.app.ended:
                return
            if self.open_checks:
                self.check_passes()
            elif self.open_approvals:
                self.approve()
            elif self.world.open_asides:
                self.steer.aside_returns()
            elif self.open_runs:
                self.tool_returns()
            elif self.connected and self.server.proceed():
                self.settle()
            elif self._at_rest:
                return
            elif self.connected:
                self.judge.while_idle(world.loop.time() - busy_at)
                provider = self.judge.provider
                self.advance(0.5)
                if self.judge.provider == provider:  # each has its own bound
                    continue
            else:
                self.advance(0.5)
            busy_at = world.loop.time()
        raise invariants.Violation("wait.hang", "the session and the provider keep each other busy for ever")

    def ask_again(self, *, spoken: bool = False) -> None:
        """Heal, and demand an answer to one more question. A call can owe nothing and still be of no use."""
        self.heal()
        self.advance(0.1)
        for _ in range(_MOST_TRIES):
            faults, chunks, word = self.judge.faults_so_far, len(self.app.chunks), self.word("s" if spoken else "t")
            if not self.app.ended:
                self._speak(word) if spoken else self.send(word)
                self.heal()
            if self.judge.faults_so_far == faults:  # an earlier step may have left one to strike now
                break
        self.judge.after_question(word, chunks)

    def _speak(self, word: str) -> None:
        if self.app.muted:
            self.steer.mute(False)
        if self.judge.push_to_talk:
            self.server.next_speech = word  # type: ignore[attr-defined]
        if "call_id" not in self.settings:
            self.send_audio(400)  # more than a batch
        if self.judge.push_to_talk:
            self.commit_audio()
        elif self.connected and self.server.can("user_starts"):
            self.provider.user_starts(word)
            self.heal()
            if not self.judge.detection_does("create_response"):
                self.request_reply()

    @property
    def _at_rest(self) -> bool:
        busy = self.session.owed or self.session.pending or self.session._runtime.ledger.outbox.waiting
        return self.connected and not (busy or self.steer.is_pending) and self.judge.all_sends_arrived()

    def finish(self) -> None:
        """Heal, demand that everything settles, close, and check the whole call."""
        self.heal()
        self.judge.at_rest()
        self.close()
        while not self.app.ended:
            self.advance(0.5)
        self.judge.after_close()
