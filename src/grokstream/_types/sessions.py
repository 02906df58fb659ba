"""Information about sessions and about the CLI."""

from datetime import datetime
from typing import Literal

import msgspec

from .events import ToolCall


class Message(msgspec.Struct, frozen=True):
    """One message of a conversation.

    Attributes:
        role: Who it is from.
        text: What it says.
        tool_calls: The tools that an assistant's message calls.
        tool_call_id: The call that a tool's message answers.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class SessionInfo(msgspec.Struct, frozen=True):
    """One entry of `Grok.sessions`. Give its `session_id` to `Grok.capture`."""

    session_id: str
    title: str
    created_at: datetime
    updated_at: datetime
    model: str | None = None


class ContextUsage(msgspec.Struct, frozen=True):
    """How much of the model's context window a conversation uses."""

    used_tokens: int
    max_tokens: int


class GrokInfo(msgspec.Struct, frozen=True):
    """The result of `Grok.get_info`.

    Attributes:
        version: The CLI's version.
        authenticated: Whether the CLI has a login or an API key. The server may still reject it.
        models: The values that the `model` setting accepts.
    """

    version: str
    authenticated: bool
    models: tuple[str, ...]
