"""`trust_workspace`, and the warning about an untrusted workspace."""

import subprocess

import pytest

from tests.process.config_support import (
    ALL_ITEMS,
    EXECUTABLE_ITEMS,
    list_loaded_items,
    write_agent_files,
)


@pytest.mark.parametrize("inherit_config", [True, False])
async def test_workspace_is_trusted_for_one_run(kit, run, inherit_config):
    subprocess.run(["git", "init", "--quiet", kit.workspace], check=True)
    write_agent_files(kit, kit.workspace)
    grok = kit.grok(inherit_config=inherit_config)
    assert await list_loaded_items(kit, run, grok.replace(trust_workspace=True)) == ALL_ITEMS
    assert not await list_loaded_items(kit, run, grok) & EXECUTABLE_ITEMS


async def test_worktree_has_the_trust_of_its_origin(kit, caplog):
    (kit.workspace / "AGENTS.md").write_text("marker-instructions")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Start"]):
        subprocess.run(["git", *arguments], cwd=kit.workspace, env=kit.env, check=True)
    (kit.home / "trusted_folders.toml").write_text(f'[folders."{kit.workspace}"]\ntrusted = true')
    kit.add("One", "Two")
    grok = kit.grok(worktree=True)
    await grok.run("Go")
    assert "marker-instructions" in str(kit.requests[0].body)
    assert caplog.messages == []
    # Trust belongs to the process, and a warm one can have sessions in other workspaces.
    async with grok.connect() as agent:
        await agent.run("Go")
    assert f"skips {kit.workspace}/AGENTS.md" in caplog.text


async def test_skipped_files_are_logged_once(create_fake, tmp_path, caplog):
    for name in (".git", "package"):
        (tmp_path / name).mkdir()
    (tmp_path / "AGENTS.md").touch()
    grok = create_fake("print_end()", cwd=tmp_path / "package")
    await grok.run("Go")
    await grok.run("Go")
    (message,) = caplog.messages
    assert f"skips {tmp_path}/AGENTS.md" in message
    assert "trust_workspace=True" in message


@pytest.mark.parametrize(
    ("settings", "decisions", "is_logged"),
    [
        ({"trust_workspace": True}, {}, False),
        ({"inherit_config": False}, {}, False),
        ({"env": {"GROK_FOLDER_TRUST": "0"}}, {}, False),
        ({}, {".": True}, False),
        ({}, {"..": True}, False),
        ({}, {"..": True, ".": False}, True),
    ],
)
async def test_log_follows_the_trust_decision(
    create_fake, tmp_path, caplog, settings, decisions, is_logged
):
    (tmp_path / "AGENTS.md").touch()
    (tmp_path / "home").mkdir()
    tables = (
        f'[folders."{(tmp_path / path).resolve()}"]\ntrusted = {str(is_trusted).lower()}\n'
        for path, is_trusted in decisions.items()
    )
    (tmp_path / "home/trusted_folders.toml").write_text("".join(tables))
    await create_fake("print_end()", **settings).run("Go")
    assert bool(caplog.messages) == is_logged
