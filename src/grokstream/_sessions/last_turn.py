"""Reads what a session's files record of its last turn, and nothing of the turns before it."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from .._protocol.acp.messages import Update, is_uncounted_request
from .._protocol.failures import REPEATED_CALLS_CATEGORY
from .._protocol.framing import DECODE_ERRORS, decode_field
from .._protocol.records import TurnTranscript
from .store import is_id
from .transcript import HISTORY, UPDATES, Entry, decode_entry
from .updates import decode_updates

_BLOCK_SIZE = 32 * 1024
_UPDATE_TYPES = ("retry_state", "auto_compact_started", "subagent_spawned", "turn_completed")


def read_last_turn(directory: str, updates: list[Update]) -> TurnTranscript:
    """Combine the end of the history with `updates`, which `read_updates` returns."""
    try:
        with open(os.path.join(directory, HISTORY), "rb", buffering=0) as file:
            text, answer, has_synthetic_turn = _read_messages(file)
    except (OSError, *DECODE_ERRORS):
        text, answer, has_synthetic_turn = None, None, False
    stop_reasons = [update.stop_reason for update in updates if update.stop_reason]
    categories = [update.meta.cancellation_category for update in updates if update.meta]
    return TurnTranscript(
        text,
        answer,
        has_uncounted_usage=has_synthetic_turn or _has_uncounted_request(directory, updates),
        is_rate_limited=stop_reasons[-1:] == ["rate_limit"],
        has_repeated_calls=REPEATED_CALLS_CATEGORY in categories,
    )


def _read_messages(history: BinaryIO) -> tuple[str | None, str | None, bool]:
    """Return the text, the answer, and whether the model also answered a synthetic prompt.

    Compaction and rewind rewrite the history, so it is read backwards, not from an offset.
    """
    messages: list[Entry] = []  # The last comes first.
    has_prompt = has_synthetic_turn = False
    for entry in map(decode_entry, _read_lines_backwards(history)):
        if entry.type == "assistant":
            messages.append(entry)
        elif entry.prompt_index is not None:
            if has_prompt := entry.synthetic_reason is None:
                break
            has_synthetic_turn |= bool(messages)  # A background task has started a turn.
            messages.clear()
    texts = [entry.get_text() for entry in reversed(messages)]
    answer = texts[-1] if messages and not decode_field(messages[0].tool_calls) else ""
    if has_prompt:
        return "".join(texts), answer, has_synthetic_turn
    return None, answer or None, has_synthetic_turn  # Compaction has removed the turn's start.


def _read_lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Yield the lines that are not blank, the last first."""
    position, partial_line = file.seek(0, os.SEEK_END), b""
    while position:
        size = min(position, max(_BLOCK_SIZE, len(partial_line)))  # A long line takes linear time.
        position = file.seek(position - size)
        lines = (file.read(size) + partial_line).split(b"\n")
        partial_line = lines.pop(0) if position else b""
        yield from filter(bytes.strip, reversed(lines))


def read_updates(directory: str, offset: int) -> list[Update]:
    """Return the updates from `offset` on that affect a result."""
    with contextlib.suppress(OSError), open(os.path.join(directory, UPDATES), "rb") as file:
        file.seek(offset)
        return list(decode_updates(file, _UPDATE_TYPES))
    return []


def _has_uncounted_request(directory: str, updates: list[Update]) -> bool:
    """A subagent's retries and compactions are only in its own session."""
    updates, visited_ids = list(updates), set()
    for update in updates:
        if is_uncounted_request(update):
            return True
        if is_id(child_id := update.child_session_id) and child_id not in visited_ids:
            visited_ids.add(child_id)
            updates += read_updates(os.path.join(os.path.dirname(directory), child_id), 0)
    return False
