"""The MCP server that offers Python functions as tools, inside the ACP connection."""

from collections.abc import Callable, Iterable
from typing import Any

from ..._protocol.framing import Json
from ..._protocol.tools import FUNCTION_SERVER
from .functions import FunctionTool

_METHOD_NOT_FOUND = {"code": -32601, "message": "Method not found"}


class FunctionServer:
    """Raises `TypeError` or `ValueError`, with its name, for a function that cannot be a tool."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, FunctionTool] = {}
        for tool in map(FunctionTool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"`functions` contains two named `{tool.name}`")
        self.tool_names = {f"{FUNCTION_SERVER}__{name}" for name in self._tools}

    async def handle_request(self, request: Json) -> Json:
        """Return the response to one MCP request."""
        result: Json
        match request.get("method"), request.get("params"):
            case "initialize", {"protocolVersion": protocol_version}:
                result = {
                    "protocolVersion": protocol_version,
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": FUNCTION_SERVER, "version": "1"},
                    # The model sees this, but has to search for the definitions.
                    "instructions": f"Tools: {', '.join(sorted(self.tool_names))}",
                }
            case "tools/list", _:
                result = {"tools": [tool.definition for tool in self._tools.values()]}
            case "tools/call", {"name": str(name), **params} if name in self._tools:
                result = await self._tools[name].call(params.get("arguments") or {})
            case "ping", _:
                result = {}
            case _:
                return {"jsonrpc": "2.0", "id": request.get("id"), "error": _METHOD_NOT_FOUND}
        return {"jsonrpc": "2.0", "id": request.get("id"), "result": result}
