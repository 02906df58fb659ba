"""Running commands through the `executor` setting."""

from dataclasses import dataclass

import anyio
import anyio.to_thread

from .._process.context import ExecutionContext
from .._types.errors import GrokError
from .._types.settings import Bubblewrap
from .bubblewrap import BubblewrapExecutor, find_bubblewrap
from .command import CommandExecutor, FunctionExecutor

MAX_OUTPUT_SIZE = 16 * 1024
_NOT_STARTED_CODES = (126, 127)


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    """The exit code, or minus the signal number. `None` after a timeout or an executor failure."""
    output: str
    """The last 16 KiB of stdout and stderr."""
    timed_out: bool
    started: bool
    """False if the executor failed, or the shell could not find or execute a program."""


async def check_executor(context: ExecutionContext) -> None:
    """Raise `GrokError` unless the executor can enforce the settings on this machine."""
    executor = context.settings.executor
    if isinstance(executor, Bubblewrap):
        await anyio.to_thread.run_sync(find_bubblewrap, context, executor)
    elif context.settings.protected_paths:
        raise GrokError(
            "`protected_paths` cannot be enforced when `executor` is a function. Use "
            "`Bubblewrap`, or remove `protected_paths` and protect them in the function's argv."
        )


def create_executor(context: ExecutionContext, log_directory: str | None = None) -> CommandExecutor:
    """Return an executor for one session, whose commands may read `log_directory`."""
    executor = context.settings.executor
    if isinstance(executor, Bubblewrap):
        return BubblewrapExecutor(context, executor, log_directory)
    return FunctionExecutor(context, executor)


async def run_command(
    context: ExecutionContext, command: str, *, timeout: float | None
) -> CommandResult:
    """Run one command in an executor of its own. No process outlives the call."""
    output = bytearray()

    def append_output(data: bytes) -> None:
        output.extend(data)
        del output[:-MAX_OUTPUT_SIZE]

    exit_code, started = None, True
    executor = create_executor(context)
    try:
        with anyio.move_on_after(timeout) as scope:
            exit_code = await executor.run_command(command, append_output)
            started = exit_code not in _NOT_STARTED_CODES
    except GrokError as error:
        append_output(str(error).encode(errors="replace"))
        started = False
    finally:
        await executor.aclose()
    return CommandResult(
        exit_code, output.decode(errors="replace"), scope.cancelled_caught, started
    )
