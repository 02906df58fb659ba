import asyncio
import contextvars
import sys
import threading

import anyio
import pytest

from grokstream._engines.callbacks import invoke_callback

TENANT = contextvars.ContextVar("tenant")


def exit_sync():
    sys.exit(2)


async def exit_async():
    await anyio.sleep(0)
    sys.exit(2)


async def exit_in_task_group():
    async with anyio.create_task_group():
        sys.exit(2)


@pytest.mark.parametrize("callback", [exit_sync, exit_async, exit_in_task_group])
async def test_system_exit_becomes_a_runtime_error(callback):
    with pytest.raises(RuntimeError, match=r"SystemExit\(2\)"):
        await invoke_callback(callback)


async def test_other_exception_propagates_unwrapped():
    with pytest.raises(KeyError):
        await invoke_callback({}.__getitem__, "absent")


async def test_callback_runs_in_the_context_of_the_caller():
    async def get_tenant():
        return TENANT.get()

    with TENANT.set("a"):
        assert await invoke_callback(TENANT.get) == "a"
        assert await invoke_callback(get_tenant) == "a"
        assert await invoke_callback(lambda: get_tenant()) == "a"


async def test_blocked_callbacks_do_not_exhaust_the_default_limiter():
    count = int(anyio.to_thread.current_default_thread_limiter().total_tokens) + 1
    barrier, indexes = threading.Barrier(count, timeout=30), []

    async def wait_at_barrier():
        indexes.append(await invoke_callback(barrier.wait))

    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(wait_at_barrier)
    assert sorted(indexes) == list(range(count))


async def test_cancel_scope_cancels_a_callback():
    release = threading.Event()
    for callback in (anyio.sleep_forever, release.wait):
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await invoke_callback(callback)
    release.set()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_the_cancellation_of_the_caller_propagates(anyio_backend):
    future = asyncio.Future()
    future.cancel()
    with pytest.raises(RuntimeError, match="was cancelled"):
        await invoke_callback(lambda: future)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await invoke_callback(anyio.sleep_forever)
