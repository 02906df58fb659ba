"""Keeping commands from changing the protected paths of a writable workspace."""

import os
import stat
from collections import deque
from collections.abc import Iterator

from .._process.policy import is_within
from .files import iterate_parents, list_directory, resolve_links
from .mounts import Mount, MountTable
from .quarantine import ExpectedPath

_MAX_SCANNED_DIRECTORIES = 20_000
_UNSCANNED_NAMES = frozenset({".git", "node_modules", "site-packages", "__pycache__"})


def scan_directory(root: str) -> Iterator[os.DirEntry[str]]:
    """Yield the entries below `root` breadth first, without installed packages, up to a limit."""
    queue = deque([root])
    for _ in range(_MAX_SCANNED_DIRECTORIES):
        if not queue:
            return
        for entry in list_directory(queue.popleft()):
            yield entry
            if entry.is_dir(follow_symlinks=False) and entry.name not in _UNSCANNED_NAMES:
                queue.append(entry.path)


class Protection:
    """Adds the mounts that protect paths, and records what mounts cannot enforce."""

    def __init__(self, table: MountTable, writable_roots: list[str]) -> None:
        self._table = table
        self._writable_roots = writable_roots
        self._versions: dict[str, object] = {}
        self.expected_paths: list[ExpectedPath] = []
        self.inodes: dict[str, int] = {}
        """The inode that each read-only mount must show."""

    def protect_path(self, path: str) -> None:
        """Protect a path, which need not exist, along with the links and directories above it."""
        resolved, links = resolve_links(path)
        for link, target in links.items():
            if self._is_writable(link):
                self.expected_paths.append((*os.path.split(link), target))
                self.pin_parents(link)
                self._versions[link] = _get_version(link)
        if not self._is_writable(resolved):
            return
        self.pin_parents(resolved)
        self._versions[resolved] = _get_version(resolved)
        if os.path.lexists(resolved):
            self._mount_read_only(resolved)
        else:
            directory = next(filter(os.path.isdir, iterate_parents(resolved)))
            self.expected_paths.append((directory, os.path.relpath(resolved, directory), None))

    def _mount_read_only(self, path: str) -> None:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if os.readlink(f"/proc/self/fd/{fd}") != path:
                raise OSError(f"{path} changed while the sandbox was starting.")
            inode = os.fstat(fd).st_ino
        finally:
            os.close(fd)
        for view in self._table.find_views(path):
            for other_path, mount in self._table.mounts.items():
                if mount.option == "--bind" and is_within(other_path, view):
                    self._table.mounts[other_path] = mount._replace(option="--ro-bind")
            self._table.mounts[view] = Mount("--ro-bind", path)
            self.inodes[view] = inode

    def pin_parents(self, path: str) -> None:
        """Make each writable ancestor a mount point, which cannot be renamed or removed."""
        for parent in iterate_parents(path):
            if self._is_writable(parent) and os.path.isdir(parent):
                for view in self._table.find_views(parent):
                    if not is_within(view, *self.inodes):
                        self._table.mounts.setdefault(view, Mount("--bind", parent))

    def is_current(self) -> bool:
        """Whether the mounts still apply. Replacing a file on the host detaches its mount."""
        return all(_get_version(path) == version for path, version in self._versions.items())

    def _is_writable(self, path: str) -> bool:
        return is_within(path, *self._writable_roots)


def _get_version(path: str) -> object:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    return status.st_ino, stat.S_ISREG(status.st_mode) and status.st_mtime_ns
