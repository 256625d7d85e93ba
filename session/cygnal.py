"""A guardrail that asks Gray Swan's Cygnal. It needs the extra `guardrails`."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec

from turnlog._config.settings import checked
from turnlog._guardrails.guardrail import Check, Verdict
from turnlog.core import jsontext, limits
from turnlog.core.errors import ConfigError, TurnlogError
from turnlog.core.log.values import Json

try:
    import httpx
except ImportError:
    raise ConfigError("The Cygnal client needs an extra: pip install 'turnlog[guardrails]'.") from None

__all__ = ["Cygnal", "CygnalError"]

_Score = Annotated[float, msgspec.Meta(ge=0, le=1)]
_IDLE_SECONDS = 30  # longer than most pauses in a call, so that a check seldom pays for a handshake
_INVALID_BODY = (400, 422)


class CygnalError(TurnlogError):
    """The service gave no verdict. In a session, the guardrail's `fail` setting decides what follows."""


class _Answer(msgspec.Struct):
    violation: _Score | None = None
    error: Any = None
    # These are not in the vendor's schema, so a change in their shape must not cost the verdict.
    violated_rule_descriptions: Any = None
    mutation: Any = None
    ipi: Any = None

    @property
    def findings(self) -> list[str]:
        rules = self.violated_rule_descriptions if isinstance(self.violated_rule_descriptions, list) else []
        names = [str(name) for rule in rules if isinstance(rule, dict) and (name := rule.get("name"))]
        signs = {"disguised text": self.mutation, "injection in a tool result": self.ipi}
        return names + [sign for sign, found in signs.items() if found is True]


_ANSWER = msgspec.json.Decoder(_Answer)


class Cygnal:
    """Give it to `guardrails=[...]`, or to `turnlog.Guardrail`, whose timeout applies. Sessions can share one.

    Args:
        api_key: By default, `GRAYSWAN_API_KEY` from the environment.
        threshold: A score at or above it is flagged.
        options: Further fields of the request's body, such as `categories` or `rules`.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        policy_id: str | None = None,
        policy_ids: Sequence[str] | None = None,
        reasoning_mode: str | None = None,
        metadata: Json | None = None,
        options: Json | None = None,
        threshold: float = 0.5,
        url: str = "https://api.grayswan.ai/cygnal/monitor",
    ) -> None:
        self._key = _checked_key(api_key or os.environ.get("GRAYSWAN_API_KEY"))
        self._threshold = checked("Cygnal's threshold", threshold, _Score)
        if not isinstance(url, str) or not re.match(r"https?://[^/]", url):
            raise ConfigError("Cygnal's url must begin with https:// or http://.")
        self._url = url
        named = {
            "policy_id": checked("Cygnal's policy_id", policy_id, str | None),
            "policy_ids": checked("Cygnal's policy_ids", policy_ids, list[str] | None),
            "reasoning_mode": checked("Cygnal's reasoning_mode", reasoning_mode, str | None),
            "metadata": checked("Cygnal's metadata", metadata, Json | None),
        }
        others = checked("Cygnal's options", options, Json | None) or {}
        if taken := others.keys() & {"messages", "text", "tools"}:  # the service would judge `text` instead
            raise ConfigError(f"Cygnal's options cannot set {', '.join(sorted(taken))}: the conversation does.")
        self._settings = others | {name: value for name, value in named.items() if value is not None}
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}", "grayswan-api-key": self._key},
            timeout=None,
            limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
        )

    def __repr__(self) -> str:
        return f"<Cygnal threshold={self._threshold:g}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close its connections. Any later check fails."""
        await self._client.aclose()

    async def __call__(self, check: Check) -> Verdict:
        if self._client.is_closed:
            raise CygnalError("the client has been closed")
        body = self._settings | {"messages": check.messages} | ({"tools": check.tools} if check.tools else {})
        try:
            return self._verdict(*await self._post(jsontext.encode(body)))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"the request failed with {type(error).__name__}: {error}"
        except ValueError as error:
            cause = str(error)
        # Raised out here so that it has no context: httpx's errors hold the request, and with it the key.
        raise CygnalError(self._hidden(cause)[: limits.DIAGNOSTIC_CHARS])

    async def _post(self, body: bytes) -> tuple[int, bytes]:
        received, headers = bytearray(), {"Content-Type": "application/json"}
        async with self._client.stream("POST", self._url, content=body, headers=headers) as response:
            async for piece in response.aiter_bytes():
                received += piece
                if len(received) > limits.FRAME_BYTES:
                    raise ValueError(f"the answer is over {limits.FRAME_BYTES} bytes")
        return response.status_code, bytes(received)

    def _verdict(self, status: int, body: bytes) -> Verdict:
        if status != 200:
            detail = f": {body.decode(errors='replace')}" if status in _INVALID_BODY else ""
            raise ValueError(f"HTTP {status}{detail}")
        try:
            answer = jsontext.decode(_ANSWER, body)
        except jsontext.Malformed as error:
            raise ValueError(f"the answer is not valid: {error}") from None
        if answer.error or answer.violation is None:
            raise ValueError("the service reported an error" if answer.error else "the answer has no score")
        if answer.violation < self._threshold:
            return Verdict(False, score=answer.violation)
        reason = ", ".join(answer.findings) or f"a violation score of {answer.violation:g}"
        return Verdict(True, self._hidden(reason), answer.violation)

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[hidden]")


def _checked_key(key: object) -> str:
    if not key:
        raise ConfigError("Cygnal needs a key. Pass api_key=, or set GRAYSWAN_API_KEY.")
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise ConfigError("Cygnal's key must be a string of printable ASCII with no spaces.")
    return key.strip()
