"""Waiting for a pipe to become readable. With one line per read, this dominates an event's cost."""

import contextlib
import sys
from collections.abc import Awaitable, Callable
from functools import partial
lazy import asyncio

import anyio


class ReadWaiter:
    """`await waiter.wait_readable()` returns when `fd` is readable.

    `anyio.wait_readable` registers and unregisters `fd` with asyncio on every call, which costs
    more than decoding a line. Here `fd` stays registered for as long as a task keeps reading.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._future: asyncio.Future[None] | None = None
        self.wait_readable: Callable[[], Awaitable[None]] = partial(anyio.wait_readable, fd)
        self._token = anyio.lowlevel.current_token()
        loop = self._token.native_token
        if "asyncio" in sys.modules and isinstance(loop, asyncio.AbstractEventLoop):
            self._loop = loop
            self.wait_readable = self._create_future

    def unregister_then_call(self, callback: Callable[[], object]) -> None:
        """Unregister `fd`, then call `callback`, which may close it. Safe from any thread."""
        if self._future is not None and not self._loop.is_closed():
            if self._is_in_loop_thread():
                self._unregister_fd()
            else:
                with contextlib.suppress(anyio.RunFinishedError):
                    self._token.try_run_sync_soon(self.unregister_then_call, callback)
                    return
        callback()

    def _is_in_loop_thread(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def _create_future(self) -> asyncio.Future[None]:
        if self._future is None:
            self._loop.add_reader(self._fd, self._resolve_future)
        self._future = self._loop.create_future()
        return self._future

    def _resolve_future(self) -> None:
        if self._future is None or self._future.done():
            self._unregister_fd()  # no task is reading, so the loop would spin
        else:
            self._future.set_result(None)

    def _unregister_fd(self) -> None:
        self._loop.remove_reader(self._fd)
        self._future = None
