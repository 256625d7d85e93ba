"""What a guardrail is, what it is shown, and what it answers."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import msgspec

from turnlog._config import Positive, checked
from turnlog.core.errors import ConfigError
from turnlog.core.values import Json

Kind = Literal["input", "tool_result", "response"]


class Check(msgspec.Struct, frozen=True):
    """Something to judge. Messages and tools are in OpenAI's chat format."""

    kind: Kind
    subject: Json  # one message; a response's text and calls are together in it
    context: list[Json]  # the conversation before it
    tools: list[Json]
    partial: bool = False  # a sample of a response that is still streaming

    @property
    def text(self) -> str:
        return self.subject["content"] or ""

    @property
    def messages(self) -> list[Json]:
        return [*self.context, self.subject]


class Verdict(msgspec.Struct, frozen=True):
    flagged: bool
    reason: str | None = None
    score: float | None = None


# A string flags the subject and gives the reason. None passes it.
Checker = Callable[[Check], Awaitable[Verdict | str | None]]


@dataclass(frozen=True)
class Guardrail:
    check: Checker
    _: KW_ONLY
    name: str | None = None
    mode: Literal["block", "monitor"] = "block"
    on: Collection[Kind] = ("input", "tool_result", "response")
    skip_instructions: bool = False
    skip_tool_results: bool = False
    only_tool_results: bool = False
    sample_every: int | None = None  # also check a response after every so many pieces of text
    hold_audio: bool = False  # play nothing of a response before its verdict
    timeout: float = 10
    fail: Literal["closed", "open"] = "closed"  # whether a check that raises or times out counts as flagged

    def __post_init__(self) -> None:
        if not callable(self.check):
            raise ConfigError(f"A guardrail is an async function, not {type(self.check).__name__}.")
        checked("Guardrail.mode", self.mode, Literal["block", "monitor"])
        checked("Guardrail.on", self.on, list[Kind])
        checked("Guardrail.fail", self.fail, Literal["closed", "open"])
        checked("Guardrail.timeout", self.timeout, Positive)
        checked("Guardrail.sample_every", self.sample_every, Annotated[int, msgspec.Meta(gt=0)] | None)
        if self.skip_tool_results and self.only_tool_results:
            raise ConfigError("A guardrail cannot have both skip_tool_results and only_tool_results.")
        if self.hold_audio and not (self.mode == "block" and "response" in self.on):
            raise ConfigError("hold_audio needs a guardrail that blocks responses.")

    @property
    def label(self) -> str:
        return self.name or getattr(self.check, "__name__", type(self.check).__name__)

    def judges(self, kind: Kind) -> bool:
        skipped = {"tool_result": self.skip_tool_results, "input": self.only_tool_results}
        return kind in self.on and not skipped.get(kind)

    def scoped(self, check: Check) -> Check:
        def in_scope(role: str) -> bool:
            if self.only_tool_results:
                return role == "tool"
            return not ((role == "system" and self.skip_instructions) or (role == "tool" and self.skip_tool_results))

        context = [message for message in check.context if in_scope(message["role"])]
        filtered_out = self.only_tool_results or (check.context and not context)
        return msgspec.structs.replace(check, context=context, tools=[] if filtered_out else check.tools)


def as_guardrails(given: Iterable[Guardrail | Checker]) -> list[Guardrail]:
    if not isinstance(given, Iterable):
        raise ConfigError("guardrails= takes a list.")
    return [guardrail if isinstance(guardrail, Guardrail) else Guardrail(guardrail) for guardrail in given]


def held_kinds(guardrails: Iterable[Guardrail]) -> set[str]:
    return {kind for g in guardrails for kind in g.on if g.mode == "block" and g.judges(kind)}
