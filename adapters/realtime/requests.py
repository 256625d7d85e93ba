"""Our requests for a reply, and which response belongs to which.

A request is outstanding until one of these happens:

- A response *claims* it: by the name in its metadata, or by order where a gateway strips metadata.
- The server is *busy* with another response. The request lapses, and the engine asks again when that has ended.
  OpenAI never queues a request, and its refusal can come after the other response's end (recorded: 0.85 s after).
- It is *refused*. Its wait ends, unless the reason is a rate limit or an overload that is worth waiting out.

An error need not name the request, so one that names nothing counts only if no response follows it.
"""

import math
from dataclasses import dataclass

from turnlog.adapters.overloads import Overloads
from turnlog.adapters.realtime.errors import hinted_seconds
from turnlog.adapters.realtime.items import UNNAMED_ERROR_SECONDS, Items, Sent
from turnlog.adapters.realtime.port import Port
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json, Problem

METADATA_KEY = "turnlog_request"
_NAME_PREFIX = "ask"
SPEECH_START_SECONDS = 0.25
_MOST_REFUSALS = 5  # in a row, with no response in sight that would explain them


@dataclass(slots=True, eq=False)
class Request:
    name: str | None
    causes: ev.Causes
    follows: list[Sent]  # unacknowledged when it was sent; its response shows that the server got past them
    amid_speech: bool = False  # then speech-to-speech puts items off until after its next response (its source)
    is_directed: bool = False  # it has instructions of its own, and answers nothing else
    raced: bool = False  # another response began after it was sent
    suspected: bool = False  # an error that names nothing may have been its refusal
    unseen: ev.Causes = ()  # the messages that were put off

    @property
    def answered(self) -> ev.Causes:
        return tuple(cause for cause in self.causes if cause not in self.unseen)


