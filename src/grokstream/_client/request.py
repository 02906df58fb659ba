"""What one run is asked to do, validated before anything starts."""

from typing import Any

from .._engines.attachments import build_attachment_blocks
from .._engines.base import TurnRequest
from .._engines.prompt import check_prompt
from .._process.context import ExecutionContext
from .._protocol.schema import Schema
from .._types.arguments import check_type
from .._types.changes import Changes
from .._types.settings import Settings
from .options import TurnOptions


def build_turn_request(
    context: ExecutionContext, prompt: str, schema: Any, options: TurnOptions, *, has_consumer: bool
) -> TurnRequest:
    """`has_consumer` is false if the caller receives no events."""
    check_prompt(prompt)
    is_observed = context.settings.observer is not None
    return TurnRequest(
        prompt=prompt,
        attachment_blocks=build_attachment_blocks(options.get("attachments", ()), context.cwd),
        schema=schema if isinstance(schema, Schema | None) else Schema(schema),
        timeout=context.settings.timeout,
        activity=is_observed or (has_consumer and options.get("activity", False)),
        merge_text=not has_consumer or options.get("merge_text", False),
        has_listener=is_observed or has_consumer,
    )


def check_initial_changes(settings: Settings, initial_changes: Changes | None) -> None:
    check_type("initial_changes", initial_changes, Changes | None, "a Changes")
    if initial_changes is not None and not settings.worktree:
        raise ValueError("`initial_changes` needs `worktree=True`")
