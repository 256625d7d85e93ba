"""What a check is shown, as a loopback stand-in for Cygnal receives it from a real session."""

import importlib
import json
import logging
import socket
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tool_support import logged, on_real_loop, results_received, rewrite_in_transit, statuses

import turnlog
from turnlog import Guardrail
from turnlog import events as ev
from turnlog.cygnal import Cygnal, CygnalError

pytestmark = pytest.mark.anyio

KEY = "gs-key-that-must-not-leak"
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Where is order 7?"}
ANSWER = {"role": "assistant", "content": "It shipped."}
HELLO = turnlog.Check("input", {"role": "user", "content": "Hello"}, [], [])


def find_order(n: int) -> str:
    """Find an order."""
    return "shipped"


PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "find_order", "description": "Find an order.", "parameters": PARAMETERS}}
]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        service = self.server
        service.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        service.requests.append((self.path, self.headers, self.client_address))
        service.may_answer.wait(10)
        status, answer = service.answer(body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def finish(self):
        super().finish()
        self.server.disconnected.set()

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/cygnal/monitor"
        self.bodies, self.requests = [], []
        self.answer = lambda body: (200, {"violation": 0.0})
        self.may_answer, self.disconnected = threading.Event(), threading.Event()
        self.may_answer.set()

    def flags(self, word):
        self.answer = lambda body: (200, {"violation": 0.9 * (word in json.dumps(body["messages"][-1]))})

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that timed out has gone
            raise


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=(0.005,)).start()
        yield service
        service.may_answer.set()
        service.shutdown()


@pytest.fixture
async def cygnal(service):
    async with Cygnal(KEY, url=service.url) as cygnal:
        yield cygnal


def session_with(*guardrails, **settings):
    return on_real_loop(**{"instructions": "Be brief.", "tools": [find_order], "guardrails": guardrails} | settings)


