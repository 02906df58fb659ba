"""The default executor: the commands of one session share one bubblewrap sandbox.

As on a host, a command can then reach a server that an earlier one started, signal it, and read
its files in /tmp. The namespaces and mounts are created only once.
"""

import functools
import os
import subprocess
import sys

import anyio
import anyio.to_thread

from .._process.context import ExecutionContext
from .._process.interpreter import check_source_files
from .._types.errors import GrokError
from .._types.settings import Bubblewrap
from .command import BATCH_VARIABLES, OutputHandler, find_host_program
from .layout import SandboxLayout
from .sandbox import Sandbox

_ADVICE = (
    "Install it with `apt install bubblewrap` or `dnf install bubblewrap`. It needs Linux with "
    "user namespaces, which Docker's default seccomp profile and Ubuntu's "
    "kernel.apparmor_restrict_unprivileged_userns deny. Or set `executor` to a function."
)
_ISOLATION_OPTIONS = (
    *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"),
)
_PROBE_TIMEOUT = 30


def find_bubblewrap(context: ExecutionContext, settings: Bubblewrap) -> tuple[list[str], bool]:
    """Return the start of a bwrap command line that works, and whether it can mount overlays."""
    check_source_files("`Bubblewrap`")
    program = find_host_program(context, "bwrap") if sys.platform == "linux" else None
    if program is None:
        raise GrokError(f"`executor` needs bubblewrap, but `bwrap` is not on PATH. {_ADVICE}")
    # A user namespace maps one user, so in it root could not write to another user's workspace.
    needs_override = os.geteuid() == 0 and os.stat(context.cwd).st_uid != 0
    argv = [program, *_ISOLATION_OPTIONS]
    argv += ["--cap-add", "CAP_DAC_OVERRIDE"] if needs_override else ["--unshare-user"]
    argv += [] if settings.network else ["--unshare-net"]
    return argv, _probe_bubblewrap(*argv)


@functools.cache
def _probe_bubblewrap(*argv: str) -> bool:
    """Return whether overlays work. A failure raises, and so is not cached."""
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    overlay = ["--overlay-src", os.path.dirname(__file__), "--tmp-overlay", "/tmp"]
    for options in (overlay, []):
        try:
            subprocess.run(
                [*argv, *mounts, *options, "/bin/sh", "-c", ":"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={},
                timeout=_PROBE_TIMEOUT,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            detail = error.stderr.decode(errors="replace").strip() or str(error)
        except (OSError, subprocess.TimeoutExpired) as error:
            detail = str(error)
        else:
            return bool(options)
    raise GrokError(f"`executor` needs bubblewrap, which does not work here ({detail}). {_ADVICE}")


class BubblewrapExecutor:
    """Keeps one sandbox, and replaces it if it has ended or its mounts are out of date."""

    def __init__(
        self, context: ExecutionContext, settings: Bubblewrap, log_directory: str | None
    ) -> None:
        self._context = context
        self._settings = settings
        self._log_directory = log_directory
        self._sandbox: Sandbox | None = None
        self._lock = anyio.Lock(fast_acquire=True)

    async def start(self) -> Sandbox:
        async with self._lock:
            if self._sandbox and not await self._sandbox.is_usable():
                await self._sandbox.aclose()
                self._sandbox = None
            if self._sandbox is None:
                argv, layout = await anyio.to_thread.run_sync(self._build_sandbox_command)
                quarantine = os.path.join(self._context.home, "grokstream-quarantine")
                self._sandbox = Sandbox(argv, layout, quarantine)
            return self._sandbox

    async def run_command(self, command: str, on_output: OutputHandler) -> int:
        sandbox = await self.start()
        env = {**sandbox.layout.env, **BATCH_VARIABLES, **self._settings.env}
        return await sandbox.run_command(command, self._context.cwd, env, on_output)

    async def aclose(self) -> None:
        if self._sandbox:
            await self._sandbox.aclose()

    def _build_sandbox_command(self) -> tuple[list[str], SandboxLayout]:
        argv, has_overlay = find_bubblewrap(self._context, self._settings)
        try:
            layout = SandboxLayout(
                self._context, self._settings, self._log_directory, has_overlay=has_overlay
            )
        except OSError as error:
            raise GrokError(f"The sandbox could not start: {error}") from error
        return [*argv, *layout.build_arguments()], layout
