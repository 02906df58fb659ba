"""The stream of a run's events."""

import weakref
from collections.abc import AsyncGenerator, Iterator
from types import TracebackType
from typing import Any, Self

from .._protocol import failures
from .._types.errors import GrokError
from .._types.events import Event
from .._types.result import RunResult
from .run import Run


# Not a native async generator: trio warns about any that is dropped unfinished.
class Stream[T = Any](AsyncGenerator[Event]):
    """The events of one run, as they happen.

    The run starts on `async with`, or else at the first event asked for. It is stopped when the
    block is left, on `aclose()`, and when the last reference to the stream is dropped.
    """

    def __init__(self, run: Run, check: bool) -> None:
        self._run = run
        self._check = check
        self._events: Iterator[Event] = iter(())
        self._is_reading = False
        weakref.finalize(self, run.close)

    @property
    def session_id(self) -> str:
        """The run's session, known before it starts."""
        return self._run.session.id

    @property
    def result(self) -> RunResult[T]:
        """The result, once the stream has ended or been closed. Until then it raises."""
        if self._run.result is None:
            raise GrokError("There is no result yet: read the stream to its end, or close it")
        return self._run.result

    def arrived(self) -> list[Event]:
        """Take the events that have already been read, without waiting for more.

        With `[event, *stream.arrived()]`, a consumer that pays for each write can send a batch.
        """
        return list(self._events)

    async def __anext__(self) -> Event:
        for event in self._events:  # The common case, so it does nothing else.
            return event
        if self._is_reading:
            raise RuntimeError("Another task is already waiting for this stream's next event")
        run, self._is_reading = self._run, True
        try:
            while run.result is None:
                self._events = iter(await run.read())
                for event in self._events:
                    return event
        except BaseException:
            self._check = False
            raise
        finally:
            self._is_reading = False
        check, self._check = self._check, False
        if check and not run.result.ok:
            raise failures.create_run_error(run.result)
        raise StopAsyncIteration

    async def asend(self, value: None, /) -> Event:
        return await self.__anext__()

    async def athrow(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Event:
        await self.aclose()
        raise value if isinstance(value, BaseException) else kind

    async def aclose(self) -> None:
        """Stop the run if it has not ended, and wait until its processes are gone."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        await self._run.start()
        return self

    async def __aexit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._events, self._check = iter(()), False
        await self._run.stop()
