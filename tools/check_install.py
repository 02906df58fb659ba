"""Use an installed grokstream as a new user would: check_install.py CLI README"""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import grokstream
from grokstream.testing import Call, Scripted

ANSWER = "A scripted answer."


def check_files() -> None:
    assert Path(grokstream.__file__).is_relative_to(sys.prefix), grokstream.__file__
    package = distribution("grokstream")
    files = set(map(str, package.files))
    assert "grokstream/py.typed" in files
    assert "pytest_grokstream.py" in files
    assert [entry.module for entry in package.entry_points.select(group="pytest11")] == [
        "pytest_grokstream"
    ]


def run_program(kit: Scripted, *argv: str | Path) -> str:
    options = {"cwd": kit.workspace, "env": kit.env, "stdin": subprocess.DEVNULL}
    return subprocess.check_output(argv, text=True, **options)


def check_streaming(cli: str, readme: Path) -> None:
    """Run the README's first Python example and the console script."""
    example = readme.read_text().split("```python\n")[1].split("```")[0]
    console_script = Path(sysconfig.get_path("scripts"), "grokstream")
    with Scripted(ANSWER, ANSWER, executable=cli) as kit:
        assert ANSWER in (output := run_program(kit, sys.executable, "-c", example)), output
        assert (output := run_program(kit, console_script, "Hello")) == f"{ANSWER}\n", output


def check_verified_fix(cli: str) -> None:
    """This starts the modules that run as scripts: the worktree's worker and the sandbox's."""
    script = ("The first attempt changes nothing.", Call.shell("echo fixed >state.txt"), "Done.")
    with Scripted(*script, executable=cli) as kit:
        subprocess.run(["git", "init", "--quiet", kit.workspace], env=kit.env, check=True)
        (path := kit.workspace / "state.txt").write_text("broken\n")
        grok = kit.grok(permissions="execute", worktree=True, verify="grep fixed state.txt")
        result = grok.run_sync("Fix it")
        assert result.verification.attempt_count == 2
        assert b"-broken\n+fixed\n" in result.changes.patch
        assert path.read_text() == "broken\n"


if __name__ == "__main__":
    cli, readme = map(os.path.abspath, sys.argv[1:])
    check_files()
    check_streaming(cli, Path(readme))
    check_verified_fix(cli)
