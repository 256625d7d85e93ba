"""`redis://user:password@host:6379/0?retention=86400#call-7`, taken apart.

No error quotes the URL: in one that is malformed, any part may be a piece of the password.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from turnlog.core.errors import ConfigError

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("retention", "timeout", *_TLS_OPTIONS)
_TIMEOUT_SECONDS = "5"
_ESCAPE_HINT = "in a password, write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D"


@dataclass(frozen=True)
class Server:
    """Logs whose servers are equal share connections."""

    host: str
    port: int
    db: int
    username: str | None
    password: str | None = field(repr=False)
    tls: bool
    tls_files: tuple[tuple[str, str], ...]
    timeout: float


class Address(NamedTuple):
    server: Server
    name: str
    retention: int | None

    def __str__(self) -> str:
        server = self.server
        scheme, host = "rediss" if server.tls else "redis", f"[{server.host}]" if ":" in server.host else server.host
        return f"{scheme}://{host}:{server.port}/{server.db}#{quote(self.name, safe=':/+=')}"


def parse(url: str) -> Address:
    parts = _split(url.strip())
    if parts is None or "@" in parts.path + parts.query + parts.fragment:
        raise _invalid(f"its host or port cannot be read ({_ESCAPE_HINT}; in a name, write @ as %40)")
    if parts.scheme not in ("redis", "rediss") or not parts.hostname:
        raise _invalid("it must begin with redis:// or rediss:// and a host")
    if not (db := re.fullmatch(r"/?|/([0-9]{1,9})/?", parts.path)):
        raise _invalid("its path must be a database number")
    name = unquote(parts.fragment)
    # Braces would change which part of a key chooses its cluster slot.
    if not name or not name.isprintable() or re.search(r"[{}]", name) or re.search(r"[?#]", parts.fragment):
        raise _invalid("it must end in # and the call's name, which cannot contain { or }; write ? as %3F and # as %23")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - _OPTIONS:
        raise _invalid(f"its options can only be {', '.join(_OPTIONS)}")
    retention, timeout = options.get("retention"), options.get("timeout", _TIMEOUT_SECONDS)
    if retention is not None and not re.fullmatch(r"[1-9][0-9]{0,11}", retention):
        raise _invalid("retention= takes a whole number of seconds, above zero")
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]+)?", timeout) or not float(timeout):
        raise _invalid("timeout= takes a number of seconds, above zero")
    tls_files = tuple((option, options[option]) for option in _TLS_OPTIONS if option in options)
    if tls_files and parts.scheme != "rediss":
        raise _invalid("the ssl_ options need rediss://")
    server = Server(
        host=parts.hostname,
        port=parts.port or 6379,
        db=int(db[1] or 0),
        username=unquote(parts.username or "") or None,
        password=unquote(parts.password or "") or None,
        tls=parts.scheme == "rediss",
        tls_files=tls_files,
        timeout=float(timeout),
    )
    return Address(server, name, int(retention) if retention else None)


def _split(url: str) -> SplitResult | None:
    # urllib's errors quote their input, so they must not even become the context of ours.
    with suppress(ValueError):
        parts = urlsplit(url)
        url.encode()
        (parts.hostname or "").encode("idna")
        if parts.port != 0:
            return parts
    return None


def _invalid(why: str) -> ConfigError:
    return ConfigError(f"The Redis URL is not valid: {why}. An example: redis://:password@host:6379/0#call-7")
