"""What we put into the conversation, and whether it arrived."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnlog.adapters import common
from turnlog.adapters.realtime import wire
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.calls import parse_arguments
from turnlog.core.values import Json, Message, PastCall, Problem, Said, ToolOutput

if TYPE_CHECKING:
    from turnlog.adapters.realtime.adapter import RealtimeAdapter

UPDATE = ("update", "")


@dataclass(slots=True, eq=False)
class Sent:
    id: str
    names: tuple[str | None, ...]  # its item id and event id
    likeness: tuple[str, str]  # to know it by where a gateway, or another client, uses no ids
    seed: bool = False


class Items:
    def __init__(self, adapter: "RealtimeAdapter") -> None:
        self._adapter = adapter
        self.unacknowledged: list[Sent] = []
        self.echoed = False  # this server has acknowledged an item of ours
        self.issued_calls: set[str] = set()
        self.followed_names: tuple[str | None, ...] = ()  # the event id and item id of another client's latest frame
        self._unclaimed_errors: list[Problem] = []
        self._seen: set[str] = set()
        self._sends: Counter[str] = Counter()

    def send(self, id: str, said: Said, *, seed: bool) -> None:
        self._sends[id] += 1
        # The same input gets the same item id on every connection, so that an attached call can spot a repeat.
        name = _digest("item_", f"{self._adapter.link.tag} {id} {seed} {self._sends[id]}")
        item = self._item(said)
        likeness = (item["role"], said.text) if isinstance(said, Message) else (item["type"], item["call_id"])
        self.unacknowledged.append(Sent(id, self.followed_names or (name,), likeness, seed))
        self._adapter.write({"type": "conversation.item.create", "event_id": name, "item": {"id": name, **item}})

    def update(self, id: str, session: Json) -> None:
        self.unacknowledged.append(Sent(id, (id,), UPDATE))
        self._adapter.write({"type": "session.update", "event_id": id, "session": session})

    def updated(self) -> None:
        if sent := next((sent for sent in self.unacknowledged if sent.likeness == UPDATE), None):
            self._settle(sent, None)

    def added(self, item: wire.Item) -> None:
        if item.id in self._seen:
            return
        likeness = (item.type or "", item.call_id) if item.call_id else (item.role or "", item.text)
        by_id = (sent for sent in self.unacknowledged if item.id and item.id in sent.names)
        by_likeness = (sent for sent in self.unacknowledged if sent.likeness == likeness)
        if sent := next(by_id, None) or next(by_likeness, None):
            self.echoed = True
            self.handled(self.unacknowledged[: self.unacknowledged.index(sent)])
            self._settle(sent, None)
        elif self._adapter.ready and item.role in ("user", "system") and isinstance(said := self.read(item), Message):
            id = self._adapter.new_id("in")  # another participant of the call sent it
            self._adapter.emit(ev.InputQueued(id, said), ev.InputJoined(id))
        else:
            return
        if item.id:
            self._seen.add(item.id)

    def handled(self, earlier: list[Sent]) -> None:
        """The server has got past these. An error that named nothing was about one that it did not acknowledge."""
        for sent in earlier:
            if sent in self.unacknowledged:
                self._settle(sent, self._unclaimed_errors.pop(0) if self._unclaimed_errors else None)

    def refused(self, error: common.WireError) -> bool:
        """Whether the error names one of ours."""
        sent = next((sent for sent in self.unacknowledged if error.event_id and error.event_id in sent.names), None)
        if sent:
            self._settle(sent, None if error.code == "item_create_duplicate_item_id" else error.problem)
        return sent is not None

    def suspect(self, error: Problem) -> bool:
        """Whether an error that names nothing could be about one of ours."""
        if len(self._unclaimed_errors) >= len(self.unacknowledged):
            return False
        self._unclaimed_errors.append(error)
        self._adapter.after("unclaimed error", 3, self.blame)
        return True

    def blame(self) -> None:
        self.handled(self.unacknowledged[: len(self._unclaimed_errors)])

    def read(self, item: wire.Item) -> Said | None:
        if item.type == "function_call" and item.call_id:
            return PastCall(item.call_id, item.name or "", parse_arguments(item.arguments or "") or {})
        if item.type == "function_call_output" and item.call_id:
            return ToolOutput(item.call_id, "", "ok", item.output)
        if not item.role or item.is_speech or not item.content:
            return None
        images = common.stored_images([part.image_url for part in item.content], self._adapter.link)
        return Message(item.role if item.role in ("user", "assistant") else "context", item.text, images)

    def _settle(self, sent: Sent, error: Problem | None) -> None:
        self.unacknowledged.remove(sent)
        self._seen.update(name for name in sent.names if name)
        del self._unclaimed_errors[len(self.unacknowledged) :]
        self._adapter.speech.exhausted &= error is not None or sent.likeness == UPDATE
        if not sent.seed:
            self._adapter.emit(ev.InputRejected(sent.id, error) if error else ev.InputJoined(sent.id))
        elif error:
            self._adapter.emit(
                ev.SeedTrimmed((sent.id,), f"refused: {error}"), ev.ReplyGivenUp((sent.id,), "refused", error)
            )

    def _item(self, said: Said) -> Json:
        if isinstance(said, Message):
            role = self._adapter.profile.context_role if said.role == "context" else said.role
            content = [{"type": "output_text" if role == "assistant" else "input_text", "text": said.text}]
            images = self._adapter.link.images
            pictures = [{"type": "input_image", "image_url": common.data_url(image, images)} for image in said.images]
            return {"type": "message", "role": role, "content": (content if said.text else []) + pictures}
        call_id = said.call_id
        if call_id not in self.issued_calls and len(call_id) > self._adapter.profile.call_id_chars:
            call_id = _digest("call_", call_id)  # another provider issued it
        if isinstance(said, PastCall):
            arguments = jsontext.as_text(said.arguments)
            return {"type": "function_call", "call_id": call_id, "name": said.name, "arguments": arguments}
        return {"type": "function_call_output", "call_id": call_id, "output": jsontext.as_text(said.output)}


def _digest(prefix: str, text: str) -> str:
    return prefix + hashlib.sha256(text.encode()).hexdigest()[:24]
