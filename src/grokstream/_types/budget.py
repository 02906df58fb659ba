"""A limit on usage that many runs share."""

import threading
from collections.abc import Callable

from .arguments import check_positive
from .events import Error
from .usage import ZERO_USAGE, Usage


class Budget:
    """A limit on cost, tokens or both, shared by every run that is given this object.

    It is thread-safe. Once it is reached, no further model request starts.

    Args:
        cost_usd: The limit in dollars. A server that reports no cost then fails the run.
        total_tokens: The limit on `Usage.total_tokens`.
    """

    def __init__(self, cost_usd: float | None = None, total_tokens: int | None = None) -> None:
        check_positive("cost_usd", cost_usd, float)
        check_positive("total_tokens", total_tokens, int)
        self.cost_usd = cost_usd
        self.total_tokens = total_tokens
        self._lock = threading.Lock()
        self._finished_usage = ZERO_USAGE
        self._running_usage: dict[BudgetAccount, Usage] = {}
        self._estimated_costs: dict[object, float] = {}

    def __repr__(self) -> str:
        return f"Budget(cost_usd={self.cost_usd}, total_tokens={self.total_tokens})"

    @property
    def spent(self) -> Usage:
        """The usage known so far, including that of runs in flight."""
        with self._lock:
            return sum(self._running_usage.values(), self._finished_usage)


class BudgetAccount:
    """One session's share of a `Budget`.

    `on_exhausted` is called, on any thread, when the usage of any session reaches the budget.
    """

    def __init__(self, budget: Budget, on_exhausted: Callable[[], object]) -> None:
        self._budget = budget
        self._on_exhausted = on_exhausted
        self._key = object()  # An estimate can outlive the account.
        self.update(ZERO_USAGE)

    def update(self, usage: Usage, estimated_cost_usd: float = 0) -> None:
        """Replace the usage so far. The estimate counts towards the limit, but not in `spent`."""
        with self._budget._lock:
            self._budget._running_usage[self] = usage
            self._budget._estimated_costs[self._key] = estimated_cost_usd
            if not estimated_cost_usd:
                del self._budget._estimated_costs[self._key]
            accounts = list(self._budget._running_usage)
        if usage is not ZERO_USAGE and find_budget_error(self._budget):
            for account in accounts:
                account._on_exhausted()

    def close(self) -> None:
        with self._budget._lock:
            self._budget._finished_usage += self._budget._running_usage.pop(self, ZERO_USAGE)


def find_budget_error(budget: Budget) -> Error | None:
    """Return the reason why no further model request may start, if there is one."""
    spent = budget.spent
    with budget._lock:
        estimated_cost = sum(budget._estimated_costs.values())
    if budget.total_tokens is not None and spent.total_tokens >= budget.total_tokens:
        message = f"The budget of {budget.total_tokens} tokens is reached: {spent.total_tokens}."
    elif budget.cost_usd is None:
        return None
    elif spent.cost_usd is None:
        message = "The server reported no cost, so `Budget.cost_usd` cannot be enforced."
    elif round(spent.cost_usd + estimated_cost, 10) >= budget.cost_usd:
        message = f"The budget of ${budget.cost_usd:g} is reached: ${spent.cost_usd:g} is spent."
        if estimated_cost:
            message += f" Unfinished subagents have spent an estimated ${estimated_cost:.2g} more."
    else:
        return None
    return Error(message, "budget")
