"""What a user waits for on the real CLI: the first text, a run, a batch, and a new interpreter."""

import json
import shutil
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import anyio

from grokstream.testing import Scripted

from .harness import (
    CLI,
    call_in_subprocess,
    format_duration,
    format_speedup,
    measure_medians,
    print_table,
    sample_async,
    time_async,
    time_sync,
    write_script,
)

BARE_ARGV = [CLI, "-p", "Go", "--output-format", "streaming-json"]
JOB_COUNT = 32
RECORDER_SOURCE = f"""#!{sys.executable}
import json, os, shutil, sys
prompt_path = next(a for a in sys.argv if a.startswith("--prompt-file=")).partition("=")[2]
shutil.copytree(scratch := os.path.dirname(prompt_path), "scratch", symlinks=True)
with open("command.json", "w") as file:
    json.dump([sys.argv[1:], dict(os.environ), scratch], file)
os.execv("{CLI}", sys.argv)
"""
SYNC_PROGRAM = "from grokstream import Grok; print(Grok().run_sync('Go').answer)"


def run_with_model(function):
    with Scripted(lambda _: "Hello", executable=CLI) as kit:
        call_in_subprocess(function, kit.grok())


def run_command(grok, argv, **options):
    options = {"env": grok.env, "input": b"", "capture_output": True} | options
    subprocess.run(argv, cwd=grok.cwd, check=True, **options)


def time_bare_cli(grok):
    start_time = time.perf_counter()
    with subprocess.Popen(BARE_ARGV, cwd=grok.cwd, env=grok.env, stdout=subprocess.PIPE) as child:
        times = [time.perf_counter() for line in child.stdout if b'"type":"text"' in line]
    return times[0] - start_time, time.perf_counter() - start_time


async def time_stream(runner):
    start_time = time.perf_counter()
    times = [time.perf_counter() async for _ in runner.stream("Go")]
    return times[0] - start_time, time.perf_counter() - start_time


def time_sync_stream(grok):
    start_time = time.perf_counter()
    times = [time.perf_counter() for _ in grok.stream_sync("Go")]
    return times[0] - start_time, time.perf_counter() - start_time


async def time_warm_stream(grok, is_follow_up):
    async with grok.connect() as agent, agent.conversation() as conversation:
        await conversation.run("Go")
        return await time_stream(conversation if is_follow_up else agent)


def compare_first_text(grok):
    contenders = {
        "The bare CLI": [partial(time_bare_cli, grok)],
        "`grok.stream`": sample_async(time_stream, grok),
        "`grok.stream_sync`": [partial(time_sync_stream, grok)],
        "`grok.stream` over ACP": sample_async(time_stream, grok.replace(protocol="acp")),
        "`agent.stream`": sample_async(time_warm_stream, grok, False),
        "`conversation.stream`, second turn": sample_async(time_warm_stream, grok, True),
    }
    medians = measure_medians(contenders, 25)
    baseline = medians["The bare CLI"]
    rows = [
        [name, *map(format_speedup, baseline, times, strict=True)]
        for name, times in medians.items()
    ]
    print_table(["", "First text", "Whole run"], rows)


def compare_overhead(grok):
    recorder = write_script(grok.cwd, "recorder", RECORDER_SOURCE)
    anyio.run(grok.replace(executable=recorder).run, "Go")
    arguments, env, scratch = json.loads(Path(grok.cwd, "command.json").read_text())

    def run_recorded_command():
        argv = [CLI, *(word for word in arguments if not word.startswith("--session-id="))]
        run_command(grok, [*argv, f"--session-id={uuid.uuid4()}"], env=env)

    contenders = {
        "The bare CLI, with the same arguments and environment": time_sync(run_recorded_command),
        "`grok.run`": time_async(grok.run, "Go"),
        "`grok.run_sync`": time_sync(grok.run_sync, "Go"),
    }
    shutil.move(Path(grok.cwd, "scratch"), scratch)
    try:
        print_differences(measure_medians(contenders, 20))
    finally:
        shutil.rmtree(scratch)


async def run_batch(runner):
    results = await runner.run_many(["Go"] * JOB_COUNT)
    assert all(result.ok for result in results)


async def run_warm_batch(grok):
    async with grok.connect() as agent:
        await run_batch(agent)


def compare_batch(grok):
    xargs, jobs = ["xargs", "-P8", "-I{}", *BARE_ARGV], b"job\n" * JOB_COUNT
    contenders = {
        "`xargs -P8` on the bare CLI": time_sync(run_command, grok, xargs, input=jobs),
        "`grok.run_many`": time_async(run_batch, grok),
        "`agent.run_many`, with `connect`": time_async(run_warm_batch, grok),
    }
    medians = measure_medians(contenders, 30)
    baseline = next(iter(medians.values()))
    print_table(["", "Time"], [[name, format_speedup(baseline, t)] for name, t in medians.items()])


def compare_start_up(grok):
    commands = {
        "Python alone": ["-c", "pass"],
        "`from grokstream import Grok`": ["-c", "from grokstream import Grok"],
        "`import xg_agent_sdk`": ["-c", "import xg_agent_sdk"],
        "`import acp`": ["-c", "import acp"],
        "A program with one `run_sync`": ["-c", SYNC_PROGRAM],
        "`grokstream Go`": ["-m", "grokstream", "Go"],
    }
    contenders = {
        name: time_sync(run_command, grok, [sys.executable, *arguments])
        for name, arguments in commands.items()
    }
    print_differences(measure_medians(contenders, 10))


def print_differences(medians):
    baseline = next(iter(medians.values()))
    rows = [[name, *map(format_duration, (t, t - baseline))] for name, t in medians.items()]
    print_table(["", "Time", "Added"], rows)


measure_first_text = partial(run_with_model, compare_first_text)
measure_overhead = partial(run_with_model, compare_overhead)
measure_batch = partial(run_with_model, compare_batch)
measure_start_up = partial(run_with_model, compare_start_up)
