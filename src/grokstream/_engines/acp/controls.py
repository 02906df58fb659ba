"""The requests that control a live conversation."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from ..._protocol.acp.responses import parse_error
from ..._protocol.framing import decode_field
from ..._types.budget import find_budget_error
from ..._types.errors import GrokError, SessionError
from ..._types.sessions import ContextUsage
from ..base import FOLLOW_UP_PREFIX, Turn
from ..prompt import escape_steering_text
from . import setup
from .connection import Connection
from .jsonrpc import JsonRpcError, ProcessExitedError
from .session import AcpSession
from .state import SessionState
from .steering import MAX_STEER_SIZE
from .turn import AcpTurn


class _RewindPoint(msgspec.Struct):
    prompt_index: int
    prompt_preview: str | None = None

    def is_user_turn(self) -> bool:
        """A turn that a background task starts has no preview."""
        return not (self.prompt_preview or FOLLOW_UP_PREFIX).startswith(FOLLOW_UP_PREFIX)


class _Conflict(msgspec.Struct):
    path: str


class _RewindResponse(msgspec.Struct):
    success: bool
    clean_files: list[str] = []
    conflicts: list[_Conflict] = []
    error: str | None = None


async def steer(session: AcpSession, turn: Turn | None, text: str) -> None:
    if len(text.encode()) > MAX_STEER_SIZE:
        raise ValueError(f"`text` is over the limit of {MAX_STEER_SIZE} bytes")
    budget = session.session.context.settings.budget
    if budget and (error := find_budget_error(budget)):
        raise GrokError(error.message)
    with _translate_errors(session):
        if not (isinstance(turn, AcpTurn) and await turn.steer(escape_steering_text(text))):
            raise GrokError("There is no running turn to steer. Send the text as a prompt.")


async def set_model(session: AcpSession, model: str, effort: str | None) -> None:
    async with _load_exclusively(session) as connection:
        choice = setup.resolve_model(connection, model, effort, is_resumed=True)
        await setup.check_profile(connection, session.session)
        await setup.select_model(connection, session.session.id, choice)
        try:
            await setup.check_profile(connection, session.session)
        except setup.ConfigError:
            await session.stop_background_tasks()  # The next turn loads the session again.
            raise
        session.model = (model, effort)


async def compact(session: AcpSession) -> None:
    async with _load_exclusively(session):
        await session.call("_x.ai/compact_conversation")


async def get_context_usage(session: AcpSession) -> ContextUsage:
    with _translate_errors(session):
        if session.state is not SessionState.LOADED or session.router.turn is None:
            await session.load()
        context = (await _call_for_result(session, "_x.ai/session/info"))["context"]
        return ContextUsage(context["used"], context["total"])


async def rewind(session: AcpSession, turn_index: int, files: bool) -> None:
    async with _load_exclusively(session):
        result = await _call_for_result(session, "_x.ai/rewind/points")
        points = msgspec.convert(result["rewind_points"], list[_RewindPoint])
        indices = [point.prompt_index for point in points if point.is_user_turn()]
        if not 0 <= turn_index < len(indices):
            raise ValueError(
                f"`turn_index` is {turn_index}, but the conversation has {len(indices)} turns"
            )
        mode = "all" if files else "conversation_only"
        file_access, file_names = session.router.permissions.files, []
        file_access.written_paths.clear()
        # Without `force` the request is a dry run. With it, others' edits are overwritten.
        for force in (False, True) if files else (True,):
            params = {"targetPromptIndex": indices[turn_index], "mode": mode, "force": force}
            result = await _call_for_result(session, "_x.ai/rewind/execute", **params)
            response = msgspec.convert(result, _RewindResponse)
            file_names += response.clean_files
            if response.conflicts and not force:
                paths = ", ".join(conflict.path for conflict in response.conflicts)
                raise SessionError(f"Nothing was rewound. Someone else has changed {paths}.")
        if not response.success:
            raise SessionError(f"The CLI could not rewind: {response.error}")
        if session.router.terminals and (remaining := file_access.complete_rewind(file_names)):
            raise SessionError(f"The conversation was rewound, but not {', '.join(remaining)}.")


async def _call_for_result(session: AcpSession, method: str, **params: object) -> Any:
    """Some of the CLI's methods nest their result."""
    result = decode_field(await session.call(method, **params), dict) or {}
    return result.get("result", result)


@contextlib.asynccontextmanager
async def _load_exclusively(session: AcpSession) -> AsyncIterator[Connection]:
    with _translate_errors(session):
        async with session.turn_lock:
            yield await session.load()


@contextlib.contextmanager
def _translate_errors(session: AcpSession) -> Iterator[None]:
    redact = session.session.context.redact
    try:
        yield
    except JsonRpcError as fault:
        error = parse_error(fault.code, str(fault), fault.data).error
        raise GrokError(redact(error.message if error else str(fault))) from None
    except ProcessExitedError as exited:
        raise GrokError(redact(str(exited))) from None
    except (KeyError, TypeError, msgspec.ValidationError) as fault:
        raise GrokError(f"The CLI's response is malformed: {fault!r}") from None
