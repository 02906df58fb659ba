"""Creates runs. `Grok` and `Agent` each have a `Runner`, and differ only in its engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._engines.base import Engine
from .._engines.capabilities import check_capabilities, select_engine
from .._process.context import ExecutionContext
from .._protocol import failures
from .._protocol.validation import check_callback
from .._sessions.session import Session
from .._types.result import RunResult
from .._types.settings import Settings
from .options import OnEvent, RunOptions, check_keywords, replace_settings
from .request import build_turn_request, check_initial_changes
from .run import Run, TurnRun
lazy from .._engines.acp.engine import AcpEngine
lazy from .._engines.headless import HeadlessEngine
lazy from .workflow import WorkflowRun
lazy from .workspace import open_workspace


@dataclass(frozen=True)
class Runner:
    """Without a `warm_engine`, each run starts the engine that its settings need."""

    settings: Settings
    warm_engine: Engine | None = None

    def replace(self, call: str, changes: Mapping[str, Any]) -> Runner:
        settings = replace_settings(call, self.settings, changes)
        check_capabilities(settings, is_warm=self.warm_engine is not None)
        return Runner(settings, self.warm_engine)

    def create_run(
        self, call: str, prompt: str, schema: Any, options: RunOptions, *, has_consumer: bool
    ) -> Run:
        """Validate everything that can be, and start nothing."""
        check_keywords(call, options, RunOptions.__optional_keys__)
        check_initial_changes(self.settings, initial_changes := options.get("initial_changes"))
        context = ExecutionContext(self.settings)
        request = build_turn_request(context, prompt, schema, options, has_consumer=has_consumer)
        session = Session(context, options.get("resume"), options.get("fork"))
        engine = self.warm_engine or _create_engine(context)
        activity = options.get("activity", False)
        if self.settings.worktree or self.settings.verify is not None:
            workspace = partial(open_workspace, engine, session, initial_changes)
            return WorkflowRun(session, request, activity, workspace)
        turn = engine.create_session(session).create_turn(request)
        return TurnRun(session, request, activity, turn)

    async def run(
        self,
        call: str,
        prompt: str,
        schema: Any,
        check: bool,
        on_event: OnEvent,
        options: RunOptions,
    ) -> RunResult:
        run = self.create_run(call, prompt, schema, options, has_consumer=on_event is not None)
        return await finish_run(run, check, on_event)


async def finish_run(run: Run, check: bool, on_event: OnEvent) -> RunResult:
    check_callback("on_event", on_event)
    return check_result(await run.finish(on_event), check)


def check_result(result: RunResult, check: bool) -> RunResult:
    if check and not result.ok:
        raise failures.create_run_error(result)
    return result


def _create_engine(context: ExecutionContext) -> Engine:
    context.find_executable()
    return HeadlessEngine() if select_engine(context) == "headless" else AcpEngine()
