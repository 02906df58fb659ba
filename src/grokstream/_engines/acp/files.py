"""The CLI's `fs/*` requests: the file tools of an "execute" session.

A command can replace a directory with a symlink at any time. So the policy checks a resolved
path, and that path is then opened one component at a time, without following a symlink.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import BinaryIO

import anyio.to_thread

from ..._process.policy import PermissionPolicy
from ..._protocol.framing import Json
from ..._protocol.tools import is_read_only
from ..._types.events import ToolCall
from ..._workspace.files import list_directory
from ..policy import INSTRUCTION_FILES, VENDOR_DIRECTORIES
from .jsonrpc import INTERNAL_ERROR, RESOURCE_NOT_FOUND, JsonRpcError

MAX_FILE_SIZE = 32 * 2**20

# The CLI reads these itself and follows symlinks: skills from each directory above a file that a
# tool has used, and all of them from the workspace when it loads a session.
_SKILL_PATHS = tuple(f"{directory}/skills" for directory in VENDOR_DIRECTORIES)
# Commands cannot change the other vendors' directories.
_INSTRUCTION_PATHS = (*INSTRUCTION_FILES, ".agents/commands", ".agents/skills")
_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class FileAccess:
    """
    Attributes:
        written_paths: The files written since the caller last cleared this set.
    """

    def __init__(self, policy: PermissionPolicy) -> None:
        self.written_paths: set[str] = set()
        self._created_paths: set[str] = set()
        self._policy = policy
        self._grants: dict[str, set[tuple[str, bool]]] = {}

    def find_instruction_denial(self) -> str | None:
        """Why the CLI must not load the workspace's instructions, to which commands can write."""
        return self._find_link_denial([self._policy.workspace], _INSTRUCTION_PATHS)

    def list_targets(self, call: ToolCall) -> list[str]:
        """Return the real paths that the arguments of `call` name at this moment."""
        try:
            return list(map(os.path.realpath, self._policy.list_paths(call.name, call.input)))
        except OSError, ValueError, TypeError, AttributeError:  # The model wrote the arguments.
            return []

    def grant_access(self, call: ToolCall, targets: list[str]) -> None:
        """Exempt `targets` from the policy until `revoke_access`, because `approve` allowed it."""
        modes = (False, not is_read_only(call.name))
        self._grants[call.id] = {(path, is_write) for path in targets for is_write in modes}

    def revoke_access(self, call_id: str) -> None:
        self._grants.pop(call_id, None)

    def revoke_all_access(self) -> None:
        self._grants.clear()

    async def handle_request(self, method: str, params: Json) -> Json | None:
        path, grants = params["path"], set().union(*self._grants.values())
        try:
            if method == "fs/read_text_file":
                return {"content": await anyio.to_thread.run_sync(self._read_file, path, grants)}
            await anyio.to_thread.run_sync(self._write_file, path, params["content"], grants)
        except (OSError, ValueError) as error:
            code = RESOURCE_NOT_FOUND if isinstance(error, FileNotFoundError) else INTERNAL_ERROR
            cause = getattr(error, "strerror", None)
            raise JsonRpcError(code, f"{path}: {cause}" if cause else str(error)) from None
        return {}

    def complete_rewind(self, names: list[str]) -> list[str]:
        """Delete the files that a rewind did not write, which the CLI cannot ask a client to do.

        Return those that remain. The CLI takes a file that it could not read for a new one, so
        only a file that this object created is deleted.
        """
        paths = (os.path.realpath(os.path.join(self._policy.workspace, name)) for name in names)
        remaining_paths = [path for path in paths if path not in self.written_paths]
        for path in self._created_paths.intersection(remaining_paths):
            with contextlib.suppress(OSError), _open_parent(path) as parent:
                os.unlink(os.path.basename(path), dir_fd=parent)
                self._created_paths.remove(path)
        return list(filter(os.path.lexists, remaining_paths))

    def _find_link_denial(self, directories: list[str], names: Sequence[str]) -> str | None:
        pending = [os.path.join(directory, name) for directory in directories for name in names]
        visited = set()
        while pending:
            if not os.path.exists(path := pending.pop()):
                continue
            if denial := self._policy.find_read_denial(path):
                return f"{denial} The CLI would load it. Remove the symlink, or set `read_paths`."
            if os.path.isdir(path) and (target := os.path.realpath(path)) not in visited:
                visited.add(target)
                pending += [entry.path for entry in list_directory(path)]
        return None

    def _read_file(self, path: str, grants: set[tuple[str, bool]]) -> str:
        with self._open_file(path, grants, is_write=False) as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise ValueError(f"{path} is larger than {MAX_FILE_SIZE >> 20} MiB. Use the shell.")
        try:
            return data.decode()
        except UnicodeDecodeError:  # An edit would write replacement characters back.
            raise ValueError(f"{path} is not UTF-8 text. Use the shell.") from None

    def _write_file(self, path: str, content: str, grants: set[tuple[str, bool]]) -> None:
        data = content.encode()
        with self._open_file(path, grants, is_write=True) as file:
            file.write(data)
            file.truncate()

    def _open_file(self, path: str, grants: set[tuple[str, bool]], *, is_write: bool) -> BinaryIO:
        policy = self._policy
        target = os.path.realpath(os.path.join(policy.workspace, path))
        find_denial = policy.find_write_denial if is_write else policy.find_read_denial
        is_granted = (target, is_write) in grants
        if not is_granted and (denial := find_denial(path) or find_denial(target)):
            raise ValueError(denial)
        parents = {str(parent) for name in (path, target) for parent in PurePath(name).parents}
        subdirectories = [name for name in parents if name.startswith(f"{policy.workspace}/")]
        if denial := self._find_link_denial(subdirectories, _SKILL_PATHS):
            raise ValueError(denial)
        # O_NONBLOCK keeps a FIFO from blocking the thread.
        flags = (os.O_WRONLY | os.O_CREAT if is_write else os.O_RDONLY) | os.O_NONBLOCK
        is_new = not os.path.lexists(target)
        with _open_parent(target) as parent, contextlib.ExitStack() as on_failure:
            fd = os.open(os.path.basename(target), flags | os.O_NOFOLLOW, 0o666, dir_fd=parent)
            on_failure.callback(os.close, fd)
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path} is not a regular file.")
            if is_write and not is_granted and status.st_nlink > 1:
                raise ValueError(f"{path} became a hard link after it was checked.")
            on_failure.pop_all()
        if not is_write:
            return open(fd, "rb")
        self.written_paths.add(target)
        if is_new:
            self._created_paths.add(target)
        return open(fd, "wb")


@contextlib.contextmanager
def _open_parent(path: str) -> Iterator[int | None]:
    with contextlib.ExitStack() as stack:
        parent = None
        for name in PurePath(path).parent.parts:
            stack.callback(os.close, parent := os.open(name, _DIRECTORY_FLAGS, dir_fd=parent))
        yield parent
