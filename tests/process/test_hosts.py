"""However the host is packaged or started, a run works or is refused with the cause."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import grokstream
from grokstream import GrokError
from grokstream._process import launcher
from tests.process.support import read_line, start_shell
from tests.support import end, find_sleep_processes, text, wait_until, write_cli

HOST = """
import os, sys
cli, result_path = sys.argv[1:]
result_file = open(result_path, "w")
{setup}
import anyio, grokstream

async def main():
    {setup_in_loop}
    try:
        return (await grokstream.Grok(executable=cli).run("Go")).text
    except grokstream.GrokError as error:
        return str(error)

print(anyio.run(main), file=result_file, flush=True)
"""


@pytest.fixture
def run_host(tmp_path):
    """Runs a program that executes `setup`, and returns the text or the error of its run."""

    def run(setup="", setup_in_loop="", path=None):
        cli = write_cli(tmp_path / "cli", f"#!/bin/sh\necho '{text('ok')}'; echo '{end()}'")
        code = HOST.format(setup=setup, setup_in_loop=setup_in_loop)
        env = {"HOME": str(tmp_path), "PATH": path or os.path.dirname(sys.executable)}
        argv = [sys.executable, "-c", code, cli, tmp_path / "result"]
        subprocess.run(argv, env=env, cwd=tmp_path, check=True)
        return (tmp_path / "result").read_text().strip()

    return run


@pytest.fixture
def application(tmp_path):
    """An executable that is not Python, and records that it was run."""
    return write_cli(tmp_path / "application", f"#!/bin/sh\n: > {tmp_path}/restarted")


@pytest.mark.parametrize("fds", [[0], [1], [2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("stage", ["setup", "setup_in_loop"])
def test_host_with_closed_stdio(run_host, fds, stage):
    assert run_host(**{stage: f"for fd in {fds}: os.close(fd)"}) == "ok"


@pytest.mark.parametrize(
    "setup",
    [
        "sys.frozen = True; sys.executable = '{}'",
        "sys.executable = '{}'",
        "sys.executable = ''",
        "sys.executable = None",
    ],
)
def test_host_whose_executable_is_not_python(run_host, application, tmp_path, setup):
    assert run_host(setup.format(application) + "; sys.base_exec_prefix = '/nonexistent'") == "ok"
    assert not (tmp_path / "restarted").exists()


def test_frozen_host_without_an_interpreter_is_refused(run_host, application, tmp_path):
    write_cli(tmp_path / "python3", "#!/bin/sh\necho cpython-39")
    setup = f"sys.frozen = True; sys.executable = sys.base_exec_prefix = '{application}'"
    message = run_host(setup, path=str(tmp_path))
    assert f"sys.executable ('{application}') is not one" in message
    assert not (tmp_path / "restarted").exists()


def test_host_that_imports_from_a_zip_file(run_host, tmp_path):
    source = Path(grokstream.__file__).parent.parent
    archive = shutil.make_archive(tmp_path / "library", "zip", source, "grokstream")
    setup = f"sys.path.insert(0, '{archive}')"
    assert run_host(setup, "assert '.zip' in grokstream.__file__") == "ok"


def test_host_that_ignores_sigchld(run_host):
    assert run_host("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)") == "ok"


@pytest.fixture
def start_as_macos(monkeypatch):
    """Starts a shell with no subreaper. psutil is outside the supervisor's own `sys.path`."""

    def start(script):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            patch.setattr(launcher, "BOOTSTRAP", DISABLE_PRCTL + launcher.BOOTSTRAP)
            return start_shell(script, writable_stdin=True)

    return start


DISABLE_PRCTL = """
import ctypes, types
ctypes.CDLL = lambda _: types.SimpleNamespace(prctl=lambda *_: 0)
"""


async def test_macos_kills_descendants_in_other_sessions(start_as_macos, sleep_marker):
    process = start_as_macos(f"for n in 1 2 3; do setsid sleep {sleep_marker} & done; wait")
    await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 3)
    process.stop()
    assert (await process.wait()).reason == "stopped"
    assert find_sleep_processes(sleep_marker) == []


async def test_macos_kills_orphans_and_spares_the_child(start_as_macos, sleep_marker):
    process = start_as_macos(f"(setsid sleep {sleep_marker} & sleep 1.5); echo orphaned; read _")
    assert await read_line(process) == "orphaned"
    process.kill_orphans()
    await wait_until(lambda: not find_sleep_processes(sleep_marker))
    process.write(b"\n")
    assert (await process.wait()).code == 0


async def test_macos_kills_unscanned_orphans_and_no_other_process(start_as_macos, sleep_marker):
    orphan = f"(sleep {sleep_marker} &)"
    with subprocess.Popen(["sleep", sleep_marker]) as unrelated:
        try:
            process = start_as_macos(f"{orphan}; setsid sh -c '{orphan}; sleep 600'")
            await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 3)
            process.stop()
            await process.wait()
            assert [found.pid for found in find_sleep_processes(sleep_marker)] == [unrelated.pid]
        finally:
            unrelated.kill()


async def test_macos_without_psutil_is_refused(start_as_macos, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(GrokError, match="needs psutil"):
        patch.setitem(sys.modules, "psutil", None)
        start_as_macos(":")
