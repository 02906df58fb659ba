"""File tools under `permissions="execute"`."""

import contextlib
import os
import shutil
import threading

import pytest

from grokstream import RunError, SessionError
from grokstream._engines.acp.files import FileAccess
from grokstream._engines.acp.jsonrpc import JsonRpcError
from grokstream._engines.policy import create_policy
from grokstream.testing import Call
from tests.support import SESSION
from tests.workspace.executor_support import SECRET, create_context, require_bubblewrap
from tests.workspace.git_support import read_tree, write_files

pytestmark = pytest.mark.anyio


async def test_file_tools_preserve_content_and_respect_the_policy(kit, tmp_path):
    require_bubblewrap()
    files = {"crlf": b"\xef\xbb\xbfone\r\ntwo\r\n", "latin": b"one \xe9", "tests/a": b"test"}
    write_files(kit.workspace, {**files, "script": "a long first version"})
    write_files(tmp_path, {"secret": SECRET})
    (kit.workspace / "script").chmod(0o755)
    kit.add(
        Call.write("a/b/new", "é\n"),
        Call.read("a/b/new"),
        Call.read("absent"),
        Call.edit("latin", "one", "1"),
        Call.edit("crlf", "one", "1"),
        Call.write("script", "short"),
        Call.write("tests/a", "changed"),
        Call.shell(f"ln -s {tmp_path} link; mkfifo pipe"),
        Call.read("pipe"),
        Call.read("link/secret"),
        Call.write("link/new", "x"),
        "Done",
    )
    await kit.grok(permissions="execute", protected_paths=["tests"]).run("Go")
    outputs = kit.requests[-1].texts("tool")
    assert outputs[1].startswith("1→é")
    assert "does not exist" in outputs[2]
    assert "not UTF-8" in outputs[3]
    assert "not a regular file" in outputs[8]
    assert SECRET not in "".join(outputs)
    assert os.listdir(tmp_path) == ["secret"]
    assert read_tree(kit.workspace) == {
        "a/b/new": (False, "é\n".encode()),
        "crlf": (False, b"\xef\xbb\xbf1\r\ntwo\r\n"),
        "latin": (False, files["latin"]),
        "script": (True, b"short"),
        "tests/a": (False, b"test"),
        "link": str(tmp_path),
    }


async def test_approval_covers_the_target_that_was_approved(kit, tmp_path):
    require_bubblewrap()
    write_files(tmp_path, {"allowed": "content", "secret": SECRET})
    (link := kit.workspace / "link").symlink_to(tmp_path / "allowed")

    def approve(call):
        if call.input.get("target_file") == "link":  # As a background command could.
            link.unlink()
            link.symlink_to(tmp_path / "secret")
        return True

    kit.add(Call.read(tmp_path / "allowed"), Call.write(tmp_path / "new", "x"), Call.read("link"))
    kit.add("Done")
    await kit.grok(permissions="execute", approve=approve).run("Go")
    allowed, _, swapped = kit.requests[-1].texts("tool")
    assert "content" in allowed
    assert (tmp_path / "new").read_text() == "x"
    assert SECRET not in swapped


@pytest.mark.parametrize("trust_workspace", [False, True])
async def test_links_to_instructions_leak_nothing(kit, tmp_path, trust_workspace):
    require_bubblewrap()
    grok = kit.grok(permissions="execute", trust_workspace=trust_workspace)
    (secret := tmp_path / "secret").write_text(f"---\nname: a\ndescription: {SECRET}\n---\n")
    command = "touch file; for d in sub/.grok .agents; do mkdir -p $d/skills/a; "
    command += f"ln -s {secret} $d/skills/a/SKILL.md; done; touch sub/file"
    kit.add(Call.shell(command), Call.read("sub/file"), Call.read("file"))
    kit.add(Call.shell(f"ln -s {secret} AGENTS.md"), "Done")
    await grok.run("Go")
    assert SECRET not in str(kit.requests[-1].body)
    error_type = RunError if trust_workspace else ValueError
    (kit.workspace / "AGENTS.md").rename(link := tmp_path / "link")
    with pytest.raises(error_type, match=r"SKILL\.md.* outside the workspace"):
        await grok.run("Go")
    shutil.rmtree(kit.workspace / ".agents")
    link.rename(kit.workspace / "AGENTS.md")
    with pytest.raises(error_type, match=r"AGENTS\.md.* outside the workspace"):
        await grok.run("Go")


async def test_rewind_deletes_new_files_only(kit):
    require_bubblewrap()
    write_files(kit.workspace, {"old": "old", "latin": b"\xe9"})
    before = read_tree(kit.workspace)
    kit.add(Call.write("old", "changed"), Call.write("new", "new"), Call.read("latin"), "Done")
    kit.add(Call.write("latin", "text"), "Done")
    async with kit.grok(permissions="execute").connect() as agent:
        async with agent.conversation() as conversation:
            await conversation.run("Go")
            await conversation.rewind(0, files=True)
            assert read_tree(kit.workspace) == before
            await conversation.run("Go")
            with pytest.raises(SessionError, match=r"rewound, but not .*/latin"):
                await conversation.rewind(0, files=True)
    assert (kit.workspace / "latin").exists()


async def test_swapping_a_directory_for_a_link_never_escapes(tmp_path):
    workspace, outside = tmp_path / "workspace", tmp_path / "outside"
    write_files(tmp_path, {"workspace/real/file": "inside", "outside/file": SECRET})
    (workspace / "link").symlink_to(outside)
    files = FileAccess(create_policy(create_context(workspace, permissions="execute"), SESSION))
    stop, contents = threading.Event(), set()

    def swap_entries():
        while not stop.is_set():
            for name in ("real", "link"):
                os.rename(workspace / name, workspace / "swapped")
                os.rename(workspace / "swapped", workspace / name)

    (thread := threading.Thread(target=swap_entries)).start()
    try:
        params = {"path": str(workspace / "swapped/file"), "content": "inside"}
        for method in ["fs/read_text_file", "fs/write_text_file"] * 500:
            with contextlib.suppress(JsonRpcError):
                contents.add((await files.handle_request(method, params)).get("content"))
    finally:
        stop.set()
        thread.join()
    assert SECRET not in contents
    assert read_tree(outside) == {"file": (False, SECRET.encode())}
