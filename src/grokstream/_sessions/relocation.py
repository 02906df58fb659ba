"""Edits a session's files to match the id and the workspace that its directory now has."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .._protocol.framing import decode_lines
from .._protocol.profile import Instructions, format_rules
from .subagents import METADATA_PATTERN
from .transcript import HISTORY, SUMMARY

_WORKSPACE_LINE = re.compile(r"(?<=Workspace Path: ).*")


def relocate_session(directory: Path, cwd: str, instructions: Instructions | None = None) -> None:
    """Make the session in `directory` belong to `cwd`. `instructions` replace its old ones."""
    directory.chmod(0o700)
    with _edit_json(directory / SUMMARY) as summary:
        old_info = summary.get("info")
        is_moved = not isinstance(old_info, dict) or old_info.get("cwd") != cwd
        if is_moved or any(instructions or ()):
            _rewrite_preamble(directory / HISTORY, cwd, *instructions or (None, None))
        for path in directory.glob(METADATA_PATTERN):
            with _edit_json(path) as metadata:
                metadata["parent_session_id"] = directory.name
                if is_moved:
                    metadata["child_cwd"] = cwd
        summary["info"] = {"id": directory.name, "cwd": cwd}
        summary.pop("sandbox_profile", None)  # It would override the `sandbox` setting.
        summary.pop("reasoning_effort", None)  # It would become a warm CLI's default.


@contextlib.contextmanager
def _edit_json(path: Path) -> Iterator[dict[str, Any]]:
    fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    yield fields
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_bytes(msgspec.json.encode(fields))
    temporary_path.replace(path)


def _rewrite_preamble(
    history: Path, cwd: str, rules: str | None, system_prompt: str | None
) -> None:
    """The first two entries give the model its rules and its workspace. The CLI keeps them."""
    temporary_path = history.with_suffix(".tmp")
    with history.open("rb") as source, temporary_path.open("wb") as target:
        for entry in decode_lines(msgspec.json.decode, [source.readline(), source.readline()]):
            content = entry.get("content")
            if entry["type"] == "system" and system_prompt:
                entry["content"] = system_prompt
            elif entry["type"] == "system" and rules and isinstance(content, str):
                base_prompt = content.partition("\n\n<human_rules>\n")[0]
                entry["content"] = f"{base_prompt}\n\n{format_rules(rules)}"
            elif entry["type"] == "user" and isinstance(content, list):
                for part in content:
                    if part.get("text", "").startswith("<user_info>"):
                        part["text"] = _WORKSPACE_LINE.sub(lambda _: cwd, part["text"], count=1)
            target.write(msgspec.json.encode(entry) + b"\n")
        shutil.copyfileobj(source, target)
    temporary_path.replace(history)
