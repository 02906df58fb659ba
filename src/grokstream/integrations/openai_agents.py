"""Grok Build as a tool for the OpenAI Agents SDK."""

import logging
from typing import Any

from grokstream import RunResult, Usage

from ._shared import OnResult, count_input_tokens, needs_extra
from ._tool import DEFAULT_DESCRIPTION, DEFAULT_NAME, Delegate, OnEvent, Runner

with needs_extra("openai-agents"):
    import agents
    from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails

__all__ = ["grok_tool"]

_log = logging.getLogger("grokstream")


class _RunFailedError(agents.AgentsException):
    """A failure whose message is for the calling model."""


def grok_tool(
    grok: Runner,
    *,
    name: str = DEFAULT_NAME,
    description: str = DEFAULT_DESCRIPTION,
    schema: Any = None,
    persist_session: bool = False,
    on_result: OnResult = None,
    on_event: OnEvent = None,
) -> agents.FunctionTool:
    """Return a tool whose only argument is the prompt. A failed run is the SDK's tool error.

    `on_event` is called with each event of a run, activity included, and awaited if it is async.
    The other arguments are those of `grokstream.integrations.pydantic_ai.grok_tool`.
    """
    delegate = Delegate(grok, _RunFailedError, schema, persist_session, on_result)

    async def run_prompt(context: agents.RunContextWrapper[Any], prompt: str) -> str:
        async def record_usage(result: RunResult[Any]) -> None:
            if result.usage:
                context.usage.add(_convert_usage(result.usage))
            else:  # The SDK cannot represent unknown usage.
                _log.warning("The usage of a `%s` run is unknown, so the totals omit it", name)

        # Each call has its own context, and the calls of one run share the usage object.
        session = delegate.get_session(context.usage)
        return await delegate.run_prompt(prompt, session, record_usage, on_event)

    return agents.function_tool(
        run_prompt,
        name_override=name,
        description_override=delegate.extend_description(description),
        failure_error_function=_format_error,
    )


def _format_error(context: agents.RunContextWrapper[Any], error: Exception) -> str:
    """Return the model's error message. The SDK's default omits why the run failed."""
    if not isinstance(error, agents.AgentsException):  # A missing CLI is the developer's concern.
        raise error
    message = agents.default_tool_error_function(context, error)
    return f"{message} {error}" if isinstance(error, _RunFailedError) else message


def _convert_usage(usage: Usage) -> agents.Usage:
    return agents.Usage(
        input_tokens=count_input_tokens(usage),
        input_tokens_details=InputTokensDetails(
            cached_tokens=usage.cache_read_input_tokens,
            cache_write_tokens=usage.cache_creation_input_tokens,
        ),
        output_tokens=usage.output_tokens,
        output_tokens_details=OutputTokensDetails(reasoning_tokens=usage.reasoning_tokens or 0),
        total_tokens=usage.total_tokens,
    )
