import subprocess
import sys

import pytest

from grokstream import SessionError
from grokstream.testing import Call, Reply
from tests.sessions.support import (
    echo_prompt,
    get_session_directory,
    list_prompts,
    list_session_ids,
)
from tests.support import script_by_prompt, wait_until
from tests.workspace.git_support import create_repository, get_statuses


def list_workspace_directories(kit):
    return [path for path in (kit.home / "sessions").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["short", "é" * 60], ids=["short", "long"])
async def test_a_session_belongs_to_the_original_workspace(kit, run, name):
    cwd = create_repository(kit.workspace, {f"{name}/file": ""}) / name
    kit.add(
        script_by_prompt(
            one=[Call.subagent("sub"), "Done"],
            sub=[Call.shell("touch a"), "Sub"],
            two=[Call.shell("cp a b"), "Done"],
            three=[Call.shell("touch c"), "Done"],
        )
    )
    grok = kit.grok(cwd=cwd, permissions="full", worktree=True)
    first = await run(grok, "one")
    session_id = first.session_id
    assert await list_session_ids(grok) == [session_id]
    assert list_workspace_directories(kit) == [get_session_directory(kit, session_id).parent]

    snapshot = await grok.capture(session_id)
    second = await run(grok, "two", resume=snapshot, initial_changes=first.changes)
    assert set(get_statuses(second.changes)) == {f"{name}/a", f"{name}/b"}
    assert {path.name for path in cwd.iterdir()} == {"file"}

    await run(grok.replace(worktree=False), "three", resume=await grok.capture(session_id))
    assert {path.name for path in cwd.iterdir()} == {"file", "c"}
    assert f"Workspace Path: {cwd}\n" in kit.requests[-1].texts("user")[0]
    assert list_prompts(await grok.capture(session_id)) == ["one", "two", "three"]
    assert await list_session_ids(grok) == [session_id]
    (directory,) = list_workspace_directories(kit)
    assert (directory / "prompt_history.jsonl").read_text().count(session_id) == 3


async def test_an_open_conversation_is_listed_and_a_closed_stream_is_moved(kit):
    create_repository(kit.workspace, {"file": ""})
    kit.add("Done", Reply(["a"] * 100, delay=0.1))
    grok = kit.grok(worktree=True)
    async with grok.connect() as agent, agent.conversation() as chat:
        await chat.run("one")
        assert await list_session_ids(grok) == [chat.session_id]
        with pytest.raises(SessionError, match="in use"):
            await grok.run("two", resume=await chat.capture())
        assert len(list_workspace_directories(kit)) == 2  # The original's and the conversation's.
    async with grok.stream("two") as stream:
        await anext(stream)
    assert await list_session_ids(grok) == [stream.session_id, chat.session_id]
    assert len(list_workspace_directories(kit)) == 1


async def test_the_next_run_moves_the_session_of_a_killed_host(kit, tmp_path):
    create_repository(kit.workspace, {"file": ""})
    kit.add(Reply(["a"] * 100, delay=0.1), echo_prompt)
    program = (
        "import os, grokstream\n"
        "grokstream.Grok(worktree=True).run_sync('one', on_event=lambda _: os._exit(9))"
    )
    env = {**kit.env, "TMPDIR": str(tmp_path)}
    assert (
        subprocess.run([sys.executable, "-c", program], env=env, cwd=kit.workspace).returncode == 9
    )
    await wait_until(lambda: not any(tmp_path.iterdir()))
    grok = kit.grok(worktree=True)
    (killed_id,) = await list_session_ids(grok)
    result = await grok.run("two")
    assert await list_session_ids(grok) == [result.session_id, killed_id]
    assert len(list_workspace_directories(kit)) == 1
