import os
import shutil
import subprocess
import sys

import anyio
import pytest

from grokstream import SessionError, Snapshot
from grokstream.testing import Call, Reply, Scripted
from tests.sessions.support import V1_PATH, echo_prompt, list_session_ids, run_and_capture
from tests.support import SESSION, script_by_prompt


@pytest.mark.parametrize("option", ["resume", "fork"])
@pytest.mark.parametrize(
    "value", [SESSION, "", V1_PATH, b"{}"], ids=["id", "empty", "path", "bytes"]
)
async def test_resume_and_fork_require_a_snapshot(create_fake, tmp_path, option, value):
    with pytest.raises(SessionError, match=r"await grok\.capture\(session_id\)"):
        await create_fake("open('started', 'w')").run("Go", **{option: value})
    assert not (tmp_path / "started").exists()


async def test_a_session_moves_between_workers_and_cli_versions(cli_paths, run):
    with (
        Scripted(echo_prompt, executable=cli_paths[0]) as first_kit,
        Scripted(echo_prompt, executable=cli_paths[1]) as second_kit,
    ):
        first = await run_and_capture(first_kit.grok(), "one")
        second = await run(second_kit.grok(), "two", resume=first)
        assert second.session_id == first.session_id
        assert second.text == "Echo two"
        assert second.text_verified
        assert second.usage.total_tokens == 110
        await run(
            first_kit.grok(), "three", resume=await second_kit.grok().capture(first.session_id)
        )
        assert first_kit.requests[-1].texts("assistant") == ["Echo one", "Echo two"]


async def test_a_newer_turn_is_never_overwritten(create_kit):
    first_kit, second_kit = create_kit(echo_prompt), create_kit(echo_prompt)
    first = await run_and_capture(first_kit.grok(), "one")
    local_snapshot = await run_and_capture(first_kit.grok(), "two", resume=first)
    remote_snapshot = await run_and_capture(second_kit.grok(), "two", resume=first)
    for stale in (first, remote_snapshot):
        with pytest.raises(SessionError, match=r"moved on.*`fork=`"):
            await first_kit.grok().run("three", resume=stale)
    assert await first_kit.grok().capture(first.session_id) == local_snapshot


async def test_a_corrupt_local_copy_is_replaced(kit):
    kit.add(echo_prompt)
    snapshot = await run_and_capture(kit.grok(), "one")
    next(kit.home.glob("sessions/*/*/chat_history.jsonl")).write_text("")
    await kit.grok().run("two", resume=snapshot)
    assert kit.requests[-1].texts("assistant") == ["Echo one"]


@pytest.mark.parametrize("option", ["resume", "fork"])
@pytest.mark.parametrize("name", ["short", "é" * 60], ids=["short", "long"])
async def test_tools_run_in_the_new_workspace(kit, run, tmp_path, option, name):
    kit.add("Hello", Call.shell("touch made"), "Done")
    snapshot = await run_and_capture(kit.grok(), "Hi")
    (workspace := tmp_path / name).mkdir()
    grok = kit.grok(cwd=workspace, permissions="full")
    result = await run(grok, **{option: snapshot})
    assert os.listdir(workspace) == ["made"]
    assert os.listdir(kit.workspace) == []
    assert f"Workspace Path: {workspace}\n" in kit.requests[-1].texts("user")[0]
    assert await list_session_ids(grok) == [result.session_id]
    assert result.text_verified
    assert len((await grok.capture(result.session_id)).messages) == 6


@pytest.mark.parametrize("permissions", ["read", "edit"])
async def test_the_new_permissions_apply(kit, run, permissions):
    kit.add("Hello", Call.shell("touch a"), Call.write(" ../b", "x"), "Done")
    snapshot = await run_and_capture(kit.grok(permissions="full"), "Hi")
    await run(kit.grok(permissions=permissions), resume=snapshot)
    assert os.listdir(kit.workspace) == []
    assert not (kit.workspace.parent / "b").exists()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="the CLI's sandbox needs bubblewrap")
async def test_the_new_sandbox_applies(kit, run):
    (kit.workspace / "secret").write_text("heron")
    profile = f'[profiles.no_secret]\nextends = "workspace"\ndeny = ["{kit.workspace}/secret"]\n'
    (kit.home / "sandbox.toml").write_text(profile)
    kit.add("Hello", Call.shell("cat secret"), "Done")
    await run(
        kit.grok(permissions="full", sandbox="no_secret"),
        resume=await run_and_capture(kit.grok(), "Hi"),
    )
    assert "heron" not in kit.requests[-1].texts("tool")[0]


