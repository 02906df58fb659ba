"""The private copy of a git workspace in which a run works."""

import contextlib
import marshal
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio

from .._process.context import WorkspaceCopy
from .._process.interpreter import (
    build_interpreter_environment,
    check_source_files,
    find_interpreter,
)
from .._process.scratch import ScratchDirectory
from .._process.supervised import SupervisedProcess
from .._types.changes import ChangedFile, Changes
from .._types.errors import ApplyError, GrokError
lazy from .._git.command import get_environment

# `_git` is imported as a top-level package, which avoids the import of `grokstream`.
_WORKER_ARGUMENTS = (
    *("-I", "-S", "-c"),
    "import sys; sys.path.append(sys.argv[1]); import _git.worker; _git.worker.main()",
    os.path.dirname(os.path.dirname(__file__)),
)
_HEADER_SIZE = 8


class _Worker:
    """The host's side of `_git.worker`. Its supervisor removes `scratch` when it ends."""

    def __init__(self, scratch: ScratchDirectory) -> None:
        check_source_files("`worktree=True`")
        self.process = SupervisedProcess(
            [find_interpreter(), *_WORKER_ARGUMENTS],
            "/",
            get_environment() | build_interpreter_environment(),
            scratch=scratch,
            writable_stdin=True,
        )
        self._lock = anyio.Lock(fast_acquire=True)
        self._outgoing = bytearray()
        self._incoming = bytearray()
        self._pending_count = 0

    async def call(
        self, method: str, *arguments: Any, prefix: str, error_type: type[Exception] = GrokError
    ) -> Any:
        """Call `method`. If it fails, raise `error_type` with `prefix` and the cause.

        A cancelled call still runs, and the next call discards its response.
        """
        async with self._lock:
            self._outgoing += marshal.dumps((method, arguments))
            self._pending_count += 1
            await self.process.drain_buffer(self._outgoing)
            while self._pending_count:
                end = _HEADER_SIZE + int.from_bytes(self._incoming[:_HEADER_SIZE])
                if len(self._incoming) < end:  # This also holds for an incomplete header.
                    self._incoming += await self._read_output(prefix)
                    continue
                message, value = marshal.loads(memoryview(self._incoming)[_HEADER_SIZE:end])
                del self._incoming[:end]
                self._pending_count -= 1
        if message is not None:
            raise error_type(f"{prefix}: {message}")
        return value

    async def _read_output(self, prefix: str) -> bytes:
        if data := await self.process.read():
            return data
        process_exit = await self.process.wait()
        cause = process_exit.reason or f"exit code {process_exit.code}"
        message = f"{prefix}: the worktree's process ended ({cause}). {process_exit.stderr}"
        raise GrokError(message.strip())


class Worktree:
    """A private copy of a repository. `create_worktree` creates and removes it."""

    def __init__(self, worker: _Worker, copy: WorkspaceCopy, base_commit: str | None) -> None:
        self.copy = copy
        self._worker = worker
        self._base_commit = base_commit

    async def get_changes(self) -> Changes:
        """The difference from the workspace as it was copied, `initial_changes` included."""
        prefix = "Could not compute the changes"
        patch, files = await self._worker.call("get_diff", prefix=prefix)
        return Changes(patch, tuple(ChangedFile(*file) for file in files), self._base_commit)

    @contextlib.asynccontextmanager
    async def revert_changes(self) -> AsyncIterator[None]:
        """Undo the block's changes to the copy at its end, also to ignored files and `.git`."""
        prefix = "Could not save the worktree's files"
        checkpoint_id = await self._worker.call("create_checkpoint", prefix=prefix)
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                prefix = "Could not restore the worktree's files"
                await self._worker.call("restore_checkpoint", checkpoint_id, prefix=prefix)


@contextlib.asynccontextmanager
async def create_worktree(cwd: str, initial_changes: Changes | None) -> AsyncIterator[Worktree]:
    """Copy the repository that contains `cwd`, and apply `initial_changes` to the copy.

    Raises:
        ValueError: The workspace cannot be copied.
        ApplyError: `initial_changes` do not apply.
    """
    cwd = os.path.realpath(cwd)
    scratch = ScratchDirectory()
    worker = _Worker(scratch)
    try:
        prefix = f"`worktree=True` cannot copy `cwd` ({cwd})"
        await worker.call("create_copy", cwd, scratch.path, prefix=prefix, error_type=ValueError)
        if initial_changes:
            prefix = f"`initial_changes` do not apply to {cwd}"
            await worker.call(
                "apply_initial_patch", initial_changes.patch, prefix=prefix, error_type=ApplyError
            )
        base_commit, fields = await worker.call("describe_copy", prefix=prefix)
        yield Worktree(worker, WorkspaceCopy(*fields), base_commit)
    finally:
        worker.process.stop()
        try:
            with anyio.CancelScope(shield=True):
                await worker.process.wait()
        finally:
            worker.process.close()
