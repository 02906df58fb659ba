"""Deletes a session, with the copies of its text that the CLI keeps outside its directory."""

import contextlib
import sqlite3
from collections.abc import Set
from pathlib import Path

import msgspec

from .._protocol.framing import decode_field
from .._types.errors import SessionError
from .store import PROMPT_HISTORY, SessionStore, check_id, create_id, lock_session
from .subagents import list_session_tree


class _Prompt(msgspec.Struct):
    session_id: str


def delete_session(store: SessionStore, session_id: str) -> None:
    """The session's directory is removed last, so a deletion that fails can be repeated."""
    check_id(session_id)
    if not store.list_copies(session_id) and not store.is_being_written(session_id):
        raise store.create_missing_error(session_id)
    try:
        with lock_session(store, session_id):
            if not (directories := _list_unshared_directories(store, session_id)):
                raise store.create_missing_error(session_id)
            session_ids = {directory.name for directory in directories}
            for path in Path(store.root).glob(f"*/{PROMPT_HISTORY}"):
                _erase_prompts(path, session_ids)
            for path in Path(store.root).glob("session_search*.sqlite"):
                _erase_search_rows(path, session_ids)
            with store.create_staging_directory(session_id) as staging:
                for directory in sorted(directories, key=lambda path: path.name == session_id):
                    directory.rename(staging / create_id())
    except (OSError, sqlite3.Error) as error:
        raise SessionError(f"Session {session_id} could not be deleted: {error}") from error


def _list_unshared_directories(store: SessionStore, session_id: str) -> set[Path]:
    """Return all copies of the session and its subagents, except those that a fork still needs."""
    session_ids = {path.name for path in list_session_tree(store, store.list_copies(session_id))}
    other_parents = set()
    for link in Path(store.root).glob("[!.]*/*/subagents/*"):
        parent = link.parent.parent
        if link.name == session_id:
            raise SessionError(
                f"Session {session_id} is a subagent of session {parent.name}. Delete that one."
            )
        if link.name in session_ids and parent.name not in session_ids:
            other_parents.add(parent)
    directories = {path for name in session_ids for path in store.list_copies(name)}
    return directories.difference(list_session_tree(store, other_parents))


def _erase_prompts(path: Path, session_ids: Set[str]) -> None:
    """Overwrite the lines with spaces, which the CLI skips.

    Other CLIs append to the file without a lock, so replacing it could lose their prompts.
    """
    with path.open("rb") as reader, path.open("r+b") as writer:
        for line in reader:
            prompt = decode_field(msgspec.Raw(line), _Prompt)
            if prompt and prompt.session_id in session_ids:
                writer.seek(reader.tell() - len(line))
                writer.write(b" " * len(line))


def _erase_search_rows(path: Path, session_ids: Set[str]) -> None:
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        if database.execute("PRAGMA table_info(session_docs)").fetchall():
            database.execute("PRAGMA secure_delete = ON")
            statement = "DELETE FROM session_docs WHERE session_id = ?"
            if database.executemany(statement, zip(session_ids, strict=True)).rowcount:
                # The full-text index keeps the words of a deleted row until it is merged.
                database.execute(
                    "INSERT INTO session_docs_fts(session_docs_fts) VALUES('optimize')"
                )
