"""What the asyncio and trio sockets share: their settings, and the meaning of their failures."""

import functools
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.protocol import Protocol

from turnlog._network import CLOSE_SECONDS, DIAL_SECONDS, DialFailed
from turnlog.core import limits
from turnlog.core.adapter import Endpoint
from turnlog.core.values import Problem

HIGH_WATER_BYTES = 1 << 16
_tls_context = functools.cache(ssl.create_default_context)  # loading the roots takes tens of milliseconds


def settings(endpoint: Endpoint) -> dict[str, Any]:
    address = urlsplit(endpoint.url)
    return {
        "additional_headers": endpoint.headers,
        "compression": None,  # base64 audio hardly shrinks, and deflate doubles the CPU of a call
        "max_size": limits.FRAME_BYTES,
        "open_timeout": DIAL_SECONDS,
        "close_timeout": CLOSE_SECONDS,
        "ssl": _tls_context() if address.scheme == "wss" else None,
        "proxy": None if address.hostname in ("localhost", "127.0.0.1", "::1") else True,
    }


@contextmanager
def dial_errors(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except InvalidStatus as error:
        response = error.response
        body = " ".join(bytes(response.body or b"").decode(errors="replace").split()) or response.reason_phrase
        wait = next(iter(response.headers.get_all("Retry-After")), "")
        problem = Problem(f"http_{response.status_code}", body)
        raise DialFailed(problem, response.status_code, float(wait) if wait.isdecimal() else 0) from None
    except (OSError, EOFError, ValueError, ImportError, WebSocketException) as error:
        # An invalid URL's message repeats the URL, which may hold a key.
        cause = (str(error) or type(error).__name__).replace(endpoint.url, "the URL")
        raise DialFailed(Problem("dial_failed", f"{urlsplit(endpoint.url).hostname}: {cause}")) from None


def close_of(protocol: Protocol) -> tuple[int, str]:
    if close := protocol.close_rcvd if protocol.close_rcvd_then_sent else protocol.close_sent or protocol.close_rcvd:
        return close.code, close.reason
    return 1006, "the connection was lost"
