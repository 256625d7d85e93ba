"""How the app steered the call: each control as a span, with how it turned out."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from turnlog.core.audio.playback import BREAK_SECONDS
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Message, Problem, Request, Setup, Usage
from turnlog.projections import spans as sp
from turnlog.projections.obligations import Obligations
from turnlog.projections.stages import Scene
from turnlog.projections.timeline import Timeline

Facts = dict[str, str | int | bool]

IN_HISTORY = ("system", "keys", "summary")  # these kinds are entries too
_ROLES = {"context": "system", "keys": "keys"}
_ROUNDING_SECONDS = 0.005  # the log has whole milliseconds for each of the responses that play in a row


@dataclass(kw_only=True)
class Control(sp.Span):
    """Its status is that of its reply, if it has one. Only `text`, `answer` and an error's message hold content."""

    kind: str  # say, instructions, request, system, keys, mute, hang_up, handoff, failover, aside or summary
    text: str = ""
    facts: Facts = field(default_factory=dict)
    answer: str = ""
    heard_in_full: bool | None = None  # none if the log cannot tell, or there was nothing to hear
    usage: Usage | None = None
    error: Problem | None = None
    end_seq: int = 0


def kind_of(content: object) -> str | None:
    """Of an input that is a control."""
    if isinstance(content, Request) and content.is_direction:
        return "say" if content.words else "instructions" if content.instructions else "request"
    return _ROLES.get(content.role) if isinstance(content, Message) else None


class Steering(Fold):
    """Give it each record after the obligations and the timeline. A control is in `done` once it is over."""

    def __init__(self, obligations: Obligations, timeline: Timeline) -> None:
        self._obligations, self._timeline = obligations, timeline
        self.done: list[Control] = []
        self._open: dict[str, Control] = {}
        self._directions: dict[str, Control] = {}
        self._setup: Setup | None = None
        self._was_connected = False
        self._seq = 0

    def add(self, record: Record) -> None:
        self._seq, self.at = record.seq, record.at
        apply([self], record)
        for control in list(self._directions.values()):
            self._follow(control, record.event)

    def finish(self) -> list[Control]:
        for control in [*self._directions.values(), *self._open.values()]:
            self._end(control, "open")
        return self.done

    def _begin(self, id: str, kind: str, text: str = "", **facts: str | int | bool) -> Control:
        return Control(id, self._seq, self.at, self.at, kind=kind, text=text, facts=facts)

    def _end(self, control: Control, status: str = "") -> None:
        self._open.pop(control.id, None)
        self._directions.pop(control.id, None)
        control.end, control.end_seq, control.status = self.at, self._seq, control.status or status
        self.done.append(control)

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if not (kind := kind_of(said := event.content)):
            return
        if isinstance(said, Request):
            text, facts = said.words or said.instructions or "", {"audio": said.given} if said.words else {}
            self._directions[event.id] = self._begin(event.id, kind, text, **facts, interruptible=said.interruptible)
        elif isinstance(said, Message) and self._was_connected:  # before that it is part of `history=`
            self._end(self._begin(event.id, kind, said.text))

    def _follow(self, control: Control, event: ev.Event) -> None:
        """Words can be cut for as long as they play, which is often after their reply was settled."""
        if not (reply := self._obligations.settled.get(control.id)):
            return
        control.status, control.answer, control.error = reply.status, reply.text, reply.error
        if not (self._timeline.withheld.keys().isdisjoint(reply.response_ids) or isinstance(event, ev.SessionEnded)):
            return
        played = next(filter(None, map(self._timeline.playout.latest.get, reversed(reply.response_ids))), None)
        is_cut = isinstance(event, ev.PlaybackCut) and event.response_id in reply.response_ids  # perhaps while held
        if reply.status != "answered" or is_cut or (played and played.status == "cut"):
            control.heard_in_full = False
        elif played and not played.status:
            is_reported = isinstance(event, ev.PlaybackFinished) and event.response_id == played.id
            # Gaps that are too short for the log make it end later. The end of the call would have logged a cut.
            margin = -_ROUNDING_SECONDS if isinstance(event, ev.SessionEnded) else BREAK_SECONDS
            is_over = played.end + margin <= self.at
            if is_reported or (is_over and not self._timeline.may_be_recovering):
                control.heard_in_full = True
            elif not isinstance(event, ev.SessionEnded):
                return
        self._end(control)
        if played and control.heard_in_full:
            control.end = min(control.end, played.end)

    @on(ev.MicrophoneMuted)
    def _muted(self, event: ev.MicrophoneMuted) -> None:
        if event.on:
            self._open.setdefault("mute", self._begin("mute", "mute"))
        elif control := self._open.get("mute"):
            self._end(control)

    @on(ev.HangUpRequested)
    def _hang_up(self, event: ev.HangUpRequested) -> None:
        self._open.setdefault("hang_up", self._begin("hang_up", "hang_up"))

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        for control in list(self._open.values()):
            self._end(control, "closed" if control.kind == "aside" else "")

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        for control in [control for control in self._open.values() if control.kind == "aside" and event.ends_process]:
            self._end(control, "lost")

    @on(ev.AsideAsked)
    def _aside_asked(self, event: ev.AsideAsked) -> None:
        self._open[event.id] = self._begin(event.id, "aside", event.instructions)

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        if event.aside and (control := self._open.get(event.response_id or "")):
            control.usage = (control.usage or Usage()) + event.usage

    @on(ev.AsideEnded)
    def _aside_ended(self, event: ev.AsideEnded) -> None:
        if control := self._open.get(event.id):
            control.answer, control.error = event.text, event.error
            self._end(control, event.status)

    @on(ev.Compacted)
    def _compacted(self, event: ev.Compacted) -> None:
        self._end(self._begin(event.id, "summary", event.summary, covers=event.covers))

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._was_connected = True

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        old, new, connection = self._setup, event.setup, self._timeline.connection
        self._setup, id = new, f"setup_{self._seq}"
        if old and new.model != old.model and new.model in old.fallbacks and connection and connection.status == "down":
            self._end(self._begin(id, "failover", model=new.model))
        elif old and self._was_connected:
            before, instructions = _described(old), new.instructions if new.instructions != old.instructions else ""
            changes = {name: value for name, value in _described(new).items() if value != before[name]}
            if changes or new.instructions != old.instructions:
                self._end(self._begin(id, "handoff", instructions or "", **changes))


