import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

from grokstream import ApplyError, GrokError
from grokstream._workspace.worktree import create_worktree
from tests.support import list_children, wait_until, wait_until_sync
from tests.workspace.git_support import (
    create_changes,
    create_repository,
    get_statuses,
    read_state,
    read_tree,
    run_shell,
    write_files,
)

FILES = {".gitignore": "*.log\nbuild/\n", "a": "a\n", "b": "b\n", "src/c": "c\n"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    return tmp_path / "home"


@pytest.fixture
def repository(tmp_path):
    return create_repository(tmp_path / "repository", FILES)


def list_scratch_directories():
    return list(Path(tempfile.gettempdir()).glob("grokstream-*"))


# Each script runs in `repository`. With it is the workspace's path, relative to `repository`.
LAYOUTS = {
    "clean": ("true", "."),
    "uncommitted": ("echo 1 >>a; git add a; echo 2 >>a; rm b; echo u >u; mkdir empty", "."),
    "stash": ("echo 1 >>a; git stash -q; git branch other; git tag v1; git gc -q", "."),
    "detached": ("git checkout -q --detach", "."),
    "split index": ("git update-index --split-index", "."),
    "linked": ("git worktree add -q ../linked; echo 1 >>../linked/b", "../linked"),
    "linked to bare": ("git clone -q --bare . ../b; git -C ../b worktree add -q ../w", "../w"),
    "separate": ("git init -q --separate-git-dir ../separate", "."),
    "shared": ("git clone -q --shared . ../second", "../second"),
    "shallow": ("git commit -qm 2 --allow-empty; git clone -q --depth 1 file://$PWD ../s", "../s"),
    "sparse": ("git sparse-checkout set --sparse-index other", "."),
    "sha256": ("rm -rf .git; git init -q --object-format=sha256; git add .; git commit -qm 1", "."),
    "no commit": ("rm -rf .git; git init -q; git add b", "."),
    "merge": (
        "git checkout -qb other; echo 1 >b; git commit -qam 1; git checkout -q main\n"
        "echo 2 >b; git commit -qam 2; ! git merge other",
        ".",
    ),
    "submodule": (
        "git clone -q . ../m; git submodule -q add ../m m; git commit -qm m; echo 1 >>m/a",
        ".",
    ),
    "inside a submodule": ("git clone -q . ../m; git submodule -q add ../m m", "m"),
    "uninitialized submodule": (
        "git clone -q . ../m; git submodule -q add ../m m; git commit -qm m; git clone -q . ../c",
        "../c",
    ),
    "nested": ("git clone -q . nested; git init -q no-commit; echo x >no-commit/x", "."),
    "invalid nested": ("mkdir -p x/.git y; echo 1 >x/x; echo 'gitdir: /none' >y/.git", "."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_copy_equals_workspace_and_leaves_it_unchanged(repository, tmp_path, layout):
    script, relative_path = LAYOUTS[layout]
    run_shell(repository, script)
    workspace = (repository / relative_path).resolve()
    inspection = "git status; git diff; git diff --cached; git log --all; git stash list"
    expected_output = run_shell(workspace, inspection)
    head = run_shell(workspace, "git rev-parse -q --verify HEAD || true").strip()
    expected_state = read_state(tmp_path)
    async with create_worktree(str(workspace), None) as worktree:
        root = worktree.copy.root
        assert worktree.copy.origin == str(workspace)
        assert read_tree(root) == read_tree(workspace)
        assert run_shell(root, inspection) == expected_output
        assert (await worktree.get_changes()).patch == b""
        run_shell(root, "echo agent >>a; git add -u; git commit -qm agent; git branch new")
        changes = await worktree.get_changes()
    assert get_statuses(changes) == {"a": "modified"}
    assert changes.base_commit == (head or None)
    assert read_state(tmp_path) == expected_state
    assert not list_scratch_directories()


async def test_subdirectory_copies_whole_repository(repository):
    changes = await create_changes(repository / "src", "echo 1 >>a; echo 1 >>src/c")
    assert get_statuses(changes) == {"a": "modified", "src/c": "modified"}


async def test_edits_in_submodules_and_nested_repositories_are_changes(repository):
    run_shell(repository, LAYOUTS["submodule"][0] + "; git clone -q . nested")
    write_files(repository, {"m/build/x": "", "nested/.git/info/exclude": "private\n"})
    async with create_worktree(str(repository), None) as worktree:
        assert worktree.copy.ignored_paths == ("m/build",)
        run_shell(worktree.copy.root, "echo 1 >>m/b; git -C m commit -qam 1; rm nested/a")
        run_shell(worktree.copy.root, "touch m/x.log nested/private; git init -q n; echo n >n/n")
        changes = await worktree.get_changes()
    assert get_statuses(changes) == {"m/b": "modified", "nested/a": "deleted", "n/n": "added"}
    await changes.apply(repository)
    assert (repository / "m/b").read_text() == "b\n1\n"


@pytest.mark.parametrize(
    ("script", "cwd", "cause"),
    [
        ("rm -rf .git", ".", "not a git repository"),
        ("git clone -q --bare . ../bare", "../bare", "bare repository"),
        ("true", ".git/refs", "inside a .git directory"),
        ("mkdir -p build/x; touch build/x/y", "build/x", "ignores the directory build"),
        ("echo corrupt >.git/index", ".", "index"),
        ("true", "missing", "No such file"),
    ],
)
async def test_unsupported_workspace_is_refused(repository, script, cwd, cause):
    run_shell(repository, script)
    with pytest.raises(ValueError, match=cause):
        await create_changes(repository / cwd, "true")


async def test_missing_git_is_refused(repository, monkeypatch):
    monkeypatch.setenv("PATH", str(repository))
    with pytest.raises(ValueError, match="git is not installed"):
        await create_changes(repository, "true")


async def test_ignored_paths_are_listed_and_not_copied(repository, home):
    write_files(home, {".config/git/ignore": "\ufeffglobal*\r\n"})
    ignored = ["build/x/y", "src/x.log", "logs/x.log", "global1", "local1", ".venv/bin/python"]
    write_files(repository, dict.fromkeys(ignored, "x"))
    write_files(repository, {".git/info/exclude": "local*", ".venv/.gitignore": "*", "t.log": "t"})
    run_shell(repository, "git add -f t.log")
    async with create_worktree(str(repository), None) as worktree:
        root = worktree.copy.root
        expected = (".venv", "build", "global1", "local1", "logs/x.log", "src/x.log")
        assert worktree.copy.ignored_paths == expected
        assert read_tree(root).keys() == {*FILES, "t.log"}
        new_paths = ["global2", "local2", "y.log", ".venv/x", "build/z", "logs/new", "t.log"]
        write_files(root, dict.fromkeys(new_paths, "new"))
        changes = await worktree.get_changes()
    assert get_statuses(changes) == {"logs/new": "added", "t.log": "modified"}


async def test_configured_and_self_ignoring_rules_apply_to_new_files(repository, home):
    write_files(home, {".gitconfig": "[core]\nexcludesFile = ~/rules", "rules": "*.tmp"})
    write_files(repository, {"src/.gitignore": ".gitignore\n*.o\n"})
    changes = await create_changes(repository, "touch x.tmp src/x.o x.o")
    assert get_statuses(changes) == {"x.o": "added"}


async def test_edited_gitignore_hides_only_new_files(repository):
    write_files(repository, {"untracked": "u\n"})
    script = """
        printf 'node_modules\\na\\nuntracked\\n' >.gitignore; echo hidden >.git/common/info/exclude
        mkdir node_modules; echo 1 | tee -a node_modules/x a untracked hidden now-visible.log
    """
    assert get_statuses(await create_changes(repository, script)) == {
        **dict.fromkeys([".gitignore", "a", "untracked"], "modified"),
        **dict.fromkeys(["hidden", "now-visible.log"], "added"),
    }


async def test_mount_points_are_not_changes(repository):
    write_files(repository, {"build/x": "x", "x.log": "x"})
    changes = await create_changes(repository, "mkdir build; touch x.log; rm .gitignore")
    assert get_statuses(changes) == {".gitignore": "deleted"}


async def test_git_paths_do_not_hide_objects_of_the_copy(repository):
    run_shell(repository, "git clone -q --shared . ../second")
    workspace = repository.parent / "second"
    async with create_worktree(str(workspace), None) as worktree:
        expected = (f"{repository}/.git/objects", f"{workspace}/.git/objects")
        assert worktree.copy.git_paths == expected
        run_shell(worktree.copy.root, "echo 1 >>a; git commit -qam agent")
        assert os.listdir(f"{worktree.copy.root}/.git/objects") == []


async def test_configured_programs_and_conversions_are_not_used(repository, home, monkeypatch):
    marker = repository.parent / "marker"
    program = repository.parent / "program"
    program.write_text(f"#!/bin/sh\ntouch {marker}\n")
    program.chmod(0o755)
    config = f"""
        [core]\nfsmonitor = {program}\npager = {program}\nautocrlf = true
        [filter "x"]\nclean = {program}\nsmudge = {program}\nrequired = true
        [diff]\nexternal = {program}\nnoprefix = true\ncontext = 0\nrenames = false
        [diff "x"]\ntextconv = {program}
        [apply]\nwhitespace = fix\n[color]\nui = always
    """
    attributes = "* filter=x diff=x text eol=crlf ident working-tree-encoding=UTF-16\n"
    write_files(home, {".gitconfig": config, ".config/git/attributes": attributes})
    write_files(repository, {".gitattributes": attributes, "a": "1\r\n$Id: 1 $\n"})
    with open(repository / ".git/config", "a") as file:
        file.write(config)
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        (repository / ".git/hooks" / hook).symlink_to(program)
    for name in ("GIT_EXTERNAL_DIFF", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.setenv(name, str(program))
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", f"'core.fsmonitor={program}'")
    script = f"printf '2 \\r\\n' >>a; touch n; cat {home}/.gitconfig >>.git/common/config"
    changes = await create_changes(repository, script)
    await changes.apply(repository)
    assert not marker.exists()
    assert b"--- a/a\n+++ b/a\n@@ -1,2 +1,3 @@\n 1\r\n $Id: 1 $\n+2 \r\n" in changes.patch
    assert (repository / "a").read_bytes() == b"1\r\n$Id: 1 $\n2 \r\n"


async def test_changes_do_not_depend_on_git_directories_or_later_edits(repository):
    async with create_worktree(str(repository), None) as worktree:
        run_shell(repository, "rm -rf .git; echo user >a")
        run_shell(worktree.copy.root, "rm -rf .git; echo agent >a")
        assert (await worktree.get_changes()).patch.endswith(b"-a\n+agent\n")


async def test_edit_with_same_size_and_time_is_detected(repository):
    changes = await create_changes(repository, f"echo x >a; touch -r {repository}/a a; touch b")
    assert get_statuses(changes) == {"a": "modified"}


async def test_special_and_unreadable_files_do_not_prevent_changes(repository):
    os.mkfifo(repository / "original-pipe")
    script = "mkfifo pipe; echo 1 >>src/c; chmod 0 src/c src"
    assert get_statuses(await create_changes(repository, script)) == {"src/c": "modified"}


async def test_temporary_directory_inside_workspace_is_not_copied(repository, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(repository / "src"))
    async with create_worktree(str(repository), None) as worktree:
        assert read_tree(worktree.copy.root).keys() == FILES.keys()


async def test_initial_changes_are_cumulative(repository):
    first = await create_changes(repository, "echo 1 >>a; echo n >n; echo m >m; rm b")
    second = await create_changes(repository, "echo 2 >>a; rm m; echo n >>.gitignore", first)
    expected = {".gitignore": "modified", "a": "modified", "b": "deleted", "n": "added"}
    assert get_statuses(second) == expected
    await second.apply(repository)
    assert (repository / "a").read_text() == "a\n1\n2\n"


async def test_initial_changes_may_delete_every_file_of_cwd(repository):
    changes = await create_changes(repository, "rm src/c")
    async with create_worktree(str(repository / "src"), changes) as worktree:
        assert os.listdir(f"{worktree.copy.root}/src") == []


async def test_conflicting_initial_changes_are_refused(repository):
    changes = await create_changes(repository, "echo 1 >src/c")
    write_files(repository, {"src/c": "2\n"})
    with pytest.raises(ApplyError, match=r"(?s)`initial_changes`.*src/c"):
        await create_changes(repository, "true", changes)


async def test_revert_changes_restores_every_file(repository, tmp_path):
    write_files(tmp_path, {"outside/c": "outside"})
    async with create_worktree(str(repository), None) as worktree:
        root = worktree.copy.root
        run_shell(root, "echo 1 >>a; echo n >n; mkdir build empty; echo x >build/x; ln -s a link")
        expected_state, expected_changes = read_state(root), await worktree.get_changes()
        for script in (
            "echo 2 | tee -a a b build/x new x.log; chmod +x n; git add -A; git commit -qm check",
            f"rm -r a link src empty; mkdir -p a/b; touch empty; ln -s {tmp_path}/outside src",
            "mkdir -p x/y; touch x/y/z; chmod 500 x/y; chmod 700 src; mkfifo pipe; ln -sf b link",
            "rm -rf ./* .git .gitignore",
        ):
            async with worktree.revert_changes():
                run_shell(root, script)
            assert read_state(root) == expected_state
        assert await worktree.get_changes() == expected_changes
    assert (tmp_path / "outside/c").read_text() == "outside"


async def test_revert_changes_runs_after_cancellation(repository):
    async with create_worktree(str(repository), None) as worktree:
        with anyio.CancelScope() as scope:
            async with worktree.revert_changes():
                run_shell(worktree.copy.root, "rm a")
                scope.cancel()
                await anyio.sleep_forever()
        assert read_tree(worktree.copy.root) == read_tree(repository)


async def test_cancelled_call_does_not_affect_next_call(repository):
    async with create_worktree(str(repository), None) as worktree:
        async with anyio.create_task_group() as group:
            group.start_soon(worktree.get_changes)
            await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        async with worktree.revert_changes():
            run_shell(worktree.copy.root, "rm b")
        run_shell(worktree.copy.root, "rm a")
        assert get_statuses(await worktree.get_changes()) == {"a": "deleted"}


async def test_overlapping_worktrees_are_independent(repository):
    results = {}

    async def add_file(name):
        results[name] = get_statuses(await create_changes(repository, f"touch {name}"))

    async with anyio.create_task_group() as group:
        for name in "uvwxyz":
            group.start_soon(add_file, name)
    assert results == {name: {name: "added"} for name in "uvwxyz"}


async def test_cancelled_setup_leaves_no_process_or_directory(repository):
    run_shell(repository, "rm .gitignore; mkfifo .gitignore")  # `git ls-files` blocks on it
    initial_children = set(list_children())
    async with anyio.create_task_group() as group:
        group.start_soon(create_changes, repository, "true")
        await wait_until(lambda: len(set(list_children()) - initial_children) >= 3)
        group.cancel_scope.cancel()
    assert set(list_children()) <= initial_children
    assert not list_scratch_directories()


async def test_killed_worker_is_reported(repository):
    initial_children = set(list_children())
    async with create_worktree(str(repository), None) as worktree:
        (worker,) = [p for p in set(list_children()) - initial_children if not p.children()]
        worker.kill()
        with pytest.raises(GrokError, match="process ended"):
            await worktree.get_changes()


HOST_SCRIPT = """
import anyio, sys
from grokstream._workspace.worktree import create_worktree

async def main():
    async with create_worktree(sys.argv[1], None) as worktree:
        print(worktree.copy.root, flush=True)
        await anyio.sleep_forever()

anyio.run(main)
"""


def test_copy_is_removed_after_host_is_killed(repository):
    env = {**os.environ, "TMPDIR": tempfile.gettempdir()}
    argv = [sys.executable, "-c", HOST_SCRIPT, repository]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as host:
        try:
            assert Path(host.stdout.readline().strip(), "a").exists()
        finally:
            host.kill()
    assert wait_until_sync(lambda: not list_scratch_directories())
