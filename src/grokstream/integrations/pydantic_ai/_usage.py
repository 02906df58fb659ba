"""A run's usage in pydantic-ai's terms."""

from decimal import Decimal
from typing import Any

from pydantic_ai import RequestUsage

from grokstream import RunResult

from .._shared import count_input_tokens


def convert_usage(result: RunResult[Any] | None) -> RequestUsage:
    """Return the known counts. `unmeasured_requests` marks them as a lower bound."""
    if result is None or (usage := result.partial_usage) is None:
        return RequestUsage(unmeasured_requests=1)
    return RequestUsage(
        input_tokens=count_input_tokens(usage),
        cache_read_tokens=usage.cache_read_input_tokens,
        cache_write_tokens=usage.cache_creation_input_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=usage.reasoning_tokens or 0,
        cost=None if usage.cost_usd is None else Decimal(str(usage.cost_usd)),
        unmeasured_requests=0 if result.usage else 1,
    )
