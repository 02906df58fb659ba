"""Record `fixtures/streams/` again from the real CLI. Run it with `nox -s record`."""

import os
import re
import subprocess
import sys
from pathlib import Path

from grokstream.testing import Call, Reply, Scripted, Tokens

STREAMS_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "streams"

USAGE = Tokens(input=1200, cached=800, output=40, reasoning=12, cost_ticks=25_000_000)
THOUGHT = (
    "The user wants a summary, so I should read the notes and run the checks before I answer. "
)
ANSWER = "The notes say that grokstream runs Grok Build from async Python."
TODO = {"todos": [{"id": "1", "content": "Summarise the notes", "status": "in_progress"}]}
SCHEMA = '{"type":"object","properties":{"count":{"type":"integer"}},"required":["count"]}'


def split_words(text):
    return re.findall(r"\S+\s*", text)


def create_reply(text, *calls):
    return Reply(split_words(text), calls, thought=split_words(THOUGHT * 3), usage=USAGE)


# The CLI flags and the script of each fixture.
SCENARIOS = {
    "answer": ([], [Reply(split_words(ANSWER), usage=USAGE)]),
    "tools": (
        ["--always-approve"],
        [
            create_reply("I'll read the notes.", Call("todo_write", TODO), Call.read("NOTES.md")),
            create_reply("Now the checks.", Call.shell("seq 300; exit 3")),
            create_reply("", Call("grep", {"pattern": "async"})),
            create_reply("", Call.write("SUMMARY.md", ANSWER)),
            create_reply(ANSWER),
        ],
    ),
    "retry": ([], [Reply(["Hello ", "wor"], drop=True), Reply(["Hello ", "world"])]),
    "no-usage": ([], [Reply(calls=[Call.read("NOTES.md")], usage=None), ANSWER]),
    "needs-approval": (["--permission-mode=dontAsk"], [Call.write("new.txt", "x")]),
    "max-turns": (["--max-turns=1"], [Call.read("NOTES.md")]),
    "schema": ([f"--json-schema={SCHEMA}"], ['{"count": 3}']),
    "unauthorized": ([], [Reply("Incorrect API key", status=401)]),
}


def record_stream(cli, name, flags, script):
    with Scripted(*script, executable=cli) as kit:
        (kit.workspace / "NOTES.md").write_text("grokstream runs Grok Build from async Python.\n")
        argv = [cli, "--output-format=streaming-json", "--single=What do the notes say?", *flags]
        process = subprocess.run(
            argv, cwd=kit.workspace, env=kit.env, capture_output=True, text=True
        )
    text, root = process.stdout, str(kit.workspace.parent)
    # The temporary path also appears URL-encoded, and as an array of byte values.
    for encode in (str, lambda p: p.replace("/", "%2F"), lambda p: ",".join(map(str, p.encode()))):
        text = text.replace(encode(root), encode("/scratch"))
    (STREAMS_DIRECTORY / f"{name}.jsonl").write_text(re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1", text))
    print(f"{name}: exit {process.returncode}")


if __name__ == "__main__":
    STREAMS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, (flags, script) in SCENARIOS.items():
        record_stream(os.path.abspath(sys.argv[1]), name, flags, script)
