"""`--demo`: the real CLI against a scripted model."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
from typing import Any

from grokstream import Grok, GrokError
from grokstream.testing import Call, Replay, Reply, Scripted, Tokens

from .display import print_notice

_VERIFY_COMMAND = "python3 -B -m unittest"
_PROJECT_FILES = {
    "stats.py": """\
def calculate_median(values):
    middle = len(values) // 2
    return values[middle]
""",
    "test_stats.py": """\
import unittest

from stats import calculate_median


class MedianTest(unittest.TestCase):
    def test_unsorted_values(self):
        self.assertEqual(calculate_median([10, 1, 4, 2]), 3)
""",
}
_SORT_EDIT = Call.edit("stats.py", "    middle =", "    values = sorted(values)\n    middle =")
_MEAN_EDIT = Call.edit("stats.py", "values[middle]", "(values[middle] + values[~middle]) / 2")
_FIX_SCRIPT = [
    ("I'll run the tests.", Call.shell(_VERIFY_COMMAND)),
    ("The test of calculate_median fails. I'll read the function.", Call.read("stats.py")),
    ("It does not sort the values.", _SORT_EDIT),
    ("That should fix it.",),
    ("An even count needs the mean of the two middle values.", _MEAN_EDIT),
    ("calculate_median now sorts the values, and averages the middle two of an even count.",),
]
_NOTES_SCRIPT = [
    ("I'll read the notes.", Call.read("NOTES.md")),
    ("The notes say that grokstream runs Grok Build from async Python.",),
]


def prepare_demo(
    arguments: argparse.Namespace, settings: dict[str, Any], stack: contextlib.ExitStack
) -> Grok:
    """Return the demo's `Grok`. With no prompt and no setting, this also sets `arguments`."""
    print_notice(
        "Demo: this is the real Grok Build CLI, but the model is a script on 127.0.0.1. "
        "Its token counts and its cost are scripted too."
    )
    kit = stack.enter_context(Scripted(executable=arguments.executable))
    if arguments.prompt is None and settings.keys() <= {"executable", "worktree"}:
        try:
            return _prepare_fix(kit, arguments)
        except (GrokError, OSError) as error:
            print_notice(f"The full demo needs bubblewrap and git: {error}")
            print_notice("Running the short demo.")
    (kit.workspace / "NOTES.md").write_text("grokstream runs Grok Build from async Python.\n")
    _add_script(kit, _NOTES_SCRIPT)
    return kit.grok(**settings)


def _prepare_fix(kit: Scripted, arguments: argparse.Namespace) -> Grok:
    python_directory = os.path.dirname(os.path.realpath(sys.executable))
    env = {"PATH": python_directory + os.pathsep + kit.env["PATH"]}
    with Replay(['{"type":"end"}']) as replay:  # This raises if the sandbox does not work.
        replay.grok(cwd=kit.workspace, verify="true", env=env).run_sync("Test the sandbox")
    subprocess.run(["git", "init", "--quiet", kit.workspace], env=kit.env, check=True)
    for name, content in _PROJECT_FILES.items():
        (kit.workspace / name).write_text(content)
    _add_script(kit, _FIX_SCRIPT)
    vars(arguments).update(prompt="Fix the failing test", apply=True, verbose=True)
    print_notice(
        f"$ grokstream '{arguments.prompt}' --permissions execute --verify '{_VERIFY_COMMAND}' "
        "--protected-paths test_stats.py --worktree --apply"
    )
    return kit.grok(
        permissions="execute",
        verify=_VERIFY_COMMAND,
        protected_paths=["test_stats.py"],
        worktree=True,
        env=env,
    )


def _add_script(kit: Scripted, script: list[Any]) -> None:
    usage = Tokens(input=900, cached=4000, output=60, cost_ticks=25_000_000)
    for text, *calls in script:
        kit.add(Reply(re.findall(r"\S+\s*", text), calls, usage=usage, delay=0.03))
