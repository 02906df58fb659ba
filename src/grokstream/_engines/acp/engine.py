"""The ACP engine: sessions in a CLI that can call its client."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from ..._process.context import ExecutionContext
from ..._process.tasks import wait_for_cleanup
from ..._protocol import failures
from ..._protocol.records import Outcome
from ..._protocol.reducer import create_failed_result
from ..._sessions.session import Session
from ..base import TurnRequest
from .connection import Connection
from .jsonrpc import ProcessExitedError
from .pool import ConnectionPool
from .session import AcpSession
from .turn import AcpTurn


class AcpEngine:
    """Without a `pool` of warm processes, each session has a process of its own."""

    def __init__(self, pool: ConnectionPool | None = None) -> None:
        self._pool = pool
        self._open_sessions: set[AcpSession] = set()

    def create_session(self, session: Session) -> AcpEngineSession:
        return AcpEngineSession(session, self._pool, self._open_sessions)

    async def aclose(self) -> None:
        assert self._pool is not None
        self._pool.close()
        for session in self._open_sessions:
            session.close()
        await wait_for_cleanup(self._wait_closed)

    async def _wait_closed(self) -> None:
        assert self._pool is not None
        await self._pool.wait_exited()
        for session in list(self._open_sessions):
            await session.wait_closed()


class AcpEngineSession(AcpSession):
    def create_turn(self, request: TurnRequest) -> AcpTurn:
        return AcpTurn(self, request)


@contextlib.asynccontextmanager
async def connect_engine(context: ExecutionContext) -> AsyncIterator[tuple[AcpEngine, Connection]]:
    """Start a warm CLI. Raises `RunError` if it does not initialize."""
    pool = ConnectionPool(context)
    async with contextlib.aclosing(AcpEngine(pool)) as engine:
        yield engine, await _wait_for_connection(pool, context)


async def _wait_for_connection(pool: ConnectionPool, context: ExecutionContext) -> Connection:
    settings = context.settings
    try:
        with anyio.move_on_after(settings.timeout or settings.idle_timeout):
            return await pool.get_connection(context)
        error = failures.create_timeout_error(
            settings, "timeout" if settings.timeout else "idle_timeout"
        )
        outcome = Outcome(error=error)
    except ProcessExitedError as exited:
        outcome = exited.outcome
    raise failures.create_run_error(create_failed_result(outcome, context.redact))
