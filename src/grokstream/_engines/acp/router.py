"""Routes the CLI's messages about one session to its turn and to its handlers."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from time import monotonic
from typing import Protocol

import anyio

from ..._protocol.acp.messages import Chunks, Notification, Update
from ..._protocol.acp.translator import create_call_record, create_update_record
from ..._protocol.framing import Json
from ..._sessions.session import Session
from ..._types.events import Error, ToolProgress
from .budget import BudgetGuard
from .callback_scope import CallbackScope
from .connection import HOOK_METHOD
from .interaction import answer_questions, review_plan
from .mcp_server import FunctionServer
from .permissions import PermissionHandler
lazy from .terminal import Terminals


class ActiveTurn(Protocol):
    def handle_chunks(self, chunks: Chunks) -> None: ...
    def handle_notification(self, method: str, notification: Notification, size: int) -> None: ...
    def handle_progress(self, progress: ToolProgress) -> None: ...
    def interrupt(self, error: Error, *, is_usage_complete: bool = False) -> None: ...
    async def get_continuation(self, params: Json) -> str | None: ...
    async def wait_if_stopping(self) -> None: ...


class SessionRouter:
    """
    Args:
        add_subagent: Called with the id of each new subagent.

    Attributes:
        turn: The turn that is in progress. Background tasks send messages without one too.
        is_steerable: Whether the session is a conversation, whose turns can take added text.
        mcp_initialized: Set when the session's MCP servers have started, or failed to.
        terminals: The commands of an "execute" session, while it is loaded.
    """

    def __init__(self, session: Session, add_subagent: Callable[[str], None]) -> None:
        self._session_id = session.id
        self._settings = session.context.settings
        self._add_subagent = add_subagent
        self._functions = FunctionServer(self._settings.functions)
        self._last_message_time = 0.0
        self.is_steerable = False
        self.turn: ActiveTurn | None = None
        self.budget_guard: BudgetGuard | None = None
        self.terminals: Terminals | None = None
        self.mcp_initialized = anyio.Event()
        self.callbacks = CallbackScope()
        self.permissions = PermissionHandler(session, self.callbacks, self._functions.tool_names)

    @property
    def callback_context(self) -> Context:
        return self.callbacks.context

    def get_idle_duration(self) -> float:
        """The CLI is not idle while it waits for a callback."""
        return 0 if self.callbacks.is_active else monotonic() - self._last_message_time

    def list_hook_events(self) -> list[str]:
        settings = self._settings
        conditions = {
            "PreToolUse": self.permissions.needs_hook or settings.budget,
            "SubagentStop": settings.budget,
            "Stop": settings.hooks.stop or self.is_steerable,
        }
        return [event for event, is_needed in conditions.items() if is_needed]

    def handle_chunks(self, chunks: Chunks) -> None:
        self._last_message_time = monotonic()
        if self.turn:
            self.turn.handle_chunks(chunks)

    def handle_notification(self, method: str, notification: Notification, size: int) -> None:
        self._last_message_time = monotonic()
        if method == "_x.ai/mcp_initialized":
            self.mcp_initialized.set()
        if notification.update:
            self._handle_update(notification.session_id, notification.update)
        if self.turn:
            self.turn.handle_notification(method, notification, size)

    def handle_progress(self, progress: ToolProgress) -> None:
        self._last_message_time = monotonic()
        if self.turn:
            self.turn.handle_progress(progress)

    def handle_executor_failure(self, error: Error) -> None:
        if self.turn:
            self.turn.interrupt(error)

    async def handle_request(self, method: str, params: Json) -> Json | None:
        """Return the result, or `None` for a request that is unknown or cancelled."""
        # A background command outlives the turn's callbacks, and polling it is not activity.
        if self.terminals and method.startswith("terminal/"):
            return await self.terminals.handle_request(method, params)
        if self.terminals and method in ("fs/read_text_file", "fs/write_text_file"):
            return await self.permissions.files.handle_request(method, params)
        try:
            if method == HOOK_METHOD:
                return await self._handle_hook(params)
            return await self._run_callback(self._dispatch_request, method, params)
        finally:
            self._last_message_time = monotonic()

    def _handle_update(self, sender_id: str, update: Update) -> None:
        match update.update_type:
            case "subagent_spawned":
                self._add_subagent(str(update.child_session_id))
            case "tool_call":
                if call := create_call_record(self._session_id, sender_id, update).create_event():
                    self.permissions.announce_call(call)
                    if self.terminals:
                        self.terminals.add_call(call)
            case "tool_call_update" if update.status in ("completed", "failed"):
                is_observed = self._settings.hooks.post_tool_use is not None
                result = create_update_record(update).create_event() if is_observed else None
                self.permissions.finish_call(str(update.tool_call_id), result)
                if self.terminals:
                    self.terminals.remove_call(str(update.tool_call_id))
        if self.budget_guard:
            self.budget_guard.handle_update(update)

    async def _dispatch_request(self, method: str, params: Json) -> Json | None:
        match method:
            case "session/request_permission":
                return await self.permissions.handle_permission_request(params)
            case "_x.ai/mcp/sdk_call":
                return await self._functions.handle_request(params["message"])
            case "_x.ai/ask_user_question":
                return await answer_questions(self._settings, params)
            case "_x.ai/exit_plan_mode":
                response = await review_plan(self._settings, params)
                self.permissions.is_planning &= response["outcome"] != "approved"
                return response
        return None

    async def _handle_hook(self, params: Json) -> Json | None:
        is_tool_hook = params.get("hookEventName") == "pre_tool_use"
        handler = self._handle_tool_hook if is_tool_hook else self._handle_stop_hook
        response = await self._run_callback(handler, params)
        return response if is_tool_hook else response or {}

    async def _run_callback[*Args](
        self, handler: Callable[[*Args], Awaitable[Json | None]], *args: *Args
    ) -> Json | None:
        response = await self.callbacks.run(handler, *args)
        if response is None and self.turn:
            # The CLI can act on a response before an earlier cancel, and call the model again.
            await self.turn.wait_if_stopping()
        return response

    async def _handle_tool_hook(self, params: Json) -> Json:
        if self.budget_guard:
            agent_id, call_id = str(params.get("sessionId")), params.get("toolUseId")
            await self.budget_guard.hold_if_exhausted(agent_id, call_id)
        return await self.permissions.handle_hook(params)

    async def _handle_stop_hook(self, params: Json) -> Json:
        instruction = None
        if params.get("hookEventName") == "stop":
            instruction = await self.turn.get_continuation(params) if self.turn else None
            if instruction is None:
                return {}
        if self.budget_guard:
            await self.budget_guard.hold_if_exhausted(str(params.get("sessionId")))
        return {"decision": "block", "reason": instruction} if instruction else {}
