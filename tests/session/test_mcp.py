"""The tools of MCP servers: in process on virtual time, and over stdio where the process matters."""

import dataclasses
import sys

import anyio
import mcp
import pytest
from mcp import types
from mcp.server import MCPServer, Server
from pydantic import BaseModel
from tool_support import logged, on_real_loop, outcomes, statuses

import turnlog
from turnlog import events as ev

MODEL = "openai:gpt-realtime-2.1"
on_openai = pytest.mark.turnlog_providers("openai")


class Line(BaseModel):
    item: str
    count: int = 1


class Shop(MCPServer):
    def __init__(self, seconds=0):
        super().__init__("shop", log_level="CRITICAL")
        self.orders, self.finished = [], 0

        @self.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
        async def order(lines: list[Line]) -> dict[str, int]:
            """Order some items."""
            self.orders.append(lines)
            await anyio.sleep(seconds)
            self.finished += 1
            return {"items": sum(line.count for line in lines)}


def start(call, server, connection=None, **settings):
    async def handler(microphone):
        async with mcp.Client(server) as client:
            tools = await turnlog.mcp.tools(client, **settings)
            async with turnlog.connect(MODEL, tools=tools, **connection or {}) as session:
                await session.send_audio(microphone)

    call.start(handler(call.microphone()))
    call.user_says("Tea, please")


def order_tea(call):
    call.model_calls("order", lines=[{"item": "tea", "count": 2}])


def test_a_nested_tool_is_offered_and_called(scripted_call):
    start(call := scripted_call, shop := Shop())
    order_tea(call)
    call.model_says("Ordered.")
    assert (shop.orders, outcomes(call)) == ([[Line(item="tea", count=2)]], [("ok", {"items": 2})])
    assert "Order some items." in str(call.sent_frames())


def test_bad_arguments_do_not_reach_the_server(scripted_call):
    start(call := scripted_call, Shop())
    call.model_calls("order", lines=[{"count": 2}])
    call.model_says("Which item?")
    assert (statuses(call), logged(call, ev.ToolStarted)) == (["error"], [])


@pytest.mark.parametrize(("decision", "status", "orders"), [("approve", "ok", 1), ("reject", "rejected", 0)])
def test_a_call_waits_for_approval(scripted_call, decision, status, orders):
    start(call := scripted_call, shop := Shop(), approval=True)
    order_tea(call)
    call.advance(5)
    assert shop.orders == []
    call.do(getattr(call.session, decision), logged(call, ev.ApprovalRequested)[0].call_id)
    call.model_says("So be it.")
    assert (statuses(call), len(shop.orders)) == ([status], orders)


def test_a_guardrail_stops_a_call(scripted_call):
    async def no_orders(check):
        return turnlog.Verdict("tool_calls" in check.subject)

    start(call := scripted_call, shop := Shop(), {"guardrails": [no_orders]})
    order_tea(call)
    call.advance(5)
    assert (statuses(call), shop.orders) == (["blocked"], [])


def test_a_call_that_times_out_is_cancelled_on_the_server(scripted_call):
    start(call := scripted_call, shop := Shop(seconds=10), timeout=3)
    order_tea(call)
    call.model_says("That took too long.")
    call.advance(20)
    assert (statuses(call), len(shop.orders), shop.finished) == (["timed_out"], 1, 0)


def test_a_drop_does_not_repeat_a_call(scripted_call):
    start(call := scripted_call, shop := Shop(seconds=5))
    order_tea(call)
    call.drop()
    call.autopilot()
    call.advance(20)
    assert (statuses(call), len(shop.orders), call.session.owed) == (["ok"], 1, ())


@on_openai
@pytest.mark.parametrize(("settings", "status", "orders"), [({}, "unknown", 1), ({"idempotent": True}, "ok", 2)])
def test_after_a_crash_only_the_app_can_say_that_a_call_may_run_again(
    scripted_call, tmp_path, settings, status, orders
):
    start(call := scripted_call, shop := Shop(seconds=5), {"log": tmp_path / "call.jsonl"}, **settings)
    order_tea(call)
    (left := tmp_path / "left.jsonl").write_bytes((tmp_path / "call.jsonl").read_bytes())  # as a crash leaves it
    call.user_hangs_up()
    call.result()

    async def resume():
        async with mcp.Client(shop) as client, turnlog.resume(left, tools=await turnlog.mcp.tools(client, **settings)):
            await anyio.sleep(10)

    call.do(resume)
    call.advance(20)
    assert (statuses(call), len(shop.orders)) == ([status], orders)