def controls(records: Iterable[Record]) -> list[Control]:
    """In the order in which they began."""
    scene = Scene()
    steering = Steering(scene.projections.obligations, scene.timeline)
    for record in records:
        scene.add(record)
        steering.add(record)
    return sorted(steering.finish(), key=lambda control: control.seq)


def _described(setup: Setup) -> dict[str, str]:
    return {
        "model": setup.model,
        "voice": setup.voice or "default",
        "tools": ", ".join(tool.name for tool in setup.tools) or "none",
        "turn_detection": str((setup.turn_detection or {}).get("type", "none")),
    }


def particulars(control: Control) -> list[str]:
    """Its facts, in words."""
    facts = dict(control.facts)
    audio, interruptible = facts.pop("audio", None), facts.pop("interruptible", True)
    return [
        *(["the app's audio" if audio else "the model's voice"] if audio is not None else []),
        *([] if interruptible else ["uninterruptible"]),
        *(f"{name.replace('_', ' ')} {value}" for name, value in facts.items()),
    ]


def telling_answer(control: Control) -> str:
    """An aside's answer, or what the model said in place of the words that it was given."""
    has_strayed = control.kind == "say" and not control.facts["audio"] and control.answer != control.text.strip()
    return control.answer if control.kind == "aside" or has_strayed else ""


def outcome(control: Control) -> list[str]:
    """How it turned out, in words."""
    heard = {True: "heard in full", False: "not heard in full", None: ""}[control.heard_in_full]
    status = "" if control.heard_in_full else control.status.replace("_", " ")
    took = f"for {control.seconds:.1f} s" if control.kind == "mute" else ""
    used = (
        f"{control.usage.input_tokens:,} input and {control.usage.output_tokens:,} output tokens"
        if control.usage
        else ""
    )
    return [part for part in (status, heard, took, used) if part]
