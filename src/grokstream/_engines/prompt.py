"""A prompt as content blocks, escaped so that the CLI treats all of it as plain text.

The escape is an invisible U+2060 inside the syntax that the CLI would otherwise act on.
"""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

type Block = dict[str, Any]

MAX_PROMPT_BYTES = 32 * 2**20
MIN_DATA_URI_LENGTH = 1024
"""The CLI extracts the image of a data URI that has at least this many base64 characters."""

_WORD_JOINER = "\u2060"
_PATH_MAX = 4096

# Unicode's White_Space, which is what the CLI splits on. Python's `\s` has four more.
_SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
# Any `@` counts, even with a space after it, and in 1.0.5 even in the middle of a word.
_MENTION = re.compile(f"@(?=[{_SPACE}]*+([^{_SPACE}]))")
_WORD = re.compile(f"[^{_SPACE}]*+")
_LINE_RANGE = re.compile(r":L?\d++-L?\d++$")
_PROCESS_RELATIVE_PATH = re.compile(r"/+(proc|dev)/")
_COMMAND = re.compile(r"(?<!\S)/[^\s/]++(?!\S)")
# The CLI loads the image at `[Image #1: path]`, and deletes the path from the text.
_IMAGE_PLACEHOLDER = re.compile(r"\[(?=Image #\d++: )")
_BASE64_MARKER = f"(?:;[^{_SPACE},;]{{1,120}}+){{0,32}};base64,"
_DATA_URI = re.compile(
    f"data:(?=application/pdf{_BASE64_MARKER}|image/(?:png|jpeg|gif|webp|bmp|tiff)"
    f"{_BASE64_MARKER}[a-z0-9+/=\t\r\n ]{{{MIN_DATA_URI_LENGTH}}})",
    re.IGNORECASE,
)


def check_prompt(prompt: object) -> None:
    """Raise `TypeError` or `ValueError` if `prompt` cannot be sent."""
    if not isinstance(prompt, str):
        raise TypeError(f"The prompt must be a str, not {type(prompt).__name__}")
    if not prompt or prompt.isspace():
        raise ValueError("The prompt is empty")
    try:
        size = len(prompt.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode, at position {error.start}") from None
    if size > MAX_PROMPT_BYTES:
        raise ValueError(f"The prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")


def build_text_blocks(
    prompt: str, cwd: str, attachment_blocks: Sequence[Block] = ()
) -> list[Block]:
    """Return the blocks to send: the escaped text of the prompt and attachments, then images.

    Call it just before sending, because whether `@name` is a file can change. It calls `stat` for
    each `@`, so a large input belongs in a worker thread.
    """
    texts = [block["text"] for block in attachment_blocks if block["type"] == "text"]
    images = [block for block in attachment_blocks if block["type"] != "text"]
    text = _escape_images("\n\n".join([prompt, *texts]))
    blocks = [{"type": "text", "text": _escape_mentions(text, cwd)}, *images]
    # In a first block that starts with "/", the CLI takes any `/word` for a command or a skill.
    if prompt.lstrip().startswith("/") and _COMMAND.search(text):
        blocks.insert(0, {"type": "text", "text": ""})
    return blocks


def escape_steering_text(text: str) -> str:
    """Escape text for a running turn, where the CLI expands a leading `/skill` but no `@`."""
    return (_WORD_JOINER if text.lstrip().startswith("/") else "") + _escape_images(text)


def escape_data_uris(text: str) -> str:
    """Escape each data URI that the CLI would remove from a prompt or a tool result."""
    return _DATA_URI.sub(rf"\g<0>{_WORD_JOINER}", text)


def _escape_images(text: str) -> str:
    return _IMAGE_PLACEHOLDER.sub(f"[{_WORD_JOINER}", escape_data_uris(text))


def _escape_mentions(text: str, cwd: str) -> str:
    """Escape each `@` that would make the CLI add a file to the prompt."""
    word_end = path_end = 0

    @functools.lru_cache(maxsize=1024)
    def is_file(name: str) -> bool:
        path = os.path.join(cwd, name)
        if _PROCESS_RELATIVE_PATH.match(os.path.normpath(path)):  # resolves differently in the CLI
            return True
        return os.access(path, os.F_OK) and not os.path.isdir(path)

    def escape_mention(mention: re.Match[str]) -> str:
        nonlocal word_end, path_end
        start = mention.start(1)
        if start >= word_end:  # a word with many `@` is scanned only once
            word_end = _WORD.match(text, start).end()  # type: ignore[union-attr]
            line_range = _LINE_RANGE.search(text, start + 1, word_end)
            path_end = line_range.start() if line_range else word_end
        if path_end - start > _PATH_MAX:
            return "@"
        name = text[start:path_end]
        if "\0" in name or not is_file(name.removeprefix("@")):
            return "@"
        # The escaped word must not be the name of a file either.
        escape, suffix = _WORD_JOINER, name if start == mention.end() else ""
        while is_file(escape + suffix):
            escape += _WORD_JOINER
        return f"@{escape}"

    return _MENTION.sub(escape_mention, text)
