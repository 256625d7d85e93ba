"""History has what the provider's conversation has, in its order, and a new connection gets all of it."""

import itertools
import math
import re
from collections import Counter
from itertools import pairwise

import turnlog
from turnlog.core.log.values import Commit
from turnlog.projections import entries as en
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    SPEECH_PATIENCE_SECONDS,
    Observed,
    contents,
    demand,
    heard_transcript,
    read,
    read_tick,
    words,
)
from turnlog.simulation.invariants.exemptions import runs_on_from_interrupted_speech
from turnlog.simulation.servers.truth import Item, Response


def user_turns(call: Observed) -> list[en.UserEntry]:
    history = call.state.history
    late = {entry.turn_id: entry.text for entry in history if isinstance(entry, en.TranscriptEntry)}
    turns = [entry for entry in history if isinstance(entry, en.UserEntry)]
    return [en.UserEntry(turn.id, turn.at, late.get(turn.id, turn.text), turn.status, turn.spoken) for turn in turns]


def order(call: Observed) -> None:
    position: dict[str, int] = {}
    openings: set[str] = set()
    hosted = {made.id for response in call.truth.responses for made in response.calls if made.hosted}
    for index, entry in enumerate(call.state.history):
        if isinstance(entry, en.AssistantEntry):
            keys = words(entry.text) + [made.call_id for made in entry.tool_calls]
        elif isinstance(entry, en.ToolResultEntry):
            given_up = entry.call_id in hosted and entry.status in ("timed_out", "unknown")
            keys = [f"result {entry.call_id}"] if entry.delivered and not given_up else []
        elif isinstance(entry, en.ContextEntry):  # the provider's own result, if it came after all
            keys = [f"result {id}" for id in hosted if f"result {id}" in entry.text]
        else:
            keys = words(entry.text) if isinstance(entry, en.UserEntry) else []
        position = dict.fromkeys(keys, index) | position
        openings.update(keys[:1])
    placed: set[str] = set()
    for connection, conversation in enumerate(call.truth.conversations):
        facts: list[tuple[str, float, Item | Response]] = []
        # A seed puts each result right after its call.
        placed.update(
            f"result {fact.call_id}" for fact in conversation if isinstance(fact, Item) and fact.kind == "tool_call"
        )
        for fact in conversation:
            key, known_at = _key(fact), _known_at(call, fact)
            second_part = isinstance(fact, Response) and call.is_split(fact) and not _key_was_read(call, fact)
            if isinstance(fact, Item) and _goes_again_behind_a_refusal(call, fact):
                continue
            if key in position and key not in placed and fact.connection == connection and known_at < math.inf:
                ran_on = call.world.providers[connection] not in ACKNOWLEDGING and key not in openings
                if not (second_part or (ran_on and call.excuse("short_pause"))):  # then it has no place of its own
                    facts.append((key, known_at, fact))
                placed.update([key, *contents(fact)], (made.id for made in getattr(fact, "calls", ())))
        for (earlier, earlier_known, cause), (later, later_known, effect) in itertools.combinations(facts, 2):
            if position[earlier] > position[later]:
                unseen = call.world.providers[connection] not in ACKNOWLEDGING and earlier_known > later_known
                unseen &= not (isinstance(effect, Response) and _could_keep_a_place(call, cause, effect))
                shifted = any(transcript_may_have_shifted(call, each) for each in (cause, effect))
                lost_its_commit = isinstance(effect, Item) and effect.awaits_commit
                lost_its_commit &= getattr(call.state.history[position[later]], "status", "") == "unconfirmed"
                excused = (
                    (shifted and call.excuse("unmarked_transcript"))
                    or (unseen and call.excuse("unseen_start"))
                    or (isinstance(effect, Response) and runs_on_from_interrupted_speech(call, effect))
                    or (
                        (lost_its_commit or _were_sent_again(call, cause, effect))
                        and call.excuse("unacknowledged_send")
                    )
                )
                demand(excused, "history.order", f"{later} is ahead of {earlier}")


def _goes_again_behind_a_refusal(call: Observed, item: Item) -> bool:
    """Once GPT-Live has no room for one, the later ones are left for the next connection to give them a place."""
    refused = (each for each in call.truth.refused if each.connection == item.connection and read(each.refused))
    is_behind = item.kind in ("text", "tool_result") and any(each.sent_tick < item.sent_tick for each in refused)
    return is_behind and call.provider_of(item) == "gpt-live" and call.is_gone(item)


def _were_sent_again(call: Observed, earlier: Item | Response, later: Item | Response) -> bool:
    """Gemini never showed that it had them, so their order is that of the next connection."""
    if not (isinstance(earlier, Item) and isinstance(later, Item) and call.provider_of(later) == "gemini"):
        return False
    replies = (r for r in call.truth.responses if r.connection == later.connection and read(r.shown))
    was_left = later.connection < len(call.world.providers) - 1 and "speech" not in (earlier.kind, later.kind)
    return was_left and not any(earlier in reply.saw or earlier in reply.answers for reply in replies)


