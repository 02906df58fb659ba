"""The screen of a real pty, with and without the `cli` extra."""

import itertools
import os
import random

import pytest

from grokstream import Snapshot
from grokstream.testing import Call, Reply
from tests.cli.support import COMMAND, COMMAND_WITHOUT_RICH, open_terminal, run_command
from tests.support import STREAMS, end, text

CORRECTION = "The text above includes a retry's or a subagent's output. Corrected:"
both_displays = pytest.mark.parametrize(
    "command", [COMMAND, COMMAND_WITHOUT_RICH], ids=["rich", "plain"]
)


def get_final_lines(*arguments, **options):
    with open_terminal(*arguments, **options) as terminal:
        assert terminal.wait_for_exit() == 0, terminal.read_lines()
        assert not terminal.screen.cursor.hidden
        return terminal.read_lines()


@both_displays
def test_text_and_tools(command):
    lines = get_final_lines("--replay", STREAMS / "tools.jsonl", command=command, env=os.environ)
    assert lines[1] == "I'll read the notes."
    assert '> read_file {"target_file":"NOTES.md"}' in lines
    assert lines[-2] == "The notes say that grokstream runs Grok Build from async Python."


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (COMMAND, ["[b]Hello[2J"]),
        (COMMAND_WITHOUT_RICH, ["Hi[b]Hello[2J", CORRECTION, "[b]Hello[2J"]),
    ],
    ids=["rich", "plain"],
)
def test_reset_and_control_characters(kit, command_options, command, expected):
    kit.add(Reply("Hi", drop=True), "[b]Hello\x1b[2J")
    assert get_final_lines("Go", command=command, **command_options)[:-1] == expected


def test_reset_of_an_earlier_message(kit, command_options):
    kit.add(Reply("Kept\nWrong", drop=True), Reply("Kept\nRight\n", [Call.read(".")]), "Done")
    lines = get_final_lines("Go", **command_options)
    assert lines[lines.index(CORRECTION) + 1 : -1] == ["Right", "Done"]


@both_displays
def test_text_longer_than_the_screen_appears_once(create_fake, command):
    expected = [f"Line {index}" for index in range(200)]
    answer, generator = "\n".join(expected), random.Random(0)
    offsets = [0, *sorted(generator.sample(range(len(answer)), 40)), len(answer)]
    lines = [text(answer[start:stop]) for start, stop in itertools.pairwise(offsets)]
    grok = create_fake(f"for line in {[*lines, end()]!r}: print(line, flush=True); time.sleep(.01)")
    options = {"command": command, "row_count": 10, "env": {**os.environ, **grok.env}}
    assert get_final_lines("Go", "--executable", grok.executable, **options)[:-1] == expected


def test_ctrl_c_keeps_the_changes_and_the_session(kit, repository, command_options, tmp_path):
    kit.add(Call.write("a.txt", "new\n"), Reply(["Live text\n"] + [" "] * 3000, delay=0.1))
    flags = ["--permissions=edit", "--apply", "--session", tmp_path / "session"]
    with open_terminal("Fix it", *flags, **command_options) as terminal:
        terminal.wait_for_line("Live text")
        os.write(terminal.descriptor, b"\x03")
        assert terminal.wait_for_exit() == 130
        assert terminal.read_lines()[-1] == "Stopped."
        assert terminal.read_lines()[-2].startswith("At least 100 tokens in")
        assert "green" in terminal.get_colour("+new")
        assert "red" in terminal.get_colour("-old")
    assert (repository / "a.txt").read_text() == "old\n"
    assert b"\n+new\n" in next(tmp_path.glob("*.patch")).read_bytes()
    assert Snapshot.from_bytes((tmp_path / "session").read_bytes()).messages[0].text == "Fix it"


def test_closed_terminal_keeps_the_changes(kit, repository, command_options, tmp_path):
    kit.add(Call.write("a.txt", "new\n"), Reply(["Live text\n"] + [" "] * 3000, delay=0.1))
    with open_terminal("Fix it", "--permissions=edit", "--worktree", **command_options) as terminal:
        terminal.wait_for_line("Live text")
        with open(os.devnull) as null:
            os.dup2(null.fileno(), terminal.descriptor)
        assert terminal.process.wait(60) == 129
    assert b"\n+new\n" in next(tmp_path.glob("*.patch")).read_bytes()


def test_best_of_shows_each_candidate_and_one_answer(kit, repository, command_options):
    kit.add(lambda _: "The answer")
    lines = get_final_lines("Go", "--best-of=2", **command_options)
    assert sorted(line[:3] for line in lines[:2]) == ["[1]", "[2]"]
    assert lines[2:4] == ["The answer", "No file changed."]


def test_diff_omits_binary_data_and_excess_lines(kit, repository, command_options):
    kit.add(Call.shell(r"printf '\0\1' > a.bin; seq 2000 > long.txt"), "Done")
    process = run_command("Go", "--permissions=full", "--worktree", "-v", **command_options)
    assert "GIT binary patch\ndiff --git a/long.txt" in process.stderr
    assert "\n+990\nThe diff has 1010 more lines.\n" in process.stderr
