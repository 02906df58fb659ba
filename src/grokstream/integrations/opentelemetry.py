"""Spans for runs, tool calls, subagents and verification, under the GenAI semantic conventions."""

import time
from functools import partial
from typing import Any

import msgspec

from grokstream import (
    Event,
    Grok,
    RunResult,
    SubagentEnd,
    SubagentStart,
    Text,
    ToolCall,
    ToolResult,
    Verification,
)

from ._shared import (
    AGENT_NAME,
    count_input_tokens,
    get_reported_model,
    get_requested_model,
    needs_extra,
)

with needs_extra("opentelemetry"):
    from opentelemetry import trace

__all__ = ["instrument"]

type _Attributes = dict[str, Any]


def instrument(
    grok: Grok, *, tracer_provider: trace.TracerProvider | None = None, content: bool = False
) -> Grok:
    """Return a copy of `grok` whose runs are traced, including those of its warm agents.

    Args:
        grok: The settings. They must not have an `observer`.
        tracer_provider: The default is the global one.
        content: Whether spans record the prompt, the answer, tool input and output, subagent
            descriptions, verification output and error messages.
    """
    if not isinstance(grok, Grok):
        raise TypeError("`instrument` takes a Grok. For a warm agent: instrument(grok).connect()")
    if grok.observer is not None:
        raise ValueError("`grok` already has an `observer`, which tracing would replace")
    tracer = trace.get_tracer("grokstream", tracer_provider=tracer_provider)
    return grok.replace(observer=partial(_RunTracer, tracer, content))


class _RunTracer:
    """The spans of one run. None becomes the current span, because a stream can change tasks."""

    def __init__(self, tracer: trace.Tracer, has_content: bool, grok: Grok, prompt: str) -> None:
        self._tracer = tracer
        self._has_content = has_content
        self._has_verifier = grok.verify is not None
        self._last_event_time = time.time_ns()
        self._open_spans: dict[str | None, trace.Span] = {}  # By tool call id or subagent id.
        self._agent_attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "openai" if grok.endpoint else "x_ai",  # It names the API.
        }
        attributes = self._agent_attributes | {
            "gen_ai.agent.name": AGENT_NAME,
            "gen_ai.request.model": get_requested_model(grok),
            "gen_ai.input.messages": self._encode_content([_build_message("user", prompt)]),
        }
        self._run_span = tracer.start_span(
            f"invoke_agent {AGENT_NAME}",
            kind=trace.SpanKind.CLIENT,
            attributes=_omit_none(attributes),
        )

    def on_event(self, event: Event) -> None:
        if type(event) is not Text:
            self._trace_event(event)
        if self._has_verifier:
            self._last_event_time = time.time_ns()

    def on_result(self, result: RunResult[Any]) -> None:
        error, stop_reason = result.error, result.stop_reason
        for span in reversed(self._open_spans.values()):
            # Background work can outlive a successful turn.
            _end_span(span, {}, "cancelled" if error else None)
        answer = _build_message("assistant", result.answer, finish_reason=stop_reason or "error")
        attributes: _Attributes = {
            "gen_ai.conversation.id": result.session_id,
            "gen_ai.response.model": get_reported_model(result.usage),
            "gen_ai.response.finish_reasons": stop_reason and [stop_reason],
            "gen_ai.output.messages": self._encode_content([answer]),
        }
        if usage := result.usage:
            attributes |= {
                "gen_ai.usage.input_tokens": count_input_tokens(usage),
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_creation_input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        message = self._filter_content(error.message) if error else None
        _end_span(self._run_span, attributes, error.kind if error else None, message)

    def _trace_event(self, event: Event) -> None:
        attributes: _Attributes
        match event:
            case ToolCall() if event.id not in self._open_spans:
                attributes = {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": event.name,
                    "gen_ai.tool.call.id": event.id,
                    "gen_ai.tool.call.arguments": self._encode_content(event.input),
                }
                self._open_spans[event.id] = self._start_span(
                    f"execute_tool {event.name}", attributes, event.subagent_id
                )
            case ToolResult() if span := self._open_spans.pop(event.id, None):
                attributes = {"gen_ai.tool.call.result": self._filter_content(event.output)}
                _end_span(span, attributes, "tool_error" if event.failed else None)
            case SubagentStart() if event.subagent_id not in self._open_spans:
                attributes = self._agent_attributes | {
                    "gen_ai.agent.name": "subagent",
                    "gen_ai.agent.description": self._filter_content(event.description),
                    "gen_ai.conversation.id": event.subagent_id,
                }
                span = self._start_span("invoke_agent subagent", attributes)
                self._open_spans[event.subagent_id] = span
            case SubagentEnd() if span := self._open_spans.pop(event.subagent_id, None):
                _end_span(span, {}, "subagent_error" if event.failed else None)
            case Verification():
                attributes = {
                    "grokstream.verification.passed": event.passed,
                    "grokstream.verification.attempt_count": event.attempt_count,
                    "grokstream.verification.output": self._filter_content(event.output),
                }
                # No event marks the start of a check. It follows the turn's last event.
                span = self._start_span("verify", attributes, start_time=self._last_event_time)
                _end_span(span, {}, None if event.passed else "verification")

    def _start_span(
        self,
        name: str,
        attributes: _Attributes,
        subagent_id: str | None = None,
        start_time: int | None = None,
    ) -> trace.Span:
        parent = trace.set_span_in_context(self._open_spans.get(subagent_id, self._run_span))
        return self._tracer.start_span(
            name, parent, attributes=_omit_none(attributes), start_time=start_time
        )

    def _filter_content(self, text: str) -> str | None:
        return text if self._has_content else None

    def _encode_content(self, content: Any) -> str | None:
        return msgspec.json.encode(content).decode() if self._has_content else None


def _build_message(role: str, text: str, **fields: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}], **fields}


def _omit_none(attributes: _Attributes) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _end_span(
    span: trace.Span, attributes: _Attributes, error_type: str | None, message: str | None = None
) -> None:
    span.set_attributes(_omit_none({**attributes, "error.type": error_type}))
    if error_type:
        span.set_status(trace.StatusCode.ERROR, message)
    span.end()