def _could_keep_a_place(call: Observed, speech: Item | Response, reply: Response) -> bool:
    """For a transcript that trails: until the reply's turn ends, and beyond if nothing else explains the reply."""
    overtaken = any(read(bill.frame, read_tick(speech.shown)) for bill in reply.bills)
    trails_by = speech.shown.read_at - reply.shown.read_at if speech.shown and reply.shown else 0
    is_overdue = trails_by >= SPEECH_PATIENCE_SECONDS
    is_speech = isinstance(speech, Item) and speech.kind == "speech"  # a send has only its receipt to show its place
    return is_speech and reply.answers == [speech] and not is_overdue and not (overtaken and call.app.inputs)


def transcript_may_have_shifted(call: Observed, fact: Item | Response) -> bool:
    """Gemini's transcripts name no turn. Once one comes when the next turn has begun, later ones can shift too."""
    if not (isinstance(fact, Item) and call.provider_of(fact) == "gemini"):
        return False
    if not fact.transcripts:
        return fact in call.heard_again  # its words were dropped with it, but for any that another turn was given
    conversation = call.truth.conversations[fact.connection]
    if call.speech_never_cuts and fact.shown is fact.transcripts[0][0]:
        return True  # no cut tells speech over a reply from the speech that it answers
    turns = [
        item for item in conversation[: conversation.index(fact) + 1] if isinstance(item, Item) and item.transcripts
    ]
    activity = (frame for _, frame in call.world.reads if "ACTIVITY_START" in str(frame.payload))
    marks = activity if call.speech_never_cuts else call.truth.barge_ins
    starts = call.world.turn_starts if call.push_to_talk else [*map(read_tick, marks)]
    stops = (turn.sent_tick if call.push_to_talk else read_tick(turn.shown) for turn in turns)
    lasts = (read_tick(turn.repeated if read(turn.repeated) else turn.transcripts[-1][0]) for turn in turns)
    if any(stop < start < last for stop, last in zip(stops, lasts, strict=True) for start in starts):
        return True
    ends = [read_tick(bill.frame) for r in conversation if isinstance(r, Response) for bill in r.bills]
    pairs = itertools.pairwise(turns if call.push_to_talk else ())  # no `turnComplete` may come to part them
    gaps = ((max(a.sent_tick, read_tick(a.transcripts[-1][0])), min(b.sent_tick, _first_words(b))) for a, b in pairs)
    return any(not any(since < end < until for end in ends) for since, until in gaps)


def _first_words(speech: Item) -> float:
    return read_tick(speech.transcripts[0][0]) or math.inf


def _key(fact: Item | Response) -> str:
    if isinstance(fact, Response):
        return next(
            itertools.chain(words(" ".join(text for _, text in fact.words)), (made.id for made in fact.calls)), ""
        )
    if fact.kind == "tool_result":
        return f"result {fact.call_id}"
    # Given speech is told only once it has been heard, and the caller's words keep their place when they are retold.
    said = (word for word in words(fact.text) if word[0] not in ("gs" if fact.kind == "text" else "g"))
    return next(said, "") if fact.kind in ("text", "speech") else ""


def _key_was_read(call: Observed, response: Response) -> bool:
    """On the connection that it began on, and before any timeout."""
    first = next(itertools.chain((frame for frame, _ in response.words), (c.completed for c in response.calls)), None)
    if first and response.shown and any(response.shown.read_at < each.at < first.read_at for each in call.timeouts):
        return False
    return call.is_gone(response) and read(first, call.world.losses[response.connection])


def _known_at(call: Observed, fact: Item | Response) -> float:
    shown_at = read_tick(fact.shown) or math.inf
    if not (isinstance(fact, Item) and call.provider_of(fact) == "gemini"):
        return shown_at
    if fact.kind != "speech":
        return fact.sent_tick
    return min(fact.sent_tick, shown_at) if call.push_to_talk and not fact.awaits_commit else shown_at


def turns(call: Observed) -> None:
    recorded = user_turns(call)
    typed = Counter(word for turn in recorded if not turn.spoken for word in words(turn.text))
    sent = {word for input in call.app.inputs for word in words(input.text or "")}
    events = (record.event for record in call.app.records)
    rejected = {e.id for e in events if isinstance(e, turnlog.events.InputRejected)}
    refused = {input.text for input in call.app.inputs if input.id in rejected}  # when it was sent again
    for item in call.truth.items:
        if item.kind == "text" and _known_at(call, item) < math.inf:
            for word in sent.intersection(words(item.text)):
                excused = word in refused and call.provider_of(item) not in ACKNOWLEDGING
                excused = excused and call.excuse("unacknowledged_send")
                demand(word in typed or excused, "history.turn_missing", f"the provider has the text {word}")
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


def nothing_blank(call: Observed) -> None:
    """A response that had neither words, calls nor sound is no entry, and nor is its cut."""
    audible: set[str] = set()
    for entry in call.state.history:
        if isinstance(entry, en.AssistantEntry):
            demand(entry.parts or entry.audio_ms, "history.phantom_turn", f"{entry} holds nothing")
            audible.update([entry.id] if entry.text or entry.audio_ms else [])
        elif isinstance(entry, en.CutEntry):
            demand(entry.response_id in audible, "history.phantom_turn", f"{entry} cuts nothing")


