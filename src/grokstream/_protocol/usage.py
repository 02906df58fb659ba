"""Parsing of usage. A count that is missing or malformed makes the whole usage unknown."""

import math
from typing import Any, TypeIs

from .._types.usage import TICKS_PER_USD, ModelUsage, Usage
from .framing import Json

type _Counts = tuple[int, int, int, int]

_TOTAL_KEYS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
_MODEL_KEYS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
_ACP_KEYS = ("inputTokens", "cachedReadTokens", "cacheCreationTokens", "outputTokens")


def parse_usage(
    totals: Any, ticks: Any = None, dollars: Any = None, models: Any = None
) -> Usage | None:
    """Parse the usage of one response, or the fields of an `end` or `error` line."""
    counts = _parse_counts(totals, _TOTAL_KEYS)
    if counts is None:
        return None
    shares = [
        (name, _parse_counts(row, _MODEL_KEYS), row.get("costUSD"))
        for name, row in _list_model_rows(models)
    ]
    return _create_usage(counts, totals.get("reasoning_tokens"), ticks, dollars, shares)


def parse_acp_usage(totals: Any) -> Usage | None:
    """Parse the usage of an ACP prompt or session. It can be flagged `usageIsIncomplete`."""
    counts = _parse_acp_counts(totals)
    if counts is None:
        return None
    shares = [
        (name, _parse_acp_counts(row), _parse_cost(_get_acp_ticks(row), None))
        for name, row in _list_model_rows(totals.get("modelUsage"))
    ]
    ticks = _get_acp_ticks(totals)
    return _create_usage(counts, totals.get("reasoningTokens"), ticks, None, shares)


def subtract_acp_usage(totals: Json, baseline: Json) -> Json:
    """Return the growth of a session's cumulative `totals` since `baseline`."""
    growth = dict(totals)
    for key, earlier in baseline.items():
        if _is_count(earlier) and _is_count(totals.get(key)):
            growth[key] -= earlier
        elif isinstance(earlier, dict) and isinstance(totals.get(key), dict):
            growth[key] = subtract_acp_usage(totals[key], earlier)
    return growth


def _parse_acp_counts(row: Any) -> _Counts | None:
    counts = _parse_counts(row, _ACP_KEYS)
    if counts is None:
        return None
    all_input, cache_read, cache_creation, output = counts  # ACP's input includes the cache.
    uncached = all_input - cache_read - cache_creation
    return (uncached, cache_read, cache_creation, output) if uncached >= 0 else None


def _get_acp_ticks(row: Json) -> Any:
    return None if row.get("costIsPartial") else row.get("costUsdTicks")


def _parse_counts(row: Any, keys: tuple[str, ...]) -> _Counts | None:
    if not isinstance(row, dict):
        return None
    uncached, cache_read, cache_creation, output = map(row.get, keys)
    # Releases before 1.0 have no count of cache creation.
    counts: Any = (uncached, cache_read, 0 if cache_creation is None else cache_creation, output)
    return counts if all(map(_is_count, counts)) else None


def _list_model_rows(models: Any) -> list[tuple[str, Json]]:
    rows = models.items() if isinstance(models, dict) else ()
    return [(name, row if isinstance(row, dict) else {}) for name, row in rows]


def _create_usage(
    counts: _Counts,
    reasoning_tokens: Any,
    ticks: Any,
    dollars: Any,
    shares: list[tuple[str, _Counts | None, Any]],
) -> Usage:
    cost = _parse_cost(ticks, dollars)
    models = tuple(
        ModelUsage(name, *share, None if cost is None else _parse_cost(None, share_cost))
        for name, share, share_cost in shares
        if share
    )
    return Usage(
        *counts,
        sum(counts),
        reasoning_tokens if _is_count(reasoning_tokens) else None,
        ticks if _is_count(ticks) else None,
        cost,
        models if len(models) == len(shares) else (),
    )


def _parse_cost(ticks: Any, dollars: Any) -> float | None:
    if _is_count(ticks):
        return ticks / TICKS_PER_USD
    is_valid = _is_count(dollars) or (isinstance(dollars, float) and 0 <= dollars < math.inf)
    return float(dollars) if is_valid else None


def _is_count(value: Any) -> TypeIs[int]:
    return type(value) is int and 0 <= value < 2**64
