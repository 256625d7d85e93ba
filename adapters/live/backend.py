"""Delegated work: the backend's responses, their calls, and our requests for them.

The backend is one chain, and works on one delegation at a time. A delegation goes through these states:

    requested  We sent `response.create`. Its id comes back on `session.delegation.created`, except on Azure
               (reported). Work that the voice hands on by itself begins at the next state.
    queued     It has been announced. Behind another's tool round, it begins only once that has been continued.
    working    A response is being generated. If it completes with no calls, its causes are due to be spoken.
    paused     It completed with calls. Once no call in the whole session is open, one `response.create` continues it,
               and only a nested `response.created` shows that (recording typed-delegated-tool-round).

The races: a call can cross our request, which is then refused and has to be made again. A failed response voids its
calls, even if their results are on the way. Some failures have no terminal event, only an error that names nothing
(reported). And an attached call may be in any of these states when we come to it.
"""

from dataclasses import dataclass, field
from itertools import chain, takewhile

from turnlog.adapters.live import wire
from turnlog.adapters.live.port import Port
from turnlog.adapters.live.receipts import Receipts
from turnlog.adapters.live.voice import Voice
from turnlog.adapters.overloads import Overloads, may_pass
from turnlog.core.adapter import DELEGATE, Ending, Failed
from turnlog.core.calls import CallAssembler, Ref
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem

REQUEST_PREFIX = "ask"
_TERMINALS = ("response.completed", "response.failed", "response.incomplete")
_FOR_THE_APP = "work_for_"  # and a delegation's id, which a later connection may have to hand to the app
_LAST_WORD_SECONDS = 0.3
_TERMINAL_SECONDS = 2  # after an error; some failures get no terminal at all
_SUSPECT_SECONDS = 10  # of silence, in work that went on after such an error


@dataclass(slots=True, eq=False)
class _Work:
    id: str
    wire_id: str | None
    delegation: str | None
    answers: list[str]
    assembler: CallAssembler
    calls: list[str] = field(default_factory=list)
    guessed: bool = False  # to be what we asked for, or to be over, though no frame says so
    suspected: Problem | None = None  # an error that may have been its end
    queued: bool = False  # it has only been announced, and may be waiting behind a tool round


@dataclass(slots=True, eq=False)
class _Request:
    name: str | None
    causes: ev.Causes
    continues: bool
    prompts: bool  # it is for more than the results of calls
    crossed: bool = False  # a call was made after it was sent


