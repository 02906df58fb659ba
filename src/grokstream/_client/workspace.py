"""An open session together with the directory in which it works."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import anyio

from .._engines.base import Engine, EngineSession
from .._sessions.session import Session
from .._types.changes import Changes
lazy from .._workspace.executor import check_executor
lazy from .._workspace.worktree import Worktree, create_worktree


@dataclass(frozen=True)
class SessionWorkspace:
    """
    Attributes:
        queue: Held by the run or the request that uses the session. Others wait in order.
    """

    engine_session: EngineSession
    worktree: Worktree | None
    queue: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))


@contextlib.asynccontextmanager
async def open_workspace(
    engine: Engine, session: Session, initial_changes: Changes | None
) -> AsyncIterator[SessionWorkspace]:
    """Create the worktree if the settings ask for one, and open the session in it."""
    settings, worktree = session.context.settings, None
    async with contextlib.AsyncExitStack() as stack:
        if settings.permissions == "execute" or isinstance(settings.verify, str):
            await check_executor(session.context)
        if settings.worktree:
            worktree = await stack.enter_async_context(
                create_worktree(session.context.cwd, initial_changes)
            )
            await stack.enter_async_context(session.use_copy(worktree.copy))
        engine_session = engine.create_session(session)
        stack.push_async_callback(engine_session.aclose)
        await engine_session.open()
        yield SessionWorkspace(engine_session, worktree)
