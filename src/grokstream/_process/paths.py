"""The paths that the settings name, for the permission policy and for the sandbox."""

import os
import sys

from .._types.settings import StrPath
from .context import ExecutionContext
from .policy import is_within


def expand_path(context: ExecutionContext, path: StrPath) -> str:
    """Return the absolute path that a setting names in the user's workspace, not in its copy."""
    copy = context.copy
    cwd = copy.origin + context.cwd.removeprefix(copy.root) if copy else context.cwd
    return os.path.join(cwd, os.path.expanduser(path))


def list_private_paths(context: ExecutionContext) -> list[str]:
    """Return the real paths that can contain credentials."""
    paths = [
        context.home,
        *(os.path.join(context.user_home, name) for name in (".grok", ".ssh")),
        os.path.join(context.home, "auth.json"),  # It can be a symlink.
        context.login_path,
    ]
    return list(dict.fromkeys(map(os.path.realpath, paths)))


def list_protected_paths(context: ExecutionContext) -> list[str]:
    """Return `protected_paths` with their symlink targets, and a Python in `context.cwd`."""
    origin, paths = os.path.normpath(expand_path(context, ".")), []
    for value in context.settings.protected_paths:
        directory, name = os.path.split(os.path.normpath(expand_path(context, value)))
        relative = os.path.relpath(os.path.join(os.path.realpath(directory), name), origin)
        if relative.split(os.sep)[0] == os.pardir:
            raise ValueError(f"`protected_paths` holds {value!r}, which is outside {origin}")
        path = os.path.normpath(os.path.join(context.cwd, relative))
        if "*" in relative and not os.path.lexists(path):
            raise ValueError(f"`protected_paths` takes paths, but {value!r} is a glob")
        paths += [path, os.path.realpath(path)]
    # This process and its supervisors load code from their installation, outside any sandbox.
    for prefix in map(os.path.realpath, (sys.prefix, sys.base_prefix)):
        if is_within(prefix, context.cwd):
            paths += [os.path.join(prefix, name) for name in ("bin", "lib", "pyvenv.cfg")]
    return list(dict.fromkeys(paths))