class Requests:
    def __init__(self, port: Port, items: Items) -> None:
        self._port, self._items = port, items
        self.outstanding: list[Request] = []
        self._names_return = False  # this server echoes our metadata, so a response without it is not ours
        self._guessed: Request | None = None  # the last to be claimed by order; its own response may be still to come
        self._to_retry: ev.Causes = ()  # speech whose reply failed, and is to be asked for after a wait
        self._refusals = 0  # in a row
        self._overloads = Overloads(port)
        self._busy_until = self._overloaded_until = self._speech_due_until = -math.inf

    @property
    def paused(self) -> bool:
        return self._port.clock.now < max(self._busy_until, self._overloaded_until, self._speech_due_until)

    @property
    def is_ahead_of_items(self) -> bool:
        """The oldest went before every item that is still unacknowledged."""
        return bool(self.outstanding) and {*self.outstanding[0].follows}.isdisjoint(self._items.unacknowledged)

    def send(self, causes: ev.Causes, settings: Json | None = None, *, amid_speech: bool = False) -> None:
        port, self._to_retry = self._port, ()
        name = port.new_id(f"{_NAME_PREFIX}{port.link.tag}")
        known_as = port.followed_names[0] if port.followed_names else name
        follows, is_directed = self._items.unacknowledged.copy(), "instructions" in (settings or {})
        self.outstanding.append(Request(known_as, causes, follows, amid_speech, is_directed))
        response = {
            "metadata": {METADATA_KEY: name},
            **({"tool_choice": "none"} if port.link.rounds.must_answer() else {}),
            **(settings or {}),
        }
        port.write({"type": "response.create", "event_id": name, "response": response})

    def named(self, name: object) -> Request | None:
        return next((request for request in self.outstanding if name and request.name == name), None)

    def blamed_by(self, name: str | None) -> Request | None:
        """A refusal that names no request of ours, past or present, is taken for the oldest one's."""
        is_ours = (name or "").startswith(_NAME_PREFIX)
        return self.named(name) or (None if is_ours else next(iter(self.outstanding), None))

    def claim_by_name(self, metadata: Json | None) -> Request | None:
        name = (metadata or {}).get(METADATA_KEY)
        was_guessed = name and self._guessed and self._guessed.name == name
        request = self._guessed if was_guessed else self.named(name)
        if request:
            self._names_return = True
            return self._claim(request)
        return None

    def claim_by_order(self, metadata: Json | None, *, in_doubt: bool, start_was_read: bool) -> Request | None:
        """One that may be the provider's own does not show that the items ahead of the request have arrived."""
        could_be_ours = self._port.following or not ((self._names_return and start_was_read) or metadata)
        if not (self.outstanding and could_be_ours):
            return None
        self._guessed = self._claim(self.outstanding[0], in_doubt)
        return self._guessed

    def expect_speech(self) -> None:
        """A response was cut for speech whose start is yet to be read, and a request would talk over that."""
        self._speech_due_until = self._port.wake_in("speech due", SPEECH_START_SECONDS)

    def speech_began(self) -> None:
        """Word of it may have crossed a request on the wire."""
        self._speech_due_until = -math.inf
        for request in self.outstanding:
            request.amid_speech = True

    def response_began(self) -> None:
        for request in self.outstanding:
            request.raced = True

    def response_ended(self, status: str) -> None:
        self._busy_until, self._refusals = -math.inf, 0
        if status != "failed":
            self._overloads.in_a_row = 0

    def abandon(self) -> None:
        self.outstanding.clear()
        self._refusals = 0

    def busy(self, request: Request, error: Problem, *, explained: bool) -> None:
        """`explained`: the provider owes a reply to speech, and may be at work on it with no frame to say so."""
        self._refusals = 0 if request.raced else self._refusals + 1
        if self._refusals > _MOST_REFUSALS and not explained:
            self.refuse(request, error)
            return
        self._forget(request)
        self._port.emit(ev.RequestLapsed(request.causes, error.code))
        if self._refusals:
            self._busy_until = self._port.wake_in("busy", 0.1 * 2 ** min(self._refusals, _MOST_REFUSALS))

    def refuse(self, request: Request, error: Problem) -> None:
        self._forget(request)
        self._refusals = 0
        self._items.settle_unnamed_errors()
        if not self.ask_again(request.causes, error):
            self._port.emit(ev.ReplyGivenUp(request.causes, "refused", error))

    def ask_again(self, causes: ev.Causes, error: Problem) -> bool:
        """Whether these will be asked for once more: here after a wait, or of the next model of a failover list."""
        wait = self._overloads.wait_after(error, hinted_seconds(error)) if not self._port.following else None
        if wait is not None and wait < math.inf:
            self._overloaded_until = self._port.wake_in("overloaded", wait)
            self._to_retry = tuple(cause for cause in causes if cause.startswith("turn_"))
            self._port.emit(ev.RequestLapsed(causes, error.code))
        return wait is not None

    def with_retries(self, causes: ev.Causes) -> ev.Causes:
        """A response that begins during the wait answers that speech too."""
        retries, self._to_retry = self._to_retry, ()
        return tuple(dict.fromkeys((*causes, *(cause for cause in retries if cause in self._port.link.owed()))))

    def suspect(self, request: Request | None, error: Problem) -> None:
        """It was the oldest when an error came that names nothing."""
        if request and request in self.outstanding:
            request.suspected = True
            self._port.after(request, UNNAMED_ERROR_SECONDS, lambda: self.refuse(request, error))

    def _claim(self, request: Request, in_doubt: bool = False) -> Request:
        self._forget(request)
        self._refusals = 0
        if not request.is_directed:
            request.causes = self.with_retries(request.causes)
        put_off = self._items.put_off(request.follows) if request.amid_speech else []
        self._items.passed([sent for sent in request.follows if not (in_doubt or sent in put_off)])
        request.unseen = tuple(sent.id for sent in put_off if sent.id in request.causes)
        if request.unseen:
            self._port.emit(ev.RequestLapsed(request.unseen, "the provider put the message off"))
        return request

    def _forget(self, request: Request) -> None:
        self._port.stop_timer(request)
        if request in self.outstanding:
            self.outstanding.remove(request)
