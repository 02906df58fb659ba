import subprocess

import pytest

from grokstream.testing import Reply
from tests.cli.support import COMMAND, run_command, start_command
from tests.support import wait_until_sync

DIFF = "--- a/é.py\n+++ b/é.py\n@@ -1 +1 @@\n-old\n+new\n"


def test_prompt_on_stdin(kit, command_options):
    kit.add("Done")
    run_command(input="\ufeff-é", **command_options)
    assert kit.requests[0].prompt == "-é"


def test_prompt_and_piped_data_are_both_sent(kit, command_options):
    kit.add("Done", "Done")
    run_command("Review this", input=DIFF * 5000, **command_options)
    run_command("Review this", input="\r\n", **command_options)
    assert kit.requests[0].prompt.startswith("Review this")
    assert DIFF * 5000 in kit.requests[0].prompt
    assert kit.requests[1].prompt == "Review this"


def test_slow_producer_is_read_to_its_end(kit, command_options):
    kit.add("Done")
    producer_argv = ["sh", "-c", "read line; echo first; sleep 0.2; echo last"]
    with (
        subprocess.Popen(producer_argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as producer,
        start_command("Review", stdin=producer.stdout, **command_options) as process,
    ):
        notice = process.stderr.readline()
        producer.stdin.close()
        process.wait()
    assert notice.startswith("Waiting for the command")
    assert "first\nlast\n" in kit.requests[0].prompt


def test_idle_stdin_does_not_block_the_run(kit, command_options):
    kit.add("Done")
    with start_command("Go", **command_options) as process:
        assert process.wait(60) == 0
        assert process.stdout.read() == "Done\n"
        assert "the run starts without it" in process.stderr.read()


def test_late_data_fails_the_run(kit, command_options):
    kit.add(Reply("There is no diff.", delay=300))
    with start_command("Review this", **command_options) as process:
        assert wait_until_sync(lambda: kit.requests, 60)
        stdout, stderr = process.communicate(DIFF)
    assert process.returncode == 1
    assert stdout == ""
    assert "Data arrived on stdin after the run had started" in stderr


def test_stdin_flag_waits_beyond_the_timeout(kit, command_options):
    kit.add("Done")
    with start_command("Review this", "--stdin", **command_options) as process:
        assert not wait_until_sync(lambda: kit.requests, 5)
        process.communicate(DIFF)
    assert DIFF in kit.requests[0].prompt


@pytest.mark.parametrize(
    ("producer", "prompt", "expected"),
    [
        (r"printf 'Z\374rich'", "-", b"not UTF-8"),
        (r"printf 'Z\374rich'", "Review", b"stdin"),
        ("yes", "Review", b"limit of 32 MiB"),
    ],
)
def test_invalid_data_is_refused(kit, command_options, producer, prompt, expected):
    argv = ["sh", "-c", f'{producer} | "$@"', "sh", *COMMAND, prompt]
    process = subprocess.run(argv, capture_output=True, **command_options)
    assert process.returncode == 2
    assert expected in process.stderr
    assert kit.requests == []
