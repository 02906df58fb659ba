"""The warm agent: many runs and conversations in one CLI."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, Unpack, overload

from .._process.context import ExecutionContext
from .._sessions.session import Session
from .._sessions.snapshot import Snapshot
from .._types.changes import Changes
from .._types.result import RunResult
from .batch import Batch, Job, OnResult
from .best_of import Key, run_best_of
from .conversation import Conversation, open_conversation
from .options import OnEvent, RunOptions, SchemaOption, check_session_settings
from .request import check_initial_changes
from .runner import Runner
from .stream import Stream
lazy from .workspace import open_workspace


class Agent[G = Any]:
    """A running CLI, from `Grok.connect`. Each run has a new session, and runs can overlap.

    If the CLI dies or stops responding, the runs in flight fail and the next run starts a new one.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def grok(self) -> G:
        """The `Grok` whose settings the runs have."""
        return self._runner.settings  # type: ignore[return-value]

    def replace(self, **changes: Any) -> Agent[G]:
        """Return an agent on the same CLI, with some per-session settings changed."""
        return Agent(self._replace_settings("Agent.replace", changes))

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
        """As `Grok.run`."""
        return await self._runner.run("Agent.run", prompt, schema, check, on_event, options)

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
        """As `Grok.stream`."""
        run = self._runner.create_run("Agent.stream", prompt, schema, options, has_consumer=True)
        return Stream(run, check)

    async def run_many[T = Any](
        self,
        jobs: Iterable[str | Job],
        *,
        limit: int = 8,
        schema: SchemaOption[T] = None,
        on_result: OnResult[T | None] = None,
    ) -> list[RunResult[T | None]]:
        """As `Grok.run_many`."""
        return await Batch(self._runner, limit, schema, on_result).run(jobs)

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
        """As `Grok.run_best_of`."""
        call = "Agent.run_best_of"
        return await run_best_of(self._runner, call, prompt, count, key, schema, check, options)

    @contextlib.asynccontextmanager
    async def conversation(
        self,
        *,
        resume: Snapshot | None = None,
        fork: Snapshot | None = None,
        initial_changes: Changes | None = None,
        **changes: Any,
    ) -> AsyncIterator[Conversation]:
        """Keep one session for several turns: a new one, or one that starts from a snapshot.

        `changes` are per-session settings, as for `replace`.
        """
        runner = self._replace_settings("Agent.conversation", changes)
        assert runner.warm_engine is not None
        check_initial_changes(runner.settings, initial_changes)
        session = Session(ExecutionContext(runner.settings), resume, fork)
        async with (
            open_workspace(runner.warm_engine, session, initial_changes) as workspace,
            open_conversation(session, workspace) as conversation,
        ):
            yield conversation

    def _replace_settings(self, call: str, changes: dict[str, Any]) -> Runner:
        check_session_settings(call, changes)
        return self._runner.replace(call, changes)
