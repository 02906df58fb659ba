"""The CLI's `terminal/*` requests: the shell commands of an "execute" session."""

import codecs
import contextlib
import itertools
import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from ..._process.context import ExecutionContext
from ..._process.tasks import start_background_task
from ..._protocol.framing import Json
from ..._types.errors import GrokError
from ..._types.events import Error, ToolCall, ToolProgress
from ..._workspace.executor import create_executor
from .jsonrpc import RESOURCE_NOT_FOUND, JsonRpcError

MAX_LOG_SIZE = 64 * 2**20

_PROGRESS_INTERVAL = 0.1
_MAX_PROGRESS_SIZE = 64 * 1024
_DEFAULT_OUTPUT_LIMIT = 20_000
_LOGIN_SHELL = re.compile(r"\S+ -lc (.*)", re.DOTALL)
_QUOTED_PART = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)["]""", re.DOTALL)
_TIMEOUT_NOTICE = "\n[The command timed out. Increase `timeout`, or use `background`.]\n"


class _Output:
    """The start and the end of a command's output. Above `limit` it is also written to a file."""

    def __init__(self, limit: int, log_path: str) -> None:
        self._limit = limit
        self._log_path = log_path
        self._head = b""
        self._tail = b""
        self._size = 0
        self._logged_size = 0

    def append(self, data: bytes) -> None:
        if self._size + len(data) > self._limit:
            is_first_write = self._size <= self._limit
            self._append_to_log(self._tail + data if is_first_write else data)
        self._size += len(data)
        self._head += data[: self._limit // 2 - len(self._head)]
        self._tail = (self._tail + data)[-self._limit :]

    def get_text(self, *, include_head: bool, is_final: bool) -> str:
        data = self._tail
        if self._size > self._limit:
            if include_head:
                data = self._head + b"\n[...]\n" + data[len(self._head) :]
            if is_final:
                data += self._format_notice().encode(errors="replace")
        return codecs.getincrementaldecoder("utf-8")("replace").decode(data, is_final)

    def _append_to_log(self, data: bytes) -> None:
        if data := data[: MAX_LOG_SIZE - self._logged_size]:
            with contextlib.suppress(OSError), open(self._log_path, "ab", buffering=0) as log:
                self._logged_size += log.write(data)

    def _format_notice(self) -> str:
        part = "All" if self._logged_size == self._size else f"The first {self._logged_size}"
        return f"\n[Truncated from {self._size} bytes. {part} are in {self._log_path}]\n"


@dataclass
class _Terminal:
    call: ToolCall | None
    output: _Output
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    exited: anyio.Event = field(default_factory=anyio.Event)
    exit_status: Json | None = None

    @property
    def is_foreground(self) -> bool:
        if self.call is None:
            return True
        flags = (str(self.call.input.get(name)).lower() for name in ("background", "is_background"))
        return self.call.name != "monitor" and "true" not in flags

    def get_timeout(self) -> float | None:
        """The CLI enforces the timeout of a client's terminal only in the foreground."""
        if self.call is None or self.is_foreground or self.call.input.get("persistent"):
            return None
        milliseconds = self.call.input.get("timeout") or self.call.input.get("timeout_ms")
        return milliseconds / 1000 if isinstance(milliseconds, int | float) else None


class Terminals:
    """Runs the commands of one loaded session through its executor.

    Args:
        log_directory: The directory in which the CLI tells the model to look for output.
        on_progress: Called with the new output of a foreground command.
        on_failure: Called if the executor itself fails.
    """

    def __init__(
        self,
        context: ExecutionContext,
        log_directory: str,
        on_progress: Callable[[ToolProgress], None],
        on_failure: Callable[[Error], None],
    ) -> None:
        os.makedirs(log_directory, exist_ok=True)
        self.executor = create_executor(context, log_directory)
        self._log_directory = log_directory
        self._on_progress = on_progress
        self._on_failure = on_failure
        self._calls: dict[str, ToolCall] = {}
        self._terminals: dict[str, _Terminal] = {}

    def add_call(self, call: ToolCall) -> None:
        """Expect a permitted call. `terminal/create` has its command, but not its id."""
        if "command" in call.input:
            self._calls[call.id] = call

    def remove_call(self, call_id: str) -> None:
        self._calls.pop(call_id, None)

    async def handle_request(self, method: str, params: Json) -> Json | None:
        if method == "terminal/create":
            return {"terminalId": self._create_terminal(params)}
        if (terminal := self._terminals.get(terminal_id := params["terminalId"])) is None:
            raise JsonRpcError(RESOURCE_NOT_FOUND, f"There is no terminal {terminal_id}.")
        if method == "terminal/output":
            # The CLI polls a background command, and joins the parts where they overlap. With
            # `truncated` it would call its own log, which has only these parts, the full output.
            is_final = terminal.exited.is_set()
            text = terminal.output.get_text(include_head=terminal.is_foreground, is_final=is_final)
            return {"output": text, "truncated": False, "exitStatus": terminal.exit_status}
        if method == "terminal/kill" and terminal.is_foreground and not terminal.exited.is_set():
            terminal.output.append(_TIMEOUT_NOTICE.encode())
        if method in ("terminal/kill", "terminal/release"):
            terminal.scope.cancel()
        await terminal.exited.wait()
        if method == "terminal/release":
            self._terminals.pop(terminal_id, None)
        return terminal.exit_status if method == "terminal/wait_for_exit" else {}

    def stop_foreground_commands(self) -> None:
        """The CLI does not end them when it cancels a turn."""
        self._calls.clear()
        for terminal in self._terminals.values():
            if terminal.is_foreground:
                terminal.scope.cancel()

    async def aclose(self) -> None:
        """End every process, and wait for that. No request may follow."""
        terminals = list(self._terminals.values())
        for terminal in terminals:
            terminal.scope.cancel()
        with anyio.CancelScope(shield=True):
            for terminal in terminals:
                await terminal.exited.wait()
            await self.executor.aclose()

    def _create_terminal(self, params: Json) -> str:
        command = unwrap_command(params["command"])
        calls = (call for call in self._calls.values() if call.input["command"] == command)
        # The CLI can rewrite a command, and then the oldest call is the most likely one.
        if call := next(itertools.chain(calls, self._calls.values()), None):
            self.remove_call(call.id)
        terminal_id = f"task-{os.urandom(4).hex()}"
        log_path = os.path.join(self._log_directory, f"{terminal_id}.log")
        output = _Output(params.get("outputByteLimit") or _DEFAULT_OUTPUT_LIMIT, log_path)
        self._terminals[terminal_id] = terminal = _Terminal(call, output)
        start_background_task(self._run_command, terminal, command)
        return terminal_id

    async def _run_command(self, terminal: _Terminal, command: str) -> None:
        exit_code: int = -signal.SIGKILL
        pending, decoder = bytearray(), codecs.getincrementaldecoder("utf-8")("replace")

        def append_output(data: bytes) -> None:
            terminal.output.append(data)
            pending.extend(data)
            del pending[:-_MAX_PROGRESS_SIZE]

        def report_progress() -> None:
            if (text := decoder.decode(pending)) and terminal.call and terminal.is_foreground:
                self._on_progress(ToolProgress(terminal.call.id, text))
            pending.clear()

        async def report_periodically() -> None:
            while not terminal.exited.is_set():
                await anyio.sleep(_PROGRESS_INTERVAL)
                report_progress()

        start_background_task(report_periodically)
        try:
            with terminal.scope, anyio.move_on_after(terminal.get_timeout()):
                exit_code = await self.executor.run_command(command, append_output)
        except GrokError as error:
            self._on_failure(Error(str(error), "config"))
            append_output(str(error).encode(errors="replace"))
        finally:
            report_progress()
            is_signal = exit_code < 0
            status = {"signal": f"signal {-exit_code}"} if is_signal else {"exitCode": exit_code}
            terminal.exit_status = status
            terminal.exited.set()


def unwrap_command(command_line: str) -> str:
    """Return the command in `SHELL -lc QUOTED`. A login shell would replace the executor's PATH."""
    if not (match := _LOGIN_SHELL.fullmatch(command_line)):
        return command_line
    # `shlex.split` takes quadratic time.
    return _QUOTED_PART.sub(lambda m: m[1] or re.sub(r"\\(.)", r"\1", m[2] or ""), match[1])
