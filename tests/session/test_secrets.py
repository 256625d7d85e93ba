"""No credential is in a log, a repr, an error, a recorded frame or Python's logging, even if a provider echoes it."""

import json
import logging
import traceback
from urllib.parse import quote

import loopback
import pytest
from loopback import MODEL, ask, failure, greet, healthy, in_background, scripted
from support import PROVIDERS
from tool_support import model_calls

import turnlog
from turnlog.simulation.serve import serve
from turnlog.simulation.world.call import Call

run = loopback.run

MARK = "Zq7hush"  # every credential has it, at both ends, so that a part of one is found too
KEY = f"sk-{MARK}/api+key={MARK}"
IN_URL, HEADER, TOKEN, IN_OPTION_URL = (f"{MARK}-{name}/{MARK}" for name in ("url", "header", "token", "tool"))
QUERY = f"/v1?access_token={quote(IN_URL, safe='')}&region=north"
HOSTED_TOOL = {
    "type": "mcp",
    "server_url": f"https://tools.test/mcp?api_key={IN_OPTION_URL}",
    "authorization": TOKEN,
    "headers": {"X-Team": f"Bearer {HEADER}"},
}
ECHO = " ".join(["Refused:", KEY, quote(KEY, safe=""), QUERY, IN_URL, HEADER, TOKEN, IN_OPTION_URL])


@pytest.fixture
def assert_hidden(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)

    def check(*things):
        files = [path.read_text() for path in tmp_path.iterdir()]
        printed = [traceback.format_exception(thing) for thing in things if isinstance(thing, Exception)]
        assert MARK not in repr([things, files, printed, caplog.text])

    return check


async def echo_in_error(socket):
    await socket.send(json.dumps({"type": "error", "error": {"code": "forbidden", "message": ECHO}}))


async def echo_escaped(socket):
    frame = json.dumps({"type": "error", "error": {"code": "forbidden", "message": ECHO}})
    await socket.send(frame.replace("/", r"\/").replace("=", r"\u003d").replace("+", r"\u002B"))


async def echo_in_nonsense(socket):
    await greet(socket)
    await socket.send(ECHO)
    await socket.close(4000, f"Refused: {KEY} {IN_URL}")


@pytest.mark.parametrize(
    "step",
    [(401, ECHO), (401, f"Refused: {'x' * 475} {KEY}"), echo_in_error, echo_escaped, echo_in_nonsense],
    ids=["http body", "cut short", "error", "escaped", "close reason"],
)
def test_a_provider_that_echoes_credentials(run, tmp_path, assert_hidden, step):
    with scripted(step) as server:
        settings = {"api_key": KEY, "url": server.url + QUERY, "options": {"tools": [HOSTED_TOOL]}}
        error = run(lambda: failure(server.connect(log=tmp_path / "call.jsonl", record="frames", **settings)))
    assert "Refused:" in str(error)
    assert_hidden(error)


def test_the_provider_gets_the_credentials_that_the_log_does_not(run, tmp_path, assert_hidden):
    received = []

    async def step(socket):
        received.append(json.loads(await socket.recv())["session"])
        await socket.send(json.dumps({"type": "session.updated", "session": received[0]}))
        await socket.wait_closed()

    async def main():
        async with turnlog.connect(model, log=tmp_path / "call.jsonl", record="frames") as session:
            return session

    with scripted(step) as server:
        model = turnlog.Model(MODEL, api_key=KEY, url=server.url + QUERY, options={"tools": [HOSTED_TOOL]})
        session = run(main)
    assert received[0]["tools"] == [HOSTED_TOOL]
    assert server.requests[0].path.startswith(QUERY)
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "tools.test" in (tmp_path / "call.jsonl").read_text()
    assert_hidden(session, model)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_recorded_call(run, tmp_path, assert_hidden, caplog, provider):
    caplog.set_level(logging.INFO, "turnlog.simulation.serve")  # the server's side may print what it is sent
    caplog.handler.setLevel(logging.DEBUG)

    async def main():
        settings = {"api_key": KEY, "url": served.url + QUERY, "log": tmp_path / "call.jsonl", "record": "frames"}
        async with turnlog.connect(served.model, **settings) as session:
            await session.send("Hi")
        return session

    with in_background(serve(provider)) as (served, _):
        session = run(main)
    assert loopback.logged(session.log, turnlog.events.FrameRecorded)
    assert_hidden(session, session.history, session.log)


