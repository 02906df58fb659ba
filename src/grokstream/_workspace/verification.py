"""One run of the `verify` check, and the prompt that reports its failure to the agent."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from .._process.context import ExecutionContext
from .._types.errors import GrokError
from .._types.events import Verification
from .executor import MAX_OUTPUT_SIZE, run_command

_log = logging.getLogger("grokstream")


async def run_check(
    context: ExecutionContext, attempt_count: int, invoke: Callable[..., Awaitable[Any]]
) -> Verification:
    """Run `verify`. A function is called through `invoke`.

    Raises:
        GrokError: The check could not start, or the function raised.
    """
    check = context.settings.verify
    if isinstance(check, str):
        result = await run_command(context, check, timeout=context.settings.idle_timeout)
        if not result.started:
            raise GrokError(f"`verify` could not start: {result.output.strip()}")
        note = "\nThe check exceeded `idle_timeout`, and was stopped." if result.timed_out else ""
        passed, output = result.exit_code == 0, result.output + note
    else:
        try:
            reason = await invoke(check, Path(context.cwd))
        except Exception as error:
            _log.exception("`verify` raised")
            raise GrokError(f"`verify` raised {error!r}") from error
        if not isinstance(reason, bool | str):
            raise GrokError(f"`verify` must return a bool or a str, not {type(reason).__name__}")
        passed, output = reason is True, reason if isinstance(reason, str) else ""
    output = output[-MAX_OUTPUT_SIZE:].encode(errors="replace").decode()
    return Verification(passed, attempt_count, context.redact(output))


def build_feedback_prompt(context: ExecutionContext, verification: Verification) -> str:
    check = context.settings.verify
    name = f"The check `{check}`" if isinstance(check, str) else "The check"
    output = f" The end of its output:\n\n{verification.output}" if verification.output else ""
    return f"{name} failed on your changes. Fix the cause, and do not weaken the check.{output}"
