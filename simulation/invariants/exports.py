"""What is made of a call for others to read says what history says, which is itself checked against the truth."""

import re
from collections import Counter

import turnlog
from turnlog.core.log import events as ev
from turnlog.projections import entries as en
from turnlog.projections.exports import from_history
from turnlog.projections.retelling import Step, retell
from turnlog.simulation.invariants.evidence import Observed, contents, demand, read_since, read_tick, words
from turnlog.simulation.invariants.seeds import heard_words
from turnlog.simulation.scripted.call import ScriptedCall

_ROLES = {"t": "user", "s": "user", "w": "assistant", "g": "assistant", "r": "tool"}  # by a word's first letter
_SCRIPT_HELPERS = {"pass_on", "preface", "answer_aside", "await_tools"}
_SPEAKERS = {"user", "assistant", "call", "result", "backend", "context", "keys", "summary", "guardrail"}
_ROW = re.compile(r"^ *\d+:[\d.]+  (\w+) +(.*)", re.MULTILINE)
_MARK = re.compile(r"\[(cut(?= at )|(?!image)\w+(?=\]$))")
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
    text = turnlog.to_transcript(history)
    missing = wanted.difference(words(_CUT.sub("", text)))
    demand(not missing, "export.transcript", f"it lacks {sorted(missing)}")
    rows = _ROW.findall(text)
    demand({who for who, _ in rows} <= _SPEAKERS, "export.transcript", f"it has an unknown speaker: {rows}")
    for who, what in (row for row in rows if row[0] in ("user", "assistant", "result")):
        others = [word for word in words(what) if _ROLES.get(word[0]) != who.replace("result", "tool")]
        demand(not {word[0] for word in others} & _ROLES.keys(), "export.transcript", f"{others} is the {who}'s")
    cuts = {entry.response_id for entry in history if isinstance(entry, en.CutEntry)}
    marked = Counter(mark[1] for who, what in rows if who != "call" and (mark := _MARK.search(what)))
    mishaps: Counter[str] = Counter()
    for entry in history:
        if isinstance(entry, en.AssistantEntry) and (entry.text or entry.audio_ms):
            mishaps["cut" if entry.id in cuts else entry.status] += 1
        elif isinstance(entry, en.ToolResultEntry) or (isinstance(entry, en.UserEntry) and entry.id not in late):
            mishaps[entry.status] += 1
    del mishaps["complete"], mishaps["completed"], mishaps["ok"]
    demand(marked == mishaps, "export.transcript", f"it marks {marked}, not {mishaps}")


def script(call: Observed, records: list[turnlog.Record]) -> None:
    """That of `turnlog script` has each word that was spoken and heard, once, and each call."""
    steps = [step for step in retell(records) if step.name != "note"]
    told = Counter(words(str(steps)))
    hosted = words(str([made.arguments for made in call.made.values() if made.hosted]))  # these cannot be played
    heard = [word for _, word in heard_words(call, whole=True) if word[0] in "swk" and word not in hosted]
    missing = [word for word in heard if word not in told]
    demand(not missing, "export.script", f"{missing} is not in {steps}")
    turns = words(" ".join(entry.text for entry in call.state.history if isinstance(entry, en.UserEntry)))  # or blocked
    twice = [w for w, count in told.items() if w[0] in "sw" and count > max(1, heard.count(w), turns.count(w))]
    demand(not twice, "export.script", f"{twice} is twice in {steps}")
    unknown = {step.name for step in steps if not hasattr(ScriptedCall, step.name)} - _SCRIPT_HELPERS
    demand(not unknown, "export.script", f"{unknown} cannot be played")
    said = [word for word in told if word[0] == "w" and word in heard]
    is_in_order = said == [*dict.fromkeys(word for word in heard if word[0] == "w")]
    is_in_order |= bool(call.made or call.app.runs)  # filler is told ahead of its call
    demand(is_in_order, "export.script", f"{heard} is told as {said}")
    _cuts(call, steps)
    broke_off = any(isinstance(record.event, ev.AudioResumed) for record in records)  # words are shared out
    has_calls = any(isinstance(record.event, ev.CallAssembled) for record in records)  # a delegate's may never run
    if len(call.world.providers) == 1 and not (call.made or has_calls or call.app.steers or broke_off):
        _pace(call, steps)


def _cuts(call: Observed, steps: list[Step]) -> None:
    """A reply that the caller cut into is left open for them to do that again."""
    finished = {word for step in steps if step.name == "model_says" for word in words(step.arguments[0])}
    events = [record.event for record in call.app.records]
    # The link can break between a cut and the word of the speech that made it.
    begun: set[str] = set()
    spoken_over: set[str] = set()
    cut_at = {r.event.response_id: r.at for r in reversed(call.app.records) if isinstance(r.event, ev.PlaybackCut)}
    for event, record in zip(events, call.app.records, strict=True):
        if isinstance(event, ev.ResponseStarted):
            begun.add(event.response_id)
        elif isinstance(event, ev.SpeechStarted):
            spoken_over |= {id for id in begun if record.at < cut_at.get(id, record.at) + 1.1}  # a frame's transit
        elif isinstance(event, ev.ConnectionDropped):
            begun = set()
    cut = spoken_over & {event.response_id for event in events if isinstance(event, ev.PlaybackCut)}
    by_the_caller = not (call.app.interruptions or call.app.flagged or call.app.process or call.app.steers)
    for response in call.truth.responses if by_the_caller and {*call.world.providers} <= {"openai", "azure"} else ():
        if response.id in cut and read_since(read_tick(response.shown), *call.truth.barge_ins):
            demand(finished.isdisjoint(contents(response)), "export.script", f"{response.id} was cut into: {steps}")


def _pace(call: Observed, steps: list[Step]) -> None:
    """With no tool and no drop, a script knows how long each step takes. Only overlapping speech makes it late."""
    came_at = {word: frame.read_at for r in call.truth.responses for frame, text in r.words for word in words(text)}
    paused = spoken = 0.0
    for step in steps:
        if step.name.startswith("model_s") and (said := words(step.arguments[0])) and said[0] in came_at:
            is_in_time = paused - 0.15 < came_at[said[0]] < paused + spoken + 0.3
            demand(is_in_time, "export.script", f"{step} came at {came_at[said[0]]:g}: {steps}")
        paused += step.arguments[0] if step.name == "advance" else 0
        spoken += step.seconds
