import contextvars
import gc
import signal
import subprocess
import sys
import threading

import anyio
import pytest

from grokstream import RunError, SessionId, Text
from tests.support import (
    ORPHAN_SCRIPT,
    SESSION,
    find_sleep_processes,
    list_children,
    wait_until_sync,
)


async def test_sync_calls_work_inside_a_running_loop(create_fake):
    grok = create_fake("print_text('a'); print_text('b'); print_end()")
    assert grok.run_sync("Go").text == "ab"
    assert [result.text for result in grok.run_many_sync(["1", "2"])] == ["ab", "ab"]
    with grok.stream_sync("Go") as stream:
        assert list(stream) == [Text("a"), Text("b"), SessionId(SESSION)]
    assert stream.result.ok


def test_callbacks_see_the_context_of_the_caller(kit):
    kit.add("Done")
    tenant, seen = contextvars.ContextVar("tenant"), []
    tenant.set("a")
    kit.grok(protocol="acp").run_sync("Go", on_event=lambda _: seen.append(tenant.get()))
    assert set(seen) == {"a"}


def test_a_failure_raises_after_the_last_event(create_fake):
    events = []
    with pytest.raises(RunError, match="code 3"):
        for event in create_fake("print_text('a'); sys.exit(3)").stream_sync("Go"):
            events.append(event)
    assert events[0] == Text("a")
    assert events[1].kind == "other"


@pytest.mark.parametrize("how", ["exit", "drop"])
def test_leaving_a_stream_stops_the_run(create_fake, how):
    stream = create_fake("print_text('a'); time.sleep(60)").stream_sync("Go")
    assert next(stream) == Text("a")
    if how == "exit":
        with stream:
            pass
        assert stream.result.error.kind == "cancelled"
    del stream
    assert list_children() == []


def test_a_stream_that_is_collected_in_its_own_thread_stops_the_run(create_fake):
    async def collect_garbage(_):
        while cycles:
            await anyio.sleep(0.01)
        gc.collect()
        await anyio.sleep_forever()

    threads = set(threading.enumerate())
    cycles = [[create_fake("print_end()", verify=collect_garbage).stream_sync("Go")]]
    cycles[0][0].__enter__()
    cycles[0].append(cycles[0])
    cycles.clear()
    assert wait_until_sync(lambda: set(threading.enumerate()) <= threads)


HOST = """
import sys, grokstream
grok = grokstream.Grok(executable=sys.argv[1])
try:
    {call}
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
"""


@pytest.mark.parametrize(
    "call", ["grok.run_sync('Go')", "list(grok.stream_sync('Go'))", "grok.run_many_sync(['Go'])"]
)
def test_ctrl_c_ends_the_run(create_fake, sleep_marker, call):
    grok = create_fake(ORPHAN_SCRIPT + "wait")
    argv = [sys.executable, "-c", HOST.format(call=call), grok.executable]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env={**grok.env, "PATH": "/usr/bin:/bin"}, **options) as host:
        assert wait_until_sync(lambda: len(find_sleep_processes(sleep_marker)) == 5, 30)
        host.send_signal(signal.SIGINT)
        assert host.stdout.readline() == "interrupted\n"
        assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 1)
        host.communicate("\n")


def test_an_unclosed_stream_does_not_block_the_exit(create_fake):
    grok = create_fake("print_text('a'); time.sleep(60)")
    code = (
        "import sys, grokstream\nstream = grokstream.Grok(executable=sys.argv[1]).stream_sync('Go')"
    )
    argv = [sys.executable, "-c", f"{code}\nnext(stream)", grok.executable]
    host = subprocess.run(argv, env=dict(grok.env), capture_output=True, timeout=20)
    assert host.returncode == 0
    assert host.stderr == b""
