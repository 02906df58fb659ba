"""Which attempts can be retried, and the state that each attempt passes to the next."""

import asyncio
import time
from datetime import timedelta
from typing import Any

import msgspec
from temporalio import activity
from temporalio.converter import ActivitySerializationContext

from grokstream import Bubblewrap, Budget, Error, Grok, Usage

# A retry would fail in the same way, at the same cost.
_NON_RETRYABLE_KINDS = (
    *("auth", "quota", "permission", "config", "refusal", "schema", "verification"),
    *("max_turns", "max_tokens", "context_length", "budget"),
)
# The CLI itself reports these, after its last tool call, so the stream contains every call.
_REPORTED_KINDS = ("rate_limit", "server")
READ_ONLY_TOOLS = frozenset({"read_file", "list_dir", "grep", "todo_write", "search_tool"})

_COST_POLL_INTERVAL = 0.1
_RPC_TIMEOUT = timedelta(seconds=2)


def list_side_effects(grok: Grok) -> list[str]:
    """Return the settings through which a run can change something outside its own worktree."""
    has_command_check = isinstance(grok.verify, str)
    confined_modes = ("read", "edit", "execute") if grok.worktree else ("read",)
    settings: dict[str, object] = {
        f'`permissions="{grok.permissions}"`': grok.permissions not in confined_modes,
        "`verify`": callable(grok.verify) or (has_command_check and not grok.worktree),
        "`functions`": grok.functions,
        "`mcp_servers`": grok.mcp_servers,
        "`approve`": grok.approve,
        "`trust_workspace`": grok.trust_workspace,
    }
    if grok.permissions == "execute" or has_command_check:
        if isinstance(grok.executor, Bubblewrap):
            settings["`executor.network`"] = grok.executor.network
            settings["`executor.write_paths`"] = grok.executor.write_paths
        else:
            settings["`executor`"] = True
    return [name for name, is_set in settings.items() if is_set]


def is_retryable(error: Error, is_idempotent: bool, has_only_read: bool) -> bool:
    if is_idempotent:
        return error.kind not in _NON_RETRYABLE_KINDS
    return error.kind in _REPORTED_KINDS and has_only_read


class Attempt:
    """The current attempt. The server passes its last heartbeat details to the next one.

    Attributes:
        follows_interruption: Whether the previous attempt ended without declaring a retry safe.
        earlier_usage: The known usage of the earlier attempts.
        usage: The known usage of this attempt's run, once that has ended.
    """

    def __init__(self) -> None:
        self._info = info = activity.info()
        details = info.heartbeat_details[0] if info.heartbeat_details else {}
        self.number = info.attempt
        self.follows_interruption = details.get("harmless_attempt", 0) != info.attempt - 1
        self.earlier_usage: Usage | None = msgspec.convert(details.get("usage"), Usage | None)
        self.usage: Usage | None = None
        self._budget: Budget | None = None

    def create_budget(self, max_cost_usd: float) -> Budget | None:
        """Return the part of `max_cost_usd` that earlier attempts have left, if any is known."""
        spent_usd = self.earlier_usage.cost_usd if self.earlier_usage else 0
        if spent_usd is not None and (remaining_usd := round(max_cost_usd - spent_usd, 10)) > 0:
            self._budget = Budget(cost_usd=remaining_usd)
        return self._budget

    def get_cumulative_usage(self) -> Usage | None:
        usage = self._budget.spent if self._budget else self.usage
        if usage is None or usage.total_tokens == 0:
            return self.earlier_usage
        return self.earlier_usage + usage if self.earlier_usage else usage

    def send_heartbeat(self, *, allow_retry: bool = False) -> dict[str, Any]:
        """Return the details. The SDK throttles heartbeats, but a failure sends the last one."""
        details = {"usage": msgspec.to_builtins(self.get_cumulative_usage())}
        if allow_retry:
            details["harmless_attempt"] = self.number
        activity.heartbeat(details)
        return details

    async def send_heartbeats(self) -> None:
        """Heartbeat on a timer, because the CLI can be silent for minutes."""
        timeout = self._info.heartbeat_timeout
        interval = min(timeout.total_seconds() / 10, 1) if timeout else 1
        recorded_usage, next_time = self.earlier_usage, 0.0
        while True:
            usage = self.get_cumulative_usage() if self._budget else recorded_usage
            if usage != recorded_usage or time.monotonic() >= next_time:
                details, next_time = self.send_heartbeat(), time.monotonic() + interval
                if usage != recorded_usage:
                    await self._send_unthrottled(details)
                    recorded_usage = usage
            await asyncio.sleep(min(interval, _COST_POLL_INTERVAL))

    async def _send_unthrottled(self, details: dict[str, Any]) -> None:
        """If the worker died, the cost in a throttled heartbeat would be lost."""
        info = self._info
        context = info.nexus_serialization_context or ActivitySerializationContext(
            namespace=info.namespace,
            activity_id=info.activity_id,
            activity_type=info.activity_type,
            activity_task_queue=info.task_queue,
            workflow_id=info.workflow_id,
            workflow_type=info.workflow_type,
            is_local=info.is_local,
        )
        try:
            handle = activity.client().get_async_activity_handle(task_token=info.task_token)
            await handle.with_context(context).heartbeat(details, rpc_timeout=_RPC_TIMEOUT)
        except Exception as error:
            activity.logger.warning("The cost was not recorded immediately: %r", error)
