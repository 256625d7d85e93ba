import json
import ssl

import loopback
import pytest
import trustme
from loopback import MODEL, in_background
from websockets.asyncio.server import serve

import turnlog
from turnlog import _websockets

run = loopback.run


@pytest.fixture
def secure_provider():
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    async def accept(socket):
        async for _ in socket:
            await socket.send(json.dumps({"type": "session.updated"}))

    class Serving:
        async def __aenter__(self):
            self.server = await serve(accept, "127.0.0.1", 0, ssl=context)
            return self.server.sockets[0].getsockname()[1]

        async def __aexit__(self, *_):
            self.server.close()
            await self.server.wait_closed()

    with in_background(Serving()) as (port, _):
        yield f"wss://127.0.0.1:{port}", authority


def test_a_session_connects_over_tls(run, secure_provider, monkeypatch):
    url, authority = secure_provider
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr(_websockets, "_tls_context", lambda: trusting)

    async def main():
        async with turnlog.connect(MODEL, url=url, api_key="x") as session:
            return session

    assert "connection.opened" in [record.event.type for record in turnlog.replay(run(main).log).records()]


def test_a_certificate_that_is_not_trusted_is_not_redialled(run, secure_provider):
    async def main():
        async with turnlog.connect(MODEL, url=secure_provider[0], api_key="x"):
            pass

    with pytest.raises(turnlog.ProviderError, match="bad_certificate"):
        run(main)
