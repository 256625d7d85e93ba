"""GPT-Live's voice model, which listens and speaks.

A stretch of speech is a `Response` that no frame ends. It is filler until its words take up something that is due.
"""

from collections import deque

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live.caller import Caller
from turnlog.simulation.servers.live.chain import Chain
from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.schema import APPEND_TOKENS, Refused, TextAppend, tokens
from turnlog.simulation.servers.live.timeline import GRID_MS, Timeline
from turnlog.simulation.servers.truth import Frame, Item, Response

APPEND_MS = 800  # from an append to its acknowledgement, as recorded
STALL_MS = 10_000


class Voice:
    def __init__(self, line: Line, timeline: Timeline, caller: Caller, chain: Chain) -> None:
        self._line, self._timeline, self._caller, self._chain = line, timeline, caller, chain
        self.turn: Item | None = None  # that the caller is speaking
        self.speech: Response | None = None
        self.due: list[Item] | None = None  # what the next words answer; empty if words are due but answer no item
        self.filler_due = False
        self.across_call = False  # the backend made a call during the running speech
        self.client_tasks: dict[str, Response] = {}  # the client's work, which its first commentary completes
        self._unprompted: list[Item] = []  # thoughts that no instruction has followed
        self.appends: deque[tuple[str, str | None, Item | None, int]] = deque()  # kind, id, item, latest end
        self._talked_over: Response | None = None  # the speech that was running when the turn began
        self._may_stop = False  # the caller or an instruction cut in on the running speech
        self._in_sentence = False
        self._commentary = ""  # that is due
        self._end_ms = 0  # of the last fragment

    @property
    def audible(self) -> Response | None:
        return self.speech if self.speech and self.speech.words and self._timeline.ticking else None

    @property
    def _has_floor(self) -> bool:
        return self._timeline.ticking and not (self.speech or self.turn)

    @property
    def _can_hear(self) -> bool:
        timeline = self._timeline
        return timeline.ticking and (timeline.heard or timeline.webrtc) and not (self.turn or timeline.muted)

    @property
    def _stalled_on(self) -> Item | None:
        """The caller's question, if it is the last thing that happened, and that was long ago."""
        last = self._timeline.conversation[-1] if self.due and self._has_floor and not self.filler_due else None
        long_ago = not self._caller.unsent and self._timeline.ms - self._caller.end_ms >= STALL_MS
        return last if isinstance(last, Item) and last.kind == "speech" and long_ago else None

    # Listening

    @move(lambda self: self._can_hear, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        """The caller begins a turn. Its first fragment is the only sign of that, also when it cuts in."""
        line = self._line
        self._caller.catch_up(leaving=0)
        self.turn = line.join(line.new_item("speech", text or f"{line.word('s')} {line.word('s')}"))
        self._talked_over, self._may_stop = self.audible, self.audible is not None
        self._caller.utter(self.turn, self._end_ms)

    @move(lambda self: self.turn, weight=8)
    def user_stops(self) -> None:
        """The caller's turn is over and wants an answer. No frame says so."""
        assert self.turn, "the caller is not speaking"
        self._line.trigger("SIM-11", self._talked_over and self._talked_over.status != "open")
        self.make_due([self.turn])
        self.turn, self._timeline.heard = None, False

    @move(lambda self: self._stalled_on, weight=8, fault=True)
    def repeat_transcript(self) -> None:
        """After a stall, send the unanswered question's transcript again."""
        assert self._stalled_on, "there is no stall"
        self._caller.utter(self._stalled_on, self._end_ms)
        self._caller.catch_up(leaving=0)

    def append(self, kind: str, event: TextAppend) -> None:
        item = None if kind == "instructions" else self._line.new_item("context", event.content)
        items = [item] if item else []
        if tokens(event.content) > APPEND_TOKENS:
            raise Refused("invalid_value", f"The content exceeds {APPEND_TOKENS} tokens.", "content", items=items)
        if event.delegation_id is not None and event.delegation_id not in self.client_tasks:
            raise Refused("invalid_value", "There is no such client delegation.", "delegation_id", items=items)
        if item:
            self._line.join(item)
        self.appends.append((kind, event.event_id, item, self._timeline.grid_ms + APPEND_MS))
        if kind == "thinking":
            self._unprompted += items
        elif kind == "instructions" and self.audible:
            self._may_stop = True
        elif kind == "instructions" and not self._timeline.backend_settings:
            self.make_due(self._unprompted)
            self._unprompted = []
        elif kind == "commentary" and (work := self.client_tasks.get(event.delegation_id or "")):
            self.make_due(work.answers if work.status == "open" else [])
            work.status = "completed"
        elif kind == "commentary":
            self.make_due([])
            self._commentary += event.content

    @move(lambda self: self._timeline.ticking and self.appends, weight=4)
    def acknowledge(self) -> None:
        """Acknowledge the oldest pending append."""
        kind, id, item, latest_ms = self.appends.popleft()
        end_ms = min(latest_ms, self._timeline.grid_ms + GRID_MS)
        ack = self._timeline.emit(f"session.{kind}.appended", id, start_ms=end_ms - GRID_MS, end_ms=end_ms)
        if item:
            item.shown = item.shown or ack
        self.show_completed_tasks(ack)

    def show_completed_tasks(self, frame: Frame) -> None:
        """Any answer to a command shows that the commentary ahead of it has arrived."""
        for work in (work for work in self.client_tasks.values() if work.status == "completed"):
            work.ended = work.ended or frame

    def make_due(self, items: list[Item]) -> None:
        self.due = [*(self.due or ()), *items]

    # Speaking

    @move(lambda self: self._has_floor and (self.due is not None or self.filler_due), weight=6)
    def begin(self) -> None:
        """Begin a stretch of speech: the answer to what is due, or else filler. Only its first word shows it."""
        assert not self.speech, "the voice is speaking already"
        self._line.trigger("SIM-2b", any(item.kind == "speech" for item in self.due or ()))
        speech = self.speech = self._line.respond([])
        speech.saw, self.filler_due = self._known(), False
        speech.final = not (self._chain.task or any(work.status == "open" for work in self.client_tasks.values()))
        self._take_up(speech)
        self._line.trigger("8763c #3", (self._chain.unanswered or self._chain.continuation) and is_unasked(speech))

    @move(lambda self: self._has_floor and self.due is None and not self.filler_due, weight=1)
    def speak_unprompted(self) -> None:
        """Begin to speak though nothing is due."""
        self.begin()
        self.say()

    @move(lambda self: self._timeline.ticking and self.speech, weight=8)
    def say(self, text: str | None = None, ms: int = 200) -> None:
        """Add words to the speech. They take up all that has become due."""
        assert self.speech, "the voice is not speaking"
        self._take_up(self.speech)
        self.talk_on(text, ms)

    @move(lambda self: self.audible and self.due is not None, weight=2)
    def talk_on(self, text: str | None = None, ms: int = 200) -> None:
        """Add words to the speech that leave what has become due for later."""
        speech, conversation = self.speech, self._timeline.conversation
        assert speech, "the voice is not speaking"
        if not speech.words:
            # Speech has no place on the timeline, and so none in the conversation, until it is audible.
            self._caller.catch_up()
            conversation.remove(speech)
            conversation.append(speech)
            self._end_ms = max(self._end_ms, self._caller.end_ms)
        if text is None:
            opening = "So " if self._line.variant.sentences and not self._in_sentence else ""
            text = (" " if speech.words else "") + opening + self._line.word("w")
            self._in_sentence = self._line.variant.sentences
        self._utter(speech, text, ms)
        self._line.trigger("SIM-18", self.across_call)
        self.across_call = False

    @move(lambda self: self.audible and self._in_sentence, weight=2)
    def end_sentence(self) -> None:
        """The closing mark is a fragment of its own, as recorded."""
        if self.speech and self._in_sentence:
            self._in_sentence = False
            self._utter(self.speech, ".", 0)

    def _utter(self, speech: Response, text: str, ms: int) -> None:
        timeline = self._timeline
        start_ms = max(timeline.grid_ms, self._end_ms)
        self._end_ms = start_ms + max(1, -(-ms // GRID_MS)) * GRID_MS
        leading = list(timeline.play_voice(ms)) if self._line.variant.audio_leads else []
        frame = timeline.emit("session.output_transcript.delta", start_ms=start_ms, end_ms=self._end_ms, delta=text)
        speech.shown = speech.shown or (leading[0][0] if leading else frame)
        speech.words.append((frame, text))
        speech.audio += leading or timeline.play_voice(ms)

    @move(lambda self: self.audible and self._may_stop, weight=4)
    def give_way(self) -> None:
        """Break off because the caller or an instruction cut in. No frame says so."""
        self.stop().status = "cancelled"

    @move(lambda self: self._has_floor and self.due is not None, weight=1, fault=True)
    def stay_silent(self) -> None:
        """Leave what is due unspoken. The truth records that as a final response with no words."""
        self.begin()
        self.stop()

    @move(lambda self: self.audible, weight=1, fault=True)
    def moderate(self) -> None:
        """Moderation cuts the speech off with an error, and the session goes on."""
        speech = self.stop()
        speech.status = "incomplete"
        speech.ended = self._timeline.error("content_filter", "Moderation stopped the speech.")

    def stop(self) -> Response:
        speech, self.speech = self.speech, None
        assert speech, "the voice is not speaking"
        speech.status = "completed"
        self._may_stop = self.across_call = self._in_sentence = False
        return speech

    def _take_up(self, speech: Response) -> None:
        due, self.due = self.due, None
        if due is None:
            return
        self.end_sentence()
        speech.final, speech.saw, self.filler_due = True, self._known(), False
        speech.answers += due
        speech.commentary, self._commentary = speech.commentary + self._commentary, ""
        speech.words_before = dict.fromkeys(due, len(speech.words)) | speech.words_before
        for finding, kind in (("SIM-6", "tool_result"), ("SIM-7", "text")):
            several = sum(item.kind == kind for item in speech.answers) > 1
            self._line.trigger(finding, several and any(item.kind == kind for item in due))

    def _known(self) -> list[Item]:
        return [item for item in self._timeline.conversation if isinstance(item, Item) and item.kind != "image"]


def is_unasked(speech: Response) -> bool:
    return speech.final and all(item.kind == "speech" for item in speech.answers)
