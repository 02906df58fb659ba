"""What the user sees of a run, as plain text. `rich_display` adds colour and redrawing."""

import contextlib
import re
import sys
from itertools import groupby
from typing import Any, TextIO

import msgspec

from grokstream import (
    Event,
    Retry,
    RunResult,
    Text,
    TextReset,
    ToolCall,
    ToolResult,
    Verification,
)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BINARY_HUNKS = re.compile(r"(?<=^GIT binary patch\n)(?:(?!diff --git ).*\n)*+", re.MULTILINE)
_MAX_ACTIVITY_LENGTH = 120
_MAX_CHECK_LINE_COUNT = 10
_MAX_DIFF_LINE_COUNT = 1000


def remove_controls(text: str) -> str:
    """Remove the characters with which a model or a command could control the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_notice(text: str) -> None:
    _write_text(sys.stderr, remove_controls(text) + "\n")


def format_usage(result: RunResult[Any]) -> str:
    if (usage := result.partial_usage) is None:
        return "Usage unknown"
    cost = "cost unknown" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"
    input_count, cached_count = (
        usage.total_tokens - usage.output_tokens,
        usage.cache_read_input_tokens,
    )
    counts = f"{input_count} tokens in ({cached_count} cached), {usage.output_tokens} out, {cost}"
    return counts if result.usage else f"At least {counts}"


def _write_text(file: TextIO, text: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not cost the run its changes.
        file.write(text)
        file.flush()


class Display:
    """
    Args:
        file: Receives all of the display's output.
        shows_text: Whether to show the agent's text.
        shows_activity: Whether to show tool calls, the output of failed checks, and the diff.
    """

    def __init__(self, file: TextIO, *, shows_text: bool, shows_activity: bool) -> None:
        self._file = file
        self._shows_text = shows_text
        self._shows_activity = shows_activity
        self._written_parts: list[str] = []
        self._pending_parts: list[str] = []
        self._is_mid_line = False

    def show_events(self, events: list[Event], label: str = "") -> None:
        """`label` is the prefix of each line that is not the agent's text."""
        group: Any
        for event_type, group in groupby(events, type):
            if event_type is not Text:
                for event in group:
                    self._show_event(event, label)
            elif self._shows_text:
                self._pending_parts.append("".join([event.text for event in group]))
        self._update_text()

    def show_diff(self, patch: bytes) -> None:
        if self._shows_activity and patch:
            lines = _BINARY_HUNKS.sub("", patch.decode(errors="replace")).split("\n")
            self._end_line()
            self._write_diff(remove_controls("\n".join(lines[:_MAX_DIFF_LINE_COUNT])).rstrip("\n"))
            if (omitted_count := len(lines) - 1 - _MAX_DIFF_LINE_COUNT) > 0:
                self._show_line(f"The diff has {omitted_count} more lines.", "dim")

    def close(self) -> None:
        self._end_line()

    def _show_event(self, event: Event, label: str) -> None:
        match event:
            case TextReset(text) if self._shows_text:
                self._reset_text(text)
            case ToolCall(name=name, input=arguments):
                self.show_activity(f"{label}> {name} {msgspec.json.encode(arguments).decode()}")
            case ToolResult(output=output, failed=True):
                self.show_activity(f"{label}  failed: {output}")
            case Retry(reason=reason):
                self.show_activity(f"{label}Retrying the model request: {reason}")
            case Verification(True, attempt_count):
                self._show_line(f"{label}Attempt {attempt_count}: the check passed.", "bold green")
            case Verification(False, attempt_count, output):
                self._show_line(f"{label}Attempt {attempt_count}: the check failed.", "bold red")
                for line in output.rstrip().splitlines()[-_MAX_CHECK_LINE_COUNT:]:
                    self.show_activity(f"{label}  {line}")

    def _reset_text(self, text: str) -> None:
        """Text that was written cannot be erased, so it is repeated from the first wrong line."""
        self._pending_parts = []
        written_text = "".join(self._written_parts)
        valid_length = len(written_text)
        if not text.startswith(written_text):
            pairs = enumerate(zip(written_text, text, strict=False))
            common_length = next((index for index, (a, b) in pairs if a != b), len(text))
            valid_length = text.rfind("\n", 0, common_length) + 1
            notice = "The text above includes a retry's or a subagent's output. Corrected:"
            self._show_line(notice, "yellow")
        self._written_parts, self._pending_parts = [text[:valid_length]], [text[valid_length:]]

    def show_activity(self, text: str) -> None:
        if self._shows_activity:
            self._show_line(" ".join(text[:_MAX_ACTIVITY_LENGTH].splitlines()), "dim")

    def _show_line(self, line: str, style: str) -> None:
        self._end_line()
        self._write(remove_controls(line) + "\n", style)

    def _take_pending_text(self) -> str:
        text, self._pending_parts = "".join(self._pending_parts), []
        self._written_parts.append(text)
        if text := remove_controls(text):
            self._is_mid_line = not text.endswith("\n")
        return text

    def _end_line(self) -> None:
        if text := self._take_pending_text() + "\n" * self._is_mid_line:
            self._write(text)
        self._is_mid_line = False

    def _update_text(self) -> None:
        if self._pending_parts:
            self._write(self._take_pending_text())

    def _write(self, text: str, style: str = "none") -> None:
        _write_text(self._file, text)

    def _write_diff(self, diff: str) -> None:
        self._write(diff + "\n")
