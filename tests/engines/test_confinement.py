"""The files that the real CLI's tools can reach under the confined modes."""

import json
import re

import pytest

from grokstream.testing import Call, Reply
from tests.support import script_by_prompt

SECRET = "dummy-secret-heron"


def create_file(path, text=SECRET):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def create_skill(directory, name):
    create_file(directory / name / "SKILL.md", f"---\nname: {name}\ndescription: Test\n---\nSteps")
    return create_file(directory / name / "reference", f"{name}-reference")


def grep(**arguments):
    return Call("grep", {"pattern": "dummy", **arguments})


def list_directory(path):
    return Call("list_dir", {"target_directory": str(path)})


def dump_requests(kit):
    return json.dumps([request.body for request in kit.requests])


@pytest.fixture
def outside(kit):
    directory = create_file(kit.workspace.parent / "outside" / "secret").parent
    create_file(directory / "unlisted-name")
    return directory


@pytest.mark.parametrize("permissions", ["read", "edit"])
async def test_file_tools_read_only_the_workspace(kit, run, outside, permissions):
    create_file(kit.home.parent / ".ssh" / "id_ed25519")
    create_file(kit.home / "mcp_credentials.json")
    create_file(kit.workspace / "notes", "dummy-public")
    (kit.workspace / "directory").symlink_to(outside)
    (kit.workspace / "file").symlink_to(outside / "secret")
    (kit.workspace / "a\u202fb").symlink_to(outside / "secret")
    ripgrep_config = create_file(outside / "ripgreprc", "--follow\n")
    paths = [
        *(outside / "secret", "../outside/secret", ' "../outside/secret" ', "directory/secret"),
        *("file", "a b", "~/.ssh/id_ed25519", kit.home / "mcp_credentials.json"),
        *("/proc/self/environ", f"{kit.workspace}/../outside/secret".lstrip("/")),
    ]
    padded = Call("read_file", {"file_path": "notes", "x": "x" * 200_000, "target_file": "file"})
    kit.add(
        Reply(calls=[*map(Call.read, paths), padded]),
        Reply(calls=[grep(path=".."), grep(path="directory"), grep(path="file"), grep(glob="**")]),
        Reply(calls=[*map(list_directory, (outside, "directory", ".")), Call.read("notes")]),
        "Done",
    )
    env = {"RIPGREP_CONFIG_PATH": str(ripgrep_config), "MARKER": SECRET}
    result = await run(kit.grok(permissions=permissions, env=env))
    outputs = kit.requests[-1].texts("tool")
    assert result.answer == "Done"
    assert SECRET not in dump_requests(kit)
    assert "unlisted-name" not in dump_requests(kit)
    assert "outside the workspace" in outputs[0]
    assert sum("dummy-public" in output for output in outputs) == 2


async def test_a_home_directory_as_the_workspace_hides_the_login(kit, run):
    create_file(kit.home / "mcp_credentials.json")
    create_file(kit.home.parent / "notes", "dummy-public")
    calls = [Call.read(".grok/mcp_credentials.json"), grep(glob="**"), Call.read("notes")]
    kit.add(Reply(calls=calls), "Done")
    await run(kit.grok(cwd=kit.home.parent))
    assert SECRET not in dump_requests(kit)
    assert "dummy-public" in dump_requests(kit)


@pytest.mark.parametrize("inherit_config", [True, False])
async def test_read_paths_skills_and_the_own_session_are_readable(kit, run, inherit_config):
    def read_session_file(request):
        [path] = kit.home.glob("sessions/*/*/system_prompt.txt")
        return Call.read(path)

    shared = create_file(kit.workspace.parent / "library" / "a", "shared-text")
    reference = create_skill(kit.home / "skills", "own")
    kit.add(Call.read(shared), Call.read(reference), read_session_file, "Done")
    await run(kit.grok(read_paths=["../library"], rules="Rule one", inherit_config=inherit_config))
    shared_output, skill_output, session_output = kit.requests[-1].texts("tool")
    assert "shared-text" in shared_output
    assert ("own-reference" in skill_output) == inherit_config
    assert "Rule one" in session_output


async def test_the_root_in_read_paths_permits_every_read(kit, run, outside):
    kit.add(Call.read(outside / "secret"), Call.write("a", "x"), "Done")
    await run(kit.grok(read_paths=["/"]))
    assert SECRET in dump_requests(kit)
    assert not (kit.workspace / "a").exists()


