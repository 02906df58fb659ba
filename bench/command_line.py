"""What the `grokstream` command adds to a program that makes the plain call."""

import contextlib
import os
import pty
import subprocess
import sys
import tempfile
from pathlib import Path

from .harness import (
    END_LINE,
    ROOT,
    create_player,
    format_duration,
    generate_deltas,
    measure_medians,
    print_table,
    time_sync,
)

PLAIN_CALL = """\
import sys, anyio, grokstream
print(anyio.run(grokstream.Grok(executable=sys.argv[1]).run, "Go").answer)
"""


def run_in_pipe(argv, env):
    subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def run_in_terminal(argv, env):
    primary, secondary = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), secondary)
    with open(primary, "rb", 0) as screen, subprocess.Popen(argv, env=env, **streams) as process:
        os.close(secondary)
        with contextlib.suppress(OSError):  # EIO, once the process has exited.
            while screen.read(2**16):
                pass
    assert process.returncode == 0


def measure_command_line():
    inputs = {
        "Thoughts and five tools": (ROOT / "fixtures/streams/tools.jsonl").read_bytes(),
        "1,000,000 deltas": b"".join(generate_deltas(1_000_000)) + END_LINE,
    }
    script, rows = Path(sys.executable).with_name("grokstream"), {}
    for data in inputs.values():
        with tempfile.TemporaryDirectory() as directory:
            player = create_player(directory, data)
            env = {"PATH": os.defpath, "HOME": directory, "TERM": "xterm"}
            plain = [sys.executable, "-c", PLAIN_CALL, player]
            command = [script, "Go", "--executable", player]
            contenders = {
                "`Grok.run`, to a pipe": time_sync(run_in_pipe, plain, env),
                "`grokstream`, to a pipe": time_sync(run_in_pipe, command, env),
                "`Grok.run`, to a terminal": time_sync(run_in_terminal, plain, env),
                "`grokstream`, to a terminal": time_sync(run_in_terminal, command, env),
            }
            for name, seconds in measure_medians(contenders, 7).items():
                rows.setdefault(name, [name]).append(format_duration(seconds))
    print_table(["", *inputs], rows.values())
