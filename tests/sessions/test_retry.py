"""A resume that has failed can be repeated with the same snapshot."""

import subprocess
import sys

import pytest

from grokstream import SessionError
from grokstream._sessions.store import SessionStore
from grokstream.testing import Call, Reply
from tests.sessions.support import echo_prompt, list_prompts, list_session_ids, run_and_capture
from tests.support import script_by_prompt, wait_until

RATE_LIMIT = Reply("Slow down", status=429)


async def test_retry_after_a_rate_limit(kit, run):
    kit.add(
        script_by_prompt(
            one=[Call.subagent("sub"), "Done"],
            sub=["Sub"],
            two=[RATE_LIMIT, Reply("Looking", [Call.read("x")]), RATE_LIMIT, "Done"],
        )
    )
    grok = kit.grok(permissions="full")
    snapshot = await run_and_capture(grok, "one")
    for _ in range(2):
        assert (await run(grok, "two", resume=snapshot, check=False)).error.kind == "rate_limit"
    result = await run(grok, "two", resume=snapshot)
    assert result.session_id == snapshot.session_id
    assert kit.requests[-1].texts("user").count("two") == 1
    assert "Looking" not in kit.requests[-1].texts("assistant")

    _, second_id, first_id = await list_session_ids(grok)
    assert list_prompts(await grok.capture(first_id)) == ["one", "two"]
    second_attempt = await grok.capture(second_id)
    assert "Looking" in [message.text for message in second_attempt.messages]
    with pytest.raises(SessionError, match="moved on"):
        await run(grok, "two", resume=snapshot)


async def test_retry_after_a_failed_schema_or_check(kit, run):
    kit.add(echo_prompt)
    snapshot = await run_and_capture(kit.grok(), "one")
    result = await run(kit.grok(), "two", resume=snapshot, schema=list[int], check=False)
    assert result.error.kind == "schema"
    grok = kit.grok(verify=lambda _: "Not yet", max_attempts=2)
    assert (await run(grok, "two", resume=snapshot, check=False)).error.kind == "verification"
    await run(kit.grok(), "two", resume=snapshot)
    assert kit.requests[-1].texts("assistant") == ["Echo one"]
    with pytest.raises(SessionError, match="moved on"):
        await run(kit.grok(), "two", resume=snapshot)


@pytest.mark.parametrize("protocol", ["headless", "acp"])
async def test_retry_after_a_killed_host(kit, protocol):
    kit.add("Done", Reply(["a"] * 100, delay=0.1), echo_prompt)
    grok = kit.grok(protocol=protocol)
    snapshot = await run_and_capture(grok, "one")
    program = (
        "import os, sys, grokstream\n"
        "snapshot = grokstream.Snapshot.from_bytes(sys.stdin.buffer.read())\n"
        "grok = grokstream.Grok(protocol=sys.argv[1])\n"
        "grok.run_sync('two', resume=snapshot, on_event=lambda _: os._exit(9))"
    )
    argv = [sys.executable, "-c", program, protocol]
    process = subprocess.run(argv, input=snapshot.to_bytes(), env=kit.env, cwd=kit.workspace)
    assert process.returncode == 9
    # The supervisor holds the lock until it has killed the CLI.
    await wait_until(lambda: not SessionStore(str(kit.home)).is_being_written(snapshot.session_id))
    await grok.run("two", resume=snapshot)
    assert kit.requests[-1].texts("user").count("two") == 1
    assert len(await list_session_ids(grok)) == 2


async def test_a_failed_attempt_does_not_block_the_result_of_another_worker(create_kit):
    first, second = create_kit("Done", RATE_LIMIT, echo_prompt), create_kit(echo_prompt)
    snapshot = await run_and_capture(first.grok(), "one")
    await first.grok().run("two", resume=snapshot, check=False)
    snapshot = await run_and_capture(second.grok(), "two", resume=snapshot)
    await first.grok().run("three", resume=snapshot)
    assert first.requests[-1].texts("assistant") == ["Done", "Echo two"]


async def test_a_successful_turn_before_a_failed_one_still_refuses(kit):
    kit.add("Done", "Done", "Not JSON", RATE_LIMIT)
    async with kit.grok().connect() as agent:
        async with agent.conversation() as chat:
            await chat.run("one")
            snapshot = await chat.capture()
            await chat.run("two")
            await chat.run("three", schema=list[int], check=False)
            await chat.run("four", check=False)
        with pytest.raises(SessionError, match="moved on"):
            await agent.run("two", resume=snapshot)
    assert await list_session_ids(kit.grok()) == [chat.session_id]