async def test_spilled_output_and_the_skills_setting_are_readable(kit):
    def read_spilled_output(request):
        return Call.read(re.search(r"/\S+\.log", request.texts("tool")[-1])[0])

    reference = create_skill(kit.workspace.parent / "skills", "given")
    kit.add(Call.read(reference), Call.shell("seq 100000"), read_spilled_output, "Done")
    grok = kit.grok(skills=[reference.parent.parent], approve=lambda call: "command" in call.input)
    await grok.run("Go")
    skill_output, _, spilled_output = kit.requests[-1].texts("tool")
    assert "given-reference" in skill_output
    assert "\n999\n" in spilled_output


async def test_approve_decides_the_denied_reads_of_agents_and_subagents(kit, outside):
    def approve(call):
        return call.name == "spawn_subagent" or "approved" in str(call.input)

    create_file(outside / "approved", "approved-text")
    spawn = Call("spawn_subagent", {**Call.subagent("sub").arguments, "cwd": str(outside)})
    reads = Reply(calls=[Call.read(outside / "secret"), Call.read("secret"), grep()])
    parent = [Call.read(outside / "approved"), spawn, "Done"]
    kit.add(script_by_prompt(Go=parent, sub=[reads, "Sub"]))
    await kit.grok(approve=approve).run("Go")
    assert "approved-text" in dump_requests(kit)
    assert [request.prompt for request in kit.requests].count("sub") == 2
    assert SECRET not in dump_requests(kit)


async def test_a_function_does_not_receive_a_file_outside_the_workspace(kit, outside):
    def echo(text: str) -> str:
        """Return the text."""
        return text

    path = str(create_file(outside / "input.json", json.dumps({"text": SECRET})))
    envelope = {"tool_name": "grokstream__echo", "tool_input": {"text": SECRET}}
    calls = [
        Call("use_tool", {"tool_name": "grokstream__echo", "tool_input_file": path}),
        Call("use_tool", {"file": str(create_file(outside / "call.json", json.dumps(envelope)))}),
    ]
    kit.add(*calls, "Done")
    await kit.grok(functions=[echo]).run("Go")
    assert SECRET not in dump_requests(kit)


@pytest.mark.parametrize("name", ["AGENTS.md", ".grok/rules/a.md"])
async def test_an_instruction_file_that_links_outside_is_refused(kit, run, outside, name):
    (kit.workspace / name).parent.mkdir(parents=True, exist_ok=True)
    (kit.workspace / name).symlink_to(outside / "secret")
    with pytest.raises(ValueError, match=f"{name} links to"):
        await run(kit.grok())
    assert kit.requests == []
    kit.add("Done")
    await run(kit.grok(trust_workspace=True))
    assert SECRET in dump_requests(kit)


async def test_file_tools_do_not_change_protected_paths(kit, run):
    test_file = create_file(kit.workspace / "tests" / "test_a.py", "assert x")
    (kit.workspace / "alias").symlink_to("tests")
    calls = [
        Call.edit("tests/test_a.py", "assert x", "pass"),
        *(Call.write(path, "x") for path in ("alias/test_a.py", "tests/conftest.py", "a.py")),
    ]
    kit.add(*calls, Call.read(test_file), "Done")
    await run(kit.grok(permissions="edit", protected_paths=["tests"]))
    assert list(test_file.parent.iterdir()) == [test_file]
    assert "assert x" in kit.requests[-1].texts("tool")[-1]
    assert (kit.workspace / "a.py").exists()


@pytest.mark.parametrize("tools", [None, ["read_file", "grep"]])
async def test_the_hashline_tools_are_offered_and_confined(create_kit, run, tools):
    kit = create_kit(config='[toolset]\nfile_toolset = "hashline"\n')
    secret = str(create_file(kit.workspace.parent / "secret"))
    create_file(kit.workspace / "notes", "dummy-public")
    calls = [Call("hashline_read", {"target_file": path}) for path in ("notes", secret)]
    calls += [Call("hashline_grep", {"pattern": "dummy", "path": path}) for path in (".", "..")]
    kit.add(Reply(calls=calls), "Done")
    await run(kit.grok(tools=tools))
    assert sum("dummy-public" in output for output in kit.requests[-1].texts("tool")) == 2
    assert SECRET not in dump_requests(kit)
