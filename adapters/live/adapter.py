"""One connection to GPT-Live: its handshake, its end, and what goes out when."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec import structs

from turnlog.adapters import common, seeds
from turnlog.adapters.live import capture, config, wire
from turnlog.adapters.live.audio import AudioClock
from turnlog.adapters.live.backend import REQUEST_PREFIX, Backend
from turnlog.adapters.live.port import Port
from turnlog.adapters.live.receipts import NO_INPUT, Receipts
from turnlog.adapters.live.voice import Voice
from turnlog.core import jsontext, wording
from turnlog.core.adapter import Ending, Endpoint, Expiring, Failed, Followed, KeyPressed, Link
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log import events as ev
from turnlog.core.log.values import (
    AudioFormat,
    Content,
    Json,
    Message,
    Problem,
    Request,
    Said,
    Seed,
    Setup,
    ToolOutput,
    Update,
    Usage,
)

_Told = TypeVar("_Told", bound=Content | Said)
_ITEM_ROOM = 16_384  # half of the reported cap on a session's items, which counts their JSON
_NOT_THE_BACKEND = (
    "input_audio",
    "unknown_parameter",
    "immutable_field",
    "invalid_value",
    "call_output",
    "session_closed",
)
_TASK_FAILED = "That could not be completed."
_TYPED = "The user typed: "
_ANSWER_NOW = "Reply to the user's latest message now."
_GO_ON = "Carry the conversation on."
_STOP = "What you were just saying was cut off. Leave the rest unsaid, without remark, and carry on at the next turn."


def _is_moderation(problem: Problem) -> bool:
    return "moderation" in f"{problem.code} {problem.message}".lower() or "content" in problem.code


class LiveAdapter(Port):
    """A connection begins a session with a seed, forks a stored one, or attaches to a call that outlives it.

    The session has two actors. The voice listens and speaks on a timeline that input audio drives, and hands work to
    the backend, which calls the tools. Neither sees what the other is given, so a message goes to both.

    Nothing ties speech to its cause, and text sent during speech may be answered within it (reported). So the backend
    gets a typed message at once, but the voice's copy and the request for a reply wait until the last prompt's reply
    is over. Only the request that continues a tool round never waits.

    On attaching, the provider sends the last few seconds' frames again under their old ids, its running total of
    seconds goes on, and its calls are still open. All three are taken from the log, so the process may be a new one.
    """

    def __init__(self, setup: Setup, profile: config.LiveProfile, link: Link) -> None:
        super().__init__(setup, profile, link)
        self._voice = Voice(self, lambda: self._backend.in_hand())
        self._receipts = Receipts(self, self._voice.make_due)
        self._backend: Backend = Backend(self, self._voice, self._receipts)
        self._audio = AudioClock(self)
        self._fork = link.resumption if isinstance(link.resumption, str) and not setup.call_id else None
        self._session_id: str | None = None
        self._ending: Ending | None = None
        self._call_goes_on = False  # we have closed this session, and the next is to hear the rest of a turn
        self._has_backend = not setup.delegate
        self._billed_seconds = link.past.metered_seconds if setup.call_id else 0
        self._for_voice: dict[str, str] = {}  # texts by input, until the voice takes a prompt
        self._pending_appends = 0
        self._tools_forbidden = False

    # Connecting

    @staticmethod
    def without_tools(options: Json) -> Json:
        backend = Port.without_tools(config.backend_options(Setup(model="", options=options)))
        return options | (config.backend_update(**backend) if backend else {"delegation": {}})

    def check(self, setup: Setup) -> None:
        if setup.turn_detection != {"type": "server_vad"}:
            raise UnsupportedError(f"{setup.model} takes turns by itself, and has no turn_detection settings.")
        if setup.call_id and (setup.instructions or setup.voice or setup.input_format != AudioFormat()):
            raise UnsupportedError(f"Attaching to {setup.model} cannot set instructions, voice or audio_format.")
        if setup.delegate and setup.tools:
            raise ConfigError("With delegate= the model calls no tools. Give one or the other.")
        try:
            config.configuration(self.profile, setup)
        except (TypeError, AttributeError, ValueError) as error:
            raise ConfigError(f"options= does not have the shape of GPT-Live's session: {error}.") from None

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        call_id = self.setup.call_id
        action = (call_id, "attach") if call_id else (self._fork, "fork") if self._fork else None
        return config.endpoint(self.profile, key, url, environ, action)

    def open(self, seed: Seed) -> None:
        self.following, session = False, config.configuration(self.profile, self.setup)
        if self.setup.call_id:
            changes = config.backend_update(tools=config.tools(self.setup)) if self.states_tools else {}
            self.write({"type": "session.update", "event_id": self.new_id("attach"), "session": changes})
        elif self._fork:
            forked = {"store": True, "audio": {"format": session["audio"]["format"]}}
            self.write({"type": "session.start", "session": forked})
        else:
            messages = self._seeded([(id, self._speakable(said)) for id, said in seed])
            self.write({"type": "session.start", "session": session | ({"input": messages} if messages else {})})

    def _seeded(self, seed: Seed) -> list[Json]:
        if with_images := tuple(id for id, said in seed if isinstance(said, Message) and said.images):
            self.seed_losses.append(ev.SeedTrimmed(with_images, "the provider takes only text"))
        texts = [(id, said) for id, said in seed if seeds.text_of(said)]
        kept = seeds.what_fits(self, texts)
        return [config.seed_message(said) for _, said in kept]

    def _started(self, session: wire.Session) -> None:
        self.ready, self._session_id = True, session.id
        self.emit(ev.ConnectionOpened(self.link.resumption is not None or bool(self.link.past.frames_read)))
        if self.setup.call_id:
            self._has_backend = (session.delegation or {}).get("type") == "responses"
        elif not self.following:
            self._audio.start()
            if session.expires_at and (at := session.expires_at - self.link.epoch) > self.clock.now:
                self.emit(Expiring(at))

    def diagnose(self, code: int, reason: str) -> Ending:
        error = Problem(f"close_{code}", reason or "the provider closed the connection")
        if self._ending:
            return self._ending._replace(close_code=code)
        if common.names_fatal_error(reason):
            return Ending("provider_error", error, "give_up", code)
        if code == 1000 and self.setup.call_id:
            return Ending("closed", None, "hang_up", code)
        return Ending("read_failed" if code == 1006 else "closed", error, "redial", code)

    def diagnose_status(self, status: int, error: Problem) -> Ending:
        if self._fork:
            return Ending("dial_failed", error)  # the next attempt seeds
        if status == 404 and self.setup.call_id and self.link.past.frames_read:
            return Ending("closed", None, "hang_up")  # the call ended while we were away
        return super().diagnose_status(status, error)

    def probe(self) -> bool:
        self.write({"type": "session.update", "event_id": self.new_id("probe"), "session": {}})
        return True

    def say_goodbye(self, ending: Ending) -> bool:
        """Only `session.closed` has the last billed seconds. An attached call is not ours to end."""
        self._voice.end_if_paused()
        self._call_goes_on = ending.reason != "closed"
        if not self.setup.call_id:
            self._audio.stop()
            self.write({"type": "session.close"})
        return not self.setup.call_id

    def close(self) -> None:
        self._backend.close()
        self._voice.end_if_paused()
        may_go_on = self._call_goes_on and (turn := self._voice.caller.turn) and turn.reply_began_ms is None
        if self._ending and self._ending.next == "hang_up" and not may_go_on:
            self._voice.caller.end_turn()

    def resumption(self) -> object:
        if self.setup.call_id:
            return self.setup.call_id if self.ready or self.link.resumption else None
        unsure = self._pending_appends or self._for_voice or self._receipts.awaited
        busy = self._voice.speech or self._voice.due or self._backend.in_hand() or not self._takes_prompt
        return self._session_id if self.profile.fork and not (unsure or busy) else None

    # Receiving

    def receive(self, data: bytes) -> None:
        frame = self.decode(wire.DECODER, data, wire.SPARE_KEYS)
        if frame.type == "session.output_audio.delta":
            self._voice.audio(common.from_base64(frame.delta or ""))
            return
        if self.setup.call_id and frame.event_id in self.link.past.frames_read:
            return
        start_ms = frame.start_ms or 0
        match frame.type:
            case "session.output_transcript.delta":
                self._voice.output_fragment(frame.delta or "", start_ms, frame.end_ms or start_ms)
            case "session.input_transcript.delta":
                self._voice.input_fragment(frame.delta or "", start_ms, frame.end_ms or start_ms)
            case "transport.dtmf.received" if isinstance(frame.event, str):
                self.emit(KeyPressed(frame.event))
            case "response.event" if isinstance(frame.event, wire.BackendEvent):
                self._backend.event(frame.event, frame.delegation_id)
            case "session.delegation.created" if frame.delegation:
                self._backend.delegated(frame.delegation, frame.client_event_id, frame.offset_ms or 0)
            case "session.updated" if self.ready or self._receipts.input_of(frame.client_event_id):
                self._receipt(frame.client_event_id)
            case "session.started" | "session.updated" if not self.ready:
                self._started(frame.session or wire.Session())
            case "session.thinking.appended" | "session.commentary.appended" | "session.instructions.appended":
                self._pending_appends = max(0, self._pending_appends - 1)
            case "session.usage.updated":
                self._bill(frame.usage)
            case "session.closed":
                self._bill(frame.usage)
                self._closed(frame.reason or "closed")
            case "error":
                self._error(frame.error or common.WireError(), frame.client_event_id)
        if self.setup.call_id and frame.event_id:
            self.emit(ev.FramesRead((frame.event_id,)))

    def note_gap(self) -> None:
        self._backend.note_gap()

    def _receipt(self, echo: str | None) -> None:
        id = self._receipts.input_of(echo) if echo else next(iter(self._receipts.awaited), "")  # a gateway may strip it
        if self._ending:
            return  # what ended the connection may have been this send's refusal
        if self.ready:
            self._receipts.arrived(id)
        elif id != NO_INPUT:  # it was for our last connection, so that send need not be repeated
            self._backend.open_calls.discard(id)
            self.emit(ev.InputJoined(id))

    def _bill(self, bill: wire.Bill | None) -> None:
        if bill and bill.seconds and bill.seconds > self._billed_seconds:  # a running total
            self.emit(ev.UsageReported(Usage(billed_seconds=bill.seconds - self._billed_seconds)))
            self._billed_seconds = bill.seconds

    def _closed(self, reason: str) -> None:
        error = Problem(reason, "the provider ended the session")
        if reason in ("close_requested", "remote_hangup") or self.setup.call_id:
            self._fail(Ending("closed", None, "hang_up"))
        else:
            self._fail(Ending("provider_error", error, "give_up" if reason == "content" else "redial"))

    def _fail(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self.emit(Failed(self._ending))

    def _error(self, error: common.WireError, echo: str | None) -> None:
        problem, echo = error.problem, error.client_event_id or echo
        id = self._receipts.input_of(echo)
        self.emit(ev.ProviderComplained(problem))
        if error.fatal or problem.code == "responses_validation_failed":
            self._fail(Ending("provider_error", problem, "give_up"))
        elif self._ending:
            self._backend.end_if_failed(problem)  # anything else follows from the error that ended this connection
        elif not self.ready and (not self.setup.call_id or "attach" in str(echo) or "session" in str(error.param)):
            self._start_refused(error)  # on an attached call, other errors ahead of the start are replayed ones
        elif problem.code == "response_input_buffer_full":
            self._out_of_room(problem)
        elif _is_moderation(problem) and not str(echo).startswith(("item", REQUEST_PREFIX)):
            self._voice.end_speech(problem)
        elif self._backend.refused(echo, problem):
            return
        elif id and str(echo).startswith("item"):
            self._reject(id, problem)
        elif id and str(echo).startswith("receipt"):
            self._receipts.arrived(id)  # a refusal of the empty update is as good a receipt
        elif not echo and not error.param and not any(sign in problem.code for sign in _NOT_THE_BACKEND):
            self._backend.suspect(problem)

    def _start_refused(self, error: common.WireError) -> None:
        if seed_too_long := (error.param or "").endswith("input"):
            tokens, entry_bytes = self.profile.seed_tokens, self.profile.seed_entry_bytes
            self.adjust_profile(seed_tokens=tokens // 2, seed_entry_bytes=entry_bytes // 2)  # ours is an estimate
        passing = error.passing or self._fork or seed_too_long
        self._fail(Ending("provider_error", error.problem, "redial" if passing else "give_up"))

    def _reject(self, id: str, problem: Problem) -> None:
        self._receipts.awaited.pop(id, None)
        self._for_voice.pop(id, None)
        self.emit(ev.InputRejected(id, problem))

    def _out_of_room(self, problem: Problem) -> None:
        """The cap on items is per session, and a refused result blocks all later work (reported). It may have been
        lifted, so nothing is shortened before it is met. The next connection is sent what has no receipt, shortened.
        """
        awaited, attached = self._receipts.awaited, bool(self.setup.call_id)
        item_bytes = _ITEM_ROOM // max(1, len(awaited))
        if attached and awaited and 0 < self.profile.item_bytes <= item_bytes:
            self._reject(next(iter(awaited)), problem)  # it cannot be shorter, and this call has no other session
            return
        self._ending = ending = Ending("provider_error", problem)
        self.adjust_profile(item_bytes=item_bytes)
        # An attached call would replay the refused item's receipt, unless we stay to read it.
        self.after("leave", 1 if attached else 0, lambda: self._fail(ending))

    # Sending

    @property
    def _takes_prompt(self) -> bool:
        return self._voice.takes_prompt and not self._backend.busy and not any(self._receipts.awaited.values())

    def takes(self, content: Content) -> bool:
        """With no backend, the voice's copy of a message is the only one."""
        return self._has_backend or not (isinstance(content, Message) and content.role == "user") or self._takes_prompt

    def can_update(self, setup: Setup) -> bool:
        return setup.instructions == self.setup.instructions

    def _speakable(self, content: _Told) -> _Told:
        """With no backend in between, the voice would read an error out."""
        if isinstance(content, ToolOutput) and content.status != "ok" and not self._has_backend:
            return structs.replace(content, output=_TASK_FAILED)
        return content

    def send(self, id: str, content: Content) -> None:
        content = self._speakable(content)
        if isinstance(content, ToolOutput) and id in self._backend.open_calls:
            self._backend.open_calls.remove(id)
            if not self._has_backend:
                self._append("commentary", id, jsontext.as_text(content.output), delegation_id=id)
                self.emit(ev.ReplyRequested((id,)))
                self._receipts.ask(id, prompts=(id,))
                return
            output = self._fitted(id, jsontext.as_text(content.output))
            self._create_item("result", id, {"type": "function_call_output", "call_id": id, "output": output})
        elif isinstance(content, Said):
            self._tell(id, content if isinstance(content, Message) else Message("context", wording.tool_note(content)))
        sets_tools = isinstance(content, Update) and self.states_tools and (self._has_backend or self.setup.tools)
        self._receipts.ask(id, changes=config.backend_update(tools=config.tools(self.setup)) if sets_tools else None)

    def _tell(self, id: str, message: Message) -> None:
        if message.role != "user":
            message = Message("context", wording.as_note(message))
        if message.text:
            self._for_voice[id] = _TYPED + message.text if message.role == "user" else message.text
        self._backend.has_message |= message.role == "user"
        if self._takes_prompt or message.role != "user":
            self._tell_voice()
        urls = [common.data_url(image, self.link.images) for image in message.images]
        if urls and (not self._has_backend or sum(map(len, urls)) > (self.profile.item_bytes or float("inf"))):
            self.emit(ev.SeedTrimmed((id,), "only a Responses backend that has room for it can see an image"))
            urls = []
        if self._has_backend:
            text = self._fitted(id, message.text or ("" if urls else "[an image that was too large]"))
            content: list[Json] = [{"type": "input_text", "text": text}] if text else []
            content += [{"type": "input_image", "image_url": url} for url in urls]
            self._create_item("item", id, {"type": "message", "role": "user", "content": content})

    def withhold(self, words: str) -> None:
        self._for_voice = {id: text for id, text in self._for_voice.items() if text != _TYPED + words}

    def _tell_voice(self) -> None:
        for id in list(self._for_voice):
            self._append("thinking", id, self._for_voice.pop(id))

    def _fitted(self, id: str, text: str) -> str:
        fitted = jsontext.shortened(text, self.profile.item_bytes) if self.profile.item_bytes else text
        if fitted is not text:
            self.emit(ev.SeedTrimmed((id,), "the backend has room for only the beginning of this text"))
        return fitted

    def _create_item(self, kind: str, id: str, item: Json) -> None:
        self.write({"type": "response.item.create", "event_id": self.event_id(kind, id), "item": item})

    def _append(self, kind: str, id: str, text: str, delegation_id: str | None = None) -> None:
        pieces = config.append_pieces(text)
        for piece in pieces[: config.MOST_APPENDS]:
            self._pending_appends += 1
            frame = {"event_id": self.new_id("append"), "content": piece, "delegation_id": delegation_id}
            self.write({"type": f"session.{kind}.append", **frame})
        if len(pieces) > config.MOST_APPENDS and not self.following:
            self.emit(ev.SeedTrimmed((id,), "the voice model was given only the beginning of this text"))

    def takes_request(self) -> bool:
        if self._ending or (self._has_backend and self._backend.open_calls):
            return False
        return self._backend.can_continue or self._takes_prompt

    def request(self, causes: ev.Causes) -> None:
        if causes and not (causes := self._backend.take_over(causes)):
            return
        self._tell_voice()
        if self._has_backend:
            self._forbid_tools(self.link.rounds.must_answer())
            name = self.followed_id if self.following else self.event_id(REQUEST_PREFIX, (*causes, "reply")[0])
            self._backend.request(causes, name)
        else:
            self._append("instructions", "", _ANSWER_NOW)
            self._voice.prompts.update(causes)
            self._voice.prompted()
            self._receipts.ask(NO_INPUT, prompts=causes)

    def takes_direction(self, ahead_of_results: bool = False) -> bool:
        voice = self._voice
        return not (
            self._ending or voice.speech or voice.caller.turn or voice.due or any(self._receipts.awaited.values())
        )

    def direct(self, id: str, direction: Request) -> None:
        """Commentary is the one append that is to be spoken and does not last, and it need not wait for the backend."""
        self._tell_voice()
        how = f"Not to be read out, but to be followed in what you say now: {direction.instructions or _GO_ON}"
        self._append("commentary", id, direction.words or how)
        self._voice.directions.add(id)
        self._receipts.ask(NO_INPUT, prompts=(id,))

    def _forbid_tools(self, forbid: bool) -> None:
        """A request has no settings of its own, so the session's are changed for as long as it takes."""
        if forbid != self._tools_forbidden:
            self._tools_forbidden = forbid
            choice = "none" if forbid else config.backend_options(self.setup).get("tool_choice", "auto")
            changes = config.backend_update(tool_choice=choice)
            self.write({"type": "session.update", "event_id": self.new_id("choice"), "session": changes})

    def flush(self) -> None:
        if self._tools_forbidden and not self._backend.busy:
            self._forbid_tools(False)
        if self._backend.is_forsaken and not (self.following or self._ending):
            self.request(())  # or its results would block all other work
        if self._for_voice and self._takes_prompt:
            self._tell_voice()

    def takes_audio(self, ms: float) -> bool:
        return self._audio.has_room

    def send_audio(self, data: bytes) -> None:
        self._audio.send(data)

    def truncate(self, response_id: str, heard_ms: int) -> None:
        if self._voice.silence(response_id):
            self._append("instructions", "", _STOP)  # the only frame that may interrupt speech (vendor's guide)

    def abandon(self, error: Problem) -> None:
        self._backend.abandon(error)

    def follow(self, frame: Json) -> Iterator[Followed]:
        sent = common.shaped(frame, wire.Frame)
        self.followed_id = sent.event_id
        if sent.content == _STOP and (speech := self._voice.speech):
            self._voice.silence(speech.id)
        return capture.read(self, sent)
