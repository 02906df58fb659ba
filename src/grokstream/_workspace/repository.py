"""The mounts that make git, and the files that git ignores, available to commands."""

import os
import re
import shlex

from .._process.context import WorkspaceCopy
from .._process.policy import is_within
from .files import iterate_parents, read_small_file
from .mounts import Mount, MountTable

# Tools rebuild these. The original's would be stale in a copy, or block a write.
_CACHE = re.compile(
    r"__pycache__|\.(\w+_cache|cache|hypothesis|coverage.*|eslintcache|nyc_output|parcel-cache)"
    r"|htmlcov|coverage(\.xml)?|junit\.xml|.*\.(py[co]|o|obj|a|d|class|gc(da|no)|log|tsbuildinfo)"
)
_NODE_CACHES = (".cache", ".tmp", ".vite", ".vite-temp", ".vitest")

# Files outside the workspace are not mounted. A private index marks them as not checked out, or
# git would report each of them as deleted.
_SPARSE_INDEX_SCRIPT = """\
cd {cwd} && cp {git_directory}/HEAD {private} && echo {common_directory} >{private}/commondir
cp -p {git_directory}/index {git_directory}/sharedindex.* {private}
git ls-files -z -- :/ :!. | git update-index -z --skip-worktree --stdin
"""


def find_repository_root(table: MountTable, cwd: str) -> str | None:
    """Return the nearest directory with a `.git`, unless that is the home or above it."""
    for directory in (cwd, *iterate_parents(cwd)):
        if os.path.lexists(os.path.join(directory, ".git")):
            return None if directory != cwd and table.is_private(directory) else directory
    return None


def mount_repository(table: MountTable, root: str, cwd: str) -> str:
    """Mount the git directory of `root` read-only. Return a script to run first in the sandbox."""
    if not (directories := _find_git_directories(table, root)):
        return ""
    git_directory, common_directory = directories
    if root == cwd:
        table.expose_path(common_directory)
        return ""
    view = "/run/grokstream/git"
    table.mounts[view] = Mount("--ro-bind", common_directory)
    table.mounts[private := os.path.join(root, ".git")] = Mount("--tmpfs")
    git_view = os.path.join(view, os.path.relpath(git_directory, common_directory))
    paths = {"cwd": cwd, "git_directory": git_view, "common_directory": view, "private": private}
    return _SPARSE_INDEX_SCRIPT.format_map({key: shlex.quote(path) for key, path in paths.items()})


def _find_git_directories(table: MountTable, root: str) -> tuple[str, str] | None:
    """Return the git directory and the common directory of the work tree at `root`.

    An earlier run in a parent directory can have written a `.git` file. It is accepted only if
    the directory that it names is outside the workspace and points back.
    """
    entry = os.path.join(root, ".git")
    if os.path.islink(entry):
        return None
    if os.path.isdir(entry):
        return entry, entry

    def resolve_path(base: str, path: str) -> str:
        return os.path.realpath(os.path.join(base, path.replace("\0", "")))

    directory = resolve_path(root, read_small_file(entry).removeprefix("gitdir: "))
    if is_within(directory, *table.untrusted_roots):
        return None
    parent, name = os.path.split(os.path.dirname(directory))
    back_link = read_small_file(os.path.join(directory, "gitdir"))
    if name == "worktrees" and resolve_path(directory, back_link) == entry:
        is_repository = os.path.isdir(os.path.join(parent, "objects"))
        return (directory, parent) if is_repository else None
    config = read_small_file(os.path.join(directory, "config"))
    submodule = re.search(r"(?m)^\s*worktree = (.+)$", config)
    is_submodule = submodule and resolve_path(directory, submodule[1]) == root
    return (directory, directory) if is_submodule else None


def _is_shared_with_copy(path: str) -> bool:
    """Whether a copy shows this ignored path of the original, which is not a cache or a program."""
    name = os.path.basename(path)
    is_program = "." not in name and os.path.isfile(path) and os.access(path, os.X_OK)
    return not (_CACHE.fullmatch(name) or is_program)


def mount_copy(table: MountTable, copy: WorkspaceCopy, cwd: str, *, has_overlay: bool) -> None:
    """Mount the copy at its own path and over the original, to which editable installs point."""
    for root in (copy.root, copy.origin):
        table.mounts[root] = Mount("--ro-bind", copy.root)
        table.mounts[root + cwd.removeprefix(copy.root)] = Mount("--bind", cwd)
    for name in copy.ignored_paths:
        source = os.path.normpath(os.path.join(copy.origin, name))
        target = os.path.normpath(os.path.join(copy.root, name))
        if _is_shared_with_copy(source) and _create_mount_point(source, target):
            for path in (target, source):
                _mount_ignored_path(table, source, path, has_overlay=has_overlay)
    for path in copy.git_paths:
        table.mounts[path] = Mount("--ro-bind", path)


def _create_mount_point(source: str, target: str) -> bool:
    """Return whether to mount `source`. What the agent has put at `target` takes precedence."""
    parent = os.path.dirname(target)
    if not os.path.lexists(source) or os.path.realpath(parent) != parent or os.path.islink(target):
        return False
    try:
        os.makedirs(parent, exist_ok=True)
        if os.path.islink(source):
            os.symlink(os.readlink(source), target)
            return False
        if os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
            return not os.listdir(target)
        if not os.path.isfile(source):
            return False
        if not os.path.exists(target):
            os.mknod(target)
    except FileExistsError, NotADirectoryError:
        return False
    return os.path.isfile(target) and not os.path.getsize(target)


def _mount_ignored_path(table: MountTable, source: str, path: str, *, has_overlay: bool) -> None:
    is_environment = os.path.exists(os.path.join(source, "pyvenv.cfg"))
    if is_environment or not has_overlay or not os.path.isdir(source):
        table.mounts[path] = Mount("--ro-bind", source)
        return
    # Build tools write to their output directories. The writes end with the sandbox.
    table.mounts[path] = Mount("--tmp-overlay", source)
    if os.path.basename(source) == "node_modules":
        table.mounts.update({os.path.join(path, name): Mount("--tmpfs") for name in _NODE_CACHES})
        table.read_only_paths.append(path)
