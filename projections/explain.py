"""Why was it silent? What each obligation waited on, for how long, and what settled it.

What is owed and how it is settled come from the folds that a session runs. This only looks at them after each record.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from turnlog.core import jsontext
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.values import Content, Message, Request
from turnlog.projections import spans as sp
from turnlog.projections.debts import Debt, Debts
from turnlog.projections.exports import message_text, words
from turnlog.projections.obligations import Reply
from turnlog.projections.stages import Scene, Stage, Wait, staged
from turnlog.projections.steering import kind_of


class Explanation(Struct, frozen=True):
    id: str
    kind: str  # as in `Obligation`
    subject: str  # what was said or called
    since: float
    seconds: float  # until it was settled, or until the last record
    stages: tuple[Stage, ...]  # those that took any time, and the last one of an obligation that is still owed
    reply: Reply | None = None  # None while it is owed
    settled_by: Record | None = None


def explain(records: Iterable[Record]) -> tuple[Explanation, ...]:
    """Every obligation of a call, in the order in which they arose."""
    scene = Scene()
    projections, debts = scene.projections, Debts(scene.projections.obligations)
    changes: dict[tuple[str, int], list[tuple[float, int, Wait]]] = defaultdict(list)
    for record in records:
        scene.add(record)
        debts.add(record)
        if isinstance(record.event, ev.ConnectionDropped):
            for noted in changes.values():  # what is put after a debt's end is in none of its stages
                scene.reblame(record, noted)
        for debt in debts.open.values():
            noted, wait = changes[debt.id, debt.seq], scene.wait_of(debt.obligation.waits_on)
            if not noted or noted[-1][2] != wait:
                noted.append((record.at, record.seq, wait))
    subjects = words([*projections.history.entries, *projections.history.pending])
    for span in scene.timeline.finish():
        if isinstance(span, sp.Input) and span.respond:
            subjects[span.id] = _subject(span.content)
        elif isinstance(span, sp.Call) and span.arguments is not None:
            subjects[span.id] = f"{span.name}({jsontext.as_text(span.arguments)})"
    return tuple(_explanation(debt, subjects.get(debt.id, ""), changes[debt.id, debt.seq]) for debt in debts.all)


def _subject(said: Content) -> str:
    """What the app said for itself is marked, so that it is not taken for the caller's words."""
    text = message_text(said) if isinstance(said, Message) else ""
    if kind := kind_of(said):
        return f"({kind}) {said.words or said.instructions or '' if isinstance(said, Request) else text}".strip()
    return text or f"({said.__struct_config__.tag})"


def _explanation(debt: Debt, subject: str, changes: list[tuple[float, int, Wait]]) -> Explanation:
    stages, (at, seq, wait) = staged(changes, debt.start, debt.end), changes[-1]
    if not debt.settled_by and not (stages and (stages[-1].kind, stages[-1].waited_on) == wait):
        stages += (Stage(*wait, seq, at, 0),)
    kind = debt.obligation.kind
    return Explanation(debt.id, kind, subject, debt.start, debt.seconds, stages, debt.reply, debt.settled_by)
