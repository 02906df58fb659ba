"""What a command can see and change under the default executor."""

import os
import socket
import subprocess
import sys

import anyio
import pytest

from grokstream import Bubblewrap, GrokError
from grokstream._workspace.executor import check_executor, run_command
from tests.support import ROOT, find_sleep_processes, wait_until, wait_until_sync, write_cli
from tests.workspace.executor_support import (
    SECRET,
    create_context,
    list_successes,
    open_shell,
    require_bubblewrap,
)
from tests.workspace.git_support import create_repository, read_state, write_files

pytestmark = pytest.mark.anyio


@pytest.fixture
def workspace(tmp_path):
    require_bubblewrap()
    write_files(tmp_path / "home", dict.fromkeys([".grok/auth.json", ".ssh/id", ".netrc"], SECRET))
    return create_repository(tmp_path / "workspace", {"src/a.py": "", "tests/unit/b.py": ""})


async def test_run_command_reports_each_outcome(workspace, sleep_marker):
    context = create_context(workspace)
    await check_executor(context)
    failed = await run_command(context, "seq 100000; echo end >&2; exit 3", timeout=None)
    assert (failed.exit_code, failed.started, failed.timed_out) == (3, True, False)
    assert failed.output.endswith("100000\nend\n")
    assert len(failed.output) == 16 * 1024
    assert not (await run_command(context, "no-such-program", timeout=None)).started
    assert not (await run_command(context, "echo \0", timeout=None)).started
    assert (await run_command(context, "kill -TERM $$", timeout=None)).exit_code == -15
    command = f"setsid sleep {sleep_marker} & sleep {sleep_marker}"
    timed_out = await run_command(context, command, timeout=0.5)
    assert (timed_out.exit_code, timed_out.timed_out) == (None, True)
    assert not find_sleep_processes(sleep_marker)


