"""Many runs at once."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import anyio

from .._engines.base import ClosedError
from .._protocol.records import Outcome
from .._protocol.reducer import create_failed_result
from .._protocol.schema import Schema
from .._protocol.validation import check_callback
from .._sessions.snapshot import Snapshot
from .._types.arguments import check_positive
from .._types.budget import find_budget_error
from .._types.errors import GrokNotFound
from .._types.events import Error
from .._types.result import BatchError, RunResult
from .._types.settings import SecretMapping
from .options import Attachments, RunOptions, check_session_settings
from .runner import Runner

type OnResult[T] = Callable[[int, RunResult[T]], object] | None


@dataclass(frozen=True, init=False)
class Job:
    """A prompt for `run_many`, with options and settings of its own.

    Args:
        cwd: Its workspace.
        attachments: As for `run`.
        fork: A session to branch from.
        settings: Any per-session settings, such as `model` or `permissions`.
    """

    prompt: str
    cwd: str | os.PathLike[str] | None
    attachments: Attachments
    fork: Snapshot | None
    settings: Mapping[str, Any] = field(hash=False)

    def __init__(
        self,
        prompt: str,
        cwd: str | os.PathLike[str] | None = None,
        *,
        attachments: Attachments = (),
        fork: Snapshot | None = None,
        **settings: Any,
    ) -> None:
        check_session_settings("Job", settings)
        if not isinstance(attachments, str) and isinstance(attachments, Iterable):
            attachments = tuple(attachments)
        vars(self).update(prompt=prompt, cwd=cwd, attachments=attachments, fork=fork)
        vars(self).update(settings=SecretMapping(settings))


class Batch:
    """One call of `run_many`. After a fault it starts no more jobs, and finishes the others."""

    def __init__(self, runner: Runner, limit: int, schema: Any, on_result: OnResult[Any]) -> None:
        check_positive("limit", limit, int)
        check_callback("on_result", on_result)
        self._runner = runner
        self._schema = None if schema is None else Schema(schema)
        self._on_result = on_result
        self._slots = anyio.Semaphore(limit)
        self._results: dict[int, RunResult] = {}
        self._fault: Exception | None = None

    async def run(self, jobs: Iterable[str | Job]) -> list[RunResult]:
        if isinstance(jobs, (str, bytes, Job)):
            raise TypeError("`jobs` must be an iterable of prompts or Jobs, not a single one")
        iterator, budget = enumerate(jobs), self._runner.settings.budget
        async with anyio.create_task_group() as group:
            await self._slots.acquire()
            try:
                for index, job in iterator:
                    is_over_budget = budget and find_budget_error(budget)
                    group.start_soon(self._run_job, index, job)
                    await self._slots.acquire()
                    if self._fault or (is_over_budget and not isinstance(jobs, Sized)):
                        break  # An iterator can be endless.
            except Exception as fault:
                self._fault = self._fault or fault
        results = [self._results[index] for index in range(len(self._results))]
        if self._fault is None:
            return results
        if isinstance(self._fault, GrokNotFound) and not any(r.session_id or r.ok for r in results):
            raise self._fault
        message = f"The batch stopped after {len(results)} jobs: {self._fault!r}"
        raise BatchError(message, results) from self._fault

    async def _run_job(self, index: int, job: str | Job) -> None:
        try:
            result = await self._get_result(job if isinstance(job, Job) else Job(job))
        except Exception as fault:
            if isinstance(fault, (GrokNotFound, ClosedError)):  # Every later job would fail too.
                self._fault = self._fault or fault
            is_config = isinstance(fault, (TypeError, ValueError, GrokNotFound))
            error = Error(str(fault), "config" if is_config else "other")
            result = create_failed_result(Outcome(error=error))
        self._results[index] = result
        try:
            if self._on_result and isinstance(reply := self._on_result(index, result), Awaitable):
                await reply
        except Exception as fault:
            self._fault = self._fault or fault
        self._slots.release()

    async def _get_result(self, job: Job) -> RunResult:
        changes = job.settings if job.cwd is None else {**job.settings, "cwd": job.cwd}
        runner = self._runner.replace("Job", changes) if changes else self._runner
        if runner.settings.budget and (error := find_budget_error(runner.settings.budget)):
            return create_failed_result(Outcome(error=error))
        options = RunOptions(attachments=job.attachments, fork=job.fork)
        return await runner.run("Job", job.prompt, self._schema, False, None, options)
