"""However a run ends, no process, descriptor or file outlives it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

from grokstream.testing import Call
from tests.support import (
    ORPHAN_SCRIPT,
    end,
    find_sleep_processes,
    list_children,
    wait_until,
    wait_until_sync,
)

HANGING_CLI = ORPHAN_SCRIPT + "wait"
UVLOOP = pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop")


@pytest.fixture(params=["asyncio", UVLOOP, "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def assert_no_processes(sleep_marker):
    """Asserts that every process exits within `timeout`, while the event loop is blocked."""

    def assert_exited(timeout=5):
        assert wait_until_sync(
            lambda: not find_sleep_processes(sleep_marker) and not list_children(), timeout
        )

    return assert_exited


@pytest.fixture
def wait_for_descendants(sleep_marker):
    return lambda: wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 5)


def skip_on_trio(backend):
    if backend == "trio":
        pytest.skip("this cancellation API exists only in asyncio")


async def test_normal_exit_kills_descendants(create_fake, sleep_marker):
    fd_count = psutil.Process().num_fds()
    result = await create_fake(f"{ORPHAN_SCRIPT}sleep 0.1; echo '{end()}'").run("Go")
    assert result.text == "started"
    assert result.exit_code == 0
    assert find_sleep_processes(sleep_marker) == []
    assert list_children() == []
    assert psutil.Process().num_fds() == fd_count


@pytest.mark.parametrize("statement", ["break", "raise"])
async def test_context_exit_kills_descendants(
    create_fake, wait_for_descendants, sleep_marker, statement
):
    with contextlib.suppress(KeyError):
        async with create_fake(HANGING_CLI).stream("Go") as events:
            async for _ in events:
                await wait_for_descendants()
                if statement == "raise":
                    raise KeyError
                break
    assert find_sleep_processes(sleep_marker) == []
    assert list_children() == []
    assert events.result.error.kind == "cancelled"
    assert events.result.text == "started"


@pytest.mark.parametrize("statement", ["break", "raise"])
async def test_unreferenced_stream_kills_descendants(
    create_fake, wait_for_descendants, assert_no_processes, statement
):
    fd_count = psutil.Process().num_fds()
    with contextlib.suppress(KeyError):
        async for _ in create_fake(HANGING_CLI).stream("Go"):
            await wait_for_descendants()
            if statement == "raise":
                raise KeyError
            break
    assert_no_processes()
    assert psutil.Process().num_fds() == fd_count


async def test_aclose_is_idempotent(create_fake, wait_for_descendants, sleep_marker):
    stream = create_fake(HANGING_CLI).stream("Go")
    await anext(stream)
    await wait_for_descendants()
    await stream.aclose()
    await stream.aclose()
    assert find_sleep_processes(sleep_marker) == []


async def test_exception_in_on_event_kills_descendants(create_fake, assert_no_processes):
    with pytest.raises(ZeroDivisionError):
        await create_fake(HANGING_CLI).run("Go", on_event=lambda _: 1 / 0)
    assert_no_processes(0)


@pytest.mark.parametrize("delay", [0, 0.003, 0.3])
async def test_cancel_scope_kills_descendants(create_fake, assert_no_processes, delay):
    with anyio.move_on_after(delay) as scope:
        await create_fake(HANGING_CLI).run("Go")
    assert scope.cancelled_caught
    assert_no_processes()


@pytest.mark.parametrize("delay", [0, 0.003, 0.3])
@pytest.mark.parametrize("cancel_count", [1, 5])
async def test_task_cancel_kills_descendants(
    create_fake, assert_no_processes, anyio_backend, delay, cancel_count
):
    skip_on_trio(anyio_backend)
    task = asyncio.ensure_future(create_fake(HANGING_CLI).run("Go"))
    await asyncio.sleep(delay)
    for _ in range(cancel_count):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_no_processes()


async def test_asyncio_timeouts_kill_descendants(create_fake, assert_no_processes, anyio_backend):
    skip_on_trio(anyio_backend)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(create_fake(HANGING_CLI).run("Go"), 0.2)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2), create_fake(HANGING_CLI).stream("Go") as events:
            async for _ in events:
                await asyncio.sleep(60)
    assert_no_processes()


@pytest.mark.parametrize(
    ("backend", "options"), [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
)
def test_loop_shutdown_closes_an_open_stream(create_fake, assert_no_processes, backend, options):
    stream = create_fake(HANGING_CLI).stream("Go")
    anyio.run(stream.__anext__, backend=backend, backend_options=options)
    assert_no_processes()


@pytest.mark.parametrize("setting", ["timeout", "idle_timeout"])
async def test_timeout_expires_while_the_loop_is_blocked(create_fake, sleep_marker, setting):
    async with create_fake(HANGING_CLI, **{setting: 0.7}).stream("Go", check=False) as events:
        assert wait_until_sync(lambda: find_sleep_processes(sleep_marker))
        assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker))
        *_, error = [event async for event in events]
    assert error.kind == "timeout"
    assert events.result.text == "started"
    assert events.result.exit_code is None


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(30): print_text('x' * 10_000)",
        "for _ in range(30): print_text('x' * 10); time.sleep(.06)",
    ],
    ids=["blocked", "slow"],
)
async def test_slow_consumer_does_not_trigger_idle_timeout(create_fake, body):
    async with create_fake(f"{body}\nprint_end()", idle_timeout=0.7).stream("Go") as events:
        await anyio.sleep(1.6)
        assert len([event async for event in events]) == 31


async def test_output_resets_idle_timeout(create_fake):
    grok = create_fake(
        "for _ in range(15): print_text('x'); time.sleep(.1)\nprint_end()", idle_timeout=0.7
    )
    assert (await grok.run("Go")).text == "x" * 15


async def test_processes_of_other_runs_are_not_signalled(create_fake, sleep_marker):
    with subprocess.Popen(["sleep", sleep_marker]) as unrelated:
        try:
            async with create_fake(HANGING_CLI).stream("Go"):
                async with create_fake(HANGING_CLI).stream("Go"):
                    await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 11)
                assert len(find_sleep_processes(sleep_marker)) == 6
            assert [found.pid for found in find_sleep_processes(sleep_marker)] == [unrelated.pid]
        finally:
            unrelated.kill()


async def test_deeply_nested_sessions_are_killed(create_fake, assert_no_processes):
    grok = create_fake("""
        for _ in range(60):
            if os.fork(): os.execvp("sleep", ["sleep", os.environ["MARK"]])
            os.setsid()
        print_text("deep"); time.sleep(60)
    """)
    async with grok.stream("Go") as events:
        await anext(events)
    assert_no_processes(0)


async def test_cli_is_killed_when_the_supervisor_is_killed(create_fake, assert_no_processes):
    grok = create_fake('#!/bin/sh\necho \'{"type":"text","data":"a"}\'; exec sleep $MARK')
    async with grok.stream("Go", check=False) as events:
        await anext(events)
        psutil.Process().children()[0].kill()
        assert "supervisor" in (await anext(events)).message
    assert_no_processes()


async def test_tools_of_the_real_cli_are_killed(kit, sleep_marker, run):
    daemon = f"env -i setsid sleep {sleep_marker} >/dev/null 2>&1 &"
    kit.add(Call.shell(daemon), "Done", Call.shell(f"{daemon} sleep {sleep_marker}"))
    grok = kit.grok(permissions="full")
    await run(grok)
    assert find_sleep_processes(sleep_marker) == []
    async with anyio.create_task_group() as group:
        group.start_soon(run, grok)
        await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 2)
        group.cancel_scope.cancel()
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker))


HOST = """
import anyio, os, sys, time
from grokstream import Grok

