"""The lifecycle of one ACP session: its lock, and its presence in a CLI."""

import contextlib
import os
from contextlib import ExitStack

import anyio
from msgspec import Raw

from ..._process.tasks import start_background_task, wait_for_cleanup
from ..._protocol import failures
from ..._protocol.framing import Json, decode_field
from ..._sessions.session import Session
from ..._types.errors import GrokError
from ..._types.events import Error
from ..base import ClosedError
from . import setup
from .budget import BudgetGuard
from .connection import Connection
from .jsonrpc import JsonRpcError, ProcessExitedError
from .pool import ConnectionPool
from .router import SessionRouter
from .state import SessionState, check_transition
lazy from .terminal import Terminals

CLOSE_TIMEOUT = 30

_MCP_STARTUP_TIMEOUT = 120


class AcpSession:
    """The session outlives a CLI: its next turn loads it into a new one.

    Args:
        pool: The warm processes. Without one, the session has a process of its own.
        open_sessions: A set that contains this session for as long as it holds its lock.

    Attributes:
        model: The model and the effort, which `set_model` can change.
        turn_lock: Held while the CLI works on a turn, or on a request that changes the history.
        stderr: That of the session's own process, once the session is closed.
    """

    def __init__(
        self, session: Session, pool: ConnectionPool | None, open_sessions: set[AcpSession]
    ) -> None:
        self.session = session
        self.state = SessionState.NEW
        self.model = (session.context.get_model_id(), session.context.settings.effort)
        self.stderr = ""
        self.connection: Connection | None = None
        self.owns_process = pool is None
        self.pool = pool or ConnectionPool(session.context)
        self.router = SessionRouter(session, self._add_subagent)
        self.turn_lock = anyio.Lock(fast_acquire=True)
        self._open_sessions = open_sessions
        self._state_lock = anyio.Lock(fast_acquire=True)
        self._close_requested = anyio.Event()
        self._closed = anyio.Event()
        setup.check_settings(session)

    async def open(self) -> None:
        if self.state is SessionState.NEW:
            self._check_not_closed()
            with ExitStack() as stack:
                stack.enter_context(self.session.lock())
                await self.session.restore()
                self._check_not_closed()
                self.session.set_writing(False)
                self.state = check_transition(self.state, SessionState.UNLOADED)
                self._open_sessions.add(self)
                start_background_task(self._hold_until_closed, stack.pop_all())
        self._check_not_closed()

    async def load(self) -> Connection:
        """Ensure that the session is in a live CLI. One that is found to be gone is replaced."""
        async with self._state_lock:
            try:
                return await self._load_or_ping()
            except ProcessExitedError:
                if self.pool.is_closed or self.owns_process:
                    raise
                return await self._load_or_ping()

    async def call(self, method: str, **params: object) -> Raw:
        assert self.connection is not None
        return await self.connection.peer.call(method, {"sessionId": self.session.id, **params})

    def cancel_work(self) -> None:
        self.router.callbacks.cancel()
        if self.router.terminals:
            self.router.terminals.stop_foreground_commands()
        if self.connection:
            params = {"sessionId": self.session.id}
            self.connection.peer.send(method="session/cancel", params=params)

    async def stop_background_tasks(self) -> None:
        async with self._state_lock:
            await self._unload()

    def close(self) -> None:
        """Begin to close the session. A background task completes that."""
        self._close_requested.set()
        if self.router.turn:
            self.router.turn.interrupt(failures.CANCELLED)
        if self.state is SessionState.NEW:
            self.state = check_transition(self.state, SessionState.CLOSED)
            self._closed.set()

    async def wait_closed(self) -> None:
        await self._closed.wait()

    async def aclose(self) -> None:
        self.close()
        await wait_for_cleanup(self.wait_closed)

    def _check_not_closed(self) -> None:
        if self._close_requested.is_set() or self.pool.is_closed:
            raise ClosedError("The agent or the conversation has been closed")

    async def _hold_until_closed(self, lock_stack: ExitStack) -> None:
        try:
            with lock_stack:
                await self._close_requested.wait()
                if self.owns_process:  # Its supervisor ends the background tasks sooner.
                    self.pool.close()
                async with self.turn_lock:
                    await self.stop_background_tasks()
                if self.owns_process:
                    self.stderr = await self.pool.wait_exited()
        finally:
            self.state = check_transition(self.state, SessionState.CLOSED)
            self._open_sessions.discard(self)
            self._closed.set()

    async def _load_or_ping(self) -> Connection:
        if self.state is SessionState.LOADED:
            assert self.connection is not None
            if self.pool.is_usable(self.connection):
                await self.connection.ping()
                return self.connection
        await self._unload()
        self._check_not_closed()
        self.connection = connection = await self.pool.get_connection(self.session.context)
        self.state = check_transition(self.state, SessionState.LOADING)
        await self._load_into(connection)
        self.state = check_transition(self.state, SessionState.LOADED)
        return connection

    async def _load_into(self, connection: Connection) -> None:
        session, router, settings = self.session, self.router, self.session.context.settings
        is_execute = settings.permissions == "execute"
        if is_execute and (denial := router.permissions.files.find_instruction_denial()):
            raise setup.ConfigError(denial)
        connection.listeners[session.id] = router
        connection.renew_hook_timer()
        router.mcp_initialized = anyio.Event()
        router.callbacks.open()  # The CLI lists the functions while it loads the session.
        choice = setup.resolve_model(connection, *self.model, is_resumed=session.has_history())
        with anyio.CancelScope(shield=True):  # The CLI cannot close a session that it is loading.
            await setup.load_session(connection, session, router.list_hook_events(), choice)
        if is_execute:
            await self._start_terminals()
        if settings.functions or settings.mcp_servers:
            with anyio.move_on_after(_MCP_STARTUP_TIMEOUT):
                while not router.mcp_initialized.is_set():
                    await connection.wait_ready()
                    with anyio.move_on_after(0.1):
                        await router.mcp_initialized.wait()
        if settings.mcp_servers:
            await setup.check_mcp_servers(connection, session)
        if settings.budget:
            baseline = await self._get_usage_totals()
            callbacks = self._get_usage_totals, self._stop_for_budget
            router.budget_guard = BudgetGuard(settings.budget, session.id, baseline, *callbacks)

    async def _start_terminals(self) -> None:
        router, directory = self.router, self.session.get_directory()
        assert directory is not None
        callbacks = router.handle_progress, router.handle_executor_failure
        log_directory = os.path.join(directory, "terminal")
        router.terminals = Terminals(self.session.context, log_directory, *callbacks)
        try:
            await router.terminals.executor.start()
        except GrokError as error:
            raise setup.ConfigError(error) from None

    async def _unload(self) -> None:
        """Close the session in the CLI, which ends its background tasks and frees its memory."""
        if (connection := self.connection) is None:
            return
        self.router.callbacks.cancel()
        with anyio.move_on_after(CLOSE_TIMEOUT) as scope:
            if guard := self.router.budget_guard:
                with contextlib.closing(guard):
                    await guard.update_usage()
            with contextlib.suppress(JsonRpcError, ProcessExitedError):
                await self.call("session/close")
        if scope.cancelled_caught:  # Nothing else can end the session's background tasks.
            connection.stop(failures.create_termination_error("it did not close a session."))
        connection.remove_listener(self.router)
        if self.router.terminals:
            await self.router.terminals.aclose()
        setup.remove_plugin(connection, self.session)
        self.connection = self.router.budget_guard = self.router.terminals = None
        self.state = check_transition(self.state, SessionState.UNLOADED)

    def _add_subagent(self, subagent_id: str) -> None:
        if self.connection:
            self.connection.listeners[subagent_id] = self.router

    async def _get_usage_totals(self) -> Json:
        result = decode_field(await self.call("_x.ai/session/usage"), dict) or {}
        return result.get("usage") or {}

    def _stop_for_budget(self, error: Error, is_usage_complete: bool) -> None:
        if self.router.turn:
            self.router.turn.interrupt(error, is_usage_complete=is_usage_complete)
        else:
            self.cancel_work()
            start_background_task(self.stop_background_tasks)
