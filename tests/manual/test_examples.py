"""The examples, run as a user would. Those of the integrations are tested beside them."""

import contextlib
import json
import socket
import subprocess
import sys

import httpx
import psutil

from grokstream.testing import Call, Reply, Tokens
from tests.support import EXAMPLES, find_free_port, run_example, wait_until_sync
from tests.workspace.executor_support import require_bubblewrap
from tests.workspace.git_support import create_repository, run_shell

ONE_CENT = Tokens(cost_ticks=10**8)


@contextlib.contextmanager
def start_server(kit, *arguments):
    """Start Python with a free port as its last argument. Yield the port and the process."""
    port = find_free_port()
    argv = [sys.executable, *arguments, str(port)]
    with subprocess.Popen(argv, env=kit.env, cwd=kit.workspace) as child:
        process = psutil.Process(child.pid)
        try:
            assert wait_until_sync(
                lambda: any(c.status == "LISTEN" for c in process.net_connections()), 30
            )
            yield port, process
        finally:
            descendants = process.children(recursive=True)
            child.kill()
            psutil.wait_procs(descendants, 1)


class ChatClient(contextlib.closing):
    def __init__(self, port, name):
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        super().__init__(self._socket)
        self.send_line(name)

    def __enter__(self):
        return self

    def send_line(self, line):
        self._socket.sendall(line.encode() + b"\r\n")

    def read_until(self, suffix):
        data = b""
        while not data.endswith(suffix.encode()):
            byte = self._socket.recv(1)
            assert byte, data
            data += byte
        return data.decode()

    def exchange_line(self, line, suffix="\n> "):
        self.send_line(line)
        return self.read_until(suffix)


def test_review_diff(kit):
    finding = {"file": "a.py", "line": 3, "severity": "bug", "message": "Off by one"}
    kit.add(json.dumps({"findings": [finding]}), "Looks fine")
    diff = "@@ -1,2 +1,3 @@\n+@cache\n+def f(): ...\n"
    process = run_example(kit, "review_diff.py", input=diff, text=True)
    assert process.returncode == 1
    assert process.stdout == "a.py:3: bug: Off by one\n"
    assert kit.requests[0].prompt.endswith(diff)
    process = run_example(kit, "review_diff.py", input=diff, text=True)
    assert process.returncode == 2
    assert "does not match the schema" in process.stderr


def test_batch(kit):
    kit.add(lambda _: Reply("A library.", usage=ONE_CENT))
    names = [f"repo{index}" for index in range(20)]
    for name in names:
        (kit.workspace / name).mkdir()
    process = run_example(kit, "batch.py", *names, text=True)
    assert process.stdout.splitlines() == [*(f"{name}: A library." for name in names), "$0.20"]
    assert "20/20" in process.stderr


def test_fix_issues(kit, tmp_path):
    def reply_to_issue(request):
        if request.texts("tool"):
            return Reply("Done", usage=ONE_CENT)
        content = "correct" if "Easy issue" in request.prompt else "wrong"
        return Reply(calls=[Call.write("a.txt", content)], usage=ONE_CENT)

    require_bubblewrap()
    kit.add(reply_to_issue)
    create_repository(kit.workspace, {"a.txt": "old"})
    (easy_path := tmp_path / "1.md").write_text("Easy issue")
    (hard_path := tmp_path / "2.md").write_text("Hard issue")
    flags = ["--verify=grep correct a.txt", "--max-cost=1"]
    process = run_example(kit, "fix_issues.py", *flags, easy_path, hard_path, text=True)
    assert sorted(process.stdout.splitlines()) == [
        f"{easy_path}: fixed, see {easy_path}.patch",
        f"{hard_path}: failed (verification), see {hard_path}.failed.patch",
        "Known cost: $0.06 of $1.00",
    ]
    assert process.returncode == 1
    assert "2/2" in process.stderr
    assert run_shell(kit.workspace, f"git apply {easy_path}.patch; cat a.txt") == "correct"


