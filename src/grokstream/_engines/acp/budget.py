"""Enforces `budget` in one session.

The CLI has no hook before a model request. But every request after the first follows a tool call
or a subagent's end, so those are held once the budget is reached. The work is stopped when no
agent is in the middle of a response, which keeps its usage complete.

The CLI reports a subagent's tokens after each response, but its cost only when it ends. Until then
that cost is estimated from what the session's other tokens have cost.
"""

import contextlib
from collections.abc import Awaitable, Callable

import anyio
import anyio.lowlevel
from msgspec.structs import astuple

from ..._process.tasks import start_background_task
from ..._protocol.acp.messages import Update
from ..._protocol.framing import Json, decode_field
from ..._protocol.usage import parse_acp_usage, parse_usage, subtract_acp_usage
from ..._types.budget import Budget, BudgetAccount, find_budget_error
from ..._types.events import Error
from ..._types.usage import ZERO_USAGE, Usage
from . import callback_scope
from .jsonrpc import JsonRpcError, ProcessExitedError

_NO_USAGE = Error("The server reported no usage, so `budget` cannot be enforced.", "budget")


class BudgetGuard:
    """Exists while its session is loaded.

    Args:
        baseline: The session's cumulative usage when it was loaded.
        get_totals: Returns the session's cumulative usage.
        stop_work: Called with the error, and whether every response so far is counted.
    """

    def __init__(
        self,
        budget: Budget,
        session_id: str,
        baseline: Json,
        get_totals: Callable[[], Awaitable[Json]],
        stop_work: Callable[[Error, bool], None],
    ) -> None:
        self._budget = budget
        self._get_totals = get_totals
        self._stop_work = stop_work
        self._baseline = baseline
        self._response_tokens = ZERO_USAGE
        self._reported_usage: Usage | None = None
        self._poll_lock = anyio.Lock(fast_acquire=True)
        self._usage_error: Error | None = None
        self._is_closed = False
        self._agent_ids = {session_id}
        self._held_agent_ids: set[str] = set()
        self._running_calls: dict[str, str] = {}  # The agent of each call that passed its hook.
        self._token = anyio.lowlevel.current_token()
        self._account = BudgetAccount(budget, self._notify_exhausted)

    def find_error(self) -> Error | None:
        return self._usage_error or find_budget_error(self._budget)

    async def update_usage(self) -> None:
        async with self._poll_lock:
            try:
                totals = subtract_acp_usage(await self._get_totals(), self._baseline)
            except ProcessExitedError:
                return
            except JsonRpcError:
                totals = {}
            if (usage := parse_acp_usage(totals)) is None:
                self._usage_error = _NO_USAGE
            elif usage.total_tokens and not self._is_closed:
                if totals.get("usageIsIncomplete") and usage.cost_usd is None:
                    usage = self._reported_usage or usage  # A cancelled subagent hides all cost.
                self._reported_usage = usage
                unreported = _subtract_tokens(self._response_tokens, usage)
                ratio = _weigh_tokens(unreported) / _weigh_tokens(usage)
                self._account.update(usage + unreported, ratio * (usage.cost_usd or 0))

    async def hold_if_exhausted(self, agent_id: str, call_id: object = None) -> None:
        """Return only if the agent may continue. The stop cancels a wait."""
        await self.update_usage()
        if error := self.find_error():
            self._held_agent_ids.add(agent_id)
            self._stop_if_paused()
            await anyio.sleep(callback_scope.HOOK_CALLBACK_TIMEOUT)
            self._stop_work(error, False)
            await anyio.sleep_forever()
        if call_id is not None:
            self._running_calls[str(call_id)] = agent_id

    def handle_update(self, update: Update) -> None:
        match update.update_type:
            case "subagent_spawned":
                self._agent_ids.add(str(update.child_session_id))
            case "subagent_finished":
                self._agent_ids.discard(str(update.child_session_id))
            case "response_completed":
                if usage := parse_usage(decode_field(update.usage)):
                    self._response_tokens += usage
                else:
                    self._usage_error = _NO_USAGE
            case "tool_call_update" if update.status in ("completed", "failed"):
                if self._running_calls.pop(str(update.tool_call_id), None) is None:
                    start_background_task(self._stop_if_exhausted)  # An invalid call has no hook.

    def close(self) -> None:
        self._is_closed = True
        self._account.close()

    def _notify_exhausted(self) -> None:
        with contextlib.suppress(anyio.RunFinishedError):
            self._token.try_run_sync_soon(self._stop_if_paused)

    def _stop_if_paused(self) -> None:
        paused_ids = {*self._held_agent_ids, *self._running_calls.values()}
        if not self._is_closed and self._agent_ids <= paused_ids and (error := self.find_error()):
            self._stop_work(error, True)

    async def _stop_if_exhausted(self) -> None:
        await self.update_usage()
        if not self._is_closed and (error := self.find_error()):
            self._stop_work(error, False)


def _subtract_tokens(minuend: Usage, subtrahend: Usage) -> Usage:
    """Return the excess of each count, with a cost of 0 so that a sum keeps the known cost."""
    pairs = zip(astuple(minuend)[:4], astuple(subtrahend)[:4], strict=True)
    uncached, cache_read, cache_creation, output = counts = [max(a - b, 0) for a, b in pairs]
    return Usage(uncached, cache_read, cache_creation, output, sum(counts), 0, 0, 0.0)


def _weigh_tokens(usage: Usage) -> float:
    """Weigh the counts by the usual proportions of their prices."""
    uncached = usage.input_tokens + usage.cache_creation_input_tokens
    return uncached + usage.cache_read_input_tokens / 4 + usage.output_tokens * 5
