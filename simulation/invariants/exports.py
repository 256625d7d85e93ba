"""What is made of a call for others to read says what history says, which is itself checked against the truth."""

import re
from collections import Counter

import turnlog
from turnlog.projections import entries as en
from turnlog.projections.exports import from_history
from turnlog.projections.retelling import retell
from turnlog.simulation.invariants.evidence import Observed, demand, words
from turnlog.simulation.invariants.seeds import heard_words

_ROLES = {"t": "user", "s": "user", "w": "assistant", "g": "assistant", "r": "tool"}  # by a word's first letter
_CUT = re.compile(r" \[cut at [\d.]+ s, unheard: ")  # it can fall within a word


def messages(call: Observed) -> None:
    exported = turnlog.to_messages(call.state.history)
    said = []
    for message in exported:
        for word in words(str(message["content"])):
            is_right = message["role"] in (_ROLES.get(word[0], message["role"]), "system")
            demand(is_right, "export.messages", f"{word} is exported as the {message['role']}'s")
            said.append(word)
    heard = [word for _, word in heard_words(call, whole=True)]
    demand(said == [word for word in heard if word[0] != "k"], "export.messages", f"{said}, but {heard} was heard")
    given_back = words(str(from_history(exported)))
    demand(Counter(given_back) == Counter(heard), "export.messages", f"history= reads {heard} as {given_back}")


def transcript(call: Observed) -> None:
    """It has what was cut or blocked too."""
    history = call.state.history
    late = {entry.turn_id: entry for entry in history if isinstance(entry, en.TranscriptEntry)}
    told = [late.get(getattr(entry, "id", ""), entry) for entry in history if isinstance(entry, en.Said)]
    wanted = {word for entry in told for word in words(entry.text)}
    wanted |= {word for entry in history if isinstance(entry, en.ToolResultEntry) for word in words(str(entry.output))}
    missing = wanted.difference(words(_CUT.sub("", turnlog.to_transcript(history))))
    demand(not missing, "export.transcript", f"it lacks {sorted(missing)}")


def script(call: Observed, records: list[turnlog.Record]) -> None:
    """That of `turnlog script` has each word that was spoken and heard, once, and each call."""
    steps = [step for step in retell(records) if step.name != "note"]
    told = Counter(words(str(steps)))
    hosted = words(str([made.arguments for made in call.made.values() if made.hosted]))  # these cannot be played
    heard = [word for _, word in heard_words(call, whole=True) if word[0] in "swk" and word not in hosted]
    missing = [word for word in heard if word not in told]
    demand(not missing, "export.script", f"{missing} is not in {steps}")
    twice = [word for word, count in told.items() if word[0] in "sw" and count > max(1, heard.count(word))]
    demand(not twice, "export.script", f"{twice} is twice in {steps}")
