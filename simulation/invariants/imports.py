"""`turnlog import` makes of a call's frames alone the conversation that the session had."""

import warnings
from collections import Counter
from collections.abc import Iterable

import turnlog
from turnlog import events as ev
from turnlog._capture.importing import import_capture
from turnlog.projections import entries as en
from turnlog.simulation.invariants.evidence import Observed, contents, demand, given_up, read, words
from turnlog.stores import MemoryStore


def rebuilt(call: Observed) -> None:
    session = call.app.session
    with warnings.catch_warnings(record=True, action="always") as warned:
        import_capture(MemoryStore(session.log.read()), store := MemoryStore())
    demand(call.world.garbled or not warned, "import.history", f"it warns: {[str(each.message) for each in warned]}")
    imported = turnlog.replay(store)
    least, most = _said(session.history), _said(session.history, in_doubt=True)
    theirs = _said(imported.history, in_doubt=True)
    abandoned = given_up(call)  # the frames have what came after that, and the session has not
    late = {word for response in call.truth.responses if response.id in abandoned for word in contents(response)}
    if call.app.process:  # a crash leaves no entry for a call that was not yet whole
        made = (each for response in call.truth.responses for each in response.calls if not read(each.completed))
        late.update(word for each in made for word in words(str(each.arguments)))
    most += _said_before_it_was_resent([record.event for record in call.app.records])
    for key in most.keys() | theirs.keys():
        (word, speaker), got = key, theirs[key]
        if speaker == "user" and word[0] not in "tshp":
            demand(not got, "import.history", f"{word} is the caller's")
        elif word[0] in "wktsrp":
            may_be_extra = word[0] in "tsr" or word in late  # or it was refused, blocked or heard again
            is_right = least[key] <= got <= max(most[key], may_be_extra)
            demand(is_right, "import.history", f"{word} is there {got} times, not {most[key]}")
    if len(call.world.providers) == 1 and not call.app.error:
        unsure = least - _said(imported.history)
        demand(all(word[0] != "r" for word, _ in unsure), "import.history", f"{[*unsure]} seems never to have arrived")
    own = [used for id, used in session.usage.by_response.items() if not id.startswith("aside")]
    billed = sum(used.total_tokens for used in own)
    demand(imported.usage.total_tokens == billed, "import.usage", f"{imported.usage}, but {billed} were billed")


def _said(history: Iterable[en.Entry], *, in_doubt: bool = False) -> Counter[tuple[str, str]]:
    """Each unique word, with its speaker. With `in_doubt`, also what the provider may not have got."""
    texts: dict[object, tuple[str, str]] = {}
    for entry in history:
        if isinstance(entry, en.AssistantEntry):
            texts[entry.id] = (f"{entry.text} {[made.arguments for made in entry.tool_calls]}", "assistant")
        elif isinstance(entry, en.UserEntry) and (entry.status != "unconfirmed" or in_doubt):
            texts[entry.id] = (entry.text, "user")
        elif isinstance(entry, en.TranscriptEntry):
            texts[entry.turn_id] = (entry.text, "user")
        elif isinstance(entry, en.ToolResultEntry) and (entry.delivered or in_doubt):
            texts["result", entry.call_id] = (str(entry.output), "tool")
    return Counter((word, speaker) for text, speaker in texts.values() for word in words(text))


def _said_before_it_was_resent(events: list[ev.Event]) -> Counter[tuple[str, str]]:
    """No frame says that a later connection heard the same audio."""
    turns = {event.turn_id for event in events if isinstance(event, ev.SpeechAbandoned) and event.continued_as}
    pieces = (event.text for event in events if isinstance(event, ev.TranscriptExtended) and event.turn_id in turns)
    return Counter((word, "user") for piece in pieces for word in words(piece))
