"""The projections' state at every record, in a form that a page can look up."""

import bisect
import json
from typing import Any

import msgspec

from turnlog.core import jsontext
from turnlog.core.log.values import Json
from turnlog.projections import entries as en
from turnlog.projections import steering
from turnlog.projections.obligations import Obligation
from turnlog.projections.state import Projections

SHOWN_CHARS = 4000
_WORTH_KEEPING = 24  # fewer shared characters than this do not pay for a splice


def clipped(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}… ({len(text) - SHOWN_CHARS} more characters)"


class Track:
    """A value over time. A change is `[seq, head, middle, tail]`: the new JSON text is the old one's first `head`
    characters, then `middle`, then its last `tail`. So a reply that streams word by word is stored about once.
    """

    def __init__(self) -> None:
        self.changes: list[tuple[int, int, str, int]] = []
        self._text = ""

    def set(self, seq: int, value: Any) -> None:
        # ASCII, so that Python and JavaScript count characters alike.
        old, new = self._text, json.dumps(value, separators=(",", ":"))
        if new != old:
            head = _shared_start(old, new)
            tail = _shared_start(old[head:][::-1], new[head:][::-1])
            if head + tail < _WORTH_KEEPING:
                head = tail = 0
            self.changes.append((seq, head, new[head : len(new) - tail], tail))
            self._text = new


def _shared_start(a: str, b: str) -> int:
    return bisect.bisect_left(range(min(len(a), len(b))), True, key=lambda n: a[: n + 1] != b[: n + 1])


class States:
    """History only grows, so each entry is stored once, with the record that made it final."""

    def __init__(self, projections: Projections) -> None:
        self._projections = projections
        self._history: list[Json] = []
        self._pending, self._owed, self._tokens = Track(), Track(), Track()
        self._last_pending: tuple[en.Entry, ...] | None = None
        self._last_owed: tuple[Obligation, ...] | None = None

    def note(self, seq: int) -> None:
        history, total = self._projections.history, self._projections.bills.total
        self._history += [_row(entry) | {"seq": seq} for entry in history.entries[len(self._history) :]]
        if (pending := history.pending) != self._last_pending:
            self._pending.set(seq, [_row(entry) for entry in pending])
        if (owed := self._projections.obligations.owed) != self._last_owed:
            self._owed.set(seq, msgspec.to_builtins(owed))
        self._tokens.set(seq, [total.input_tokens, total.output_tokens])
        self._last_pending, self._last_owed = pending, owed

    def data(self, controls: list[steering.Control]) -> Json:
        tracks = {"pending": self._pending, "owed": self._owed, "tokens": self._tokens}
        steered = [row for control in controls if control.kind not in steering.IN_HISTORY for row in _rows(control)]
        history = sorted([*steered, *self._history], key=lambda row: row["seq"])
        return {"history": history} | {name: track.changes for name, track in tracks.items()}


def _rows(control: steering.Control) -> list[Json]:
    """A control is shown among the entries. Its outcome refers back to it, as a cut does."""
    id, notes = f"{control.id} ({control.seq})", steering.particulars(control)
    asked = {"kind": "control", "control": control.kind, "id": id, "at": control.start, "seq": control.seq}
    outcome = {"kind": "outcome", "subject_id": id, "seq": control.end_seq, "error": control.error}
    return [
        asked | {"text": clipped(control.text), "notes": notes},
        outcome | {"text": clipped(steering.telling_answer(control)), "notes": steering.outcome(control)},
    ]


def _row(entry: en.Entry) -> Json:
    """Arguments and results become text here, since JavaScript would round their large numbers."""
    row: Json = msgspec.to_builtins(entry)
    if isinstance(entry, en.AssistantEntry):
        row["parts"] = [part for part in row["parts"] if part["kind"] != "text"]
        row["text"] = entry.text
        for part in row["parts"]:
            if "arguments" in part:
                part["arguments"] = clipped(jsontext.as_text(part["arguments"]))
    elif isinstance(entry, en.ToolResultEntry):
        row["output"] = clipped(jsontext.as_text(entry.output))
    return row
