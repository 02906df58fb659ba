"""A sandbox's mount table, which exposes nothing through an untrusted link."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from .._process.policy import is_within
from .files import iterate_parents, resolve_links


class Mount(NamedTuple):
    option: str
    """The bwrap option, such as `--ro-bind`."""
    source: str | None = None
    """The host path, or the target of a link."""


class MountTable:
    """Mounts by their path in the sandbox. A deeper mount covers a shallower one.

    Args:
        untrusted_roots: Directories whose content the repository or the agent controls.
        private_directories: Directories that are never exposed whole, nor through an ancestor.
    """

    def __init__(self, untrusted_roots: Iterable[str], private_directories: Iterable[str]) -> None:
        self.untrusted_roots = tuple(untrusted_roots)
        self._private_directories = tuple(private_directories)
        self.mounts: dict[str, Mount] = {}
        self.read_only_paths: list[str] = []
        """Mounts that become read-only only after the deeper mount points have been created."""

    def is_private(self, path: str) -> bool:
        return any(is_within(directory, path) for directory in self._private_directories)

    def resolve_trusted(self, path: str) -> str | None:
        """Return the real path, or `None` if it is missing or an untrusted link leads to it."""
        resolved, links = resolve_links(path)
        is_trusted = not any(is_within(link, *self.untrusted_roots) for link in links)
        return resolved if is_trusted and os.path.exists(resolved) else None

    def expose_path(self, path: str) -> str | None:
        """Mount a path outside the workspace read-only, if that is safe. Return its real path."""
        resolved = self.resolve_trusted(path)
        if not resolved or self.is_private(resolved) or is_within(resolved, *self.untrusted_roots):
            return None
        if not (os.path.isdir(resolved) or os.path.isfile(resolved)):
            return None
        self.add_links(path)
        if not self.is_visible(resolved):
            self.mounts[resolved] = Mount("--ro-bind", resolved)
        return resolved

    def add_links(self, path: str) -> None:
        """Recreate the links through which `path` resolves. That exposes no content."""
        for link, target in resolve_links(path)[1].items():
            if not is_within(link, *self.untrusted_roots):
                self.mounts.setdefault(link, Mount("--symlink", target))

    def is_visible(self, path: str) -> bool:
        """Whether `path` in the sandbox is backed by a host file."""
        mount_point = self._find_mount_point(path)
        return mount_point is not None and self.mounts[mount_point].source is not None

    def find_views(self, host_path: str) -> list[str]:
        """Return each path at which a mount shows `host_path`."""
        views = {
            path: os.path.normpath(os.path.join(path, os.path.relpath(host_path, mount.source)))
            for path, mount in self.mounts.items()
            if mount.source and mount.option != "--symlink" and is_within(host_path, mount.source)
        }
        return [view for path, view in views.items() if self._find_mount_point(view) == path]

    def hide_path(self, host_path: str) -> None:
        """Cover each view of an existing host path with an empty directory or file."""
        mount = Mount("--tmpfs") if os.path.isdir(host_path) else Mount("--ro-bind", os.devnull)
        if os.path.exists(host_path):
            self.mounts.update(dict.fromkeys(self.find_views(host_path), mount))

    def build_arguments(self) -> list[str]:
        arguments: list[str] = []
        for path, (option, source) in sorted(self.mounts.items()):
            if source is None:
                arguments += [option, path]
            elif option == "--tmp-overlay":
                arguments += ["--overlay-src", source, option, path]
            elif option != "--symlink" or not self.is_visible(os.path.dirname(path)):
                arguments += [option, source, path]
        for path in (*self.read_only_paths, "/"):
            arguments += ["--remount-ro", path]
        return arguments

    def _find_mount_point(self, path: str) -> str | None:
        return next(filter(self.mounts.__contains__, (path, *iterate_parents(path))), None)
