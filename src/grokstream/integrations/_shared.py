"""What the integrations have in common."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Self

import msgspec

from grokstream import Changes, Event, Grok, RunResult, Text, Thought, Usage

type OnResult = Callable[[RunResult[Any]], object] | None

AGENT_NAME = "grok-build"


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Add the install command of the extra `name` to the error of a failed import."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"This integration needs an extra: pip install 'grokstream[{name}]'"
        # Without `name=`, the traceback appends no suggestion of a similar module.
        raise ModuleNotFoundError(f"{error}. {advice}") from error


def count_input_tokens(usage: Usage) -> int:
    """Return the input tokens as the frameworks count them, which includes the cached ones."""
    return usage.total_tokens - usage.output_tokens


def get_requested_model(grok: Grok) -> str | None:
    return grok.endpoint.model if grok.endpoint else grok.model


def get_reported_model(usage: Usage | None) -> str | None:
    """Return the model that produced `usage`, or `None` if there are several or none is known."""
    return usage.models[0].model if usage and len(usage.models) == 1 else None


async def invoke_optional[T](callback: Callable[[T], object] | None, argument: T) -> None:
    """Call `callback` if there is one, and await its result if that is awaitable."""
    if callback and isinstance(result := callback(argument), Awaitable):
        await result


def merge_deltas(events: Iterable[Any]) -> Iterator[Event]:
    """Join adjacent deltas, because a framework's cost for each event is far above the core's."""
    for event_type, group in groupby(events, type):
        if event_type is Text or event_type is Thought:
            yield event_type("".join([delta.text for delta in group]))
        else:
            yield from group


class Checkpoint(msgspec.Struct, frozen=True):
    """What a later run needs to continue a finished one. It holds no process."""

    session_id: str
    changes: Changes | None

    @classmethod
    def from_result(cls, result: RunResult[Any]) -> Self | None:
        return cls(result.session_id, result.changes) if result.session_id else None

    async def load_options(self, grok: Grok) -> dict[str, Any]:
        """Return the run options. Raises `SessionError` if the session is missing or corrupt."""
        return {"resume": await grok.capture(self.session_id), "initial_changes": self.changes}
