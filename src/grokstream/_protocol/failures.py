"""The `Error` for each way in which a turn can stop or a CLI can exit."""

from typing import Literal
lazy import signal

import msgspec

from .._types.events import Error, Verification
from .._types.result import RunError, RunResult
from .._types.settings import Settings
from .classification import classify_report
from .framing import decode_field

CANCELLED = Error("The run was stopped before it ended.", "cancelled")
MAX_TURNS = Error("The run reached `max_turns` before it had an answer.", "max_turns")
REPEATED_CALLS_CATEGORY = "action_stationarity"  # The stop reason is the normal one.
REPEATED_CALLS = Error("The CLI stopped the turn: the model kept repeating one call.", "max_turns")
APPROVAL_REQUIRED = Error(
    "A tool call required approval, so the work was not done. "
    "Widen `permissions` or `allow`, or set `approve`.",
    "permission",
)

_STOP_ERRORS = {
    "cancelled": Error("The CLI cancelled the turn.", "cancelled"),
    "refusal": Error("The model refused to answer.", "refusal"),
    "maxtokens": Error("The answer was truncated at the model's token limit.", "max_tokens"),
    "maxturnrequests": MAX_TURNS,
}


def find_stop_error(stop_reason: str | None, schema_error: object) -> Error | None:
    """Return the `Error` for a stop reason, in any release's spelling, unless it is normal."""
    key = "endturn" if stop_reason is None else stop_reason.replace("_", "").lower()
    if key == "endturn":
        return None if schema_error is None else create_schema_error(schema_error)
    return _STOP_ERRORS.get(key, Error(f"The turn stopped for an unknown reason: {stop_reason!r}."))


def create_schema_error(detail: object) -> Error:
    return Error(f"The answer does not match the schema: {detail}", "schema")


def create_verification_error(verification: Verification) -> Error:
    output = "\n".join(verification.output[-2000:].strip().splitlines()[-20:])
    message = f"`verify` failed on attempt {verification.attempt_count}, the last.\n{output}"
    return Error(message.strip(), "verification")


def create_exit_error(exit_code: int, stderr: str, stdout_tail: str = "") -> Error:
    """Return the `Error` for a CLI that exited without reporting one."""
    error = classify_report(stderr) if stderr.strip() else Error(stdout_tail)
    return Error(_describe_exit(exit_code, error.message), error.kind if exit_code > 0 else "other")


def create_termination_error(reason: str) -> Error:
    """Return the `Error` for a CLI that its supervisor ended for an unusual `reason`."""
    return Error(f"The CLI was terminated: {reason}")


def create_missing_end_error(stdout_tail: str) -> Error:
    """Return the `Error` for output with no `end` line, with the cause if the tail shows one."""
    message = "The CLI's output stopped without an `end` line."
    last_line = stdout_tail.rpartition("\n")[2]
    if "}\r{" in last_line:
        message += " Its lines end in a bare CR, and must end in LF or CRLF."
    elif last_line and decode_field(msgspec.Raw(last_line), dict) is None:
        message += f" It must be one JSON object a line, and it ends in {last_line[-200:]!r}."
    return Error(message, "protocol")


def create_timeout_error(settings: Settings, name: Literal["timeout", "idle_timeout"]) -> Error:
    cause = "The run took more than" if name == "timeout" else "The CLI was silent for"
    return Error(f"{cause} {getattr(settings, name):g} s (`{name}`), and was stopped.", "timeout")


def create_run_error(result: RunResult) -> RunError:
    """Return the exception for a failed result: the exit code, then stderr, else the error."""
    assert result.error is not None
    message = result.error.message
    if result.exit_code and not message.startswith(_describe_exit(result.exit_code, "")[:-1]):
        detail = classify_report(result.stderr).message if result.stderr.strip() else message
        message = _describe_exit(result.exit_code, detail)
    return RunError(message, result)


def _describe_exit(exit_code: int, detail: str) -> str:
    status = f"exited with code {exit_code}"
    if exit_code < 0:
        names = {int(number): number.name for number in signal.Signals}
        name = names.get(-exit_code, f"signal {-exit_code}")
        status = f"was killed by {name} (exit code {exit_code})"
    return f"The CLI {status}: {detail}" if detail else f"The CLI {status}."