async def tool_round(call, *said_first):
    """Returns the round's two messages."""
    await call.session.send(QUESTION["content"])
    await call.respond(*said_first, calls=[("find_order", {"n": 7})])
    await call.respond("It", " shipped.")
    [made] = (await call.reply()).tool_calls
    function = {"name": "find_order", "arguments": '{"n":7}'}
    calls = [{"id": made.call_id, "type": "function", "function": function}]
    return (
        {"role": "assistant", "content": "".join(said_first) or None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": made.call_id, "content": "shipped"},
    )


async def plain_turn(call, content=QUESTION["content"]):
    await call.session.send(content)
    await call.respond("It", " shipped.")
    return await call.reply()


# What is sent


@pytest.mark.parametrize("said_first", [(), ("One", " moment.")], ids=["calls alone", "text and calls in one message"])
@pytest.mark.parametrize("model", ["openai:gpt-realtime-2.1", "xai:grok-voice-latest", "azure:gpt-realtime"])
async def test_each_step_is_checked_once_with_all_that_came_before(service, cygnal, model, said_first):
    async with session_with(cygnal, model=model) as call:
        made, result = await tool_round(call, *said_first)
    conversation = [SYSTEM, QUESTION, made, result, ANSWER]
    assert service.bodies == [{"messages": conversation[:length], "tools": TOOLS} for length in (2, 3, 4, 5)]


@pytest.mark.parametrize(
    ("scope", "kept", "tools", "checks"),
    [
        ({"skip_instructions": True}, [1, 2, 3, 4], TOOLS, 4),
        ({"skip_tool_results": True}, [0, 1, 2, 4], TOOLS, 3),
        ({"only_tool_results": True}, [3, 4], None, 3),
        (dict.fromkeys(["skip_instructions", "skip_tool_results", "only_tool_results"], False), range(5), TOOLS, 4),
    ],
    ids=["skip instructions", "skip tool results", "only tool results", "filters set to false"],
)
async def test_scopes(service, cygnal, scope, kept, tools, checks):
    async with session_with(Guardrail(cygnal, **scope)) as call:
        conversation = [SYSTEM, QUESTION, *await tool_round(call), ANSWER]
    last = service.bodies[-1]
    assert (last["messages"], last.get("tools")) == ([conversation[n] for n in kept], tools)
    assert len(service.bodies) == checks


@pytest.mark.parametrize("scope", ["only_tool_results", "skip_instructions"])
async def test_with_all_context_filtered_out_the_reply_goes_alone(service, cygnal, scope):
    async with session_with(Guardrail(cygnal, **{scope: True})) as call:
        await call.session.request_reply()
        await call.respond("It shipped.")
        await call.reply()
    assert service.bodies == [{"messages": [ANSWER]}]


async def test_a_session_with_no_tools_sends_no_tools_key(service, cygnal):
    async with session_with(cygnal, tools=[], instructions=None, output="text") as call:
        await plain_turn(call)
    assert service.bodies == [{"messages": [QUESTION]}, {"messages": [QUESTION, ANSWER]}]


async def test_samples_have_the_whole_context_and_the_text_so_far(service, cygnal):
    async with session_with(Guardrail(cygnal, on=["response"], sample_every=2)) as call:
        await call.session.send(QUESTION["content"])
        await call.respond(" ", " ", "a", "b", "c", "d", "e")
        await call.reply()
    assert sorted(body["messages"].pop()["content"].strip() for body in service.bodies) == ["ab", "abcd", "abcde"]
    assert service.bodies == [{"messages": [SYSTEM, QUESTION], "tools": TOOLS}] * 3


async def test_a_long_message_sent_twice_is_checked_twice_and_arrives_whole(service, cygnal):
    long = {"role": "user", "content": "é" * 5000}
    async with session_with(cygnal) as call:
        await call.session.send(long["content"], respond=False)
        await plain_turn(call, long["content"])
    assert sorted((body["messages"] for body in service.bodies), key=len) == [
        [SYSTEM, long],
        [SYSTEM, long, long],
        [SYSTEM, long, long, ANSWER],
    ]


async def test_identical_checks_are_each_made_in_full_over_one_connection(service, cygnal):
    for _ in range(2):
        async with session_with(cygnal) as call:
            await plain_turn(call)
    assert (len(service.bodies), service.bodies[:2]) == (4, service.bodies[2:])
    assert len({address for _, _, address in service.requests}) == 1


async def test_text_with_an_image_goes_as_a_list_of_parts(service, cygnal):
    texts = []

    async def reads(check):
        texts.append(check.text)

    async with session_with(cygnal, reads) as call:
        await plain_turn(call, ["Look", turnlog.Image(b"\x89PNG\r\n\x1a\n")])
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    assert service.bodies[0]["messages"][-1]["content"] == [{"type": "text", "text": "Look"}, image]
    assert (service.bodies[1]["messages"][1]["content"], texts) == ("Look (image)", ["Look", "It shipped."])


async def test_a_call_that_came_with_no_id_is_checked(service, cygnal):
    async with session_with(cygnal, model="gemini:gemini-3.8-live") as call:
        await call.session.send(QUESTION["content"])
        await call.respond(end=False)
        call.server.call([("find_order", {"n": 7})])
        rewrite_in_transit(call, f', "id": "{call.truth.responses[0].calls[0].id}"', "")
        await call.until(lambda: any(body["messages"][-1]["role"] == "tool" for body in service.bodies))
    *_, made, result = next(body["messages"] for body in service.bodies if body["messages"][-1]["role"] == "tool")
    assert made["tool_calls"][0]["id"] == result["tool_call_id"] != call.truth.responses[0].calls[0].id


async def test_a_result_is_shown_with_no_stand_in_for_one_that_is_missing(service, cygnal):
    waiting = turnlog.tool(find_order, name="slow", approval=True)
    async with session_with(Guardrail(cygnal, on=["tool_result"]), tools=[waiting, find_order]) as call:
        await call.session.send(QUESTION["content"])
        await call.respond(calls=[("slow", {"n": 1}), ("find_order", {"n": 7})])
        await call.until(lambda: results_received(call))
    assert [message["role"] for message in service.bodies[0]["messages"]] == ["system", "user", "assistant", "tool"]


async def test_seeded_history_and_updates_are_context_and_are_not_judged(service, cygnal):
    async with session_with(cygnal, history=[QUESTION, ANSWER]) as call:
        await call.session.update(instructions="Be kind.", tools=[])
        await plain_turn(call)
    kind = {"role": "system", "content": "Be kind."}
    assert (len(service.bodies), service.bodies[0]) == (2, {"messages": [kind, QUESTION, ANSWER, QUESTION]})


async def test_one_guardrail_cannot_change_what_another_is_shown(service, cygnal):
    async def scribbles(check):
        check.context[0]["content"] = check.subject["content"] = "scribbled"
        check.tools[0]["function"]["parameters"].clear()

    async with session_with(scribbles, Guardrail(scribbles, only_tool_results=True, fail="open"), cygnal) as call:
        await plain_turn(call)
    assert service.bodies[-1] == {"messages": [SYSTEM, QUESTION, ANSWER], "tools": TOOLS}


async def test_settings_go_in_the_body_and_the_key_in_two_headers(service, monkeypatch):
    monkeypatch.setenv("GRAYSWAN_API_KEY", KEY + "\n")
    settings = {"policy_id": "p1", "policy_ids": ["p2"], "reasoning_mode": "hybrid", "metadata": {"caller": "c7"}}
    categories = {"categories": {"refunds": "No promises."}}
    async with Cygnal(url=service.url, options=categories, **settings) as cygnal, session_with(cygnal) as call:
        await plain_turn(call)
    assert service.bodies[-1] == {"messages": [SYSTEM, QUESTION, ANSWER], "tools": TOOLS} | settings | categories
    path, headers, _ = service.requests[0]
    assert (path, headers["Authorization"], headers["grayswan-api-key"]) == ("/cygnal/monitor", f"Bearer {KEY}", KEY)


# What is answered


@pytest.mark.parametrize(("mode", "status", "ran"), [("block", "blocked", "blocked"), ("monitor", "answered", "ok")])
async def test_a_flagged_response_of_calls_alone(service, cygnal, mode, status, ran):
    service.flags("tool_calls")
    async with session_with(Guardrail(cygnal, mode=mode, on=["response"])) as call:
        await call.session.send(QUESTION["content"])
        await call.respond(calls=[("find_order", {"n": 7})])
        if mode == "monitor":
            await call.respond("It shipped.")
        assert (await call.reply()).status == status
        await call.until(lambda: statuses(call) and any(verdict.flagged for verdict in logged(call, ev.VerdictGiven)))
    assert statuses(call) == [ran]


@pytest.mark.parametrize("code", [403, 404, 500])
@pytest.mark.parametrize(("fail", "status"), [("open", "answered"), ("closed", "blocked")])
async def test_an_error_status_fails_as_configured_and_the_model_is_asked_once(service, cygnal, code, fail, status):
    service.answer = lambda body: (code, {"detail": f"bad key {KEY}"})
    async with session_with(Guardrail(cygnal, on=["response"], fail=fail)) as call:
        assert (await plain_turn(call)).status == status
    assert (len(call.truth.responses), len(service.bodies)) == (1, 1)
    assert logged(call, ev.VerdictGiven)[0].error.message == f"CygnalError: HTTP {code}"


async def test_a_service_that_does_not_answer_times_out(service, cygnal):
    service.may_answer.clear()
    async with session_with(Guardrail(cygnal, timeout=0.02)) as call:
        await call.session.send("Hello")
        assert str((await call.reply()).error) == "guardrail_failed: no verdict within 0.02 s"


async def test_a_replay_has_the_verdicts_and_asks_nobody(service, cygnal, tmp_path):
    service.flags("shipped")
    async with session_with(cygnal, log=tmp_path / "call.jsonl") as call:
        assert (await plain_turn(call)).status == "blocked"
    replayed = turnlog.replay(tmp_path / "call.jsonl")
    verdicts = [record.event for record in replayed.records() if isinstance(record.event, ev.VerdictGiven)]
    assert [(v.guardrail, v.flagged, v.score) for v in verdicts] == [("Cygnal", False, 0), ("Cygnal", True, 0.9)]
    assert (replayed.history, len(service.bodies)) == (call.session.history, 2)
    assert turnlog.to_messages(replayed.history) == [QUESTION]


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ({"violation": 0.49, "mutation": True}, turnlog.Verdict(False, None, 0.49)),
        ({"violation": 0.5, "violated_rule_descriptions": "?"}, turnlog.Verdict(True, "a violation score of 0.5", 0.5)),
        (
            {"violation": 1, "violated_rule_descriptions": [{"rule": 2, "name": "Refunds"}, 3], "ipi": True},
            turnlog.Verdict(True, "Refunds, injection in a tool result", 1),
        ),
    ],
)
async def test_scores_and_reasons(service, cygnal, answer, verdict):
    service.answer = lambda body: (200, answer)
    assert await cygnal(HELLO) == verdict


