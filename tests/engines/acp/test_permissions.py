import asyncio
import time

import anyio
import pytest

from grokstream import ToolCall
from grokstream._engines.acp import callback_scope
from grokstream.testing import Call, Reply
from tests.support import script_by_prompt

PERMISSIVE_CONFIG = """
[ui]
permission_mode = "always-approve"
[permission]
allow = ["Edit", "Bash"]
"""


def list_files(kit):
    return sorted(path.name for path in kit.workspace.iterdir())


@pytest.mark.parametrize("config", ["", PERMISSIVE_CONFIG], ids=["default", "permissive"])
async def test_approve_decides_the_calls_that_the_policy_denies(create_kit, config):
    decisions = {"yes": True, "no": False, "reason": "Needs a review", "truthy": 1}
    writes = [Call.write(name, "x" * 200_000) for name in decisions]
    kit, calls = create_kit(Call.read("x"), *writes, "Done", config=config), []

    def approve(call):
        calls.append(call)
        return decisions[call.input["file_path"]]

    async with kit.grok().connect(approve=approve) as agent:
        result = await agent.run("Go")
    assert result.answer == "Done"
    assert calls[0] == ToolCall("call-2", "write", writes[0].arguments, "write", result.session_id)
    assert len(calls) == 4
    assert list_files(kit) == ["yes"]
    assert "Needs a review" in kit.requests[-1].texts("tool")[3]


async def test_policy_applies_to_an_approved_subagent(kit):
    script = [Call.shell("touch a"), Call.write("b", "x"), Call.write("../c", "x"), "Sub"]
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=script))
    calls = []

    async def approve(call):
        calls.append(call.name)
        return call.name == "spawn_subagent"

    async with kit.grok(permissions="edit").connect(approve=approve) as agent:
        await agent.run("Go")
    assert calls == ["spawn_subagent", "run_terminal_command", "write"]
    assert list_files(kit) == ["b"]


@pytest.mark.parametrize("failure", ["exception", "timeout", "cancelled"])
async def test_failed_approve_runs_no_tool(create_kit, monkeypatch, caplog, anyio_backend, failure):
    if failure == "cancelled" and anyio_backend == "trio":
        pytest.skip("only asyncio can raise a cancellation in a task that was not cancelled")
    monkeypatch.setattr(callback_scope, "HOOK_CALLBACK_TIMEOUT", 0.2)
    kit = create_kit(Call.write("a", "x"), "Done", config=PERMISSIVE_CONFIG)

    async def approve(call):
        if failure == "timeout":
            await anyio.sleep_forever()
        raise KeyError if failure == "exception" else asyncio.CancelledError

    async with kit.grok().connect(approve=approve) as agent:
        result = await agent.run("Go")
    assert result.answer == "Done"
    assert list_files(kit) == []
    assert ("`approve` raised" in caplog.text) == (failure != "timeout")


async def test_closing_a_stream_cancels_its_pending_approve(create_kit):
    kit = create_kit(
        script_by_prompt(Go=[Call.write("a", "x"), "Done"], Again=["Fine"]),
        config=PERMISSIVE_CONFIG,
    )
    started, cancelled = anyio.Event(), anyio.Event()

    async def approve(call):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with kit.grok().connect(approve=approve) as agent:
        async with agent.stream("Go"):
            await started.wait()
        await cancelled.wait()
        await agent.run("Again")
    assert list_files(kit) == []


async def test_time_in_approve_does_not_count_towards_idle_timeout(kit):
    kit.add(Reply(calls=[Call.write("a", "x")]), "Done")

    def approve(call):
        time.sleep(3)
        return True

    async with kit.grok(idle_timeout=2.5).connect(approve=approve) as agent:
        assert (await agent.run("Go")).ok
    assert list_files(kit) == ["a"]


async def test_ask_rule_in_the_user_config_is_enforced(create_kit):
    config = '[permission]\nask = ["Read(secret)"]\n'
    kit = create_kit(config=config)
    kit.add(lambda request: "Done" if request.after_tools else Call.read("secret"))
    (kit.workspace / "secret").write_text("dummy-secret")
    async with kit.grok().connect() as agent:
        assert (await agent.run("Go", check=False)).error.kind == "permission"
    async with kit.grok().connect(approve=lambda _: "Private") as agent:
        assert (await agent.run("Go")).ok
    assert "dummy-secret" not in str(kit.requests)
