"""History has what the provider's conversation has, in its order, and a new connection gets all of it."""

import itertools
import math
from collections import Counter
from typing import TYPE_CHECKING

import turnlog
from turnlog.core.values import Message, PastCall
from turnlog.projections import entries as en
from turnlog.projections.heard import as_heard
from turnlog.simulation.invariants.blind_spots import runs_on_from_interrupted_speech
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    contents,
    demand,
    excuse,
    provider_of,
    read,
    read_tick,
    words,
)
from turnlog.simulation.servers.truth import Item, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call


def _user_turns(call: "Call") -> list[en.UserEntry]:
    history = call.judge.history
    late = {entry.turn_id: entry.text for entry in history if isinstance(entry, en.TranscriptEntry)}
    turns = [entry for entry in history if isinstance(entry, en.UserEntry)]
    return [en.UserEntry(turn.id, turn.at, late.get(turn.id, turn.text), turn.status, turn.spoken) for turn in turns]


def _heard_transcript(item: Item) -> list[str]:
    return next((words(text) for frame, text in reversed(item.transcripts) if frame.read), [])


def order(call: "Call") -> None:
    position: dict[str, int] = {}
    for index, entry in enumerate(call.judge.history):
        if isinstance(entry, en.AssistantEntry):
            keys = words(entry.text) + [made.call_id for made in entry.tool_calls]
        elif isinstance(entry, en.ToolResultEntry):
            keys = [f"result {entry.call_id}"] if entry.delivered else []
        else:
            keys = words(entry.text) if isinstance(entry, en.UserEntry) else []
        position = dict.fromkeys(keys, index) | position
    placed: set[str] = set()
    for connection, conversation in enumerate(call.truth.conversations):
        facts: list[tuple[str, float, Item | Response]] = []
        taken: set[int] = set()
        # A seed puts each result right after its call.
        placed.update(
            f"result {fact.call_id}" for fact in conversation if isinstance(fact, Item) and fact.kind == "tool_call"
        )
        for fact in conversation:
            key, known_at = _key(fact), _known_at(call, fact)
            if key in position and key not in placed and fact.connection == connection and known_at < math.inf:
                ran_on = call.world.providers[connection] not in ACKNOWLEDGING and position[key] in taken
                if _follows_unparted_speech(call, conversation, fact):
                    excuse(call, "unmarked_transcript")
                elif not (ran_on and excuse(call, "short_pause")):  # then it has no place of its own
                    facts.append((key, known_at, fact))
                taken.update(position[word] for word in contents(fact) if word in position)
                placed.update([key, *contents(fact)], (made.id for made in getattr(fact, "calls", ())))
        for (earlier, earlier_known, cause), (later, later_known, effect) in itertools.combinations(facts, 2):
            if position[earlier] > position[later]:
                unseen = call.world.providers[connection] not in ACKNOWLEDGING and earlier_known > later_known
                # A client that sent audio can keep a place for it ahead of a reply, in case a transcript trails.
                unseen &= not (isinstance(effect, Response) and cause in effect.answers)
                excused = (unseen and excuse(call, "unseen_start")) or (
                    isinstance(effect, Response) and runs_on_from_interrupted_speech(call, effect)
                )
                demand(excused, "history.order", f"{later} is ahead of {earlier}")


def _follows_unparted_speech(call: "Call", conversation: list[Item | Response], fact: Item | Response) -> bool:
    """Gemini's transcripts name no turn. Once two turns' come with no `turnComplete` between, later ones can shift."""
    if not (isinstance(fact, Item) and fact.kind == "speech" and provider_of(call, fact) == "gemini"):
        return False
    turns = [
        item for item in conversation[: conversation.index(fact) + 1] if isinstance(item, Item) and item.transcripts
    ]
    ends = [read_tick(bill.frame) for r in conversation if isinstance(r, Response) for bill in r.bills]
    return (
        any(
            not any(read_tick(earlier.transcripts[-1][0]) < end < later.sent_tick for end in ends)
            for earlier, later in itertools.pairwise(turns)
        )
        and call.settings.get("turn_detection", True) is None
    )


def _key(fact: Item | Response) -> str:
    if isinstance(fact, Response):
        return next(
            itertools.chain(words(" ".join(text for _, text in fact.words)), (made.id for made in fact.calls)), ""
        )
    if fact.kind == "tool_result":
        return f"result {fact.call_id}"
    return next(iter(words(fact.text)), "") if fact.kind in ("text", "speech") else ""


def _known_at(call: "Call", fact: Item | Response) -> float:
    pushed_to_talk = call.settings.get("turn_detection", True) is None
    if (
        isinstance(fact, Item)
        and (fact.kind != "speech" or pushed_to_talk)
        and provider_of(call, fact) not in ACKNOWLEDGING
    ):
        return fact.sent_tick
    return fact.shown.read_tick if fact.shown and fact.shown.read_tick else math.inf


