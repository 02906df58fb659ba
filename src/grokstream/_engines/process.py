"""The CLI's process, as both engines start, read and log it."""

import logging
import re
from collections.abc import Sequence
from typing import Any
lazy import shlex

from .._process.context import ExecutionContext
from .._process.environment import build_environment
from .._process.scratch import ScratchDirectory
from .._process.supervised import SupervisedProcess

_log = logging.getLogger("grokstream")
# The values of an MCP server's `env` and `headers`, and of a terminal's `env`.
_NAMED_VALUE = re.compile(r'("value":\s*)"(?:[^"\\]|\\.)*"')


def start_cli(
    context: ExecutionContext, argv: Sequence[str], scratch: ScratchDirectory, **options: Any
) -> SupervisedProcess:
    """Start the CLI. `options` are those of `SupervisedProcess`."""
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("Command: %s", context.redact(shlex.join(argv)))
    env = build_environment(context, scratch)
    return SupervisedProcess(
        argv, context.cwd, env, scratch=scratch, login_lock=context.login_lock, **options
    )


def log_lines(context: ExecutionContext, label: str, lines: bytes) -> None:
    """Log complete protocol lines at DEBUG, without credentials."""
    if _log.isEnabledFor(logging.DEBUG):
        for line in filter(None, lines.decode(errors="replace").split("\n")):
            _log.debug("%s: %s", label, context.redact(_NAMED_VALUE.sub(r'\1"..."', line)))
