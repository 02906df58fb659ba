import logging
import random

import anyio
import pytest

from grokstream import (
    Compaction,
    FileEdit,
    GrokError,
    Retry,
    SessionError,
    SubagentEnd,
    SubagentStart,
    Text,
    ToolCall,
    ToolProgress,
)
from grokstream.testing import Call, Reply, Tokens
from tests.support import find_sleep_processes, list_children, script_by_prompt, wait_until


def list_prompts(request):
    return [text for text in request.texts("user") if not text.startswith("<")]


async def test_turns_run_in_order_and_waiting_uses_no_timeout(kit):
    kit.add(lambda request: Reply(request.prompt, delay=1.2))
    async with kit.grok(timeout=4).connect() as agent, agent.conversation() as chat:
        streams = [await chat.stream(prompt).__aenter__() for prompt in "abc"]
        last = await chat.run("d")
        for stream in streams:
            await stream.aclose()
    assert last.answer == "d"
    assert [stream.result.answer for stream in streams] == ["a", "b", "c"]
    assert list_prompts(kit.requests[-1]) == ["a", "b", "c", "d"]


async def test_capture_waits_for_queued_turns(kit):
    kit.add(lambda request: Reply(request.prompt.upper(), delay=0.2))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        async with chat.stream("a"), chat.stream("b"):
            snapshot = await chat.capture()
    assert [message.text for message in snapshot.messages] == ["a", "A", "b", "B"]


async def test_steer_adds_text_to_the_running_turn(kit):
    (kit.workspace / "notes").write_text("private words")
    kit.add(Reply("First. ", delay=1), "Second.")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        with pytest.raises(GrokError, match="no running turn"):
            await chat.steer("Too early")
        async with chat.stream("Go") as stream:
            await wait_until(lambda: kit.requests)
            await chat.steer("/context Also read @notes")
            with pytest.raises(ValueError, match="25000 bytes"):
                await chat.steer("é" * 13_000)
            async for _ in stream:
                pass
    assert stream.result.text == "First. Second."
    assert stream.result.answer == "Second."
    assert stream.result.usage.total_tokens == 220
    assert "/context Also read @notes" in kit.requests[1].texts("user")[-1]
    assert "private words" not in str(kit.requests[1].body)


async def test_steer_at_any_moment_is_answered_in_its_turn_or_raises(kit):
    kit.add(lambda _: "Done")
    generator = random.Random(0)
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        for index in range(30):
            request_count, text = len(kit.requests), f"Steering text {index}."
            async with chat.stream("Go") as stream:
                if index % 3:
                    await anext(stream)
                await anyio.sleep(generator.uniform(0, 0.004))
                try:
                    await chat.steer(text)
                except GrokError:
                    text = None
                async for _ in stream:
                    pass
            assert stream.result.usage.total_tokens == 110 * (len(kit.requests) - request_count)
            assert text is None or text in str(kit.requests[-1].body)


async def test_interrupt_ends_the_stream_with_its_partial_result(kit, sleep_marker):
    work = Reply("So far", [Call.shell(f"sleep {sleep_marker}")], usage=Tokens(cost_ticks=7))
    kit.add(script_by_prompt(Go=[work], Again=["Fine"]))
    async with kit.grok(permissions="full").connect() as agent, agent.conversation() as chat:
        await chat.interrupt()

        async def interrupt_command():
            await wait_until(lambda: find_sleep_processes(sleep_marker), 30)
            await chat.interrupt()

        async with anyio.create_task_group() as group:
            group.start_soon(interrupt_command)
            stream = chat.stream("Go", check=False)
            events = [event async for event in stream]
        await wait_until(lambda: not find_sleep_processes(sleep_marker))
        assert (await chat.run("Again")).answer == "Fine"
    assert events == [Text("So far"), stream.result.error]
    assert stream.result.error.kind == "cancelled"
    assert stream.result.text == "So far"
    assert stream.result.usage is None
    assert stream.result.partial_usage.cost_ticks == 7


async def test_interrupt_skips_a_dropped_turn_that_is_still_stopping(kit):
    kit.add(lambda _: Reply("Never", delay=600))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        stream = await chat.stream("First").__aenter__()
        await wait_until(lambda: kit.requests, 30)
        del stream
        async with chat.stream("Second", check=False) as stream:
            await chat.interrupt()
            with anyio.fail_after(30):
                events = [event async for event in stream]
    assert events[-1].kind == "cancelled"


async def test_a_turn_interrupted_as_it_starts_does_not_repeat_the_previous_usage(kit, caplog):
    caplog.set_level(logging.DEBUG, "grokstream")
    kit.add(lambda request: Reply("Hi", delay=600 if request.prompt.endswith("Wait") else 0))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        for _ in range(8):
            await chat.run("Answer")
            caplog.clear()
            async with chat.stream("Wait") as stream:
                while "session/prompt" not in caplog.text:
                    await anyio.lowlevel.checkpoint()
            assert stream.result.partial_usage is None


