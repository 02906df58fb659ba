"""The cost of the read policy, the sandbox, `verify` and `worktree`, on the real CLI."""

import itertools
import os
import random
import statistics
import subprocess
import time
from functools import partial

from grokstream.testing import Call, Reply, Scripted

from .harness import (
    CLI,
    format_duration,
    measure_medians,
    measure_time_and_stall,
    print_table,
    sample_async,
    time_async,
    time_sync,
)

CALL_COUNT = 10
EDITED_PATHS = [f"package0/module0/file{index}.py" for index in range(10)]
GIT = ("git", "-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")


async def measure_call_interval(create_call, permissions, protocol):
    """Return the median time from one model request to the next, with one tool call between."""
    request_times, steps = [], iter([*map(create_call, range(CALL_COUNT)), "Done"])

    def get_next_step(request):
        request_times.append(time.perf_counter())
        return next(steps)

    with Scripted(get_next_step, executable=CLI) as kit:
        for index in range(CALL_COUNT):
            (kit.workspace / f"{index}.txt").write_text("file content\n")
        await kit.grok(permissions=permissions, protocol=protocol).run("Go")
    assert "".join(kit.requests[-1].texts("tool")).count("file content") == CALL_COUNT
    return statistics.median(end - start for start, end in itertools.pairwise(request_times))


def measure_tool_calls():
    def create_read(index):
        return Call.read(f"{index}.txt")

    def create_command(index):
        return Call.shell(f"cat {index}.txt")

    cases = {
        '`read_file` under `"read"`, headless': (create_read, "read", "headless"),
        '`read_file` under `"read"`, ACP': (create_read, "read", "acp"),
        'A command under `"execute"`, ACP': (create_command, "execute", "acp"),
    }
    rows = []
    for name, (create_call, permissions, protocol) in cases.items():
        contenders = {
            mode: sample_async(measure_call_interval, create_call, mode, protocol)
            for mode in ("full", permissions)
        }
        full, confined = measure_medians(contenders, 6).values()
        rows.append([name, *map(format_duration, (confined, full, confined - full))])
    print_table(["", "Time", 'Under `"full"`', "Added"], rows)


def run_git(directory, *arguments):
    return subprocess.run([*GIT, *arguments], cwd=directory, check=True, capture_output=True).stdout


def create_repository(root, file_count):
    """Commit source files of 5 kB on average, and add a sparse, ignored 1 GB in 1,000 files."""
    rng = random.Random(0)
    lines = [f"value_{rng.getrandbits(24)} = compute({rng.random()})\n" for _ in range(5000)]
    for index in range(file_count):
        path = root / f"package{index // 1000}/module{index // 25}/file{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(rng.choices(lines, k=rng.randrange(1, 220))))
    (root / ".gitignore").write_text(".venv/\n")
    (root / ".venv").mkdir()
    for index in range(1000):
        with open(root / f".venv/{index}.so", "wb") as file:
            file.truncate(10**6)
    for command in ("init", "add -A", "commit -m first", "repack -ad --window=0"):
        run_git(root, "-c", "core.looseCompression=0", *command.split())
    os.sync()


def edit_in_git_worktree(root):
    copy = root.with_name("copy")
    run_git(root, "worktree", "add", "--detach", copy)
    for path in EDITED_PATHS:
        (copy / path).write_text("edited\n")
    assert run_git(copy, "diff", "--binary").count(b"diff --git") == len(EDITED_PATHS)
    run_git(root, "worktree", "remove", "--force", copy)


async def edit_files(grok):
    result = await grok.run("Edit the files")
    assert not grok.worktree or len(result.changes.files) == len(EDITED_PATHS)


def create_edit_reply(request):
    content = f"edited at {time.time()}\n"
    calls = [Call.write(path, content) for path in EDITED_PATHS]
    return "Done" if request.after_tools else Reply(calls=calls)


def measure_repositories():
    columns = {}
    for file_count in (100, 50_000):
        with Scripted(create_edit_reply, executable=CLI) as kit:
            create_repository(kit.workspace, file_count)
            grok = kit.grok(permissions="edit", protocol="acp")
            run_in_worktree = partial(edit_files, grok.replace(worktree=True))
            contenders = {
                "A run in place": time_async(edit_files, grok),
                'With `verify="true"`': time_async(edit_files, grok.replace(verify="true")),
                "worktree": sample_async(measure_time_and_stall, run_in_worktree),
                "git": time_sync(edit_in_git_worktree, kit.workspace),
            }
            medians = measure_medians(contenders, 10)
        (worktree_time, stall), git_time = medians.pop("worktree"), medians.pop("git")
        columns[f"{file_count:,} files"] = medians | {
            "With `worktree=True`": worktree_time,
            "Added by `worktree=True`": worktree_time - medians["A run in place"],
            "`git worktree add`, `git diff` and `git worktree remove`": git_time,
            "Longest event loop stall with `worktree=True`": stall,
        }
    names = next(iter(columns.values()))
    rows = [[name, *(format_duration(c[name]) for c in columns.values())] for name in names]
    print_table(["", *columns], rows)
