"""Finds the sessions of a session's subagents, which are separate directories."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from .._types.errors import SessionError
from .store import SessionStore, is_id

METADATA_PATTERN = "subagents/*/meta.json"


class _Metadata(msgspec.Struct):
    child_session_id: str
    status: str = ""


def list_session_tree(store: SessionStore, directories: Iterable[Path]) -> list[Path]:
    """Return `directories`, and those of their subagents at any depth that exist."""
    tree = list(directories)
    for parent in tree:
        for path in sorted(parent.glob("subagents/*")):
            child = store.find_copy(path.name, parent.parent) if is_id(path.name) else None
            if child and child not in tree:
                tree.append(child)
    return tree


def check_subagents(tree: list[Path]) -> None:
    """Raise `SessionError` if `tree` lacks the session of a subagent that has completed."""
    session_ids = {directory.name for directory in tree}
    for directory in tree:
        for path in directory.glob(METADATA_PATTERN):
            metadata = msgspec.json.decode(path.read_bytes(), type=_Metadata)
            if metadata.status == "completed" and metadata.child_session_id not in session_ids:
                raise SessionError(
                    f"The session is corrupt: its subagent {metadata.child_session_id!r} is missing"
                )
