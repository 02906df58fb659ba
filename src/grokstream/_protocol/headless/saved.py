"""`parse_line` and `reduce`: the public functions that read a saved stream."""

import io
from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from typing import Any, get_args

from msgspec.structs import replace

from ..._types.events import Error, Event, SessionId, Text, Thought
from ..._types.result import RunResult
from ..._types.usage import Usage
from ..records import Outcome, TextDeltas, TurnEnd
from ..reducer import Reducer
from ..tool_records import PlanRecord, ToolCallRecord, ToolUpdateRecord
from .decoder import HeadlessDecoder, decode_line_objects
from .lines import EndLine, ErrorLine


def parse_line(line: bytes | str, *, activity: bool = False) -> tuple[Event, ...]:
    """Return the events of one line of the CLI's stream. A line with no meaning has none.

    This keeps no state, so it cannot know what only other lines show: that a response had no
    usage, or why a turn was cancelled. `reduce` does.
    """
    events: list[Event] = []
    for item in decode_line_objects(_encode(line), activity):
        if type(item) is Text or type(item) is Thought:
            events.append(item)
        elif isinstance(item, (EndLine, ErrorLine)):
            end = item.create_record()
            events += [*Reducer().feed([end]), *filter(None, [end.error])]
        elif activity and isinstance(item, (ToolCallRecord, ToolUpdateRecord, PlanRecord)):
            events += filter(None, [item.create_event()])
    return tuple(events)


def reduce(
    items: Iterable[bytes | str | Event], *, exit_code: int | None = 0, stderr: str = ""
) -> RunResult:
    """Return the result of a saved stream, by the same rules as for a live run.

    Args:
        items: The stream's lines, such as an open file, or its events. Among events `SessionId`
            marks the end, and what no event carries is `None`.
        exit_code: The CLI's exit code.
        stderr: What it wrote to stderr.
    """
    decoder, reducer, end = HeadlessDecoder(merge_text=True), Reducer(), None
    source: Iterable[Any] = io.BytesIO(_encode(items)) if isinstance(items, (bytes, str)) else items
    for batch in batched(source, 1024, strict=False):
        groups: Iterator[tuple[type, Iterator[Any]]] = groupby(batch, type)
        for item_type, group in groups:
            if issubclass(item_type, (bytes, bytearray, str)):
                newline: Any = "\n" if issubclass(item_type, str) else b"\n"
                lines = [line.removesuffix(newline) for line in group]
                reducer.feed(decoder.decode(_encode(newline.join(lines) + newline)))
            elif item_type is Text:
                reducer.feed([TextDeltas(list(group))])
            elif item_type in (SessionId, Usage, Error):
                for event in group:
                    reducer.feed([end := _update_end(end or TurnEnd(is_error_report=True), event)])
            elif item_type in get_args(Event):
                reducer.feed(group)
            else:
                raise TypeError(f"`reduce` takes lines or events, not {item_type.__name__}")
    reducer.feed([Outcome(exit_code=exit_code, stderr=stderr, stdout_tail=decoder.get_tail())])
    assert reducer.result is not None
    return reducer.result


def _update_end(end: TurnEnd, event: SessionId | Usage | Error) -> TurnEnd:
    """Rebuild the `TurnEnd` from which `event` came. Only a `SessionId` makes it a normal end."""
    if isinstance(event, SessionId):
        return replace(end, session_id=event.session_id, is_error_report=False)
    if isinstance(event, Usage):
        return replace(end, usage=event)
    return replace(end, error=event, is_error_report=True)


def _encode(line: bytes | str) -> bytes:
    return line.encode(errors="surrogatepass") if isinstance(line, str) else line
