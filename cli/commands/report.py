"""A call in words, for a terminal. Every line that comes from here is safe to print."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from turnlog.core import jsontext
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.values import Usage
from turnlog.projections import entries as en
from turnlog.projections import steering
from turnlog.projections.explain import Explanation
from turnlog.projections.exports import printable, row, to_transcript
from turnlog.projections.silences import Silence, ending
from turnlog.projections.stages import Stage
from turnlog.projections.state import State

_SUBJECT_CHARS = 60
_SILENCES_SHOWN = 5
_SUMMED = ("input_tokens", "output_tokens", "responses")


class Incident(NamedTuple):
    """Something that has no entry in history: what went wrong or was lost (`!`), or a control of the app's (`>`)."""

    at: float
    kind: str
    what: str
    mark: str = "!"

    def precedes(self, entry: en.Entry) -> bool:
        may_be_its_cause = self.mark == ">" and isinstance(entry, en.AssistantEntry)
        return self.at <= entry.at if may_be_its_cause else self.at < entry.at

    def __str__(self) -> str:
        return _row(self.at, f"{self.mark} {self.kind}", self.what)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _row(at: float, who: str, what: str) -> str:
    return row(at, who, one_line(what))


def _because(what: str, cause: object) -> str:
    return f"{what} ({cause})" if cause else what


class Incidents:
    """Picks them out of a call's records."""

    def __init__(self) -> None:
        self._down_since: float | None = None

    def of(self, records: Iterable[Record]) -> Iterator[Incident]:
        return (Incident(record.at, *found) for record in records if (found := self._find(record)))

    def _find(self, record: Record) -> tuple[str, str] | None:
        match record.event:
            case ev.ConnectionDropped(reason=reason, error=error):
                self._down_since = record.at if self._down_since is None else self._down_since
                return "drop", _because(reason.replace("_", " "), error)
            case ev.ConnectionOpened(resumed=resumed) if self._down_since is not None:
                gap, self._down_since = record.at - self._down_since, None
                return "back", f"{'resumed' if resumed else 'connected'} after {gap:.2f} s"
            case ev.ProviderComplained(error=error) | ev.SessionEnded(error=error) if error:
                return "error", str(error)
            case ev.ResponseEnded(response_id=id, status="failed" | "incomplete" as status, error=error):
                return "error", _because(f"response {id} ended as {status}", error)
            case ev.TranscriptEnded(turn_id=id, status="failed", error=error):
                return "error", _because(f"no transcript of {id}", error)
            case ev.InputRejected(id=id, error=error):
                return "error", _because(f"input {id} was refused", error)
            case ev.FrameSkipped(error=error):
                return "error", _because("a frame was passed over", error)
            case ev.ReplyGivenUp(causes=causes, status=status, error=error) if error:
                return "error", _because(f"the reply to {', '.join(causes)} was given up as {status}", error)
            case ev.InputDiscarded(id=id, reason=reason):
                return "lost", _because(f"input {id} was not delivered", reason)
            case ev.AudioDiscarded(ms=ms, reason=reason):
                return "lost", _because(f"{ms} ms of microphone audio", reason)
            case ev.SeedTrimmed(ids=ids, reason=reason):
                return "lost", _because(f"the new connection was not given {', '.join(ids)}", reason)
        return None


def control(steered: steering.Control) -> Incident:
    kind = {"instructions": "prompt", "hang_up": "hang up", "failover": "model"}.get(steered.kind, steered.kind)
    text = steered.text if steered.kind != "handoff" else steered.text and f"new instructions: {_brief(steered.text)}"
    answer = f" -> {said}" if (said := steering.telling_answer(steered)) else ""
    notes = "; ".join(
        filter(None, [*steering.particulars(steered), *steering.outcome(steered), str(steered.error or "")])
    )
    what = f"{text}{answer} [{notes}]" if text and notes else text or notes
    return Incident(steered.start, kind, what or "requested", ">")


def controls(steered: Iterable[steering.Control]) -> list[Incident]:
    """Those that a transcript lacks."""
    return [control(each) for each in steered if each.kind not in steering.IN_HISTORY]


