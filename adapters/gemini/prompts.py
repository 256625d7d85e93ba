"""Which prompt the next generation answers. A *prompt* is whatever can make the model speak.

No reply names its prompt, and a generation runs for 0.4 to 1.6 s before it shows (recorded). With two prompts on the
server, the next output may answer the first, the second or both. So while one is due, the next is held back.

    due ── a generation begins ──► taken up
     ├──── its turn is cut before it says anything ──► carried: the next generation answers it too
     ├──── a reply that may have covered it ends, and `merged_seconds` pass ──► settled with that reply
     └──── `silent_seconds` pass ──► overdue: given up for the app, but the server may answer it yet

Speech cannot be held back, and neither can the frames of a capture, so prompts still overlap. Then the oldest is
taken, and `guessing` is set. One wrong guess shifts every later answer, so it stays set until a reply is proven.
"""

import math
from dataclasses import dataclass
from itertools import filterfalse
from typing import Literal

from turnlog.adapters.gemini.calls import Calls
from turnlog.adapters.gemini.port import Port


@dataclass(slots=True, eq=False)
class Prompt:
    kind: Literal["typed", "speech", "result", "continuation", "overdue"]
    causes: list[str]
    cuts: bool = False  # it interrupts the turn under way, and does not wait behind it
    batch: str | None = None  # for background results, the response that made the calls
    after_filler: bool = False  # the results of a response that had spoken
    overlapped: bool = False  # it was due when a generation began, so the server may have merged it in
    follows_others: bool = False  # speech during which one was sent or overdue, which only its start would have cut
    seen_by: str | None = None  # a finished reply that may have answered it
    at: float = 0
    holds_until: float = math.inf


class Prompts:
    def __init__(self, port: Port, calls: Calls) -> None:
        self._port, self._calls = port, calls
        self.due: list[Prompt] = []  # in the order in which answers are expected; overdue ones too
        self.carried: list[str] = []
        self.guessing = False
        self.added = 0

    @property
    def owed(self) -> list[Prompt]:
        return [prompt for prompt in self.due if prompt.kind != "overdue"]

    @property
    def unanswered(self) -> list[str]:
        """The causes that no generation has taken up."""
        return [*self.carried, *(cause for prompt in self.due for cause in prompt.causes)]

    @property
    def await_results(self) -> bool:
        return any(map(self._awaits_results, self.owed))

    def _awaits_results(self, prompt: Prompt) -> bool:
        """The rest of its batch, or the round of the reply that may have covered it. It cannot expire before."""
        return any(call.caller in (prompt.batch, prompt.seen_by) for call in self._calls.open.values())

    def add(self, prompt: Prompt, *, first: bool = False) -> None:
        prompt.at, self.added = self._port.clock.now, self.added + 1
        if prompt.kind in ("speech", "continuation") or self._awaits_results(prompt):
            self.hold_briefly(prompt)
        elif prompt.cuts:  # no silence would end it, if the server let the turn under way wait for a held result
            prompt.holds_until = prompt.at + self._port.profile.silent_seconds
        if earlier := next((other for other in self.due if prompt.batch and other.batch == prompt.batch), None):
            self.due.remove(earlier)
            prompt.causes[:0], self.guessing = earlier.causes, True  # a batch may get one answer or several
        if prompt.cuts:
            self.due = self.owed  # what the server still had open goes into this prompt's answer
        self.due.insert(0 if first else len(self.due), prompt)

    def carry_speech(self) -> None:
        """The caller has spoken again. That has cut any reply to their last words which had yet to show."""
        self.carried += [cause for prompt in self.due if prompt.kind == "speech" for cause in prompt.causes]
        self.due = [prompt for prompt in self.due if prompt.kind != "speech"]

    def stop_guessing(self) -> None:
        """A reply is proven. That says nothing of results that have been sent since."""
        self.guessing = any(prompt.batch and len(prompt.causes) > 1 for prompt in self.due)

    def hold_briefly(self, prompt: Prompt) -> None:
        """Its answer may be long in coming, or never come, so others wait only as long as one usually takes to show."""
        prompt.holds_until = self._port.clock.now + self._port.profile.merged_seconds

    def hold_back(self, *, mid_reply: bool, batch: str | None = None) -> bool:
        """Whether a further prompt must wait. One that will cut the reply under way does so at once."""
        port = self._port
        others = [prompt for prompt in self.owed if not batch or prompt.batch != batch]
        ahead = [prompt for prompt in others if not mid_reply or prompt.cuts or port.profile.queues_typed_turns]
        left = max((prompt.holds_until for prompt in ahead), default=0) - port.clock.now
        if left > 1e-6:
            port.after("hold", left, lambda: None)  # the engine asks again after any timer
        return left > 1e-6

    def take(self, *, in_round: bool) -> tuple[Prompt | None, list[str]]:
        """The prompt of a generation that begins now, and all the causes that it answers."""
        prompt = min(self.due, key=self._awaits_results, default=None)
        answers, self.carried = self.carried, []
        if prompt:
            self.due.remove(prompt)
            answers += prompt.causes
        for other in [] if in_round else self.due:  # within a calling turn, only its results can be answered
            other.holds_until, other.overlapped, self.guessing = 0, True, True
        return prompt, answers

    def patience(self) -> float:
        """How long a silence has to last before `expire`."""
        profile, first = self._port.profile, next(filterfalse(self._awaits_results, self.owed), None)
        if first and first.seen_by:
            return profile.merged_seconds
        at_work = first is not None and first.kind == "continuation"  # the model has said that more is coming
        return profile.silent_seconds * (4 if at_work else 1)

    def expire(self) -> list[Prompt]:
        """Give up what the silence settles: the prompts that a reply may have covered, or else all."""
        expired = list(filterfalse(self._awaits_results, self.owed))
        if expired and expired[0].seen_by:
            expired = [prompt for prompt in expired if prompt.seen_by]
            self.due = [prompt for prompt in self.owed if prompt not in expired]
        else:
            self.due = [Prompt("overdue", []) if prompt in expired else prompt for prompt in self.due]
        if self.carried and not self.owed:
            expired.append(Prompt("overdue", self.carried))
            self.carried = []
        self.guessing |= bool(expired)
        return expired
