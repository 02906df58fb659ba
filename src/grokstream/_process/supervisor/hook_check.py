"""Detects a headless CLI that starts a turn without grokstream's hooks, which it drops silently.

The CLI awaits its UserPromptSubmit hooks, then logs `loop_started`, and only then calls the model.
Ours creates a marker file, so that log entry with no marker means no hooks. SessionStart hooks
would not do, because CLI 1.0.41 does not await them.
A stand-in for the CLI writes no log, and so never fails the check.
"""

import os

HOOKS_DROPPED = "hooks-dropped"
"""The reason in the supervisor's report."""

_LOG_NAME = "events.jsonl"
# Seconds between checks. The CLI creates the log over 40 ms before it calls the model.
_INTERVAL_WITHOUT_LOG = 0.015
_INTERVAL = 0.002


def get_log_size(session_directory: str | None) -> int:
    """Return the `log_offset` of the next turn."""
    path = os.path.join(session_directory or "", _LOG_NAME)
    return os.path.getsize(path) if session_directory and os.path.exists(path) else 0


class HookCheck:
    """The check of one turn.

    Args:
        parent: The directory that will contain the session's, or `None` if its name is a hash
            that the CLI has yet to compute.

    Attributes:
        interval: Seconds until the next check. It is infinite once the marker exists.
    """

    def __init__(
        self, marker: str, sessions: str, parent: str | None, session_id: str, log_offset: int
    ) -> None:
        self.interval = 0.0
        self._marker, self._sessions, self._parent = marker, sessions, parent
        self._session_id, self._log_offset = session_id, log_offset

    def has_failed(self) -> bool:
        logs = self._read_logs()  # before the marker, which is created before the log entry
        if os.path.exists(self._marker):
            self.interval = float("inf")
            return False
        self.interval = _INTERVAL if logs else _INTERVAL_WITHOUT_LOG
        return any(b'"loop_started"' in log for log in logs)

    def _read_logs(self) -> list[bytes]:
        parents, logs = [self._parent] if self._parent else [], []
        if not parents and os.path.isdir(self._sessions):
            names = (name for name in os.listdir(self._sessions) if not name.startswith("%2F"))
            parents = [os.path.join(self._sessions, name) for name in names]
        for parent in parents:
            try:
                with open(os.path.join(parent, self._session_id, _LOG_NAME), "rb") as file:
                    file.seek(self._log_offset)
                    logs.append(file.read(1 << 20))
            except OSError:
                continue
        return logs
