"""The backend's one chain of work, which takes one delegation at a time, and the client's commands to it."""

import json
from collections import deque
from dataclasses import dataclass

from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.schema import ROLE_KINDS, CallOutput, InputImage, Message, Refused
from turnlog.simulation.servers.live.stream import Stream
from turnlog.simulation.servers.live.timeline import Timeline
from turnlog.simulation.servers.truth import Call, Frame, Item, ItemKind, Response


@dataclass
class Task:
    """A delegation to the backend, or a request to continue one."""

    prompt: list[Item]
    event_id: str | None = None
    asked: bool = True
    id: str = ""  # given when it is announced
    connection: int = 0  # that asked for it
    announced: Response | None = None  # its first response, if that has been named ahead of its start


@dataclass
class Run:
    """The backend response that is being generated."""

    task: Task
    response: Response
    stream: Stream
    streaming: Call | None = None


class Chain:
    def __init__(self, line: Line, timeline: Timeline) -> None:
        self._line, self._timeline = line, timeline
        self.queue: deque[Task] = deque()
        self.task: Task | None = None
        self.run: Run | None = None
        self.continuation: Task | None = None  # accepted and not begun
        self.inbox: list[Item] = []  # texts and results that no request has taken yet
        self.calls: dict[str, Call] = {}
        self.unanswered: dict[str, Frame] = {}  # by call id, the latest frame to tell the client that it is open
        self.receipts: dict[str, Frame] = {}  # by call id, the frame that shows that its output arrived
        self.item_sizes: list[int] = []  # what counts against the cap

    @property
    def is_due(self) -> bool:
        return not (self.run or self.unanswered) and bool(self.continuation if self.task else self.queue)

    def create_item(self, item: Message | CallOutput, size: int) -> list[Item]:
        items = [self._result(item)] if isinstance(item, CallOutput) else self._parts(item)
        self._need_backend(items)
        if (cap := self._line.variant.item_cap) and (
            len(self.item_sizes) >= cap[0] or sum(self.item_sizes) + size > cap[1]
        ):
            raise Refused("response_input_buffer_full", "No room for the item.", items=items, knowable=False)
        if not isinstance(item, CallOutput) or self._answer_call(item.call_id, items):
            self.inbox += [part for part in items if part.kind in ("text", "tool_result")]
        self.item_sizes.append(size)
        return [self._line.join(part) for part in items]

    def create_response(self, event_id: str | None) -> None:
        self._need_backend([])
        if self.unanswered:
            # If the client could have known of any of these calls, it could have known of the oldest.
            oldest = next(iter(self.unanswered.values()))
            raise Refused(
                self._line.variant.barrier_code,
                f"Outputs are missing for {', '.join(self.unanswered)}.",
                warning=oldest,
            )
        if self.continuation and not any(item.kind == "text" for item in self.inbox):
            knowable = self.continuation.connection == self._line.connection  # a request has no acknowledgement
            raise Refused("response_already_requested", "It has been requested already.", knowable=knowable)
        request = Task(self.take_inbox(only="text" if self.continuation else None), event_id)
        request.connection = self._line.connection
        has_results = any(item.kind == "tool_result" for item in request.prompt)
        if self.task and has_results and (not self.run or self.run.response.calls):
            self.continuation = request
        else:
            self.queue.append(request)

    def _need_backend(self, items: list[Item]) -> None:
        if not self._timeline.backend_settings:
            raise Refused("invalid_value", "This command needs Responses delegation.", "type", items=items)

    def _result(self, item: CallOutput) -> Item:
        return self._line.new_item(
            "tool_result", item.output if isinstance(item.output, str) else json.dumps(item.output), item.call_id
        )

    def _parts(self, message: Message) -> list[Item]:
        kind = ROLE_KINDS.get(message.role, "context")
        if isinstance(message.content, str):
            return [self._line.new_item(kind, message.content)]
        return [
            self._line.new_item("image", part.image_url.rpartition("base64,")[2])
            if isinstance(part, InputImage)
            else self._line.new_item(kind, part.text)
            for part in message.content
        ]

    def _answer_call(self, call_id: str, items: list[Item]) -> bool:
        """Whether the output answers an open call; false for a repeat that is tolerated."""
        if self.unanswered.pop(call_id, None):
            return True
        call = self.calls.get(call_id)
        if call is None or call.voided:
            warning = call.voided if call else None
            raise Refused("invalid_value", f"No call {call_id} is open.", "item.call_id", items=items, warning=warning)
        if not self._line.variant.tolerates_repeated_output:
            line, receipt = self._line, self.receipts.get(call_id)
            sent_here = any(i.call_id == call_id and i.connection == line.connection for i in line.truth.items)
            message, warning = f"Call {call_id} has its output already.", None if sent_here else receipt
            knowable = sent_here or receipt is not None
            raise Refused("invalid_value", message, "item.call_id", items=items, warning=warning, knowable=knowable)
        return False

    def take_inbox(self, only: ItemKind | None) -> list[Item]:
        taken = [item for item in self.inbox if only in (None, item.kind)]
        self.inbox = [item for item in self.inbox if item not in taken]
        return taken
