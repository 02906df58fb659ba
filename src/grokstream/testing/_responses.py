"""Encodes a reply as the server-sent events of the Responses API, which the hosted models use."""

import itertools
from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from ._script import Call, Reply, Tokens

type Json = dict[str, Any]

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


def encode_reply(reply: Reply, call_ids: Iterator[str], model: str) -> Iterator[bytes]:
    """Yield the events of each delta and each tool call, then those that end the stream."""
    sequence_numbers = itertools.count()

    def encode_event(event_type: str, **fields: Any) -> bytes:
        event = {"type": f"response.{event_type}", "sequence_number": next(sequence_numbers)}
        return b"data: %s\n\n" % encode(event | fields)

    output: list[Json] = []
    response = {"id": "scripted", "object": "response", "created_at": 0, "model": model}
    pending = encode_event("created", response=response | {"status": "in_progress", "output": []})
    for index, (item, item_events) in enumerate(_build_items(reply, call_ids)):
        item = {"id": f"item-{index}", "status": "completed", **item}
        output.append(item)
        pending += encode_event("output_item.added", output_index=index, item=item)
        for event_type, fields in item_events:
            yield pending + encode_event(
                event_type, item_id=item["id"], output_index=index, **fields
            )
            pending = b""
        pending += encode_event("output_item.done", output_index=index, item=item)

    status = "completed"
    if reason := _INCOMPLETE_REASONS.get(reply.finish or ""):
        status = "incomplete"
        response["incomplete_details"] = {"reason": reason}
    if reply.usage:
        response["usage"] = _build_usage(reply.usage)
    yield pending + encode_event(status, response=response | {"status": status, "output": output})


def _build_items(
    reply: Reply, call_ids: Iterator[str]
) -> Iterator[tuple[Json, list[tuple[str, Json]]]]:
    """Yield each output item, with the type and the fields of each event that streams it."""
    if reply.thought:
        summary = [{"type": "summary_text", "text": "".join(reply.thought)}]
        event_type = "reasoning_summary_text.delta"
        events = [(event_type, {"summary_index": 0, "delta": delta}) for delta in reply.thought]
        yield {"type": "reasoning", "summary": summary}, events
    for part_type, group in itertools.groupby((*reply.text, *reply.calls), type):
        parts: list[Any] = list(group)
        if issubclass(part_type, Call):
            yield from (_build_call_item(call, next(call_ids)) for call in parts)
        else:
            content = [{"type": "output_text", "text": "".join(parts), "annotations": []}]
            events = [("output_text.delta", {"content_index": 0, "delta": part}) for part in parts]
            yield {"type": "message", "role": "assistant", "content": content}, events


def _build_call_item(call: Call, call_id: str) -> tuple[Json, list[tuple[str, Json]]]:
    arguments = encode(call.arguments).decode()
    item = {"id": call_id, "call_id": call_id}
    if not call.hosted:
        item |= {"type": "function_call", "name": call.name, "arguments": arguments}
        return item, [("function_call_arguments.delta", {"delta": arguments})]
    if call.name == "web_search":
        sources = [{"type": "url", "url": url} for url in call.arguments.get("sources", ())]
        action = {"type": "search", "query": call.arguments["query"], "sources": sources}
        states = ("web_search_call.in_progress", "web_search_call.completed")
        return {"id": call_id, "type": "web_search_call", "action": action}, [
            (state, {}) for state in states
        ]
    item |= {"type": "custom_tool_call", "name": "x_keyword_search", "input": arguments}
    return item, [("custom_tool_call_input.done", {"input": arguments})]


def _build_usage(tokens: Tokens) -> Json:
    input_tokens = tokens.input + tokens.cached
    return {
        "input_tokens": input_tokens,
        "output_tokens": tokens.output,
        "total_tokens": input_tokens + tokens.output,
        "input_tokens_details": {"cached_tokens": tokens.cached},
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "cost_in_usd_ticks": tokens.cost_ticks,
    }
