"""Grok Build as a LangChain chat model."""

import contextlib
import hashlib
import json
import warnings
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from langchain_core import exceptions
from langchain_core.language_models import (
    BaseChatModel,
    LanguageModelInput,
    ModelProfile,
)
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.output_parsers import PydanticOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import Field, GetPydanticSchema, PrivateAttr
from pydantic_core import core_schema

from grokstream import Grok, RunError, RunResult, Text, Thought, ToolCall

from .._blocking import call_blocking, iterate_blocking
from .._model.bridge import DEFAULT_TOOL_TIMEOUT, Bridge, ChatResponse
from .._model.request import ChatRequest, ToolSpec
from .._model.text import StreamDivergedError
from .._shared import AGENT_NAME
from ._messages import convert_message
from ._usage import convert_usage

_NO_VALIDATION = GetPydanticSchema(lambda *_: core_schema.any_schema())
_ERROR_TYPES = {
    "auth": exceptions.ModelAuthenticationError,
    "rate_limit": exceptions.ModelRateLimitError,
    "server": exceptions.ModelAPIError,
    "config": exceptions.ModelInvalidRequestError,
    "context_length": exceptions.ContextOverflowError,
    "refusal": exceptions.ModelRefusalError,
    "timeout": exceptions.ModelTimeoutError,
}


