"""The agent profile: what it carries, and the runs in which the CLI would drop it."""

import json
import shlex
import tempfile
import time

import psutil
import pytest

from grokstream.testing import Call, Reply
from tests.support import line, list_children, write_cli

CODEX = 'agent_type = "codex"\n'
AGENT = "---\nname: narrow\ndescription: Test\ntools: [read_file, grep]\n---\nBe narrow."


def create_escape(kit):
    """Return a call that writes outside the workspace, and the path that it would create."""
    (kit.workspace / "link").symlink_to(kit.workspace.parent)
    return Call.write("link/escaped", "x"), kit.workspace.parent / "escaped"


def create_wrapper(kit, tmp_path):
    """A CLI that ignores `--agent`: a cause that no configuration file shows."""
    drop_flag = 'for a; do shift; case $a in --agent=*) ;; *) set -- "$@" "$a";; esac; done'
    script = f'#!/bin/sh\n{drop_flag}\nexec {shlex.quote(str(kit.executable))} "$@"\n'
    return write_cli(tmp_path / "wrapper", script)


@pytest.mark.parametrize("cause", ["agent_type", "allow_managed_hooks_only"])
async def test_a_known_cause_selects_acp_or_fails_before_the_run(create_kit, cause):
    kit = create_kit(config=CODEX if cause == "agent_type" else "")
    if cause != "agent_type":
        (kit.home / "requirements.toml").write_text(f"{cause} = true\n")
    call, escaped = create_escape(kit)
    result = await kit.grok(permissions="edit", protocol="headless").run("Go", check=False)
    assert result.error.kind == "config"
    assert cause in result.error.message
    assert kit.requests == []
    kit.add(call, Call.write("inside", "x"), "Done")
    assert (await kit.grok(permissions="edit").run("Go")).answer == "Done"
    assert not escaped.exists()
    assert (kit.workspace / "inside").exists()


async def test_the_codex_tools_are_confined(create_kit):
    def add_file(path):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+public\n*** End Patch"
        return Call("apply_patch", {"patch": patch})

    kit = create_kit(config=CODEX)
    _, escaped = create_escape(kit)
    paths = kit.workspace / "a", kit.home / "config.toml"
    reads = [Call("read_file", {"file_path": str(path)}) for path in paths]
    kit.add(add_file("link/escaped"), add_file("a"), *reads, "Done")
    await kit.grok(permissions="edit").run("Go")
    *_, inside_output, outside_output = kit.requests[-1].texts("tool")
    assert not escaped.exists()
    assert "public" in inside_output
    assert "denied" in outside_output


@pytest.mark.parametrize("session", ["new", "resumed", "long workspace path"])
async def test_an_unknown_cause_stops_the_cli_while_the_host_is_blocked(kit, tmp_path, session):
    if session == "long workspace path":
        kit.workspace = kit.workspace / ("x" * 250)
        kit.workspace.mkdir()
    options = {}
    if session == "resumed":
        kit.add("First")
        options["resume"] = await kit.grok().capture((await kit.grok().run("Go")).session_id)
    call, escaped = create_escape(kit)
    kit.add(lambda request: "Done" if request.after_tools else Reply("Wait", [call], delay=0.1))
    grok = kit.grok(permissions="edit", executable=create_wrapper(kit, tmp_path))
    async with grok.stream("Go", check=False, **options) as stream:
        deadline = time.monotonic() + 30
        assert list_children()
        while time.monotonic() < deadline and is_any_child_running():
            time.sleep(0.02)
        async for _ in stream:
            pass
    assert stream.result.error.kind == "config"
    assert not escaped.exists()


def is_any_child_running():
    try:
        return any(child.status() != psutil.STATUS_ZOMBIE for child in list_children())
    except psutil.NoSuchProcess:
        return True


async def test_slow_hooks_of_the_user_do_not_fail_the_check(create_kit):
    hook = '[[hooks.{}]]\nhooks = [{{type = "command", command = "sleep {}"}}]\n'
    config = hook.format("SessionStart", 1) + hook.format("UserPromptSubmit", 0.2)
    assert (await create_kit("Done", config=config).grok().run("Go")).answer == "Done"


async def test_a_stand_in_needs_no_hook_even_on_a_resume(kit, create_fake):
    kit.add("First")
    snapshot = await kit.grok().capture((await kit.grok().run("Go")).session_id)
    call = line("tool_call", toolCallId="1", toolName="write")
    grok = create_fake(
        f"print({call!r}); print_text('Done'); time.sleep(0.1); print_end()", permissions="edit"
    )
    assert (await grok.run("Go")).answer == "Done"
    assert (await grok.run("Go", resume=snapshot)).ok


