"""Flags, output to a pipe, exit codes and signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import grokstream
from grokstream.testing import Call, Reply, Tokens
from tests.cli.support import COMMAND, NOTES_ANSWER, run_command, start_command
from tests.support import ORPHAN_SCRIPT, STREAMS, find_sleep_processes, wait_until_sync


def test_pipe_gets_only_the_answer():
    process = run_command("--replay", STREAMS / "tools.jsonl")
    assert process.returncode == 0
    assert process.stdout == NOTES_ANSWER + "\n"
    assert process.stderr.splitlines()[1:] == ["10000 tokens in (4000 cached), 200 out, $0.0125"]


def test_pipe_gets_no_retried_text(kit, command_options):
    kit.add(Reply("Hel", drop=True), "Hello")
    assert run_command("Go", **command_options).stdout == "Hello\n"


def test_console_script():
    script = Path(sys.executable).with_name("grokstream")
    output = subprocess.check_output([script, "--version"], text=True)
    assert output == f"grokstream {grokstream.__version__}\n"


def test_pipe_imports_neither_rich_nor_the_test_kit(create_fake):
    grok = create_fake("print_end()")
    env = {**os.environ, **grok.env, "PYTHONPROFILEIMPORTTIME": "1"}
    process = run_command("Go", "--executable", grok.executable, env=env)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "grokstream._cli.main" in modules
    assert not modules & {"rich", "grokstream.testing"}


def test_failure_as_json():
    process = run_command("--replay", STREAMS / "unauthorized.jsonl", "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["error"]["kind"] == "auth"
    assert "grok login" in process.stderr


def test_settings_schema_and_attachment(kit, command_options, tmp_path):
    kit.add(Call.write("created", "x"), '{"a": 1}')
    (tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{"type": "object"}\r\n')
    (tmp_path / "notes.txt").write_text("Attached text")
    flags = ["--cwd", kit.workspace, "--permissions=edit", "--model=other", "--rules=Be brief"]
    flags += ["--schema=schema.json", "--attach=notes.txt", "--json"]
    process = run_command("Go", *flags, **command_options | {"cwd": tmp_path})
    assert json.loads(process.stdout)["value"] == {"a": 1}
    assert (kit.workspace / "created").exists()
    assert kit.requests[0].body["model"] == "other-model"
    assert "Be brief" in kit.requests[0].texts("system")[0]
    assert "Attached text" in kit.requests[0].prompt


def test_max_cost_stops_the_run(kit, command_options):
    kit.add_loop(Reply("Working", usage=Tokens(cost_ticks=10**9)))
    process = run_command("Go", "--max-cost=0.25", **command_options)
    assert process.returncode == 1
    assert process.stdout == ""
    assert "Failed (budget)" in process.stderr
    assert len(kit.requests) == 3


def test_info(kit, command_options):
    fields = json.loads(run_command("--info", "--json", **command_options).stdout)
    assert fields["version"] == "1.0.41"
    assert {"scripted", "other"} <= set(fields["models"])
    assert "authenticated: yes" in run_command("--info", **command_options).stdout.splitlines()
    assert kit.requests == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Go", "--executable=/no/grok"], "npm install"),
        (["--replay=/no/stream"], "/no/stream"),
        (["Go", "--tools=raed"], "raed"),
        ([], "prompt is empty"),
        (["Go", "--best-of=0"], "count"),
        (["Go", "--max-cost=0"], "cost_usd"),
        (["Go", "--patch=/no/fix.patch"], "--patch"),
        (["Go", "--session=."], "--session"),
        (["Go", "--session", __file__], "snapshot"),
        (["Go", "--worktree"], "git"),
    ],
)
def test_invalid_input_is_refused_before_the_run(kit, command_options, arguments, expected):
    process = run_command(*arguments, **command_options)
    assert process.returncode == 2
    assert expected in process.stderr
    assert "Traceback" not in process.stderr
    assert kit.requests == []


@pytest.mark.parametrize(("name", "expected_code"), [("stdout", 141), ("stderr", 0)])
def test_closed_pipe(name, expected_code):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with start_command("--replay", STREAMS / "tools.jsonl", **{name: write_end}) as process:
        os.close(write_end)
        _, stderr = process.communicate()
    assert process.returncode == expected_code
    assert "Error" not in (stderr or "")


@pytest.mark.parametrize("redirection", ["<&- >&-", "0>/dev/null"], ids=["closed", "nohup"])
def test_unusable_descriptors(kit, command_options, redirection):
    kit.add("Done")
    argv = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "Go"]
    process = subprocess.run(argv, capture_output=True, text=True, **command_options)
    assert process.stderr == "100 tokens in (0 cached), 10 out, cost unknown\n"
    assert process.returncode == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_every_process(create_fake, sleep_marker, signal_number):
    grok = create_fake(ORPHAN_SCRIPT + "wait")
    options = {"env": {**os.environ, **grok.env}, "stdin": subprocess.DEVNULL}
    with start_command("Go", "--executable", grok.executable, **options) as process:
        assert wait_until_sync(lambda: find_sleep_processes(sleep_marker), 60)
        process.send_signal(signal_number)
        assert process.stderr.read() == "Usage unknown\nStopped.\n"
    assert process.returncode == 128 + signal_number
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 1)
