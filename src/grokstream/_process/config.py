"""The CLI's configuration: its layers, in the order in which the CLI merges them."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any

import msgspec

from .._types.settings import Endpoint, Settings

type Table = dict[str, Any]

SYSTEM_DIRECTORY = "/etc/grok"
ENDPOINT_MODEL_ID = "grokstream-endpoint"
ENDPOINT_KEY_VARIABLE = "GROKSTREAM_ENDPOINT_KEY"
"""Holds a placeholder for an endpoint that has no `api_key_env`."""

# The CLI drops every other table of the overlay.
_OVERLAY_TABLES = ("models", "features", "toolset", "shell_environment_policy")
# What `inherit_config=False` keeps of config.toml: how to reach a model and how to sign in.
_CONNECTION_TABLES = (
    *("model", "models", "model_providers", "endpoints"),
    *("auth", "auth_provider", "grok_com_config", "cli", "features", "telemetry"),
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")


@dataclass(frozen=True, repr=False)
class Layer:
    source: str
    """The path of the file, or the name of the environment variable."""
    table: Table
    """The contents as written, with `$VARIABLE` references unexpanded."""
    error: str | None = None
    """Why the file could not be read, if it exists. `table` is then empty."""


class Config:
    """The configuration that the CLI has in one run, before grokstream's own overlay."""

    def __init__(self, settings: Settings, env: Mapping[str, str], home: str, cwd: str) -> None:
        self._env = env
        self.managed = [
            read_layer(directory, "managed_config.toml") for directory in (SYSTEM_DIRECTORY, home)
        ]
        self.user = _apply_settings(read_layer(home, "config.toml"), settings)
        self.overlay = _read_overlay(env, cwd)
        self.requirements = [
            read_layer(directory, "requirements.toml") for directory in (home, SYSTEM_DIRECTORY)
        ]
        self.layers = [*self.managed, self.user, self.overlay, *self.requirements]

    def get_value(self, *keys: str) -> Any:
        """The effective value at the path `keys`, or `None` if no layer sets it."""
        return self._expand_variables(get_nested(self._merged, *keys))

    def list_values(self, *keys: str, layers: Iterable[Layer] | None = None) -> list[Any]:
        """Every value at the path `keys` in `layers` (default: all), lowest priority first.

        This includes `[[version_overrides]]` and `[[campaigns]]`, which `get_value` omits because
        only the CLI knows whether they apply. Use it where any one value must be respected.
        """
        values = (
            get_nested(table, *keys)
            for layer in (self.layers if layers is None else layers)
            for table in (layer.table, *_list_patches(layer.table))
        )
        return [self._expand_variables(value) for value in values if value is not None]

    def list_entries(self, *names: str) -> list[Table]:
        """Every `[NAME.*]` table of every layer, for each of `names`."""
        tables = (t for name in names for t in self.list_values(name) if isinstance(t, dict))
        return [entry for table in tables for entry in table.values() if isinstance(entry, dict)]

    @cached_property
    def _merged(self) -> Table:
        return reduce(merge_tables, (layer.table for layer in self.layers))

    def _expand_variables(self, value: Any) -> Any:
        match value:
            case str():
                return _VARIABLE.sub(self._get_variable, value)
            case list():
                return [self._expand_variables(item) for item in value]
            case dict():
                return {key: self._expand_variables(item) for key, item in value.items()}
        return value

    def _get_variable(self, reference: re.Match[str]) -> str:
        default = reference[0] if reference[3] is None else reference[3]
        return self._env.get(reference[1] or reference[2], default)


def get_nested(value: Any, *keys: str) -> Any:
    """The value at the path `keys` in nested tables, or `None`."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def merge_tables(lower: Table, upper: Table) -> Table:
    """Merge as the CLI does: tables recursively, while any other value replaces the lower one."""
    merged = dict(lower)
    for key, value in upper.items():
        are_tables = isinstance(value, dict) and isinstance(lower.get(key), dict)
        merged[key] = merge_tables(lower[key], value) if are_tables else value
    return merged


def _list_patches(table: Table) -> list[Table]:
    arrays = (table.get("version_overrides"), table.get("campaigns"))
    return [patch for array in arrays if isinstance(array, list) for patch in array]


def _parse_file(path: str) -> Table:
    with open(path, "rb", buffering=0) as file:
        return _parse_content(file.read(), path.endswith(".json"))


@lru_cache(8)  # Parsing TOML takes longer than the rest of a run's set-up.
def _parse_content(content: bytes, is_json: bool) -> Table:
    decode = msgspec.json.decode if is_json else msgspec.toml.decode
    return decode(content.decode("utf-8-sig"), type=dict[str, Any])


def read_layer(directory: str, name: str) -> Layer:
    """Read a TOML file. The layer is empty if the file is missing or invalid."""
    path = os.path.join(directory, name)
    try:
        return Layer(path, _parse_file(path))
    except FileNotFoundError:
        return Layer(path, {})
    except (OSError, ValueError) as error:
        return Layer(path, {}, str(error))  # the CLI reports this itself


def _read_overlay(env: Mapping[str, str], cwd: str) -> Layer:
    name = "GROK_CONFIG" if env.get("GROK_CONFIG", "").strip() else "GROK_CONFIG_PATH"
    if not (value := env.get(name)):
        return Layer(name, {})
    try:
        if name == "GROK_CONFIG":
            table = msgspec.json.decode(value, type=dict[str, Any])
        else:
            table = _parse_file(os.path.join(cwd, value))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    return Layer(name, _select_tables(table, (*_OVERLAY_TABLES, "version_overrides")))


def _select_tables(table: Table, names: Iterable[str]) -> Table:
    return {name: table[name] for name in names if name in table}


def _apply_settings(user: Layer, settings: Settings) -> Layer:
    table = user.table
    if not settings.inherit_config:
        excluded = get_nested(table, "shell_environment_policy", "exclude") or []
        table = _select_tables(table, _CONNECTION_TABLES)
        table["shell_environment_policy"] = {"exclude": excluded}
        if not settings.trust_workspace:
            table["skills"] = {"ignore": [os.sep]}  # this does not affect the `skills` setting
            # Before 1.0.41 a subagent loads the workspace's AGENTS.md, and no setting stops it.
            patch = {"maximum_version": "1.0.40", "subagents": {"enabled": False}}
            table["version_overrides"] = [patch]
    if settings.endpoint:
        if get_nested(table, "models", "extra_headers"):  # these are for the configured models
            table = {**table, "models": {**table["models"], "extra_headers": {}}}
        table = merge_tables(table, _define_endpoint(settings.endpoint))
    return Layer(user.source, table, user.error)


def _define_endpoint(endpoint: Endpoint) -> Table:
    model = {
        "model": endpoint.model.replace("$", "$$"),  # the CLI expands `$VARIABLE`
        "base_url": endpoint.base_url.replace("$", "$$"),
        "api_backend": endpoint.api_backend,
        "context_window": endpoint.context_window,
        "env_key": endpoint.api_key_env or ENDPOINT_KEY_VARIABLE,
    }
    return {"model": {ENDPOINT_MODEL_ID: model}, "models": {"default": ENDPOINT_MODEL_ID}}