class ChatGrokBuild(BaseChatModel):
    """A chat model that runs each request in Grok Build.

    Inside `async with`, its async calls share one warm CLI. Inside `with`, its sync calls do.
    LangChain runs the bound tools. Grok Build runs its own, under the `permissions` of `grok`.
    A call accepts `model` and `effort`. Other model parameters, such as `temperature` and `stop`,
    cannot be applied and cause a `UserWarning`.

    Attributes:
        grok: The settings. Leading system messages are appended to its `rules`.
        tool_timeout: Seconds for which a turn waits for the result of a bound tool. A later result
            still reaches the model, in a new session with the whole history.
        on_result: Called with the `RunResult` of each turn, and awaited if it is async.
    """

    grok: Annotated[Grok, _NO_VALIDATION] = Field(default_factory=Grok, exclude=True, frozen=True)
    tool_timeout: float = Field(default=DEFAULT_TOOL_TIMEOUT, frozen=True)
    on_result: Callable[[RunResult[Any]], object] | None = Field(None, exclude=True, frozen=True)
    streaming: bool = False
    _bridge: Bridge = PrivateAttr()

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._bridge = Bridge(self.grok, self.tool_timeout, self.on_result)
        _warn_unsupported(
            {name: fields[name] for name in fields.keys() - type(self).model_fields.keys()}
        )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy shares the sessions and the warm CLI, unless `update` changes their settings."""
        copy = super().model_copy(update=update, deep=deep)
        if {"grok", "tool_timeout", "on_result"}.intersection(update or ()):
            copy._bridge = Bridge(copy.grok, copy.tool_timeout, copy.on_result)
        return copy

    async def __aenter__(self) -> Self:
        await self._bridge.enter()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._bridge.exit()

    def __enter__(self) -> Self:
        return call_blocking(self.__aenter__)

    def __exit__(self, *exception_info: object) -> None:
        call_blocking(self._bridge.exit)

    @property
    def model_name(self) -> str:
        return self._bridge.model_name

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | dict[str, Any] | bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer `tools`. If `tool_choice` requires a call and the model makes none, that fails."""
        definitions = list(map(convert_to_openai_tool, tools))
        _select_tools(definitions, tool_choice)
        kwargs.pop("strict", None)  # The framework validates the arguments.
        return self.bind(tools=definitions, tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """Return values of `schema`. Every `method` uses the CLI's strict JSON Schema output."""
        if unknown_names := sorted(kwargs.keys() - {"method", "strict"}):
            raise ValueError(f"`with_structured_output` got unknown arguments: {unknown_names}")
        model = self.bind(
            response_format={
                "type": "json_schema",
                "json_schema": {"schema": _convert_schema(schema)},
            },
            ls_structured_output_format={"kwargs": {"method": "json_schema"}, "schema": schema},
        )

        def parse_output(message: BaseMessage) -> Any:
            if reason := message.response_metadata.get("schema_error"):
                raise exceptions.OutputParserException(reason, llm_output=message.text)
            if isinstance(schema, type) and is_basemodel_subclass(schema):
                return PydanticOutputParser[Any](pydantic_object=schema).parse(message.text)
            return json.loads(message.text)

        def parse_with_raw(message: BaseMessage) -> dict[str, Any]:
            try:
                return {"raw": message, "parsed": parse_output(message), "parsing_error": None}
            except exceptions.OutputParserException as error:
                return {"raw": message, "parsed": None, "parsing_error": error}

        return model | (parse_with_raw if include_raw else parse_output)

    @property
    def _llm_type(self) -> str:
        return AGENT_NAME

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """These form the key of LangChain's response cache, and are sent to tracers."""
        digest = hashlib.sha256(repr(self.grok).encode(errors="replace")).hexdigest()
        return {"model_name": self.model_name, "settings_digest": digest}

    def _resolve_model_profile(self) -> ModelProfile:
        return ModelProfile(
            image_inputs=True,
            image_url_inputs=False,
            image_tool_message=True,
            tool_calling=True,
            tool_choice=True,
            structured_output=True,
        )

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return call_blocking(self._get_result, _build_request(messages, stop=stop, **kwargs))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return await self._get_result(_build_request(messages, stop=stop, **kwargs))

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        return iterate_blocking(self._astream(messages, stop, **kwargs))

    def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncGenerator[ChatGenerationChunk]:
        return self._stream_chunks(_build_request(messages, stop=stop, **kwargs))

    async def _get_result(self, request: ChatRequest) -> ChatResult:
        with _translate_errors():
            response = await self._bridge.get_response(request)
        message = message_chunk_to_message(_convert_response(response))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _stream_chunks(self, request: ChatRequest) -> AsyncGenerator[ChatGenerationChunk]:
        has_text, separator = False, ""
        async with contextlib.aclosing(self._bridge.stream_response(request)) as events:
            with _translate_errors():
                async for event in events:
                    match event:
                        case Text(text):
                            yield ChatGenerationChunk(
                                message=AIMessageChunk(content=separator + text)
                            )
                            has_text, separator = True, ""
                        case Thought(text):
                            fields = {"reasoning_content": text}
                            chunk = AIMessageChunk(content="", additional_kwargs=fields)
                            yield ChatGenerationChunk(message=chunk)
                        case ToolCall() if has_text:  # One of Grok Build's tools ends a message.
                            separator = "\n\n"
                        case ChatResponse():
                            yield ChatGenerationChunk(message=_convert_response(event))


def _build_request(
    messages: list[BaseMessage],
    *,
    tools: Sequence[dict[str, Any]] = (),
    tool_choice: Any = None,
    response_format: dict[str, Any] | None = None,
    model: str | None = None,
    effort: str | None = None,
    stream: bool | None = None,
    **unsupported: Any,
) -> ChatRequest:
    _warn_unsupported(unsupported)
    match response_format:
        case None:
            schema = None
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case _:
            raise ValueError('`response_format` must have the type "json_schema" or "json_object"')
    specs, requires_call = _select_tools(tools, tool_choice)
    return ChatRequest(
        messages=list(map(convert_message, messages)),
        tools=specs,
        requires_call=requires_call,
        schema=schema,
        settings={name: value for name, value in [("model", model), ("effort", effort)] if value},
    )


def _select_tools(
    definitions: Sequence[dict[str, Any]], choice: Any
) -> tuple[list[ToolSpec], bool]:
    """Return the tools that `choice` permits, and whether it requires a call."""
    specs = []
    for definition in definitions:
        if (function := definition.get("function")) is None:
            raise ValueError(f"`tools` can contain only function tools, not {definition!r}")
        description, parameters = function.get("description", ""), function.get("parameters", {})
        specs.append(ToolSpec(function["name"], description, parameters))
    match choice:
        case None | False | "auto":
            return specs, False
        case "none":
            return [], False
        case True | "any" | "required":
            selected = specs
        case {"function": {"name": name}} | name:
            selected = [spec for spec in specs if spec.name == name]
    if not selected:
        raise ValueError(f"`tool_choice` is {choice!r}, which selects none of the `tools`")
    return selected, True


def _convert_schema(schema: dict[str, Any] | type) -> dict[str, Any]:
    """A dict is a JSON Schema, or a tool definition that contains one."""
    match schema:
        case (
            {"function": {"parameters": dict(json_schema)}}
            | {"name": str(), "parameters": dict(json_schema)}
            | {"name": str(), "input_schema": dict(json_schema)}
            | {"name": str(), "schema": dict(json_schema)}
            | dict(json_schema)
        ):
            return json_schema
    return convert_to_json_schema(schema)


def _convert_response(response: ChatResponse) -> AIMessageChunk:
    result = response.result
    metadata = {
        "model_name": response.model_name,
        "finish_reason": "stop" if result else "tool_calls",
        "session_id": result and result.session_id,
        "schema_error": result and result.error and result.error.message,
    }
    return AIMessageChunk(
        content=response.text,
        tool_call_chunks=[
            tool_call_chunk(
                name=call.name, args=json.dumps(call.arguments), id=call.id, index=index
            )
            for index, call in enumerate(response.calls)
        ],
        usage_metadata=convert_usage(result.usage if result else None),
        response_metadata={name: value for name, value in metadata.items() if value},
        chunk_position="last",
    )


def _warn_unsupported(parameters: dict[str, Any]) -> None:
    if names := sorted(name for name, value in parameters.items() if value not in (None, [])):
        message = f"ChatGrokBuild ignores {', '.join(names)}: the CLI builds the model request."
        warnings.warn(message, stacklevel=3)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except StreamDivergedError as error:
        raise exceptions.ModelConnectionError(str(error)) from error
    except RunError as error:
        kind = error.result.error.kind if error.result.error else "other"
        raise _ERROR_TYPES.get(kind, exceptions.ModelError)(str(error)) from error
