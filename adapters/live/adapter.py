"""One connection: the handshake, the audio clock, billing, errors, and what goes out."""

from collections.abc import Iterator, Mapping

import pybase64
from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.live import config, loudness, wire
from turnlog.adapters.live.backend import Backend
from turnlog.adapters.live.voice import Voice
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, Ending, Endpoint, Expiring, Failed, Followed, Link
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.values import (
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

# The provider drops audio beyond 1.2 times real time plus a burst of 5 s.
_CATCH_UP = 1.15
_BURST_SECONDS = 1
_TICK_MS = 100
_LATE_SECONDS = 0.15  # a microphone may be this late before silence fills in for it
_REMEMBERED_EVENTS = 1000
_NOT_THE_BACKEND = ("input_audio", "unknown_parameter", "immutable_field", "invalid_value", "call_output")
_TASK_FAILED = "That could not be completed."  # it is said aloud, so the error itself stays in the log
_ANSWER_NOW = "Reply to the user's latest message now."


class LiveAdapter(Adapter[config.LiveProfile]):
    def __init__(self, setup: Setup, profile: config.LiveProfile, link: Link) -> None:
        super().__init__(setup, profile, link)
        self.voice = Voice(self)
        self.backend = Backend(self)
        self._fork = link.resumption if isinstance(link.resumption, str) and not setup.call_id else None
        self._session_id: str | None = None
        self._ending: Ending | None = None
        self._ours = False  # until `open`; it stays false when we follow the capture of another client
        self._has_backend = not setup.delegate
        self._seed_size = 0
        self._audio_until = 0.0  # when the audio sent so far is used up
        self._unconfirmed = 0  # appends; nothing else is acknowledged
        self._followed_name: str | None = None
        self._inputs: dict[str, str] = {}  # by event id, until their request is made

    # Connecting

    def check(self, setup: Setup) -> None:
        if setup.turn_detection != {"type": "server_vad"}:
            raise UnsupportedError(f"{setup.model} takes turns by itself, and has no turn_detection settings.")
        if setup.call_id and (setup.instructions or setup.voice or setup.input_format != AudioFormat()):
            raise UnsupportedError(f"Attaching to {setup.model} cannot set instructions, voice or audio_format.")
        if setup.delegate and setup.tools:
            raise ConfigError("With delegate= the model calls no tools. Give one or the other.")
        try:
            config.configuration(self.profile, setup)
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"options= does not have the shape of GPT-Live's session: {error}.") from None

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        call_id = self.setup.call_id
        action = (call_id, "attach") if call_id else (self._fork, "fork") if self._fork else None
        return config.endpoint(self.profile, key, url, environ, action)

    def open(self, seed: Seed) -> None:
        self._ours, session = True, config.configuration(self.profile, self.setup)
        if self.setup.call_id:
            self.write({"type": "session.update", "session": self._tools_update() if self.setup.tools else {}})
        elif self._fork:
            forked = {"store": True, "audio": {"format": session["audio"]["format"]}}
            self.write({"type": "session.start", "session": forked})
        else:
            messages, left_out = config.seed_input(seed, self.link.memory.get("seed tokens", config.SEED_TOKENS))
            self._seed_size = len(messages)
            if left_out:
                self.emit(ev.SeedTrimmed(tuple(left_out), "the provider takes only text, and only so much"))
            self.write({"type": "session.start", "session": session | ({"input": messages} if messages else {})})

    def _tools_update(self) -> Json:
        return {"delegation": {"type": "responses", "responses": {"tools": config.tools(self.setup)}}}

    def _started(self, session: wire.Session) -> None:
        self.ready, self._session_id = True, session.id
        if self.setup.call_id:
            self._has_backend = (session.delegation or {}).get("type") == "responses"
        self.emit(ev.ConnectionOpened(self.link.resumption is not None))
        if self._ours and not self.setup.call_id:
            self._audio_until = self.clock.now - _LATE_SECONDS
            self.after("clock", _TICK_MS / 1000, self._keep_clock_running)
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
        if status == 404 and self.link.resumption:
            return Ending("closed", None, "hang_up")
        return super().diagnose_status(status, error)

    def say_goodbye(self) -> bool:
        """Only `session.closed` has the last billed seconds. An attached call is not ours to end."""
        if not self.setup.call_id:
            self.stop_timer("clock")
            self.write({"type": "session.close"})
        return not self.setup.call_id

    def close(self) -> None:
        self.backend.close()
        if self._ending and self._ending.next == "hang_up":
            self.voice.end_turn()

    def resumption(self) -> object:
        if self.setup.call_id:
            return self.setup.call_id if self.ready or self.link.resumption else None
        at_rest = self.voice.idle and self.backend.ready and not self.backend.in_hand() and not self._unconfirmed
        return self._session_id if self.profile.fork and at_rest else None

    # Receiving

    def receive(self, data: bytes) -> None:
        frame = jsontext.decode(wire.DECODER, data)
        if frame.type == "session.output_audio.delta":
            self.voice.audio(common.from_base64(frame.delta or ""))
            return
        if self.setup.call_id and self._is_repeat(frame):
            return
        match frame.type:
            case "session.output_transcript.delta":
                self.voice.output_fragment(frame)
            case "session.input_transcript.delta":
                self.voice.input_fragment(frame)
            case "response.event":
                self.backend.event(frame)
            case "session.delegation.created":
                self.backend.delegated(frame)
            case "session.started" | "session.updated" if not self.ready:
                self._started(frame.session or wire.Session())
            case "session.thinking.appended" | "session.commentary.appended" | "session.instructions.appended":
                self._unconfirmed = max(0, self._unconfirmed - 1)
            case "session.usage.updated":
                self._bill(frame.usage)
            case "session.closed":
                self._bill(frame.usage)
                self._closed(frame.reason or "closed")
            case "error":
                self._error(frame.error or common.WireError(), frame.client_event_id)

    def note_gap(self) -> None:
        self.backend.note_gap()

    def _is_repeat(self, frame: wire.Frame) -> bool:
        """Attaching replays the last few seconds under their original ids."""
        seen: dict[str, None] = self.link.memory.setdefault("events", {})
        if frame.event_id is None or frame.event_id in seen:
            return frame.event_id is not None
        seen[frame.event_id] = None
        if len(seen) > _REMEMBERED_EVENTS:
            del seen[next(iter(seen))]
        return False

    def _bill(self, bill: wire.Bill | None) -> None:
        memory, key = self.link.memory, f"seconds {self.setup.call_id or self.link.serial}"
        if bill and bill.seconds and (seconds := bill.seconds - memory.get(key, 0)) > 0:  # a running total
            memory[key] = bill.seconds
            self.emit(ev.UsageReported(Usage(billed_seconds=seconds)))

    def _closed(self, reason: str) -> None:
        error = Problem(reason, "the provider ended the session")
        if reason in ("close_requested", "remote_hangup") or self.setup.call_id:
            self._fail(Ending("closed", None, "hang_up"))
        else:
            self._fail(Ending("provider_error", error, "give_up" if reason == "content" else "redial"))

    def _fail(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self.emit(Failed(self._ending))

    def _error(self, error: common.WireError, name: str | None) -> None:
        problem, name = error.problem, error.client_event_id or name
        self.emit(ev.ProviderComplained(problem))
        if error.fatal or problem.code == "responses_validation_failed":
            self._fail(Ending("provider_error", problem, "give_up"))
        elif not self.ready:
            seed_too_long = self._seed_size > 0 and (error.param or "").endswith("input")
            if seed_too_long:
                self.link.memory["seed tokens"] = self.link.memory.get("seed tokens", config.SEED_TOKENS) // 2
            passing = error.passing or self._fork or seed_too_long
            self._fail(Ending("provider_error", problem, "redial" if passing else "give_up"))
        elif problem.code == "response_input_buffer_full":  # the cap is per session, and a refused result blocks all
            self._fail(Ending("provider_error", problem))
        elif "moderation" in f"{problem.code} {problem.message}".lower() or "content" in problem.code:
            self.voice.end_speech("failed", problem)
        elif self.backend.refused(name, problem):
            return
        elif name in self._inputs:
            self.emit(ev.ReplyGivenUp((self._inputs[name],), "refused", problem))
        elif not name and not error.param and not any(sign in problem.code for sign in _NOT_THE_BACKEND):
            self.backend.suspect(problem)

    # Sending

    def can_update(self, setup: Setup) -> bool:
        return setup.instructions == self.setup.instructions

    def send(self, id: str, content: Content) -> None:
        self.emit(ev.InputJoined(id))
        if isinstance(content, Update):
            self.write({"type": "session.update", "session": self._tools_update()})
        elif isinstance(content, ToolOutput) and id in self.backend.open_calls:
            self.backend.open_calls.remove(id)
            output = {"type": "function_call_output", "call_id": id, "output": jsontext.as_text(content.output)}
            self.write({"type": "response.item.create", "event_id": self.new_id("result"), "item": output})
        elif isinstance(content, ToolOutput) and id in self.backend.client_work:
            self.backend.client_work.remove(id)
            result = jsontext.as_text(content.output) if content.status == "ok" else _TASK_FAILED
            self._append("commentary", id, result, delegation_id=id)
            self.emit(ev.ReplyRequested((id,)))
            self.voice.owe([id])
        elif isinstance(content, Said):
            self._tell(id, content)

    def _tell(self, id: str, said: Said) -> None:
        """The voice and the backend each need telling: neither sees what the other is given."""
        message = said if isinstance(said, Message) else Message("context", common.tool_note(said))
        if message.text:
            self._append("thinking", id, f"The user typed: {message.text}" if message.role == "user" else message.text)
        if not self._has_backend:
            if message.images:
                self.emit(ev.SeedTrimmed((id,), "only a Responses backend can see an image"))
            return
        content: list[Json] = [{"type": "input_text", "text": message.text}] if message.text else []
        content += [{"type": "input_image", "image_url": common.data_url(i, self.link.images)} for i in message.images]
        self._inputs = dict(list(self._inputs.items())[-16:]) | {(name := self.new_id("item")): id}
        item = {"type": "message", "role": "user", "content": content}
        self.write({"type": "response.item.create", "event_id": name, "item": item})

    def _append(self, kind: str, id: str, text: str, delegation_id: str | None = None) -> None:
        pieces = config.append_pieces(text)
        for piece in pieces[: config.MOST_APPENDS]:
            self._unconfirmed += 1
            frame = {"event_id": self.new_id("append"), "content": piece, "delegation_id": delegation_id}
            self.write({"type": f"session.{kind}.append", **frame})
        if len(pieces) > config.MOST_APPENDS and self._ours:
            self.emit(ev.SeedTrimmed((id,), "the voice model was given only the beginning of this text"))

    def takes_request(self) -> bool:
        return self.backend.ready

    def request(self, causes: ev.Causes) -> None:
        if self.setup.call_id and all(cause.startswith(("turn_", "speech_")) for cause in causes) and causes:
            self.voice.owe(list(causes))  # the call went on while we were away, and the voice is answering these
        elif not self._has_backend:
            self._append("instructions", "", _ANSWER_NOW)
            self.voice.owe(list(causes))
        else:
            self.backend.request(causes, self.new_id(f"ask{self.link.tag}") if self._ours else self._followed_name)

    def flush(self) -> None:
        if self._ours and self.backend.needs_continuation:  # nobody awaits these results, but they block all else
            self.request(())

    def takes_audio(self, ms: float) -> bool:
        return self._audio_until - self.clock.now <= _BURST_SECONDS

    def send_audio(self, data: bytes) -> None:
        seconds = len(data) / self.setup.input_format.bytes_per_ms / 1000
        self._audio_until = max(self._audio_until, self.clock.now) + seconds / _CATCH_UP
        self._write_audio(data)

    def _write_audio(self, data: bytes) -> None:
        self.frames.append(b'{"type":"session.input_audio.append","audio":"%b"}' % pybase64.b64encode(data))

    def _keep_clock_running(self) -> None:
        """Input audio is the model's clock: without it, it never speaks."""
        if self.clock.now >= self._audio_until + _LATE_SECONDS:
            self._write_audio(loudness.silence(self.setup.input_format, _TICK_MS))
        self.after("clock", _TICK_MS / 1000, self._keep_clock_running)

    def truncate(self, response_id: str, heard_ms: int) -> None:
        if self.voice.speech and self.voice.speech.id == response_id:
            self.voice.speech.silenced = True

    def abandon(self, error: Problem) -> None:
        self.backend.abandon(error)

    # Following

    def follow(self, frame: Json) -> Iterator[Followed]:
        sent = common.shaped(frame, wire.Frame)
        self._followed_name = sent.event_id
        if sent.type == "session.start" and (session := sent.session):
            format = common.format_from_json((session.audio or {}).get("format"), AudioFormat())
            self.setup = structs.replace(
                self.setup, instructions=session.instructions, input_format=format, output_format=format
            )
            yield from (Followed(said, seed=True) for item in session.input or () if (said := self._read(item)))
        elif sent.type == "response.item.create" and sent.item and (said := self._read(sent.item)):
            yield Followed(said)
        elif sent.type.endswith(".append") and sent.content:
            yield Followed(Message("context", sent.content))
        elif sent.type == "response.create":
            yield Followed(Request(), respond=True)

    def _read(self, item: wire.Item) -> Said | None:
        if item.type == "function_call_output" and item.call_id:
            return ToolOutput(item.call_id, "", "ok", item.output)
        text = "\n".join(part.text for part in item.parts if part.text)
        images = common.stored_images([part.image_url for part in item.parts], self.link)
        role = item.role if item.role in ("user", "assistant") and not common.is_tool_note(text) else "context"
        return Message(role, text, images) if item.parts else None
