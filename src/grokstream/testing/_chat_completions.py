"""Encodes a reply as the server-sent events of the Chat Completions API."""

from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from ._script import Call, Reply, Tokens

_CHUNK = (
    b'data: {"id":"scripted","object":"chat.completion.chunk","created":0,'
    b'"model":"scripted-model",%s}\n\n'
)
_DELTA = _CHUNK % b'"choices":[{"index":0,"delta":{"role":"assistant","%s":%s}}]'


def encode_reply(reply: Reply, call_ids: Iterator[str]) -> Iterator[bytes]:
    """Yield the events of each delta and each tool call, then those that end the stream."""
    for delta in reply.thought:
        yield _DELTA % (b"reasoning_content", encode(delta))
    call_count = 0
    for part in (*reply.text, *reply.calls):
        if isinstance(part, str):
            yield _DELTA % (b"content", encode(part))
        else:
            tool_call = _build_tool_call(part, call_count, next(call_ids))
            yield _DELTA % (b"tool_calls", encode([tool_call]))
            call_count += 1
    finish_reason = reply.finish or ("tool_calls" if call_count else "stop")
    choice = {"index": 0, "delta": {}, "finish_reason": finish_reason}
    events = _CHUNK % (b'"choices":[%s]' % encode(choice))
    if reply.usage:
        events += _CHUNK % (b'"choices":[],"usage":%s' % encode(_build_usage(reply.usage)))
    yield events + b"data: [DONE]\n\n"


def _build_tool_call(call: Call, index: int, call_id: str) -> dict[str, Any]:
    if call.hosted:
        raise ValueError(f'The hosted tool {call.name} needs `Scripted(backend="responses")`.')
    function = {"name": call.name, "arguments": encode(call.arguments).decode()}
    return {"index": index, "id": call_id, "type": "function", "function": function}


def _build_usage(tokens: Tokens) -> dict[str, Any]:
    prompt_tokens = tokens.input + tokens.cached
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens.output,
        "total_tokens": prompt_tokens + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "cost_in_usd_ticks": tokens.cost_ticks,
    }
