"""What becomes of a run's changes and of its session."""

import json
import signal
import subprocess

import pytest

from grokstream.testing import Call, Reply
from tests.cli.support import run_command, start_command
from tests.support import wait_until_sync
from tests.workspace.executor_support import require_bubblewrap
from tests.workspace.git_support import run_shell

EDIT = ["Fix it", "--permissions=edit"]
WRITE_NEW = Call.write("a.txt", "new\n")


def run_suggested_command(directory, stderr):
    run_shell(directory, stderr.split("To apply them: ")[1].splitlines()[0])


def test_worktree_alone_saves_a_patch(kit, repository, command_options):
    kit.add(Call.shell("echo new > ../a.txt"), "Done")
    process = run_command("Go", "--permissions=full", "--worktree", "--cwd=sub", **command_options)
    assert process.stdout == "Done\n"
    assert (repository / "a.txt").read_text() == "old\n"
    run_suggested_command(repository / "sub", process.stderr)
    assert (repository / "a.txt").read_text() == "new\n"


def test_execute_verify_apply_and_patch(kit, repository, command_options, tmp_path):
    require_bubblewrap()
    kit.add("Nothing to do", Call.shell("echo new > a.txt"), "Done")
    flags = ["--permissions=execute", "--verify=grep new a.txt", "--apply"]
    process = run_command("Fix it", *flags, "--patch", tmp_path / "fix.patch", **command_options)
    assert process.stdout == "Done\n"
    assert process.stderr.startswith("Attempt 1: the check failed.\nAttempt 2: the check passed.\n")
    assert (repository / "a.txt").read_text() == "new\n"
    assert b"\n+new\n" in (tmp_path / "fix.patch").read_bytes()


def test_failed_run_is_saved_and_not_applied(kit, repository, command_options):
    kit.add(WRITE_NEW, Reply("Bad request", status=400))
    process = run_command(*EDIT, "--apply", **command_options)
    assert process.returncode == 1
    assert (repository / "a.txt").read_text() == "old\n"
    run_suggested_command(repository, process.stderr)
    assert (repository / "a.txt").read_text() == "new\n"


def test_conflict_keeps_both_versions(kit, repository, command_options, tmp_path):
    def edit_original(request):
        (repository / "a.txt").write_text("concurrent\n")
        return "Done"

    kit.add(WRITE_NEW, edit_original)
    process = run_command(*EDIT, "--apply", **command_options)
    assert process.returncode == 1
    assert "a.txt" in process.stderr
    assert (repository / "a.txt").read_text() == "concurrent\n"
    assert b"\n+new\n" in next(tmp_path.glob("*.patch")).read_bytes()


def test_run_without_changes_empties_the_patch(kit, repository, command_options, tmp_path):
    kit.add("Done")
    (patch_path := tmp_path / "fix.patch").write_text("stale")
    process = run_command(*EDIT, "--patch", patch_path, **command_options)
    assert "No file changed." in process.stderr
    assert patch_path.read_bytes() == b""


def test_best_of_applies_the_winner(kit, repository, command_options, tmp_path):
    first_replies = [WRITE_NEW, Reply("Bad request", status=400)]
    kit.add(lambda request: "Done" if request.texts("tool") else first_replies.pop())
    flags = ["--best-of=2", "--apply", "-v", "--session", tmp_path / "session"]
    process = run_command(*EDIT, *flags, **command_options)
    assert process.stdout == "Done\n"
    assert process.stderr.count("] The candidate") == 2
    assert (repository / "a.txt").read_text() == "new\n"
    assert run_command("Continue", *flags, **command_options).returncode == 0
    assert kit.requests[-1].texts("assistant")[-1] == "Done"


def test_stopped_best_of_reports_the_discarded_changes(kit, repository, command_options):
    kit.add(lambda _: Reply("Slow", delay=300))
    with start_command(
        *EDIT, "--best-of=2", stdin=subprocess.DEVNULL, **command_options
    ) as process:
        assert wait_until_sync(lambda: len(kit.requests) == 2, 60)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("candidates are discarded.\n")
    assert process.returncode == 130


@pytest.mark.parametrize("exists", [False, True], ids=["missing", "empty"])
def test_session_continues(kit, command_options, tmp_path, exists):
    kit.add("First", "Second", "Third")
    if exists:
        (tmp_path / "session").touch()
    flags = ["Go", "--session", tmp_path / "session", "--json"]
    results = [json.loads(run_command(*flags, **command_options).stdout) for _ in range(3)]
    assert kit.requests[2].texts("assistant") == ["First", "Second"]
    assert results[2]["session_id"] == results[0]["session_id"]


def test_session_continues_after_a_failed_run(kit, command_options, tmp_path):
    kit.add("First", Reply("Bad request", status=400), "Third")
    flags = ["Go", "--session", tmp_path / "session"]
    assert [run_command(*flags, **command_options).returncode for _ in range(3)] == [0, 1, 0]
    assert kit.requests[2].texts("assistant") == ["First"]


def test_session_continues_its_patch(kit, repository, command_options, tmp_path):
    kit.add(WRITE_NEW, "First", Call.write("c.txt", "added\n"), "Second")
    flags = ["--session", tmp_path / "session", "--patch", tmp_path / "fix.patch"]
    for _ in range(2):
        process = run_command(*EDIT, *flags, **command_options)
        assert process.returncode == 0, process.stderr
    assert "First" in kit.requests[-1].texts("assistant")
    run_shell(repository, f"git apply {tmp_path}/fix.patch")
    assert (repository / "a.txt").read_text() == "new\n"
    assert (repository / "c.txt").read_text() == "added\n"
