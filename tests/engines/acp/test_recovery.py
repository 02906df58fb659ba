import os
import time

import anyio
import psutil
import pytest

from grokstream import Job
from grokstream._engines.acp import connection, session
from grokstream._protocol.acp import requests
from grokstream.testing import Call, Reply
from tests.support import wait_until


def find_cli(kit):
    (cli,) = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and process.cmdline()[-1:] == ["stdio"]
    ]
    return cli


async def test_runs_in_flight_fail_once_and_queued_jobs_get_a_new_cli(kit):
    kit.add(lambda request: Reply("a", delay=60) if request.prompt == "Slow" else "Done")
    async with kit.grok().connect() as agent:

        async def kill_cli():
            await wait_until(lambda: len(kit.requests) == 2, 30)
            find_cli(kit).kill()

        async with anyio.create_task_group() as group:
            group.start_soon(kill_cli)
            results = await agent.run_many(["Slow", "Slow", *["Quick"] * 4], limit=2)
    assert [result.ok for result in results] == [False] * 2 + [True] * 4
    assert "SIGKILL" in results[0].error.message
    assert [request.prompt for request in kit.requests].count("Slow") == 2


async def test_a_conversation_continues_in_a_new_cli_with_its_settings(kit):
    kit.add(lambda request: Call.write("file", "x") if len(kit.requests) == 2 else "Done")
    async with kit.grok(rules="Be brief").connect() as agent, agent.conversation() as chat:
        await chat.set_model("other")
        await chat.run("Remember heron")
        find_cli(kit).kill()
        result = await chat.run("Which word?")
    assert result.usage.total_tokens == 220
    assert "Remember heron" in kit.requests[-1].texts("user")
    assert "Be brief" in kit.requests[-1].texts("system")[0]
    assert kit.requests[-1].body["model"] == "other-model"
    assert not (kit.workspace / "file").exists()


async def test_a_conversation_survives_a_cli_that_died_while_creating_its_session(kit):
    kit.add("First", "Second")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        other = await agent.run("Go")
        [other_directory] = kit.home.glob(f"sessions/*/{other.session_id}")
        other_directory.with_name(chat.session_id).mkdir()  # All that such a CLI leaves.
        assert (await chat.run("Go")).answer == "Second"


async def test_the_callbacks_of_a_conversation_are_cancelled_when_its_cli_dies(kit):
    is_cancelled = anyio.Event()

    async def approve(_):
        find_cli(kit).kill()
        try:
            await anyio.sleep_forever()
        finally:
            is_cancelled.set()

    kit.add(Call.write("a", "b"))
    async with kit.grok(approve=approve).connect() as agent, agent.conversation() as chat:
        assert not (await chat.run("Go", check=False)).ok
        await wait_until(is_cancelled.is_set)


async def test_a_cli_that_stops_responding_is_replaced(kit, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_INTERVAL", 0.4)
    kit.add(lambda request: Reply("a", delay=60) if request.prompt == "Slow" else "Done")
    async with kit.grok().connect() as agent:
        async with agent.stream("Slow", check=False) as stream:
            await wait_until(lambda: kit.requests, 30)
            find_cli(kit).suspend()
            async for _ in stream:
                pass
        assert "stopped responding" in stream.result.error.message
        assert (await agent.run("Quick")).ok


async def test_restarts_back_off(create_fake, tmp_path):
    grok = create_fake("""
        open("starts", "a").write(f"{time.monotonic()}\\n")
        request = json.loads(input())
        print(json.dumps({"id": request["id"], "result": {}}), flush=True)
        input(); sys.exit("crashed")
    """)
    async with grok.connect() as agent:
        results = await agent.run_many(["Go"] * 3, limit=1)
    start_times = [float(line) for line in (tmp_path / "starts").read_text().split()]
    assert all("crashed" in result.error.message for result in results)
    assert start_times[-1] - start_times[-2] >= 0.8


async def test_an_agent_survives_a_blocked_event_loop(kit, monkeypatch):
    monkeypatch.setattr(requests, "HOOK_TIMEOUT", 14)
    kit.add(lambda _: "Done")
    async with kit.grok().connect() as agent:
        await agent.run("Go")
        pid = find_cli(kit).pid
        time.sleep(4.5)
        await agent.run("Go")
        assert find_cli(kit).pid == pid


async def test_no_tool_runs_while_a_blocked_event_loop_lets_its_hook_expire(kit, monkeypatch):
    monkeypatch.setattr(requests, "HOOK_TIMEOUT", 13)
    kit.add(Reply("a", [Call.write("file", "x")], delay=0.5), lambda _: "Done")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        async with chat.stream("Go", check=False) as stream:
            await wait_until(lambda: kit.requests, 30)
            time.sleep(3.5)
            async for _ in stream:
                pass
        assert "event loop was blocked" in stream.result.error.message
        monkeypatch.undo()
        assert (await chat.run("Again")).ok
    assert not (kit.workspace / "file").exists()


async def test_a_path_that_is_not_utf_8_fails_only_its_job(kit, tmp_path):
    kit.add(lambda _: "Done")
    (directory := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    async with kit.grok().connect() as agent:
        pid = find_cli(kit).pid
        bad, good = await agent.run_many([Job("Go", cwd=directory), "Go"])
        assert find_cli(kit).pid == pid
    assert bad.error.kind == "config"
    assert "`cwd`" in bad.error.message
    assert good.ok


MALFORMED_CLI = """
    def send(**message): print(json.dumps(message), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "method" not in request or "id" not in request: continue
        result = {}
        if request["method"] == "session/prompt":
            session_id, prompt = request["params"]["sessionId"], request["params"]["prompt"]
            for message in json.loads(os.environ["MESSAGES"].replace("SESSION", session_id)):
                send(**message)
            result = {"stopReason": "end_turn"} if prompt[0]["text"] == "Good" else [1]
        send(id=request["id"], result=result)
"""
MESSAGES = """[
    {"method": "session/update", "params": {"sessionId": "SESSION", "update": {}}},
    {"method": "session/update", "params": {"sessionId": "SESSION", "update":
        {"sessionUpdate": "tool_call_update", "status": "completed", "toolCallId": [1]}}},
    {"id": "a", "method": "session/request_permission", "params": {"sessionId": "SESSION"}},
    {"id": "b", "method": "_x.ai/mcp/sdk_call", "params": {"serverId": "SESSION"}},
    {"id": "c", "method": "_x.ai/hooks/run", "params": 5},
    {"id": 999, "error": 5}, {"id": [], "result": 1}, {}
]"""


@pytest.mark.parametrize("activity", [False, True])
async def test_a_malformed_message_costs_at_most_its_turn(create_fake, activity):
    async with create_fake(MALFORMED_CLI, env={"MESSAGES": MESSAGES}).connect() as agent:
        options = {"check": False, "activity": activity, "on_event": lambda _: None}
        bad, good = [await agent.run(prompt, **options) for prompt in ("Bad", "Good")]
    assert bad.error.kind == "protocol"
    assert good.ok


async def test_a_cli_that_does_not_close_a_session_is_replaced(create_fake, monkeypatch):
    monkeypatch.setattr(session, "CLOSE_TIMEOUT", 0.2)
    grok = create_fake("""
        for request in map(json.loads, sys.stdin):
            if "id" in request and request["method"] != "session/close":
                result = {"stopReason": "end_turn"}
                print(json.dumps({"id": request["id"], "result": result}), flush=True)
    """)
    async with grok.connect() as agent:
        results = await agent.run_many(["a", "b"], limit=1)
    assert [result.ok for result in results] == [True, True]
