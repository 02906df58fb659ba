"""Letting the CLI save a refreshed login before it is killed.

The issuer invalidates a refresh token when it receives it. If the CLI is killed before it saves the
new one, its next start deletes the login. Throughout a refresh the CLI holds a `flock` on
`auth.json.lock`, which contains `PID:TIMESTAMP`, and it saves by renaming a file to `auth.json`.
"""

import os
import signal
import sys
import time
lazy import fcntl

from .tree import ProcessTree

REFRESH_TIMEOUT = 5
_POLL_INTERVAL = 0.002
_KILL_INTERVAL = 0.05


class LoginRefresh:
    """A refresh in progress in the process `pid`, which belongs to `tree`."""

    def __init__(self, lock_path: str, pid: int, tree: ProcessTree) -> None:
        self.pid = pid
        self._lock_path = lock_path
        self._tree = tree
        self._login_inode = self._get_login_inode()
        self._deadline = time.monotonic() + REFRESH_TIMEOUT
        if sys.platform == "linux":
            self._suspend_on_rename()

    def wait_until_saved(self) -> None:
        """Wait for the refresh, at most `REFRESH_TIMEOUT`, and kill every other process."""
        next_kill = 0.0
        while (now := time.monotonic()) < self._deadline:
            is_suspended = self._is_suspended()
            if self._get_login_inode() != self._login_inode:
                return
            # The pid reads as 0 while the holder rewrites its timestamp.
            holder_pid = _read_holder_pid(self._lock_path)
            if holder_pid not in (0, self.pid) or not _is_locked(self._lock_path):
                return
            if is_suspended:  # another file was renamed
                os.kill(self.pid, signal.SIGCONT)
            if now >= next_kill:
                self._tree.kill_processes(self.pid)
                next_kill = now + _KILL_INTERVAL
            time.sleep(_POLL_INTERVAL)

    def _suspend_on_rename(self) -> None:
        """Have the kernel stop the CLI as it saves: polling alone would let it call the model."""
        try:
            directory_fd = os.open(os.path.dirname(self._lock_path), os.O_RDONLY)
            fcntl.fcntl(directory_fd, fcntl.F_SETOWN, self.pid)
            fcntl.fcntl(directory_fd, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(directory_fd, fcntl.F_NOTIFY, fcntl.DN_RENAME | fcntl.DN_MULTISHOT)
        except OSError:  # the kernel has no dnotify
            return

    def _is_suspended(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG) is not None
        except ChildProcessError:
            return False

    def _get_login_inode(self) -> int | None:
        try:
            return os.stat(self._lock_path.removesuffix(".lock")).st_ino
        except OSError:
            return None


def find_login_refresh(lock_path: str | None, tree: ProcessTree) -> LoginRefresh | None:
    """Return the refresh, if a process of `tree` holds the lock at `lock_path`."""
    if lock_path and tree.contains_process(pid := _read_holder_pid(lock_path)):
        return LoginRefresh(lock_path, pid, tree) if _is_locked(lock_path) else None
    return None


def _read_holder_pid(lock_path: str) -> int:
    """Return the pid of the last holder, which may have released the lock, or 0."""
    try:
        with open(lock_path, "rb", buffering=0) as file:
            return int(file.read(64).partition(b":")[0])
    except OSError, ValueError:
        return 0


def _is_locked(lock_path: str) -> bool:
    try:
        with open(lock_path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
