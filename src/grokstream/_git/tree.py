"""Snapshots of a directory tree: what it contained, what has changed since, and restoring it."""

import contextlib
import os
import stat
import tempfile
import time
from collections.abc import Container, Iterator
from typing import NamedTuple

_CHUNK_SIZE = 1 << 20
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Entry(NamedTuple):
    """A file's metadata, and the position of its content (or a link's target) in the store."""

    status: os.stat_result
    offset: int = 0
    size: int = 0

    def matches(self, status: os.stat_result) -> bool:
        """Whether the file is unchanged. A program can reset `st_mtime`, but not `st_ctime`."""
        saved = self.status
        return (
            saved.st_ctime_ns == status.st_ctime_ns
            and saved.st_mtime_ns == status.st_mtime_ns
            and saved[:2] == status[:2]  # the mode and the inode
            and saved.st_size == status.st_size
        )


type TreeSnapshot = dict[str, Entry]


def has_content(status: os.stat_result) -> bool:
    """Whether git can represent the file: it is a regular file or a link."""
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)


def _has_parent(snapshot: TreeSnapshot, path: str) -> bool:
    parent = os.path.dirname(path)
    return not parent or (parent in snapshot and stat.S_ISDIR(snapshot[parent].status.st_mode))


class Tree:
    """The files under `root`, with an append-only store for their saved contents.

    The store is one unlinked file in `temporary_directory`. Appending to it is faster than hashing,
    and a snapshot then depends neither on the user's objects nor on anything an agent can write.
    """

    def __init__(self, root: str, temporary_directory: str) -> None:
        self.root = root
        self._store = tempfile.TemporaryFile(dir=temporary_directory, buffering=_CHUNK_SIZE)  # noqa: SIM115
        self._store_size = 0

    def copy_file(self, source: os.DirEntry[str], source_fd: int, destination_fd: int) -> Entry:
        """Copy a regular file or a link between two open directories, and save its content."""
        name, offset = source.name, self._store_size
        if source.is_symlink():
            target = os.readlink(os.fsencode(name), dir_fd=source_fd)
            os.symlink(target, name, dir_fd=destination_fd)
            self._store_size += self._store.write(target)
            return Entry(os.lstat(name, dir_fd=destination_fd), offset, len(target))
        reader = os.open(name, _READ_FLAGS, dir_fd=source_fd)
        try:
            status = os.fstat(reader)
            writer = os.open(name, _CREATE_FLAGS, status.st_mode & 0o777, dir_fd=destination_fd)
            try:
                remaining = status.st_size
                while remaining and (chunk := os.read(reader, min(remaining, _CHUNK_SIZE))):
                    remaining -= len(chunk)
                    self._store_size += self._store.write(chunk)
                    while chunk:
                        chunk = chunk[os.write(writer, chunk) :]
                # Build tools compare a source's time with that of its ignored outputs.
                os.utime(writer, ns=(status.st_atime_ns, status.st_mtime_ns))
                return Entry(os.fstat(writer), offset, self._store_size - offset)
            finally:
                os.close(writer)
        finally:
            os.close(reader)

    def scan(self) -> dict[str, os.stat_result]:
        """The status of every path, parents first. An inaccessible path is made accessible."""
        statuses = {}
        for directory, directory_names, file_names, fd in os.fwalk(self.root):
            prefix = f"{directory}/"[len(self.root) + 1 :]
            for name in directory_names + file_names:
                try:
                    status = os.lstat(name, dir_fd=fd)
                    mode = status.st_mode
                    required = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
                    if mode & required != required:
                        os.chmod(name, mode | required, dir_fd=fd, follow_symlinks=False)
                        status = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:  # a background process has removed it
                    continue
                statuses[prefix + name] = status
        return statuses

    def save_files(
        self, statuses: dict[str, os.stat_result], previous: TreeSnapshot
    ) -> TreeSnapshot:
        """A snapshot of the paths in `statuses`. It shares unchanged contents with `previous`."""
        snapshot = {}
        for path, status in statuses.items():
            if not has_content(status):
                snapshot[path] = Entry(status)
            elif path in previous and previous[path].matches(status):
                snapshot[path] = previous[path]
            else:
                offset = self._store_size
                with contextlib.suppress(FileNotFoundError):
                    for chunk in self._read_file(path, status):
                        self._store_size += self._store.write(chunk)
                    snapshot[path] = Entry(status, offset, self._store_size - offset)
        self.wait_for_clock_tick()
        return snapshot

    def wait_for_clock_tick(self) -> None:
        """Ensure that any later write changes a file's `st_ctime`, which has a coarse clock."""

        def get_time() -> int:
            os.utime(self._store.fileno())
            return os.fstat(self._store.fileno()).st_ctime_ns

        start_time = get_time()
        while get_time() == start_time:
            time.sleep(0.001)

    def read_content(self, entry: Entry) -> Iterator[bytes]:
        self._store.flush()
        end = entry.offset + entry.size
        for offset in range(entry.offset, end, _CHUNK_SIZE):
            yield os.pread(self._store.fileno(), min(end - offset, _CHUNK_SIZE), offset)

    def restore_files(self, snapshot: TreeSnapshot, mount_points: Container[str]) -> None:
        """Make the tree equal to `snapshot`, except that empty `mount_points` remain.

        Removing a mount point would unmount it in every sandbox that is still running.
        """
        statuses = self.scan()
        for path, status in reversed(list(statuses.items())):
            entry, is_directory = snapshot.get(path), stat.S_ISDIR(status.st_mode)
            if entry and (
                stat.S_ISDIR(entry.status.st_mode) if is_directory else entry.matches(status)
            ):
                continue
            is_mount_point = path in mount_points and (is_directory or not status.st_size)
            if is_mount_point and not entry and _has_parent(snapshot, path):
                continue
            with contextlib.suppress(FileNotFoundError), self._open_parent(path) as (fd, name):
                (os.rmdir if is_directory else os.unlink)(name, dir_fd=fd)
            del statuses[path]
        for path, entry in snapshot.items():
            if path not in statuses or statuses[path].st_mode != entry.status.st_mode:
                self._write_file(path, entry)

    def _read_file(self, path: str, status: os.stat_result) -> Iterator[bytes]:
        with self._open_parent(path) as (fd, name):
            if stat.S_ISLNK(status.st_mode):
                yield os.readlink(os.fsencode(name), dir_fd=fd)
                return
            with open(os.open(name, _READ_FLAGS, dir_fd=fd), "rb") as file:
                while chunk := file.read(_CHUNK_SIZE):
                    yield chunk

    def _write_file(self, path: str, entry: Entry) -> None:
        mode = entry.status.st_mode
        with self._open_parent(path) as (fd, name):
            if stat.S_ISDIR(mode):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
                os.chmod(name, stat.S_IMODE(mode), dir_fd=fd, follow_symlinks=False)
            elif stat.S_ISLNK(mode):
                os.symlink(b"".join(self.read_content(entry)), name, dir_fd=fd)
            elif stat.S_ISREG(mode):
                with open(os.open(name, _CREATE_FLAGS, dir_fd=fd), "wb") as file:
                    file.writelines(self.read_content(entry))
                    file.flush()
                    os.chmod(file.fileno(), stat.S_IMODE(mode))
                    os.utime(file.fileno(), ns=(entry.status.st_atime_ns, entry.status.st_mtime_ns))

    @contextlib.contextmanager
    def _open_parent(self, path: str) -> Iterator[tuple[int, str]]:
        """Follow no link: a sandboxed process could replace a directory with one at any time."""
        *parents, name = path.split("/")
        fd = os.open(self.root, _READ_FLAGS)
        try:
            for parent in parents:
                fd, previous_fd = os.open(parent, _READ_FLAGS | os.O_DIRECTORY, dir_fd=fd), fd
                os.close(previous_fd)
            yield fd, name
        finally:
            os.close(fd)
