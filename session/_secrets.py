"""Finds the credentials among a model's settings, and takes them out of whatever is logged or raised."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

SHORTEST_SECRET = 8  # anything shorter is a placeholder, and could be part of an ordinary word

_SECRET_NAME = re.compile(r"authorization|headers|api.?key|secret|password|token$", re.IGNORECASE)
_IN_QUERY = re.compile(
    r"[?&][\w.-]*(?:key|token|secret|password|auth|authorization|sig|signature|code)=([^&#\s]+)", re.IGNORECASE
)
_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_MARK = b"[key]"


def secrets_in(value: Any, named_secret: bool = False) -> Iterator[str]:
    """What has a credential's name in a JSON value, or a credential's place in a URL."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from secrets_in(member, named_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from secrets_in(member, named_secret)
    elif isinstance(value, str) and named_secret:
        yield from value.split()[-1:]  # without a scheme such as `Bearer`
    elif isinstance(value, str) and "://" in value:
        for found in _IN_QUERY.findall(value) + _PASSWORD.findall(value):
            yield found
            yield unquote(found).rpartition(" ")[2]


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(member) for name, member in value.items() if not _SECRET_NAME.search(str(name))}
    if isinstance(value, list | tuple):
        return [without_secrets(member) for member in value]
    return Redactor(secrets_in(value)).text(value) if isinstance(value, str) else value


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        kept = {secret.encode() for secret in secrets if len(secret) >= SHORTEST_SECRET}
        self._secrets = sorted(kept, key=lambda secret: (-len(secret), secret))
        self._signs = [(max(re.split(rb"\W", secret), key=len), secret) for secret in self._secrets]

    def frame(self, data: bytes) -> bytes:
        for sign, secret in self._signs:
            if sign in data:  # a piece that no encoder escapes, and far quicker to look for than the pattern
                data = re.sub(re.sub(rb"\W", _any_spelling, secret), _MARK, data)
        return data

    def text(self, text: str) -> str:
        """It may have been cut to a length, so the start of a secret at its end goes too."""
        data = self.frame(text.encode(errors="replace"))
        for secret in self._secrets:
            start = data.rfind(secret[:SHORTEST_SECRET])
            if start >= 0 and secret.startswith(data[start:]):
                data = data[:start] + _MARK
        return data.decode(errors="replace")


def _any_spelling(mark: re.Match[bytes]) -> bytes:
    """A pattern for one punctuation mark: as it is, or as a URL or a JSON encoder may escape it."""
    return rb"(?i:\\?%b|%%%02x|\\u%04x)" % (re.escape(mark[0]), mark[0][0], mark[0][0])
