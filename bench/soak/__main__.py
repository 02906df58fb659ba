"""Run the soak in rounds. Each has its own event loop, scripted model and warm agent."""

import argparse
import gc
import itertools
import operator
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import anyio
import psutil

from grokstream.testing import Scripted

from . import leaks
from .driver import Driver
from .scenario import ORPHAN_COMMAND, Model, Run, create_scenario

_CLI_DIRECTORY = Path(__file__).parents[2] / ".cache" / "grok"
_CLI_VERSIONS = ("1.0.41", "1.0.5")
_EVENT_LOOPS = {
    "asyncio": ("asyncio", {}),
    "trio": ("trio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
}
_STAND_IN_SCRIPT = f'#!/bin/sh\n{ORPHAN_COMMAND}\necho "$SOAK_OUTPUT"\n$SOAK_LAST_COMMAND\n'
_TASKS_PER_CLI = 2
# The baseline follows one round on each event loop, which loads every module.
_MAX_BLOCK_GROWTH = 5000
_MAX_RSS_GROWTH = 30e6


async def run_round(kit, model, scenarios, concurrency, directory):
    """Return the faults and the number of runs by outcome."""
    await anyio.to_thread.run_sync(int)  # An event loop can open descriptors at its first use.
    grok, pending = kit.grok(env={"SOAK_OWNER": "agent"}), iter(scenarios)
    model.runs[0] = first_run = Run(0, "normal", False, replies=["The first answer."])
    snapshot = await grok.capture((await grok.run(first_run.prompt)).session_id)
    await anyio.sleep(0.2)
    baseline = leaks.list_resources(directory)

    async def run_pending():
        for scenario in pending:
            await driver.run_scenario(scenario)

    def list_agent_leaks():
        """An idle agent has at most two CLIs, and holds nothing of its finished runs."""
        gc.collect()
        names = leaks.list_processes(directory).values()
        tasks = leaks.list_background_tasks()[2 * _TASKS_PER_CLI :]
        return [
            *(f"process {name}" for name in names if name in ("sleep", "bwrap")),
            *(f"task {task.coro}" for task in tasks),
            *(f"the objects of run {index}" for index in driver.live_settings),
        ]

    def list_loop_leaks():
        tasks = [f"task {task.coro}" for task in leaks.list_background_tasks()]
        resources = leaks.list_resources(directory) - baseline
        return [*tasks, *resources, *leaks.list_workspace_leaks(kit)]

    async with grok.connect() as agent:
        driver = Driver(grok, agent, model, directory / "stand-in", snapshot)
        async with anyio.create_task_group() as group:
            for _ in range(concurrency):
                group.start_soon(run_pending)
        agent_leaks = await leaks.wait_for_release(list_agent_leaks)
    faults = driver.faults + [f"left in the agent: {leak}" for leak in agent_leaks]
    faults += [f"left: {leak}" for leak in await leaks.wait_for_release(list_loop_leaks)]
    return faults, driver.outcome_counts


def create_repository(workspace):
    (workspace / "tracked.txt").write_text("Tracked\n")
    (workspace / ".gitignore").write_text("*.out\n")
    identity = ("-c", "user.name=Soak", "-c", "user.email=soak@example.invalid")
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *arguments], cwd=workspace, check=True)


def run_soak(arguments, directory):
    """Print each fault, and then the mix of runs. Return the number of faults."""
    error_log, fault_count, memory_samples = leaks.ErrorLog(), 0, []
    mix = {name: Counter() for name in ("Loops", "Targets", "Endings", "Features", "Outcomes")}
    rounds = itertools.batched(range(1, arguments.runs + 1), arguments.round_size, strict=False)
    for round_index, batch in enumerate(rounds):
        if arguments.round not in (None, round_index):
            continue
        loop_name = list(_EVENT_LOOPS)[round_index % len(_EVENT_LOOPS)]
        version = _CLI_VERSIONS[round_index % len(_CLI_VERSIONS)]
        backend, options = _EVENT_LOOPS[loop_name]
        generator, indices = random.Random(f"{arguments.seed} {round_index}"), list(batch)
        scenarios, model, start_time = [], Model(), time.monotonic()
        while indices:
            scenarios.append(create_scenario(generator, indices, backend))
        with Scripted(model, executable=_CLI_DIRECTORY / version / "bin" / "grok") as kit:
            create_repository(kit.workspace)
            round_arguments = kit, model, scenarios, arguments.concurrency, directory
            faults, outcome_counts = anyio.run(
                run_round, *round_arguments, backend=backend, backend_options=options
            )
        mix["Loops"][f"{loop_name} with {version}"] += len(batch)
        mix["Outcomes"] += outcome_counts
        for scenario in scenarios:
            for run in scenario.runs:
                mix["Targets"][scenario.target] += 1
                mix["Endings"][run.ending] += 1
                mix["Features"].update(scenario.features if scenario.target != "stand-in" else ())
        del kit, model, scenarios, round_arguments
        gc.collect()
        memory_samples.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
        faults, error_log.messages = faults + error_log.messages, []
        fault_count += len(faults)
        print(
            f"Round {round_index} ({loop_name}, CLI {version}): {len(faults)} faults,",
            f"{time.monotonic() - start_time:.0f} s, {memory_samples[-1][0]} blocks,",
            f"{memory_samples[-1][1] / 1e6:.0f} MB",
            *(f"\n  {fault}" for fault in faults),
            flush=True,
        )
    if samples := memory_samples[len(_EVENT_LOOPS) :]:
        block_growth, rss_growth = map(operator.sub, samples[-1], samples[0], strict=True)
        print(f"Memory growth: {block_growth} blocks, {rss_growth / 1e6:.1f} MB")
        fault_count += block_growth > _MAX_BLOCK_GROWTH or rss_growth > _MAX_RSS_GROWTH
    for title, counts in mix.items():
        print(f"{title}:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    return fault_count


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--round-size", type=int, default=250, help="the runs in each round")
    parser.add_argument("--round", type=int, help="run only the round with this index")
    arguments, start_time = parser.parse_args(), time.monotonic()
    warnings.simplefilter("always")
    with tempfile.TemporaryDirectory(prefix="soak") as name:
        tempfile.tempdir = str(directory := Path(name).resolve())
        (directory / "stand-in").write_text(_STAND_IN_SCRIPT)
        (directory / "stand-in").chmod(0o755)
        fault_count = run_soak(arguments, directory)
    print(f"{fault_count} faults in {time.monotonic() - start_time:.0f} s")
    return fault_count > 0


sys.exit(main())