class Backend:
    def __init__(self, port: Port, voice: Voice, receipts: Receipts) -> None:
        self._port, self._voice, self._receipts = port, voice, receipts
        self._working: list[_Work] = []
        self._ids: dict[str, str] = {}  # ours, by the wire's
        self._billed: set[str] = set()
        self._abandoned: _Work | None = None  # by us; nothing can stop it, and its calls would block all later work
        self._taken_for_over: dict[str | None, _Work] = {}  # it may yet fail, and then its calls must not run
        self._overloads = Overloads(port)
        self._requests: list[_Request] = []
        self._echoed = False  # this server returns our event ids, so work without one is not from our request
        self._has_gap = False  # a frame could not be read
        self.has_message = False  # one that no request has followed
        self._begun_earlier, self._came_back = set(port.link.past.worked_on), bool(port.link.past.frames_read)
        self._asked_earlier = port.link.past.requests
        # How many responses had begun when a drop or a timeout left a request unaccounted for.
        is_in_doubt = not {*port.link.owed()}.isdisjoint(chain(*self._asked_earlier))
        self._lost_track_at = 0 if self._came_back and is_in_doubt else None
        awaited = list(port.link.awaited_calls()) if port.setup.call_id else []
        self.open_calls = set(awaited)  # with `delegate=`, the delegations that the app has
        for id, response in port.link.lifecycle.responses.items():
            if response.backend and port.setup.call_id:
                self._adopt(id, response.answers, response.guessed)
        in_round = [work for work in self._working if work.calls or port.link.rounds.calls.keys() & work.answers]
        for work in self._working:
            work.queued = work not in (in_round or self._working[:1])  # a tool round goes ahead of earlier work
        made = reversed(port.link.rounds.calls.values())
        since_failure = {call.id for call in takewhile(lambda call: not call.voided, made)}  # that ends a round
        awaited = [id for id in awaited if id in since_failure and not any(id in work.calls for work in self._working)]
        # The calls of each delegation that awaits a continuation.
        self._paused: dict[str | None, list[str]] = {None: awaited} if awaited and not port.setup.delegate else {}

    def _adopt(self, id: str, answers: ev.Causes, guessed: bool) -> None:
        """It was under way when we last left this attached call. Its end may be too long ago to be sent again."""
        calls = [call.id for call in self._port.link.rounds.calls.values() if call.response_id == id]
        self._working.append(work := _Work(id, id, None, [*answers], CallAssembler(id), calls, guessed))
        if id.startswith(_FOR_THE_APP):
            self._call_app_soon(work, id.removeprefix(_FOR_THE_APP))
        else:
            self._port.after(("adopted", work), self._port.profile.silent_ms / 1000, lambda: self._take_for_over(work))

    def _take_for_over(self, work: _Work) -> None:
        self._taken_for_over[work.wire_id], work.guessed = work, True
        self._end(work, None)

    @property
    def busy(self) -> bool:
        return bool(self._working or self._requests)

    @property
    def _continuation(self) -> _Request | None:
        return next((request for request in self._requests if request.continues), None)

    @property
    def can_continue(self) -> bool:
        """It does not wait for new work, or a request for it, which may be queued behind it."""
        return bool(self._paused) and not self.open_calls and all(work.queued for work in self._working)

    @property
    def is_forsaken(self) -> bool:
        """It can continue, and nobody awaits that."""
        paused = (call for calls in self._paused.values() for call in calls)
        return self.can_continue and {*self._port.link.owed()}.isdisjoint(paused)

    def in_hand(self) -> list[str]:
        """The causes of the work that has visibly begun."""
        working = [cause for work in self._working for cause in (*work.answers, work.id)]
        paused = [call for calls in self._paused.values() for call in calls]
        continued = [cause for request in self._requests if request.continues for cause in request.causes]
        return [*working, *paused, *sorted(self.open_calls), *continued]

    def take_over(self, causes: ev.Causes) -> ev.Causes:
        """An attached call has gone on with what it had begun before we reconnected. Returns the other causes."""
        if not self._port.setup.call_id:
            return causes
        begun = [*filter(self._has_begun, causes)]
        if self._working:
            self._working[0].answers += begun
        else:
            self._voice.make_due(begun, may_be_delegated=True)
        return tuple(cause for cause in causes if cause not in begun)

    def _has_begun(self, cause: str) -> bool:
        return cause in self._begun_earlier or cause.startswith(("turn_", "speech_"))

    def _grant_earlier_request(self, echo: str | None = None, *, continues: bool) -> list[str]:
        """An attached call began on it while we were away. To ask again would give the caller the answer twice."""
        link = self._port.link
        untaken = {cause for cause in link.owed() if not self._has_begun(cause)} - link.past.worked_on
        named = (asked for asked in self._asked_earlier if not echo or any(echo.endswith(f"-{id}") for id in asked))
        requests = filter(None, ([cause for cause in asked if cause in untaken] for asked in named))
        causes = min(requests, key=lambda asked: link.rounds.calls.keys().isdisjoint(asked) == continues, default=[])
        self._begun_earlier.update(causes)
        if causes and continues:
            self._paused.pop(None, None)
        for request in self._requests:  # it may have been made again
            request.causes = tuple(cause for cause in request.causes if cause not in causes)
        return causes

    def request(self, causes: ev.Causes, name: str | None) -> None:
        if self._paused and (earlier := self._continuation):
            earlier.causes += causes  # it was not refused, so it has waited for these calls too
            earlier.prompts |= self.has_message
        else:
            causes = causes or tuple(chain(*self._paused.values()))  # nobody awaits these, but it is for them
            self._requests.append(_Request(name, causes, bool(self._paused), self.has_message or not self._paused))
            self._port.write({"type": "response.create", "event_id": name})
        self.has_message = False
        self._paused.clear()

    def refused(self, name: str | None, error: Problem) -> bool:
        barrier = error.code.endswith("outputs_required")
        request = next((r for r in self._requests if r.name == name or (barrier and not name)), None)
        crossed = barrier and request is not None and request.crossed
        if request and barrier and not name and self._came_back and not (crossed or self._working):
            self.suspect(error)  # or about calls that were made while we were away, too long ago to be sent again
        if request is None or (barrier and not name and not crossed):
            return barrier  # it is about an earlier request, which a further response was taken to answer
        if self._lost_track_at == len(self._ids) and not barrier:
            request.continues = True  # we had asked already, and that work is still to begin
            return True
        if barrier and not (crossed or self._port.setup.call_id or self._port.following):
            self._port.emit(Failed(Ending("provider_error", error)))  # it wants a result that we cannot give
            return True
        self._requests.remove(request)
        if crossed:
            self.has_message |= request.prompts
            self._port.emit(ev.RequestLapsed(request.causes, error.code))  # a call crossed it on the wire
        else:
            self._port.emit(ev.ReplyGivenUp(request.causes, "refused", error))
        return True

    def delegated(self, delegation: wire.Delegation, echo: str | None, offset_ms: float) -> None:
        if delegation.target == "client":
            self._hand_to_app(delegation.id, offset_ms)
            return
        if delegation.response_id and any(work.wire_id == delegation.response_id for work in self._working):
            return  # a crash cut the log between this frame's events and the note that it was read
        self._echoed |= bool(echo)
        causes, guessed = self._attribute(echo, offset_ms)
        self._start(delegation.response_id, delegation.id, causes, guessed=guessed).queued = True

    def _attribute(self, echo: str | None, offset_ms: float) -> tuple[list[str], bool]:
        """What a delegation is for, and whether that is a guess."""
        azure, was_ours = self._port.profile.azure, (echo or "").startswith(REQUEST_PREFIX)
        # Azure echoes no id, and another client may have given none.
        theirs = [r for r in self._requests if (r.name == echo if echo else azure or not r.name)]
        request = next((r for r in theirs if echo or not r.continues), None)  # a continuation is not announced
        if not (request or was_ours) and (turns := self._voice.delegated(offset_ms)):
            return turns, False
        stripped = (r for r in self._requests if not (self._echoed or r.continues))  # as some gateways do to the id
        if request := request or next(chain(theirs, stripped), None):
            causes = self._grant(request)
            for cause in causes if echo else ():
                self._receipts.arrived(cause)
            return causes, not echo
        causes = self._grant_earlier_request(echo, continues=False) if was_ours or azure else []
        return causes, bool(causes) and not echo

    def _grant(self, request: _Request) -> list[str]:
        self._requests.remove(request)
        if request.prompts:
            self._voice.prompted()
        return list(request.causes)

    def _hand_to_app(self, id: str, offset_ms: float) -> None:
        """The app's handler runs as a tool would: once, under a timeout, with its result in the log."""
        if self._port.setup.delegate:
            self._call_app_soon(self._start(_FOR_THE_APP + id, id, self._voice.delegated(offset_ms)), id)

    def _call_app_soon(self, work: _Work, id: str) -> None:
        """A delegation has no task text, and the user's last word can trail it."""
        self._port.after(work, _LAST_WORD_SECONDS, lambda: self._call_app(work, id))

    def _call_app(self, work: _Work, id: str) -> None:
        self._working.remove(work)
        self.open_calls.add(id)
        self._port.emit(ev.CallAssembled(work.id, id, DELEGATE, {}))
        self._port.emit(ev.ResponseEnded(work.id, "completed", tuple(work.answers)))

    def _start(
        self, wire_id: str | None, delegation: str | None, answers: list[str], *, guessed: bool = False
    ) -> _Work:
        id = self._port.fresh_id(wire_id or self._port.new_id("work"))
        self._working.append(work := _Work(id, wire_id, delegation, answers, CallAssembler(id), guessed=guessed))
        if wire_id:
            self._ids[wire_id] = id
        self._port.emit(ev.ResponseStarted(id, tuple(answers), backend=True, guessed=tuple(answers) * guessed))
        return work

    def event(self, event: wire.BackendEvent, delegation: str | None) -> None:
        wire_id = event.response.id if event.response else None
        # Item events name no response: they belong to their delegation's latest one.
        self._working.sort(key=lambda work: work.queued)
        owned = (work for work in reversed(self._working) if delegation and work.delegation == delegation)
        may_be_owned = (work for work in self._working if not (delegation and work.delegation))
        named = next((work for work in self._working if wire_id and work.wire_id == wire_id), None)
        work = named or next(chain(owned, may_be_owned), None)
        if not work and self._port.setup.call_id and not self._ids and event.type != "response.created":
            work = self._start(None, delegation, self._voice.delegated(0))  # it began before we attached
        if (rest := self._abandoned) and not (work or event.response):
            work = self._start(rest.wire_id, rest.delegation, [])
        self._abandoned = None
        lacks_start = self._has_gap and not (work or event.response or event.type == "error")
        if lacks_start and (continuation := self._continuation):
            work = self._start(None, delegation, self._grant(continuation), guessed=True)  # its start was unreadable
        if work and work.queued and wire_id in (None, work.wire_id or wire_id):
            work.queued = False
            for waiting in self._requests if self._came_back else ():
                waiting.continues = False  # the work that we thought it would continue is over
        if event.type == "response.created" and wire_id and wire_id not in self._ids:
            self._created(wire_id, delegation, work)
        elif event.type in _TERMINALS and event.response:
            is_known = wire_id in self._ids or (wire_id in self._taken_for_over and work and work.wire_id)
            self._terminal(named if is_known else work, event.response, event.type == "response.completed")
        elif event.type == "error":
            self.suspect(Problem(event.code or "backend_error", event.message or ""))
        elif work:
            self._content(work, event)

    def _created(self, wire_id: str, delegation: str | None, announced: _Work | None) -> None:
        if announced and announced.wire_id in (None, wire_id):
            announced.wire_id, self._ids[wire_id] = wire_id, announced.id
            return
        if announced and not delegation and announced.wire_id not in self._ids:
            self._end(announced, None)  # it was adopted, and would be given the items of this one
        delegation = delegation or next(reversed(self._paused), None)
        asked = [] if self.open_calls else [r for r in self._requests if r.continues] or self._requests
        causes = self._grant(asked[0]) if asked else []
        causes += [] if asked or self.open_calls else self._grant_earlier_request(continues=True)
        self._start(wire_id, delegation, causes, guessed=bool(asked or causes))

    def _content(self, work: _Work, event: wire.BackendEvent) -> None:
        self._port.stop_timer(("adopted", work))  # it is still going
        if error := work.suspected:
            self._port.after_silence(work, _SUSPECT_SECONDS, lambda: self._give_up(work, error))
        item, calls, events = event.item or wire.Item(), work.assembler, []
        ref = Ref(item.call_id, item.id or event.item_id, event.output_index)
        if event.type == "response.output_text.delta" and event.delta:
            self._port.emit(ev.TextGenerated(work.id, event.delta, channel="backend"))
        elif event.type == "response.output_item.added" and item.type != "function_call":
            calls.note_other_item(ref)
        elif event.type == "response.output_item.added":
            events = calls.open(ref, item.name)
        elif event.type == "response.function_call_arguments.delta":
            events = calls.extend(ref, event.delta or "")
        elif event.type == "response.function_call_arguments.done":
            events = calls.restate(ref, event.name, event.arguments)
        elif event.type == "response.output_item.done" and item.type == "function_call":
            events = calls.close(ref, item.name, item.arguments, completed=item.status in (None, "completed"))
        self._note_calls(work, events)

    def note_gap(self) -> None:
        self._has_gap = True
        for work in self._working:
            work.assembler.note_gap()

    def _note_calls(self, work: _Work, events: list[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.CallAssembled | ev.CallRejected) and event.call_id:
                work.calls.append(event.call_id)
                self.open_calls.add(event.call_id)
                for request in self._requests:
                    request.crossed = True
        self._port.emit(*events)

    def _terminal(self, work: _Work | None, response: wire.Response, completed: bool) -> None:
        silent = self._taken_for_over.pop(response.id, None)
        id = work.id if work else silent.id if silent else self._ids.get(response.id or "")
        if id and response.usage and id not in self._billed:
            self._billed.add(id)
            model = response.model and f"{'azure' if self._port.profile.azure else 'openai'}:{response.model}"
            self._port.emit(ev.UsageReported(response.usage.usage(), id, model))
        reason = (response.incomplete_details and response.incomplete_details.reason) or "backend_failed"
        error = None if completed else response.error.problem if response.error else Problem(reason)
        if work:
            self._end(work, error)
        if silent and error:
            self._void_calls(silent, error)
            # A request to continue it had waited for its end, and has gone with it.
            self._requests = [r for r in self._requests if not (r.continues and {*r.causes} <= {*silent.calls})]

    def _end(self, work: _Work, error: Problem | None) -> None:
        self._working.remove(work)
        self._port.stop_timer(work)
        self._port.stop_timer(("adopted", work))
        self._note_calls(work, work.assembler.finish(f"the response ended as {error.code if error else 'completed'}"))
        to_be_spoken = not (error or work.calls or len(work.assembler))
        status = "failed" if error else "completed"
        inferred = work.guessed and not to_be_spoken  # speech is inferred anyway
        again = error is not None and not len(work.assembler) and self._asks_again(work, error)
        self._overloads.in_a_row *= error is not None
        self._port.emit(
            ev.ResponseEnded(work.id, status, tuple(work.answers), not (to_be_spoken or again), inferred, error)
        )
        if again:
            self._paused.pop(work.delegation, None)
        elif error:
            may_ask_again = self._port.following and may_pass(error)  # the captured client, that is
            if (caller := self._voice.caller).turn and caller.turn.id in work.answers and not may_ask_again:
                caller.end_turn()  # that turn is settled, so further words need a reply of their own
            self._void_calls(work, error)
        elif work.calls:
            self._paused.setdefault(work.delegation, []).extend(work.calls)
        elif to_be_spoken:
            self._voice.make_due([*work.answers, work.id])

    def _void_calls(self, work: _Work, error: Problem) -> None:
        self.open_calls.difference_update(work.calls)
        self._paused.pop(work.delegation, None)  # it has failed, so a request for its earlier calls is new work
        for call in work.calls:
            self._port.emit(ev.CallVoided(call, "failed", error))
            if self._receipts.awaited.pop(call, None) is not None:  # its result will come too late
                self._port.emit(ev.InputDiscarded(call, "the provider voided the call"))

    def _asks_again(self, work: _Work, error: Problem) -> bool:
        wait = None if self._port.following or self._port.setup.call_id else self._overloads.wait_after(error)
        if wait is not None:
            lapsed = ev.RequestLapsed((work.id, *work.answers), error.code)
            self._port.after(lapsed, wait, lambda: self._port.emit(lapsed))
        return wait is not None

    @property
    def _running(self) -> _Work | None:
        is_in_round = self._paused or self._continuation
        begun = (work for work in self._working if not (work.queued and is_in_round))
        return min(begun, key=lambda work: work.queued, default=None)

    def end_if_failed(self, error: Problem) -> bool:
        """At once, or it would be given the items of the next."""
        if "handoff incomplete" in error.message.lower() and (work := self._running):
            self._end(work, error)
            return True
        return False

    def suspect(self, error: Problem) -> None:
        """An error that names no delegation. If the running response gets no terminal, it was that one's end."""
        if self.end_if_failed(error):
            return
        if work := self._running:
            work.suspected = error
            self._port.after_silence(work, _TERMINAL_SECONDS, lambda: self._give_up(work, error))
        elif self._requests:
            request = self._requests[0]
            self._port.after_silence(request, _TERMINAL_SECONDS, lambda: self.refused(request.name, error))

    def abandon(self, error: Problem) -> None:
        if self._continuation:
            self._lost_track_at = len(self._ids)
        self._requests.clear()
        self._paused.clear()
        for work in sorted(self._working, key=lambda work: not work.queued):
            self._give_up(work, error)

    def _give_up(self, work: _Work, error: Problem) -> None:
        self._abandoned = work
        self._end(work, error)

    def close(self) -> None:
        for work in () if self._port.setup.call_id else self._working:
            self._port.emit(*work.assembler.finish("the connection ended"))
