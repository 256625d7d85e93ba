"""Plays a simulated provider's voice detection and its model, so that any app has something to talk to.

It does no I/O and reads no clock. Call `server.advance(now)` and then `step()`, about every 20 ms.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from turnlog.simulation.arguments import calls_for
from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.truth import Item, Json, Response

STAND_IN = "Hello, can you hear me?"  # what speech is heard as when the script has run out
SILENCE_MS = 400  # of quiet audio ends a turn
STALL_SECONDS = 1.0  # so does this long with no audio at all
THINK_SECONDS = 0.1
PIECE_MS = 200
_FRAME_MS = 20
_MESSAGES = ("text", "speech")
_NOTES = ("[From the system", "[You have just said")
_QUOTED_CHARS = 200
# Where a protocol takes no past tool round, a session tells a new connection of it in words. A model understands them.
_EXACTLY = re.compile(r"word for word, and nothing else: (.*?)\]?\Z", re.DOTALL)
_TOOL_NOTE = re.compile(r"\[Tool (?:call .*|result \S+: \S* returned (?P<output>.*))\]", re.DOTALL)


class Script:
    """What is said in a call. Autopilots that share one carry it on from connection to connection.

    Args:
        speech: What the caller's spoken turns are heard as, in order.
        replies: The answer to a message, or to a tool's result, that contains the key in any case.
        words_per_piece: How many words the model says in each 200 ms.
    """

    def __init__(
        self, speech: Iterable[str] = (), replies: Mapping[str, str] | None = None, words_per_piece: int = 1
    ) -> None:
        self.speech = deque(speech)
        self.replies = dict(replies or {})
        self.words_per_piece = words_per_piece

    def answer(self, item: Item) -> str:
        text = _readable(item.text) if item.kind == "tool_result" else item.text
        for key, reply in self.replies.items():
            if key.casefold() in text.casefold():
                return reply
        quoted = " ".join(text[:_QUOTED_CHARS].split())
        return f"The result is: {quoted}" if item.kind == "tool_result" else f"You said: {quoted}"


class OneAnswer(Script):
    """The model says this once, whatever it is shown."""

    def __init__(self, text: str) -> None:
        super().__init__(words_per_piece=1000)
        self._text = text

    def answer(self, item: Item) -> str:
        text, self._text = self._text, ""
        return text


def _readable(result: str) -> str:
    """Some protocols carry a string as JSON, and some as it is."""
    with suppress(ValueError, RecursionError):
        value = json.loads(result)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return result


def _understood(item: Item) -> Item:
    if item.kind in ("text", "context") and (note := _TOOL_NOTE.fullmatch(item.text)):
        return replace(item, kind="tool_call" if note["output"] is None else "tool_result", text=note["output"] or "")
    return item


def _direction_of(response: Response) -> str:
    """Each protocol has its own place for the instructions for one reply."""
    notes = (item.text for item in response.answers if "For your next reply only" in item.text)
    commentary = response.commentary if response.commentary.startswith("Not to be read out") else ""
    return response.instructions or commentary or next(notes, "")


class Autopilot:
    def __init__(self, server: Server, script: Script | None = None) -> None:
        self.server = server
        self.script = script or Script()
        self._quiet_ms = 0.0
        self._audio_at = self._transcribe_at = self._speak_at = 0.0
        self._response: Response | None = None
        self._pieces: deque[str] = deque()
        self._calls: list[tuple[str, Json]] = []
        self._offer_transcript()

    def step(self) -> None:
        """Do all that is due at `server.now`."""
        if self._pushed_to_talk and self.script.speech:
            self.script.speech.popleft()
        if self.server.ready:
            self._listen()
            while self.server.ready and self._act():
                pass
        self._offer_transcript()

    def _try(self, name: str, *arguments: object) -> bool:
        """Make a move, if this provider has it and it is possible now."""
        if possible := self.server.can(name):
            getattr(self.server, name)(*arguments)
        return possible

    # The caller

    @property
    def _transcript(self) -> str:
        return self.script.speech[0] if self.script.speech else STAND_IN

    @property
    def _pushed_to_talk(self) -> bool:
        """A commit has used the transcript on offer: a server clears `next_speech` as it takes it."""
        return getattr(self.server, "next_speech", "") is None

    def _offer_transcript(self) -> None:
        """A commit is transcribed as it arrives, which may be between two steps."""
        if hasattr(self.server, "next_speech"):
            self.server.next_speech = self._transcript

    def _listen(self) -> None:
        server = self.server
        audio, encoding, rate = server.microphone()
        if audio:
            self._audio_at = server.now
            if self._has_voice(audio, encoding, rate) and self._try("user_starts", self._transcript):
                self._transcribe_at = server.now + PIECE_MS / 1000
                if self.script.speech:
                    self.script.speech.popleft()
        if self._quiet_ms >= SILENCE_MS or server.now - self._audio_at >= STALL_SECONDS:
            self._try("user_stops")
        if server.now >= self._transcribe_at and self._try("transcribe"):
            self._transcribe_at = server.now + PIECE_MS / 1000

    def _has_voice(self, audio: bytes, encoding: str, rate: int) -> bool:
        """Also counts the quiet at the audio's end."""
        per_ms = sound.bytes_per_ms(encoding, rate)
        size = int(per_ms * _FRAME_MS) // 2 * 2
        for start in reversed(range(0, len(audio), size)):
            if sound.is_loud(audio[start : start + size], encoding):
                self._quiet_ms = max(0, len(audio) - start - size) / per_ms
                return True
        self._quiet_ms += len(audio) / per_ms
        return False

    # The model

    def _act(self) -> bool:
        server = self.server
        if self._try("give_way"):
            return True
        if response := server.generating:
            return self._generate(response)
        if self.server.can("user_stops"):
            return False  # `proceed` would stop the caller
        if self.server.can("delegate") and self._speech_needs_tool():
            return self._try("delegate")
        return server.proceed()

    def _speech_needs_tool(self) -> bool:
        spoken = (item for item in reversed(self.server.truth.items) if item.kind == "speech")
        return bool(calls_for(next(spoken).text, self.server.tools))

    def _generate(self, response: Response) -> bool:
        if response is not self._response:
            self._plan(response)
        if self.server.now < self._speak_at:
            return False
        if self.server.can("backend_finish"):
            # A backend writes for the voice, all at once.
            text, self._pieces = "".join(self._pieces), deque()
            if not self._calls:
                return self._try("backend_finish", text)
        if self._pieces:
            # `talk_on` leaves a message that has come meanwhile for a reply of its own.
            if not self._try("talk_on", self._pieces[0], PIECE_MS) and not self._try("say", self._pieces[0], PIECE_MS):
                return False
            self._pieces.popleft()
            if len(response.words) > 1:  # one piece ahead of the listener, so that playback never runs dry
                self._speak_at += PIECE_MS / 1000
            return True
        calls, self._calls = self._calls, []
        return bool(calls and self._try("call", calls)) or self._try("finish") or self._try("finish_empty")

    def _left_open(self, response: Response) -> list[Item]:
        """A bare request takes up the last message and what followed it, if these have had no answer here."""
        messages = [index for index, item in enumerate(response.saw) if _understood(item).kind in _MESSAGES]
        latest = response.saw[messages[-1] :] if messages else []
        earlier = (entry for entry in self.server.conversation if isinstance(entry, Response))
        return [] if latest and any(latest[0] in entry.answers for entry in earlier) else latest

    def _directed(self, direction: str) -> list[str]:
        return [reply for key, reply in self.script.replies.items() if key.casefold() in direction.casefold()][:1]

    def _plan(self, response: Response) -> None:
        may_call = self.server.can("call")
        sentences: list[str] = []
        self._calls = []
        for item in map(_understood, response.answers or self._left_open(response)):
            if item.kind in ("tool_call", "tool_result"):
                self._calls = []  # the messages before it have had their calls
            if item.kind == "tool_result":
                sentences.append(self.script.answer(item))
            elif item.kind in _MESSAGES and item.text.strip() and not item.text.startswith(_NOTES):
                if calls := calls_for(item.text, self.server.tools):
                    self._calls += calls if may_call else []
                else:
                    sentences.append(self.script.answer(item))
        if direction := _direction_of(response):
            exact = _EXACTLY.search(direction)
            sentences, self._calls = [exact[1]] if exact else self._directed(direction), []
        elif response.commentary:
            sentences.insert(0, response.commentary)
        if not sentences and not self._calls:
            sentences = ["How can I help?"]
        words, count = re.findall(r"\s*\S+", " ".join(sentences)), self.script.words_per_piece
        self._pieces = deque("".join(words[start : start + count]) for start in range(0, len(words), count))
        self._response, self._speak_at = response, self.server.now + THINK_SECONDS
