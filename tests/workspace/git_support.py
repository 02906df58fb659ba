"""Creating repositories, and comparing directory trees."""

import os
import stat
import subprocess
from pathlib import Path

from grokstream._workspace.worktree import create_worktree

GIT_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ALLOW_PROTOCOL": "file",
    **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.com" for role in ("AUTHOR", "COMMITTER")},
}


def run_shell(directory, script):
    process = subprocess.run(
        ["sh", "-ec", script], cwd=directory, env=GIT_ENVIRONMENT, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    return os.fsdecode(process.stdout)


def write_files(directory, files):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def create_repository(directory, files):
    write_files(directory, files)
    run_shell(directory, "git init -qb main; git add -A; git commit -qm first")
    return directory


def read_tree(directory, *, include_git=False, include_directories=False):
    """Each path's link target, or its executable bit and content."""
    tree = {}
    for parent, directory_names, file_names in Path(directory).walk():
        for path in (parent / name for name in directory_names + file_names):
            relative_path, mode = path.relative_to(directory), path.lstat().st_mode
            if ".git" in relative_path.parts and not include_git:
                continue
            if stat.S_ISLNK(mode):
                tree[str(relative_path)] = os.readlink(path)
            elif stat.S_ISREG(mode):
                tree[str(relative_path)] = (bool(mode & stat.S_IXUSR), path.read_bytes())
            elif include_directories:
                tree[str(relative_path)] = mode
    return tree


def read_state(directory):
    return read_tree(directory, include_git=True, include_directories=True)


def get_statuses(changes):
    return {file.path: file.status for file in changes.files}


async def create_changes(directory, script, initial_changes=None):
    """The changes that `script` makes in a copy of `directory`."""
    async with create_worktree(str(directory), initial_changes) as worktree:
        run_shell(worktree.copy.root, script)
        return await worktree.get_changes()
