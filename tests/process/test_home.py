"""`endpoint` and `inherit_config=False`, which give the CLI a private home directory."""

import json
import shutil
import subprocess
import sys

import pytest

from grokstream import Endpoint
from grokstream.testing import Call, Reply
from tests.process import test_login
from tests.process.config_support import (
    ALL_ITEMS,
    MANAGED_ENV,
    list_loaded_items,
    write_agent_files,
    write_login,
)
from tests.support import skip_or_fail

issuer = test_login.issuer


@pytest.mark.parametrize(
    ("api_backend", "key_variable", "token"),
    [("chat_completions", None, "none"), ("responses", "OWN_KEY", "own-key")],
)
async def test_endpoint_gets_no_xai_credential(create_kit, run, api_backend, key_variable, token):
    server = create_kit(Call.subagent("Help"), "Helped", "Answer")
    kit = create_kit(backend="responses", config='extra_headers = { x-proxy = "dummy-header" }')
    write_login(kit)
    config = (kit.home / "config.toml").read_text()
    endpoint = Endpoint(server.url, "my-$HOME", key_variable, api_backend)
    result = await run(kit.grok(endpoint=endpoint, env={"OWN_KEY": "own-key"}, permissions="full"))
    requests = server.requests + server.side_requests
    assert result.answer == "Answer"
    assert {request.body["model"] for request in requests} == {"my-$HOME"}
    assert {request.headers["authorization"] for request in requests} == {f"Bearer {token}"}
    assert "dummy" not in json.dumps([request.headers for request in requests])
    assert ("input" in requests[0].body) == (api_backend == "responses")
    assert kit.requests + kit.side_requests == []
    assert (kit.home / "config.toml").read_text() == config


async def test_endpoint_that_rejects_its_key_gets_no_other(create_kit, run):
    server = create_kit(lambda request: Reply("Bad key endpoint-secret", status=401))
    kit = create_kit(backend="responses")
    write_login(kit)
    endpoint = Endpoint(server.url, "model", "OWN_KEY")
    result = await run(kit.grok(endpoint=endpoint, env={"OWN_KEY": "endpoint-secret"}), check=False)
    assert result.error.kind == "auth"
    assert "endpoint-secret" not in result.error.message
    assert {r.headers["authorization"] for r in server.requests} == {"Bearer endpoint-secret"}


async def test_endpoint_needs_no_account_and_no_home(create_kit, run, tmp_path):
    kit = create_kit("Answer")
    env = {"XAI_API_KEY": None, "GROK_HOME": str(tmp_path / "new")}
    result = await run(kit.grok(endpoint=Endpoint(kit.url, "model"), env=env))
    assert result.answer == "Answer"
    assert list(tmp_path.glob(f"new/sessions/*/{result.session_id}"))


@pytest.mark.parametrize(
    ("name", "message"), [("UNSET", "unset or empty"), ("XAI_API_KEY", "cannot be XAI_API_KEY")]
)
async def test_invalid_endpoint_key_variable_is_refused(kit, run, name, message):
    with pytest.raises(ValueError, match=message):
        await run(kit.grok(endpoint=Endpoint(kit.url, "model", name)))


async def test_invalid_config_file_is_refused(create_kit):
    kit = create_kit(config="[permission")
    with pytest.raises(ValueError, match=r"config\.toml cannot be used"):
        await kit.grok(endpoint=Endpoint(kit.url, "model")).run("Go")


async def test_endpoint_keeps_the_users_configuration(kit, run):
    write_agent_files(kit, kit.home.parent)
    grok = kit.grok(endpoint=Endpoint(kit.url, "model"))
    assert await list_loaded_items(kit, run, grok) == ALL_ITEMS


async def test_nothing_is_inherited_from_the_user_or_a_trusted_workspace(kit, run):
    write_agent_files(kit, kit.home.parent)
    write_agent_files(kit, kit.workspace)
    (kit.home / "trusted_folders.toml").write_text(f'[folders."{kit.workspace}"]\ntrusted = true')
    grok = kit.grok(inherit_config=False, env={"GROK_FOLDER_TRUST": "0"})
    assert await list_loaded_items(kit, run, grok) == set()


