"""Questions about the conversation that stay out of it, and the summaries that are made that way.

Three of the five protocols have no response outside the conversation. So an aside is a short session of its own with
the same model, which is seeded with the conversation and has no tools and no listener.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from msgspec import structs

from turnlog._config.reconnect import Reconnect
from turnlog._runtime.dialer import Dialer
from turnlog._runtime.runtime import Runtime
from turnlog._transport.network import NETWORK
from turnlog.adapters import seeds
from turnlog.core import wording
from turnlog.core.errors import TurnlogError
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem, Seed, Usage
from turnlog.projections.entries import BackendTextPart
from turnlog.projections.exports import chat_messages
from turnlog.projections.heard import coverable, in_context
from turnlog.projections.obligations import Reply
from turnlog.projections.state import Projections

Connect = Callable[..., AbstractAsyncContextManager[Any]]

KEEP_LAST = 6
_ROLE = "You are shown a call between a caller and an assistant. You take no part in it. Do what the last message asks."
_SUMMARISE = (
    "Summarise the call so far for the assistant, who will have nothing else of it. Keep every name, number, date, "
    "decision and open question, and what the tools returned. Give the summary alone."
)


class Asides:
    def __init__(self, runtime: Runtime, dialer: Dialer, connect: Connect) -> None:
        self._runtime, self._dialer, self._connect = runtime, dialer, connect
        self._history = runtime.projections.history
        self._compacting = False
        self._kept_tokens: int | None = 0  # the first bill with the latest summary; none until that connection

    async def ask(self, instructions: str, conversation: Seed) -> Reply:
        runtime, id, reply = self._runtime, f"aside_{self._runtime.ledger.log.length}", Reply("closed")
        runtime.record(ev.AsideAsked(id, instructions))
        token = NETWORK.set(runtime.network.for_aside())
        try:
            with runtime.until_stopped():
                reply = await self._converse(id, instructions, conversation)
        except TurnlogError as error:
            reply = Reply("failed", error=Problem(type(error).__name__, str(error)))
        finally:
            NETWORK.reset(token)
            runtime.record(ev.AsideEnded(id, reply.status, reply.text, reply.error))
        return structs.replace(reply, usage=runtime.projections.bills.by_response.get(id, Usage()), response_ids=())

    async def _converse(self, id: str, instructions: str, conversation: Seed) -> Reply:
        target = self._dialer.targets[0]
        async with self._connect(
            replace(target.model, options=target.adapter_type.without_tools(target.model.options or {})),
            instructions=_ROLE,
            history=chat_messages(conversation),
            output="text" if target.profile.text_output else "audio",
            audio_format=target.profile.output_formats[0],
            reconnect=Reconnect(attempts=4),
        ) as side:
            side._runtime.reactors.append(functools.partial(self._bill, id, side.model))
            asked, projections = await side.send(instructions), side._projections
            await side._runtime.until(lambda: asked in projections.obligations.settled or _written(projections))
            return Reply("answered", text) if (text := _written(projections)) else await side.wait_for_reply(asked)

    def _bill(self, id: str, model: str, event: ev.Event) -> None:
        if isinstance(event, ev.UsageReported):
            self._runtime.record(ev.UsageReported(event.usage, id, event.model or model, aside=True))

    async def compact(self, summary: str | None, keep_last: int) -> Reply:
        runtime, history, outbox = self._runtime, self._history, self._runtime.ledger.outbox
        owed = runtime.projections.obligations
        unsettled = {*owed.open_ids, *owed.committed_turns.values(), *owed.causes(), *outbox.held}
        unsettled |= {cut.response_id for cut in runtime.engine.speaker.playback.unheard()}  # it may yet be cut
        covers, reply = coverable(history.entries, keep_last, unsettled), Reply("answered", summary or "")
        if summary is None:
            if covers <= self._covered:
                return Reply("none")
            reply = await self._summarise(in_context((*history.entries, *history.placed), history.summary, covers))
            if covers < self._covered:
                return Reply("none")  # a later one has overtaken it
        if reply.status == "answered" and not runtime.stopping:
            runtime.record(ev.Compacted(f"summary_{runtime.ledger.log.length}", reply.text, max(covers, self._covered)))
        return reply

    async def _summarise(self, conversation: Seed) -> Reply:
        """A call can outgrow a seed. Then it is taken in parts, each behind the summary so far."""
        size = seeds.first_part(self._dialer.targets[0].profile, conversation)
        reply = await self.ask(_SUMMARISE, conversation[:size])
        if reply.status == "answered" and (reply.error or not reply.text):
            return structs.replace(reply, status="failed")  # cut short, or spoken with no transcript
        if reply.status != "answered" or not conversation[size:]:
            return reply
        rest = await self._summarise([("summary", wording.summary(reply.text)), *conversation[size:]])
        return structs.replace(rest, usage=reply.usage + rest.usage)

    @property
    def _covered(self) -> int:
        return self._history.summary.covers if self._history.summary else 0

    def react(self, event: ev.Event) -> None:
        """For `compact_at=`. If what a summary leaves is too much already, the context may grow by half first."""
        if isinstance(event, ev.Compacted):
            self._kept_tokens = None
        elif isinstance(event, ev.ConnectionOpened) and self._kept_tokens is None:
            self._kept_tokens = -1
        elif isinstance(event, ev.UsageReported) and not event.aside and self._kept_tokens is not None:
            tokens, most = event.usage.input_tokens, self._runtime.engine.setup.compact_at or 0
            self._kept_tokens = tokens if self._kept_tokens < 0 < tokens else self._kept_tokens
            if tokens >= (most if self._kept_tokens < most else 1.5 * self._kept_tokens) and not self._compacting:
                self._compacting = True
                self._runtime.spawn(self._compact_unasked)

    async def _compact_unasked(self) -> None:
        await self.compact(None, KEEP_LAST)
        self._compacting = False


def _written(side: Projections) -> str:
    """GPT-Live's backend writes the answer whole. Its voice would then take its time to reword it."""
    parts = (part for entry in side.history.responses.values() if entry.status == "completed" for part in entry.parts)
    return " ".join(part.text for part in parts if isinstance(part, BackendTextPart))
