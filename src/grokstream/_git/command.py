"""Running git so that neither a repository nor the host's environment can make it run code."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import IO

_INHERITED_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DEVELOPER_DIR"),
    # These select the user's ignore rules and `safe.directory`.
    *("HOME", "XDG_CONFIG_HOME", "SUDO_UID"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"),
)

# A lazy fetch in a partial clone would run the repository's `core.sshCommand`.
_FIXED_VARIABLES = {"LC_ALL": "C", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_OPTIONS = ("--no-pager", "--no-optional-locks", "-c", "core.fsmonitor=")

_PRIVATE_CONFIG = "[pack]\ncompression = 0\n[fastimport]\nunpackLimit = 0\n"
# `info/attributes` overrides every `.gitattributes`.
_PRIVATE_ATTRIBUTES = "* -text !eol !filter !ident !working-tree-encoding !diff\n"


class GitError(Exception):
    """Git is missing or failed, or its input is invalid. The message is for the user."""


def get_environment() -> dict[str, str]:
    """The variables of the host that git may receive."""
    return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}


def run_git(
    directory: str,
    *arguments: str,
    stdin: bytes | IO[bytes] = b"",
    env: Mapping[str, str] | None = None,
    exit_codes: Container[int] = (0,),
) -> bytes:
    """Run git in `directory`, and return its stdout.

    Without `env`, git reads the repository's config, so `arguments` must be a read-only command
    that reads no file contents. Any other command belongs in a `PrivateRepository`.
    """
    if not (executable := shutil.which("git")):
        raise GitError("git is not installed, or is not on PATH")
    process = subprocess.run(
        [executable, "-C", directory, *_OPTIONS, *arguments],
        input=stdin if isinstance(stdin, bytes) else None,
        stdin=None if isinstance(stdin, bytes) else stdin,
        env={**get_environment(), **_FIXED_VARIABLES, **(env or {})},
        capture_output=True,
        process_group=0,  # a Ctrl-C is for the host to handle
    )
    if process.returncode not in exit_codes:
        message = process.stderr.decode(errors="backslashreplace").strip()
        raise GitError(message or f"git exited with code {process.returncode}")
    return process.stdout


class PrivateRepository:
    """An empty repository in `path` that reads no config, attributes or hooks but its own."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        for name in ("objects", "refs", "info"):
            (self.path / name).mkdir()
        (self.path / "HEAD").write_text("ref: refs/heads/unborn\n")
        (self.path / "config").write_text(_PRIVATE_CONFIG)
        (self.path / "info/attributes").write_text(_PRIVATE_ATTRIBUTES)

    def run_git(
        self,
        *arguments: str,
        work_tree: str | None = None,
        stdin: bytes | IO[bytes] = b"",
        exit_codes: Container[int] = (0,),
    ) -> bytes:
        path = str(self.path)
        env = dict.fromkeys(("GIT_DIR", "HOME", "XDG_CONFIG_HOME"), path)
        env |= {"GIT_WORK_TREE": work_tree or path, "GIT_CONFIG_GLOBAL": os.devnull}
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        return run_git(work_tree or path, *arguments, stdin=stdin, env=env, exit_codes=exit_codes)


@contextlib.contextmanager
def create_private_repository(parent_directory: str | None) -> Iterator[PrivateRepository]:
    """Each operation has a new repository, so that an agent cannot have edited its config."""
    with tempfile.TemporaryDirectory(prefix="grokstream-git-", dir=parent_directory) as path:
        yield PrivateRepository(path)


@contextlib.contextmanager
def lock_directory(path: str, *, exclusive: bool) -> Iterator[None]:
    """Keep a patch from being applied to `path` while it is copied or another patch is applied."""
    fd = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a directory
            fcntl.flock(fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with contextlib.suppress(OSError):  # a forked child may have a duplicate of `fd`
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)
