"""The events of a run."""

from typing import Any, Literal, get_args

import msgspec

from .usage import Usage

ErrorKind = Literal[
    "auth",
    "rate_limit",
    "quota",
    "server",
    "config",
    "permission",
    "max_turns",
    "max_tokens",
    "context_length",
    "budget",
    "refusal",
    "schema",
    "verification",
    "timeout",
    "cancelled",
    "overflow",
    "protocol",
    "other",
]
"""Why a run failed. `"other"` is for every case where naming a cause would be a guess."""


# Text and Thought have the shape of the CLI's own lines, so that a read decodes straight into them.
class Text(msgspec.Struct, frozen=True, gc=False, tag="text", rename={"text": "data"}):
    """A text delta. Append it to the text so far."""

    text: str


class TextReset(msgspec.Struct, frozen=True, tag="text_reset"):
    """Replace all text so far with `text`: the deltas held a retry's or a subagent's text.

    Folding `Text` and `TextReset` gives `RunResult.text`.
    """

    text: str


class Thought(msgspec.Struct, frozen=True, gc=False, tag="thought", rename={"text": "data"}):
    """A delta of the model's reasoning. Needs `activity=True`."""

    text: str


class SessionId(msgspec.Struct, frozen=True, tag="session_id"):
    """The turn has ended, in this session."""

    session_id: str


class Error(msgspec.Struct, frozen=True, tag="error"):
    """Why the run failed. A failed run has exactly one, and it is the last event."""

    message: str
    kind: ErrorKind = "other"


class ToolCall(msgspec.Struct, frozen=True, tag="tool_call"):
    """The model asks for a tool. Needs `activity=True`.

    Attributes:
        id: Ties the call to its `ToolResult`.
        name: The tool, such as `"read_file"`.
        input: The model's arguments.
        kind: The CLI's category for the tool, such as `"read"` or `"execute"`.
        session_id: The run's session. `None` in a headless run.
        subagent_id: The subagent that makes the call. `None` for the main agent, and in a
            headless run, whose stream does not label calls.
    """

    id: str
    name: str
    input: dict[str, Any] = {}
    kind: str | None = None
    session_id: str | None = None
    subagent_id: str | None = None


class ToolResult(msgspec.Struct, frozen=True, tag="tool_result"):
    """A tool has finished. Needs `activity=True`.

    Attributes:
        id: The id of the `ToolCall`.
        output: Its output, as text.
        failed: True if it was denied or failed, or was a command that did not exit 0.
    """

    id: str
    output: str
    failed: bool = False


class PlanStep(msgspec.Struct, frozen=True):
    """One item of a `Plan`. `status` is `"pending"`, `"in_progress"` or `"completed"`."""

    content: str
    status: str = "pending"


class Plan(msgspec.Struct, frozen=True, tag="plan", rename={"steps": "entries"}):
    """The agent's whole to-do list, each time that it changes. Needs `activity=True`."""

    steps: tuple[PlanStep, ...]


class ToolProgress(msgspec.Struct, frozen=True, tag="tool_progress"):
    """New output of the running `ToolCall` with this `id`. Needs `activity=True` and ACP."""

    id: str
    output: str


class FileEdit(msgspec.Struct, frozen=True, tag="file_edit"):
    """The `ToolCall` with this `id` replaced text in a file. Needs `activity=True` and ACP."""

    id: str
    path: str
    old_text: str
    new_text: str


class SubagentStart(msgspec.Struct, frozen=True, tag="subagent_start"):
    """A subagent has started. Needs `activity=True` and ACP."""

    subagent_id: str
    description: str = ""


class SubagentEnd(msgspec.Struct, frozen=True, tag="subagent_end"):
    """A subagent has ended. Needs `activity=True` and ACP."""

    subagent_id: str
    failed: bool = False


class Retry(msgspec.Struct, frozen=True, tag="retry"):
    """The CLI retries a model request. Needs `activity=True` and ACP."""

    attempt: int
    reason: str = ""


class Compaction(msgspec.Struct, frozen=True, tag="compaction"):
    """The CLI replaced the history with a summary. Needs `activity=True` and ACP."""

    tokens_before: int | None = None
    tokens_after: int | None = None


class Verification(msgspec.Struct, frozen=True, tag="verification"):
    """The outcome of `verify`. It is an event after each attempt, and the last is in the result.

    Attributes:
        passed: Whether the check passed.
        attempt_count: How many times the check has run, this time included.
        output: The end of the command's output, or the reason that the function returned.
    """

    passed: bool
    attempt_count: int
    output: str


class Question(msgspec.Struct, frozen=True):
    """A question of the agent, for the `on_question` setting.

    Attributes:
        text: The question.
        options: The labels of the suggested answers.
        multiple: Whether several labels may be chosen.
    """

    text: str
    options: tuple[str, ...] = ()
    multiple: bool = False


_ToolActivity = ToolCall | ToolResult | ToolProgress | FileEdit
_Activity = _ToolActivity | Thought | Plan | SubagentStart | SubagentEnd | Retry | Compaction

Event = Text | TextReset | SessionId | Usage | Verification | Error | _Activity
"""Any event. `msgspec.json.decode(data, type=Event)` reads an encoded one back."""

ACTIVITY_TYPES = frozenset(get_args(_Activity))
