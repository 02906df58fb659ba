"""Several turns in one session of a warm agent."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, Literal, Unpack, cast, overload

from .._engines.prompt import check_prompt
from .._process.tasks import wait_for_cleanup
from .._sessions.session import Session
from .._sessions.snapshot import Snapshot
from .._types.arguments import check_text, check_type
from .._types.errors import GrokError, SessionError
from .._types.result import RunResult
from .._types.sessions import ContextUsage
from .administration import capture_session
from .options import OnEvent, SchemaOption, TurnOptions, check_keywords
from .request import build_turn_request
from .run import Run
from .runner import finish_run
from .stream import Stream
lazy from .._engines.acp import controls
lazy from .._engines.acp.session import AcpSession
lazy from .workflow import WorkflowRun
lazy from .workspace import SessionWorkspace


class Conversation:
    """Turns in one session, from `Agent.conversation`. Turns that overlap run in order.

    `capture`, `set_model`, `compact` and `rewind` wait for the turns that were started before them.
    """

    def __init__(self, session: Session, workspace: SessionWorkspace) -> None:
        self._session = session
        self._workspace = workspace
        self._acp_session = cast("AcpSession", workspace.engine_session)
        self._acp_session.router.is_steerable = True
        self._runs: list[WorkflowRun] = []  # The one in progress, then those that wait.
        self._is_closed = False

    @property
    def session_id(self) -> str:
        """The session, known before the first turn."""
        return self._session.id

    @overload
    async def run[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        on_event: OnEvent = None,
        **options: Unpack[TurnOptions],
    ) -> RunResult[T]: ...
    @overload
    async def run[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        on_event: OnEvent = None,
        **options: Unpack[TurnOptions],
    ) -> RunResult[T | None]: ...
    async def run(
        self,
        prompt: str,
        *,
        schema: Any = None,
        check: bool = True,
        on_event: OnEvent = None,
        **options: Unpack[TurnOptions],
    ) -> RunResult[Any]:
        """As `Grok.run`, in this session."""
        run = self._create_run("Conversation.run", prompt, schema, options, on_event is not None)
        return await finish_run(run, check, on_event)

    @overload
    def stream[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: Literal[True] = True,
        **options: Unpack[TurnOptions],
    ) -> Stream[T]: ...
    @overload
    def stream[T = Any](
        self,
        prompt: str,
        *,
        schema: SchemaOption[T] = None,
        check: bool,
        **options: Unpack[TurnOptions],
    ) -> Stream[T | None]: ...
    def stream(
        self, prompt: str, *, schema: Any = None, check: bool = True, **options: Unpack[TurnOptions]
    ) -> Stream[Any]:
        """As `Grok.stream`, in this session."""
        return Stream(self._create_run("Conversation.stream", prompt, schema, options, True), check)

    async def steer(self, text: str) -> None:
        """Add `text` to the running turn. Raises `GrokError` if there is none."""
        check_prompt(text)
        turn = await run.wait_for_turn() if (run := self._find_current_run()) else None
        await controls.steer(self._acp_session, turn, text)

    async def interrupt(self) -> None:
        """Stop the running turn, if any. It ends with its partial result, as `cancelled`."""
        if run := self._find_current_run():
            run.interrupt()
            await run.wait_stopped()

    async def set_model(self, model: str, effort: str | None = None) -> None:
        """Select the model of later turns. Raises `ValueError` for an unknown model or effort."""
        check_text("model", model)
        check_type("effort", effort, str | None, "a str")
        async with self._wait_in_queue():
            await controls.set_model(self._acp_session, model, effort)

    async def compact(self) -> None:
        """Replace the history with a summary. No `Usage` counts that model request."""
        async with self._wait_in_queue():
            await controls.compact(self._acp_session)

    async def get_context_usage(self) -> ContextUsage:
        """Return how much of the model's context window the conversation uses."""
        return await controls.get_context_usage(self._acp_session)

    async def rewind(self, turn_index: int, files: bool = False) -> None:
        """Return to the state before the turn with this index, counted from 0.

        With `files=True` the edits of the agent's file tools are undone too. If someone else has
        changed those files since, this raises `SessionError` and changes nothing.
        """
        check_type("turn_index", turn_index, int, "an int")
        async with self._wait_in_queue():
            await controls.rewind(self._acp_session, turn_index, files)

    async def capture(self) -> Snapshot:
        """Seal the conversation so far."""
        # An interrupted turn can report its result before the CLI has stopped writing.
        async with self._workspace.queue, self._acp_session.turn_lock:
            return await capture_session(self._session.context, self.session_id)

    def _find_current_run(self) -> WorkflowRun | None:
        """A run that its caller has closed or cancelled stays in `_runs` until it has stopped."""
        return next((run for run in self._runs if run.result is None), None)

    def _create_run(
        self, call: str, prompt: str, schema: Any, options: TurnOptions, has_consumer: bool
    ) -> Run:
        if {"resume", "fork"} & {name for name, value in options.items() if value is not None}:
            raise SessionError("Give `resume=` or `fork=` to `conversation()`, not to its turns")
        check_keywords(call, options, {*TurnOptions.__optional_keys__, "resume", "fork"})
        context, activity = self._session.context, options.get("activity", False)
        request = build_turn_request(context, prompt, schema, options, has_consumer=has_consumer)

        @contextlib.asynccontextmanager
        async def use_workspace() -> AsyncIterator[SessionWorkspace]:
            self._runs.append(run)
            try:
                async with self._wait_in_queue():
                    yield self._workspace
            finally:
                self._runs.remove(run)

        run = WorkflowRun(self._session, request, activity, use_workspace, is_conversation=True)
        return run

    @contextlib.asynccontextmanager
    async def _wait_in_queue(self) -> AsyncIterator[None]:
        async with self._workspace.queue:
            if self._is_closed:
                raise GrokError("The conversation has been closed")
            yield

    async def _stop_runs(self) -> None:
        self._is_closed = True
        for run in (runs := list(self._runs)):
            run.interrupt()
        for run in runs:
            await wait_for_cleanup(run.wait_stopped)


@contextlib.asynccontextmanager
async def open_conversation(
    session: Session, workspace: SessionWorkspace
) -> AsyncIterator[Conversation]:
    conversation = Conversation(session, workspace)
    try:
        yield conversation
    finally:
        await conversation._stop_runs()
