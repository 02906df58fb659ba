"""Starting the child, as the subreaper of its descendants."""

import os
import signal
import sys
lazy import ctypes

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def start_child(command_fd: int, stderr_fd: int) -> int:
    """Start the command that `launcher._encode_command` wrote to `command_fd`. Return its pid."""
    with open(command_fd, "rb", closefd=False) as file:
        cwd, argument_count, *strings = file.read().split(b"\0")
    argv, variables = strings[: int(argument_count)], strings[int(argument_count) :]
    _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # Only a wake-up: it is also sent when the host's thread exits and the host continues.
    _call_prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    if pid := os.fork():
        return pid
    try:
        os.dup2(stderr_fd, 2)
        os.setpgid(0, 0)
        _call_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
            signal.signal(number, signal.SIG_DFL)
        os.chdir(cwd)
        os.execve(argv[0], argv, dict(variable.split(b"=", 1) for variable in variables))
    except OSError as error:
        os.write(2, b"Could not start %s: %s\n" % (argv[0], str(error.strerror).encode()))
    finally:
        os._exit(127)


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
