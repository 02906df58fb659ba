"""The one place that calls user callbacks."""

import functools
from collections.abc import Callable
from typing import Any
lazy import asyncio
lazy import inspect

import anyio


async def invoke_callback(callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async callback, or call a sync one in a worker thread, in the caller's context.

    `SystemExit`, and a cancellation that is not the caller's, are raised as `RuntimeError`, so that
    a callback can end neither the host process nor other sessions.
    """
    try:
        return await _await_result(functools.partial(callback, *args, **kwargs))
    except* SystemExit as group:
        error = group.exceptions[0]
        raise RuntimeError(f"The callback raised {error!r}") from error


async def _await_result(call: Callable[[], Any]) -> Any:
    try:
        if inspect.iscoroutinefunction(call):
            return await call()
        # A callback that waits for a person must not occupy a slot of the default limiter.
        limiter = anyio.CapacityLimiter(1)
        # trio rejects a coroutine as the result of a thread, so the result is wrapped in a list.
        [value] = await anyio.to_thread.run_sync(
            lambda: [call()], abandon_on_cancel=True, limiter=limiter
        )
        return await value if inspect.isawaitable(value) else value
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("The callback awaited a task or future that was cancelled") from error
