"""`python -m bench [PART ...]` updates the tables of `docs/speed.md`, and draws its chart."""

import re
import subprocess
import sys

from .chart import draw_chart
from .harness import ROOT

# `measure_PART` in each module prints one table.
PARTS = {
    "machine": ["machine"],
    "latency": ["first_text", "overhead", "batch", "start_up"],
    "warm": ["host_cpu", "delta_delay", "memory", "history"],
    "workspace": ["tool_calls", "repositories"],
    "throughput": ["text_deltas", "stream_shapes"],
    "command_line": ["command_line"],
    "integrations": ["integrations"],
}
MODULES = {part: module for module, parts in PARTS.items() for part in parts}
PAGE = ROOT / "docs/speed.md"


def find_table(page, part):
    return re.search(rf"(?<=<!-- {part} -->\n).*?(?=<!-- end -->)", page, re.DOTALL)


def update_table(part):
    """Each part has its own interpreter, so that no other part's imports or heap affect it."""
    code = f"from bench.{MODULES[part]} import measure_{part}; measure_{part}()"
    table = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    print(f"{part}\n{table}", flush=True)
    start, end = find_table(page := PAGE.read_text(), part).span()
    PAGE.write_text(f"{page[:start]}\n{table}\n{page[end:]}")


if __name__ == "__main__":
    if unknown := ", ".join(set(sys.argv[1:]) - set(MODULES)):
        sys.exit(f"Unknown part: {unknown}. The parts are {', '.join(MODULES)}.")
    for part in sys.argv[1:] or MODULES:
        update_table(part)
    tables = {part: find_table(PAGE.read_text(), part)[0] for part in MODULES}
    PAGE.with_suffix(".svg").write_text(draw_chart(tables))
