"""The hardware, the software and the load under which the benchmark runs."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from .harness import CLI, print_table

PACKAGES = ("anyio", "msgspec", "trio", "agent-client-protocol", "xg-agent-sdk")


def measure_machine():
    model = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    rows = {
        "Processor": f"{model or platform.machine()}, {os.process_cpu_count()} cores",
        "CPU use by other programs": f"{psutil.cpu_percent(interval=2):.0f}%",
        "System": f"{platform.system()}, Python {platform.python_version()}",
        "Grok Build CLI": CLI.parents[1].name,
        "Packages": ", ".join(f"{name} {version(name)}" for name in PACKAGES),
    }
    print_table(["Condition", "Value"], rows.items())
