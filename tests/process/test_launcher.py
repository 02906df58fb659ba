"""The state in which the child starts."""

import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grokstream import GrokError
from grokstream._process import launcher
from grokstream._process.scratch import ScratchDirectory
from grokstream._process.supervised import SupervisedProcess
from tests.process.support import read_all, start_shell
from tests.support import find_sleep_processes, wait_until, write_cli

strings = st.binary(max_size=20).map(lambda data: os.fsdecode(data.replace(b"\0", b"")))


@settings(max_examples=10, suppress_health_check=["function_scoped_fixture"])
@given(arguments=st.lists(strings, max_size=3), value=strings)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_arguments_and_environment_are_passed_unchanged(anyio_backend, arguments, value):
    argv = ["/bin/sh", "-c", "cat /proc/$$/cmdline /proc/$$/environ; :", *arguments]
    env = {"PYTHONHOME": "/absent", "PATH": os.defpath, "a.b-c": value}
    process = SupervisedProcess(argv, "/", env)
    expected = [*argv, *(f"{name}={value}" for name, value in env.items()), ""]
    assert (await read_all(process)).split(b"\0") == list(map(os.fsencode, expected))
    await process.wait()


@pytest.mark.parametrize(
    ("argument", "env", "message"),
    [("a\0b", {}, "NUL"), ("", {"A": "1\0B=2"}, "NUL"), ("", {"A=B": "1"}, "'A=B'")],
)
async def test_unrepresentable_command_is_refused(argument, env, message):
    with pytest.raises(GrokError, match=message):
        SupervisedProcess(["/bin/echo", argument], "/", env)


async def test_child_inherits_only_stdio(tmp_path):
    with open(tmp_path / "lock", "w") as lock:
        options = {"lock_fd": lock.fileno(), "login_lock": "/absent", "writable_stdin": True}
        process = start_shell("ls /proc/$$/fd; :", **options)
    assert (await read_all(process)).split() == [b"0", b"1", b"2"]
    await process.wait()


async def test_child_has_default_signal_state():
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        process = SupervisedProcess(["/bin/cat", "/proc/self/status"], "/", {})
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    status = dict(line.split(b":", 1) for line in (await read_all(process)).splitlines())
    await process.wait()
    assert int(status[b"SigBlk"], 16) == 0
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGFPE):
        assert not int(status[b"SigIgn"], 16) & 1 << number - 1


@pytest.mark.parametrize("merge_stderr", [False, True])
async def test_stderr_and_exit_code_are_reported(merge_stderr):
    process = start_shell("printf out; printf err >&2; exit 3", merge_stderr=merge_stderr)
    assert await read_all(process) == (b"outerr" if merge_stderr else b"out")
    exit = await process.wait()
    assert exit.stderr == ("" if merge_stderr else "err")
    assert exit.code == 3


async def test_file_of_unknown_format_is_not_run_as_a_script(tmp_path):
    (executable := tmp_path / "cli").write_text("exit 0\n")
    executable.chmod(0o755)
    exit = await SupervisedProcess([str(executable)], "/", {}).wait()
    assert exit.code == 127
    assert exit.stderr == f"Could not start {executable}: Exec format error\n"


async def test_missing_cwd_fails_the_start():
    exit = await SupervisedProcess(["/bin/true"], "/nonexistent", {}).wait()
    assert exit.code == 127


async def test_failed_interpreter_is_reported_and_leaves_nothing(
    tmp_path, monkeypatch, sleep_marker
):
    interpreter = write_cli(tmp_path / "python", "#!/bin/sh\necho broken >&2; exit 1")
    monkeypatch.setattr(launcher, "find_interpreter", lambda: str(interpreter))
    scratch = ScratchDirectory()
    exit = await start_shell(f"exec sleep {sleep_marker}", scratch=scratch).wait()
    assert exit.reason == "its supervisor process exited with code 1. broken"
    assert not os.path.lexists(scratch.path)
    await wait_until(lambda: not find_sleep_processes(sleep_marker))


async def test_orphan_forked_at_once_is_killed(sleep_marker):
    await start_shell(f"(setsid sleep {sleep_marker} &)").wait()
    assert find_sleep_processes(sleep_marker) == []
