"""`Grok`: the settings, and the calls that each start a CLI of their own."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from .._engines.capabilities import check_capabilities
from .._process.context import ExecutionContext
from .._protocol.validation import normalize_settings
from .._sessions.snapshot import Snapshot
from .._types.result import RunResult
from .._types.sessions import GrokInfo, SessionInfo
from .._types.settings import Settings
from . import administration
from .agent import Agent
from .batch import Batch, Job, OnResult
from .best_of import Key, run_best_of
from .options import OnEvent, RunOptions, SchemaOption, replace_settings
from .runner import Runner
from .stream import Stream
from .sync import SyncStream, call_blocking
lazy from .._engines.acp.engine import connect_engine
lazy from .._engines.acp.mcp_server import FunctionServer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grok(Settings):
    """How to run the Grok Build CLI. It is immutable, and creating one starts nothing.

    Every setting is keyword-only. There is none for credentials: the CLI takes those from its
    own login or its environment.
    """

    def __post_init__(self) -> None:
        vars(self).update(normalize_settings(self))
        check_capabilities(self)
        if self.functions:
            FunctionServer(self.functions)  # It refuses a function that cannot be a tool.

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        return replace_settings("Grok.replace", self, changes)

    def which(self) -> str:
        """Return the path of the CLI that a run would start, or raise `GrokNotFound`."""
        return ExecutionContext(self).find_executable()

    @overload
    async def run[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[T]: ...
    @overload
    async def run[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[T | None]: ...
    async def run(
        self,
        prompt: str,
        *,
        schema: Any = None,
        check: bool = True,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[Any]:
        """Run a prompt to its end.

        Args:
            prompt: What to ask. It is text, and never a flag, a command or a file reference.
            schema: The type of `result.value`: anything that msgspec or pydantic can validate,
                or a JSON Schema dict.
            check: Whether a failed run raises `RunError`. If not, it is returned.
            on_event: Called with each event, and awaited if it is async.
        """
        return await Runner(self).run("Grok.run", prompt, schema, check, on_event, options)

    @overload
    def stream[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        **options: Unpack[RunOptions],
    ) -> Stream[T]: ...
    @overload
    def stream[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        **options: Unpack[RunOptions],
    ) -> Stream[T | None]: ...
    def stream(
        self, prompt: str, *, schema: Any = None, check: bool = True, **options: Unpack[RunOptions]
    ) -> Stream[Any]:
        """Run a prompt and yield its events as they happen. The options are those of `run`.

        With `check=True`, a failed run raises `RunError` after its last event.
        """
        run = Runner(self).create_run("Grok.stream", prompt, schema, options, has_consumer=True)
        return Stream(run, check)

    async def run_many[T = Any](
        self,
        jobs: Iterable[str | Job],
        *,
        limit: int = 8,
        schema: SchemaOption[T] = None,
        on_result: OnResult[T | None] = None,
    ) -> list[RunResult[T | None]]:
        """Run every job, and return the results in the order of the jobs, failed ones too.

        A job that cannot start, such as one whose workspace is missing, is a failed result.

        Args:
            jobs: Prompts or `Job`s. The next is taken only when it can start.
            limit: The maximum number of concurrent runs.
            schema: As for `run`.
            on_result: Called with the index and the result as each run finishes, and awaited
                if it is async.

        Raises:
            BatchError: `jobs` or `on_result` raised, the CLI disappeared, or the agent was closed.
                The runs that had started were finished first, and the exception has their results.
        """
        return await Batch(Runner(self), limit, schema, on_result).run(jobs)

    @overload
    async def run_best_of[T = Any](
        self,
        prompt: str,
        count: int = 3,
        key: Key[T] = None,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        **options: Unpack[RunOptions],
    ) -> RunResult[T]: ...
    @overload
    async def run_best_of[T = Any](
        self,
        prompt: str,
        count: int = 3,
        key: Key[T] = None,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        **options: Unpack[RunOptions],
    ) -> RunResult[T | None]: ...
    async def run_best_of(
        self,
        prompt: str,
        count: int = 3,
        key: Key[Any] = None,
        *,
        schema: Any = None,
        check: bool = True,
        **options: Unpack[RunOptions],
    ) -> RunResult[Any]:
        """Run `count` candidates at once, each in its own worktree, and return the best.

        Without `key`, the first that succeeds wins and the others are cancelled. With `key`, all
        finish and the successful one with the highest key wins. The result's `usage` and
        `partial_usage` cover every candidate. The options are `attachments`, `fork` and
        `initial_changes`.

        Raises:
            BatchError: `key` raised, or its values cannot be compared. The exception has the
                results of all candidates.
        """
        call = "Grok.run_best_of"
        return await run_best_of(Runner(self), call, prompt, count, key, schema, check, options)

    @overload
    def run_sync[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[T]: ...
    @overload
    def run_sync[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[T | None]: ...
    def run_sync(
        self,
        prompt: str,
        *,
        schema: Any = None,
        check: bool = True,
        on_event: OnEvent = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[Any]:
        """The blocking form of `run`. Callbacks run in another thread."""
        arguments = ("Grok.run_sync", prompt, schema, check, on_event, options)
        return call_blocking(partial(Runner(self).run, *arguments))

    @overload
    def stream_sync[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        **options: Unpack[RunOptions],
    ) -> SyncStream[T]: ...
    @overload
    def stream_sync[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        **options: Unpack[RunOptions],
    ) -> SyncStream[T | None]: ...
    def stream_sync(
        self, prompt: str, *, schema: Any = None, check: bool = True, **options: Unpack[RunOptions]
    ) -> SyncStream[Any]:
        """The blocking form of `stream`: a context manager and an iterator."""
        run = Runner(self).create_run(
            "Grok.stream_sync", prompt, schema, options, has_consumer=True
        )
        return SyncStream(Stream(run, check))

    def run_many_sync[T = Any](
        self,
        jobs: Iterable[str | Job],
        *,
        limit: int = 8,
        schema: SchemaOption[T] = None,
        on_result: OnResult[T | None] = None,
    ) -> list[RunResult[T | None]]:
        """The blocking form of `run_many`. `jobs` and `on_result` run in another thread."""
        return call_blocking(
            lambda: self.run_many(jobs, limit=limit, schema=schema, on_result=on_result)
        )

    @contextlib.asynccontextmanager
    async def connect(self, **changes: Any) -> AsyncIterator[Agent[Self]]:
        """Keep one CLI running for many runs: `async with grok.connect() as agent`.

        `changes` are settings, as for `replace`. Raises `ValueError` for one that needs the
        headless protocol.
        """
        grok = replace_settings("Grok.connect", self, changes)
        check_capabilities(grok, is_warm=True)
        async with connect_engine(ExecutionContext(grok)) as (engine, _):
            yield Agent(Runner(grok, engine))

    async def get_info(self) -> GrokInfo:
        """Return the CLI's version, login state and models. No model is called."""
        return await administration.get_info(ExecutionContext(self))

    async def capture(self, session_id: str | None) -> Snapshot:
        """Seal a session, with those of its subagents, for `resume=`, `fork=` or storage.

        Raises `SessionError` if it is missing, corrupt, or being written by a run.
        """
        return await administration.capture_session(self._resolve_store_context(), session_id)

    async def delete_session(self, session_id: str) -> None:
        """Delete a session from this machine, with its subagents' sessions and its prompts.

        Raises `SessionError` if it is missing, or in use by a run or a conversation.
        """
        await administration.delete_session(self._resolve_store_context(), session_id)

    async def sessions(self) -> list[SessionInfo]:
        """Return the sessions of this workspace, newest first."""
        return await administration.list_sessions(self._resolve_store_context())

    def _resolve_store_context(self) -> ExecutionContext:
        return ExecutionContext(self, needs_cwd=False)
