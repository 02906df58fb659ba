"""pydantic-ai's messages as `ChatMessage`s."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import messages as types
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import download_item

from .._model.request import ChatMessage, FunctionCall, Part


async def convert_messages(messages: Sequence[types.ModelMessage]) -> list[ChatMessage]:
    converted: list[ChatMessage] = []
    for message in messages:
        if isinstance(message, types.ModelResponse):
            converted += _convert_response(message)
        else:
            converted += [await _convert_request_part(part) for part in message.parts]
    return converted


async def _convert_request_part(part: types.ModelRequestPart) -> ChatMessage:
    """The agent has already rendered or removed the other kinds, in `Model.prepare_messages`."""
    match part:
        case types.SystemPromptPart():
            return ChatMessage("system", [part.content])
        case types.UserPromptPart():
            items = [part.content] if isinstance(part.content, str) else part.content
            return ChatMessage("user", await _convert_content(items))
        case types.ToolReturnPart():
            content = await _convert_content([part.model_response_str(), *part.files])
            return ChatMessage("tool", content, tool_call_id=part.tool_call_id)
    raise UserError(f"`GrokBuildModel` cannot send a {type(part).__name__}")


async def _convert_content(items: Sequence[types.UserContent]) -> list[Part]:
    parts: list[Part] = []
    for item in items:
        match item:
            case str():
                parts.append(item)
            case types.TextContent():
                parts.append(item.content)
            case types.BinaryContent():
                parts.append(item.data)
            case types.ImageUrl() | types.DocumentUrl():
                parts.append((await download_item(item, "bytes"))["data"])
            case types.CachePoint():
                pass
            case _:
                raise UserError(f"`GrokBuildModel` cannot send a {type(item).__name__}")
    return parts


def _convert_response(response: types.ModelResponse) -> list[ChatMessage]:
    """Reasoning is omitted, as for any model that did not produce it."""
    activity: list[ChatMessage] = []
    content: list[Part] = []
    for part in response.parts:
        match part:
            case types.TextPart() | types.CompactionPart() if part.content:
                content.append(part.content)
            case types.SpeechPart() if part.transcript:
                content.append(part.transcript)
            case types.FilePart():
                content.append(part.content.data)
            case types.NativeToolCallPart():
                activity.append(ChatMessage("activity", [], [_convert_call(part)]))
            case types.NativeToolReturnPart():
                output = [part.model_response_str()]
                activity.append(ChatMessage("activity", output, tool_call_id=part.tool_call_id))
    calls = list(map(_convert_call, response.tool_calls))
    return [*activity, ChatMessage("assistant", content, calls)]


def _convert_call(part: types.BaseToolCallPart[Any]) -> FunctionCall:
    return FunctionCall(part.tool_call_id, part.tool_name, part.args_as_dict())
