"""The text of a turn's responses, for a consumer that cannot retract what it has received."""

from typing import Any

import msgspec

from grokstream import Event, GrokError, RunResult, Text, TextReset

_DIVERGED_MESSAGE = "The CLI discarded text that was already streamed, as it does on a retry."


class StreamDivergedError(GrokError):
    """The text after a `TextReset` does not start with the text that was streamed."""


class ResponseText:
    """Folds the events of one turn. After a reset, text that repeats what was sent is skipped."""

    def __init__(self, *, has_schema: bool) -> None:
        self._has_schema = has_schema
        self._is_live = False
        self._parts: list[str] = []
        self._length = 0
        self._response_offset = 0
        self._sent_parts: list[str] = []
        self._expected_text = ""  # What was sent, and has not been repeated since a reset.

    def start_response(self, *, is_live: bool) -> None:
        self._is_live, self._sent_parts = is_live, []
        self._response_offset = self._length

    def add_event(self, event: Event) -> str:
        """Return the delta to send, which can be empty. Raises `StreamDivergedError`."""
        match event:
            case Text(text):
                self._parts.append(text)
                self._length += len(text)
                return self._send_text(text)
            case TextReset(text):
                self._parts, self._length = [text], len(text)
                self._expected_text = "".join(self._sent_parts)
                return self._send_text(text[self._response_offset :])
        return ""

    def finish_response(self, result: RunResult[Any] | None) -> tuple[str, str]:
        """Return the text that was sent, and the text to send. Raises `StreamDivergedError`."""
        if self._expected_text:
            raise StreamDivergedError(_DIVERGED_MESSAGE)
        if self._is_live:
            return "".join(self._sent_parts), ""
        if result is None:
            return "", "".join(self._parts)[self._response_offset :]
        if self._has_schema and result.ok:
            return "", msgspec.json.encode(result.value).decode()
        return "", result.answer

    def _send_text(self, text: str) -> str:
        if not self._is_live:
            return ""
        overlap = min(len(text), len(self._expected_text))
        if text[:overlap] != self._expected_text[:overlap]:
            raise StreamDivergedError(_DIVERGED_MESSAGE)
        self._expected_text = self._expected_text[overlap:]
        self._sent_parts.append(text[overlap:])
        return self._sent_parts[-1]
