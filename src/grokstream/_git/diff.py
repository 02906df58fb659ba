"""The patch between two snapshots."""

import os
import stat
import tempfile

from .command import PrivateRepository
from .paths import format_path, iterate_ancestors
from .tree import Tree, TreeSnapshot

type FileRecord = tuple[str, str, str | None]
"""A file's path, its status and, for a rename, its old path."""

_STATUSES = {"A": "added", "M": "modified", "T": "modified", "D": "deleted", "R": "renamed"}


def diff_snapshots(
    repository: PrivateRepository, tree: Tree, old: TreeSnapshot, new: TreeSnapshot
) -> tuple[bytes, list[FileRecord]]:
    """Import `old` and `new` as two commits, and return their binary patch and its files."""
    with tempfile.TemporaryFile(dir=repository.path) as stream:
        for branch, snapshot in ((b"old", old), (b"new", new)):
            stream.write(b"commit refs/heads/%b\ncommitter <> 0 +0000\ndata 0\n" % branch)
            for path, entry in snapshot.items():
                mode = _get_git_mode(entry.status.st_mode)
                stream.write(b"M %o inline %b\ndata %d\n" % (mode, _quote_path(path), entry.size))
                stream.writelines(tree.read_content(entry))
        stream.seek(0)
        options = ("-c", "core.protectNTFS=false", "-c", "core.protectHFS=false")
        repository.run_git(*options, "fast-import", "--quiet", "--depth=0", stdin=stream)
    # `git apply` rejects a patch that renames a link and creates a directory in its place.
    directories = {parent for path in new for parent in iterate_ancestors(os.path.dirname(path))}
    has_replaced_link = any(stat.S_ISLNK(old[p].status.st_mode) for p in directories & old.keys())
    output = repository.run_git(
        *("diff-tree", "-r", "-z", "--raw", "--patch", "--binary"),
        "--no-renames" if has_replaced_link else "--find-renames",
        *("refs/heads/old", "refs/heads/new", "--"),
    )
    # Each record is `:MODES HASHES STATUS`, then one path or two. An empty field ends the list.
    records, _, patch = output.partition(b"\0\0")
    fields = iter(format_path(os.fsdecode(records)).split("\0") if records else ())
    files: list[FileRecord] = []
    for header in fields:
        status = _STATUSES[header.split()[-1][0]]
        old_path = next(fields) if status == "renamed" else None
        files.append((next(fields), status, old_path))
    return patch, files


def _get_git_mode(mode: int) -> int:
    if stat.S_ISLNK(mode):
        return stat.S_IFLNK
    return stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)


def _quote_path(path: str) -> bytes:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return os.fsencode(f'"{escaped}"')
