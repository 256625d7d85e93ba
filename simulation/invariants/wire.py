"""What the app sent arrives once and in order, and nothing is sent that was known to be wrong."""

import itertools
import re

import turnlog
from turnlog.core.log.values import Request, Said, Update
from turnlog.projections.entries import ToolResultEntry, UserEntry
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, Observed, demand, read, words
from turnlog.simulation.servers.truth import Item
from turnlog.simulation.world.app import Input

ev = turnlog.events
_LASTING = re.compile("not implemented|outputs are pending")  # one such refusal warns of the next
_STILL_AT_WORK = re.compile("already|kills it")


def _typed(call: Observed) -> list[Input]:
    return [input for input in call.app.inputs if input.text and words(input.text)]


def undelivered(call: Observed) -> list[Input]:
    arrived = {
        word for item in (*call.truth.items, *call.truth.refused) if item.kind != "image" for word in words(item.text)
    }
    explained = set()
    for record in call.app.records:
        match record.event:
            case ev.InputDiscarded(id=id) | ev.InputRejected(id=id) | ev.InputJoined(id=id, confirmed=False):
                explained.add(id)
            case ev.Blocked(subject_id=id):
                explained.add(id)
    return [input for input in _typed(call) if input.id not in explained and words(input.text or "")[0] not in arrived]


def delivery(call: Observed) -> None:
    rank = {words(input.text or "")[0]: number for number, input in enumerate(_typed(call))}
    sent_again = {item.text for item in call.truth.refused if "call_id" in call.settings}
    for conversation in call.truth.conversations:
        texts = [fact for fact in conversation if isinstance(fact, Item) and fact.kind == "text"]
        arrived = [word for item in texts for word in words(item.text) if word in rank]
        if len(arrived) > len({*arrived}) and call.goes_on_without_us and len(call.world.losses) > 1:
            arrived = [*dict.fromkeys(arrived)] * call.excuse("unacknowledged_send")
        demand(len(arrived) == len({*arrived}), "wire.duplicate", f"the provider got {arrived}")
        arrived = [word for word in arrived if not (word in sent_again and call.excuse("unacknowledged_send"))]
        demand(arrived == sorted(arrived, key=rank.__getitem__), "wire.order", f"the provider got {arrived}")
    for input in undelivered(call) if call.state is call.app.session else ():  # a failed resume leaves them queued
        unknowable = call.ended_in_outage and not {*call.world.providers} <= {*ACKNOWLEDGING}
        demand(unknowable and call.excuse("unacknowledged_send"), "wire.lost", f"{input.text} never arrived")


def asked_once(call: Observed) -> None:
    """An attached call goes on with a request while we are away. Once that shows, it is not asked for again."""
    work = {response.id: response for response in call.truth.responses if response.id and response.requested}
    texts, shown = {sent.id: sent.text for sent in _typed(call)}, list[Item]()
    begun: set[str] = set()  # a request for these is only logged
    for event in (record.event for record in call.app.records) if call.goes_on_without_us else ():
        if isinstance(event, ev.ResponseStarted):
            shown += work[event.response_id].answers if event.response_id in work and not event.answers else ()
            begun.update(event.answers if event.backend or event.response_id in work else ())
        elif isinstance(event, ev.ReplyRequested):
            again = [
                id for id in {*event.causes} - begun if any(id == i.call_id or texts.get(id) == i.text for i in shown)
            ]
            demand(not again, "wire.duplicate", f"a reply to {again} was asked for, though the work on it had shown")


def refusals(call: Observed, start: int) -> None:
    for refusal in call.truth.refusals[start:]:
        crossed = refusal.warning is not None and not read(refusal.warning, refusal.sent_tick)
        exemption = "crossed_on_the_wire" if crossed else None if refusal.knowable else "no_warning"
        if not (refusal.knowable or crossed) and _LASTING.search(message := refusal.reason.rpartition(": ")[2]):
            told = any(message in str(f.payload) for _, f in call.world.reads if read(f, refusal.sent_tick))
            demand(not told, "wire.refused", f"it was sent again: {refusal.reason}")
        if call.may_not_have_cut(refusal.warning):
            exemption = exemption or "no_warning"
        if call.timeouts and _STILL_AT_WORK.search(refusal.reason):  # on what was given up
            exemption = exemption or "long_silence"
        demand(exemption and call.excuse(exemption), "wire.refused", refusal.reason)


