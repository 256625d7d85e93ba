"""One connection: the handshake, resumption, closes, and what goes out."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pybase64
from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.gemini import config, following, wire
from turnlog.adapters.gemini.calls import Calls
from turnlog.adapters.gemini.exchanges import Exchanges, Prompt
from turnlog.adapters.gemini.models import GeminiProfile
from turnlog.adapters.gemini.speech import Speech
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, AudioReceived, Ending, Endpoint, Expiring, Failed, Followed, Link
from turnlog.core.errors import ConfigError
from turnlog.core.values import Commit, Content, Json, Message, Problem, Said, Seed, Setup, ToolOutput, Update

_MIC_PAUSE_SECONDS = 1
_RESUME_ATTEMPTS = 2


@dataclass(frozen=True, repr=False)
class _Resumption:
    handle: str
    setup: Setup
    failures: int = 0


class GeminiAdapter(Adapter[GeminiProfile]):
    def __init__(self, setup: Setup, profile: GeminiProfile, link: Link) -> None:
        super().__init__(setup, profile, link)
        self.exchanges = Exchanges(self)
        self.speech = Speech(self)
        self.calls = Calls(self)
        if not (isinstance(link.resumption, _Resumption) and link.resumption.setup == setup):
            link.resumption = None
        self._resumption = link.resumption
        self._handle_is_current = self.resumed = self._resumption is not None
        self.unconfirmed = False  # something was sent that no reply has shown to have arrived
        self.taking_history = False
        self._model = setup.model_name
        self._seed: Seed = []
        self._seed_in_doubt = False
        self._turns: list[Json] = []  # kept until `flush`, so that a request can ride on them
        self._last_sent = "setup"
        self._last_audio_at = -math.inf
        self._audio_frame = b'{"realtimeInput":{"audio":{"mimeType":"audio/pcm;rate=%d","data":"%%b"}}}' % (
            setup.input_format.rate
        )

    # Connecting

    def check(self, setup: Setup) -> None:
        try:
            config.configuration(self.profile, setup)
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"options= does not have the shape of Gemini's setup: {error}.") from None

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        endpoint, self._model = config.locate(self.profile, self.setup, key, environ)
        return endpoint._replace(url=url) if url else endpoint

    def open(self, seed: Seed) -> None:
        body: Json = {"model": self._model} | config.configuration(self.profile, self.setup)
        realtime = body.get("realtimeInputConfig", {})
        self.speech.interrupts = realtime.get("activityHandling") != "NO_INTERRUPTION"
        if realtime.get("automaticActivityDetection", {}).get("disabled") and self.setup.turn_detection:
            self.setup = structs.replace(self.setup, turn_detection=None)
        self._declare_tools()
        if self._resumption:
            body["sessionResumption"] = body["sessionResumption"] | {"handle": self._resumption.handle}
        elif seed:
            self._seed = seed
            self.taking_history = self.profile.history_config and "plain seed" not in self.link.memory
            body |= {"historyConfig": {"initialHistoryInClientContent": True}} if self.taking_history else {}
        self.write({"setup": body})

    def _declare_tools(self) -> None:
        # Extended thinking's calls are non-blocking in name, but it holds its turn open for their results.
        holds_turn = config.thinks_at_length(self.profile, self.setup)
        self.calls.blocking = {
            t.name: holds_turn or config.blocks(self.profile, self.setup, t) for t in self.setup.tools
        }

    def _become_ready(self) -> None:
        self.ready = True
        self.emit(ev.ConnectionOpened(self.resumed))
        if self._seed:
            turns = [self._turn(said) for _, said in self._seed]
            if "plain seed" in self.link.memory:
                turns = [_as_one_turn(turns)]
            self.write({"clientContent": {"turns": turns, "turnComplete": self.taking_history}})
            self._seed = []
            self._seed_in_doubt = self.unconfirmed = True

    def diagnose(self, code: int, reason: str) -> Ending:
        last_sent = "the conversation so far, as clientContent" if self._seed_in_doubt else self._last_sent
        error = Problem(f"close_{code}", f"{reason or 'the connection was closed'} (last sent: {last_sent})")
        redial, lower = Ending("read_failed" if code == 1006 else "closed", error, "redial", code), reason.lower()
        if code in (1007, 1008) and "aborted" not in lower and self.resumed and not self.ready:
            self._resumption = None
            return redial
        if code == 1007 and self._seed_in_doubt and "plain seed" not in self.link.memory and "api key" not in lower:
            self.link.memory["plain seed"] = True
            return redial
        if code == 1008 and self.calls.blocked:  # some models refuse realtime input while they wait for a result
            self.link.memory["gate input"] = True
            return redial
        passing = "aborted" in lower or "session not found" in lower
        out_of_quota = "quota" in lower and "concurren" not in lower
        if (code in (1007, 1008) and not passing) or out_of_quota:
            return Ending("provider_error", error, "give_up", code)
        return redial

    def close(self) -> None:
        self.speech.close()

    def resumption(self) -> object:
        if self._resumption is None:
            return None
        if not self.ready:
            failures = self._resumption.failures + 1
            return replace(self._resumption, failures=failures) if failures < _RESUME_ATTEMPTS else None
        covered = self._at_rest and (self._handle_is_current or self.profile.resumes_past_handle)
        return replace(self._resumption, failures=0) if covered else None

    @property
    def _at_rest(self) -> bool:
        return self.exchanges.idle and self.speech.idle and not self.calls.open and not self.unconfirmed

    def note_activity(self) -> None:
        self._handle_is_current = False

    # Receiving

    def receive(self, data: bytes) -> None:
        frame = jsontext.decode(wire.DECODER, data)
        content, exchanges = frame.server_content, self.exchanges
        parts = (content.model_turn.parts if content and content.model_turn else None) or ()
        audio = [
            common.from_base64(part.inline_data.data)
            for part in parts
            if part.inline_data and _is_audio(part.inline_data)
        ]
        if frame.setup_complete is not None and not self.ready:
            self._become_ready()
        if frame.voice_activity:
            self.speech.activity(frame.voice_activity.type)
        if content:
            self._content(content, parts, audio)
        if frame.tool_call:
            self.calls.made(frame.tool_call.function_calls or [])
        if frame.tool_call_cancellation:
            self.calls.cancelled(frame.tool_call_cancellation.ids)
        if content and content.turn_complete:
            self.note_activity()
            self._seed_in_doubt = False
            exchanges.turn_complete(content, frame.usage_metadata)
        else:
            exchanges.bill(frame.usage_metadata)
        if (update := frame.session_resumption_update) and update.new_handle and update.resumable is not False:
            self._resumption, self._handle_is_current = _Resumption(update.new_handle, self.setup), self._at_rest
            self.emit(ev.ResumptionPointSaved())
        if frame.go_away:
            seconds = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", frame.go_away.time_left)
            self.emit(Expiring(self.clock.now + (float(seconds[1]) if seconds else 0), warning=True))
        if frame.error:
            self._error(Problem(frame.error.status, frame.error.message))

    def _content(self, content: wire.ServerContent, parts: Iterable[wire.Part], audio: list[bytes]) -> None:
        exchanges = self.exchanges
        if content.input_transcription and content.input_transcription.text:
            self.speech.transcript(content.input_transcription.text)
        for part in parts:
            if part.text:
                exchanges.text(part.text, "thought" if part.thought else "written")
            if part.function_call:
                self.calls.made([part.function_call])
        if content.output_transcription and content.output_transcription.text:
            exchanges.text(content.output_transcription.text, "spoken")
        for data in audio:
            generation = exchanges.generation()
            generation.spoke, self._seed_in_doubt = True, False
            self.events.append(AudioReceived(generation.id, data))
        if content.generation_complete and exchanges.current:
            # With extended thinking it may have been only filler, which the turn's end would have shown.
            exchanges.current.generated = not config.thinks_at_length(self.profile, self.setup)
        if content.waiting_for_input:
            exchanges.await_output()
        if content.interrupted:
            exchanges.interrupted()

    def _error(self, error: Problem) -> None:
        self.emit(ev.ProviderComplained(error))
        if not self.ready:
            self.emit(Failed(Ending("provider_error", error, "give_up")))
        elif self.exchanges.current is None and self.exchanges.due:
            self.emit(ev.ReplyGivenUp(tuple(self.exchanges.due.pop(0).causes), "failed", error))

    # Sending

    def write(self, frame: Json) -> None:
        self._last_sent = next(iter(frame))
        super().write(frame)

    @property
    def _gated(self) -> bool:
        return (self.profile.gate_input_during_call or "gate input" in self.link.memory) and self.calls.blocked

    def takes(self, content: Content) -> bool:
        return not (isinstance(content, Commit) and self._gated)

    def can_update(self, setup: Setup) -> bool:
        return self.profile.context_update

    def send(self, id: str, content: Content) -> None:
        self.note_activity()
        if isinstance(content, Commit):
            self.flush()
            self.speech.commit(id)
            return
        self.emit(ev.InputJoined(id))
        if isinstance(content, ToolOutput) and (response := self.calls.answer(content)):
            self.flush()
            self.write({"toolResponse": {"functionResponses": [response]}})
        elif isinstance(content, Update):
            self.flush()
            self._declare_tools()
            update = config.changeable(self.profile, self.setup)
            self.write({"contextUpdate": update | {"tools": {"tools": update["tools"]}}})
        elif isinstance(content, Said):
            self.unconfirmed = True
            self._turns.append(self._turn(content))

    def _turn(self, said: Said) -> Json:
        # Tool rounds go as text: only some models take function parts in history, and only in a seed.
        if not isinstance(said, Message):
            return {"role": "user", "parts": [{"text": common.tool_note(said)}]}
        parts: list[Json] = [{"inlineData": _blob(self.link.images[i.digest], i.media_type)} for i in said.images]
        parts += [{"text": said.text}] if said.text else []
        return {"role": "model" if said.role == "assistant" else "user", "parts": parts}

    def request(self, causes: ev.Causes) -> None:
        self.note_activity()
        self._write_turns(complete=True)
        self.unconfirmed = False  # from here on the prompt stands for all that was sent before it
        self.exchanges.ask(Prompt("typed", list(causes)))

    def flush(self) -> None:
        if self._turns:
            self._write_turns(complete=False)

    def _write_turns(self, *, complete: bool) -> None:
        turns, self._turns = self._turns, []
        self.write({"clientContent": {"turns": turns, "turnComplete": complete}})

    def takes_audio(self, ms: float) -> bool:
        return not (self.calls.open and self._gated)

    def send_audio(self, data: bytes) -> None:
        if self.setup.turn_detection is None and not self.speech.speaking:
            self.flush()
            self.write({"realtimeInput": {"activityStart": {}}})
            self.speech.start(expects_reply=False)
        elif self.setup.turn_detection is not None and self._last_audio_at == -math.inf:
            self.after("microphone", _MIC_PAUSE_SECONDS, self._end_stream_if_paused)
        self._last_audio_at, self.speech.fresh_audio, self._last_sent = self.clock.now, True, "realtimeInput"
        self.frames.append(self._audio_frame % pybase64.b64encode(data))

    def _end_stream_if_paused(self) -> None:
        """Voice detection only ends an utterance when it gets more audio, or is told that none is coming."""
        left = _MIC_PAUSE_SECONDS if self._gated else self._last_audio_at + _MIC_PAUSE_SECONDS - self.clock.now
        if left > 1e-6:
            self.after("microphone", left, self._end_stream_if_paused)
        else:
            self._last_audio_at = -math.inf
            self.write({"realtimeInput": {"audioStreamEnd": True}})

    def send_video(self, data: bytes, media_type: str) -> None:
        if not self._gated:
            self.write({"realtimeInput": {"video": _blob(data, media_type)}})

    def abandon(self, error: Problem) -> None:
        self.exchanges.abandon(error)

    def holds_input(self) -> bool:
        return not self.exchanges.idle

    def follow(self, frame: Json) -> Iterable[Followed]:
        return following.follow(self, frame)


def _is_audio(blob: wire.Blob) -> bool:
    return not blob.mime_type or blob.mime_type.startswith("audio/")


def _blob(data: bytes, media_type: str) -> Json:
    return {"mimeType": media_type, "data": pybase64.b64encode_as_string(data)}


def _as_one_turn(turns: list[Json]) -> Json:
    """For a server that refuses history: the same conversation, quoted in one user turn."""
    parts: list[Json] = [{"text": "[The conversation so far follows. Do not reply to it.]"}]
    for turn in turns:
        parts += [{"text": f"{turn['role']}: {part['text']}"} if "text" in part else part for part in turn["parts"]]
    return {"role": "user", "parts": parts}
