"""The entry point: stdout and the exit code."""

import argparse
import contextlib
import os
import sys

import anyio
import msgspec

from grokstream import Grok, GrokError
lazy from grokstream.testing import Replay

from .arguments import build_settings, parse_arguments
from .command import Command
from .display import print_notice, remove_controls
from .stdin import read_input
lazy from .demo import prepare_demo


def main() -> int:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The descriptor is closed, as after `>&-`.
            setattr(sys, name, open(os.open(os.devnull, os.O_RDWR), mode, closefd=False))  # noqa: SIM115
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with contextlib.ExitStack() as stack:
            return _run_command(parse_arguments(), stack)
    except KeyboardInterrupt:
        print_notice("Stopped.")
        return 130
    except BrokenPipeError:
        return 141
    except (GrokError, OSError, ValueError) as error:
        print_notice(f"Error: {error}")
        return 2
    finally:
        for file in (sys.stdout, sys.stderr):
            try:
                file.flush()
            except OSError:  # The interpreter would report this again when it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def _run_command(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> int:
    settings = build_settings(arguments)
    if arguments.replay:
        print_notice(f"Replaying {arguments.replay}. No CLI and no model is running.")
        grok = stack.enter_context(Replay(arguments.replay)).grok(**settings)
    else:
        grok = prepare_demo(arguments, settings, stack) if arguments.demo else Grok(**settings)
    if arguments.info:
        _print_info(grok, arguments.json)
        return 0
    grok.which()  # A missing CLI is reported before any wait for stdin.
    command = Command(grok, arguments)
    exit_code = anyio.run(command.run, read_input(arguments))
    if command.result and arguments.json:
        _print_output(msgspec.json.encode(command.result))
    elif command.result and command.result.ok and not command.is_live:
        _print_output(command.result.answer.removesuffix("\n").encode())
    return exit_code


def _print_info(grok: Grok, is_json: bool) -> None:
    info = anyio.run(grok.get_info)
    fields = {"executable": grok.which(), **msgspec.structs.asdict(info)}
    if is_json:
        _print_output(msgspec.json.encode(fields))
    else:
        fields |= {
            "authenticated": "yes" if info.authenticated else "no",
            "models": ", ".join(info.models),
        }
        text = "\n".join(f"{name}: {value}" for name, value in fields.items())
        _print_output(os.fsencode(remove_controls(text)))


def _print_output(data: bytes) -> None:
    sys.stdout.buffer.write(data + b"\n")
    sys.stdout.buffer.flush()