async def test_subagent_inherits_nothing(kit, run, cli):
    write_agent_files(kit, kit.workspace)
    kit.add(lambda r: Call.subagent("Help") if r.prompt == "Go" and not r.after_tools else "Done")
    await run(kit.grok(inherit_config=False, permissions="full"))
    assert "marker-" not in json.dumps([request.body for request in kit.requests])
    assert len(kit.requests) == (2 if "1.0.5" in cli.parts else 3)


async def test_skills_setting_applies_without_inherited_skills(kit, run):
    write_agent_files(kit, kit.workspace)
    grok = kit.grok(inherit_config=False, skills=[".agents/skills"])
    assert await list_loaded_items(kit, run, grok) == {"shared"}


async def test_commands_keep_the_users_home(kit, run):
    kit.add(Call.shell('echo "<$HOME $GROK_HOME $GROK_AUTH_PATH>"'), "Done")
    await run(kit.grok(inherit_config=False, permissions="full"))
    assert f"<{kit.home.parent} {kit.home} >" in kit.requests[-1].texts("tool")[-1]


@pytest.mark.parametrize(
    ("name", "is_denied"),
    [("config.toml", False), ("managed_config.toml", True), ("requirements.toml", True)],
)
async def test_only_managed_permission_rules_stay_in_force(kit, run, name, is_denied):
    with (kit.home / name).open("a") as file:
        file.write('[permission]\ndeny = ["Bash(touch *)"]\n')
    kit.add(Call.shell("touch created"), "Done")
    await run(kit.grok(inherit_config=False, permissions="full", env=MANAGED_ENV))
    assert (kit.workspace / "created").exists() != is_denied


async def test_login_is_used_and_refreshed(create_kit, run, issuer):
    kit = create_kit("Answer", backend="responses")
    write_login(kit, issuer.url, lifetime=-10)
    issuer.may_respond.set()
    await run(kit.grok(inherit_config=False, env={"XAI_API_KEY": None}))
    assert kit.requests[0].headers["authorization"] == "Bearer dummy-access-2"
    assert "dummy-refresh-2" in (kit.home / "auth.json").read_text()


async def test_session_is_captured_and_resumed(kit, run):
    kit.add("First answer", "Second answer")
    grok = kit.grok(inherit_config=False)
    snapshot = await grok.capture((await run(grok, "First prompt")).session_id)
    await run(grok, "Second prompt", resume=snapshot)
    assert kit.requests[-1].texts("assistant") == ["First answer"]


@pytest.mark.parametrize(
    ("settings", "config", "message"),
    [
        ({"inherit_config": False, "sandbox": "strict"}, "", "`inherit_config=False` .* `sandbox`"),
        ({"inherit_config": False, "env": {"GROK_SANDBOX": "strict"}}, "", "GROK_SANDBOX is"),
        ({}, '[sandbox]\nprofile = "workspace"', "`endpoint` .* is 'workspace'"),
    ],
)
async def test_sandbox_is_refused(create_kit, run, settings, config, message):
    kit = create_kit(config=config)
    grok = kit.grok(**settings or {"endpoint": Endpoint(kit.url, "model")})
    with pytest.raises(ValueError, match=message):
        await run(grok)


HOST = """
import anyio, grokstream
anyio.run(grokstream.Grok(inherit_config=False, permissions="full").run, "Go")
"""


def test_system_layers_stay_in_force(kit, tmp_path):
    if not (bwrap := shutil.which("bwrap")):
        skip_or_fail("bubblewrap is not installed")
    (tmp_path / "managed_config.toml").write_text('shell_environment_policy.exclude = ["MANAGED"]')
    (tmp_path / "requirements.toml").write_text('permission.deny = ["Bash(touch *)"]')
    kit.add(Call.shell("touch created"), Call.shell('echo "<$MANAGED$XAI_API_KEY$KEPT>"'), "Done")
    mounts = ["--dev-bind", "/", "/", "--tmpfs", "/etc", "--ro-bind", tmp_path, "/etc/grok"]
    env = {**kit.env, "MANAGED": "hidden", "KEPT": "kept"}
    argv = [bwrap, *mounts, sys.executable, "-c", HOST]
    subprocess.run(argv, env=env, cwd=kit.workspace, check=True)
    assert not (kit.workspace / "created").exists()
    assert "<kept>" in kit.requests[-1].texts("tool")[-1]
