import os
import shutil

from tests.cli.support import NOTES_ANSWER, open_terminal, run_command
from tests.workspace.executor_support import require_bubblewrap


def test_demo_fixes_the_test_on_the_second_attempt(cli):
    require_bubblewrap()
    with open_terminal("--demo", "--executable", cli, env=os.environ) as terminal:
        assert terminal.wait_for_exit() == 0
        lines = terminal.read_lines()
    assert "the model is a script" in lines[0]
    assert "  AssertionError: 4 != 3" in lines
    assert [line for line in lines if line.startswith("Attempt")] == [
        "Attempt 1: the check failed.",
        "Attempt 2: the check passed.",
    ]
    assert "+    values = sorted(values)" in lines
    assert lines[-1].endswith("$0.0150")


def test_demo_without_bubblewrap(cli, tmp_path):
    for name in ("sh", "cat", "git"):
        (tmp_path / name).symlink_to(shutil.which(name))
    process = run_command("--demo", "--executable", cli, env={"PATH": str(tmp_path)})
    assert "`bwrap` is not on PATH" in process.stderr
    assert process.stdout == NOTES_ANSWER + "\n"


def test_demo_with_a_setting_is_the_short_one(cli):
    process = run_command("--demo", "--executable", cli, "--deny=Bash")
    assert process.stdout == NOTES_ANSWER + "\n"