def _spoken_words(call: Observed) -> list[list[str]]:
    return [words(turn.text) for turn in user_turns(call) if turn.spoken]


def doubled_speech(call: Observed) -> None:
    recorded = _spoken_words(call)
    doubled = {word for word, count in Counter(itertools.chain(*recorded)).items() if count > 1}
    for item in call.truth.items if doubled else ():
        heard = heard_transcript(item)
        was_away = call.goes_on_without_us and call.is_gone(item)  # a repeat may be all that the next one hears
        if was_away or not (twice := doubled.intersection(heard)):
            continue
        begins_a_longer_turn = any(turn[: len(heard)] == heard != turn for turn in recorded)
        if call.provider_of(item) == "gpt-live":  # the caller spoke on right behind a repeat
            others = {word for turn in recorded if {*turn} <= {*heard} for word in turn}  # pauses can split the first
            runs_on = begins_a_longer_turn and others == {*heard}
            runs_on |= any(heard[0] in turn[1:] for turn in recorded)  # or what is repeated began within a turn
            is_excused = runs_on and call.excuse("short_pause")
        else:
            said_again = begins_a_longer_turn and heard in recorded
            said_again &= bool(item.transcripts) and item.shown is item.transcripts[0][0]  # no frame marks turns
            is_excused = (said_again or transcript_may_have_shifted(call, item)) and call.excuse("unmarked_transcript")
        demand(is_excused, "history.phantom_turn", f"{twice} is twice in {recorded}")


def transcripts(call: Observed) -> None:
    recorded = _spoken_words(call)
    everything = {*itertools.chain(*recorded)}
    for item in call.truth.items:
        if heard := heard_transcript(item):
            pieces = pairwise([(None, ""), *item.transcripts])  # an attached call goes on while we are away
            missed = [w for (_, old), (frame, new) in pieces if not read(frame) for w in words(new)[len(words(old)) :]]
            kept = heard in recorded if call.provider_of(item) in ACKNOWLEDGING else {*heard} <= {*everything, *missed}
            demand(kept, "history.transcript_lost", f"{heard} was received, and history has {recorded}")


def rejections(call: Observed) -> None:
    accepted = {word for item in call.truth.items for word in contents(item)}
    accepted |= {word for item in call.truth.items for _, text in item.transcripts for word in words(text)}
    typed = (turn for turn in user_turns(call) if not turn.spoken)  # speech was said, though its retelling is refused
    recorded = {word for turn in typed for word in words(turn.text)}
    for item in call.truth.refused:
        if item.kind == "text" and read(item.refused):
            kept = recorded.intersection(words(item.text)) - accepted
            lost_earlier = any(word.encode() in frame for word in kept for frame in call.world.unacknowledged_texts)
            excused = lost_earlier and call.excuse("unacknowledged_send")
            demand(not kept or excused, "history.rejected_kept", f"the provider refused {kept}")


def tool_pairing(call: Observed) -> None:
    history = call.state.history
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


def speech_statuses(call: Observed) -> None:
    """Where frames mark a turn's joining and its transcript's end, the log has neither doubt nor false certainty."""
    if len(call.world.providers) > 1 or call.provider not in ACKNOWLEDGING:
        return
    ends, ev = call.logged(turnlog.events.TranscriptEnded), turnlog.events
    frames = [frame.payload for _, frame in call.world.reads if isinstance(frame.payload, dict)]
    idle = {frame["item_id"] for frame in frames if frame.get("type") == "input_audio_buffer.timeout_triggered"}
    failures = sum(f.get("type", "").endswith("transcription.failed") and f["item_id"] not in idle for f in frames)
    is_right = sum(end.status == "failed" and end.error is not None for end in ends) == failures
    demand(is_right, "history.transcript_lost", f"{failures} transcripts failed, and the log has {ends}")
    for end in ends:
        demand((end.status == "final") == (end.text is not None), "history.transcript_lost", f"{end} is mistaken")
    doubts = [join for join in call.logged(ev.SpeechJoined) if not join.confirmed]
    shown = sum(item.kind == "speech" and read(item.shown) for item in call.truth.items)
    demand(len(call.logged(ev.SpeechJoined)) - len(doubts) >= shown, "history.unconfirmed", f"{doubts} was shown")
    commits = {queued.id for queued in call.logged(ev.InputQueued) if isinstance(queued.content, Commit)}
    for join in call.logged(ev.InputJoined):
        demand(join.turn_id or not (join.confirmed and join.id in commits), "log.reference", f"{join} has no turn")


def others_messages(call: Observed) -> None:
    """What another party to an attached call adds is the user's, and is there once."""
    recorded = Counter(turn.text for turn in user_turns(call))
    for item in call.truth.items:
        if item.kind == "text" and re.fullmatch(r"p\d+x", item.text):
            count, shown = recorded[item.text], item.shown
            is_known = shown and shown.read_at < min(call.left_at, call.app.records[-1].at)
            demand(bool(is_known) <= count <= 1, "history.turn_missing", f"{item.text} is there {count} times")