@pytest.mark.parametrize("model", [None, "other"])
async def test_the_new_instructions_apply(kit, run, model):
    kit.add(echo_prompt)
    snapshot = await run_and_capture(kit.grok(model=model, rules="Old rule"), "Hi")
    await run(kit.grok(model=model, rules="New ${{ rule }}"), fork=snapshot)
    await run(kit.grok(model=model, system_prompt='Be "brief"\n---\n'), fork=snapshot)
    (with_rules,), (replaced,) = (request.texts("system") for request in kit.requests[1:])
    assert with_rules.count("New ${{ rule }}") == 1
    assert "Old rule" not in with_rules
    assert replaced.strip() == 'Be "brief"\n---'


async def test_concurrent_forks_do_not_change_the_original(kit, tmp_path):
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=["Sub"], Try=["Tried"] * 4))
    snapshot = await run_and_capture(kit.grok(permissions="full"), "Go")
    forks = []

    async def run_fork():
        forks.append(await run_and_capture(kit.grok(cwd=tmp_path), "Try", fork=snapshot))

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(run_fork)
    assert len({snapshot.session_id, *(fork.session_id for fork in forks)}) == 5
    assert all(fork.messages[:-2] == snapshot.messages for fork in forks)
    assert await kit.grok().capture(snapshot.session_id) == snapshot


async def test_a_subagent_can_be_continued_on_another_worker(create_kit):
    first_kit = create_kit(script_by_prompt(Go=[Call.subagent("heron"), "Done"], heron=["Sub"]))
    snapshot = await run_and_capture(first_kit.grok(permissions="full"), "Go")
    (meta,) = first_kit.home.glob("sessions/*/*/subagents/*")
    again = Call("spawn_subagent", {**Call.subagent("more").arguments, "resume_from": meta.name})
    second_kit = create_kit(
        script_by_prompt(Again=[again, "Done"], more=[Call.shell("touch made"), "Sub"])
    )
    await second_kit.grok(permissions="full").run("Again", fork=snapshot)
    assert "heron" in second_kit.requests[1].texts("user")
    assert os.listdir(first_kit.workspace) == []
    assert os.listdir(second_kit.workspace) == ["made"]


RESUME_PROGRAM = """
import anyio, os, sys
from grokstream import Grok, Snapshot

def kill_at_rename(event, args, count=[0]):
    count[0] += event == "os.rename"
    if event == "os.rename" and count[0] == int(sys.argv[3]): os.kill(os.getpid(), 9)

async def main():
    snapshot = await Snapshot.load(sys.argv[2])
    sys.addaudithook(kill_at_rename)
    await Grok(executable=sys.argv[1]).run("Go", resume=snapshot)

anyio.run(main)
"""


def resume_in_subprocess(kit, fatal_rename_number=-1):
    argv = [sys.executable, "-c", RESUME_PROGRAM, kit.executable, V1_PATH, str(fatal_rename_number)]
    env = {**kit.grok().env, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(argv, env=env, cwd=kit.workspace, capture_output=True, text=True)


async def test_of_two_resumes_one_is_refused(kit):
    kit.add(Reply(["a"] * 100, delay=0.2))
    snapshot = await Snapshot.load(V1_PATH)
    async with kit.grok().stream("Go", resume=snapshot):
        with pytest.raises(SessionError, match="in use"):
            await kit.grok().run("Go", resume=snapshot)
        assert "in use by another run" in resume_in_subprocess(kit).stderr


async def test_a_host_killed_during_a_restore_leaves_all_or_nothing(kit):
    kit.add(echo_prompt)
    snapshot = await Snapshot.load(V1_PATH)
    for step in range(1, 6):
        assert resume_in_subprocess(kit, step).returncode == -9
        assert await kit.grok().sessions() == []
    await kit.grok().run("Go", resume=snapshot)
    assert "Remember the word heron" in kit.requests[-1].texts("user")
    assert list(kit.home.glob("sessions/.restoring*")) == []


async def test_a_session_that_was_killed_with_work_in_the_background_resumes(
    kit, run, sleep_marker
):
    calls = [Call.shell(f"sleep {sleep_marker}", background=True), Call.subagent("sub")]
    kit.add(script_by_prompt(Go=[*calls], sub=[Reply(["a"] * 100, delay=0.2)], Again=["Done"]))
    grok = kit.grok(permissions="full", timeout=30)
    async with grok.stream("Go") as stream:
        await anext(stream)
    result = await run(grok, "Again", resume=await grok.capture(stream.session_id))
    assert result.answer == "Done"
