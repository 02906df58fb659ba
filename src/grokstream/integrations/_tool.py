"""The framework-independent part of `grok_tool`."""

import weakref
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import anyio
import msgspec
lazy from pydantic_core import to_jsonable_python

from grokstream import (
    Agent,
    Conversation,
    Event,
    Grok,
    RunResult,
    SessionError,
    Stream,
    ToolCall,
    ToolResult,
)

from ._shared import Checkpoint, OnResult, invoke_optional, merge_deltas

type Runner = Grok | Agent[Grok] | Conversation
type RecordUsage = Callable[[RunResult[Any]], Awaitable[None]]
type OnEvent = Callable[[Event], object] | None

DEFAULT_NAME = "grok_build"
DEFAULT_DESCRIPTION = (
    "Delegate a task to Grok Build, a coding agent that works in the project's workspace. "
    "It does not see this conversation, so give it all the context that it needs. "
    "It returns its final answer."
)


@dataclass
class ToolSession:
    """The session that the calls of one agent run share. They use it one at a time."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    checkpoint: Checkpoint | None = None


@dataclass
class Delegate:
    """Runs the prompts of another agent's model.

    Attributes:
        error_type: The exception with which the framework reports a failed tool to its model.
    """

    runner: Runner
    error_type: Callable[[str], Exception]
    schema: Any
    persist_session: bool
    on_result: OnResult
    _sessions: dict[Hashable, ToolSession] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.runner, Grok | Agent | Conversation):
            raise TypeError(
                "`grok_tool` needs a Grok, a warm agent or a conversation, not "
                f"{type(self.runner).__name__}"
            )

    def extend_description(self, description: str) -> str:
        note = " Each call continues the session of your previous call."
        return description + note if self.persist_session else description

    def get_session(self, run_object: object, run_id: str | None = None) -> ToolSession:
        """Return an agent run's session, which is kept until `run_object` is garbage-collected."""
        if not self.persist_session or run_object is None:
            return ToolSession()
        if (key := (id(run_object), run_id)) not in self._sessions:
            self._sessions[key] = ToolSession()
            weakref.finalize(run_object, self._sessions.pop, key)
        return self._sessions[key]

    async def run_prompt(
        self, prompt: str, session: ToolSession, record_usage: RecordUsage, on_event: OnEvent
    ) -> str:
        """Return the tool's output, or raise `error_type` if the run fails."""
        edits = _EditTracker()
        async with session.lock:
            stream = await self._create_stream(prompt, session)
            try:
                async with stream:
                    async for first_event in stream:
                        for event in merge_deltas([first_event, *stream.arrived()]):
                            edits.add_event(event)
                            await invoke_optional(on_event, event)
            finally:  # A failed or cancelled run has usage and changes too.
                result = stream.result
                session.checkpoint = Checkpoint.from_result(result) or session.checkpoint
                await record_usage(result)
                await invoke_optional(self.on_result, result)
        report = _build_report(result, edits.paths)
        if result.error:
            message = f"Grok Build failed ({result.error.kind}): {result.error.message}"
            raise self.error_type(f"{message}\n{_encode_json(report)}" if report else message)
        answer = result.answer if self.schema is None else result.value
        if report:
            return _encode_json({"answer": answer, **report})
        return result.answer if self.schema is None else _encode_json(answer)

    async def _create_stream(self, prompt: str, session: ToolSession) -> Stream[Any]:
        runner, checkpoint = self.runner, session.checkpoint
        options = {"schema": self.schema, "check": False, "activity": True, "merge_text": True}
        if checkpoint and not isinstance(runner, Conversation):
            try:
                grok = runner if isinstance(runner, Grok) else runner.grok
                options |= await checkpoint.load_options(grok)
            except SessionError as error:
                session.checkpoint = None
                message = f"The session cannot continue, so the next call starts a new one: {error}"
                raise self.error_type(message) from error
        try:
            stream: Stream[Any] = runner.stream(prompt, **options)
        except ValueError as error:
            # This starts nothing. It raises again if the cause is the configuration, not `prompt`.
            runner.stream("A valid prompt", **options)
            raise self.error_type(str(error)) from error
        return stream


class _EditTracker:
    """Collects the paths that the agent's file tools have changed."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self._path_by_call_id: dict[str, str] = {}

    def add_event(self, event: Event) -> None:
        match event:
            case ToolCall(kind="write" | "edit", input={"file_path": str(path)}):
                self._path_by_call_id[event.id] = path
            case ToolResult(failed=False) if event.id in self._path_by_call_id:
                self.paths.append(self._path_by_call_id.pop(event.id))


def _build_report(result: RunResult[Any], edited_paths: list[str]) -> dict[str, Any]:
    """Describe the run's effects. Only a worktree reveals the files that commands changed."""
    report: dict[str, Any] = {}
    if result.changes:
        files = result.changes.files
        report["changed_files"] = {file.path: file.status for file in files} | {
            file.path: f"renamed from {file.old_path}" for file in files if file.old_path
        }
        report["applied_to_workspace"] = False
    elif edited_paths:
        report["changed_files"] = dict.fromkeys(edited_paths, "edited")
    if result.verification:
        report["verification"] = msgspec.structs.asdict(result.verification)
    return report


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=lambda other: to_jsonable_python(other)).decode()
