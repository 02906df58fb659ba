"""Token counts and cost, and how they add up."""

from collections.abc import Iterable
from typing import Protocol

import msgspec

TICKS_PER_USD = 10**10


class ModelUsage(msgspec.Struct, frozen=True):
    """One model's share of a `Usage`. The fields mean the same as there."""

    model: str
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    cost_usd: float | None = None


class _HasUsage(Protocol):
    @property
    def usage(self) -> Usage | None: ...


class Usage(msgspec.Struct, frozen=True, tag="usage_total"):
    """What a whole run used. A run whose counts are not all known has no `Usage`.

    Attributes:
        input_tokens: Input that was neither read from the cache nor written to it.
        cache_read_input_tokens: Input read from the cache.
        cache_creation_input_tokens: Input written to the cache.
        output_tokens: Output.
        total_tokens: The sum of the four counts above.
        reasoning_tokens: The reasoning that the model reported, or `None` if unknown.
        cost_ticks: The exact cost, at 10^10 ticks a dollar, or `None` if unknown.
        cost_usd: The cost in dollars, or `None` if unknown.
        models: The share of each model. Empty if unknown.
    """

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    total_tokens: int
    reasoning_tokens: int | None = None
    cost_ticks: int | None = None
    cost_usd: float | None = None
    models: tuple[ModelUsage, ...] = ()

    def __add__(self, other: Usage) -> Usage:
        """Add field by field. A field that is unknown on either side is unknown in the sum."""
        if not isinstance(other, Usage):
            return NotImplemented
        if self == ZERO_USAGE or other == ZERO_USAGE:
            return other if self == ZERO_USAGE else self
        ticks = _add_optional(self.cost_ticks, other.cost_ticks)
        return Usage(
            *_add_counts(self, other),
            self.total_tokens + other.total_tokens,
            _add_optional(self.reasoning_tokens, other.reasoning_tokens),
            ticks,
            _add_optional(self.cost_usd, other.cost_usd)
            if ticks is None
            else ticks / TICKS_PER_USD,
            _merge_by_model(self.models + other.models) if self.models and other.models else (),
        )

    @staticmethod
    def total(results: Iterable[_HasUsage]) -> Usage | None:
        """The sum over some results, or `None` if any of them has no usage."""
        total = ZERO_USAGE
        for result in results:
            if result.usage is None:
                return None
            total += result.usage
        return total


ZERO_USAGE = Usage(0, 0, 0, 0, 0, 0, 0, 0.0)
"""The identity of `+`."""


def add_known_usage(usages: Iterable[Usage | None]) -> Usage | None:
    """Return the sum of the known `usages`, which is a lower bound, or `None` if there is none."""
    known_usages = list(filter(None, usages))
    return sum(known_usages, ZERO_USAGE) if known_usages else None


def _add_optional[N: (int, float)](a: N | None, b: N | None) -> N | None:
    return None if a is None or b is None else a + b


def _add_counts(a: Usage | ModelUsage, b: Usage | ModelUsage) -> tuple[int, int, int, int]:
    return (
        a.input_tokens + b.input_tokens,
        a.cache_read_input_tokens + b.cache_read_input_tokens,
        a.cache_creation_input_tokens + b.cache_creation_input_tokens,
        a.output_tokens + b.output_tokens,
    )


def _merge_by_model(shares: tuple[ModelUsage, ...]) -> tuple[ModelUsage, ...]:
    merged: dict[str, ModelUsage] = {}
    for share in shares:
        if seen := merged.get(share.model):
            cost = _add_optional(seen.cost_usd, share.cost_usd)
            share = ModelUsage(share.model, *_add_counts(seen, share), cost)
        merged[share.model] = share
    return tuple(merged.values())
