"""The headless engine: one CLI process for each turn. Its supervisor enforces the timeouts."""

from contextlib import ExitStack

import msgspec

from .._process.scratch import ScratchDirectory
from .._process.supervised import ProcessExit, SupervisedProcess
from .._process.supervisor.hook_check import HOOKS_DROPPED
from .._protocol import failures, tools
from .._protocol.framing import Framer, LineTooLongError
from .._protocol.headless.command import build_arguments
from .._protocol.headless.decoder import HeadlessDecoder
from .._protocol.profile import encode_profile
from .._protocol.records import Outcome, Record, TurnEnd
from .._sessions.session import Session
from .._types.events import Error
from .base import TurnRequest
from .headless_profile import build_headless_profile, build_hook_check
from .policy import find_headless_obstacle
from .process import log_lines, start_cli

EXIT_TIMEOUT = 2.0
"""Seconds that the CLI has to exit after its last line. It needs about 0.06."""

_HOOKS_DROPPED_ERROR = Error(
    "The CLI did not run the hooks in grokstream's agent profile, so the run was stopped: "
    '`permissions`, `rules` and `system_prompt` depend on that profile. Use `protocol="acp"`.',
    "config",
)


class HeadlessEngine:
    def create_session(self, session: Session) -> HeadlessSession:
        return HeadlessSession(session)


class HeadlessSession:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._lock_stack: ExitStack | None = None

    async def open(self) -> None:
        if self._lock_stack is None:
            self._lock_stack = ExitStack()
            self._lock_stack.enter_context(self.session.lock())
            await self.session.restore()

    def create_turn(self, request: TurnRequest) -> HeadlessTurn:
        return HeadlessTurn(self, request)

    async def stop_background_tasks(self) -> None:
        """No process outlives its turn."""

    def close(self) -> None:
        if self._lock_stack:
            self._lock_stack.close()

    async def aclose(self) -> None:
        self.close()


class HeadlessTurn:
    def __init__(self, owner: HeadlessSession, request: TurnRequest) -> None:
        self._owner = owner
        self._request = request
        self._session = session = owner.session
        context, is_resumed = session.context, session.has_history()
        self._settings = settings = context.settings
        self._argv = [
            context.find_executable(),
            *build_arguments(
                settings, context.get_model_id(), session.id, is_resumed, request.schema
            ),
        ]
        self._scratch = ScratchDirectory()
        obstacle = find_headless_obstacle(context)
        self._profile = None if obstacle else build_headless_profile(session, self._scratch)
        self._process: SupervisedProcess | None = None
        self._framer = Framer()
        self._decoder = HeadlessDecoder(activity=request.activity, merge_text=request.merge_text)
        self._unchecked_tools = settings.tools
        self._end_records: list[Record] | None = None  # Set once the CLI has reported its end.
        self._error = Error(obstacle, "config") if obstacle else None

    async def start(self) -> None:
        context, scratch = self._session.context, self._scratch
        await self._owner.open()
        self._session.mark_turn_start()
        prompt = msgspec.json.encode(await self._request.build_blocks(context.cwd))
        if self._error:
            return
        argv = [*self._argv, f"--prompt-file={scratch.add_file('prompt.json', prompt)}"]
        hook_check = None
        if self._profile:
            argv.append(f"--agent={scratch.add_file('profile.md', encode_profile(self._profile))}")
            if "hooks" in self._profile:
                hook_check = build_hook_check(self._session, scratch)
        self._process = start_cli(
            context,
            [*argv, *self._settings.extra_args],
            scratch,
            hook_check=hook_check,
            lock_fd=self._session.share_lock(lambda: not self._process or bool(self._process.exit)),
            timeout=self._request.timeout,
            idle_timeout=self._settings.idle_timeout,
        )

    async def read(self) -> list[Record]:
        process = self._process
        if process is None:
            return [self._release_resources()]
        data = b"" if self._error else await process.read()
        try:
            records = self._decode(process, self._framer.feed(data)) if not self._error else []
        except LineTooLongError as error:
            self.interrupt(Error(str(error), "protocol"))
            return []
        if data:
            return records
        process_exit = await process.wait()
        self._error = self._error or self._find_exit_error(process_exit)
        if self._end_records and not self._error:
            records += [self._session.read_last_turn(), *self._end_records]
        return [*records, self._release_resources()]

    def interrupt(self, error: Error) -> None:
        self._error = self._error or error
        if self._process:
            self._process.stop()

    async def wait(self) -> None:
        if self._process:
            await self._process.wait()

    def close(self, error: Error) -> list[Record]:
        self._error = self._error or error
        return [self._release_resources()]

    def _release_resources(self) -> Outcome:
        process_exit = self._process.exit if self._process else None
        if self._process:
            self._process.close()
        has_session = self._process and self._session.get_directory()
        if self._request.is_last:
            self._owner.close()
        return Outcome(
            error=self._error,
            exit_code=process_exit.code if process_exit else None,
            stderr=process_exit.stderr if process_exit else "",
            session_id=self._session.id if has_session else None,
            stdout_tail=self._decoder.get_tail(),
        )

    def _decode(self, process: SupervisedProcess, lines: bytes) -> list[Record]:
        if not lines:
            return []
        log_lines(self._session.context, "Received", lines)
        records = self._decoder.decode(lines)
        if self._unchecked_tools is not None and (offered := self._decoder.available_tools):
            # A release that renames a tool would ignore the whole filter. This line comes first.
            expected, self._unchecked_tools = self._unchecked_tools, None
            if unexpected := ", ".join(tools.find_unexpected_tools(offered, expected)):
                message = f"The CLI ignored `tools`, and also offers {unexpected}."
                self.interrupt(Error(message, "config"))
                return []
        if TurnEnd not in map(type, records):
            return records
        if self._end_records is None:
            self._end_records = []
            process.set_timer("exit", EXIT_TIMEOUT)
        if not self._session.get_directory():  # A stand-in for the CLI has no transcript.
            return records
        # The transcript is complete only at the CLI's exit, and it must precede these.
        self._end_records += [record for record in records if type(record) is TurnEnd]
        return [record for record in records if type(record) is not TurnEnd]

    def _find_exit_error(self, process_exit: ProcessExit) -> Error | None:
        match process_exit.reason:
            case "stopped":
                return failures.CANCELLED
            case reason if reason == HOOKS_DROPPED:
                return _HOOKS_DROPPED_ERROR
            case reason if not reason or self._end_records is not None:
                return None  # After an end record, a timer does not affect the outcome.
            case "timeout":
                return failures.create_timeout_error(self._settings, "timeout")
            case "idle":
                return failures.create_timeout_error(self._settings, "idle_timeout")
            case reason:
                return failures.create_termination_error(reason)
