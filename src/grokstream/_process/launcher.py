"""Starting a supervisor and its child, from the host."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import marshal
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple
lazy import fcntl

from .._types.errors import GrokError
from .interpreter import build_interpreter_environment, find_interpreter
from .scratch import ScratchDirectory
from .supervisor import child, hook_check, login, main, removal, tree

# In import order.
_SUPERVISOR_MODULES = child, removal, tree, login, hook_check, main

# The modules are sent as bytecode, because a frozen or zipped package has no files to import.
BOOTSTRAP = """
import marshal, sys
with open(int(sys.argv[1]), "rb", closefd=False) as file:
    modules, config = marshal.loads(file.read())
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = name.rpartition(".")[0]
    exec(code, vars(module))
module.main(config)
"""


class Supervisor(NamedTuple):
    """The host's handles to a supervisor. Closing `fds` closes the three descriptors."""

    process: subprocess.Popen[bytes]
    control: socket.socket
    stdout_reader: int
    stdin_writer: int | None
    fds: contextlib.ExitStack


def launch_supervisor(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    config: dict[str, Any],
    *,
    scratch: ScratchDirectory | None,
    merge_stderr: bool,
    writable_stdin: bool,
    lock_fd: int | None,
) -> Supervisor:
    """Start a supervisor, create `scratch`, and then let the child start."""
    interpreter = find_interpreter()
    with contextlib.ExitStack() as host_fds, contextlib.ExitStack() as startup_fds:
        stdout_reader, stdout_writer = _create_pipe(host_fds, startup_fds)
        stderr_reader, stderr_writer = _create_pipe(startup_fds, startup_fds)
        ready_reader, ready_writer = _create_pipe(startup_fds, startup_fds)
        stdin_reader, stdin_writer = (
            _create_pipe(startup_fds, host_fds) if writable_stdin else (subprocess.DEVNULL, None)
        )
        control, remote_control = (
            stack.enter_context(socket.socket(fileno=_move_above_stdio(end.detach())))
            for stack, end in zip((host_fds, startup_fds), socket.socketpair(), strict=True)
        )
        command_fd = _create_anonymous_file(startup_fds)
        config_fd = _create_anonymous_file(startup_fds)
        named_fds = {
            "command_fd": command_fd,
            "ready_reader": ready_reader,
            "stdout_reader": stdout_reader,
            "stderr_reader": stderr_reader,
            "stderr_writer": stderr_writer,
        }
        inherited_fds = [*named_fds.values(), config_fd]
        if lock_fd is not None:
            inherited_fds.append(_register_fd(startup_fds, os.dup(lock_fd)))
        if stdin_writer is not None and config["login_lock"]:
            inherited_fds.append(stdin_writer)  # at end of file, the CLI would exit mid-refresh
        config = {
            **config,
            **named_fds,
            "inherited_fds": inherited_fds,
            "child_stderr": 1 if merge_stderr else stderr_writer,
            "host_pid": os.getpid(),
            "scratch_path": scratch and scratch.path,
            "psutil_directory": None if sys.platform == "linux" else _find_psutil_directory(),
        }
        _write_file(command_fd, _encode_command(argv, cwd, env))
        _write_file(config_fd, marshal.dumps((load_bytecode(_SUPERVISOR_MODULES), config)))
        process = subprocess.Popen(
            [interpreter, "-I", "-S", "-c", BOOTSTRAP, str(config_fd)],
            stdin=stdin_reader,
            stdout=stdout_writer,
            stderr=remote_control.fileno(),
            pass_fds=inherited_fds,
            cwd="/",
            env=build_interpreter_environment(),
            start_new_session=True,  # only the host acts on Ctrl-C
        )
        try:
            if scratch:  # only now, so that it is removed even if the host is killed meanwhile
                scratch.create_entries()
            os.write(ready_writer, b"1")
        except BaseException:
            reap_in_background(process)
            raise
        return Supervisor(process, control, stdout_reader, stdin_writer, host_fds.pop_all())


def reap_in_background(process: subprocess.Popen[bytes]) -> None:
    """Reap `process` when it exits, without blocking the caller."""
    if process.poll() is None:
        with contextlib.suppress(RuntimeError):  # without a thread, `subprocess` reaps it later
            threading.Thread(target=process.wait, name="grokstream reaper").start()


def _encode_command(argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> bytes:
    """Join `cwd`, the length of `argv`, `argv` and the variables with NUL bytes."""
    if invalid_names := [name for name in env if not name or "=" in name]:
        raise ValueError(f"{invalid_names[0]!r} is not a valid environment variable name")
    strings = [cwd, str(len(argv)), *argv, *(f"{name}={value}" for name, value in env.items())]
    command = b"\0".join(map(os.fsencode, strings))
    if command.count(0) >= len(strings):
        raise ValueError("cwd, an argument or an environment variable contains a NUL character")
    return command


@functools.cache
def load_bytecode(sources: tuple[ModuleType, ...]) -> list[tuple[str, CodeType]]:
    """Return the modules that `BOOTSTRAP` runs. It calls `main` of the last one."""
    modules = []
    for module in sources:
        # Not `module.__spec__`: pytest imports a package that has a plugin with its own loader.
        package = sys.modules[module.__name__.rpartition(".")[0]]
        spec = importlib.machinery.PathFinder.find_spec(module.__name__, package.__path__)
        get_code = getattr(spec and spec.loader, "get_code", None)
        if not (code := get_code and get_code(module.__name__)):
            raise GrokError(
                f"The supervisor process needs the bytecode of {module.__name__}, "
                "which this program's packaging does not provide."
            )
        modules.append((module.__name__, code))
    return modules


def _find_psutil_directory() -> str:
    """The supervisor runs with `-I -S`, so it is told where the host's psutil is installed."""
    spec = importlib.util.find_spec("psutil")
    if not (spec and spec.origin and os.path.isfile(spec.origin)):
        raise GrokError(
            f"On {sys.platform} the supervisor process needs psutil, installed as files on disk."
        )
    return os.path.dirname(os.path.dirname(os.path.abspath(spec.origin)))


def _move_above_stdio(fd: int) -> int:
    """In a host that has closed stdin, stdout or stderr, a new descriptor can be 0, 1 or 2."""
    if fd > 2:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


def _register_fd(stack: contextlib.ExitStack, fd: int) -> int:
    stack.callback(os.close, fd := _move_above_stdio(fd))
    return fd


def _create_pipe(
    reader_stack: contextlib.ExitStack, writer_stack: contextlib.ExitStack
) -> tuple[int, int]:
    reader, writer = os.pipe()
    return _register_fd(reader_stack, reader), _register_fd(writer_stack, writer)


def _create_anonymous_file(stack: contextlib.ExitStack) -> int:
    """The command includes the environment, so where possible it is never written to a disk."""
    if hasattr(os, "memfd_create"):
        return _register_fd(stack, os.memfd_create("grokstream"))
    with tempfile.TemporaryFile() as file:
        return _register_fd(stack, os.dup(file.fileno()))


def _write_file(fd: int, content: bytes) -> None:
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
        file.seek(0)
