"""A private copy of a working tree, with its submodules and nested repositories."""

import contextlib
import itertools
import os
import stat
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from .apply import apply_patch
from .command import GitError, PrivateRepository, create_private_repository, lock_directory
from .diff import FileRecord, diff_snapshots
from .paths import find_ancestor, is_git_path, iterate_ancestors, join_paths, split_paths
from .repository import Repository
from .tree import Tree, TreeSnapshot, has_content


class WorkingCopy:
    """A copy, in `scratch_directory`, of the repository that contains `cwd`.

    The files are copied, not checked out, so no filter or conversion applies. Git never runs with
    the copy's own `.git`, which is there for the agent alone.
    """

    def __init__(self, cwd: str, scratch_directory: str) -> None:
        repository = Repository(cwd)
        self._scratch_directory = os.path.realpath(scratch_directory)
        self.origin = repository.root
        self.base_commit = repository.head
        name = os.path.basename(self.origin) or "root"
        self.root = os.path.join(self._scratch_directory, "copy", name)
        self.ignored_paths: set[str] = set()
        self.git_paths: set[str] = set()
        self._cwd = os.path.relpath(cwd, self.origin)
        self._tree = Tree(self.root, self._scratch_directory)
        self._exclude_rules: dict[str, bytes] = {}  # by the relative path of each repository
        self._skipped_paths: set[str] = set()
        self._self_ignoring_directories: set[str] = set()
        self._initial_paths: set[str] = set()
        self._baseline: TreeSnapshot = {}
        self._checkpoints: dict[int, TreeSnapshot] = {}
        self._checkpoint_ids = itertools.count()
        os.makedirs(self.root)
        with lock_directory(self.origin, exclusive=False):
            self._add_repository(repository, "")
            self._copy_files()
        self._latest = dict(self._baseline)
        self._tree.wait_for_clock_tick()
        for path in map(Path, self.git_paths):
            if path.is_relative_to(self.origin):  # a read-only `.git` needs its mount points
                Path(self.root, path.relative_to(self.origin)).mkdir(parents=True, exist_ok=True)

    def describe_copy(self) -> tuple[str | None, tuple[object, ...]]:
        """The base commit, and the fields of a `WorkspaceCopy`."""
        paths = (tuple(sorted(self.ignored_paths)), tuple(sorted(self.git_paths)))
        return self.base_commit, (self.root, self.origin, *paths)

    def apply_initial_patch(self, patch: bytes) -> None:
        """Apply `patch` on top of the baseline, so that it is part of every later diff."""
        self._initial_paths = set(apply_patch(patch, self.root, self._scratch_directory))
        # A mount would hide these files.
        self.ignored_paths -= {p for path in self._initial_paths for p in iterate_ancestors(path)}
        os.makedirs(os.path.join(self.root, self._cwd), exist_ok=True)

    def get_diff(self) -> tuple[bytes, list[FileRecord]]:
        """The patch from the baseline to the present files, and its list of files."""
        statuses = self._tree.scan()
        changed = {
            path: status
            for path, status in statuses.items()
            if not ((entry := self._baseline.get(path)) and entry.matches(status))
        }
        old = {p: entry for p, entry in self._baseline.items() if p in changed or p not in statuses}
        for path, status in list(changed.items()):
            if stat.S_ISFIFO(status.st_mode) and os.path.basename(path) == ".gitignore":
                raise GitError(f"{path} is a named pipe, which would block git")
            is_mount_point = path in self.ignored_paths and not status.st_size
            if is_mount_point or not has_content(status) or is_git_path(path):
                del changed[path]
        if not (old or changed):
            return b"", []
        with create_private_repository(self._scratch_directory) as repository:
            untracked = changed.keys() - self._baseline.keys() - self._initial_paths
            for path in self._find_ignored_paths(repository, untracked):
                del changed[path]
            new = self._tree.save_files(changed, self._latest)
            self._latest |= new
            return diff_snapshots(repository, self._tree, old, new)

    def create_checkpoint(self) -> int:
        checkpoint_id = next(self._checkpoint_ids)
        self._checkpoints[checkpoint_id] = self._tree.save_files(self._tree.scan(), self._latest)
        self._latest = dict(self._checkpoints[checkpoint_id])
        return checkpoint_id

    def restore_checkpoint(self, checkpoint_id: int) -> None:
        self._tree.restore_files(self._checkpoints.pop(checkpoint_id), self.ignored_paths)

    def _add_repository(self, repository: Repository, directory: str) -> None:
        ignored_paths, self_ignoring_directories = repository.list_ignored_paths()
        self._skipped_paths.update(os.path.join(directory, path) for path in ignored_paths)
        self._self_ignoring_directories.update(
            os.path.join(directory, path) for path in self_ignoring_directories
        )
        if ignored_path := find_ancestor(self._cwd, self._skipped_paths):
            raise GitError(f"git ignores the directory {ignored_path} of {self.origin}")
        self._exclude_rules[directory] = repository.read_exclude_rules()
        self.git_paths.update(repository.list_object_directories())
        repository.copy_git_directory(Path(self.root, directory, ".git"))

    def _add_nested_repository(self, directory: str) -> None:
        path = os.path.join(self.origin, directory)
        try:
            repository = Repository(path)
        except GitError:
            return  # git, too, treats a directory with an invalid `.git` as an ordinary one
        if repository.root == path:
            self._add_repository(repository, directory)

    def _copy_files(self) -> None:
        directories = [""]
        while directories:
            directory = directories.pop()
            try:
                directories += self._copy_directory(directory)
            except FileNotFoundError:  # the user has removed it meanwhile
                continue
            except OSError as error:
                path = os.path.join(self.origin, directory, os.fsdecode(error.filename or ""))
                raise GitError(f"{error.strerror}: {path}") from None

    def _copy_directory(self, directory: str) -> list[str]:
        """Copy the files of `directory`, and create and return its subdirectories."""
        source = os.path.join(self.origin, directory)
        destination = os.path.join(self.root, directory)
        prefix = os.path.join(directory, "")
        subdirectories = []
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, source_fd := os.open(source, os.O_RDONLY))
            stack.callback(os.close, destination_fd := os.open(destination, os.O_RDONLY))
            entries = {entry.name: entry for entry in os.scandir(source_fd)}
            if entries.pop(".git", None) and directory:
                self._add_nested_repository(directory)
            if source.rstrip("/") == os.path.dirname(self._scratch_directory):
                # TMPDIR is in the workspace, so this directory contains the copies themselves.
                entries = {n: e for n, e in entries.items() if not n.startswith("grokstream-")}
            for name, entry in entries.items():
                path = prefix + name
                if path in self._skipped_paths:
                    self.ignored_paths.add(path)
                elif entry.is_dir(follow_symlinks=False):
                    os.mkdir(name, dir_fd=destination_fd)
                    subdirectories.append(path)
                elif entry.is_symlink() or entry.is_file():
                    try:
                        self._baseline[path] = self._tree.copy_file(
                            entry, source_fd, destination_fd
                        )
                    except FileNotFoundError:
                        continue
        return subdirectories

    def _find_ignored_paths(self, repository: PrivateRepository, paths: Iterable[str]) -> list[str]:
        """Match `paths` against the copy's `.gitignore` files and the user's exclude rules."""
        ignored_paths = []
        paths_by_repository = defaultdict(list)
        for path in paths:
            if find_ancestor(path, self._self_ignoring_directories):
                ignored_paths.append(path)
            else:
                directory = find_ancestor(os.path.dirname(path), self._exclude_rules)
                # Without `./`, git would parse a leading colon as pathspec magic.
                paths_by_repository[directory].append("./" + path[len(directory) :].lstrip("/"))
        for directory, relative_paths in paths_by_repository.items():
            (repository.path / "info/exclude").write_bytes(self._exclude_rules[directory])
            output = repository.run_git(
                *("check-ignore", "--no-index", "-z", "--stdin"),
                work_tree=os.path.join(self.root, directory),
                stdin=join_paths(relative_paths),
                exit_codes=(0, 1),  # 1: no path is ignored
            )
            ignored_paths += [os.path.join(directory, path[2:]) for path in split_paths(output)]
        return ignored_paths
