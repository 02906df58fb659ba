"""The interface of an executor, and the executor that a user's function defines."""

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import anyio

from .._process.context import ExecutionContext
from .._process.supervised import SupervisedProcess
from .._types.errors import GrokError
from .layout import list_untrusted_roots
from .mounts import MountTable

type OutputHandler = Callable[[bytes], None]

KILL_TIMEOUT = 3
# These disable prompts, pagers and editors. The CLI's own variables are not used: they can
# come from the workspace's settings files, and they force colors.
BATCH_VARIABLES = {
    "CI": "true",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "PYTHONUNBUFFERED": "1",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GROK_AGENT": "1",
}
_MAX_DIAGNOSTIC_SIZE = 16 * 1024

# Killing `ssh` or `docker exec` does not end the remote command, so a watcher ends it on a second
# line of stdin, or at end of file. The first line proves that stdin is forwarded. $0 is unique:
# after \1 it delimits the output, and as a variable it marks descendants that left the group.
_WRAPPER = (
    'read -r || { echo "It must forward stdin, as docker exec -i does."; exit 1; }; '
    'printf "\\1$0"; exec 3<&0 2>/dev/null; set -m; '
    'env "$0=1" "${@:2}" bash -c "$1" </dev/null 2>&1 3<&- & job=$!; '
    'send_kill() { [ "${1#-}" -gt 1 ] && kill -KILL -- "$1"; }; '
    'stop_job() { send_kill "-$job"; for file in $(grep -lsF "$0=1" /proc/[0-9]*/environ); '
    'do send_kill "${file//[!0-9]}"; done; }; '
    "{ read -r; stop_job; } <&3 >/dev/null & watcher=$!; set +m; "
    'wait "$job"; code=$?; [ "$(jobs -rp)" = "$watcher" ] && send_kill "-$watcher"; '
    'stop_job; printf "\\1$0"; exit $code'
)


class CommandExecutor(Protocol):
    async def start(self) -> object:
        """Prepare for the first command. Raises `GrokError` if the settings cannot be enforced."""

    async def run_command(self, command: str, on_output: OutputHandler) -> int:
        """Run a bash command in the workspace. Return its exit code, or minus the signal number.

        Cancellation kills the command.

        Raises:
            GrokError: The executor did not start the command, or exited before the command did.
        """

    async def aclose(self) -> None:
        """End every process that commands left, and wait for that."""


def find_host_program(context: ExecutionContext, name: str) -> str | None:
    """Search PATH for a program to run outside the sandbox, so never one that the agent wrote."""
    table = MountTable(list_untrusted_roots(context), ())
    for directory in filter(os.path.isabs, os.get_exec_path(context.env)):
        path = shutil.which(name, path=directory)
        if path and table.expose_path(path):
            return path
    return None


class FunctionExecutor:
    """Runs each command through the argv that a function returns for it."""

    def __init__(
        self, context: ExecutionContext, build_argv: Callable[[str, Path], Sequence[str]]
    ) -> None:
        self._context = context
        self._build_argv = build_argv

    async def start(self) -> None:
        """Each command has a process of its own."""

    async def run_command(self, command: str, on_output: OutputHandler) -> int:
        marker = f"GROKSTREAM_{os.urandom(12).hex()}"
        variables = [f"{name}={value}" for name, value in BATCH_VARIABLES.items()]
        process = self._start_process(
            shlex.join(["bash", "-c", _WRAPPER, marker, command, *variables])
        )
        try:
            process.write(b"\n")
            await _forward_output(process, f"\1{marker}".encode(), on_output)
            process_exit = await process.wait()
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    with anyio.move_on_after(KILL_TIMEOUT):
                        process.write(b"\n")
                        while await process.read():
                            pass
                finally:
                    process.stop()
                await process.wait()
        if process_exit.code is None:
            raise GrokError(f"The process of `executor` failed: {process_exit.reason}")
        return process_exit.code

    async def aclose(self) -> None:
        """No process outlives its command."""

    def _start_process(self, command: str) -> SupervisedProcess:
        context = self._context
        try:
            argv = self._build_argv(command, Path(context.cwd))
            if isinstance(argv, str | bytes) or not argv:
                raise TypeError(f"it must return a non-empty list, not {type(argv).__name__}")
            name, *arguments = map(os.fspath, argv)
        except Exception as error:
            raise GrokError(f"`executor` failed: {error!r}") from error
        if not (program := name if os.sep in name else find_host_program(context, name)):
            raise GrokError(f"`executor` returned the program {name!r}, which is not on PATH.")
        # ssh and docker need the user's environment, but not the CLI's key.
        env = {name: value for name, value in context.env.items() if context.redact(value) == value}
        return SupervisedProcess(
            [program, *arguments], context.cwd, env, merge_stderr=True, writable_stdin=True
        )


async def _forward_output(
    process: SupervisedProcess, marker: bytes, on_output: OutputHandler
) -> None:
    """Forward the output between the two markers. The rest comes from the executor itself."""
    pending = b""
    while marker not in pending:
        if not (data := await process.read()):
            detail = pending.decode(errors="replace").strip()
            raise GrokError(f"`executor` did not start the command. {detail}".strip())
        pending = pending[-_MAX_DIAGNOSTIC_SIZE:] + data
    pending = pending.partition(marker)[2]
    while marker not in pending:
        # A suffix that may be the start of the marker waits for the next read.
        start = pending.rfind(marker[:1], -len(marker))
        end = start if start >= 0 and marker.startswith(pending[start:]) else len(pending)
        on_output(pending[:end])
        if not (data := await process.read()):
            raise GrokError("`executor` exited before the command did.")
        pending = pending[end:] + data
    on_output(pending.partition(marker)[0])
    while await process.read():
        pass
