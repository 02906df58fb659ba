"""The supervisor's child and all of its descendants."""

import os
import signal
import sys
import time

lazy import psutil


class ProcessTree:
    """The processes of one run. `exit_code` is that of the child `pid`, once it has been reaped."""

    # Seconds between calls to `record_descendants`, if it needs any.
    scan_interval: float | None = None

    def __init__(self) -> None:
        self.pid = 0
        self.exit_code: int | None = None

    def reap_children(self) -> bool:
        """Reap the children that have exited, and return whether any child remains."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self.pid and self.exit_code is None:
                    self.exit_code = os.waitstatus_to_exitcode(exited[1])
        except ChildProcessError:
            return False
        return True

    def record_descendants(self) -> None:
        """Record the current descendants, on a platform where orphans are not adopted."""

    def contains_process(self, pid: int) -> bool:
        raise NotImplementedError

    def kill_orphans(self) -> bool:
        """Kill the processes that no longer descend from the child. Return whether any existed."""
        raise NotImplementedError

    def kill_processes(self, spared_pid: int = 0) -> bool:
        """Kill one or more generations, except `spared_pid`. Return whether any process existed."""
        raise NotImplementedError


class SubreaperTree(ProcessTree):
    """Linux. Only unreaped children are signalled, because their pids cannot have been reused."""

    def contains_process(self, pid: int) -> bool:
        while pid > 1:
            if (pid := _get_parent_pid(pid)) == os.getpid():
                return True
        return False

    def kill_orphans(self) -> bool:
        return self._kill_children(self.pid)

    def kill_processes(self, spared_pid: int = 0) -> bool:
        if not self.reap_children():
            return False
        found = self._kill_children(spared_pid)
        return (_is_child(spared_pid) and _kill_grandchildren(spared_pid)) or found

    def _kill_children(self, spared_pid: int) -> bool:
        spared_groups = {os.getpgrp(), _get_group(spared_pid)}
        children = [pid for pid in _list_pids() if pid != spared_pid and _is_child(pid)]
        for pid in children:
            _send_kill(pid)
            # Its group is in a session that this run created, so every member belongs to the run.
            if (group := _get_group(pid)) and group not in spared_groups:
                _send_kill(-group)
        return bool(children)


class PsutilTree(ProcessTree):
    """macOS has no subreaper, so an orphan is found only by an earlier scan, or by its session."""

    scan_interval = 0.25

    def __init__(self, psutil_directory: str) -> None:
        super().__init__()
        sys.path.append(psutil_directory)
        self._supervisor = psutil.Process()  # imports psutil before the child starts
        self._recorded: set[psutil.Process] = set()

    def record_descendants(self) -> None:
        self._recorded.update(self._supervisor.children(recursive=True))
        # A session cannot be joined, so all that share one with a process of the run belong to it.
        processes = {process: _get_session(process.pid) for process in psutil.process_iter()}
        self._recorded = set(filter(_is_alive, self._recorded))
        sessions = {os.getpid(), *map(processes.get, self._recorded)} - {0}
        self._recorded.update(
            process
            for process, session in processes.items()
            if session in sessions and process.pid != os.getpid() and _is_alive(process)
        )

    def contains_process(self, pid: int) -> bool:
        self.record_descendants()
        return any(process.pid == pid for process in self._recorded)

    def kill_orphans(self) -> bool:
        self.record_descendants()
        return _kill_all(self._recorded - set(self._supervisor.children(recursive=True)))

    def kill_processes(self, spared_pid: int = 0) -> bool:
        self.record_descendants()
        found = _kill_all({process for process in self._recorded if process.pid != spared_pid})
        return (self.reap_children() and not spared_pid) or found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill_all(processes: set[psutil.Process]) -> bool:
    for process in processes:
        try:
            process.kill()  # psutil checks that the pid has not been reused
        except psutil.Error:
            continue
    return bool(processes)


def _kill_grandchildren(child_pid: int) -> bool:
    """Kill the children of `child_pid`, which is suspended meanwhile so that it reaps none."""
    if not (pids := [pid for pid in _list_pids() if _get_parent_pid(pid) == child_pid]):
        return False
    os.kill(child_pid, signal.SIGSTOP)
    flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
    for _ in range(100):
        if os.waitid(os.P_PID, child_pid, flags):
            for pid in pids:
                if _get_parent_pid(pid) == child_pid:
                    _send_kill(pid)
            break
        time.sleep(0.001)
    os.kill(child_pid, signal.SIGCONT)
    return True


def _list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except OSError:
        return False
    return True


def _get_parent_pid(pid: int) -> int:
    """Return the parent of `pid`, or 0 if `pid` has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent_pid = file.read().rpartition(b")")[2].split()[:2]
    except OSError, ValueError:
        return 0
    return 0 if state == b"Z" else int(parent_pid)


def _get_group(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def _get_session(pid: int) -> int:
    try:
        return pid and os.getsid(pid)  # getsid(0) would be the caller's session
    except OSError:
        return 0


def _send_kill(target: int) -> None:
    try:
        os.kill(target, signal.SIGKILL)
    except OSError:  # it has exited, or has changed its user
        return
