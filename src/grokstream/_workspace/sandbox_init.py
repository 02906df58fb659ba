"""Process 1 of a sandbox: it starts the commands, forwards their output and reaps orphans.

It runs as `python -I -S`, on the standard library alone. Each line of stdin is a marshalled
request in base64: `("start", id, argv, cwd, env)` or `("kill", id)`. Each line of stdout is
`ID KIND PAYLOAD`, where the kind is `ready`, `output` (base64), `exit` (the code) or `idle` (no
process is left).
"""

import binascii
import ctypes
import fcntl
import marshal
import os
import select
import signal
import sys

_READ_SIZE = 64 * 1024
_PR_SET_DUMPABLE = 4


def _send_message(command_id: int, kind: bytes, payload: bytes = b"") -> None:
    sys.stdout.buffer.write(b"%d %b %b\n" % (command_id, kind, payload))
    sys.stdout.buffer.flush()


def _check_mounts(arguments: list[str]) -> None:
    """Exit unless each `INODE:PATH` is that inode, read-only.

    bwrap resolves paths by name, so a command of another sandbox in the same workspace could have
    swapped a directory for a link meanwhile, and have had a different file mounted.
    """
    for argument in arguments:
        inode, _, path = argument.partition(":")
        fd = os.open(path, os.O_PATH)
        if os.fstat(fd).st_ino != int(inode) or not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            sys.exit(f"{path} changed while the sandbox was starting.")
        os.close(fd)


class _Init:
    def __init__(self) -> None:
        self._commands: dict[int, tuple[int, int]] = {}  # pid: (command id, pipe)
        self._pipes: dict[int, int] = {}  # pipe: command id
        self._poll = select.poll()
        self._last_id = 0

    def serve(self) -> None:
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets handled signals only.
        self._poll.register(0, select.POLLIN)
        self._poll.register(wakeup_reader, select.POLLIN)
        _send_message(0, b"ready")
        pending = b""
        while True:
            for fd, _ in self._poll.poll():
                if fd == wakeup_reader:
                    os.read(fd, _READ_SIZE)
                    self._reap_children()
                elif fd:
                    self._forward_output(fd, _READ_SIZE)
                elif data := os.read(0, _READ_SIZE):
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        kind, *arguments = marshal.loads(binascii.a2b_base64(line))
                        (self._start_command if kind == "start" else self._kill_command)(*arguments)
                else:
                    return

    def _start_command(
        self, command_id: int, argv: list[str], cwd: str, env: dict[str, str]
    ) -> None:
        self._last_id = command_id
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(writer, 1)
                os.dup2(writer, 2)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two.
                    signal.signal(number, signal.SIG_DFL)
                os.chdir(cwd)
                os.execve(argv[0], argv, env)
            except (OSError, ValueError) as error:
                os.write(2, os.fsencode(f"Could not start the command: {error}\n"))
            finally:
                os._exit(126)
        os.close(writer)
        os.set_blocking(reader, False)
        self._commands[pid] = command_id, reader
        self._pipes[reader] = command_id
        self._poll.register(reader, select.POLLIN)

    def _kill_command(self, command_id: int) -> None:
        for pid, (other_id, _) in self._commands.items():
            if other_id == command_id:
                os.kill(pid, signal.SIGKILL)  # It may not have its own session yet.
                # `timeout` and job control make further process groups in that session.
                for name in filter(str.isdigit, os.listdir("/proc")):
                    try:
                        if os.getsid(int(name)) == pid:
                            os.killpg(os.getpgid(int(name)), signal.SIGKILL)
                    except ProcessLookupError:
                        continue

    def _forward_output(self, pipe: int, size: int) -> None:
        if pipe not in self._pipes:
            return
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return
        if not data:
            del self._pipes[pipe]
            self._poll.unregister(pipe)
            os.close(pipe)
        else:
            _send_message(self._pipes[pipe], b"output", binascii.b2a_base64(data, newline=False))

    def _reap_children(self) -> None:
        exits = []
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self._commands:
                    command_id, pipe = self._commands.pop(child[0])
                    if self._pipes.get(pipe) == command_id:
                        self._forward_output(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
                    exits.append((command_id, os.waitstatus_to_exitcode(child[1])))
        except ChildProcessError:
            _send_message(self._last_id, b"idle")
        for command_id, exit_code in exits:
            _send_message(command_id, b"exit", b"%d" % exit_code)


if __name__ == "__main__":
    # Otherwise a command could forge messages, through ptrace or /proc/1/fd.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("prctl(PR_SET_DUMPABLE) failed.")
    _check_mounts(sys.argv[1:])
    _Init().serve()
