"""The command's flags, and the settings that they select."""

import argparse
import os
from typing import Any

from grokstream import Bubblewrap, Budget, __version__

# Each of these flags has the name of its setting, and is `None` unless it is given.
_SETTING_FLAGS: dict[str, dict[str, Any]] = {
    "cwd": {"metavar": "DIR", "help": "the workspace"},
    "permissions": {
        "choices": ["read", "edit", "execute", "full", "rules"],
        "help": "default: read",
    },
    "read_paths": {"action": "append", "metavar": "PATH", "help": "also readable by the agent"},
    "protected_paths": {"action": "append", "metavar": "PATH", "help": "read-only for the agent"},
    "allow": {"action": "append", "metavar": "RULE", "help": "needs --permissions rules"},
    "deny": {"action": "append", "metavar": "RULE"},
    "tools": {"type": lambda names: names.replace(",", " ").split(), "metavar": "A,B"},
    "sandbox": {"metavar": "PROFILE", "help": "the CLI's own sandbox"},
    "trust_workspace": {"action": "store_true", "help": "load its AGENTS.md, hooks and servers"},
    "inherit_config": {"action": argparse.BooleanOptionalAction},
    "worktree": {"action": "store_true", "help": "work in a private copy of the git workspace"},
    "verify": {"metavar": "COMMAND", "help": "a check that the final files must pass"},
    "max_attempts": {"type": int, "metavar": "N", "help": "for --verify; default: 3"},
    "model": {},
    "effort": {},
    "rules": {"metavar": "TEXT", "help": "text to append to the system prompt"},
    "system_prompt": {"metavar": "TEXT"},
    "max_turns": {"type": int, "metavar": "N"},
    "timeout": {"type": float, "metavar": "SECONDS"},
    "idle_timeout": {"type": float, "metavar": "SECONDS"},
    "executable": {"metavar": "PATH", "help": "the Grok Build CLI"},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="grokstream",
        usage="%(prog)s [options] [prompt]",
        description="Run one prompt through the Grok Build CLI. A terminal shows the run as it "
        "happens, and a pipe gets only the answer. Usage and errors go to stderr.",
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="piped data is attached to it; if omitted or -, it is stdin")
    add("--stdin", action="store_true", help="attach stdin, and wait for it with no timeout")
    add("--attach", action="append", default=[], type=os.path.abspath, metavar="FILE")
    add("--schema", metavar="FILE", help="a JSON Schema for the answer")
    add("--session", metavar="FILE", help="continue this snapshot if it exists, and save it")
    add("--json", action="store_true", help="print the whole result as JSON")
    add("-v", "--verbose", action="store_true", help="show tools and the diff with no terminal")
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("--info", action="store_true", help="print the CLI's version, login state and models")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--demo", action="store_true", help="use a scripted model: no account")
    add("--replay", metavar="FILE", help="play a saved stream: no CLI")

    add = parser.add_argument_group("changes (each implies --worktree)").add_argument
    add("--apply", action="store_true", help="apply the changes if the run succeeds")
    add("--patch", metavar="FILE", help="save the changes as a git patch")
    add("--best-of", type=int, metavar="N", help="run N candidates; the first success wins")

    add = parser.add_argument_group("settings").add_argument
    for name, options in _SETTING_FLAGS.items():
        add(f"--{name.replace('_', '-')}", default=None, **options)
    add("--max-cost", type=float, metavar="USD", help="for all attempts and candidates together")
    add("--network", action="store_true", help="let sandboxed commands use the network")
    return parser.parse_args()


def build_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    values = vars(arguments)
    settings = {name: values[name] for name in _SETTING_FLAGS if values[name] is not None}
    if arguments.apply or arguments.patch is not None or arguments.best_of is not None:
        settings["worktree"] = True
    if arguments.max_cost is not None:
        settings["budget"] = Budget(cost_usd=arguments.max_cost)
    if arguments.network:
        settings["executor"] = Bubblewrap(network=True)
    return settings
