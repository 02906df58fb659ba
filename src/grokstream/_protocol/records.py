"""The engine-neutral records that the reducer folds. Both codecs produce them.

A `Raw` field is decoded only when it is needed, and separately from the rest of its line. A record
with a tag also decodes directly from the headless line of that type.
"""

import msgspec
from msgspec import Raw

from .._types.events import Error, Event, Text, Thought
from .._types.usage import Usage
from .framing import NULL
from .tool_records import PlanRecord, ToolCallRecord, ToolUpdateRecord


class TextDeltas(msgspec.Struct, gc=False):
    """Consecutive deltas, which every layer handles as one record."""

    events: list[Text]


class ThoughtDeltas(msgspec.Struct, gc=False):
    events: list[Thought]


class ResponseEnd(msgspec.Struct, gc=False, tag="usage"):
    """One model response is complete. `usage` is `NULL` if the server reported none."""

    usage: Raw = NULL


class SubagentResponseEnd(msgspec.Struct, gc=False):
    """As `ResponseEnd`, but the main agent's message continues."""

    usage: Raw = NULL


class ResponseDiscarded(msgspec.Struct):
    """The CLI retries the current response, so its text is not part of the result."""


class UncountedUsage(msgspec.Struct, tag="auto_compact_started"):
    """The CLI made a model request that its total omits."""


class MaxTurnsReached(msgspec.Struct, tag="max_turns_reached"):
    pass


class TurnTranscript(msgspec.Struct, frozen=True):
    """What the session's files record of the turn. It precedes the `TurnEnd`.

    `text` and `answer` are `None` if the files do not determine them.
    """

    text: str | None = None
    answer: str | None = None
    has_uncounted_usage: bool = False
    is_rate_limited: bool = False
    has_repeated_calls: bool = False


class TurnEnd(msgspec.Struct, frozen=True, kw_only=True):
    """The CLI's last report on a turn.

    Attributes:
        usage: The CLI's total, which is a lower bound unless `is_usage_complete`.
        value: The structured output.
        is_error_report: Whether this is an `error` line or a JSON-RPC error.
    """

    session_id: str | None = None
    usage: Usage | None = None
    is_usage_complete: bool = True
    error: Error | None = None
    stop_reason: str | None = None
    value: Raw | None = None
    is_error_report: bool = False


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """The last record of every turn: what the engine knows from outside the stream.

    Attributes:
        error: Why the engine ended the turn, if it did.
        session_id: The session, if it exists on disk.
        stdout_tail: The last lines of raw stdout.
    """

    error: Error | None = None
    exit_code: int | None = None
    stderr: str = ""
    session_id: str | None = None
    stdout_tail: str = ""


type Record = (
    TextDeltas
    | ThoughtDeltas
    | ToolCallRecord
    | ToolUpdateRecord
    | PlanRecord
    | ResponseEnd
    | SubagentResponseEnd
    | ResponseDiscarded
    | UncountedUsage
    | MaxTurnsReached
    | TurnTranscript
    | TurnEnd
    | Outcome
    | Event
)
