"""The warm agent: its CPU time and delay beside the official ACP SDK's, its memory and history."""

import contextlib
import statistics
import sys
import tempfile
import time
from functools import partial

import acp
import anyio
import psutil

from grokstream import Text
from grokstream.testing import Reply, Scripted

from .harness import (
    CLI,
    call_in_subprocess,
    create_grok,
    format_duration,
    format_speedup,
    measure_medians,
    measure_time,
    measure_time_and_stall,
    print_table,
    sample_async,
    write_script,
)

# The number of concurrent turns, the deltas of each, and the seconds between two deltas.
WORKLOADS = {
    "20,000 deltas at full speed": (1, 20_000, 0),
    "64 turns at once, 100 deltas each at 50 a second": (64, 100, 0.02),
    "100 deltas at 100 a second": (1, 100, 0.01),
}
# An ACP agent whose prompt is a delta count and an interval. Each delta is the time of its write.
TIMESTAMP_AGENT_SOURCE = f"""#!{sys.executable} -IS
import json, sys, time
def send(**message):
    print(json.dumps(dict(jsonrpc="2.0", **message)), flush=True)
for request in map(json.loads, sys.stdin):
    params = request["params"]
    if request["method"] == "session/prompt":
        count, interval = params["prompt"][0]["text"].split()
        for _ in range(int(count)):
            time.sleep(float(interval))
            content = dict(type="text", text=str(time.monotonic()))
            update = dict(sessionUpdate="agent_message_chunk", content=content)
            meta = dict(streamStartMs=1)
            send(method="session/update", params=dict(
                sessionId=params["sessionId"], update=update, _meta=meta))
    if "id" in request:
        send(id=request["id"], result=dict(protocolVersion=1, sessionId="1", stopReason="end_turn"))
"""


def create_reply(request):
    delta_count, interval = request.prompt.split()
    return Reply([" word"] * int(delta_count), delay=float(interval))


class SdkClient:
    def __init__(self, on_text):
        self._on_text = on_text

    async def session_update(self, session_id, update, **_):
        if update.session_update == "agent_message_chunk":
            self._on_text(update.content.text)

    async def ext_notification(self, method, params):
        pass


@contextlib.asynccontextmanager
async def connect_sdk(grok, on_text):
    """Yield a function that runs a prompt in a new session, and passes each delta to `on_text`."""

    async def run_turn(prompt):
        session_id = (await connection.new_session(cwd=str(grok.cwd))).session_id
        blocks = [{"type": "text", "text": prompt}]
        await connection.prompt(session_id=session_id, prompt=blocks, verbatim=True)
        await connection.close_session(session_id=session_id)

    argv = [str(grok.executable), "agent", "--no-leader", "stdio"]
    spawn = acp.spawn_agent_process(SdkClient(on_text), *argv, env=grok.env, cwd=grok.cwd)
    async with spawn as (connection, process):
        await connection.initialize(protocol_version=1)
        yield run_turn
        process.terminate()  # The CLI takes 2 s to exit on EOF.


@contextlib.asynccontextmanager
async def connect_grokstream(grok, on_text, is_conversation=False):
    """As `connect_sdk`."""

    async def run_turn(prompt):
        session = agent.conversation() if is_conversation else contextlib.nullcontext(agent)
        async with session as runner:
            async for event in runner.stream(prompt):
                if type(event) is Text:
                    on_text(event.text)

    async with grok.connect() as agent:
        yield run_turn


async def measure_turn_cpu(connect, grok, turn_count, delta_count, interval):
    async def run_turns():
        async with anyio.create_task_group() as group:
            for _ in range(turn_count):
                group.start_soon(run_turn, f"{delta_count} {interval}")

    texts = []
    async with connect(grok, texts.append) as run_turn:
        await run_turn("1 0")
        cpu_time = await measure_time(run_turns, time.process_time)
    assert "".join(texts) == " word" * (turn_count * delta_count + 1)
    return cpu_time


