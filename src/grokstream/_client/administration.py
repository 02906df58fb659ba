"""The calls that need no run: the CLI's information, and its stored sessions."""

import anyio

from .._process.context import ExecutionContext
from .._sessions import transcript
from .._sessions.snapshot import Snapshot
from .._sessions.store import SessionStore
from .._types.sessions import GrokInfo, SessionInfo
lazy from .._engines.acp.engine import connect_engine
lazy from .._sessions import capture, deletion, worktrees


async def get_info(context: ExecutionContext) -> GrokInfo:
    async with connect_engine(context) as (_, connection):
        info = connection.info
    models = tuple(model.model_id for model in info.model_state.available_models)
    return GrokInfo(info.agent_version, info.is_authenticated, models)


async def capture_session(context: ExecutionContext, session_id: str | None) -> Snapshot:
    arguments = (SessionStore(context.home), context.cwd, session_id)
    return await anyio.to_thread.run_sync(
        capture.capture_session, *arguments, abandon_on_cancel=True
    )


async def delete_session(context: ExecutionContext, session_id: str) -> None:
    await anyio.to_thread.run_sync(deletion.delete_session, SessionStore(context.home), session_id)


async def list_sessions(context: ExecutionContext) -> list[SessionInfo]:
    return await anyio.to_thread.run_sync(_read_sessions, SessionStore(context.home), context.cwd)


def _read_sessions(store: SessionStore, cwd: str) -> list[SessionInfo]:
    # The copies come first, so that a session that moves meanwhile is still found.
    directories = [
        *worktrees.list_copy_directories(store, cwd),
        store.find_workspace_directory(cwd),
    ]
    sessions = {
        info.session_id: info
        for directory in filter(None, directories)
        for info in transcript.list_sessions(directory)
    }
    return sorted(sessions.values(), key=lambda info: info.updated_at, reverse=True)
