"""The prompt, and the data that is piped in with it."""

import argparse
import contextlib
import os
import select
import stat
import sys
from typing import NamedTuple
lazy import glob

import anyio

from grokstream import Attachment

from .display import print_notice

_FIRST_BYTE_TIMEOUT = 3
_MAX_SIZE = 32 * 2**20


class Input(NamedTuple):
    """`is_stdin_pending` is true if stdin is still open, and had no data within the timeout."""

    prompt: str
    attachments: tuple[Attachment, ...] = ()
    is_stdin_pending: bool = False


def read_input(arguments: argparse.Namespace) -> Input:
    prompt = arguments.prompt
    if prompt != "-" and (arguments.demo or arguments.replay):  # A script ignores the input.
        return Input(prompt or "What do the notes say?")
    if prompt is None and sys.stdin.isatty():
        raise ValueError("Give a prompt, as an argument or on stdin. See --help.")
    if prompt in (None, "-"):
        try:
            return Input(_read_stdin().decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ValueError(f"The prompt on stdin is not UTF-8: {error}") from None
    if not arguments.stdin and stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        return Input(prompt)  # A terminal, or /dev/null, which `nohup` opens write-only.
    if not arguments.stdin and not select.select([sys.stdin], [], [], _FIRST_BYTE_TIMEOUT)[0]:
        if not _has_producer():
            print_notice(
                f"stdin had no data for {_FIRST_BYTE_TIMEOUT} s, so the run starts without it. "
                "Use --stdin to wait, or </dev/null to start at once."
            )
            return Input(prompt, is_stdin_pending=True)
        print_notice("Waiting for the command that writes to stdin.")
    data = _read_stdin()
    return Input(prompt, (Attachment("stdin", data),) if data.strip() else ())


async def wait_for_late_data() -> bool:
    """Wait until a pending stdin has data or is closed, and return whether it has data."""
    await anyio.wait_readable(sys.stdin.fileno())
    return bool(os.read(sys.stdin.fileno(), 1))


def _read_stdin() -> bytes:
    data = bytearray()
    # The producer can have made the pipe non-blocking, so each read follows a `select`.
    while select.select([sys.stdin], [], []) and (chunk := os.read(sys.stdin.fileno(), 2**20)):
        data += chunk
        if len(data) > _MAX_SIZE:
            raise ValueError(f"stdin is over the limit of {_MAX_SIZE >> 20} MiB")
    return bytes(data)


def _has_producer() -> bool:
    """Whether stdin is a pipe from some process's stdout, as in a shell's pipeline.

    The parent of an idle, inherited pipe holds its other end under another descriptor number.
    """
    status = os.fstat(sys.stdin.fileno())
    for path in glob.iglob("/proc/[0-9]*/fd/1") if stat.S_ISFIFO(status.st_mode) else ():
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(path)):
                return True
    return False
