"""Running commands in a sandbox, or through an sshd on loopback."""

import contextlib
import functools
import getpass
import os
import shlex
import shutil
import socket
import subprocess

from grokstream import Bubblewrap, GrokError
from grokstream._process.context import ExecutionContext
from grokstream._types.settings import Settings
from grokstream._workspace.bubblewrap import find_bubblewrap
from grokstream._workspace.executor import create_executor
from tests.support import find_free_port, skip_or_fail, wait_until_sync

SECRET = "dummy-secret-0123456789"


def require_bubblewrap():
    try:
        find_bubblewrap(ExecutionContext(Settings()), Bubblewrap())
    except GrokError as error:
        skip_or_fail(str(error))


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            skip_or_fail(f"{name} is not installed")


def create_context(workspace, copy=None, *, env=None, **settings):
    """A context whose home is the directory `home` beside `workspace`."""
    home = workspace.parent / "home"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XAI_API_KEY": SECRET, **(env or {})}
    return ExecutionContext(Settings(cwd=workspace, env=env, inherit_env=False, **settings), copy)


@contextlib.asynccontextmanager
async def open_shell(workspace, copy=None, **settings):
    """Yield a function that runs a command in one executor, and returns its output."""

    async def run_command(executor, command, expected_code=0):
        output = bytearray()
        exit_code = await executor.run_command(command, output.extend)
        assert exit_code == expected_code, output.decode()
        return output.decode()

    context = create_context(workspace, copy, **settings)
    async with contextlib.aclosing(create_executor(context)) as executor:
        yield functools.partial(run_command, executor)


async def list_successes(shell, commands):
    """Return those of `commands` that exit with 0."""
    script = "".join(f"({c}) >/dev/null 2>&1 && echo {shlex.quote(c)}\n" for c in commands)
    return (await shell(script + "true")).splitlines()


@contextlib.contextmanager
def serve_ssh(directory):
    """Start an sshd on loopback, and yield an `executor` function that connects to it."""
    if not (sshd := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        skip_or_fail("sshd is not installed")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    key, port = directory / "key", find_free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    server_options = {
        "ListenAddress": f"127.0.0.1:{port}",
        "AuthorizedKeysFile": f"{key}.pub",
        "SetEnv": f"HOME={directory}",
        "PidFile": "none",
        "StrictModes": "no",
        "UsePAM": "no",
        "PasswordAuthentication": "no",
    }
    client_options = {
        "BatchMode": "yes",
        "IdentityAgent": "none",
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": os.devnull,
    }

    def format_options(options):
        return [f"-o{name}={value}" for name, value in options.items()]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def build_argv(command, cwd):
        options = ["-F", os.devnull, "-i", key, "-p", str(port), *format_options(client_options)]
        remote_command = f"cd {shlex.quote(str(cwd))} && {command}"
        return ["ssh", *options, f"{getpass.getuser()}@127.0.0.1", remote_command]

    argv = [sshd, "-D", "-f", os.devnull, "-h", key, *format_options(server_options)]
    with subprocess.Popen(argv) as server:
        try:
            assert wait_until_sync(is_listening)
            yield build_argv
        finally:
            server.terminate()
