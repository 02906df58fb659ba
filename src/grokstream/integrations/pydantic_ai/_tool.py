"""Grok Build as a tool of a pydantic-ai agent."""

from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic_ai import CapabilityEvent, CustomEvent, RunContext, Tool, ToolFailed, UserError

from grokstream import Event, RunResult

from .._shared import OnResult
from .._tool import DEFAULT_DESCRIPTION, DEFAULT_NAME, Delegate, Runner
from ._usage import convert_usage


@dataclass(kw_only=True, repr=False)
class _Progress:
    fields: dict[str, Any]
    """The event as built-in types, which pydantic can serialize."""

    @property
    def event(self) -> Event:
        """The event itself."""
        event: Event = msgspec.convert(self.fields, Event)
        return event


@dataclass(kw_only=True)
class GrokProgress(_Progress, CustomEvent):
    """An event of the delegated run, in the agent's event stream."""


@dataclass(kw_only=True)
class GrokCapabilityProgress(_Progress, CapabilityEvent, namespace="grokstream", name="progress"):
    """Replaces `GrokProgress` for a tool of a capability that may not emit a `CustomEvent`."""


def grok_tool(
    grok: Runner,
    *,
    name: str = DEFAULT_NAME,
    description: str = DEFAULT_DESCRIPTION,
    schema: Any = None,
    persist_session: bool = False,
    on_result: OnResult = None,
) -> Tool[Any]:
    """Return a tool whose only argument is the prompt. A failed run is a `ToolFailed`.

    Args:
        grok: A `Grok`, a warm agent or one of its conversations.
        name: The tool's name, for the calling model.
        description: The tool's description, for the calling model.
        schema: As for `Grok.run`. The calling model receives the validated value as JSON.
        persist_session: Whether the calls of one agent run continue one session.
        on_result: Called with the `RunResult` of each run, and awaited if it is async.
    """
    delegate = Delegate(grok, ToolFailed, schema, persist_session, on_result)

    async def run_prompt(context: RunContext[Any], prompt: str) -> str:
        async def record_usage(result: RunResult[Any]) -> None:
            context.usage.incr(convert_usage(result))

        async def emit_progress(event: Event) -> None:
            fields = msgspec.to_builtins(event)
            try:
                await context.emit(GrokProgress(fields=fields))
            except UserError:  # No public attribute says which event family the owner may emit.
                await context.emit(GrokCapabilityProgress(fields=fields))

        session = delegate.get_session(context.usage, context.run_id)
        return await delegate.run_prompt(prompt, session, record_usage, emit_progress)

    return Tool(run_prompt, name=name, description=delegate.extend_description(description))
