"""Blocking calls. Each runs an event loop of its own in a thread, so it works inside another."""

import contextlib
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from types import TracebackType
from typing import Any, Self

lazy from anyio.from_thread import BlockingPortal, start_blocking_portal

from .._types.events import Event
from .._types.result import RunResult
from .stream import Stream


def call_blocking[T](function: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `function`. An exception here, as from Ctrl-C, cancels it."""
    with start_blocking_portal() as portal:
        return portal.call(function)


class SyncStream[T = Any](Iterator[Event]):
    """The blocking form of `Stream`, from `Grok.stream_sync`.

    The run starts on `with`, or else at the first event. It is stopped when the block is left,
    on `close()`, and when the last reference is dropped.
    """

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream
        self._stack = contextlib.ExitStack()
        self._portal: BlockingPortal | None = None
        self._events: Iterator[Event] = iter(())
        self._is_closed = False

    @property
    def session_id(self) -> str:
        """The run's session, known before it starts."""
        return self._stream.session_id

    @property
    def result(self) -> RunResult[T]:
        """The result, once the stream has ended or been closed. Until then it raises."""
        return self._stream.result

    def __next__(self) -> Event:
        for event in self._events:
            return event
        if not self._is_closed and (events := self._call(_read_events)):
            self._events = iter(events)
            return next(self._events)
        self.close()
        raise StopIteration

    def __enter__(self) -> Self:
        self._call(Stream.__aenter__)
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        """Stop the run if it has not ended, and wait until its processes have exited."""
        if not self._is_closed:
            self._get_portal()
            self._is_closed, self._events = True, iter(())
            self._stack.close()

    def _get_portal(self) -> BlockingPortal:
        if self._portal is None:
            self._portal = self._stack.enter_context(start_blocking_portal())
            self._stack.callback(self._portal.call, self._stream.aclose)
            weakref.finalize(
                self, _close_portal, self._stack, self._portal.call(threading.get_ident)
            )
        return self._portal

    def _call[R](self, function: Callable[[Stream[T]], Awaitable[R]]) -> R:
        try:
            return self._get_portal().call(function, self._stream)
        except BaseException:
            self.close()
            raise


def _close_portal(stack: contextlib.ExitStack, loop_thread_id: int) -> None:
    """The garbage collector can call this in the portal's thread, which cannot wait for itself."""
    if threading.get_ident() == loop_thread_id:
        threading.Thread(target=stack.close, name="grokstream finalizer").start()
    else:
        stack.close()


async def _read_events(stream: Stream[Any]) -> list[Event]:
    async for event in stream:
        return [event, *stream.arrived()]
    return []
