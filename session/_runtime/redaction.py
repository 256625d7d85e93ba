"""`redact=`: each record has a live form, which the session acts on, and a stored one, which is all that leaves it.

The two logs have the same numbers and times. A fragment is stored empty, so that its timing stays. A transcript's text
is stored with its end. A response's end has no place for text, so just ahead of it the live log gets an empty piece for
each part, whose stored form is that part's whole text. What a cut left heard depends on the text, so the cut of an open
response is stored there too.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from turnlog._runtime.logger import is_token
from turnlog._runtime.runtime import Runtime
from turnlog.core import limits
from turnlog.core.audio.pace import heard_share
from turnlog.core.errors import LimitError, LogError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Log, Record
from turnlog.core.log.values import Message, Problem, Setup
from turnlog.projections.entries import AssistantEntry, TextPart
from turnlog.projections.history import History

Redact = Callable[[str], str]

WITHHELD = "[redacted]"
UNFINISHED = "[…]"

# By name, in any event or in what an input holds.
TEXT_FIELDS = ("text", "summary", "instructions", "words")
VALUE_FIELDS = ("arguments", "output")

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_OPEN_END = re.compile(r"[\W\d]*\d|[^\s@]*@\S*")  # of a reversed text: a number or an address that may have gone on


class Redaction:
    """The app's function, made safe to call on anything."""

    def __init__(self, function: Redact) -> None:
        self.function = function
        self._report: Callable[[Exception | str], None] | None = None
        self._failure: Exception | str | None = None
        self.withheld: set[str] = set()  # diagnostics that may quote a fragment, where the function finds nothing
        self.names = {"error"}  # keys that are the app's or ours, and not the call's

    def report_failure(self, report: Callable[[Exception | str], None]) -> None:
        """Only the first, whether it is past or to come."""
        self._report = report
        if self._failure:
            report(self._failure)

    def text(self, text: str, *, whole: bool = True) -> str:
        if not text:
            return text
        try:
            redacted = self.function(text)
        except Exception as error:
            return self._withhold(error)
        if not isinstance(redacted, str):
            return self._withhold(f"{type(redacted).__name__}, not a string")
        if _SURROGATE.search(redacted):
            return self._withhold("a string with a lone surrogate, which cannot be stored")
        if not whole and (tail := _OPEN_END.match(text[::-1], 0, _shared(redacted[::-1], text[::-1]))):
            return redacted[: -tail.end()] + UNFINISHED
        return str.__str__(redacted)

    def _withhold(self, failure: Exception | str) -> str:
        if self._report and not self._failure:
            self._report(failure)
        self._failure = self._failure or failure
        return WITHHELD

    def value(self, value: Any) -> Any:
        """A number that the function changes becomes a string."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            digits = str(int(value) if isinstance(value, float) and value.is_integer() else value)
            return value if (redacted := self.text(digits)) == digits else redacted
        if isinstance(value, list | tuple):
            return [self.value(member) for member in value]
        if isinstance(value, dict):
            members: dict[str, Any] = {}
            for key, member in value.items():
                name = key if key in self.names else self.text(str(key))
                members[f"{name} {len(members) + 1}" if name in members else name] = self.value(member)
            return members
        return value

    def problem(self, problem: Problem) -> Problem:
        code = problem.code if is_token(problem.code) else self.text(problem.code)
        if code == "malformed_frame":  # it quotes the start of the frame
            return Problem(code, problem.message and WITHHELD)
        return Problem(code, self.diagnostic(problem.message))

    def diagnostic(self, text: str) -> str:
        is_withheld = text and text in self.withheld
        return WITHHELD if is_withheld else self.text(text, whole=len(text) < limits.DIAGNOSTIC_CHARS)

    def error(self, error: BaseException) -> None:
        """Apps log what a session raises, with its causes. Limits and stores are never shown the real text."""
        seen: list[BaseException] = []
        cause = None if isinstance(error, LimitError | LogError) else error
        while cause and cause not in seen:
            seen.append(cause)
            cause.args = tuple(self.diagnostic(part) if isinstance(part, str) else part for part in cause.args)
            cause = cause.__cause__ or cause.__context__


@dataclass(slots=True)
class _Response:
    parts: dict[tuple[str, int], list[str]] = field(default_factory=dict)
    cuts: list[tuple[ev.PlaybackCut, str]] = field(default_factory=list)  # each with what was heard


class RedactedLog(Log):
    def __init__(self, plain: Log, history: History, redaction: Redaction) -> None:
        super().__init__(plain.clock, plain.folds)
        self._history, self.redaction = history, redaction
        self._stored: dict[int, ev.Event] = {}  # until `as_stored` takes them
        self._open: dict[str, _Response] = {}
        self._changed: dict[str, str] = {}  # the stored text of each response in which something was redacted
        self._setups: tuple[Setup, Setup] | None = None  # the latest, live and stored

    def as_stored(self, records: Sequence[Record]) -> list[Record]:
        """Once for each record."""
        return [Record(record.seq, record.at, self._stored.pop(record.seq)) for record in records]

    def append(self, event: ev.Event) -> None:
        if isinstance(event, ev.ResponseEnded) and (response := self._open.pop(event.response_id, None)):
            for live, stored in self._whole_texts(event, response):
                self._stored[self.length] = stored
                super().append(live)
        self._stored[self.length] = self._stored_form(event)
        super().append(event)

    def restore(self, record: Record) -> None:
        super().restore(record)
        if isinstance(record.event, ev.SessionConfigured) and record.event.setup.redacts:
            self._setups = record.event.setup, record.event.setup

    def _stored_form(self, event: ev.Event) -> ev.Event:
        redaction = self.redaction
        match event:
            case ev.TextGenerated():
                self._parts(event.response_id).setdefault((event.channel, event.part), []).append(event.text)
                return structs.replace(event, text="")
            case ev.TextRevised():
                self._parts(event.response_id)["text", event.part] = [event.text]
                return structs.replace(event, text="")
            case ev.TranscriptExtended() | ev.TranscriptRevised() | ev.ArgumentsStreamed():
                return structs.replace(event, text="")
            case ev.TranscriptEnded():
                text = self._history.transcript(event.turn_id) or None if event.text is None else event.text
                error = event.error and redaction.problem(event.error)
                text = text and redaction.text(text, whole=event.status == "final")
                return structs.replace(event, text=text, error=error)
            case ev.PlaybackCut():
                return self._cut(event)
            case ev.SessionConfigured():
                return structs.replace(event, setup=self._setup(event.setup))
            case ev.InputQueued(content=Message(role="spoken")):  # words up to a cut; a resumed call has them by seed
                return structs.replace(event, content=Message("spoken", ""))
            case ev.InputQueued(content=Message("transcribed", text)):  # of a turn that a drop cut
                return structs.replace(event, content=Message("transcribed", redaction.text(text, whole=False)))
            case ev.InputQueued():
                return structs.replace(event, content=self._by_field(event.content))
            case ev.CallAssembled():
                arguments = redaction.value(event.arguments)
                return structs.replace(event, arguments=arguments, redacted=arguments != event.arguments)
            case ev.ToolFinished(output={"error": str(message)}) if event.status != "ok" and len(event.output) == 1:
                return structs.replace(event, output={"error": redaction.diagnostic(message)})
            case ev.ApprovalDecided(reason=str(reason)) | ev.VerdictGiven(reason=str(reason)):
                return structs.replace(self._by_field(event), reason=redaction.diagnostic(reason))  # type: ignore[no-any-return]
        return self._by_field(event)  # type: ignore[no-any-return]

    def _by_field(self, struct: Any) -> Any:
        changes = {}
        for name in struct.__struct_fields__:
            if isinstance(value := getattr(struct, name), Problem):
                changes[name] = self.redaction.problem(value)
            elif name in TEXT_FIELDS or name in VALUE_FIELDS:
                changes[name] = self.redaction.value(value)
        return structs.replace(struct, **changes) if changes else struct

    def _setup(self, setup: Setup) -> Setup:
        """What is stored already is not redacted again: a function that hashes would hash its own result."""
        changes = {}
        self.redaction.names.update(_keys_of([tool.parameters for tool in setup.tools]), setup.metadata)
        for name in ("instructions", "metadata"):
            if self._setups and getattr(self._setups[0], name) == getattr(setup, name):
                changes[name] = getattr(self._setups[1], name)
            else:
                changes[name] = self.redaction.value(getattr(setup, name))
        self._setups = setup, structs.replace(setup, **changes)
        return self._setups[1]

    @property
    def stored_setup(self) -> Setup:
        assert self._setups
        return self._setups[1]

    def _parts(self, response_id: str) -> dict[tuple[str, int], list[str]]:
        return self._open.setdefault(response_id, _Response()).parts

    def _whole_texts(self, ended: ev.ResponseEnded, response: _Response) -> Iterator[tuple[ev.Event, ev.Event]]:
        id, redact = ended.response_id, self.redaction.text
        whole = ended.status == "completed" or (ended.given and ended.status != "failed")
        real = {key: "".join(pieces) for key, pieces in response.parts.items()}
        stored = {key: redact(text, whole=whole) for key, text in real.items()}
        spoken = [key for key in real if key[0] == "text"]
        said = _joined([real[key] for key in spoken])
        if len(spoken) > 1 and (together := redact(said, whole=whole)) != _joined([stored[key] for key in spoken]):
            stored |= dict.fromkeys(spoken, "") | {spoken[0]: together}  # something runs from one part into the next
        if (text := _joined([stored[key] for key in spoken])) != said:
            self._changed[id] = text
        for (channel, part), whole_part in stored.items():
            blank = ev.TextGenerated(id, "", part, channel)
            if whole_part:
                yield blank, structs.replace(blank, text=whole_part)
        for cut, heard in response.cuts:
            is_as_it_was = text == said and heard_share(text, cut) == heard
            yield blank, cut if is_as_it_was else structs.replace(cut, heard_chars=_place(len(heard), said, text))

    def _cut(self, cut: ev.PlaybackCut) -> ev.Event:
        id = cut.response_id
        said = entry.text if (entry := self._history.response(id)) else ""
        if response := self._open.get(id):
            response.cuts.append((cut, heard_share(said, cut)))
            return ev.TextGenerated("", "")  # of no response, or it would pass for a fragment that came now
        if id in self._changed:
            return structs.replace(cut, heard_chars=_place(len(heard_share(said, cut)), said, self._changed[id]))
        return cut


class RedactedRuntime(Runtime):
    def __init__(self, log: RedactedLog, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._redaction, self.journal.as_stored = log.redaction, log.as_stored

    def fail(self, error: Exception) -> None:
        is_first = not self.error
        super().fail(error)
        if is_first and self.error:
            self._redaction.error(self.error)


def _joined(texts: list[str]) -> str:
    return AssistantEntry("", 0, "", tuple(map(TextPart, texts))).text


def _shared(one: str, other: str) -> int:
    """How many characters they begin with alike."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _place(chars: int, real: str, stored: str) -> int:
    """Where a position in the real text is in the stored one. Among the changes it is an estimate, at a word's end."""
    same_start, same_end = _shared(real, stored), _shared(real[::-1], stored[::-1])
    if chars <= same_start:
        return chars
    if len(real) - chars <= same_end:
        return max(0, len(stored) - (len(real) - chars))
    share = (chars - same_start) / (len(real) - same_end - same_start)
    return max(0, stored.rfind(" ", 0, same_start + round(share * max(0, len(stored) - same_end - same_start)) + 1))


def _keys_of(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema
    if isinstance(schema, dict | list):
        for member in schema.values() if isinstance(schema, dict) else schema:
            yield from _keys_of(member)
