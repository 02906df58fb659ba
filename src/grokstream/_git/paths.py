"""Paths as git prints and accepts them: relative, and separated by slashes."""

import os
from collections.abc import Container, Iterable, Iterator


def split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join_paths(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def format_path(path: str) -> str:
    """`path` as valid Unicode: a byte that is not UTF-8 becomes an escape such as `\\xff`."""
    return os.fsencode(path).decode(errors="backslashreplace")


def is_git_path(path: str) -> bool:
    """Whether `path` is a `.git` entry or is inside one, on a case-insensitive file system too."""
    return "/.git/" in f"/{path.lower()}/"


def iterate_ancestors(path: str) -> Iterator[str]:
    """The relative `path` and its parents, innermost first."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def find_ancestor(path: str, candidates: Container[str]) -> str:
    """The innermost of `path` and its parents that is in `candidates`, else the empty string."""
    return next((ancestor for ancestor in iterate_ancestors(path) if ancestor in candidates), "")
