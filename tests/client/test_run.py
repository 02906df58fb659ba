"""The result of a run on the real CLI. A test that takes `run` runs one-shot and warm."""

import json

import anyio
import msgspec
import pytest

from grokstream import (
    ModelUsage,
    Plan,
    SessionId,
    Text,
    Thought,
    ToolCall,
    ToolProgress,
    ToolResult,
    Usage,
    reduce,
)
from grokstream.testing import Call, Reply, Tokens
from tests.support import script_by_prompt, wait_until


class Count(msgspec.Struct):
    count: int


def count_completed_turns(kit):
    paths = kit.home.glob("sessions/*/*/updates.jsonl")
    return sum(path.read_text().count('"turn_completed"') for path in paths)


async def test_an_answer_with_its_usage(kit, run):
    tokens = Tokens(input=70, cached=30, output=9, reasoning=4, cost_ticks=5 * 10**8)
    narration = Reply("Looking. ", [Call.read("x")], thought="Hm", usage=tokens)
    kit.add(narration, Reply(["He\u2028", "llo 😀"], usage=tokens))
    events = []
    result = await run(kit.grok(), on_event=events.append)
    share = ModelUsage("scripted-model", 140, 60, 0, 18, 0.1)
    assert result.usage == Usage(140, 60, 0, 18, 218, 8, 10**9, 0.1, (share,))
    assert result.text == "Looking. He\u2028llo 😀"
    assert result.answer == "He\u2028llo 😀"
    assert result.ok
    assert result.text_verified
    assert result.stop_reason == "end_turn"
    texts = [Text("Looking. "), Text("He\u2028"), Text("llo 😀")]
    assert events == [*texts, SessionId(result.session_id), result.usage]


async def test_a_subagent_counts_in_usage_but_not_in_text(kit, run):
    kit.add(
        script_by_prompt(Go=[Reply("Asking. ", [Call.subagent("sub")]), "Mine"], sub=["Theirs"])
    )
    result = await run(kit.grok(permissions="full"))
    assert result.text == "Asking. Mine"
    assert result.answer == "Mine"
    assert result.usage.total_tokens == 330


async def test_a_subagent_that_outlives_the_turn_makes_usage_unknown(kit, run):
    main = [Call.subagent("sub", background=True), "Mine"]
    kit.add(script_by_prompt(Go=[*main, "Synthetic"], sub=[Reply("Theirs", delay=1.5)]))
    result = await run(kit.grok(permissions="full"))
    assert result.text == "Mine"
    assert result.answer == "Mine"
    assert result.usage is None


@pytest.mark.parametrize("agent_prompt", ["Go", "sub"])
async def test_one_response_without_usage_makes_it_unknown(kit, run, agent_prompt):
    scripts = {"Go": [Reply(calls=[Call.subagent("sub")]), "Mine"], "sub": [Reply("Theirs")]}
    scripts[agent_prompt][0] = msgspec.structs.replace(scripts[agent_prompt][0], usage=None)
    kit.add(script_by_prompt(**scripts))
    events = []
    result = await run(kit.grok(permissions="full"), on_event=events.append)
    assert result.ok
    assert result.usage is None
    assert events[-1] == SessionId(result.session_id)


@pytest.mark.parametrize("protocol", ["headless", "acp"])
async def test_a_synthetic_turn_is_not_part_of_the_result(kit, protocol):
    # The first command's exit starts a turn. The second keeps a headless CLI alive until then.
    commands = [f"timeout 30 sh -c 'until [ -e {name} ]; do sleep 0.05; done'" for name in "ab"]
    calls = [Call.shell(command, background=True) for command in commands]
    kit.add(Reply(calls=calls), "Mine", lambda _: "Synthetic")
    grok, events = kit.grok(permissions="full", protocol=protocol), []

    async def end_commands():
        for turn_count, name in enumerate("ab", 1):
            await wait_until(lambda count=turn_count: count_completed_turns(kit) >= count, 30)
            (kit.workspace / name).touch()

    if protocol == "headless":
        async with anyio.create_task_group() as group:
            group.start_soon(end_commands)
            result = await grok.run("Go", on_event=events.append)
        assert result.usage is None  # The CLI's total omits the synthetic turn.
    else:
        async with grok.connect() as agent, agent.conversation() as chat:
            result = await chat.run("Go", on_event=events.append)
            await end_commands()
        assert result.usage.total_tokens == 220
    assert len(kit.requests) >= 3
    assert result.text == "Mine"
    assert result.answer == "Mine"
    assert result.partial_usage.total_tokens >= 220
    assert reduce(events).text == "Mine"
    assert reduce(events).usage == result.usage


