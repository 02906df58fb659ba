"""Builds the command line of an ACP process, and the parameters of the requests to it."""

from collections.abc import Iterable

from ..._types.settings import Settings
from ..framing import Json
from ..profile import get_instructions
from ..tools import FUNCTION_SERVER

HOOK_TIMEOUT = 600
"""The longest that the CLI waits for a hook, in seconds. After that it runs the tool."""


def build_arguments(settings: Settings) -> list[str]:
    sandbox = [f"--sandbox={settings.sandbox}"] if settings.sandbox else []
    return [*sandbox, "agent", "--no-leader", "stdio"]


def build_initialize_params(settings: Settings) -> Json:
    capabilities: Json = {"_meta": {"x.ai/incrementalBashOutput": True}}
    if settings.permissions == "execute":
        capabilities |= {"terminal": True, "fs": {"readTextFile": True, "writeTextFile": True}}
    # The hints of the CLI's own headless mode, so that the model sees the same context.
    hints = {"nonInteractive": True, "skipGitStatus": True, "skipProjectLayout": True}
    return {
        "protocolVersion": 1,
        "clientCapabilities": capabilities,
        "_meta": {"startupHints": hints},
    }


def build_session_meta(
    settings: Settings,
    session_id: str,
    *,
    profile: Json | None,
    hook_events: Iterable[str],
    plugin_directories: list[str],
) -> Json:
    """Return the `_meta` of `session/new` or `session/load`."""
    rules, system_prompt = get_instructions(settings)
    # The CLI's requests carry these ids, which identify the session even for a subagent.
    hook = {"hookCallbackIds": [session_id], "timeout": HOOK_TIMEOUT}
    server = {"name": FUNCTION_SERVER, "serverId": session_id}
    meta = {
        "sessionId": session_id,
        "noReplay": True,
        "yoloMode": settings.permissions == "full",
        "autoMode": False,
        "rules": None if profile else rules,  # Otherwise the profile has them.
        "systemPromptOverride": system_prompt,
        "agentProfile": profile,
        "pluginDirs": plugin_directories or None,
        "x.ai/hooks": {event: [hook] for event in hook_events} or None,
        "x.ai/mcp/servers": [server] if settings.functions else None,
    }
    return {name: value for name, value in meta.items() if value is not None}


def build_mcp_servers(settings: Settings) -> list[Json]:
    """Convert `mcp_servers` from the format of `.mcp.json` to that of ACP."""
    servers = []
    for name, config in settings.mcp_servers.items():
        server = {**config, "name": name}
        key = "headers" if "url" in server else "env"
        server[key] = [{"name": name, "value": value or ""} for name, value in server[key].items()]
        transport = server.pop("type")
        if "url" in server:
            server["type"] = "sse" if transport == "sse" else "http"
        servers.append(server)
    return servers
