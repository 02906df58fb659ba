"""Grok Build as a tool for LangChain and LangGraph."""

from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import adispatch_custom_event
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import get_async_callback_manager_for_config
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.config import get_stream_writer
from langgraph.constants import TAG_NOSTREAM

from grokstream import Event, Grok, RunResult

from .._blocking import call_blocking
from .._shared import AGENT_NAME, OnResult, get_reported_model
from .._tool import DEFAULT_DESCRIPTION, DEFAULT_NAME, Delegate, Runner
from ._usage import convert_usage


def grok_tool(
    grok: Runner,
    *,
    name: str = DEFAULT_NAME,
    description: str = DEFAULT_DESCRIPTION,
    schema: Any = None,
    persist_session: bool = False,
    on_result: OnResult = None,
) -> BaseTool:
    """Return a tool whose only argument is the prompt. A failed run is an error `ToolMessage`.

    The arguments are those of `grokstream.integrations.pydantic_ai.grok_tool`. The tool of a warm
    agent or a conversation is async only, because those belong to an event loop.
    """
    delegate = Delegate(grok, ToolException, schema, persist_session, on_result)

    async def run_prompt(prompt: str) -> str:
        writer = _get_graph_writer()

        async def emit_progress(event: Event) -> None:
            if writer:
                writer(event)
            await adispatch_custom_event(name, event)

        session = delegate.get_session(writer)  # Each invocation of a graph has its own writer.
        return await delegate.run_prompt(prompt, session, _record_usage, emit_progress)

    def run_prompt_sync(prompt: str) -> str:
        if not isinstance(grok, Grok):
            raise TypeError(f"`{name}` uses a warm agent, so it needs `ainvoke` and not `invoke`")
        return call_blocking(run_prompt, prompt)

    return StructuredTool.from_function(
        func=run_prompt_sync,
        coroutine=run_prompt,
        name=name,
        description=delegate.extend_description(description),
        handle_tool_error=True,
    )


def _get_graph_writer() -> Callable[[Event], None] | None:
    try:
        return get_stream_writer()
    except KeyError:  # The tool runs outside a graph.
        return None


async def _record_usage(result: RunResult[Any]) -> None:
    """Report the run as a model call, because LangChain counts tokens only at the end of one."""
    model_name = get_reported_model(result.usage) or AGENT_NAME
    message = AIMessage(
        "", usage_metadata=convert_usage(result.usage), response_metadata={"model_name": model_name}
    )
    manager = get_async_callback_manager_for_config(ensure_config())
    manager.add_tags([TAG_NOSTREAM], inherit=False)  # It is not one of the graph's messages.
    (run_manager,) = await manager.on_chat_model_start({"name": model_name}, [[]])
    await run_manager.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))
