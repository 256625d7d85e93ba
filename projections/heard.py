"""The conversation as it was heard: history with its corrections applied, and each result right after its call."""

from collections.abc import Iterable

from turnlog.core.log.values import Message, PastCall, Seed, ToolOutput
from turnlog.core.state.rounds import withheld
from turnlog.projections import entries as en


def as_heard(history: Iterable[en.Entry]) -> Seed:
    """A spoken turn that has no transcript is a message with no text."""
    entries = list(history)
    cuts = {entry.response_id: entry.heard_text for entry in entries if isinstance(entry, en.CutEntry)}
    transcripts = {entry.turn_id: entry.text for entry in entries if isinstance(entry, en.TranscriptEntry)}
    results = {entry.call_id: entry for entry in entries if isinstance(entry, en.ToolResultEntry)}
    blocked = {entry.subject_id for entry in entries if isinstance(entry, en.BlockedEntry)}
    heard: Seed = []
    for entry in entries:
        if not isinstance(entry, en.UserEntry | en.ContextEntry | en.AssistantEntry) or entry.id in blocked:
            continue
        if isinstance(entry, en.UserEntry):
            heard.append((entry.id, Message("user", transcripts.get(entry.id, entry.text), entry.images)))
        elif isinstance(entry, en.ContextEntry):
            heard.append((entry.id, Message("context", entry.text)))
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
