"""Decodes JSON-RPC messages. A line that is malformed is skipped."""

import io
from typing import Any, Literal

import msgspec
from msgspec import Raw

from ..framing import DECODE_ERRORS, NULL, decode_lines

_REFUSAL_TYPES = ("api", "auth", "rate_limited")
_REFUSAL_PREFIXES = ("API error (status ", "Re-authenticated after ")  # 1.0.5 has no `error_type`.


class Message(msgspec.Struct, gc=False):
    """A JSON-RPC request, notification or response."""

    id: int | str | None = None
    method: str | None = None
    params: Raw = NULL
    result: Raw = NULL
    error: Any = None


class _ToolMeta(msgspec.Struct):
    name: Any = None
    kind: Any = None


class Meta(msgspec.Struct, gc=False):
    prompt_id: Any = msgspec.field(default=None, name="promptId")
    stream_id: Any = msgspec.field(default=None, name="streamStartMs")
    cancellation_category: Any = msgspec.field(default=None, name="cancellationCategory")
    tool: _ToolMeta | None = msgspec.field(default=None, name="x.ai/tool")


class Update(msgspec.Struct, gc=False):
    """The fields that are used of any session update but a chunk."""

    update_type: str = msgspec.field(name="sessionUpdate")
    meta: Meta | None = msgspec.field(default=None, name="_meta")
    # Tool calls and plans.
    tool_call_id: Any = msgspec.field(default=None, name="toolCallId")
    raw_input: Raw = msgspec.field(default=NULL, name="rawInput")
    raw_output: Raw = msgspec.field(default=NULL, name="rawOutput")
    title: Any = None
    kind: Any = None
    status: Any = None
    content: Raw = NULL
    entries: Raw = NULL
    # Responses, retries and compaction.
    usage: Raw = NULL
    type: Any = None
    attempt: int = 0
    reason: Any = ""
    message: Any = ""
    error_type: Any = None
    tokens_before: int | None = None
    tokens_after: int | None = None
    # The end of a turn.
    prompt_id: Any = None
    stop_reason: Any = None
    # Subagents.
    child_session_id: Any = None
    description: Any = ""


class Notification(msgspec.Struct, gc=False, rename="camel"):
    """The parameters of a notification about a session."""

    session_id: str
    update: Update | None = None
    running_prompt_id: Any = None
    meta: Meta | None = msgspec.field(default=None, name="_meta")


class Chunks(msgspec.Struct, gc=False):
    """Consecutive text or thought chunks of one model response.

    Attributes:
        stream_id: Differs for each attempt at each response.
        size: The length of their lines.
    """

    session_id: str
    prompt_id: Any
    stream_id: Any
    is_thought: bool
    texts: list[str]
    size: int = 0


class _ChunkContent(msgspec.Struct, gc=False):
    text: str


class _ChunkUpdate(msgspec.Struct, gc=False, rename="camel"):
    session_update: Literal["agent_message_chunk", "agent_thought_chunk"]
    content: _ChunkContent


class _ChunkParams(msgspec.Struct, gc=False, rename="camel"):
    session_id: str
    update: _ChunkUpdate
    meta: Meta = msgspec.field(default_factory=Meta, name="_meta")


class _ChunkMessage(msgspec.Struct, gc=False):
    params: _ChunkParams


_decode_message = msgspec.json.Decoder(Message).decode
_decode_chunk = msgspec.json.Decoder(_ChunkMessage).decode


def decode_messages(data: bytes) -> list[Message | Chunks]:
    """Decode complete lines. Nearly all are chunks, so each is first decoded as one."""
    messages: list[Message | Chunks] = []
    previous_key: object = None
    for line in io.BytesIO(data):
        try:
            params = _decode_chunk(line).params
        except DECODE_ERRORS:
            messages += decode_lines(_decode_message, [line])
            previous_key = None
            continue
        update, meta = params.update, params.meta
        is_thought = update.session_update == "agent_thought_chunk"
        key = (params.session_id, meta.prompt_id, meta.stream_id, is_thought)
        if key != previous_key:
            messages.append(chunks := Chunks(*key, []))
            previous_key = key
        if text := update.content.text:
            chunks.texts.append(text)
            chunks.size += len(line)
    return messages


def is_uncounted_request(update: Update) -> bool:
    """Whether `update` reports a model request that used tokens which the CLI's total omits."""
    if update.update_type != "retry_state":
        return update.update_type == "auto_compact_started"
    reason = str(update.reason or update.message)
    return not (update.error_type in _REFUSAL_TYPES or reason.startswith(_REFUSAL_PREFIXES))


def encode_message(**fields: Any) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **fields}) + b"\n"
