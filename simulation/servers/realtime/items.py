"""The conversation's items, in the provider's order, and which of them await an answer."""

from collections.abc import Callable

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.line import Entry, Line
from turnlog.simulation.servers.realtime.rules import MAX_TEXT_CHARACTERS, Refused, too_long
from turnlog.simulation.servers.truth import Frame, Item, ItemKind, Json, Response

PROMPTS = ("text", "speech", "tool_result")
_TEXT_KINDS: dict[str, ItemKind] = {"user": "text", "system": "context", "assistant": "assistant"}


class Items:
    """It lasts as long as its conversation, which on an attached call is longer than a socket."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self.entries: dict[str, Entry] = {}
        self.chain: list[Entry] = []
        self.call_ids: set[str] = set()
        self.unanswered: list[Item] = []
        # Prompts whose reply was cut short or seeded. A request that has nothing newer to answer takes them up.
        self.half_answered: list[Item] = []
        self.connected()

    def connected(self) -> None:
        self._refusing_item = False
        self.watchers: list[Callable[[Item], None]] = []  # told of each item that joins

    def refuse(self, refused: Refused, frame: Json) -> None:
        error = self._line.emit_refusal(refused, frame.get("event_id"))
        if frame.get("type") == "conversation.item.create":
            for item in self._facts_of(frame.get("item")):
                item.refused = error
                self._line.truth.refused.append(item)

    # Moves

    @move(lambda self: not self._refusing_item, weight=1, fault=True)
    def refuse_next_item(self) -> None:
        """Refuse the next user message, however well formed."""
        self._refusing_item = True

    @move(lambda self: self._line.call_id, weight=1)
    def participant_types(self, text: str | None = None) -> None:
        """Another party to the call adds a message."""
        text = text or self._line.word("p")
        self._add_item({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}, None)

    # Client frames

    def on_conversation_item_create(self, frame: Json) -> None:
        item, after = frame["item"], frame.get("previous_item_id")
        if twin := self.entries.get(item.get("id")):
            shown = twin.facts[0].shown if twin.facts else None
            raise Refused(
                "item_create_duplicate_item_id", f"An item with id '{twin.id}' exists.", "item.id", shown, bool(shown)
            )
        if after not in (None, "root") and self.entries.get(after) not in self.chain:
            raise Refused("item_create_invalid_previous_item_id", f"No item has id '{after}'.", "previous_item_id")
        if item["type"] == "function_call_output" and item["call_id"] not in self.call_ids:
            raise Refused("invalid_tool_call_id", f"Tool call ID '{item['call_id']}' not found in conversation.")
        if self._refusing_item and item.get("role") == "user":
            self._refusing_item = False
            self._line.trigger("item_refused")
            self.refuse(too_long("item.content[0].text", MAX_TEXT_CHARACTERS), frame)
        else:
            self._add_item(item, after)

    def _add_item(self, sent: Json, after: str | None) -> None:
        item = {"id": self._line.new_id("item"), **sent}
        if item["type"] != "function_call_output":
            item.setdefault("status", "completed")
        if item["type"] == "function_call":
            self.call_ids.add(item["call_id"])
        if "content" in item:
            item["content"] = [{k: v for k, v in part.items() if k != "audio"} for part in item["content"]]
        facts = self._facts_of(sent)
        entry = Entry(item, list(facts))
        index = len(self.chain) if after is None else 0
        if after not in (None, "root"):
            index = self.chain.index(self.entries[after]) + 1
        # The facts go ahead of whatever follows the item on the wire.
        later = {fact for other in self.chain[index:] for fact in other.facts}
        position = next((i for i, fact in enumerate(self._line.conversation) if fact in later), None) if later else None
        position = len(self._line.conversation) if position is None else position
        self._line.conversation[position:position] = facts
        self._line.truth.items.extend(facts)
        previous = self.link(entry, index)
        shown = self.announce(entry, previous, done=self._line.SHAPES.ITEM_DONE)
        for fact in facts:
            fact.shown = shown
            self.joined(fact)

    def joined(self, item: Item) -> None:
        is_last = self._line.conversation[-1:] == [item]
        if item.kind in PROMPTS:
            self.unanswered.append(item)
        elif item.kind == "assistant" and is_last and self.unanswered and self._is_being_seeded:
            self.half_answered, self.unanswered = self.unanswered, []
        for watcher in self.watchers:
            watcher(item)

    @property
    def _is_being_seeded(self) -> bool:
        spoken = (fact for fact in self._line.conversation if isinstance(fact, Response) or fact.kind == "speech")
        return not any(fact.connection == self._line.connection for fact in spoken)

    def on_conversation_item_delete(self, frame: Json) -> None:
        entry = self.entry(frame, "delete")
        del self.entries[entry.id]
        self.unlink(entry)
        gone = [fact for fact in entry.facts if isinstance(fact, Item)]
        self._line.conversation[:] = [fact for fact in self._line.conversation if fact not in gone]
        self.unanswered = [item for item in self.unanswered if item not in gone]
        self.half_answered = [item for item in self.half_answered if item not in gone]
        self._line.emit("conversation.item.deleted", item_id=entry.id)

    def on_conversation_item_retrieve(self, frame: Json) -> None:
        self._line.emit("conversation.item.retrieved", item=self._line.SHAPES.item(self.entry(frame, "retrieve").item))

    def on_conversation_item_truncate(self, frame: Json) -> None:
        entry, end_ms = self.entry(frame, "truncate"), frame["audio_end_ms"]
        if entry.audio_ms is None:
            raise Refused("unsupported_content_type", "Only the model's audio messages can be truncated.")
        if end_ms > entry.audio_ms:
            message = f"Audio content of {entry.audio_ms}ms is already shorter than {end_ms}ms."
            raise Refused("invalid_value", message, "audio_end_ms")
        for response in (fact for fact in entry.facts if isinstance(fact, Response)):
            response.truncated_ms += entry.audio_ms - end_ms
        entry.audio_ms = end_ms  # an item that is still being spoken grows again from here
        entry.item = entry.item | {"content": [part | {"transcript": ""} for part in entry.item["content"]]}
        if self._line.settings.output[0] != "pcm16":
            self._line.trigger("F3")
        self._line.emit("conversation.item.truncated", item_id=entry.id, content_index=0, audio_end_ms=end_ms)

    # For the other parts

    def entry(self, frame: Json, verb: str) -> Entry:
        if entry := self.entries.get(frame["item_id"]):
            return entry
        raise Refused(f"item_{verb}_invalid_item_id", f"No item has id '{frame['item_id']}'.", "item_id")

    def link(self, entry: Entry, index: int | None = None) -> str | None:
        """Put an entry in the conversation, by default last, and return the id of the one before it."""
        index = len(self.chain) if index is None else index
        self.entries[entry.id] = entry
        self.chain.insert(index, entry)
        return self.chain[index - 1].id if index else None

    def unlink(self, entry: Entry) -> None:
        if entry in self.chain:
            self.chain.remove(entry)

    def announce(self, entry: Entry, previous: str | None, *, done: bool) -> Frame:
        item = self._line.SHAPES.item(entry.item)
        added = self._line.emit("conversation.item.added", previous_item_id=previous, item=item)
        if done:
            self._line.emit("conversation.item.done", previous_item_id=previous, item=item)
        return added

    def _facts_of(self, item: object) -> list[Item]:
        """What a client's item says. It may be malformed, as refused items are recorded too."""
        match item:
            case {"type": "function_call", "arguments": str(arguments), "call_id": str(call_id)}:
                return [self._line.new_item("tool_call", arguments, call_id)]
            case {"type": "function_call_output", "output": str(output), "call_id": str(call_id)}:
                return [self._line.new_item("tool_result", output, call_id)]
            case {"role": str(role), "content": list(parts)} if role in _TEXT_KINDS:
                return [fact for part in parts if (fact := self._fact_of_part(role, part))]
        return []

    def _fact_of_part(self, role: str, part: object) -> Item | None:
        match part:
            case {"text": str(text)}:
                return self._line.new_item(_TEXT_KINDS[role], text)
            case {"image_url": str(url)}:
                return self._line.new_item("image", url.partition(",")[2])
            case {"type": "input_audio", **fields}:
                return self._line.new_item("speech", str(fields.get("transcript") or ""))
        return None
