"""A call retold as the steps of a script: what the caller, the model and the network did, and the pauses between.

What the app did is left for the app to do again, so it is only noted. A step takes its own time when it is played, so
a pause runs from the end of all that came before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.values import Commit, Content, Message, Request
from turnlog.projections import entries as en
from turnlog.projections import spans as sp
from turnlog.projections.state import Projections
from turnlog.projections.timeline import Timeline

NO_WORDS = "(no transcript)"
_SHORTEST_PAUSE = 0.05
_HEAD_START = 0.1  # for an app that sends an input by itself, before the script does that for it


class Step(NamedTuple):
    """A step of `ScriptedCall`, or one of these.

    note(what, *values): something that is not played.
    pass_on(method, owed, *content): an input that may have come from the caller, and how many were owed with it.
    preface(text): words that lead to a tool call.
    answer_aside(text): the answer to an aside, if one is open.
    await_tools(): time passes until the tools have their results.
    """

    name: str
    arguments: tuple[Any, ...] = ()
    seconds: float = 0  # the length of its speech, if that is known


def _step(name: str, *arguments: object, seconds: float = 0) -> Step:
    return Step(name, arguments, round(seconds, 2) if seconds >= _SHORTEST_PAUSE else 0)


@dataclass
class _Beat:
    start: float
    end: float
    kind: str  # speech, input, reply, filler, calls, results, aside, network, note or end
    steps: list[Step] = field(default_factory=list)
    seq: int = 0
    delay: float = 0.0  # it is played this much late, which the next pause makes up for


def retell(records: Iterable[Record]) -> list[Step]:
    return _Telling(records).steps()


class _Telling:
    def __init__(self, records: Iterable[Record]) -> None:
        self._state, timeline = Projections(), Timeline()
        self._beats: list[_Beat] = []
        self._cuts: dict[str, float] = {}  # when each response was cut
        self._commits: dict[str, Record] = {}  # by their own ids and those of their turns
        self._unasked: Content | None = None
        self._asides: dict[str, _Beat] = {}
        self._hosted: set[str] = set()
        self._said_by_tools: dict[str, str] = {}  # the words of each such say()
        self._drops: list[Record] = []  # since the last connection that worked
        self._connected_at: float | None = None
        self._opening: list[Step] = []
        self._app_hung_up = False
        self._last = Record(0, 0.0, ev.Event())
        seeded = 0
        for record in records:
            self._state.apply(record)
            timeline.add(record)
            if isinstance(record.event, ev.SessionConfigured) and not record.seq:
                seeded = record.event.history_records
            elif record.seq > seeded:
                self._read(record)
            self._last = record
        self._outage(None)
        self._spans = timeline.finish()
        self._entries = [*self._state.history.entries, *self._state.history.pending]

    def steps(self) -> list[Step]:
        self._replies()
        self._speech()
        self._results()
        beats = _with_filler_placed(sorted(self._beats, key=lambda beat: (beat.start, beat.seq)))
        ending = [_step("note", "The app hung up, so the handler must end by itself")] * self._app_hung_up
        end = 0.0 if self._app_hung_up else self._last.at
        # The log does not say whether the caller had gone when the last asides were asked.
        last = takewhile(lambda beat: beat.kind in ("aside", "note"), reversed(beats))
        asides = [beat.steps[0] for beat in last if beat.kind == "aside"][::-1]
        beats.append(_Beat(end, end, "end", ending or [_step("user_hangs_up"), *asides]))
        connecting = [] if self._connected_at is None else [_step("await_connection")]
        return [*self._opening, _step("start"), *connecting, *_paced(beats, self._connected_at or 0.0)]

    def _add(self, record: Record, kind: str, *steps: Step) -> None:
        self._beats.append(_Beat(record.at, record.at, kind, list(steps), record.seq))

    def _note(self, record: Record, what: str, *values: object) -> None:
        self._add(record, "note", _step("note", what, *values))

    def _read(self, record: Record) -> None:
        match record.event:
            case ev.InputQueued() as queued:
                self._input(record, queued)
            case ev.ResponseStarted():
                self._unasked = None
            case ev.ConnectionDropped(reason=reason) if reason != "rollover":
                self._drops.append(record)
            case ev.ConnectionOpened():
                self._outage(record)
                self._connected_at = record.at if self._connected_at is None else self._connected_at
            case ev.InputJoined(id=id, turn_id=turn) if turn and id in self._commits:
                self._commits[turn] = self._commits[id]
            case ev.PlaybackCut(response_id=id):
                self._cuts.setdefault(id, record.at)
            case ev.CallAssembled(hosted=True, call_id=id, name=name):
                self._hosted.add(id)
                self._note(record, "Not played: the provider ran its own tool", name)
            case ev.MicrophoneMuted(on=on):
                self._note(record, f"The app {'muted' if on else 'unmuted'} the microphone")
            case ev.ApprovalDecided(approved=approved):
                self._note(record, f"The app {'approved' if approved else 'rejected'} a tool call")
            case ev.AsideAsked(id=id):
                self._asides[id] = _Beat(record.at, record.at, "aside", [], record.seq, _HEAD_START)
            case ev.AsideEnded(id=id, text=text) if id in self._asides:
                # At once, since a script's next words would go to an aside that is open.
                self._beats.append(beat := self._asides.pop(id))
                beat.steps.append(_step("answer_aside", text.strip() or NO_WORDS))
            case ev.HangUpRequested():
                self._app_hung_up = True
            case ev.ToolFinished(status=status, name=name) if status != "ok":
                self._note(record, "A tool did not succeed", name, status)
            case ev.SessionEnded(error=error) if error:
                self._note(record, "The call ended in an error", error.code)

    def _input(self, record: Record, queued: ev.InputQueued) -> None:
        """An input that asks for no reply counts as one with a bare request that follows it."""
        content, unasked = queued.content, self._unasked
        if content == Request() and unasked:
            content, self._unasked = unasked, None
        elif not queued.respond and (isinstance(content, Commit) or getattr(content, "role", "") in ("user", "keys")):
            self._unasked = content
        elif queued.respond:
            self._unasked = None
        if isinstance(queued.content, Commit):
            self._commits[queued.id] = record
        match content:
            case Message(role="user" | "keys" as role, text=text) if queued.respond:
                self._pass_on(record, "send_keys" if role == "keys" else "send", text or "(an image)")
            case Commit() if queued.respond:
                self._pass_on(record, "commit_audio")
            case Message(role="user" | "keys" | "context", text=text):
                self._note(record, "The app sent, and asked for no reply", text)
            case Request(given=True, words=words):
                self._note(record, "The app played its own audio", words)
            case Request(is_direction=True, words=words, instructions=instructions):
                self._note(record, "The app asked for a reply", *filter(None, [words, instructions]))
                if words and content.during:
                    self._said_by_tools[queued.id] = words.strip()
            case Request():
                self._pass_on(record, "request_reply")

    def _pass_on(self, record: Record, method: str, *content: str) -> None:
        owed = sum(debt.kind == "input" and not debt.words for debt in self._state.obligations.owed)
        step = _step("pass_on", method, owed, *content)
        self._beats.append(_Beat(record.at, record.at, "input", [step], record.seq, _HEAD_START))

    # The network

    def _outage(self, opened: Record | None) -> None:
        drops, self._drops = self._drops, []
        if not drops:
            return
        if self._connected_at is None:
            self._opening.append(_step("fail_next_dial", len(drops)))
            return
        first, *dials = drops
        until = opened or self._last
        # Dials that are refused take as long as the app's own back-off. All other time is the network's.
        if dials and not any("time" in _code(dial) or _code(dial) == "stalled" for dial in dials):
            before, after = [_step("fail_next_dial", len(dials))], []
            back = _Beat(until.at, until.at, "results", [_step("await_connection")], until.seq)
        else:
            is_slow = until.at - first.at >= _SHORTEST_PAUSE
            before, after = [], [_step("hold_frames")] * is_slow
            release = [_step("release")] * is_slow
            back = _Beat(until.at, until.at, "network", [*release, _step("await_connection")], until.seq)
        if isinstance(first.event, ev.ConnectionDropped) and first.event.ends_process:
            self._note(first, "The process left the call, which is played as a drop", first.event.reason)
        self._add(first, "network", *before, *after, _step("drop"))
        self._beats += [back] if opened else []

    # The caller

    def _speech(self) -> None:
        texts = {entry.id: entry.text for entry in self._entries if isinstance(entry, en.UserEntry)}
        texts |= {entry.turn_id: entry.text for entry in self._entries if isinstance(entry, en.TranscriptEntry)}
        answered: dict[str, sp.Response] = {}
        for response in reversed(sp.only(sp.Response, self._spans)):
            answered |= dict.fromkeys(_answers(response), response)
        for turn in sp.only(sp.Speech, self._spans):
            text, answer, commit = texts.get(turn.id, "").strip(), answered.get(turn.id), self._commits.get(turn.id)
            cut_in = any(turn.start <= at <= turn.end for at in self._cuts.values())
            if not (text or cut_in or commit or (answer and answer.first_chunk_at is not None)):
                continue  # a cough
            start, end, seq = turn.start, turn.stopped_at or turn.end, turn.seq
            if commit:  # the turn may show in the log only afterwards
                start, end, seq = min(start, commit.at), commit.at, min(seq, commit.seq - 1)
            elif answer:  # a transcript can come after its answer has begun
                start, end, seq = min(start, answer.start), min(end, answer.start), min(seq, answer.seq - 1)
            step = _step("user_says", text or NO_WORDS, seconds=end - start)
            self._beats.append(_Beat(start, end, "speech", [step], seq))

    # The model

    def _replies(self) -> None:
        heard = {entry.response_id: entry.heard_text for entry in self._entries if isinstance(entry, en.CutEntry)}
        called = {call.id: call for call in sp.only(sp.Call, self._spans)}
        for response in sp.only(sp.Response, self._spans):
            if response.started.given or not (entry := self._state.history.response(response.id)):
                continue
            start = response.start if response.output_at is None else response.output_at
            calls = [call for call in entry.tool_calls if call.call_id not in self._hosted]
            words = entry.text.strip() or (NO_WORDS if entry.audio_ms else "")
            pieces = response.playback.pieces if response.playback else ()
            unplayed_end = min(response.end, start + entry.audio_ms / 1000) if entry.audio_ms else response.end
            end = start + sum(piece.seconds for piece in pieces) if pieces else unplayed_end
            heard_for, seconds = end - start, entry.audio_ms / 1000 or end - start
            # A voice can talk on from before a call into its answer, which no script can say ahead of the result.
            results = [(called[id].end, called[id].seq + 1) for id in _answers(response) if id in called]
            is_filler = response.status == "completed" and response.ended and not response.ended.final
            # If it began with a tool's say(), that is played apart, since other providers owe it a response of its own.
            if not (calls or is_filler) and any(start < at for at, _ in results):
                for asked in filter(None, map(self._said_by_tools.get, _answers(response))):
                    if rest := words.removeprefix(asked).strip():
                        step = _step("model_says", asked, seconds=seconds * len(asked) / len(words))
                        self._beats.append(_Beat(start, start, "reply", [step], response.seq))
                        words, seconds = rest, seconds - step.seconds
            start, seq = (start, response.seq) if is_filler else max([(start, response.seq), *results])
            unasked = [_step("pass_on", "request_reply", 1)] * (not _answers(response))
            if words and not calls and is_filler:
                step = _step("model_starts_saying", words, seconds=heard_for)
                self._beats.append(_Beat(start, end, "filler", [step], seq))
            elif words and not calls:
                if self._was_cut_into(response):
                    words = heard.get(response.id, words).strip() or words.split()[0]
                    beats = [_Beat(start, end, "reply", [_step("model_starts_saying", words, seconds=heard_for)], seq)]
                else:
                    whole = _Beat(start, end, "reply", [_step("model_says", words, seconds=seconds)], seq)
                    beats = _broken_up(words, [piece for piece in pieces if piece.start >= start], seq) or [whole]
                beats[0].steps[:0] = unasked
                self._beats += beats
            elif calls:
                at = called[calls[0].call_id].start if calls[0].call_id in called else start
                made = _step("model_calls_together", *((call.name, call.arguments) for call in calls))
                steps = [*unasked, *[_step("preface", words, seconds=heard_for)] * bool(words), made]
                self._beats.append(_Beat(*((start, max(at, end)) if words else (at, at)), "calls", steps, seq))
            elif response.status in ("failed", "incomplete"):
                note = _step("note", "Not played: a response failed", *([entry.error.code] if entry.error else []))
                self._beats.append(_Beat(response.end, response.end, "note", [note], response.seq))

    def _was_cut_into(self, response: sp.Response) -> bool:
        """By the caller or the network. An app that stops a reply will do that again, so it is given all the words."""
        if response.status in ("lost", "open"):
            return True
        if (at := self._cuts.get(response.id, response.end if response.status == "interrupted" else None)) is None:
            return False
        turns = [turn for turn in sp.only(sp.Speech, self._spans) if turn.seq > response.seq]
        return at >= self._last.at or any(turn.start - 1 <= at <= turn.end + 1 for turn in turns)

    def _results(self) -> None:
        calls = [call for call in sp.only(sp.Call, self._spans) if call.id not in self._hosted]
        for at in {call.end for call in calls if call.result}:
            if not any(call.start <= at < call.end for call in calls):
                seq = max(call.seq for call in calls if call.end == at)
                self._beats.append(_Beat(at, at, "results", [_step("await_tools")], seq))


def _broken_up(text: str, pieces: list[sp.Playback], seq: int) -> list[_Beat]:
    """A reply whose audio broke off, with its words shared out among the pieces. Nothing if it had no break."""
    beats, words = [], text.split()
    for number, piece in enumerate(pieces if 1 < len(pieces) <= len(words) else (), 1):
        share = piece.seconds / (sum(later.seconds for later in pieces[number - 1 :]) or 1)
        count = min(max(1, round(len(words) * share)), len(words) - len(pieces) + number)
        name, count = ("model_says", len(words)) if number == len(pieces) else ("model_starts_saying", count)
        step, words = _step(name, " ".join(words[:count]), seconds=piece.seconds), words[count:]
        beats.append(_Beat(piece.start, piece.end, "reply", [step], seq))
    return beats


def _answers(response: sp.Response) -> ev.Causes:
    return (response.ended and response.ended.answers) or response.started.answers


def _code(drop: Record) -> str:
    return drop.event.error.code if isinstance(drop.event, ev.ConnectionDropped) and drop.event.error else ""


def _with_filler_placed(beats: list[_Beat]) -> list[_Beat]:
    """Only some models talk while a tool runs. So that all can play it, such filler is said before the call."""
    placed: list[_Beat] = []
    for beat in beats:
        last = next((earlier for earlier in reversed(placed) if earlier.kind != "note"), None)
        if last and {last.kind, beat.kind} == {"filler", "calls"}:
            filler, calls = (last, beat) if last.kind == "filler" else (beat, last)
            last.steps = [*calls.steps[:-1], filler.steps[0]._replace(name="preface"), calls.steps[-1]]
            last.kind, last.end = "calls", max(last.end, beat.end)
        else:
            placed.append(beat)
    return placed


def _paced(beats: list[_Beat], now: float) -> Iterator[Step]:
    """`results` take as long as the app does. They are waited for only where the model goes on from them."""
    played = [beat for beat in beats if beat.kind not in ("note", "aside")]
    followers = {id(beat): after.kind for beat, after in pairwise(played)}
    for beat in beats:
        if beat.kind == "results":
            if beat.steps[0].name == "await_tools" and followers[id(beat)] not in ("reply", "filler", "calls"):
                continue
        elif beat.kind != "note" and (pause := beat.start + beat.delay - now) >= _SHORTEST_PAUSE:
            yield _step("advance", round(pause, 2))
        yield from beat.steps
        queued = max(0, now - beat.start) if beat.kind == "reply" else 0  # its step plays behind the one before
        now = now if beat.kind == "note" else max(now, beat.end + beat.delay + queued)