async def main():
    async for _ in Grok(executable=sys.argv[1]).stream("Go"):
        if not (pid := os.fork()):  # a fork that keeps every descriptor open
            os.closerange(0, 3); time.sleep(60); os._exit(0)
        print(pid, flush=True)

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signalled_host_leaves_no_process_or_file(
    create_fake, sleep_marker, tmp_path, backend, signal_number
):
    grok = create_fake(HANGING_CLI)
    argv = [sys.executable, "-W", "error::ResourceWarning", "-c", HOST, grok.executable, backend]
    env = {**os.environ, **grok.env, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        host_fork = psutil.Process(int(host.stdout.readline()))
        try:
            assert wait_until_sync(lambda: len(find_sleep_processes(sleep_marker)) == 5)
            time.sleep(0.05)
            host.send_signal(signal_number)
            assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker))
            assert wait_until_sync(lambda: not list(tmp_path.glob("grokstream-*")))
        finally:
            host_fork.kill()
            host.kill()
        assert b"ResourceWarning" not in host.stderr.read()


def test_run_outlives_the_thread_that_started_it(create_fake):
    stream = create_fake(
        "time.sleep(0.1); print_text('a'); time.sleep(0.3); print_text('b'); print_end()"
    ).stream("Go")
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        with ThreadPoolExecutor() as executor:
            executor.submit(loop.run_until_complete, anext(stream)).result()
        assert loop.run_until_complete(anext(stream)).text == "b"
        loop.run_until_complete(stream.aclose())
