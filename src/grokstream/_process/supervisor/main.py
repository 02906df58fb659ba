"""The supervisor's main loop: wait until the run ends, clean up, and report."""

import marshal
import os
import select
import signal
import time
lazy import fcntl
lazy import termios
lazy from typing import Any

from .child import start_child
from .hook_check import HOOKS_DROPPED, HookCheck
from .login import find_login_refresh
from .removal import remove_tree
from .tree import ProcessTree, PsutilTree, SubreaperTree

STDERR_HEAD_SIZE = 16 * 1024
STDERR_TAIL_SIZE = 48 * 1024

# Timers that trigger an action. Any other timer ends the run.
KILL_ORPHANS_TIMER = "kill-orphans"
_CHECK_PIPE_TIMER = "check-pipe"
_CHECK_HOOKS_TIMER = "check-hooks"
_SCAN_TIMER = "scan-descendants"

_STDOUT_FD = 1
_CONTROL_FD = 2
_KILL_TIMEOUT = 5
_KILL_INTERVAL = 0.02


class _StderrBuffer:
    """The head and the tail of the child's stderr."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._head = self._tail = b""
        self._size = 0
        os.set_blocking(fd, False)

    def read_available(self) -> None:
        try:
            data = os.read(self.fd, 1 << 20)
        except BlockingIOError:
            return
        head_space = STDERR_HEAD_SIZE - len(self._head)
        self._head += data[:head_space]
        self._tail = (self._tail + data[head_space:])[-STDERR_TAIL_SIZE:]
        self._size += len(data)

    def get_content(self) -> bytes:
        omitted = self._size - len(self._head) - len(self._tail)
        return self._head + (b"\n[%d bytes left out]\n" % omitted if omitted else b"") + self._tail


class _Supervisor:
    def __init__(self, config: dict[str, Any], tree: ProcessTree) -> None:
        self._config = config
        self._tree = tree
        self._stderr = _StderrBuffer(config["stderr_reader"])
        self._signal_fd = _route_signals_to_pipe()
        self._deadlines: dict[str, float] = {}
        self._hook_check = config["hook_check"] and HookCheck(*config["hook_check"])
        if self._hook_check:
            self._deadlines[_CHECK_HOOKS_TIMER] = 0
        self._control_buffer = b""
        self._unread_size = bytes(4)

    def run(self) -> None:
        config, refresh = self._config, None
        try:
            # The host writes once the scratch directory is complete.
            is_ready = os.read(config["ready_reader"], 1)
            reason = self._wait_for_end() if is_ready else "stopped"
            if refresh := find_login_refresh(config["login_lock"], self._tree):
                self._kill_processes(refresh.pid)
                self._send_report(reason, is_detached=True)
                refresh.wait_until_saved()
        except OSError as error:
            reason = str(error)
        finally:
            self._kill_processes()
            if config["scratch_path"]:
                remove_tree(config["scratch_path"])
        if not refresh:
            self._send_report(reason, is_detached=False)

    def _wait_for_end(self) -> str:
        """Return "" when the child exits, or else the reason to kill it."""
        config, tree, deadlines = self._config, self._tree, self._deadlines
        tree.pid = start_child(config["command_fd"], config["child_stderr"])
        os.close(0)  # so that the host's writes fail once the child has exited
        timers = {
            "timeout": config["timeout"],
            "idle": config["idle_timeout"],
            _CHECK_PIPE_TIMER: config["idle_timeout"] and config["idle_interval"],
            _SCAN_TIMER: tree.scan_interval,
        }
        now = time.monotonic()
        deadlines.update((name, now + seconds) for name, seconds in timers.items() if seconds)
        tree.reap_children()
        # A fork of the host can keep the control socket open after the host has died.
        while tree.exit_code is None and os.getppid() == config["host_pid"]:
            timeout = min(deadlines.values(), default=float("inf")) - time.monotonic()
            ready = _poll([_CONTROL_FD, self._signal_fd, self._stderr.fd], timeout)
            if self._stderr.fd in ready:
                self._stderr.read_available()
            if self._signal_fd in ready:
                signal_numbers = set(os.read(self._signal_fd, 4096))
                tree.reap_children()
                if tree.exit_code is not None:
                    break
                if signal_numbers != {signal.SIGCHLD}:
                    return "its supervisor process received a signal"
            if _CONTROL_FD in ready and not self._read_timers():
                break
            if expired_timer := self._run_timers():
                return expired_timer
        if self._hook_check and self._hook_check.has_failed():
            return HOOKS_DROPPED
        return "stopped" if tree.exit_code is None else ""

    def _read_timers(self) -> bool:
        """Apply the lines on the control socket. Return False at end of file."""
        data = os.read(_CONTROL_FD, 1 << 16)
        *lines, self._control_buffer = (self._control_buffer + data).split(b"\n")
        for line in lines:
            name, _, seconds = line.decode().rpartition(" ")
            self._deadlines[name] = time.monotonic() + float(seconds)
            if seconds == "inf":
                del self._deadlines[name]
        return bool(data)

    def _run_timers(self) -> str | None:
        """Act on the expired timers. Return the name of one that ends the run, if any."""
        config, deadlines, now = self._config, self._deadlines, time.monotonic()
        idle_deadline = deadlines.get("idle", float("inf"))
        if config["idle_timeout"] and now >= min(deadlines[_CHECK_PIPE_TIMER], idle_deadline):
            if self._has_unread_activity():
                deadlines["idle"] = max(idle_deadline, now + config["idle_timeout"])
            deadlines[_CHECK_PIPE_TIMER] = now + config["idle_interval"]
        for name in [name for name, deadline in deadlines.items() if now >= deadline]:
            del deadlines[name]
            if name == _SCAN_TIMER:
                self._tree.record_descendants()
                deadlines[name] = now + (self._tree.scan_interval or 0)
            elif name == _CHECK_HOOKS_TIMER:
                if self._hook_check.has_failed():
                    return HOOKS_DROPPED
                deadlines[name] = now + self._hook_check.interval
            elif name != KILL_ORPHANS_TIMER:
                return name
            elif self._tree.kill_orphans():
                deadlines[name] = now + _KILL_INTERVAL  # for the next generation
        return None

    def _has_unread_activity(self) -> bool:
        """The host reports the output that it reads. Unread output shows only in the pipe."""
        previous_size = self._unread_size
        self._unread_size = fcntl.ioctl(self._config["stdout_reader"], termios.FIONREAD, bytes(4))
        return self._unread_size != previous_size or not _poll([_STDOUT_FD], 0, writable=True)

    def _kill_processes(self, spared_pid: int = 0) -> None:
        """Kill generation after generation, until only unkillable processes can remain."""
        deadline = time.monotonic() + _KILL_TIMEOUT
        while self._tree.kill_processes(spared_pid) and time.monotonic() < deadline:
            if _poll([self._signal_fd], _KILL_INTERVAL):
                os.read(self._signal_fd, 4096)

    def _send_report(self, reason: str, *, is_detached: bool) -> None:
        """Send the report. `is_detached` tells the host not to wait for this process to exit."""
        self._stderr.read_available()
        report = reason, self._tree.exit_code, self._stderr.get_content(), is_detached
        try:
            with open(_CONTROL_FD, "wb", closefd=False) as control:
                marshal.dump(report, control)
            os.dup2(self._config["stderr_writer"], _CONTROL_FD)  # end of file for the host
            # Wake the host's reader, in case another process keeps the pipe open.
            if _poll([_STDOUT_FD], 0, writable=True):
                os.write(_STDOUT_FD, b"\n\n")
        except OSError:  # the host has closed the socket
            return


def _route_signals_to_pipe() -> int:
    """Return a descriptor from which the number of each signal can be read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _poll(fds: list[int], timeout: float, *, writable: bool = False) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLOUT if writable else select.POLLIN)
    return [fd for fd, _ in poll.poll(min(max(timeout, 0), 86400) * 1000)]


def main(config: dict[str, Any]) -> None:
    for fd in config["inherited_fds"]:
        os.set_inheritable(fd, False)
    psutil_directory = config["psutil_directory"]
    tree = PsutilTree(psutil_directory) if psutil_directory else SubreaperTree()
    _Supervisor(config, tree).run()
    os._exit(0)  # the interpreter's finalization would only delay the host
