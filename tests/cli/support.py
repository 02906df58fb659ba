"""Running the command with pipes, or in an emulated terminal."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import termios

import pyte

from tests.support import wait_until_sync

COMMAND = [sys.executable, "-W", "error", "-m", "grokstream"]
COMMAND_WITHOUT_RICH = [
    *(sys.executable, "-W", "error", "-c"),
    "import sys, grokstream._cli.main as m; sys.modules['rich'] = None; sys.exit(m.main())",
]
NOTES_ANSWER = "The notes say that grokstream runs Grok Build from async Python."
_ACQUIRE_TERMINAL = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


def run_command(*arguments, **options):
    options = {"input": "", "encoding": "utf-8", "errors": "surrogateescape", **options}
    return subprocess.run([*COMMAND, *arguments], capture_output=True, **options)


def start_command(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *arguments], text=True, **pipes | options)


class Terminal:
    """What a user sees of a process whose controlling terminal is a pty."""

    def __init__(self, descriptor, process, row_count):
        self.descriptor, self.process = descriptor, process
        self.screen = pyte.HistoryScreen(100, row_count, history=10_000)
        self._stream = pyte.ByteStream(self.screen)

    def read_lines(self):
        """Return the scrollback and the screen, without trailing blank lines."""
        with contextlib.suppress(OSError):  # EIO, once the process has exited.
            while select.select([self.descriptor], [], [], 0)[0]:
                self._stream.feed(os.read(self.descriptor, 65536))
        history = ("".join(row[x].data for x in range(100)) for row in self.screen.history.top)
        lines = [line.rstrip() for line in (*history, *self.screen.display)]
        return "\n".join(lines).rstrip().splitlines()

    def wait_for_line(self, line):
        assert wait_until_sync(lambda: line in self.read_lines(), 60), self.read_lines()

    def wait_for_exit(self):
        def has_exited():
            self.read_lines()
            return self.process.poll() is not None

        assert wait_until_sync(has_exited, 90), self.read_lines()
        return self.process.returncode

    def get_colour(self, line):
        rows = [row.rstrip() for row in self.screen.display]
        return self.screen.buffer[rows.index(line)][0].fg


@contextlib.contextmanager
def open_terminal(*arguments, command=COMMAND, row_count=60, env, **options):
    primary, secondary = pty.openpty()
    termios.tcsetwinsize(secondary, (row_count, 100))
    argv = [sys.executable, "-c", _ACQUIRE_TERMINAL, *command, *arguments]
    env = {**env, "TERM": "xterm", "PYTHONUTF8": "1"}
    with open(primary), subprocess.Popen(argv, stdin=secondary, env=env, **options) as process:
        os.close(secondary)
        try:
            yield Terminal(primary, process, row_count)
        finally:
            process.kill()