async def test_a_hook_that_cannot_start_denies_the_call(kit):
    def delete_hook(request):
        [directory] = [p for p in kit.workspace.parent.parent.glob("*") if (p / "hook").exists()]
        (directory / "hook").unlink()
        return call

    call, escaped = create_escape(kit)
    kit.add(delete_hook, "Done")
    await kit.grok(permissions="edit").run("Go")
    assert not escaped.exists()


async def test_the_hook_runs_from_a_directory_with_shell_syntax(kit, tmp_path, monkeypatch):
    directory = tmp_path / "a '$UNSET' ${X} é"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    call, escaped = create_escape(kit)
    kit.add(call, Call.write("inside", "x"), "Done")
    await kit.grok(permissions="edit").run("Go")
    assert not escaped.exists()
    assert (kit.workspace / "inside").exists()


@pytest.mark.parametrize("settings", [{"max_turns": 1}, {"tools": ["grep"]}])
async def test_a_warm_limit_that_the_cli_would_drop_is_refused(create_kit, settings):
    kit = create_kit(config=CODEX)
    async with kit.grok(**settings).connect() as agent:
        result = await agent.run("Go", check=False)
    assert result.error.kind == "config"
    assert f"`{next(iter(settings))}`" in result.error.message
    assert kit.requests == []


async def test_an_agent_type_that_only_the_cli_knows_is_detected(kit):
    config = kit.home / "config.toml"
    patch = '[[version_overrides]]\nminimum_version = "1.0.0"\n[version_overrides.model.other]\n'
    config.write_text(config.read_text() + patch + CODEX)
    result = await kit.grok(model="other", max_turns=1, protocol="acp").run("Go", check=False)
    assert result.error.kind == "config"
    assert "`max_turns`" in result.error.message
    async with kit.grok(max_turns=1).connect() as agent, agent.conversation() as conversation:
        with pytest.raises(ValueError, match="`max_turns`"):
            await conversation.set_model("other")
    assert kit.requests == []


@pytest.mark.parametrize("source", ["name", "definition", "GROK_AGENT"])
async def test_the_agent_that_the_user_selected_keeps_its_limits(create_kit, run, source):
    kit = create_kit("Done")
    path = kit.home / "agents" / "narrow.md"
    path.parent.mkdir()
    path.write_text(AGENT)
    env = {source: "narrow"} if source == "GROK_AGENT" else {}
    with (kit.home / "config.toml").open("a") as config:
        value = json.dumps("narrow" if source == "name" else str(path))
        config.write("" if env else f"[agent]\n{source} = {value}\n")
    await run(kit.grok(permissions="edit", rules="Rule one", env=env))
    assert set(kit.requests[0].tools) == {"read_file", "grep", "search_tool", "use_tool"}
    assert "Rule one" in kit.requests[0].texts("system")[0]
    result = await run(kit.grok(permissions="full", tools=["write"], env=env), check=False)
    assert result.error.kind == "config"
    assert source in result.error.message


async def test_a_resume_keeps_the_users_agent_and_refuses_to_lose_the_rules(create_kit, run):
    kit = create_kit("One", "Two", config='[agent]\nname = "explore"\n')
    grok = kit.grok()
    snapshot = await grok.capture((await run(grok)).session_id)
    await run(grok, fork=snapshot)
    result = await run(kit.grok(rules="Rule one"), fork=snapshot, check=False)
    assert kit.requests[1].tools == kit.requests[0].tools
    assert "run_terminal_command" not in kit.requests[1].tools
    assert "`rules`" in result.error.message


async def test_rules_outlast_a_change_of_model(kit):
    kit.add("One", "Two")
    async with kit.grok(rules="Rule one").connect() as agent, agent.conversation() as conversation:
        await conversation.run("Go")
        await conversation.set_model("other")
        await conversation.run("Go")
    assert [request.texts("system")[0].count("Rule one") for request in kit.requests] == [1, 1]


@pytest.mark.parametrize("setting", ["rules", "system_prompt"])
async def test_instructions_reach_the_model_and_no_command_line(kit, run, setting):
    def reply_with_command_lines(request):
        return " ".join(argument for child in list_children() for argument in child.cmdline())

    text = 'Private ${{ 1 + 1 }} ${% raw %} "\\n\n---\n\x7f\x1b\u2028😀 ' + "x" * 200_000
    kit.add(reply_with_command_lines)
    result = await run(kit.grok(permissions="full", **{setting: text}))
    assert str(kit.executable) in result.answer
    assert "Private" not in result.answer
    assert text in kit.requests[0].texts("system")[0]


async def test_hook_runs_without_a_shell_on_path(kit, tmp_path):
    kit.add(Call.read("/etc/passwd"), "Done")
    assert (await kit.grok(env={"PATH": str(tmp_path)}).run("Go")).ok
    assert "root:" not in kit.requests[-1].texts("tool")[0]
