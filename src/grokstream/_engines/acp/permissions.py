"""Decides each tool call of an ACP session.

The CLI asks twice. Its hook comes for every call, whatever the user's configuration allows, so the
decision is made there. Its permission request follows, and is answered to match.
"""

import json
import logging
import os
from dataclasses import dataclass, field

import anyio
from msgspec.structs import replace

from ..._process.tasks import start_background_task
from ..._protocol import tools
from ..._protocol.framing import Json
from ..._sessions.session import Session
from ..._types.events import ToolCall, ToolResult
from ..callbacks import invoke_callback
from ..policy import create_policy
from . import callback_scope
from .callback_scope import CallbackScope
from .files import FileAccess
from .interaction import parse_denial

_log = logging.getLogger("grokstream")
_ANNOUNCEMENT_TIMEOUT = 30


@dataclass
class _CallState:
    announced: anyio.Event = field(default_factory=anyio.Event)
    call: ToolCall | None = None
    is_denied: bool = False
    is_granted: bool = False
    """Whether the CLI's own permission request for it is to be accepted."""


class PermissionHandler:
    """
    Attributes:
        is_planning: Whether a plan awaits `approve_plan`, so that nothing may change.
    """

    def __init__(
        self, session: Session, callbacks: CallbackScope, function_names: set[str]
    ) -> None:
        self.is_planning = False
        self.policy = create_policy(session.context, session.id)
        self.files = FileAccess(self.policy)
        self._session = session
        self._settings = settings = session.context.settings
        self._callbacks = callbacks
        self._function_names = function_names
        self._server_prefixes = tuple(f"{name}__" for name in settings.mcp_servers)
        self._requested_tools = tools.list_requested_tools(settings)
        self._calls: dict[str, _CallState] = {}
        self._approvals: dict[str, anyio.Future[str | None]] = {}
        self._last_observation: anyio.Event | None = None

    @property
    def needs_hook(self) -> bool:
        settings = self._settings
        is_limited = settings.permissions != "full" or settings.tools is not None
        return is_limited or bool(settings.approve_plan or settings.hooks.pre_tool_use)

    def announce_call(self, call: ToolCall) -> None:
        state = self._calls.setdefault(call.id, _CallState())
        state.call = call
        state.announced.set()

    def finish_call(self, call_id: str, result: ToolResult | None) -> None:
        """Forget a call. With a `result`, start `post_tool_use` after any earlier one."""
        state = self._calls.pop(call_id, None)
        self.files.revoke_access(call_id)
        if result and state and state.call and not state.is_denied:
            arguments = (state.call, result, self._last_observation, anyio.Event())
            self._last_observation = arguments[-1]
            start_background_task(self._observe_call, *arguments, context=self._callbacks.context)

    async def wait_for_observations(self) -> None:
        if self._last_observation:
            await self._last_observation.wait()

    async def handle_hook(self, params: Json) -> Json:
        state = await self._get_announced_call(params.get("toolUseId"))
        if state.call is None:
            return {"decision": "deny", "reason": "The call was not announced."}
        state.is_denied = True
        await self.wait_for_observations()
        reason = None
        if state.call.name == "use_tool":  # The hook's input has the file's content, not its path.
            reason = self.policy.find_mcp_input_denial(state.call.input, params.get("cwd"))
        if (call := _apply_hook_input(state.call, params)) is None:
            reason = "A hook rewrote the input, which is too large to check."
        elif reason is None:
            state.call = call
            reason = await self._find_denial(state, call, params)
        _log.debug(
            "Permission for %s (%s): %s", state.call.name, state.call.id, reason or "allowed"
        )
        state.is_denied = reason is not None
        return {"decision": "deny", "reason": reason} if reason else {"decision": "continue"}

    async def handle_permission_request(self, params: Json) -> Json:
        tool_call = params["toolCall"]
        state = await self._get_announced_call(tool_call["toolCallId"])
        if state.call is None or not (state.is_granted or self._settings.approve):
            state.is_denied = True
            return {"outcome": {"outcome": "cancelled"}}  # As in a headless run.
        reason = None if state.is_granted else await self._call_approve(state.call)
        _log.debug("Permission request for %s: %s", state.call.id, reason or "allowed")
        state.is_denied = reason is not None
        options = {option["kind"]: option["optionId"] for option in params["options"]}
        option_id = options["reject_once" if reason else "allow_once"]
        response = {"outcome": {"outcome": "selected", "optionId": option_id}}
        # Without a message, a rejection ends the turn.
        return {**response, "_meta": {"followup_message": reason}} if reason else response

    async def _get_announced_call(self, call_id: object) -> _CallState:
        """A request can precede the update that announces its call."""
        state = self._calls.setdefault(str(call_id), _CallState())
        if state.call is None:
            with anyio.move_on_after(_ANNOUNCEMENT_TIMEOUT):
                await state.announced.wait()
        return state

    async def _find_denial(self, state: _CallState, call: ToolCall, params: Json) -> str | None:
        target = str(params.get("toolName"))  # For an MCP tool, this is its full name.
        with anyio.move_on_after(callback_scope.HOOK_CALLBACK_TIMEOUT) as scope:
            reason = await self._call_pre_tool_use(call) or self._find_setting_denial(call)
        if scope.cancelled_caught:
            return "`pre_tool_use` did not return in time, so the call is denied."
        if reason:
            return reason
        if target not in self._function_names and not target.startswith(self._server_prefixes):
            reason = self.policy.find_denial(call.name, call.input, params.get("cwd"))
            if reason is None and tools.is_read_only(call.name):
                return None  # Not granted: if the CLI asks, a rule of the user's requires that.
            if reason and self._settings.approve:
                targets = self.files.list_targets(call)  # A command could change them meanwhile.
                if (reason := await self._wait_for_approval(call, scope.deadline)) is None:
                    self.files.grant_access(call, targets)
        state.is_granted = reason is None and self._settings.permissions != "full"
        return reason

    def _find_setting_denial(self, call: ToolCall) -> str | None:
        """Return a denial that `approve` cannot override."""
        requested_tools = self._requested_tools
        if requested_tools is not None and tools.find_unexpected_tools(
            [call.name], requested_tools
        ):
            return f"`{call.name}` is not one of this run's tools."
        if self.is_planning and not tools.is_read_only(call.name):
            plan_path = os.path.join(self._session.get_directory() or "", "plan.md")
            if call.kind not in ("write", "edit") or call.input.get("file_path") != plan_path:
                return f"Nothing but {plan_path} may change until the plan is approved."
        return None

    async def _wait_for_approval(self, call: ToolCall, deadline: float) -> str | None:
        """The CLI limits the wait, so `approve` continues while the model repeats the call."""
        key = json.dumps([call.subagent_id, call.name, call.input], sort_keys=True)
        future = self._approvals.pop(key, None)
        if future is None:
            start_background_task(self._resolve_approval, call, future := anyio.Future())
        with anyio.move_on_at(deadline):
            return await future
        self._approvals[key] = future
        return "The user has not decided yet. Repeat exactly the same call to continue waiting."

    async def _resolve_approval(self, call: ToolCall, future: anyio.Future[str | None]) -> None:
        async def resolve() -> None:
            future.return_value = await self._call_approve(call)

        await self._callbacks.run(resolve)
        if future.status is anyio.Future.Status.PENDING:
            future.return_value = "The approval was cancelled."

    def clear_approvals(self) -> None:
        """Discard the decisions on calls that the model did not repeat."""
        self._approvals.clear()
        self.files.revoke_all_access()

    async def _call_approve(self, call: ToolCall) -> str | None:
        assert self._settings.approve is not None
        try:
            decision = await invoke_callback(self._settings.approve, call)
        except Exception:
            _log.exception("`approve` raised, so the call to `%s` is denied", call.name)
            return "The approval failed."
        return parse_denial(decision)

    async def _call_pre_tool_use(self, call: ToolCall) -> str | None:
        if (callback := self._settings.hooks.pre_tool_use) is None:
            return None
        try:
            reason = await invoke_callback(callback, call)
        except Exception:
            _log.exception("`pre_tool_use` raised, so the call to `%s` is denied", call.name)
            reason = ""
        return None if reason is None else parse_denial(reason, "A hook denied the call.")

    async def _observe_call(
        self, call: ToolCall, result: ToolResult, previous: anyio.Event | None, done: anyio.Event
    ) -> None:
        assert self._settings.hooks.post_tool_use is not None
        try:
            if previous:
                await previous.wait()
            await self._callbacks.run(
                invoke_callback, self._settings.hooks.post_tool_use, call, result
            )
        except Exception:
            _log.exception("`post_tool_use` raised for the call to `%s`", call.name)
        finally:
            done.set()


def _apply_hook_input(call: ToolCall, params: Json) -> ToolCall | None:
    """Return `call` with the input that will run, which a hook of the user's can have rewritten.

    A large input arrives as the start of its JSON. Return `None` if that is not the announced one.
    """
    hook_input, is_mcp_call = params.get("toolInput"), call.name == "use_tool"
    if isinstance(hook_input, dict):
        if is_mcp_call and hook_input != call.input and "tool_input" not in hook_input:
            hook_input = {**call.input, "tool_input": hook_input}
        return replace(call, input=hook_input)
    prefix = str(hook_input).removesuffix(" [truncated]")
    candidates = (call.input, call.input.get("tool_input"))
    encoded = (json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in candidates)
    return call if any(text.startswith(prefix) for text in encoded) else None
