"""An MCP server that knows the clinic's branches."""

from mcp.server import MCPServer

HOURS = {"oslo": "eight to four", "paris": "nine to six", "london": "nine to five"}

server = MCPServer("directory", log_level="WARNING")


@server.tool()
async def opening_hours(city: str) -> str:
    """When our branch in a city is open."""
    if hours := HOURS.get(city.lower()):
        return f"Weekdays from {hours}"
    return f"We have branches only in {', '.join(map(str.title, HOURS))}"
