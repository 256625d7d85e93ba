"""Assembles the tool calls of one response from streamed fragments.

A fragment belongs to the call with its call id or item id. Failing that it belongs to the one open call that it
does not contradict, preferring those with its index. If that leaves several, all of them are rejected: a call
that might hold another's arguments must never run.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from turnlog.core import jsontext, limits
from turnlog.core.errors import LimitError
from turnlog.core.log.events import ArgumentsStreamed, CallAssembled, CallRejected, Event
from turnlog.core.log.values import Json, Problem

_AMBIGUOUS = Problem("call_ambiguous", "a fragment fits more than one call, or contradicts its call")


class Ref(NamedTuple):
    """Whatever a frame says about which call it means."""

    call_id: str | None = None
    item_id: str | None = None
    position: int | None = None  # the provider's output index


@dataclass(eq=False)
class _Call:
    number: int
    ref: Ref = field(default_factory=Ref)
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    size: int = 0
    open: bool = True  # a rejected call stays open, so that its later fragments cannot land in another
    decided: bool = False
    problem: Problem | None = None
    may_lack_a_piece: bool = False


def parse_arguments(text: str) -> Json | None:
    """The arguments, if they are one whole JSON object within the limits."""
    if len(text) > limits.TEXT_CHARS:
        return None
    try:
        value = jsontext.decode(jsontext.ANY, text.encode())
    except jsontext.Malformed:
        return None
    return value if isinstance(value, dict) and not jsontext.too_deep(value) else None


class CallAssembler:
    def __init__(self, response_id: str) -> None:
        self._response_id = response_id
        self._calls: list[_Call] = []
        self._other_items: set[str | int | None] = set()  # their ids and indexes
        self._reported_ids: set[str | None] = set()

    def note_other_item(self, ref: Ref) -> None:
        """An item of another kind, whose fragments are no concern of ours."""
        self._other_items.update(part for part in ref if part not in (None, ""))

    def open(self, ref: Ref, name: str | None) -> list[Event]:
        return self._resolve(self._with_id(ref) or [self._new()], ref, name)[1]

    def extend(self, ref: Ref, text: str) -> list[Event]:
        call, events = self._resolve(self._owners(ref), ref, None)
        if call is None:
            return events
        call.size += len(text)
        if call.size > limits.TEXT_CHARS:
            return self._reject(call, Problem("arguments_too_large", f"over {limits.TEXT_CHARS} characters"))
        call.pieces.append(text)
        return [ArgumentsStreamed(self._response_id, text, call.number, call.ref.call_id, call.name)]

    def restate(self, ref: Ref, name: str | None, arguments: str | None) -> list[Event]:
        """The provider gives the arguments whole. It also does so for a call that was cut off."""
        call, events = self._resolve(self._owners(ref), ref, name)
        if call and arguments:
            call.pieces, call.may_lack_a_piece = [arguments], False
        return events

    def close(self, ref: Ref, name: str | None, arguments: str | None, *, completed: bool) -> list[Event]:
        owners = self._owners(ref)
        call, events = self._resolve(owners, ref, name)
        if _fits(owners, ref, name):
            owners[0].open = False
        if call is None:
            if owners and ref.call_id and ref.call_id not in self._reported_ids:
                # Its call was rejected before this id was known, and the provider wants an output for the id.
                events.append(self._rejection(owners[0].problem or _AMBIGUOUS, ref.call_id, name, None))
            return events
        if arguments:
            call.pieces = [arguments]
        elif call.may_lack_a_piece:
            call.pieces = []
            return self._reject(call, Problem("malformed_frame", "an unreadable frame may have held a part of it"))
        if not completed:
            return self._reject(call, Problem("call_cut_off", "the provider did not complete the call"))
        if not call.ref.call_id or not call.name:
            return self._reject(call, Problem("call_unnamed", "the call has no id or no name"))
        if (parsed := parse_arguments("".join(call.pieces))) is None:
            return self._reject(call, Problem("arguments_malformed", "the arguments are not one whole JSON object"))
        call.decided = True
        self._reported_ids.add(call.ref.call_id)
        return [CallAssembled(self._response_id, call.ref.call_id, call.name, parsed)]

    def note_gap(self) -> None:
        """A frame was unreadable. What is left of an open call's fragments might still parse, as another call."""
        for call in self._calls:
            call.may_lack_a_piece = True

    def finish(self, why: str) -> list[Event]:
        """The response is over, so calls that are still open were cut off."""
        return [event for call in self._calls for event in self._reject(call, Problem("call_cut_off", why))]

    def __len__(self) -> int:
        return len(self._calls)

    def _new(self) -> _Call:
        if len(self._calls) >= limits.OPEN_CALLS:
            raise LimitError(f"The provider made more than {limits.OPEN_CALLS} tool calls in one response.")
        self._calls.append(_Call(len(self._calls)))
        return self._calls[-1]

    def _with_id(self, ref: Ref) -> list[_Call]:
        return [call for call in self._calls if any(a and a == b for a, b in zip(ref[:2], call.ref[:2], strict=True))]

    def _owners(self, ref: Ref) -> list[_Call]:
        if known := self._with_id(ref):
            return known
        if ref.item_id in self._other_items or ref.call_id in self._other_items:
            return []
        possible = [call for call in self._calls if not _ids_differ(call.ref, ref)]
        if ref.position is None:
            return [call for call in possible if call.open] or [self._new()]
        indexed = [call for call in possible if call.ref.position == ref.position]
        if still_open := [call for call in indexed if call.open]:
            return still_open
        if ref.position in self._other_items and not (ref.call_id or ref.item_id):
            return []
        # A closed call's index may be on a late frame of its own, or be in use again.
        return indexed + [call for call in possible if call.open and call.ref.position is None] or [self._new()]

    def _resolve(self, owners: list[_Call], ref: Ref, name: str | None) -> tuple[_Call | None, list[Event]]:
        """The undecided call that a fragment belongs to, or else the rejections that the fragment causes."""
        if not _fits(owners, ref, name):
            return None, [event for call in owners for event in self._reject(call, _AMBIGUOUS)]
        call = owners[0]
        position = ref.position if call.ref.position is None else call.ref.position
        call.ref = Ref(call.ref.call_id or ref.call_id, call.ref.item_id or ref.item_id, position)
        call.name = call.name or name
        return None if call.decided else call, []

    def _reject(self, call: _Call, problem: Problem) -> list[Event]:
        if call.decided:
            return []
        call.decided, call.problem = True, problem
        return [self._rejection(problem, call.ref.call_id, call.name, parse_arguments("".join(call.pieces)))]

    def _rejection(self, problem: Problem, call_id: str | None, name: str | None, arguments: Json | None) -> Event:
        self._reported_ids.add(call_id)
        return CallRejected(self._response_id, problem, call_id, name, arguments)


def _fits(owners: list[_Call], ref: Ref, name: str | None) -> bool:
    return len(owners) == 1 and not _ids_differ(owners[0].ref, ref) and not _differ(owners[0].name, name)


def _differ(one: str | None, other: str | None) -> bool:
    return bool(one and other and one != other)


def _ids_differ(one: Ref, other: Ref) -> bool:
    return _differ(one.call_id, other.call_id) or _differ(one.item_id, other.item_id)
