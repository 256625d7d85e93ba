"""Reaching a provider over TLS and through proxies, as docs/deployment.md describes it. All of it is on loopback."""

import asyncio
import base64
import os
import socket
import ssl
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import loopback
import pytest
import trustme
from loopback import KEY, Scripted, ask, failure, healthy, in_background

import turnlog
from turnlog._transport import dialling

run = loopback.run
HOST = "127.0.0.2"  # on loopback, but not one of the names that always go round a proxy
AUTHORITY = trustme.CA()

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason=f"{HOST} is not loopback everywhere")


def certified(name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert(name).configure_cert(context)
    return context


class Proxy:
    """Speaks CONNECT or SOCKS 5, and joins every client to the test's own provider, whatever it asks for."""

    def __init__(self, scheme, provider, answer):
        self.scheme, self.requests, self.relayed = scheme, [], bytearray()
        self._port, self._answer = int(provider.url.rpartition(":")[2]), answer

    async def _serve(self, reader, writer):
        with suppress(OSError, EOFError):
            if self.scheme.startswith("socks"):
                await reader.read(257)
                writer.write(b"\5\0")
                self.requests.append(await reader.read(262))
                writer.write(b"\5\0\0\1" + bytes(6))
            else:
                self.requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
                writer.write(self._answer)
            if b" 200 " in self._answer:
                far_reader, far_writer = await asyncio.open_connection(HOST, self._port)
                await asyncio.gather(self._relay(reader, far_writer), self._relay(far_reader, writer))
        writer.close()

    async def _relay(self, reader, writer):
        try:
            while data := await reader.read(1 << 16):
                self.relayed += data
                writer.write(data)
        finally:
            writer.close()

    @asynccontextmanager
    async def serving(self):
        tls = certified("127.0.0.1") if self.scheme == "https" else None
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.url = f"{self.scheme}://{self.address}"
        yield self
        server.close()


class World:
    def __init__(self, stack):
        self._stack = stack

    def provider(self, secure=True, host=HOST, name=None):
        serving = Scripted([healthy]).serving(host, certified(name or host) if secure else None)
        return self._stack.enter_context(in_background(serving))[0]

    def proxy(self, provider, scheme="http", answer=b"HTTP/1.0 200 OK\r\n\r\n"):
        return self._stack.enter_context(in_background(Proxy(scheme, provider, answer).serving()))[0]


@pytest.fixture
def world(monkeypatch, tmp_path):
    """The private authority is trusted, and no proxy is set."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    dialling._tls_context.cache_clear()
    with ExitStack() as stack:
        yield World(stack)
    dialling._tls_context.cache_clear()


def talk(run, provider):
    async def main():
        async with provider.connect() as session:
            return (await ask(session)).text

    return run(main)


def test_a_private_authority_is_trusted_from_the_first_call_on(run, world, monkeypatch):
    provider = world.provider()
    assert talk(run, provider) == "Hello"
    monkeypatch.delenv("SSL_CERT_FILE")
    assert talk(run, provider) == "Hello"


@pytest.mark.parametrize("wrong", ["authority", "name", "name behind a proxy", "proxy"])
def test_a_certificate_that_is_not_trusted_is_not_redialled(run, world, monkeypatch, wrong):
    provider = world.provider(name="127.0.0.3" if "name" in wrong else HOST)
    if "name" not in wrong:
        monkeypatch.delenv("SSL_CERT_FILE")
    if "proxy" in wrong:
        monkeypatch.setenv("HTTPS_PROXY", world.proxy(provider, "https" if wrong == "proxy" else "http").url)
    error = run(lambda: failure(provider.connect()))
    assert isinstance(error, turnlog.ProviderError) and "bad_certificate" in str(error)
    assert not provider.requests


@pytest.mark.parametrize("scheme", ["http", "https", "socks5", "socks5h"])
@pytest.mark.parametrize("secure", [True, False], ids=["wss", "ws"])
def test_a_call_goes_through_the_proxy(run, world, monkeypatch, scheme, secure):
    provider = world.provider(secure)
    proxy = world.proxy(provider, scheme)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert talk(run, provider) == "Hello"
    [request], port = proxy.requests, int(provider.url.rpartition(":")[2])
    if scheme.startswith("socks"):
        assert request.endswith(socket.inet_aton(HOST) + port.to_bytes(2))
    else:
        assert request.startswith(f"CONNECT {HOST}:{port} HTTP/1.1\r\n") and KEY not in request
    assert (KEY.encode() in proxy.relayed) != secure


@pytest.mark.parametrize(
    ("variable", "secure", "used"),
    [("https_proxy", True, True), ("WSS_PROXY", True, True), ("HTTP_PROXY", False, True), ("HTTP_PROXY", True, False)],
)
def test_which_variable_names_the_proxy(run, world, monkeypatch, variable, secure, used):
    provider = world.provider(secure)
    monkeypatch.setenv(variable, (proxy := world.proxy(provider)).url)
    assert talk(run, provider) == "Hello"
    assert bool(proxy.requests) == used


@pytest.mark.parametrize(("host", "exempt"), [(HOST, HOST), ("127.0.0.1", "")])
def test_exempt_hosts_are_dialled_directly(run, world, monkeypatch, host, exempt):
    provider = world.provider(host=host)
    monkeypatch.setenv("HTTPS_PROXY", (proxy := world.proxy(provider)).url)
    monkeypatch.setenv("NO_PROXY", exempt)
    assert talk(run, provider) == "Hello"
    assert not proxy.requests


def test_a_proxys_password_goes_to_the_proxy_alone(run, world, monkeypatch):
    provider = world.provider()
    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:p%40ss@{(proxy := world.proxy(provider)).address}")
    assert talk(run, provider) == "Hello"
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'ann:p@ss').decode()}\r\n" in proxy.requests[0]
    assert "Proxy-Authorization" not in provider.requests[0].headers


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(b"HTTP/1.1 407 Who\r\n\r\n", "HTTP 407"), (b"", "valid HTTP response"), (b"?\r\n\r\n", "valid")],
)
def test_a_proxy_that_refuses_is_named_and_redialled(run, world, monkeypatch, answer, cause):
    provider = world.provider()
    proxy = world.proxy(provider, answer=answer)
    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:hunter22@{proxy.address}")
    error = run(lambda: failure(provider.connect()))
    assert isinstance(error, turnlog.ConnectionLostError) and len(proxy.requests) == 3
    assert cause in str(error) and "proxy" in str(error) and "hunter22" not in str(error)


def test_a_proxy_that_is_down_is_named(run, world, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as gone:
        address = f"127.0.0.1:{gone.getsockname()[1]}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
    error = run(lambda: failure(world.provider().connect(reconnect=False)))
    assert f"the proxy {address} failed" in str(error)


def test_a_proxy_of_an_unknown_kind_is_named_without_its_password(run, world, monkeypatch):
    provider = world.provider()
    monkeypatch.setenv("HTTPS_PROXY", f"ftp://ann:hunter22@{world.proxy(provider).address}")
    error = str(run(lambda: failure(provider.connect())))
    assert "the proxy is not valid" in error and "hunter22" not in error
