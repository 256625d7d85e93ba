"""The way to a provider, on either event loop: a proxy, TLS, the upgrade, and what each failure means."""

import base64
import functools
import importlib
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
from websockets.exceptions import InvalidStatus, InvalidURI, ProxyError, WebSocketException
from websockets.uri import WebSocketURI, parse_uri

from turnlog._transport.sockets import DIAL_SECONDS, DialFailed, Listener, Socket
from turnlog._transport.websockets import WebSocket
from turnlog.core.adapter import Endpoint
from turnlog.core.log.values import Problem

_PROXY_ANSWER_BYTES = 1 << 16
_PROXY_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_tls_context = functools.cache(ssl.create_default_context)  # loading the roots takes tens of milliseconds


class Wire(Protocol):
    """A stream of bytes. Its failures are `OSError`s."""

    library: str  # the event loop's name

    async def connect(self, host: str, port: int, socket: Any = None) -> None:
        """`socket` is one of the event loop's own that is connected there already."""

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None: ...

    async def ask(self, data: bytes) -> bytes:
        """Before `start`: send this, and read some of the answer, or nothing at the end of the stream."""

    def start(self, socket: WebSocket) -> None:
        """From now on the socket is told of what is read, and of congestion."""

    def send(self, data: bytes) -> None:
        """Never waits and never raises."""

    async def abort(self) -> None:
        """It takes effect at once, even in a task that is cancelled."""


@asynccontextmanager
async def dial_over(wire: Wire, endpoint: Endpoint, listener: Listener) -> AsyncIterator[Socket]:
    try:
        socket = await _open(wire, endpoint, listener)
        try:
            yield socket
        finally:
            await socket.close()
    finally:
        await wire.abort()


async def _open(wire: Wire, endpoint: Endpoint, listener: Listener) -> WebSocket:
    try:
        with anyio.move_on_after(DIAL_SECONDS):
            uri = parse_uri(endpoint.url)
            await (_tunnel(wire, proxy, uri) if (proxy := _proxy_for(uri)) else wire.connect(uri.host, uri.port))
            if uri.secure:
                await wire.start_tls(_tls_context(), uri.host)
            wire.start(socket := WebSocket(uri, wire.send, listener))
            await socket.open(endpoint.headers)
            return socket
        raise TimeoutError("timed out during opening handshake")
    except InvalidStatus as error:
        response = error.response
        body = " ".join(bytes(response.body or b"").decode(errors="replace").split()) or response.reason_phrase
        wait = next(iter(response.headers.get_all("Retry-After")), "")
        problem = Problem(f"http_{response.status_code}", body)
        raise DialFailed(problem, response.status_code, _seconds_to_wait(wait)) from None
    except InvalidURI as error:  # its message repeats the address, which may hold a key
        raise DialFailed(Problem("dial_failed", f"the address is not valid: {error.msg}")) from None
    except (OSError, ValueError, WebSocketException) as error:
        is_untrusted = any(isinstance(each, ssl.SSLCertVerificationError) for each in (error, error.__cause__))
        code = "bad_certificate" if is_untrusted else "dial_failed"
        cause = f"{urlsplit(endpoint.url).hostname}: {str(error) or type(error).__name__}"
        raise DialFailed(Problem(code, cause)) from None


def _proxy_for(uri: WebSocketURI) -> str | None:
    if uri.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(f"{uri.host}:{uri.port}"):
        return None
    proxies = urllib.request.getproxies()
    if "socks" in proxies:  # Python reports the system's SOCKS proxy with the wrong scheme
        proxies["socks"] = re.sub("^http:", "socks5h:", proxies["socks"])
    kinds = ("wss", "socks", "https") if uri.secure else ("ws", "socks", "https", "http")
    return next((proxies[kind] for kind in kinds if kind in proxies), None)


async def _tunnel(wire: Wire, url: str, uri: WebSocketURI) -> None:
    """No message repeats the proxy's URL, which may hold a password."""
    try:
        proxy = urlsplit(url)
        host, port = proxy.hostname, proxy.port or (443 if proxy.scheme == "https" else 80)
    except ValueError:
        host = None
    if not host or proxy.scheme not in _PROXY_SCHEMES:
        raise ProxyError(f"the proxy is not valid: write SCHEME://HOST:PORT, with one of {', '.join(_PROXY_SCHEMES)}")
    if proxy.scheme.startswith("socks"):
        await wire.connect(uri.host, uri.port, await _through_socks(wire.library, proxy, port, uri))
        return
    try:
        await wire.connect(host, port)
        if proxy.scheme == "https":
            await wire.start_tls(_tls_context(), host)
    except OSError as error:
        raise ProxyError(f"the proxy {host}:{port} failed: {error}") from error
    target = f"[{uri.host}]:{uri.port}" if ":" in uri.host else f"{uri.host}:{uri.port}"
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if proxy.username:
        login = unquote(f"{proxy.username}:{proxy.password or ''}")
        request += f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
    answer = more = await wire.ask(f"{request}\r\n".encode())
    while more and b"\r\n\r\n" not in answer and len(answer) < _PROXY_ANSWER_BYTES:
        answer += (more := await wire.ask(b""))
    if not (status := re.match(rb"HTTP/1\.[01] (\d{3}).*\r\n\r\n", answer, re.DOTALL)):
        raise ProxyError("did not receive a valid HTTP response from the proxy")
    if not status[1].startswith(b"2"):
        raise ProxyError(f"the proxy {host}:{port} refused: HTTP {status[1].decode()}")


async def _through_socks(library: str, proxy: SplitResult, port: int, uri: WebSocketURI) -> Any:
    try:
        socks = importlib.import_module(f"python_socks.async_.{library}")
        url = f"{proxy.scheme[:6]}://{proxy.netloc}{'' if proxy.port else f':{port}'}"
        return await socks.Proxy.from_url(url, rdns=proxy.scheme[-1] in "ah").connect(uri.host, uri.port)
    except ImportError:
        raise ProxyError("a SOCKS proxy needs a package: pip install python-socks") from None
    except Exception as error:  # its errors have no common base
        raise ProxyError(f"the SOCKS proxy failed: {error}") from None


def _seconds_to_wait(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
