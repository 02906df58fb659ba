"""Side-by-side measurement, stand-in CLIs and table output.

A contender is a list of samplers, one for each event loop that it supports. A sampler takes no
arguments, and returns a measurement or a tuple of measurements.
"""

import gc
import json
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anyio

from grokstream import Grok

ROOT = Path(__file__).parent.parent
CLI = ROOT / ".cache/grok/1.0.41/bin/grok"
BACKENDS = ("asyncio", "trio")
END_LINE = b'{"type":"end","stopReason":"end_turn","sessionId":"0b7c1a52"}\n'
WORDS = [f" {word}" for word in (ROOT / "LICENSE").read_text().split()]
MIN_ROUND_COUNT = 3


def measure_medians(contenders, duration):
    """Return each contender's median, from the event loop on which it is highest.

    Each round calls every sampler once, in random order. Rounds repeat for `duration` seconds.
    """
    samples = {sampler: [] for samplers in contenders.values() for sampler in samplers}
    deadline, round_count = time.monotonic() + duration, 0
    while round_count < MIN_ROUND_COUNT or time.monotonic() < deadline:
        round_count += 1
        for sampler in random.sample(list(samples), len(samples)):
            gc.collect()
            samples[sampler].append(sampler())
    return {
        name: _aggregate(max, [_aggregate(statistics.median, samples[s]) for s in samplers])
        for name, samplers in contenders.items()
    }


def _aggregate(function, values):
    is_tuple = isinstance(values[0], tuple)
    return tuple(map(function, zip(*values, strict=True))) if is_tuple else function(values)


def sample_async(function, *args, backends=BACKENDS):
    """Return a contender whose measurement is the result of `await function(*args)`."""
    return [partial(anyio.run, function, *args, backend=backend) for backend in backends]


def time_async(function, *args, backends=BACKENDS):
    """Return a contender that times `await function(*args)`, without the event loop's start."""
    return sample_async(measure_time, partial(function, *args), backends=backends)


def time_sync(function, *args, **kwargs):
    def measure_call():
        start_time = time.perf_counter()
        function(*args, **kwargs)
        return time.perf_counter() - start_time

    return [measure_call]


async def measure_time(function, clock=time.perf_counter):
    start_time = clock()
    await function()
    return clock() - start_time


async def measure_time_and_stall(function):
    """Also return the longest time by which a timer of 1 ms fires late during `function`."""
    stalls = [0]

    async def record_stalls():
        while True:
            stalls.append(await measure_time(partial(anyio.sleep, 0.001)) - 0.001)

    async with anyio.create_task_group() as group:
        group.start_soon(record_stalls)
        duration = await measure_time(function)
        await anyio.sleep(0.002)  # The timer must fire after a stall at the end too.
        group.cancel_scope.cancel()
    return duration, max(stalls)


def call_in_subprocess(function, *args):
    """The scripted model stays in this process, so it shares no GIL or CPU clock with a host."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def write_script(directory, name, source):
    path = Path(directory, name)
    path.write_text(source)
    path.chmod(0o755)
    return str(path)


def create_player(directory, data):
    """Return the path of a stand-in CLI that prints `data` as fast as it is read."""
    Path(directory, "stream").write_bytes(data)
    return write_script(directory, "player", f"#!/bin/sh\nexec cat {directory}/stream\n")


def create_grok(executable):
    directory = str(Path(executable).parent)
    return Grok(executable=executable, cwd=directory, env={"GROK_HOME": directory})


def generate_deltas(count, words=WORDS, line_type="text"):
    encode = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))
    lines = [encode({"type": line_type, "data": word}).encode() + b"\n" for word in words]
    return random.Random(0).choices(lines, k=count)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def format_duration(seconds):
    return f"{seconds * 1000:,.{0 if abs(seconds) >= 0.1 else 1}f} ms"


def format_speedup(baseline, seconds):
    return f"{format_duration(seconds)} ({baseline / seconds:.1f}x)"
