"""The CLI processes of an ACP engine. One that has gone is replaced when a run needs it."""

from dataclasses import replace

import anyio

from ..._process.context import ExecutionContext
from ..._protocol import failures
from ..._protocol.records import Outcome
from .connection import Connection
from .jsonrpc import ProcessExitedError

MAX_RESTART_DELAY = 5.0


class ConnectionPool:
    """Holds one process, and a second if sessions differ in `permissions="execute"`.

    Whether the CLI or its client runs commands is fixed when a process is initialized.
    """

    def __init__(self, context: ExecutionContext) -> None:
        self.is_closed = False
        self._context = context
        self._current: dict[bool, Connection] = {}
        self._connections: list[Connection] = []
        self._restart_delay = 0.0
        self._lock = anyio.Lock(fast_acquire=True)

    async def get_connection(self, context: ExecutionContext) -> Connection:
        """Return an initialized connection for a session, or raise `ProcessExitedError`."""
        is_execute = context.settings.permissions == "execute"
        async with self._lock:
            connection = self._current.get(is_execute)
            if connection and not self.is_usable(connection):
                if not connection.is_retired:
                    await anyio.sleep(self._restart_delay)
                    self._restart_delay = min(self._restart_delay * 2 or 0.1, MAX_RESTART_DELAY)
                connection = None
            if self.is_closed:
                raise ProcessExitedError(Outcome(error=failures.CANCELLED))
            if connection is None:
                connection = self._current[is_execute] = self._start_connection(context)
        await connection.wait_ready()
        return connection

    def is_usable(self, connection: Connection) -> bool:
        """Whether `connection` can take a turn. A CLI does not see a login made after its start."""
        if not connection.had_login and self._context.has_login():
            connection.retire()
        return not (connection.is_retired or connection.peer.outcome)

    def reset_backoff(self) -> None:
        self._restart_delay = 0

    def close(self) -> None:
        self.is_closed = True
        for connection in self._connections:
            connection.stop()

    async def wait_exited(self) -> str:
        """Wait until every process has exited, and return their stderr."""
        return "".join([await connection.wait_exited() for connection in self._connections])

    def _start_connection(self, session_context: ExecutionContext) -> Connection:
        context, permissions = self._context, session_context.settings.permissions
        if (permissions == "execute") != (context.settings.permissions == "execute"):
            changes = {"permissions": permissions, "tools": None, "protected_paths": ()}
            context = ExecutionContext(replace(context.settings, cwd=context.cwd, **changes))  # type: ignore[arg-type]
        self._connections = [other for other in self._connections if other.peer.outcome is None]
        self._connections.append(connection := Connection(context))
        return connection
