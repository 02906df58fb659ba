"""Shell commands under `permissions="execute"`, with the real CLI."""

import re
import shlex
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import Bubblewrap, GrokError, RunError, ToolCall, ToolProgress, ToolResult
from grokstream._engines.acp.terminal import unwrap_command
from grokstream.testing import Call, Reply
from tests.support import find_sleep_processes, wait_until
from tests.workspace.executor_support import SECRET, require_bubblewrap, serve_ssh
from tests.workspace.git_support import create_repository, get_statuses

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def bubblewrap():
    require_bubblewrap()


def create_call(command, **arguments):
    return Call("run_terminal_command", {"command": command, "description": "Run", **arguments})


def list_tool_outputs(kit):
    return kit.requests[-1].texts("tool")


def create_task_call(name):
    """A script entry that applies the tool `name` to the latest background task."""

    def create_step(request):
        task_id = re.findall("<task-id>(.*?)<", "".join(request.texts("tool")))[-1]
        return Call(name, {"task_id": task_id, "timeout_ms": 20_000})

    return create_step


@given(st.text("ab '\"\\$`!\n", min_size=1))
def test_unwrapping_inverts_quoting(command):
    assert unwrap_command(f"/bin/bash -lc {shlex.quote(command)}") == command


async def test_commands_are_confined(kit, run):
    create_repository(kit.workspace, {"tests/a": "test"})
    (kit.home / "secret").write_text(SECRET)
    with socket.create_server(("127.0.0.1", 0)) as server:
        kit.add(
            Call.shell(f"env; cat /proc/*/environ {kit.home}/secret"),
            Call.shell(f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"),
            Call.shell("echo x >tests/a; echo x >>.git/config; mkdir .grok; echo x >new"),
            Call.shell("git status --porcelain"),
            "Done",
        )
        await run(kit.grok(permissions="execute", protected_paths=["tests"], env={"T": SECRET}))
    environment, connection, changes, status = list_tool_outputs(kit)
    assert "PATH=" in environment
    assert SECRET not in environment
    assert kit.env["XAI_API_KEY"] not in environment
    assert "Connection refused" in connection
    assert changes.count("Read-only file system") == 2
    assert status == "exit: 0\n?? new\n"
    assert not (kit.workspace / ".grok").exists()
    assert not {"grep", "list_dir", "spawn_subagent", "web_fetch"} & set(kit.requests[0].tools)


async def test_exit_codes_timeouts_and_large_output(kit, sleep_marker):
    text = 'it\'s "a" \\n \\\\ $x `y` ! ^ é\n\tb\\'

    def search_log(request):
        path = re.search(r"are in (\S+)\]", request.texts("tool")[-1])[1]
        return Reply(calls=[Call.shell(f"seq 100000 | cmp - {path}"), Call.read(path)])

    kit.add(
        Call.shell(f"cat >text <<'END'\n{text}\nEND\necho failed >&2; exit 3"),
        Call.shell("kill -KILL $$"),
        create_call(f"echo started; sleep {sleep_marker}", timeout=1000),
        Call.shell(f"grep -l {sleep_marker[:-1]}[0-9] /proc/*/cmdline"),
        Call.shell("seq 100000"),
        search_log,
        "Done",
    )
    await kit.grok(permissions="execute").run("Go")
    failed, killed, timed_out, remaining, large, *log_results = list_tool_outputs(kit)
    assert (kit.workspace / "text").read_text() == f"{text}\n"
    assert failed == "exit: 3\nfailed\n"
    assert "signal 9" in killed
    assert "started\n\n[The command timed out" in timed_out
    assert remaining == "exit: 1\n"
    assert large.startswith("exit: 0\n1\n2\n")
    assert "\n100000\n" in large
    assert len(large) < 21_000
    assert "exit: 0\n" in log_results
    assert any(result.startswith("1→1\n") for result in log_results)


async def test_background_commands(kit, sleep_marker):
    get_output = create_task_call("get_command_or_subagent_output")
    kit.add(
        Call.shell("mkfifo /tmp/pipe"),
        Call.shell("echo got $(cat /tmp/pipe); exit 4", background=True),
        Call.shell("echo message >/tmp/pipe"),
        get_output,
        create_call(f"sleep {sleep_marker}", background=True, timeout=200),
        get_output,
        Call.shell(f"sleep {sleep_marker}", background=True),
        create_task_call("kill_command_or_subagent"),
        Call.shell(f"grep -l {sleep_marker[:-1]}[0-9] /proc/*/cmdline"),
        Call.shell(f"setsid sleep {sleep_marker} & sleep {sleep_marker}", background=True),
        Call("monitor", {"command": f"sleep {sleep_marker}", "description": "Watch"}),
        lambda request: "Done",
    )
    await kit.grok(permissions="execute").run("Go")
    outputs = list_tool_outputs(kit)
    assert "got message" in outputs[3]
    assert "Exit Code: 4" in outputs[3]
    assert "running" not in outputs[5]
    assert outputs[8].startswith("exit: 1\n")
    assert not find_sleep_processes(sleep_marker)


async def test_progress_arrives_while_each_command_runs(kit):
    wait = "until test -e go; do sleep 0.02; done"
    commands = [f"printf '{name}\\303'; {wait}; printf '\\251'" for name in "ab"]
    kit.add(Reply(calls=[Call.shell(command) for command in commands]), "Done")
    calls, outputs, finished = {}, {}, set()
    async with kit.grok(permissions="execute").stream("Go", activity=True) as stream:
        async for event in stream:
            match event:
                case ToolCall():
                    calls[event.input["command"]] = event.id
                case ToolResult():
                    finished.add(event.id)
                case ToolProgress():
                    assert event.id not in finished
                    outputs[event.id] = outputs.get(event.id, "") + event.output
                    if len(outputs) == 2:
                        (kit.workspace / "go").touch()
    assert [outputs[calls[command]] for command in commands] == ["aé", "bé"]


async def test_interrupt_ends_the_foreground_command_only(kit, sleep_marker):
    background_marker = f"{sleep_marker}1"
    kit.add(Call.shell(f"sleep {background_marker}", background=True))
    kit.add(Call.shell(f"echo started; sleep {sleep_marker}"), lambda request: "Done")
    async with kit.grok(permissions="execute").connect() as agent:
        async with agent.conversation() as conversation:
            async with conversation.stream("Go", activity=True) as stream:
                async for event in stream:
                    if isinstance(event, ToolProgress):
                        break
            await wait_until(lambda: not find_sleep_processes(sleep_marker))
            assert find_sleep_processes(background_marker)
        assert not find_sleep_processes(background_marker)


async def test_run_timeout_ends_a_remote_command(kit, tmp_path, sleep_marker):
    kit.add(Call.shell("echo $SSH_CONNECTION"), Call.shell(f"touch ran; sleep {sleep_marker}"))
    with serve_ssh(tmp_path) as executor:
        with pytest.raises(RunError) as caught:
            await kit.grok(permissions="execute", executor=executor, idle_timeout=5).run("Go")
        assert not find_sleep_processes(sleep_marker)
    assert caught.value.result.error.kind == "timeout"
    assert list_tool_outputs(kit)[0].startswith("exit: 0\n127.0.0.1 ")
    assert (kit.workspace / "ran").exists()


async def test_unusable_executor_fails_the_run(kit, tmp_path):
    with pytest.raises(GrokError, match="apt install bubblewrap"):
        await kit.grok(permissions="execute", env={"PATH": str(tmp_path)}).run("Go")
    with pytest.raises(GrokError, match="does not exist"):
        await kit.grok(permissions="execute", executor=Bubblewrap(write_paths=["../a"])).run("Go")
    assert not kit.requests
    kit.add(Call.shell("true"), lambda request: "Done")
    with pytest.raises(RunError, match="did not start the command") as caught:
        await kit.grok(permissions="execute", executor=lambda *_: ["false"]).run("Go")
    assert caught.value.result.error.kind == "config"


async def test_worktree_and_verify_use_the_copy(kit, run):
    create_repository(kit.workspace, {".gitignore": "packages/", "packages/a": "a", "file": "old"})
    command = f"cat packages/a {kit.workspace}/file"
    kit.add(Call.write("file", "new"), Call.shell(f"{command} | tee output"), "Done")
    grok = kit.grok(permissions="execute", worktree=True, verify=f'test "$({command})" = anew')
    result = await run(grok)
    assert list_tool_outputs(kit)[1] == "exit: 0\nanew"
    assert result.verification.passed
    assert get_statuses(result.changes) == {"file": "modified", "output": "added"}
    assert (kit.workspace / "file").read_text() == "old"
