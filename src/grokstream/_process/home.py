"""A home directory for one CLI process, for the settings that only `config.toml` can express."""

import os
from collections.abc import Iterable

import msgspec

from .config import merge_tables
from .context import ExecutionContext
from .scratch import ScratchDirectory

# The CLI creates these on demand. They hold the user's data, so they must outlast the process.
_DATA_DIRECTORIES = ("sessions", "worktrees", "memory")
# What `inherit_config=False` keeps of `$GROK_HOME`. The CLI discards the managed files unless
# `auth.json` is beside them.
_KEPT_ENTRIES = (
    *("sessions", "worktrees", "auth.json", "agent_id", "vendor", "sandbox.toml"),
    *("requirements.toml", "managed_config.toml", "managed_config_cache.json"),
    *("managed_config.sig.json", "managed_identity.sig.json"),
)
# The entries of `$HOME` from which the CLI loads hooks, MCP servers, skills and rules.
_AGENT_ENTRIES = (".grok", ".agents", ".claude", ".claude.json", ".codex", ".cursor")


def add_private_home(context: ExecutionContext, scratch: ScratchDirectory) -> dict[str, str]:
    """Add this run's `config.toml` and links to the user's files. Return the variables to set."""
    _check_no_sandbox(context)
    if (user := context.config.user).error:  # the CLI would run without the limits in that file
        raise ValueError(f"{user.source} cannot be used: {user.error}")
    for name in _DATA_DIRECTORIES:
        os.makedirs(os.path.join(context.home, name), 0o700, exist_ok=True)
    names = set(os.listdir(context.home)) - {"config.toml"}
    variables = {"GROK_HOME": scratch.add_directory("grok")}
    originals = {"GROK_HOME": context.home}
    if not context.settings.inherit_config:
        names.intersection_update(_KEPT_ENTRIES)
        variables["HOME"], originals["HOME"] = scratch.add_directory("home"), context.user_home
        # git, MCP servers and credential helpers need their own files.
        user_names = os.listdir(context.user_home) if os.access(context.user_home, os.R_OK) else ()
        _add_links(scratch, "home", context.user_home, set(user_names).difference(_AGENT_ENTRIES))
    _add_links(scratch, "grok", context.home, names)
    table = merge_tables({"shell_environment_policy": {"set": originals}}, user.table)
    scratch.add_file("grok/config.toml", msgspec.toml.encode(table))
    # A refresh renames a file to this path and locks a file beside it, so it cannot be a link.
    return {**variables, "GROK_AUTH_PATH": context.login_path}


def _check_no_sandbox(context: ExecutionContext) -> None:
    """The CLI's sandbox denies writes through a link, so the CLI could not save a session."""
    profiles = {
        "`sandbox`": context.settings.sandbox,
        "GROK_SANDBOX": context.env.get("GROK_SANDBOX"),
        "`[sandbox] profile` in the configuration": context.config.get_value("sandbox", "profile"),
    }
    source = next((source for source, profile in profiles.items() if profile), None)
    if source and profiles[source] not in ("off", "none"):
        setting = "`endpoint`" if context.settings.endpoint else "`inherit_config=False`"
        raise ValueError(
            f"{setting} cannot be used with the CLI's sandbox, and {source} is "
            f'{profiles[source]!r}. To sandbox commands, use `permissions="execute"`.'
        )


def _add_links(
    scratch: ScratchDirectory, directory: str, source: str, names: Iterable[str]
) -> None:
    for name in names:
        scratch.add_link(os.path.join(directory, name), os.path.join(source, name))
