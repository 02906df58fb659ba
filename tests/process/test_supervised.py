"""No output pattern makes a run hang, or use unbounded memory."""

import os
import resource
import tracemalloc

import anyio
import psutil
import pytest

from grokstream import GrokError, RunError, Text
from grokstream._protocol import framing
from tests.support import list_children


@pytest.fixture
def get_peak_megabytes():
    """Reiteration_count the peak size of Python's allocations during the test."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()


async def test_run_ends_while_a_grandchild_holds_the_pipes(create_fake):
    grok = create_fake("""
        if not os.fork(): os.setsid(); time.sleep(600)
        for n in range(5000): print_text("x")
        print_end()
    """)
    assert (await grok.run("Go")).text == "x" * 5000


async def test_run_ends_while_an_unrelated_process_holds_stdout(create_fake):
    async with create_fake("print_text(str(os.getpid())); time.sleep(0.5); print_end()").stream(
        "Go"
    ) as events:
        with open(f"/proc/{(await anext(events)).text}/fd/1", "wb"):
            assert len([event async for event in events]) == 1


async def test_cli_that_hangs_after_its_end_record_succeeds(create_fake):
    result = await create_fake("print_text('a'); print_end(); time.sleep(600)").run("Go")
    assert result.ok
    assert result.text == "a"
    assert result.exit_code is None


async def test_cli_killed_mid_line_keeps_the_partial_result(create_fake):
    grok = create_fake(
        """print_text('a'); os.write(1, b'{"type":"text","da'); os.kill(os.getpid(), 9)"""
    )
    with pytest.raises(RunError, match="killed by SIGKILL") as caught:
        await grok.run("Go")
    assert caught.value.result.text == "a"
    assert caught.value.result.exit_code == -9


async def test_large_stderr_is_truncated_in_bounded_memory(create_fake):
    grok = create_fake("""
        os.write(2, b"head")
        for _ in range(200): sys.stderr.buffer.write(b"." * 10**6)
        sys.stderr.buffer.write(b"tail"); sys.stderr.flush()
        print_text(open(f"/proc/{os.getppid()}/statm").read().split()[1]); print_end()
    """)
    result = await grok.run("Go")
    head, marker, tail = result.stderr.split("\n")
    assert head == "head".ljust(16384, ".")
    assert tail == "tail".rjust(49152, ".")
    assert marker == f"[{200 * 10**6 + 8 - 65536} bytes left out]"
    assert int(result.text) * resource.getpagesize() < 30e6


async def test_50_mb_line_is_read(create_fake):
    assert (
        len((await create_fake("print_text('x' * 50_000_000); print_end()").run("Go")).text)
        == 50_000_000
    )


async def test_unbounded_line_is_a_protocol_error(create_fake, get_peak_megabytes):
    grok = create_fake("print_text('a')\nwhile True: os.write(1, b'x' * 2**20)")
    result = await grok.run("Go", check=False)
    assert result.error.kind == "protocol"
    assert result.text == "a"
    assert get_peak_megabytes() < 1.2 * framing.MAX_LINE / 1e6


async def test_paused_consumer_applies_backpressure(create_fake, get_peak_megabytes):
    grok = create_fake("for n in range(3000): print_text(f'{n:10000}')\nprint_end()")
    async with grok.stream("Go") as events:
        await anext(events)
        await anyio.sleep(1)
        assert get_peak_megabytes() < 5
        numbers = [int(event.text) async for event in events if isinstance(event, Text)]
    assert numbers == list(range(1, 3000))


@pytest.mark.parametrize("line", ['{"type":"thought","data":"' + "x" * 200 + '"}', "y" * 99])
async def test_output_without_events_is_not_buffered_and_does_not_block_the_loop(
    create_fake, get_peak_megabytes, line
):
    grok = create_fake(
        f"block = {line.encode()!r} + b'\\n'\n"
        "for _ in range(300): os.write(1, block * 1000)\nprint_end()"
    )
    iteration_count = 0

    async def count_iterations():
        nonlocal iteration_count
        while True:
            await anyio.sleep(0)
            iteration_count += 1

    async with anyio.create_task_group() as group:
        group.start_soon(count_iterations)
        assert (await grok.run("Go")).ok
        group.cancel_scope.cancel()
    assert get_peak_megabytes() < 5
    assert iteration_count > 10


async def test_stdin_is_empty_and_nothing_else_is_inherited(create_fake):
    grok = create_fake(
        "print_text(repr([sys.stdin.read(), sorted(os.listdir('/proc/self/fd'))])); print_end()"
    )
    assert (await grok.run("Go")).text == repr(["", ["0", "1", "2", "3"]])


async def test_descriptor_exhaustion_is_reported_and_leaks_nothing(create_fake):
    grok = create_fake("print_end()")
    await grok.run("Go")
    limits, fd_count = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    messages = set()
    for free_count in range(24):
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        filler_fds = []
        try:
            with pytest.raises(OSError):
                while True:
                    filler_fds.append(os.dup(2))
            for _ in range(free_count):
                os.close(filler_fds.pop())
            messages.add(str((await grok.run("Go")).ok))
        except GrokError as error:
            messages.add(str(error).partition("[Errno 24] ")[2][:19])
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for fd in filler_fds:
                os.close(fd)
        assert psutil.Process().num_fds() == fd_count
        assert list_children() == []
    assert messages == {"True", "Too many open files"}
