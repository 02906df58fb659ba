"""Headless streams from a stand-in CLI that is faster than any reader."""

import asyncio
import json
import subprocess
import tempfile
from functools import partial

import anyio
import msgspec
import xg_agent_sdk

from grokstream import Text

from .harness import (
    END_LINE,
    ROOT,
    create_grok,
    create_player,
    format_duration,
    format_speedup,
    generate_deltas,
    measure_medians,
    print_table,
    time_async,
    time_sync,
)

LINE_COUNT = 300_000
CHINESE_WORDS = ["你好", "世界", "，", "代码", "仓库", "😀", "测试通过", "🚀 "]  # noqa: RUF001
PLAIN_LOOP, XG_SDK = "`readline` and `json.loads`", "xg-agent-sdk"


async def read_with_run(cli, **options):
    return (await create_grok(cli).run("Go", **options)).text


async def read_with_stream(cli, **options):
    async for _ in (stream := create_grok(cli).stream("Go", **options)):
        pass
    return stream.result.text


def read_with_sync_stream(cli):
    for _ in create_grok(cli).stream_sync("Go"):
        pass


async def read_with_xg_sdk(cli):
    options = xg_agent_sdk.XGAgentOptions(cli_path=cli)
    async for _ in xg_agent_sdk.query(prompt="Go", options=options):
        pass


async def read_with_plain_loop(cli):
    child = await asyncio.create_subprocess_exec(cli, stdout=subprocess.PIPE, limit=2**28)
    texts = []
    while line := await child.stdout.readline():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if record["type"] == "text":
            texts.append(record["data"])
    await child.wait()
    return "".join(texts)


class End(msgspec.Struct, tag="end"):
    pass


def read_with_decode_lines(cli):
    decode, partial_line = msgspec.json.Decoder(Text | End).decode_lines, b""
    with subprocess.Popen([cli], stdout=subprocess.PIPE, bufsize=0) as child:
        while data := child.stdout.read(65536):
            lines, _, partial_line = (partial_line + data).rpartition(b"\n")
            decode(lines)


def create_contenders(cli, lines):
    expected = anyio.run(read_with_plain_loop, cli)
    assert anyio.run(read_with_run, cli) == expected
    assert anyio.run(read_with_stream, cli) == expected
    contenders = {
        "`run`": time_async(read_with_run, cli),
        "`stream`": time_async(read_with_stream, cli),
        "`stream_sync`": time_sync(read_with_sync_stream, cli),
        "`stream(activity=True)`": time_async(partial(read_with_stream, activity=True), cli),
        PLAIN_LOOP: time_async(read_with_plain_loop, cli, backends=["asyncio"]),
    }
    if all(len(line) < 2**16 and line[:1] == b"{" for line in lines):  # Otherwise it hangs.
        contenders[XG_SDK] = time_async(read_with_xg_sdk, cli, backends=["asyncio"])
    return contenders


def measure_text_deltas():
    lines = generate_deltas(LINE_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        cli = create_player(directory, b"".join(lines) + END_LINE)
        contenders = {
            "`run_sync`": time_sync(create_grok(cli).run_sync, "Go"),
            "`run(on_event=...)`": time_async(partial(read_with_run, on_event=lambda _: None), cli),
            **create_contenders(cli, lines),
            "The floor": time_sync(read_with_decode_lines, cli),
        }
        medians = measure_medians(contenders, 15)
    peer_time, floor_time = min(medians[PLAIN_LOOP], medians[XG_SDK]), medians["The floor"]
    rows = [
        [name, format_speedup(peer_time, seconds), f"{seconds / floor_time:.1f}x"]
        for name, seconds in medians.items()
    ]
    print_table(["", "Time", "Multiple of the floor"], rows)


def generate_shapes():
    def replace_lines(step, line):
        lines = generate_deltas(LINE_COUNT)
        lines[::step] = [line] * len(lines[::step])
        return lines

    yield "CRLF", [line[:-1] + b"\r\n" for line in generate_deltas(LINE_COUNT)]
    yield "Chinese and emoji", generate_deltas(LINE_COUNT, CHINESE_WORDS)
    yield "One line in 100 is not JSON", replace_lines(100, b"warning: not JSON\n")
    yield "One line in 10 has an unknown type", replace_lines(10, b'{"type":"new","data":1}\n')
    yield "Thoughts", generate_deltas(LINE_COUNT, line_type="thought")
    recorded = (ROOT / "fixtures/streams/tools.jsonl").read_bytes().splitlines(keepends=True)[:-1]
    yield "Recorded thoughts and tool calls", recorded * (LINE_COUNT // len(recorded))
    yield "500 text lines of 150 kB", generate_deltas(500, ["def f(x):\n    return 1\n" * 6000])


def measure_stream_shapes():
    rows = []
    for name, lines in generate_shapes():
        with tempfile.TemporaryDirectory() as directory:
            cli = create_player(directory, b"".join(lines) + END_LINE)
            medians = measure_medians(create_contenders(cli, lines), 5)
        peer_time = min(medians.pop(peer) for peer in (PLAIN_LOOP, XG_SDK) if peer in medians)
        speedups = (f"{peer_time / seconds:.1f}x" for seconds in medians.values())
        rows.append([name, format_duration(peer_time), *speedups])
    print_table(["", "Fastest peer", *medians], rows)