def confirmations(call: Observed) -> None:
    """History says that the provider got something only if it did, and has no doubt of what was acknowledged."""
    items = [item for item in (*call.truth.items, *call.truth.refused) if item.kind != "image"]
    arrived = {key for item in items for key in (*words(item.text), item.call_id)}
    sent = (item for item in call.truth.items if item.kind == "text" and not item.connection)
    acknowledged = {i.text for i in sent if call.provider_of(i) in ACKNOWLEDGING and read(i.shown)}
    replied = (sent for sent in call.app.inputs if (r := sent.reply) and r.status == "answered" and not r.inferred)
    starts = call.logged(ev.ResponseStarted)
    guessed = {cause for start in starts for cause in start.guessed}  # its entry was final before any proof came
    replied = (sent for sent in replied if sent.id not in guessed)
    acknowledged.update(sent.text or "" for sent in replied if len(call.world.providers) == 1 and not call.spoke)
    if len(call.world.providers) == 1 and call.provider in ("openai", "azure") and not call.ended_in_outage:
        doubts = [r.event.id for r in call.app.records if isinstance(r.event, ev.InputJoined) and not r.event.confirmed]
        demand(not doubts, "history.unconfirmed", f"{doubts} was acknowledged")
    for entry in call.state.history:
        if isinstance(entry, UserEntry) and entry.status == "unconfirmed" and not entry.spoken:
            demand(entry.text not in acknowledged, "history.unconfirmed", f"{entry.text} was acknowledged")
        elif isinstance(entry, UserEntry) and entry.status == "complete" and not entry.spoken:
            there = {*words(entry.text)} <= arrived
            if not there and call.world.thawed and "gemini" in call.world.providers:  # an old frame passed for a sign
                there = call.excuse("unacknowledged_send")
            demand(there, "history.unconfirmed", f"{entry.text} is complete, and never arrived")
        elif isinstance(entry, ToolResultEntry) and entry.delivered and entry.call_id in call.made:
            keys = {*call.ids_of(entry.call_id), *words(str(entry.output))}
            there = bool(keys & arrived) or any(entry.call_id in item.text for item in items)
            demand(there, "history.unconfirmed", f"the result of {entry.call_id} is delivered, and never arrived")


def settled(call: Observed) -> None:
    """At rest, the log says what became of each send. On Gemini only a later reply shows that words arrived."""
    events, may_be_open = [r.event for r in call.app.records], Request | Said if call.provider == "gemini" else Request
    sent = {e.id for e in events if isinstance(e, ev.InputQueued) and not isinstance(e.content, may_be_open)}
    sent -= {e.id for e in events if isinstance(e, ev.InputJoined | ev.InputRejected | ev.InputDiscarded)}
    sent -= {e.subject_id for e in events if isinstance(e, ev.Blocked)}
    demand(not sent, "wire.lost", f"the log does not say what became of {sent}")


def voice_was_told(call: Observed) -> None:
    """GPT-Live's voice has a context of its own, and cannot speak to what only its backend was sent."""
    appended = [item.text for item in call.truth.items if item.kind == "context"]
    demand(all(appended), "wire.duplicate", "the provider was given context with no text")
    told = {word for text in appended for word in words(text)}
    for sent in _typed(call) if call.world.providers == ["gpt-live"] else ():
        is_answered = sent.reply and sent.reply.status == "answered"
        demand(not is_answered or words(sent.text or "")[0] in told, "wire.lost", f"the voice never got {sent.text}")


def setup(call: Observed) -> None:
    """The provider works with what the last `update` gave it, whatever has happened since."""
    app, server = call.app, call.world.server
    _switches(call)
    if not app.instructions and any(isinstance(getattr(r.event, "content", None), Update) for r in app.records):
        return  # a script has made an update of its own
    has_it = not app.instructions or app.instructions in server.instructions
    demand(has_it, "wire.setup", f"the provider's instructions are {server.instructions!r}, not {app.instructions!r}")
    declared = {name: [*schema.get("properties", ())] for name, schema in server.tools.items()}
    has_them = declared == {name: ["key"] for name in app.tool_names} or call.settings["tools"][:1] != [call.tool]
    demand(has_them, "wire.setup", f"the provider has the tools {declared}")


def _switches(call: Observed) -> None:
    """An attached call has its own, and `options=` can set any."""
    if call.settings.get("call_id") or call.settings.get("options", {}).keys() - {"tools"}:
        return
    wanted = {"speaks": call.settings.get("output") != "text"}
    if (transcribes := call.settings.get("transcription", True)) or call.provider != "compatible":  # which always does
        wanted["transcribes"] = transcribes
    setups = [record.event.setup for record in call.app.records if isinstance(record.event, ev.SessionConfigured)]
    if setups[0].turn_detection == setups[-1].turn_detection:
        wanted |= {"detects": not call.push_to_talk, "barges_in": call.detection_does("interrupt_response")}
    wrong = [name for name, is_on in call.world.server.switches.items() if is_on != bool(wanted.get(name, is_on))]
    demand(not wrong, "wire.setup", f"the provider has {wrong} set the other way")


def behind_directions(call: Observed) -> None:
    """A later message or direction waits for one, unless that is itself waiting for a commit or a result."""
    if call.world.losses[:-1] or call.push_to_talk or call.app.runs or not call.app.steers:
        return
    first: dict[str, int] = {}
    for number, frame in enumerate(call.world.written):
        for word in words(frame.decode()) if b"udio" not in frame[:50] else ():
            first.setdefault(word, number)
    told = [(sent, first[key]) for sent in call.app.inputs if (key := sent.direction or sent.text or "") in first]
    for (sent, number), (later, later_number) in itertools.combinations(told, 2):
        demand(number <= later_number or not sent.direction, "wire.order", f"{later} went ahead of {sent}")
