"""The steps of a script: tool calls, replies and token counts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec


class Call(msgspec.Struct, frozen=True):
    """A tool call for the model to make, such as `Call("list_dir", {"target_directory": "."})`.

    Attributes:
        name: The tool's name, as in `Request.tools`.
        arguments: The tool's arguments.
        hosted: The server runs the tool inside its response. See `web_search` and `x_search`.
    """

    name: str
    arguments: Mapping[str, Any] = {}
    hosted: bool = False

    @classmethod
    def shell(cls, command: str, *, background: bool = False) -> Call:
        """Run a shell command."""
        arguments: dict[str, Any] = {"command": command, "description": "Run a command"}
        if background:
            arguments["background"] = True
        return cls("run_terminal_command", arguments)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Call:
        """Read a file."""
        return cls("read_file", {"target_file": str(path)})

    @classmethod
    def write(cls, path: str | os.PathLike[str], content: str) -> Call:
        """Write a file."""
        return cls("write", {"file_path": str(path), "content": content})

    @classmethod
    def edit(cls, path: str | os.PathLike[str], old: str, new: str) -> Call:
        """Replace the only occurrence of `old` in a file with `new`."""
        return cls("search_replace", {"file_path": str(path), "old_string": old, "new_string": new})

    @classmethod
    def subagent(cls, prompt: str, *, background: bool = False) -> Call:
        """Start a subagent. The same script answers its requests."""
        arguments = {"prompt": prompt, "description": "Delegate", "background": background}
        return cls("spawn_subagent", arguments)

    @classmethod
    def mcp(cls, server: str, tool: str, /, **arguments: Any) -> Call:
        """Call a tool of an MCP server."""
        return cls("use_tool", {"tool_name": f"{server}__{tool}", "tool_input": arguments})

    @classmethod
    def function(cls, name: str, /, **arguments: Any) -> Call:
        """Call a Python function that was passed in `functions`."""
        return cls.mcp("grokstream", name, **arguments)

    @classmethod
    def question(
        cls, text: str, options: Iterable[str] | Mapping[str, str], multiple: bool = False
    ) -> Call:
        """Ask the user a question. `options` is labels, or a mapping of label to description."""
        if isinstance(options, str):
            raise TypeError(f"`options` must be a collection of labels, not the str {options!r}.")
        descriptions = options if isinstance(options, Mapping) else dict.fromkeys(options, "")
        choices = [{"label": key, "description": value} for key, value in descriptions.items()]
        question = {"question": text, "options": choices, "multi_select": multiple}
        return cls("ask_user_question", {"questions": [question]})

    @classmethod
    def plan(cls, text: str) -> Call:
        """Write `text` to the session's plan file and submit it for approval. Needs plan mode."""
        return cls("exit_plan_mode", {"plan": text})

    @classmethod
    def web_search(cls, query: str, *, sources: Iterable[str] = ()) -> Call:
        """Run a hosted web search that finds the URLs in `sources`. Needs `backend="responses"`."""
        return cls("web_search", {"query": query, "sources": list(sources)}, hosted=True)

    @classmethod
    def x_search(cls, query: str) -> Call:
        """Run a hosted search of X. Needs `backend="responses"`."""
        return cls("x_search", {"query": query}, hosted=True)


class Tokens(msgspec.Struct, frozen=True, kw_only=True):
    """The usage that one reply reports. `input` excludes the `cached` tokens."""

    input: int = 100
    cached: int = 0
    output: int = 10
    reasoning: int = 0
    cost_ticks: int | None = None


class Reply(msgspec.Struct, frozen=True):
    """One response of the model.

    Attributes:
        text: The message, or its deltas. Hosted searches can be anywhere between the deltas.
        calls: Tools to call after the text.
        thought: Reasoning, sent before the text.
        usage: The tokens to report, or `None` to report no usage.
        delay: Seconds to wait before each delta.
        finish: The finish reason. `"length"` is the token limit, `"content_filter"` a refusal.
        status: An HTTP error status to respond with. `text` is the error message.
        drop: Close the connection after the text. The CLI retries, which consumes the next reply.
        body: The body of the HTTP error, in place of `text`: a JSON value, or `bytes` of HTML.
        headers: More headers for the HTTP error. The CLI retries it only with
            `{"x-should-retry": "true"}`.
    """

    text: str | Sequence[str | Call] = ()
    calls: Sequence[Call] = ()
    thought: str | Sequence[str] = ()
    usage: Tokens | None = Tokens()
    delay: float = 0
    finish: str | None = None
    status: int = 200
    drop: bool = False
    body: Any = None
    headers: Mapping[str, str] = {}


Step = Reply | Call | str
"""A reply. A `str` is short for a reply of that text, and a `Call` for a reply of that call."""


def convert_to_reply(step: Step) -> Reply:
    """Return `step` as a `Reply` whose `text` and `thought` are sequences of deltas."""
    if isinstance(step, Call):
        return Reply(calls=[step])
    if isinstance(step, str):
        return Reply([step])
    if not isinstance(step, Reply):
        raise TypeError(f"A script step must be a Reply, a Call or a str, not {step!r}.")
    text = [step.text] if isinstance(step.text, str) else step.text
    thought = [step.thought] if isinstance(step.thought, str) else step.thought
    return msgspec.structs.replace(step, text=text, thought=thought)
