"""Finds what runs have left behind."""

import contextlib
import gc
import logging
import os
import subprocess
import sys
import threading
import time
import traceback

import anyio
import psutil

from .scenario import SoakError

_CLEANUP_TIMEOUT = 20


class ErrorLog(logging.Handler):
    """Collects errors of any logger, warnings, and the exceptions of finalizers and threads."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)
        sys.unraisablehook = threading.excepthook = self._add_exception

    def emit(self, record):
        if not (record.exc_info and isinstance(record.exc_info[1], SoakError)):
            self.messages.append(f"logged: {self.format(record)}")

    def _add_exception(self, arguments):
        self.messages.append("".join(traceback.format_exception(arguments.exc_value)))


def list_processes(directory):
    """Return the name, by pid, of each process that descends from this or works in `directory`."""
    descendants = set(psutil.Process().children(recursive=True))
    return {
        process.pid: process.info["name"]
        for process in psutil.process_iter(["name", "cwd"])
        if process in descendants or (process.info["cwd"] or "").startswith(str(directory))
    }


def list_resources(directory):
    """Return a description of each process, descriptor, thread and file in `directory`."""
    gc.collect()
    resources = {f"file {name}" for name in os.listdir(directory)}
    resources |= {f"thread {thread.name}" for thread in threading.enumerate() if _is_owned(thread)}
    resources |= {f"process {pid} {name}" for pid, name in list_processes(directory).items()}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            resources.add(f"descriptor {name} {os.readlink(f'/proc/self/fd/{name}')}")
    return resources


def _is_owned(thread):
    """An event loop keeps its idle worker threads for 10 s."""
    return not thread.name.startswith(("AnyIO worker thread", "Trio thread"))


def list_background_tasks():
    return [task for task in anyio.get_running_tasks() if task.name == "grokstream"]


def list_workspace_leaks(kit):
    """Return the changed files, and the worktrees that git or the session store still knows."""
    status, worktrees = (
        subprocess.check_output(["git", *arguments], cwd=kit.workspace, text=True).splitlines()
        for arguments in (["status", "--porcelain"], ["worktree", "list"])
    )
    directories = [path.name for path in (kit.home / "sessions").iterdir() if path.is_dir()]
    return [*status, *worktrees[1:], *(name for name in directories if "-kit-" not in name)]


async def wait_for_release(list_leaks):
    """Return the leaks that remain. A cancelled run continues its clean-up in the background."""
    deadline = time.monotonic() + _CLEANUP_TIMEOUT
    while (leaks := list_leaks()) and time.monotonic() < deadline:
        await anyio.sleep(0.1)
    return sorted(leaks)
