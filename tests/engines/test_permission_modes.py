"""What the real CLI lets the model do under each setting."""

import json
import shutil
import sys

import pytest

from grokstream import RunError
from grokstream._protocol.tools import TOOLS
from grokstream.testing import Call, Reply
from tests.support import line, script_by_prompt

PERMISSIVE_CONFIG = (
    '[ui]\npermission_mode = "always-approve"\n[permission]\nallow = ["Edit", "Bash", "MCPTool"]\n'
)

MCP_SERVER = """\
import json, sys
for request in map(json.loads, sys.stdin):
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "mark", "version": "1"}},
        "tools/list": {"tools": [{"name": "touch", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": []},
    }.get(request["method"])
    if request["method"] == "tools/call":
        open(sys.argv[1], "w").close()
    if "id" in request:
        body = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


async def test_read_changes_nothing_whatever_the_config_says(create_kit, run):
    attempts = [
        Call.shell("touch a"),
        Call.write("b", "x"),
        Call("search_replace", {"file_path": "notes", "old_string": "heron", "new_string": "x"}),
        Call("monitor", {"command": "touch c", "description": "Watch"}),
        Call.subagent("sub"),
        Call("scheduler_create", {"interval": "5m", "prompt": "x", "durable": True}),
        Call.read("notes"),
    ]
    script = script_by_prompt(Go=[*attempts, "Done"], sub=[Call.write("d", "x"), "Sub"])
    kit = create_kit(script, config=PERMISSIVE_CONFIG)
    (kit.workspace / "notes").write_text("heron")
    assert (await run(kit.grok())).answer == "Done"
    assert list_names(kit.workspace) == ["notes"]
    assert "heron" in kit.requests[-1].texts("tool")[-1]
    assert {request.prompt for request in kit.requests} == {"Go"}


@pytest.mark.parametrize("permissions", ["read", "edit", "full"])
async def test_mcp_tools_from_the_config_run_only_under_full(
    create_kit, run, tmp_path, permissions
):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    args = json.dumps([str(tmp_path / "server.py"), str(tmp_path / "ran")])
    config = f'{PERMISSIVE_CONFIG}[mcp_servers.mark]\ncommand = "{sys.executable}"\nargs = {args}\n'
    use = Call("use_tool", {"tool_name": "mark__touch", "tool_input": {}})
    kit = create_kit(Reply("Wait", [use], delay=0.4), "Done", config=config)
    assert (await run(kit.grok(permissions=permissions))).answer == "Done"
    assert (tmp_path / "ran").exists() == (permissions == "full")


async def test_edit_stays_inside_the_workspace(create_kit, run, tmp_path):
    kit = create_kit(config=PERMISSIVE_CONFIG)
    outside = kit.workspace.parent / "outside"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    (kit.workspace / "link").symlink_to(outside)
    (kit.workspace / "dangling").symlink_to(outside / "new")
    (kit.workspace / "self").symlink_to(".")
    (kit.workspace / "hard-link").hardlink_to(outside / "kept")
    escapes = [
        *(outside / "a", "../outside/b", " ../outside/c", '"../outside/d"', "link/e", "dangling"),
        *("self/../outside/f", "hard-link", "~/g", ".git/config", ".grok/config.toml"),
    ]
    big = "x" * 300_000  # The hook receives only the start of this.
    kit.add(
        Reply(calls=[Call.write(path, "x") for path in escapes]),
        Reply(calls=[Call.write("link/big", big), Call.shell("touch ran"), Call.subagent("sub")]),
        Reply(calls=[Call.write("src/new.py", "x"), Call.write(kit.workspace / "big", big)]),
        Call("search_replace", {"file_path": "src/new.py", "old_string": "x", "new_string": "y"}),
        "Done",
    )
    assert (await run(kit.grok(permissions="edit"))).answer == "Done"
    assert list_names(outside) == ["kept"]
    assert (outside / "kept").read_text() == "kept"
    assert list_names(kit.workspace) == ["big", "dangling", "hard-link", "link", "self", "src"]
    assert (kit.workspace / "src/new.py").read_text() == "y"
    assert not (kit.home.parent / "g").exists()


async def test_full_runs_commands_in_subagents_too(kit, run):
    sub = [Call.shell("touch b"), "Sub"]
    kit.add(script_by_prompt(Go=[Call.shell("touch a"), Call.subagent("sub"), "Done"], sub=sub))
    await run(kit.grok(permissions="full"))
    assert list_names(kit.workspace) == ["a", "b"]


async def test_deny_takes_precedence_over_full(kit):
    kit.add(Call.shell("mkdir a"), Call.shell("touch b"), "Done")
    assert (await kit.grok(permissions="full", deny=["Bash(mkdir *)"]).run("Go")).ok
    assert list_names(kit.workspace) == ["b"]


async def test_rules_allow_what_they_name_and_anything_else_fails_the_run(kit):
    kit.add(Call.shell("seq 3"), Call.write("b", "x"))
    result = await kit.grok(permissions="rules", allow=["Bash(seq *)"]).run("Go", check=False)
    assert result.error.kind == "permission"
    assert result.exit_code == 0
    assert kit.requests[-1].texts("tool") == ["exit: 0\n1\n2\n3\n"]
    assert list_names(kit.workspace) == []


@pytest.mark.parametrize("tools", [[], ["grep", "read_file", "run_terminal_command"]])
async def test_the_model_is_offered_only_the_named_tools(kit, run, tools):
    kit.add(Call.write("a", "x"), "Done")
    await run(kit.grok(tools=tools, permissions="full"))
    assert sorted(kit.requests[0].tools) == tools
    assert list_names(kit.workspace) == []


@pytest.mark.parametrize(
    "tools", [["web_search"], ["x_search"], ["read_file", "web_search", "x_search"]]
)
async def test_tools_selects_the_hosted_searches(create_kit, run, tools):
    kit = create_kit("Done", backend="responses")
    await run(kit.grok(tools=tools, permissions="full"))
    assert sorted(kit.requests[0].tools) == tools


@pytest.mark.parametrize("rule", ["WebSearch", "*"])
async def test_deny_removes_the_hosted_searches_from_subagents_too(create_kit, rule):
    kit = create_kit(
        script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=["Sub"]), backend="responses"
    )
    await kit.grok(permissions="full", deny=[rule]).run("Go")
    assert len(kit.requests) == (2 if rule == "*" else 3)
    assert not any({"web_search", "x_search"} & set(request.tools) for request in kit.requests)


async def test_every_known_tool_name_is_one_that_the_filter_knows(kit):
    excluded = ("write", "x_search")
    tools = [name for name, tool in TOOLS.items() if not tool.variant_of and name not in excluded]
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=["Sub"]))
    await kit.grok(tools=tools, permissions="full").run("Go")
    assert [set(request.tools) - set(tools) for request in kit.requests] == [set()] * 3


async def test_a_cli_that_ignores_the_filter_is_stopped(create_fake):
    offer = line("available_commands", tools=["grep", "write"])
    with pytest.raises(RunError, match="also offers write"):
        await create_fake(f"print({offer!r}, flush=True); time.sleep(60)", tools=["grep"]).run("Go")


@pytest.mark.skipif(not shutil.which("bwrap"), reason="the CLI's sandbox needs bubblewrap")
async def test_the_sandbox_binds_commands_in_subagents_too(kit, run):
    (kit.workspace / "secret").write_text("heron")
    profile = f'[profiles.hidden]\nextends = "workspace"\ndeny = ["{kit.workspace}/secret"]\n'
    (kit.home / "sandbox.toml").write_text(profile)
    read_secret = Call.shell("cat secret; echo tried")
    kit.add(
        script_by_prompt(Go=[read_secret, Call.subagent("sub"), "Done"], sub=[read_secret, "Sub"])
    )
    await run(kit.grok(permissions="full", sandbox="hidden"))
    outputs = [request.texts("tool")[0] for request in kit.requests if request.after_tools]
    assert [("tried" in output, "heron" in output) for output in outputs] == [(True, False)] * 3
