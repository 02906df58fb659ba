"""Several candidates for one prompt, each in its own worktree."""

import logging
from collections.abc import Callable
from typing import Any

import anyio
from msgspec.structs import replace

from .._engines.callbacks import invoke_callback
from .._protocol.validation import check_callback
from .._types.arguments import check_positive, check_type
from .._types.result import BatchError, RunResult
from .._types.usage import Usage, add_known_usage
from .options import RunOptions, check_keywords
from .run import Run
from .runner import Runner, check_result

type Key[T] = Callable[[RunResult[T]], Any] | None

_log = logging.getLogger("grokstream")


async def run_best_of(
    runner: Runner,
    call: str,
    prompt: str,
    count: int,
    key: Key[Any],
    schema: Any,
    check: bool,
    options: RunOptions,
) -> RunResult:
    check_type("count", count, int, "an int")
    check_positive("count", count, int)
    check_callback("key", key)
    check_keywords(call, options, {"attachments", "fork", "initial_changes"})
    if not isinstance(attachments := options.get("attachments", ()), str):
        options["attachments"] = list(attachments)
    runner = runner.replace(call, {"worktree": True})
    runs = [
        runner.create_run(call, prompt, schema, options, has_consumer=False) for _ in range(count)
    ]
    results: list[RunResult] = []  # In the order in which they finish.
    faults: list[Exception] = []

    async def finish_candidate(run: Run) -> None:
        try:
            results.append(result := await run.finish())
        except Exception as fault:
            faults.append(fault)
        else:
            for other in runs if result.ok and key is None else ():
                other.interrupt()

    async with anyio.create_task_group() as group:
        for run in runs:
            group.start_soon(finish_candidate, run)
    if not results:
        raise faults[0]
    for error in faults:
        _log.warning("A candidate of %s could not start: %r", call, error)
    best = await _select_result(results, key)
    partial_usage = add_known_usage(result.partial_usage for result in results)
    return check_result(
        replace(best, usage=Usage.total(results), partial_usage=partial_usage), check
    )


async def _select_result(results: list[RunResult], key: Key[Any]) -> RunResult:
    successes = [result for result in results if result.ok]
    if not successes:  # One that reached the check tells the most.
        return max(results, key=lambda result: result.verification is not None)
    if key is None:
        return successes[0]
    try:
        scores = [await invoke_callback(key, result) for result in successes]
        return successes[scores.index(max(scores))]
    except Exception as fault:
        raise BatchError(f"`key` could not rank the candidates: {fault!r}", results) from fault
