"""Builds what a guardrail is shown. Each check costs a fixed number of passes over the conversation."""

import itertools
from collections.abc import Iterator

import pybase64

from turnlog._guardrails.guardrail import Check, Kind
from turnlog.core import jsontext, wording
from turnlog.core.engine.engine import Engine
from turnlog.core.engine.sender import is_retold
from turnlog.core.log.values import Json, Message, Setup, ToolOutput
from turnlog.projections import exports
from turnlog.projections.entries import AssistantEntry, Entry, ToolResultEntry
from turnlog.projections.history import History


class Checks:
    def __init__(self, engine: Engine, history: History) -> None:
        self._engine = engine
        self._history = history

    def of_input(self, id: str, message: Message, *, partial: bool = False) -> Check:
        content = self._parts(message) if message.images else message.text
        check = self._check("input", id, {"role": "user", "content": content}, self._engine.setup, partial)
        check.context.extend(self._queued_before(id))
        return check

    def of_result(self, output: ToolOutput) -> Check:
        subject = {"role": "tool", "tool_call_id": output.call_id, "content": jsontext.as_text(output.output)}
        return self._check("tool_result", output.call_id, subject, self._engine.setup, False)

    def of_response(self, response: AssistantEntry, setup: Setup, *, partial: bool) -> Check:
        subject: Json = {"role": "assistant", "content": response.text or None}
        if calls := response.tool_calls:
            subject["tool_calls"] = [exports.chat_call(call.call_id, call.name, call.arguments) for call in calls]
        return self._check("response", response.id, subject, setup, partial)

    def _check(self, kind: Kind, id: str, subject: Json, setup: Setup, partial: bool) -> Check:
        entries = self._entries_before(id)
        results = {entry.call_id for entry in entries if isinstance(entry, ToolResultEntry)} - {id}
        context = [
            message
            for message in exports.to_messages(entries, setup.instructions)
            if message["role"] != "tool" or message["tool_call_id"] in results  # not the export's placeholders
        ]
        tools = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in setup.tools
        ]
        return Check(kind, subject, context, tools, partial)

    def _entries_before(self, id: str) -> list[Entry]:
        """Corrections and results have no id of their own, and count wherever they stand."""
        entries = iter((*self._history.entries, *self._history.pending))
        before = list(itertools.takewhile(lambda entry: getattr(entry, "id", None) != id, entries))
        return before + [entry for entry in entries if not hasattr(entry, "id")]

    def _queued_before(self, id: str) -> Iterator[Json]:
        """Messages that are not in history yet. Without them, a text split over two sends is never seen whole."""
        outbox = self._engine.ledger.outbox
        for other in itertools.takewhile(id.__ne__, outbox.waiting) if id in outbox.waiting else ():
            said = outbox.waiting[other]
            if isinstance(said, Message) and not is_retold(said) and other not in outbox.resending:
                worded = wording.keys_pressed(said.text) if said.role == "keys" else said
                yield from exports.chat_messages([(other, worded)])

    def _parts(self, message: Message) -> list[Json]:
        parts: list[Json] = [{"type": "text", "text": message.text}] if message.text else []
        for image in message.images:
            if data := self._engine.ledger.images.kept.get(image.digest):
                url = f"data:{image.media_type};base64,{pybase64.b64encode_as_string(data)}"
                parts.append({"type": "image_url", "image_url": {"url": url}})
        return parts
