"""The files that a run continues from and leaves: the schema, the session and the patch."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any
lazy import tempfile

import msgspec

from grokstream import ApplyError, Changes, Grok, RunResult, SessionError, Snapshot

from .display import print_notice


async def load_run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that come from files. An unusable output path fails here, at no cost."""
    options: dict[str, Any] = {"schema": arguments.schema and _load_schema(arguments.schema)}
    for flag, path in (("--session", arguments.session), ("--patch", arguments.patch)):
        if path is not None and not _is_writable(Path(path)):
            raise ValueError(f"{flag} needs a writable file in an existing directory: {path!r}")
    if _has_content(arguments.session):
        name = "resume" if arguments.best_of is None else "fork"
        options[name] = await Snapshot.load(arguments.session)
        if _has_content(arguments.patch) and not arguments.apply:
            print_notice(f"The session continues from the changes in {arguments.patch}.")
            options["initial_changes"] = Changes(Path(arguments.patch).read_bytes(), (), None)
    return options


async def save_session(grok: Grok, result: RunResult[Any], path: str | None) -> bool:
    """Return false if the session could not be saved."""
    try:
        if path and result.session_id:
            await (await grok.capture(result.session_id)).save(os.path.realpath(path))
    except (SessionError, OSError) as error:
        print_notice(f"Error: session {result.session_id} was not saved to {path}: {error}")
        return False
    return True


async def deliver_changes(
    grok: Grok, result: RunResult[Any], arguments: argparse.Namespace
) -> bool:
    """Save or apply the changes, and return false if that fails.

    Changes that were neither saved nor applied go to a new temporary file.
    """
    if (changes := result.changes) is None:
        return True
    subject = f"The changes to {len(changes.files)} file{'s' * (len(changes.files) != 1)}"
    outcomes, is_complete = [], True
    try:
        if arguments.patch:
            Path(arguments.patch).write_bytes(changes.patch)
            outcomes.append(f"saved in {arguments.patch}")
        if arguments.apply and result.ok and changes.patch:
            await changes.apply(_find_repository_root(grok))
            outcomes.append("applied")
    except (ApplyError, OSError) as error:
        print_notice(f"Error: {error}")
        is_complete = False
    if not changes.patch:
        print_notice("No file changed.")
    elif outcomes:
        print_notice(f"{subject} are {' and '.join(outcomes)}.")
    else:
        with tempfile.NamedTemporaryFile(prefix="changes-", suffix=".patch", delete=False) as file:
            file.write(changes.patch)
        command = shlex.join(["git", "-C", str(_find_repository_root(grok)), "apply", file.name])
        print_notice(f"{subject} are not applied. To apply them: {command}")
    return is_complete


def _find_repository_root(grok: Grok) -> Path:
    """`cwd` can be a subdirectory, and the changes can be outside it."""
    cwd = Path(grok.cwd or ".").expanduser().resolve()
    return next((path for path in (cwd, *cwd.parents) if (path / ".git").exists()), cwd)


def _load_schema(path: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a JSON Schema in UTF-8: {error}") from None


def _has_content(path: str | None) -> bool:
    return path is not None and os.path.isfile(path) and os.path.getsize(path) > 0


def _is_writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)
