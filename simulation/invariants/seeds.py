"""A new connection has the conversation as it was heard: all of it, once, in its roles and order, and no more.

History is itself checked against the truth, so here it can say what the provider should have.
"""

import itertools
from collections import Counter

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.invariants.evidence import Observed, contents, demand, words
from turnlog.simulation.invariants.history import user_turns
from turnlog.simulation.servers.truth import Item

ev = turnlog.events
_ROLES = {"t": ("text", "context"), "s": ("text", "speech", "context"), "w": ("assistant",)}  # by a word's first letter


def heard_words(call: Observed, *, whole: bool = False) -> list[tuple[str, str]]:
    """Each word, with the id of its entry. A result follows its call. This shares no code with the product's seed.

    With `whole`, also what the provider is not to have: results that were not delivered, and what a summary covers.
    """
    history = call.state.history
    corrected = {e.response_id: e.heard_text for e in history if isinstance(e, en.CutEntry)}
    corrected |= {e.turn_id: e.text for e in history if isinstance(e, en.TranscriptEntry)}
    outputs = (e for e in history if isinstance(e, en.ToolResultEntry))
    results = {e.call_id: str(e.output) for e in outputs if whole or (e.delivered and _is_told(call, e))}
    blocked = {e.subject_id for e in history if isinstance(e, en.BlockedEntry)}
    texts = []
    covered = max((e.covers for e in history if isinstance(e, en.SummaryEntry) and not whole), default=0)
    for entry in history[covered:]:
        if isinstance(entry, en.UserEntry | en.ContextEntry | en.AssistantEntry) and entry.id not in blocked:
            texts.append((entry.id, corrected.get(entry.id, entry.text)))
            for made in getattr(entry, "tool_calls", ()):
                texts += [(entry.id, str(made.arguments)), (made.call_id, results.get(made.call_id, ""))]
    return [(id, word) for id, text in texts if id not in blocked for word in words(text)]


def _is_told(call: Observed, result: en.ToolResultEntry) -> bool:
    """A delegate's error is kept from the voice, which would read it out."""
    return result.status == "ok" or "delegate" not in call.settings


def complete(call: Observed) -> None:
    events = [record.event for record in call.app.records]
    left_out = {id for event in events if isinstance(event, ev.SeedTrimmed) for id in event.ids}
    left_out |= {id for id, made in call.made.items() if made.voided}
    # The provider has speech as audio. Its transcript matters only where it was seeded.
    openings = [number for number, event in enumerate(events) if isinstance(event, ev.ConnectionOpened)]
    opened = openings[0 if "call_id" in call.settings else -1]
    left_out |= {event.turn_id for event in events[opened:] if isinstance(event, ev.SpeechStarted)}
    dialled = max((n for n, event in enumerate(events[:opened]) if isinstance(event, ev.ConnectionDropped)), default=0)
    cuts = [(number, e.response_id) for number, e in enumerate(events) if isinstance(e, ev.PlaybackCut)]
    first_cut = {id: number for number, id in reversed(cuts)}
    left_out |= {id for n, id in cuts if dialled < n and first_cut[id] < min(n, opened)}  # the app moved a seeded cut
    conversation = call.truth.conversations[-1]
    has = {word for fact in conversation for word in contents(fact)}
    refused = {event.id for event in events if isinstance(event, ev.InputRejected)}
    retold = (event.content for event in events if isinstance(event, ev.InputQueued) and event.id in refused)
    has |= {word for content in retold for word in words(getattr(content, "text", ""))}
    missing = [word for id, word in heard_words(call) if id not in left_out and word not in has]
    unfinished = {word for r in call.truth.responses if r.status == "lost" for word in contents(r)}
    if missing and call.settings.get("profile") == {"fork": True} and {*missing} <= unfinished:
        missing *= not call.excuse("long_silence")  # the voice seemed to have finished, and a fork leaves that out
    demand(not missing, "history.not_restored", f"the provider lacks {missing}")
    # GPT-Live's voice and backend are each told once; the voice's copy is the context.
    told = [fact for fact in conversation if getattr(fact, "kind", "") != "context"]
    counts = Counter(word for fact in told for word in {*contents(fact)})
    repeated = Counter(word for _, word in heard_words(call) if word[0] in "sg")  # as history has them
    repeated |= _spoken(call)  # or had, before they were blocked
    twice = [word for word, count in counts.items() if count > (repeated[word] or 1) and word[0] not in "kd"]
    excused = twice and call.goes_on_without_us and call.excuse("unacknowledged_send")
    demand(not twice or excused, "history.not_restored", f"the provider has {twice} twice")


