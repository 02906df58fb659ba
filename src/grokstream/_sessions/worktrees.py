"""Moves the sessions that ran in a temporary copy of a workspace to the original's directory.

The CLI stores a session under its `cwd`. A marker file there names the original, so the session
can be listed while it runs, and moved by a later run if its host is killed.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from .._protocol.framing import DECODE_ERRORS
from .._types.errors import SessionError
from .relocation import relocate_session
from .restore import move_unless_present
from .store import PROMPT_HISTORY, SessionStore, is_id, lock_session, read_cwd

_log = logging.getLogger("grokstream")
_MARKER_NAME = ".grokstream-worktree"


class Marker(msgspec.Struct, frozen=True):
    """The paths are bytes, because they need not be UTF-8."""

    session_id: str
    copy_root: bytes
    original_cwd: bytes


def write_marker(workspace_directory: str, marker: Marker) -> None:
    os.makedirs(workspace_directory, mode=0o700, exist_ok=True)
    Path(workspace_directory, _MARKER_NAME).write_bytes(msgspec.json.encode(marker))


def list_copy_directories(store: SessionStore, cwd: str) -> list[str]:
    """Return the workspace directories of the copies of `cwd` whose sessions have not moved yet."""
    markers = _read_markers(store)
    return [directory for directory, marker in markers if marker.original_cwd == os.fsencode(cwd)]


def move_sessions(store: SessionStore, own_marker: Marker) -> None:
    """Move the sessions of `own_marker`, and those of every copy that no longer exists."""
    for directory, marker in list(_read_markers(store)):
        if marker == own_marker or not os.path.exists(marker.copy_root):
            # A run that was refused has no session here, and another run can hold its lock.
            needs_lock = marker != own_marker or Path(directory, marker.session_id).exists()
            lock = (
                lock_session(store, marker.session_id) if needs_lock else contextlib.nullcontext()
            )
            try:
                with contextlib.suppress(SessionError), lock:
                    _move_copy_sessions(store, directory, marker)
            except (OSError, *DECODE_ERRORS) as error:
                _log.warning("The sessions in %s could not be moved: %s", directory, error)


def _read_markers(store: SessionStore) -> Iterator[tuple[str, Marker]]:
    for directory in store.list_workspace_directories():
        with contextlib.suppress(OSError, *DECODE_ERRORS):
            data = Path(directory, _MARKER_NAME).read_bytes()
            yield directory, msgspec.json.decode(data, type=Marker)


def _move_copy_sessions(store: SessionStore, marked_directory: str, marker: Marker) -> None:
    cwd, root = os.fsdecode(marker.original_cwd), os.fsdecode(marker.copy_root)
    if (target_directory := store.find_workspace_directory(cwd)) is None:
        return
    os.makedirs(target_directory, mode=0o700, exist_ok=True)
    # A subagent can have another `cwd` in the copy. The marker is removed last.
    directories = store.list_workspace_directories()
    directories = [path for path in directories if f"{read_cwd(path)}/".startswith(f"{root}/")]
    for directory in sorted(directories, key=lambda path: path == marked_directory):
        for session_id in filter(is_id, os.listdir(directory)):
            source = Path(directory, session_id)
            with contextlib.suppress(FileNotFoundError):  # The CLI was killed while it created it.
                relocate_session(source, cwd)
            move_unless_present(source, Path(target_directory, session_id))
        if (prompts := Path(directory, PROMPT_HISTORY)).exists():
            with open(os.path.join(target_directory, PROMPT_HISTORY), "ab") as target:
                target.write(prompts.read_bytes())
        shutil.rmtree(directory)