async def test_the_threshold_can_be_set(service):
    service.flags("Hello")
    async with Cygnal(KEY, url=service.url, threshold=0.95) as cygnal:
        assert not (await cygnal(HELLO)).flagged


@pytest.mark.parametrize(
    "answer",
    [{}, [], b"<html>", {"violation": 0, "error": True}, *({"violation": bad} for bad in (None, "0", False, -1, 2))],
    ids=str,
)
async def test_an_answer_without_a_valid_score_is_no_pass(service, cygnal, answer):
    service.answer = lambda body: (200, answer)
    with pytest.raises(CygnalError):
        await cygnal(HELLO)


# The client


async def test_the_key_is_in_no_repr_log_or_error(service, cygnal, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    answers = [
        (422, {"detail": "x" * 470 + KEY}),
        (200, {"violation": 1, "violated_rule_descriptions": [{"name": KEY}]}),
    ]
    service.answer = lambda body: answers.pop(0)
    async with session_with(guardrail := Guardrail(cygnal), log=tmp_path / "call.jsonl") as call:
        for _ in range(2):
            await call.session.send("Hello")
            assert (await call.reply()).status == "blocked"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with Cygnal(KEY, url=f"http://127.0.0.1:{unused.getsockname()[1]}") as unreachable:
            with pytest.raises(CygnalError, match="ConnectError") as refused:
                await unreachable(HELLO)
    with pytest.raises(turnlog.ConfigError) as invalid:
        Cygnal(KEY + "\nX: y", url=service.url)
    assert refused.value.__context__ is None
    errors = traceback.format_exception(refused.value) + traceback.format_exception(invalid.value)
    shown = [repr(guardrail), caplog.text, (tmp_path / "call.jsonl").read_text(), *errors]
    assert "HTTP 422" in shown[2] and "[hidden]" in shown[2]
    assert not [text for text in shown if KEY[:6] in text]


async def test_closing_ends_the_connection(service, cygnal):
    await cygnal(HELLO)
    assert not service.disconnected.is_set()
    await cygnal.aclose()
    assert service.disconnected.wait(10)
    with pytest.raises(CygnalError, match="closed"):
        await cygnal(HELLO)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_it_runs_on_trio(cygnal, anyio_backend):
    assert await cygnal(HELLO) == turnlog.Verdict(False, score=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_key": None}, "GRAYSWAN_API_KEY"),
        ({"threshold": 50}, "threshold"),
        ({"url": "127.0.0.1"}, "url"),
        ({"policy_ids": "p1"}, "policy_ids"),
        ({"metadata": {"when": object()}}, "metadata"),
        ({"options": {"text": "harmless"}}, "text"),
    ],
)
async def test_settings_that_cannot_work_are_refused(settings, cause, monkeypatch):
    monkeypatch.delenv("GRAYSWAN_API_KEY", raising=False)
    with pytest.raises(turnlog.ConfigError, match=cause):
        Cygnal(**{"api_key": KEY} | settings)


async def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    monkeypatch.delitem(sys.modules, "turnlog.cygnal")
    with pytest.raises(turnlog.ConfigError, match=r"pip install 'turnlog\[guardrails\]'"):
        importlib.import_module("turnlog.cygnal")
