import subprocess
import sys

from tests.support import ROOT
from tests.workspace.executor_support import require_bubblewrap


def test_a_short_soak_is_clean(cli_paths):
    require_bubblewrap()
    argv = [sys.executable, "-m", "bench.soak", "--runs=60", "--round-size=30"]
    soak = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert soak.stderr == ""
    assert soak.returncode == 0, soak.stdout
