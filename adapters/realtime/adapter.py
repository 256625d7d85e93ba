"""One connection: the handshake, errors, and which part of the adapter each frame goes to.

    session.update sent ─► ready, at session.updated ─► over, at a close or an error that ends the session

The seed goes out on becoming ready. None of these servers can resume, but an attached call lives on without us.
Each part builds on those before it: `Items`, `Requests`, `HostedCalls`, `Responses`, `Speech`. Only `Speech`
knows which replies the provider starts by itself, so two of the others are handed callbacks into it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import pybase64
from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.realtime import config, dialects, errors, wire
from turnlog.adapters.realtime.hosted import HostedCalls
from turnlog.adapters.realtime.items import Items
from turnlog.adapters.realtime.port import Port
from turnlog.adapters.realtime.requests import Requests
from turnlog.adapters.realtime.responses import Responses, SpeechHooks
from turnlog.adapters.realtime.speech import Speech
from turnlog.core import wording
from turnlog.core.adapter import Ending, Endpoint, Expiring, Failed, Followed, KeyPressed, Link
from turnlog.core.errors import ConfigError
from turnlog.core.log import events as ev
from turnlog.core.log.values import (
    Clear,
    Commit,
    Content,
    Json,
    Problem,
    Request,
    Said,
    Seed,
    Setup,
    ToolOutput,
    Update,
)


class RealtimeAdapter(Port):
    def __init__(self, setup: Setup, profile: dialects.Dialect, link: Link) -> None:
        super().__init__(setup, profile, link)
        self.issued_calls = set()
        self.items = Items(self)
        self.requests = Requests(self, self.items)
        self.hosted = HostedCalls(self, self.items, lambda causes: self.speech.expect_reply(causes))
        hooks = SpeechHooks(
            lambda: self.speech.take_expected_reply(),
            lambda: self.speech.take_committed_speech(),
            lambda status: self.speech.response_ended(status),
            lambda: self.speech.may_start_a_reply,
            lambda: self.speech.commit_is_unheard,
        )
        self.responses = Responses(self, self.requests, self.hosted, hooks)
        self.speech: Speech = Speech(self, self.items, self.requests, self.responses)
        self._seed: Seed = []
        self._seed_cuts: dict[str, str] = {}  # what was heard of the replies that were cut during the handshake
        self._restored = link.resumption is not None
        turns = link.lifecycle.turns if setup.turn_detection is not None else {}
        self._unheard = tuple(id for id, turn in turns.items() if turn.chars)  # this connection gets their audio again
        self._expires_at = 0.0  # by the wall clock
        self._asked_for_transcription = self._detection_changed = False
        self._last_error: Ending | None = None

    # Connecting

    def check(self, setup: Setup) -> None:
        if not isinstance(setup.options.get("tools", []), list):
            raise ConfigError("options['tools'] must be a list of the provider's own tool definitions.")

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        return dialects.endpoint(self.profile, self.setup, key, url, environ)

    def open(self, seed: Seed) -> None:
        self.following, self._seed = False, [] if self._restored else seed
        session = config.configuration(self.profile, self.setup, with_tools=self.states_tools)
        self.setup = config.adopted(self.setup, session)  # `options=` can change turn detection too
        self.write({"type": "session.update", "session": session})

    def _configured(self, frame: wire.Frame) -> None:
        session = frame.session or wire.Session()
        self._expires_at = session.expires_at or self._expires_at
        if frame.type == "session.created":
            return
        if self.ready:
            self.items.updated()
        elif not (self.setup.call_id and self._learn_from_call(msgspec.to_builtins(session))):
            self._become_ready()

    def _learn_from_call(self, echo: Json) -> bool:
        """The echo has what whoever set the call up chose. True if the handshake takes one more update."""
        further = config.missing_transcription(self.profile, self.setup, echo)
        self.setup = config.adopted(self.setup, echo)
        if further is None or self._asked_for_transcription:
            return False
        self._asked_for_transcription = True
        self.write({"type": "session.update", "session": further})
        return True

    def _become_ready(self) -> None:
        self.ready = True
        self.emit(ev.ConnectionOpened(self._restored))
        if not self.setup.call_id:  # an attached call cannot move
            if (expires_at := self._expires_at - self.link.epoch) > self.clock.now:
                self.emit(Expiring(expires_at))
            elif self.profile.lifetime_seconds:
                self.emit(Expiring(self.clock.now + self.profile.lifetime_seconds))
        for id, said in self._seed:
            self.send_seed(id, said)
        self._seed = []
        for id, heard in self._seed_cuts.items():
            self.items.shorten(id, heard)

    def diagnose(self, code: int, reason: str) -> Ending:
        if self._last_error:
            return self._last_error._replace(close_code=code)
        accepted = self.ready or self.link.past.proven
        return errors.ending_of_close(code, reason, setup_accepted=accepted, attached=bool(self.setup.call_id))

    def diagnose_status(self, status: int, error: Problem) -> Ending:
        if status == 404 and self._restored:
            return Ending("closed", None, "hang_up")
        if common.names_fatal_error(error.message):
            return Ending("dial_failed", error, "give_up")
        return super().diagnose_status(status, error)

    def probe(self) -> bool:
        self.items.probe({"type": "realtime"} if self.profile.session_shape == "nested" else {})
        return True

    def close(self) -> None:
        if not self.requests.is_ahead_of_items:  # or the error may be that request's, and the items can go again
            self.items.settle_unnamed_errors()
        self.responses.close()

    def resumption(self) -> object:
        """An attached call lives on without us. xAI's own resumption loses user text and calls, so it is not used."""
        return self.setup.call_id if self.ready or self._restored else None

    # Receiving

    def receive(self, data: bytes) -> None:
        frame = self.decode(wire.DECODER, data, wire.SPARE_KEYS)
        if route := _ROUTES.get(frame.type):
            part, handler = route
            handler(getattr(self, part) if part else self, frame)

    def note_gap(self) -> None:
        self.responses.note_gap()

    def _item_added(self, frame: wire.Frame) -> None:
        if frame.item:
            self._restored |= self.following and not self.ready  # xAI replays a resumed conversation first
            if frame.item.is_speech:
                self.speech.item_added(frame.item)
            elif not frame.item.is_hosted:
                self.items.added(frame.item)
            elif frame.type.endswith(".done") or frame.item.type == "mcp_approval_request":
                self.hosted.item(frame.item, None)

    def _rate_limits(self, frame: wire.Frame) -> None:
        self.emit(ev.RateLimitsReported(tuple(each.read() for each in frame.rate_limits or ())))

    def _key(self, frame: wire.Frame) -> None:
        self.emit(KeyPressed(frame.event or frame.digit or "", self.profile.hears_keys))

    def _error(self, frame: wire.Frame) -> None:
        error = frame.error or common.WireError()
        problem, requests = error.problem, self.requests
        self.emit(ev.ProviderComplained(problem))
        if problem.code == "function_call_output_pending" and not self.profile.results_before_requests:
            self.adjust_profile(results_before_requests=True)  # Hugging Face's speech-to-speech
        if ending := errors.ending_of_error(error, ready=self.ready):
            self._last_error = ending
            self.emit(Failed(ending))
        elif errors.is_busy(problem):
            if not requests.named(error.event_id) and self.responses.explains_late_refusal(problem):
                return
            retract = self.responses.retract_guess
            if request := requests.blamed_by(error.event_id) or retract(error.event_id) or retract(None):
                requests.busy(request, problem, explained=self._speech_is_unanswered)
        elif problem.code == "input_audio_buffer_commit_empty":
            self.speech.commit_refused(problem)
        elif error.event_id in self.speech.commits:
            self.speech.commit_refused(problem, error.event_id)
        elif request := requests.named(error.event_id):
            requests.refuse(request, problem)
        elif not (self.items.refused(error) or errors.is_too_late(error)):
            self._note_unnamed_error(error)

    def _note_unnamed_error(self, error: common.WireError) -> None:
        """Until a server has acknowledged an item, its silence about one shows nothing."""
        subject = error.param or str(error.code)
        is_item = subject.startswith(("item", "invalid_tool_call_id"))
        request = None if is_item else next(iter(self.requests.outstanding), None)
        suspect = functools.partial(self.requests.suspect, request, error.problem)
        is_overload = request is not None and self.requests.is_ahead_of_items and common.names_overload(subject)
        may_be_item = not (subject.startswith("response") or is_overload)
        if is_item or (may_be_item and self.requests.is_ahead_of_items):
            self.items.make_room_for_error(is_item=is_item)
        may_be_item = may_be_item and self.items.note_unnamed_error(error.problem, suspect)
        if subject.startswith("item.") and self.items.error_fits_only_the_oldest:
            self.items.settle_unnamed_errors()
        elif not (may_be_item and self.items.acknowledges):
            suspect()

    # Sending

    @property
    def _speech_is_unanswered(self) -> bool:
        return bool(self.speech.open or self.responses.overdue)

    def _replying(self) -> bool:
        expected = self.speech.reply_expected or (self.profile.answers_hosted_calls and self.hosted.running)
        return bool(self.responses.active or self.requests.outstanding or expected)

    def reconfigure(self, setup: Setup) -> None:
        before = self.setup.turn_detection
        super().reconfigure(setup)
        if detection := self.setup.turn_detection != before and self.setup.turn_detection:
            defaults = {name: True for name in ("create_response", "interrupt_response") if name in (before or {})}
            self.setup = structs.replace(self.setup, turn_detection=defaults | detection)  # or the old ones persist
        self._detection_changed = bool(detection)

    def takes(self, content: Content) -> bool:
        return not (isinstance(content, Commit | Clear) and self.speech.commit_starts_reply and self._replying())

    def send(self, id: str, content: Content) -> None:
        if isinstance(content, Commit):
            self.speech.commit(id)
        elif isinstance(content, Clear):
            self.speech.clear()
            self.emit(ev.InputJoined(id))
        elif isinstance(content, Update):
            changes = config.update(
                self.profile, self.setup, with_tools=self.states_tools, with_detection=self._detection_changed
            )
            self.items.update(id, changes)
        elif isinstance(content, ToolOutput) and (
            id in self.hosted or (self._restored and self.link.rounds.is_hosted(id))
        ):
            self.hosted.deliver(content)
        elif isinstance(content, Said):
            self.items.send(id, content)

    def send_seed(self, id: str, said: Said) -> None:
        self.items.send(id, said, seed=True)

    def takes_audio(self, ms: float) -> bool:
        return not (self.profile.commit_replies and self.speech.commit_starts_reply and self._replying())

    def send_audio(self, data: bytes) -> None:
        self.speech.append(data)
        self.frames.append(b'{"type":"input_audio_buffer.append","audio":"%b"}' % pybase64.b64encode(data))

    def note_audio_waits(self) -> None:
        self.speech.last_audio_at = self.clock.now

    def takes_request(self) -> bool:
        busy = self.responses.active or self.requests.outstanding or self.requests.paused
        if any(id in self.link.lifecycle.turns for id in self._unheard):
            return False  # a reply would talk over the caller, or come ahead of their words
        return not (busy or self.waits_for_result() or self.speech.holds_requests())

    def waits_for_result(self) -> bool:
        return self.profile.results_before_requests and not self.responses.active and any(self.link.awaited_calls())

    def request(self, causes: ev.Causes) -> None:
        self.speech.before_request()
        self.requests.send(causes, amid_speech=self._speech_is_unanswered)

    def direct(self, id: str, direction: Request) -> None:
        """A response's instructions replace the standing ones, so they have to repeat them."""
        settings: Json = {"tool_choice": "none"} if direction.words or direction.during else {}
        if text := wording.direction(direction):
            settings["instructions"] = "\n\n".join(filter(None, [self.setup.instructions, text]))
        self.speech.before_request()
        self.requests.send((id,), settings)

    def decide(self, call_id: str, approved: bool, reason: str | None) -> None:
        self.hosted.decide(call_id, approved, reason)

    def cancel(self, response_id: str) -> None:
        self.responses.cancel(response_id)

    def truncate(self, response_id: str, heard_ms: int) -> None:
        if self.setup.call_id:
            self.write({"type": "output_audio_buffer.clear"})
        self.responses.truncate(response_id, heard_ms)

    def reseed(self, response_id: str, heard: str) -> None:
        if self.ready:
            self.items.shorten(response_id, heard)
        else:
            self._seed_cuts[response_id] = heard

    def abandon(self, error: Problem) -> None:
        self.requests.abandon()
        self.speech.abandon()
        self.responses.abandon(error)

    def holds_input(self) -> bool:
        return self.speech.reply_expected or self.speech.awaits_commit

    # Following

    def follow(self, frame: Json) -> Iterator[Followed]:
        if frame.get("type") == "session.update":
            self.setup = config.adopted(self.setup, common.shaped(frame.get("session"), Json))
            return
        if not self.ready:
            self._become_ready()
        sent = common.shaped({key: value for key, value in frame.items() if key != "response"}, wire.Frame)
        self.followed_names = (sent.event_id, sent.item.id if sent.item else None)
        if sent.type == "conversation.item.create" and sent.item and (said := self.items.read(sent.item)):
            yield Followed(said)
        elif sent.type == "input_audio_buffer.commit":
            yield Followed(Commit(), respond=self.speech.commit_starts_reply)
        elif sent.type == "input_audio_buffer.clear":
            yield Followed(Clear())
        elif sent.type == "response.create":
            yield Followed(Request(), respond=True)
        elif sent.type == "conversation.item.truncate":
            self.responses.truncated(sent)


