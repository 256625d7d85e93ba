"""The tools of an MCP server, through a client of the official SDK (the extra `mcp`)."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Unpack

import anyio
from anyio.abc import TaskStatus

from turnlog._config.secrets import without_credentials
from turnlog._tools.declaring import Settings, Tool
from turnlog.core.errors import ConfigError, ToolError

if TYPE_CHECKING:
    from mcp import Client, ClientSession

__all__ = ["opened", "tools"]

_MOST_PAGES = 100


@asynccontextmanager
async def opened(client: "Client") -> AsyncIterator["Client"]:
    """Hold the client open in a task of its own. The SDK cancels that task if a server at a URL goes away."""
    is_over, is_open = anyio.Event(), False
    failure: Exception | None = None

    async def hold(task_status: TaskStatus[None]) -> None:
        nonlocal is_open, failure
        try:
            async with client:
                is_open = True
                task_status.started()
                await is_over.wait()
        except Exception as error:  # once it has been open, each tool call reports that it is no longer
            if not is_open:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                failure = ConfigError(f"The MCP server cannot be reached: {without_credentials(repr(error))}")
                task_status.started()

    async with anyio.create_task_group() as group:
        await group.start(hold)
        try:
            if is_open:
                yield client
        except Exception as error:  # raised below, or the task group would wrap it
            failure = error
        finally:
            is_over.set()
    if failure:
        raise failure


async def tools(client: "Client | ClientSession", **settings: Unpack[Settings]) -> list[Tool]:
    """Each tool that the server lists, with these settings, such as `approval=True`. Keep `client` open meanwhile.

    A server's own hints, such as that a tool is idempotent, are not trusted.
    """
    import mcp

    if not isinstance(client, mcp.Client | mcp.ClientSession):
        raise ConfigError(f"tools() takes an open mcp.Client or mcp.ClientSession, not {type(client).__name__}.")
    if own := sorted(settings.keys() & {"name", "description", "parameters"}):
        raise ConfigError(f"{own[0]}= is for one tool. Change that tool with dataclasses.replace().")
    seconds = Tool(tools, **settings).timeout  # which also checks the settings
    try:
        with anyio.fail_after(seconds):
            listed = await _listed(client)
    except TimeoutError:
        raise ConfigError(f"The MCP server did not list its tools within {seconds:g} s.") from None
    except (mcp.MCPError, RuntimeError, ValueError) as error:  # it has gone, is not open, or answered with nonsense
        raise ConfigError(f"The MCP server's tools cannot be listed: {without_credentials(str(error))}") from error
    return [_tool(client, each, settings) for each in listed]


async def _listed(client: "Client | ClientSession") -> list[Any]:
    import mcp

    listed, cursor = [], None
    for _ in range(_MOST_PAGES):
        if isinstance(client, mcp.Client):
            page = await client.list_tools(cursor=cursor)
        else:
            page = await client.list_tools(params=mcp.types.PaginatedRequestParams(cursor=cursor))
        listed += page.tools
        if not (cursor := page.next_cursor):
            return listed
    raise ConfigError(f"The MCP server's list of tools has more than {_MOST_PAGES} pages.")


def _tool(client: Any, listed: Any, settings: Settings) -> Tool:
    async def call(**arguments: Any) -> Any:
        result = await client.call_tool(listed.name, arguments)
        text = "\n".join(map(_text, result.content))
        if result.is_error:
            raise ToolError(text or "The tool failed.")
        return text if result.structured_content is None else result.structured_content

    name = re.sub(r"^(?=[\d-])|[^\w-]", "_", listed.name, flags=re.ASCII)[:64]  # MCP allows more than providers do
    own: Settings = {"name": name, "description": listed.description, "parameters": listed.input_schema}
    return Tool(call, **own | settings)


def _text(block: Any) -> str:
    """A voice model takes only text as a result."""
    inner = getattr(block, "resource", block)
    return str(getattr(inner, "text", getattr(inner, "uri", f"({block.type})")))
