"""The session that a run or a conversation uses: new, resumed or forked."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
lazy import shutil

import anyio

from .._process.context import ExecutionContext, WorkspaceCopy
from .._process.environment import build_environment
from .._process.scratch import ScratchDirectory
from .._protocol.classification import classify_report
from .._protocol.profile import get_instructions
from .._protocol.records import TurnTranscript
from .._types.errors import SessionError
from .snapshot import Snapshot
from .store import SessionLock, SessionStore, create_id
from .transcript import FAILED_PROMPTS, SUMMARY, UPDATES
lazy from .._process.supervised import SupervisedProcess
lazy from . import worktrees
lazy from .last_turn import read_last_turn, read_updates
lazy from .restore import restore_snapshot

_UNLOCK_TIMEOUT = 6


class Session:
    """A session's identity and files.

    Attributes:
        context: Where its turns run. `use_copy` replaces it before the session is locked.
    """

    def __init__(
        self, context: ExecutionContext, resume: Snapshot | None, fork: Snapshot | None
    ) -> None:
        for name, value in (("resume", resume), ("fork", fork)):
            if not isinstance(value, Snapshot | None):
                raise SessionError(
                    f"`{name}=` takes a Snapshot, not a {type(value).__name__}: a session is a "
                    "directory of files, and the CLI resumes a corrupt one without an error. "
                    f"Use `{name}=await grok.capture(session_id)`."
                )
        if resume and fork:
            raise SessionError("Give `resume=` or `fork=`, not both")
        self.id = resume.session_id if resume else create_id()
        self.context = context
        self._snapshot = resume or fork
        self._store = SessionStore(context.home)
        self._lock: SessionLock | None = None
        self._lock_sharers: list[Callable[[], bool]] = []
        self._updates_offset = 0
        self._prompt_ids: list[str] = []  # Those of the current run's turns.

    def get_directory(self) -> str | None:
        """Return the session's directory, once it exists."""
        return self._store.find_session(self.id, self.context.cwd)

    def has_history(self) -> bool:
        """Whether the next turn continues the session, as opposed to creating it.

        A CLI that is killed as it creates the session leaves a directory that cannot be loaded.
        """
        directory = self.get_directory()
        has_summary = directory is not None and os.path.exists(os.path.join(directory, SUMMARY))
        return self._snapshot is not None or has_summary

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other runs, and captures until `set_writing(False)`."""
        try:
            lock = SessionLock(self._store, self.id)
        except OSError as error:
            if self._snapshot:
                raise SessionError(f"The session cannot be locked: {error}") from error
            lock = None  # No other run knows a new id, and the CLI reports an unusable home.
        if lock is None:
            yield
            return
        with contextlib.closing(lock):
            lock.acquire("Wait for it, or use `fork=`.")
            self._lock = lock
            try:
                yield
            finally:
                self._lock = None
                if all(is_finished() for is_finished in self._lock_sharers):
                    lock.release()

    def share_lock(self, is_finished: Callable[[], bool]) -> int | None:
        """Return the lock's descriptor. A copy of it holds the lock until `is_finished()`."""
        self._lock_sharers.append(is_finished)
        return self._lock.locks.fileno() if self._lock else None

    def set_writing(self, is_writing: bool) -> None:
        if self._lock:
            self._lock.set_writing(is_writing)

    async def restore(self) -> None:
        """Write the snapshot, if there is one, to the store. The session must be locked."""
        if (snapshot := self._snapshot) is None:
            return
        cwd, is_finished = self.context.cwd, False
        directory = await self._ensure_workspace_directory(self.context)
        instructions = get_instructions(self.context.settings)
        lock_fd = self.share_lock(lambda: is_finished)
        assert lock_fd is not None

        def restore_under_lock() -> None:
            nonlocal is_finished
            with open(os.dup(lock_fd), "ab"):  # This thread can outlive a cancelled caller.
                try:
                    restore_snapshot(snapshot, self._store, directory, cwd, self.id, instructions)
                finally:
                    is_finished = True

        await anyio.to_thread.run_sync(restore_under_lock, abandon_on_cancel=True)

    def mark_turn_start(self) -> None:
        """Record where the updates of a headless turn start."""
        directory = self.get_directory()
        path = directory and os.path.join(directory, UPDATES)
        self._updates_offset = os.path.getsize(path) if path and os.path.exists(path) else 0

    def read_last_turn(self, acp_prompt_id: str | None = None) -> TurnTranscript:
        """Return what the session's files record of the turn that has just ended.

        ACP streams a turn's updates, so only those of a headless turn are read.
        """
        if (directory := self.get_directory()) is None:
            return TurnTranscript()
        updates = [] if acp_prompt_id else read_updates(directory, self._updates_offset)
        self._prompt_ids += filter(None, [acp_prompt_id, *(update.prompt_id for update in updates)])
        return read_last_turn(directory, updates)

    def record_run_end(self, is_ok: bool) -> None:
        """Mark the turns of a run that has failed, so that they do not block its retry."""
        prompt_ids, self._prompt_ids = self._prompt_ids, []
        for directory in self._store.list_copies(self.id) if prompt_ids and not is_ok else ():
            with contextlib.suppress(OSError), (directory / FAILED_PROMPTS).open("a") as file:
                print(*prompt_ids, file=file)

    @contextlib.asynccontextmanager
    async def use_copy(self, copy: WorkspaceCopy) -> AsyncIterator[None]:
        """Run in `copy` during the block, and then move the session to the original workspace."""
        original = self.context
        self.context = ExecutionContext(original.settings, copy)
        await self._ensure_workspace_directory(original)
        marker = worktrees.Marker(self.id, os.fsencode(copy.root), os.fsencode(original.cwd))
        directory = await self._ensure_workspace_directory(self.context)
        with contextlib.suppress(OSError):  # The CLI reports an unusable home.
            worktrees.write_marker(directory, marker)
        try:
            yield
        finally:
            with anyio.move_on_after(_UNLOCK_TIMEOUT, shield=True):
                while self._lock:  # A cancelled caller does not wait for the session to close.
                    await anyio.sleep(0.01)
                await anyio.to_thread.run_sync(worktrees.move_sessions, self._store, marker)

    async def _ensure_workspace_directory(self, context: ExecutionContext) -> str:
        """Only the CLI can name that of a long `cwd`. Its `/context` makes no model request."""
        if directory := self._store.find_workspace_directory(context.cwd):
            return directory
        temporary_id, scratch = create_id(), ScratchDirectory()
        argv = [context.find_executable(), f"--session-id={temporary_id}", "--single=/context"]
        env = build_environment(context, scratch)
        process = SupervisedProcess(
            argv, context.cwd, env, scratch=scratch, login_lock=context.login_lock, timeout=60
        )
        with contextlib.closing(process):
            while await process.read():
                pass
            stderr = context.redact((await process.wait()).stderr)
        if (directory := self._store.find_workspace_directory(context.cwd)) is None:
            cause = classify_report(stderr).message
            raise SessionError(f"The CLI created no sessions directory for {context.cwd}: {cause}")
        shutil.rmtree(os.path.join(directory, temporary_id), ignore_errors=True)
        return directory
