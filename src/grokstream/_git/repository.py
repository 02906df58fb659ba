"""Reading a user's repository, and creating a git directory that borrows its objects."""

import contextlib
import os
import shutil
from pathlib import Path

from .command import GitError, run_git
from .paths import split_paths

_COMMON_ENTRIES = (
    "config",
    "packed-refs",
    "shallow",
    "refs",
    "reftable",
    "info",
    "logs/refs/stash",
)
_WORKTREE_DIRECTORIES = ("info", "reftable", "rebase-apply", "rebase-merge", "sequencer")
_EXCLUDED_FILES = ("commondir", "gitdir", "locked", *_COMMON_ENTRIES)
_CONFIG_OVERRIDES = b"""
[core]
\tbare = false
\tworktree = ..
\tfsmonitor = false
[gc]
\tauto = 0
[maintenance]
\tauto = false
"""


class Repository:
    """The repository whose working tree contains `directory`. It is only read."""

    def __init__(self, directory: str) -> None:
        output = run_git(
            directory,
            *("rev-parse", "--is-bare-repository", "--is-inside-work-tree"),
            *("--path-format=absolute", "--git-dir", "--git-common-dir", "--show-cdup"),
            *("--verify", "--quiet", "HEAD"),
            exit_codes=(0, 1),  # 1: there is no commit
        )
        is_bare, is_work_tree, *lines = os.fsdecode(output).split("\n")[:-1]
        if is_bare == "true":
            raise GitError("it is in a bare repository, which has no working tree")
        if is_work_tree != "true":
            raise GitError("it is inside a .git directory, or otherwise outside the working tree")
        git_directory, common_directory, relative_root, *head = lines
        if not os.path.isabs(git_directory):
            raise GitError("git 2.31 or later is required")
        if not os.path.isdir(common_directory):
            raise GitError("the repository's path contains a newline")
        self.root = os.path.realpath(os.path.join(directory, relative_root))
        self.head = head[0] if head else None
        self._git_directory = Path(git_directory)
        self._common_directory = Path(common_directory)

    def list_ignored_paths(self) -> tuple[list[str], list[str]]:
        """The ignored paths, and those among them that are ignored by a `.gitignore` inside them.

        Git also lists a directory that no rule matches if all of its files are ignored. That is
        right for a `.venv` whose `.gitignore` is `*`, but any other must accept new files.
        """
        arguments = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        listed = {path.rstrip("/") for path in split_paths(run_git(self.root, *arguments))}
        parents = {os.path.dirname(path) for path in listed}
        self_ignoring = {path for path in listed if f"{path}/.gitignore" in listed}
        # An ignored `.gitignore` is copied, because its rules apply to new files.
        paths = [p for p in listed - parents if os.path.basename(p) != ".gitignore"]
        return [*paths, *self_ignoring], list(self_ignoring)

    def read_exclude_rules(self) -> bytes:
        """The ignore rules from outside the working tree, in order of increasing precedence."""
        config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        arguments = ("-z", "--type=path", "--default", f"{config_home}/git/ignore")
        (path,) = split_paths(run_git(self.root, "config", *arguments, "core.excludesFile"))
        rules = b""
        for file in (Path(self.root, path), self._common_directory / "info/exclude"):
            with contextlib.suppress(OSError):
                rules += file.read_bytes().removeprefix(b"\xef\xbb\xbf") + b"\n"
        return rules

    def list_object_directories(self) -> list[str]:
        """The repository's object directory, followed by its alternates."""
        directories = [os.path.realpath(self._common_directory / "objects")]
        for directory in directories:
            with contextlib.suppress(FileNotFoundError):
                for line in Path(directory, "info/alternates").read_bytes().splitlines():
                    path = os.path.realpath(os.path.join(directory, os.fsdecode(line)))
                    if path not in directories and os.path.isdir(path):
                        directories.append(path)
        return directories

    def copy_git_directory(self, destination: Path) -> None:
        """Copy HEAD, the index, refs, config and any merge or rebase state, but no hooks.

        An executor mounts the copy at the original's path and the original's `.git/objects` on top
        of that. So the copy's own objects are in `.git/common`, as for a linked worktree.
        """
        common = destination / "common"
        for name in ("objects/info", "objects/pack", "refs", "logs/refs"):
            (common / name).mkdir(parents=True)
        for name in _COMMON_ENTRIES:
            _copy_entry(self._common_directory / name, common / name)
        for entry in self._git_directory.iterdir():
            is_state_file = entry.is_file() and entry.name not in _EXCLUDED_FILES
            if is_state_file or entry.name in _WORKTREE_DIRECTORIES:
                _copy_entry(entry, destination / entry.name)
        (destination / "logs").mkdir()
        _copy_entry(self._git_directory / "logs/HEAD", destination / "logs/HEAD")
        (destination / "commondir").write_text("common\n")
        alternate = os.fsencode(self.list_object_directories()[0])
        (common / "objects/info/alternates").write_bytes(alternate + b"\n")
        for config in (common / "config", destination / "config.worktree"):
            if config.exists():
                config.chmod(0o600)
                config.write_bytes(config.read_bytes() + _CONFIG_OVERRIDES)


def _copy_entry(source: Path, destination: Path) -> None:
    """Links are followed, so that no write in the copy reaches the original."""
    with contextlib.suppress(FileNotFoundError):  # it is optional, or git has just removed it
        if source.is_dir():
            destination.mkdir(exist_ok=True)
            for entry in source.iterdir():
                _copy_entry(entry, destination / entry.name)
        elif source.suffix != ".lock":
            shutil.copy2(source, destination)
