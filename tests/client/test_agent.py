import subprocess
import sys

import anyio
import psutil
import pytest

from grokstream import GrokError, RunError, SessionError, Text
from grokstream._engines.acp import turn
from grokstream.testing import Call, Reply
from tests.support import (
    find_sleep_processes,
    list_children,
    script_by_prompt,
    wait_until,
    wait_until_sync,
)


def get_cli_process():
    return psutil.Process().children()[0].children()[0]


async def test_concurrent_runs_receive_only_their_own_text(kit):
    kit.add(lambda request: Reply([request.prompt] * 3, delay=0.01))
    prompts = [f"<{index}>" for index in range(16)]
    async with kit.grok().connect() as agent:
        results = await agent.run_many(prompts, limit=16)
    assert [result.text for result in results] == [prompt * 3 for prompt in prompts]
    assert all(result.text_verified for result in results)
    assert {result.exit_code for result in results} == {None}
    assert len({result.session_id for result in results}) == 16


async def test_many_deltas_arrive_complete_and_in_order(kit):
    deltas = [f"{index} " for index in range(2000)]
    kit.add(lambda _: Reply(deltas))
    async with kit.grok().connect() as agent:
        events = [event async for event in agent.stream("Go")]
        result = await agent.run("Go")
    assert "".join(event.text for event in events if type(event) is Text) == "".join(deltas)
    assert result.text == "".join(deltas)


async def test_conversation_keeps_history_and_reports_each_turn_separately(kit):
    kit.add("Noted", "Heron", "No idea")
    async with kit.grok().connect() as agent:
        async with agent.conversation() as chat:
            await chat.run("Remember heron")
            async with chat.stream("Which word?") as second:
                await wait_until(lambda: len(kit.requests) == 2)
                assert await anext(second) == Text("Heron")
                async for _ in second:
                    pass
        await agent.run("Which word?")
        with pytest.raises(GrokError, match="closed"):
            await chat.run("More")
    assert second.result.text == "Heron"
    assert second.result.usage.total_tokens == 110
    assert second.result.session_id == chat.session_id
    assert "Remember heron" in kit.requests[1].texts("user")
    assert "Remember heron" not in kit.requests[2].texts("user")
    with pytest.raises(GrokError, match="closed"):
        await agent.run("More")


async def test_overlapping_turns_are_queued(kit):
    kit.add("One", "Two")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        async with chat.stream("First") as unread:
            second = await chat.run("Second")
            async for _ in unread:
                pass
    assert unread.result.answer == "One"
    assert second.answer == "Two"


async def test_conversation_can_be_captured_resumed_and_forked(kit):
    kit.add(lambda request: f"Echo {request.prompt}")
    grok = kit.grok()
    async with grok.connect() as agent:
        async with agent.conversation() as chat:
            await chat.run("a")
            snapshot = await chat.capture()
            with pytest.raises(SessionError, match="in use"):
                await grok.run("x", resume=snapshot)
        async with agent.conversation(fork=snapshot) as branch:
            await branch.run("b")
            assert branch.session_id != snapshot.session_id
        async with agent.conversation(resume=snapshot) as resumed:
            await resumed.run("c")
    texts = [message.text for message in (await grok.capture(chat.session_id)).messages]
    assert texts == ["a", "Echo a", "c", "Echo c"]
    assert kit.requests[1].texts("assistant") == ["Echo a"]


async def test_model_of_a_forked_session_does_not_affect_later_runs(kit):
    kit.add(lambda _: "Done")
    first = await kit.grok(model="other", effort="low").run("Go")
    async with kit.grok().connect() as agent:
        await agent.run("Go")
        await agent.run("Go", fork=await agent.grok.capture(first.session_id))
        await agent.run("Go")
    _, before, forked, after = (request.body for request in kit.requests)
    assert forked["model"] == "other-model"
    assert after["model"] == before["model"]
    assert after.get("reasoning_effort") == before.get("reasoning_effort")


async def test_settings_apply_to_subagents(kit):
    list_call = Call("list_dir", {"target_directory": "."})
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=[list_call] * 9))
    grok = kit.grok(permissions="full", max_turns=2, model="other", effort="low")
    async with grok.connect() as agent:
        await agent.run("Go")
    requests = kit.requests[1:-1]
    assert [request.prompt for request in requests] == ["sub"] * 2
    assert {request.body["model"] for request in requests} == {"other-model"}
    assert {request.body["reasoning_effort"] for request in requests} == {"low"}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"deny": ["Bash"]}, "`deny`"),
        ({"permissions": "rules", "allow": ["Bash"]}, "`allow`"),
        ({"permissions": "rules"}, "rules"),
        ({"extra_args": ["--debug"]}, "`extra_args`"),
        ({"tools": ["spawn_subagent"]}, "`tools`"),
    ],
)
async def test_connect_refuses_a_headless_only_setting_by_name(create_fake, settings, name):
    with pytest.raises(ValueError, match=name):
        async with create_fake("", **settings).connect():
            pass


