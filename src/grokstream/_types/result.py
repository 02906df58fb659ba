"""The result of a run, the exceptions that carry one, and the observer that receives one."""

from typing import Any, Protocol

import msgspec

from .changes import Changes
from .errors import GrokError
from .events import Error, Event, Verification
from .usage import Usage


class RunResult[T = Any](msgspec.Struct, frozen=True):
    """The outcome of a run. A failed run keeps its partial text, usage and changes.

    Attributes:
        ok: True only if the run ended normally and passed `schema` and `verify`.
        text: All of the agent's messages, narration included.
        answer: The agent's last message.
        text_verified: Whether `text` and `answer` both come from the CLI's transcript. If not,
            those of a headless run can contain repeats from a retry, or a subagent's text.
        value: The validated output of a run with `schema=`, else `None`.
        session_id: The session, or `None` if none began.
        usage: Tokens and cost, or `None` if the counts are not all known.
        stop_reason: The CLI's reason for ending the turn, as it spelled it.
        error: Why the run failed, or `None`.
        exit_code: The CLI's exit code, or minus the signal that killed it. `None` for a CLI that
            grokstream ended or that is still running, as over ACP.
        stderr: The first 16 KiB and the last 48 KiB of the CLI's stderr.
        output: For logs: the CLI's error, else `text`, else the last lines of raw stdout.
        partial_usage: The known lower bound of the usage, which equals `usage` if that is known.
            `None` if no count is known.
        changes: What a run with `worktree=True` changed, else `None`.
        verification: The last outcome of `verify`, or `None` if it did not run.
    """

    ok: bool
    text: str
    answer: str
    text_verified: bool
    value: T
    session_id: str | None
    usage: Usage | None
    stop_reason: str | None
    error: Error | None
    exit_code: int | None
    stderr: str
    output: str
    partial_usage: Usage | None = None
    changes: Changes | None = None
    verification: Verification | None = None

    def __post_init__(self) -> None:
        if self.usage is not None:  # The JSON of version 0.1 has no `partial_usage`.
            msgspec.structs.force_setattr(self, "partial_usage", self.usage)


class RunError(GrokError):
    """A run failed.

    Attributes:
        result: The partial result. `result.error.kind` classifies the failure.
    """

    def __init__(self, message: str, result: RunResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result), self.__dict__


class BatchError(GrokError):
    """`run_many` could not start all of its jobs, or `run_best_of` could not apply its `key`.

    `__cause__` is the reason.

    Attributes:
        results: The result of each job that was started, in the order of the jobs, or that of each
            candidate.
    """

    def __init__(self, message: str, results: list[RunResult]) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results), self.__dict__


class Observer(Protocol):
    """Observes one run, for tracing or logs. See the `observer` setting of `Grok`."""

    def on_event(self, event: Event, /) -> None:
        """Called with every event, activity included, whatever the caller asked for.

        Text deltas can be merged, unless the caller receives them separately.
        """

    def on_result(self, result: RunResult, /) -> None:
        """Called once, however the run ends."""
