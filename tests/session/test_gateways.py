"""`register_provider` and `headers=`, over a real socket."""

import itertools

import loopback
import pytest
from loopback import QUICKLY, ask, healthy, scripted

import turnlog
from turnlog import adapters
from turnlog.cost import cost

run = loopback.run


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(adapters, "PROVIDERS", adapters.PROVIDERS.copy())
    monkeypatch.setenv("OPENAI_API_KEY", "the-vendors-key")


async def call(opening):
    async with opening as session:
        assert (await ask(session)).text == "Hello"
    return session


def test_a_registered_provider_has_its_address_key_and_profile(run, monkeypatch):
    async def main():
        async with turnlog.connect("acme:voice-1") as session:
            with pytest.raises(turnlog.UnsupportedError, match="acme:voice-1"):
                await session.clear_audio()

    with scripted(healthy) as server:
        settings = {"url": f"{server.url}/v1", "key_variable": "ACME_KEY", "profile": {"clear": False}}
        turnlog.register_provider("acme", like="openai", **settings)
        with pytest.raises(turnlog.ConfigError, match="Set ACME_KEY,"):
            run(main)
        monkeypatch.setenv("ACME_KEY", "our-key")
        run(main)
    [request] = server.requests
    assert (request.path, request.headers["Authorization"]) == ("/v1?model=voice-1", "Bearer our-key")


@pytest.mark.parametrize("like", ["compatible", "openai"])
def test_a_registered_provider_never_gets_the_vendors_key(run, like):
    with scripted(healthy) as server:
        turnlog.register_provider("acme", like=like, url=server.url)
        run(lambda: call(turnlog.connect("acme:voice-1")))
    assert "Authorization" not in server.requests[0].headers


def test_its_log_is_read_where_it_is_not_registered_and_resumed_where_it_is(run):
    with scripted(healthy) as server:
        turnlog.register_provider("acme", url=server.url)
        log = run(lambda: call(turnlog.connect("acme:voice-1"))).log
        del adapters.PROVIDERS["acme"]
        assert (turnlog.replay(log).model, cost(turnlog.replay(log)).known) == ("acme:voice-1", 0)
        with pytest.raises(turnlog.ConfigError, match="acme:voice-1"):
            run(lambda: call(turnlog.resume(log)))
        turnlog.register_provider("acme", url=server.url)
        run(lambda: call(turnlog.resume(log, headers={"X-Team": "a"})))
    assert server.requests[1].headers["X-Team"] == "a"


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("openai", {}, "cannot name a provider"),
        ("a:b", {}, "cannot name a provider"),
        (5, {}, "name"),
        ("acme", {"like": "acme"}, "like="),
        ("acme", {"url": "https://a.test"}, "url="),
        ("acme", {"key_variable": 5}, "key_variable"),
        ("acme", {"profile": {"no_such_trait": True}}, "no_such_trait"),
    ],
)
def test_a_bad_registration_changes_nothing(name, settings, named):
    before = adapters.PROVIDERS.copy()
    with pytest.raises(turnlog.ConfigError, match=named):
        turnlog.register_provider(name, **settings)
    assert before == adapters.PROVIDERS


def test_a_function_gives_the_headers_of_each_dial_and_they_replace_the_providers(run):
    numbers = itertools.count()

    async def headers():
        return {"authorization": f"Ticket {next(numbers)}"}

    with scripted((503, "busy"), (401, "expired"), healthy) as server:
        run(lambda: call(server.connect(headers=headers)))
    assert [request.headers.get_all("Authorization") for request in server.requests] == [
        [f"Ticket {n}"] for n in range(3)
    ]


def test_each_model_of_a_list_gets_only_its_own_headers(run):
    with scripted((403, "no")) as first, scripted(healthy) as second:
        models = [
            turnlog.Model("compatible:a", url=first.url, headers={"X-Team": "a"}),
            turnlog.Model("compatible:b", url=second.url),
        ]
        run(lambda: call(turnlog.connect(models, reconnect=QUICKLY)))
    assert [server.requests[0].headers.get("X-Team") for server in (first, second)] == ["a", None]
    with pytest.raises(turnlog.ConfigError, match="headers= cannot serve several providers"):
        run(lambda: call(turnlog.connect(["openai:a", "xai:b"], headers={"X-Team": "a"})))
