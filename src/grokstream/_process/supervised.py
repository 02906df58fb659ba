"""The host's handle to a child process that runs under a supervisor."""

import contextlib
import marshal
import os
import select
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from time import monotonic
lazy import fcntl

import anyio
import msgspec

from .._types.errors import GrokError
from .launcher import launch_supervisor, reap_in_background
from .readable import ReadWaiter
from .scratch import ScratchDirectory
from .supervisor.main import KILL_ORPHANS_TIMER
from .supervisor.removal import remove_tree

_READ_SIZE = 64 * 1024
# The longest time for which continuous output is read without letting other tasks run.
_TIME_SLICE = 0.002


class ProcessExit(msgspec.Struct, frozen=True):
    """How the child ended. If it exited by itself, `reason` is empty and `code` is set.

    Any other `reason` is the name of a timer, "stopped", or a failure of the supervisor.
    """

    reason: str
    code: int | None = None
    stderr: str = ""


class SupervisedProcess:
    """A child under a supervisor. The constructor starts it, with no await for a cancel to hit.

    Args:
        argv: The command. `argv[0]` is a path: PATH is not searched.
        scratch: A private directory that exists for as long as the child does.
        merge_stderr: Whether the child's stderr goes to `read` instead of `ProcessExit.stderr`.
        login_lock: The path of `auth.json.lock`. A CLI that holds it when the run ends may finish
            its login refresh, after `wait` has returned.
        hook_check: The arguments of a `HookCheck`, whose failure ends the run.
        lock_fd: A descriptor that the supervisor keeps open until every process has exited.
        writable_stdin: Whether the child's stdin is a pipe, for `write`.
        timeout: Seconds until the run ends with the reason "timeout".
        idle_timeout: Seconds without output until the run ends with the reason "idle".
    """

    def __init__(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        *,
        scratch: ScratchDirectory | None = None,
        merge_stderr: bool = False,
        login_lock: str | None = None,
        hook_check: tuple[object, ...] | None = None,
        lock_fd: int | None = None,
        writable_stdin: bool = False,
        timeout: float | None = None,
        idle_timeout: float | None = None,
    ) -> None:
        self.exit: ProcessExit | None = None
        self._report = b""
        self._scratch_path = scratch.path if scratch else None
        self._host_pid = os.getpid()
        self._idle_timeout = idle_timeout
        self._idle_interval = min(idle_timeout / 10, 30) if idle_timeout else float("inf")
        self._next_heartbeat = self._next_checkpoint = 0.0
        self._is_saturated = self._may_have_ended = self._is_pipe_enlarged = False
        self._is_closed = False
        self._waiter_count = 0
        self._wait_lock = anyio.Lock(fast_acquire=True)
        config = {
            "login_lock": login_lock and os.path.abspath(login_lock),
            "timeout": timeout and float(timeout),
            "idle_timeout": idle_timeout and float(idle_timeout),
            "idle_interval": float(self._idle_interval),
            "hook_check": hook_check,
        }
        try:
            self._supervisor, self._control, self._stdout, self._stdin, self._fds = (
                launch_supervisor(
                    argv,
                    cwd,
                    env,
                    config,
                    scratch=scratch,
                    merge_stderr=merge_stderr,
                    writable_stdin=writable_stdin,
                    lock_fd=lock_fd,
                )
            )
        except (OSError, ValueError) as error:
            raise GrokError(f"Could not start {argv[0]}: {error}") from error
        self._control.setblocking(False)
        for fd in filter(None, (self._stdout, self._stdin)):
            os.set_blocking(fd, False)
        self._stdout_waiter = ReadWaiter(self._stdout)
        self._report_poll = select.poll()
        self._report_poll.register(self._control, select.POLLIN)
        self._shutdown_hook = _call_on_loop_shutdown(self.close)

    async def read(self, delay: float = 0) -> bytes:
        """Return the next bytes of stdout, or b"" once the run has ended.

        Output accumulates for `delay` seconds first, so that one read replaces several.
        """
        if delay:
            await anyio.sleep(delay)
            self._is_saturated, self._next_checkpoint = True, monotonic() + _TIME_SLICE
        while not self._is_closed:
            # Polling for the report costs a system call, so it is skipped where possible.
            has_ended = self._may_have_ended and self._report_poll.poll(0)
            if not (has_ended or self._is_saturated):
                self._waiter_count += 1
                try:
                    await self._stdout_waiter.wait_readable()
                finally:
                    self._remove_waiter()
                self._next_checkpoint = monotonic() + _TIME_SLICE
            elif monotonic() > self._next_checkpoint:
                await anyio.lowlevel.checkpoint()
                self._next_checkpoint = monotonic() + _TIME_SLICE
            if self._is_closed:
                break
            try:
                data = os.read(self._stdout, _READ_SIZE)
            except BlockingIOError:
                self._is_saturated = False
                if has_ended:
                    break
                continue
            if not data:
                break
            is_saturated = len(data) > _READ_SIZE // 16
            if len(data) == _READ_SIZE and not self._is_pipe_enlarged:
                self._enlarge_pipe()
            # After its report the supervisor writes two newlines, unless the pipe is full.
            self._may_have_ended = (
                bool(has_ended) or is_saturated or self._is_saturated or data.find(b"\n\n") >= 0
            )
            self._is_saturated = is_saturated
            if self._next_checkpoint > self._next_heartbeat and self._idle_timeout:
                self._next_heartbeat = self._next_checkpoint + self._idle_interval
                self.set_timer("idle", self._idle_timeout + self._idle_interval + _TIME_SLICE)
            return data
        return b""

    def write(self, data: bytes | bytearray | memoryview) -> int:
        """Write what fits in stdin, and return its size. After the child's exit, discard `data`."""
        assert self._stdin is not None, "write requires writable_stdin=True"
        try:
            return len(data) if self._is_closed else os.write(self._stdin, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            return len(data)

    async def drain_buffer(self, buffer: bytearray) -> None:
        """Move all of `buffer` to stdin. After a cancellation it holds what was not written."""
        assert self._stdin is not None, "drain_buffer requires writable_stdin=True"
        while True:
            del buffer[: self.write(buffer)]
            if not buffer:
                return
            await self._wait_for_fd(anyio.wait_writable, self._stdin)

    def set_timer(self, name: str, seconds: float) -> None:
        """End the run in `seconds` with the reason `name`, replacing any timer of that name."""
        with contextlib.suppress(OSError):  # the run has ended
            self._control.send(f"{name} {seconds}\n".encode(), getattr(socket, "MSG_NOSIGNAL", 0))

    def cancel_timer(self, name: str) -> None:
        """Cancel the timer `name`, if it is set."""
        self.set_timer(name, float("inf"))

    def kill_orphans(self) -> None:
        """Kill the processes of this run that no longer descend from the child."""
        self.set_timer(KILL_ORPHANS_TIMER, 0)

    def stop(self) -> None:
        """Tell the supervisor to kill every process of this run."""
        if os.getpid() == self._host_pid:  # a fork of the host does not own the run
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)

    async def wait(self) -> ProcessExit:
        """Wait until every process has exited, and release all resources."""
        async with self._wait_lock:
            while not self._is_closed:
                try:
                    self._report += (data := self._control.recv(_READ_SIZE))
                except BlockingIOError:
                    await self._wait_for_fd(anyio.wait_readable, self._control.fileno())
                    continue
                except ConnectionResetError:  # the supervisor left a timer unread
                    data = b""
                if not data:
                    self.exit = self._collect_exit()
                    self.close()
        return self.exit or ProcessExit("stopped")

    def close(self) -> None:
        """Stop, and release all resources without waiting. Safe at any time, and in a finalizer."""
        if self._is_closed:
            return
        self._is_closed = True
        self.stop()
        if not self._waiter_count:  # otherwise the last waiter closes the descriptors
            self._stdout_waiter.unregister_then_call(self._fds.close)
        with contextlib.suppress(StopIteration, RuntimeError):  # RuntimeError: it is the caller
            self._shutdown_hook.aclose().send(None)
        reap_in_background(self._supervisor)

    def _collect_exit(self) -> ProcessExit:
        try:
            reason, code, stderr, is_detached = marshal.loads(self._report)
        except EOFError, TypeError, ValueError:
            exit_code = self._supervisor.wait()
            if self._scratch_path:
                remove_tree(self._scratch_path)
            output = self._report.decode(errors="replace")
            message = f"its supervisor process exited with code {exit_code}. {output}"
            return ProcessExit(message.strip())
        if not is_detached:
            self._supervisor.wait()  # it is exiting
        return ProcessExit(reason, None if reason else code, stderr.decode(errors="replace"))

    def _enlarge_pipe(self) -> None:
        """Pipe memory has a quota per user, so only a child that fills its pipe gets more."""
        self._is_pipe_enlarged = True
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._stdout, fcntl.F_SETPIPE_SZ, 4 * _READ_SIZE)

    async def _wait_for_fd(self, wait: Callable[[int], Awaitable[None]], fd: int) -> None:
        self._waiter_count += 1
        try:
            await wait(fd)
        finally:
            self._remove_waiter()

    def _remove_waiter(self) -> None:
        self._waiter_count -= 1
        if self._is_closed and not self._waiter_count:
            self._stdout_waiter.unregister_then_call(self._fds.close)


def _call_on_loop_shutdown(callback: Callable[[], None]) -> AsyncGenerator[None]:
    """asyncio and trio close every started async generator at shutdown, including this one."""

    async def call_when_closed() -> AsyncGenerator[None]:
        try:
            yield
        finally:
            callback()

    generator = call_when_closed()
    with contextlib.suppress(StopIteration):
        generator.asend(None).send(None)
    return generator
