"""What we put into the conversation, and whether it arrived.

An item or an update is *unacknowledged* until it is settled as joined or refused. OpenAI's servers keep the id that we
give an item and name our event id in an error. Gateways may do neither, so there are two weaker signs:

- An echo with the same role and text, or the same call id, is the item's acknowledgement.
- A server handles frames in order. Once it has dealt with a later one it has *passed* the earlier ones, and those that
  it never acknowledged have joined, unless an error that named nothing came in between.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from turnlog.adapters import common
from turnlog.adapters.realtime import wire
from turnlog.adapters.realtime.port import Port
from turnlog.core import jsontext, wording
from turnlog.core.calls import parse_arguments
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json, Message, PastCall, Problem, Said, ToolOutput

UNNAMED_ERROR_SECONDS = 3  # how long a later frame has to show what an error that names nothing was not about
_UPDATE = ("update", "")
_SHORTENED = "item_cut"  # begins the id of an item that stands in for another, and so is no news in a capture


@dataclass(slots=True, eq=False)
class Sent:
    id: str  # empty for a probe
    names: tuple[str | None, ...]  # its item id and event id
    content_key: tuple[str, str]  # to know it by where a gateway, or another client, uses no ids
    seed: bool = False
    doubted: bool = False


class Items:
    def __init__(self, port: Port) -> None:
        self._port = port
        self.unacknowledged: list[Sent] = []
        self.acknowledges = False  # this server has acknowledged an item of ours
        self.speech_is_last = False  # committed speech, and no item since
        self._unnamed_errors: list[tuple[Problem, Callable[[], None]]] = []
        self._seen: set[str] = set()
        self._sends: Counter[str] = Counter()
        self._seeded_replies: dict[str, tuple[str, int]] = {}  # by response, its item's id and the length of its text

    def send(self, id: str, said: Said, *, seed: bool = False) -> None:
        if isinstance(said, Message) and said.role == "context" and self._port.profile.context_role == "user":
            said = Message("user", wording.as_note(said))
        item = self._item(said)
        key = (item["role"], said.text) if isinstance(said, Message) else (item["type"], item["call_id"])
        name = self.create(id, item, key, seed=seed)
        if seed and key[0] == "assistant" and self._port.profile.truncate:
            self._seeded_replies[id] = (name, len(key[1]))

    def shorten(self, id: str, heard: str) -> None:
        """Only audio can be truncated, so a reply that was seeded as text is replaced."""
        old, length = self._seeded_replies.get(id, ("", 0))
        if len(heard) >= length:
            return
        self._seeded_replies[id] = (name := _digest(_SHORTENED, old), len(heard))
        if heard:
            item = {"id": name, **self._item(Message("assistant", heard))}
            self.unacknowledged.append(Sent(id, (name,), ("assistant", heard), seed=True))
            self._port.write(
                {"type": "conversation.item.create", "event_id": name, "previous_item_id": old, "item": item}
            )
        self._port.write({"type": "conversation.item.delete", "item_id": old})

    def create(self, id: str, item: Json, content_key: tuple[str, str], *, seed: bool = False) -> str:
        self._sends[id] += 1
        # The same input gets the same item id on every connection, so that an attached call can spot a repeat.
        link = self._port.link
        name = _digest("item_", f"{link.tag}{link.past.crash_before.get(id, '')} {id} {seed} {self._sends[id]}")
        self.unacknowledged.append(Sent(id, self._port.followed_names or (name,), content_key, seed))
        self._port.write({"type": "conversation.item.create", "event_id": name, "item": {"id": name, **item}})
        return name

    def update(self, id: str, session: Json) -> None:
        self.unacknowledged.append(Sent(id, (id,), _UPDATE))
        self._port.write({"type": "session.update", "event_id": id, "session": session})

    def probe(self, session: Json) -> None:
        self.unacknowledged.append(Sent("", (name := self._port.new_id("probe"),), _UPDATE))
        self._port.write({"type": "session.update", "event_id": name, "session": session})

    def updated(self) -> None:
        if sent := next((sent for sent in self.unacknowledged if sent.content_key == _UPDATE), None):
            self._settle(sent, None)

    def added(self, item: wire.Item) -> None:
        if item.id in self._seen:
            return
        content_key = (item.type or "", item.call_id) if item.call_id else (item.role or "", item.text)
        by_id = (sent for sent in self.unacknowledged if item.id and item.id in sent.names)
        by_content = (sent for sent in self.unacknowledged if sent.content_key == content_key)
        if sent := next(by_id, None) or next(by_content, None):
            self.acknowledges = True
            self.passed(self.unacknowledged[: self.unacknowledged.index(sent)])
            self._settle(sent, None)
        elif self._port.ready and item.role in ("user", "system") and isinstance(said := self.read(item), Message):
            id = self._port.new_id("in")  # another participant of the call sent it
            self._port.emit(ev.InputQueued(id, said), ev.InputJoined(id))
        else:
            return
        if item.id:
            self._seen.add(item.id)

    def passed(self, earlier: list[Sent]) -> None:
        for sent in earlier:
            if sent in self.unacknowledged:
                self._settle(sent, self._unnamed_errors.pop(0)[0] if self._unnamed_errors else None)

    def put_off(self, earlier: list[Sent]) -> list[Sent]:
        """The messages that a response may have overtaken. Each is doubted once, since it may never be acknowledged."""
        late = [sent for sent in earlier if sent in self.unacknowledged and sent.content_key[0] == "user"]
        late = [sent for sent in late if not (sent.doubted or self._unnamed_errors)]
        for sent in late:
            sent.doubted = True
        return late

    def refused(self, error: common.WireError) -> bool:
        """Whether the error names one of ours."""
        sent = next((sent for sent in self.unacknowledged if error.event_id and error.event_id in sent.names), None)
        if sent:
            self._settle(sent, error.problem)
        return sent is not None

    def note_unnamed_error(self, error: Problem, otherwise: Callable[[], None]) -> bool:
        """Whether it could be about one of ours. If so, `otherwise` is called once all have joined after all."""
        if len(self._unnamed_errors) >= len(self.unacknowledged):
            return False
        self._unnamed_errors.append((error, otherwise))
        self._port.after_silence("unnamed error", UNNAMED_ERROR_SECONDS, self.settle_unnamed_errors)
        return True

    @property
    def error_fits_only_the_oldest(self) -> bool:
        """One about an item. There is no other, or a message that had been taken would have been acknowledged first."""
        items = [sent for sent in self.unacknowledged if sent.content_key != _UPDATE]
        if not items or items[0] is not self.unacknowledged[0]:
            return False
        is_overdue = self.acknowledges and items[0].content_key[0] == "user" and len(self._unnamed_errors) == 1
        return len(items) == 1 or is_overdue

    def make_room_for_error(self, *, is_item: bool) -> None:
        """Errors come in order, so if this is one too many for our items, the first was about something else."""
        places = (n for n, sent in enumerate(self.unacknowledged, 1) if not (is_item and sent.content_key == _UPDATE))
        if self._unnamed_errors and len(self._unnamed_errors) >= max(places, default=0):
            self._unnamed_errors.pop(0)[1]()

    def settle_unnamed_errors(self) -> None:
        self.passed(self.unacknowledged[: len(self._unnamed_errors)])

    def read(self, item: wire.Item) -> Said | None:
        if item.type == "function_call" and item.call_id:
            return PastCall(item.call_id, item.name or "", parse_arguments(item.arguments or "") or {})
        if item.type == "function_call_output" and item.call_id:
            return ToolOutput(item.call_id, "", "ok", item.output)
        if not item.role or item.is_speech or not item.content or (item.id or "").startswith(_SHORTENED):
            return None
        images = common.stored_images([part.image_url for part in item.content], self._port.link)
        return Message(item.role if item.role in ("user", "assistant") else "context", item.text, images)

    def _settle(self, sent: Sent, error: Problem | None) -> None:
        error = None if error and error.code == "item_create_duplicate_item_id" else error  # an attached call has it
        self.unacknowledged.remove(sent)
        self._seen.update(name for name in sent.names if name)
        while len(self._unnamed_errors) > len(self.unacknowledged):
            self._unnamed_errors.pop()[1]()
        self.speech_is_last &= error is not None or sent.content_key == _UPDATE
        if not sent.id:
            return
        if not sent.seed:
            self._port.emit(ev.InputRejected(sent.id, error) if error else ev.InputJoined(sent.id))
        elif error:
            causes = tuple(cause for cause, id in self._port.link.owed().items() if id == sent.id) or (sent.id,)
            self._port.emit(ev.SeedTrimmed((sent.id,), f"refused: {error}"), ev.ReplyGivenUp(causes, "refused", error))

    def _item(self, said: Said) -> Json:
        if isinstance(said, Message):
            role = self._port.profile.context_role if said.role == "context" else said.role
            content = [{"type": "output_text" if role == "assistant" else "input_text", "text": said.text}]
            images = self._port.link.images
            pictures = [{"type": "input_image", "image_url": common.data_url(image, images)} for image in said.images]
            return {"type": "message", "role": role, "content": (content if said.text else []) + pictures}
        call_id = said.call_id
        if call_id not in self._port.issued_calls and len(call_id) > self._port.profile.call_id_chars:
            call_id = _digest("call_", call_id)  # another provider issued it
        if isinstance(said, PastCall):
            arguments = jsontext.as_text(said.arguments)
            return {"type": "function_call", "call_id": call_id, "name": said.name, "arguments": arguments}
        return {"type": "function_call_output", "call_id": call_id, "output": jsontext.as_text(said.output)}


def _digest(prefix: str, text: str) -> str:
    return prefix + hashlib.sha256(text.encode()).hexdigest()[:24]