def test_trio_nursery(kit):
    kit.add(lambda request: Reply("With nox.", delay=0 if "README" in request.prompt else 300))
    process = run_example(kit, "trio_nursery.py", check=True)
    assert process.stdout == b"With nox.\n"
    assert process.stderr == b""


def test_sse_server(kit):
    kit.add(Reply("Hel", drop=True), "Hello", Reply(["word "] * 3000, delay=0.1))
    arguments = ["-m", "uvicorn", "--app-dir", EXAMPLES, "sse_server:app", "--port"]
    with (
        start_server(kit, *arguments) as (port, process),
        httpx.Client(trust_env=False, timeout=30) as client,
    ):
        url, question = f"http://127.0.0.1:{port}/ask", {"prompt": "Go"}
        expected = 'event: reset\ndata: "Hello"\n\nevent: answer\ndata: "Hello"\n\n'
        assert client.post(url, json=question).text.endswith(expected)
        assert client.post(url, json={"prompt": " "}).status_code == 422
        with client.stream("POST", url, json=question) as response:
            lines = response.iter_lines()
            assert next(lines) == "event: text"
            assert process.children()
        assert wait_until_sync(lambda: not process.children(), 5)


def test_approval_chat_serves_several_users_and_survives_a_restart(kit):
    with start_server(kit, EXAMPLES / "approval_chat.py") as (port, process):
        with ChatClient(port, "ann") as ann, ChatClient(port, "bob") as bob:
            kit.add(Call.write("denied.txt", "x"))
            ann.read_until("> ")
            assert "denied.txt" in ann.exchange_line("Write two files", "[y/N] ")

            kit.add(Call.question("Which colour?", ["red", "blue"]), "Blue it is.")
            bob.read_until("> ")
            bob.exchange_line("Choose a colour", "Which colour? [red, blue] ")
            assert bob.exchange_line("blue") == "Blue it is.\n> "
            assert "blue" in kit.requests[-1].texts("tool")[0]

            kit.add(Call.shell("echo live-$((1+1)) | tee allowed.txt"), "One is written.")
            ann.exchange_line("n", "[y/N] ")
            assert ann.exchange_line("y") == "live-2\nOne is written.\n> "
            descendants = process.children(recursive=True)
            assert [child.name() for child in descendants].count("grok") == 1
            with ChatClient(port, "ann") as duplicate:
                assert "in use" in duplicate.read_until("\n")
    assert [path.name for path in kit.workspace.iterdir()] == ["allowed.txt"]

    kit.add("Two files.")
    with start_server(kit, EXAMPLES / "approval_chat.py") as (port, _):
        with ChatClient(port, "ann") as ann:
            ann.read_until("> ")
            assert ann.exchange_line("What did I ask?") == "Two files.\n> "
    assert "One is written." in kit.requests[-1].texts("assistant")
    assert "Blue it is." not in kit.requests[-1].texts("assistant")


def test_approval_chat_steers_stops_and_saves_on_disconnection(kit):
    with start_server(kit, EXAMPLES / "approval_chat.py") as (port, _):
        with ChatClient(port, "ann") as ann:

            def reply_until_steered(request):
                if any("Use French" in text for text in request.texts("user")):
                    return Reply(["Bonjour"] + [" "] * 3000, delay=0.1)
                return Reply("Working", [Call.read(f"{len(kit.requests)}.txt")], delay=0.1)

            kit.add(reply_until_steered)
            ann.exchange_line("Greet me", "Working")
            ann.exchange_line("Use French", "Bonjour")
            assert "stopped" in ann.exchange_line("/stop")
            (snapshot_path,) = kit.home.parent.glob(".local/state/approval_chat/*")
            snapshot_path.unlink()
            ann.exchange_line("Continue", "Bonjour")
        assert wait_until_sync(snapshot_path.exists)
