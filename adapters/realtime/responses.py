"""Responses by id: their text, audio, calls, bills and ends.

    open ─► ended ─► forgotten, once too old to be playing

The newest open response is the *active* one. Several can be open, because the end of a cancelled one may follow the
next one's start (reported of OpenAI), or never come (recorded of xAI). Any frame that names an unknown response starts
it, and frames for one that has ended add only its bill, a cut, or a hosted call's result.

What a response answers is decided at its start, by the best evidence: our name in its metadata, then speech that the
provider answers by itself, then the order of our requests. The last is a guess, which a refusal or a name can undo.
A response of ours that begins behind a commit answers that speech too, or the caller would be answered twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from turnlog.adapters import common
from turnlog.adapters.realtime import wire
from turnlog.adapters.realtime.hosted import HostedCalls
from turnlog.adapters.realtime.port import Port
from turnlog.adapters.realtime.requests import SPEECH_START_SECONDS, Request, Requests
from turnlog.core import limits
from turnlog.core.adapter import AudioReceived, BargedIn, Ending, Failed, RemotePlayback
from turnlog.core.audio.pace import most_said, outruns
from turnlog.core.calls import CallAssembler, Ref
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json, Problem

_NO_CALLS = CallAssembler("")  # shared by the responses that have ended, which nothing is added to
_LATE_END_SECONDS = 5  # a response's end can follow the next one's start, or never come
_STATUSES = {"cancelled": "interrupted", "incomplete": "incomplete", "failed": "failed"}
_NO_AUDIO = Problem("no_audio", "the provider answered in text alone, so the caller heard nothing")


@dataclass(slots=True, eq=False)
class _Response:
    id: str
    wire_id: str | None
    calls: CallAssembler
    began_at: float
    answers: ev.Causes = ()
    guessed: Request | None = None  # taken for ours with no proof
    otherwise: ev.Causes = ()  # what it answers if that guess is wrong
    inferred: bool = False  # the provider had something else to answer unasked, or a hosted call that it may not
    texts: dict[tuple[str | None, int], tuple[int, list[str]]] = field(default_factory=dict)
    audio: dict[str | None, int] = field(default_factory=dict)  # bytes by item
    items: dict[str | None, wire.Item | None] = field(default_factory=dict)  # only hosted calls are kept whole
    heard: dict[str | None, int] | None = None  # by item, the milliseconds before the cut
    truncated: dict[str | None, int] = field(default_factory=dict)  # by item, the bytes that it had by then
    start_is_known: bool = False  # of its playback, on an attached call; else the provider's cut corrects ours
    cancelled: bool = False
    barged_in: bool = False
    is_empty: bool = False  # its end has been read, and waits for the speech that may have cut it
    given_up: bool = False  # by us, while the provider is still at work on it


class SpeechHooks(NamedTuple):
    take_expected_reply: Callable[[], ev.Causes | None]
    take_committed_speech: Callable[[], ev.Causes]
    response_ended: Callable[[str], None]
    may_start_a_reply: Callable[[], bool]
    commit_is_unheard: Callable[[], bool]


class Responses:
    def __init__(self, port: Port, requests: Requests, hosted: HostedCalls, speech: SpeechHooks) -> None:
        self._port, self._requests, self._hosted, self._speech = port, requests, hosted, speech
        self._open: dict[str | None, _Response] = {}
        self._recent: dict[str, _Response] = {}  # may still be playing, and so be cut
        self._ids: dict[str | None, str] = {}
        self._billed: set[str] = set()
        self._may_owe_more = False  # the last reply was taken to answer two things, which may get one each
        self.active: _Response | None = None
        self.overdue: ev.Causes = ()  # of an expected reply that did not begin in time, and may only be slow

    # Starts and ends

    def created(self, frame: wire.Frame) -> None:
        if frame.response and frame.response.id not in self._ids:
            self._start(frame.response)

    def _start(self, announced: wire.Response, *, start_was_read: bool = True) -> _Response:
        port, id = self._port, self._port.fresh_id(announced.id or self._port.new_id("resp"))
        response = _Response(id, announced.id, CallAssembler(id), port.clock.now)
        self._end_empty()
        self._attribute(response, announced.metadata, start_was_read)
        self._requests.response_began()
        for late in [each for each in self._recent.values() if each.given_up]:
            self._truncate_given_up(late)  # its end may never come
        if earlier := self.active:
            port.after(earlier, _LATE_END_SECONDS, lambda: self._end(earlier, "interrupted", inferred=True))
        self.active = self._open[announced.id] = self._recent[id] = response
        while len(self._recent) > limits.OPEN_RESPONSES and not self._oldest_may_be_playing():
            del self._recent[next(iter(self._recent))]
        if announced.id:
            self._ids[announced.id] = id
        port.emit(ev.ResponseStarted(id, response.answers, guessed=response.answers if response.inferred else ()))
        return response

    def _oldest_may_be_playing(self) -> bool:
        recent = [*self._recent.values()]
        queued_ms = self._length_of(sum(sum(each.audio.values()) for each in recent if each.heard is None))
        return len(recent) <= limits.UNPLAYED_RESPONSES and self._port.clock.now < recent[0].began_at + queued_ms / 1000

    def _attribute(self, response: _Response, metadata: Json | None, start_was_read: bool) -> None:
        response.otherwise, self.overdue = () if metadata else self.overdue, ()
        may_owe_more, self._may_owe_more = self._may_owe_more, False
        is_late = response.otherwise and self._speech.commit_is_unheard()
        if request := self._requests.claim_by_name(metadata):
            speech = () if request.is_directed else self._speech.take_committed_speech()
            further = (cause for cause in speech if cause not in request.causes and cause not in self._hosted)
            response.answers = (*request.answered, *further)
        elif not (metadata or is_late) and (expected := self._speech.take_expected_reply()) is not None:
            response.answers = self._requests.with_retries(expected)
            response.inferred = any(cause in self._hosted for cause in expected)
            self._may_owe_more = response.inferred and len(expected) > 1
        else:
            may_replace = self.active and self._port.profile.eager_turns  # an early reply, whose end is late
            may_be_unasked = bool(response.otherwise or may_owe_more or may_replace or self._speech.may_start_a_reply())
            response.guessed = self._requests.claim_by_order(
                metadata, in_doubt=may_be_unasked, start_was_read=start_was_read
            )
            response.answers = response.guessed.answered if response.guessed else response.otherwise
            response.inferred = response.guessed is not None and (may_be_unasked or response.guessed.suspected)

    def _find(self, wire_id: str | None) -> _Response | None:
        if response := self._open.get(wire_id):
            return response
        if wire_id is None:
            return self.active
        return None if wire_id in self._ids else self._start(wire.Response(wire_id), start_was_read=False)

    def _given_up(self, wire_id: str | None) -> _Response | None:
        response = self._recent.get(self._ids.get(wire_id, ""))
        return response if response and response.given_up else None

    def _truncate_given_up(self, late: _Response) -> None:
        """The provider has stopped work on it."""
        late.given_up, late.truncated = False, {}
        self._send_truncates(late)

    def done(self, frame: wire.Frame) -> None:
        done = frame.response or wire.Response()
        wire_id = done.id or frame.response_id
        response = self._find(wire_id)
        if id := response.id if response else self._ids.get(wire_id):
            self._bill(id, frame.usage or done.usage)
        if response is None:
            if late := self._given_up(wire_id):
                self._truncate_given_up(late)
                self._requests.response_ended("failed")
            return
        if response.is_empty:
            return  # a repeat
        for index, item in enumerate(done.output or ()):
            self._item_done(response, item, index, done.status, in_output=True)
        details = done.status_details if isinstance(done.status_details, wire.StatusDetails) else wire.StatusDetails()
        status, error = _STATUSES.get(done.status or "", "completed"), None
        may_be_cut = self._port.profile.eager_turns and done.output == [] and status == "completed"
        has_output = response.texts or response.audio or len(response.calls)
        if status in ("failed", "incomplete"):
            error = details.error.problem if details.error else Problem(details.reason or f"response_{status}")
        elif details.reason == "tool_calls" and not len(response.calls):
            status, error = "failed", Problem("calls_missing", "the response ended in tool calls, but has none")
        elif may_be_cut and has_output:
            status = "interrupted"  # how xAI reports a barge-in
        elif status == "completed" and response.texts and not response.audio and self._port.expects_audio:
            error = _NO_AUDIO  # reported of OpenAI's older models, after a seed that has the assistant's text
        precedes_speech = response is self.active and not response.barged_in
        if precedes_speech and details.reason == "turn_detected":
            self.barge_in()  # speech-to-speech sends this first; by `speech_started` nothing is open to cut
        if precedes_speech and (response.barged_in or (may_be_cut and self._port.setup.turn_detection)):
            self._requests.expect_speech()
            if status == "completed":  # it has nothing, and only what follows shows whether it was cut
                response.is_empty = response.cancelled = True
                self._port.after(response, SPEECH_START_SECONDS, self._end_empty)
                return
        untried = not (response.texts or response.audio or response.items or response.cancelled)
        again = error and untried and self._requests.ask_again((response.id, *response.answers), error)
        self._end(response, status, error, final=not again)
        if details.error and details.error.fatal:
            self._port.emit(Failed(Ending("provider_error", error, "give_up")))

    def _end_empty(self, status: str = "completed") -> None:
        if self.active and self.active.is_empty:
            self._end(self.active, status, inferred=True)

    def _end(
        self,
        response: _Response,
        status: str,
        error: Problem | None = None,
        *,
        inferred: bool = False,
        final: bool = True,
    ) -> None:
        port = self._port
        port.stop_timer(response)
        self._open.pop(response.wire_id, None)
        if self.active is response:
            self.active = None
        port.emit(*response.calls.finish(f"the response ended as {error.code if error else status}"))
        port.emit(ev.ResponseEnded(response.id, status, response.answers, final, inferred or response.inferred, error))
        response.items |= dict.fromkeys(item_id for item_id, _ in response.texts)
        response.texts, response.calls = {}, _NO_CALLS
        self._send_truncates(response)
        if status == "interrupted":
            self._hosted.interrupted(response.id)
        self._requests.response_ended(status)
        self._speech.response_ended(status)

    def drop_premature(self, turn_id: str) -> list[str]:
        """The user went on after a reply to them had begun. It will never end; its causes pass to the next."""
        if not (response := self.active):
            return []
        # One that answers nothing, only a reply like itself, or a request by a doubtful guess, is to this turn too.
        has_no_other_cause = all(cause in self._recent for cause in response.answers)
        if not (turn_id in response.answers or has_no_other_cause or (response.guessed and response.inferred)):
            return []
        self._end(response, "interrupted", inferred=True, final=False)
        return [*response.answers, response.id]  # it is owed by its own id if its turn has timed out

    def retract_guess(self, name: str | None) -> Request | None:
        """A refusal shows that a response that was taken for ours is the provider's own."""
        for response in self._open.values():
            if (request := response.guessed) and name in (None, request.name):
                response.guessed, response.answers, request.raced = None, response.otherwise, True
                return request
        return None

    def explains_late_refusal(self, error: Problem) -> bool:
        """It names a response that is over, and was only guessed to be ours. So it is not the next request's."""
        for response in self._recent.values():
            is_named = response.wire_id and response.wire_id not in self._open and response.wire_id in error.message
            if is_named and response.guessed and response.inferred:
                response.guessed = None
                return True
        return False

    def abandon(self, error: Problem) -> None:
        for response in list(self._open.values()):
            self.cancel(response.id)
            response.given_up = True
            self._end(response, "failed", error, inferred=True)

    def close(self) -> None:
        self._end_empty()
        for earlier in [response for response in self._open.values() if response is not self.active]:
            self._end(earlier, "interrupted", inferred=True)  # a later one has shown that it was over
        for response in self._open.values():
            self._port.emit(*response.calls.finish("the connection ended"))
            self._take_back_unspoken(response)

    def _take_back_unspoken(self, response: _Response) -> None:
        """Words come ahead of their audio (recorded), and no more of that will. A capture may only lack it."""
        for (item_id, _), (part, pieces) in () if self._port.following else response.texts.items():
            text, ms = "".join(pieces), self._length_of(response.audio.get(item_id, 0))
            if ms and outruns(text, ms):
                self._port.emit(ev.TextRevised(response.id, most_said(text, ms), part))

    def _bill(self, id: str, bill: wire.Bill | None) -> None:
        if bill is None or bill == wire.Bill() or id in self._billed:
            return
        self._billed.add(id)
        running_total = bill.billable_audio_seconds or 0.0  # xAI's, for the whole conversation
        seconds = max(0.0, running_total - self._port.link.past.metered_seconds)
        self._port.emit(ev.UsageReported(bill.for_response(seconds), id))

    # Content

    def audio(self, frame: wire.Frame) -> None:
        data = common.from_base64(frame.delta or "")
        if response := self._find(frame.response_id):
            response.audio[frame.item_id] = response.audio.get(frame.item_id, 0) + len(data)
            self._port.events.append(AudioReceived(response.id, data))
        elif late := self._given_up(frame.response_id):  # nobody hears this, so it is truncated at its end
            if late.heard is None:
                late.heard = {item_id: self._length_of(size) for item_id, size in late.audio.items()}
            late.audio[frame.item_id] = late.audio.get(frame.item_id, 0) + len(data)

    def text(self, frame: wire.Frame) -> None:
        if frame.delta and (response := self._find(frame.response_id)):
            if self._port.setup.call_id and not (response.texts or response.cancelled or response.barged_in):
                self._port.emit(RemotePlayback(response.id, "buffered"))
            key = (frame.item_id, frame.content_index or 0)
            part, pieces = response.texts.setdefault(key, (len(response.texts), []))
            pieces.append(frame.delta)
            self._port.events.append(ev.TextGenerated(response.id, frame.delta, part))

    def text_done(self, frame: wire.Frame) -> None:
        if response := self._find(frame.response_id):
            self._whole_text(response, (frame.item_id, frame.content_index or 0), frame.text or frame.transcript)

    def _whole_text(self, response: _Response, key: tuple[str | None, int], text: str | None) -> None:
        if not text:
            return
        if key not in response.texts and (None, key[1]) in response.texts:
            key = (None, key[1])  # its deltas named no item
        part, pieces = response.texts.setdefault(key, (len(response.texts), []))
        so_far = "".join(pieces)
        if not text.startswith(so_far):
            self._port.emit(ev.TextRevised(response.id, text, part))
        elif text != so_far:
            self._port.emit(ev.TextGenerated(response.id, text[len(so_far) :], part))
        pieces[:] = [text]

    def item_added(self, frame: wire.Frame) -> None:
        if (item := frame.item) and (response := self._find(frame.response_id)):
            ref = Ref(item.call_id, item.id, frame.output_index)
            response.items[item.id] = item if item.is_hosted else None
            if item.type == "function_call":
                self._port.emit(*response.calls.open(ref, item.name))
            else:
                response.calls.note_other_item(ref)
            if item.type == "mcp_approval_request":  # it is whole from the start
                self._hosted.item(item, response.id)

    def item_done(self, frame: wire.Frame) -> None:
        if frame.item and (response := self._find(frame.response_id)):
            self._item_done(response, frame.item, frame.output_index, "completed")
        elif frame.item and frame.item.is_hosted:
            self._hosted.item(frame.item, None)

    def hosted_arguments(self, frame: wire.Frame) -> None:
        if (response := self._find(frame.response_id)) and (item := response.items.get(frame.item_id)):
            item.arguments = frame.arguments
            self._hosted.item(item, response.id)

    def _item_done(
        self, response: _Response, item: wire.Item, index: int | None, assumed: str | None, *, in_output: bool = False
    ) -> None:
        response.items.setdefault(item.id)
        if item.is_hosted:
            self._hosted.item(item, response.id if assumed == "completed" else None, in_output=in_output)
        elif item.type == "function_call":
            self._port.issued_calls.add(item.call_id)
            completed = (item.status or assumed) == "completed"
            ref = Ref(item.call_id, item.id, index)
            self._port.emit(*response.calls.close(ref, item.name, item.arguments, completed=completed))
        elif item.type == "message" and not response.truncated:
            streamed_elsewhere = response.texts and not any(id == item.id for id, _ in response.texts)
            for number, part in enumerate(item.content or ()):
                text = part.text or part.transcript
                if not (streamed_elsewhere and any("".join(pieces) == text for _, pieces in response.texts.values())):
                    self._whole_text(response, (item.id, number), text)

    def arguments(self, frame: wire.Frame) -> None:
        if response := self._find(frame.response_id):
            ref = Ref(frame.call_id, frame.item_id, frame.output_index)
            if frame.type.endswith(".delta"):
                self._port.emit(*response.calls.extend(ref, frame.delta or ""))
            else:
                self._port.emit(*response.calls.restate(ref, frame.name, frame.arguments))

    def note_gap(self) -> None:
        for response in self._open.values():
            response.calls.note_gap()

    # Stopping

    def barge_in(self) -> None:
        if self.active:
            self.active.barged_in = True
        self._port.emit(BargedIn())
        self._end_empty("interrupted")

    def cancel(self, id: str) -> None:
        if (response := self.active) and response.id == id and not response.cancelled:
            response.cancelled = True
            named = {"response_id": response.wire_id} if response.wire_id else {}
            self._port.write({"type": "response.cancel"} | named)

    def truncate(self, id: str, heard_ms: int) -> None:
        if (response := self._recent.get(id)) and (response.start_is_known or not self._port.setup.call_id):
            earlier, response.heard = response.heard, {}
            for item_id, size in response.audio.items():
                most = self._length_of(size) if earlier is None else earlier.get(item_id, 0)
                response.heard[item_id] = heard = min(heard_ms, most)
                heard_ms -= heard
                if earlier is not None and heard < most:
                    response.truncated.pop(item_id, None)
            self._send_truncates(response)

    def _send_truncates(self, response: _Response) -> None:
        """Each item is cut where the listener stopped, and never past the audio received for it.

        A cancel takes a while, so an item can grow after its cut. It is cut again when its response ends.
        """
        profile, is_open = self._port.profile, response.wire_id in self._open or response.given_up
        if response.heard is None or not profile.truncate or (is_open and not profile.truncate_while_open):
            return
        for number, (item_id, size) in enumerate(response.audio.items(), 1):
            heard = response.heard.get(item_id, 0)
            may_grow = number == len(response.audio) and response.wire_id in self._open
            if item_id and response.truncated.get(item_id, -1) < size and (heard < self._length_of(size) or may_grow):
                response.truncated[item_id] = size
                frame = {"item_id": item_id, "content_index": 0, "audio_end_ms": heard}
                self._port.write({"type": "conversation.item.truncate", **frame})

    def _length_of(self, size: int) -> int:
        return int(size / self._port.setup.output_format.bytes_per_ms)

    def truncated(self, frame: wire.Frame) -> None:
        """Someone else cut an item: the client that we follow, or the provider on an attached call."""
        for response in self._recent.values():
            owns = frame.item_id in (*response.audio, *response.items, *(id for id, _ in response.texts))
            if owns and response.heard is None and frame.item_id not in response.truncated:
                response.truncated[frame.item_id] = response.audio.get(frame.item_id, 0)
                audio_ms = self._length_of(sum(response.audio.values()))
                if len(response.truncated) == 1:  # the items behind the first that is cut have only a cut at 0
                    ahead = takewhile(lambda id: id != frame.item_id, response.audio)
                    start_ms = self._length_of(sum(response.audio[id] for id in ahead))
                    self._port.emit(ev.PlaybackCut(response.id, start_ms + int(frame.audio_end_ms or 0), audio_ms))

    def remote_playback(self, frame: wire.Frame) -> None:
        """A stop says that the buffer is empty (OpenAI's SDK), whichever response it names."""
        if not frame.type.endswith(".started"):
            self._port.emit(RemotePlayback("", "cleared" if frame.type.endswith(".cleared") else "drained"))
        elif response := self._recent.get(self._ids.get(frame.response_id, "")):
            response.start_is_known = True
            self._port.emit(RemotePlayback(response.id, "started"))
