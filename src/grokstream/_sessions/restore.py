"""Writes a `Snapshot` to the store, atomically."""

import contextlib
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._protocol.framing import DECODE_ERRORS
from .._protocol.profile import Instructions
from .._types.errors import SessionError
from . import archive
from .relocation import relocate_session
from .snapshot import Snapshot
from .store import SessionStore, create_id, read_cwd
from .transcript import FAILED_PROMPTS, HISTORY, UPDATES
from .updates import complete_stale_tasks, decode_updates, get_update_type

_CONVERSATION_TYPES = ("user_message_chunk", "agent_message_chunk", "tool_call")


def restore_snapshot(
    snapshot: Snapshot,
    store: SessionStore,
    workspace_directory: str,
    cwd: str,
    session_id: str,
    instructions: Instructions,
) -> None:
    """Write `snapshot` as `session_id`, which is its own id or a fork's, and must be locked.

    The files are extracted to a staging directory and then renamed, the main session last.
    """
    is_fork = session_id != snapshot.session_id
    try:
        with contextlib.ExitStack() as stack:
            zip_file = stack.enter_context(archive.open_archive(snapshot.to_bytes()))
            copies = store.list_copies(session_id)
            failed_attempts = [copy for copy in copies if _has_failed_turns(copy, zip_file)]
            os.makedirs(workspace_directory, mode=0o700, exist_ok=True)
            staging = stack.enter_context(store.create_staging_directory(session_id))
            extracted = staging / "extracted"
            zip_file.extractall(extracted, archive.read_manifest(zip_file).files)
            (extracted / snapshot.session_id).rename(extracted / session_id)
            directories = sorted(extracted.iterdir(), key=lambda path: path.name == session_id)
            for directory in directories:
                is_root = directory.name == session_id
                relocate_session(directory, cwd, instructions if is_root else None)
            complete_stale_tasks(extracted / session_id, session_id)
            for copy in copies:
                if copy in failed_attempts:
                    _assign_new_id(copy)
                else:
                    copy.rename(staging / create_id())
            for directory in directories:
                target = Path(workspace_directory, directory.name)
                if target.exists() and not is_fork:
                    target.rename(staging / create_id())
                move_unless_present(directory, target)
    except (OSError, *DECODE_ERRORS) as error:
        raise SessionError(f"The snapshot could not be restored: {error}") from error


def move_unless_present(directory: Path, target: Path) -> None:
    """Forks share the sessions of completed subagents, and can write them concurrently."""
    try:
        directory.rename(target)
    except OSError:
        if not target.is_dir():
            raise


def _assign_new_id(directory: Path) -> None:
    directory = directory.rename(directory.with_name(create_id()))
    with contextlib.suppress(OSError, *DECODE_ERRORS):  # A corrupt session is kept as it is.
        relocate_session(directory, read_cwd(str(directory.parent)))


def _has_failed_turns(copy: Path, zip_file: zipfile.ZipFile) -> bool:
    """Whether `copy` has turns that the snapshot lacks. Raises if one of those has succeeded.

    The updates are compared, because compaction rewrites the history. Their lines have unique ids.
    """
    with _open_both(copy, zip_file, UPDATES) as (local_lines, snapshot_lines):
        snapshot_lines = filter(_is_conversation_update, snapshot_lines)
        for line in filter(_is_conversation_update, local_lines):
            if line != next(snapshot_lines, None):
                _check_no_success(copy, local_lines)
                return True
        if next(snapshot_lines, None):
            return False
    # The prompt of a turn that was killed can be in the history only.
    with _open_both(copy, zip_file, HISTORY) as (local_lines, snapshot_lines):
        return _count_prompts(local_lines) > _count_prompts(snapshot_lines)


def _check_no_success(copy: Path, update_lines: Iterable[bytes]) -> None:
    path = copy / FAILED_PROMPTS
    failed_ids = set(path.read_text().split() if path.exists() else ())
    for update in decode_updates(update_lines, ["turn_completed"]):
        prompt_id = str(update.prompt_id)
        is_synthetic = "-completed-" in prompt_id  # A background task has started the turn.
        if update.stop_reason == "end_turn" and not (is_synthetic or prompt_id in failed_ids):
            raise SessionError(
                f"Session {copy.name} has moved on since this snapshot, and a resume would lose "
                "those turns. Capture it again, or use `fork=` to branch from the snapshot."
            )


@contextlib.contextmanager
def _open_both(
    copy: Path, zip_file: zipfile.ZipFile, name: str
) -> Iterator[tuple[Iterator[bytes], Iterator[bytes]]]:
    """Yield the lines of the file `name` in `copy` and in the snapshot. A missing one has none."""
    path, member = copy / name, f"{copy.name}/{name}"
    with contextlib.ExitStack() as stack:
        local_lines: Iterator[bytes] = iter(())
        snapshot_lines: Iterator[bytes] = iter(())
        if path.exists():
            local_lines = stack.enter_context(path.open("rb"))
        if member in zip_file.namelist():
            snapshot_lines = stack.enter_context(archive.open_lines(zip_file, member))
        yield local_lines, snapshot_lines


def _is_conversation_update(line: bytes) -> bool:
    return get_update_type(line) in _CONVERSATION_TYPES


def _count_prompts(history_lines: Iterable[bytes]) -> int:
    return sum(b'"prompt_index":' in line for line in history_lines)