def _spoken(call: Observed) -> Counter[str]:
    return Counter(word for turn in user_turns(call) if turn.spoken for word in words(turn.text))


def faithful(call: Observed) -> None:
    """What the latest connection was sent, that is. A provider that resumes keeps what it had."""
    connection = call.world.server.connection
    items = [f for f in call.truth.conversations[-1] if isinstance(f, Item) and f.connection == connection]
    sent = [(item, word) for item in items if item.kind != "speech" for word in contents(item)]
    heard = [word for _, word in heard_words(call)]
    for item, word in sent:
        kind = "assistant" if item.text.startswith("model: ") else item.kind  # quoted, after a seed was refused
        role_is_right = kind in _ROLES.get(word[0], (kind,))
        demand(role_is_right, "history.misrestored", f"{word} was given to the provider as {item.kind}")
    unheard = {word for _, word in sent if word[0] == "w"} - {*heard} - _taken_back_too_late(call)
    demand(not unheard, "history.misrestored", f"the provider was given {unheard}, which nobody heard")
    order = [word for item, word in sent if heard.count(word) == 1 and word[0] in _ROLES and item.kind != "context"]
    for earlier, later in itertools.pairwise(order):
        demand(heard.index(earlier) < heard.index(later), "history.misrestored", f"{earlier} was given before {later}")


def _taken_back_too_late(call: Observed) -> set[str]:
    """What is blocked once it has been seeded stays, and so does what is cut if nothing can be truncated."""
    events = (record.event for record in reversed(call.app.records))
    since = [*itertools.takewhile(lambda event: not isinstance(event, ev.ConnectionDropped), events)]
    ids = {event.subject_id for event in since if isinstance(event, ev.Blocked)}
    if not call.truncates or call.settings.get("output") == "text":
        ids |= {event.response_id for event in since if isinstance(event, ev.PlaybackCut)}
    entries = (entry for entry in call.state.history if isinstance(entry, en.AssistantEntry) and entry.id in ids)
    return {word for entry in entries for word in words(entry.text)}


def errors_withheld(call: Observed) -> None:
    results = (entry for entry in call.state.history if isinstance(entry, en.ToolResultEntry))
    if withheld := {word for result in results if not _is_told(call, result) for word in words(str(result.output))}:
        told = withheld.intersection(word for item in call.truth.items for word in contents(item))
        demand(not told, "history.blocked_sent", f"the voice was told the error {told}")


def nothing_blocked(call: Observed) -> None:
    """Once a guardrail has objected to something, it is not sent, and no later connection resumes with it."""
    # A repeat that became a turn has a verdict of its own. `history.phantom_turn` judges whether it may be one.
    again = {word for word, count in _spoken(call).items() if count > 1} if call.app.flagged else set()
    for tick, what in call.app.flagged:
        blocked = {word for word in words(what) if word[0] != "k"} - again  # the model may use a key again
        for connection, conversation in enumerate(call.truth.conversations):
            dialled_since = tick < [0, *call.world.losses][connection] and "call_id" not in call.settings
            for fact in conversation:
                sent_since = isinstance(fact, Item) and fact.kind != "speech" and fact.sent_tick > tick
                if sent_since or (dialled_since and fact.connection < connection):
                    found = blocked.intersection(contents(fact))
                    demand(not found, "history.blocked_sent", f"the provider has {found}, which was blocked")