def listing(*names, result=None, pages=None, seconds=0):
    """A server with one tool to a page. A call gives `result`, or the name that it came by."""

    async def list_tools(_, params):
        await anyio.sleep(seconds)
        page = int(params.cursor or 0) if params else 0
        tool = types.Tool(name=names[page % len(names)], input_schema={"type": "object"})
        return types.ListToolsResult(
            tools=[tool], next_cursor=str(page + 1) if page + 1 < (pages or len(names)) else None
        )

    async def call_tool(_, params):
        return result or types.CallToolResult(content=[types.TextContent(text=params.name)])

    return Server("listing", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", ["Client", "ClientSession"])
async def test_every_page_is_listed_under_names_that_providers_take(kind):
    names = ["files.read", "3d/print", "x" * 100]
    async with mcp.Client(listing(*names)) as client:
        tools = await turnlog.mcp.tools(client if kind == "Client" else client.session)
        assert [tool.name for tool in tools] == ["files_read", "_3d_print", "x" * 64]
        assert [await dataclasses.replace(tool, name="other")() for tool in tools] == names


@on_openai
@pytest.mark.parametrize(
    ("is_error", "content", "outcome"),
    [
        (True, [types.TextContent(text="Out of tea.")], ("error", {"error": "Out of tea."})),
        (True, [], ("error", {"error": "The tool failed."})),
        (False, [types.TextContent(text="")], ("ok", "")),
        (
            False,
            [
                types.ImageContent(data="AAAA", mime_type="image/png"),
                types.ResourceLink(name="menu", uri="shop://menu"),
                types.EmbeddedResource(resource=types.TextResourceContents(uri="shop://tea", text="Tea")),
            ],
            ("ok", "(image)\nshop://menu\nTea"),
        ),
    ],
)
def test_a_result_is_told_as_text(scripted_call, is_error, content, outcome):
    server = listing("look", result=types.CallToolResult(content=content, is_error=is_error))
    start(call := scripted_call, server, {"hide_tool_errors": True})
    call.model_calls("look")
    call.model_says("I see.")
    assert outcomes(call) == [outcome]


@on_openai
@pytest.mark.parametrize(
    ("server", "settings", "why"),
    [
        (listing("a", seconds=3600), {}, "within 30 s"),
        (listing("a", pages=1000), {}, "more than 100 pages"),
        (listing("a"), {"name": "b"}, "name= is for one tool"),
        (listing("a"), {"timeout": -1}, "timeout"),
    ],
)
def test_tools_that_cannot_be_listed_are_a_clear_error(scripted_call, server, settings, why):
    async def handler():
        async with mcp.Client(server) as client:
            with pytest.raises(turnlog.ConfigError, match=why):
                await turnlog.mcp.tools(client, **settings)

    scripted_call.start(handler())
    scripted_call.result()


@pytest.mark.anyio
@pytest.mark.parametrize(("client", "why"), [(Shop(), "takes an open"), (mcp.Client(Shop()), "cannot be listed")])
async def test_it_takes_only_an_open_client(client, why):
    with pytest.raises(turnlog.ConfigError, match=why):
        await turnlog.mcp.tools(client)


FRAIL = """
import os, time
from mcp.server import MCPServer

server = MCPServer("frail")


@server.tool(structured_output=False)
async def work(how: str) -> str:
    if how == "die":
        os._exit(1)
    if how == "hang":
        time.sleep(60)  # its whole loop, so that it cannot even take a cancellation
    return "done"


server.run()
"""


@pytest.mark.anyio
@pytest.mark.parametrize(("how", "status"), [("die", "error"), ("hang", "timed_out")])
async def test_a_server_that_dies_or_hangs_is_a_failed_call_and_can_be_replaced(how, status):
    async def work(how):
        await call.session.send("Work, please.")
        await call.respond(calls=[("work", {"how": how})])
        await call.respond("That is how it went.")
        assert (await call.reply()).status == "answered"

    command = mcp.StdioServerParameters(command=sys.executable, args=["-c", FRAIL])
    async with mcp.Client(command) as client, on_real_loop(tools=await turnlog.mcp.tools(client)) as call:
        await work("well")
        await call.session.update(tools=await turnlog.mcp.tools(client, timeout=2))
        await work(how)
        await work("well")
        async with mcp.Client(command) as another:
            await call.session.update(tools=await turnlog.mcp.tools(another))
            await work("well")

    assert statuses(call) == ["ok", status, status, "ok"]
    assert logged(call, ev.SessionEnded) == [ev.SessionEnded("closed")]


OVER_HTTP = (
    FRAIL.rpartition("server.run(")[0]
    + """
import socket, uvicorn
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
"""
)


@pytest.mark.anyio
@pytest.mark.parametrize("in_mid_call", [False, True])
async def test_a_server_at_a_url_that_dies_is_a_failed_call(in_mid_call):
    async def work(how):
        await call.session.send("Work, please.")
        await call.respond(calls=[("work", {"how": how})])
        await call.respond("That is how it went.")
        assert (await call.reply()).status == "answered"

    async with await anyio.open_process([sys.executable, "-c", OVER_HTTP]) as server:
        url = f"http://127.0.0.1:{int(await server.stdout.receive())}/mcp"
        async with (
            turnlog.mcp.opened(mcp.Client(url)) as client,
            on_real_loop(tools=await turnlog.mcp.tools(client)) as call,
        ):
            await work("well")
            if not in_mid_call:
                server.kill()
                await server.wait()
            await work("die")
            await work("well")

    assert statuses(call) == ["ok", "error", "error"]
    with pytest.raises(turnlog.ConfigError, match="cannot be reached: ConnectError"):
        async with turnlog.mcp.opened(mcp.Client(url)):
            pass


@pytest.mark.anyio
async def test_an_error_leaves_an_opened_client_as_it_is():
    with pytest.raises(KeyError):
        async with turnlog.mcp.opened(mcp.Client(Shop())):
            raise KeyError
