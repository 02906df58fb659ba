from collections.abc import AsyncGenerator

import anyio
import pytest

from grokstream import Error, GrokError, RunError, SessionId, Text, Thought, reduce
from grokstream.testing import Replay
from tests.support import SESSION, STREAMS, end, line, list_children, text


async def test_events_arrive_as_they_are_printed(create_fake, tmp_path):
    grok = create_fake("""
        print_text("first")
        while not os.path.exists("go"): time.sleep(0.01)
        print_end()
        while not os.path.exists("exit"): time.sleep(0.01)
    """)
    async with grok.stream("Go") as events:
        assert isinstance(events, AsyncGenerator)
        assert await anext(events) == Text("first")
        with pytest.raises(GrokError, match="no result yet"):
            events.result  # noqa: B018
        (tmp_path / "go").touch()
        assert await events.asend(None) == SessionId(SESSION)
        (tmp_path / "exit").touch()
        assert [event async for event in events] == []
    assert events.result.ok
    assert events.result.exit_code == 0


@pytest.mark.parametrize("path", sorted(STREAMS.glob("*.jsonl")), ids=lambda path: path.stem)
async def test_run_result_equals_reduce_of_its_output(path):
    with Replay(path, stderr="note") as replay:
        result = await replay.grok().run("Go", check=False)
    assert result == reduce(path.read_bytes(), stderr="note")


async def test_failed_run_yields_one_final_error_and_then_raises():
    lines = [line("error", message="one"), text("a"), line("error", message="two")]
    with Replay(lines, exit_code=1) as replay:
        events, stream = [], replay.grok().stream("Go")
        with pytest.raises(RunError):
            async for event in stream:
                events.append(event)
        assert events == [Text("a"), Error("one")]
        assert await anext(stream, None) is None
        assert [event async for event in replay.grok().stream("Go", check=False)] == events


async def test_on_event_can_be_async():
    received = []

    async def record_event(event):
        await anyio.sleep(0)
        received.append(event)

    with Replay([text("a"), end()]) as replay:
        await replay.grok().run("Go", on_event=record_event)
    assert received == [Text("a"), SessionId(SESSION)]


async def test_stream_closed_before_reading_starts_no_process(create_fake, tmp_path):
    stream = create_fake("open('started', 'w')").stream("Go")
    await stream.aclose()
    assert [event async for event in stream] == []
    assert list_children() == []
    assert stream.result.error.kind == "cancelled"
    assert not (tmp_path / "started").exists()


async def test_athrow_stops_the_run(create_fake):
    stream = create_fake("print_text('a'); time.sleep(60)").stream("Go")
    await anext(stream)
    with pytest.raises(KeyError):
        await stream.athrow(KeyError())
    assert stream.result.text == "a"
    assert stream.result.error.kind == "cancelled"
    assert list_children() == []


async def test_stream_can_be_closed_while_another_task_reads(create_fake):
    stream, received = create_fake("print_text('a'); time.sleep(60)").stream("Go"), []
    started = anyio.Event()

    async def read_events():
        async for event in stream:
            received.append(event)
            started.set()

    async with anyio.create_task_group() as group:
        group.start_soon(read_events)
        await started.wait()
        with pytest.raises(RuntimeError, match="Another task"):
            await anext(stream)
        group.start_soon(stream.aclose)
        await stream.aclose()
    assert received == [Text("a")]
    assert stream.result.error.kind == "cancelled"


async def test_run_works_in_the_event_loop_of_a_worker_thread(create_fake, anyio_backend):
    grok = create_fake("print_text('a'); print_end()")
    result = await anyio.to_thread.run_sync(
        lambda: anyio.run(grok.run, "Go", backend=anyio_backend)
    )
    assert result.text == "a"


async def test_observer_receives_activity_that_the_stream_omits():
    received = []

    class Recorder:
        on_event = on_result = staticmethod(received.append)

    with Replay([line("thought", data="Hm"), text("a")]) as replay:
        grok = replay.grok(observer=lambda _, prompt: received.append(prompt) or Recorder())
        stream = grok.stream("Go", check=False)
        events = [event async for event in stream]
    assert events == [Text("a"), stream.result.error]
    assert received == ["Go", Thought("Hm"), *events, stream.result]


async def test_arrived_returns_buffered_events_without_waiting(create_fake):
    batch = "\n".join(map(text, "abc"))
    grok = create_fake(f"print({batch!r} + '\\n', end='', flush=True); time.sleep(300)")
    async with grok.stream("Go") as events:
        assert [await anext(events), *events.arrived()] == [Text("a"), Text("b"), Text("c")]
        assert events.arrived() == []


async def test_merge_text_gives_the_same_text_in_fewer_events():
    with Replay([*map(text, "abc" * 1000), end()]) as replay:
        events = [event async for event in replay.grok().stream("Go", merge_text=True)]
    assert "".join(event.text for event in events[:-1]) == "abc" * 1000
    assert len(events) < 300
