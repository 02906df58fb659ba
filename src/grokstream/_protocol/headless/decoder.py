"""Decodes `--output-format streaming-json` into records."""

import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from typing import Any

import msgspec

from ..._types.events import Text, Thought
from ..framing import DECODE_ERRORS, decode_field, decode_lines
from ..records import (
    MaxTurnsReached,
    Record,
    ResponseEnd,
    TextDeltas,
    ThoughtDeltas,
    UncountedUsage,
)
from ..tool_records import PlanRecord, ToolCallRecord, ToolUpdateRecord
from .lines import AvailableToolsLine, EndLine, ErrorLine, SkippedThoughtLine

_BOM = b"\xef\xbb\xbf"
_LARGE_LINE_SIZE = 16 * 1024
_TAIL_LINE_COUNT = 20
_TAIL_SIZE = 16 * 1024
_MIN_BULK_SIZE = 512
_BULK_RETRY_INTERVAL = 16  # In reads. An attempt that fails costs a third of a read's time.
_DELTA_PREFIX = re.compile(rb'\{"type": ?"(text|thought)", ?"data": ?"')
_UPDATE_PREFIX = re.compile(rb'\{"type": ?"tool_call_update"')
_NOT_A_NUMBER = re.compile(rb'":(?<=(?:okens|t_usd|ticks|stUSD)":) ?-?(?:NaN|Infinity)')

_ToolLine = PlanRecord | ToolCallRecord | ToolUpdateRecord
_RecordLine = ResponseEnd | MaxTurnsReached | UncountedUsage | _ToolLine
_Line = Text | EndLine | ErrorLine | AvailableToolsLine | _RecordLine
_decode_string = msgspec.json.Decoder(str).decode
_decode_line = msgspec.json.Decoder(_Line | SkippedThoughtLine).decode
_decode_activity_line = msgspec.json.Decoder(_Line | Thought).decode


class HeadlessDecoder:
    """Decodes one stream.

    Args:
        activity: Whether thoughts and the output of tools are needed.
        merge_text: Whether adjacent text deltas may be merged.

    Attributes:
        available_tools: The first list of the tools that the model is offered, once it is seen.
    """

    def __init__(self, *, activity: bool = False, merge_text: bool = False) -> None:
        self.available_tools: list[str] | None = None
        self._activity = activity
        self._merge_text = merge_text
        self._reads_until_bulk = 0
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINE_COUNT)

    def decode(self, data: bytes) -> list[Record]:
        """Return the records of some complete lines."""
        if not data.isspace():
            self._tail.append(data[-_TAIL_SIZE:])
        self._reads_until_bulk -= 1
        if len(data) > _MIN_BULK_SIZE and self._reads_until_bulk < 0:
            if (bulk_records := self._decode_in_bulk(data)) is not None:
                return bulk_records
            self._reads_until_bulk = _BULK_RETRY_INTERVAL
        records: list[Record] = []
        groups: Iterator[tuple[type, Iterator[Any]]]
        groups = groupby(decode_line_objects(data, self._activity), type)
        for line_type, lines in groups:
            if line_type is Text and self._merge_text:
                records.append(TextDeltas([Text("".join([line.text for line in lines]))]))
            elif line_type is Text:
                records.append(TextDeltas(list(lines)))
            elif line_type is Thought:
                records.append(ThoughtDeltas(list(lines)))
            elif line_type is EndLine or line_type is ErrorLine:
                records += [line.create_record() for line in lines]
            elif line_type is AvailableToolsLine:
                if self.available_tools is None:
                    self.available_tools = decode_field(next(lines).tools, list[str]) or []
            elif line_type is not SkippedThoughtLine:
                records += lines
        return records

    def _decode_in_bulk(self, data: bytes) -> list[Record] | None:
        """Decode short deltas of one type as a single string. Return `None` for other lines.

        A DEL replaces the JSON between one line's string and the next. It cannot complete a
        truncated escape, so the whole string is valid only if each line's is.
        """
        prefix = _DELTA_PREFIX.match(data)
        suffix = b'"}\r\n' if data.endswith(b"\r\n") else b'"}\n'
        if not (prefix and data.endswith(suffix) and data.find(b"\n", 0, 256) > 0):
            return None
        strings = data.rsplit(suffix + prefix[0])  # It is twice as fast as `split` or `replace`.
        try:
            text = _decode_string(b"\x7f".join(strings)[prefix.end() - 1 : 1 - len(suffix)])
        except DECODE_ERRORS:
            return None
        if text.count("\x7f") >= len(strings):  # A delta contains a DEL.
            return None
        if prefix[1] == b"thought":
            return [ThoughtDeltas(list(map(Thought, text.split("\x7f"))))] if self._activity else []
        texts = [text.replace("\x7f", "")] if self._merge_text else text.split("\x7f")
        return [TextDeltas(list(map(Text, texts)))]

    def get_tail(self) -> str:
        """Return the last lines of the raw stream, for a diagnosis."""
        tail = b"".join(self._tail)[-_TAIL_SIZE:].decode("utf-8-sig", errors="replace")
        lines = [line.rstrip("\r") for line in tail.split("\n") if line.strip()]
        return "\n".join(lines[-_TAIL_LINE_COUNT:])


def decode_line_objects(data: bytes, activity: bool) -> list[Any]:
    """Return one object for each line of `data` that has a meaning.

    Each line is decoded separately, in a loop that runs in C. msgspec's `decode_lines` would be
    faster, but it accepts two objects on one line and one object on two, and one invalid line
    discards the whole read.
    """
    decode = _decode_activity_line if activity else _decode_line
    first_line_end = data.find(b"\n") + 1 or len(data)
    if first_line_end > _LARGE_LINE_SIZE and not activity and _UPDATE_PREFIX.match(data):
        # A line that spans several reads comes first. A tool's output is not needed.
        data = data[first_line_end:]
    elif first_line_end == len(data):  # A live stream mostly has one line in each read.
        try:
            return [decode(data.removeprefix(_BOM))]
        except DECODE_ERRORS:
            return _repair_line(data, len(data))
    if ord("{") not in data:
        return []
    file = io.BytesIO(data)
    lines: Iterable[bytes] = file
    if _BOM[0] in data:
        lines = map(bytes.removeprefix, lines, repeat(_BOM))
    return decode_lines(decode, lines, lambda: _repair_line(data, file.tell()))


def _repair_line(data: bytes, end: int) -> list[Any]:
    """Decode the invalid line that ends at `end`, if its only fault is a count or cost of NaN."""
    line = data[data.rfind(b"\n", 0, end - 1) + 1 : end].removeprefix(_BOM)
    line, replacement_count = _NOT_A_NUMBER.subn(b'":"NaN"', line)
    return decode_lines(_decode_line, [line]) if replacement_count else []
