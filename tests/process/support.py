"""Helpers for tests that use `SupervisedProcess` directly."""

import os

from grokstream._process.supervised import SupervisedProcess


def start_shell(script, **options):
    return SupervisedProcess(["/bin/sh", "-c", script], "/", {"PATH": os.defpath}, **options)


async def read_all(process):
    output = b""
    while data := await process.read():
        output += data
    return output.rstrip(b"\n")


async def read_line(process):
    return (await process.read()).decode().strip()
