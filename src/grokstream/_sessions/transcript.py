"""Reads a session's summary and history."""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw

from .._protocol.framing import DECODE_ERRORS, NULL, decode_field
from .._types.errors import SessionError
from .._types.events import ToolCall
from .._types.sessions import Message, SessionInfo

SUMMARY = "summary.json"
HISTORY = "chat_history.jsonl"
UPDATES = "updates.jsonl"
FAILED_PROMPTS = "grokstream_failed_prompts"
"""The ids of the prompts that the CLI completed, but whose run failed `schema` or `verify`."""


class Entry(msgspec.Struct):
    """A line of the history, which is what the model is sent on the next turn."""

    type: str
    content: Raw = NULL
    tool_calls: Raw = NULL
    tool_call_id: str | None = None
    prompt_index: int | None = None
    synthetic_reason: Any = None

    def get_text(self) -> str:
        content = decode_field(self.content)
        if isinstance(content, list):
            return "".join(part.get("text", "") for part in content if isinstance(part, dict))
        return content if isinstance(content, str) else ""


class _CountFields(msgspec.Struct):
    num_chat_messages: int


class _InfoFields(msgspec.Struct):
    created_at: datetime
    updated_at: datetime
    session_summary: str = ""
    current_model_id: str | None = None
    session_kind: str | None = None


class _Call(msgspec.Struct):
    id: str
    name: str
    arguments: str = ""


decode_entry = msgspec.json.Decoder(Entry).decode


def parse_history(summary: bytes, lines: Iterable[bytes]) -> Iterator[Entry]:
    """Yield each entry. Raises if the history is corrupt, which the CLI would not report."""
    line_count = 0
    try:
        expected_count = msgspec.json.decode(summary, type=_CountFields).num_chat_messages
    except DECODE_ERRORS as error:
        raise SessionError(f"The session is corrupt: its {SUMMARY} is invalid ({error})") from None
    for line_count, line in enumerate(lines, 1):
        try:
            yield decode_entry(line)
        except DECODE_ERRORS:
            message = f"The session is corrupt at line {line_count} of its {HISTORY}"
            raise SessionError(message) from None
    # The CLI can be killed between a new line and the new count, so more lines are valid.
    if line_count < max(expected_count, 1):
        raise SessionError(
            f"The session is corrupt: {HISTORY} has {line_count} of {expected_count} messages"
        )


def check_history(summary: bytes, lines: Iterable[bytes]) -> None:
    for _ in parse_history(summary, lines):
        pass


def extract_messages(history: Iterable[Entry]) -> Iterator[Message]:
    """Yield the conversation, without the system prompt and the CLI's reminders to the model."""
    for entry in history:
        if entry.type == "assistant":
            calls = tuple(
                ToolCall(
                    call.id, call.name, decode_field(Raw(call.arguments), dict[str, Any]) or {}
                )
                for call in decode_field(entry.tool_calls, list[_Call]) or ()
            )
            yield Message("assistant", entry.get_text(), calls)
        elif entry.type == "tool_result":
            yield Message("tool", entry.get_text(), tool_call_id=entry.tool_call_id)
        elif entry.type == "user" and entry.synthetic_reason is None:
            text = entry.get_text()
            if entry.prompt_index is not None or not text.startswith("<user_info>"):
                yield Message("user", text)


def list_sessions(workspace_directory: str) -> Iterator[SessionInfo]:
    """Yield the sessions in `workspace_directory`, except those of subagents."""
    try:
        names = os.listdir(workspace_directory)
    except FileNotFoundError, NotADirectoryError:
        return
    for name in names:
        try:
            with open(os.path.join(workspace_directory, name, SUMMARY), "rb") as file:
                fields = msgspec.json.decode(file.read(), type=_InfoFields)
        except (OSError, *DECODE_ERRORS):
            continue
        if not (fields.session_kind or "").startswith("subagent"):
            times = fields.created_at, fields.updated_at
            yield SessionInfo(name, fields.session_summary, *times, fields.current_model_id)
