"""What the asyncio and trio sockets share: their settings, and the meaning of their failures."""

import functools
import logging
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import InvalidProxy, InvalidStatus, InvalidURI, WebSocketException
from websockets.frames import Frame
from websockets.protocol import Protocol

from turnlog._network import CLOSE_SECONDS, DIAL_SECONDS, DialFailed
from turnlog.core import limits
from turnlog.core.adapter import Endpoint
from turnlog.core.values import Problem

HIGH_WATER_BYTES = 1 << 16
PING_SECONDS = 20  # between pings, and then for the answer

_LOGGER = logging.getLogger("turnlog.websockets")
_LOGGER.setLevel(logging.INFO)  # at DEBUG, which an app may set for all loggers, websockets prints our key
_tls_context = functools.cache(ssl.create_default_context)  # loading the roots takes tens of milliseconds


def settings(endpoint: Endpoint) -> dict[str, Any]:
    address = urlsplit(endpoint.url)
    return {
        "additional_headers": endpoint.headers,
        "compression": None,  # base64 audio hardly shrinks, and deflate doubles the CPU of a call
        "max_size": limits.FRAME_BYTES,
        "open_timeout": DIAL_SECONDS,
        "close_timeout": CLOSE_SECONDS,
        "ping_interval": PING_SECONDS,
        "ping_timeout": PING_SECONDS,
        "logger": _LOGGER,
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
        raise DialFailed(problem, response.status_code, _seconds_to_wait(wait)) from None
    except (InvalidURI, InvalidProxy) as error:  # their messages repeat the address, which may hold a key
        what = "address" if isinstance(error, InvalidURI) else "proxy"
        raise DialFailed(Problem("dial_failed", f"the {what} is not valid: {error.msg}")) from None
    except (OSError, EOFError, ValueError, ImportError, WebSocketException) as error:
        raise DialFailed(dial_problem(error, endpoint)) from None


def dial_problem(error: BaseException, endpoint: Endpoint) -> Problem:
    code = "bad_certificate" if isinstance(error, ssl.SSLCertVerificationError) else "dial_failed"
    return Problem(code, f"{urlsplit(endpoint.url).hostname}: {str(error) or type(error).__name__}")


def _seconds_to_wait(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


class Fragments:
    """Joins a message's frames in one buffer, so that many small ones cost no more than their bytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def add(self, frame: Frame) -> bytes | None:
        """The message, once it is whole."""
        if frame.fin and not self._buffer:
            return bytes(frame.data)
        self._buffer += frame.data
        if not frame.fin:
            return None
        message, self._buffer = bytes(self._buffer), bytearray()
        return message


def close_of(protocol: Protocol) -> tuple[int, str]:
    if close := protocol.close_rcvd if protocol.close_rcvd_then_sent else protocol.close_sent or protocol.close_rcvd:
        return close.code, close.reason
    return 1006, "the connection was lost"
