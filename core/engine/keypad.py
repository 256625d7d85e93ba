"""Gathers the keys that a provider reports one by one, so that a number is one entry and gets one reply."""

import math

from turnlog.core.adapter import KeyPressed
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message
from turnlog.core.state.ledger import Ledger

KEYS = "0123456789*#ABCD"
PAUSE_SECONDS = 2.5  # as xAI does for its model
MOST_KEYS = 256


class Keypad:
    __slots__ = ("_keys", "_ledger", "_model_has_them", "deadline")

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._keys = ""
        self._model_has_them = False
        self.deadline = math.inf

    @property
    def is_in_use(self) -> bool:
        return bool(self._keys)

    def press(self, pressed: KeyPressed) -> None:
        if len(pressed.key) == 1 and pressed.key in KEYS:
            self._keys, self._model_has_them = self._keys + pressed.key, pressed.model_has_it
            self.deadline = self._ledger.log.clock.now + PAUSE_SECONDS
            if pressed.key == "#" or len(self._keys) == MOST_KEYS:
                self.flush()

    def flush(self) -> None:
        keys, self._keys, self.deadline = Message("keys", self._keys), "", math.inf
        if keys.text and self._model_has_them:
            self._ledger.record(ev.InputJoined(self._ledger.queue(keys, False)))
        elif keys.text:
            self._ledger.queue(keys, True)
