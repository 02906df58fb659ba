"""From reads to lines, and from lines to objects. Both protocols are one JSON object a line."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

type Json = dict[str, Any]

MAX_LINE = 256 * 2**20
DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
NULL = msgspec.Raw(b"null")

_get_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


class LineTooLongError(Exception):
    def __init__(self) -> None:
        super().__init__(f"The CLI printed a line of more than {MAX_LINE >> 20} MiB.")


class Framer:
    """Buffers the incomplete line at the end of each read."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []
        self._pending_size = 0

    def feed(self, data: bytes) -> bytes:
        """Return the lines that `data` completes. Empty `data` is EOF, and flushes the buffer."""
        # Only "\n" ends a line: the CLI prints U+2028 and U+0085 raw inside strings.
        end = data.rfind(b"\n") + 1
        if end == len(data) and not self._pending_size:
            return data
        self._pending_size += data.find(b"\n") if end else len(data)
        if self._pending_size > MAX_LINE:
            self._pending.clear()
            raise LineTooLongError
        if data and not end:
            self._pending.append(data)
            return b""
        lines = b"".join([*self._pending, memoryview(data)[:end]])
        self._pending, self._pending_size = [data[end:]], len(data) - end
        return lines


def decode_lines[R](
    decode: Callable[[Any], R], lines: Iterable[Any], on_error: Callable[[], list[R]] = list
) -> list[R]:
    """Decode each line. The result of `on_error` replaces a line that does not decode."""
    objects: list[R] = []
    decoded = map(decode, lines)
    while True:
        try:
            objects.extend(decoded)  # This keeps what precedes a bad line, and resumes after it.
            return objects
        except DECODE_ERRORS:
            objects += on_error()


def decode_field(raw: msgspec.Raw, expected_type: Any = Any) -> Any:
    """Decode one `Raw` field, or return `None` if it is malformed."""
    try:
        return None if raw is NULL else _get_decoder(expected_type).decode(raw)
    except DECODE_ERRORS:
        return None
