"""Reading paths and files that a command may have created."""

import os
from collections.abc import Iterator

_MAX_LINK_COUNT = 40


def iterate_parents(path: str) -> Iterator[str]:
    """Yield the ancestors of an absolute path, nearest first."""
    while path != (parent := os.path.dirname(path)):
        yield (path := parent)


def resolve_links(path: str) -> tuple[str, dict[str, str]]:
    """Return the real path of an absolute `path`, and each link on the way with its target."""
    resolved, links, link_count = "/", {}, 0
    names = path.split("/")[::-1]
    while names:
        candidate = os.path.normpath(os.path.join(resolved, names.pop()))
        try:
            links[candidate] = target = os.readlink(candidate)
        except OSError:
            resolved = candidate
            continue
        if (link_count := link_count + 1) > _MAX_LINK_COUNT:
            return candidate, links
        resolved = "/" if target.startswith("/") else resolved
        names += target.split("/")[::-1]
    return resolved, links


def list_directory(path: str) -> list[os.DirEntry[str]]:
    """Return the entries of a directory, or none if it cannot be read."""
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except OSError:
        return []


def read_small_file(path: str) -> str:
    """Return the start of a file, or "" if it cannot be read. A FIFO does not block."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(64 * 1024) or b"").strip()
    except OSError:
        return ""