def leaky_key():
    raise RuntimeError(KEY)


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": f"{KEY} {KEY}"},
        {"api_key": KEY.encode()},
        {"api_key": leaky_key},
        {"url": f"https://SERVER/?key={KEY}"},
        {"url": f"ws://127.0.0.1:{MARK}"},
        {"url": f"ws://{MARK}@SERVER/"},
        {"options": {"tools": TOKEN}},
    ],
    ids=range(7),
)
def test_an_error_about_a_setting_does_not_quote_it(run, tmp_path, assert_hidden, settings):
    with scripted(healthy) as server:
        if "url" in settings:
            settings = {"url": settings["url"].replace("SERVER", server.url.removeprefix("ws://"))}
        assert_hidden(run(lambda: failure(server.connect(log=tmp_path / "call.jsonl", **settings), ask)))
    assert not server.requests


@pytest.mark.parametrize("value", ["Production", "response"])
def test_what_the_session_acts_on_is_not_redacted(value):
    options = {"tools": [{"type": "mcp", "server_label": "ops", "headers": {"X-Environment": value}}]}
    with Call("openai", options=options, record="frames") as call:
        sent = model_calls(call, ("lookup", {"key": value}), text=f"Deploy to {value}")
        assert [run.key for run in call.app.runs] == [value]
        del call.settings["record"]  # the value is hidden in the frames' types too, so they cannot be imported
        call.heal()
        assert (sent.reply.status, sent.reply.tool_calls[0].arguments) == ("answered", {"key": value})


RANDOM = f"{MARK}A1b2C3d4E5f6G7h8{MARK}"


@pytest.mark.parametrize(
    "hosted",
    [
        {"server_url": f"https://{MARK}-{MARK}@tools.test/"},
        {"server_url": f"https://me:{MARK}-{MARK}@tools.test/"},
        {"server_url": f"https://tools.test/?region=north&jwt={MARK}-{MARK}"},
        {"server_url": f"https://tools.test/?t={RANDOM}&region=north"},
        {"server_url": f"https://tools.test/s/{RANDOM}/mcp"},
        {"server_url": "https://tools.test/", "headers": {"Cookie": f"sid={MARK}-{MARK}; lang=en"}},
        {"server_url": "https://tools.test/", "headers": {"X-Pin": MARK}},
        {"server_url": "https://tools.test/", "client_credentials": f"{MARK}-{MARK}"},
    ],
    ids=["user", "password", "named", "unnamed", "path", "cookie", "short", "member"],
)
def test_a_credential_of_a_hosted_tool_is_in_no_record(hosted):
    with Call("openai", options={"tools": [{"type": "mcp", "server_label": "ops"} | hosted]}, record="frames") as call:
        stored = b"".join(call.session.log.read()).decode()
    assert (MARK in stored, stored.count("tools.test") >= 2) == (False, True)


def test_what_only_looks_odd_in_a_hosted_tools_address_is_kept():
    url = "https://tools.test/tenants/123e4567-e89b-12d3-a456-426614174000/mcp?api-version=2026-07-15&region=us-east-1"
    with Call("openai", options={"tools": [{"type": "mcp", "server_label": "ops", "server_url": url}]}) as call:
        assert url.encode() in b"".join(call.session.log.read())


def test_headers_reach_the_server_and_nothing_else(run, tmp_path, assert_hidden):
    with scripted((401, ECHO), echo_in_error) as server:
        headers = {"X-Team": HEADER, "Cookie": f"a={TOKEN}; b={IN_OPTION_URL}"}
        settings = {"api_key": KEY, "url": server.url + QUERY, "headers": lambda: headers, "record": "frames"}
        error = run(lambda: failure(server.connect(log=tmp_path / "call.jsonl", **settings)))
    assert [request.headers["X-Team"] for request in server.requests] == [HEADER] * 2
    assert_hidden(error, turnlog.Model(MODEL, headers=headers))


def test_a_short_token_in_a_tools_url_is_not_recorded():
    tool = {"type": "mcp", "server_label": "docs", "server_url": "https://tools.test/mcp?token=zzz999&page=2"}
    with Call("openai", options={"tools": [tool]}, record="frames") as call:
        pass
    stored = b"".join(call.session.log.read())
    assert b"zzz999" not in stored
    assert stored.count(b"token=[key]&page=2") >= 3  # the settings, the frame and its echo
