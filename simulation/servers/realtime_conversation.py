"""The first layer of a Realtime server: the connection, the session's configuration and the conversation's items."""

from dataclasses import dataclass, field
from typing import ClassVar
from urllib.parse import parse_qsl, urlsplit

from turnlog.simulation.servers.base import Server, move
from turnlog.simulation.servers.realtime_rules import MAX_TEXT_CHARACTERS, Refused, invalid, too_long
from turnlog.simulation.servers.realtime_shapes import OpenAIShapes
from turnlog.simulation.servers.truth import Frame, Item, ItemKind, Json, Response, Truth

PROMPTS = ("text", "speech", "tool_result")
_TEXT_KINDS: dict[str, ItemKind] = {"user": "text", "system": "context", "assistant": "assistant"}


@dataclass(eq=False)
class Entry:
    """An item as the wire has it, and the facts of `Truth` that it stands for."""

    item: Json  # replaced, never changed: frames already sent hold the old one
    facts: list[Item | Response] = field(default_factory=list)
    audio_ms: int | None = None  # only the model's speech has any

    @property
    def id(self) -> str:
        return str(self.item["id"])


def query_of(path: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(path).query))


class ConversationLayer(Server):
    SHAPES: ClassVar[OpenAIShapes] = OpenAIShapes()
    ITEM_DONE: ClassVar[bool] = True  # whether `conversation.item.done` follows each item

    def __init__(self, truth: Truth | None = None, *, lifetime: float = 3600) -> None:
        super().__init__(truth)
        self.lifetime = lifetime
        self.call_id: str | None = None  # set while attached to a WebRTC or SIP call
        self._ended_calls: set[str] = set()
        self._new_conversation(self.SHAPES.DEFAULT_MODEL)
        self._reset()

    def _new_conversation(self, model: str) -> None:
        self._expires_at = self.now + self.lifetime
        self.session = self.SHAPES.new_session(self._id("sess"), model, int(self._expires_at))
        self.settings = self.SHAPES.settings(self.session)
        self._conversation_id = self._id("conv")
        self._entries: dict[str, Entry] = {}
        self._chain: list[Entry] = []
        self._call_ids: set[str] = set()
        self._unanswered: list[Item] = []
        # Prompts whose reply was cut short or seeded. A request that has nothing newer to answer takes them up.
        self._half_answered: list[Item] = []
        self._has_spoken = False

    def _reset(self) -> None:
        """Forget what dies with a socket."""
        self._refusing_item = False

    def _opened(self, path: str) -> None:
        query = query_of(path)
        self._reset()
        if self.call_id is not None and self.call_id == query.get("call_id"):
            self.conversation.extend(self._kept)
        else:
            self._new_conversation(query.get("model", self.SHAPES.DEFAULT_MODEL))
        self._kept: list[Item | Response] = self.conversation
        self.call_id = query.get("call_id")
        self._greet(query)

    def _greet(self, query: dict[str, str]) -> None:
        if self.call_id is None:
            self._emit("session.created", session=self.SHAPES.greeting(self.session))

    def _call_is_gone(self, path: str) -> bool:
        return query_of(path).get("call_id") in self._ended_calls

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.open and now >= self._expires_at:
            self.expire()

    def receive(self, frame: Json) -> None:
        try:
            self.SHAPES.check(frame, "")
            self._handle(frame)
        except Refused as refused:
            self._refusal(f"{refused.code}: {refused.message}", refused.warning, knowable=refused.knowable)
            self._refuse(refused, frame)
        else:
            self.ready = self.open  # a client may also go ahead on the default configuration

    def _handle(self, frame: Json) -> None:
        """The `_on_*` methods are found by name. `SHAPES.check` has already refused any unknown type."""
        getattr(self, "_on_" + frame["type"].replace(".", "_"))(frame)

    def _refuse(self, refused: Refused, frame: Json) -> None:
        event_id = frame.get("event_id")
        named = event_id if isinstance(event_id, str) else None
        error = self._emit("error", error=self.SHAPES.error(refused, named, self._serial()))
        if frame.get("type") == "conversation.item.create":
            for item in self._facts_of(frame.get("item")):
                item.refused = error
                self.truth.refused.append(item)

    @property
    def tools(self) -> dict[str, Json]:
        return self.settings.tools

    # Moves

    @move(lambda self: True, weight=1, fault=True)
    def expire(self) -> None:
        self._trigger("F8")
        self._end_call()
        self._announce_expiry()

    @move(lambda self: True, weight=1, fault=True)
    def hang_up(self, code: int = 1000) -> None:
        """Close cleanly, with no error frame. On a sideband this is the end of the call."""
        self._trigger("F12")
        self._end_call()
        self._close(code)

    @move(lambda self: not self._refusing_item, weight=1, fault=True)
    def refuse_next_item(self) -> None:
        """Refuse the next user message, however well formed."""
        self._refusing_item = True

    def participant_types(self, text: str) -> None:
        """Another party to the call adds a message. Not a move: only a script can know that there is one."""
        self._add_item({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}, None)

    # Client frames

    def _on_session_update(self, frame: Json) -> None:
        session = self.SHAPES.updated(self.session, frame["session"])
        if session["model"] != self.session["model"]:
            raise invalid(session["model"], "session.model", "the model that the session began with")
        self._check_update(frame["session"], session)
        self.session, self.settings = session, self.SHAPES.settings(session)
        self._configured()
        self._emit("session.updated", session=self.SHAPES.echo(session))

    def _check_update(self, update: Json, session: Json) -> None:
        """Refuse a well-formed update that does not suit the model or the moment."""

    def _configured(self) -> None:
        """An update has been applied, and is about to be acknowledged."""

    def _on_conversation_item_create(self, frame: Json) -> None:
        item, after = frame["item"], frame.get("previous_item_id")
        if item.get("id") in self._entries:
            raise Refused("item_create_duplicate_item_id", f"An item with id '{item['id']}' exists.", "item.id")
        if after not in (None, "root") and self._entries.get(after) not in self._chain:
            raise Refused("item_create_invalid_previous_item_id", f"No item has id '{after}'.", "previous_item_id")
        if item["type"] == "function_call_output" and item["call_id"] not in self._call_ids:
            raise Refused("invalid_tool_call_id", f"Tool call ID '{item['call_id']}' not found in conversation.")
        if self._refusing_item and item.get("role") == "user":
            self._refusing_item = False
            self._trigger("item_refused")
            self._refuse(too_long("item.content[0].text", MAX_TEXT_CHARACTERS), frame)
        else:
            self._add_item(item, after)

    def _add_item(self, sent: Json, after: str | None) -> None:
        item = {"id": self._id("item"), **sent}
        if item["type"] != "function_call_output":
            item.setdefault("status", "completed")
        if item["type"] == "function_call":
            self._call_ids.add(item["call_id"])
        if "content" in item:
            item["content"] = [{k: v for k, v in part.items() if k != "audio"} for part in item["content"]]
        facts = self._facts_of(sent)
        entry = Entry(item, list(facts))
        index = len(self._chain) if after is None else 0
        if after not in (None, "root"):
            index = self._chain.index(self._entries[after]) + 1
        # The facts go ahead of whatever follows the item on the wire.
        later = {fact for other in self._chain[index:] for fact in other.facts}
        position = next((i for i, fact in enumerate(self.conversation) if fact in later), None) if later else None
        position = len(self.conversation) if position is None else position
        self.conversation[position:position] = facts
        self.truth.items.extend(facts)
        previous = self._link(entry, index)
        shown = self._announce(entry, previous, done=self.ITEM_DONE)
        for fact in facts:
            fact.shown = shown
            self._joined(fact)

    def _joined(self, item: Item) -> None:
        if item.kind in PROMPTS:
            self._unanswered.append(item)
        elif item.kind == "assistant" and self._unanswered:
            self._half_answered, self._unanswered = self._unanswered, []

    def _on_conversation_item_delete(self, frame: Json) -> None:
        entry = self._entry(frame, "delete")
        del self._entries[entry.id]
        self._unlink(entry)
        gone = [fact for fact in entry.facts if isinstance(fact, Item)]
        self.conversation[:] = [fact for fact in self.conversation if fact not in gone]
        self._unanswered = [item for item in self._unanswered if item not in gone]
        self._half_answered = [item for item in self._half_answered if item not in gone]
        self._emit("conversation.item.deleted", item_id=entry.id)

    def _on_conversation_item_retrieve(self, frame: Json) -> None:
        self._emit("conversation.item.retrieved", item=self.SHAPES.item(self._entry(frame, "retrieve").item))

    def _on_conversation_item_truncate(self, frame: Json) -> None:
        entry, end_ms = self._entry(frame, "truncate"), frame["audio_end_ms"]
        if entry.audio_ms is None:
            raise Refused("unsupported_content_type", "Only the model's audio messages can be truncated.")
        if end_ms > entry.audio_ms:
            message = f"Audio content of {entry.audio_ms}ms is already shorter than {end_ms}ms."
            raise Refused("invalid_value", message, "audio_end_ms")
        if entry.item["status"] != "in_progress":
            entry.audio_ms = end_ms
            entry.item = entry.item | {"content": [part | {"transcript": ""} for part in entry.item["content"]]}
        if self.settings.output[0] != "pcm16":
            self._trigger("F3")
        self._emit("conversation.item.truncated", item_id=entry.id, content_index=0, audio_end_ms=end_ms)

    # For the layers above

    def _id(self, prefix: str) -> str:
        return self.SHAPES.id(prefix, self._serial())

    def _emit(self, kind: str, **fields: object) -> Frame:
        return self._send(self.SHAPES.event(kind, self._serial(), fields))

    def _emit_error(self, kind: str, code: str, message: str) -> None:
        self._emit("error", error={"type": kind, "code": code, "message": message, "param": None, "event_id": None})

    def _trigger(self, name: str) -> None:
        self.truth.triggers.append(name)

    def _had_read(self, frame: Frame | None) -> bool:
        """Whether the client had read `frame` when it wrote the frame being handled."""
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self.sent_tick

    def _announce_expiry(self) -> None:
        message = f"Your session hit the maximum duration of {self.lifetime / 60:g} minutes."
        self._emit_error("invalid_request_error", "session_expired", message)
        self._close(1001, message)

    def _end_call(self) -> None:
        if self.call_id is not None:
            self._ended_calls.add(self.call_id)

    def _entry(self, frame: Json, verb: str) -> Entry:
        if entry := self._entries.get(frame["item_id"]):
            return entry
        raise Refused(f"item_{verb}_invalid_item_id", f"No item has id '{frame['item_id']}'.", "item_id")

    def _link(self, entry: Entry, index: int | None = None) -> str | None:
        """Put an entry in the conversation, by default last, and return the id of the one before it."""
        index = len(self._chain) if index is None else index
        self._entries[entry.id] = entry
        self._chain.insert(index, entry)
        return self._chain[index - 1].id if index else None

    def _unlink(self, entry: Entry) -> None:
        if entry in self._chain:
            self._chain.remove(entry)

    def _announce(self, entry: Entry, previous: str | None, *, done: bool) -> Frame:
        item = self.SHAPES.item(entry.item)
        added = self._emit("conversation.item.added", previous_item_id=previous, item=item)
        if done:
            self._emit("conversation.item.done", previous_item_id=previous, item=item)
        return added

    def _facts_of(self, item: object) -> list[Item]:
        """What a client's item says. It may be malformed, as refused items are recorded too."""
        match item:
            case {"type": "function_call", "arguments": str(arguments), "call_id": str(call_id)}:
                return [self._item("tool_call", arguments, call_id)]
            case {"type": "function_call_output", "output": str(output), "call_id": str(call_id)}:
                return [self._item("tool_result", output, call_id)]
            case {"role": str(role), "content": list(parts)} if role in _TEXT_KINDS:
                return [fact for part in parts if (fact := self._fact_of_part(role, part))]
        return []

    def _fact_of_part(self, role: str, part: object) -> Item | None:
        match part:
            case {"text": str(text)}:
                return self._item(_TEXT_KINDS[role], text)
            case {"image_url": str(url)}:
                return self._item("image", url.partition(",")[2])
            case {"type": "input_audio", **fields}:
                return self._item("speech", str(fields.get("transcript") or ""))
        return None
