"""A run that a background task drives: one in a conversation or a worktree, or with `verify`."""

import contextlib
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

import anyio
import anyio.lowlevel
import msgspec

from .._engines.base import FOLLOW_UP_PREFIX, Turn, TurnRequest
from .._engines.callbacks import invoke_callback
from .._process.tasks import start_background_task
from .._protocol import failures
from .._protocol.records import Outcome
from .._sessions.session import Session
from .._types.budget import find_budget_error
from .._types.changes import Changes
from .._types.errors import GrokError
from .._types.events import Error, Event, SessionId, TextReset, Verification
from .._types.result import RunResult
from .._types.usage import Usage, add_known_usage
from .run import Run, create_reducer
from .workspace import SessionWorkspace
lazy from .._workspace.verification import build_feedback_prompt, run_check

_MAX_BACKLOG_LENGTH = 16 * 1024
_FINAL_EVENT_TYPES = frozenset({SessionId, Usage, Error})


class WorkflowRun(Run):
    """Its turns and checks continue while nobody reads, until the backlog of events is full.

    Args:
        workspace: Gives the run its session, for the duration of the block.
        is_conversation: Whether the session continues after the run.
    """

    _stop_timeout = None  # The changes of a large worktree take time.

    def __init__(
        self,
        session: Session,
        request: TurnRequest,
        activity: bool,
        workspace: Callable[[], AbstractAsyncContextManager[SessionWorkspace]],
        *,
        is_conversation: bool = False,
    ) -> None:
        super().__init__(session, request, activity)
        self._open_workspace = workspace
        self._has_one_turn = not is_conversation and self._settings.verify is None
        self._turn: Turn | None = None
        self._reducer = create_reducer(session, request)
        self._turn_results: list[RunResult] = []
        self._verification: Verification | None = None
        self._changes: Changes | None = None
        self._error: Error | None = None
        self._deadline = math.inf
        self._step_scope: anyio.CancelScope | None = None
        self._backlog: list[Event] = []
        self._has_session_id_event = False
        self._final: RunResult | Exception | None = None
        self._token: anyio.lowlevel.EventLoopToken | None = None
        self._changed = anyio.Event()

    def interrupt(self, error: Error = failures.CANCELLED) -> None:
        self._error = self._error or error
        if self._turn:
            self._turn.interrupt(error)
        if self._step_scope:
            self._step_scope.cancel()
        self._notify_change()

    async def _start_work(self) -> None:
        self._token = anyio.lowlevel.current_token()
        start_background_task(self._drive)
        await self._changed.wait()  # Runs enter a conversation's queue in the order of their start.

    async def wait_for_turn(self) -> Turn | None:
        """Return the current turn, or else the next one. Return `None` if the run has ended."""
        while self._turn is None and self._final is None:
            await self._changed.wait()
        return self._turn

    async def _read_work(self) -> tuple[list[Event], RunResult | None]:
        while not self._backlog and self._final is None:
            await self._changed.wait()
        if isinstance(self._final, Exception):
            self.close(Error(str(self._final)))
            raise self._final
        events, self._backlog = self._backlog, []
        if len(events) >= _MAX_BACKLOG_LENGTH:
            self._notify_change()
        return events, self._final

    async def wait_stopped(self) -> None:
        while self._token and self._final is None:
            await self._changed.wait()

    def _close_work(self, error: Error) -> RunResult:
        if isinstance(self._final, RunResult):
            return self._final
        if self._token:
            with contextlib.suppress(anyio.RunFinishedError):
                self._token.try_run_sync_soon(self.interrupt, error)
        return self._merge_results(error)

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _drive(self) -> None:
        final: RunResult | Exception | None = None
        self._notify_change()
        try:
            # This scope covers the wait for the workspace, and is not cancelled after that.
            with anyio.CancelScope() as self._step_scope:
                if self._error is None:
                    async with self._open_workspace() as workspace:
                        self._step_scope = None
                        await self._work_in(workspace)
        except Exception as fault:
            if self._turn_results:
                self._error = self._error or Error(str(fault))
            else:
                final = fault
        except BaseException:  # The event loop is shutting down, possibly before the check.
            self._error = self._error or failures.CANCELLED
            raise
        finally:
            self._final = final = final or self._merge_results(self._error)
            if isinstance(final, RunResult):
                if self._turn_results:
                    self.session.record_run_end(final.ok)
                has_id = self._has_session_id_event and final.session_id
                session_id = SessionId(self.session.id) if has_id else None
                self._backlog += filter(None, (session_id, final.usage, final.error))
                self.result = self.result and final  # A closed run gains its text and changes.
            self._notify_change()

    async def _work_in(self, workspace: SessionWorkspace) -> None:
        self._deadline = anyio.current_time() + (self.request.timeout or math.inf)
        request = replace(self.request, is_last=self._has_one_turn)
        try:
            while await self._run_turn(workspace, request) and self._settings.verify is not None:
                await self._verify_until_stopped(workspace)
                if (prompt := self._get_next_prompt()) is None:
                    break
                prompt = FOLLOW_UP_PREFIX + prompt
                request = replace(request, prompt=prompt, attachment_blocks=(), is_follow_up=True)
        finally:
            if workspace.worktree:
                self._changes = await workspace.worktree.get_changes()

    async def _run_turn(self, workspace: SessionWorkspace, request: TurnRequest) -> bool:
        """Return whether the turn succeeded."""
        if self._error:
            return False
        timeout = request.timeout and max(self._deadline - anyio.current_time(), 0.001)
        self._turn = turn = workspace.engine_session.create_turn(replace(request, timeout=timeout))
        self._reducer = reducer = create_reducer(self.session, request)
        earlier_text = "".join(result.text for result in self._turn_results)
        self._notify_change()
        try:
            await turn.start()
            while reducer.result is None:
                await self._emit_events(reducer.feed(await turn.read()), earlier_text)
        except BaseException:
            turn.close(failures.CANCELLED)  # `_turn` remains, so the result includes this turn.
            raise
        self._turn = None
        self._turn_results.append(reducer.result)
        return reducer.result.ok

    async def _emit_events(self, events: list[Event], earlier_text: str = "") -> None:
        """The final events of each turn are dropped, because the whole run has its own."""
        event_types = set(map(type, events))
        self._has_session_id_event |= SessionId in event_types
        if TextReset in event_types or event_types & _FINAL_EVENT_TYPES:
            events = [
                TextReset(earlier_text + event.text) if type(event) is TextReset else event
                for event in events
                if type(event) not in _FINAL_EVENT_TYPES
            ]
        self._backlog += events
        self._notify_change()
        while len(self._backlog) >= _MAX_BACKLOG_LENGTH and self._error is None:
            await self._changed.wait()

    async def _verify_until_stopped(self, workspace: SessionWorkspace) -> None:
        await workspace.engine_session.stop_background_tasks()  # They could still change files.
        with anyio.CancelScope(deadline=self._deadline) as self._step_scope:
            if self._error is None:
                await self._verify_files(workspace)
            return
        self._error = self._error or failures.create_timeout_error(self._settings, "timeout")

    async def _verify_files(self, workspace: SessionWorkspace) -> None:
        worktree, attempt_count = workspace.worktree, len(self._turn_results)
        try:
            async with worktree.revert_changes() if worktree else contextlib.nullcontext():
                verification = await run_check(self.session.context, attempt_count, invoke_callback)
        except GrokError as fault:
            self._error = Error(self.session.context.redact(str(fault)), "config")
        else:
            self._verification = verification
            await self._emit_events([verification])

    def _get_next_prompt(self) -> str | None:
        """Return the prompt for another attempt. If there is none, the run has its outcome."""
        verification, settings = self._verification, self._settings
        if self._error or verification is None or verification.passed:
            return None
        if verification.attempt_count >= settings.max_attempts:
            self._error = failures.create_verification_error(verification)
        elif settings.budget:
            self._error = find_budget_error(settings.budget)
        return None if self._error else build_feedback_prompt(self.session.context, verification)

    def _merge_results(self, error: Error | None) -> RunResult:
        """Combine the turns. `error` is the run's own, and that of a failed turn comes first."""
        results = list(self._turn_results)
        if self._turn or not results:
            outcome = Outcome(error=error or failures.CANCELLED)
            results.append(self._reducer.preview_result(outcome))
        last, text = results[-1], "".join(result.text for result in results)
        error = last.error or error
        return msgspec.structs.replace(
            last,
            ok=error is None,
            error=error,
            text=text,
            text_verified=all(result.text_verified for result in results),
            value=None if error else last.value,
            output=text if last.output == last.text else last.output,
            usage=Usage.total(results),
            partial_usage=add_known_usage(result.partial_usage for result in results),
            changes=self._changes,
            verification=self._verification,
        )