def compare_host_cpu(grok):
    connectors = {
        "`agent.stream`": connect_grokstream,
        "`conversation.stream`": partial(connect_grokstream, is_conversation=True),
    }
    rows = {name: [name] for name in ("The ACP SDK", *connectors)}
    for workload in WORKLOADS.values():
        sample = partial(sample_async, measure_turn_cpu)
        contenders = {name: sample(c, grok, *workload) for name, c in connectors.items()}
        contenders["The ACP SDK"] = sample(connect_sdk, grok, *workload, backends=["asyncio"])
        medians = measure_medians(contenders, 10)
        for name, row in rows.items():
            row.append(format_speedup(medians["The ACP SDK"], medians[name]))
    print_table(["", *WORKLOADS], rows.values())


def measure_host_cpu():
    with Scripted(create_reply, executable=CLI) as kit:
        call_in_subprocess(compare_host_cpu, kit.grok())


async def measure_delays(connect, grok, prompt):
    delays = []
    async with connect(grok, lambda text: delays.append(time.monotonic() - float(text))) as run:
        await run(prompt)
    percentiles = statistics.quantiles(delays, n=100)
    return percentiles[49], percentiles[98]


def measure_delta_delay():
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        grok = create_grok(write_script(directory, "agent", TIMESTAMP_AGENT_SOURCE))
        for interval in (0.01, 0.0002):
            arguments = (grok, f"{round(0.5 / interval)} {interval}")
            contenders = {
                "sdk": sample_async(measure_delays, connect_sdk, *arguments, backends=["asyncio"]),
                "own": sample_async(measure_delays, connect_grokstream, *arguments),
            }
            medians = measure_medians(contenders, 6).values()
            cells = (", ".join(map(format_duration, delays)) for delays in medians)
            rows.append([format_duration(interval), *cells])
    print_table(["Interval between deltas", "The ACP SDK", "`agent.stream`"], rows)


async def measure_batch_memory(kit, is_warm, run_count=32):
    kit.requests.clear()
    connect = kit.grok().connect() if is_warm else contextlib.nullcontext(kit.grok())
    async with connect as runner, anyio.create_task_group() as group:
        group.start_soon(partial(runner.run_many, ["1 600"] * run_count, limit=run_count))
        with anyio.fail_after(120):
            while len(kit.requests) < run_count:
                await anyio.sleep(0.1)
        processes = psutil.Process().children(recursive=True)
        size = sum(process.memory_full_info().pss for process in processes)
        group.cancel_scope.cancel()
    return f"{size / 1e6:,.0f} MB"


def measure_memory():
    with Scripted(create_reply, executable=CLI) as kit:
        modes = {"`agent.run_many`": True, "`grok.run_many`": False}
        rows = [[name, anyio.run(measure_batch_memory, kit, mode)] for name, mode in modes.items()]
    print_table(["", "Memory"], rows)


async def measure_turn_with_history(grok, snapshot):
    host = psutil.Process()
    async with grok.connect() as agent, agent.conversation(fork=snapshot) as conversation:
        await conversation.run("100")
        read_size = host.io_counters().read_chars
        turn = await measure_time_and_stall(partial(conversation.run, "100"))
        read_size = host.io_counters().read_chars - read_size
        return *turn, await measure_time(conversation.capture), read_size


async def create_history(grok, turn_count, reply_size):
    async with grok.connect() as agent, agent.conversation() as conversation:
        for _ in range(turn_count):
            await conversation.run(str(reply_size))
        return await conversation.capture()


def compare_history(grok):
    rows = []
    for name, reply_size in (("40 kB", 10_000), ("40 MB", 10_000_000)):
        snapshot = anyio.run(create_history, grok, 4, reply_size)
        contenders = {name: sample_async(measure_turn_with_history, grok, snapshot)}
        *times, read_size = measure_medians(contenders, 5)[name]
        rows.append([name, *map(format_duration, times), f"{read_size / 1000:,.0f} kB"])
    header = ["History", "Turn", "Longest event loop stall", "`capture`", "Read during the turn"]
    print_table(header, rows)


def measure_history():
    def create_long_reply(request):
        kit.requests.clear()  # Each request has the whole history.
        return Reply(["word " * (int(request.prompt) // 100)] * 20)

    with Scripted(create_long_reply, executable=CLI) as kit:
        config = kit.home / "config.toml"  # A larger context window prevents compaction.
        config.write_text(config.read_text().replace("= 256000", "= 100000000"))
        call_in_subprocess(compare_history, kit.grok())
