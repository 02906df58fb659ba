"""The `GROK_CONFIG` overlay, which hides variables from the agent's shell commands."""

import re
from collections.abc import Collection, Iterable

import msgspec

from .config import Config, Layer, merge_tables

_POLICY = "shell_environment_policy"


def build_overlay(config: Config, variables: Collection[str], hidden: Iterable[str]) -> str:
    """The user's overlay as JSON, with a shell policy that also hides the variables `hidden`.

    A list replaces the lists of lower layers, so this one repeats their entries. Where a higher
    layer would replace `exclude` in turn, `include_only` names every other one of `variables`.

    Raises:
        ValueError: A higher layer sets both lists, and they expose one of `hidden`.
    """
    hidden = list(hidden)
    excluded = [*_list_patterns(config, "exclude"), *hidden]
    policy = {"exclude": list(dict.fromkeys(excluded))}
    patches = {"version_overrides": config.overlay.table.get("version_overrides")}
    higher_layers = [Layer(config.overlay.source, patches), *config.requirements]
    exposed = {
        name
        for patterns in config.list_values(_POLICY, "exclude", layers=higher_layers)
        for name in hidden
        if name in variables and not _match_any(name, patterns)
    }
    if exposed:
        for layer in higher_layers:
            for patterns in config.list_values(_POLICY, "include_only", layers=[layer]):
                if names := sorted(name for name in exposed if _match_any(name, patterns or ["*"])):
                    raise ValueError(
                        f"{layer.source} sets `{_POLICY}` such that shell commands would inherit "
                        f"{', '.join(names)}. Add each name to `exclude` there."
                    )
        allowlists = list(filter(None, config.list_values(_POLICY, "include_only")))
        policy["include_only"] = [
            name
            for name in [*variables, *(config.get_value(_POLICY, "set") or ())]
            if not _match_any(name, excluded) and all(_match_any(name, p) for p in allowlists)
        ] or ["PATH"]  # an empty list admits every variable
    return msgspec.json.encode(merge_tables(config.overlay.table, {_POLICY: policy})).decode()


def _list_patterns(config: Config, key: str) -> list[str]:
    """The entries of every layer. One invalid entry would make the CLI drop the whole policy."""
    patterns: list[str] = []
    for layer in config.layers:
        for value in config.list_values(_POLICY, key, layers=[layer]):
            try:
                patterns += msgspec.convert(value, list[str])
            except msgspec.ValidationError as error:
                raise ValueError(
                    f"{layer.source} has an invalid `{_POLICY}.{key}`: {error}"
                ) from None
    return patterns


def _match_any(name: str, patterns: Iterable[str]) -> bool:
    """Match as the CLI does: without case, and with only `*` and `?` as wildcards."""
    expressions = (re.escape(p).replace(r"\*", ".*").replace(r"\?", ".") for p in patterns)
    return any(re.fullmatch(expression, name, re.IGNORECASE) for expression in expressions)