def transcript(entries: Sequence[en.Entry], incidents: Iterable[Incident] = ()) -> Iterator[str]:
    """The entries, with the incidents in their places. A cut or a late transcript is shown in what it amends."""
    ids = {entry.id for entry in entries if isinstance(entry, en.UserEntry | en.AssistantEntry)}
    amendments: dict[str, en.Entry] = {e.response_id: e for e in entries if isinstance(e, en.CutEntry)}
    amendments |= {e.turn_id: e for e in entries if isinstance(e, en.TranscriptEntry)}
    later = sorted(incidents, key=lambda incident: incident.at)[::-1]
    for entry in entries:
        while later and later[-1].precedes(entry):
            yield str(later.pop())
        if isinstance(entry, en.CutEntry) and entry.response_id not in ids:
            yield _row(entry.at, "cut", f"at {entry.heard_ms / 1000:.1f} s, after: {entry.heard_text}")
        elif isinstance(entry, en.TranscriptEntry) and entry.turn_id not in ids:
            yield _row(entry.at, "user", f"{entry.text} [late transcript]")
        elif text := to_transcript(filter(None, [entry, amendments.get(getattr(entry, "id", ""))])):
            yield text
    yield from map(str, reversed(later))


def standing(state: State) -> Iterator[str]:
    """What is pending and owed, and the usage."""
    if state.pending:
        yield "\nPending:"
        yield from list(transcript(state.pending)) or ["  a response with no output yet"]
    if state.owed:
        yield "\nOwed:"
        for owed in state.owed:
            waits_on = ", ".join(owed.waits_on) or "a guardrail"
            yield _row(owed.since, owed.kind, f"{owed.id} waits for the answer to {waits_on}")
    yield f"\nUsage: {usage(state.usage)}"


def usage(used: Usage) -> str:
    responses = f"{used.responses} billed response{'s' * (used.responses != 1)}"
    rest = [
        f"{name.replace('_', ' ')} {round(count, 2):,}"
        for name in Usage.__struct_fields__
        if name not in _SUMMED and (count := getattr(used, name))
    ]
    totals = f"{used.input_tokens:,} input and {used.output_tokens:,} output tokens in {responses}"
    # NUL stands in for the spaces within a count, so that lines break only between counts.
    details = textwrap.wrap(
        ", ".join(part.replace(" ", "\0") for part in rest), 100, initial_indent="  ", subsequent_indent="  "
    )
    return "\n".join([totals, *details]).replace("\0", " ")


def event(record: Record) -> str:
    """Audio and images are shown by their size."""
    fields = msgspec.to_builtins(record.event, builtin_types=[bytes])
    kind = fields.pop("type")
    shown = (
        f"{name}={f'({len(value)} bytes)' if isinstance(value, bytes) else jsontext.encode(value).decode()}"
        for name, value in fields.items()
    )
    return one_line(f"{record.seq:5} {record.at:9.3f}  {kind:<22} {' '.join(shown)}".rstrip())


def _brief(text: str) -> str:
    return text if len(text) <= _SUBJECT_CHARS else text[: _SUBJECT_CHARS - 3] + "..."


def _stages(stages: Iterable[Stage]) -> Iterator[str]:
    return (one_line(f"{stage.seconds:17.3f} s  waiting for {stage.waited_on}") for stage in stages)


def longest_silences(silences: Sequence[Silence]) -> Iterator[str]:
    """Each block of lines is one string."""
    longest = sorted(silences, key=lambda silence: -silence.seconds)[:_SILENCES_SHOWN]
    total = sum(silence.seconds for silence in silences)
    yield f"Silences: {len(silences)}, {total:.1f} s in all. The longest:" if silences else "No silence was measured."
    for silence in longest:
        head = _row(silence.start, "silence", f"{silence.seconds:.1f} s, {ending(silence)}")
        yield "\n".join([head, *_stages(silence.stages)])


def explanation(told: Explanation) -> Iterator[str]:
    yield _row(told.since, told.kind, f"{told.id}: {_brief(told.subject)}" if told.subject else told.id)
    yield from _stages(told.stages)
    if told.reply and (record := told.settled_by):
        status = _because(told.reply.status, "inferred" if told.reply.inferred else None)
        outcome = _because(f"{status}, by {record.event.type} at record {record.seq}", told.reply.error)
    else:
        outcome = "still owed"
    yield one_line(f"{told.seconds:17.3f} s  in all: {outcome}")
