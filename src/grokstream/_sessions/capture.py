"""Creates a `Snapshot` from a session on disk. This writes nothing."""

import os
import stat
import time
from pathlib import Path

import msgspec

from .._protocol.framing import DECODE_ERRORS
from .._types.errors import SessionError
from . import archive
from .snapshot import Snapshot, create_snapshot
from .store import SessionStore, check_id
from .subagents import check_subagents, list_session_tree
from .transcript import HISTORY, SUMMARY, check_history

# A warm CLI updates the session's files for a few milliseconds after its turn.
_RETRY_DELAYS = (0, 0.01, 0.02, 0.05, 0.1, 0.3)


class _Info(msgspec.Struct):
    cwd: str


class _Summary(msgspec.Struct):
    info: _Info


def capture_session(store: SessionStore, cwd: str, session_id: str | None) -> Snapshot:
    session_id = check_id(session_id)
    try:
        for delay in _RETRY_DELAYS:
            time.sleep(delay)
            if store.is_being_written(session_id):
                break
            directory = store.find_copy(session_id, store.find_workspace_directory(cwd))
            if directory is None:
                raise store.create_missing_error(session_id)
            if (data := _pack_session(store, directory)) and not store.is_being_written(session_id):
                return create_snapshot(session_id, data)
    except (OSError, *DECODE_ERRORS) as error:
        raise SessionError(f"Session {session_id} cannot be read: {error}") from error
    raise SessionError(f"Session {session_id} is being written by a run. Wait for it to end.")


def _pack_session(store: SessionStore, directory: Path) -> bytes | None:
    """Return the archive, or `None` if the conversation has changed meanwhile.

    The CLI also writes between turns, without the lock. A background command appends to its log,
    so each file is read up to the size that it had when it was listed.
    """
    tree = list_session_tree(store, [directory])
    check_subagents(tree)
    try:
        files = _list_files(tree)
        archive.check_size(len(files), sum(file.size for file in files.values()))
        for member in tree:
            if not {f"{member.name}/{SUMMARY}", f"{member.name}/{HISTORY}"} <= files.keys():
                raise SessionError(f"The session is corrupt: {member} lacks {SUMMARY} or {HISTORY}")
            with (member / HISTORY).open("rb") as history:
                check_history((member / SUMMARY).read_bytes(), history)
        summary = msgspec.json.decode((directory / SUMMARY).read_bytes(), type=_Summary)
        data = archive.pack_files(directory.name, summary.info.cwd, files)
        return data if _exclude_logs(_list_files(tree)) == _exclude_logs(files) else None
    except FileNotFoundError:
        return None


def _list_files(tree: list[Path]) -> dict[str, archive.SourceFile]:
    """Return each file by its name in the archive."""
    files = {}
    pending = [(directory.name, str(directory)) for directory in tree]
    for name, path in pending:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            pending += [(f"{name}/{entry}", f"{path}/{entry}") for entry in os.listdir(path)]
        elif stat.S_ISREG(status.st_mode):
            files[name] = archive.SourceFile(path, status.st_size, status.st_mtime_ns)
        else:
            raise SessionError(f"{path} is a link or a special file, which a snapshot cannot hold")
    return files


def _exclude_logs(files: dict[str, archive.SourceFile]) -> dict[str, archive.SourceFile]:
    return {name: file for name, file in files.items() if not name.endswith(".log")}
