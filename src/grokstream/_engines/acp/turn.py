"""One turn over ACP. Background tasks drive and time it, so it ends whatever its consumer does."""

import contextlib
import math

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from ..._process.tasks import start_background_task
from ..._protocol import failures
from ..._protocol.acp.messages import Chunks, Notification
from ..._protocol.acp.responses import parse_error, parse_prompt_response
from ..._protocol.acp.translator import UpdateTranslator
from ..._protocol.framing import Json
from ..._protocol.records import (
    Outcome,
    Record,
    ResponseEnd,
    SubagentResponseEnd,
    TurnEnd,
    UncountedUsage,
)
from ..._sessions.store import create_id
from ..._types.budget import find_budget_error
from ..._types.errors import GrokError
from ..._types.events import Error, ToolProgress
from ..base import TurnRequest
from .interaction import StopHook
from .jsonrpc import JsonRpcError, ProcessExitedError
from .session import AcpSession
from .setup import ConfigError
from .state import TurnState, check_transition
from .steering import Steering

MAX_BACKLOG_SIZE = 16 * 2**20

_OVERFLOW = Error(
    f"The stream's consumer fell more than {MAX_BACKLOG_SIZE >> 20} MiB behind, so its turn was "
    "stopped. Over ACP a single run cannot be paused.",
    "overflow",
)
_USAGE_RECORDS = (ResponseEnd, SubagentResponseEnd, TurnEnd)
_MERGED_READ_SIZE = 256 * 1024  # Chunks accumulate to this size if nobody receives events.
_CANCEL_INTERVAL = 0.05
_REPORT_TIMEOUT = 1
_CANCEL_TIMEOUT = 30


class AcpTurn:
    def __init__(self, owner: AcpSession, request: TurnRequest) -> None:
        self._owner = owner
        self._request = request
        self._session = owner.session
        self._settings = owner.session.context.settings
        self._state = TurnState.NEW
        self._prompt_id = create_id()
        self._translator = UpdateTranslator(
            self._session.id, self._prompt_id, activity=request.activity
        )
        self._backlog: list[Record] = []
        self._backlog_size = 0
        self._error: Error | None = None
        self._is_usage_complete = False
        self._token: anyio.lowlevel.EventLoopToken | None = None
        self._preparation: anyio.CancelScope | None = None
        self._readable = anyio.Event()
        self._steering = Steering(self._session.id, self._prompt_id)
        self._stopping = anyio.Event()
        self._reported = anyio.Event()
        self._stop_hook = StopHook(self._settings, self.interrupt)

    async def start(self) -> None:
        self._token = anyio.lowlevel.current_token()
        await self._owner.open()
        if self._state is TurnState.NEW:
            self._state = check_transition(self._state, TurnState.PREPARING)
            start_background_task(self._drive)
            start_background_task(self._enforce_timeouts)

    async def read(self) -> list[Record]:
        while not self._backlog:
            self._readable = anyio.Event()
            await self._readable.wait()
        records, self._backlog, self._backlog_size = self._backlog, [], 0
        return records

    def interrupt(self, error: Error, *, is_usage_complete: bool = False) -> None:
        if self._error is None and self._state not in (TurnState.ENDING, TurnState.DONE):
            self._error, self._is_usage_complete = error, is_usage_complete
        self._stopping.set()
        self._steering.close()
        if self._preparation:
            self._preparation.cancel()
        if self._state is TurnState.NEW:
            self._state = check_transition(self._state, TurnState.DONE)
            self._report([Outcome(error=self._error)])
            if self._request.is_last:
                self._owner.close()
        elif self._state is TurnState.PROMPTING:
            self._owner.cancel_work()
        elif self._state is TurnState.PREPARING and self._is_last_in_process():
            self._owner.pool.close()

    async def wait(self) -> None:
        await self._reported.wait()

    async def wait_if_stopping(self) -> None:
        if self._stopping.is_set():
            await self.wait()

    async def steer(self, text: str) -> bool:
        """Add `text` to the turn. Return `False` if it is too late for that."""
        if is_accepted := await self._steering.reserve_text():
            await self._owner.call("_x.ai/interject", text=text)
        return is_accepted

    async def get_continuation(self, params: Json) -> str | None:
        """Answer the Stop hook: return the text with which the agent continues, if any."""
        instruction = None
        if not self._steering.has_unseen_text:
            instruction = await self._stop_hook.get_instruction(params)
        if instruction is None and self._steering.has_unseen_text:
            return "The user has sent another message."
        if instruction is None:
            self._steering.close()
        return instruction

    def close(self, error: Error) -> list[Record]:
        if self._token:
            with contextlib.suppress(anyio.RunFinishedError):
                self._token.try_run_sync_soon(self.interrupt, error)
        # The responses that nobody has read still count towards `partial_usage`.
        records = [record for record in self._backlog if isinstance(record, _USAGE_RECORDS)]
        outcome = self._create_outcome(Outcome(error=self._error or error))
        return [*records, UncountedUsage(), outcome]

    def handle_chunks(self, chunks: Chunks) -> None:
        if self._request.merge_text:
            chunks.texts = ["".join(chunks.texts)]
        is_urgent = self._request.has_listener or self._backlog_size > _MERGED_READ_SIZE
        self._append_records(self._translator.translate_chunks(chunks), chunks.size, is_urgent)

    def handle_notification(self, method: str, notification: Notification, size: int) -> None:
        self._steering.handle_notification(method, notification)
        self._append_records(self._translator.translate_notification(notification), size)

    def handle_progress(self, progress: ToolProgress) -> None:
        if self._request.activity:
            self._append_records([progress], len(progress.output))

    def _append_records(self, records: list[Record], size: int, is_urgent: bool = True) -> None:
        if not records or self._state is not TurnState.PROMPTING or self._reported.is_set():
            return
        if self._backlog_size > MAX_BACKLOG_SIZE or self._error is _OVERFLOW:
            self.interrupt(_OVERFLOW)
            return
        self._backlog += records
        self._backlog_size += size
        if is_urgent:
            self._readable.set()

    def _report(self, last_records: list[Record]) -> None:
        if not self._reported.is_set():
            self._backlog += last_records
            self._steering.close()
            self._reported.set()
            self._readable.set()

    async def _drive(self) -> None:
        owner, outcome = self._owner, Outcome(error=failures.CANCELLED)
        records: list[Record] = []
        try:
            try:
                records, outcome = await self._run_exclusively(), Outcome()
            except JsonRpcError as fault:
                records, outcome = [parse_error(fault.code, str(fault), fault.data)], Outcome()
            except ProcessExitedError as exited:
                outcome = exited.outcome
                owner.cancel_work()  # Nothing can receive the result of a callback.
            except Exception as fault:
                kind = "config" if isinstance(fault, ConfigError) else "other"
                message = str(fault) if isinstance(fault, (GrokError, ValueError)) else repr(fault)
                outcome = Outcome(error=Error(message, kind))  # type: ignore[arg-type]
            self._state = check_transition(self._state, TurnState.ENDING)
            records = self._complete_records(records)
            outcome = replace(outcome, error=self._error or outcome.error)
            if self._request.is_last:
                owner.close()
                await owner.wait_closed()
            elif self._error and self._error.kind == "budget":
                await owner.stop_background_tasks()
        finally:
            self._state = TurnState.DONE
            self._stopping.set()
            self._report([*records, self._create_outcome(outcome)])

    async def _run_exclusively(self) -> list[Record]:
        """An earlier turn can have reported its outcome before the CLI has stopped it."""
        owner, router = self._owner, self._owner.router
        with anyio.CancelScope() as self._preparation:
            await owner.turn_lock.acquire()
        if self._preparation.cancelled_caught:
            return []
        try:
            router.turn = self
            self._session.set_writing(True)
            return await self._send_prompt()
        finally:
            router.turn = None
            if router.terminals:
                router.terminals.stop_foreground_commands()
            router.permissions.clear_approvals()
            self._session.set_writing(False)
            owner.turn_lock.release()

    async def _send_prompt(self) -> list[Record]:
        owner, router, request = self._owner, self._owner.router, self._request
        self._check_budget()
        if self._error:
            return []
        with anyio.CancelScope() as self._preparation:
            await owner.load()
            router.callbacks.open()
            if self._settings.approve_plan and not request.is_follow_up:
                router.permissions.is_planning = True
                await owner.call("session/set_mode", modeId="plan")
            blocks = await request.build_blocks(self._session.context.cwd)
        self._check_budget()
        if self._error:
            return []
        meta = {"verbatim": True, "promptId": self._prompt_id}
        if request.schema:
            meta["outputSchema"] = request.schema.json
        self._state = check_transition(self._state, TurnState.PROMPTING)
        try:
            result = await owner.call("session/prompt", prompt=blocks, _meta=meta)
        finally:
            self._steering.close()
            if self._steering.has_unseen_text:  # The turn has failed.
                owner.cancel_work()
            if router.budget_guard:
                await router.budget_guard.update_usage()
        owner.pool.reset_backoff()
        await router.permissions.wait_for_observations()
        return parse_prompt_response(self._session.id, result)

    def _check_budget(self) -> None:
        if self._settings.budget and (error := find_budget_error(self._settings.budget)):
            self.interrupt(error)

    def _complete_records(self, records: list[Record]) -> list[Record]:
        """Add the transcript to the CLI's last report, or reduce that to its usage."""
        if not records or not isinstance(end := records[-1], TurnEnd):
            return records
        connection = self._owner.connection
        if (
            end.error
            and end.error.kind == "auth"
            and connection
            and not connection.info.is_authenticated
        ):
            connection.retire()  # The next CLI reads the login again.
        if self._error is None:
            return [self._session.read_last_turn(self._prompt_id), *records]
        # For a prompt that is cancelled as it starts, the CLI repeats the previous prompt's usage.
        usage = end.usage if self._translator.has_response else None
        is_usage_complete = end.is_usage_complete and self._is_usage_complete
        return [TurnEnd(usage=usage, is_usage_complete=is_usage_complete, error=self._error)]

    def _create_outcome(self, outcome: Outcome) -> Outcome:
        has_session = self._state is not TurnState.NEW and self._session.get_directory()
        return replace(
            outcome,
            stderr=outcome.stderr or self._owner.stderr,
            session_id=self._session.id if has_session else None,
        )

    async def _enforce_timeouts(self) -> None:
        settings, start_time = self._settings, anyio.current_time()
        deadline = start_time + (self._request.timeout or math.inf)
        while not self._stopping.is_set():
            last_activity_time = anyio.current_time() - self._owner.router.get_idle_duration()
            idle_deadline = max(start_time, last_activity_time) + (
                settings.idle_timeout or math.inf
            )
            if deadline <= anyio.current_time():
                self.interrupt(failures.create_timeout_error(settings, "timeout"))
            elif idle_deadline <= anyio.current_time():
                self.interrupt(failures.create_timeout_error(settings, "idle_timeout"))
            with anyio.move_on_at(min(deadline, idle_deadline)):
                await self._stopping.wait()
        await self._enforce_cancel()

    async def _enforce_cancel(self) -> None:
        """Repeat the cancel, which is lost if it follows its prompt too closely."""
        start_time = anyio.current_time()
        while self._state is not TurnState.DONE:
            await anyio.sleep(_CANCEL_INTERVAL)
            elapsed, connection = anyio.current_time() - start_time, self._owner.connection
            if self._error and elapsed > _REPORT_TIMEOUT:
                self._report([self._create_outcome(Outcome(error=self._error))])
            if self._state is TurnState.PROMPTING and connection:
                self._owner.cancel_work()
                if elapsed > (
                    _REPORT_TIMEOUT / 2 if self._is_last_in_process() else _CANCEL_TIMEOUT
                ):
                    connection.stop(failures.create_termination_error("it did not cancel a turn."))

    def _is_last_in_process(self) -> bool:
        return self._request.is_last and self._owner.owns_process
