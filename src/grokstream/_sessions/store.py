"""The CLI's session directories, and the locks on them."""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote_to_bytes
lazy import shutil
lazy from pathlib import Path

from .._process.lock import Locks
from .._types.errors import SessionError

PROMPT_HISTORY = "prompt_history.jsonl"
"""The prompts of all sessions in a workspace directory."""

_ID_PATTERN = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_MAX_NAME_LENGTH = 255
_STAGING_PREFIX = ".restoring-"


def create_id() -> str:
    """Return a random UUID. The `uuid` module takes longer to import than a run takes to start."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"


def is_id(text: object) -> bool:
    return isinstance(text, str) and _ID_PATTERN.fullmatch(text) is not None


def check_id(session_id: object) -> str:
    if not is_id(session_id):
        raise SessionError(f"{session_id!r} is not a session id, which is a UUID")
    return str(session_id)


def read_cwd(workspace_directory: str) -> str:
    """Return the `cwd` whose sessions are in `workspace_directory`."""
    try:
        with open(os.path.join(workspace_directory, ".cwd"), "rb") as file:
            return os.fsdecode(file.read().strip())
    except OSError:
        return os.fsdecode(unquote_to_bytes(os.path.basename(workspace_directory)))


class SessionStore:
    """A `$GROK_HOME`. A session is the directory `sessions/<workspace directory>/<id>` in it."""

    def __init__(self, home: str) -> None:
        self.home = home
        self.root = os.path.join(home, "sessions")
        self.lock_path = os.path.join(home, "grokstream.lock")

    def find_workspace_directory(self, cwd: str) -> str | None:
        """Return the directory for the sessions of `cwd`.

        The CLI names it by a hash if `cwd` is long. It is then `None` until the CLI has created it.
        """
        name = quote(os.fsencode(cwd), safe="")
        if len(name) <= _MAX_NAME_LENGTH:
            return os.path.join(self.root, name)
        directories = self.list_workspace_directories()
        return next((path for path in directories if read_cwd(path) == cwd.strip()), None)

    def list_workspace_directories(self) -> list[str]:
        try:
            with os.scandir(self.root) as entries:
                return sorted(e.path for e in entries if e.is_dir() and not e.name.startswith("."))
        except OSError:
            return []

    def find_session(self, session_id: str, cwd: str) -> str | None:
        """Return a session's directory, if it belongs to `cwd`."""
        parent = self.find_workspace_directory(cwd)
        path = parent and os.path.join(parent, session_id)
        return path if path and os.path.isdir(path) else None

    def list_copies(self, session_id: str) -> list[Path]:
        """Return a session's directories in all workspaces."""
        paths = (Path(parent, session_id) for parent in self.list_workspace_directories())
        return [path for path in paths if path.is_dir()]

    def find_copy(self, session_id: str, preferred_parent: str | Path | None) -> Path | None:
        """Return a session's directory in `preferred_parent`, or else its newest."""
        if preferred_parent and (path := Path(preferred_parent, session_id)).is_dir():
            return path
        return max(self.list_copies(session_id), key=os.path.getmtime, default=None)

    def create_missing_error(self, session_id: str) -> SessionError:
        return SessionError(f"Session {session_id} is missing: it is not in {self.root}")

    def is_being_written(self, session_id: str) -> bool:
        """Whether a `SessionLock` is in its writing state. This needs no write access."""
        try:
            locks = Locks(self.lock_path, "rb")
        except FileNotFoundError:
            return False
        with contextlib.closing(locks):
            return locks.held_elsewhere(_get_write_lock_name(session_id))

    @contextlib.contextmanager
    def create_staging_directory(self, session_id: str) -> Iterator[Path]:
        """Yield a temporary directory on the sessions' file system. `session_id` must be locked.

        This also removes the staging directories of hosts that were killed.
        """
        directory = Path(self.root, _STAGING_PREFIX + session_id)
        for path in directory.parent.glob(f"{_STAGING_PREFIX}*"):
            owner_id = path.name.removeprefix(_STAGING_PREFIX)
            if owner_id == session_id or not self.is_being_written(owner_id):
                shutil.rmtree(path, ignore_errors=True)
        directory.mkdir(mode=0o700)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


class SessionLock:
    """One session's two locks.

    The first is held while a run or a conversation uses the session, and excludes any other. The
    second is held while a turn writes to the session, and excludes a capture.
    """

    def __init__(self, store: SessionStore, session_id: str) -> None:
        os.makedirs(store.home, mode=0o700, exist_ok=True)
        self.locks = Locks(store.lock_path)
        self._session_id = session_id

    def acquire(self, advice: str = "Wait for it to end.") -> None:
        if not self.locks.acquire(self._session_id):
            raise SessionError(f"Session {self._session_id} is in use by another run. {advice}")
        self.set_writing(True)

    def release(self) -> None:
        """`close` alone would not unlock if the host has forked."""
        self.set_writing(False)
        self.locks.release(self._session_id)

    def set_writing(self, is_writing: bool) -> None:
        name = _get_write_lock_name(self._session_id)
        (self.locks.acquire if is_writing else self.locks.release)(name)

    def close(self) -> None:
        self.locks.close()


@contextlib.contextmanager
def lock_session(store: SessionStore, session_id: str) -> Iterator[None]:
    """Hold both locks, or raise `SessionError` if the session is in use."""
    with contextlib.closing(SessionLock(store, session_id)) as lock:
        lock.acquire()
        try:
            yield
        finally:
            lock.release()


def _get_write_lock_name(session_id: str) -> str:
    return f"{session_id} writing"