@pytest.mark.parametrize("method", ["close", "drop", "cancel"])
async def test_stopped_turn_kills_its_command_and_keeps_the_agent(kit, sleep_marker, method):
    kit.add(
        script_by_prompt(Go=[Reply("So", [Call.shell(f"sleep {sleep_marker}")])], Again=["Fine"])
    )
    async with kit.grok(permissions="full").connect() as agent, agent.conversation() as chat:
        with anyio.CancelScope() as scope:
            stream = chat.stream("Go")
            await anext(stream)
            await wait_until(lambda: find_sleep_processes(sleep_marker))
            if method == "close":
                await stream.aclose()
                assert stream.result.error.kind == "cancelled"
                assert stream.result.text == "So"
            elif method == "cancel":
                scope.cancel()
                await anext(stream)
            else:
                del stream
        await wait_until(lambda: not find_sleep_processes(sleep_marker), 1)
        assert (await chat.run("Again")).answer == "Fine"


async def test_cancellation_at_any_time_leaves_no_turn_running(kit):
    kit.add(lambda request: Reply("a", delay=60 if request.prompt == "Slow" else 0))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        for runner in (agent, chat):
            for delay in (0, 0.001, 0.003, 0.01, 0.03, 0.1):
                with anyio.move_on_after(delay):
                    await runner.run("Slow")
        with anyio.fail_after(20):
            assert (await chat.run("Quick")).ok
        await wait_until(lambda: len(agent._runner.warm_engine._open_sessions) == 1)


async def test_finished_run_leaks_no_process_or_descriptor(kit, sleep_marker):
    orphan_call = Call.shell(f"env -i setsid sleep {sleep_marker} >/dev/null 2>&1 &")
    kit.add(
        Reply(calls=[Call.shell(f"sleep {sleep_marker}", background=True), orphan_call]),
        lambda _: "Done",
    )
    async with kit.grok(permissions="full").connect() as agent:
        await agent.run("Go")
        await wait_until(lambda: not find_sleep_processes(sleep_marker), 1)
        initial_fd_count = get_cli_process().num_fds()
        for _ in range(10):
            await agent.run("Go")
        await wait_until(lambda: get_cli_process().num_fds() < initial_fd_count + 10)


async def test_backlog_overflow_fails_only_the_stalled_run(kit, monkeypatch):
    monkeypatch.setattr(turn, "MAX_BACKLOG_SIZE", 50_000)
    deltas = [f"{index:5000}" for index in range(50)]
    kit.add(script_by_prompt(Long=[Reply(deltas, delay=0.01)], Go=["Fine"]))
    async with kit.grok().connect() as agent, agent.stream("Long", check=False) as stalled:
        assert (await agent.run("Go")).ok
        await wait_until(lambda: not agent._runner.warm_engine._open_sessions)
        *_, error = [event async for event in stalled]
    assert error.kind == "overflow"


async def test_killed_cli_fails_every_active_run(kit):
    kit.add(lambda _: Reply("a", delay=60))
    async with kit.grok().connect() as agent:

        async def kill_cli():
            await wait_until(lambda: len(kit.requests) == 3)
            get_cli_process().kill()

        async with anyio.create_task_group() as group:
            group.start_soon(kill_cli)
            results = await agent.run_many(["Go"] * 3)
    assert ["SIGKILL" in result.error.message for result in results] == [True] * 3


@pytest.mark.parametrize(
    ("body", "pattern"), [("sys.exit('broken')", "code 1: broken"), ("time.sleep(60)", "silent")]
)
async def test_connect_reports_a_startup_failure(create_fake, body, pattern):
    with pytest.raises(RunError, match=pattern):
        async with create_fake(body, idle_timeout=1).connect():
            pass


async def test_exception_in_the_block_stops_all_processes_and_is_not_wrapped(kit, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}"))
    with pytest.raises(KeyError):
        async with kit.grok(permissions="full").connect() as agent:
            stream = await agent.stream("Go", check=False).__aenter__()
            await wait_until(lambda: find_sleep_processes(sleep_marker))
            raise KeyError
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 1)
    assert wait_until_sync(lambda: not list_children(), 1)
    assert [event.kind async for event in stream] == ["cancelled"]


HOST_PROGRAM = """
import anyio, sys
from grokstream import Grok

async def main():
    async with Grok(executable=sys.argv[1], permissions="full").connect() as agent:
        await agent.run("Go")

anyio.run(main)
"""


def test_killed_host_leaves_no_process(kit, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}"))
    argv = [sys.executable, "-c", HOST_PROGRAM, kit.executable]
    with subprocess.Popen(argv, env=dict(kit.grok().env), cwd=kit.workspace) as host:
        started = wait_until_sync(lambda: find_sleep_processes(sleep_marker), 30)
        _, *descendants = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    assert started
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 2)
    assert wait_until_sync(lambda: not any(process.is_running() for process in descendants), 2)
