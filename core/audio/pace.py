"""Between words and the time that they take, for where only one of the two is known."""

import math
import re
from bisect import bisect_right
from itertools import accumulate
from unicodedata import east_asian_width

from turnlog.core.log.events import PlaybackCut

FAST_SPEECH = 1.25  # times the ordinary pace
SENTENCE_END = re.compile(r"[.!?…。！？؟।]\W*$")  # noqa: RUF001
_LETTERS_PER_MS = 0.015
_QUICKEST_WORD_MS = 200
_WORDS_IN_STEP = 2  # a piece of text comes just ahead of its own audio
_SYLLABLE_LETTERS = 3  # Chinese, Japanese and Korean write one with a single wide character
# Thai to Myanmar, Khmer, and Chinese and Japanese do not part their words.
_UP_TO_A_BREAK = re.compile(r".*[\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef\U00020000-\U0003ffff]", re.S)


def _letters(char: str) -> int:
    return _SYLLABLE_LETTERS if east_asian_width(char) == "W" else 1


def speaking_ms(text: str) -> float:
    return (len(text) if text.isascii() else sum(map(_letters, text))) / _LETTERS_PER_MS


def chars_spoken(text: str, ms: float) -> int:
    letters = round(ms * _LETTERS_PER_MS)
    return letters if text.isascii() else bisect_right([*accumulate(map(_letters, text[:letters]))], letters)


def outruns(text: str, audio_ms: int) -> bool:
    """No voice could say it all in that time."""
    syllables = 0 if text.isascii() else sum(_letters(char) > 1 for char in text)
    words = len(text.split()) + syllables // 2
    return words > math.ceil(audio_ms / _QUICKEST_WORD_MS) + _WORDS_IN_STEP


def most_said(text: str, ms: int) -> str:
    return whole_words(text, chars_spoken(text, ms * FAST_SPEECH))


def heard_share(text: str, cut: PlaybackCut) -> str:
    """The share of the text that matches the share of the audio, in whole words where the script has any."""
    if cut.heard_chars is not None:
        return text[: cut.heard_chars]
    chars = round(len(text) * cut.heard_ms / cut.audio_ms) if cut.audio_ms else chars_spoken(text, cut.heard_ms)
    return whole_words(text, chars)


def whole_words(text: str, chars: int) -> str:
    if chars >= len(text):
        return text
    whole = _UP_TO_A_BREAK.match(text, 0, chars + 1)
    return whole[0][:chars].removesuffix(" ") if whole else ""
