"""The credentials of a run: the variables that hold them, and their removal from messages."""

import os
import re
from collections.abc import Iterator, Mapping
lazy import json

from .._types.settings import Settings
from .config import Config, get_nested

XAI_KEY_VARIABLES = ("XAI_API_KEY", "GROK_CODE_XAI_API_KEY")

_XAI_VARIABLES = (*XAI_KEY_VARIABLES, "GROK_AUTH", "GROK_DEPLOYMENT_KEY", "GROK_EXTRA_AUTH_KEY")
# A shorter value, such as "1" or "true", would match unrelated text.
_MIN_SECRET_LENGTH = 8


def list_credential_variables(config: Config) -> list[str]:
    """The names of the environment variables from which the CLI reads a credential."""
    names = list(_XAI_VARIABLES)
    for model in config.list_entries("model", "model_providers"):
        names += _list_strings([model.get("env_key"), model.get("env_http_headers")])
    return names


class Redactor:
    """Replaces each credential with a label. A server that rejects a key can quote it."""

    def __init__(self, settings: Settings, env: Mapping[str, str], config: Config) -> None:
        self._labels: dict[str, str] = {}
        for label, value in _list_secrets(settings, env, config):
            token = value.strip().rpartition(" ")[2]  # a header's value without its scheme
            for secret in (value.strip(), token):
                if len(secret) >= _MIN_SECRET_LENGTH:
                    for spelling in (secret, json.dumps(secret, ensure_ascii=False)[1:-1]):
                        self._labels.setdefault(spelling, f"[{label}]")

    def redact(self, text: str) -> str:
        # Longest first, because one secret can contain another.
        found = sorted((secret for secret in self._labels if secret in text), key=len, reverse=True)
        if not found:
            return text
        return re.sub("|".join(map(re.escape, found)), lambda match: self._labels[match[0]], text)


def _list_secrets(
    settings: Settings, env: Mapping[str, str], config: Config
) -> Iterator[tuple[str, str]]:
    """Yield the label and the value of each credential."""
    for name in list_credential_variables(config):
        yield name, env.get(name, "")
    for value in _list_strings(config.list_values("endpoints", "deployment_key")):
        yield "deployment_key", value
    for model in [*config.list_entries("model", "model_providers"), *config.list_values("models")]:
        for field in ("api_key", "extra_headers"):
            yield from ((field, value) for value in _list_strings(get_nested(model, field)))
    for server in [*settings.mcp_servers.values(), *config.list_entries("mcp_servers")]:
        for name in _list_strings(server.get("bearer_token_env_var")):
            yield name, env.get(name, "")
        for field in ("env", "headers"):
            for value in _list_strings(server.get(field)):
                if not _is_search_path(value):
                    yield f"mcp_servers {field}", value


def _is_search_path(value: str) -> bool:
    """Whether `value` is like that of `HOME` or `PATH`, which an error message needs to show."""
    return os.path.isabs(value) and any(map(os.path.exists, value.split(os.pathsep)))


def _list_strings(value: object) -> list[str]:
    """The strings in `value`, at any depth, without the keys of mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [string for item in value for string in _list_strings(item)]
    return [value] if isinstance(value, str) else []
