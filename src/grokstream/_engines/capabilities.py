"""Which protocol can enforce which setting. The manual's table is generated from this one."""

import logging
from collections.abc import Callable
from typing import Literal

from .._process.context import ExecutionContext
from .._protocol.tools import SPAWNING_TOOLS
from .._types.settings import Hooks, Settings
from .policy import find_headless_obstacle

type EngineName = Literal["headless", "acp"]

_log = logging.getLogger("grokstream")

REQUIREMENTS: dict[EngineName, dict[str, Callable[[Settings], object]]] = {
    # Over ACP the CLI accepts these, and ignores them.
    "headless": {
        '`protocol="headless"`': lambda settings: settings.protocol == "headless",
        "`allow`": lambda settings: settings.allow,
        "`deny`": lambda settings: settings.deny,
        '`permissions="rules"`': lambda settings: settings.permissions == "rules",
        "`extra_args`": lambda settings: settings.extra_args,
        "`tools` with one that starts subagents": lambda settings: any(
            name in SPAWNING_TOOLS for name in settings.tools or ()
        ),
    },
    # A headless CLI has no way to call its client.
    "acp": {
        '`protocol="acp"`': lambda settings: settings.protocol == "acp",
        '`permissions="execute"`': lambda settings: settings.permissions == "execute",
        "`approve`": lambda settings: settings.approve is not None,
        "`approve_plan`": lambda settings: settings.approve_plan is not None,
        "`on_question`": lambda settings: settings.on_question is not None,
        "`hooks`": lambda settings: settings.hooks != Hooks(),
        "`functions`": lambda settings: settings.functions,
        "`mcp_servers`": lambda settings: settings.mcp_servers,
        "`skills`": lambda settings: settings.skills,
        "`budget`": lambda settings: settings.budget,
    },
}


def check_capabilities(settings: Settings, *, is_warm: bool = False) -> None:
    """Raise `ValueError`, which names both sides, if no protocol can enforce all of `settings`."""
    headless_names = _list_requirements(settings, "headless")
    acp_names = ["`connect`"] if is_warm else _list_requirements(settings, "acp")
    if headless_names and acp_names:
        raise ValueError(
            f"{' and '.join(headless_names)} cannot be combined with {' and '.join(acp_names)}: "
            "the former needs the headless protocol, and the latter needs ACP. Over ACP, "
            "`approve` and `hooks` can decide each call."
        )


def select_engine(context: ExecutionContext) -> EngineName:
    """Return the engine of a one-shot run."""
    name: EngineName
    for name in REQUIREMENTS:
        if reason := " and ".join(_list_requirements(context.settings, name)):
            break
    else:
        obstacle = find_headless_obstacle(context)
        name, reason = ("acp", obstacle) if obstacle else ("headless", "the default")
    _log.debug("Protocol: %s. Reason: %s", name, reason)
    return name


def _list_requirements(settings: Settings, engine_name: EngineName) -> list[str]:
    return [name for name, is_set in REQUIREMENTS[engine_name].items() if is_set(settings)]
