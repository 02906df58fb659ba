"""Shared test helpers: stream line builders, fake CLIs, process lookup and polling."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
import tomllib
from pathlib import Path

import anyio
import psutil
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
STREAMS = ROOT / "fixtures" / "streams"
_CLI_PATHS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["grokstream"]["cli-paths"]
VERSIONS = list(_CLI_PATHS)
SESSION = "0b7c1a52-3f6e-4d19-8a44-5c2e9d7f6a10"
COUNTS = {"input_tokens": 7, "cache_read_input_tokens": 5, "output_tokens": 3}


def skip_or_fail(reason):
    """Skip a test whose prerequisite is missing. In CI, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def get_cli_path(version=VERSIONS[0]):
    path = ROOT / _CLI_PATHS[version]
    if not path.exists():
        skip_or_fail(f"Grok CLI {version} is not installed. Run `nox -s cli`, which needs npm.")
    return path


def run_example(kit, name, *args, **options):
    argv = [sys.executable, EXAMPLES / name, *args]
    return subprocess.run(argv, env=kit.env, cwd=kit.workspace, capture_output=True, **options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def line(type, **fields):
    return json.dumps({"type": type, **fields}, ensure_ascii=False)


def text(data):
    return line("text", data=data)


def end(**fields):
    return line("end", **{"stopReason": "end_turn", "sessionId": SESSION, **fields})


_PRELUDE = f"""\
#!{sys.executable} -IS
import json, os, sys, time

def print_text(data):
    print(json.dumps({{"type": "text", "data": data}}), flush=True)

def print_end():
    print({end()!r}, flush=True)
"""


def write_cli(path, body):
    """Write a fake CLI. A `body` with no shebang is Python, with `print_text` and `print_end`."""
    body = textwrap.dedent(body).lstrip()
    path.write_text(body if body.startswith("#!") else _PRELUDE + body)
    path.chmod(0o755)
    return path


# Starts five `sleep $MARK` processes that detach, clear their environment or ignore signals.
ORPHAN_SCRIPT = """\
#!/bin/sh
sleep $MARK &
setsid sleep $MARK &
(setsid sh -c "sleep $MARK &" &)
env -i setsid "$(command -v sleep)" $MARK &
sh -c "trap '' TERM HUP INT; exec sleep $MARK" &
echo '{"type":"text","data":"started"}'
"""


def find_sleep_processes(sleep_marker):
    """Return the running processes whose only argument is `sleep_marker`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[1:] == [sleep_marker]
    ]


def list_children():
    return psutil.Process().children(recursive=True)


async def wait_until(condition, timeout=10):
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.01)


def wait_until_sync(condition, timeout=10):
    """Return whether `condition` became true within `timeout` seconds. Blocks the event loop."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def script_by_prompt(**scripts):
    """Select the script by prompt, so that the order of concurrent requests does not matter."""
    queues = {prompt: list(steps) for prompt, steps in scripts.items()}
    return lambda request: queues[request.prompt.strip()].pop(0)
