"""Validation of `Settings`, before anything starts. No message shows a value of `env`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, get_args

from .._types.arguments import check_choice, check_positive, check_text, check_type
from .._types.budget import Budget
from .._types.settings import (
    Bubblewrap,
    Endpoint,
    Hooks,
    Permissions,
    ProtocolName,
    SecretMapping,
    Settings,
)
from . import tools

# Each flag, with its aliases, that `extra_args` may not contain, and the setting that replaces it.
_CONTROLLED_FLAGS = {
    "cwd": "`cwd`",
    "worktree|worktree-ref|ref|w": "`worktree`",
    "model|m": "`model`",
    "effort|reasoning-effort": "`effort`",
    "max-turns": "`max_turns`",
    "rules|append-system-prompt": "`rules`",
    "system-prompt|system-prompt-override": "`system_prompt`",
    "sandbox": "`sandbox`",
    "permission-mode|always-approve|yolo|dangerously-skip-permissions": "`permissions`",
    "allow|allowedTools": "`allow`",
    "deny|disallowedTools": "`deny`",
    "tools|disallowed-tools|no-subagents": "`tools`",
    "json-schema": "`schema=`",
    "resume|continue|load|fork-session|session-id|restore-code|r|c|s": "`resume=` or `fork=`",
    "single|print|prompt-file|prompt-json|verbatim|p": "the prompt",
    "output-format|leader|leader-socket|help|version|h|v|V|": "",
}


def normalize_settings(settings: Settings) -> dict[str, Any]:
    """Validate `settings`, and return an immutable copy of each value that is a container."""
    _check_scalars(settings)
    copies: dict[str, Any] = {
        "env": _copy_environment("env", settings.env),
        "mcp_servers": _copy_mcp_servers(settings.mcp_servers),
        "functions": _copy_list("functions", settings.functions),
    }
    for name in ("read_paths", "protected_paths", "skills"):
        copies[name] = _copy_paths(name, getattr(settings, name))
    for name in ("allow", "deny", "extra_args", "tools"):
        if name != "tools" or settings.tools is not None:
            copies[name] = _copy_list(name, getattr(settings, name))
            for value in copies[name]:
                check_text(name, value, "a list of str")
    if isinstance(executor := settings.executor, Bubblewrap):
        check_type("executor.network", executor.network, bool, "a bool")
        write_paths = _copy_paths("executor.write_paths", executor.write_paths)
        env = _copy_environment("executor.env", executor.env)
        copies["executor"] = replace(executor, write_paths=write_paths, env=env)
    for name in ("allow", "deny"):
        for rule in copies[name]:
            tools.check_rule(name, rule)
    tools.check_tools(copies.get("tools", ()), settings.permissions)
    for argument in copies["extra_args"]:
        _check_extra_argument(argument)
    if copies["allow"] and settings.permissions != "rules":
        raise ValueError('`allow` needs `permissions="rules"`')
    if copies["protected_paths"] and settings.permissions in ("full", "rules"):
        raise ValueError(
            f"`protected_paths` cannot be enforced under `permissions={settings.permissions!r}`: "
            'use "edit" or "execute"'
        )
    return copies


def _check_scalars(settings: Settings) -> None:
    for name in ("executable", "cwd"):
        if (path := getattr(settings, name)) is not None:
            _copy_paths(name, [path])
    for name in ("model", "effort", "sandbox", "rules", "system_prompt"):
        if (text := getattr(settings, name)) is not None:
            check_text(name, text)
    for name in ("inherit_env", "inherit_config", "trust_workspace", "worktree"):
        check_type(name, getattr(settings, name), bool, "a bool")
    check_choice("permissions", settings.permissions, get_args(Permissions))
    check_choice("protocol", settings.protocol, get_args(ProtocolName))
    check_type("max_attempts", settings.max_attempts, int, "an int")
    for name in ("max_turns", "max_attempts"):
        check_positive(name, getattr(settings, name), int)
    for name in ("timeout", "idle_timeout"):
        check_positive(name, getattr(settings, name), float)
    check_type("budget", settings.budget, Budget | None, "a Budget")
    check_type("hooks", settings.hooks, Hooks, "a Hooks")
    for name in ("approve", "approve_plan", "on_question", "observer"):
        check_callback(name, getattr(settings, name))
    for field in fields(Hooks):
        check_callback(f"hooks.{field.name}", getattr(settings.hooks, field.name))
    if not callable(settings.executor):
        check_type("executor", settings.executor, Bubblewrap, "a Bubblewrap or a function")
    if settings.verify is not None and not callable(settings.verify):
        check_text("verify", settings.verify, "a shell command or a function")
    if settings.endpoint is not None:
        _check_endpoint(settings.endpoint)
        if settings.model is not None:
            raise ValueError("`model` conflicts with `endpoint`, which names the model")


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"`{name}` must be callable, not {type(value).__name__}")


def _check_endpoint(endpoint: Endpoint) -> None:
    check_type("endpoint", endpoint, Endpoint, "an Endpoint")
    check_text("endpoint.base_url", endpoint.base_url)
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", endpoint.base_url):
        raise ValueError("`endpoint.base_url` must be an http or https URL without credentials")
    check_text("endpoint.model", endpoint.model)
    if endpoint.api_key_env is not None:
        check_text("endpoint.api_key_env", endpoint.api_key_env)
        if not endpoint.api_key_env.isidentifier():
            raise ValueError("`endpoint.api_key_env` must be the name of a variable, not a key")
    check_choice("endpoint.api_backend", endpoint.api_backend, ("chat_completions", "responses"))
    check_type("endpoint.context_window", endpoint.context_window, int, "an int")
    check_positive("endpoint.context_window", endpoint.context_window, int)


def _copy_list(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` must be a list, not {type(values).__name__}")
    return tuple(values)


def _copy_paths(name: str, values: Any) -> tuple[Any, ...]:
    paths = _copy_list(name, values)
    for path in paths:
        check_text(name, os.fspath(path) if isinstance(path, os.PathLike) else path, "a path")
    return paths


def _copy_environment(setting: str, env: Any) -> SecretMapping[Any]:
    check_type(setting, env, Mapping, "a mapping")
    for name, value in env.items():
        check_text(setting, name, "keyed by str")
        if "=" in name:
            raise ValueError(f"A name in `{setting}` must not contain '='")
        check_type(f"{setting}[{name!r}]", value, str | None, "a str or None")
        if value and "\0" in value:
            raise ValueError(f"`{setting}[{name!r}]` must not contain a NUL character")
    return SecretMapping(env)


def _copy_mcp_servers(servers: Any) -> SecretMapping[Any]:
    check_type("mcp_servers", servers, Mapping, "a mapping")
    if set(servers) == {"mcpServers"}:  # the whole content of an .mcp.json
        return _copy_mcp_servers(servers["mcpServers"])
    return SecretMapping({name: _copy_mcp_server(name, servers[name]) for name in servers})


def _copy_mcp_server(name: Any, server: Any) -> SecretMapping[Any]:
    check_text("mcp_servers", name, "keyed by str")
    setting = f"mcp_servers[{name!r}]"
    if name == "grokstream" or not re.fullmatch(r"(?!.*__)[A-Za-z]([\w-]*[^\W_])?", name, re.ASCII):
        raise ValueError(
            f"The name of `{setting}` must start with a letter, continue with letters, digits, "
            "'-' or single inner '_', and differ from 'grokstream'"
        )
    check_type(setting, server, Mapping, "a mapping")
    target, secrets = ("url", "headers") if "url" in server else ("command", "env")
    known_keys = {"type", target, secrets, *(() if target == "url" else ("args",))}
    if target not in server:
        raise ValueError(f"`{setting}` needs a 'command' or a 'url'")
    if unknown_keys := set(server) - known_keys:
        raise ValueError(f"`{setting}` has the unsupported key {unknown_keys.pop()!r}")
    transports = ("http", "streamable-http", "sse") if target == "url" else ("stdio",)
    transport = server.get("type", transports[0])
    check_choice(f"{setting}['type']", transport, transports)
    (location,) = _copy_paths(f"{setting}[{target!r}]", [server[target]])
    copy = {
        "type": transport,
        target: os.fspath(location),
        secrets: _copy_environment(f"{setting}[{secrets!r}]", server.get(secrets, {})),
    }
    if target == "command":
        arguments = _copy_list(f"{setting}['args']", server.get("args", ()))
        for argument in arguments:
            check_type(f"{setting}['args']", argument, str | os.PathLike, "a list of str")
        copy["args"] = tuple(map(os.fspath, arguments))
    return SecretMapping(copy)


def _check_extra_argument(argument: str) -> None:
    if flag := re.match(r"--([^=]*)|-(\w)", argument):
        for names, setting in _CONTROLLED_FLAGS.items():
            if (flag[2] or flag[1]) in names.split("|"):
                advice = f"use {setting}" if setting else "grokstream controls it"
                raise ValueError(f"`extra_args` cannot contain {flag[0]}: {advice}")
