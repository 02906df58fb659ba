import io
import shutil
import subprocess
import sys
import zipfile

import pytest

from grokstream import Grok, SessionError
from grokstream.testing import Call, Reply
from tests.sessions.support import (
    get_session_directory,
    list_prompts,
    list_session_ids,
    run_and_capture,
)
from tests.support import SESSION, script_by_prompt, skip_or_fail, wait_until


async def test_a_snapshot_has_exactly_the_files_of_the_session_and_its_subagents(kit):
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=["Sub"], Other=["Done"]))
    grok = kit.grok(permissions="full")
    first = await grok.run("Go")
    expected = {path for path in kit.home.glob("sessions/*/*/**/*") if path.is_file()}
    second = await grok.run("Other")
    parent = get_session_directory(kit, first.session_id).parent
    with zipfile.ZipFile(io.BytesIO((await grok.capture(first.session_id)).to_bytes())) as archive:
        paths = {parent / name for name in archive.namelist() if name != "manifest.json"}
    assert paths == expected
    assert await list_session_ids(grok) == [second.session_id, first.session_id]
    assert await list_session_ids(grok.replace(cwd=kit.home)) == []


@pytest.mark.parametrize("method", ["capture", "delete_session"])
@pytest.mark.parametrize("name", ["../..", "/etc", "", None, f"{SESSION}/..", SESSION])
async def test_an_id_is_never_a_path_and_must_exist(create_fake, tmp_path, method, name):
    with pytest.raises(SessionError, match="is missing" if name == SESSION else "not a session id"):
        await getattr(create_fake(""), method)(name)
    assert not (tmp_path / "home").exists()


async def test_a_corrupt_session_is_refused(kit):
    kit.add("Done")
    session_id = (await kit.grok().run("Go")).session_id
    history = get_session_directory(kit, session_id) / "chat_history.jsonl"
    original = history.read_bytes()
    for truncated in (original[:-10], b"".join(original.splitlines(keepends=True)[:-1]), b""):
        history.write_bytes(truncated)
        with pytest.raises(SessionError, match="corrupt"):
            await kit.grok().capture(session_id)
    history.unlink()
    with pytest.raises(SessionError, match="corrupt"):
        await kit.grok().capture(session_id)
    history.write_bytes(original)
    history.with_name("link").symlink_to(kit.home / "config.toml")
    with pytest.raises(SessionError, match="is a link"):
        await kit.grok().capture(session_id)


async def test_a_running_session_is_refused_and_a_killed_one_resumes(kit):
    kit.add("Noted", Reply(["a"] * 100, delay=0.1), "Heron")
    grok = kit.grok()
    snapshot = await run_and_capture(grok, "Remember heron")
    async with grok.stream("Think", resume=snapshot) as events:
        await anext(events)
        with pytest.raises(SessionError, match="being written"):
            await grok.capture(events.session_id)
    result = await grok.run("Which word?", resume=await grok.capture(events.session_id))
    assert result.text == "Heron"
    assert result.text_verified
    assert "Remember heron" in kit.requests[-1].texts("user")


async def test_capture_while_a_background_command_writes_its_log(create_kit):
    command = "for i in $(seq 20000); do echo line $i; sleep 0.001; done"
    kit = create_kit(Call.shell(command, background=True), "Started")
    async with kit.grok(permissions="full").connect() as agent, agent.conversation() as chat:
        await chat.run("Go")
        (log,) = get_session_directory(kit, chat.session_id).glob("terminal/*.log")
        for _ in range(5):
            size = log.stat().st_size
            await wait_until(lambda size=size: log.stat().st_size > size)
            snapshot = await chat.capture()
    other_kit = create_kit("Resumed")
    await other_kit.grok(timeout=30).run("Again", resume=snapshot)
    assert "Started" in other_kit.requests[0].texts("assistant")


async def test_capture_needs_no_workspace_and_no_cli(kit, tmp_path):
    kit.add("Done")
    session_id = (await kit.grok().run("Go")).session_id
    shutil.copytree(kit.home / "sessions", tmp_path / "sessions")
    shutil.rmtree(kit.workspace)
    grok = Grok(cwd=kit.workspace, executable=tmp_path / "absent", env={"GROK_HOME": str(tmp_path)})
    assert await list_session_ids(grok) == [session_id]
    assert list_prompts(await grok.capture(session_id)) == ["Go"]
    assert [path.name for path in tmp_path.iterdir()] == ["sessions"]


async def test_capture_from_a_read_only_home(kit):
    if not shutil.which("bwrap"):
        skip_or_fail("A read-only mount needs bubblewrap")
    kit.add("Done")
    session_id = (await kit.grok().run("Go")).session_id
    program = (
        "import anyio, sys, grokstream\n"
        "print(anyio.run(grokstream.Grok().capture, sys.argv[1]).messages[-1].text)"
    )
    argv = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", kit.home, kit.home, sys.executable]
    process = subprocess.run([*argv, "-c", program, session_id], env=kit.env, capture_output=True)
    assert process.stdout == b"Done\n", process.stderr
