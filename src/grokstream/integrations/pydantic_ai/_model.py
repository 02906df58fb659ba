"""Grok Build as the model of a pydantic-ai agent."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

import anyio
from pydantic_ai import RunContext, exceptions
from pydantic_ai import messages as types
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    StreamedResponse,
    check_allow_model_requests,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings, ToolOrOutput

from grokstream import Grok, RunError, Text, Thought, ToolCall, ToolResult

from .._model.bridge import DEFAULT_TOOL_TIMEOUT, Bridge, ChatEvent, ChatResponse
from .._model.request import ChatMessage, ChatRequest, ToolSpec
from .._model.text import StreamDivergedError
from .._shared import AGENT_NAME, OnResult
from ._messages import convert_messages
from ._usage import convert_usage

_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    default_structured_output_mode="native",
    supports_thinking=True,
    thinking_always_enabled=True,
    supports_inline_system_prompts=True,
    supports_audio_file_input=False,
    supports_video_input=False,
)
_ERROR_TYPES = {
    "auth": exceptions.ModelAuthenticationError,
    "rate_limit": exceptions.ModelRateLimitError,
    "quota": exceptions.ModelQuotaExceededError,
    "server": exceptions.ModelServerError,
    "config": exceptions.ModelRequestRejectedError,
    "context_length": exceptions.ModelContextWindowExceededError,
    "timeout": exceptions.ModelTimeoutError,
}


class GrokBuildModel(Model[None]):
    """A model that runs each request in Grok Build. While it is entered, it keeps one warm CLI.

    pydantic-ai runs the agent's function tools. Grok Build runs its own, under the `permissions`
    of `grok`.

    Args:
        grok: The settings. The agent's instructions are appended to its `rules`.
        settings: Default model settings.
        tool_timeout: Seconds for which a turn waits for the result of a function tool. A later
            result still reaches the model, in a new session with the whole history.
        on_result: Called with the `RunResult` of each turn, and awaited if it is async.
    """

    unsupported_settings = frozenset(
        {
            *("max_tokens", "temperature", "top_p", "top_k", "seed", "logit_bias"),
            *("presence_penalty", "frequency_penalty", "stop_sequences", "parallel_tool_calls"),
            *("timeout", "max_retries", "extra_headers", "extra_body", "service_tier"),
        }
    )

    def __init__(
        self,
        grok: Grok,
        *,
        settings: ModelSettings | None = None,
        tool_timeout: float = DEFAULT_TOOL_TIMEOUT,
        on_result: OnResult = None,
    ) -> None:
        self._bridge = Bridge(grok, tool_timeout, on_result)
        super().__init__(settings=settings, profile=_PROFILE)

    # The base class compares only the model settings.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def model_name(self) -> str:
        return self._bridge.model_name

    @property
    def system(self) -> str:
        return AGENT_NAME

    async def __aenter__(self) -> Self:
        await self._bridge.enter()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._bridge.exit()

    async def request(
        self,
        messages: list[types.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> types.ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        request = await self._build_request(messages, settings or {}, parameters)
        with _translate_errors(self.model_name):
            response = await self._bridge.get_response(request)
        return _convert_response(response)

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[types.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        request = await self._build_request(messages, settings or {}, parameters)
        events = self._bridge.stream_response(request)
        # An error before the first event is raised here, where `FallbackModel` handles it.
        with _translate_errors(self.model_name):
            first_event = await anext(events)
        stream = _GrokStreamedResponse(parameters, first_event, events, self.model_name)
        try:
            yield stream
        finally:
            await stream.close_stream()

    async def _build_request(
        self,
        messages: list[types.ModelMessage],
        settings: ModelSettings,
        parameters: ModelRequestParameters,
    ) -> ChatRequest:
        check_allow_model_requests()
        instructions = [
            part.content for part in self._get_instruction_parts(messages, parameters) or ()
        ]
        tools, requires_call = _select_tools(settings, parameters)
        if parameters.output_tools and not parameters.allow_text_output:
            names = ", ".join(tool.name for tool in parameters.output_tools)
            instructions.append(f"Give your final result by calling one of these tools: {names}.")
        schema = None
        if parameters.output_mode == "native" and (output := parameters.output_object):
            description = {"description": output.description} if output.description else {}
            schema = output.json_schema | description
        return ChatRequest(
            messages=[ChatMessage("system", instructions), *await convert_messages(messages)],
            tools=tools,
            requires_call=requires_call,
            schema=schema,
            settings={"effort": effort} if isinstance(effort := parameters.thinking, str) else {},
        )


@dataclass
class _GrokStreamedResponse(StreamedResponse):
    _first_event: ChatEvent
    _events: AsyncGenerator[ChatEvent]
    _model_name: str
    _timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))
    _tool_names: dict[str, str] = field(default_factory=dict)
    _read_scope: anyio.CancelScope | None = None

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def provider_name(self) -> str:
        return AGENT_NAME

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._timestamp

    async def close_stream(self) -> None:
        if self._read_scope:  # Another task is waiting for an event.
            self._read_scope.cancel()
        else:
            await self._events.aclose()

    async def _get_event_iterator(self) -> AsyncIterator[types.ModelResponseStreamEvent]:
        self._usage = convert_usage(None)
        event: ChatEvent | None = self._first_event
        while event is not None:
            for converted in self._convert_event(event):
                yield converted
            event = None
            try:
                with _translate_errors(self.model_name), anyio.CancelScope() as self._read_scope:
                    event = await anext(self._events, None)
            finally:
                self._read_scope = None

    def _convert_event(self, event: ChatEvent) -> Iterator[types.ModelResponseStreamEvent]:
        manager, parts = self._parts_manager, list[types.ModelResponsePart]()
        match event:
            case Text(text):
                yield from manager.handle_text_delta(vendor_part_id=None, content=text)
            case Thought(text):
                yield from manager.handle_thinking_delta(vendor_part_id=None, content=text)
            case ToolCall(call_id, name, arguments):
                self._tool_names[call_id] = name
                parts.append(
                    types.NativeToolCallPart(name, arguments, call_id, provider_name=AGENT_NAME)
                )
            case ToolResult(call_id, output, failed) if call_id in self._tool_names:
                parts.append(
                    types.NativeToolReturnPart(
                        self._tool_names[call_id],
                        output,
                        call_id,
                        outcome="failed" if failed else "success",
                        provider_name=AGENT_NAME,
                    )
                )
            case ChatResponse():
                response = _convert_response(event)
                self._usage, self._model_name = response.usage, event.model_name
                self.finish_reason = response.finish_reason
                self.provider_details = response.provider_details
                parts += response.parts
        for part in parts:
            yield manager.handle_part(vendor_part_id=None, part=part)


def _select_tools(
    settings: ModelSettings, parameters: ModelRequestParameters
) -> tuple[list[ToolSpec], bool]:
    """Return the tools that `tool_choice` permits, and whether it requires a call."""
    function_tools, output_tools = parameters.declared_function_tools, parameters.output_tools
    match choice := settings.get("tool_choice"):
        case "none" | []:
            tools = output_tools
        case list():
            tools = [tool for tool in function_tools + output_tools if tool.name in choice]
        case ToolOrOutput(function_tools=names):
            tools = [tool for tool in function_tools if tool.name in names] + output_tools
        case _:
            tools = function_tools + output_tools
    specs = [
        ToolSpec(tool.name, tool.description or "", tool.parameters_json_schema) for tool in tools
    ]
    return specs, choice == "required" or (isinstance(choice, list) and bool(choice))


def _convert_response(response: ChatResponse) -> types.ModelResponse:
    calls = [types.ToolCallPart(call.name, call.arguments, call.id) for call in response.calls]
    return types.ModelResponse(
        [types.TextPart(response.text), *calls] if response.text else calls,
        usage=convert_usage(response.result),
        model_name=response.model_name,
        provider_name=AGENT_NAME,
        provider_details={"session_id": response.result.session_id} if response.result else None,
        finish_reason="tool_call" if calls else "stop",
    )


@contextlib.contextmanager
def _translate_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except StreamDivergedError as error:
        raise exceptions.ModelConnectionError(model_name, str(error), in_stream=True) from error
    except RunError as error:
        kind = error.result.error.kind if error.result.error else "other"
        if kind == "refusal":
            raise exceptions.ContentFilterError(str(error)) from error
        error_type = _ERROR_TYPES.get(kind, exceptions.ModelAPIError)
        raise error_type(model_name, str(error), provider_error_code=kind) from error