async def test_unusable_bubblewrap_is_refused(workspace, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    write_cli(workspace / "bwrap", "#!/bin/sh\n: >ran")
    context = create_context(workspace, env={"PATH": f"{workspace}:{programs}"})
    with pytest.raises(GrokError, match=r"not on PATH.*apt install bubblewrap"):
        await check_executor(context)
    write_cli(programs / "bwrap", "#!/bin/sh\necho no user namespaces >&2; exit 1")
    with pytest.raises(GrokError, match=r"does not work here \(no user namespaces\)"):
        await check_executor(context)
    assert not (await run_command(context, ": >ran", timeout=None)).started
    assert not (workspace / "ran").exists()


async def test_secrets_and_host_processes_are_out_of_reach(workspace, tmp_path):
    (tmp_path / "sibling").write_text(SECRET)
    (workspace / "link").symlink_to(tmp_path / "home")
    async with open_shell(workspace, env={"TOKEN": SECRET, "LANG": "C.UTF-8"}) as shell:
        files = "~/.grok/auth.json ~/.ssh/id ~/.netrc link/.netrc ../sibling /proc/*/environ"
        assert SECRET not in await shell(f"env; cat {files}; true")
        assert await shell("echo $LANG") == "C.UTF-8\n"
        assert await shell("ls /proc/self/fd | xargs") == "0 1 2 3\n"
        denied = [
            f"test -e /proc/{os.getpid()}/cmdline",
            "test -e /etc/shadow",
            ": >>/proc/1/fd/1",
            *(f"test -w {path}" for path in ("/", "/usr", "/etc/passwd")),
            "grep -q 'CapEff:.*[1-9a-f]$' /proc/self/status",
        ]
        assert await list_successes(shell, denied) == []
        await shell("touch ~/private ../private")
        await shell("test -e ~/private -a -e ../private")
    assert not list(tmp_path.rglob("private"))


async def test_login_is_hidden_inside_a_visible_directory(workspace, tmp_path):
    home = tmp_path / "home"
    write_files(workspace, {"state/cli/auth.json": SECRET})
    env = {"GROK_HOME": str(workspace / "state/cli")}
    async with open_shell(workspace, env=env, read_paths=[home]) as shell:
        denied = [f"cat {home}/.grok/auth.json", f"cat {home}/.ssh/id", "cat state/cli/auth.json"]
        assert await list_successes(shell, [*denied, "mv state moved"]) == []
        assert await shell(f"cat {home}/.netrc") == SECRET


@pytest.mark.parametrize("network", [False, True])
async def test_host_servers_need_the_network_option(workspace, network):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as unix_server,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        monkeypatch.chdir(workspace)
        unix_server.bind("src/socket")
        connect = f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        async with open_shell(workspace, executor=Bubblewrap(network=network)) as shell:
            successes = await list_successes(shell, [connect, "test -S src/socket"])
    assert successes == [connect] * network


async def test_settings_add_paths_and_variables(workspace, tmp_path):
    write_files(tmp_path, {"data/input": "data", "cache/old": ""})
    executor = Bubblewrap(write_paths=["../cache"], env={"NAME": "value", "CI": "no"})
    async with open_shell(workspace, executor=executor, read_paths=["../data"]) as shell:
        assert await shell("cat ../data/input; echo $NAME $CI >../cache/new") == "data"
        await shell("touch ../data/new", 1)
    assert (tmp_path / "cache/new").read_text() == "value no\n"
    (workspace / "link").symlink_to(tmp_path / "home")
    for path, cause in (("link", "goes through a link"), ("../absent", "does not exist")):
        async with open_shell(workspace, executor=Bubblewrap(write_paths=[path])) as shell:
            with pytest.raises(GrokError, match=cause):
                await shell("true")


async def test_protected_paths_cannot_change(workspace):
    write_files(workspace, {".envrc": "", "src/.claude/settings.json": "", "shared/rc": ""})
    (workspace / ".bashrc").symlink_to("shared/rc")
    before = read_state(workspace)
    async with open_shell(workspace, permissions="edit", protected_paths=["tests/unit"]) as shell:
        changes = [
            *(f"echo x >>{path}" for path in (".git/config", ".git/hooks/new", ".envrc")),
            *(f"echo x >>{path}" for path in ("src/.claude/settings.json", ".bashrc")),
            *(f"mv {path} moved" for path in (".git", ".envrc", "tests", "shared")),
            "rm tests/unit/b.py",
            "touch tests/unit/new.py",
            "chmod 777 tests/unit/b.py",
            "ln tests/unit/b.py hard",
            "umount .git",
        ]
        assert await list_successes(shell, changes) == []
        assert read_state(workspace) == before
        await shell("echo x >tests/other.py; mv src/a.py a.py")
    assert (workspace / "a.py").exists()
    async with open_shell(workspace, permissions="edit", protected_paths=["."]) as shell:
        assert await list_successes(shell, ["touch new", "touch src/new", "rm a.py"]) == []


async def test_installation_of_the_host_is_protected(workspace, monkeypatch):
    write_files(workspace, {"env/lib/a.py": "", "env/pyvenv.cfg": ""})
    monkeypatch.setattr(sys, "prefix", str(workspace / "env"))
    async with open_shell(workspace) as shell:
        changes = ["touch env/lib/a.pth", "touch env/pyvenv.cfg", "mv env moved"]
        assert await list_successes(shell, changes) == []


async def test_new_protected_paths_are_quarantined(workspace, tmp_path):
    (workspace / ".zshrc").symlink_to("src/a.py")
    before = read_state(workspace)
    async with open_shell(
        workspace, permissions="edit", protected_paths=["src/conftest.py"]
    ) as shell:
        output = await shell(
            "mkdir .grok; echo x >.mcp.json; ln -s src .claude; touch src/conftest.py; "
            "rm .zshrc; echo x >.zshrc"
        )
        assert f"{workspace}/.grok is protected" in output
        assert read_state(workspace) == before
        await shell("(sleep 0.1; mkdir .cursor; touch late; sleep 60) &")
        await wait_until((workspace / "late").exists)
    assert not (workspace / ".cursor").exists()
    assert len(list((tmp_path / "home/.grok/grokstream-quarantine").iterdir())) == 6


async def test_submodules_cannot_get_another_git_directory(workspace):
    modules = '[submodule "a"]\r\n\tpath = absent\r\n'
    write_files(workspace, {".gitmodules": modules, "present/.git": "gitdir: ../.git/modules/b"})
    async with open_shell(workspace) as shell:
        assert await list_successes(shell, ["mv present moved", "rm .gitmodules"]) == []
        await shell("git init -q absent")
    assert os.listdir(workspace / "absent") == []


async def test_workspace_cannot_become_a_repository(workspace):
    async with open_shell(workspace / "src", env={"HOME": f"{workspace.parent}/home"}) as shell:
        await shell("git init -q --bare . && git init -q --separate-git-dir=other .; true")
    assert not (workspace / "src/HEAD").exists()
    assert not (workspace / "src/.git").exists()


async def test_protected_file_that_the_user_adds_is_kept(workspace):
    async with open_shell(workspace) as shell:
        await shell("true")
        (workspace / ".envrc").write_text("mine")
        await shell("echo x >.envrc", 1)
    assert (workspace / ".envrc").read_text() == "mine"


async def test_commands_share_the_sandbox_and_cancel_alone(workspace, sleep_marker):
    async with open_shell(workspace) as shell:
        await shell(f"sleep {sleep_marker} & echo $! >/tmp/pid")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(shell, f"timeout 99 sleep {sleep_marker}; true")
            await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 2)
            tasks.cancel_scope.cancel()
        await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 1)
        await shell("test -e /proc/$(cat /tmp/pid)")
    assert not find_sleep_processes(sleep_marker)


def test_killed_host_leaves_no_process_and_no_protected_path(workspace, sleep_marker):
    program = (
        "import anyio, pathlib, sys\n"
        "from tests.workspace.executor_support import open_shell\n"
        "async def main():\n"
        "    async with open_shell(pathlib.Path(sys.argv[1])) as shell:\n"
        f"        await shell('mkdir .grok; setsid sleep {sleep_marker} & wait')\n"
        "anyio.run(main)"
    )
    with subprocess.Popen([sys.executable, "-c", program, workspace], cwd=ROOT) as host:
        has_started = wait_until_sync(lambda: find_sleep_processes(sleep_marker), 30)
        host.kill()
    assert has_started
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker))
    assert wait_until_sync(lambda: not list(workspace.glob(".grok*")))
