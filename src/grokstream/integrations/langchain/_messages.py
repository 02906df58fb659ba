"""LangChain's messages as `ChatMessage`s."""

import base64
import json
from typing import Any

from langchain_core import messages as types

from .._model.request import ChatMessage, FunctionCall, Part

_OMITTED_BLOCK_TYPES = frozenset({"reasoning", "tool_call", "tool_call_chunk"})
_MEDIA_BLOCK_TYPES = frozenset({"image", "file", "text-plain", "audio", "video"})


def convert_message(message: types.BaseMessage) -> ChatMessage:
    blocks: list[Any] = message.content_blocks
    content = [
        _convert_block(block) for block in blocks if block["type"] not in _OMITTED_BLOCK_TYPES
    ]
    match message:
        case types.AIMessage():
            calls = [
                FunctionCall(call["id"] or "", call["name"], call["args"])
                for call in message.tool_calls
            ]
            return ChatMessage("assistant", content, calls, name=message.name)
        case types.ToolMessage():
            content = ["The tool call failed.", *content] if message.status == "error" else content
            return ChatMessage("tool", content, tool_call_id=message.tool_call_id)
        case types.SystemMessage() | types.ChatMessage(role="system" | "developer"):
            return ChatMessage("system", content)
        case types.HumanMessage() | types.ChatMessage(role="user" | "human"):
            return ChatMessage("user", content, name=message.name)
        case types.ChatMessage(role="assistant" | "ai"):
            return ChatMessage("assistant", content, name=message.name)
    role = getattr(message, "role", message.type)
    raise ValueError(f"`ChatGrokBuild` cannot send a message with the role {role!r}")


def _convert_block(block: dict[str, Any]) -> Part:
    """A block that is neither text nor media, such as another provider's search, becomes JSON."""
    match block:
        case {"type": "text" | "text-plain", "text": str(text)}:
            return text
        case {"type": "image" | "file" | "text-plain", "base64": str(data)}:
            return base64.b64decode(data)
        case {"type": "image" | "file", "url": str(url)} if url.startswith("data:"):
            return base64.b64decode(url.partition(";base64,")[2])
    if block["type"] in _MEDIA_BLOCK_TYPES:
        raise ValueError(
            f"`ChatGrokBuild` cannot send this {block['type']!r} block. It accepts text, and "
            "images and text files as base64."
        )
    return json.dumps(block.get("value", block), ensure_ascii=False, default=str)
