"""Finds credentials, and takes them out of what is stored or raised. What a session acts on is never touched."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

SHORTEST_SECRET = 8  # anything shorter is a placeholder, and could be part of an ordinary word

# The one list of what a credential is called: in settings, in frames, in a URL's query and in an error's text.
_NAME = (
    r"[\w-]{0,40}?(?:(?:authorization|headers|api.?key|secret|passw(?:or)?d|credential|cookie)[\w-]{0,40}"
    r"|token|jwt|pwd|handle)"
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_IN_FRAME = re.compile(
    rf'("{_NAME}"\s*:\s*)(?!""){_STRING}|("headers"\s*:\s*)\{{(?:{_STRING}\s*:\s*{_STRING}|[\s,])+\}}'.encode(), re.I
)
_IN_TEXT = re.compile(
    rf"""(\b{_NAME}["']?\s*[=:]\s*(?:(?:bearer|basic) )?|\bbearer (?=\S{{16}}|\S{{0,15}}[\d_]))"""
    r"""(?:"[^"]*"|'[^']*'|[^\s&,;]+)""",
    re.I,
)
_URL = re.compile(r"://\S+")
_URL_FIELD = re.compile(r'(?<=url"):\s*"[^"\\]*')
_IN_URL = re.compile(
    r"://([^/?#]+)@"  # the user and password
    rf"|[?&;#](?i:{_NAME}|[\w.-]*(?:key|auth|sig|signature|code|sid|session|pass))=([^&#]+)"
    # Whatever its name, and in the path too: what looks random. A UUID is more often an id.
    r"|[/=]((?=[^/&]*[A-Z])(?=[^/&]*[a-z])(?=[^/&]*\d)[\w%+=~-]{24,}|[0-9a-f]{32,})(?![^/?&#])"
)
_MARK = "[key]"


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
        yield from re.findall(r'="?([^\s;,"]+)', value)  # each of several, as in a cookie
    elif isinstance(value, str):
        for found in (match[match.lastindex or 0] for url in _URL.findall(value) for match in _IN_URL.finditer(url)):
            yield from (found, *found.split(":", 1)[1:], unquote(found).rpartition(" ")[2])


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(member) for name, member in value.items() if not _SECRET_NAME.search(str(name))}
    if isinstance(value, list | tuple):
        return [without_secrets(member) for member in value]
    return _URL.sub(lambda url: _IN_URL.sub(_marked, url[0]), value) if isinstance(value, str) else value


def without_credentials(text: str) -> str:
    """For text from the app's own code, such as an exception's, whose credentials are known only by their look."""
    return _IN_TEXT.sub(rf"\1{_MARK}", without_secrets(text))


def _marked(match: re.Match[str]) -> str:
    start, end = (position - match.start() for position in match.span(match.lastindex or 0))
    return match[0][:start] + _MARK + match[0][end:]


class Redactor:
    """Takes out credentials whose values are known, however a provider spells them when it echoes one."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        kept = {secret.encode() for secret in secrets if len(secret) >= SHORTEST_SECRET}
        self._secrets = sorted(kept, key=lambda secret: (-len(secret), secret))
        self._signs = [(max(re.split(rb"\W", secret), key=len), secret) for secret in self._secrets]

    def frame(self, data: bytes) -> str:
        """Also takes out what only its name gives away: a resumption handle, or a token that the provider made."""
        frame = _IN_FRAME.sub(rb'\1\2"[hidden]"', self._replaced(data)).decode(errors="replace")
        return _URL_FIELD.sub(lambda field: _IN_URL.sub(_marked, field[0]), frame)

    def text(self, text: str) -> str:
        """It may have been cut to a length, so the start of a secret at its end goes too."""
        data = self._replaced(text.encode(errors="replace"))
        for secret in self._secrets:
            start = data.rfind(secret[:SHORTEST_SECRET])
            if start >= 0 and secret.startswith(data[start:]):
                data = data[:start] + _MARK.encode()
        return data.decode(errors="replace")

    def _replaced(self, data: bytes) -> bytes:
        for sign, secret in self._signs:
            if sign in data:  # a piece that no encoder escapes, and far quicker to look for than the pattern
                data = re.sub(re.sub(rb"\W", _any_spelling, secret), _MARK.encode(), data)
        return data


def _any_spelling(mark: re.Match[bytes]) -> bytes:
    """A pattern for one punctuation mark: as it is, or as a URL or a JSON encoder may escape it."""
    return rb"(?i:\\?%b|%%%02x|\\u%04x)" % (re.escape(mark[0]), mark[0][0], mark[0][0])
