"""A model request, with one interface for both back ends."""

from collections.abc import Iterator
from typing import Any

import msgspec


class Request(msgspec.Struct, frozen=True):
    """A request that the CLI sent to the model.

    Attributes:
        body: The JSON body: a Chat Completions request or a Responses API request.
        headers: The HTTP headers, with lowercase names.
    """

    body: dict[str, Any]
    headers: dict[str, str] = {}

    def texts(self, role: str) -> list[str]:
        """The text of each message from `"system"`, `"user"`, `"assistant"` or `"tool"`."""
        return [join_text(content) for name, content in self._iterate_messages() if name == role]

    @property
    def prompt(self) -> str:
        """The latest user message that is not one of the CLI's own reminders."""
        texts = self.texts("user")
        return next((t for t in texts[::-1] if not t.startswith("<system-reminder>")), texts[-1])

    @property
    def after_tools(self) -> bool:
        """Whether this request contains the results of the tools that the last reply called."""
        roles = [role for role, _ in self._iterate_messages() if role in ("assistant", "tool")]
        return roles[-1:] == ["tool"]

    @property
    def tools(self) -> list[str]:
        """The names of the available tools, including the hosted `web_search` and `x_search`."""
        tools = self.body.get("tools") or ()
        return [tool.get("function", tool).get("name") or tool["type"] for tool in tools]

    def _iterate_messages(self) -> Iterator[tuple[str, Any]]:
        """Yield the role and the content of each message."""
        items = self.body.get("messages") or self.body.get("input") or ()
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        for item in items:
            if item.get("type") == "function_call_output":
                yield "tool", item["output"]
            elif "role" in item:
                yield item["role"], item.get("content")


def get_tool_results(request: Request) -> list[str]:
    """Return the tool results in the order of their calls, which can differ from message order."""
    call_ids, results = [], {}
    for item in request.body.get("messages") or request.body["input"]:
        call_ids += [call["id"] for call in item.get("tool_calls") or ()]
        if item.get("type") == "function_call":
            call_ids.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            results[item["call_id"]] = join_text(item["output"])
        elif item.get("role") == "tool":
            results[item["tool_call_id"]] = join_text(item["content"])
    return [results.get(call_id, "") for call_id in call_ids]


def join_text(content: str | list[dict[str, Any]] | None) -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content or ())
