"""The conversation as it was heard: history with its corrections applied, and each result right after its call."""

from collections.abc import Container, Iterable, Sequence

from turnlog.core import wording
from turnlog.core.log.values import Message, PastCall, Seed, ToolOutput
from turnlog.core.state.rounds import withheld
from turnlog.projections import entries as en


def as_heard(history: Iterable[en.Entry], part: slice = slice(None)) -> Seed:
    """A spoken turn that has no transcript is a message with no text. Corrections count also from outside `part`."""
    entries = list(history)
    cuts = {entry.response_id: entry.heard_text for entry in entries if isinstance(entry, en.CutEntry)}
    transcripts = {entry.turn_id: entry.text for entry in entries if isinstance(entry, en.TranscriptEntry)}
    results = {entry.call_id: entry for entry in entries if isinstance(entry, en.ToolResultEntry)}
    blocked = {entry.subject_id for entry in entries if isinstance(entry, en.BlockedEntry)}
    heard: Seed = []
    for entry in entries[part]:
        if not isinstance(entry, en.Said) or entry.id in blocked:
            continue
        if isinstance(entry, en.UserEntry):
            heard.append((entry.id, Message("user", transcripts.get(entry.id, entry.text), entry.images)))
        elif isinstance(entry, en.ContextEntry):
            heard.append((entry.id, Message("context", entry.text)))
        elif isinstance(entry, en.KeysEntry):
            heard.append((entry.id, wording.keys_pressed(entry.text)))
        else:
            if text := cuts.get(entry.id, entry.text).strip():
                heard.append((entry.id, Message("assistant", text)))
            calls = entry.tool_calls
            heard += [(entry.id, PastCall(call.call_id, call.name, call.arguments)) for call in calls]
            for call in calls:
                if result := results.get(call.call_id):
                    output = ToolOutput(call.call_id, call.name, result.status, result.output)
                    heard.append((call.call_id, withheld(output) if call.call_id in blocked else output))
    return heard


def in_context(history: Sequence[en.Entry], summary: en.SummaryEntry | None, end: int | None = None) -> Seed:
    """What the model is to know of the entries up to `end`."""
    if summary is None:
        return as_heard(history, slice(end))
    return [(summary.id, wording.summary(summary.text)), *as_heard(history, slice(summary.covers, end))]


def coverable(history: Sequence[en.Entry], keep_last: int, unsettled: Container[str]) -> int:
    """How many entries a summary can stand for. It parts no call from its result, and covers nothing `unsettled`."""
    counted = [index for index, entry in enumerate(history) if isinstance(entry, en.Said | en.ToolResultEntry)]
    covers, open_calls = 0, set[str]()
    for index in counted[: max(0, len(counted) - keep_last)]:
        entry = history[index]
        id = entry.call_id if isinstance(entry, en.ToolResultEntry) else getattr(entry, "id", "")
        if id in unsettled:
            break
        open_calls = (open_calls - {id}) | {call.call_id for call in getattr(entry, "tool_calls", ())}
        covers = covers if open_calls else index + 1
    return covers
