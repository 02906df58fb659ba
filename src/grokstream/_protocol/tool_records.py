"""The records of tool calls and plans. Both protocols give them the same fields."""

from typing import Any

import msgspec
from msgspec import Raw

from .._types.events import FileEdit, Plan, PlanStep, ToolCall, ToolResult
from .framing import NULL, decode_field

_TEXT_KEYS = ("text", "output", "content", "summary_for_prompt", "message")
_HOSTED_SEARCH_NAMES = {"Web search:": "web_search", "X search:": "x_search"}


class PlanRecord(msgspec.Struct, gc=False, tag="plan"):
    entries: Raw = NULL

    def create_event(self) -> Plan | None:
        steps = decode_field(self.entries, tuple[PlanStep, ...])
        return None if steps is None else Plan(steps)


class ToolCallRecord(msgspec.Struct, gc=False, rename="camel", tag="tool_call"):
    tool_call_id: Any = None
    tool_name: Any = None
    title: Any = None
    kind: Any = None
    raw_input: Raw = NULL
    session_id: str | None = None
    subagent_id: str | None = None

    def get_hosted_name(self) -> str | None:
        """Return the tool's name if the server runs it. The CLI gives such a call only a title."""
        name = self.tool_name or self.title
        return _HOSTED_SEARCH_NAMES.get(name) if isinstance(name, str) else None

    def create_event(self) -> ToolCall | None:
        hosted_name = self.get_hosted_name()
        name = hosted_name or self.tool_name or self.title
        if not (isinstance(self.tool_call_id, str) and isinstance(name, str)):
            return None
        arguments = None if hosted_name else decode_field(self.raw_input)
        if not isinstance(arguments, dict):
            arguments = {} if arguments is None else {"input": arguments}
        kind = self.kind if isinstance(self.kind, str) else None
        return ToolCall(self.tool_call_id, name, arguments, kind, self.session_id, self.subagent_id)


class _OutputStatus(msgspec.Struct):
    """The fields of `rawOutput` that tell whether a tool failed. The bulky ones are skipped."""

    type: Any = None
    exit_code: Any = None
    signal: Any = None
    timed_out: Any = None
    is_error: Any = None
    stdout: Raw = NULL


class _HostedOutput(msgspec.Struct):
    action: dict[str, Any] = {}  # A web search.
    input: str = ""  # A search of X, as JSON.


class _ContentBlock(msgspec.Struct):
    content: Any = None
    path: Any = None


class _DiffBlock(msgspec.Struct, rename="camel"):
    path: str | None = None
    old_text: str | None = None
    new_text: str = ""


class ToolUpdateRecord(msgspec.Struct, gc=False, rename="camel", tag="tool_call_update"):
    tool_call_id: Any = None
    status: Any = None
    content: Raw = NULL
    raw_output: Raw = NULL

    def is_approval_failure(self) -> bool:
        return self.status == "failed" and self.get_text().startswith("User cancelled the exec")

    def create_event(self) -> ToolResult | None:
        if self.status not in ("completed", "failed") or not isinstance(self.tool_call_id, str):
            return None
        status = decode_field(self.raw_output, _OutputStatus) or _OutputStatus()
        # A command that fails is still "completed". A search exits 1 when it finds nothing.
        exit_failed = status.type != "GrepSearch" and (status.exit_code or status.signal)
        failed = bool(self.status == "failed" or exit_failed or status.timed_out or status.is_error)
        matches = decode_field(status.stdout, list[int])  # A search's `content` only counts them.
        output = (
            _extract_text(matches)
            or self.get_text()
            or _extract_text(decode_field(self.raw_output))
        )
        return ToolResult(self.tool_call_id, output, failed)

    def get_hosted_input(self) -> dict[str, Any]:
        """Return the arguments of a hosted search, which only its result contains."""
        output = decode_field(self.raw_output, _HostedOutput) or _HostedOutput()
        arguments = decode_field(Raw(output.input), dict[str, Any]) or output.action
        return {key: value for key, value in arguments.items() if key not in ("type", "sources")}

    def create_file_edits(self) -> list[FileEdit]:
        return [
            FileEdit(self.tool_call_id, block.path, block.old_text or "", block.new_text)
            for block in decode_field(self.content, list[_DiffBlock]) or ()
            if block.path
        ]

    def get_text(self) -> str:
        return "\n".join(
            f"Changed {block.path}" if block.path else _extract_text(block.content)
            for block in decode_field(self.content, list[_ContentBlock]) or ()
        )


def _extract_text(value: Any) -> str:
    """Return the text of a tool's output, which is wrapped in variants or is a list of bytes."""
    while isinstance(value, dict):
        fields = [value[key] for key in _TEXT_KEYS if key in value]
        fields = fields or [field for key, field in value.items() if key[:1].isupper()]
        if not fields:
            break
        value = fields[0]
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return bytes(iter(value)).decode(errors="replace")
    except TypeError, ValueError:
        return msgspec.json.encode(value).decode()