async def test_capture_waits_until_the_cli_has_stopped_an_interrupted_turn(kit):
    async def resume_cli():
        await anyio.sleep(0.2)
        cli_process.resume()

    kit.add("Hi", Reply("Never", delay=600))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        await chat.run("First")
        async with chat.stream("Second"):
            await wait_until(lambda: len(kit.requests) == 2, 30)
            cli_process = next(child for child in list_children() if "grok" in child.name())
            cli_process.suspend()
        async with anyio.create_task_group() as group:
            group.start_soon(resume_cli)
            snapshot = await chat.capture()
    assert [message.text for message in snapshot.messages[:2]] == ["First", "Hi"]


async def test_set_model_applies_to_later_turns_of_one_conversation(kit):
    kit.add(lambda _: "Done")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        await chat.run("a")
        await chat.set_model("other", "low")
        with pytest.raises(ValueError, match="'unknown'"):
            await chat.set_model("unknown")
        await chat.run("b")
        await agent.run("c")
    models = [request.body["model"] for request in kit.requests]
    assert models == ["scripted-model", "other-model", "scripted-model"]
    assert kit.requests[1].body["reasoning_effort"] == "low"
    assert list_prompts(kit.requests[1]) == ["a", "b"]


async def test_compact_replaces_the_history(kit):
    kit.add(Reply("word " * 20_000, usage=Tokens(input=3000, output=25_000)), "Done")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        await chat.run("a")
        before = await chat.get_context_usage()
        await chat.compact()
        result = await chat.run("b")
        after = await chat.get_context_usage()
    assert before.used_tokens == 28_000
    assert before.max_tokens == 256_000
    assert after.used_tokens == 110
    assert "word " * 20_000 not in str(kit.requests[-1].body)
    assert result.usage.total_tokens == 110


async def test_rewind_counts_only_the_turns_of_the_user(kit):
    kit.add(lambda r: Call.shell("true", background=True) if len(kit.requests) == 1 else "Done")
    verdicts = iter(["Not yet", True, True, True, True])
    grok = kit.grok(permissions="full", verify=lambda _: next(verdicts))
    async with grok.connect() as agent, agent.conversation() as chat:
        for prompt in "abc":
            await chat.run(prompt)
        with pytest.raises(ValueError, match="has 3 turns"):
            await chat.rewind(3)
        await chat.rewind(2)
        result = await chat.run("d")
    assert [text for text in list_prompts(kit.requests[-1]) if len(text) == 1] == ["a", "b", "d"]
    assert result.text == "Done"


async def test_rewind_restores_files_unless_someone_else_has_changed_them(kit):
    kit.add(lambda request: "Done" if request.after_tools else Call.write("file", request.prompt))
    path = kit.workspace / "file"
    async with kit.grok(permissions="edit").connect() as agent, agent.conversation() as chat:
        for prompt in "abc":
            await chat.run(prompt)
        await chat.rewind(2, files=True)
        assert path.read_text() == "b"
        path.write_text("mine")
        with pytest.raises(SessionError, match="file"):
            await chat.rewind(0, files=True)
        assert path.read_text() == "mine"
        await chat.rewind(1)
        assert path.read_text() == "mine"
        await chat.run("d")
    assert list_prompts(kit.requests[-1]) == ["a", "d"]


async def test_activity_over_acp(kit):
    (kit.workspace / "file").write_text("old")
    command = Call.shell("printf one; sleep 0.7; printf twö; sleep 0.7")
    steps = [command, Call.read("file"), Call.edit("file", "old", "new"), Call.subagent("sub")]
    steps += [Reply("x", drop=True), Reply(calls=[Call.read("x")], usage=Tokens(input=250_000))]
    main, sub = iter(steps), iter([Call.read("file"), "Theirs"])
    kit.add(lambda request: next(sub if request.prompt == "sub" else main, "Done"))
    events = []
    grok = kit.grok(permissions="full", protocol="acp")
    result = await grok.run("Go", activity=True, on_event=events.append)

    def select_events(event_type):
        return [event for event in events if isinstance(event, event_type)]

    (start,) = select_events(SubagentStart)
    assert select_events(ToolProgress) == [ToolProgress("call-1", text) for text in ("one", "twö")]
    assert select_events(FileEdit) == [
        FileEdit("call-3", str(kit.workspace / "file"), "old", "new")
    ]
    assert select_events(SubagentEnd) == [SubagentEnd(start.subagent_id)]
    assert {call.session_id for call in select_events(ToolCall)} == {result.session_id}
    assert [call.name for call in select_events(ToolCall) if call.subagent_id] == ["read_file"]
    assert [event.attempt for event in select_events(Retry)] == [1]
    assert len(select_events(Compaction)) == 1
