"""The changes that a run made in its worktree."""

import os
from typing import Literal

import anyio
import msgspec

from .errors import ApplyError
lazy from .._git.apply import apply_patch
lazy from .._git.command import GitError
lazy from .._git.paths import format_path


class ChangedFile(msgspec.Struct, frozen=True):
    """One file of `Changes`.

    Attributes:
        path: The path from the repository's root. A byte that is not UTF-8 appears as an escape
            such as `\\xff`; the patch has the exact name.
        status: A change of mode, or between a file and a link, is `"modified"`.
        old_path: The path before a rename, else `None`.
    """

    path: str
    status: Literal["added", "modified", "deleted", "renamed"]
    old_path: str | None = None


class Changes(msgspec.Struct, frozen=True):
    """What a run changed in its worktree.

    Attributes:
        patch: A binary git patch, relative to the repository's root. Empty if no file changed.
        files: The changed files.
        base_commit: The workspace's HEAD, or `None` in a repository with no commit.
    """

    patch: bytes
    files: tuple[ChangedFile, ...]
    base_commit: str | None

    async def apply(self, directory: str | os.PathLike[str]) -> None:
        """Apply the whole patch to the files in `directory`, or change nothing.

        The index and unrelated uncommitted changes are not affected. Once started, the operation
        completes even if the task is cancelled.

        Args:
            directory: The root of a working tree, a subdirectory of one that contains every changed
                file, or a directory outside any repository.

        Raises:
            ApplyError: A file conflicts or cannot be written, or the patch has a path outside
                `directory` or inside `.git`.
        """
        path = os.path.abspath(os.path.expanduser(directory))
        try:
            await anyio.to_thread.run_sync(apply_patch, self.patch, path)
        except (GitError, OSError) as error:
            raise ApplyError(format_path(f"The changes do not apply to {path}: {error}")) from None
