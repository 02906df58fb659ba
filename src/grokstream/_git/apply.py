"""Applying a patch as a transaction.

`git apply` converts line endings, runs filters and leaves a partial result if a write fails. So
git only computes the new files, in a private index, and renames put them in place.
"""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from .command import GitError, PrivateRepository, create_private_repository, lock_directory
from .paths import is_git_path, join_paths, split_paths

# With these, git refuses every name that macOS or Windows would resolve to `.git`.
_APPLY = ("-c", "core.protectHFS", "-c", "core.protectNTFS", "apply", "--whitespace=nowarn")


def apply_patch(patch: bytes, directory: str, temporary_directory: str | None = None) -> list[str]:
    """Apply `patch` to the repository that contains `directory`, and return the affected paths.

    Raises `GitError` or `OSError`, and then no file has changed.
    """
    target = Path(directory).resolve()
    if not target.is_dir():
        raise GitError("it is not a directory")
    if not patch:
        return []
    root = next((d for d in (target, *target.parents) if os.path.lexists(d / ".git")), target)
    with (
        lock_directory(str(root), exclusive=True),
        create_private_repository(temporary_directory) as repository,
    ):
        paths = _list_paths(repository, patch)
        _validate_paths(paths, root, target)
        old_paths = [path for path in paths if _is_file(root, path)]
        arguments = ("update-index", "--add", "-z", "--stdin")
        repository.run_git(*arguments, work_tree=str(root), stdin=join_paths(old_paths))
        try:
            repository.run_git(*_APPLY, "--cached", stdin=patch)
        except GitError as error:
            raise GitError(str(error).replace(" in index", "")) from None
        # Inside `target`, because a rename cannot cross file systems.
        staging = Path(tempfile.mkdtemp(prefix=".grokstream-", dir=target))
        try:
            repository.run_git("checkout-index", "--all", f"--prefix={staging}/new/")
            new_paths = [path for path in paths if _is_file(staging / "new", path)]
            _replace_files(root, staging, old_paths, new_paths)
        except _RollbackError:
            raise  # `staging` has the only copy of some files
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        shutil.rmtree(staging, ignore_errors=True)
        for path in set(old_paths).difference(new_paths):
            _remove_empty_parents(root / path, target)
    return paths


class _RollbackError(GitError):
    """A file could not be moved back."""


def _list_paths(repository: PrivateRepository, patch: bytes) -> list[str]:
    # `--numstat` prints only the destination of a rename, which in reverse is the source.
    output = b"".join(
        repository.run_git(*_APPLY, "--numstat", "-z", *options, stdin=patch)
        for options in ((), ("--reverse",))
    )
    return sorted({record.split("\t", 2)[2] for record in split_paths(output)})


def _validate_paths(paths: list[str], root: Path, target: Path) -> None:
    if invalid := [p for p in paths if is_git_path(p) or {"", ".", ".."} & set(p.split("/"))]:
        raise GitError(f"the patch has invalid paths: {', '.join(invalid)}")
    if outside := [path for path in paths if target not in (root / path).parents]:
        raise GitError(
            f"the patch changes files outside that directory: {', '.join(outside)}. "
            f"Its paths are relative to the repository's root, {root}"
        )


def _get_mode(path: Path) -> int:
    """The `st_mode` of `path` itself, or 0 if it does not exist."""
    try:
        return path.lstat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0


def _list_parents(root: Path, path: str) -> list[Path]:
    """The directories between `root` and `path`, outermost first."""
    return [root / parent for parent in reversed(Path(path).parents[:-1])]


def _is_file(root: Path, path: str) -> bool:
    """Whether `path` is a regular file or a link, and is not behind a link."""
    if not all(stat.S_ISDIR(_get_mode(parent)) for parent in _list_parents(root, path)):
        return False
    return stat.S_IFMT(_get_mode(root / path)) in (stat.S_IFREG, stat.S_IFLNK)


def _copy_permissions(old_file: Path, new_file: Path) -> None:
    """A patch has only the executable bit. A private or read-only file must remain so."""
    old_mode, new_mode = _get_mode(old_file), _get_mode(new_file)
    if stat.S_ISREG(old_mode) and stat.S_ISREG(new_mode):
        mode = old_mode & 0o777
        if (old_mode ^ new_mode) & stat.S_IXUSR:
            mode = mode | (mode & 0o444) >> 2 if new_mode & stat.S_IXUSR else mode & 0o666
        new_file.chmod(mode)
        owner = old_file.lstat()
        with contextlib.suppress(PermissionError):
            os.chown(new_file, owner.st_uid, owner.st_gid)


def _replace_files(root: Path, staging: Path, old_paths: list[str], new_paths: list[str]) -> None:
    """Move `old_paths` out of `root` and `new_paths` into it, or undo every step."""
    renames: list[tuple[Path, Path]] = []

    def rename(source: Path, destination: Path) -> None:
        source.rename(destination)
        renames.append((source, destination))

    def get_unused_path() -> Path:
        return staging / str(len(renames))

    for path in set(old_paths).intersection(new_paths):
        _copy_permissions(root / path, staging / "new" / path)
    try:
        for path in old_paths:
            rename(root / path, get_unused_path())
        conflicts = []
        for path in new_paths:
            for parent in _list_parents(root, path):
                if not (mode := _get_mode(parent)):
                    (directory := get_unused_path()).mkdir()
                    rename(directory, parent)
                elif not stat.S_ISDIR(mode):
                    conflicts.append(f"{path}: {parent.relative_to(root)} is not a directory")
                    break
            else:
                destination = root / path
                if stat.S_ISDIR(_get_mode(destination)) and _is_empty_tree(destination):
                    rename(destination, get_unused_path())
                if _get_mode(destination):
                    conflicts.append(f"{path}: already exists")
                else:
                    rename(staging / "new" / path, destination)
        if conflicts:
            raise GitError("\n".join(conflicts))
    except BaseException:
        try:
            for source, destination in reversed(renames):
                destination.rename(source)
        except OSError as error:
            message = f"the rollback failed ({error}). The original files are in {staging}"
            raise _RollbackError(message) from error
        raise


def _is_empty_tree(directory: Path) -> bool:
    return all(stat.S_ISDIR(_get_mode(e)) and _is_empty_tree(e) for e in directory.iterdir())


def _remove_empty_parents(path: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        for parent in path.parents:
            # A parent may have become a link, through which `rmdir` would leave `target`.
            if parent == target or parent.resolve() != parent or parent == Path.cwd():
                break
            parent.rmdir()
