"""`Snapshot`, the portable form of a session."""

import os
from dataclasses import dataclass, field
lazy import tempfile

import anyio

from .._types.errors import SessionError
from .._types.sessions import Message
from .transcript import HISTORY, SUMMARY, extract_messages, parse_history
lazy from . import archive


@dataclass(frozen=True, init=False)
class Snapshot:
    """An immutable copy of a session, with checksums. It can be compared, hashed and pickled.

    Get one from `Grok.capture`, `Snapshot.load` or `Snapshot.from_bytes`.
    """

    session_id: str
    """The session that it was taken from."""
    _data: bytes = field(repr=False)

    def __init__(self) -> None:
        raise TypeError("Get a Snapshot from Grok.capture, Snapshot.load or Snapshot.from_bytes")

    def to_bytes(self) -> bytes:
        """Return the bytes of the snapshot's file, for a database or a queue."""
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes) -> Snapshot:
        """Validate `data`, and raise `SessionError` with the cause if it is corrupt.

        This blocks while it reads all of `data`. Use a thread for a large snapshot.
        """
        data = data if type(data) is bytes else bytes(memoryview(data))
        return create_snapshot(archive.verify_archive(data), data)

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file atomically, readable by its owner only."""
        await anyio.to_thread.run_sync(_write_file, os.path.abspath(path), self._data)

    @classmethod
    async def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """Read a file into memory, and validate it as `from_bytes` does."""
        return await anyio.to_thread.run_sync(
            lambda: cls.from_bytes(_read_file(path)), abandon_on_cancel=True
        )

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation in the model's context, without the messages that were compacted."""
        with archive.open_archive(self._data) as zip_file:
            summary = zip_file.read(f"{self.session_id}/{SUMMARY}")
            with archive.open_lines(zip_file, f"{self.session_id}/{HISTORY}") as lines:
                return tuple(extract_messages(parse_history(summary, lines)))


def create_snapshot(session_id: str, data: bytes) -> Snapshot:
    """Wrap an archive that is known to be valid."""
    snapshot = object.__new__(Snapshot)
    snapshot.__dict__.update(session_id=session_id, _data=data)
    return snapshot


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > archive.MAX_SIZE * 1.05:  # Incompressible data grows slightly.
                archive.check_size(0, size)
            return file.read(size)
    except OSError as error:
        raise SessionError(f"The snapshot cannot be read: {error}") from error


def _write_file(path: str, data: bytes) -> None:
    descriptor, temporary_path = tempfile.mkstemp(prefix=".snapshot-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise
