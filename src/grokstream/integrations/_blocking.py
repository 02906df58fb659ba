"""The event loop for synchronous calls. Their state, such as a suspended turn, outlives a call."""

import atexit
import functools
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from anyio.from_thread import BlockingPortal, start_blocking_portal

_portal_lock = threading.Lock()


def call_blocking[*Args, T](function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Return `await function(*args)`. An exception in this thread, as from Ctrl-C, cancels it."""
    with _portal_lock:
        portal = _start_portal(os.getpid())
    future = portal.start_task_soon(function, *args)
    try:
        return future.result()
    finally:
        future.cancel()


def iterate_blocking[T](generator: AsyncGenerator[T]) -> Iterator[T]:
    """Yield the items of `generator`, none of which may be `None`, and then close it."""
    try:
        while (item := call_blocking(anext, generator, None)) is not None:
            yield item
    finally:
        # A running generator was cancelled by `call_blocking`, and the loop closes all at exit.
        if inspect.getasyncgenstate(generator) == inspect.AGEN_SUSPENDED:
            call_blocking(generator.aclose)


@functools.cache
def _start_portal(process_id: int) -> BlockingPortal:
    """The cache's key is `process_id`, because a forked child does not inherit the thread."""
    manager = start_blocking_portal()
    atexit.register(lambda: os.getpid() == process_id and manager.__exit__(None, None, None))
    return manager.__enter__()