def turns(call: "Call") -> None:
    recorded = _user_turns(call)
    typed = Counter(word for turn in recorded if not turn.spoken for word in words(turn.text))
    sent = {word for input in call.app.inputs for word in words(input.text or "")}
    for item in call.truth.items:
        if item.kind == "text" and _known_at(call, item) < math.inf:
            for word in sent.intersection(words(item.text)):
                demand(word in typed, "history.turn_missing", f"the provider has the text {word}")
    for word, count in typed.items():
        demand(count == 1, "history.phantom_turn", f"the text {word} is there {count} times")

    spoken = [turn for turn in recorded if turn.spoken]
    speech = [item for item in call.truth.items if item.kind == "speech"]
    shown = [item for item in speech if read(item.shown)]
    confirmed = [turn for turn in spoken if turn.status != "unconfirmed"]
    detail = f"{len(shown)} spoken turns were shown, and history has {len(spoken)}"
    if all(provider in ACKNOWLEDGING for provider in call.world.providers):
        demand(len(spoken) >= len(shown), "history.turn_missing", detail)
        demand(len(confirmed) <= len(shown), "history.phantom_turn", detail)
    else:  # these protocols do not say where one turn ends, so turns are known by their words
        demand(spoken or not shown, "history.turn_missing", detail)
        commits = [input for input in call.app.inputs if input.text is None]
        wordless = [turn for turn in confirmed if not turn.text]
        demand(len(wordless) <= len(speech) + len(commits), "history.phantom_turn", detail)


def transcripts(call: "Call") -> None:
    recorded = [words(turn.text) for turn in _user_turns(call) if turn.spoken]
    everything = [word for turn in recorded for word in turn]
    for item in call.truth.items:
        if heard := _heard_transcript(item):
            kept = heard in recorded if provider_of(call, item) in ACKNOWLEDGING else {*heard} <= {*everything}
            demand(kept, "history.transcript_lost", f"{heard} was received, and history has {recorded}")


def rejections(call: "Call") -> None:
    accepted = {word for item in call.truth.items for word in contents(item)}
    accepted |= {word for item in call.truth.items for _, text in item.transcripts for word in words(text)}
    recorded = {word for turn in _user_turns(call) for word in words(turn.text)}
    for item in call.truth.refused:
        if item.kind == "text" and read(item.refused):
            kept = recorded.intersection(words(item.text)) - accepted
            lost_earlier = any(word.encode() in frame for word in kept for frame in call.world.unacknowledged_texts)
            excused = lost_earlier and excuse(call, "unacknowledged_send")
            demand(not kept or excused, "history.rejected_kept", f"the provider refused {kept}")


def tool_pairing(call: "Call") -> None:
    history = call.judge.history
    calls = Counter(
        made.call_id for entry in history if isinstance(entry, en.AssistantEntry) for made in entry.tool_calls
    )
    results = Counter(entry.call_id for entry in history if isinstance(entry, en.ToolResultEntry))
    demand(calls == results and max(calls.values(), default=1) == 1, "history.tool_pairing", f"{calls} and {results}")
    messages = turnlog.to_messages(history)
    for index, message in enumerate(messages):
        ids = [made["id"] for made in message.get("tool_calls", ())]
        following = [result.get("tool_call_id") for result in messages[index + 1 : index + 1 + len(ids)]]
        demand(ids == following, "history.tool_pairing", f"in the export, {ids} is followed by {following}")


def restored(call: "Call") -> None:
    """History is itself checked against the truth, so here it can say what the provider should have."""
    events = [record.event for record in call.app.records]
    left_out = {id for event in events if isinstance(event, turnlog.events.SeedTrimmed) for id in event.ids}
    undelivered = {e.call_id for e in call.judge.history if isinstance(e, en.ToolResultEntry) and not e.delivered}
    undelivered |= {made.id for response in call.truth.responses for made in response.calls if made.voided}
    # The provider has speech as audio. Its transcript matters only where it was seeded.
    opened = max(r.seq for r in call.app.records if isinstance(r.event, turnlog.events.ConnectionOpened))
    left_out |= {event.turn_id for event in events[opened:] if isinstance(event, turnlog.events.SpeechStarted)}
    conversation = call.truth.conversations[-1]
    has = {word for fact in conversation for word in contents(fact)}
    for id, said in as_heard(call.judge.history):
        text = said.text if isinstance(said, Message) else said.arguments if isinstance(said, PastCall) else said.output
        missing = set() if id in left_out or id in undelivered else {*words(str(text))} - has
        demand(not missing, "history.not_restored", f"the provider lacks {missing}")
    # GPT-Live's voice and backend are each told once; the voice's copy is the context.
    counts = Counter(
        word for fact in conversation if getattr(fact, "kind", "") != "context" for word in {*contents(fact)}
    )
    twice = [word for word, count in counts.items() if count > 1 and word[0] != "k"]
    demand(not twice, "history.not_restored", f"the provider has {twice} twice")
