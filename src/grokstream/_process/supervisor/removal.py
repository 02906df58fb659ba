"""Removal of a directory in which a child process could write."""

import os
import stat


def remove_tree(root: str) -> None:
    """Remove as much of `root` as possible, without following links.

    `shutil.rmtree` fails on a read-only subdirectory, and importing it would add half to the
    supervisor's CPU time.
    """
    pending, directories = [root], []
    while pending:
        path = pending.pop()
        try:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
                continue
            os.chmod(path, 0o700)
            if len(path) > len(root) + 128:  # move it up, so that no path exceeds PATH_MAX
                os.rename(path, path := os.path.join(root, os.urandom(12).hex()))
            directories.append(path)
            pending += [os.path.join(path, name) for name in os.listdir(path)]
        except OSError:
            continue
    for path in reversed(directories):
        try:
            os.rmdir(path)
        except OSError:
            continue
