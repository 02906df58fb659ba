"""The variables of the CLI process, and their effects on the real CLI."""

import json
import os

import pytest

from grokstream.testing import Call, Reply
from tests.process.config_support import write_login


def get_tool_output(kit):
    return kit.requests[-1].texts("tool")[-1]


@pytest.mark.parametrize("backend", ["chat_completions", "responses"])
async def test_no_title_or_summary_request_is_sent(create_kit, run, backend):
    kit = create_kit(Reply(["One", "two"], delay=0.1), backend=backend)
    await run(kit.grok())
    assert kit.side_requests == []


async def test_self_hosted_model_gets_the_only_copy_of_the_prompt(create_kit, run):
    hosted = create_kit()
    kit = create_kit(Reply(["One", "two"], delay=0.1))
    urls = dict.fromkeys(["GROK_CLI_CHAT_PROXY_BASE_URL", "GROK_XAI_API_BASE_URL"], hosted.url)
    await run(kit.grok(env=urls))
    assert hosted.requests + hosted.side_requests == []


async def test_title_request_can_be_enabled(create_kit):
    kit = create_kit(Reply(["One", "two"], delay=0.2))
    await kit.grok(env={"GROK_SESSION_SUMMARY_MODEL": "scripted"}).run("Go")
    assert [request.body["model"] for request in kit.side_requests] == ["scripted-model"]


async def test_prompt_and_attachments_leave_no_temporary_file(create_kit, run, tmp_path):
    kit = create_kit("Done")
    (kit.workspace / "large.txt").write_text("private line\n" * 4000)
    (kit.workspace / "wide.txt").write_text("private line", "utf-16")
    grok = kit.grok(env={"TMPDIR": str(tmp_path)})
    await run(grok, "Read @large.txt", attachments=["large.txt", "wide.txt"])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


async def test_commands_do_not_inherit_the_empty_login_or_trust(create_kit, run):
    kit = create_kit(Call.shell("env"), "Done")
    await run(kit.grok(permissions="full", trust_workspace=True))
    assert f"GROK_HOME={kit.home}\n" in get_tool_output(kit)
    assert "GROK_AUTH_PATH=" not in get_tool_output(kit)
    assert "GROK_FOLDER_TRUST=" not in get_tool_output(kit)
    assert not (kit.home / "auth.json").exists()


async def test_warm_agent_uses_a_login_made_after_its_start(create_kit):
    kit = create_kit("One", "Two", backend="responses")
    write_login(kit)
    (kit.home / "auth.json").unlink()
    async with kit.grok().connect() as agent:
        await agent.run("Go")
        write_login(kit)
        await agent.run("Go")
    tokens = [request.headers["authorization"] for request in kit.requests]
    assert tokens == ["Bearer scripted-dummy-key", "Bearer dummy-access-1"]


PRINT_LOGIN = """
path = os.environ.get("GROK_AUTH_PATH")
print_text(json.dumps([path, path and os.path.exists(path) and open(path).read()])); print_end()
"""


async def test_empty_login_is_used_only_until_there_is_a_login(create_fake, tmp_path):
    grok = create_fake(PRINT_LOGIN)
    path, content = json.loads((await grok.run("Go")).text)
    assert content == "{}"
    assert not os.path.exists(path)
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/auth.json").write_text("{}")
    assert json.loads((await grok.run("Go")).text) == [None, None]


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ({"GROK_AUTH_PATH": "missing.json"}, ""),
        ({"GROK_AUTH_PROVIDER_COMMAND": "print-token"}, ""),
        ({}, '[auth]\nauth_provider_command = "print-token"'),
    ],
)
async def test_empty_login_is_not_used_if_the_cli_can_sign_in(create_fake, tmp_path, env, config):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text(config)
    path, _ = json.loads((await create_fake(PRINT_LOGIN, env=env).run("Go")).text)
    assert path == env.get("GROK_AUTH_PATH")


@pytest.mark.parametrize(
    ("env", "config", "expected"),
    [
        ({}, "", str(32 * 2**20)),
        ({"GROK_MAX_MCP_OUTPUT_BYTES": "5"}, "", "5"),
        ({"GROK_MAX_MCP_OUTPUT_BYTES": None}, "", "unset"),
        ({}, "[mcp]\nmax_output_bytes = 5", "unset"),
    ],
)
async def test_defaults_yield_to_explicit_limits(create_fake, tmp_path, env, config, expected):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text(config)
    script = 'print_text(os.environ.get("GROK_MAX_MCP_OUTPUT_BYTES", "unset")); print_end()'
    assert (await create_fake(script, env=env).run("Go")).text == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [('model.own.base_url = "http://127.0.0.1:1"', ["0", "local", "0"]), ("", [None] * 3)],
)
async def test_uploads_are_off_with_a_self_hosted_model(create_fake, tmp_path, config, expected):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text(config)
    names = ["GROK_SESSION_REGISTRY", "GROK_STORAGE_MODE", "GROK_TELEMETRY_TRACE_UPLOAD"]
    grok = create_fake(
        f"print_text(json.dumps([os.environ.get(name) for name in {names}])); print_end()"
    )
    assert json.loads((await grok.run("Go")).text) == expected
