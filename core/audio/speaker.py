"""Takes the model's audio round the log, to the listener."""

import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, Protocol

from msgspec import structs

from turnlog.core.adapter import RemotePlayback
from turnlog.core.audio.pace import SENTENCE_END, chars_spoken, heard_share, most_said, outruns, speaking_ms
from turnlog.core.audio.playback import Playback
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioChunk, AudioFormat
from turnlog.core.state.ledger import Ledger


class Converter(Protocol):
    """Turns a stream of audio into another format."""

    def convert(self, data: bytes) -> bytes: ...

    def flush(self) -> bytes: ...


class Speaker:
    def __init__(self, ledger: Ledger, format: AudioFormat, *, hold_audio: bool, records: bool = False) -> None:
        self.chunks: list[AudioChunk] = []  # the shell takes them from here
        self.converter: Converter | None = None  # from the wire's format
        self._converting: str | None = None
        self._ledger = ledger
        self._bytes_per_ms = format.bytes_per_ms
        self._hold_audio, self._records = hold_audio, records
        self.is_off = False  # a hang-up waits for the last bill, and what comes now would be a word cut short
        self._withheld: dict[str, list[bytes]] = {}  # until a guardrail's verdict; later responses wait behind
        self.playback = Playback(ledger.log.clock, ChainMap[str, Any](ledger.lifecycle.responses, self._withheld))
        self.given: str | None = None  # the response whose audio the app is giving; others wait behind that too
        self.given_words, self.given_ms = "", 0  # all of it, of which playback has only a part; 0 if not yet known

    def finishes_at(self) -> float | None:
        return math.inf if self.is_withholding else self.playback.finishes_at(self._ledger.paused_responses())

    @property
    def is_withholding(self) -> bool:
        """Not counting a response that ends only after its tool, since that or its approval may be waiting for us."""
        calls = self._ledger.rounds.unfinished.values()
        running = {call.response_id for call in calls if call.started or call.approval}
        return any(id not in running or id not in self._ledger.lifecycle.responses for id in self._withheld)

    @property
    def heard_at(self) -> float:
        """By the clock, for all audio so far."""
        return math.inf if self._withheld else self.playback.ends_at()

    @property
    def is_free(self) -> bool:
        """No response has audio still to come."""
        paused, responses = self._ledger.paused_responses(), self._ledger.lifecycle.responses
        is_over = all(id in paused or said.backend or said.cut for id, said in responses.items())
        return is_over and not self.is_withholding

    def is_withheld(self, response_id: str) -> bool:
        return response_id in self._withheld

    def has_audio_of(self, response_id: str) -> bool:
        return response_id in self._withheld or self.playback.is_playing(response_id)

    def add(self, response_id: str, data: bytes) -> None:
        if self.converter and response_id != self.given:
            if self._converting and self._converting != response_id:
                self.end(self._converting)
            self._converting, data = response_id, self.converter.convert(data)
        self._accept(response_id, data)

    def give(self, response_id: str, words: str) -> None:
        """The last samples of a response that waits for a tool must not end up behind this one."""
        self.end(self._converting or "")
        self.given, self.given_words = response_id, words

    def end(self, response_id: str) -> None:
        """A converter keeps the last samples back."""
        if self.converter and self._converting == response_id:
            self._converting = None
            self._accept(response_id, self.converter.flush(), is_tail=True)

    def _accept(self, response_id: str, data: bytes, *, is_tail: bool = False) -> None:
        response = self._ledger.lifecycle.responses.get(response_id)
        if response is None or not data:
            return
        if not (so_far := self._ledger.audio_ms.get(response_id, 0)):
            held = self._hold_audio and response_id in self._ledger.outbox.held
            self._ledger.record(ev.AudioBegan(response_id, held))
        self._ledger.audio_ms[response_id] = so_far + len(data) / self._bytes_per_ms
        if response.cut:
            return
        awaits_verdict = self._hold_audio and (self._withheld or response_id in self._ledger.outbox.held)
        must_wait = (awaits_verdict or self.given) and response_id != self.given
        follows_break = so_far and (must_wait or self.playback.has_broken_off(response_id))
        if follows_break and not (is_tail or response_id in self._withheld):
            self._ledger.record(ev.AudioResumed(response_id, round(so_far)))
        if must_wait:
            self._withheld.setdefault(response_id, []).append(data)
        else:
            self._play(response_id, data)

    def release(self) -> None:
        """Play what no longer has to wait."""
        held = self._ledger.outbox.held if self._hold_audio else ()
        while self._withheld and not self.given and (id := next(iter(self._withheld))) not in held:
            for data in self._withheld.pop(id):
                self._play(id, data)

    def play_remotely(self, news: RemotePlayback) -> None:
        """Nothing need mark where one response gives way to the next, so that is estimated from its words."""
        remote, now = self.playback.remote, self._ledger.log.clock.now
        if news.step == "cleared":  # it may be the first word of a barge-in, or the only one
            for cut in self.playback.remote_cuts():
                if cut.response_id not in self._ledger.lifecycle.responses:  # or it may yet play on
                    self._ledger.record(cut)
        if news.step in ("drained", "cleared"):
            remote.clear()
            return
        if news.step == "started":
            self._ledger.record(ev.AudioBegan(news.response_id))
        if ahead := next(reversed(remote), None):
            ends_at = remote[ahead] + speaking_ms(self._ledger.conversation.text_of(ahead)) / 1000
            remote.setdefault(news.response_id, max(now, ends_at))
        elif news.step == "started":
            remote[news.response_id] = now

    def cut(self, played_ms: int | None) -> list[ev.PlaybackCut]:
        speaking = [id for id, said in self._ledger.lifecycle.responses.items() if not (said.backend or said.cut)]
        cuts = [*map(self.in_words, self.playback.cut([*self._withheld, *speaking], played_ms))]
        self._withheld.clear()
        for cut in cuts:
            self._ledger.record(cut)
        if heard := [cut for cut in cuts if cut.audio_ms]:
            self.chunks.append(AudioChunk(b"", heard[0].response_id, heard[0].heard_ms, clear=True))
        return cuts

    def leave_out(self, response_id: str) -> None:
        """Cut one response, of which the listener has nothing."""
        self._withheld.pop(response_id, None)
        self._ledger.record(ev.PlaybackCut(response_id, 0, 0))
        self.release()

    def leave_out_held_fragment(self, response_id: str) -> None:
        """One that came to the end of a sentence may be a whole answer, which an "mhm" only seemed to stop."""
        is_held = self._hold_audio and response_id in self._withheld and self.playback.position(response_id) is None
        if is_held and not SENTENCE_END.search(self._ledger.conversation.text_of(response_id)):
            self.leave_out(response_id)

    def in_words(self, cut: ev.PlaybackCut) -> ev.PlaybackCut:
        """Words come ahead of their audio, so the share of what has been played so far would say too much."""
        if (id := cut.response_id) == self.given:
            heard = heard_share(self.given_words, structs.replace(cut, audio_ms=self.given_ms))
            return structs.replace(cut, heard_chars=len(heard))
        if cut.audio_ms and (withheld := self._withheld.get(id)):
            cut = structs.replace(cut, audio_ms=cut.audio_ms + int(sum(map(len, withheld)) / self._bytes_per_ms))
        is_partial = id in self._ledger.lifecycle.responses
        if cut.audio_ms and is_partial and outruns(text := self._ledger.conversation.text_of(id), cut.audio_ms):
            return structs.replace(cut, heard_chars=len(most_said(text, cut.heard_ms)))
        return cut

    def cut_text(self, heard_chars: int | None, heard_ms: int | None = None) -> None:
        """The app speaks the text itself. If it does not say how far it got, all that it was given counts."""
        texts = self._ledger.conversation.latest_texts()
        if heard_ms is not None:
            heard_chars = chars_spoken(" ".join(filter(None, texts.values())), heard_ms)
        for id, text in texts.items():
            heard = len(text) if heard_chars is None else min(heard_chars, len(text))
            if heard < len(text) or ((response := self._ledger.lifecycle.responses.get(id)) and not response.cut):
                self._ledger.record(ev.PlaybackCut(id, round(speaking_ms(text[:heard])), 0, heard))
            if heard_chars and text:
                heard_chars = max(0, heard_chars - len(text) - 1)  # a reply joins its responses with a space

    def cuts_by_a_crash(self) -> Iterator[ev.PlaybackCut]:
        """Of the open responses, whose words may have been far ahead of the listener. Only the log's times are left."""
        for id, said in self._ledger.lifecycle.responses.items():
            if said.audible_at <= said.text_at and not said.cut:
                text, ms = self._ledger.conversation.text_of(id), round((said.text_at - said.audible_at) * 1000)
                if outruns(text, ms):
                    yield ev.PlaybackCut(id, ms, 0, len(most_said(text, ms)))

    def log_unheard(self) -> None:
        """The listener is gone. The app keeps the audio that it was given, but history must not count it as heard."""
        for cut in self.playback.unheard([*filter(None, [self.given]), *self._withheld]):
            self._ledger.record(self.in_words(cut))

    def _play(self, response_id: str, data: bytes) -> None:
        end_ms = self.playback.add(response_id, len(data) / self._bytes_per_ms)
        if not self.is_off:
            self.chunks.append(AudioChunk(data, response_id, end_ms))
            if self._records:
                self._ledger.record(ev.AudioRecorded(data, response_id))
