"""The programs, repositories and dependencies that commands need, in place and in a copy."""

import os
import sys
import sysconfig
import venv

import pytest

from grokstream._workspace.worktree import create_worktree
from grokstream.testing import Call
from tests.support import write_cli
from tests.workspace.executor_support import (
    SECRET,
    list_successes,
    open_shell,
    require_bubblewrap,
    require_programs,
)
from tests.workspace.git_support import (
    create_repository,
    get_statuses,
    read_state,
    run_shell,
    write_files,
)

pytestmark = pytest.mark.anyio

PROJECT = {
    ".gitignore": ".venv/\nnode_modules/\nbuild/\n__pycache__/\n",
    "src/sample.py": "VALUE = 1\n",
    "test_sample.py": "def test_nothing():\n    assert 1 + 1 == 2\n",
    "Makefile": "all:\n\t@mkdir -p build && echo made | tee build/output\n",
    "package.json": '{"scripts": {"test": "node -p \\"require(\'dependency\')\\""}}',
    "node_modules/dependency/index.js": "module.exports = 'installed'",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def workspace(tmp_path):
    require_bubblewrap()
    write_files(tmp_path / "home", {"private/token": SECRET})
    return create_repository(tmp_path / "workspace", PROJECT)


def install_editable(workspace):
    venv.create(environment := workspace / ".venv", symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    write_files(packages, {"sample.pth": f"{workspace}/src\n"})


@pytest.mark.parametrize("worktree", [False, True])
async def test_ordinary_project_needs_no_configuration(kit, workspace, worktree):
    require_programs("npm", "make")
    install_editable(workspace)
    expected_outputs = {
        # The plugin of this package is an editable install from outside the workspace.
        "pytest -q --disable-plugin-autoload": "1 passed",
        "echo 'VALUE = 2' >src/sample.py; git diff": "+VALUE = 2",
        "python -c 'import sample; print(sample.VALUE)'": "\n2\n",
        "npm test": "installed",
        "make": "made",
    }
    kit.add(*map(Call.shell, expected_outputs), "Done")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    await kit.grok(cwd=workspace, permissions="execute", env=env, worktree=worktree).run("Go")
    outputs = kit.requests[-1].texts("tool")
    for output, expected_output in zip(outputs, expected_outputs.values(), strict=True):
        assert output.startswith("exit: 0\n")
        assert expected_output in output


async def test_virtual_environment_of_the_workspace_is_used(workspace):
    install_editable(workspace)
    async with open_shell(workspace, env={"PATH": "/usr/bin:/bin"}) as shell:
        output = await shell("python -c 'import sample, sqlite3, ssl, sys; print(sys.prefix)'")
    assert output == f"{workspace}/.venv\n"


@pytest.mark.parametrize("directory", ["workspace/src", "linked", "linked/src"])
async def test_git_works_in_subdirectories_and_linked_worktrees(workspace, tmp_path, directory):
    run_shell(workspace, "git worktree add -q ../linked")
    before = read_state(workspace / ".git")
    async with open_shell(tmp_path / directory, env={"HOME": f"{tmp_path}/home"}) as shell:
        await shell("echo >>$(git ls-files '*/sample.py' sample.py)")
        assert await shell("git status --porcelain") == " M src/sample.py\n"
        assert await shell("git log --format=%s") == "first\n"
    assert read_state(workspace / ".git") == before


async def test_links_in_the_workspace_mount_no_private_directory(workspace, tmp_path):
    private = tmp_path / "home/private"
    write_files(private, {"bin/python3": SECRET, "pyvenv.cfg": "", "HEAD": "", "objects/a": ""})
    project = tmp_path / "project"
    write_files(project, {"venv/pyvenv.cfg": f"home = {private}/bin", ".git": f"gitdir: {private}"})
    for name in (".venv", "node_modules", "tools", "venv/bin"):
        (project / name).symlink_to(private)
    (project / "bin").mkdir()
    (project / "bin/program").symlink_to(private / "token")
    path = f"{project}/tools:{project}/tools/bin:{project}/bin:{project}/venv/bin:/usr/bin:/bin"
    async with open_shell(project, env={"PATH": path}) as shell:
        await shell(f"test ! -e {private}")


async def test_path_entry_exposes_programs_but_not_their_parent(workspace, tmp_path):
    home = tmp_path / "home"
    write_files(home, {".tool/credentials": SECRET, ".tool/bin/.env": SECRET, "bin/other": ""})
    write_cli(home / ".tool/bin/tool", "#!/bin/sh\necho ran")
    path = f"{home}/.tool/bin:{home}/bin:{home}:/:/usr/bin:/bin"
    async with open_shell(workspace, env={"PATH": path}) as shell:
        assert await shell("tool") == "ran\n"
        files = ("private/token", ".tool/credentials", ".tool/bin/.env")
        denied = [*(f"cat {home}/{name}" for name in files), f"touch {home}/bin/new"]
        assert await list_successes(shell, denied) == []


async def test_copy_replaces_the_workspace_and_shares_ignored_directories(workspace):
    require_programs("make")
    install_editable(workspace)
    write_files(workspace, {"build/output": "old"})
    before = read_state(workspace)
    async with create_worktree(str(workspace), None) as worktree:
        async with open_shell(
            workspace, worktree.copy, permissions="edit", protected_paths=["Makefile"]
        ) as shell:
            await shell("echo 'VALUE = 2' >src/sample.py")
            assert await shell("python -c 'import sample; print(sample.VALUE)'") == "2\n"
            assert await shell(f"cat {workspace}/src/sample.py") == "VALUE = 2\n"
            assert await shell("git status --porcelain") == " M src/sample.py\n"
            paths = (".venv/new", "node_modules/new", "Makefile", ".git/config")
            denied = [f"touch {root}/{path}" for root in (".", workspace) for path in paths]
            assert await list_successes(shell, denied) == []
        # A second sandbox, as for `verify`, finds the mount points of the first.
        async with open_shell(workspace, worktree.copy) as shell:
            assert await shell("python -c 'import sample; print(sample.VALUE)'") == "2\n"
            await shell("make; true")
        assert get_statuses(await worktree.get_changes()) == {"src/sample.py": "modified"}
    assert read_state(workspace) == before


async def test_copy_of_a_subdirectory_is_writable_there_only(workspace, tmp_path):
    install_editable(workspace)
    cwd, env = workspace / "src", {"HOME": f"{tmp_path}/home"}
    async with create_worktree(str(cwd), None) as worktree:
        async with open_shell(cwd, worktree.copy, env=env) as shell:
            await shell("echo 'VALUE = 2' >sample.py")
            assert await shell("cd /; python -c 'import sample; print(sample.VALUE)'") == "2\n"
            await shell("touch ../new", 1)
