"""The CLI's folder trust, without which it silently skips a workspace's own configuration."""

import functools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from .config import get_nested, read_layer
from .context import ExecutionContext

_CHECK_VARIABLE = "GROK_FOLDER_TRUST"  # "0" disables the check, which trusts every workspace
_GATED_PATHS = (
    *("AGENTS.md", "CLAUDE.md", ".mcp.json", ".agents/skills"),
    *(".grok/config.toml", ".grok/hooks", ".grok/rules", ".grok/skills", ".grok/plugins"),
    *(".claude/settings.json", ".claude/rules", ".claude/skills"),
    *(".cursor/hooks.json", ".cursor/mcp.json", ".cursor/rules", ".cursor/skills"),
)


def get_trust_variables(context: ExecutionContext) -> dict[str, str]:
    """The variables that apply `trust_workspace` and `inherit_config` to a process."""
    settings, copy = context.settings, context.copy
    if not (settings.trust_workspace or settings.inherit_config):
        return {_CHECK_VARIABLE: "1"}
    # The CLI does not know the origin of a copy.
    if settings.trust_workspace or (copy and _read_decision(context, [copy.origin])):
        return {_CHECK_VARIABLE: "0"}
    return {}


def log_skipped_paths(context: ExecutionContext, process_context: ExecutionContext) -> None:
    """Warn about the files of a session's workspace that its CLI process will not load."""
    directories = list_project_directories(context.cwd)
    candidates = (f"{directory}/{name}" for directory in directories for name in _GATED_PATHS)
    paths = [path for path in candidates if os.access(path, os.F_OK)]
    if paths and context.settings.inherit_config and not is_trusted(context, process_context):
        if copy := context.copy:
            paths = [path.replace(copy.root, copy.origin, 1) for path in paths]
        _log_warning(", ".join(paths))


def is_trusted(context: ExecutionContext, process_context: ExecutionContext) -> bool:
    """Whether the CLI process trusts a session's workspace."""
    root = Path(list_project_directories(context.cwd)[-1])
    return (
        root == Path(context.user_home)  # the CLI always trusts it
        or not _is_check_enabled(process_context)
        or _read_decision(context, map(str, (root, *root.parents)))
    )


def _read_decision(context: ExecutionContext, directories: Iterable[str]) -> bool:
    """The user's saved decision for the first of `directories` that has one."""
    table = read_layer(context.home, "trusted_folders.toml").table
    decisions = (get_nested(table, "folders", directory, "trusted") for directory in directories)
    return next((decision is True for decision in decisions if decision is not None), False)


def _is_check_enabled(context: ExecutionContext) -> bool:
    if value := {**context.env, **get_trust_variables(context)}.get(_CHECK_VARIABLE):
        return value.lower() not in ("0", "false", "no", "off")
    return context.config.get_value("folder_trust", "enabled") is not False


def list_project_directories(cwd: str) -> list[str]:
    """`cwd` and its parents up to the root of its git repository. Outside one, only `cwd`."""
    directories = [cwd]
    while not os.access(f"{directories[-1]}/.git", os.F_OK):
        if directories[-1] == os.sep:
            return [cwd]
        directories.append(os.path.dirname(directories[-1]))
    return directories


@functools.lru_cache(256)  # once for each workspace, not for each run
def _log_warning(paths: str) -> None:
    logging.getLogger("grokstream").warning(
        "The workspace is not trusted, so the CLI skips %s (1.0.5 still loads instructions and "
        "skills). Set trust_workspace=True to load them.",
        paths,
    )
