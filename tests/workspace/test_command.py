"""The executor that a function defines."""

import subprocess
import sys

import anyio
import pytest

from grokstream import GrokError
from grokstream._workspace.executor import check_executor, run_command
from tests.support import ROOT, find_sleep_processes, wait_until, wait_until_sync
from tests.workspace.executor_support import SECRET, create_context, open_shell, serve_ssh

pytestmark = pytest.mark.anyio


def build_local_argv(command, cwd):
    return ["sh", "-c", command]


async def test_ssh_runs_commands_and_a_cancel_ends_them(tmp_path, sleep_marker):
    sleep = f"sleep {sleep_marker}"
    with serve_ssh(tmp_path) as build_argv:
        async with open_shell(tmp_path, executor=build_argv) as shell:
            output = await shell(f'{sleep} & pwd; echo "it\'s $CI" >&2; exit 3', 3)
            assert output == f"{tmp_path}\nit's true\n"
            await wait_until(lambda: not find_sleep_processes(sleep_marker))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(shell, f"setsid {sleep} & env -i {sleep} & {sleep}; true")
                await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 3)
                tasks.cancel_scope.cancel()
            await wait_until(lambda: not find_sleep_processes(sleep_marker))


def test_killed_host_ends_the_remote_command(tmp_path, sleep_marker):
    program = (
        "import anyio, pathlib, sys\n"
        "from tests.workspace.executor_support import open_shell\n"
        "async def main():\n"
        "    executor = lambda command, cwd: [*sys.argv[2:], command]\n"
        "    async with open_shell(pathlib.Path(sys.argv[1]), executor=executor) as shell:\n"
        f"        await shell('sleep {sleep_marker}')\n"
        "anyio.run(main)"
    )
    with serve_ssh(tmp_path) as build_argv:
        argv = [sys.executable, "-c", program, tmp_path, *build_argv("", tmp_path)[:-1]]
        with subprocess.Popen(argv, cwd=ROOT) as host:
            has_started = wait_until_sync(lambda: find_sleep_processes(sleep_marker), 30)
            host.kill()
        assert has_started
        assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker))


async def test_output_is_complete_and_has_no_key(tmp_path):
    async with open_shell(tmp_path, executor=build_local_argv) as shell:
        output = await shell("env; seq 100000; printf '\\1'")
    assert output.endswith("\n100000\n\1")
    assert SECRET not in output


@pytest.mark.parametrize(
    ("executor", "cause"),
    [
        (lambda command, cwd: command, "must return a non-empty list, not str"),
        (lambda command, cwd: 1 / 0, "ZeroDivisionError"),
        (lambda command, cwd: ["no-such-program"], "'no-such-program', which is not on PATH"),
        (lambda command, cwd: ["sh", "-c", "echo refused >&2; exit 255"], "refused"),
        (lambda command, cwd: ["sh", "-c", f"{command} </dev/null"], "must forward stdin"),
    ],
)
async def test_faulty_executor_names_the_cause(tmp_path, executor, cause):
    result = await run_command(create_context(tmp_path, executor=executor), ": >ran", timeout=None)
    assert not result.started
    assert cause in result.output
    assert not (tmp_path / "ran").exists()


async def test_protected_paths_are_refused(tmp_path):
    settings = {"executor": build_local_argv, "permissions": "execute", "protected_paths": ["a"]}
    with pytest.raises(GrokError, match="`protected_paths` cannot be enforced"):
        await check_executor(create_context(tmp_path, **settings))