_Handler = Callable[[Any, wire.Frame], None]
_TRANSCRIPT = "conversation.item.input_audio_transcription"
# The older names in a row are the beta protocol's, which Voice Live still uses.
_TABLE: list[tuple[str, _Handler, str]] = [
    ("", RealtimeAdapter._configured, "session.created session.updated"),
    ("", RealtimeAdapter._rate_limits, "rate_limits.updated"),
    ("", RealtimeAdapter._item_added, "conversation.item.added conversation.item.done conversation.item.created"),
    ("", RealtimeAdapter._error, "error"),
    ("", RealtimeAdapter._key, "input_audio_buffer.dtmf_event_received"),
    ("speech", Speech.started, "input_audio_buffer.speech_started"),
    ("speech", Speech.stopped, "input_audio_buffer.speech_stopped"),
    ("speech", Speech.timed_out, "input_audio_buffer.timeout_triggered"),
    ("speech", Speech.committed, "input_audio_buffer.committed"),
    ("speech", Speech.cleared, "input_audio_buffer.cleared"),
    ("speech", Speech.transcript, f"{_TRANSCRIPT}.delta {_TRANSCRIPT}.updated"),
    ("speech", Speech.transcript, f"{_TRANSCRIPT}.completed {_TRANSCRIPT}.failed"),
    ("responses", Responses.created, "response.created"),
    ("responses", Responses.done, "response.done"),
    ("responses", Responses.audio, "response.output_audio.delta response.audio.delta"),
    ("responses", Responses.text, "response.output_text.delta response.text.delta"),
    ("responses", Responses.text, "response.output_audio_transcript.delta response.audio_transcript.delta"),
    ("responses", Responses.text_done, "response.output_text.done response.text.done"),
    ("responses", Responses.text_done, "response.output_audio_transcript.done response.audio_transcript.done"),
    ("responses", Responses.item_added, "response.output_item.added"),
    ("responses", Responses.item_done, "response.output_item.done"),
    ("responses", Responses.arguments, "response.function_call_arguments.delta response.function_call_arguments.done"),
    ("responses", Responses.hosted_arguments, "response.mcp_call_arguments.done"),
    ("hosted", HostedCalls.progressed, "response.mcp_call.in_progress response.mcp_call.completed"),
    ("hosted", HostedCalls.progressed, "response.mcp_call.failed"),
    ("responses", Responses.truncated, "conversation.item.truncated"),
    ("responses", Responses.remote_playback, "output_audio_buffer.started output_audio_buffer.stopped"),
    ("responses", Responses.remote_playback, "output_audio_buffer.cleared"),
]
_ROUTES = {kind: (part, handler) for part, handler, kinds in _TABLE for kind in kinds.split()}
