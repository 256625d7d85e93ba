"""One connection: the handshake, resumption, and the routing of frames to the parts."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pybase64

from turnlog.adapters import common, seeds
from turnlog.adapters.gemini import closes, config, following, wire
from turnlog.adapters.gemini.calls import Call, Calls
from turnlog.adapters.gemini.models import GeminiProfile
from turnlog.adapters.gemini.port import Port
from turnlog.adapters.gemini.prompts import Prompt, Prompts
from turnlog.adapters.gemini.receipts import Receipts
from turnlog.adapters.gemini.replies import Replies
from turnlog.adapters.gemini.speech import Speech
from turnlog.core import wording
from turnlog.core.adapter import Ending, Endpoint, Expiring, Failed, Followed, Link
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log import events as ev
from turnlog.core.log.values import (
    Commit,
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
)

_MIC_PAUSE_SECONDS = 1
_RESUME_ATTEMPTS = 2


@dataclass(frozen=True, repr=False)
class _Resumption:
    handle: str
    setup: Setup
    failures: int = 0


class GeminiAdapter(Port):
    """Sends `setup`, is ready at `setupComplete`, and then gives the server the conversation unless it has resumed.

    A resumed session never goes on with a reply that was owed, and ignores or is stuck on a call that was open. So a
    handle is used only if the call was at rest, and on older models only if nothing happened after it was issued.
    """

    def __init__(self, setup: Setup, profile: GeminiProfile, link: Link) -> None:
        super().__init__(setup, profile, link)
        self.receipts, self.calls = Receipts(self), Calls(self)
        self.prompts = Prompts(self, self.calls)
        self.speech = Speech(self, self.prompts, self.receipts)
        self.replies = Replies(self, self.prompts, self.receipts, self.speech, self.calls)
        if not (isinstance(link.resumption, _Resumption) and link.resumption.setup == setup):
            link.resumption = None
        self._resumption = link.resumption
        self._handle_is_current = self.resumed = self._resumption is not None
        self._model = setup.model_name
        self._seed: list[Json] = []  # until the server shows that it took them
        self._seed_is_open = False  # no `turnComplete` has followed it
        self._unwritten: dict[str, Said] = {}  # kept until `flush`, so that a request can ride on them
        self._just_asked: Prompt | None = None  # likewise: the model takes up all that precedes it
        self._direction = ""  # the id of the latest
        self._last_sent = "setup"
        self._last_audio_at = -math.inf
        self._audio_frame = b'{"realtimeInput":{"audio":{"mimeType":"audio/pcm;rate=%d","data":"%%b"}}}' % (
            setup.input_format.rate
        )

    # Connecting

    def check(self, setup: Setup) -> None:
        if setup.output == "audio" and not self.profile.audio_output:
            raise UnsupportedError(f"{setup.model} does not support audio output. Pass output='text'.")
        try:
            config.configuration(self.profile, setup)
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"options= does not have the shape of Gemini's setup: {error}.") from None

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        endpoint, self._model = config.locate(self.profile, self.setup, key, url, environ)
        return endpoint._replace(url=url) if url else endpoint

    def open(self, seed: Seed) -> None:
        body: Json = {"model": self._model} | config.configuration(self.profile, self.setup)
        self.adopt_turn_taking(body.get("realtimeInputConfig", {}))
        if self._resumption:
            body["sessionResumption"] = body["sessionResumption"] | {"handle": self._resumption.handle}
        elif seed := seeds.what_fits(self, seed):
            turns = [self._turn(said) for _, said in seed]
            self._seed = [_as_one_turn(turns)] if self.profile.quoted_history else turns
            self.taking_history = self.profile.history_config and not self.profile.quoted_history
            body |= {"historyConfig": {"initialHistoryInClientContent": True}} if self.taking_history else {}
        self.write({"setup": body})

    def _become_ready(self) -> None:
        self.ready = True
        self.emit(ev.ConnectionOpened(self.resumed))
        if self._seed:
            self.write({"clientContent": {"turns": self._seed, "turnComplete": self.taking_history}})
            self._seed_is_open, self.receipts.in_doubt = not self.profile.history_config, True

    def diagnose(self, code: int, reason: str) -> Ending:
        seeding, refused = self.ready and bool(self._seed), closes.is_refusal(code, reason)
        last_sent = "the conversation so far, as clientContent" if seeding else self._last_sent
        error = Problem(f"close_{code}", f"{reason or 'the connection was closed'} (last sent: {last_sent})")
        if self.resumed and (refused or "session not found" in reason.lower()):
            self._resumption, refused = None, False
        elif refused and code == 1007 and seeding and not self.profile.quoted_history:
            self.adjust_profile(quoted_history=True)
            refused = False
        elif refused and code == 1008 and self.calls.blocked:  # some models refuse realtime input during a call
            self.adjust_profile(gate_input_during_call=True)
        if code == 1007 and self.receipts.awaited:  # one may be too large. As part of a seed it is shortened
            self.receipts.release(confirmed=False)
        worked = self.link.past.proven or (self.ready and code == 1008)
        if (refused and not worked) or closes.is_about_the_account(reason):
            return Ending("provider_error", error, "give_up", code)
        return Ending("read_failed" if code == 1006 else "closed", error, "redial", code)

    def say_goodbye(self, ending: Ending) -> bool:
        self.replies.end_if_waiting()
        return False

    def close(self) -> None:
        self.replies.close()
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
        unsettled = self.calls.open or self.receipts.awaited or self.receipts.in_doubt
        return self.replies.idle and self.speech.idle and not unsettled

    # Receiving

    def receive(self, data: bytes) -> None:
        frame, self._just_asked = self.decode(wire.DECODER, data, wire.SPARE_KEYS), None
        content, replies = frame.server_content, self.replies
        parts = (content.model_turn.parts if content and content.model_turn else None) or ()
        audio = [common.from_base64(blob.data) for part in parts if (blob := part.inline_data) and blob.is_audio]
        if frame.setup_complete is not None and not self.ready:
            self._become_ready()
        if frame.voice_activity and self.detects_voice:
            self.speech.activity(frame.voice_activity.type, mid_reply=replies.current is not None)
        if content:
            self._content(content, parts, audio)
        if frame.tool_call:
            replies.calls(frame.tool_call.function_calls or [])
        if frame.tool_call_cancellation and not (replies.current or self.receipts.awaited):
            self.speech.cut_in()
        for id in frame.tool_call_cancellation.ids if frame.tool_call_cancellation else ():
            self.receipts.discard(id, "the provider voided the call")
            self.prompts.carried += self.calls.cancel(id)
        if content and content.turn_complete:
            replies.turn_complete(content, frame.usage_metadata)
        else:
            replies.bill(frame.usage_metadata)
        if replies.current or frame.voice_activity or (content and content != wire.NO_CONTENT):
            self._seed, self._handle_is_current = [], False
            replies.watch_silence()
        if (update := frame.session_resumption_update) and update.new_handle and update.resumable is not False:
            self._resumption, self._handle_is_current = _Resumption(update.new_handle, self.setup), self._at_rest
            self.emit(ev.ResumptionPointSaved())
        if frame.go_away:
            seconds = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", frame.go_away.time_left)
            self.emit(Expiring(self.clock.now + (float(seconds[1]) if seconds else 0), warning=True))
        if frame.error:
            self._error(Problem(frame.error.status, frame.error.message))

    def note_gap(self) -> None:
        self.replies.note_gap()

    def _content(self, content: wire.ServerContent, parts: Iterable[wire.Part], audio: list[bytes]) -> None:
        replies = self.replies
        if content.input_transcription and content.input_transcription.text:
            replies.transcript(content.input_transcription.text)
        for part in parts:
            if part.text:
                replies.text(part.text, "thought" if part.thought else "written")
            if part.function_call:
                replies.calls([part.function_call])
        if content.output_transcription and content.output_transcription.text:
            replies.spoken(content.output_transcription.text)
        for data in audio:
            replies.audio(data)
        if content.generation_complete:
            replies.generation_complete()
        if content.interrupted:
            replies.interrupted()

    def _error(self, error: Problem) -> None:
        self.emit(ev.ProviderComplained(error))
        if not self.ready:
            self.emit(Failed(Ending("provider_error", error, "redial" if closes.is_passing(str(error)) else "give_up")))
        elif self.replies.current is None and (owed := self.prompts.owed):
            self.prompts.due.remove(owed[0])
            self.receipts.release()
            self.emit(ev.ReplyGivenUp(tuple(owed[0].causes), "failed", error))

    # Sending

    def write(self, frame: Json) -> None:
        self._last_sent = next(iter(frame))
        super().write(frame)

    @property
    def _gated(self) -> bool:
        return self.profile.gate_input_during_call and self.calls.blocked

    def _holds_back(self, batch: str | None = None) -> bool:
        """Speech that is under way takes up all that is due, and with push-to-talk its commit may be queued behind."""
        if self.speech.speaking:
            return False
        is_directed = self.replies.current is not None and self._direction in self.replies.current.answers
        if is_directed and self.replies.is_audible and not self.calls.blocked:
            return True  # anything would cut it short
        return self.prompts.hold_back(mid_reply=self.replies.generating, batch=batch)

    def takes(self, content: Content) -> bool:
        if isinstance(content, ToolOutput) and (call := self.calls.open.get(content.call_id)):
            return self._takes_result(call)
        if isinstance(content, ToolOutput) and self.replies.generating:
            return False  # another connection's: it goes as a typed turn, which would cut the reply
        is_note = isinstance(content, Message) and content.role != "user"
        if is_note and self.replies.is_audible and not self.speech.speaking:
            return False  # any content may cut the reply under way, and a note is no reason to
        if isinstance(content, Said):
            return not self._holds_back()
        return not (isinstance(content, Commit) and self._gated)

    def _takes_result(self, call: Call) -> bool:
        """One that would queue behind another reply waits here, or the server would merge it with what comes next.

        So does one that was held for that reply to begin, or it would cut it at its first word.
        """
        current = self.replies.current
        if current and current.id == call.caller and call.blocking and self.profile.queues_typed_turns:
            return True  # all else is queued behind it
        cuts = not (call.blocking or call.held) and self.profile.scheduling == "INTERRUPT"
        would_queue = current is not None and current.id != call.caller and not cuts
        call.held = would_queue or bool(self._unwritten) or self._holds_back(call.caller)
        return not call.held

    def takes_request(self) -> bool:
        return bool(self._unwritten or self._just_asked) or not self._holds_back()

    def takes_direction(self, ahead_of_results: bool = False) -> bool:
        """A turn answers all that has no answer yet, so a result that a seed gave would share it."""
        has_results = ahead_of_results or any(isinstance(said, ToolOutput) for said in self._unwritten.values())
        is_free = self.replies.is_free or self.replies.has_let_speech_pass
        return is_free and not (self.speech.speaking or self.calls.blocked or has_results)

    def waits_for_result(self) -> bool:
        return self.calls.blocked or (self.prompts.await_results and not self.replies.current)

    def can_update(self, setup: Setup) -> bool:
        return self.profile.context_update

    def reconfigure(self, setup: Setup) -> None:
        self.calls.remember_tools()
        super().reconfigure(setup)

    def send(self, id: str, content: Content) -> None:
        self._handle_is_current = False
        if isinstance(content, ToolOutput) and (call := self.calls.open.get(content.call_id)):
            self.write({"toolResponse": {"functionResponses": [self.calls.answer(call, content)]}})
            self.emit(ev.ReplyRequested((call.id,)))
            self.receipts.expect(ev.InputJoined(id))
            self.replies.result_sent(call)
        elif isinstance(content, Message) and content.role == "assistant":  # newer models refuse one outside a seed
            self._unwritten[id] = Message("user", wording.as_note(content))
        elif isinstance(content, Said):  # the result of another connection's call too: this one would ignore it
            self._unwritten[id] = content
        elif isinstance(content, Commit):
            self._write_context()
            if (prompt := self.speech.commit(id)) is None:
                return  # it was refused, so it gives the model no more time
            self._just_asked = prompt
        else:
            self.emit(ev.InputJoined(id))
        if isinstance(content, Update):
            self._write_context()
            update = config.changeable(self.profile, self.setup)
            self.write({"contextUpdate": update | {"tools": {"tools": update["tools"]}}})
        elif id not in self._unwritten:
            self.replies.watch_silence()

    def _turn(self, said: Said) -> Json:
        # Tool rounds go as text: only some models take function parts in history, and only in a seed.
        if not isinstance(said, Message):
            return {"role": "user", "parts": [{"text": wording.tool_note(said)}]}
        parts: list[Json] = [{"inlineData": _blob(self.link.images[i.digest], i.media_type)} for i in said.images]
        parts += [{"text": wording.as_note(said) if said.role == "context" else said.text}] if said.text else []
        return {"role": "model" if said.role == "assistant" else "user", "parts": parts}

    def direct(self, id: str, direction: Request) -> None:
        """The protocol has no instructions for one reply, so they go as a note, which stays in the model's context."""
        text, self._direction = wording.direction(direction), id
        self._prompt((id,), Message("context", f"For your next reply only. {text}") if text else None)

    def request(self, causes: ev.Causes) -> None:
        if self._just_asked and not self._unwritten:
            self._just_asked.causes += causes
        else:
            self._prompt(causes, None)

    def _prompt(self, causes: ev.Causes, note: Message | None) -> None:
        self._handle_is_current = self._seed_is_open = False
        self._just_asked = Prompt("typed", list(causes), cuts=not self.profile.queues_typed_turns)
        self.prompts.add(self._just_asked)
        self._write_turns(complete=True, note=note)

    def flush(self) -> None:
        if self.replies.keeps_speech_waiting and not self.profile.queues_typed_turns:
            self.prompts.due[0].cuts = True
            self._write_turns(complete=True)
        self._just_asked = None
        self._write_context()

    def _write_context(self) -> None:
        if self._unwritten:
            self._just_asked = None
            self._write_turns(complete=False)
            self.after("hold", 0, lambda: None)  # a result may have waited in case a request followed

    def _write_turns(self, *, complete: bool, note: Message | None = None) -> None:
        turns = [self._turn(said) for said in (*self._unwritten.values(), note) if said]
        if not turns and self.profile.needs_user_turn:
            turns = [{"role": "user", "parts": [{"text": wire.PLACEHOLDER}]}]
        self.write({"clientContent": {"turns": turns, "turnComplete": complete}})
        self.receipts.expect(*map(ev.InputJoined, self._unwritten))
        self._unwritten = {}
        if complete or not self.prompts.owed:  # a note gives the model no more time for what it owes
            self.replies.watch_silence()

    def takes_audio(self, ms: float) -> bool:
        return not self._gated

    def send_audio(self, data: bytes) -> None:
        if self._seed_is_open:  # 2.5 misses it if speech comes next: github.com/pipecat-ai/pipecat/pull/4355
            self.request(())
        if self.setup.turn_detection is None and not self.speech.speaking:
            self._write_context()
            self.write({"realtimeInput": {"activityStart": {}}})
            self.speech.start()
        elif self.setup.turn_detection is not None and self._last_audio_at == -math.inf:
            self.after("microphone", _MIC_PAUSE_SECONDS, self._end_stream_if_paused)
        self._last_audio_at, self.microphone_used, self._last_sent = self.clock.now, True, "realtimeInput"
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

    def truncate(self, response_id: str, heard_ms: int) -> None:
        if (generation := self.replies.current) and generation.id == response_id:
            generation.unheard = True

    def abandon(self, error: Problem) -> None:
        self.replies.abandon(error)

    def holds_input(self) -> bool:
        return not self.replies.idle

    def follow(self, frame: Json) -> Iterable[Followed]:
        return following.follow(self, self.speech, self.calls, frame)


def _blob(data: bytes, media_type: str) -> Json:
    return {"mimeType": media_type, "data": pybase64.b64encode_as_string(data)}


def _as_one_turn(turns: list[Json]) -> Json:
    """For a server that refuses history: the same conversation, quoted in one user turn."""
    parts: list[Json] = [{"text": "[The conversation so far follows. Do not reply to it.]"}]
    for turn in turns:
        parts += [{"text": f"{turn['role']}: {part['text']}"} if "text" in part else part for part in turn["parts"]]
    return {"role": "user", "parts": parts}
