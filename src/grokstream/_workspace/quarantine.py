"""Undoing the changes to protected paths that no mount can prevent.

Only an existing file or directory can be mounted read-only. A protected path that is absent or a
link is therefore restored after each command. A conflicting entry moves to a quarantine directory
and is not deleted, because the user may have created it while the command ran.

This file also runs as a script, on the standard library alone, if the host dies during a command.
"""

import contextlib
import os
import stat
import sys
lazy import json
lazy import shutil

type ExpectedPath = tuple[str, str, str | None]
"""A directory that commands cannot move, a path below it, and its link target (`None`: absent)."""


def restore_paths(expected_paths: list[ExpectedPath], quarantine: str) -> list[str]:
    """Restore each path to its expected state, and return those that differed from it."""
    return [
        os.path.join(directory, path)
        for directory, path, target in expected_paths
        if _restore_path(directory, path, target, quarantine)
    ]


def _restore_path(directory: str, path: str, target: str | None, quarantine: str) -> bool:
    # Commands may be running, so each component is opened by descriptor, and no link is followed.
    with contextlib.ExitStack() as stack:

        def open_path(name: str) -> tuple[str, int]:
            stack.callback(os.close, fd := os.open(name, os.O_PATH | os.O_NOFOLLOW))
            return f"/proc/self/fd/{fd}", os.fstat(fd).st_mode

        def grant_access(parent: str, mode: int, permissions: int) -> None:
            if not os.access(parent, permissions):  # A command ran chmod.
                os.chmod(parent, stat.S_IMODE(mode) | stat.S_IRWXU)

        try:
            parent, parent_mode = open_path(directory)
        except FileNotFoundError:
            return False
        names = path.split(os.sep)
        for index, name in enumerate(names):
            grant_access(parent, parent_mode, os.X_OK)
            entry = os.path.join(parent, name)
            try:
                child, mode = open_path(entry)
            except FileNotFoundError, NotADirectoryError:
                if target is None:
                    return False
                break
            if stat.S_ISLNK(mode) and os.readlink(entry) == target:
                return False
            if stat.S_ISLNK(mode) or index == len(names) - 1:
                grant_access(parent, parent_mode, os.W_OK)
                _move_to_quarantine(entry, quarantine)
                break
            if not stat.S_ISDIR(mode):
                return False
            parent, parent_mode = child, mode
        if target is not None:
            grant_access(parent, parent_mode, os.W_OK)
            os.symlink(target, entry)
        return True


def _move_to_quarantine(path: str, quarantine: str) -> None:
    # The rename frees the protected name, even if the move to another file system then fails.
    renamed = f"{path}.{os.urandom(6).hex()}"
    with contextlib.suppress(FileNotFoundError):  # A concurrent run has moved it.
        os.rename(path, renamed)
    with contextlib.suppress(OSError):
        os.makedirs(quarantine, 0o700, exist_ok=True)
        shutil.move(renamed, quarantine)


if __name__ == "__main__":
    restore_paths(*json.loads(sys.argv[1]))
