"""What went on when: the call as spans. Latency, `--explain`, traces and the viewer are views of it.

`Timeline` keeps the spans that are open, and hands each to `done` once it is over. A reader that empties `done` as it
goes can follow a live call.
"""

from msgspec import structs

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, on
from turnlog.core.log.values import Request, Setup
from turnlog.projections.playout import Playout
from turnlog.projections.spans import Call, Connection, Input, Outage, Response, S, Span, Speech, Wait

_RECOVERY_SECONDS = 5  # from a resuming process's first record to its word of the crash, with a slow store


class Timeline(Fold):
    def __init__(self) -> None:
        self.done: list[Span] = []
        self.setup = Setup(model="")
        self.speech: dict[str, Speech] = {}  # until its transcript has ended
        self.speaking: set[str] = set()
        self.responses: dict[str, Response] = {}
        self.calls: dict[str, Call] = {}
        self.playout = Playout()
        self.withheld: dict[str, Response] = {}  # those whose audio has yet to be played, ended ones too
        self.connection: Connection | None = None  # the latest
        self.voices: list[Speech | Response] = []  # each from its start, for a reader to take
        self.stopped_at = 0.0  # at a crash, the time of the last record before it
        self._previous_at = 0.0
        self._recovered_by = -1.0
        self._ended_since_configured: list[Span] = []  # perhaps by a resuming process, long after they really ended
        self._unreleased: set[str] = set()
        self._resuming: dict[str, tuple[Response, int]] = {}  # behind given audio, and after how many milliseconds
        self._seq = 0
        self._was_connected = False
        self._outage: Outage | None = None
        self._asked_at: dict[str, float] = {}
        self._waiting: dict[str, Wait] = {}  # prompts that are not yet answered aloud
        self._reheard: dict[str, Wait] = {}  # by turn: the caller had stopped before a drop, and has waited since
        self._placed: dict[str, Speech] = {}  # turns that only a reply has shown, and that may prove to be none
        self._unstopped: set[str] = set()  # turns whose wait starts anew with each piece of transcript
        self._behind: dict[str, ev.Causes] = {}  # the prompts that a silent response or its call goes back to
        self._fills: dict[str, str] = {}  # by direction, the call during which it was given

    def add(self, record: Record) -> None:
        self._seq, self._previous_at, self.at = record.seq, self.at, record.at
        if handler := self._handlers.get(type(record.event)):
            handler(self, record.event)

    @property
    def may_be_recovering(self) -> bool:
        """Then word of a crash may yet shorten what is in `done`."""
        return self.at <= self._recovered_by

    def finish(self) -> list[Span]:
        """End what is open at the last record's time, and return `done`."""
        for response in list(self.responses.values()):
            self._end_response(response, "open")
        for id in list(self.speech):
            self._stop_speech(id, "open")
            self.done.append(self.speech.pop(id))
        for call in list(self.calls.values()):
            self._end_call(call, "open")
        self._end_connection("open")
        self._end_outage("open")
        return self.done

    def _end(self, span: S, status: str = "") -> S:
        span.end, span.status = self.at, span.status or status
        if self.at <= self._recovered_by:
            self._ended_since_configured.append(span)
        return span

    def _here(self, id: str) -> tuple[str, int, float, float]:
        return id, self._seq, self.at, self.at

    # The user

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        self.done.append(Input(*self._here(event.id), content=event.content, respond=event.respond))
        if event.respond:
            self._waiting[event.id] = Wait(*self._here(event.id))
        if isinstance(event.content, Request) and event.content.during:
            self._fills[event.id] = event.content.during

    @on(ev.InputJoined)
    def _committed(self, event: ev.InputJoined) -> None:
        if event.turn_id:  # the commit stands for its turn
            self._stop_speech(event.turn_id)
            self._stop_waiting(event.turn_id)

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        if event.turn_id not in self.speech:
            self.speech[event.turn_id] = Speech(*self._here(event.turn_id))
            self.voices.append(self.speech[event.turn_id])
        self.speaking.add(event.turn_id)
        self._unstopped.add(event.turn_id)

    @on(ev.SpeechJoined)
    def _speech_joined(self, event: ev.SpeechJoined) -> None:
        if event.turn_id not in self.speech:
            self._placed[event.turn_id] = Speech(*self._here(event.turn_id), over=True)

    @on(ev.TranscriptExtended, ev.TranscriptRevised)
    def _transcribed(self, event: ev.TranscriptExtended | ev.TranscriptRevised) -> None:
        if (placed := self._placed.pop(event.turn_id, None)) and isinstance(event, ev.TranscriptExtended):
            self.speech.setdefault(event.turn_id, placed)
        if (speech := self.speech.get(event.turn_id)) and not speech.over:
            speech.end, speech.has_words = self.at, True
        if event.turn_id in self._unstopped:
            self._waiting[event.turn_id] = Wait(*self._here(event.turn_id), inferred=True)

    @on(ev.SpeechStopped)
    def _speech_stopped(self, event: ev.SpeechStopped) -> None:
        id = event.turn_id
        self._stop_speech(id)
        if id in self.speech:
            self.speech[id].stopped_at = self.at
        self.speaking.discard(id)
        self._unstopped.discard(id)
        self._waiting[id] = self._reheard.pop(id, Wait(*self._here(id)))

    @on(ev.SpeechResent)
    def _speech_resent(self, event: ev.SpeechResent) -> None:
        for id in event.turn_ids:
            if id in self._waiting and (speech := self.speech.get(id)):
                speech.over = True  # at its last word, however long the next connection takes to hear it
                self._reheard |= {id: self._waiting[id]} if speech.stopped_at is not None else {}

    @on(ev.TranscriptEnded, ev.SpeechAbandoned)
    def _turn_ended(self, event: ev.TranscriptEnded | ev.SpeechAbandoned) -> None:
        wait = self._reheard.pop(event.turn_id, None)
        if isinstance(event, ev.SpeechAbandoned):
            if wait and event.continued_as:
                self._reheard[event.continued_as] = wait
            self._stop_speech(event.turn_id, "abandoned")
            self._stop_waiting(event.turn_id)
        self.speaking.discard(event.turn_id)
        self._placed.pop(event.turn_id, None)
        if speech := self.speech.pop(event.turn_id, None):
            if not (speech.over or speech.has_words) and getattr(event, "status", "") == "given_up":
                self._end(speech)  # it was cut off
            speech.transcribed = True
            self.done.append(speech)

    def _stop_speech(self, id: str, status: str = "") -> None:
        if (speech := self.speech.get(id)) and not speech.over:
            self._end(speech, status).over = True

    def _stop_waiting(self, prompt: str) -> None:
        self._waiting.pop(prompt, None)
        self._unstopped.discard(prompt)

    # The model

    @on(ev.ReplyRequested)
    def _requested(self, event: ev.ReplyRequested) -> None:
        self._asked_at.update(dict.fromkeys(event.causes, self.at))

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        id = event.response_id
        asked_at = max((self._asked_at.pop(c) for c in event.answers if c in self._asked_at), default=self.at)
        setup = self.setup
        if self.connection and not self.connection.status and self.connection.id != setup.model:
            setup = structs.replace(setup, model=self.connection.id)  # a handoff is waiting for its pause
        self.responses[id] = Response(*self._here(id), started=event, setup=setup, asked_at=asked_at)
        self.voices.append(self.responses[id])
        if self.connection and self.connection.status == "connecting":
            self.connection.works = True  # a capture may begin after the handshake

    @on(ev.TextGenerated)
    def _text(self, event: ev.TextGenerated) -> None:
        if (response := self.responses.get(event.response_id)) and response.text and event.channel == "text":
            if not (event.text and self.setup.redacts):  # then the pieces are empty, and the whole comes at the end
                response.text.end = self.at
        elif (response := self._chunk_of(event.response_id, event.channel != "reasoning")) and event.channel == "text":
            response.text = Span(*self._here(response.id))
            if self.setup.output != "audio":
                self._note_waits(response)

    @on(ev.ArgumentsStreamed)
    def _arguments(self, event: ev.ArgumentsStreamed) -> None:
        self._chunk_of(event.response_id)

    @on(ev.AudioBegan)
    def _audio_began(self, event: ev.AudioBegan) -> None:
        id = event.response_id
        if response := self._chunk_of(id):
            if response.cut:
                return  # none of it is played
            self._note_waits(response)
        if id in self.playout.latest or id in self.withheld:
            return
        if event.held:
            self._unreleased.add(id)
        if response and (id in self._unreleased or self.withheld or self.is_giving) and not response.started.given:
            self.withheld[id], response.withheld = response, True
        else:
            self._begin_playback(id, response)

    @on(ev.AudioResumed)
    def _audio_resumed(self, event: ev.AudioResumed) -> None:
        id, response = event.response_id, self.responses.get(event.response_id)
        if id in self.playout.latest and response and self.is_giving and not response.started.given:
            self._resuming[id] = response, event.after_ms
            self.playout.measure(self.playout.latest[id], event.after_ms)
        elif id in self.playout.latest:
            self._begin_playback(id, response, event.after_ms)

    @on(ev.Released, ev.Blocked)
    def _judged(self, event: ev.Released | ev.Blocked) -> None:
        self._unreleased.discard(event.subject_id)
        if isinstance(event, ev.Blocked):
            self._drop_withheld(event.subject_id)
        self._release()

    @property
    def is_giving(self) -> bool:
        """The app's audio has more to come, and the model's waits behind it."""
        return any(response.started.given for response in self.responses.values())

    def _release(self) -> None:
        for id in [] if self.is_giving else list(self._resuming):
            self._begin_playback(id, *(resuming := self._resuming.pop(id)))
            if ended := resuming[0].ended:
                self._measure_playback(ended)
        while self.withheld and not self.is_giving and (id := next(iter(self.withheld))) not in self._unreleased:
            response = self.withheld.pop(id)
            response.withheld = False
            self._begin_playback(id, response)
            for wait in (response.waits or {}).values():
                wait.end = self.at
            if response.ended:
                self._measure_playback(response.ended)
                self._end_waits(response)

    def _drop_withheld(self, id: str) -> None:
        self._unreleased.discard(id)
        if response := self.withheld.pop(id, None):
            response.withheld, response.waits = False, None

    def _note_waits(self, response: Response) -> None:
        if response.waits is None:
            response.waits = {p: Wait(p, w.seq, w.start, self.at, "", w.inferred) for p, w in self._waiting.items()}

    def _chunk_of(self, id: str, is_output: bool = True) -> Response | None:
        if (response := self.responses.get(id)) and response.first_chunk_at is None:
            response.first_chunk_at = self.at
        if response and is_output and response.output_at is None:
            response.output_at = self.at
        return response

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        if response := self.responses.get(event.response_id):
            response.ended = event
            self._end_response(response, event.status)
        self._measure_playback(event)
        self._release()

    def _measure_playback(self, ended: ev.ResponseEnded) -> None:
        played = self.playout.latest.get(ended.response_id)
        if played and played.status != "cut" and ended.response_id not in self._resuming:
            if ended.audio_ms:
                self.playout.measure(played, ended.audio_ms)
            elif played.start < self.at:  # audio that does not pass through us has no known length
                self._end(played)

    def _end_response(self, response: Response, status: str) -> None:
        self.done.append(self._end(self.responses.pop(response.id), status))
        if response.waits is None or response.withheld:  # its audio may never be played
            self._behind.update(dict.fromkeys([response.id, *response.calls], self._prompts_of(response)))
        if not response.withheld:
            self._end_waits(response)

    def _end_waits(self, response: Response) -> None:
        """A wait is known only now, since the end has the last word on what was answered."""
        if response.waits is None:
            return
        for prompt in self._prompts_of(response):
            if prompt in self._waiting and prompt in response.waits:
                audible = (other for other in self.responses.values() if not other.withheld)
                heard = [response, *(other for other in audible if prompt in self._prompts_of(other))]
                waits = (each.waits[prompt] for each in heard if each.waits and prompt in each.waits)
                self.done.append(min(waits, key=lambda wait: wait.end))
            self._stop_waiting(prompt)

    def _prompts_of(self, response: Response) -> ev.Causes:
        """Those whose wait its first sound ends. Filler ends that of its tool's caller too."""
        answers = (response.ended and response.ended.answers) or response.started.answers
        filled = [self._fills[cause] for cause in answers if cause in self._fills]
        callers = (other for other in self.responses.values() if any(call in other.calls for call in filled))
        answers += (*filled, *(cause for caller in callers for cause in caller.started.answers))  # it may still be open
        return tuple(dict.fromkeys(prompt for cause in answers for prompt in self._behind.get(cause, (cause,))))

    def _begin_playback(self, id: str, response: Response | None, from_ms: int = 0) -> None:
        self.done.append(piece := self.playout.add(id, self._seq, self.at, from_ms))
        if response:
            response.playback = piece

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        self._drop_withheld(event.response_id)
        if resuming := self._resuming.pop(event.response_id, None):
            event = structs.replace(event, audio_ms=resuming[1])  # the listener never got the rest
        self.playout.cut(event, self._seq, self.at)
        if response := self.responses.get(event.response_id):
            response.cut = True

    # Tools

    def _call(self, id: str) -> Call:
        return self.calls.setdefault(id, Call(*self._here(id)))

    @on(ev.CallAssembled, ev.CallRepeated)
    def _called(self, event: ev.CallAssembled | ev.CallRepeated) -> None:
        if response := self.responses.get(event.response_id):
            response.calls.append(event.call_id)
        if isinstance(event, ev.CallAssembled):
            call = self._call(event.call_id)
            call.name, call.arguments = event.name, event.arguments
            if response := self._chunk_of(event.response_id, is_output=False):
                response.last_tool = event.name

    @on(ev.ApprovalRequested, ev.ToolStarted)
    def _stepped(self, event: ev.ApprovalRequested | ev.ToolStarted) -> None:
        if (steps := self._call(event.call_id).steps) and not steps[-1].status:
            self._end(steps[-1])
        steps.append(Span(*self._here("run" if isinstance(event, ev.ToolStarted) else "approval")))

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        call = self._call(event.call_id)
        call.name, call.result = event.name, event
        if not call.steps or call.steps[-1].status == "crash":
            call.steps.append(Span(*self._here("result")))
        self._end_call(call, event.status)

    def _end_call(self, call: Call, status: str) -> None:
        if call.steps and not call.steps[-1].status:
            self._end(call.steps[-1], status)
        self.done.append(self._end(self.calls.pop(call.id), status))

    # The connection

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        if self.connection:
            self.stopped_at, self._recovered_by = self._previous_at, self.at + _RECOVERY_SECONDS
        self.setup, self._ended_since_configured = event.setup, []
        if not self.connection or self.connection.over:
            self._begin_connection("connecting", None)

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        self._begin_connection("", event)
        self._end_outage()
        self._was_connected, self._recovered_by = True, -1

    def _end_outage(self, status: str = "") -> None:
        if self._outage:
            self.done.append(self._end(self._outage, status))
        self._outage = None

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        down = self._begin_connection("down", event)
        self.speaking.clear()
        if event.ends_process:
            self._stop_playing(self.stopped_at if event.reason == "crash" else self.at)
        if event.reason == "crash" and self.may_be_recovering:
            self._end_at_crash()
            down.start = self.stopped_at
        if self._was_connected:
            self._outage = self._outage or Outage(event.reason, self._seq, down.start, self.at)

    def _end_at_crash(self) -> None:
        for call in self.calls.values():
            if call.runs and call.runs[-1].start <= self.stopped_at:  # it is going to run again
                self._end(call.runs[-1], "crash")
        for span in self._ended_since_configured:
            if span.start <= self.stopped_at:
                span.end = self.stopped_at

    def _stop_playing(self, known_until: float) -> None:
        for id in list(self.withheld):
            self._drop_withheld(id)
        self.playout.stop(known_until, self.at)

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        self._end_connection()
        self._end_outage("open")
        self._recovered_by = -1
        if event.error:
            self.done.append(Connection(*self._here(self.setup.model), "failed", event.error))

    def _begin_connection(self, status: str, cause: ev.ConnectionOpened | ev.ConnectionDropped | None) -> Connection:
        self._end_connection()
        self.connection = Connection(*self._here(self.setup.model), status, cause, works=not status)
        return self.connection

    def _end_connection(self, status: str = "") -> None:
        if self.connection and not self.connection.over:
            self.connection.over = True
            self.done.append(self._end(self.connection, status))
