"""The host's end of one running sandbox. `sandbox_init` describes the protocol."""

import binascii
import contextlib
import json
import logging
import marshal
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import anyio
import anyio.to_thread

from .._process.interpreter import build_interpreter_environment, find_interpreter
from .._process.supervised import SupervisedProcess
from .._process.tasks import start_background_task
from .._types.errors import GrokError
from . import quarantine
from .command import KILL_TIMEOUT, OutputHandler
from .layout import SandboxLayout

_log = logging.getLogger("grokstream")
_WATCHDOG_SCRIPT = 'while read -r line; do state=$line; done; [ "$state" = busy ] && exec "$@"'


@dataclass
class _Command:
    on_output: OutputHandler
    finished: anyio.Event = field(default_factory=anyio.Event)
    exit_code: int | None = None


class _Watchdog:
    """Restores the protected paths if the host cannot, because it died while commands ran.

    The supervisor kills its descendants when the host dies, so this process is not one of them.
    The supervisor holds `fd` open, so end of file means that every command has ended.
    """

    def __init__(self, arguments: str) -> None:
        script = [find_interpreter(), "-I", "-S", quarantine.__file__, arguments]
        reader, self.fd = os.pipe()
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *script],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=build_interpreter_environment(),
                start_new_session=True,
            )
        except OSError as error:
            os.close(self.fd)
            raise GrokError(f"The sandbox could not start: {error}") from error
        finally:
            os.close(reader)
        self.is_busy = False

    def set_busy(self, is_busy: bool) -> None:
        self.is_busy = is_busy
        with contextlib.suppress(BrokenPipeError):
            os.write(self.fd, b"busy\n" if is_busy else b"idle\n")

    def close(self) -> None:
        os.close(self.fd)
        if self.is_busy:
            threading.Thread(target=self._process.wait, name="grokstream reaper").start()
        else:
            self._process.kill()
            self._process.wait()


class Sandbox:
    """A supervised bwrap process that runs commands. Creating one starts it."""

    def __init__(self, argv: list[str], layout: SandboxLayout, quarantine_directory: str) -> None:
        self.layout = layout
        self._restore_arguments = layout.protection.expected_paths, quarantine_directory
        self._watchdog = _Watchdog(json.dumps(self._restore_arguments))
        try:
            self._process = SupervisedProcess(
                argv,
                "/",
                {**layout.env, **build_interpreter_environment()},
                lock_fd=self._watchdog.fd,
                writable_stdin=True,
            )
        except BaseException:
            self._watchdog.close()
            raise
        self._commands: dict[int, _Command] = {}
        self._last_id = 0
        self._write_buffer = bytearray()
        self._write_lock = anyio.Lock(fast_acquire=True)
        self._restore_lock = anyio.Lock(fast_acquire=True)
        self._closed = anyio.Event()
        self._is_ready = False
        self._failure = "it was closed"
        start_background_task(self._read_messages)

    async def is_usable(self) -> bool:
        """Whether the sandbox is running, and its mounts match the workspace."""
        if not self.layout.protection.is_current():
            await self._restore_paths()  # A running command may have made the change.
        return not self._closed.is_set() and self.layout.protection.is_current()

    async def run_command(
        self, command: str, cwd: str, env: Mapping[str, str], on_output: OutputHandler
    ) -> int:
        command_id = self._last_id = self._last_id + 1
        state = self._commands[command_id] = _Command(on_output)
        try:
            if not self._closed.is_set():
                self._watchdog.set_busy(True)
                argv = ["/usr/bin/env", "bash", "-c", command]
                # marshal rejects a subclass of str.
                variables = {f"{name}": f"{value}" for name, value in env.items()}
                await self._send_request("start", command_id, argv, cwd, variables)
                await state.finished.wait()
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(KILL_TIMEOUT, shield=True):
                await self._send_request("kill", command_id)
                await state.finished.wait()
            if not state.finished.is_set():
                self._process.stop()
            raise
        finally:
            del self._commands[command_id]
        if not self._is_ready:
            raise GrokError(f"The sandbox could not start: {self._failure}")
        if state.exit_code is None:
            on_output(f"\nThe sandbox ended before the command did: {self._failure}\n".encode())
            return -signal.SIGKILL
        return state.exit_code

    async def aclose(self) -> None:
        self._process.stop()
        with anyio.CancelScope(shield=True):
            await self._closed.wait()

    async def _send_request(self, *request: object) -> None:
        self._write_buffer += binascii.b2a_base64(marshal.dumps(request))  # type: ignore[arg-type]
        async with self._write_lock:
            await self._process.drain_buffer(self._write_buffer)

    async def _read_messages(self) -> None:
        try:
            pending = b""
            while data := await self._process.read():
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    with contextlib.suppress(ValueError):  # A kill can truncate the last line.
                        command_id, kind, payload = line.split(b" ")
                        await self._handle_message(int(command_id), kind, payload)
            process_exit = await self._process.wait()
            cause = process_exit.reason or f"exit code {process_exit.code}"
            self._failure = process_exit.stderr.strip() or cause
            await self._restore_paths()
            self._watchdog.set_busy(False)
        finally:
            self._process.close()
            self._watchdog.close()
            self._closed.set()
            for command in self._commands.values():
                command.finished.set()

    async def _handle_message(self, command_id: int, kind: bytes, payload: bytes) -> None:
        command = self._commands.get(command_id)
        if kind == b"ready":
            self._is_ready = True
        elif kind == b"output" and command:
            command.on_output(binascii.a2b_base64(payload))
        elif kind == b"idle":
            await self._restore_paths(command)
            # From here until the next command, a change to a protected path is the user's.
            if command_id == self._last_id:
                self._watchdog.set_busy(False)
        elif kind == b"exit" and command:
            await self._restore_paths(command)
            command.exit_code = int(payload)
            command.finished.set()

    async def _restore_paths(self, command: _Command | None = None) -> None:
        async with self._restore_lock:
            if not self._watchdog.is_busy:
                return
            paths = await anyio.to_thread.run_sync(
                quarantine.restore_paths, *self._restore_arguments
            )
        for path in paths:
            _log.warning("Moved the protected path %s to %s", path, self._restore_arguments[1])
            if command:
                command.on_output(os.fsencode(f"\n{path} is protected: the change was undone.\n"))
