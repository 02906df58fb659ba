"""The lifecycle that every run has: start, read, and then conclude or stop."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import anyio

from .._engines.base import Turn, TurnRequest
from .._process.tasks import wait_for_cleanup
from .._protocol import failures
from .._protocol.reducer import Reducer
from .._sessions.session import Session
from .._types.events import ACTIVITY_TYPES, Error, Event
from .._types.result import Observer, RunResult
from .options import OnEvent

_log = logging.getLogger("grokstream")


class Run(ABC):
    """
    Args:
        activity: Whether the consumer receives the activity events. An observer always does.

    Attributes:
        result: Set once the run has ended.
    """

    _stop_timeout: float | None = 6

    def __init__(self, session: Session, request: TurnRequest, activity: bool) -> None:
        self.session = session
        self.request = request
        self.result: RunResult | None = None
        self._hides_activity = request.activity and not activity
        self._settings = session.context.settings
        self._observer: Observer | None = None
        self._is_started = self._is_stopping = False

    @abstractmethod
    def interrupt(self, error: Error = failures.CANCELLED) -> None:
        """Begin to stop the work. `read` continues until the run has its partial result."""

    @abstractmethod
    async def _start_work(self) -> None: ...

    @abstractmethod
    async def _read_work(self) -> tuple[list[Event], RunResult | None]:
        """Return the next events, and the result if they are the last."""

    @abstractmethod
    async def wait_stopped(self) -> None:
        """Wait until the interrupted work has stopped."""

    @abstractmethod
    def _close_work(self, error: Error) -> RunResult:
        """Stop the work without waiting, from any thread, and return what is known."""

    async def start(self) -> None:
        if self._is_started or self.result:
            return
        self._is_started = True
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if self._settings.observer:
                self._observer = _call_observer(
                    self._settings.observer, self._settings, self.request.prompt
                )
            await self._start_work()
        except BaseException as fault:
            self.close(Error(str(fault)) if isinstance(fault, Exception) else failures.CANCELLED)
            raise

    async def read(self) -> list[Event]:
        """Return the next events, if any. They are the last if `result` is set."""
        if not self._is_started:
            await self.start()
        try:
            events, result = ([], None) if self.result else await self._read_work()
        except BaseException:
            await self.stop()
            raise
        if self._is_stopping or self.result:  # Another task has stopped the run.
            await self.stop()
            return []
        if self._observer:
            self._notify_observer(events)
        if result:
            self._conclude(result)
        if self._hides_activity:
            return [event for event in events if type(event) not in ACTIVITY_TYPES]
        return events

    async def finish(self, on_event: OnEvent = None) -> RunResult:
        """Read the run to its end."""
        try:
            while self.result is None:
                events = await self.read()
                for event in events if on_event else ():
                    if (reply := on_event(event)) is not None and isinstance(reply, Awaitable):  # type: ignore[misc]
                        await reply
        except BaseException:
            await self.stop()
            raise
        return self.result

    async def stop(self) -> None:
        """End the run, unless it has ended, and wait for its processes to exit."""
        if self.result is None:
            self._is_stopping = True
            try:
                if self._is_started:
                    self.interrupt()
                    await wait_for_cleanup(self.wait_stopped, self._stop_timeout)
            finally:
                self.close()

    def close(self, error: Error = failures.CANCELLED) -> None:
        """End the run, unless it has ended. This is safe in any thread and in a finalizer."""
        if self.result is None:
            result = self._close_work(error)
            self._notify_observer([result.error] if result.error else [])
            self._conclude(result)

    def _notify_observer(self, events: list[Event]) -> None:
        remaining = iter(events)
        while self._observer:
            try:
                for event in remaining:
                    self._observer.on_event(event)
                return
            except Exception:
                _log.exception("The observer's `on_event` raised")

    def _conclude(self, result: RunResult) -> None:
        self.result = result
        if self._observer:
            _call_observer(self._observer.on_result, result)


class TurnRun(Run):
    """A run of one turn, which its consumer reads directly."""

    def __init__(self, session: Session, request: TurnRequest, activity: bool, turn: Turn) -> None:
        super().__init__(session, request, activity)
        self._turn = turn
        self._reducer = create_reducer(session, request)

    def interrupt(self, error: Error = failures.CANCELLED) -> None:
        self._turn.interrupt(error)

    async def _start_work(self) -> None:
        await self._turn.start()

    async def _read_work(self) -> tuple[list[Event], RunResult | None]:
        events = self._reducer.feed(await self._turn.read())
        if result := self._reducer.result:
            self.session.record_run_end(result.ok)
        return events, result

    async def wait_stopped(self) -> None:
        await self._turn.wait()

    def _close_work(self, error: Error) -> RunResult:
        if self._reducer.result is None:
            self._reducer.feed(self._turn.close(error))
        assert self._reducer.result is not None
        return self._reducer.result


def create_reducer(session: Session, request: TurnRequest) -> Reducer:
    return Reducer(activity=request.activity, schema=request.schema, redact=session.context.redact)


def _call_observer[*Args, T](function: Callable[[*Args], T], *args: *Args) -> T | None:
    """An observer's exception is logged, and does not affect the run."""
    try:
        return function(*args)
    except Exception:
        _log.exception("The observer raised")
        return None
