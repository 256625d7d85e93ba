"""What a guardrail is, what it is shown, and what it answers."""

import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import anyio
import anyio.lowlevel
import msgspec

from turnlog._config.secrets import without_credentials
from turnlog._config.settings import Positive, checked
from turnlog.core import jsontext, limits
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Json, Problem

Kind = Literal["input", "tool_result", "response"]


class Check(msgspec.Struct, frozen=True):
    """Something to judge. Messages and tools are in OpenAI's chat format."""

    kind: Kind
    subject: Json  # one message; a response's text and calls are together in it
    context: list[Json]  # the conversation before it
    tools: list[Json]
    partial: bool = False  # the subject is still growing, and will be checked again

    @property
    def text(self) -> str:
        content = self.subject["content"] or ""
        return content if isinstance(content, str) else " ".join(part["text"] for part in content if "text" in part)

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
    hold_audio: bool = False  # play nothing of a response before the verdicts on it, and on the speech it answers
    timeout: float = 10
    fail: Literal["closed", "open"] = "closed"  # whether a check that raises or times out counts as flagged

    def __post_init__(self) -> None:
        if not callable(self.check):
            raise ConfigError(f"A guardrail is an async function, not {type(self.check).__name__}.")
        checked("Guardrail.name", self.name, str | None)
        checked("Guardrail.mode", self.mode, Literal["block", "monitor"])
        checked("Guardrail.on", self.on, list[Kind])
        checked("Guardrail.fail", self.fail, Literal["closed", "open"])
        checked("Guardrail.timeout", self.timeout, Positive)
        checked("Guardrail.sample_every", self.sample_every, Annotated[int, msgspec.Meta(gt=0)] | None)
        if self.skip_tool_results and self.only_tool_results:
            raise ConfigError("A guardrail cannot have both skip_tool_results and only_tool_results.")
        if not any(map(self.judges, self.on)):
            raise ConfigError("This guardrail would check nothing: on= is empty, or names only what its scope skips.")
        if self.hold_audio and "response" not in held_kinds([self]):
            raise ConfigError("hold_audio needs a guardrail that blocks responses or input.")

    @property
    def label(self) -> str:
        return self.name or getattr(self.check, "__name__", type(self.check).__name__)

    def judges(self, kind: Kind) -> bool:
        skipped = {"tool_result": self.skip_tool_results, "input": self.only_tool_results}
        return kind in self.on and not skipped.get(kind)

    async def ask(self, check: Check) -> tuple[Verdict, Problem | None]:
        """If the check itself fails, the verdict is what `fail` says, and the problem says why."""
        try:
            with anyio.move_on_after(self.timeout):
                if not inspect.isawaitable(answer := self.check(self._own_copy(check))):
                    raise TypeError("a guardrail is an async function, and this one is plain")
                return _as_verdict(await answer), None
            cause = f"no verdict within {self.timeout:g} s"
        except Exception as error:
            cause = without_credentials(f"{type(error).__name__}: {error}"[: 2 * limits.DIAGNOSTIC_CHARS])
        except anyio.get_cancelled_exc_class():
            await anyio.lowlevel.checkpoint_if_cancelled()
            cause = "it was cancelled from within"  # it awaited a cancelled task
        return Verdict(self.fail == "closed"), Problem("guardrail_failed", _short(cause))

    def _own_copy(self, check: Check) -> Check:
        """What is in scope. A checker may change it, and no other will see that."""

        def in_scope(role: str) -> bool:
            if self.only_tool_results:
                return role == "tool"
            return not ((role == "system" and self.skip_instructions) or (role == "tool" and self.skip_tool_results))

        context = [message for message in check.context if in_scope(message["role"])]
        filtered_out = self.only_tool_results or (check.context and not context)
        scoped = msgspec.structs.replace(check, context=context, tools=[] if filtered_out else check.tools)
        return msgspec.json.decode(jsontext.encode(scoped), type=Check)


def as_guardrails(given: Iterable[Guardrail | Checker]) -> list[Guardrail]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise ConfigError("guardrails= takes a list.")
    return [guardrail if isinstance(guardrail, Guardrail) else Guardrail(guardrail) for guardrail in given]


def held_kinds(guardrails: Iterable[Guardrail]) -> set[str]:
    """What has to wait for a verdict. Speech cannot be kept back, so the response to it waits in its place."""
    kinds: set[str] = {kind for g in guardrails for kind in g.on if g.mode == "block" and g.judges(kind)}
    return kinds | {"response"} if "input" in kinds else kinds


def _as_verdict(answer: object) -> Verdict:
    if answer is None or isinstance(answer, str):
        answer = Verdict(answer is not None, answer)
    if not isinstance(answer, Verdict):
        raise TypeError(f"a guardrail returns a Verdict, a reason or None, not {type(answer).__name__}")
    verdict = msgspec.convert(msgspec.structs.asdict(answer), Verdict)
    if verdict.score is not None and not math.isfinite(verdict.score):
        raise ValueError(f"the score is {verdict.score}")
    return msgspec.structs.replace(verdict, reason=verdict.reason and _short(verdict.reason))


def _short(text: str) -> str:
    return text[: limits.DIAGNOSTIC_CHARS].encode(errors="replace").decode()
