"""Tasks that belong to the event loop and not to a caller's task group.

A stream is an iterator that its consumer may drop at any time, so there is no block in which to
hold a task group open. Both event loops cancel these tasks when they shut down.
"""

import contextvars
import logging
import sys
from collections.abc import Awaitable, Callable
lazy import asyncio

import anyio
lazy import trio

_log = logging.getLogger("grokstream")
_MAX_CANCELLATION_DELAY = 0.1
_running_tasks: set[object] = set()  # asyncio references its tasks weakly.


def start_background_task[*Args](
    function: Callable[[*Args], Awaitable[object]],
    *args: *Args,
    context: contextvars.Context | None = None,
) -> None:
    """Run `function(*args)` in a copy of `context`, by default the current one.

    No cancel scope of the caller applies to the task, so its owner must make it return.
    """

    async def run_task() -> None:
        try:
            await function(*args)
        except Exception:  # trio would end the whole program.
            _log.exception("The background task %r failed", function)

    context = contextvars.copy_context() if context is None else context.copy()
    loop = anyio.lowlevel.current_token().native_token
    if hasattr(loop, "run_sync_soon"):
        trio.lowlevel.spawn_system_task(run_task, name="grokstream", context=context)
    else:
        task = asyncio.create_task(run_task(), name="grokstream", context=context)
        _running_tasks.add(task)
        task.add_done_callback(_running_tasks.discard)


async def wait_for_cleanup(
    wait: Callable[[], Awaitable[object]], timeout: float | None = 6
) -> None:
    """Wait for a clean-up that continues without the caller.

    A cancellation is delayed by 0.1 s at most, so the clean-up is usually complete when it
    arrives. asyncio delivers one only once, so it is recognized as the exception being handled.
    """
    exception = sys.exception()
    if isinstance(exception, GeneratorExit):  # It forbids an await.
        return
    with anyio.move_on_after(_MAX_CANCELLATION_DELAY, shield=True) as scope:
        await wait()
    if scope.cancelled_caught and isinstance(exception, Exception | None):
        with anyio.move_on_after(timeout):
            await wait()