async def test_no_request_is_uncounted_by_default(kit):
    kit.add(lambda _: Reply("Done", delay=0.05))
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        for _ in range(8):
            await chat.run("Go")
    assert len(kit.requests) == 8
    assert kit.side_requests == []


async def test_schema_gives_a_typed_value(kit, run):
    kit.add('{"count": 3}')
    assert (await run(kit.grok(), schema=Count)).value == Count(3)


async def test_activity_events(kit, run):
    todo = Call("todo_write", {"todos": [{"id": "1", "content": "Try", "status": "pending"}]})
    kit.add(Reply("So", [Call.shell("echo no; exit 3")], thought="Hm"), todo, "Done")
    events = []
    await run(kit.grok(permissions="full"), activity=True, on_event=events.append)
    events = [event for event in events if not isinstance(event, ToolProgress)]
    events[2] = msgspec.structs.replace(events[2], session_id=None)
    shell = ToolCall(
        "call-1", "run_terminal_command", Call.shell("echo no; exit 3").arguments, "execute"
    )
    assert events[:4] == [Thought("Hm"), Text("So"), shell, ToolResult("call-1", "no\n", True)]
    assert [type(e) for e in events[4:]] == [ToolCall, ToolResult, Plan, Text, SessionId, Usage]


async def test_model_effort_and_instructions_reach_the_model_as_text(kit, run):
    kit.add("One", "Two")
    await run(kit.grok(model="other", effort="low", rules="--yolo @notes"))
    await run(kit.grok(system_prompt="-Be brief", rules="Be kind"))
    first, second = kit.requests
    assert first.body["model"] == "other-model"
    assert first.body["reasoning_effort"] == "low"
    assert "\n--yolo @notes\n" in first.texts("system")[0]
    assert second.texts("system") == ["-Be brief\n\n<human_rules>\nBe kind\n</human_rules>"]


@pytest.mark.parametrize("setting", ["timeout", "idle_timeout"])
async def test_a_timeout_keeps_the_session_and_the_text(kit, run, setting):
    kit.add(Reply("So far", [Call.shell("sleep 60")]))
    result = await run(kit.grok(permissions="full", **{setting: 3}), check=False)
    assert result.error.kind == "timeout"
    assert result.text == "So far"
    assert not result.text_verified
    assert result.usage is None
    assert result.exit_code is None
    assert f"`{setting}`" in result.error.message
    assert result.session_id


async def test_the_key_is_hidden_from_tools_and_the_users_settings_still_apply(create_kit, run):
    config = '[shell_environment_policy]\nexclude = ["FROM_FILE"]\n'
    kit = create_kit(lambda r: "Done" if r.after_tools else Call.shell("env"), config=config)
    overlay = {"shell_environment_policy": {"exclude": ["FROM_OVERLAY"]}}
    (kit.workspace / "o.toml").write_bytes(
        b"[shell_environment_policy]\r\nexclude=['FROM_OVERLAY']"
    )
    secrets = dict.fromkeys(["XAI_API_KEY", "GROK_CODE_XAI_API_KEY"], "xai-secret")
    env = {**secrets, "FROM_FILE": "1", "FROM_OVERLAY": "1"}
    for extra_env, hidden_name in [
        ({}, "FROM_FILE"),
        ({"GROK_CONFIG": json.dumps(overlay)}, "FROM_OVERLAY"),
        ({"GROK_CONFIG_PATH": "o.toml"}, "FROM_OVERLAY"),
    ]:
        await run(kit.grok(permissions="full", env={**env, **extra_env}))
        (output,) = kit.requests[-1].texts("tool")
        assert "PATH=" in output
        assert "xai-secret" not in output
        assert f"{hidden_name}=1" not in output


async def test_the_session_id_is_known_from_the_start(kit):
    kit.add(Reply(["a"] * 100, delay=0.1))
    stream = kit.grok().stream("Go")
    session_id = stream.session_id
    async with stream:
        with anyio.fail_after(30):
            await anext(stream)
    assert stream.result.session_id == session_id
    assert stream.result.error.kind == "cancelled"


async def test_a_turn_that_the_cli_stops_for_repeated_calls_fails(kit, run):
    kit.add(lambda _: Call.read("missing"))
    result = await run(kit.grok(), check=False)
    assert result.error.kind == "max_turns"
    assert "repeating" in result.error.message
